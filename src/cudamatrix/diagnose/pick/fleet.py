"""Many hosts, each from a file of saved nvidia-smi output."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cudamatrix.diagnose.hosts.model import Host
from cudamatrix.diagnose.hosts.smi import parse_smi
from cudamatrix.diagnose.hosts.text import name_of, read_text
from cudamatrix.diagnose.pick.choose import Choice, choose
from cudamatrix.errors import InputError
from cudamatrix.findings import Finding
from cudamatrix.matrix.model import Matrix, Row

MAX_HOSTS = 20_000


@dataclass(frozen=True)
class Node:
    """`error` is why the file gave no answer."""

    path: Path
    choice: Choice
    error: str = ""

    def to_json(self) -> dict[str, Any]:
        return {"file": str(self.path), **self.choice.to_json()} | ({"error": self.error} if self.error else {})


def host_files(paths: Iterable[Path]) -> list[Path]:
    """A folder stands for the files in it, hidden ones aside."""
    files = []
    for path in paths:
        if not path.is_dir():
            files.append(path)
        elif inside := sorted(file for file in path.iterdir() if file.is_file() and not file.name.startswith(".")):
            files += inside
        else:
            raise InputError(f"{path} has no files. Save each machine's nvidia-smi output in it.")
    if len(files) > MAX_HOSTS:
        raise InputError(f"{len(files):,} files are more than the limit of {MAX_HOSTS:,}.")
    return files


def overridden(host: Host, flags: Host) -> Host:
    """What the flags say takes the place of what was read."""
    host = replace(host, gpus=flags.gpus, arm=flags.arm) if flags.gpus else host
    return replace(host, driver=flags.driver, ceiling=None) if flags.driver else host


def survey(matrix: Matrix, files: Iterable[Path], flags: Host) -> list[Node]:
    """One unreadable file does not stop the others."""
    choices: dict[Host, Choice] = {}
    nodes = []
    for path in files:
        host = Host()
        try:
            host = overridden(parse_smi(read_text(path)), flags)
            choices[host] = choices.get(host) or choose(matrix, host)
            nodes.append(Node(path, choices[host]))
        except InputError as error:
            said = str(error) if name_of(path) in str(error) else f"{name_of(path)}: {error}"
            nodes.append(Node(path, Choice(host, [], []), said))
    return nodes


def common_images(nodes: list[Node]) -> list[Row]:
    """The images that fit every host, in the first host's order."""
    everywhere = set.intersection(*({row.id for row in node.choice.images} for node in nodes))
    return [row for row in nodes[0].choice.images if row.id in everywhere]


def placed_findings(nodes: list[Node]) -> list[Finding]:
    return [replace(finding, file=str(node.path)) for node in nodes for finding in node.choice.findings]
