"""Pull an image by its reference, on a host without a checkout. The image describes itself.

Its lock and its report are kept in the cache, so `verify` and `run` then need no registry.
"""

import platform
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from cudamatrix.errors import FailedError, InputError
from cudamatrix.files import write_text
from cudamatrix.formats import parse_stored
from cudamatrix.image.built import describe_image, require_built
from cudamatrix.image.described import DescribedPlan, describe_plan, pulled_folder
from cudamatrix.image.engine import Engine
from cudamatrix.image.inspected import canonical_config, is_unedited
from cudamatrix.image.layers.oci import sha256_digest
from cudamatrix.image.model import Image
from cudamatrix.image.tags import checkout_tag
from cudamatrix.lock.model import Lock, read_lock
from cudamatrix.matrix.model import Row
from cudamatrix.publish.download import download_image
from cudamatrix.publish.pull import Puller, PullResult
from cudamatrix.publish.registry.attachments import LOCK, REPORT, read_attached
from cudamatrix.publish.registry.client import RegistryClient, open_registry
from cudamatrix.publish.registry.repository import Reference
from cudamatrix.rules.stack import Stack
from cudamatrix.rules.target import AMD64, DEFAULT_TARGET, processor_named
from cudamatrix.rules.versions import DottedVersion
from cudamatrix.text import decode
from cudamatrix.verify.report import CheckResult, Report, read_report


@dataclass(frozen=True)
class PulledImage:
    plan: DescribedPlan
    # In the engine, if one was given, or else in the registry.
    image: Image
    # The publisher's newest.
    report: Report | None

    @property
    def not_run(self) -> list[CheckResult]:
        """What only a checkout can verify."""
        if not (self.report and self.report.tests):
            return []
        detail = "the project's own tests are in its checkout. `--tests PATH` runs a copy of them"
        return [CheckResult(name="own-tests", level="static", status="not-run", detail=detail)]


def references_among(names: Sequence[str], has_checkout_options: bool) -> list[Reference]:
    """Parse a command's arguments if they are references. It returns none if they are ids."""
    references = [Reference.parse(name) for name in names if Reference.is_one(name)]
    if references and (len(references) < len(names) or has_checkout_options):
        raise InputError(
            "A reference names its registry and its image by itself. "
            "Give no id, --all, --registry or --tag beside it."
        )
    return references


def pull_reference(
    puller: Puller, reference: Reference, save_in: Path | None = None
) -> tuple[PulledImage, PullResult]:
    client, engine = puller.client, puller.engine
    # Of a tag with both platforms, take the one that runs there.
    processor = (engine.processor if engine else processor_named(platform.machine())) or AMD64
    stack = Stack(DottedVersion.parse("0"), (), processor=processor)
    unknown = Row(reference.name, stack, target=DEFAULT_TARGET.on(processor))
    image = client.image(reference.name, unknown)
    if image is None:
        raise FailedError(f"{reference.repository} has no {reference.name}. Check the reference.")
    if puller.checker:
        puller.checker.require_signed(image.reference)
    reports, lock = puller.read_reports(image), _read_lock(client, image)
    report = next(iter(reports), None)
    plan = describe_plan(str(reference), image.config, lock, report.allow if report else {})
    image = replace(image, row=plan.row, lock=lock)

    folder = pulled_folder(image.image_id)
    if lock:
        write_text(folder / LOCK.filename, lock.to_text())
    if report:
        write_text(folder / REPORT.filename, report.to_text())
    if engine:
        download_image(engine, client, image, plan.matrix)
        own = checkout_tag(plan.matrix, plan.row)
        if not reference.is_digest:
            engine.tag(own, str(reference))
    if save_in:
        puller.save_attachments(image, reports, save_in / plan.row.id)
    tag = str(reference) if engine and not reference.is_digest else None
    return PulledImage(plan, image, report), puller.describe(image, "reference", reports, tag)


def find_reference(reference: Reference, engine: Engine | None, *, needs_lock: bool) -> PulledImage:
    """As `docker run` does, take the engine's image, and pull only one that it lacks."""
    found = engine and _find_in_engine(reference, engine)
    if not found or (needs_lock and found.image.lock is None):
        puller = Puller(open_registry(reference.repository, engine), engine)
        found = pull_reference(puller, reference)[0]
        if engine:
            found = replace(found, image=require_built(engine, found.plan))
    if needs_lock and not found.plan.lock.layers:
        raise FailedError(
            f"{reference} has no lock attached, so its packages are not known.",
            remedy="Push it without --no-attachments, or verify it by its id in a checkout.",
        )
    return found


def _read_lock(client: RegistryClient, image: Image) -> Lock | None:
    for data in read_attached(client, client.manifest_of(image).descriptor, LOCK):
        with suppress(InputError):  # It is of a later format, or anyone's.
            return parse_stored(decode(data), LOCK.filename, "lock", Lock, "")
    return None


def _find_in_engine(reference: Reference, engine: Engine) -> PulledImage | None:
    inspected = engine.inspect(str(reference))
    if inspected is None or not is_unedited(engine, inspected):
        return None
    config = canonical_config(engine, inspected)
    folder = pulled_folder(sha256_digest(config))
    lock = report = None
    with suppress(OSError, InputError):
        lock = read_lock(folder / LOCK.filename)
        report = read_report(folder / REPORT.filename)
    plan = describe_plan(str(reference), config, lock, report.allow if report else {})
    engine.tag(inspected["Id"], checkout_tag(plan.matrix, plan.row))
    image = replace(describe_image(engine, plan.row, plan, inspected), lock=lock)
    return PulledImage(plan, image, report)
