"""`init`: write the files of a new project, which are a matrix, a noxfile and the workflows."""

import json
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from importlib import metadata
from pathlib import Path
from typing import Any, Literal
from urllib.parse import quote, urlsplit

from cudamatrix.ci.devcontainer import container_files
from cudamatrix.ci.dockerignore import dockerignore_for
from cudamatrix.ci.first_build import BuildOutcome, build_and_verify, mend_until_it_starts
from cudamatrix.ci.first_rows import FirstRows, RowFinder
from cudamatrix.ci.gitlab import JOBS_FILE
from cudamatrix.console import note
from cudamatrix.diagnose.choice import host_errors
from cudamatrix.diagnose.host import Host, described_host
from cudamatrix.diagnose.smi import attached_gpus, this_host
from cudamatrix.errors import FailedError, InputError
from cudamatrix.files import holding_cache, shipped_folder, write_text
from cudamatrix.image.containers import EngineContainers
from cudamatrix.image.engine import connect
from cudamatrix.image.plan import Plan
from cudamatrix.image.render import dockerfile_path, render
from cudamatrix.lock.store import LockStore
from cudamatrix.matrix.load import load_matrix
from cudamatrix.matrix.schema import json_schema
from cudamatrix.projects.checkout import extras_and_groups, find_project_file
from cudamatrix.projects.files import LOCK_FILES
from cudamatrix.templating import render_text
from cudamatrix.text import read_text

FILES = Path(__file__).with_name("files")
CiKind = Literal["github", "gitlab", "none"]
# Where each CI has the version of cudamatrix.
PINS = {
    "github": ".github/actions/cudamatrix/requirements.txt",
    "gitlab": ".gitlab/cudamatrix/requirements.txt",
}
# cudamatrix's own repository runs these too, so it has the one copy of them.
_SCRIPT = ".github/actions/cudamatrix/images.sh"
_FOR_GITHUB = (".github/actions/cudamatrix/action.yml", _SCRIPT, ".github/workflows/cudamatrix-*")
_PIN_HEAD = """\
# Where the workflows get cudamatrix, as `cudamatrix @ git+https://HOST/PATH@COMMIT`.
# Never the bare name: it is on no package index.
# While this file has only comments, the repository variable CUDAMATRIX_SOURCE gives the URL.
"""
_NOXFILE = '''\
"""Sessions from matrix.yaml: `nox -l` lists them. Run the nox that came with cudamatrix."""

from cudamatrix.sessions import add_sessions

add_sessions()
'''
_COMPOSE_FILES = ("compose.yml", "docker-compose.yaml", "docker-compose.yml")
_USUAL_GPU = "86"
_CODE_IS_LEFT_OUT = (
    "The image has the dependencies, but not your code: `cudamatrix run` mounts this folder. "
    "To ship the code too, add `copy: {.: /app}` and `workdir: /app` to each row."
)
# What `init` last wrote. While matrix.yaml is the same, it is still ours to write.
_LAST_WRITTEN = ".cudamatrix/init.json"


