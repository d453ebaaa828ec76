"""The rows of matrix.yaml as they were written, and adding to them without touching the rest of the file."""

import codecs
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from cudamatrix.errors import InputError
from cudamatrix.files import replacing
from cudamatrix.matrix.document import parse_document
from cudamatrix.matrix.load import parse_matrix
from cudamatrix.matrix.model import Matrix, Row

Entry = dict[str, Any]


class Rows:
    def __init__(self, matrix: Matrix) -> None:
        self.matrix = matrix
        self._document = _folded(parse_document(matrix.path.read_bytes(), str(matrix.path)).plain())
        self.written = [_folded(row) for row in self._document["images"]]
        self.defaults = _folded(self._document.get("defaults") or {})

    def images_of(self, row: Entry) -> tuple[Row, ...]:
        """What the row would give in this matrix, under its defaults."""
        text = to_yaml(self._document | {"images": [row]})
        return parse_matrix(text.encode(), self.matrix.path).rows


def to_yaml(value: Any) -> str:
    """On one line, with quotes only where they are needed."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{to_yaml(key)}: {to_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(to_yaml, value)) + "]"
    if value is None:
        return "null"
    if re.fullmatch(r"[\w/.][\w/.+=<>*-]*", value, re.ASCII) and value.lower() != "null":
        return str(value)
    # JSON's escapes are YAML's too, but YAML also needs them for what cannot be printed.
    quoted = json.dumps(value, ensure_ascii=False)
    return "".join(letter if letter.isprintable() else f"\\U{ord(letter):08x}" for letter in quoted)


def add_rows(matrix: Matrix, rows: Sequence[Entry]) -> None:
    """Put the rows after the last one. Every other byte of the file stays."""
    data = matrix.path.read_bytes()
    root = parse_document(data, str(matrix.path))
    lines = data.splitlines(keepends=True)
    start = root.line_of(("images",))
    end = min((line - 1 for line in root.key_lines.values() if line > start), default=len(lines))
    while re.fullmatch(rb"(#.*|\.\.\.|---)?\s*", lines[end - 1]):
        end -= 1
    dash = next(filter(None, (re.match(rb" *-(?=\s)", line) for line in lines[start:end])), None)
    newline = b"\r\n" if lines[0].endswith(b"\r\n") else b"\n"
    head = b"".join(lines[:end])
    added = [(dash[0] if dash else b"-") + b" " + to_yaml(row).encode() + newline for row in rows]
    changed = b"".join([head, b"" if head.endswith(b"\n") else newline, *added, *lines[end:]])
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or not _only_adds(matrix, changed):
        listing = "\n".join(f"  - {to_yaml(row)}" for row in rows)
        raise InputError(
            f"Rows can be added only to a UTF-8 file whose `images:` has a `- ` line for each row. "
            f"Add these to {matrix.path} yourself:\n{listing}"
        )
    with replacing(matrix.path.resolve()) as stream:
        stream.write(changed)


def _only_adds(matrix: Matrix, changed: bytes) -> bool:
    try:
        after = parse_matrix(changed, matrix.path).rows
    except InputError:
        return False
    kept = [replace(row, line=1) for row in after[: len(matrix.rows)]]
    return len(after) > len(kept) and kept == [replace(row, line=1) for row in matrix.rows]


def _folded(section: Mapping[str, Any]) -> Entry:
    return {key.lower(): value for key, value in section.items()}
