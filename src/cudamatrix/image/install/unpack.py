"""The members of conda packages and .deb files, one at a time."""

import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

from conda_package_streaming.package_streaming import stream_conda_component
from debian.debfile import DebFile

from cudamatrix.image.install.archive import safe_path

Member = tuple[str, tarfile.TarFile, tarfile.TarInfo]


def conda_members(file: Path, *, info: bool = False) -> Iterator[Member]:
    """Yield the package's files, or with `info` its metadata files."""
    # The library takes the format from the name, which a cached file lacks.
    suffix = ".conda" if zipfile.is_zipfile(file) else ".tar.bz2"
    with file.open("rb") as stream:
        for tar, member in stream_conda_component(suffix, stream, "info" if info else "pkg"):
            if (name := safe_path(member.name)).startswith("info/") == info:
                yield name, tar, member


def deb_members(file: Path) -> Iterator[Member]:
    with file.open("rb") as stream:
        tar = DebFile(fileobj=stream).data.tgz()
        yield from ((safe_path(member.name), tar, member) for member in tar)
