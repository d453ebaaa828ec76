from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from packaging.utils import canonicalize_name

from cudamatrix.cli.common import chosen, for_each, ids_argument, json_option, matrix_option, show
from cudamatrix.console import size, table
from cudamatrix.errors import InputError, did_you_mean
from cudamatrix.files import write_text
from cudamatrix.image.containers import EngineContainers
from cudamatrix.image.render import dockerfile_path, render
from cudamatrix.lock.model import Lock
from cudamatrix.lock.store import LockStore
from cudamatrix.matrix.load import load_matrix
from cudamatrix.matrix.model import Row


@click.command("lock")
@ids_argument
@click.option("--upgrade", is_flag=True, help="Take the newest packages instead of keeping earlier pins.")
@click.option(
    "--upgrade-package", "-P", "packages", multiple=True, metavar="NAME", help="Move only this pin. May be repeated."
)
@matrix_option
@json_option
def command(
    ids: tuple[str, ...], upgrade: bool, packages: tuple[str, ...], matrix_path: Path | None, as_json: bool
) -> int:
    """Pin every file of these images (default: all) by SHA-256, and write images/."""
    matrix = load_matrix(matrix_path)
    store, rows = LockStore(matrix), chosen(matrix, ids, not ids)
    if packages:
        _require_locked(packages, [store.stored(row) for row in rows])
    changes: dict[str, list[str]] = {}

    def lock_one(row: Row) -> dict[str, Any]:
        update = store.update(row, EngineContainers(), upgrade=upgrade, packages=packages)
        write_text(dockerfile_path(matrix, row), render(matrix, row, update.lock))
        changes[row.id] = [f"  {change}" for change in update.changes]
        return {
            "id": row.id,
            "lock": str(store.path(row)),
            "files": len(update.lock.packages),
            "download": sum(package.size or 0 for package in update.lock.packages),
            "changes": [asdict(change) for change in update.changes],
            "notes": list(update.notes),
            "findings": [finding.to_json() for finding in update.warnings],
        }

    entries, status = for_each(rows, lock_one)
    heads = table(
        [(e["id"], "failed" if "error" in e else f"{e['files']} files, {size(e['download'])}") for e in entries]
    )
    lines = [
        line for row, head in zip(rows, heads.splitlines(), strict=True) for line in (head, *changes.get(row.id, ()))
    ]
    show(as_json, {"images": entries}, "\n".join(lines))
    return status


def _require_locked(names: Sequence[str], locks: Sequence[Lock | None]) -> None:
    known = {canonicalize_name(package.name) for lock in locks if lock for package in lock.packages}
    for name in names if all(locks) else ():
        if canonicalize_name(name) not in known:
            raise InputError(f"No lock of these images has a package {name}.{did_you_mean(name, known)}")
