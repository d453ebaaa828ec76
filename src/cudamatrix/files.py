"""The shipped files, the cache folder, and atomic writes."""

import os
import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import BinaryIO

from platformdirs import user_cache_path

from cudamatrix.errors import FailedError

PACKAGE = Path(__file__).parent


def shipped_folder() -> Path:
    """The folder with the shipped matrix.yaml, images/ and templates/: inside a wheel, or a checkout's root."""
    packaged = PACKAGE / "shipped"
    return packaged if packaged.is_dir() else PACKAGE.parent.parent


def cache_folder() -> Path:
    return Path(os.environ.get("CUDAMATRIX_CACHE") or user_cache_path("cudamatrix")).absolute()


def resolver_cache() -> Path:
    """Return uv's and rattler's cache. It is a subfolder, since `prune` removes it whole."""
    return cache_folder() / "cudamatrix-resolvers"


@contextmanager
def holding_cache(*, exclusive: bool = False) -> Iterator[None]:
    """Lock the cache: shared for builds, exclusive for `prune`. The lock ends with its process."""
    # filelock imports asyncio and sqlite3, which `list` and `check` should not wait for.
    from filelock import ReadWriteLock, Timeout

    cache_folder().mkdir(parents=True, exist_ok=True)
    lock = ReadWriteLock(cache_folder() / "cudamatrix.lock", is_singleton=False)
    with closing(lock):
        try:
            held = lock.acquire_write(blocking=False) if exclusive else lock.acquire_read()
        except Timeout:
            raise FailedError(f"A build is using {cache_folder()}. Try again when it has ended.") from None
        with held:
            yield


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a temporary file that replaces `path` atomically, unless the block raises."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.part")
    try:
        with partial.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def holds_text(path: Path, text: str) -> bool:
    return path.is_file() and path.read_text(encoding="utf-8-sig", errors="replace") == text


def write_text(path: Path, text: str) -> bool:
    """Write atomically, and only if the content differs. Returns whether it did."""
    if holds_text(path, text):
        return False
    with replacing(path) as stream:
        stream.write(text.encode())
    return True
