"""Verify an image: audit it, start a container, run the suite against that, and save the report."""

import json
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath
from threading import Event

from packaging.utils import canonicalize_name

from cudamatrix.audit.result import Audit, FileResult
from cudamatrix.console import note, wait_interruptibly, waiting
from cudamatrix.errors import CudamatrixError, InputError
from cudamatrix.files import write_text
from cudamatrix.image.emulation import is_emulated
from cudamatrix.image.install import CUDA_HOME, PREFIX
from cudamatrix.image.plan import Plan, probe_spec
from cudamatrix.lock.compare import overridden
from cudamatrix.lock.model import Buildable
from cudamatrix.matrix.model import Row
from cudamatrix.rules.libraries import in_library_group
from cudamatrix.run.shell import Container, Place
from cudamatrix.verify.emulated import excuse
from cudamatrix.verify.image_audit import ImageAudit
from cudamatrix.verify.imports import ImportCheck, UserCode
from cudamatrix.verify.process import SUITE, SuiteJob, SuiteResults, junit_text, run_suite
from cudamatrix.verify.report import CheckResult, Report, tests_digest
from cudamatrix.verify.reuse import StaticChecks
from cudamatrix.verify.service import check_service, is_service

# Each job on a cluster has a pytest process on this host.
_MAX_JOBS = 16
# Where Debian, conda-forge and NVIDIA put their libraries.
_FROM_PACKAGES = ("/usr/lib/", f"{PREFIX}/lib/lib", f"{CUDA_HOME}/", "/usr/local/cuda")


class Verification:
    """One run of the built-in suite, the row's `tests:` and the extra `tests`.

    Making it audits the image. That comes first, so that no cluster's GPU waits for it.
    """

    def __init__(
        self,
        place: Place,
        plan: Plan,
        *,
        require_gpu: bool = False,
        tests: Sequence[Path] = (),
        not_run: Sequence[CheckResult] = (),
        use_cache: bool = True,
    ) -> None:
        matrix = plan.matrix
        row = self.row = plan.row
        self.paths = []
        for path in (SUITE, *matrix.tests_of(row), *tests):
            if not path.exists():
                where = f"{matrix.path}:{row.line}"
                raise InputError(f"{where}: tests: there is no file or folder {path}.")
            self.paths.append(path.resolve())
        self.place = place
        self.not_run = not_run
        self.require_gpu = require_gpu
        self.image = place.find(plan)
        self.plan = plan
        self.tests_digest = tests_digest(matrix, row)

        note(f"{row.id}: verifying")
        # An interrupted run must not be mistaken for a pass. But the last report is kept, since
        # one from a GPU may have cost hours in a queue.
        self.folder = matrix.make_results_folder(row)
        for name in ("report.json", "junit.xml"):
            with suppress(FileNotFoundError):
                (self.folder / name).replace(self.folder / f"previous-{name}")
        self.use_cache = use_cache
        self.reader = ImageAudit(plan, self.image, use_cache)
        self.code = UserCode(self.plan)
        self.audit = self._audit()

    def _audit(self) -> Audit:
        audit = self.reader.run()
        # `allow:` may name a package for the sake of its build or its import, or the service.
        sources: list[Buildable] = [*self.plan.lock.python_packages, *self.plan.lock.projects]
        others = {"service", *(source.name for source in sources)}
        others.update(canonicalize_name(line.top) for _, line in self.code.lines)
        unused = [name for name in audit.unused_allow if canonicalize_name(name) not in others]
        # Or a file that is copied with its credentials.
        unused = [name for name in unused if not (self.plan.matrix.folder / name).exists()]
        return replace(audit, unused_allow=tuple(unused))

    def _own_binaries(self) -> Iterator[FileResult]:
        lock = self.plan.lock
        sources: list[Buildable] = [*lock.layers.get("sdist", ()), *lock.projects]
        built = {source.name for source in sources}
        for file in self.audit.with_kernels:
            if file.package:
                is_own = canonicalize_name(file.package) in built
            else:
                is_nvidias = in_library_group(PurePosixPath(file.path).name, "cuda")
                is_own = not is_nvidias and not file.path.startswith(_FROM_PACKAGES)
            if is_own:
                yield file

    def finish(self, stop: Event) -> Report:
        """Run the tests and save the report. Setting `stop` ends it early."""
        with self.place.start(self.image, stop) as container:
            results = self._run_suite(container, stop)
            results.added += self._check_program(container, results)
            if container.shell:
                # Results count only if the container lived to their end.
                container.shell.run(b"true")
        _report_missing_gpu(container, results)
        report = self._report(container, results)
        write_text(self.folder / "junit.xml", junit_text(results, f"{report.id}@{report.image_id}"))
        write_text(self.folder / "report.json", report.to_text())
        return report

    def _run_suite(self, container: Container, stop: Event) -> SuiteResults:
        job, engine, static = self._job(container), container.engine, None
        # With a GPU, even a static check loads that host's driver. An older image has other checks.
        if engine and container.gpu_mode is None and not self.plan.matrix.is_pulled:
            facts = [engine.name, engine.info.get("ID"), job.apt, sorted(job.overridden)]
            static = StaticChecks(self.image, job.spec, facts)
            job.reused = static.read() if self.use_cache else {}
        with waiting(f"the smoke tests of {self.row.id}"):
            results = run_suite(job, self.paths, stop)
        if static and results.ended:
            static.keep(results.checks)
        return results

    def _check_program(self, container: Container, results: SuiteResults) -> list[CheckResult]:
        """Import the user's code, and start the image's own command."""
        has_gpu = bool(results.gpu and results.gpu["matches_arch"])
        imports = ImportCheck(self.code, container, has_gpu=has_gpu)
        with waiting("the imports"):
            checks = imports.run()
        if is_service(self.image):
            with waiting("the service to start"):
                checks.append(check_service(self.image, container, imports.finder, has_gpu=has_gpu))
        for check in checks:
            reason = (
                check.status == "failed" and self._is_emulated(container) and excuse(check.detail)
            )
            if reason:
                check.status, check.detail = "not-run", reason
            if self.require_gpu and (check.level, check.status) == ("gpu", "not-run"):
                check.status = "failed"
                check.detail = f"a GPU is required; {check.detail}"
        return checks

    def _is_emulated(self, container: Container) -> bool:
        return bool(container.engine and is_emulated(container.engine, self.row.processor))

    def _job(self, container: Container) -> SuiteJob:
        row = self.row
        lock = self.plan.lock
        shell = container.shell
        spec = probe_spec(row, lock)
        if self.plan.matrix.is_pulled:
            _, text, _ = container.run(b"cat /opt/cudamatrix/image.json")
            spec["imports"] = json.loads(text or "{}").get("imports", [])
        uses_numba = lock.find("numba") and self.code.needs_numba_cuda
        more_frameworks = ["numba"] if uses_numba and "numba" not in spec["frameworks"] else []
        spec["frameworks"] += more_frameworks
        return SuiteJob(
            id=row.id,
            image_id=self.image.image_id,
            spec=spec,
            more_frameworks=more_frameworks,
            require_gpu=self.require_gpu,
            emulated=self._is_emulated(container),
            runtime=container.runtime,
            shell=(shell.commands.fileno(), shell.replies.fileno()) if shell else (),
            container=container.id,
            audit=self.audit,
            own_binaries=list(self._own_binaries()),
            environment=self.plan.variables,
            apt=row.apt,
            own_base=lock.base is None,
            overridden=overridden(row, lock),
        )

    def _report(self, container: Container, results: SuiteResults) -> Report:
        row = self.row
        checks = [*results.checks, *results.added, *self.not_run]
        statuses = {check.status for check in checks}
        return Report(
            id=row.id,
            image_id=self.image.image_id,
            inputs=self.plan.inputs,
            size=self.image.size or self.reader.size,
            arch=list(row.stack.arch),
            driver=str(row.driver) if row.driver else None,
            date=datetime.now(UTC).isoformat(timespec="seconds"),
            status="passed" if "passed" in statuses and "failed" not in statuses else "failed",
            gpu=results.gpu,
            gpu_mode=container.gpu_mode,
            runtime=container.runtime,
            node=container.node,
            emulated=self._is_emulated(container),
            checks=checks,
            findings=results.findings,
            allow=dict(row.allow),
            tests=self.tests_digest,
            coverage=self.audit.coverage,
        )


