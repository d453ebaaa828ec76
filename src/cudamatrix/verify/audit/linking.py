"""Findings on what the loader would do: libraries that are missing, mismatched or shadowed."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence

from cudamatrix.findings import Finding, Severity
from cudamatrix.rules.binaries.binary import Binary
from cudamatrix.rules.facts.libraries import belongs, is_plug_in, library_facts, stem
from cudamatrix.verify.audit.loader import EARLIER, SYSTEM, VARIABLE, Link, Loader
from cudamatrix.verify.audit.symbols import Gap, demangle, find_gaps
from cudamatrix.verify.audit.tree import Tree

_ONE_CUDA = "Keep one CUDA: remove the other copy, or take its folder out of LD_LIBRARY_PATH and ld.so.conf."


def judge_linking(tree: Tree, loader: Loader) -> Iterator[Finding]:
    processes = loader.processes()
    for_gpu = {
        binary
        for process in processes
        if any(file.units for file in process.loaded) or any(_is_gpu_library(link.name) for link in process.links)
        for binary in process.loaded
    }
    # How a library was found says more than that it was loaded already, so that link stands for the others.
    links: dict[tuple[Binary, str, Binary | None], Link] = {}
    for link in (link for process in processes for link in process.links):
        if link.how != EARLIER or (link.user, link.name, link.found) not in links:
            links[link.user, link.name, link.found] = link
    ways = {link.found: link.how for link in links.values() if link.how != EARLIER}

    gaps = find_gaps(processes)
    for gap in gaps:
        yield _gap(gap, ways.get(gap.provider, EARLIER), gap.user in for_gpu)
    broken = {(gap.user, gap.provider) for gap in gaps}
    yield from _missing(tree, loader, list(links.values()), for_gpu)
    yield from _mixed(tree, loader, [link for link in links.values() if (link.user, link.found) not in broken])
    yield from _driver_inside(tree, loader, links.values())


def _is_gpu_library(name: str) -> bool:
    return any(belongs(name, group) for group in ("cuda", "torch", "driver"))


def _gap(gap: Gap, how: str, for_gpu: bool) -> Finding:
    path, count = gap.user.path, len(gap.symbols)
    lacks = f"{count} symbol{'s' * (count > 1)}" if count else f"version {', '.join(gap.versions[:3])}"
    names = [f"undefined symbol: {name}" for name in gap.symbols[:5]]
    if belongs(gap.provider.soname, "torch"):
        folder = posixpath.dirname(gap.provider.path)
        message = f"{gap.user.name} was built for another torch: it needs {lacks} that the one in {folder} lacks."
        evidence = "\n".join(f"{demangle(name)}\n  ({name})" for name in gap.symbols[:3])
        remedy = (
            "Rebuild it against this torch (pip install --no-build-isolation), or install the torch it was built for."
        )
        return Finding("torch-abi", "error", message, evidence, remedy, file=path)
    message = f"{gap.user.name} needs {lacks} that {gap.provider.path} lacks."
    evidence = "\n".join([*names, f"The loader takes that file through {how}."])
    if belongs(gap.provider.soname, "cuda"):
        remedy = (
            f"Install {stem(gap.provider.soname)} from the release that {gap.user.name} was built with. {_ONE_CUDA}"
        )
        return Finding("mixed-libraries", "error", message, evidence, remedy, file=path)
    remedy = f"Install a newer {gap.provider.soname}, or rebuild {gap.user.name} against this one."
    return Finding("version-conflict", "error" if for_gpu else "warning", message, evidence, remedy, file=path)


def _missing(tree: Tree, loader: Loader, links: Sequence[Link], for_gpu: set[Binary]) -> Iterator[Finding]:
    names: dict[Binary, list[str]] = {}
    by_wheel: dict[str, set[str]] = {}
    for link in links:
        if link.found is None and not belongs(link.name, "driver") and not is_plug_in(link.user.path):
            if (site := loader.site_of(link.user)) and site in tree.wheels:
                by_wheel.setdefault(site, set()).add(link.name)
            else:
                names.setdefault(link.user, []).append(link.name)
    for wheel, outside in by_wheel.items():
        message = f"The wheel needs {', '.join(sorted(outside)[:40])}, which neither it nor this host has."
        remedy = "Its requirements may bring them. Audit the installed environment to be sure."
        yield Finding("missing-library", "warning", message, remedy=remedy, file=wheel)
    for user, lacking in names.items():
        # A loose file is expected to get CUDA and torch from wherever it will be installed.
        is_installed = tree.is_image or loader.site_of(user)
        is_error = user in for_gpu if is_installed else not all(map(_is_gpu_library, lacking))
        where = "in the image" if tree.is_image else "on this host"
        message = f"{user.name} needs {', '.join(lacking[:12])}, which the loader would not find {where}."
        evidence = "".join(f"{copy.path} is on no search path." for copy in loader.named(lacking[0])[:1])
        remedy = "Install the package that has it, or list its folder in /etc/ld.so.conf.d."
        yield Finding("missing-library", "error" if is_error else "warning", message, evidence, remedy, file=user.path)


def _mixed(tree: Tree, loader: Loader, links: Sequence[Link]) -> Iterator[Finding]:
    """Mixes in which every symbol is there. They load, and go wrong later or never."""
    shadows = set()
    for link in sorted(links, key=lambda link: link.how == EARLIER):
        if not link.found or not belongs(link.name, "cuda"):
            continue
        own = loader.own_copy(link.user, link.name)
        if own and not same_build(own, link.found):
            if (own, link.found) not in shadows:
                shadows.add((own, link.found))
                message = f"{link.found.path} shadows {own.path}, which is another build."
                evidence = f"{link.user.name} gets it through {link.how}."
                # A package may open its copy by path first, so only a setting that overrides it is sure to do harm.
                overrides = link.how == VARIABLE or (link.how == SYSTEM and tree.is_image)
                severity: Severity = "error" if overrides else "warning"
                yield Finding("mixed-libraries", severity, message, evidence, _ONE_CUDA, file=link.found.path)
        elif _released_together(link.user, link.found) and _look_apart(link.user, link.found):
            message = f"{link.user.name} would load {link.found.path}, which was not installed with it."
            evidence = f"It is found through {link.how}. No symbol is missing, but the two are released as a pair."
            yield Finding("mixed-libraries", "warning", message, evidence, _ONE_CUDA, file=link.user.path)


def same_build(first: Binary, second: Binary) -> bool:
    return bool(first.dynamic and second.dynamic and first.dynamic.fingerprint == second.dynamic.fingerprint)


def _released_together(user: Binary, used: Binary) -> bool:
    return any(
        re.fullmatch(pair.user, stem(user.soname)) and re.fullmatch(pair.used, stem(used.soname))
        for pair in library_facts().released_together
    )


def _look_apart(first: Binary, second: Binary) -> bool:
    """By the full version in both names, as in libcublas.so.11.4.1.1043; else by their folders."""
    versions = [binary.name.partition(".so.")[2] for binary in (first, second)]
    if all("." in version for version in versions):
        return versions[0] != versions[1]
    return posixpath.dirname(first.path) != posixpath.dirname(second.path)


def _driver_inside(tree: Tree, loader: Loader, links: Iterable[Link]) -> Iterator[Finding]:
    name = "libcuda.so.1"
    for found in dict.fromkeys([loader.on_system_path(name), *(link.found for link in links if link.name == name)]):
        if found and (tree.is_image or _is_not_the_hosts(tree, loader, found)):
            message = f"The loader would take {found.path} in place of the host's driver."
            evidence = "A stub gives error 34. A real one can give 803 with another driver, and 804 on a GeForce."
            remedy = "Remove it, or take its folder off the search path: the host supplies libcuda."
            yield Finding("compat-unsupported", "error", message, evidence, remedy, file=found.path)


def _is_not_the_hosts(tree: Tree, loader: Loader, driver: Binary) -> bool:
    return driver.path in tree.binaries and driver is not loader.in_system_folders(driver.soname)
