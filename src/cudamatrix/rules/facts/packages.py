"""Where CUDA's libraries come from, and what is known about particular packages. packages.toml explains the fields."""

import re
from functools import cache

from cudamatrix.findings import Cause
from cudamatrix.rules.facts import Record, Regex, VersionText, load_facts
from cudamatrix.rules.facts.libraries import stem


class Supply(Record):
    wheels_from: VersionText
    core: tuple[str, ...]
    libraries: tuple[str, ...]
    optional_libraries: tuple[str, ...]
    nvcc_from: VersionText
    wheels: dict[str, dict[str, str]]


class TorchPin(Record):
    torch: str
    requirement: str
    optional: bool = False


class OlderGpus(Record):
    below_sm: int
    specifier: str


class Provider(Record):
    library: Regex
    package: str
    extra: str | None = None
    by_release: bool = False
    older_gpus: OlderGpus | None = None


class Opens(Record):
    package: str
    libraries: tuple[str, ...]


class OpenedName(Record):
    name: str


class CudaName(Record):
    pattern: Regex
    cause: Cause


class Refusal(Record):
    pattern: Regex
    reason: str
    remedy: str
    on_pypi: bool = False


class Conflict(Record):
    package: str
    other: str
    reason: str
    remedy: str


class PtxUsers(Record):
    packages: tuple[str, ...]


class CompileLimit(Record):
    torch: str
    python: VersionText


class Jit(Record):
    packages: tuple[str, ...]
    lowest_sm: int
    compile_limits: tuple[CompileLimit, ...]


class CheckedWheel(Record):
    name: str
    pattern: Regex
    lowest_sm: int = 0


class PackageFacts(Record):
    supply: Supply
    pins: tuple[TorchPin, ...]
    providers: tuple[Provider, ...]
    opens: tuple[Opens, ...]
    pypi_names: dict[str, str]
    opened_names: tuple[OpenedName, ...]
    named_for_cuda: tuple[CudaName, ...]
    refused: tuple[Refusal, ...]
    conflicts: tuple[Conflict, ...]
    lowest_sm: dict[str, int]
    ptx_at_run_time: PtxUsers
    jit: Jit
    frameworks: dict[str, str]
    checked_wheels: tuple[CheckedWheel, ...]
    environment: dict[str, dict[str, str]]


@cache
def package_facts() -> PackageFacts:
    return load_facts("packages", PackageFacts)


def provider_of_library(name: str) -> Provider | None:
    """Find the wheel that has a library such as libcudnn.so.9."""
    return next((p for p in package_facts().providers if re.fullmatch(p.library, stem(name))), None)


def provider_named(package: str) -> Provider | None:
    """Find the entry for a wheel such as nvidia-cudnn-cu12."""
    return next((p for p in package_facts().providers if p.package == without_cuda(package)), None)


def without_cuda(package: str) -> str:
    """Remove the CUDA release from a name: nvidia-nccl-cu12 gives nvidia-nccl."""
    return re.sub(r"-cu(da)?\d{2}[x\d]?(?=-|$)", "", package)
