"""Find the file that says best what a repository depends on."""

import re
import tomllib
from collections.abc import Iterator
from pathlib import Path

from cudamatrix.matrix.document import MAX_BYTES
from cudamatrix.matrix.project.files import LOCK_FILES
from cudamatrix.matrix.project.formats.pyproject import requires_dist

_NOT_FOR_AN_IMAGE = re.compile(
    r"dev|test|docs?|lint|ci|build|examples?|cpu|rocm|amd|xpu|tpu|npu|mac(os)?|osx|win(dows)?"
)
_LIKELY = ("cuda", "gpu", "nvidia", "linux", "runtime", "prod", "main", "base", "common", "requirements")


def find_project_file(folder: Path) -> Path | None:
    """A lock, else a pyproject.toml with dependencies, a requirements file, an environment.yml or a setup.py."""
    return next(filter(Path.is_file, _candidates(folder)), None)


def _candidates(folder: Path) -> Iterator[Path]:
    yield from (*(folder / name for name in LOCK_FILES), *_ranked(folder, "pylock.*.toml"))
    listed = _listed(folder / "pyproject.toml")
    if any("extra ==" not in line for line in listed or ()):
        yield folder / "pyproject.toml"
    yield from (folder / "requirements.txt", folder / "requirements.in")
    yield from _ranked(folder, "requirements*.txt", "requirements/*.txt")
    yield from (folder / f"{stem}.{suffix}" for stem in ("environment", "env", "conda") for suffix in ("yml", "yaml"))
    yield from _ranked(folder, "environment*.yml", "environment*.yaml")
    if listed is None:
        yield folder / "setup.py"
        if "install_requires" in _start_of(folder / "setup.cfg"):
            yield folder / "setup.cfg"
    else:
        yield folder / "pyproject.toml"


def _ranked(folder: Path, *patterns: str) -> list[Path]:
    """The matching files that may be meant for a GPU image, the likeliest first."""
    words = {path: re.findall("[a-z]+", path.stem.lower()) for pattern in patterns for path in folder.glob(pattern)}

    def rank(path: Path) -> tuple[int, int, str]:
        return next((at for at, word in enumerate(_LIKELY) if word in words[path]), 99), len(path.name), path.name

    return sorted((path for path in words if not any(map(_NOT_FOR_AN_IMAGE.fullmatch, words[path]))), key=rank)


def _listed(path: Path) -> tuple[str, ...] | None:
    try:
        return requires_dist(tomllib.loads(_start_of(path)))
    except (ValueError, RecursionError):
        return None


def _start_of(path: Path) -> str:
    if not path.is_file():
        return ""
    with path.open(encoding="utf-8-sig", errors="replace") as stream:
        return stream.read(MAX_BYTES)
