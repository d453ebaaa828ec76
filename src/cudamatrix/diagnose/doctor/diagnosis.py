"""The result of `doctor`, and the images that go with each cause."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from packaging.requirements import Requirement

from cudamatrix.diagnose.doctor.clue import Clue
from cudamatrix.diagnose.hosts.model import QUERY, Host
from cudamatrix.diagnose.pick.advice import row_for, row_text, why_nothing_fits
from cudamatrix.diagnose.pick.fit import fitting
from cudamatrix.findings import Finding, has_error
from cudamatrix.matrix.model import Matrix, Row
from cudamatrix.rules.facts.packages import package_facts
from cudamatrix.rules.facts.signatures import Cure

Verdict = Literal["fault-found", "not-your-environment", "cannot-tell"]


@dataclass(frozen=True)
class Diagnosis:
    """`facts` are what was read, by title. `ask` is the one command that gets the facts that are missing."""

    verdict: Verdict
    host: Host
    facts: Sequence[tuple[str, str]]
    findings: Sequence[Finding]
    notes: Sequence[str]
    images: Sequence[Row]
    ask: str | None

    def to_json(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "host": self.host.to_json(),
            "facts": [{"name": name, "value": value} for name, value in self.facts],
            "findings": [finding.to_json() for finding in self.findings],
            "notes": list(self.notes),
            "images": [row.id for row in self.images],
            "ask": self.ask,
        }


def conclude(
    matrix: Matrix,
    host: Host,
    clues: Sequence[Clue],
    *,
    facts: Sequence[tuple[str, str]],
    notes: Sequence[str],
    cleared: bool,
    frameworks: Collection[str] = (),
) -> Diagnosis:
    """`cleared` says that, if no clue is an error, enough was seen to acquit the environment."""
    cures = {clue.cure for clue in clues if clue.finding.severity == "error"}
    compiles = bool(cures & {"compiler", "rebuild"})
    rows = sorted(fitting(matrix, host), key=lambda row: (compiles and not row.nvcc, not _has(row, frameworks)))
    findings = [
        replace(clue.finding, remedy=f"{clue.finding.remedy}\n{_image_for(clue.cure, matrix, host, rows)}".strip())
        if clue.finding.severity == "error"
        else clue.finding
        for clue in clues
    ]
    verdict: Verdict = "fault-found" if has_error(findings) else "not-your-environment" if cleared else "cannot-tell"
    foreign = any(gpu.foreign for gpu in host.gpus)
    missing = not foreign and (not host.arch or bool(host.unidentified) or not host.driver_or_branch)
    ask = QUERY if missing and verdict != "not-your-environment" else None
    return Diagnosis(verdict, host, facts, findings, notes, [] if cures == {"none"} else rows, ask)


def _has(row: Row, frameworks: Collection[str]) -> bool:
    names = [Requirement(text).name.lower() for text in (*row.pip, *row.sdist)]
    return any(re.match(framework, name) for framework in frameworks for name in names)


def _image_for(cure: Cure, matrix: Matrix, host: Host, rows: Sequence[Row]) -> str:
    if cure == "none":
        return "No image helps with this."
    if cure == "host":
        return "No image helps with this: the fault is on the host."
    start = "An image does not repair that library: it must be replaced or rebuilt. " if cure == "rebuild" else ""
    if not host.arch or host.unidentified:
        return f"{start}To name an image, the GPU must be known."
    floor = "" if host.driver_or_branch or not rows else f", on driver {rows[0].driver} or newer"
    fits = f"The image {rows[0].id} fits this GPU{floor}." if rows else ""
    if cure != "image" and not (rows and rows[0].nvcc):
        row = rows[0].stack if rows else row_for(host)
        if row and row.cuda >= package_facts().supply.nvcc_from:
            added = row_text(matrix, replace(row, arch=host.arch, drivers=()), nvcc=True)
            return start + f"{fits} To compile in an image, add this row to matrix.yaml: {added}".lstrip()
    if rows:
        return start + fits + (" It has nvcc." if rows[0].nvcc else "")
    return start + " ".join(f"{finding.message} {finding.remedy}" for finding in why_nothing_fits(matrix, host))
