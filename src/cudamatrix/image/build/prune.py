"""Free disk space by removing images and cached files that cudamatrix made, and nothing else."""

import re
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cudamatrix.files import cache_folder, resolver_cache
from cudamatrix.image.build.plan import INPUTS_LABEL
from cudamatrix.image.build.stages import STAGE_REPOSITORY
from cudamatrix.image.engine import Engine

_OUR_FILE = re.compile(r"[0-9a-f]{64}(\.part|\.lock)?")


@dataclass
class Pruned:
    images: list[str] = field(default_factory=list)
    files: int = 0
    bytes: int = 0


def prune_files(pruned: Pruned, *, dry_run: bool) -> None:
    ours = [
        path
        for name in ("sha256", "stages")
        for path in cache_folder().glob(f"{name}/*")
        if _OUR_FILE.fullmatch(path.name)
    ]
    files = [path for path in [*ours, *resolver_cache().rglob("*")] if path.is_file() and not path.is_symlink()]
    pruned.files, pruned.bytes = len(files), sum(path.stat().st_size for path in files)
    if not dry_run:
        for path in filter(Path.is_file, ours):
            path.unlink()
        shutil.rmtree(resolver_cache(), ignore_errors=True)


def prune_images(engine: Engine, pruned: Pruned, *, finished_too: bool, dry_run: bool) -> None:
    """Remove unused stages and leftovers, and with `finished_too` the finished images as well.

    Stages that are part of a kept image stay: they take no extra space, and speed up builds of similar images.
    """
    if not dry_run:
        engine.remove_stopped_containers()
    for reference in removable(engine, finished_too=finished_too):
        if dry_run or engine.remove(reference):
            pruned.images.append(reference)


def removable(engine: Engine, *, finished_too: bool) -> list[str]:
    """Return the tags that prune may remove, and the ids of untagged images left by killed or failed builds."""
    images = {image["Id"]: image for image in engine.images()}
    finished = [
        tag
        for image in images.values()
        for tag in _tags(image, "cudamatrix")
        if (image.get("Labels") or {}).get("io.cudamatrix.id") == tag.rpartition(":")[2]
        and INPUTS_LABEL in image["Labels"]
    ]
    in_use = set()
    for layers in [] if finished_too else [_layers(engine, tag) for tag in finished]:
        in_use |= {layers[:count] for count in range(1, len(layers) + 1)}
    stages = [
        tag for image in images.values() for tag in _tags(image, STAGE_REPOSITORY) if _layers(engine, tag) not in in_use
    ]

    def grew_from_a_stage(image: dict[str, Any]) -> bool:
        parent = images.get(image.get("ParentId"))
        return parent is not None and (bool(_tags(parent, STAGE_REPOSITORY)) or grew_from_a_stage(parent))

    parents = {image.get("ParentId") for image in images.values()}
    unnamed = [image for image in images.values() if not set(image.get("RepoTags") or ()) - {"<none>:<none>"}]
    leftovers = [image["Id"] for image in unnamed if image["Id"] not in parents and grew_from_a_stage(image)]
    return [*leftovers, *(finished if finished_too else []), *stages]


def _tags(image: dict[str, Any], repository: str) -> list[str]:
    # Podman puts a registry's name before a bare one.
    return [
        tag for tag in image.get("RepoTags") or () if re.match(rf"(localhost/|docker\.io/library/)?{repository}:", tag)
    ]


def _layers(engine: Engine, reference: str) -> tuple[str, ...]:
    inspected = engine.inspect(reference)
    return tuple(inspected["RootFS"]["Layers"]) if inspected else ()
