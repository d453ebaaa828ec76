"""Resolve a request, layer by layer, keeping what earlier locks chose wherever it still fits."""

from collections.abc import Callable, Sequence

from cudamatrix.errors import FailedError
from cudamatrix.findings import has_error
from cudamatrix.lock.layers import LAYERS
from cudamatrix.lock.model import Lock, Request
from cudamatrix.lock.python_layers import resolve_wheels
from cudamatrix.lock.system_layers import Layers, resolve_conda, resolve_debian
from cudamatrix.rules.packages import judge_packages
from cudamatrix.rules.stack import Stack
from cudamatrix.rules.versions import Version

# Looks up an image's digest in its registry.
DigestOf = Callable[[str], str]


def resolve(request: Request, earlier: Sequence[Lock], digest_of: DigestOf) -> Lock:
    """Make a lock. Pins of the `earlier` locks are kept where they fit, those of the first lock before the others."""
    if same := next((lock for lock in earlier if lock.request == request), None):
        return same
    base = _pin_base(request, earlier, digest_of)
    parts: list[Layers] = [resolve_conda(request, earlier)]
    parts += [resolve_wheels(request, earlier, parts[0]), resolve_debian(request, earlier)]
    layers = {name: tuple(package for part in parts for package in part.get(name, ())) for name in LAYERS}
    lock = Lock(
        version=1,
        platform="linux/amd64",
        request=request,
        base=base,
        layers={name: packages for name, packages in layers.items() if packages},
    )
    chosen = {package.name: package.version for package in lock.packages if package.kind != "deb"}
    findings = list(judge_packages(Stack(Version.parse(request.cuda), ()), chosen))
    if has_error(findings):
        raise FailedError("\n".join(finding.to_text() for finding in findings), findings)
    return lock


def _pin_base(request: Request, earlier: Sequence[Lock], digest_of: DigestOf) -> str | None:
    if request.base is None or "@" in request.base:
        return request.base
    pinned = next((lock.base for lock in earlier if lock.request.base == request.base), None)
    return pinned or f"{request.base}@{digest_of(request.base)}"
