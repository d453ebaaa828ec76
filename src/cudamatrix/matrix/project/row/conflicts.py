"""Contradictions between a row and its project's files. Each names both places, and a way out."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from cudamatrix.findings import Finding
from cudamatrix.matrix.project.declared import Claim, Line
from cudamatrix.matrix.project.pytorch import local_version
from cudamatrix.matrix.project.row.versions import choose_cuda, choose_python, fits, torch_pin
from cudamatrix.rules.facts.torch import torch_release, torch_releases
from cudamatrix.rules.versions import Version


@dataclass(frozen=True)
class Chosen:
    """A version of the row, and the place that gives it."""

    version: Version
    place: str


def torch_conflicts(torch: Chosen, cuda: Version | None, claims: Sequence[Claim]) -> Iterator[Finding]:
    for claim in _refusing(torch, claims):
        pin = torch_pin(claims)
        known = sorted(torch_releases().values(), key=lambda release: (cuda in release.builds, release.latest))
        others = [pin[0]] if pin else [release.latest for release in reversed(known)]
        other = next((version for version in others if fits(version, claims) and torch_release(version)), None)
        remedy = f"To keep torch {torch.version}, {_override(torch.version)}."
        if other and (release := torch_release(other)):
            with_cuda = "" if cuda in release.builds else f" and cuda: {release.default_cuda}"
            remedy = f"Use torch: {other}{with_cuda}. {remedy}"
        yield _conflict("torch", torch, claim, remedy)


def python_conflicts(python: Chosen, torch: Version | None, claims: Sequence[Claim]) -> Iterator[Finding]:
    for claim in _refusing(python, claims):
        other = choose_python(claims, torch)
        remedy = (
            f"Use python: {other}." if fits(other, claims) else "No Python from 3.7 on fits. Widen the range there."
        )
        yield _conflict("Python", python, claim, remedy)


def cuda_conflicts(cuda: Chosen, torch: Version | None, claims: Sequence[Claim]) -> Iterator[Finding]:
    firm = [claim for claim in claims if not claim.hint]
    # A lock file names its CUDA on many lines, and one finding says it all.
    for claim in _refusing(cuda, firm)[:1]:
        other = choose_cuda(firm, torch)
        use = f"Use cuda: {other[0]}. " if other and fits(other[0], firm) else ""
        override = _override(torch) if torch else f"add `override: [{claim.package}]`"
        yield _conflict("CUDA", cuda, claim, f"{use}To keep CUDA {cuda.version}, {override}.")


def other_build(line: Line, torch: Version | None) -> Finding:
    """The finding for a pin such as torch==2.4.1+cpu."""
    is_cpu = (local_version(line) or "").startswith("cpu")
    return Finding(
        "cpu-only-build" if is_cpu else "version-conflict",
        "error",
        f"{line.place} asks for {line.requirement}, which is a build without CUDA.",
        remedy=f"Remove the part from + on, choose the project's extra for CUDA, or {_override(torch)}.",
        subject=line.name,
    )


def _refusing(chosen: Chosen, claims: Sequence[Claim]) -> list[Claim]:
    return list({claim.place: claim for claim in claims if not fits(chosen.version, [claim])}.values())


def _override(torch: Version | None) -> str:
    pin = "" if torch is None else f"=={torch}" + ".*" * (len(torch.parts) < 3)
    return f"add `override: [torch{pin}]`"


def _conflict(what: str, chosen: Chosen, claim: Claim, remedy: str) -> Finding:
    message = f"{chosen.place} gives {what} {chosen.version}, but {claim.place} asks for {claim.written}."
    return Finding("version-conflict", "error", message, remedy=remedy, subject=claim.package or None)
