"""The layers that come from Python package indexes.

The stack (CUDA, torch and what they need) is resolved first and alone, so that what a row adds cannot change it.
"""

import re
from collections.abc import Sequence

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from cudamatrix.errors import FailedError
from cudamatrix.lock.layers import LayerName
from cudamatrix.lock.model import Lock, Request
from cudamatrix.lock.sdists import build_requirements
from cudamatrix.lock.sources.package import Package
from cudamatrix.lock.sources.wheels import Index
from cudamatrix.lock.system_layers import Layers, brings_nvcc, matching_lock, pins, uses_cudatoolkit
from cudamatrix.rules.facts.nvcc import nvcc_facts
from cudamatrix.rules.facts.packages import package_facts
from cudamatrix.rules.facts.torch import torch_release
from cudamatrix.rules.versions import Version

_KINDS = ("wheel", "sdist")
_STACK: tuple[LayerName, ...] = ("cuda", "torch", "common")
_CUDA = re.compile("nvidia-.*|cuda-toolkit")
_TORCH = re.compile("torch|(pytorch-)?triton")


def resolve_wheels(request: Request, earlier: Sequence[Lock], conda: Layers) -> Layers:
    python = Version.parse(request.python).series
    if old := matching_lock(request, earlier, "cuda", "torch", "python", "libraries"):
        index, stack = old.index, pins(old, _KINDS, *_STACK)
    else:
        index, stack = _resolve_stack(request, python)

    sdists = [canonicalize_name(Requirement(text).name) for text in request.sdist]
    tools = _compiler_requirements(request)
    fixed = [f"{p.name}=={p.version}" for p in stack if _layer_of(p) != "common"]
    shared = [*fixed, *_common_requirements(request, stack)]
    preferred = list({p.name: p for p in [*pins(old, _KINDS), *stack]}.values())
    with_tools = index.resolve([*shared, *tools], prefer=preferred) if tools else stack
    chosen = with_tools
    if request.pip or request.sdist:
        chosen = index.resolve([*shared, *tools, *request.pip, *request.sdist], prefer=preferred, sdists=sdists)
    _refuse_two_owners(chosen, conda.get("packages", []))

    layers: Layers = {}
    stack_names, tool_names = {p.name for p in stack}, {p.name for p in with_tools}
    for package in chosen:
        layer: LayerName
        if package.kind == "sdist":
            layer = "sdist"
        elif package.name in stack_names:
            layer = _layer_of(package)
        else:
            layer = "nvcc" if package.name in tool_names else "packages"
        layers.setdefault(layer, []).append(package)
    if needs := build_requirements(index, layers.get("sdist", [])):
        wheels = index.resolve(needs, constraints=fixed, prefer=[*pins(old, _KINDS, "build"), *chosen])
        layers["build"] = [package for package in wheels if package not in chosen]
    return layers


def _resolve_stack(request: Request, python: Version) -> tuple[Index, list[Package]]:
    cuda = Version.parse(request.cuda)
    if request.torch is None:
        index = Index(python)
        return index, _with_cuda(request, index, [], [])

    release = torch_release(Version.parse(request.torch))
    torch = f"torch=={request.torch}" + (".*" if request.torch.count(".") == 1 else "")
    index = Index(python, None if release is None or release.default_cuda == cuda else cuda)
    torch_only = index.resolve([torch])
    if release is None and _cuda_of(torch_only) != cuda:
        # A release newer than our tables: its default wheel is for another CUDA, so PyTorch's index has to serve.
        index = Index(python, cuda)
        torch_only = index.resolve([torch])
    if (found := _cuda_of(torch_only)) and found != cuda:
        raise FailedError(
            f"torch {request.torch} brings CUDA {found}, not {cuda} [version-conflict]. Use cuda: {found}."
        )
    return index, _with_cuda(request, index, [torch], torch_only)


def _with_cuda(request: Request, index: Index, torch: list[str], torch_only: list[Package]) -> list[Package]:
    """Resolve the stack, with CUDA's wheels unless torch or conda-forge brings the libraries."""
    supply = package_facts().supply
    libraries = list(request.libraries if request.libraries is not None else [] if torch else supply.libraries)
    if not torch:
        libraries += supply.core
    # torch 2.1 and cuda-toolkit 13 leave nvJitLink open, and the newest would be a piece of a later toolkit.
    constraints = [f"{name}=={request.cuda}.*" for name in ("nvidia-nvjitlink", "nvidia-nvjitlink-cu12")]
    extra = [] if uses_cudatoolkit(request) else _cuda_requirements(request.cuda, libraries)
    wanted = [*torch, *_common_requirements(request, torch_only)]
    if torch and extra:
        # The cuda-toolkit package pins other updates than torch does, so only the libraries that torch lacks are taken.
        have = {package.name for package in torch_only} | {"cuda-toolkit"}
        extra = [f"{p.name}=={p.version}" for p in index.resolve(extra) if p.name not in have]
    if torch and _cuda_of(torch_only) and not any("nvrtc" in package.name for package in torch_only):
        extra += _cuda_requirements(request.cuda, ["nvrtc"])
    return index.resolve([*wanted, *extra], constraints=constraints)


def _cuda_requirements(cuda: str, libraries: Sequence[str]) -> list[str]:
    if named := package_facts().supply.wheels.get(cuda):
        return [named[library] for library in libraries]
    return [f"cuda-toolkit[{','.join(sorted(set(libraries)))}]=={cuda}.*"] if libraries else []


def _common_requirements(request: Request, stack: Sequence[Package]) -> list[str]:
    if request.torch is None:
        return ["pip"]
    torch = next(package.version for package in stack if package.name == "torch")
    forgotten = [pin.requirement for pin in package_facts().pins if torch in SpecifierSet(pin.torch)]
    return ["pip", "numpy", "setuptools", *forgotten]


def _compiler_requirements(request: Request) -> list[str]:
    if not request.nvcc:
        return []
    facts = nvcc_facts().wheels
    compiler = [f"{name}=={request.cuda}.*" for name in facts.compiler]
    cuda = Version.parse(request.cuda)
    compiler.append(f"{facts.headers}>={cuda.major},<{cuda.major}.{cuda.parts[1] + 1}")
    from_wheels = brings_nvcc(request) and cuda.major >= 13
    return [*facts.tools, *(compiler if from_wheels else [])]


def _cuda_of(packages: Sequence[Package]) -> Version | None:
    runtime = next((p for p in packages if re.fullmatch(r"nvidia-cuda-runtime(-cu\d+)?", p.name)), None)
    return Version.parse(".".join(runtime.version.split(".")[:2])) if runtime else None


def _layer_of(package: Package) -> LayerName:
    return "cuda" if _CUDA.fullmatch(package.name) else "torch" if _TORCH.fullmatch(package.name) else "common"


def _refuse_two_owners(wheels: Sequence[Package], conda: Sequence[Package]) -> None:
    versions = {canonicalize_name(package.name): package.version for package in conda}
    versions.pop(canonicalize_name("tzdata"), None)  # On conda-forge, that is not the Python package.
    if both := [p for p in wheels if versions.get(canonicalize_name(p.name), p.version) != p.version]:
        lines = ", ".join(f"{package.name}={package.version}" for package in both)
        raise FailedError(
            "conda-forge and the wheels would install different versions of one package [version-conflict]. "
            f"Add {lines} under `conda:`, or take what needs it from `pip:`."
        )
