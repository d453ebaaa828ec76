"""Have the engine pull an image that `pull` has judged."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from tqdm import tqdm

from cudamatrix.console import note, size
from cudamatrix.errors import CudamatrixError, FailedError, HostError
from cudamatrix.image.engine import Engine
from cudamatrix.image.inspected import image_id
from cudamatrix.image.layers import oci
from cudamatrix.image.layers.entries import iter_chunks
from cudamatrix.image.layers.streams import END_OF_TAR
from cudamatrix.image.model import Image
from cudamatrix.image.saved import keep_config
from cudamatrix.image.tags import checkout_tag, give_tags, tags_of
from cudamatrix.matrix.model import Matrix
from cudamatrix.publish.registry.client import Descriptor, RegistryClient
from cudamatrix.publish.registry.repository import immutable_tag


def download_image(engine: Engine, client: RegistryClient, image: Image, matrix: Matrix) -> None:
    """Pull the image, check it, and give it the local tags that `build` would."""
    row, manifest = image.row, client.manifest_of(image)
    keep_config(engine, image.config)
    for there in map(engine.inspect, tags_of(matrix, row)):
        if there and image_id(engine, there) == image.image_id:
            note(f"{row.id}: up to date")
            _give_tags(engine, there["Id"], image, matrix)
            return
    if manifest.compression == "zstd" and re.match(r"docker (1\d|20)\.", engine.name):
        raise HostError(
            f"{row.id} was pushed with zstd, which {engine.name} cannot pull.",
            remedy=_gzip_remedy(client, image),
        )
    note(f"{row.id}: pulling at most {size(manifest.download_size)}")
    try:
        fetched = _pull_with_progress(engine, image, manifest.download_size)
    except CudamatrixError as error:
        raise type(error)(client.connection.redact(str(error))) from None
    if engine.uses_containerd_store and not engine.has_all_blobs(manifest.digest):
        # That store does not fetch a layer that it has unpacked from another blob, as after a
        # build. It then cannot describe or save the image.
        skipped = [blob for blob in manifest.blobs if blob.digest[7:19] not in fetched]
        engine.load(_archive_of_blobs(client, image, skipped, checkout_tag(matrix, row)))
    pulled = engine.inspect(image.reference)
    if pulled is None or image_id(engine, pulled) != image.image_id:
        raise FailedError(
            f"The engine pulled {image.reference}, but did not get the image {image.image_id}."
        )
    _give_tags(engine, pulled["Id"], image, matrix)


def _give_tags(engine: Engine, reference: str, image: Image, matrix: Matrix) -> None:
    before = engine.inspect(checkout_tag(matrix, image.row))
    if before and image_id(engine, before) != image.image_id:
        note(f"  this checkout's {image.row.id} was {image_id(engine, before)} until now")
    give_tags(engine, reference, matrix, image.row)


def _archive_of_blobs(
    client: RegistryClient, image: Image, blobs: Sequence[Descriptor], tag: str
) -> Iterator[bytes]:
    """Yield an OCI layout of the image with only these blobs. The engine has the rest."""
    for blob in {blob.digest: blob for blob in blobs}.values():
        with client.open_blob(blob) as file:
            yield from oci.file_member(oci.blob_path(blob.digest), blob.size, iter_chunks(file))
    for name, data in oci.index_files(client.manifest_of(image).descriptor.to_json(), tag).items():
        yield from oci.file_member(name, len(data), [data])
    yield END_OF_TAR


def _gzip_remedy(client: RegistryClient, image: Image) -> str:
    for infix in ("", "gzip"):
        tag = immutable_tag(image.row.id, image.image_id, infix)
        copy = client.image(tag, image.row)
        if copy and client.manifest_of(copy).compression == "gzip":
            return f"It is there with gzip too: add `--tag {tag}`."
    return "Use Docker 23 or newer, or Podman. Or have it pushed with `--compression gzip`."


def _pull_with_progress(engine: Engine, image: Image, total: int) -> set[str]:
    """Return the short digests of the blobs that the engine downloaded."""
    done: dict[str, int] = {}
    retried = set()

    def show(event: dict[str, Any]) -> None:
        layer, status = event.get("id", ""), event.get("status", "")
        if status.startswith("Retrying") and layer not in retried:
            retried.add(layer)
            note(f"  the transfer of layer {layer} broke off, and the engine is trying again")
        if status == "Downloading":
            done[layer] = (event.get("progressDetail") or {}).get("current", 0)
            bar.update(sum(done.values()) - bar.n)

    with tqdm(total=total, unit="B", unit_scale=True, leave=False, disable=None) as bar:
        engine.pull(image.reference, image.row.processor, dict(image.credentials), show)
    return set(done)
