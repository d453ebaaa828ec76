"""Give an image a reproducible config, without the builder's timestamps and container ids. Its hash is the image id."""

import io
import json
import tarfile
import tempfile
from datetime import UTC, datetime
from hashlib import sha256
from typing import IO, Any

from cudamatrix.errors import FailedError
from cudamatrix.files import cache_folder
from cudamatrix.image import service
from cudamatrix.image.build.plan import INPUTS_LABEL, LAYERS_LABEL, Plan
from cudamatrix.image.engine import Engine
from cudamatrix.image.install import EPOCH

_CREATED = datetime.fromtimestamp(EPOCH, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
_KEPT_SETTINGS = (
    "User",
    "ExposedPorts",
    "Entrypoint",
    "Cmd",
    "Volumes",
    "WorkingDir",
    "StopSignal",
    "Shell",
    "Healthcheck",
)
_METADATA_FILES = ("index.json", "manifest.json", "oci-layout", "repositories")


def labels_of(inspected: dict[str, Any] | None) -> dict[str, str]:
    return dict(((inspected or {}).get("Config") or {}).get("Labels") or {})


def layer_names(labels: dict[str, str], count: int) -> list[str]:
    names = labels.get(LAYERS_LABEL, "").split(",")
    return (["base"] * count + names)[-count:]


def canonical_config(inspected: dict[str, Any], labels: dict[str, str], variables: dict[str, str]) -> bytes:
    variables = dict(line.partition("=")[::2] for line in inspected["Config"].get("Env") or []) | variables
    labels = {name: value for name, value in labels_of(inspected).items() if name != "io.buildah.version"} | labels
    settings = {key: inspected["Config"][key] for key in _KEPT_SETTINGS if inspected["Config"].get(key)}
    layers = inspected["RootFS"]["Layers"]
    config = {
        "architecture": "amd64",
        "os": "linux",
        "created": _CREATED,
        "config": settings | {"Env": sorted(map("=".join, variables.items())), "Labels": labels},
        "rootfs": {"type": "layers", "diff_ids": layers},
        "history": [{"created": _CREATED, "created_by": f"cudamatrix: {n}"} for n in layer_names(labels, len(layers))],
    }
    return json.dumps(config, sort_keys=True, separators=(",", ":")).encode()


def image_id(engine: Engine, inspected: dict[str, Any]) -> str:
    """Return the image id, the SHA-256 of the config. On the containerd store, the engine's `Id` is a manifest's."""
    if engine.uses_containerd_store and INPUTS_LABEL in labels_of(inspected):
        return "sha256:" + sha256(canonical_config(inspected, {}, {})).hexdigest()
    return str(inspected["Id"])


def is_unedited(engine: Engine, inspected: dict[str, Any]) -> bool:
    """Whether the image has the config that we wrote. `docker commit` and `FROM` keep our labels, but not that."""
    ours = "sha256:" + sha256(canonical_config(inspected, {}, {})).hexdigest()
    return datetime.fromisoformat(inspected["Created"]).timestamp() == EPOCH and image_id(engine, inspected) == ours


def require_image(engine: Engine, tag: str) -> dict[str, Any]:
    inspected = engine.inspect(tag)
    if inspected is None:
        raise FailedError(f"{tag} was removed from the engine during the build. Build again.")
    return inspected


def load_with_config(engine: Engine, plan: Plan, tag: str) -> None:
    """Give the layers of the plan's last stage a canonical config, and tag the result."""
    inspected = require_image(engine, plan.last.tag)
    settings, below = service.settings(plan.row), inspected["Config"]
    settings["ExposedPorts"] = (below.get("ExposedPorts") or {}) | settings.get("ExposedPorts", {})
    config = canonical_config(inspected | {"Config": below | settings}, plan.labels, plan.last.variables)
    with tempfile.TemporaryFile(dir=cache_folder()) as archive:
        if engine.loads_known_layers_by_name:
            tarfile.open(fileobj=archive, mode="w").close()
            files = placeholder_names(inspected["RootFS"]["Layers"])
        else:
            files = save_layers(engine, plan.last.tag, archive)
        load_as(engine, archive, config, files, tag)


def placeholder_names(layers: list[str]) -> list[str]:
    """Return manifest.json file names for layers that the engine already has, and that the archive leaves out."""
    return [f"{layer[7:]}/unsent.tar" for layer in layers]


def save_layers(engine: Engine, reference: str, archive: IO[bytes]) -> list[str]:
    """Write the archive of `docker save`. Returns the names of its layers' files, bottom first."""
    engine.save(reference, archive)
    archive.seek(0)
    with tarfile.open(fileobj=archive, mode="r") as tar:
        return list(json.load(tar.extractfile("manifest.json") or io.BytesIO())[0]["Layers"])


def load_as(engine: Engine, archive: IO[bytes], config: bytes, layers: list[str], tag: str) -> None:
    """Load a saved archive with a new config, layer list and tag. It is edited in place, as it may be very large."""
    archive.seek(0)
    with tarfile.open(fileobj=archive, mode="r") as tar:
        stale = [member for member in tar if member.name in _METADATA_FILES]
    for member in stale:
        member.name = f"old-{member.name}"
        archive.seek(member.offset_data - tarfile.BLOCKSIZE)
        archive.write(member.tobuf(tarfile.USTAR_FORMAT))
    archive.seek(0)
    name = f"{sha256(config).hexdigest()}.json"
    manifest = json.dumps([{"Config": name, "RepoTags": [tag], "Layers": layers}]).encode()
    with tarfile.open(fileobj=archive, mode="a") as tar:
        for path, data in ((name, config), ("manifest.json", manifest)):
            member = tarfile.TarInfo(path)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    archive.seek(0)
    engine.load(archive)
