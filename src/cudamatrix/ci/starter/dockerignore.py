"""A first .dockerignore, which keeps secrets and a program's outputs out of an image of the project."""

import posixpath
import re
import subprocess
from pathlib import Path

_HEAD = "# What `pip: [-e .]` and `copy:` leave out of the image. A change to any other file makes the image stale."
_OUTPUTS = ("build", "dist", "logs", "outputs", "runs", "checkpoints", "lightning_logs", "mlruns", "wandb")
_PRIVATE = ("**/.env", "**/.env.*", "**/.envrc", "**/.venv")
# Docker has no escapes or named classes, and its implementations differ on how a class is negated.
_ONLY_GIT = re.compile(r"\\|\[[!^]|\[:|^!?\s|\ufffd")


def dockerignore_for(folder: Path) -> str:
    gitignore = folder / ".gitignore"
    lines = gitignore.read_text(encoding="utf-8-sig", errors="replace").splitlines() if gitignore.is_file() else []
    from_git = [line.rstrip() for line in lines if _translated(line.rstrip())]
    outputs = [name for name in _OUTPUTS if not (folder / name / "__init__.py").exists()]
    marked = [*folder.glob("*/pyvenv.cfg"), *folder.glob("*/conda-meta")]
    environments = sorted({"venv", *(path.parent.name for path in marked)} - {".venv"})
    tracked = _tracked_among(folder, [*from_git, *(f"/{name}" for name in outputs), "*.log"])
    # The last line that matches decides, so no exception above can bring a secret back.
    sections = {
        "From .gitignore": [pattern for pattern in map(_translated, from_git) if pattern],
        "Outputs": [*outputs, "**/*.log"],
        "Tracked by git, although a line above matches": [f"!{path}" for path in tracked],
        "Secrets and virtual environments": [*_PRIVATE, *filter(_is_literal, environments)],
    }
    parts = ["\n".join([f"# {title}", *patterns]) for title, patterns in sections.items() if patterns]
    return "\n\n".join([_HEAD, *parts]) + "\n"


def _translated(line: str) -> str | None:
    """A line of .gitignore as Docker would have it. Git matches a bare name at any depth; Docker, at the top only."""
    pattern = line.removeprefix("!").rstrip("/")
    if not pattern or line.startswith("#") or _ONLY_GIT.search(line) or pattern != posixpath.normpath(pattern):
        return None
    # For git, !*/ only opens the folders. For Docker, it would bring back all that is in them.
    if line.startswith("!") and line.endswith("*/"):
        return None
    return "!" * line.startswith("!") + (pattern.lstrip("/") if "/" in pattern else f"**/{pattern}")


def _tracked_among(folder: Path, patterns: list[str]) -> list[str]:
    """The tracked files that git's patterns would match as a .dockerignore: folder or not, and in any case."""
    command = ["git", "-c", "core.fsmonitor=false", "-c", "core.ignoreCase=true", "ls-files", "-z", "--cached", "-i"]
    command += [f"--exclude={pattern.rstrip('/')}" for pattern in patterns]
    try:
        listed = subprocess.run(command, cwd=folder, capture_output=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return list(filter(_is_literal, listed.decode(errors="replace").split("\0")))


def _is_literal(path: str) -> bool:
    return bool(path) and path.isprintable() and not re.search(r"[*?\[\\\ufffd]|^[!#\s]", path)
