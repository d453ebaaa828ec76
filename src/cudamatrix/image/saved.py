"""Take an image out of an engine, as `docker save` does. That copies all of it, and is slow."""

import json
import os
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO

from cudamatrix.errors import FailedError
from cudamatrix.files import write_text
from cudamatrix.image.engine import Engine
from cudamatrix.image.layers import store
from cudamatrix.image.layers.entries import iter_chunks
from cudamatrix.image.layers.oci import ImageParts, sha256_digest
from cudamatrix.image.layers.store import Layer
from cudamatrix.image.layers.streams import uncompressed


def keep_config(engine: Engine, config: bytes) -> None:
    """Call it for an image that the engine is given, so that `saved_config` need not save that."""
    if engine.is_podman:
        write_text(store.path_of(sha256_digest(config), "config"), config.decode())


def saved_config(engine: Engine, image_id: str) -> bytes:
    """Return an image's config, byte for byte."""
    with suppress(OSError):
        config = store.path_of(image_id, "config").read_bytes()
        if sha256_digest(config) == image_id:
            return config
    with save_image(engine, image_id) as saved:
        keep_config(engine, saved.config)
        return saved.config


@contextmanager
def save_image(engine: Engine, reference: str) -> Iterator[ImageParts]:
    """Give the image as `docker save` has it. Its layers can be read until the block ends."""
    with store.scratch_file() as archive:
        with archive.open("xb") as file:
            engine.save(reference, file)
        with _open_saved(archive, "manifest.json") as file:
            manifest = json.load(file)[0]
        with _open_saved(archive, manifest["Config"]) as file:
            config = file.read()
        layers = []
        diff_ids = json.loads(config)["rootfs"]["diff_ids"]
        for diff_id, name in zip(diff_ids, manifest["Layers"], strict=True):
            with _open_saved(archive, name) as file:
                layers.append(Layer(diff_id, _size(file), file=partial(_open_saved, archive, name)))
        yield ImageParts(config, layers)


@contextmanager
def _open_saved(archive: Path, name: str) -> Iterator[IO[bytes]]:
    with tarfile.open(archive, "r:") as tar:
        file = tar.extractfile(name) if name in tar.getnames() else None
        if file is None:
            raise FailedError(f"The engine saved an image without its file {name}.")
        # The containerd store saves a layer compressed if it was pulled so.
        yield uncompressed(file)


def _size(file: IO[bytes]) -> int:
    if isinstance(file, tarfile.ExFileObject):
        return file.seek(0, os.SEEK_END)
    return sum(map(len, iter_chunks(file)))
