"""Work out each image's state on each GPU, from what `verify`, `push` and the records say.

Evidence counts only while it is for the row's present inputs, tests and `allow:`. A cell never
says more than its evidence: "ran" needs a run on such a GPU, and "proved" an audit.
"""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel

from cudamatrix.audit.result import WORKING, Coverage, DriverSpan, Support
from cudamatrix.formats import Kind, read_stored
from cudamatrix.matrix.model import Matrix, Row
from cudamatrix.publish.pull import run_lines
from cudamatrix.publish.push import PUSH_FILE, PushRecord
from cudamatrix.rules.gpus import gpus_beside
from cudamatrix.verify.fit import Fit, fit_of, frameworks_of
from cudamatrix.verify.records import GPUS_FILE, current_plan, read_gpus
from cudamatrix.verify.report import Report, is_allowed

EVIDENCE_FILE = "evidence.json"
MAX_BYTES = 64 << 20

State = Literal["ran", "proved", "fails", "not-tested"]
_Model = TypeVar("_Model", bound=BaseModel)


class Evidence(BaseModel):
    """The file evidence.json: what is behind a catalogue, so that the next one can reuse it."""

    version: Literal[1] = 1
    reports: list[Report]
    pushed: list[PushRecord]


@dataclass(frozen=True)
class Cell:
    state: State
    reason: str
    # Whether the GPU is in the row's `arch`.
    built_for: bool = False
    # Whether the state depends on `allow:`.
    allowed: bool = False
    # The audit's, on the newest drivers.
    verdict: Support | None = None
    # On which drivers the image is offered.
    fit: Fit = field(default_factory=Fit)

    @property
    def kind(self) -> str:
        """The state, made more exact by the audit's verdict."""
        if self.state == "proved" and self.verdict in ("jit", "partial"):
            return self.verdict
        if self.state == "not-tested" and self.verdict == "unknown":
            return self.verdict
        return self.state

    def to_json(self) -> dict[str, Any]:
        return {
            "state": self.state,
            "reason": self.reason,
            "built_for": self.built_for,
            "allowed": self.allowed,
            "verdict": self.verdict,
            "driver": str(self.fit.lowest) if self.fit.lowest else None,
            "last_driver": self.fit.last,
        }


@dataclass(frozen=True)
class CatalogueEntry:
    row: Row
    cells: dict[int, Cell]
    # The newest from each kind of GPU and the newest without a GPU, the oldest first.
    reports: list[Report]
    pushed: PushRecord | None
    size: int | None

    @property
    def is_audited(self) -> bool:
        return any(cell.verdict for cell in self.cells.values())

    @property
    def warnings(self) -> list[str]:
        """The newest report's, except those that `allow:` accepted, which the cells show."""
        findings = self.reports[-1].findings if self.reports else []
        return [
            f"[{finding.get('cause')}] {finding.get('message')}"
            for finding in findings
            if finding.get("severity") == "warning" and not is_allowed(finding)
        ]

    @property
    def command(self) -> str:
        if self.pushed:
            return shlex.join(["docker", "pull", self.pushed.reference])
        return f"cudamatrix build {self.row.id}"

    @property
    def run_lines(self) -> dict[str, str]:
        """For each runtime, the line that gets the image and starts it."""
        if self.pushed:
            return run_lines(
                self.pushed.reference, for_this_host=False, jetson=self.row.stack.is_for_jetson
            )
        run = f"{self.command} && cudamatrix run {self.row.id}"
        return {
            "docker": run,
            "podman": f"{run} --runtime podman",
            "apptainer": f"{run} --runtime apptainer",
        }

    def to_json(self) -> dict[str, Any]:
        return self.row.to_json() | {
            "size": self.size,
            "image_id": self.reports[-1].image_id if self.reports else None,
            "digest": self.pushed and self.pushed.digest,
            "command": self.command,
            "run": self.run_lines,
            "frameworks": frameworks_of(self.row),
            "warnings": self.warnings,
            "cells": {str(sm): cell.to_json() for sm, cell in self.cells.items()},
        }


@dataclass(frozen=True)
class Grid:
    gpus: list[int]
    entries: list[CatalogueEntry]

    @property
    def cells(self) -> list[Cell]:
        return [cell for entry in self.entries for cell in entry.cells.values()]

    @property
    def evidence(self) -> Evidence:
        reports = [report for entry in self.entries for report in entry.reports]
        return Evidence(reports=reports, pushed=[e.pushed for e in self.entries if e.pushed])


def collect_evidence(folders: Sequence[Path]) -> Evidence:
    """Search at any depth, because CI unpacks each job's results into a folder of its own."""
    evidence = Evidence(reports=[], pushed=[])
    for earlier in _read_all(folders, EVIDENCE_FILE, "catalogue", Evidence):
        evidence.reports += earlier.reports
        evidence.pushed += earlier.pushed
    evidence.reports += _read_all(folders, "report.json", "report", Report)
    evidence.pushed += _read_all(folders, PUSH_FILE, "push record", PushRecord)
    return evidence


def _read_all(folders: Sequence[Path], name: str, kind: Kind, model: type[_Model]) -> list[_Model]:
    remedy = "Delete it, or run the command that wrote it again."
    paths = [path for folder in folders for path in sorted(folder.rglob(name))]
    return [read_stored(path, kind, model, remedy, MAX_BYTES) for path in paths]


