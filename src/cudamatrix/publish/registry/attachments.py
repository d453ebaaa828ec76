"""Files attached to an image as OCI 1.1 referrers, which is where `oras discover` and scanners look."""

from contextlib import suppress
from dataclasses import dataclass

from cudamatrix.errors import FailedError
from cudamatrix.image.layers.oci import INDEX, MANIFEST
from cudamatrix.publish.registry.client import Descriptor, Manifest, RegistryClient
from cudamatrix.publish.registry.connection import DeniedError

_CREATED = "org.opencontainers.image.created"
_TITLE = "org.opencontainers.image.title"
_EMPTY = b"{}"
_ATTEMPTS = 3


@dataclass(frozen=True)
class AttachmentKind:
    media_type: str
    filename: str


REPORT = AttachmentKind("application/vnd.cudamatrix.report.v1+json", "report.json")
SBOM = AttachmentKind("application/vnd.cyclonedx+json", "sbom.cdx.json")


def attach(
    client: RegistryClient, subject: Descriptor, kind: AttachmentKind, data: bytes, created: str | None = None
) -> str:
    """Attach a file to the image `subject`, and return the attachment's digest. Attaching it again changes nothing."""
    annotations = {_CREATED: created} if created else None
    manifest = Manifest(
        schema_version=2,
        media_type=MANIFEST,
        artifact_type=kind.media_type,
        config=Descriptor.of("application/vnd.oci.empty.v1+json", _EMPTY),
        layers=[Descriptor.of(kind.media_type, data, annotations={_TITLE: kind.filename})],
        subject=subject,
        annotations=annotations,
    ).to_bytes()
    entry = Descriptor.of(MANIFEST, manifest, artifact_type=kind.media_type, annotations=annotations)
    client.put_blob(_EMPTY)
    client.put_blob(data)
    if not client.put_manifest(entry.digest, MANIFEST, manifest):
        _add_to_index(client, subject, entry)
    return entry.digest


def attached(client: RegistryClient, subject: Descriptor, kind: AttachmentKind, limit: int = 1) -> list[bytes]:
    """Return the contents of the newest `limit` attachments of this kind, newest first."""
    entries = (_referrers(client, subject) or _index(client, subject)).manifests
    wanted = [entry for entry in entries or () if entry.artifact_type == kind.media_type]
    wanted.sort(key=lambda entry: (entry.annotations or {}).get(_CREATED, ""))
    found = (client.manifest(entry.digest) for entry in reversed(wanted[-limit:]))
    return [client.blob(stored.manifest.layers[0].digest) for stored in found if stored and stored.manifest.layers]


def _referrers(client: RegistryClient, subject: Descriptor) -> Manifest | None:
    """List the attachments through the referrers API. None if the registry lacks that API or lists nothing."""
    # Without this API a registry should response 404, but a gateway before it may refuse a path that it does not know.
    with suppress(FailedError, DeniedError):
        response = client.connection.request("GET", f"referrers/{subject.digest}", headers={"Accept": INDEX})
        if response.status != 404:
            listed = client.parse(Manifest, response.body, "The list of attachments")
            return listed if listed.manifests else None
    return None


def _index_tag(subject: Descriptor) -> str:
    """Return the tag of the index that lists attachments on registries without the referrers API."""
    return subject.digest.replace(":", "-")


def _index(client: RegistryClient, subject: Descriptor) -> Manifest:
    stored = client.manifest(_index_tag(subject))
    # GitLab reads the tag as a digest while it does not exist, and answers with the image.
    if stored is None or stored.descriptor.digest == subject.digest:
        return Manifest(schema_version=2, media_type=INDEX, manifests=[])
    if stored.descriptor.media_type != INDEX:
        raise FailedError(f"{client.repository}:{_index_tag(subject)} should list attachments, but is no OCI index.")
    return stored.manifest


def _add_to_index(client: RegistryClient, subject: Descriptor, entry: Descriptor) -> None:
    """Add an attachment to the fallback index.

    Registries have no compare-and-swap, so the index is read back in case another push overwrote it.
    """
    for attempt in range(_ATTEMPTS + 1):
        index = _index(client, subject)
        if any(listed.digest == entry.digest for listed in index.manifests or ()):
            return
        if attempt < _ATTEMPTS:
            # A registry refuses an index that names a manifest which has been deleted since.
            kept = [listed for listed in index.manifests or () if client.manifest(listed.digest)]
            index.manifests = [*kept, entry]
            client.put_manifest(_index_tag(subject), INDEX, index.to_bytes())
    raise FailedError(f"{client.repository} did not keep the list of attachments under {_index_tag(subject)}.")
