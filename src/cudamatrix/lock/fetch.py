"""Download a lock's files into the cache."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from threading import Event

from tqdm import tqdm

from cudamatrix.console import note, size
from cudamatrix.lock.model import Lock
from cudamatrix.lock.sources import conda, debian
from cudamatrix.lock.sources.download import cached_path, download
from cudamatrix.lock.sources.package import Package

WORKERS = 6


class _Cancelled(Exception):
    """Another download failed, or the user interrupted."""


def missing(packages: Iterable[Package]) -> list[Package]:
    """Return the packages that are not cached, largest first, so that the long downloads start early."""
    lacking = {package for package in packages if not cached_path(package.sha256).exists()}
    return sorted(lacking, key=lambda package: (-(package.size or 0), package.path))


def fetch(lock: Lock, packages: Iterable[Package]) -> None:
    wanted = missing(packages)
    if not wanted:
        return
    total = sum(package.size or 0 for package in wanted)
    note(f"  downloading {len(wanted)} files, {size(total)}")
    urls = _urls(lock, wanted)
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


def _urls(lock: Lock, packages: list[Package]) -> dict[Package, list[str]]:
    urls = {package: debian.urls(package) for package in packages if package.kind == "deb"}
    urls |= {package: conda.urls(package) for package in packages if package.kind == "conda"}
    # One call of uv takes one version of a package, and a build requirement may be another than the image has.
    for for_build in (False, True):
        rest = [p for p in packages if p not in urls and (p in lock.layers.get("build", ())) == for_build]
        urls |= lock.index.urls(rest) if rest else {}
    return urls
