"""Render the grid as one self-contained HTML file, or as Markdown."""

import re
from base64 import b64encode
from collections.abc import Callable
from hashlib import sha256
from itertools import groupby
from pathlib import Path

import jinja2

from cudamatrix.console import size
from cudamatrix.publish.catalogue.grid import WORDS, Cell, Entry, Grid, State
from cudamatrix.rules.facts.gpus import architectures, gpu_names

_FILES = Path(__file__).with_name("files")
_MARKS: dict[State, str] = {"ran": "✅ ran", "proved": "☑️ proved", "fails": "❌ fails", "not-tested": "–"}  # noqa: RUF001
# GitHub drops a job summary that is larger than 1 MiB.
MAX_MARKDOWN = 1_000_000


def to_html(grid: Grid) -> str:
    jinja = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_FILES), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    jinja.filters["size"] = size
    script, style = ((_FILES / name).read_text(encoding="utf-8") for name in ("page.js", "page.css"))
    return jinja.get_template("page.html.j2").render(
        grid=grid,
        words=WORDS,
        families=[(family, list(sms)) for family, sms in groupby(grid.gpus, _family)],
        names=gpu_names(),
        script=script,
        style=style,
        policy=f"default-src 'none'; img-src data:; script-src '{_hash(script)}'; style-src '{_hash(style)}'",
    )


def to_markdown(grid: Grid) -> str:
    """Render the grid as Markdown. To fit a job summary, it shows only the GPUs that some image is built for."""
    gpus = sorted({sm for entry in grid.entries for sm in entry.row.stack.arch})
    head = ["Image", *(f"sm_{sm}" for sm in gpus), "Driver", "Size", "Get it"]
    legend = " · ".join(f"{mark}: {WORDS[state]}" for state, mark in _MARKS.items() if state != "fails")
    lines = ["## CUDA images", "", legend, "", _line(head), "|---" * len(head) + "|"]
    lines += [_line(_table_cells(entry, gpus)) for entry in grid.entries]
    lines += _reasons("\\* With accepted findings", grid, lambda cell: cell.allowed)
    lines += _reasons("Failures", grid, lambda cell: cell.built_for and cell.state == "fails")
    text = "\n".join([*lines, ""])
    if len(data := text.encode()) > MAX_MARKDOWN:
        return data[: data.rindex(b"\n", 0, MAX_MARKDOWN)].decode() + "\n\nThe rest is in index.html.\n"
    return text


def _reasons(heading: str, grid: Grid, is_listed: Callable[[Cell], bool]) -> list[str]:
    items = [
        f"- `{entry.row.id}` on sm_{sm}: {_code(cell.reason)}"
        for entry in grid.entries
        for sm, cell in entry.cells.items()
        if is_listed(cell)
    ]
    return ["", f"### {heading}", "", *items] if items else []


def _table_cells(entry: Entry, gpus: list[int]) -> list[str]:
    return [
        f"`{entry.row.id}`",
        *(_MARKS[entry.cells[sm].state] + "\\*" * entry.cells[sm].allowed for sm in gpus),
        str(entry.row.driver or "unknown"),
        size(entry.size) if entry.size else "",
        _code(entry.command).replace("|", r"\|"),
    ]


def _line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _code(text: str) -> str:
    return "`" + re.sub(r"\s+", " ", text.replace("`", "'")) + "`"


def _family(sm: int) -> str:
    return architectures()[sm].family if sm in architectures() else "Newer"


def _hash(text: str) -> str:
    return "sha256-" + b64encode(sha256(text.encode()).digest()).decode()
