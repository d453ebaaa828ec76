"""What a row's `pip:` and `project:` ask for, besides plain requirements."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Literal

from cudamatrix.findings import Finding
from cudamatrix.logins import without_secrets

# What a source package needs in order to be built: nothing, a C and C++ compiler, nvcc as well, or a toolchain that
# we do not bring by ourselves.
Compiles = Literal["c", "cuda", "rust"]


@dataclass(frozen=True)
class PackageIndex:
    """A private or vendor index. PyPI and PyTorch's own index are never among these: the row chooses between them.

    `url` is as written, so it may hold a login or ${VARIABLE}. For a folder of wheels it is an absolute path.
    """

    name: str
    url: str
    # A page or folder of links, as for --find-links.
    flat: bool = False
    # first: asked before the default index. merged: the best version of any index wins, as with --extra-index-url.
    # only: takes the default's place, as with --index-url. explicit: serves only `packages`.
    role: Literal["first", "merged", "only", "explicit"] = "first"
    packages: tuple[str, ...] = ()


@dataclass(frozen=True)
class DirectSource:
    """A requirement that names no index: an archive's URL, a git repository, a local archive or a local project.

    `location` is a URL as written (without git+, ref and fragment), or a path relative to the matrix.
    """

    kind: Literal["url", "git", "file", "folder"]
    location: str
    place: str
    # The canonical name, where the requirement gives one.
    name: str | None = None
    extras: tuple[str, ...] = ()
    ref: str | None = None
    subdirectory: str | None = None
    editable: bool = False
    # The SHA-256 digests that the requirement accepts, in hex. Empty accepts any.
    hashes: frozenset[str] = frozenset()
    # For a file or folder: a digest of all in it that the lock depends on. Editing a project's code leaves it as it is.
    fingerprint: str = ""

    @property
    def key(self) -> str:
        """Identify the source in a lock, without its URL or login."""
        parts = [
            without_secrets(self.location),
            self.extras,
            self.ref,
            self.subdirectory,
            self.editable,
            self.fingerprint,
        ]
        return f"{self.kind}:{sha256(repr(parts).encode()).hexdigest()[:16]}"


@dataclass(frozen=True)
class Dependencies:
    """Names are canonical. A place is FILE:LINE."""

    constraints: tuple[str, ...] = ()
    indexes: tuple[PackageIndex, ...] = ()
    sources: tuple[DirectSource, ...] = ()
    # The SHA-256 digests that each package may have, in hex.
    hashes: Mapping[str, frozenset[str]] = field(default_factory=dict)
    places: Mapping[str, str] = field(default_factory=dict)
    # An environment.yml's conda specs, such as plyfile=1.1. The lock takes each from a wheel or from conda-forge.
    environment: tuple[str, ...] = ()
    # What was read in another way than it is written. `lock` prints these.
    notes: tuple[str, ...] = ()
    # Contradictions between the row and the files. `check` reports these.
    findings: tuple[Finding, ...] = ()
    # The files that were read and have a login in a URL, as resolved paths.
    files_with_logins: frozenset[Path] = frozenset()


@dataclass(frozen=True)
class SourceProject:
    """What a source tree says of itself. A field is None where only running its build backend would tell."""

    name: str | None = None
    version: str | None = None
    # As Requires-Dist has them, with `extra == "x"` markers.
    requires: tuple[str, ...] | None = None
    requires_python: str | None = None
    backend: str = "setuptools.build_meta:__legacy__"
    # build-system.requires or its default, setup_requires, and what setup.py imports without declaring it.
    build_requires: tuple[str, ...] = ()
    compiles: Compiles | None = None
