"""The layers that come from Debian and from conda-forge."""

import re
from collections.abc import Iterable, Sequence
from functools import cache

from cudamatrix.errors import FailedError
from cudamatrix.lock.layers import LayerName
from cudamatrix.lock.model import Lock, Request
from cudamatrix.lock.sources import conda
from cudamatrix.lock.sources.debian import Entry, read_index
from cudamatrix.lock.sources.debian_solver import Archive
from cudamatrix.lock.sources.package import Package
from cudamatrix.rules.facts.nvcc import nvcc_facts
from cudamatrix.rules.facts.packages import package_facts
from cudamatrix.rules.versions import Version

Layers = dict[LayerName, list[Package]]

# Beside Debian's essential packages. usr-is-merged and mawk settle two choices in favour of the small answer.
BASE_PACKAGES = ("usr-is-merged", "mawk", "apt", "ca-certificates", "libgomp1", "libstdc++6", "netbase")


def matching_lock(request: Request, earlier: Sequence[Lock], *fields: str) -> Lock | None:
    """Return the first earlier lock whose request agrees in these fields, so that its pins can be reused."""
    return next((lock for lock in earlier if not set(fields) & set(lock.request.differences(request))), None)


def pins(lock: Lock | None, kinds: Iterable[str], *layers: LayerName) -> list[Package]:
    """The lock's packages of these kinds, from the given layers or from all."""
    chosen = [p for name in layers or lock.layers for p in lock.layers.get(name, ())] if lock else []
    return [package for package in chosen if package.kind in kinds]


def uses_cudatoolkit(request: Request) -> bool:
    return Version.parse(request.cuda) < package_facts().supply.wheels_from


def brings_nvcc(request: Request) -> bool:
    """Whether we install nvcc. For a CUDA without an nvcc package, `nvcc: true` means that of the base image."""
    return request.nvcc and Version.parse(request.cuda) >= package_facts().supply.nvcc_from


def resolve_debian(request: Request, earlier: Sequence[Lock]) -> Layers:
    layers: Layers = {}
    steps: list[tuple[LayerName, Sequence[str], tuple[str, ...]]] = [
        ("base", BASE_PACKAGES, ()),
        ("compiler", (f"g++-{_gcc(request)}", "make") if brings_nvcc(request) else (), ("cuda", "nvcc")),
        ("apt", request.apt, ("cuda", "nvcc", "apt")),
    ]
    for name, wanted, fields in steps if request.base is None else []:
        if not wanted:
            continue
        installed = [package for packages in layers.values() for package in packages]
        same = [lock for lock in earlier if not layers or pins(lock, ["deb"], *layers) == installed]
        if old := matching_lock(request, same, "base", "security", *fields):
            layers[name] = pins(old, ["deb"], name)
        else:
            archive = _archive(request.security)
            layers[name] = archive.closure([*wanted, *archive.essential()], installed)
    if brings_nvcc(request) and request.cuda.startswith("11."):
        names = nvcc_facts().debian.packages
        layers["nvcc"] = pins(matching_lock(request, earlier, "cuda", "nvcc"), ["deb"], "nvcc") or [
            entry.pin() for entry in _debian_entries("non-free", "main") if entry.fields["Package"] in names
        ]
    return layers


def resolve_conda(request: Request, earlier: Sequence[Lock]) -> Layers:
    cuda = Version.parse(request.cuda)
    python = pins(matching_lock(request, earlier, "python"), ["conda"], "python")
    # The ABI package rules out the PyPy and free-threaded builds.
    abi = "python_abi * *_cp" + "".join(request.python.split(".")[:2]) + ("m" if request.python[:3] == "3.7" else "")
    layers: Layers = {"python": python or conda.solve([f"python {request.python}.*", abi], cuda)}
    preferred = pins(matching_lock(request, earlier, "cuda", "python"), ["conda"])

    def add(name: LayerName, specs: Sequence[str]) -> None:
        below = [package for packages in layers.values() for package in packages]
        layers[name] = [p for p in conda.solve(specs, cuda, below, preferred) if p not in below] if specs else []

    add("cuda", [f"cudatoolkit {cuda}.*"] if uses_cudatoolkit(request) else [])
    add("compiler", [f"gxx {_gcc(request)}.*", "make"] if brings_nvcc(request) and request.base else [])
    add("packages", request.conda)
    second = [p.name for p in layers["packages"] if re.fullmatch("cudatoolkit|libcublas|cuda-(cudart|nvrtc)", p.name)]
    if second:
        raise FailedError(
            f"The packages under `conda:` bring {', '.join(second)}, a second CUDA beside the row's [mixed-libraries]. "
            "Take the package that needs them from `pip:` instead."
        )
    if brings_nvcc(request) and cuda.major == 12:
        # These are unpacked apart from the Python environment, so they are solved apart from it.
        facts = nvcc_facts().conda
        layers["nvcc"] = pins(matching_lock(request, earlier, "cuda", "nvcc"), ["conda"], "nvcc") or [
            package for package in conda.solve(facts.specs, cuda) if re.fullmatch(facts.keep, package.name)
        ]
    return layers


def _gcc(request: Request) -> int:
    """Return the newest of Debian 12's GCC versions, 11 and 12, that the row's CUDA accepts."""
    return 11 if Version.parse(request.cuda).major < 12 else 12


def _debian_entries(*components: str) -> list[Entry]:
    return [entry for component in components for entry in read_index("debian", component)]


@cache
def _archive(security: bool) -> Archive:
    return Archive([*_debian_entries("main"), *(read_index("debian-security", "main") if security else [])])
