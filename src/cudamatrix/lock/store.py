"""The locks of a matrix on disk, and when to make a new one."""

from functools import cached_property
from pathlib import Path

from cudamatrix.console import note
from cudamatrix.errors import FailedError, InputError
from cudamatrix.files import holding_cache, shipped_folder, write_text
from cudamatrix.lock.model import Lock, Request, read_lock
from cudamatrix.lock.resolve import DigestOf, resolve
from cudamatrix.matrix.check import require_possible
from cudamatrix.matrix.model import Matrix, Row


class LockStore:
    def __init__(self, matrix: Matrix) -> None:
        self.matrix = matrix
        self._made: list[Lock] = []

    def path(self, row: Row) -> Path:
        return self.matrix.folder_of(row) / "lock.json"

    def stored(self, row: Row) -> Lock | None:
        return read_lock(self.path(row)) if self.path(row).exists() else None

    def current(self, row: Row) -> Lock:
        """The image's lock, which must exist and match its row."""
        lock = self.stored(row)
        if lock is None:
            raise FailedError(f"{row.id} has no lock. Run `cudamatrix lock {row.id}`.")
        if changed := lock.request.differences(Request.of(row)):
            message = f"{self.path(row)} no longer matches its row: {', '.join(changed)} changed."
            raise FailedError(f"{message} Run `cudamatrix lock {row.id}`.")
        return lock

    def ensure(self, row: Row, digest_of: DigestOf, *, upgrade: bool = False) -> Lock:
        """Lock the image if it has no lock or its row changed. Without `upgrade`, pins that still fit are kept."""
        require_possible(self.matrix, row)
        request = Request.of(row)
        old = None if upgrade else self.stored(row)
        if old and old.request == request:
            return old
        if old:
            note(f"{row.id}: the lock no longer matches its row ({', '.join(old.request.differences(request))}).")
        note(f"{row.id}: locking")
        earlier = self._made if upgrade else [*filter(None, [old]), *self._made, *self._others]
        with holding_cache():
            lock = resolve(request, earlier, digest_of)
        write_text(self.path(row), lock.to_text())
        self._made.append(lock)
        return lock

    @cached_property
    def _others(self) -> list[Lock]:
        """Read this matrix's locks and the shipped ones. Reusing their pins makes images share layers."""
        locks = []
        for folder in (self.matrix.folder, shipped_folder()):
            for path in sorted(folder.glob("images/*/lock.json")):
                try:
                    locks.append(read_lock(path))
                except InputError:
                    continue  # It is reported when its own image is asked for.
        return locks
