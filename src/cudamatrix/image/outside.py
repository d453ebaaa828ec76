"""Images that we did not build: a row's `base:`, and those that a template names."""

import json
from typing import Any

from cudamatrix.console import note
from cudamatrix.errors import FailedError
from cudamatrix.image import built
from cudamatrix.image.engine import Engine
from cudamatrix.image.layers import store
from cudamatrix.image.saved import save_image
from cudamatrix.rules.target import Processor


def obtain_image(engine: Engine, reference: str, processor: Processor) -> dict[str, Any]:
    """As `docker build` does, take the engine's image, and pull only one that it lacks."""
    inspected = engine.inspect(reference)
    if inspected is None or inspected["Architecture"] != processor.architecture:
        other = f", since the engine's is for {inspected['Architecture']}" if inspected else ""
        note(f"  pulling {reference}{other}")
        engine.pull(reference, processor)
        inspected = engine.inspect(reference)
    if inspected is None:
        raise FailedError(f"{reference} was removed from the engine. Build again.")
    if inspected["Architecture"] != processor.architecture:
        raise FailedError(f"{reference} is not a {processor.platform} image. Name one that is.")
    return inspected


def import_image(engine: Engine, reference: str, processor: Processor) -> built.Origin:
    """Copy the image's layers and settings into the cache."""
    obtain_image(engine, reference, processor)
    with save_image(engine, reference) as saved:
        settings = json.loads(saved.config).get("config") or {}
        if settings.get("OnBuild"):
            raise FailedError(
                f"{reference} has ONBUILD instructions, which are not supported. Use another base."
            )
        layers = [store.store_tar(layer.plain()) for layer in saved.layers]
    store.record_layers(built.origin_key(reference, processor), layers, settings)
    return layers, settings
