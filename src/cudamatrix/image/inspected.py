"""What an engine's description of an image tells: its labels, its id, and whether it is ours."""

import json
from datetime import datetime
from typing import Any

from cudamatrix.image.engine import Engine
from cudamatrix.image.install import EPOCH
from cudamatrix.image.layers.oci import sha256_digest
from cudamatrix.image.model import INPUTS_LABEL, make_config
from cudamatrix.image.saved import saved_config


def labels_of(inspected: dict[str, Any] | None) -> dict[str, str]:
    settings = (inspected or {}).get("Config") or {}
    return settings.get("Labels") or {}


def canonical_config(engine: Engine, inspected: dict[str, Any]) -> bytes:
    """Return the config that we would write for an image that the engine describes."""
    layers, architecture = inspected["RootFS"]["Layers"], inspected["Architecture"]
    config = make_config(inspected["Config"], layers, architecture)
    if engine.is_podman and _looks_ours(inspected) and sha256_digest(config) != inspected["Id"]:
        # Podman describes only the settings that OCI knows, and so no health check or shell.
        settings = json.loads(saved_config(engine, inspected["Id"]))["config"]
        return make_config(settings, layers, architecture)
    return config


def image_id(engine: Engine, inspected: dict[str, Any]) -> str:
    """Return the SHA-256 of the config. On the containerd store, `Id` is that of a manifest."""
    if engine.uses_containerd_store and INPUTS_LABEL in labels_of(inspected):
        return sha256_digest(canonical_config(engine, inspected))
    return str(inspected["Id"])


def is_unedited(engine: Engine, inspected: dict[str, Any]) -> bool:
    """Whether it has the config that we wrote. `docker commit` and `FROM` keep only our labels."""
    if not _looks_ours(inspected):
        return False
    return image_id(engine, inspected) == sha256_digest(canonical_config(engine, inspected))


def _looks_ours(inspected: dict[str, Any]) -> bool:
    if INPUTS_LABEL not in labels_of(inspected):
        return False
    return datetime.fromisoformat(inspected["Created"]).timestamp() == EPOCH