def make_grid(matrix: Matrix, evidence: Evidence) -> Grid:
    own = {sm for row in matrix.rows for sm in row.stack.arch}
    gpus = sorted(own.union(*(gpus_beside(row.processor) for row in matrix.rows)))
    return Grid(gpus, [_make_entry(matrix, row, gpus, evidence) for row in matrix.rows])


def _make_entry(matrix: Matrix, row: Row, gpus: list[int], evidence: Evidence) -> CatalogueEntry:
    reports = sorted((r for r in evidence.reports if r.id == row.id), key=lambda r: r.date)
    pushes = [pushed for pushed in evidence.pushed if pushed.id == row.id]
    plan = None
    if reports or (matrix.folder_of(row) / GPUS_FILE).exists():  # Planning takes a while.
        plan = current_plan(matrix, row)
    inputs = plan and plan.inputs
    current = [r for r in reports if r.inputs == inputs and r.is_for_row(matrix, row)]
    pushed, kept = _choose_build(current, pushes)

    if kept:
        absent = "Its report does not cover this GPU."
    elif reports:
        absent = "Its report is for other inputs, other tests or another `allow:`."
    else:
        absent = "It has been neither verified nor recorded."
    size = None
    coverage: Coverage = {}
    for report in kept:
        size, coverage = report.size, report.coverage or coverage
    if record := plan and read_gpus(plan):
        size, coverage = size or record.size, record.coverage
    cells = {}
    for sm in gpus:
        fit = fit_of(matrix, row, sm, coverage)
        cells[sm] = _make_cell(row, sm, fit, coverage.get(sm), kept, absent)
    return CatalogueEntry(row, cells, kept, pushed, size)


def _choose_build(
    reports: list[Report], pushes: list[PushRecord]
) -> tuple[PushRecord | None, list[Report]]:
    """Take the newest verified build that was pushed, or else the newest, with its reports."""
    by_image = {pushed.image_id: pushed for pushed in pushes}
    candidates = [report for report in reports if report.image_id in by_image] or reports
    if not candidates:
        return None, []
    build = candidates[-1].image_id
    # A `run:` step may not repeat, so a pass of another build proves nothing about this one.
    newest = {_sm_of(r): r for r in reports if r.image_id == build or _failures(r, _sm_of(r))}
    return by_image.get(build), sorted(newest.values(), key=lambda report: report.date)


def _make_cell(
    row: Row, sm: int, fit: Fit, audited: DriverSpan | None, reports: list[Report], absent: str
) -> Cell:
    """`absent` says why no report holds, if none does."""
    is_own = sm in row.stack.arch
    cell = Cell("not-tested", absent, is_own, verdict=audited.verdict if audited else None, fit=fit)
    if reports and (is_own or not fit.fails):
        # The smoke checks are made for the row's own archs, so a run on another GPU shows nothing.
        cell = _judge_by_reports(cell, sm if is_own else None, reports)
    if cell.state in ("ran", "fails"):
        return cell
    if fit.fails:
        return replace(cell, state="fails", reason=fit.reason, allowed=False)
    if cell.state == "proved":
        return cell
    if not is_own and (row.slim or audited is None):
        return replace(cell, reason=fit.reason or absent)
    if audited and audited.verdict in WORKING:
        reason = _explain_by_driver(fit) or fit.reason
        return replace(cell, state="proved", reason=reason, allowed=audited.allowed)
    return replace(cell, reason=audited.reason) if audited else cell


def _judge_by_reports(cell: Cell, sm: int | None, reports: list[Report]) -> Cell:
    """Without `sm`, only a failed static check counts."""
    newest = reports[-1]
    run = next((report for report in reports if sm and _sm_of(report) == sm), None)
    if failed := _failures(newest, sm) or _failures(run or newest, sm):
        return replace(cell, state="fails", reason="; ".join(failed), fit=Fit())
    if sm is None:
        return cell
    if run and run.gpu and {c.status for c in run.checks if c.level == "gpu"} == {"passed"}:
        where = f"{run.gpu.get('name')}, driver {run.gpu.get('driver')}"
        return _passed(cell, "ran", f"{where}, {run.date[:10]}: {run.summary()}.", run)
    passed = [c.name for c in newest.checks if c.level == "static" and c.status == "passed"]
    if "audit-gpu-code" not in passed:
        return replace(cell, reason="Its GPU code was not audited.")
    reason = f"{len(passed)} checks passed without this GPU, {newest.date[:10]}."
    return _passed(cell, "proved", reason, newest)


def _passed(cell: Cell, state: State, reason: str, report: Report) -> Cell:
    parts = filter(None, [reason, _explain_by_driver(cell.fit), *report.accepted])
    return replace(cell, state=state, reason=" ".join(parts), allowed=bool(report.accepted))


def _failures(report: Report, sm: int | None) -> list[str]:
    """Describe the failed checks. A GPU check counts only if it ran on the GPU `sm`."""
    ran_here = sm is not None and sm == _sm_of(report)
    return [
        f"{check.name}: {' '.join(check.detail.split())[:200]}".removesuffix(": ")
        for check in report.checks
        if check.status == "failed" and (check.level == "static" or ran_here)
    ]


def _sm_of(report: Report) -> int | None:
    sm = (report.gpu or {}).get("sm")
    return sm if isinstance(sm, int) else None


def explain_span(span: DriverSpan) -> str:
    return span.reason or "Its binaries have machine code for this GPU."


def _explain_by_driver(fit: Fit) -> str:
    if len(fit.spans) == 1:
        return explain_span(fit.spans[0])
    return " ".join(f"From driver {span.driver}: {explain_span(span)}" for span in fit.spans)
