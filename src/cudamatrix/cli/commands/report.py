from collections import Counter
from contextlib import suppress
from pathlib import Path

import click

from cudamatrix.cli.common import json_option, matrix_option, show
from cudamatrix.errors import FailedError
from cudamatrix.files import write_text
from cudamatrix.image.build.plan import Plan
from cudamatrix.lock.store import LockStore
from cudamatrix.matrix.load import load_matrix
from cudamatrix.publish.catalogue.evidence import collect
from cudamatrix.publish.catalogue.grid import WORDS, make_grid
from cudamatrix.publish.catalogue.pages import to_html, to_markdown


@click.command("report")
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--results",
    multiple=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder with the results of `verify` and `push`, or an earlier catalogue. Default: .cudamatrix/.",
)
@matrix_option
@json_option
def command(folder: Path, results: tuple[Path, ...], matrix_path: Path | None, as_json: bool) -> None:
    """Write the catalogue, a grid of images against GPUs, as DIR/index.html and DIR/catalogue.md."""
    matrix = load_matrix(matrix_path)
    store, evidence = LockStore(matrix), collect(results or map(matrix.results_of, matrix.rows))
    reported, inputs = {report.id for report in evidence.reports}, {}
    for row in (row for row in matrix.rows if row.id in reported):
        with suppress(FailedError):  # Without a current lock, no report holds.
            inputs[row.id] = Plan.of(matrix, row, store.current(row)).inputs
    grid = make_grid(matrix, inputs, evidence)

    texts = {
        folder / "index.html": to_html(grid),
        folder / "catalogue.md": to_markdown(grid),
        folder / "evidence.json": grid.evidence.model_dump_json() + "\n",
    }
    for path, text in texts.items():
        write_text(path, text)
    counts = Counter(cell.state for entry in grid.entries for cell in entry.cells.values() if cell.built_for)
    tally = ", ".join(f"{words}: {counts[state]}" for state, words in WORDS.items())
    data = {"files": list(map(str, texts)), "gpus": grid.gpus, "images": [entry.to_json() for entry in grid.entries]}
    show(as_json, data, "\n".join([*(f"wrote {path}" for path in texts), f"On the images' own GPUs, {tally}."]))
