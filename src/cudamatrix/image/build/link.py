"""Emulate `COPY --link` for the classic builder: build a layer FROM scratch, then put it on its parent.

A storage driver without a native diff finds a step's layer by walking the whole image, before and after. On top of
torch that takes far longer than a small layer does. The linked layer is the same, byte for byte.
"""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import PurePosixPath

from cudamatrix.files import cache_folder
from cudamatrix.image.build.config import canonical_config, load_as, placeholder_names, require_image, save_layers
from cudamatrix.image.build.stages import Stage, take_closing_variables
from cudamatrix.image.engine import Engine
from cudamatrix.image.install.copies import CopyLayer
from cudamatrix.lock.layers import CACHED

# Their archives hold no empty folder and no file with an earlier layer's mtime, which a walk would leave out.
_LINKABLE_STAGES = {"arch", "nvcc", *CACHED, *(f"{name}-caches" for name in CACHED)}
WALKING_DRIVERS = ("fuse-overlayfs", "vfs", "btrfs", "zfs")
# Linking moves a layer out of the engine and in again, which past this size costs more than the walk.
_MAX_DOWNLOAD = 150_000_000


def standalone_stage(engine: Engine, stage: Stage) -> Stage | None:
    """Return the stage rewritten to build FROM scratch, or None if linking would be slower or give another layer."""
    instructions = list(stage.instructions)
    take_closing_variables(instructions)
    if (
        engine.info.get("Driver") not in WALKING_DRIVERS
        or not engine.loads_known_layers_by_name
        or stage.parent is None
        or len(instructions) != 1
        or not instructions[0].startswith(("ADD ", "COPY "))
        or not instructions[0].endswith(" /")
        or stage.packed_size > _MAX_DOWNLOAD
        or not (stage.name in _LINKABLE_STAGES or _copies_to_new_places(engine, stage))
    ):
        return None
    needs = tuple(needed for needed in stage.needs if stage.copies(needed))
    # The engine writes an image's first layer in another order than the later ones, so a filler goes below. It is
    # this stage's own, because a shared one could be removed under another build.
    name, steps = f"{stage.name}-alone", (f"COPY Dockerfile /{stage.key}", *instructions)
    return replace(stage, name=name, instructions=steps, needs=needs, parent=None, origin="scratch")


def _copies_to_new_places(engine: Engine, stage: Stage) -> bool:
    """Whether the row's `copy:` writes only to paths that the parent image lacks, so that linking is safe.

    ADD merges with existing files and follows symlinks, but a linked layer would replace them. This can be checked only
    if the parent is already built, as it is after a source file was edited.
    """
    copies = stage.files.get("copy.tar")
    if stage.name != "sources" or not isinstance(copies, CopyLayer) or len(stage.files) > 1:
        return False
    if stage.parent is None or engine.inspect(stage.parent.tag) is None:
        return False
    places = {PurePosixPath(path) for path in copies.copy.values()}
    above = {str(folder) for place in places for folder in place.parents}
    present = engine.folders_among(stage.parent.tag, above | set(map(str, places)))
    return all(present.values()) and not any(str(place) in present for place in places)


def link(engine: Engine, stage: Stage, standalone: Stage, wait_for_parent: Callable[[], object]) -> None:
    """Put the top layer of `standalone` on the parent's image, and tag the result as the stage."""
    assert stage.parent
    layer = require_image(engine, standalone.tag)["RootFS"]["Layers"][-1]
    with tempfile.TemporaryFile(dir=cache_folder()) as saved:
        file = save_layers(engine, standalone.tag, saved)[-1]
        engine.remove(standalone.tag)
        wait_for_parent()
        parent = require_image(engine, stage.parent.tag)
        below, variables = parent["RootFS"]["Layers"], take_closing_variables([*stage.instructions])
        config = canonical_config(parent | {"RootFS": {"Layers": [*below, layer]}}, {}, variables)
        load_as(engine, saved, config, [*placeholder_names(below), file], stage.tag)
