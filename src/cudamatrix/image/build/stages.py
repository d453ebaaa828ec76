"""Split a Dockerfile into stages, each named by a digest of everything that it depends on.

The classic builder uploads the whole context before it checks its cache. So we give it one stage at a time, with only
that stage's files, and skip every stage whose tag the engine already has.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import sha256

from cudamatrix.errors import InputError
from cudamatrix.image.build.inputs import Input, digest_of
from cudamatrix.image.install.layers import PackageLayer

STAGE_REPOSITORY = "cudamatrix-stage"
_MAKES_A_LAYER = ("ADD", "COPY", "RUN")
_LITERAL = r'(\w+)="((?:[^\\"$]|\\[\\"$])*)"'


@dataclass(frozen=True, eq=False)
class Stage:
    """One stage of a Dockerfile.

    `key` is the digest of its inputs. `variables` come from the Dockerfile's closing ENV lines, and go into the image's
    config without a build step.
    """

    name: str
    key: str
    instructions: tuple[str, ...]
    files: Mapping[str, Input]
    needs: tuple["Stage", ...]
    parent: "Stage | None"
    origin: str
    variables: dict[str, str]

    @property
    def tag(self) -> str:
        return f"{STAGE_REPOSITORY}:{self.name}-{self.key[:24]}"

    @property
    def layer_names(self) -> list[str]:
        """The stage that made each layer of this stage's image, bottom first. An outside base's are not named."""
        own = [self.name for line in self.instructions if _keyword(line) in _MAKES_A_LAYER]
        return [*(self.parent.layer_names if self.parent else []), *own]

    @property
    def packed_size(self) -> int:
        """The download size of the packages that the stage installs in full."""
        whole = [file for file in self.files.values() if type(file) is PackageLayer]
        return sum(package.size or 0 for file in whole for package in file.packages)

    def dockerfile(self) -> str:
        """Return a Dockerfile for only this stage, which starts from the tags of the stages that it needs."""
        sources = [
            f"FROM {stage.tag} AS {stage.name}"
            for stage in self.needs
            if stage is not self.parent or self.copies(stage)
        ]
        start = self.parent.tag if self.parent else self.origin
        return "\n".join([*sources, f"FROM {start}", *self.instructions, ""])

    def copies(self, stage: "Stage") -> bool:
        return any(_copied_stage(line) == stage.name for line in self.instructions)


def split_stages(dockerfile: str, inputs: Mapping[str, Input]) -> Stage:
    """Parse a Dockerfile and return its last stage. The others are reached through `needs`."""
    groups: list[list[str]] = []
    for line in _instructions(dockerfile):
        if _keyword(line) == "FROM":
            groups.append([line])
        elif groups:
            groups[-1].append(line)
        else:
            raise InputError(f"The Dockerfile must start with FROM, not with {line[:60]!r}. Check your templates.")
    if not groups:
        raise InputError("The Dockerfile is empty. Check your templates.")

    stages: dict[str, Stage] = {}
    for number, (start, *instructions) in enumerate(groups):
        match = re.fullmatch(r"FROM\s+(\S+)(?:\s+AS\s+([\w.-]{1,60}))?", start, re.IGNORECASE)
        if match is None:
            raise InputError(f"Cannot follow {start!r}: write FROM IMAGE AS NAME. Check your templates.")
        name, parent = (match[2] or f"stage{number}").lower(), stages.get(match[1].lower())
        variables = take_closing_variables(instructions) if number == len(groups) - 1 else {}
        copied = [stages.get(source) for line in instructions if (source := _copied_stage(line))]
        needs = tuple(dict.fromkeys(filter(None, [parent, *copied])))
        files = {source: _input(source, inputs) for line in instructions for source in _sources(line)}
        basis = [match[1], [stage.key for stage in needs], instructions, [digest_of(file) for file in files.values()]]
        key = sha256(json.dumps(basis).encode()).hexdigest()
        stages[name] = last = Stage(name, key, tuple(instructions), files, needs, parent, match[1], variables)
    return last


def take_closing_variables(instructions: list[str]) -> dict[str, str]:
    """Remove the trailing ENV lines from `instructions`, and return their variables.

    This saves a build step: without a native diff in the storage driver, even ENV makes the engine scan the image.
    """
    variables: dict[str, str] = {}
    while len(instructions) > 1 and re.fullmatch(rf"ENV(\s+{_LITERAL})+", instructions[-1]):
        pairs = re.findall(_LITERAL, instructions.pop())
        variables = {name: re.sub(r"\\(.)", r"\1", value) for name, value in pairs} | variables
    return variables


def _instructions(dockerfile: str) -> list[str]:
    lines = [line for line in dockerfile.split("\n") if line.strip() and not line.lstrip().startswith("#")]
    return [line.strip() for line in re.sub(r"\\[ \t]*\n", "", "\n".join(lines)).split("\n") if line]


def _keyword(line: str) -> str:
    return line.split()[0].upper()


def _copied_stage(line: str) -> str | None:
    match = re.match(r"COPY\s+(?:--\S+\s+)*?--from=(\S+)", line, re.IGNORECASE)
    return match[1].lower() if match else None


def _sources(line: str) -> list[str]:
    if _keyword(line) not in ("ADD", "COPY") or _copied_stage(line):
        return []
    return [word.strip('[",') for word in line.split()[1:-1] if not word.startswith("--")]


def _input(name: str, inputs: Mapping[str, Input]) -> Input:
    if name not in inputs:
        raise InputError(f"The Dockerfile adds {name}, which no build has. Your own files go under the row's `copy:`.")
    return inputs[name]
