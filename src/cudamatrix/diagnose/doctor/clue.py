"""A possible cause with its weight, and the choice among several."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import IntEnum

from cudamatrix.findings import Cause, Finding
from cudamatrix.rules.facts.signatures import Cure


class Weight(IntEnum):
    """A clue is an error only if no heavier one explains the report."""

    HINT = 0
    """Never an error."""
    SUSPICION = 1
    """Versions that break only some programs."""
    SYMPTOM = 2
    """A message that other faults also bring about, or that healthy machines print."""
    DEDUCTION = 3
    """Versions that cannot work together."""
    BENIGN = 4
    """A failure that is the program's own."""
    FAILURE = 5
    """A message with a known cause."""


@dataclass(frozen=True)
class Clue:
    """`place` orders clues as the report does."""

    finding: Finding
    weight: Weight
    cure: Cure = "image"
    place: int = 0


def weigh(clues: Iterable[Clue], least: Weight) -> list[Clue]:
    """One clue for each cause: the errors, which weigh `least` or more, in order of appearance; then the warnings."""
    best: dict[Cause, Clue] = {}
    for clue in sorted(clues, key=lambda clue: (-clue.weight, clue.place)):
        best.setdefault(clue.finding.cause, clue)
    bar = max([least, *(clue.weight for clue in best.values())])
    return [
        replace(clue, finding=replace(clue.finding, severity="error" if clue.weight == bar else "warning"))
        for clue in sorted(best.values(), key=lambda clue: (clue.weight != bar, clue.place))
    ]
