"""Lock, build and verify a candidate, away from images/. Whatever goes wrong is its result."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from cudamatrix.ci.watch.changes import compare
from cudamatrix.ci.watch.measure import Measured, measure
from cudamatrix.ci.watch.propose import Candidate
from cudamatrix.ci.watch.rows import add_rows, to_yaml
from cudamatrix.console import note
from cudamatrix.errors import CudamatrixError, FailedError, HostError
from cudamatrix.files import write_text
from cudamatrix.image.build.builder import Builder
from cudamatrix.image.build.plan import Plan
from cudamatrix.image.build.prune import removable
from cudamatrix.image.engine import Engine
from cudamatrix.image.render import dockerfile_path
from cudamatrix.image.engine import registry_digest
from cudamatrix.lock.store import LockStore
from cudamatrix.matrix.model import Matrix, Row
from cudamatrix.verify.report import Report
from cudamatrix.verify.run import verify

Status = Literal["proposed", "refused", "locked", "passed", "failed", "not-run"]


@dataclass
class Outcome:
    """`refused`: `check` rules the row out. `not-run`: this host lacked something. `step` is where it stopped."""

    candidate: Candidate
    status: Status
    step: str | None = None
    error: str = ""
    plans: list[Plan] = field(default_factory=list)
    reports: list[Report] = field(default_factory=list)
    changes: dict[str, Any] | None = None
    unmeasured: str = ""
    written: bool = False

    @classmethod
    def untried(cls, candidate: Candidate) -> "Outcome":
        if candidate.row is None:
            return cls(candidate, "failed", "lock", candidate.obstacle)
        return (
            cls(candidate, "refused", "check", candidate.obstacle) if candidate.obstacle else cls(candidate, "proposed")
        )

    def to_json(self) -> dict[str, Any]:
        candidate = self.candidate
        return {
            "product": candidate.release.product,
            "release": str(candidate.release.version),
            "row": candidate.row and to_yaml(candidate.row),
            "ids": [row.id for row in candidate.images],
            "left_out": list(candidate.left_out),
            "status": self.status,
            "step": self.step,
            "error": self.error or None,
            "findings": [finding.to_json() for finding in candidate.findings],
            "reports": [report.model_dump() for report in self.reports],
            "changes": self.changes,
            "unmeasured": self.unmeasured or None,
            "written": self.written,
        }


class _OnTrial(Matrix):
    """Locks go beside the logs. In images/, one that belongs to no row would be drift."""

    def folder_of(self, row: Row) -> Path:
        return self.make_results_folder(row) / "trial"


class Trials:
    """Without an engine, candidates are only locked. With `keep`, the images that were built stay."""

    def __init__(self, matrix: Matrix, engine: Engine | None, *, keep: bool = False) -> None:
        self.matrix = _OnTrial(matrix.path, matrix.rows, matrix.registry)
        self.store = LockStore(self.matrix)
        self.engine = engine
        self.keep = keep
        self._baselines: dict[str, Measured] = {}
        self._stacks: dict[str, Measured] = {}

    def run(self, outcome: Outcome) -> None:
        try:
            outcome.step = "lock"
            outcome.plans = [self._plan(row) for row in outcome.candidate.images]
            outcome.status = "locked"
            if self.engine:
                self._verify(self.engine, outcome)
                outcome.status = "passed"
            outcome.step = None
        except CudamatrixError as error:
            outcome.status, outcome.error = "not-run" if isinstance(error, HostError) else "failed", str(error)
            note(f"{outcome.candidate.release}: {outcome.status} at {outcome.step}")

    def _plan(self, row: Row) -> Plan:
        self.store.path(row).unlink(missing_ok=True)  # An earlier trial's lock would hide updates since then.
        return Plan.of(self.matrix, row, self.store.ensure(row, registry_digest))

    def _verify(self, engine: Engine, outcome: Outcome) -> None:
        with self._tidying(engine, outcome.plans):
            size = None
            try:
                for plan in outcome.plans:
                    outcome.step = "build"
                    built = Builder(engine).build(plan)
                    size = size or built.size
                    outcome.step = "verify"
                    outcome.reports.append(verify(engine, plan))
            except FailedError:
                # A release that has dropped the row's GPU fails here, and then its losses matter most.
                self._compare(engine, outcome, size)
                raise
            self._compare(engine, outcome, size)
        failed = [(r.id, check) for r in outcome.reports for check in r.checks if check.status == "failed"]
        if any(report.status == "failed" for report in outcome.reports):
            raise FailedError("\n".join(f"{name}: {check.name}: {check.detail}" for name, check in failed))

    def _compare(self, engine: Engine, outcome: Outcome, size: int | None) -> None:
        new, before, after = outcome.plans[0], None, None
        old = None
        try:
            old = self._plan(outcome.candidate.baseline)
            after = self._measure(engine, new, size)
            if old.inputs not in self._baselines:
                with self._tidying(engine, [old]):
                    self._baselines[old.inputs] = self._measure(engine, old, Builder(engine).build(old).size)
            before = self._baselines[old.inputs]
        except CudamatrixError as error:
            outcome.unmeasured = str(error)
        outcome.changes = compare(old, new, before, after) if old else None

    def _measure(self, engine: Engine, plan: Plan, size: int | None) -> Measured:
        """The packages alone: from the stage `arch` up, code is compiled for the row's GPUs whatever the release."""
        packages = next((stage.parent for stage in plan.stages if stage.name == "arch"), None)
        if packages and (packages.tag in self._stacks or engine.inspect(packages.tag)):
            if packages.tag not in self._stacks:
                self._stacks[packages.tag] = measure(engine, plan, packages.tag)
            return replace(self._stacks[packages.tag], size=size)
        if size is None:
            raise FailedError(f"The build of {plan.row.id} stopped before all its packages were installed.")
        return replace(measure(engine, plan, plan.row.tag), size=size)  # A pulled image has no stages.

    @contextmanager
    def _tidying(self, engine: Engine, plans: Sequence[Plan]) -> Iterator[None]:
        """Afterwards, remove the images and stages that were not there before and that no other image uses."""
        images = [plan.row.tag for plan in plans if engine.inspect(plan.row.tag) is None]
        stages = {stage.tag: None for plan in plans for stage in plan.stages if engine.inspect(stage.tag) is None}
        try:
            yield
        finally:
            if not self.keep:
                for tag in images:
                    engine.remove(tag)
                unused = {tag.rpartition("/")[2] for tag in removable(engine, finished_too=False)} if stages else set()
                for tag in [tag for tag in reversed(stages) if tag in unused]:
                    engine.remove(tag)


def adopt(matrix: Matrix, outcomes: Sequence[Outcome]) -> None:
    """Add the rows that came through to the matrix, with the very locks that were tried."""
    good = [outcome for outcome in outcomes if outcome.status in ("locked", "passed")]
    if good:
        add_rows(matrix, [outcome.candidate.row for outcome in good if outcome.candidate.row])
    for outcome in good:
        for plan in outcome.plans:
            write_text(LockStore(matrix).path(plan.row), plan.lock.to_text())
            write_text(dockerfile_path(matrix, plan.row), plan.dockerfile)
        outcome.written = True
