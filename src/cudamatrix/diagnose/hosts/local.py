"""This host's GPUs and driver."""

import os
import platform
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cudamatrix.diagnose.hosts.model import QUERY, Host
from cudamatrix.diagnose.hosts.smi import parse_smi
from cudamatrix.diagnose.hosts.text import plain

# Where GKE and WSL put nvidia-smi, often without adding it to PATH.
_DRIVER_FOLDERS = ("/usr/local/nvidia/bin", "/usr/lib/wsl/lib")
_TIMEOUT = 30


@dataclass(frozen=True)
class Sighting:
    """`complaint` is what nvidia-smi said if it is installed and showed no GPU."""

    host: Host
    complaint: str = ""

    @property
    def absence(self) -> str:
        """Why there is no GPU to speak of."""
        if self.complaint:
            return f"nvidia-smi shows no GPU on this host. It says: {self.complaint}"
        return "This host has no NVIDIA GPU, or no driver for it: nvidia-smi is not installed."


def this_host() -> Sighting:
    arm = platform.machine().lower() in ("aarch64", "arm64")
    smi = shutil.which("nvidia-smi", path=os.pathsep.join([*os.get_exec_path(), *_DRIVER_FOLDERS]))
    if smi is None:
        return Sighting(Host(arm=arm))
    # Older drivers have no compute_cap field, and -L spells out the names that their table cuts off.
    for arguments in (QUERY.split()[1:], ["-L"]):
        said = output_of([smi, *arguments])
        if (host := parse_smi(said)).gpus:
            driver = host.driver or parse_smi(output_of([smi])).driver
            return Sighting(replace(host, driver=driver, arm=arm))
    return Sighting(Host(arm=arm), " ".join(said.split())[:400] or "nothing")


def output_of(command: Sequence[str]) -> str:
    """All that a program prints, whether or not it succeeds; or why it did not run."""
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT, check=False)
    except subprocess.TimeoutExpired:
        return f"no answer in {_TIMEOUT} seconds"
    except OSError as error:
        return f"it cannot be run ({error.strerror})"
    return plain((done.stdout + done.stderr).decode(errors="replace"))
