"""Whether an image starts on a host and runs on its GPUs, and which of those that do is best."""

import re
from dataclasses import replace

from cudamatrix.diagnose.hosts.model import Host
from cudamatrix.findings import Finding, has_error
from cudamatrix.matrix.check import check_images
from cudamatrix.matrix.model import Matrix, Row
from cudamatrix.rules.code import best_target
from cudamatrix.rules.versions import Version


def fitting(matrix: Matrix, host: Host) -> list[Row]:
    """The images that serve every CUDA GPU of the host, best first. An unknown driver is taken to be new enough."""
    if host.arm or host.unidentified or not host.arch:
        return []
    rows = [row for row in matrix.rows if _fits(matrix, row, host)]
    return sorted(rows, key=lambda row: _merit(row, host), reverse=True)


def findings_on(matrix: Matrix, row: Row, host: Host) -> list[Finding]:
    """What `check` would say, had the row named this host's GPUs and driver."""
    driver = host.driver_or_branch
    stack = replace(row.stack, arch=host.arch, drivers=(driver,) if driver else ())
    return [replace(finding, file=None, line=None) for finding in check_images(matrix, [replace(row, stack=stack)])]


def is_variant(row: Row) -> bool:
    return not re.fullmatch(r"cu\d+(-sm\d+)+(-torch[\d.]+)?", row.id)


def _fits(matrix: Matrix, row: Row, host: Host) -> bool:
    if not all(best_target(row.targets, sm) for sm in host.arch):
        return False
    # The container runtime enforces the image's floor. Where that is unknown, so is whether the image starts.
    driver = host.driver_or_branch
    if row.driver is None or (driver and not driver.reaches(row.driver)):
        return False
    return not has_error(check_images(matrix, [row])) and not has_error(findings_on(matrix, row, host))


def _merit(row: Row, host: Host) -> tuple[int, bool, Version, tuple[int, ...], int]:
    stack = row.stack
    built_for = len(set(stack.arch) & set(host.arch))
    return built_for, not is_variant(row), stack.cuda, stack.torch.parts if stack.torch else (), -len(stack.arch)
