"""Work out each image's state on each GPU, from the reports that match its current inputs."""

import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

from cudamatrix.matrix.model import Matrix, Row
from cudamatrix.publish.catalogue.evidence import Evidence
from cudamatrix.publish.registry.push import Pushed
from cudamatrix.rules.facts.gpus import architectures
from cudamatrix.rules.stack import judge
from cudamatrix.verify.report import Report, is_allowed

State = Literal["ran", "proved", "fails", "not-tested"]
WORDS: dict[State, str] = {
    "ran": "ran on this GPU",
    "proved": "proved statically",
    "fails": "fails",
    "not-tested": "not tested",
}


@dataclass(frozen=True)
class Cell:
    """One image's state on one GPU.

    `built_for` is whether the GPU is in the row's `arch`, and `allowed` whether the state depends on `allow:`.
    """

    state: State
    reason: str
    built_for: bool = False
    allowed: bool = False


@dataclass(frozen=True)
class Entry:
    """One image's line in the catalogue.

    `reports` has the newest report from each kind of GPU and the newest made without a GPU, oldest first.
    """

    row: Row
    cells: dict[int, Cell]
    reports: list[Report]
    pushed: Pushed | None

    @property
    def size(self) -> int | None:
        return self.reports[-1].size if self.reports else None

    @property
    def warnings(self) -> list[str]:
        """The newest report's warnings, except those accepted by `allow:`, which the cells show."""
        findings = self.reports[-1].findings if self.reports else []
        warnings = [f for f in findings if f.get("severity") == "warning" and not is_allowed(f)]
        return [f"[{finding.get('cause')}] {finding.get('message')}" for finding in warnings]

    @property
    def command(self) -> str:
        if self.pushed is None:
            return f"cudamatrix build {self.row.id}"
        return shlex.join(["docker", "pull", f"{self.pushed.repository}@{self.pushed.digest}"])

    def to_json(self) -> dict[str, Any]:
        return self.row.to_json() | {
            "size": self.size,
            "image_id": self.reports[-1].image_id if self.reports else None,
            "digest": self.pushed.digest if self.pushed else None,
            "command": self.command,
            "warnings": self.warnings,
            "cells": {str(sm): asdict(cell) for sm, cell in self.cells.items()},
        }


@dataclass(frozen=True)
class Grid:
    gpus: list[int]
    entries: list[Entry]

    @property
    def evidence(self) -> Evidence:
        reports = [report for entry in self.entries for report in entry.reports]
        return Evidence(reports=reports, pushed=[entry.pushed for entry in self.entries if entry.pushed])


def make_grid(matrix: Matrix, inputs: Mapping[str, str], evidence: Evidence) -> Grid:
    """Build the catalogue's grid. `inputs` maps the id of each row with a current lock to its inputs digest."""
    own = {sm for row in matrix.rows for sm in row.stack.arch}
    gpus = sorted(own | {sm for sm, arch in architectures().items() if not arch.arm})
    reports: dict[str, list[Report]] = defaultdict(list)
    for report in sorted(evidence.reports, key=lambda report: report.date):
        reports[report.id].append(report)
    pushes = {(pushed.id, pushed.image_id): pushed for pushed in evidence.pushed}

    entries = []
    for row in matrix.rows:
        current = [r for r in reports[row.id] if r.inputs == inputs.get(row.id) and r.is_for_row(matrix, row)]
        pushed = next(filter(None, (pushes.get((row.id, report.image_id)) for report in reversed(current))), None)
        # A `run:` step may not be reproducible, so a pass on another build proves nothing about the pushed one.
        build = pushed.image_id if pushed else current[-1].image_id if current else None
        newest = {_sm_of(report): report for report in current if report.image_id == build or _failures(report)}
        kept = sorted(newest.values(), key=lambda report: report.date)
        absent = (
            "Its report is for other inputs, other tests or another `allow:`."
            if reports[row.id]
            else "It has not been verified."
        )
        entries.append(Entry(row, {sm: _cell(row, sm, kept, absent) for sm in gpus}, kept, pushed))
    return Grid(gpus, entries)


def _cell(row: Row, sm: int, reports: Sequence[Report], absent: str) -> Cell:
    own = sm in row.stack.arch
    there = next((report for report in reports if _sm_of(report) == sm), None)
    if own and reports:
        if failures := _failures(reports[-1], sm) or (_failures(there, sm) if there else []):
            return Cell("fails", "; ".join(failures), own)
        on_gpu = {check.status for check in there.checks if check.level == "gpu"} if there else set()
        if there and there.gpu and on_gpu == {"passed"}:
            where = f"{there.gpu.get('name')}, driver {there.gpu.get('driver')}"
            return _passed("ran", f"{where}, {there.date[:10]}: {there.summary()}.", there)
        passed = [check.name for check in reports[-1].checks if (check.level, check.status) == ("static", "passed")]
        if "audit-gpu-code" in passed:
            reason = f"{len(passed)} checks passed without this GPU, {reports[-1].date[:10]}."
            return _passed("proved", reason, reports[-1])
        absent = "Its GPU code was not audited."
    # No report is needed where `check` would refuse the row.
    stack = replace(row.stack, arch=(sm,), drivers=())
    if errors := [finding.message for finding in judge(stack) if finding.severity == "error"]:
        return Cell("fails", " ".join(errors), own)
    return Cell("not-tested", absent if own else "The image was not built for this GPU.", own)


def _passed(state: State, reason: str, report: Report) -> Cell:
    return Cell(state, " ".join([reason, *report.accepted]), built_for=True, allowed=bool(report.accepted))


def _failures(report: Report, sm: int | None = None) -> list[str]:
    """Describe the report's failed checks that count for the GPU `sm`, or for any GPU if it is None.

    A GPU check counts only for the GPU that it ran on, and not at all if --require-gpu failed it for lack of one.
    """
    ran_here = _sm_of(report) is not None and sm in (None, _sm_of(report))
    failed = [check for check in report.checks if check.status == "failed" and (check.level == "static" or ran_here)]
    return [f"{check.name}: {' '.join(check.detail.split())[:200]}".removesuffix(": ") for check in failed]


def _sm_of(report: Report) -> int | None:
    sm = report.gpu.get("sm") if report.gpu else None
    return sm if isinstance(sm, int) else None
