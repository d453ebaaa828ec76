"""Write a built image as a SIF, an archive or an OCI layout, for hosts that have no Docker."""

import os
import shlex
import shutil
import tempfile
from pathlib import Path
from typing import Literal

from cudamatrix.console import note, size
from cudamatrix.errors import InputError
from cudamatrix.files import replacing
from cudamatrix.image import apptainer
from cudamatrix.image.disk import require_room
from cudamatrix.image.layers import oci
from cudamatrix.image.model import Image
from cudamatrix.outputs import remember
from cudamatrix.publish.registry.upload import compress_layer
from cudamatrix.run.commands import run_line

Format = Literal["sif", "archive", "layout"]
_FORMATS: dict[str, Format] = {".sif": "sif", ".tar": "archive", ".oci": "layout", "": "layout"}
# Disk space as a multiple of the image's size.
_SPACE = {"sif": apptainer.SPACE, "archive": 1.05, "layout": 0.7}
_LAYOUT_FILES = {"oci-layout", "blobs", "index.json", "manifest.json"}


def check_destination(path: Path, *, force: bool) -> Format:
    """Return the format that the path's suffix names, if the image may be written there."""
    kind, exists = _FORMATS.get(path.suffix.lower()), os.path.lexists(path)
    if kind is None or (exists and path.is_dir() != (kind == "layout")):
        raise InputError(
            f"{path} must be a file that ends in .sif, for Apptainer, or .tar, for an image "
            "archive; or a folder without a suffix, for an OCI layout."
        )
    if kind == "sif":
        apptainer.program("Or export a .tar, and convert it where Apptainer is.")
    if path.is_dir():
        names = set(os.listdir(path))
        if not names:
            return kind
        if "oci-layout" not in names or names - _LAYOUT_FILES:
            raise InputError(f"{path} holds other files. Name a new or empty folder.")
    if exists and not force:
        raise InputError(f"{path} exists. Add --force to replace it.")
    return kind


def export_image(image: Image, kind: Format, path: Path) -> int:
    """Return the number of bytes that were written."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    require_room(path.parent, image.size * _SPACE[kind], "The export")
    note(f"{image.row.tag}: saving {size(image.size)}")
    writers = {"sif": apptainer.write_sif, "archive": _write_archive, "layout": _write_layout}
    writers[kind](image, path)
    remember(path)
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def copy_sif(kept: Path, path: Path) -> int:
    """Export a SIF that `run` or `verify` has made. Return its size."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    require_room(path.parent, kept.stat().st_size, "The export")
    with kept.open("rb") as source, replacing(path) as copy:
        shutil.copyfileobj(source, copy)
    # As Apptainer makes it: a SIF can be started as a program.
    shutil.copymode(kept, path)
    remember(path)
    return path.stat().st_size


def commands_to_run(image: Image, kind: Format, path: Path) -> list[str]:
    """Return the commands that start the exported image under Apptainer."""
    if kind == "sif":
        return [run_line("apptainer", str(path.absolute()), for_this_host=True)]
    sif = f"{image.row.id}.sif"
    transport = "oci" if kind == "layout" else "docker-archive"
    convert = shlex.join(["apptainer", "build", sif, f"{transport}:{path}"])
    return [convert, run_line("apptainer", sif, for_this_host=False)]


def _write_archive(image: Image, path: Path) -> None:
    with image.open_layers() as layers, replacing(path) as archive:
        archive.writelines(oci.archive(image.config, layers, image.row.tag))


def _write_layout(image: Image, path: Path) -> None:
    with (
        image.open_layers() as layers,
        tempfile.TemporaryDirectory(prefix=".cudamatrix-", dir=path.parent) as scratch,
    ):
        layout, unnamed = Path(scratch, "new"), Path(scratch, "blob")
        (layout / "blobs/sha256").mkdir(parents=True)
        blobs = []
        for layer in layers:
            with unnamed.open("wb") as file:
                blob = compress_layer(layer, "gzip", file.write)
            unnamed.replace(layout / oci.blob_path(blob.digest))
            blobs.append(blob.to_json())
        for name, data in oci.layout_files(image.config, blobs, image.row.tag).items():
            (layout / name).write_bytes(data)
        if path.exists():
            path.replace(Path(scratch, "old"))
        layout.replace(path)
