"""A digest of an image's files and settings that is the same on every engine.

Engines order a layer's members differently and fill in their headers differently, so one set of inputs has one image id
for each kind of engine.
"""

import io
import json
import re
import tarfile
from collections.abc import Iterator
from hashlib import sha256
from typing import Any

from cudamatrix.errors import FailedError
from cudamatrix.image.build.config import canonical_config
from cudamatrix.image.build.differences import list_layer
from cudamatrix.image.engine import Engine

# What an engine adds to every container.
_NOT_OF_THE_IMAGE = re.compile(r"/(\.dockerenv|dev/.*|etc/(hostname|hosts|mtab|resolv\.conf)|run/\.containerenv|\.?)")


def contents_digest(engine: Engine, reference: str) -> str:
    """Hash the image's settings and labels, and each file's path, type, mode, owner, mtime and content."""
    inspected = engine.inspect(reference)
    if inspected is None:
        raise FailedError(f"{reference} is no longer in the engine.")
    digest = sha256(json.dumps(json.loads(canonical_config(inspected, {}, {}))["config"]).encode())
    for path, file in sorted(list_layer(io.BufferedReader(_Chunks(engine.export(reference)))).items()):
        if not _NOT_OF_THE_IMAGE.fullmatch(path):
            # Making a container changes the mtimes of the folders that the engine adds to.
            mtime = None if file["type"] == tarfile.DIRTYPE else file["mtime"]
            described = [path, *(file[name] for name in ("type", "mode", "owner", "link", "content")), mtime]
            digest.update(json.dumps(described, default=bytes.hex).encode())
    return f"sha256:{digest.hexdigest()}"


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._left = chunks, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._left = self._left or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._left))
        buffer[:count], self._left = self._left[:count], self._left[count:]
        return count
