#!/bin/sh
# Build /build/sdist/* with the locked build requirements, which do not stay in the image.
# It runs under run.sh, which sets the environment and the dates.
set -eu
if [ -d /build/wheel ]; then
    pip install --no-deps --no-compile --target /build/tools /build/wheel/*.whl
    export PYTHONPATH=/build/tools PATH="/build/tools/bin:$PATH"
fi
pip install --verbose --no-deps --no-build-isolation --ignore-installed --no-warn-script-location --root /out /build/sdist/*
