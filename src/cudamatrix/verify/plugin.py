"""The pytest plugin behind `verify`: it provides the fixtures, and records each test's outcome as a check."""

import json
import os
import re
from collections.abc import Callable, Generator
from functools import cache
from pathlib import Path
from typing import Any

import pytest
from testinfra.backend.base import BaseBackend
from testinfra.host import Host

from cudamatrix.findings import Finding
from cudamatrix.image.engine import connect
from cudamatrix.probe.spec import Spec, checks_for
from cudamatrix.verify.job import JOB_VARIABLE, SUITE, CheckResult, Job, Results, Status

_RESULTS = Results()


class EngineBackend(BaseBackend):  # type: ignore[misc]
    """A testinfra backend that runs commands through the engine's API.

    testinfra's own Docker backend needs the `docker` command, which may be absent or talk to another engine.
    """

    NAME = "cudamatrix"

    def run(self, command: str, *arguments: str, **_: Any) -> Any:
        line = self.get_command(command, *arguments)
        status, stdout, stderr = connect().execute(self.hostname, ["/bin/sh", "-c", line])
        return self.result(status, self.encode(line), stdout, stderr)


class ContainerHost(Host):  # type: ignore[misc]
    def check_output(self, command: str, *arguments: str, **options: Any) -> Any:
        """Run a command and return its stdout. Unlike testinfra's, a failure shows the output as text, not bytes."""
        result = self.run(command, *arguments, **options)
        if result.rc:
            output = (result.stderr or result.stdout).strip()[-3000:]
            raise AssertionError(f"`{self.backend.quote(command, *arguments)}` ended with {result.rc}\n{output}")
        return result.stdout.rstrip("\r\n")


@cache
def _job() -> Job:
    return Job.model_validate_json(Path(os.environ[JOB_VARIABLE]).read_bytes())


@pytest.fixture(scope="session")
def image() -> Job:
    """The image under test."""
    return _job()


@pytest.fixture(scope="session")
def host(image: Job) -> Any:
    """A testinfra host: the image's container."""
    backend = EngineBackend(image.container)
    container = ContainerHost(backend)
    backend.set_host(container)
    return container


@pytest.fixture(scope="session")
def probe(host: Any) -> dict[str, Any]:
    """The probe's JSON report."""
    result = host.run("cudamatrix-probe --json")
    if result.rc not in (0, 1) or not result.stdout:
        pytest.fail(f"the probe did not run (exit status {result.rc}): {result.stderr or result.stdout}", pytrace=False)
    report: dict[str, Any] = json.loads(result.stdout)
    _RESULTS.gpu = report["gpu"]
    return report


@pytest.fixture
def report_finding() -> Callable[[Finding], None]:
    """Return a function that adds a finding to the image's report."""
    return lambda finding: _RESULTS.findings.append(finding.to_json())


@pytest.fixture(autouse=True)
def _skip_without_matching_gpu(request: pytest.FixtureRequest) -> None:
    """Skip a test marked `gpu` unless the container has a GPU that the image was built for."""
    if request.node.get_closest_marker("gpu") and "probe_check" not in request.fixturenames:
        gpu = request.getfixturevalue("probe")["gpu"]
        if gpu is None or not gpu["matches_arch"]:
            pytest.skip(f"the GPU is sm_{gpu['sm']}, which is no proof for this image" if gpu else "no GPU")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "gpu: runs only on a GPU of the image's arch, and is not-run elsewhere")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "probe_check" in metafunc.fixturenames:
        checks = checks_for(Spec(**_job().spec))
        marks = {"gpu": [pytest.mark.gpu], "static": []}
        metafunc.parametrize("probe_check", [pytest.param(c.name, marks=marks[c.level], id=c.name) for c in checks])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.passed and report.when != "call":
        return report
    properties = dict(item.user_properties)
    on_gpu = item.get_closest_marker("gpu") is not None
    detail = str(call.excinfo.value).strip()[:4000] if call.excinfo else str(properties.get("detail", ""))
    if call.excinfo and isinstance(lookup := call.excinfo.value, pytest.FixtureLookupError):
        detail = f"there is no fixture {lookup.argname!r}. Ours are host, image and probe."
    elif hasattr(report, "wasxfail") and report.skipped:
        detail = f"it ran, and failed as it is expected to: {detail}"
    name = re.sub(r"^test_probe\[(.*)\]$|^test_", r"\1", item.name) if "[" in item.name else _dashed(item.name)
    if not item.path.is_relative_to(SUITE):
        place = f"{item.path.name}:{(item.location[1] or 0) + 1}"
        detail = f"{place}: {detail}" if report.failed else detail
        name += f" ({place})" * (report.when != "teardown" and any(check.name == name for check in _RESULTS.checks))
    if report.skipped and on_gpu and _job().require_gpu:
        report.outcome = "failed"
        report.longrepr = detail = f"a GPU is required; {detail}"
    _RESULTS.checks.append(
        CheckResult(
            name=name,
            level="gpu" if on_gpu else "static",
            status="passed" if report.passed else "not-run" if report.skipped else "failed",
            detail=detail or (call.excinfo.typename if call.excinfo else ""),
            cause=str(properties["cause"]) if properties.get("cause") else None,
        )
    )
    return report


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if not report.passed:
        detail = report.longreprtext[-2000:]
        if "ModuleNotFoundError" in detail:
            detail += "\nTests run on this host. Reach the image through `host`: host.check_output('python -c ...')"
        status: Status = "failed" if report.failed else "not-run"
        _RESULTS.checks.append(
            CheckResult(name=report.nodeid or "collection", level="static", status=status, detail=detail)
        )


def pytest_collection_finish(session: pytest.Session) -> None:
    """Record a failed check for each of the user's test paths that holds no test, so that it cannot pass unnoticed."""
    if _RESULTS.checks:  # So far, only a file that could not be collected, which is reported already.
        return
    for path in map(Path, _job().tests):
        if not any(item.path.is_relative_to(path) for item in session.items):
            detail = f"no test is in {path.name}. Files are named test_*.py, and functions test_*."
            _RESULTS.checks.append(CheckResult(name="own-tests", level="static", status="failed", detail=detail))


def pytest_itemcollected(item: pytest.Item) -> None:
    """Treat the marker `GPU`, in any case, as `gpu`."""
    if any(mark.name.lower() == "gpu" != mark.name for mark in item.iter_markers()):
        item.add_marker("gpu")


def pytest_sessionfinish() -> None:
    Path(_job().results_file).write_text(_RESULTS.model_dump_json(), encoding="utf-8")


def _dashed(name: str) -> str:
    return name.removeprefix("test_").replace("_", "-")
