from pathlib import Path
from typing import Any

import click

from cudamatrix.cli.common import chosen, for_each, ids_argument, json_option, matrix_option, show
from cudamatrix.console import size, table
from cudamatrix.files import write_text
from cudamatrix.image.engine import registry_digest
from cudamatrix.image.render import dockerfile_path, render
from cudamatrix.lock.store import LockStore
from cudamatrix.matrix.load import load_matrix
from cudamatrix.matrix.model import Row


@click.command("lock")
@ids_argument
@click.option("--upgrade", is_flag=True, help="Take the newest packages instead of keeping earlier pins.")
@matrix_option
@json_option
def command(ids: tuple[str, ...], upgrade: bool, matrix_path: Path | None, as_json: bool) -> int:
    """Pin every file of these images (default: all) by SHA-256, and write images/."""
    matrix = load_matrix(matrix_path)
    store = LockStore(matrix)

    def lock_one(row: Row) -> dict[str, Any]:
        lock = store.ensure(row, registry_digest, upgrade=upgrade)
        write_text(dockerfile_path(matrix, row), render(matrix, row, lock))
        download = sum(package.size or 0 for package in lock.packages)
        return {"id": row.id, "lock": str(store.path(row)), "files": len(lock.packages), "download": download}

    entries, status = for_each(chosen(matrix, ids, not ids), lock_one)
    rows = [(e["id"], "failed" if "error" in e else f"{e['files']} files, {size(e['download'])}") for e in entries]
    show(as_json, {"images": entries}, table(rows))
    return status
