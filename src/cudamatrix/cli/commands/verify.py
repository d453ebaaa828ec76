from pathlib import Path
from typing import Any

import click

from cudamatrix.cli.common import all_option, chosen, for_each, ids_argument, json_option, matrix_option, show
from cudamatrix.image.build.plan import Plan
from cudamatrix.image.engine import connect
from cudamatrix.lock.store import LockStore
from cudamatrix.matrix.load import load_matrix
from cudamatrix.matrix.model import Row
from cudamatrix.verify.report import report_path
from cudamatrix.verify.run import verify
from cudamatrix.verify.summary import describe


@click.command("verify")
@ids_argument
@all_option
@click.option("--require-gpu", is_flag=True, help="Fail the GPU checks that did not run on a GPU of the image's arch.")
@click.option(
    "--tests", multiple=True, type=click.Path(exists=True, path_type=Path), help="More pytest files, besides smoke/."
)
@matrix_option
@json_option
def command(
    ids: tuple[str, ...],
    everything: bool,
    require_gpu: bool,
    tests: tuple[Path, ...],
    matrix_path: Path | None,
    as_json: bool,
) -> int:
    """Audit and smoke-test built images, on a GPU if this host has one."""
    matrix = load_matrix(matrix_path)
    rows, store = chosen(matrix, ids, everything), LockStore(matrix)
    engine = connect()

    def verify_one(row: Row) -> dict[str, Any]:
        report = verify(engine, Plan.of(matrix, row, store.current(row)), require_gpu=require_gpu, tests=tests)
        if not as_json:
            show(
                False,
                {},
                f"{describe(report)}\nAll details are in {report_path(matrix, row)}, and junit.xml is beside it.",
            )
        return report.model_dump()

    entries, status = for_each(rows, verify_one)
    show(as_json, {"images": entries}, "")
    return max(status, int(any(entry.get("status") == "failed" for entry in entries)))
