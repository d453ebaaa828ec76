"""Find a row's image in a registry, judge it before any layer is downloaded, and pull it by digest.

Anyone who can write to the registry can write a label or an attachment. So only the id in the
row's record, or a signature, proves anything. `Match` says how much was checked.
"""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from cudamatrix.console import note
from cudamatrix.errors import FailedError, InputError
from cudamatrix.formats import parse_stored, read_stored
from cudamatrix.image.engine import Engine
from cudamatrix.image.model import ID_LABEL, INPUTS_LABEL, Image
from cudamatrix.image.plan import Plan, expected_path, read_expected
from cudamatrix.image.tags import tags_of
from cudamatrix.matrix.model import Matrix, Row
from cudamatrix.outputs import require_own, write_output
from cudamatrix.publish import FILES
from cudamatrix.publish.download import download_image
from cudamatrix.publish.push import PUSH_FILE, PushRecord
from cudamatrix.publish.registry.attachments import (
    REPORT,
    SBOM,
    AttachmentKind,
    read_attached,
)
from cudamatrix.publish.registry.client import RegistryClient, open_registry
from cudamatrix.publish.registry.repository import Repository, immutable_tag
from cudamatrix.publish.release import SourceCommit
from cudamatrix.publish.signatures import SignatureChecker
from cudamatrix.run.commands import run_line
from cudamatrix.templating import render_text
from cudamatrix.text import decode
from cudamatrix.verify.records import current_plan
from cudamatrix.verify.report import Report

log = logging.getLogger(__name__)

Match = Literal["expected", "same-inputs", "other-inputs", "no-lock", "reference"]
MATCH_TEXTS: dict[Match, str] = {
    "expected": "It has the expected image id.",
    "same-inputs": (
        "Its label names your inputs. No image id is recorded (`build --record`), "
        "so that was not checked."
    ),
    "other-inputs": (
        "warning: it came from other inputs than your lock, templates and version of cudamatrix, "
        "so its image id was not checked, and it may lack your security updates."
    ),
    "no-lock": "The row has no current lock, so neither its inputs nor its image id were checked.",
    "reference": "It was named by its reference, so it was compared with no checkout.",
}


@dataclass(frozen=True)
class PullResult:
    image: Image
    match: Match
    # The newest for each GPU model and for no GPU, the newest first.
    reports: list[Report]
    # None unless the engine has it.
    tag: str | None
    signer: str | None
    source: SourceCommit | None

    @property
    def run_lines(self) -> dict[str, str]:
        jetson = self.image.row.stack.is_for_jetson
        lines = run_lines(
            self.image.reference, for_this_host=True, tls=self.image.tls, jetson=jetson
        )
        if self.tag:
            lines["docker"] = run_line("docker", self.tag, for_this_host=True, jetson=jetson)
        return lines

    def to_json(self) -> dict[str, Any]:
        repository, _, digest = self.image.reference.partition("@")
        return {
            "id": self.image.row.id,
            "digest": digest,
            "image_id": self.image.image_id,
            "repository": repository,
            "tag": self.tag,
            "match": self.match,
            "signed": self.signer is not None,
            "source": self.source and self.source._asdict(),
            "reports": [report.model_dump() for report in self.reports],
            "run": self.run_lines,
        }

    def to_text(self, runtime: str) -> str:
        checked, line = MATCH_TEXTS[self.match], self.run_lines[runtime]
        return render_text(FILES / "pulled.txt.j2", **vars(self), checked=checked, run_line=line)


@dataclass(frozen=True)
class Puller:
    client: RegistryClient
    # Without one, the image is only checked.
    engine: Engine | None
    checker: SignatureChecker | None = None

    def pull(self, matrix: Matrix, row: Row, tag: str | None, save_in: Path | None) -> PullResult:
        plan = current_plan(matrix, row)
        image, match = find_image(self.client, row, plan, tag)
        if self.checker:
            self.checker.require_signed(image.reference)
        reports = self.read_reports(image)
        if self.engine:
            download_image(self.engine, self.client, image, matrix)
        if save_in:
            self.save_attachments(image, reports, save_in / row.id)
        local_tag = tags_of(matrix, row)[0] if self.engine else None
        return self.describe(image, match, reports, local_tag)

    def describe(
        self, image: Image, match: Match, reports: list[Report], tag: str | None
    ) -> PullResult:
        signer = self.checker.signer.name if self.checker else None
        source = SourceCommit.read(self.client.manifest_of(image).parsed.annotations)
        return PullResult(image, match, reports, tag, signer, source)

    def _read_documents(self, image: Image, kind: AttachmentKind) -> list[bytes]:
        if self.checker:
            return self.checker.read_signed(image.reference, kind.predicate_type)
        return read_attached(self.client, self.client.manifest_of(image).descriptor, kind)

    def read_reports(self, image: Image) -> list[Report]:
        reports = []
        for data in self._read_documents(image, REPORT):
            with suppress(InputError):  # It is of a later format, or anyone's.
                reports.append(parse_stored(decode(data), REPORT.filename, "report", Report, ""))
        newest: dict[str, Report] = {}
        for report in sorted(reports, key=lambda report: report.date, reverse=True):
            if report.image_id == image.image_id:
                newest.setdefault(str((report.gpu or {}).get("name")), report)
        return list(newest.values())

    def save_attachments(self, image: Image, reports: list[Report], folder: Path) -> None:
        newest_first = {
            REPORT.filename: [report.to_text() for report in reports],
            SBOM.filename: list(map(decode, self._read_documents(image, SBOM))),
        }
        signed = "signed " if self.checker else ""
        for name, texts in newest_first.items():
            if texts:
                require_own(folder / name, image.row.id)
                write_output(folder / name, texts[0])
            else:
                note(f"  no {signed}{name} is attached, so none was saved")


