"""Write a built image to a file, for hosts that have no Docker."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from cudamatrix.console import note, size
from cudamatrix.errors import FailedError, HostError, InputError
from cudamatrix.files import replacing
from cudamatrix.image.build.builder import Built
from cudamatrix.image.engine import Engine

# Disk space as a multiple of the image's size: the archive, Apptainer's copy, the unpacked tree and the SIF.
_SIF_SPACE = 3.5


def check_target(path: Path, *, force: bool) -> None:
    if path.suffix.lower() not in (".sif", ".tar") or path.is_dir():
        raise InputError(f"{path} must be a file that ends in .sif, for Apptainer, or .tar, for an image archive.")
    if os.path.lexists(path) and not force:
        raise InputError(f"{path} exists. Add --force to replace it.")
    if is_sif(path):
        _apptainer()


def is_sif(path: Path) -> bool:
    return path.suffix.lower() == ".sif"


def export(engine: Engine, built: Built, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    need, free = built.size * (_SIF_SPACE if is_sif(path) else 1.05), shutil.disk_usage(path.parent).free
    if free < need:
        raise HostError(f"The export needs about {size(need)} beside {path}, and {size(free)} is free.")
    note(f"{built.id}: saving {size(built.size)}")
    if is_sif(path):
        _build_sif(engine, built, path)
    else:
        with replacing(path) as archive:
            engine.save(built.tag, archive)


def _build_sif(engine: Engine, built: Built, path: Path) -> None:
    # Beside the result, because /tmp is often small, and Apptainer's cache would keep a copy of every layer.
    with tempfile.TemporaryDirectory(prefix=".cudamatrix-", dir=path.parent.absolute()) as scratch:
        with Path(scratch, "image.tar").open("wb") as archive:
            engine.save(built.reference, archive)
        note(f"{built.id}: converting to SIF")
        program = _apptainer()
        variables = {f"{Path(program).name.upper()}_TMPDIR": scratch}
        # Relative names, since Apptainer takes a colon in the path for the start of a tag.
        done = subprocess.run(
            [program, "build", "--disable-cache", "image.sif", "docker-archive:image.tar"],
            cwd=scratch,
            env=variables | dict(os.environ),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            check=False,
        )
        if done.returncode:
            output = "\n".join(f"  | {line}" for line in done.stderr.splitlines()[-8:])
            raise FailedError(
                f"Apptainer could not convert {built.id}.\n{output}\nExport a .tar to convert it elsewhere."
            )
        Path(scratch, "image.sif").replace(path)


def _apptainer() -> str:
    program = shutil.which("apptainer") or shutil.which("singularity")
    if program is None:
        raise HostError("A .sif needs `apptainer`, which is not installed. Install it, or export a .tar instead.")
    return os.path.abspath(program)