def _report_missing_gpu(container: Container, results: SuiteResults) -> None:
    """Tell of a GPU that should have been in the container, and was not."""
    finding, gpu = container.no_gpu, results.gpu
    if finding is None:
        return
    if gpu:
        if gpu["matches_arch"] or not container.node:
            return
        finding = replace(
            finding,
            message=f"The job's GPU on {container.node} is {gpu['name']} (sm_{gpu['sm']}), "
            "which is no proof for this image.",
            remedy="The cluster's name for that GPU misled. "
            "Say what it stands for, with --gpu-type NAME=GPU.",
        )
    results.findings.append(finding.to_json())
    if finding.severity == "error":
        check = CheckResult(name="gpu-passed", level="gpu", status="failed", cause=finding.cause)
        check.detail = "\n".join(filter(None, (finding.message, finding.evidence, finding.remedy)))
        results.added.append(check)


def verify_side_by_side(
    rows: Sequence[Row], prepare: Callable[[Row], Verification]
) -> dict[str, Future[Report]]:
    """Verify each image in a job of its own. Return its report or error, once all have ended.

    Images are audited one by one, which spares a login node. Each job is sent after its audit.
    """
    stop = Event()
    outcomes = {row.id: Future[Report]() for row in rows}

    def run_job(verification: Verification) -> Report:
        if stop.is_set():
            raise KeyboardInterrupt
        try:
            report = verification.finish(stop)
        except CudamatrixError:
            note(f"{verification.row.id}: not verified")
            raise
        note(f"{report.id}: {report.status} on {report.node}")
        return report

    with _interrupting_once(stop), ThreadPoolExecutor(_MAX_JOBS) as jobs:
        try:
            for row in rows:
                try:
                    outcomes[row.id] = jobs.submit(run_job, prepare(row))
                except CudamatrixError as error:
                    outcomes[row.id].set_exception(error)
            wait_interruptibly(outcomes.values())
        finally:
            stop.set()
    return outcomes


@contextmanager
def _interrupting_once(stop: Event) -> Iterator[None]:
    """The first signal interrupts. Later ones are ignored, so that every job gets cancelled."""

    def interrupt(*_: object) -> None:
        if not stop.is_set():
            stop.set()
            raise KeyboardInterrupt

    before = {}
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # nohup's choice to ignore SIGHUP stands.
        if signal.getsignal(number) != signal.SIG_IGN:
            before[number] = signal.signal(number, interrupt)
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
