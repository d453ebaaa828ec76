"""Diagnose a pasted report: read its facts, find its messages, reason from its versions, and weigh it all."""

import re
from collections import deque

from cudamatrix.diagnose.doctor.circumstances import Setting, ceiling_of, setting_of
from cudamatrix.diagnose.doctor.clue import Weight, weigh
from cudamatrix.diagnose.doctor.deduce import deductions
from cudamatrix.diagnose.doctor.devices import host_in
from cudamatrix.diagnose.doctor.diagnosis import Diagnosis, conclude
from cudamatrix.diagnose.doctor.messages import Sighting, clues_of, sightings
from cudamatrix.diagnose.doctor.paste import Paste
from cudamatrix.diagnose.doctor.software import software_in
from cudamatrix.matrix.model import Matrix
from cudamatrix.rules.facts.packages import package_facts

_EXCEPTION = re.compile(r"[a-z]Error: ")
_RELATED = re.compile(
    r"cuda|gpu|nvidia|nvcc|nvml|cudnn|cublas|cufft|cusolver|cusparse|nccl|nvrtc|ptx|numpy|import|\.so\b|dll|compil|build|ninja|operator|device"
    r"|driver|convolution|internalerror|unknownerror|unimplementederror|exit status"
)


def diagnose_report(matrix: Matrix, plain: str) -> Diagnosis:
    paste = Paste.of(plain)
    host = host_in(plain, paste)
    seen = sightings(paste)
    setting = setting_of(paste, host, software_in(paste, host), (sighting.signature.name for sighting in seen))

    benign = [sighting for sighting in seen if sighting.signature.benign]
    own_fault = any(sighting.signature.weight == "failure" for sighting in benign)
    clues = [*(clue for sighting in seen for clue in clues_of(sighting, setting)), *deductions(paste, setting)]
    notes = [f"Line {sighting.line}: {sighting.signature.benign}" for sighting in benign] + _notes(setting)
    least = Weight.BENIGN if own_fault else Weight.DEDUCTION if _ends_in_other_error(paste, seen) else Weight.SUSPICION
    # Sound versions do not acquit the environment of an error that we do not know.
    healthy = bool(host.driver_or_branch) and not setting.holds("trouble") and not setting.holds("cuda-unavailable")
    return conclude(
        matrix,
        host,
        weigh(clues, least),
        facts=_facts(setting),
        notes=notes,
        cleared=own_fault or healthy,
        frameworks=[name for name, module in package_facts().frameworks.items() if module in paste.flat],
    )


def _ends_in_other_error(paste: Paste, seen: list[Sighting]) -> bool:
    """A program that dies of a KeyError did not die of the warnings that it printed on its way."""
    last = deque(_EXCEPTION.finditer(paste.text), maxlen=1)
    if not last or any(found.line == paste.number_at(last[0].start()) for found in seen if not found.signature.benign):
        return False
    return not _RELATED.search(paste.line_at(*last[0].span()).lower())


def _facts(setting: Setting) -> list[tuple[str, str]]:
    software = setting.software
    build = " without CUDA" if software.cpu_torch else f" for CUDA {software.torch_cuda}" if software.torch_cuda else ""
    facts = {
        "torch": f"{software.torch}{build}" if software.torch else None,
        "nvcc": software.nvcc,
        "CUDA runtime": software.runtime,
    }
    return [(name, str(value)) for name, value in facts.items() if value]


def _notes(setting: Setting) -> list[str]:
    host, installed = setting.host, setting.software.nvcc or setting.software.cuda
    notes = [f"The name {gpu.name!r} does not tell which GPU it is." for gpu in host.unidentified]
    if host.ceiling and installed and installed != ceiling_of(host) and not setting.holds("driver-below-cuda"):
        notes.append(
            f"nvidia-smi's CUDA Version, {host.ceiling}, is the newest that the driver knows, not one that is "
            f"installed. It need not match CUDA {installed}."
        )
    if setting.holds("windows") and host.arch:
        notes.append("The images are for Linux. On Windows they run under WSL 2.")
    return notes
