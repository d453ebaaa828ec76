"""Diagnose this host: its GPUs and driver, its engine, each CUDA on its paths, and a Python environment."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from cudamatrix.console import note
from cudamatrix.diagnose.doctor.circumstances import setting_of
from cudamatrix.diagnose.doctor.clue import Clue, Weight
from cudamatrix.diagnose.doctor.deduce import deductions
from cudamatrix.diagnose.doctor.diagnosis import Diagnosis, conclude
from cudamatrix.diagnose.doctor.environment import Environment, python_environment
from cudamatrix.diagnose.doctor.messages import clues_of, sightings
from cudamatrix.diagnose.doctor.paste import Paste
from cudamatrix.diagnose.doctor.paths import Compiler, compilers, judge_paths, library_folders
from cudamatrix.diagnose.doctor.runtime import examine_engine
from cudamatrix.diagnose.doctor.software import Software
from cudamatrix.diagnose.hosts.local import Sighting, this_host
from cudamatrix.matrix.model import Matrix
from cudamatrix.rules.facts.packages import package_facts
from cudamatrix.rules.versions import Version
from cudamatrix.verify.audit.result import Audit
from cudamatrix.verify.audit.run import audit_paths

_SHOWN_FOR_A_CAUSE = 3


def diagnose_host(matrix: Matrix, python: Path | None) -> Diagnosis:
    environment, sighting = python_environment(python), this_host()
    host = sighting.host
    engine, on_engine = examine_engine(host)
    nvccs, folders = compilers(os.environ), library_folders(os.environ)
    note(f"Auditing the packages of {environment.python}")
    audit = audit_paths(environment.sites, host.arch, host.driver)

    on_audit, notes = _from_audit(audit)
    measured = {clue.finding.cause for clue in on_audit if clue.weight > Weight.HINT}
    reasoned = [clue for clue in _reason(sighting, environment, nvccs) if clue.finding.cause not in measured]
    clues = [_graded(clue) for clue in (*reasoned, *on_engine, *on_audit, *judge_paths(nvccs, folders))]
    if host.gpus and os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        notes.append("CUDA_VISIBLE_DEVICES hides every GPU from programs started in this shell.")

    facts = [
        *([] if host.gpus else [("GPU", "none"), ("Driver", "none that answers")]),
        ("Engine", engine),
        *([("nvcc", str(nvcc)) for nvcc in nvccs] or [("nvcc", "none on PATH")]),
        *([("Libraries", str(folder)) for folder in folders] or [("Libraries", "no CUDA on LD_LIBRARY_PATH")]),
        ("Python", str(environment.python) + (f", with torch {environment.torch}" if environment.torch else "")),
        ("Audit", audit.summary() if audit.files else "not run: no package has a binary"),
    ]
    frameworks = [name for name in package_facts().frameworks if any(name in p for p in environment.packages)]
    diagnosis = conclude(
        matrix,
        host,
        sorted(clues, key=lambda clue: clue.finding.severity),
        facts=facts,
        notes=notes if host.gpus else [f"{sighting.absence} The packages' GPU code was not judged.", *notes],
        cleared=bool(host.arch) and not audit.unread,
        frameworks=() if environment.torch else frameworks,
    )
    return replace(diagnosis, ask=None)


def _reason(sighting: Sighting, environment: Environment, nvccs: list[Compiler]) -> Iterator[Clue]:
    """What nvidia-smi complains of is read as a pasted report would be, and so are the installed versions."""
    build = environment.torch_build()
    software = Software(
        torch=environment.torch,
        torch_cuda=Version.parse(build["cuda"]) if build.get("cuda", "None") != "None" else None,
        nvcc=nvccs[0].release if nvccs else None,
        cpu_torch=build.get("cuda") == "None" and build.get("hip", "None") == "None",
        packages={name: version for name, version in environment.packages.items() if version[:1].isdigit()},
    )
    paste = Paste.of(sighting.complaint)
    seen = sightings(paste)
    setting = setting_of(paste, sighting.host, software, (found.signature.name for found in seen))
    for clue in (*(clue for found in seen for clue in clues_of(found, setting)), *deductions(paste, setting)):
        yield replace(clue, finding=replace(clue.finding, line=None))


def _graded(clue: Clue) -> Clue:
    """Here no one failure is to be explained, so faults do not compete."""
    return replace(clue, finding=replace(clue.finding, severity="error" if clue.weight > Weight.HINT else "warning"))


def _from_audit(audit: Audit) -> tuple[list[Clue], list[str]]:
    """A few findings for each cause: one fault often shows in dozens of files."""
    clues: list[Clue] = []
    for finding in audit.findings:
        if sum(clue.finding.cause == finding.cause for clue in clues) < _SHOWN_FOR_A_CAUSE:
            weight = Weight.FAILURE if finding.severity == "error" else Weight.HINT
            clues.append(Clue(finding, weight, "rebuild" if finding.cause == "torch-abi" else "image"))
    notes = [f"{file.path} could not be read: {file.reason}" for file in audit.unread[:_SHOWN_FOR_A_CAUSE]]
    if left := len(audit.findings) - len(clues):
        notes.append(f"The audit has {left} more findings of these kinds. `cudamatrix audit FOLDER` lists them all.")
    return clues, notes
