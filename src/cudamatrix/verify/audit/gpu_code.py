"""Verdicts on each file's GPU code, and the findings that explain them."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from cudamatrix.findings import Finding
from cudamatrix.rules.binaries.binary import Binary
from cudamatrix.rules.code import Code, driver_for_compression, driver_for_ptx, fits_gpu
from cudamatrix.rules.facts.gpus import architectures, capability
from cudamatrix.rules.facts.libraries import belongs, library
from cudamatrix.rules.units import Judgement, Profile, best, judge_file, profile, worst
from cudamatrix.rules.versions import Version
from cudamatrix.verify.audit.result import FileResult
from cudamatrix.verify.audit.tree import Tree

_WORKS = ("runs", "jit", "partial")


def judge_gpu_code(
    tree: Tree, gpus: Sequence[int], driver: Version | None
) -> Iterator[tuple[FileResult, list[Finding]]]:
    """Yield each binary's verdict for these GPUs and this driver, with the findings that explain it."""
    families: dict[str, list[tuple[Binary, Profile]]] = {}
    for binary in tree.binaries.values():
        if binary.problem:
            yield FileResult(binary.path, "unknown", reason=f"It cannot be judged: {binary.problem}."), []
        elif (file := profile(binary.units, library(binary.soname))).counts:
            is_installed = tree.is_image or any(binary.path.startswith(f"{site}/") for site in tree.sites)
            families.setdefault(_family(binary) if is_installed else binary.path, []).append((binary, file))
        else:
            yield FileResult(binary.path, "no-gpu-code"), []
    for members in families.values():
        every = {sm: [judge_file(file, sm, driver) for _, file in members] for sm in {*architectures(), *gpus}}
        verdicts = {sm: best(judgement.verdict for judgement in every[sm]) for sm in every}
        covered = tuple(sm for sm in architectures() if verdicts[sm] in _WORKS)
        for index, (binary, file) in enumerate(members):
            # Judge a cubin only on the GPUs for which no other cubin of its family has a better verdict.
            own = {sm: every[sm][index] for sm in gpus if verdicts[sm] == every[sm][index].verdict}
            findings = [_finding(binary, file, own[sm], sm, gpus, driver) for sm in own if own[sm].cause]
            verdict = worst(judgement.verdict for judgement in own.values()) if own else None
            reason = " ".join(finding.message for finding in findings) or None
            if verdict == "unknown":
                reason = "Some of its units hold only LTO IR, or entries of an unknown kind."
            units = file.counts.total()
            yield FileResult(binary.path, verdict, units, _targets(file), covered, file.feature, reason), findings


def _family(binary: Binary) -> str:
    """Return a key that groups standalone cubins whose paths differ only in the sm number.

    They are builds of the same kernel, and a program loads only one of them.
    """
    numbers = {str(code.sm) for unit in binary.units for code in unit.codes} if binary.bare else ()
    return re.sub(rf"(?<!\d)({'|'.join(numbers)})[af]?(?!\d)", "\0", binary.path) if numbers else binary.path


def _targets(file: Profile) -> dict[str, int]:
    """Count the file's units for each target, such as {"sm_61": 12, "compute_61": 3}."""
    counts = Counter[Code]()
    for unit, count in file.counts.items():
        in_parts = [{(code.kind, code.sm, code.suffix) for code in part} for part in unit.parts]
        own = {(code.kind, code.sm, code.suffix) for code in unit.codes}
        counts.update({Code(*target): count for target in own | (set.intersection(*in_parts) if in_parts else set())})
    return {str(code): counts[code] for code in sorted(counts, key=lambda c: (c.kind == "ptx", c.sm, c.suffix))}


def _finding(
    binary: Binary, file: Profile, judgement: Judgement, sm: int, gpus: Sequence[int], driver: Version | None
) -> Finding:
    assert judgement.cause
    count = sum(file.counts[unit] for unit in judgement.lacking)
    units = f"{count} of its {file.counts.total()} units with kernels"
    if file.general in judgement.lacking:
        units = "its general kernels"
    elif file.counts.total() == 1:
        units = "its one unit with kernels"
    evidence = "Units by target: " + ", ".join(f"{target} ({count})" for target, count in _targets(file).items())
    codes = (code for unit in judgement.lacking for part in (unit.codes, *unit.parts) for code in part)
    fitting, targets = [code for code in codes if fits_gpu(code, sm)], sorted(gpus)
    remedy = (
        f'build it from source with TORCH_CUDA_ARCH_LIST="{";".join(map(capability, targets))}" '
        f'or -DCMAKE_CUDA_ARCHITECTURES="{";".join(map(str, targets))}". '
        "If its build sets an architecture list of its own, remove that."
    )
    if belongs(binary.soname, "cuda"):
        remedy = f"use a release of it that supports sm_{sm}."
    if judgement.cause == "arch-not-built":
        message = f"{binary.name} has no code for sm_{sm} in {units}."
        remedy = remedy[0].upper() + remedy[1:]
    elif judgement.cause == "ptx-too-new":
        isa = max(code.isa for code in fitting if code.isa)
        message = f"For sm_{sm}, {binary.name} has only PTX {isa} in {units}, which driver {driver} cannot compile."
        remedy = f"Upgrade the driver to {driver_for_ptx(isa) or 'that of its toolkit'}, or {remedy}"
    else:
        floor = max(filter(None, map(driver_for_compression, fitting)))
        is_joined = any(code.concatenated for code in fitting)
        packing, flags = ("concatenated", "without --concat") if is_joined else ("zstd", "with --compress-mode=speed")
        message = f"{binary.name} has {packing} code in {units}, which driver {driver} cannot unpack."
        remedy = f"Upgrade the driver to {floor}, or run nvcc {flags}."
    if judgement.verdict == "fails":
        return Finding(judgement.cause, "error", message, evidence, remedy, file=binary.path)
    is_feature = all(unit.optional for unit in judgement.lacking)
    message += f" Only {file.feature} is lost." if is_feature else " Those are written for particular other GPUs."
    return Finding(
        judgement.cause,
        "warning",
        message,
        evidence,
        f"If you need that, {remedy[0].lower()}{remedy[1:]}",
        file=binary.path,
    )
