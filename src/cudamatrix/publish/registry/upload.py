"""Send an image's layers to a registry, side by side. Those that it has are skipped or mounted.

A registry knows a layer by the digest of its compressed blob, so a new layer is compressed before
we can ask for it. The blob then waits in a temporary file until it is sent.
"""

import logging
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from hashlib import sha256
from threading import Event
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError
from tqdm import tqdm

from cudamatrix import network
from cudamatrix.console import note, size, waiting
from cudamatrix.errors import CudamatrixError, FailedError, HostError
from cudamatrix.files import cache_folder, write_text
from cudamatrix.image.layers import oci, store
from cudamatrix.image.layers.entries import OpenFile, temporary_file
from cudamatrix.image.layers.store import Layer
from cudamatrix.image.layers.streams import Compression
from cudamatrix.lock.sources.download import run_in_threads
from cudamatrix.publish.registry.client import (
    OCTET_STREAM,
    UPLOAD_TIMEOUT,
    Descriptor,
    RegistryClient,
)
from cudamatrix.publish.registry.connection import DeniedError
from cudamatrix.publish.registry.repository import Repository

log = logging.getLogger(__name__)

UPLOADS = 4
_RECORD_SUFFIXES: dict[Compression, str] = {"gzip": "gblob", "zstd": "zblob"}


class LayerLimits(NamedTuple):
    compressed_bytes: int | None = None
    upload_seconds: int | None = None


# From the registries' manuals. GitHub writes "10 GB": the larger reading refuses nothing wrongly.
LIMITS = {
    "ghcr.io": LayerLimits(10 << 30, upload_seconds=600),
    "public.ecr.aws": LayerLimits(10_000 << 20),
    "*.dkr.ecr.*.amazonaws.com": LayerLimits(52_000 << 20),
}


class _BlobRecord(BaseModel):
    """The blob that a layer last became, and the repositories that have it. The cache keeps it."""

    blob: Descriptor
    repositories: list[str]


def limits_of(host: str) -> LayerLimits:
    for pattern, limits in LIMITS.items():
        if fnmatchcase(host, pattern):
            return limits
    return LayerLimits()


def send_layers(
    client: RegistryClient,
    layers: Sequence[Layer],
    uploads: int = UPLOADS,
    compression: Compression = "gzip",
    offered: Mapping[str, Descriptor] | None = None,
) -> list[Descriptor]:
    """Return the descriptor of each layer's blob, once the registry has them all.

    `offered` has the blob that an image in the registry names for a layer, by the layer's digest.
    """
    distinct = {layer.digest: layer for layer in layers}
    largest_first = sorted(distinct.values(), key=lambda layer: -layer.size)
    with tqdm(total=0, unit="B", unit_scale=True, leave=False, disable=None) as bar:
        sender = _Sender(client, compression, uploads, bar, offered or {})
        for layer in largest_first:
            sender.prepare(layer)
        try:
            # A terminal has the progress bar.
            with waiting(sender.progress) if bar.disable else nullcontext():
                blobs = run_in_threads(sender.send, largest_first, uploads)
        finally:
            sender.stopped.set()
    note(f"  sent {len(sender.uploaded)} of {len(distinct)} layers, {size(sum(sender.uploaded))}")
    return [blobs[distinct[layer.digest]] for layer in layers]


def compress_layer(
    layer: Layer, compression: Compression, write: Callable[[bytes], object]
) -> Descriptor:
    digest, count = sha256(), 0
    for chunk in layer.compressed(compression):
        digest.update(chunk)
        count += len(chunk)
        write(chunk)
    media_type = f"{oci.PLAIN_LAYER}+{compression}"
    return Descriptor(media_type=media_type, digest=f"sha256:{digest.hexdigest()}", size=count)


def is_own_blob(layer: Layer, blob: Descriptor) -> bool:
    """Whether this host has made that very blob of the layer."""
    records = (_read_record(layer, compression) for compression in _RECORD_SUFFIXES)
    return any(record and record.blob.digest == blob.digest for record in records)


