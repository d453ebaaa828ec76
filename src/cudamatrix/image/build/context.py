"""Build contexts: one stage's as a stream for the engine, or a whole image's as a folder."""

import os
import tarfile
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event
from typing import IO, Self

from cudamatrix.errors import InputError
from cudamatrix.files import cache_folder, holding_cache, replacing, write_text
from cudamatrix.image.build.inputs import write_input
from cudamatrix.image.build.plan import Plan, files_of, packages_of
from cudamatrix.image.build.stages import Stage
from cudamatrix.image.install import EPOCH
from cudamatrix.lock.fetch import fetch

_CHUNK = 1 << 20
# The lock, under a name that also shows that the folder is ours to overwrite.
_MARKER = "cudamatrix-lock.json"


def export_context(plan: Plan, folder: Path) -> None:
    """Write a folder that plain `docker build` can build offline.

    The Dockerfile is written last, so that an interrupted export cannot be built.
    """
    if folder.exists() and (not folder.is_dir() or (any(folder.iterdir()) and not (folder / _MARKER).exists())):
        raise InputError(f"{folder} holds other files. Name a new or empty folder.")
    with holding_cache():
        fetch(plan.lock, packages_of(plan.stages), plan.row.dependencies, plan.matrix.folder)
        write_text(folder / _MARKER, plan.lock.to_text())
        (folder / "Dockerfile").unlink(missing_ok=True)
        for name, source in files_of(plan.stages).items():
            with replacing(folder / name) as stream:
                write_input(source, stream)
    write_text(folder / "Dockerfile", plan.dockerfile)


class _Abandoned(Exception):
    """The build ended before this context was needed."""


class Contexts:
    """Prepares the stages' build contexts in a background thread, while the engine builds the first ones.

    They are kept in anonymous temporary files, so that nothing is left behind if the process is killed.
    """

    def __init__(self, stages: Sequence[Stage]) -> None:
        self._abandoned = Event()
        self._pool = ThreadPoolExecutor(1)
        self._jobs = {stage: self._pool.submit(self._prepare, stage) for stage in stages}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._abandoned.set()
        self._pool.shutdown(cancel_futures=True)
        for job in self._jobs.values():
            if not job.cancelled() and job.exception() is None:
                job.result().close()

    def stream(self, stage: Stage, before_dockerfile: Callable[[], object] = lambda: None) -> Iterator[bytes]:
        """Yield the stage's context as a tar stream.

        The Dockerfile comes last, after `before_dockerfile` returns, so the caller controls when the build starts.
        """
        with self._jobs[stage].result() as spool:
            spool.seek(0)
            yield from iter(lambda: spool.read(_CHUNK), b"")
        before_dockerfile()
        dockerfile = stage.dockerfile().encode()
        padding = bytes(-len(dockerfile) % tarfile.BLOCKSIZE + 2 * tarfile.BLOCKSIZE)
        yield _header("Dockerfile", len(dockerfile)) + dockerfile + padding

    def _prepare(self, stage: Stage) -> IO[bytes]:
        cache_folder().mkdir(parents=True, exist_ok=True)
        spool = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115 - stream or __exit__ closes it.
        sink = _Interruptible(spool, self._abandoned)
        for name, source in stage.files.items():
            # A member's header holds its size, which is known only once it is written.
            start = spool.seek(tarfile.BLOCKSIZE, os.SEEK_CUR)
            write_input(source, sink)
            size = spool.tell() - start
            spool.write(bytes(-size % tarfile.BLOCKSIZE))
            spool.seek(start - tarfile.BLOCKSIZE)
            spool.write(_header(name, size))
            spool.seek(0, os.SEEK_END)
        return spool


class _Interruptible:
    def __init__(self, stream: IO[bytes], abandoned: Event) -> None:
        self._stream, self._abandoned = stream, abandoned

    def write(self, data: bytes) -> None:
        if self._abandoned.is_set():
            raise _Abandoned
        self._stream.write(data)


def _header(name: str, size: int) -> bytes:
    header = tarfile.TarInfo(name)
    header.size, header.mtime = size, EPOCH
    return header.tobuf(tarfile.GNU_FORMAT)
