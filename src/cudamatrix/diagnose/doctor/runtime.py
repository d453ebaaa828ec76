"""This host's container engine, and whether it can pass a GPU in."""

import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from cudamatrix.diagnose.doctor.clue import Clue, Weight
from cudamatrix.diagnose.hosts.model import Host
from cudamatrix.errors import CudamatrixError
from cudamatrix.findings import Finding
from cudamatrix.image.engine import connect
from cudamatrix.rules.facts.signatures import signatures

_CDI_FOLDERS = ("/etc/cdi", "/var/run/cdi")


def examine_engine(host: Host) -> tuple[str, list[Clue]]:
    """A description, and the fault if there is one. Having no engine is none: doctor serves those people too."""
    try:
        engine = connect()
        name, info, local = engine.name, engine.info, engine.storage_folder() is not None
    except CudamatrixError as error:
        return f"none. {str(error).split('. ')[0]}.", []
    if ways := gpu_ways(info, local=local):
        return f"{name}, which passes GPUs by {' or '.join(ways)}", []
    message = "The container engine shows no way to pass an NVIDIA GPU in."
    finding = Finding("gpu-not-passed", "error", message, name, signatures()["no-runtime"].remedy)
    # An engine in another machine, or in Docker Desktop's, may have a hook that cannot be seen from here.
    clues = [Clue(finding, Weight.FAILURE if local else Weight.HINT, "host")] if host.gpus else []
    return f"{name}, with no GPU runtime", clues


def gpu_ways(info: Mapping[str, Any], *, local: bool) -> list[str]:
    listed = any("nvidia.com/gpu" in str(device) for device in info.get("DiscoveredDevices") or ())
    ways = {
        "the nvidia runtime": "nvidia" in (info.get("Runtimes") or {}),
        "--gpus": local and bool(shutil.which("nvidia-container-runtime-hook")),
        "CDI": listed or (local and any(any(Path(folder).glob("*nvidia*")) for folder in _CDI_FOLDERS)),
    }
    return [way for way, works in ways.items() if works]
