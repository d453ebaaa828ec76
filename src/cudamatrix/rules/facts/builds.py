"""The environment of source builds. builds.toml explains the fields."""

from functools import cache

from cudamatrix.rules.facts import Record, load_facts


class Archs(Record):
    variables: tuple[str, ...]


class Memory(Record):
    c: int
    cuda: int
    packages: dict[str, int]


class BuildFacts(Record):
    version: tuple[str, ...]
    jobs: tuple[str, ...]
    always: dict[str, str]
    cuda: dict[str, str]
    archs: Archs
    memory: Memory


@cache
def build_facts() -> BuildFacts:
    return load_facts("builds", BuildFacts)