def remember_blob(layer: Layer, blob: Descriptor, repository: Repository) -> None:
    """Note a blob that is known to unpack to the layer, so that no push compresses that again."""
    compression: Compression = "zstd" if blob.media_type.endswith("zstd") else "gzip"
    blob = blob.model_copy(update={"annotations": None})
    record = _read_record(layer, compression)
    known = record.repositories if record and record.blob == blob else []
    newest_first = list(dict.fromkeys([str(repository), *known]))[:10]
    path = store.path_of(layer.digest, _RECORD_SUFFIXES[compression])
    write_text(path, _BlobRecord(blob=blob, repositories=newest_first).model_dump_json())


def _read_record(layer: Layer, compression: Compression) -> _BlobRecord | None:
    with suppress(OSError, ValidationError):
        path = store.path_of(layer.digest, _RECORD_SUFFIXES[compression])
        return _BlobRecord.model_validate_json(path.read_bytes())
    return None


@dataclass
class _Sender:
    client: RegistryClient
    compression: Compression
    uploads: int
    bar: "tqdm[Any]"
    offered: Mapping[str, Descriptor]
    # Set when one upload fails or the user interrupts, so that the others end too.
    stopped: Event = field(default_factory=Event)
    uploaded: list[int] = field(default_factory=list)
    sent_bytes: int = 0

    def progress(self) -> str:
        return f"the layers to be compressed and sent: {size(self.sent_bytes)} sent so far"

    def prepare(self, layer: Layer) -> None:
        """Do what must come before the first request."""
        record = _read_record(layer, self.compression)
        if record and (neighbour := self._find_neighbour(record)):
            self.client.connection.also_read([neighbour])
        host = self.client.repository.host
        limit = limits_of(host).compressed_bytes
        if limit and layer.size > limit:
            packed = compress_layer(layer, self.compression, len).size
            if packed > limit:
                raise FailedError(
                    f"{host} takes at most {size(limit)} in a layer, and the layer "
                    f"{layer.digest[7:19]} is {size(packed)} when compressed. Nothing was sent. "
                    "A layer is only over 2 GB if one package or file is: keep that out of the "
                    "image, or use another registry."
                )

    def send(self, layer: Layer) -> Descriptor:
        record = _read_record(layer, self.compression)
        if record and self.client.has_blob(record.blob.digest, self._find_neighbour(record)):
            blob = record.blob
        elif (offered := self.offered.get(layer.digest)) and self.client.has_blob(offered.digest):
            return offered
        else:
            blob = self._compress_and_upload(layer)
        remember_blob(layer, blob, self.client.repository)
        return blob

    def _find_neighbour(self, record: _BlobRecord) -> str | None:
        """Return the path of another repository of this registry that has the blob."""
        here = self.client.repository
        for name in record.repositories:
            host, _, path = name.partition("/")
            if host == here.host and path != here.path:
                return path
        return None

    def _compress_and_upload(self, layer: Layer) -> Descriptor:
        with temporary_file() as file:
            # On a disk that is nearly full, compressing twice is better than failing.
            is_kept = shutil.disk_usage(cache_folder()).free > self.uploads * layer.size
            log.debug("compress %s; keep its blob until it is sent: %s", layer.digest, is_kept)

            def write(chunk: bytes) -> None:
                self._advance(0)
                if is_kept:
                    file.write(chunk)

            blob = compress_layer(layer, self.compression, write)
            file.flush()
            if is_kept:
                chunks = partial(OpenFile(file).read, 0, blob.size)
            else:
                chunks = partial(layer.compressed, self.compression)
            if not self.client.has_blob(blob.digest):
                self.bar.total = (self.bar.total or 0) + blob.size
                BlobUpload(self.client, blob, chunks, self._advance).run()
                self.uploaded.append(blob.size)
        return blob

    def _advance(self, count: int) -> None:
        if self.stopped.is_set():
            raise FailedError("The push was stopped.")
        self.sent_bytes += count
        self.bar.update(count)


