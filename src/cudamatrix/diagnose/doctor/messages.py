"""Find the known error messages in a report, and read each in its setting."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from cudamatrix.diagnose.doctor.circumstances import Setting
from cudamatrix.diagnose.doctor.clue import Clue, Weight
from cudamatrix.diagnose.doctor.details import DETAILS
from cudamatrix.diagnose.doctor.paste import Paste
from cudamatrix.findings import Finding
from cudamatrix.rules.facts.gpus import capability
from cudamatrix.rules.facts.signatures import Signature, signatures

_WEIGHTS = {"failure": Weight.FAILURE, "symptom": Weight.SYMPTOM, "hint": Weight.HINT}
_UNNAMED = {"library": "a CUDA library", "file": "a header"}
# A pattern whose first matches are all to be ignored is given up, so that a log full of them stays quick.
_TRIES = 200
# Tracebacks list the numbered lines around the one that failed, and those hold the text of other errors.
_LISTED_SOURCE = re.compile(r"""\d{1,5} (?:raise |assert |warnings\.|f?["'])""")
_STATUS = re.compile(
    r"cu(?:da(?:rt)?(?: runtime| driver)?(?: library)?(?: init| initialization)?|init|dagetdevicecount)(?:\(\d?\))?:? ?"
    r"(?:error|err|failure|failed|returned)(?: with)?(?: error)?(?: code| status)?[ :=(\[#]{1,4}(\d{2,3})\b(?![.:-]\d)"
    r"|cudagetdevicecount .{0,80}?(?:code|returned)[ :=]{1,3}(\d{2,3})\b",
    re.ASCII,
)


@dataclass(frozen=True)
class Sighting:
    signature: Signature
    place: int
    line: int
    evidence: str
    groups: dict[str, str]


def sightings(paste: Paste) -> list[Sighting]:
    """The first appearance of each signature."""
    found = []
    statuses: dict[int | None, re.Match[str]] = {}
    for status in _STATUS.finditer(paste.flat):
        statuses.setdefault(int(status[1] or status[2]), status)
    for signature in signatures().values():
        worded = (_first(pattern, signature.ignore, paste) for pattern in signature.patterns)
        matches = filter(None, (*worded, statuses.get(signature.status)))
        if match := min(matches, key=lambda match: match.start(), default=None):
            groups = {name: paste.text[slice(*match.span(name))] for name, text in match.groupdict().items() if text}
            start = match.start()
            found.append(Sighting(signature, start, paste.number_at(start), paste.evidence_at(*match.span()), groups))
    return sorted(found, key=lambda sighting: sighting.place)


def _first(pattern: re.Pattern[str], ignore: str, paste: Paste) -> re.Match[str] | None:
    for _, match in zip(range(_TRIES), pattern.finditer(paste.flat), strict=False):
        line = paste.line_at(*match.span(), reach=600).lower()
        if not _LISTED_SOURCE.match(line) and not (ignore and re.search(ignore, line)):
            return match
    return None


def clues_of(sighting: Sighting, setting: Setting) -> Iterator[Clue]:
    """The likeliest meaning, and its rival if the report does not tell them apart."""
    seen = sighting.signature
    meant = next((signatures()[name] for condition, name in seen.instead.items() if setting.holds(condition)), seen)
    weight = min(_WEIGHTS[seen.weight], _WEIGHTS[meant.weight])
    if meant.cause is None:
        return
    if not meant.rival or (meant.settled and setting.holds(meant.settled)):
        yield _clue(meant, weight, sighting, setting)
        return
    check = f"To tell which: {meant.check}"
    yield _clue(meant, weight, sighting, setting, "Most likely: ", check)
    yield _clue(signatures()[meant.rival], Weight.HINT, sighting, setting, "Less likely: ", check)


def _clue(
    meant: Signature, weight: Weight, sighting: Sighting, setting: Setting, rank: str = "", check: str = ""
) -> Clue:
    assert meant.cause is not None
    host = setting.host
    words = _UNNAMED | sighting.groups
    words |= {
        "gpu": host.gpus_text() if host.arch else "this GPU",
        "arch": capability(host.arch[0]) if host.arch else "X.Y",
        "sm": str(host.arch[0]) if host.arch else "XY",
        "foreign": next((f"{gpu.name} {gpu.foreign}" for gpu in host.gpus if gpu.foreign), ""),
    }
    detail = DETAILS[meant.detail](setting, sighting.groups) if meant.detail else ""
    remedy = "\n".join(filter(None, [meant.remedy.format_map(words), detail, check.format_map(words)]))
    message = rank + meant.message.format_map(words)
    finding = Finding(meant.cause, "error", message, sighting.evidence, remedy, line=sighting.line)
    return Clue(finding, weight, meant.cure, sighting.place)
