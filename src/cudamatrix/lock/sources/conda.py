"""conda-forge, through rattler."""

import asyncio
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import rattler
from rattler.exceptions import GatewayError, InvalidMatchSpecError, SolverError

from cudamatrix.errors import FailedError, HostError, InputError
from cudamatrix.files import resolver_cache
from cudamatrix.lock.sources.package import Package
from cudamatrix.logins import without_secrets
from cudamatrix.rules.versions import Version

GLIBC = "2.36"
_PLATFORMS: list[Literal["linux-64", "noarch"]] = ["linux-64", "noarch"]


def channel_url() -> str:
    alias = os.environ.get("CONDA_CHANNEL_ALIAS")
    configured = os.environ.get("CUDAMATRIX_CONDA_MIRROR") or (alias and f"{alias.rstrip('/')}/conda-forge")
    return (configured or rattler.Channel("conda-forge").base_url).rstrip("/")


def urls(package: Package) -> list[str]:
    return [f"{channel_url()}/{package.path}"]


def solve(
    specs: Sequence[str], cuda: Version, keep: Iterable[Package] = (), prefer: Iterable[Package] = ()
) -> list[Package]:
    """Solve for the image, whatever this host is. The packages of `keep` stay; those of `prefer` stay if they can."""
    fixed = [*specs, *map(_exactly, keep)]
    if preferred := [_exactly(package) for package in prefer]:
        try:
            return _solve(fixed, cuda, preferred)
        except FailedError:
            pass  # The old pins do not fit the new request, so choose afresh.
    return _solve(fixed, cuda, [])


def parse_spec(spec: str) -> tuple[str, str]:
    """Split a spec into its name and its versions: plyfile=1.1 gives plyfile and 1.1.*."""
    try:
        parsed = rattler.MatchSpec(spec)
    except InvalidMatchSpecError as error:
        raise InputError(f"{spec[:60]!r} is not written as conda expects: {error}") from None
    return re.split(r"[\s=<>!~]", spec)[0].lower(), str(parsed.version or "")


def python_packages(names: Sequence[str]) -> dict[str, bool]:
    """For each of the names that conda-forge has, tell whether it is a Python package."""
    with _reading_index():
        query = _gateway().query([rattler.Channel(channel_url())], _PLATFORMS, names, recursive=False)
        records = [record for subdir in asyncio.run(query) for record in subdir]
    newest = {record.name.normalized: record for record in sorted(records, key=lambda record: record.version)}
    return {name: any(need.split()[0] == "python" for need in record.depends) for name, record in newest.items()}


def _gateway() -> rattler.Gateway:
    return rattler.Gateway(cache_dir=resolver_cache() / "conda")


@contextmanager
def _reading_index() -> Iterator[None]:
    try:
        yield
    except InvalidMatchSpecError as error:
        raise InputError(f"A package under `conda:` is not written as conda expects: {error}") from None
    except SolverError as error:
        raise FailedError(f"conda-forge has no set of packages for this row.\n{str(error)[:3000]}") from None
    except GatewayError as error:
        raise HostError(without_secrets(f"Cannot read conda-forge's index: {error}. Check the network.")) from None


def _exactly(package: Package) -> str:
    build = package.filename.removesuffix(".conda").removesuffix(".tar.bz2").rpartition("-")[2]
    return f"{package.name} =={package.version} {build}"


def _solve(specs: list[str], cuda: Version, constraints: list[str]) -> list[Package]:
    system = {"__unix": "0", "__linux": "5.10", "__glibc": GLIBC, "__cuda": str(cuda)}
    with _reading_index():
        records = asyncio.run(
            rattler.solve(
                [rattler.Channel(channel_url())],
                specs,
                gateway=_gateway(),
                platforms=_PLATFORMS,
                constraints=[f"cuda-version {cuda}.*", f"cudatoolkit {cuda}.*", *constraints],
                virtual_packages=[
                    rattler.GenericVirtualPackage(
                        rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
                    )
                    for name, version in system.items()
                ],
            )
        )
    return [_pin(record) for record in sorted(records, key=lambda record: record.name.normalized)]


def _pin(record: rattler.RepoDataRecord) -> Package:
    if record.sha256 is None:
        raise FailedError(f"conda-forge lists no SHA-256 for {record.file_name}. Ask for another version.")
    return Package(
        source="conda-forge",
        name=record.name.normalized,
        version=str(record.version),
        path=f"{record.subdir}/{record.file_name}",
        sha256=record.sha256.hex(),
        size=record.size,
    )
