"""CUDA_HOME: one folder of links to wherever the packages put CUDA's files."""

import re

from cudamatrix.image.install import CUDA_HOME
from cudamatrix.image.install.archive import Archive

_IN_WHEEL = re.compile(r"nvidia/\w+/(bin|include|lib|nvvm)/(?!(?:.*/)?__init__\.py$)(.+)")
# torch wheels that bundle CUDA put a hash into some names: libnvrtc-08c4863f.so.10.2.
_LIBRARY = re.compile(r"(lib(?:cu|nv|npp|nccl)[\w.-]*?)(?:-[0-9a-f]{8})?\.so((?:\.\d+)*)")
_BUNDLED = re.compile(r"torch/lib/(lib(?:cu[bdfprs]|nvrtc|nvToolsExt)[^/]*)")


class CudaHome:
    """Collects the links of one layer. `from_torch` is for a torch wheel that has CUDA inside."""

    def __init__(self, *, from_torch: bool = False) -> None:
        self._from_torch = from_torch
        self._links: dict[str, str] = {}

    def note_wheel_file(self, name: str, path: str) -> None:
        """Link a wheel's file if it is part of CUDA. `name` is relative to site-packages; `path` is in the image."""
        if match := _IN_WHEEL.fullmatch(name):
            if match[1] == "lib":
                self._note_library(match[2], path)
            self._links.setdefault(f"{'lib64' if match[1] == 'lib' else match[1]}/{match[2]}", path)
        elif self._from_torch and (match := _BUNDLED.fullmatch(name)):
            self._note_library(match[1], path)

    def note_conda_file(self, package: str, name: str, path: str) -> None:
        folder, _, rest = name.partition("/")
        if package in ("cudatoolkit", "cudnn", "nccl") and folder == "lib":
            self._note_library(rest, path)
        elif package in ("cudnn", "nccl") and folder == "include":
            self._links[name] = path

    def _note_library(self, name: str, path: str) -> None:
        # Linkers ask for the name without a version, and so do some libraries at run time.
        if match := _LIBRARY.fullmatch(name):
            self._links[f"lib64/{match[1]}.so{match[2]}"] = path
            self._links.setdefault(f"lib64/{match[1]}.so", path)

    def write(self, archive: Archive) -> None:
        for name, target in sorted(self._links.items()):
            archive.add_link(f"{CUDA_HOME}/{name}", target)
