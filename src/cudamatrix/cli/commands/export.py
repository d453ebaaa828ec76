"""`cudamatrix export`"""

import shlex
from pathlib import Path

import click

from cudamatrix.cli.common import json_option, matrix_option, one_and_path, show
from cudamatrix.console import size
from cudamatrix.errors import FailedError, InputError
from cudamatrix.image.apptainer import kept_sif
from cudamatrix.image.builder import Builder
from cudamatrix.image.built import require_local
from cudamatrix.image.engine import connect, engine_if_any
from cudamatrix.image.plan import Plan
from cudamatrix.matrix.load import load_matrix
from cudamatrix.publish.export import check_destination, commands_to_run, copy_sif, export_image


@click.command("export")
@click.argument("image_id", metavar="[ID]", required=False)
@click.argument("file", required=False, type=click.Path(path_type=Path))
@click.option("--force", is_flag=True, help="Replace a file that exists.")
@click.option(
    "--wheels",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Write the wheels that the row builds from source to DIR, instead of the image.",
)
@matrix_option
@json_option
def command(
    image_id: str | None,
    file: Path | None,
    force: bool,
    wheels: Path | None,
    matrix_path: Path | None,
    as_json: bool,
) -> None:
    """Write a built image to FILE (default: ID.sif).

    A .sif is for Apptainer, a .tar is an archive that any runtime reads, and a name without a
    suffix is a folder with an OCI layout.
    """
    matrix = load_matrix(matrix_path)
    row, file = one_and_path(matrix, image_id, file)
    if wheels and file:
        raise InputError("--wheels writes no image. Leave out FILE.")
    if wheels:
        _export_wheels(Plan.current(matrix, row), wheels, force, as_json)
        return
    file = file or Path(f"{row.id}.sif")
    kind = check_destination(file, force=force)
    plan = Plan.current(matrix, row)
    image = require_local(engine_if_any(), plan)
    kept = kept_sif(plan, image.image_id)
    if kind == "sif" and kept.is_file():
        written = copy_sif(kept, file)
    else:
        written = export_image(image, kind, file)

    commands = commands_to_run(image, kind, file)
    data = {
        "id": row.id,
        "image_id": image.image_id,
        "file": str(file),
        "size": written,
        "commands": commands,
    }
    lines = [
        f"Wrote {file}, {size(written)}, the image {image.image_id[:19]}. To run it:",
        *commands,
    ]
    if kind == "archive":
        lines.append(f"Or, for Docker or Podman: docker load -i {shlex.quote(str(file))}")
    show(as_json, data, "\n".join(lines))


def _export_wheels(plan: Plan, folder: Path, force: bool, as_json: bool) -> None:
    if not plan.for_wheels():
        raise FailedError(
            f"{plan.row.id} builds no wheel from source.",
            remedy="It does so for `sdist:`, and for a folder or repository under `pip:`, "
            "as in `pip: [./project]`. What a `run:` command installs is not kept.",
        )
    written = Builder(connect()).export_wheels(plan, folder, force=force)
    data = {"id": plan.row.id, "wheels": list(map(str, written))}
    show(as_json, data, "\n".join(f"Wrote {path}" for path in written))
