"""Find the rows in which a project can start, for `init`.

Each choice is an edit of the rows, with its reason. They are found by trying: the rows are locked,
a refusal that names a change is followed, and a choice with which they do not lock is left out.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import yaml

from cudamatrix.ci.first_stacks import (
    USUAL_CUDA,
    FirstStack,
    StackChooser,
    cuda_for_backends,
    gpu_extras,
)
from cudamatrix.ci.missing_imports import MissingImport, find_missing
from cudamatrix.console import note
from cudamatrix.diagnose.host import Host
from cudamatrix.errors import CudamatrixError, FailedError, InputError
from cudamatrix.image.containers import EngineContainers
from cudamatrix.lock.backends import answer_project
from cudamatrix.lock.job import LockJob, RefusedError
from cudamatrix.lock.model import Lock
from cudamatrix.lock.resolve import resolve
from cudamatrix.lock.store import LockStore
from cudamatrix.matrix.check import require_possible
from cudamatrix.matrix.expand import backend_context, with_answers
from cudamatrix.matrix.load import parse_matrix
from cudamatrix.matrix.model import Matrix, Row
from cudamatrix.projects.checkout import extras_and_groups, is_installable
from cudamatrix.projects.extras import describe_if_project, packages_by_extra
from cudamatrix.projects.imports import read_folder
from cudamatrix.rules.target import ARM64
from cudamatrix.rules.versions import DottedVersion
from cudamatrix.yaml_document import to_yaml

log = logging.getLogger(__name__)

MATRIX_HEAD = """\
# yaml-language-server: $schema=matrix.schema.json
version: 1
# registry: localhost:5000/cuda       # where push and pull go
images:
"""
_MAX_REFUSALS = 5
_MAX_IMPORT_ROUNDS = 3


@dataclass(frozen=True)
class RowChoice:
    # Keys of a row. A list is added to what earlier choices gave.
    edit: dict[str, Any]
    why: str
    # The CUDA major release that it calls for.
    major: int | None = None

    def __str__(self) -> str:
        keys = ", ".join(_format_key(key, value) for key, value in self.edit.items())
        return f"{keys}: {self.why}" if keys else self.why


INSTALL = RowChoice({"pip": ["-e ."]}, "it installs the project.")


@dataclass(frozen=True)
class FirstRows:
    """`locks` has a job and its lock for each stack, or nothing if `error` says why not."""

    choices: tuple[RowChoice, ...]
    stacks: Sequence[FirstStack]
    locks: Sequence[tuple[LockJob, Lock]] = ()
    error: CudamatrixError | None = None

    @property
    def text(self) -> str:
        return _matrix_text([_entry(self.choices, stack.keys) for stack in self.stacks])

    @property
    def installs_project(self) -> bool:
        return "-e ." in self.text


class RowFinder:
    def __init__(self, folder: Path, project: Path | None, host: Host) -> None:
        self.folder = folder
        self.project = project
        self.host = host
        # What was tried and given up, for the user.
        self.remarks: list[str] = []
        self._offered = extras_and_groups(project)[0] if project else []

    def find(self) -> FirstRows:
        first = None
        for choices in self._starting_points():
            rows = self.try_choices(choices)
            first = first or rows
            if not isinstance(rows.error, FailedError | InputError):
                break
        assert first
        if rows.error:
            return first
        for choice in first.choices:
            if first.error and choice not in rows.choices:
                reason = _first_reason(first.error)
                self.remarks.append(f"Left out, as it does not lock: {choice} {reason}")
        for _ in range(_MAX_IMPORT_ROUNDS):
            more = self._with_imported_packages(rows)
            if more is rows:
                break
            rows = more
        return rows

    def _starting_points(self) -> Iterator[tuple[RowChoice, ...]]:
        """Yield the choices to try, the most complete first."""
        base: list[RowChoice] = []
        if self.project:
            name = self.project.relative_to(self.folder).as_posix()
            base.append(RowChoice({"project": name}, "it lists the dependencies."))
        installs: list[list[RowChoice]] = [[]]
        if self._is_package:
            installs.insert(0, [INSTALL])
        own = packages_by_extra(describe_if_project(self.folder, ".", ()))
        extras = [
            [RowChoice(self.edit_for_extra(extra), "it has the project's GPU code.", major)]
            for extra, major in gpu_extras(self._offered or list(own))
        ]
        for install, extra in product(installs, extras):
            yield *base, *install, *extra
        for install in installs:
            yield *base, *install

    @property
    def _is_package(self) -> bool:
        name = describe_if_project(self.folder, ".", ()).name or ""
        code = read_folder(self.folder, name)
        has_code = any(path.endswith((".py", ".pyx")) and path != "setup.py" for path in code.paths)
        is_built = (self.folder / "setup.py").is_file() or has_code
        return is_installable(self.folder) and is_built

    def edit_for_extra(self, extra: str) -> dict[str, Any]:
        return {"extras": [extra]} if extra in self._offered else {"pip": [f"-e .[{extra}]"]}

    def _with_imported_packages(self, rows: FirstRows) -> FirstRows:
        job, lock = rows.locks[0]
        project = describe_if_project(self.folder, ".", job.row.dependencies.answers)
        code = read_folder(self.folder, project.name or "")
        missing = list(find_missing(job.row, lock, code, packages_by_extra(project)))
        essential = self._choices_for([one for one in missing if one.is_essential], rows)
        everything = self._choices_for(missing, rows)
        for choices in (everything, essential):
            if choices:
                more = self.try_choices((*rows.choices, *choices))
                if not more.error:
                    return more
                names = ", ".join(_format_key(*pair) for pair in _entry(choices, {}).items())
                self.remarks.append(f"Left out {names}: {_first_reason(more.error)}")
            if essential == everything:
                break
        return rows

    def _choices_for(self, missing: Sequence[MissingImport], rows: FirstRows) -> list[RowChoice]:
        edits = [choice.edit for choice in rows.choices]
        choices = []
        for one in missing:
            edit = self.edit_for_extra(one.extra) if one.extra else {"pip": [one.requirement]}
            if edit not in edits:
                edits.append(edit)
                choices.append(RowChoice(edit, f"{one.importer} imports {one.module}."))
        return choices

    def try_choices(self, choices: tuple[RowChoice, ...]) -> FirstRows:
        """Lock the rows, with the further choices that refusals name."""
        stacks: list[FirstStack] = []
        for _ in range(_MAX_REFUSALS):
            try:
                stacks = self._choose_stacks(choices)
                locks = [self._lock(_entry(choices, stack.keys)) for stack in stacks]
                return FirstRows(choices, stacks, locks)
            except CudamatrixError as error:
                log.debug("it does not lock: %s", error)
                last = error
            if not isinstance(last, RefusedError) or not (more := _follow(last, choices)):
                break
            choices += more
        return FirstRows(choices, stacks or [self._fallback()], error=last)

    @property
    def _platform(self) -> dict[str, Any]:
        return {"platform": ARM64.architecture} if self.host.is_arm else {}

    def _fallback(self) -> FirstStack:
        arch = self.host.arch
        keys = {"cuda": str(USUAL_CUDA), "arch": "+".join(map(str, arch)) if arch[1:] else arch[0]}
        return FirstStack(
            keys | self._platform, arch, f"CUDA {USUAL_CUDA}, until the packages tell another."
        )

    def _choose_stacks(self, choices: Sequence[RowChoice]) -> list[FirstStack]:
        arch = self.host.arch
        entry = _entry(choices, {"arch": arch[0], **self._platform})
        matrix = None
        with suppress(InputError):
            matrix = self._parse(entry)
        names_cuda = matrix is not None
        matrix = matrix or self._parse(entry | {"cuda": str(USUAL_CUDA)})
        if not names_cuda and matrix.rows[0].dependencies.unanswered:
            matrix = self._parse(entry | {"cuda": str(cuda_for_backends(matrix.rows[0]))})
        row = _with_backend_answers(matrix)
        major = next((choice.major for choice in reversed(choices) if choice.major), None)

        def make_job() -> LockJob:
            return LockStore(matrix).job(row, EngineContainers())

        stacks = StackChooser(row, names_cuda, self.host.drivers, major, make_job).choose(arch)
        if stacks:
            return [replace(stack, keys=stack.keys | self._platform) for stack in stacks]
        # `check` says why not, and what would work.
        cuda = row.stack.cuda if names_cuda or not major else f"{major}.0"
        return [replace(self._fallback(), keys=self._fallback().keys | {"cuda": str(cuda)})]

    def _lock(self, entry: dict[str, Any]) -> tuple[LockJob, Lock]:
        note(f"trying {{{', '.join(_format_key(*pair) for pair in entry.items())}}}")
        matrix = self._parse(entry)
        (row,) = matrix.rows
        require_possible(matrix, row)
        job = LockStore(matrix).job(row, EngineContainers())
        return job, resolve(job)

    def _parse(self, entry: dict[str, Any]) -> Matrix:
        return parse_matrix(_matrix_text([entry]).encode(), self.folder / "matrix.yaml")


def _follow(refusal: RefusedError, choices: Sequence[RowChoice]) -> tuple[RowChoice, ...]:
    """Turn the changes that a refusal names into choices, unless they are made already."""
    entry, why = _entry(choices, {}), _first_reason(refusal)
    edit = {}
    for key, value in refusal.changes.items():
        if isinstance(value, list):
            value = [item for item in value if item not in entry.get(key, ())]
        if value and entry.get(key) != value and key not in ("cuda", "torch"):
            edit[key] = value
    more = []
    for key, value in edit.items():
        findings = [one for one in refusal.findings if f"{key}:" in one.remedy]
        more.append(RowChoice({key: value}, findings[0].message if findings else why))
    if cuda := refusal.changes.get("cuda"):
        major = DottedVersion.parse(cuda).major
        if all(choice.major != major for choice in choices):
            more.append(RowChoice({}, why, major))
    return tuple(more)


def _first_reason(error: CudamatrixError) -> str:
    return error.findings[0].message if error.findings else error.event.splitlines()[0]


def _with_backend_answers(matrix: Matrix) -> Row:
    """Return the row with the requirements that only running its setup.py can tell."""
    (row,) = matrix.rows
    # A job for the row itself would ask too, but refuse a torch that the guessed CUDA lacks.
    known = replace(row, dependencies=replace(row.dependencies, unanswered=()))
    job, context = LockStore(matrix).job(known, EngineContainers()), backend_context(row)
    with job.stopping_with_all_refusals():
        answers = [answer_project(job, one, context) for one in row.dependencies.unanswered]
    return with_answers(row, answers) if answers else row


def _entry(choices: Sequence[RowChoice], own: dict[str, Any]) -> dict[str, Any]:
    entry: dict[str, Any] = {}
    for edit in (own, *(choice.edit for choice in choices)):
        for key, value in edit.items():
            if isinstance(value, list):
                value = list(dict.fromkeys([*entry.get(key, ()), *value]))
            entry[key] = value
    return entry


def _format_key(key: str, value: Any) -> str:
    if isinstance(value, list):
        return f"{key}: {to_yaml(value)}"
    return yaml.safe_dump({key: value}, width=1000).strip()


def _matrix_text(entries: Sequence[dict[str, Any]]) -> str:
    rows = ("\n    ".join(_format_key(*pair) for pair in entry.items()) for entry in entries)
    return MATRIX_HEAD + "".join(f"  - {row}\n" for row in rows)
