"""Download a lock's files into the cache."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import replace
from pathlib import Path
from threading import Event

from tqdm import tqdm

from cudamatrix.console import note, size
from cudamatrix.errors import FailedError
from cudamatrix.lock.model import Lock
from cudamatrix.lock.sources import conda, debian
from cudamatrix.lock.sources.direct import obtain
from cudamatrix.lock.sources.download import cached_path, download
from cudamatrix.lock.sources.package import Package
from cudamatrix.lock.sources.wheels import index_of
from cudamatrix.matrix.project.model import Dependencies

WORKERS = 6


class _Cancelled(Exception):
    """Another download failed, or the user interrupted."""


def missing(packages: Iterable[Package]) -> list[Package]:
    """Return the packages that are not cached, largest first, so that the long downloads start early."""
    lacking = {package for package in packages if not cached_path(package.sha256).exists()}
    return sorted(lacking, key=lambda package: (-(package.size or 0), package.path))


def fetch(
    lock: Lock, packages: Iterable[Package], dependencies: Dependencies | None = None, folder: Path = Path()
) -> None:
    """Download what the cache lacks. `dependencies` has the URLs that a lock leaves out; `folder` is the matrix's."""
    wanted, dependencies = missing(packages), dependencies or Dependencies()
    sources = {source.key: source for source in dependencies.sources}
    for package in wanted:
        if package.key and package.key not in sources:
            raise FailedError(f"The row no longer says where {package.name} comes from. Run `cudamatrix lock`.")
        if package.key:
            obtain(sources[package.key], folder, package)
    wanted = [package for package in wanted if not package.key]
    urls = {package: debian.urls(package) for package in wanted if package.kind == "deb"}
    urls |= {package: conda.urls(package) for package in wanted if package.kind == "conda"}
    if from_indexes := [package for package in wanted if package not in urls]:
        # Each is asked of the index that it was locked from.
        indexes = tuple(
            replace(index, role="explicit", packages=names)
            for index in dependencies.indexes
            if (names := tuple(package.name for package in from_indexes if package.source == index.name))
        )
        urls |= replace(index_of(lock), indexes=indexes).urls(from_indexes)
    download_all(urls)


def download_all(urls: Mapping[Package, Sequence[str]]) -> None:
    """Download the packages side by side, each from the first of its URLs that has it."""
    wanted = missing(urls)
    if not wanted:
        return
    total = sum(package.size or 0 for package in wanted)
    note(f"  downloading {len(wanted)} files, {size(total)}")
    cancelled = Event()
    with tqdm(total=total, unit="B", unit_scale=True, leave=False, disable=None) as bar:

        def advance(count: int) -> None:
            if cancelled.is_set():
                raise _Cancelled
            bar.update(count)

        pool = ThreadPoolExecutor(WORKERS)
        try:
            for job in as_completed(pool.submit(download, urls[p], p.sha256, p.filename, advance) for p in wanted):
                job.result()
        finally:
            cancelled.set()
            pool.shutdown(cancel_futures=True)
