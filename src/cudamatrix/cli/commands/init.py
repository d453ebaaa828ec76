from pathlib import Path

import click

from cudamatrix.ci.starter import PIN, installed_from, start_project
from cudamatrix.cli.common import json_option, show


@click.command("init")
@click.argument("folder", metavar="[DIR]", default=".", type=click.Path(file_okay=False, path_type=Path))
@json_option
def command(folder: Path, as_json: bool) -> None:
    """Start a matrix, a noxfile and workflows in your repository. Files that exist are kept."""
    source = installed_from()
    written, kept = start_project(folder, source)
    lines = [*(f"wrote {path}" for path in written), *(f"kept  {path}, which exists" for path in kept)]
    if folder / "noxfile.py" in kept:
        lines.append("For the sessions, add to it: from cudamatrix.sessions import add_sessions; add_sessions()")
    if source is None and folder / PIN in written:
        lines.append(
            "The workflows need to know where cudamatrix is: "
            "set the repository variable CUDAMATRIX_SOURCE to git+https://HOST/PATH@COMMIT."
        )
    lines.append(
        "Edit matrix.yaml, run `cudamatrix lock`, and commit images/ with the rest. `nox -l` lists the builds."
    )
    data = {"written": list(map(str, written)), "kept": list(map(str, kept)), "source": source}
    show(as_json, data, "\n".join(lines))