def run_lines(
    reference: str, *, for_this_host: bool, tls: bool = True, jetson: bool = False
) -> dict[str, str]:
    """For each runtime, return the line that downloads the image and starts it."""
    images = {"docker": reference, "podman": reference, "apptainer": f"docker://{reference}"}
    return {
        runtime: run_line(runtime, image, for_this_host=for_this_host, tls=tls, jetson=jetson)
        for runtime, image in images.items()
    }


def find_pushed(registry: str | None, engine: Engine | None, plan: Plan) -> Image | None:
    """Find the image of the plan's inputs, for a cluster whose nodes pull it.

    Look in `registry`, else in the matrix's, else where it was last pushed. None if none is known.
    """
    row = plan.row
    named = registry or plan.matrix.registry
    if not named:
        try:
            path = plan.matrix.results_of(row) / PUSH_FILE
            named = read_stored(path, "push record", PushRecord, "").repository
        except (OSError, InputError):
            return None
    client = open_registry(Repository.parse(named), engine)
    return find_image(client, row, plan)[0]


def find_image(
    client: RegistryClient, row: Row, plan: Plan | None, tag: str | None = None
) -> tuple[Image, Match]:
    """Look up the row's image, and compare it with the local inputs and the recorded id.

    `plan` is None if the row has no current lock. Only `tag` can ask for other inputs.
    """
    name = tag or row.id
    image = client.image(name, row)
    expected = read_expected(plan) if plan else None
    recorded_id = expected.image_id if expected else None
    if plan and image and image.image_id == recorded_id:
        return replace(image, lock=plan.lock), "expected"

    # The moving tag follows the latest push. The recorded image may still be under its own tag.
    recorded_tag = recorded_id and immutable_tag(row.id, recorded_id)
    recorded = _find_recorded(client, row, recorded_id)
    if recorded:
        remedy = (
            f"Nothing was pulled. The expected image is still there: add `--tag {recorded_tag}`."
        )
    else:
        remedy = f"Nothing was pulled. `cudamatrix build {row.id}` makes the image here."
    if image:
        _require_row(image, f"{name} in {client.repository}", remedy)

    if plan and image and (image.labels.get(INPUTS_LABEL) == plan.inputs or name == recorded_tag):
        if recorded_id is None:
            return replace(image, lock=plan.lock), "same-inputs"
        raise FailedError(
            f"{name} in {client.repository} is the image {image.image_id}, but "
            f"{expected_path(plan)} has {recorded_id} for the inputs that it claims. "
            f"The tag was moved, or the build did not repeat. {remedy}"
        )
    if plan and recorded and not tag:
        note(f"{row.id}: the moving tag is not of your inputs, so taking {recorded_tag}")
        return replace(recorded, lock=plan.lock), "expected"
    if image is None:
        raise FailedError(
            f"{client.repository} has no {name}. Check the registry's name, "
            f"or make the image here with `cudamatrix build {row.id}`."
        )
    if tag is None:
        why = "was built from other inputs than the row has now"
        if plan is None:
            why = "cannot be compared with the row, which has no current lock"
        own_tag = immutable_tag(row.id, image.image_id)
        raise FailedError(
            f"{row.id} in {client.repository} {why}, so nothing was pulled.",
            remedy=f"Check out the commit that it came from, or build, verify and push this one. "
            f"To take it all the same, name it: `cudamatrix pull {row.id} --tag {own_tag}`.",
        )
    return image, "other-inputs" if plan else "no-lock"


def _find_recorded(client: RegistryClient, row: Row, recorded_id: str | None) -> Image | None:
    if recorded_id:
        with suppress(FailedError):
            image = client.image(immutable_tag(row.id, recorded_id), row)
            if image and image.image_id == recorded_id:
                return image
    return None


def _require_row(image: Image, where: str, remedy: str) -> None:
    holds = image.labels.get(ID_LABEL)
    if holds != image.row.id:
        other = f"the image {holds[:200]}" if holds else "an image that cudamatrix did not build"
        raise FailedError(f"{where} is not {image.row.id}: the tag was moved to {other}. {remedy}")
