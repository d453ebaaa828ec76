"""Start a container of the image, run the suite against it, and save the results."""

import tempfile
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from pathlib import Path

from packaging.utils import canonicalize_name

from cudamatrix.console import note
from cudamatrix.errors import InputError
from cudamatrix.files import write_text
from cudamatrix.findings import Finding
from cudamatrix.image.build.builder import require_built
from cudamatrix.image.build.inputs import probe_spec
from cudamatrix.image.build.plan import Plan
from cudamatrix.image.engine import Container, Engine
from cudamatrix.image.render import environment
from cudamatrix.image.source_builds import Source
from cudamatrix.lock.coverage import overridden
from cudamatrix.verify.job import SUITE, Job, Results
from cudamatrix.verify.process import run_suite
from cudamatrix.verify.report import Report, report_path, tests_digest


def verify(engine: Engine, plan: Plan, *, require_gpu: bool = False, tests: Sequence[Path] = ()) -> Report:
    """Run the built-in suite, the row's `tests:` and the extra `tests` on the image. Save and return the report."""
    row, built = plan.row, require_built(engine, plan)
    paths = [SUITE, *plan.matrix.tests_of(row), *tests]
    if absent := [path for path in paths if not path.exists()]:
        raise InputError(f"{plan.matrix.path}:{row.line}: tests: there is no file or folder {absent[0]}.")
    paths = [path.resolve() for path in paths]
    sources: list[Source] = [*plan.lock.packages, *plan.lock.projects]
    tested = tests_digest(plan.matrix, row)
    note(f"{row.id}: verifying")
    folder = plan.matrix.make_results_folder(row)
    # Delete old results first, so that an interrupted run cannot be mistaken for a pass.
    for name in ("report.json", "junit.xml"):
        (folder / name).unlink(missing_ok=True)
    with engine.container(built.reference, gpus=True) as container, tempfile.TemporaryDirectory() as scratch:
        job = Job(
            id=row.id,
            image_id=built.image_id,
            reference=built.reference,
            container=container.id,
            spec=probe_spec(row, plan.lock),
            environment=environment(row, plan.lock),
            allow=dict(row.allow),
            overridden=sorted(overridden(row, plan.lock)),
            built_with_cuda=[canonicalize_name(p.name) for p in sources if p.compiles == "cuda"],
            own_base=plan.lock.base is None,
            apt=list(row.apt),
            tests=list(map(str, paths[1:])),
            require_gpu=require_gpu,
            results_file=f"{scratch}/results.json",
        )
        results, junit = run_suite(job, paths, Path(scratch))
        write_text(folder / "junit.xml", junit)

    statuses = {check.status for check in results.checks}
    report = Report(
        id=row.id,
        image_id=built.image_id,
        inputs=plan.inputs,
        size=built.size,
        arch=list(row.stack.arch),
        driver=str(row.driver) if row.driver else None,
        date=datetime.now(UTC).isoformat(timespec="seconds"),
        status="passed" if "passed" in statuses and "failed" not in statuses else "failed",
        gpu=results.gpu,
        gpu_mode=container.gpu_mode,
        checks=results.checks,
        findings=[*results.findings, *(finding.to_json() for finding in _missing_gpu_findings(container, results))],
        allow=dict(row.allow),
        tests=tested,
    )
    write_text(report_path(plan.matrix, row), report.model_dump_json(indent=2) + "\n")
    return report


def _missing_gpu_findings(container: Container, results: Results) -> Iterator[Finding]:
    """Yield a warning if the host has an NVIDIA driver but the container got no GPU."""
    errors = "\n".join(container.gpu_errors)
    if results.gpu is None and container.driver_too_old:
        yield Finding("driver-too-old", "warning", "This host's driver is below the image's floor.", errors)
    elif results.gpu is None and Path("/dev/nvidiactl").exists():
        remedy = "Install the NVIDIA Container Toolkit, run `nvidia-ctk runtime configure`, and restart the engine."
        message = "This host has an NVIDIA driver, but no GPU could be passed into the container."
        yield Finding("gpu-not-passed", "warning", message, errors, remedy)
