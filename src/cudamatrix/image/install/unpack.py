"""The members of conda packages and .deb files, one at a time."""

import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

import zstandard
from debian.debfile import DebFile

from cudamatrix.image.install.archive import inside

Member = tuple[str, tarfile.TarFile, tarfile.TarInfo]


def conda_members(file: Path, *, info: bool = False) -> Iterator[Member]:
    """The package's files, or with `info` its metadata."""
    if not zipfile.is_zipfile(file):
        with tarfile.open(file, "r|bz2") as tar:
            yield from (member for member in _members(tar) if member[0].startswith("info/") == info)
        return
    with zipfile.ZipFile(file) as outer:
        for name in outer.namelist():
            if name.startswith("info-" if info else "pkg-"):
                stream = zstandard.ZstdDecompressor().stream_reader(outer.open(name))
                with tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 16) as tar:
                    yield from (member for member in _members(tar) if member[0].startswith("info/") == info)


def deb_members(file: Path) -> Iterator[Member]:
    with file.open("rb") as stream:
        yield from _members(DebFile(fileobj=stream).data.tgz())


def _members(tar: tarfile.TarFile) -> Iterator[Member]:
    return ((inside(member.name), tar, member) for member in tar)
