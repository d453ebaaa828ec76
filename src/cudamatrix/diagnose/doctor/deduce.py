"""Reason from versions, for reports with no known error text. The rules are those of `check`."""

from collections.abc import Iterator
from dataclasses import replace

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from cudamatrix.diagnose.doctor.circumstances import Setting
from cudamatrix.diagnose.doctor.clue import Clue, Weight
from cudamatrix.diagnose.doctor.details import toolkits_for_target, torch_for_gpu
from cudamatrix.diagnose.doctor.paste import Paste
from cudamatrix.diagnose.pick.advice import beyond_any_image
from cudamatrix.findings import Finding
from cudamatrix.rules.facts.packages import package_facts
from cudamatrix.rules.facts.signatures import Cure, signatures
from cudamatrix.rules.facts.toolkits import newest_toolkit, toolkits
from cudamatrix.rules.packages import judge_packages
from cudamatrix.rules.stack import Stack, judge, lowest_driver

# A finding, its weight, its cure, and the fact in Software.places whose line is the evidence.
_Deduction = tuple[Finding, Weight, Cure, str]


def deductions(paste: Paste, setting: Setting) -> Iterator[Clue]:
    rules = (_device, _torch, _driver, _architecture, _compiler, _packages)
    for finding, weight, cure, fact in (deduction for rule in rules for deduction in rule(setting)):
        message = f"{finding.message} {finding.evidence}".strip()
        if place := setting.software.places.get(fact):
            finding = replace(
                finding, message=message, evidence=paste.evidence_at(*place), line=paste.number_at(place[0])
            )
        else:
            finding = replace(finding, message=message, evidence=str(setting.host) if setting.host.gpus else "")
        yield Clue(finding, weight, cure, place[0] if place else len(paste.text))


def _device(setting: Setting) -> Iterator[_Deduction]:
    host = setting.host
    for finding in beyond_any_image(host):
        if setting.holds("foreign-device"):
            # Pinned packages exclude each other on any device.
            yield finding, Weight.SYMPTOM if setting.holds("installed-conflict") else Weight.DEDUCTION, "none", "device"
        elif "Arm" in finding.message:
            yield finding, Weight.SUSPICION, "none", "device"
        elif not setting.holds("cuda-available"):
            cuda = setting.software.cuda
            if finding.cause == "driver-too-old" and cuda and (floor := lowest_driver(Stack(cuda, host.arch))):
                finding = replace(finding, remedy=f"Upgrade the driver to {floor}, which serves CUDA {cuda} too.")
            yield finding, Weight.DEDUCTION if host.driver else Weight.HINT, "host", "device"


def _torch(setting: Setting) -> Iterator[_Deduction]:
    software = setting.software
    if software.cpu_torch and not setting.holds("foreign-device"):
        weight = Weight.SYMPTOM if setting.holds("cuda-unavailable") or software.nvcc else Weight.HINT
        weight = Weight.DEDUCTION if setting.host.gpus or setting.host.driver_or_branch else weight
        yield _as_if("cpu-torch", setting), weight, "image", "cpu_torch"
    if setting.holds("torch-lacks-gpu+!cpu-torch"):
        # A version alone may be that of a nightly or a vendor's build, which have other kernels.
        fact = "torch_targets" if software.torch_targets else "torch_cuda" if software.torch_cuda else "torch"
        yield _as_if("torch-arch", setting), Weight.SUSPICION if fact == "torch" else Weight.DEDUCTION, "image", fact
    if setting.holds("nvcc-differs-from-torch+compiling"):
        yield _as_if("extension-toolkit", setting), Weight.SUSPICION, "compiler", "nvcc"
    if setting.holds("extension-differs-from-torch"):
        yield _as_if("extension-toolkit", setting), Weight.SUSPICION, "compiler", "extension_cuda"


def _as_if(name: str, setting: Setting) -> Finding:
    """What the error message would have meant, had it been pasted."""
    meant = signatures()[name]
    assert meant.cause is not None
    remedy = "\n".join(filter(None, [meant.remedy, torch_for_gpu(setting, {}) if meant.detail else ""]))
    return Finding(meant.cause, "error", meant.message.format(gpu=setting.host.gpus_text()), remedy=remedy)


