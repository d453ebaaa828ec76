"""From a release to new rows: copies of the matrix's newest, so that their packages and your project are tried too."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from cudamatrix.ci.watch.releases import Release, cuda_of, toolkits_after, torches_after
from cudamatrix.ci.watch.rows import Entry, Rows
from cudamatrix.errors import FailedError
from cudamatrix.findings import Finding
from cudamatrix.matrix.check import check_images
from cudamatrix.matrix.model import Matrix, Row
from cudamatrix.rules.facts.torch import torch_release
from cudamatrix.rules.stack import Stack, judge
from cudamatrix.rules.versions import Version


@dataclass(frozen=True)
class Candidate:
    """`baseline` is the image to compare with. `left_out` are the GPUs, drivers and Python of the copied row that
    the release rules out, and `obstacle` says why there is no row at all."""

    release: Release
    baseline: Row
    row: Entry | None = None
    images: tuple[Row, ...] = ()
    left_out: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()
    obstacle: str = ""


def find_candidates(matrix: Matrix, *, latest: bool = False) -> list[Candidate]:
    rows = Rows(matrix)
    cuda = max(row.stack.cuda for row in matrix.rows)
    torch = max((row.stack.torch for row in matrix.rows if row.stack.torch), default=None)
    found = [toolkits_after(cuda), torches_after(torch) if torch else []]
    return propose(rows, [release for releases in found for release in (releases[-1:] if latest else releases)])


def propose(rows: Rows, releases: Sequence[Release]) -> list[Candidate]:
    """No candidate takes an id that the matrix or another candidate has."""
    written = [(row, rows.images_of(row)) for row in rows.written] if releases else []
    taken = {image.id for image in rows.matrix.rows}
    candidates = []
    for release in releases:
        for row, images in _models(rows, written, release):
            candidate = _candidate(rows, release, row, images)
            if taken.isdisjoint(ids := [image.id for image in candidate.images]):
                taken.update(ids)
                candidates.append(candidate)
    return candidates


def _models(
    rows: Rows, written: Sequence[tuple[Entry, Sequence[Row]]], release: Release
) -> Iterator[tuple[Entry, Sequence[Row]]]:
    """The rows to copy, each with its images."""
    stacks = [image.stack for image in rows.matrix.rows]
    cuda = max(stack.cuda for stack in stacks)
    newest: tuple[Version | None, Version]
    if release.product == "torch":
        newest = max((stack.torch, stack.cuda) for stack in stacks if stack.torch)
    elif alone := [stack.cuda for stack in stacks if not stack.torch and stack.cuda.major == cuda.major]:
        newest = (None, max(alone))
    else:
        # No row has this CUDA without torch, so a plain one stands in. It takes nothing from `defaults:` that
        # might need torch, and so neither the user's project, its name nor its tests.
        plain: Entry = {key: [] for key in ("torch", "pip", "sdist", "run", "imports") if key in rows.defaults}
        plain |= {key: None for key in ("variant", "copy", "allow") if key in rows.defaults}
        if any(map(rows.matrix.tests_of, rows.matrix.rows)):
            plain["tests"] = []
        archs = sorted({sm for stack in stacks if stack.cuda == cuda for sm in stack.arch})
        if archs:
            plain = {"cuda": str(cuda), "arch": list(map(str, archs)), **plain}
            yield plain, rows.images_of(plain)
        return
    for row, images in written:
        if same := [image for image in images if (image.stack.torch, image.stack.cuda) == newest and image.stack.arch]:
            yield row, same


def _candidate(rows: Rows, release: Release, model: Entry, images: Sequence[Row]) -> Candidate:
    old = images[0].stack
    row = dict(model)
    if release.product == "cuda":
        new = Stack(release.version, ())
    else:
        known = torch_release(release.version)
        try:
            new = Stack(old.cuda if known and old.cuda in known.builds else cuda_of(release), (), release.version)
        except FailedError as error:
            return Candidate(release, images[0], obstacle=str(error))
        # As a list, the version becomes part of the id, and the old id keeps its torch.
        row["torch"] = [str(release.version)]
    row["cuda"] = str(new.cuda)

    left_out: list[str] = []

    def works(name: str, stack: Stack) -> bool:
        errors = [finding.message for finding in judge(stack) if finding.severity == "error"]
        left_out.extend(f"{name}: {message}" for message in errors[:1])
        return not errors

    served = [image for image in images if works(f"arch {_arch(image)}", replace(new, arch=image.stack.arch))]
    if served:
        row["arch"] = [_arch(image) for image in served]
        arch = tuple(sm for image in served for sm in image.stack.arch)
        drivers = [d for d in old.drivers if works(f"driver {d}", replace(new, arch=arch, drivers=(d,)))]
        if len(drivers) < len(old.drivers):
            _set(rows, row, "driver", list(map(str, drivers)))
        if release.python or (old.python and not works(f"python {old.python}", replace(new, python=old.python))):
            _set(rows, row, "python", _text(release.python))

    proposed = rows.images_of(row)
    findings = [replace(finding, file=None, line=None) for finding in check_images(rows.matrix, proposed)]
    obstacle = "\n".join(dict.fromkeys(f.message for f in findings if f.severity == "error"))
    left = tuple(left_out) if served else ()
    return Candidate(release, (served or images)[0], row, proposed, left, tuple(findings), obstacle)


def _set(rows: Rows, row: Entry, key: str, value: str | list[str] | None) -> None:
    """An empty value needs saying only where `defaults:` would fill it."""
    if value or key in rows.defaults:
        row[key] = value
    else:
        row.pop(key, None)


def _arch(row: Row) -> str:
    return "+".join(map(str, row.stack.arch))


def _text(version: Version | None) -> str | None:
    return str(version) if version else None
