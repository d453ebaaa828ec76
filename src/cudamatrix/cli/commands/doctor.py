import os
from dataclasses import replace
from pathlib import Path

import click

from cudamatrix.cli.common import json_option, matrix_option, show
from cudamatrix.diagnose.doctor.diagnosis import Diagnosis
from cudamatrix.diagnose.doctor.reply import to_markdown, to_text
from cudamatrix.diagnose.doctor.report import diagnose_report
from cudamatrix.diagnose.hosts.text import name_of, read_text
from cudamatrix.errors import InputError
from cudamatrix.findings import has_error
from cudamatrix.matrix.load import load_matrix
from cudamatrix.matrix.model import Matrix


@click.command("doctor")
@click.argument("path", required=False, type=click.Path(path_type=Path, allow_dash=True), metavar="[FILE | -]")
@click.option(
    "--python",
    type=click.Path(path_type=Path),
    metavar="PATH",
    help="The interpreter or environment to audit. Default: the python on PATH.",
)
@click.option("--markdown", is_flag=True, help="Print a reply that a maintainer can post.")
@matrix_option
@json_option
def command(path: Path | None, python: Path | None, markdown: bool, matrix_path: Path | None, as_json: bool) -> int:
    """Find the cause of a pasted error, or examine this host.

    FILE is a report: a traceback, a build log, nvidia-smi's output. With -, it is read from standard input.
    """
    diagnosis = _diagnose(load_matrix(matrix_path), path, python)
    reply = to_markdown(diagnosis) if markdown else to_text(diagnosis)
    show(as_json, diagnosis.to_json() | ({"markdown": reply} if markdown else {}), reply)
    return int(has_error(diagnosis.findings))


def _diagnose(matrix: Matrix, path: Path | None, python: Path | None) -> Diagnosis:
    if path is None:
        # Only this needs the engine's client and the audit, which are slow to import.
        from cudamatrix.diagnose.doctor.machine import diagnose_host

        return diagnose_host(matrix, python)
    if python is not None:
        raise InputError("--python examines this host, and a report is of another. Give one of the two.")
    if " " in str(path) and not os.path.exists(path):
        raise InputError(
            f"There is no file {str(path)[:60]!r}. For an error's text, run `cudamatrix doctor -` and paste it."
        )
    text = read_text(path)
    if not text.strip():
        raise InputError(f"{name_of(path)} is empty. Give the error as it was printed, with nvidia-smi's output.")
    diagnosis = diagnose_report(matrix, text)
    name = "<stdin>" if str(path) == "-" else str(path)
    return replace(diagnosis, findings=[replace(finding, file=name) for finding in diagnosis.findings])
