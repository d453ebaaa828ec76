"""Find a plan's image on this host: in the cache, or in an engine.

Our own layers are read from the cache where it has them, since `docker save` copies the whole
image first.
"""

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial, reduce
from typing import Any

from cudamatrix.console import note, size
from cudamatrix.errors import FailedError
from cudamatrix.files import holding_cache
from cudamatrix.image.dockerfile import read_dockerfile
from cudamatrix.image.engine import Engine, connect
from cudamatrix.image.inspected import canonical_config, image_id, is_unedited, labels_of
from cudamatrix.image.install.archive import unpack_archives
from cudamatrix.image.install.layers import PackageLayer
from cudamatrix.image.install.packages import slimmed_in
from cudamatrix.image.layers import oci, store
from cudamatrix.image.layers.entries import LayerEntry
from cudamatrix.image.layers.oci import ImageParts, sha256_digest
from cudamatrix.image.layers.store import Layer
from cudamatrix.image.model import (
    BUILT_LABEL,
    INPUTS_LABEL,
    LAYERS_LABEL,
    SLIM_LABEL,
    Image,
    make_config,
)
from cudamatrix.image.plan import Plan
from cudamatrix.image.render import render_settings
from cudamatrix.image.saved import keep_config, save_image
from cudamatrix.image.stages import BuildStep, StageSettings
from cudamatrix.image.tags import checkout_tag, give_tags, note_moved_tag, tags_of
from cudamatrix.lock.fetch import missing
from cudamatrix.matrix.model import Row
from cudamatrix.rules.target import Processor

log = logging.getLogger(__name__)

# The layers and the settings of the outside image that a stage starts from.
Origin = tuple[list[Layer], Mapping[str, Any]]
_FETCHING = threading.Lock()


def require_local(engine: Engine | None, plan: Plan) -> Image:
    """Return the plan's image in the engine, or else the one in the cache."""
    is_in_engine = engine and find_built(engine, plan)
    if not is_in_engine and (image := find_cached(plan)):
        return image
    return require_built(engine or connect(), plan)


@contextmanager
def _open_layers(
    row: Row,
    plan: Plan | None,
    config: bytes,
    save: Callable[[], AbstractContextManager[ImageParts]] | None = None,
) -> Iterator[Sequence[Layer]]:
    """`save` takes the image out of an engine, which is also better than downloading again."""
    name = row.id
    with holding_cache():
        parts = cached_parts(plan) if plan else None
        if plan and parts and parts.config == config and (not save or _has_files(plan)):
            yield parts.layers
        elif save:
            note(f"{name}: reading the image out of the engine, since the cache does not have it")
            with save() as saved:
                yield saved.layers
        else:
            raise FailedError(f"The cache has changed. Run `cudamatrix build {name}`.")


def is_in_cache(plan: Plan, image: Image) -> bool:
    """Whether the image's layers can be read without an engine, and without a download."""
    parts = cached_parts(plan)
    return parts is not None and parts.config == image.config and _has_files(plan)


def _has_files(plan: Plan) -> bool:
    """Whether this host has all from which the installer makes the plan's layers."""
    archives = [step for step in plan.last.chain() if step.is_archive]
    steps = [step for step in archives if not store.find_stored(step.key)]
    has_models = all(layer.is_here for step in steps for layer in step.models)
    return has_models and not missing(package for step in steps for package in step.packages)


# In the cache


def find_cached(plan: Plan) -> Image | None:
    """Return the plan's image, if the cache has all its layers."""
    parts = cached_parts(plan)
    if parts is None:
        return None
    return Image(
        image_id=sha256_digest(parts.config),
        row=plan.row,
        lock=plan.lock,
        config=parts.config,
        reference=plan.row.tag,
        size=sum(layer.size for layer in parts.layers),
        open_layers=partial(_open_layers, plan.row, plan, parts.config),
    )


def cached_parts(plan: Plan) -> ImageParts | None:
    origin = cached_origin(plan.last.origin, plan.row.processor)
    made = []
    for step in plan.last.chain():
        layers = cached_layers(plan, step)
        if layers is None:
            return None
        made.append(layers)
    return combine_layers(plan, origin, made) if origin else None


def cached_origin(reference: str, processor: Processor) -> Origin | None:
    if reference == "scratch":
        return [], {}
    return store.find_stored(origin_key(reference, processor))


def origin_key(reference: str, processor: Processor) -> str:
    """Even a digest may name an image for each processor."""
    return sha256_digest(f"{reference} {processor.platform}".encode())


def cached_layers(plan: Plan, step: BuildStep) -> list[Layer] | None:
    # A model too is kept as a file, if it came from a registry.
    if found := store.find_stored(step.key):
        return found[0]
    if step.is_archive:
        return store.find_derived(step.key, partial(install_archives, plan, step))
    return None


