"""Where CUDA's libraries come from, and what is known about particular packages. packages.toml explains the fields."""

from functools import cache

from cudamatrix.findings import Cause
from cudamatrix.rules.facts import Record, Regex, VersionText, load_facts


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


class OpenedName(Record):
    name: str


class CudaName(Record):
    pattern: Regex
    cause: Cause


class Refusal(Record):
    pattern: Regex
    reason: str
    remedy: str


class Conflict(Record):
    package: str
    other: str
    reason: str
    remedy: str


class PtxUsers(Record):
    packages: tuple[str, ...]


class PackageFacts(Record):
    supply: Supply
    pins: tuple[TorchPin, ...]
    opened_names: tuple[OpenedName, ...]
    named_for_cuda: tuple[CudaName, ...]
    refused: tuple[Refusal, ...]
    conflicts: tuple[Conflict, ...]
    lowest_sm: dict[str, int]
    ptx_at_run_time: PtxUsers
    frameworks: dict[str, str]
    environment: dict[str, dict[str, str]]


@cache
def package_facts() -> PackageFacts:
    return load_facts("packages", PackageFacts)
