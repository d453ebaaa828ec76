"""The closure of a set of Debian packages. A stable release is consistent, so no backtracking is needed."""

import operator
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import Any

from debian.deb822 import PkgRelation
from debian.debian_support import Version

from cudamatrix.errors import FailedError, did_you_mean
from cudamatrix.lock.sources.debian import Entry
from cudamatrix.lock.sources.package import Package

_COMPARISONS = {"<<": operator.lt, "<=": operator.le, "=": operator.eq, ">=": operator.ge, ">>": operator.gt}


class Archive:
    def __init__(self, entries: Iterable[Entry]) -> None:
        self.entries: dict[str, Entry] = {}
        for entry in entries:
            other = self.entries.get(entry.fields["Package"])
            if other is None or Version(entry.fields["Version"]) > Version(other.fields["Version"]):
                self.entries[entry.fields["Package"]] = entry
        self.providers: dict[str, list[str]] = defaultdict(list)
        for name, entry in sorted(self.entries.items()):
            for provided in filter(None, entry.fields.get("Provides", "").split(",")):
                self.providers[provided.split()[0]].append(name)

    def essential(self) -> list[str]:
        return sorted(name for name, entry in self.entries.items() if entry.fields.get("Essential") == "yes")

    def closure(self, wanted: Sequence[str], installed: Iterable[Package] = ()) -> list[Package]:
        """What must be added to `installed`, upgrades included, so that `wanted` and all they need are there."""
        versions = {package.name: package.version for package in installed}
        added: dict[str, Entry] = {}
        queue: deque[tuple[str, list[Any]]] = deque(("the row", [{"name": name}]) for name in wanted)
        while queue:
            needer, alternatives = queue.popleft()
            if any(self._met(option, versions) for option in alternatives):
                continue
            name = self._choose(needer, alternatives)
            added[name] = entry = self.entries[name]
            versions[name] = entry.fields["Version"]
            for field in ("Pre-Depends", "Depends"):
                if field in entry.fields:
                    queue += [(name, group) for group in PkgRelation.parse_relations(entry.fields[field])]
        return [added[name].pin() for name in sorted(added)]

    def _met(self, option: Any, versions: dict[str, str]) -> bool:
        if option["name"] in versions:
            return _allows(option, versions[option["name"]])
        return any(provider in versions for provider in self.providers.get(option["name"], ()))

    def _choose(self, needer: str, alternatives: list[Any]) -> str:
        for option in alternatives:
            entry = self.entries.get(option["name"])
            if entry and _allows(option, entry.fields["Version"]):
                return str(option["name"])
            if not entry and option["name"] in self.providers:
                return self.providers[option["name"]][0]
        name = alternatives[0]["name"]
        hint = did_you_mean(name, (known for known in self.entries if known[:2] == name[:2]))
        raise FailedError(f"Debian 12's main component has no {name} that fits, and {needer} needs it.{hint}")


def _allows(option: Any, version: str) -> bool:
    if not option.get("version"):
        return True
    relation, bound = option["version"]
    return bool(_COMPARISONS[relation](Version(version), Version(bound)))
