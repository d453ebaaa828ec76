"""GPU architectures, and the lookup from a GPU's name to its compute capability."""

import re
from dataclasses import dataclass
from functools import cache, lru_cache

from pydantic import Field

from cudamatrix.errors import did_you_mean
from cudamatrix.rules.facts import Record, Regex, VersionText, load_facts

_FILLER = {"nvidia", "geforce", "tesla", "grid", "gpu", "generation"}
# Words after a model's name that tell its memory, socket or housing, and never its chip.
_PACKAGING = re.compile(r"\d+gb?|gb|pcie|sxm\d?|nvl|hbm\d?e?|laptop|mobile|with|max|q|design|oem|lhr|mig|\d+[qc]|v2")
_ASK = "`nvidia-smi --query-gpu=name,compute_cap --format=csv` prints the number to use."


class Architecture(Record):
    family: str
    first_driver: VersionText | None = None
    last_driver: int | None = None
    tegra: bool = False
    arm_only: bool = Field(False, alias="arm")

    @property
    def arm(self) -> bool:
        return self.tegra or self.arm_only


class OtherDevice(Record):
    pattern: Regex
    reason: str


class GpuFacts(Record):
    ambiguous: tuple[str, ...]
    arm_only: Regex
    architectures: dict[int, Architecture]
    names: dict[int, tuple[str, ...]]
    others: tuple[OtherDevice, ...]


@dataclass(frozen=True)
class Device:
    """A CUDA GPU has `sm`. Any other device has `reason`, which completes a sentence that starts with its name."""

    name: str
    sm: int | None
    reason: str = ""


@cache
def gpu_facts() -> GpuFacts:
    return load_facts("gpus", GpuFacts)


def architectures() -> dict[int, Architecture]:
    return gpu_facts().architectures


@cache
def gpu_names() -> dict[str, int]:
    return {name: sm for sm, names in gpu_facts().names.items() for name in names}


def capability(sm: int) -> str:
    """Format an sm number as a compute capability: 61 gives "6.1"."""
    return f"{sm // 10}.{sm % 10}"


@lru_cache(maxsize=4096)
def parse_device(text: str) -> Device:
    """Read 61, 6.1, sm_61 or "GTX 1080 Ti". Raises ValueError rather than guess."""
    name = " ".join(text.split())[:100]
    lowered = name.lower()
    if number := re.fullmatch(r"(?:sm|compute|cc)?[ _-]?([12]?[0-9])\.?([0-9])([af]?)", lowered):
        sm = int(number[1] + number[2])
        if number[3]:
            raise ValueError(f"{name} is a compiler target, not a GPU. Write {sm}.")
        if sm not in architectures() and sm < max(architectures()):
            raise ValueError(f"no GPU is sm_{sm}. The known ones are {', '.join(map(str, architectures()))}.")
        return Device(f"sm_{sm}", sm)
    for other in gpu_facts().others:
        if re.search(other.pattern, lowered):
            return Device(name, None, other.reason)
    return Device(name, _look_up(name))


def sm_of_cut_name(name: str) -> int | None:
    """Return the sm for a name that nvidia-smi truncated, if all models that it could stand for have the same sm."""
    start = " ".join(_words(name))
    sms = {gpu_names()[full] for words, full in _index().items() if " ".join(words).startswith(start)}
    if not sms and re.search(r"\d.* ", start):
        # The cut fell in a word after the model's name, as in "RTX 3070 Lap...".
        whole = " ".join(start.split()[:-1])
        sms = {gpu_names()[full] for words, full in _index().items() if f"{' '.join(words)} ".startswith(f"{whole} ")}
    return sms.pop() if len(sms) == 1 and re.search(r"\d\d", start) else None


def in_arm_machines_only(name: str) -> bool:
    """Whether the name is of a chip found only in Arm machines, though cards for x86-64 share its sm."""
    return bool(re.search(gpu_facts().arm_only, name.lower()))


def _words(name: str) -> tuple[str, ...]:
    spaced = re.sub(r"\b(gtx|rtx|gt)(?=a?\d)|(?<=\d)(?=ti\b|super\b)", r"\1 ", name.lower())
    return tuple(word for word in re.findall("[a-z0-9]+", spaced) if word not in _FILLER)


@cache
def _index() -> dict[tuple[str, ...], str]:
    return {_words(name): name for name in gpu_names()}


def _look_up(name: str) -> int:
    words = _words(name)
    if "..." in name or "…" in name:
        raise ValueError(f"the GPU name {name!r} is cut off. {_ASK}")
    while words:
        if words in map(_words, gpu_facts().ambiguous):
            raise ValueError(f"{name!r} was sold with several chips. {_ASK}")
        if words in _index():
            return gpu_names()[_index()[words]]
        wanted = f" {' '.join(words)} "
        by_sm = {gpu_names()[full]: full for key, full in _index().items() if wanted in f" {' '.join(key)} "}
        if len(by_sm) == 1 and any(len(word) > 1 and not _PACKAGING.fullmatch(word) for word in words):
            return next(iter(by_sm))
        if len(by_sm) > 1:
            choices = " or ".join(f"{full} (sm_{sm})" for sm, full in list(by_sm.items())[:4])
            raise ValueError(f"{name!r} could be {choices}. {_ASK}")
        if not _PACKAGING.fullmatch(words[-1]):
            break
        words = words[:-1]
    short_names = [full.removeprefix("GeForce ") for full in gpu_names()]
    raise ValueError(f"{name!r} is no GPU that we know.{did_you_mean(name, short_names)} {_ASK}")
