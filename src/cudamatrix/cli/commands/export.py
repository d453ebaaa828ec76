import shlex
from pathlib import Path

import click

from cudamatrix.cli.common import json_option, matrix_option, one, show
from cudamatrix.console import size
from cudamatrix.image.build.builder import require_built
from cudamatrix.image.build.plan import Plan
from cudamatrix.image.engine import connect
from cudamatrix.lock.store import LockStore
from cudamatrix.matrix.load import load_matrix
from cudamatrix.publish.export import check_target, export, is_sif
from cudamatrix.publish.run_lines import apptainer_line


@click.command("export")
@click.argument("image_id", metavar="ID")
@click.argument("file", required=False, type=click.Path(path_type=Path))
@click.option("--force", is_flag=True, help="Replace FILE if it exists.")
@matrix_option
@json_option
def command(image_id: str, file: Path | None, force: bool, matrix_path: Path | None, as_json: bool) -> None:
    """Write a built image as a .sif for Apptainer (default: ID.sif), or as a .tar that any runtime reads."""
    matrix = load_matrix(matrix_path)
    row = one(matrix, image_id)
    file = file or Path(f"{row.id}.sif")
    check_target(file, force=force)
    engine = connect()
    built = require_built(engine, Plan.of(matrix, row, LockStore(matrix).current(row)))
    export(engine, built, file)

    sif = str(file.absolute()) if is_sif(file) else f"{row.id}.sif"
    convert = [] if is_sif(file) else [shlex.join(["apptainer", "build", sif, f"docker-archive:{file}"])]
    commands, written = [*convert, apptainer_line(sif)], file.stat().st_size
    data = {"id": row.id, "image_id": built.image_id, "file": str(file), "size": written, "commands": commands}
    show(as_json, data, "\n".join([f"Wrote {file}, {size(written)}. To run it:", *commands]))
