"""Find the known error messages (signatures) in a report, and turn them into findings."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from cudamatrix.diagnose.doctor.conditions import Context
from cudamatrix.diagnose.doctor.details import DETAILS
from cudamatrix.diagnose.doctor.paste import Paste
from cudamatrix.diagnose.doctor.ranking import Weight, WeightedFinding
from cudamatrix.findings import Finding
from cudamatrix.rules.facts.gpus import capability
from cudamatrix.rules.facts.signatures import Signature, signatures

_WEIGHTS = {"failure": Weight.FAILURE, "symptom": Weight.SYMPTOM, "hint": Weight.HINT}
_DEFAULT_FIELDS = {"library": "a CUDA library", "file": "a header"}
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
class SignatureMatch:
    """Where a signature matched in a report. `groups` are the named groups of its regular expression."""

    signature: Signature
    offset: int
    line: int
    evidence: str
    groups: dict[str, str]


def match_signatures(paste: Paste) -> list[SignatureMatch]:
    """Return the first match of each signature, in report order."""
    found = []
    statuses: dict[int | None, re.Match[str]] = {}
    for status in _STATUS.finditer(paste.flat):
        statuses.setdefault(int(status[1] or status[2]), status)
    for signature in signatures().values():
        by_text = (_first(pattern, signature.ignore, paste) for pattern in signature.patterns)
        matches = filter(None, (*by_text, statuses.get(signature.status)))
        if match := min(matches, key=lambda match: match.start(), default=None):
            groups = {name: paste.text[slice(*match.span(name))] for name, text in match.groupdict().items() if text}
            start = match.start()
            found.append(
                SignatureMatch(signature, start, paste.number_at(start), paste.evidence_at(*match.span()), groups)
            )
    return sorted(found, key=lambda match: match.offset)


def _first(pattern: re.Pattern[str], ignore: str, paste: Paste) -> re.Match[str] | None:
    for _, match in zip(range(_TRIES), pattern.finditer(paste.flat), strict=False):
        line = paste.line_at(*match.span(), reach=600).lower()
        if not _LISTED_SOURCE.match(line) and not (ignore and re.search(ignore, line)):
            return match
    return None


def findings_of(match: SignatureMatch, context: Context) -> Iterator[WeightedFinding]:
    """Yield the likeliest cause of a matched message, and a second one if the report does not rule it out."""
    matched = match.signature
    signature = next(
        (signatures()[name] for condition, name in matched.instead.items() if context.holds(condition)), matched
    )
    weight = min(_WEIGHTS[matched.weight], _WEIGHTS[signature.weight])
    if signature.cause is None:
        return
    if not signature.rival or (signature.settled and context.holds(signature.settled)):
        yield _finding(signature, weight, match, context)
        return
    check = f"To tell which: {signature.check}"
    yield _finding(signature, weight, match, context, "Most likely: ", check)
    yield _finding(signatures()[signature.rival], Weight.HINT, match, context, "Less likely: ", check)


def _finding(
    signature: Signature, weight: Weight, match: SignatureMatch, context: Context, prefix: str = "", check: str = ""
) -> WeightedFinding:
    assert signature.cause is not None
    host = context.host
    fields = _DEFAULT_FIELDS | match.groups
    fields |= {
        "gpu": host.gpus_text() if host.arch else "this GPU",
        "arch": capability(host.arch[0]) if host.arch else "X.Y",
        "sm": str(host.arch[0]) if host.arch else "XY",
        "foreign": next((f"{gpu.name} {gpu.foreign}" for gpu in host.gpus if gpu.foreign), ""),
    }
    detail = DETAILS[signature.detail](context, match.groups) if signature.detail else ""
    remedy = "\n".join(filter(None, [signature.remedy.format_map(fields), detail, check.format_map(fields)]))
    message = prefix + signature.message.format_map(fields)
    finding = Finding(signature.cause, "error", message, match.evidence, remedy, line=match.line)
    return WeightedFinding(finding, weight, signature.cure, match.offset)
