"""Push a verified image, with its SBOM and report.

The moving tag is updated last, so it never points to a partial image or to one without its report.
"""

from typing import Literal

from pydantic import BaseModel

from cudamatrix.console import note
from cudamatrix.errors import CudamatrixError, FailedError, InputError
from cudamatrix.files import write_text
from cudamatrix.image.build.builder import Built, require_built
from cudamatrix.image.build.expected import expected_path, is_as_recorded, read_expected
from cudamatrix.image.build.plan import Plan
from cudamatrix.image.engine import Engine
from cudamatrix.publish.registry.attachments import REPORT, SBOM, attach
from cudamatrix.publish.registry.client import RegistryClient, RemoteImage
from cudamatrix.publish.registry.connection import DeniedError
from cudamatrix.publish.registry.progress import transfer
from cudamatrix.publish.registry.repository import MAX_TAG, immutable_tag
from cudamatrix.publish.sbom import sbom_of
from cudamatrix.verify.report import Report, read_report, report_path


class Pushed(BaseModel):
    """The file pushed.json. `tags` holds the moving tag, then the immutable tag."""

    version: Literal[1] = 1
    id: str
    image_id: str
    repository: str
    digest: str
    tags: list[str]


def push(engine: Engine, client: RegistryClient, plan: Plan) -> Pushed:
    if len(plan.row.id) > MAX_TAG:
        raise InputError(f"{plan.row.id} is longer than a tag's limit of {MAX_TAG} characters. Split its row.")
    built = require_built(engine, plan)
    report = _passed_report(plan, built)
    _require_expected(engine, plan, built)
    sbom, tag = sbom_of(plan, built.image_id), immutable_tag(built.id, built.image_id)

    note(f"{built.id}: pushing to {client.repository}")
    # Another engine may compress the same layers to another digest, so an image that is there is not sent again.
    remote = _existing_image(client, tag) or _upload(engine, client, built, tag)
    if remote.image_id != built.image_id:
        raise FailedError(
            f"{client.repository}:{tag} should be the image {built.image_id}, and is {remote.image_id}. "
            "Someone has moved that tag, which never should move. Delete it in the registry, and push again."
        )
    subject = remote.stored.descriptor
    attach(client, subject, SBOM, sbom.encode())
    attach(client, subject, REPORT, (report.model_dump_json(indent=2) + "\n").encode(), report.date)
    current = client.manifest(built.id)
    if current is None or current.descriptor.digest != remote.digest:
        client.put_manifest(built.id, subject.media_type, remote.stored.data)

    pushed = Pushed(
        id=built.id,
        image_id=built.image_id,
        repository=str(client.repository),
        digest=remote.digest,
        tags=[built.id, tag],
    )
    folder = plan.matrix.make_results_folder(plan.row)
    write_text(folder / SBOM.filename, sbom)
    write_text(folder / "pushed.json", pushed.model_dump_json(indent=2) + "\n")
    return pushed


def _passed_report(plan: Plan, built: Built) -> Report:
    path = report_path(plan.matrix, plan.row)
    report = read_report(path) if path.exists() else None
    if report is None:
        reason = "it has not been verified"
    elif report.image_id != built.image_id:
        reason = f"its report is of another build, {report.image_id}"
    elif not report.is_for_row(plan.matrix, plan.row):
        reason = "its tests or its `allow:` have changed since it was verified"
    elif report.status != "passed":
        reason = f"it failed verification ({report.summary()})"
    else:
        return report
    raise FailedError(f"{built.id} is not pushed, because {reason}. Run `cudamatrix verify {built.id}`.")


def _require_expected(engine: Engine, plan: Plan, built: Built) -> None:
    expected = read_expected(plan)
    if expected and not is_as_recorded(engine, expected, built.reference, built.image_id):
        raise FailedError(
            f"{built.id} is not pushed, because `pull` would refuse it: it is {built.image_id}, and "
            f"{expected_path(plan)} has other contents for the same inputs. "
            f"`cudamatrix reproduce {built.id}` shows what differs."
        )


def _existing_image(client: RegistryClient, tag: str) -> RemoteImage | None:
    try:
        return client.image(tag)
    except DeniedError:
        # A registry may deny reading a repository that does not exist yet. If we may not write either, this says so.
        client.connection.request("POST", "blobs/uploads/")
        return None


def _upload(engine: Engine, client: RegistryClient, built: Built, tag: str) -> RemoteImage:
    name = f"{client.repository}:{tag}"
    named_before = engine.inspect(name) is not None
    engine.tag(built.reference, name)
    try:
        with transfer(built.size) as advance:
            engine.push(name, client.connection.login.for_engine(), advance)
    except CudamatrixError as error:
        reason = client.connection.without_secrets(str(error))
        raise type(error)(f"{reason}\nNo tag has moved. Push again: the layers that arrived are kept.") from None
    finally:
        if not named_before:
            engine.remove(name)
    remote = client.image(tag)
    if remote is None:
        raise FailedError(f"The engine pushed {name}, but it is not there. Does that name mean another host to it?")
    return remote
