"""The layers in the cache.

A step's record names its layers by digest. A layer that a command ran for is kept as a file. One
that the installer makes is not: it is made again from its downloads, which is about as fast.

    layers/KEY.step        the record of a step, or of a `base:` image
    layers/DIGEST.paths    a layer's listing
    layers/DIGEST.tar      the layer itself
    layers/DIGEST.gblob    what `push` last made of it with gzip; .zblob with zstd
    layers/DIGEST.audit    what the audit has read of it
    layers/KEY.checks      the static checks that a stack of layers has passed
    layers/ID.config       the config of an image in Podman, which does not describe all of it
"""

import json
import tarfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import cache, cached_property, partial
from hashlib import sha256
from pathlib import Path
from secrets import token_hex
from threading import Lock
from typing import IO, Any

from pydantic import BaseModel, Field, ValidationError

from cudamatrix.errors import FailedError
from cudamatrix.files import cache_folder, write_text
from cudamatrix.image.layers import streams
from cudamatrix.image.layers.entries import LayerEntry, LayerListing, iter_chunks

_KINDS = "step paths tar blob gblob zblob audit checks config part lock load"

GetEntries = Callable[[], Sequence[LayerEntry]]


@dataclass(eq=False)
class Layer:
    """A plain tar: made of `entries`, or read from `file`, or else a file in the cache."""

    # Its digest, which is None until it has been read once.
    diff_id: str | None
    size: int
    entries: GetEntries | None = None
    file: Callable[[], AbstractContextManager[IO[bytes]]] | None = None

    @property
    def digest(self) -> str:
        assert self.diff_id
        return self.diff_id

    @cached_property
    def listing(self) -> LayerListing:
        with suppress(OSError, ValueError, TypeError):
            return LayerListing(**json.loads(path_of(self.diff_id or "", "paths").read_bytes()))
        if self.entries:
            return LayerListing.of(self.entries())
        with self.open() as file, tarfile.open(fileobj=file, encoding="utf-8") as tar:
            return LayerListing.of(map(LayerEntry.of, tar))

    def plain(self) -> Iterator[bytes]:
        """Yield the tar, and check or learn its digest."""
        digest = sha256()
        for chunk in self.chunks():
            digest.update(chunk)
            yield chunk
        found = f"sha256:{digest.hexdigest()}"
        if self.diff_id not in (None, found):
            for kind in ("paths", "tar", "gblob", "zblob"):
                path_of(self.digest, kind).unlink(missing_ok=True)
            raise FailedError(
                f"The cache's layer {self.diff_id} was damaged, and is now removed. Build again."
            )
        self.diff_id = found

    def compressed(self, compression: streams.Compression) -> Iterator[bytes]:
        return streams.compress(self.plain(), compression)

    def open(self) -> AbstractContextManager[IO[bytes]]:
        """Open a layer that is not made of entries."""
        return self.file() if self.file else path_of(self.digest, "tar").open("rb")

    def chunks(self) -> Iterator[bytes]:
        """Yield the tar, unchecked."""
        if self.entries:
            yield from streams.plain_tar(self.entries())
            return
        with self.open() as file:
            yield from iter_chunks(file)


class _RecordedLayer(BaseModel):
    diff_id: str = Field(pattern=r"^sha256:[0-9a-f]{64}$")
    size: int


class _Record(BaseModel):
    layers: list[_RecordedLayer]
    config: dict[str, Any] = {}


def layers_folder() -> Path:
    return cache_folder() / "layers"


def path_of(digest: str, kind: str) -> Path:
    return layers_folder() / f"{digest.removeprefix('sha256:')}.{kind}"


@contextmanager
def scratch_file() -> Iterator[Path]:
    """Give a path for a temporary file. If this process is killed, `prune` removes it."""
    layers_folder().mkdir(parents=True, exist_ok=True)
    path = path_of(token_hex(32), "part")
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


def derive_layers(entries: Sequence[LayerEntry]) -> list[Layer]:
    """Return the layers for the installer's entries, which have no digest yet."""
    parts = streams.split_entries(entries)
    return [Layer(None, streams.tar_size(part), part.copy) for part in parts]


def store_layers(entries: Sequence[LayerEntry]) -> list[Layer]:
    """Write the entries into the cache, as one layer or several."""
    layers = []
    for part in streams.split_entries(entries):
        layer = store_tar(streams.plain_tar(part))
        layer.listing = LayerListing.of(part)
        layers.append(layer)
    return layers


def store_tar(chunks: Iterable[bytes]) -> Layer:
    digest, size = sha256(), 0
    with scratch_file() as scratch:
        with scratch.open("xb") as file:
            for chunk in chunks:
                digest.update(chunk)
                size += file.write(chunk)
        scratch.replace(path_of(digest.hexdigest(), "tar"))
    return Layer(f"sha256:{digest.hexdigest()}", size)


def record_layers(key: str, layers: Sequence[Layer], config: dict[str, Any] | None = None) -> None:
    """Note the layers of a step or a `base:` image. The record goes last, so it is never ahead."""
    for layer in layers:
        path = path_of(layer.digest, "paths")
        if not path.exists():
            write_text(path, json.dumps(asdict(layer.listing)))
    recorded = [_RecordedLayer(diff_id=layer.digest, size=layer.size) for layer in layers]
    write_text(
        path_of(key, "step"), _Record(layers=recorded, config=config or {}).model_dump_json()
    )


def find_stored(key: str) -> tuple[list[Layer], dict[str, Any]] | None:
    """Return the layers and the config that are recorded under the key, if all are still there."""
    record = _read_record(key)
    if record is None:
        return None
    for layer in record.layers:
        path = path_of(layer.diff_id, "tar")
        if not path.exists() or path.stat().st_size != layer.size:
            return None
    return [Layer(layer.diff_id, layer.size) for layer in record.layers], record.config


def find_derived(key: str, install: GetEntries) -> list[Layer] | None:
    """Return the installer's layers of that key. `install` runs once one of them is read."""
    record = _read_record(key)
    if record is None:
        return None
    lock = Lock()
    get_parts = cache(lambda: dict(enumerate(streams.split_entries(install()))))

    def get_part(index: int) -> Sequence[LayerEntry]:
        with lock:
            return get_parts().get(index, [])

    return [
        Layer(layer.diff_id, layer.size, partial(get_part, index))
        for index, layer in enumerate(record.layers)
    ]


def _read_record(key: str) -> _Record | None:
    with suppress(OSError, ValidationError):
        record = _Record.model_validate_json(path_of(key, "step").read_bytes())
        if all(path_of(layer.diff_id, "paths").exists() for layer in record.layers):
            return record
    return None


def files_except(diff_ids: Collection[str]) -> Iterator[Path]:
    """Yield our files among the layers, but for those that belong to these layers."""
    for path in layers_folder().glob("[0-9a-f]" * 64 + ".*"):
        if path.suffix == ".step" and (record := _read_record(path.stem)):
            is_kept = all(layer.diff_id in diff_ids for layer in record.layers)
        else:
            is_kept = f"sha256:{path.stem}" in diff_ids
        if path.suffix[1:] in _KINDS.split() and not is_kept:
            yield path