@dataclass
class BlobUpload:
    """Stream one large blob, and resume it if the connection breaks.

    All of it goes in one PATCH request, as from Docker: some registries take no smaller parts.
    """

    client: RegistryClient
    blob: Descriptor
    # Each call gives the blob from its start.
    chunks: Callable[[], Iterator[bytes]]
    advance: Callable[[int], object]
    _url: str = ""
    _offset: int = 0
    _shown: int = 0
    _may_resume: bool = True

    def run(self) -> None:
        host, name = self.client.repository.host, f"layer {self.blob.digest[7:19]}"
        time_limit = limits_of(host).upload_seconds
        retries = network.Retries(self.client.connection.origin)
        while True:
            started, offset = time.monotonic(), self._offset
            try:
                return self._send_rest()
            except CudamatrixError as error:
                seconds = time.monotonic() - started
                is_transient = isinstance(error, HostError) and not isinstance(error, DeniedError)
                # Some registries tell how much has arrived, and then do not take the rest.
                starts_over = bool(offset) and isinstance(error, FailedError)
                failure = network.NetworkError(error.event, "", is_transient or starts_over)
                tries_again = retries.wait(failure)
                if starts_over:
                    self._url, self._offset, self._may_resume = "", 0, False
                elif tries_again:
                    self._ask_offset()
                # Unless the registry has kept a part, another try would run out of time too.
                if time_limit and seconds >= time_limit and self._offset <= offset:
                    raise HostError(
                        f"{error}\n{too_slow(host, self.blob.size, time_limit)}"
                    ) from None
                if not tries_again:
                    when = f"of {size(self.blob.size)}, {seconds:.0f} s into its upload"
                    raise type(error)(f"{error}\nThat was {name}, {when}.") from None
            note(f"  the upload of {name} broke off, and is tried again")

    def _send_rest(self) -> None:
        self._url = self._url or self.client.start_upload()
        if len(self):
            headers = dict(OCTET_STREAM)
            if self._offset:
                headers["Content-Range"] = f"{self._offset}-{self.blob.size - 1}"
            reply = self.client.connection.request(
                "PATCH", self._url, headers=headers, data=self, timeout=UPLOAD_TIMEOUT
            )
            self._url = self.client.upload_url(reply)
        self.client.finish_upload(self._url, self.blob.digest)

    def _ask_offset(self) -> None:
        """Ask how much has arrived. If the registry has dropped the upload, it starts again."""
        url, self._url, self._offset = self._url, "", 0
        if not url or not self._may_resume:
            return
        with suppress(CudamatrixError):
            reply = self.client.connection.request("GET", url)
            # "0-0" is also what a registry says of an empty upload.
            kept = re.fullmatch(r"(?:bytes=)?0-([1-9][0-9]{0,17})", reply.headers.get("Range", ""))
            if kept:
                self._url = self.client.upload_url(reply) if "Location" in reply.headers else url
                self._offset = min(int(kept[1]) + 1, self.blob.size)

    # With these two, requests streams under a Content-Length, and can start over for a new token.
    def __len__(self) -> int:
        return self.blob.size - self._offset

    def __iter__(self) -> Iterator[bytes]:
        end = 0
        for chunk in self.chunks():
            start, end = end, end + len(chunk)
            if end > self._offset:
                yield chunk[max(0, self._offset - start) :]
                self.advance(end - self._shown)
                self._shown = end


def too_slow(host: str, layer_bytes: int, seconds: int) -> str:
    return (
        f"{host} ends an upload after {seconds / 60:g} minutes, so this layer of "
        f"{size(layer_bytes)} needs {layer_bytes * 8 / 1e6 / seconds:.0f} Mbit/s to itself. "
        "Send one layer at a time with `--uploads 1`, or push from a faster network."
    )
