"""Check the packages that a row adds against known problems: wrong CUDA, missing kernels and conflicts."""

import re
from collections.abc import Iterator, Mapping

from packaging.requirements import Requirement

from cudamatrix.findings import Finding
from cudamatrix.rules.facts.packages import package_facts
from cudamatrix.rules.stack import Stack, judge_ptx


def judge_packages(stack: Stack, packages: Mapping[str, str | None]) -> Iterator[Finding]:
    """Yield findings for `packages`, which maps canonical names to versions, or to None if not yet locked."""
    facts = package_facts()
    for name in packages:
        yield from _judge_name(stack, name)
        for refused in facts.refused:
            if re.fullmatch(refused.pattern, name):
                yield Finding(
                    "missing-library", "error", f"{name} {refused.reason}.", remedy=refused.remedy, subject=name
                )
        if (lowest := facts.lowest_sm.get(name)) and stack.arch and min(stack.arch) < lowest:
            message = f"The wheels of {name} have kernels for sm_{lowest} and newer, not for sm_{min(stack.arch)}."
            remedy = "Build it from source for this GPU, with `nvcc: true`. `verify` measures the wheel itself."
            yield Finding("arch-not-built", "warning", message, remedy=remedy, subject=name)
        if name in facts.ptx_at_run_time.packages and stack.drivers:
            yield from judge_ptx(stack.cuda, min(stack.drivers), name)
    for conflict in facts.conflicts:
        first, second = _present(conflict.package, packages), _present(conflict.other, packages)
        if first and second:
            message = f"{first} and {second} exclude each other: {conflict.reason}."
            yield Finding(
                "version-conflict", "error", message, remedy=conflict.remedy, subject=Requirement(conflict.package).name
            )


def _judge_name(stack: Stack, name: str) -> Iterator[Finding]:
    for rule in package_facts().named_for_cuda:
        if match := re.fullmatch(rule.pattern, name):
            parts = tuple(int(part) for part in match.groups() if part)
            if parts != stack.cuda.parts[: len(parts)]:
                message = f"{name} is for CUDA {'.'.join(map(str, parts))}, and the row has CUDA {stack.cuda}."
                remedy = f"Use the package's build for CUDA {stack.cuda.major}."
                yield Finding(rule.cause, "error", message, remedy=remedy, subject=name)
            return


def _present(text: str, packages: Mapping[str, str | None]) -> str | None:
    requirement = Requirement(text)
    if requirement.name not in packages:
        return None
    version = packages[requirement.name]
    if version is None:
        return None if requirement.specifier else requirement.name
    return f"{requirement.name} {version}" if requirement.specifier.contains(version, prereleases=True) else None
