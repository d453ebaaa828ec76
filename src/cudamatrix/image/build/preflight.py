"""Check the engine's platform and the free disk space before anything is downloaded."""

import shutil
from pathlib import Path

from cudamatrix.console import size
from cudamatrix.errors import HostError
from cudamatrix.files import cache_folder
from cudamatrix.findings import Finding
from cudamatrix.image.build.plan import packages_of
from cudamatrix.image.build.stages import Stage
from cudamatrix.image.engine import Engine
from cudamatrix.lock.fetch import missing

# CUDA's and torch's archives unpack to between 1.6 and 2.2 times their size.
UNPACKED = 2.2
_RESERVE = 1_000_000_000


def require_amd64(engine: Engine) -> None:
    machine = engine.info.get("Architecture")
    if machine not in ("x86_64", "amd64") or engine.info.get("OSType") != "linux":
        message = f"Images are linux/amd64, and this engine runs {engine.info.get('OSType')}/{machine}."
        finding = Finding(
            "unsupported-device", "error", message, remedy="Build on an x86-64 Linux engine (DOCKER_HOST)."
        )
        raise HostError(finding.to_text(), [finding])


def require_space(engine: Engine, stages: list[Stage]) -> None:
    layers = [UNPACKED * stage.packed_size for stage in stages]
    downloads = sum(package.size or 0 for package in missing(packages_of(stages)))
    cache_folder().mkdir(parents=True, exist_ok=True)
    # Our archives wait on the cache's disk. The engine holds a layer up to three times while it takes it in.
    needs = {cache_folder(): downloads + sum(layers)}
    if storage := engine.storage_folder():
        same_disk = storage.stat().st_dev == cache_folder().stat().st_dev
        if same_disk:
            needs[cache_folder()] += 2 * max(layers)
        else:
            needs[storage] = sum(layers) + 2 * max(layers)
    for folder, need in needs.items():
        _require_free(folder, need + _RESERVE)


def _require_free(folder: Path, need: float) -> None:
    free = shutil.disk_usage(folder).free
    if free < need:
        raise HostError(
            f"The build needs about {size(need)} on the disk of {folder}, and {size(free)} is free. "
            "`cudamatrix prune` frees what earlier builds left, and CUDAMATRIX_CACHE moves the downloads."
        )
