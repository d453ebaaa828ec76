"""Static checks, which need no GPU: audit the image's binaries from outside the container."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import pytest
from packaging.utils import canonicalize_name

from cudamatrix.findings import Finding, has_error
from cudamatrix.image.engine import connect
from cudamatrix.rules.versions import Version
from cudamatrix.verify.audit.result import Audit, describe_findings
from cudamatrix.verify.audit.run import audit_image
from cudamatrix.verify.job import Job

Conclude = Callable[[str, Sequence[Finding]], None]


@pytest.fixture(scope="module")
def audit(image: Job) -> Audit:
    # Every driver rule is a minimum version, so it is enough to check the image's lowest driver.
    driver = Version.parse(image.spec["driver"]) if image.spec.get("driver") else None
    found = audit_image(connect(), image.reference, image.spec["arch"], driver, image.allow)
    unused = (name for name in found.unused_allow if canonicalize_name(name) not in image.built_with_cuda)
    return replace(found, unused_allow=tuple(unused))


@pytest.fixture
def conclude(report_finding: Callable[[Finding], None], record_property: Callable[[str, object], None]) -> Conclude:
    """Return a function that reports findings, and fails the test if any of them is an error."""

    def with_findings(summary: str, findings: Sequence[Finding]) -> None:
        ordered = sorted(findings, key=lambda finding: finding.severity)
        for finding in ordered:
            report_finding(finding)
        detail = "\n".join([summary, *describe_findings(ordered)])
        if has_error(ordered):
            record_property("cause", ordered[0].cause)
            pytest.fail(detail, pytrace=False)
        record_property("detail", detail)

    return with_findings


def test_audit_gpu_code(audit: Audit, conclude: Conclude) -> None:
    summary = "\n".join([audit.summary(), *audit.notes()])
    conclude(summary, audit.code_findings)
    if audit.unread:
        pytest.fail(f"{summary}\nReplace such a file, or accept it under `allow:` with a reason.", pytrace=False)
    if not audit.with_kernels:
        pytest.fail("no binary in the image has kernels, so nothing was proved", pytrace=False)


def test_audit_libraries(audit: Audit, conclude: Conclude) -> None:
    if not audit.files:
        pytest.fail("no binary was found in the image, so nothing was proved", pytrace=False)
    conclude(f"followed the libraries that {len(audit.files)} binaries need", audit.loader_findings)
