"""Which packages hold each nvcc, and where their files go. nvcc.toml explains the fields."""

from functools import cache

from cudamatrix.rules.facts import Record, Regex, load_facts


class FromWheels(Record):
    tools: tuple[str, ...]
    compiler: tuple[str, ...]
    headers: str


class FromConda(Record):
    specs: tuple[str, ...]
    keep: Regex
    files: tuple[tuple[Regex, str], ...]


class FromDebian(Record):
    release: str
    packages: tuple[str, ...]
    files: tuple[tuple[Regex, str], ...]


class NvccFacts(Record):
    wheels: FromWheels
    conda: FromConda
    debian: FromDebian


@cache
def nvcc_facts() -> NvccFacts:
    return load_facts("nvcc", NvccFacts)
