"""Error messages and their meanings. signatures.toml explains the fields."""

import re
from functools import cache
from typing import Annotated, Literal

from pydantic import Field, PlainValidator

from cudamatrix.findings import Cause
from cudamatrix.rules.facts import Record, Regex, load_facts

Cure = Literal["image", "rebuild", "compiler", "host", "none"]


def _compile(pattern: str) -> re.Pattern[str]:
    # Joining a line that was wrapped at a space loses that space.
    return re.compile(re.sub(r"(?<=[a-z]) (?=[a-z])", " ?", pattern), re.ASCII)


_Patterns = tuple[Annotated[re.Pattern[str], PlainValidator(_compile)], ...]


class Signature(Record):
    name: str = ""
    patterns: _Patterns = ()
    status: int | None = None
    ignore: Regex = ""
    instead: dict[str, str] = Field(default_factory=dict)
    cause: Cause | None = None
    benign: str = ""
    weight: Literal["failure", "symptom", "hint"] = "failure"
    cure: Cure = "image"
    detail: str = ""
    message: str = ""
    remedy: str = ""
    rival: str = ""
    settled: str = ""
    check: str = ""


class SignatureFacts(Record):
    context: dict[str, _Patterns]
    entries: dict[str, Signature]


@cache
def signature_facts() -> SignatureFacts:
    return load_facts("signatures", SignatureFacts)


@cache
def signatures() -> dict[str, Signature]:
    return {name: entry.model_copy(update={"name": name}) for name, entry in signature_facts().entries.items()}


def contexts() -> dict[str, tuple[re.Pattern[str], ...]]:
    return signature_facts().context
