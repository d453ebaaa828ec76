"""Find, read and validate a matrix, and expand its rows to images."""

import re
from collections.abc import Iterator
from pathlib import Path

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from cudamatrix.console import note
from cudamatrix.errors import InputError, did_you_mean
from cudamatrix.files import shipped_folder
from cudamatrix.matrix.document import MAX_BYTES, Node, parse_document
from cudamatrix.matrix.model import Matrix, Row
from cudamatrix.matrix.project.model import Dependencies, PackageIndex
from cudamatrix.matrix.requirements import expand_requirements
from cudamatrix.matrix.schema import MatrixFile, RowEntry, keys_of
from cudamatrix.rules.stack import Stack
from cudamatrix.rules.versions import Version

MAX_IMAGES = 10_000
_MAX_ERRORS = 50
_SYNONYMS = {"gpu": "arch", "gpus": "arch", "sm": "arch", "name": "variant", "id": "variant", "requirements": "pip"}
_EXPECTED = {
    "model_type": "expected a map of `key: value` lines.",
    "dict_type": "expected a map of `key: value` lines.",
    "list_type": "expected a list, with `- ` before each item.",
    "too_short": "the list is empty. Add a row such as `- {cuda: 12.6, arch: 86}`.",
    "bool_type": "expected true or false.",
    "bool_parsing": "expected true or false.",
}


def load_matrix(path: Path | None = None) -> Matrix:
    """Read `path`, else ./matrix.yaml, else the shipped matrix."""
    if path is None:
        path = _default_path()
    try:
        with path.open("rb") as stream:
            return parse_matrix(stream.read(MAX_BYTES + 1), path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. `cudamatrix init` starts a matrix.") from None


def _default_path() -> Path:
    shipped = shipped_folder() / "matrix.yaml"
    for name in ("matrix.yaml", "matrix.yml"):
        if Path(name).exists():
            return Path(name)
    above = next(filter(Path.is_file, (folder / "matrix.yaml" for folder in Path.cwd().parents)), shipped)
    if not above.samefile(shipped):
        note(f"This folder has no matrix.yaml, so the shipped one is used. For yours, add --matrix {above}")
    return shipped


def parse_matrix(data: bytes, path: Path) -> Matrix:
    root = parse_document(data, str(path))
    if root.value is None:
        raise InputError(f"{path}:1: the file is empty. It needs `version: 1` and `images:`.")
    try:
        document = MatrixFile.model_validate(root.plain())
    except ValidationError as error:
        details = error.errors(include_url=False, include_input=False)
        raise _all_at_once([_describe(detail, root, path) for detail in details[: _MAX_ERRORS + 1]]) from None

    images: dict[str, Row] = {}
    errors = []
    indexes = tuple(
        PackageIndex(name, url, url.endswith(".html"))
        if "://" in url
        else PackageIndex(name, str((path.parent / url).resolve()), True)
        for name, url in document.indexes.items()
    )
    for index, written in enumerate(document.images):
        row, line = _with_defaults(written, document.defaults), root.line_of(("images", index))
        errors += [f"{path}:{line}: the row needs `{key}`." for key in ("cuda", "arch") if not getattr(row, key)]
        for count, image in enumerate(
            _expand(row, _lists_torch(root, index), path, line, indexes), len(images) + len(errors)
        ):
            if count >= MAX_IMAGES:
                raise InputError(f"{path}:{line}: the matrix has more than the limit of {MAX_IMAGES:,} images.")
            if len(image.id) > 100:
                errors.append(f"{path}:{line}: the id {image.id[:40]}... is longer than the limit of 100 characters.")
            elif image.id in images:
                first = images[image.id].line
                errors.append(
                    f"{path}:{line}: duplicate id {image.id}: line {first} makes it too. "
                    "Remove one, or give one a `variant:`."
                )
            else:
                images[image.id] = image
    if errors:
        raise _all_at_once(errors)
    return Matrix(path, tuple(images.values()), document.registry)


def _all_at_once(errors: list[str]) -> InputError:
    return InputError("\n".join(errors[:_MAX_ERRORS] + ["... and more."] * (len(errors) > _MAX_ERRORS)))


def _describe(detail: ErrorDetails, root: Node, path: Path) -> str:
    location = detail["loc"]
    key = next((step[:60] for step in reversed(location) if isinstance(step, str) and step != "[key]"), "the file")
    if detail["type"] == "extra_forbidden":
        known = keys_of(RowEntry if len(location) > 1 else MatrixFile)
        hint = did_you_mean(_SYNONYMS.get(key, key), known) or f" The keys here are {', '.join(known)}."
        message = f"unknown key `{key}`.{hint}"
    elif detail["type"] == "missing":
        message = f"`{key}` is missing." + (" Add `version: 1`." if key == "version" else "")
    else:
        message = f"{key}: {_EXPECTED.get(detail['type'], detail['msg'].removeprefix('Value error, '))}"
    return f"{path}:{root.line_of(location)}: {message}"


def _with_defaults(row: RowEntry, defaults: RowEntry | None) -> RowEntry:
    if defaults is None:
        return row
    own = {name: getattr(row, name) for name in row.model_fields_set}
    # An empty map unsets, as an empty list does.
    merged = {name: getattr(defaults, name) | value for name, value in own.items() if isinstance(value, dict) and value}
    return defaults.model_copy(update=own | merged)


def _lists_torch(root: Node, index: int) -> bool:
    """Whether `torch:` is written as a list. A list of one shows in the id too, so adding to it renames nothing."""
    torch = root.find(("images", index, "torch")) or root.find(("defaults", "torch"))
    return torch is not None and isinstance(torch.value, list)


def _expand(
    row: RowEntry, lists_torch: bool, path: Path, line: int, indexes: tuple[PackageIndex, ...]
) -> Iterator[Row]:
    if row.cuda is None:
        return
    pip = expand_requirements(row.pip, path.parent, f"{path}:{line}")
    drivers = tuple(sorted(set(row.driver)))
    torches: list[Version | None] = [*row.torch] or [None]
    for torch in torches:
        for devices in row.arch:
            arch = tuple(sorted({device.sm for device in devices if device.sm}))
            others = tuple(device for device in devices if not device.sm)
            words = [
                f"cu{row.cuda.parts[0]}{row.cuda.parts[1]}",
                *(f"sm{sm}" for sm in arch),
                *(word for device in others for word in re.findall("[a-z0-9]+", device.name.lower())),
                f"torch{torch}" if torch and lists_torch else None,
                row.variant,
            ]
            yield Row(
                id="-".join(filter(None, words)),
                stack=Stack(row.cuda, arch, torch, row.python, drivers),
                line=line,
                other_devices=others,
                libraries=tuple(row.libraries) if "libraries" in row.model_fields_set else None,
                nvcc=row.nvcc,
                pip=pip,
                sdist=tuple(row.sdist),
                conda=tuple(row.conda),
                apt=tuple(row.apt),
                security=row.security,
                base=row.base,
                env=row.env,
                copy=row.copy_,
                run=tuple(row.run),
                imports=tuple(row.imports),
                tests=tuple(row.tests) if "tests" in row.model_fields_set else None,
                allow=row.allow,
                dependencies=Dependencies(indexes=indexes),
                as_of=row.as_of,
                override=tuple(row.override),
                entrypoint=None if row.entrypoint is None else tuple(row.entrypoint),
                cmd=None if row.cmd is None else tuple(row.cmd),
                workdir=row.workdir,
                user=row.user,
                ports=tuple(dict.fromkeys(row.ports)),
                labels=row.labels,
            )
