"""Read and write expected.json, which records beside the lock the image ids that a set of inputs must give."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from cudamatrix.errors import InputError
from cudamatrix.files import write_text
from cudamatrix.image.build.builder import Built
from cudamatrix.image.build.contents import contents_digest
from cudamatrix.image.build.plan import Plan
from cudamatrix.image.engine import Engine

RECORD_FILE = "expected.json"


class RecordedImage(BaseModel):
    engine: str
    image_id: str
    layers: list[str]


class Expected(BaseModel):
    """The file expected.json. `contents` is valid on every engine, and each of `images` on one kind of engine."""

    version: Literal[1] = 1
    inputs: str
    contents: str
    images: list[RecordedImage]

    @property
    def image_ids(self) -> list[str]:
        return [image.image_id for image in self.images]

    def made_by(self, engine: Engine) -> RecordedImage | None:
        return next((image for image in self.images if image.engine == engine_kind(engine)), None)


def engine_kind(engine: Engine) -> str:
    """Return the engine's version and storage driver, which decide how it writes layers: "docker 20.10 overlay2"."""
    return f"{'.'.join(engine.name.split('.')[:2])} {engine.info.get('Driver')}"


def expected_path(plan: Plan) -> Path:
    return plan.matrix.folder_of(plan.row) / RECORD_FILE


def read_expected(plan: Plan) -> Expected | None:
    """Return the record for the plan's inputs, or None if there is none or it is stale."""
    expected = _read(expected_path(plan))
    return expected if expected and expected.inputs == plan.inputs else None


def record_state(plan: Plan) -> Literal["current", "stale", "none"]:
    """A record is stale if it was made from other inputs than the image now has."""
    return "none" if not expected_path(plan).exists() else "current" if read_expected(plan) else "stale"


def stale_warning(plan: Plan) -> str:
    return (
        f"warning: {expected_path(plan)} is stale: the lock, a template, the probe or a copied file has changed "
        f"since it was recorded. Run `cudamatrix build {plan.row.id} --record`."
    )


def _read(path: Path) -> Expected | None:
    if not path.exists():
        return None
    try:
        return Expected.model_validate_json(path.read_text(encoding="utf-8-sig", errors="replace"))
    except ValidationError:
        raise InputError(f"{path} is not a record of format version 1. Restore it, or delete it.") from None


def write_expected(plan: Plan, expected: Expected) -> None:
    write_text(expected_path(plan), expected.model_dump_json(indent=2) + "\n")


def is_as_recorded(engine: Engine, expected: Expected, reference: str, image_id: str) -> bool:
    """Whether the image has a recorded id, or else the recorded contents: other engines give other ids."""
    return image_id in expected.image_ids or contents_digest(engine, reference) == expected.contents


def record(engine: Engine, plan: Plan, built: Built) -> None:
    """Record the built image in expected.json. Ids from other engines are kept if their contents are the same."""
    old, contents = read_expected(plan), contents_digest(engine, built.reference)
    ours = RecordedImage(engine=engine_kind(engine), image_id=built.image_id, layers=[*built.layers])
    others = [image for image in old.images if image.engine != ours.engine] if old and old.contents == contents else []
    images = sorted([*others, ours], key=lambda image: image.engine)
    write_expected(plan, Expected(inputs=plan.inputs, contents=contents, images=images))
