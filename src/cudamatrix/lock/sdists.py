"""What source archives need in order to be built."""

import tarfile
import tomllib
import zipfile
from collections.abc import Sequence
from pathlib import Path

from cudamatrix.errors import FailedError
from cudamatrix.lock.sources.download import download
from cudamatrix.lock.sources.package import Package
from cudamatrix.lock.sources.wheels import Index

_DEFAULT = ["setuptools", "wheel"]
_MAX_BYTES = 1 << 20


def build_requirements(index: Index, sdists: Sequence[Package]) -> list[str]:
    found = []
    for package, urls in index.urls(sdists).items() if sdists else ():
        try:
            project = tomllib.loads(_project_file(download(urls, package.sha256, package.filename)).decode())
        except (tarfile.TarError, zipfile.BadZipFile, ValueError) as error:
            raise FailedError(f"Cannot read the build requirements of {package.filename}: {error}") from None
        found += project.get("build-system", {}).get("requires", _DEFAULT)
    return found


def _project_file(archive: Path) -> bytes:
    def is_project_file(name: str) -> bool:
        return name.removeprefix("./").split("/")[1:] == ["pyproject.toml"]

    if zipfile.is_zipfile(archive):
        with zipfile.ZipFile(archive) as zipped:
            return b"".join(zipped.open(name).read(_MAX_BYTES) for name in filter(is_project_file, zipped.namelist()))
    with tarfile.open(archive) as tar:
        stream = next((tar.extractfile(member) for member in tar if is_project_file(member.name)), None)
        return stream.read(_MAX_BYTES) if stream else b""
