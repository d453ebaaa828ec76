"""The answer for one host: the images that fit, or why none does."""

from dataclasses import dataclass
from typing import Any

from cudamatrix.diagnose.hosts.local import this_host
from cudamatrix.diagnose.hosts.model import QUERY, Host
from cudamatrix.diagnose.pick.advice import why_nothing_fits
from cudamatrix.diagnose.pick.fit import findings_on, fitting
from cudamatrix.errors import FailedError, HostError, InputError
from cudamatrix.findings import Finding
from cudamatrix.matrix.model import Matrix, Row


@dataclass(frozen=True)
class Choice:
    """`findings` are warnings about the best image, or the errors that leave none."""

    host: Host
    images: list[Row]
    findings: list[Finding]

    def to_json(self) -> dict[str, Any]:
        return {
            "host": self.host.to_json(),
            "images": [row.id for row in self.images],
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
    rows = fitting(matrix, host)
    return Choice(host, rows, findings_on(matrix, rows[0], host) if rows else why_nothing_fits(matrix, host))


def host_with_gpu() -> Host:
    sighting = this_host()
    if not sighting.host.gpus:
        raise HostError(
            f"{sighting.absence}\n"
            "`cudamatrix doctor` looks closer. For another machine: `cudamatrix pick --gpu NAME --driver VERSION`."
        )
    return sighting.host


def best_for_this_host(matrix: Matrix) -> Row:
    choice = choose(matrix, host_with_gpu())
    if not choice.images:
        raise FailedError("\n".join(finding.to_text() for finding in choice.findings), choice.findings)
    return choice.images[0]
