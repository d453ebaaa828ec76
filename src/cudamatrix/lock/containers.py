"""What locking may need a container engine for. image/containers.py implements it."""

from typing import Protocol

from cudamatrix.lock.model import Lock
from cudamatrix.matrix.model import Matrix, Row


class Containers(Protocol):
    def registry_digest(self, reference: str) -> str:
        """Look up an image's digest in its registry."""

    def metadata(self, matrix: Matrix, row: Row, lock: Lock) -> str:
        """Run a build backend in an offline container, and return the METADATA that it writes.

        The lock has the row's stack, a `build` layer, and exactly one source archive or local project.
        """
