"""The result of `doctor`: a verdict, the findings, and the images that fit."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from packaging.requirements import Requirement

from cudamatrix.diagnose.doctor.ranking import WeightedFinding
from cudamatrix.diagnose.hosts.model import QUERY, Host
from cudamatrix.diagnose.pick.advice import entry_text, suggest_stack, why_nothing_fits
from cudamatrix.diagnose.pick.fit import fitting_rows
from cudamatrix.findings import Finding, has_error
from cudamatrix.matrix.model import Matrix, Row
from cudamatrix.rules.facts.packages import package_facts
from cudamatrix.rules.facts.signatures import Cure

Verdict = Literal["fault-found", "not-your-environment", "cannot-tell"]


@dataclass(frozen=True)
class Diagnosis:
    """What `doctor` prints. `facts` are (label, value) pairs; `ask` is a command that prints the missing ones."""

    verdict: Verdict
    host: Host
    facts: Sequence[tuple[str, str]]
    findings: Sequence[Finding]
    notes: Sequence[str]
    rows: Sequence[Row]
    ask: str | None

    def to_json(self) -> dict[str, Any]:
        return {
            "verdict": self.verdict,
            "host": self.host.to_json(),
            "facts": [{"name": name, "value": value} for name, value in self.facts],
            "findings": [finding.to_json() for finding in self.findings],
            "notes": list(self.notes),
            "images": [row.id for row in self.rows],
            "ask": self.ask,
        }


def conclude(
    matrix: Matrix,
    host: Host,
    weighted: Sequence[WeightedFinding],
    *,
    facts: Sequence[tuple[str, str]],
    notes: Sequence[str],
    cleared: bool,
    frameworks: Collection[str] = (),
) -> Diagnosis:
    """Give the verdict, and add advice on images to each error.

    `cleared` says that enough is known to answer "not-your-environment" if there is no error.
    """
    cures = {item.cure for item in weighted if item.finding.severity == "error"}
    compiles = bool(cures & {"compiler", "rebuild"})
    rows = sorted(
        fitting_rows(matrix, host), key=lambda row: (compiles and not row.nvcc, not _has_framework(row, frameworks))
    )
    findings = [
        replace(item.finding, remedy=f"{item.finding.remedy}\n{_image_advice(item.cure, matrix, host, rows)}".strip())
        if item.finding.severity == "error"
        else item.finding
        for item in weighted
    ]
    verdict: Verdict = "fault-found" if has_error(findings) else "not-your-environment" if cleared else "cannot-tell"
    foreign = any(gpu.foreign for gpu in host.gpus)
    missing = not foreign and (not host.arch or bool(host.unidentified) or not host.driver_or_branch)
    ask = QUERY if missing and verdict != "not-your-environment" else None
    return Diagnosis(verdict, host, facts, findings, notes, [] if cures == {"none"} else rows, ask)


def _has_framework(row: Row, frameworks: Collection[str]) -> bool:
    names = [Requirement(text).name.lower() for text in (*row.pip, *row.sdist)]
    return any(re.match(framework, name) for framework in frameworks for name in names)


def _image_advice(cure: Cure, matrix: Matrix, host: Host, rows: Sequence[Row]) -> str:
    """Return the sentence of a remedy that says which image helps, or that none does."""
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
        stack = rows[0].stack if rows else suggest_stack(host)
        if stack and stack.cuda >= package_facts().supply.nvcc_from:
            added = entry_text(matrix, replace(stack, arch=host.arch, drivers=()), nvcc=True)
            return start + f"{fits} To compile in an image, add this row to matrix.yaml: {added}".lstrip()
    if rows:
        return start + fits + (" It has nvcc." if rows[0].nvcc else "")
    return start + " ".join(f"{finding.message} {finding.remedy}" for finding in why_nothing_fits(matrix, host))