@dataclass
class Starter:
    folder: Path
    gpus: Sequence[str]
    verify: bool
    ci: CiKind = "github"
    makes_matrix: bool = False
    project: Path | None = None
    rows: FirstRows | None = None
    outcome: BuildOutcome | None = None
    written: list[str] = field(default_factory=list)
    kept: list[str] = field(default_factory=list)
    choices: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)

    def run(self) -> None:
        is_asked_again = (self.gpus or self.verify) and self._last_written()
        self.makes_matrix = bool(is_asked_again) or not os.path.lexists(self._matrix_path)
        if self.gpus and not self.makes_matrix and not (self.verify and self._serves_gpus()):
            raise InputError(
                f"{self._matrix_path} exists, and is kept.",
                remedy="`cudamatrix pick --gpu GPU` gives a row to add to it.",
            )
        if self.verify:
            connect()  # Not only after the downloads.
        self.project = find_project_file(self.folder) if self.makes_matrix else None
        if not self.makes_matrix or not (self.project or self.gpus or self.verify):
            self.written, self.kept = start_project(self.folder, installed_from(), ci=self.ci)
            if self.verify:
                self.outcome = build_and_verify(self.folder)
            return

        finder = RowFinder(self.folder, self.project, self._choose_host())
        with holding_cache():
            rows = finder.find()
        self._save(rows)
        if rows.error:
            note(str(rows.error))
        elif self.verify:
            rows, self.outcome = mend_until_it_starts(finder, rows, self._save)
        self.choices += [*(stack.why for stack in rows.stacks), *map(str, rows.choices)]
        self.remarks = finder.remarks
        served = {sm for stack in rows.stacks for sm in stack.arch}
        for sm in sorted(set(finder.host.arch) - served):
            self.remarks.append(
                f"No row that keeps the project's pins serves sm_{sm}. "
                f"`cudamatrix pick --gpu {sm}` gives one that overrides them."
            )
        for job, _ in rows.locks:
            self.remarks.append(f"{job.row.id} needs driver {job.row.driver} or newer.")
        if rows.locks and not rows.installs_project:
            self.remarks.append(_CODE_IS_LEFT_OUT)

    def add_container_files(self) -> None:
        """They are for the first image that has this host's GPU, or else the matrix's first."""
        if self.rows and self.rows.error:
            self.remarks.append("Once it locks, run `cudamatrix init --devcontainer` again.")
            return
        matrix, gpus = load_matrix(self._matrix_path), attached_gpus()
        fitting = (row for row in matrix.rows if gpus and set(gpus.arch) & set(row.stack.arch))
        row = next(fitting, matrix.rows[0])
        lock = LockStore(matrix).ensure(row, EngineContainers())
        plan = Plan.of(matrix, row, lock)
        write_text(dockerfile_path(matrix, row), plan.dockerfile)
        texts = container_files(plan, has_gpu=gpus is not None)
        # Compose would take ours in the place of one under another of its names.
        if others := [name for name in _COMPOSE_FILES if os.path.lexists(self.folder / name)]:
            texts[others[0]] = texts.pop("compose.yaml")
        written, kept = _write_missing(self.folder, texts)
        self.written += written
        self.kept += kept

    def to_json(self) -> dict[str, Any]:
        rows, outcome = self.rows, self.outcome
        ids = [job.row.id for job, _ in rows.locks] if rows else []
        return {
            "written": self.written,
            "kept": self.kept,
            "source": installed_from(),
            "project": self.project and str(self.project),
            "locks": rows and not rows.error,
            "images": ids or [report.id for report in (outcome.reports if outcome else ())],
            "choices": self.choices,
            "remarks": self.remarks,
            "verified": outcome and not outcome.failures,
            "left": [check.detail for check in outcome.failures] if outcome else [],
        }

    @property
    def has_sessions(self) -> bool:
        return "add_sessions" in read_text(self.folder / "noxfile.py")

    @property
    def lacks_gitlab_include(self) -> bool:
        path = self.folder / ".gitlab-ci.yml"
        return str(path) in self.kept and "cudamatrix/pipeline.yml" not in read_text(path)

    @property
    def _matrix_path(self) -> Path:
        return self.folder / "matrix.yaml"

    def _serves_gpus(self) -> bool:
        served = {sm for row in load_matrix(self._matrix_path).rows for sm in row.stack.arch}
        return served >= set(described_host(tuple(self.gpus), None).arch)

    def _last_written(self) -> dict[str, Any]:
        """Return the note of an earlier `init`, unless matrix.yaml was edited since."""
        try:
            last = json.loads(read_text(self.folder / _LAST_WRITTEN))
            return dict(last) if last["text"] == read_text(self._matrix_path) else {}
        except (OSError, ValueError, KeyError, TypeError):
            return {}

    def _choose_host(self) -> Host:
        self.gpus = self.gpus or self._last_written().get("gpus", ())
        if self.gpus:
            host = described_host(tuple(self.gpus), None)
            if errors := host_errors(host):
                raise FailedError("\n".join(error.to_text() for error in errors), errors)
            return host
        host = this_host().host
        if host.arch and not host_errors(host):
            self.choices.append(f"The GPUs are this host's: {host}. --gpu names others.")
            return host
        self.choices.append(
            f"The GPU is sm_{_USUAL_GPU}, such as an RTX 3090, since this host has none. "
            "--gpu names yours."
        )
        return described_host((_USUAL_GPU,), None)

    def _save(self, rows: FirstRows) -> None:
        """Write the matrix and its locks, in the place of those that we wrote before."""
        self.rows = rows
        text = rows.text + self._hints(rows)
        ids = [job.row.id for job, _ in rows.locks]
        if last := self._last_written():
            write_text(self._matrix_path, text)
            for old in set(last["images"]) - set(ids):
                shutil.rmtree(self.folder / "images" / Path(old).name, ignore_errors=True)
        if not self.written:
            self.written, self.kept = start_project(self.folder, installed_from(), text, self.ci)
        if str(self._matrix_path) in self.kept:
            self.kept.remove(str(self._matrix_path))
            self.written.insert(0, str(self._matrix_path))
        write_text(self.folder / ".cudamatrix/.gitignore", "*\n")
        last = {"text": text, "gpus": list(self.gpus), "images": ids}
        write_text(self.folder / _LAST_WRITTEN, json.dumps(last))
        if not rows.locks:
            return
        matrix = load_matrix(self._matrix_path)
        for row, (job, lock) in zip(matrix.rows, rows.locks, strict=True):
            lock = LockStore(matrix).keep(replace(job, matrix=matrix), lock).lock
            write_text(dockerfile_path(matrix, row), render(matrix, row, lock))

    def _hints(self, rows: FirstRows) -> str:
        extras, groups = extras_and_groups(self.project) if self.project else ([], [])
        return render_text(
            FILES / "hints.yaml.j2",
            extras=extras,
            groups=groups,
            is_installed=rows.installs_project,
            is_lock=self.project and self.project.name in LOCK_FILES,
        )


