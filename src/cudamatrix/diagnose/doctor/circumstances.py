"""What holds of a report as a whole, by name. It decides between the meanings of one message."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from cudamatrix.diagnose.doctor.paste import Paste
from cudamatrix.diagnose.doctor.software import Software
from cudamatrix.diagnose.hosts.model import Host
from cudamatrix.rules.code import Code, best_target, fits_gpu
from cudamatrix.rules.facts.signatures import contexts
from cudamatrix.rules.facts.toolkits import toolkit_floor, toolkit_of_driver, toolkits, zstd_driver
from cudamatrix.rules.facts.torch import torch_release
from cudamatrix.rules.versions import Version

_NON_ASCII_FOLDER = re.compile(
    r"(?:users|home|[a-z]:)[\\/]{1,2}[\w.\\/-]{0,80}[^\x00-\x7f][^\s\\/]{0,40}[\\/]", re.ASCII
)
_BUNDLED_HEADER = re.compile(r"not open source file \W{1,2}cupy/")
_FIRST_TORCH_FOR_CUDA_11 = Version.parse("1.7")


@dataclass(frozen=True)
class Setting:
    host: Host
    software: Software
    circumstances: frozenset[str]

    def holds(self, condition: str) -> bool:
        """Such as "container+!bare-metal"."""
        return all((term.lstrip("!") in self.circumstances) != term.startswith("!") for term in condition.split("+"))


def setting_of(paste: Paste, host: Host, software: Software, matched: Iterable[str]) -> Setting:
    names = {name for name, patterns in contexts().items() if any(pattern.search(paste.flat) for pattern in patterns)}
    if _NON_ASCII_FOLDER.search(paste.flat):
        names |= {"non-ascii-folder", *(["non-ascii-header"] if _BUNDLED_HEADER.search(paste.flat) else [])}
    names |= {name for name, holds in from_versions(host, software).items() if holds}
    return Setting(host, software, frozenset({*names, *matched}))


def from_versions(host: Host, software: Software) -> dict[str, bool]:
    cuda, ceiling, served = software.cuda, ceiling_of(host), torch_serves(software, host.arch)
    driver = host.driver_or_branch
    toolkit = toolkits().get(cuda) if cuda else None
    needed = cuda or software.major
    enough = driver_runs(host, needed) if needed else None
    installed = [version for version in (software.nvcc, software.runtime, software.stated) if version]
    return {
        "foreign-device": any(gpu.foreign for gpu in host.gpus),
        "cpu-torch": software.cpu_torch,
        "torch-serves-gpu": served is True,
        "torch-lacks-gpu": served is False,
        "driver-serves-cuda": enough is True,
        "driver-below-cuda": enough is False,
        "driver-is-recent": bool(driver and driver.reaches(zstd_driver()) and enough is not False),
        "driver-is-newest": bool(driver and driver.reaches(toolkit_floor(max(toolkits())) or driver)),
        "gpu-newer-than-cuda": bool(toolkit and host.arch and host.arch[-1] > max(toolkit.targets)),
        "torch-has-cuda": bool(software.torch_cuda),
        "toolkit-beside-torch": bool(software.torch_cuda and software.nvcc and software.nvcc != software.torch_cuda),
        "cuda-above-ceiling": bool(ceiling and any(version > ceiling for version in (*installed, cuda) if version)),
        "cuda-is-not-102": bool(installed) and all(version.major > 10 for version in installed),
        "nvcc-differs-from-torch": _apart(software.nvcc, software.torch_cuda),
        "extension-differs-from-torch": _apart(software.extension_cuda, software.torch_cuda),
    }


def ceiling_of(host: Host) -> Version | None:
    toolkit = toolkit_of_driver(host.driver) if host.driver else None
    return host.ceiling or (toolkit.version if toolkit else None)


def driver_runs(host: Host, cuda: Version) -> bool | None:
    # With cuda-compat, the ceiling is above the driver's own.
    if host.ceiling and host.ceiling >= cuda:
        return True
    driver, floor = host.driver_or_branch, toolkit_floor(cuda)
    return driver.reaches(floor) if driver and floor else None


def torch_serves(software: Software, arch: tuple[int, ...]) -> bool | None:
    """Whether torch has kernels for the GPUs: None unless every build that it may be gives the same answer."""
    answers = {_serves(codes, arch) for codes in _possible_builds(software)} if arch else set()
    return answers.pop() if len(answers) == 1 else None


def _possible_builds(software: Software) -> list[list[Code]]:
    """The targets that torch itself listed, else those in our table for its version, and its CUDA if that is shown."""
    if listed := [name.split("_") for name in software.torch_targets]:
        return [[Code("sass" if kind == "sm" else "ptx", int(sm)) for kind, sm in listed]]
    if software.own_torch:
        return []
    if software.torch and software.torch < _FIRST_TORCH_FOR_CUDA_11:
        # Older than our table: it has at most what CUDA 10 compiles for, and may have any part of that.
        return [[Code("sass", sm) for sm in next(iter(toolkits().values())).targets], []]
    release = torch_release(software.torch)
    builds = [build for cuda, build in release.builds.items() if software.torch_cuda in (cuda, None)] if release else []
    if software.torch_cuda and not all(build.verified for build in builds):
        return []
    return [
        [*(Code("sass", sm) for sm in build.sass), *(Code("ptx", sm) for sm in build.ptx)]
        for build in builds
        if build.sass
    ]


def _serves(codes: list[Code], arch: tuple[int, ...]) -> bool | None:
    if all(best_target([code.sm for code in codes if code.kind == "sass"], sm) for sm in arch):
        return True
    return None if all(any(fits_gpu(code, sm) for code in codes) for sm in arch) else False


def _apart(one: Version | None, other: Version | None) -> bool:
    """Minor releases mix from CUDA 11 on."""
    if one is None or other is None:
        return False
    return one.major != other.major or (one.major < 11 and one != other)
