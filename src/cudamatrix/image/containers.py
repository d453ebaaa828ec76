"""What locking needs a container engine for."""

from cudamatrix.image.engine import connect
from cudamatrix.lock.model import Lock
from cudamatrix.matrix.model import Matrix, Row


class EngineContainers:
    """Implements lock/containers.py. It connects to the engine only when a method needs one."""

    def registry_digest(self, reference: str) -> str:
        return connect().registry_digest(reference)

    def metadata(self, matrix: Matrix, row: Row, lock: Lock) -> str:
        raise NotImplementedError