def start_project(
    folder: Path, source: str | None, matrix: str | None = None, ci: CiKind = "github"
) -> tuple[list[str], list[str]]:
    """Write the starter files that are missing. Return those, and the ones that exist.

    The workflows install `source`. `matrix` is the text for a project, in place of the example.
    """
    texts = {
        "matrix.yaml": matrix or read_text(FILES / "matrix.yaml"),
        "matrix.schema.json": json.dumps(json_schema(), indent=2) + "\n",
        "noxfile.py": _NOXFILE,
    }
    texts |= _ci_files(ci)
    if ci in PINS:
        texts[PINS[ci]] = f"{_PIN_HEAD}cudamatrix @ {source}\n" if source else _PIN_HEAD
    if matrix:
        texts[".dockerignore"] = dockerignore_for(folder)
    return _write_missing(folder, texts)


def _ci_files(ci: CiKind) -> dict[str, str]:
    shipped = shipped_folder()
    if ci == "github":
        paths = (path for pattern in _FOR_GITHUB for path in sorted(shipped.glob(pattern)))
        return {str(path.relative_to(shipped)): read_text(path) for path in paths}
    if ci == "gitlab":
        return {
            ".gitlab-ci.yml": "include:\n  - local: .gitlab/cudamatrix/pipeline.yml\n",
            ".gitlab/cudamatrix/pipeline.yml": read_text(FILES / "gitlab/pipeline.yml"),
            JOBS_FILE: read_text(FILES / "gitlab/jobs.yml"),
            ".gitlab/cudamatrix/images.sh": read_text(shipped / _SCRIPT),
        }
    return {}


def usual_ci(folder: Path) -> CiKind:
    return "gitlab" if (folder / ".gitlab-ci.yml").exists() else "github"


def _write_missing(folder: Path, texts: dict[str, str]) -> tuple[list[str], list[str]]:
    written, kept = [], []
    for name, text in texts.items():
        path = folder / name
        if os.path.lexists(path):
            kept.append(str(path))
        else:
            write_text(path, text)
            written.append(str(path))
    return written, kept


def installed_from() -> str | None:
    """Return the HTTP(S) URL and commit that cudamatrix was installed from, without credentials."""
    try:
        text = metadata.distribution("cudamatrix").read_text("direct_url.json")
    except metadata.PackageNotFoundError:
        return None
    origin = json.loads(text or "{}")
    url, vcs = urlsplit(origin.get("url", "")), origin.get("vcs_info")
    if not vcs or url.scheme not in ("http", "https"):
        return None
    host, path = url.netloc.rpartition("@")[2], quote(url.path, safe="/%~")
    source = f"{vcs['vcs']}+{url.scheme}://{host}{path}@{vcs['commit_id']}"
    if "subdirectory" in origin:
        source += f"#subdirectory={quote(origin['subdirectory'])}"
    return source
