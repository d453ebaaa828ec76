"""Choose the images that fit one host."""

from dataclasses import dataclass
from typing import Any

from cudamatrix.diagnose.hosts.local import this_host
from cudamatrix.diagnose.hosts.model import QUERY, Host
from cudamatrix.diagnose.pick.advice import why_nothing_fits
from cudamatrix.diagnose.pick.fit import findings_on, fitting_rows
from cudamatrix.errors import FailedError, HostError, InputError
from cudamatrix.findings import Finding
from cudamatrix.matrix.model import Matrix, Row


@dataclass(frozen=True)
class Choice:
    """The rows that fit a host, best first. `findings` are warnings about the best, or say why none fits."""

    host: Host
    rows: list[Row]
    findings: list[Finding]

    def to_json(self) -> dict[str, Any]:
        return {
            "host": self.host.to_json(),
            "images": [row.id for row in self.rows],
            "findings": [finding.to_json() for finding in self.findings],
        }


def choose(matrix: Matrix, host: Host) -> Choice:
    if host.unidentified:
        raise InputError(
            f"The name {host.unidentified[0].name!r} does not tell which GPU it is. "
            f"Give --gpu, or the output of `{QUERY}`."
        )
    if not host.gpus:
        raise InputError(f"No GPU is named. Give --gpu, or the output of `{QUERY}`.")
    rows = fitting_rows(matrix, host)
    return Choice(host, rows, findings_on(matrix, rows[0], host) if rows else why_nothing_fits(matrix, host))


def host_with_gpu() -> Host:
    local = this_host()
    if not local.host.gpus:
        raise HostError(
            f"{local.no_gpu_reason}\n"
            "`cudamatrix doctor` looks closer. For another machine: `cudamatrix pick --gpu NAME --driver VERSION`."
        )
    return local.host


def best_for_this_host(matrix: Matrix) -> Row:
    choice = choose(matrix, host_with_gpu())
    if not choice.rows:
        raise FailedError("\n".join(finding.to_text() for finding in choice.findings), choice.findings)
    return choice.rows[0]