def _driver(setting: Setting) -> Iterator[_Deduction]:
    host, software = setting.host, setting.software
    cuda, driver = software.cuda, host.driver_or_branch
    if cuda and driver and setting.holds("driver-below-cuda+!cuda-available"):
        for finding in judge(Stack(cuda, (), drivers=(driver,))):
            if finding.cause == "driver-too-old":
                fact = software.source_of(cuda)
                yield finding, Weight.SUSPICION if fact == "stated" else Weight.DEDUCTION, "image", fact


def _architecture(setting: Setting) -> Iterator[_Deduction]:
    """An nvcc beside torch matters only to those who compile."""
    software = setting.software
    compiles = bool(software.nvcc) and setting.holds("compiling")
    cuda = software.nvcc if compiles else software.cuda
    if not cuda or setting.holds("torch-lacks-gpu") or (setting.holds("torch-serves-gpu") and not compiles):
        return
    # What the oldest toolkit of our tables is too old for, so are those before it.
    for finding in judge(Stack(max(cuda, min(toolkits())), setting.host.arch)):
        if finding.cause != "arch-unknown-to-toolkit" or finding.severity != "error":
            continue
        if cuda == software.torch_cuda and not compiles:
            yield _as_if("torch-arch", setting), Weight.DEDUCTION, "image", "torch_cuda"
        else:
            message = f"CUDA {cuda} cannot make code for {setting.host.gpus_text()}."
            remedy = f"Use a CUDA release that knows the GPU.\n{toolkits_for_target(setting, {})}"
            finding = Finding(finding.cause, "error", message, remedy=remedy)
            # A CUDA named in prose may be the driver's ceiling, which can be newer than a GPU but never older.
            fact = software.source_of(cuda)
            doubtful = (
                fact == "stated" and cuda in toolkits() and min(setting.host.arch) < min(toolkits()[cuda].targets)
            )
            yield finding, Weight.HINT if doubtful else Weight.SUSPICION, "image", fact


def _compiler(setting: Setting) -> Iterator[_Deduction]:
    software = setting.software
    # Where our table has no limit, that of a later toolkit holds all the more.
    later = (toolkit.gcc for toolkit in toolkits().values() if software.nvcc and toolkit.version >= software.nvcc)
    limit = next(filter(None, later), None)
    if limit and software.gcc and software.gcc.major > limit and not setting.holds("windows"):
        message = f"The nvcc of CUDA {software.nvcc} accepts no gcc after {limit}, and this is gcc {software.gcc}."
        finding = Finding("host-compiler", "error", message, remedy=signatures()["refused-compiler"].remedy)
        yield finding, Weight.SUSPICION if setting.holds("compiling") else Weight.HINT, "compiler", "gcc"


def _packages(setting: Setting) -> Iterator[_Deduction]:
    software = setting.software
    # Packages for two CUDA releases often live side by side. Whether they collide is for the audit to say.
    sides = (side for conflict in package_facts().conflicts for side in (conflict.package, conflict.other))
    names = sorted({Requirement(text).name for text in sides} & set(software.packages))
    for finding in judge_packages(Stack(newest_toolkit().version, ()), {n: software.packages[n] for n in names}):
        yield finding, Weight.SUSPICION, "image", finding.message.split()[0]
    for pin in package_facts().pins:
        needed = Requirement(pin.requirement)
        numpy = software.packages.get("numpy") if needed.name == "numpy" else None
        if (
            numpy
            and software.torch
            and str(software.torch) in SpecifierSet(pin.torch)
            and numpy not in needed.specifier
        ):
            message = f"torch {software.torch} needs {needed}, and this is NumPy {numpy}."
            finding = Finding("numpy-abi", "error", message, remedy=signatures()["no-numpy"].remedy)
            yield finding, Weight.SUSPICION, "image", "numpy"