def install_archives(plan: Plan, step: BuildStep) -> list[LayerEntry]:
    """Run the installer for `ADD x.tar /`."""
    with _FETCHING:
        plan.fetch_packages([step])
    return unpack_archives(step.archives)


def combine_layers(plan: Plan, origin: Origin, made: Sequence[Sequence[Layer]]) -> ImageParts:
    """Make the finished image, given the layers of each step in the last stage's chain."""
    base_layers, base_settings = origin
    names, layers = [], list(base_layers)
    for step, step_layers in zip(plan.last.chain(), made, strict=True):
        names += [step.below.name] * len(step_layers)
        layers += step_layers
    # A row's `entrypoint` drops the command by a CMD line of its own, if at all.
    before = StageSettings(plan.last.settings(base_settings).config, has_own_command=True)
    last_lines = read_dockerfile(render_settings(plan.row))
    settings = reduce(StageSettings.after, last_lines, before).for_image()
    labels = {**(settings.get("Labels") or {}), **plan.labels, LAYERS_LABEL: ",".join(names)}
    if plan.row.slim:
        labels[SLIM_LABEL] = ",".join(slimmed_in(layers[len(base_layers) :]))
    if plan.code.places:
        labels[BUILT_LABEL] = plan.code.built_files(layers)
    return make_parts(plan, settings | {"Labels": labels}, layers)


def make_parts(plan: Plan, settings: Mapping[str, Any], layers: Sequence[Layer]) -> ImageParts:
    diff_ids = [layer.digest for layer in layers]
    return ImageParts(
        make_config(settings, diff_ids, plan.row.target.processor.architecture), layers
    )


def slimmed_packages(plan: Plan) -> list[str]:
    """Name the packages that `slim` changes. Unless the image was built here, that reads them."""
    layers = []
    for step in plan.last.chain():
        if any(isinstance(archive, PackageLayer) and archive.slim for archive in step.archives):
            layers += cached_layers(plan, step) or store.derive_layers(install_archives(plan, step))
    return slimmed_in(layers)


# In an engine


def find_built(engine: Engine, plan: Plan, tag: str | None = None) -> Image | None:
    """Return the engine's image of the plan's inputs. It has `tag`, or else one of the row's."""
    for name in [tag] if tag else reversed(tags_of(plan.matrix, plan.row, dev=plan.is_dev)):
        inspected = engine.inspect(name)
        found = labels_of(inspected).get(INPUTS_LABEL)
        log.debug("%s has the inputs %s, and ours are %s", name, found, plan.inputs)
        if inspected and found == plan.inputs and is_unedited(engine, inspected):
            return describe_image(engine, plan.row, plan, inspected)
    return None


def describe_image(engine: Engine, row: Row, plan: Plan | None, inspected: dict[str, Any]) -> Image:
    """The plan need not be the image's own. If it is, the layers come from the cache."""
    config, reference = canonical_config(engine, inspected), inspected["Id"]
    save = partial(save_image, engine, reference)
    return Image(
        image_id=sha256_digest(config),
        row=row,
        lock=plan.lock if plan else None,
        config=config,
        reference=reference,
        size=engine.unpacked_size(inspected),
        open_layers=partial(_open_layers, row, plan, config, save),
        export=partial(engine.export, reference),
    )


def require_built(engine: Engine, plan: Plan) -> Image:
    row = plan.row
    if image := find_built(engine, plan):
        note_moved_tag(engine, image.reference, plan.matrix, row)
        return image
    inspected = engine.inspect(checkout_tag(plan.matrix, row)) or engine.inspect(row.tag)
    if inspected is None:
        state = "is not built"
    elif labels_of(inspected).get(INPUTS_LABEL) == plan.inputs:
        state = "was changed after it was built, so it is not what its inputs give"
    else:
        state = "was built from other inputs"
    raise FailedError(f"{row.id} {state}. Run `cudamatrix build {row.id}`.")


def load_image(engine: Engine, plan: Plan, image: Image) -> None:
    """Give the image, under its row's tags, to another engine than the one that built it."""
    tag = checkout_tag(plan.matrix, plan.row, dev=plan.is_dev)
    for there in map(engine.inspect, tags_of(plan.matrix, plan.row, dev=plan.is_dev)):
        if there and image_id(engine, there) == image.image_id:
            engine.tag(there["Id"], tag)
            return
    note(f"{image.row.id}: copying {size(image.size)} into {engine.name}")
    keep_config(engine, image.config)
    with image.open_layers() as layers:
        engine.load(oci.archive(image.config, layers, tag))
    give_tags(engine, tag, plan.matrix, plan.row, dev=plan.is_dev)
