"""A name and a home for the user in the container, so that caches last from run to run."""

import os
import pwd
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from cudamatrix.files import cache_folder, holding_file, holds_text, write_text
from cudamatrix.image.engine import Engine
from cudamatrix.image.model import Image
from cudamatrix.image.tags import checkout_digest
from cudamatrix.matrix.model import Matrix
from cudamatrix.run.image_files import open_files
from cudamatrix.run.options import Mount
from cudamatrix.text import decode

# The home of every user in an image of ours. A row's commands may have left files there.
_IMAGES_HOME = "/tmp"
_APPTAINER_HOME = "/mnt/cudamatrix-home"
_HUB_CACHE = ".cache/huggingface/hub"
_HUB_SETTINGS = {"HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME"}


def home_for(
    engine: Engine, matrix: Matrix, image: Image, ids: tuple[int, int]
) -> tuple[list[Mount], dict[str, str]]:
    """Return the mounts and the variables. `ids` are the container's user and group."""
    folder = _make_folder(matrix)
    name, environment = _user_name(), image.environment
    has_own_home = environment.get("HOME") != _IMAGES_HOME
    home = environment.get("HOME", "/") if has_own_home else f"/home/{name}"
    (folder / "home").mkdir(exist_ok=True)

    stamp = f"{image.image_id} {name} {ids} {home}"
    with holding_file(folder / "lock", "preparing the container's home"):
        if not holds_text(folder / "stamp", stamp):
            with open_files(engine, image.reference) as files:
                user = f"{name}:x:{ids[0]}:{ids[1]}::{home}:/bin/bash"
                _write_with(folder / "passwd", files.read_bytes("/etc/passwd"), user)
                _write_with(folder / "group", files.read_bytes("/etc/group"), f"{name}:x:{ids[1]}:")
                files.extract(_IMAGES_HOME, folder / "home")
            write_text(folder / "stamp", stamp)

    mounts = [Mount(folder / table, f"/etc/{table}", True) for table in ("passwd", "group")]
    variables = {"USER": name}
    if not has_own_home:
        mounts.append(Mount(folder / "home", home))
        mounts += _share_hub_cache(folder / "home", home, environment)
        variables |= {
            "HOME": home,
            # torch.compile would keep its kernels in /tmp.
            "TORCHINDUCTOR_CACHE_DIR": f"{home}/.cache/torchinductor",
            # What `pip install` adds ends with the container, or no lock would know of it.
            "PYTHONUSERBASE": f"{_IMAGES_HOME}/.local",
        }
    return mounts, {key: value for key, value in variables.items() if key not in image.row.env}


def shipped_home(matrix: Matrix, environment: Mapping[str, str]) -> tuple[list[Mount], str]:
    """Return the mounts and the home for Apptainer, where it is to leave out the user's own.

    There the image is read-only, and /tmp is the host's, which other users can write to.
    """
    home = environment.get("HOME", _IMAGES_HOME)
    if home != _IMAGES_HOME:
        return [], home
    folder = _make_folder(matrix) / "apptainer"
    folder.mkdir(exist_ok=True)
    return [Mount(folder, _APPTAINER_HOME)], _APPTAINER_HOME


def _make_folder(matrix: Matrix) -> Path:
    # Each project has its own, since the code of one could write into another's.
    folder = cache_folder() / "homes" / checkout_digest(matrix)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def _user_name() -> str:
    with suppress(KeyError):
        name = pwd.getpwuid(os.getuid()).pw_name
        if re.fullmatch(r"\w[\w.@-]*", name, re.ASCII):
            return name
    return "user"


def _write_with(path: Path, table: bytes, entry: str) -> None:
    """Write passwd or group with the entry first, where it wins over one of its name or id."""
    write_text(path, f"{entry}\n{decode(table)}")
    path.chmod(0o644)


def _share_hub_cache(folder: Path, home: str, environment: dict[str, str]) -> list[Mount]:
    """A model that this host has is not downloaded again. The token lies outside that folder."""
    from huggingface_hub.constants import HF_HUB_CACHE

    own = folder / _HUB_CACHE
    is_linked = not own.resolve().is_relative_to(folder.resolve())
    if _HUB_SETTINGS & environment.keys() or is_linked or any(own.glob("*")):
        return []
    try:
        own.mkdir(parents=True, exist_ok=True)
        Path(HF_HUB_CACHE).mkdir(parents=True, exist_ok=True)
    except OSError:
        return []
    return [Mount(Path(HF_HUB_CACHE).absolute(), f"{home}/{_HUB_CACHE}")]
