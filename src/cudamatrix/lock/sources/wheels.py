"""Python package indexes, through uv, which knows their URLs and the user's settings for them."""

import json
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from packaging import tags
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename
from uv import find_uv_bin

from cudamatrix.errors import FailedError, HostError
from cudamatrix.files import resolver_cache
from cudamatrix.lock.sources.package import Package
from cudamatrix.logins import without_secrets
from cudamatrix.rules.versions import Version

_GLIBC_MINOR = 36
_TORCH_FAMILY = ("torch", "torchaudio", "torchvision")
_UNREACHABLE = re.compile("failed to fetch|error sending request|dns error|network connectivity is disabled", re.I)


@dataclass(frozen=True)
class Index:
    """Resolves for an image's Python. With `torch_cuda`, torch comes from PyTorch's index for that CUDA."""

    python: Version
    torch_cuda: Version | None = None

    def resolve(
        self,
        requirements: Sequence[str],
        *,
        constraints: Sequence[str] = (),
        prefer: Iterable[Package] = (),
        sdists: Sequence[str] = (),
    ) -> list[Package]:
        """Pin the requirements and all they need. Only the packages named in `sdists` may run code on this host."""
        pins = [f"{package.name}=={package.version}" for package in prefer]
        options = [f"--no-binary={name}" for name in sdists]
        with tempfile.TemporaryDirectory(prefix="cudamatrix-") as folder:
            # uv keeps the versions that it finds in its output file, unless they conflict.
            output = Path(folder, "pins.txt")
            output.write_text("\n".join(pins), encoding="utf-8")
            self._compile(requirements, constraints, [*options, "-o", str(output), "--no-annotate"])
            chosen = output.read_text(encoding="utf-8").splitlines()
        return [self._pin(entry, sdists) for entry in self.listing(chosen, sdists)]

    def urls(self, packages: Sequence[Package]) -> dict[Package, list[str]]:
        """Where the configured indexes have these very files."""
        pins = [f"{package.name}=={package.version}" for package in packages]
        listed = self.listing(pins, [package.name for package in packages if package.kind == "sdist"])
        urls = {_filename(file): _url(file) for entry in listed for file in _files_of(entry)}
        if missing := [package.filename for package in packages if package.filename not in urls]:
            raise HostError(f"The configured index lacks {', '.join(missing)}. Use another mirror, or lock again.")
        return {package: [urls[package.filename]] for package in packages}

    def _pin(self, entry: dict[str, Any], sdists: Sequence[str]) -> Package:
        file = entry["sdist"] if entry["name"] in sdists else self._best_wheel(entry)
        if "sha256" not in file.get("hashes", {}):
            raise FailedError(f"The index gives no SHA-256 for {_filename(file)}, so it cannot be pinned.")
        return Package(
            source="pytorch" if self.torch_cuda and entry["name"] in _TORCH_FAMILY else "pypi",
            name=entry["name"],
            version=entry["version"],
            path=_filename(file),
            sha256=file["hashes"]["sha256"],
            size=file.get("size"),
        )

    def listing(self, pins: Sequence[str], sdists: Sequence[str]) -> list[dict[str, Any]]:
        """The files of these requirements alone, whatever they need, as entries of a pylock.toml."""
        options = ["--no-deps", "--format=pylock.toml", *(f"--no-binary={name}" for name in sdists)]
        return list(tomllib.loads(self._compile(pins, (), options)).get("packages", []))

    def _best_wheel(self, entry: dict[str, Any]) -> dict[str, Any]:
        platforms = [f"manylinux_2_{minor}_x86_64" for minor in range(_GLIBC_MINOR, 4, -1)]
        platforms += ["manylinux2014_x86_64", "manylinux2010_x86_64", "manylinux1_x86_64", "linux_x86_64"]
        python = self.python.parts[:2]
        name = f"cp{python[0]}{python[1]}"
        abi = name + ("m" if python < (3, 8) else "")
        wheels = sorted(entry.get("wheels", []), key=lambda w: parse_wheel_filename(_filename(w))[2], reverse=True)
        by_tag = {tag: wheel for wheel in reversed(wheels) for tag in parse_wheel_filename(_filename(wheel))[3]}
        for tag in (*tags.cpython_tags(python, [abi], platforms), *tags.compatible_tags(python, name, platforms)):
            if tag in by_tag:
                return dict(by_tag[tag])
        raise FailedError(f"{entry['name']} {entry['version']} has no wheel for Python {self.python} on linux/amd64.")

    def _compile(self, requirements: Sequence[str], constraints: Sequence[str], options: Sequence[str]) -> str:
        with tempfile.TemporaryDirectory(prefix="cudamatrix-") as folder:
            project, limits = Path(folder, "pyproject.toml"), Path(folder, "constraints.txt")
            project.write_text(self._project(requirements), encoding="utf-8")
            limits.write_text("\n".join(constraints), encoding="utf-8")
            command = [
                *(find_uv_bin(), "pip", "compile", str(project), f"--constraints={limits}", "--quiet", "--no-header"),
                *(f"--python={sys.executable}", f"--python-version={self.python}", "--only-binary=:all:"),
                f"--python-platform=x86_64-manylinux_2_{_GLIBC_MINOR}",
                *options,
            ]
            if self.torch_cuda and not os.environ.get("CUDAMATRIX_TORCH_MIRROR"):
                command.append(f"--torch-backend={self._backend()}")
            result = subprocess.run(command, capture_output=True, encoding="utf-8", env=_environment(), check=False)
        if result.returncode == 0:
            return result.stdout
        said = without_secrets(result.stderr.strip())[-3000:]
        if _UNREACHABLE.search(said):
            mirror = "CUDAMATRIX_TORCH_MIRROR or UV_DEFAULT_INDEX" if self.torch_cuda else "UV_DEFAULT_INDEX"
            raise HostError(f"Cannot reach a Python package index. Check the network, or set {mirror}.\n{said}")
        if "no usable wheels" in said:
            said += "\nTo build such a package from source in the image, name it under `sdist:`."
        raise FailedError(f"The row's Python packages cannot be installed together [version-conflict].\n{said}")

    def _project(self, requirements: Sequence[str]) -> str:
        """A pyproject.toml, since only that lets one index serve torch and no other package."""
        text = f'[project]\nname = "the-row"\nversion = "0"\ndependencies = {json.dumps(list(requirements))}\n'
        if self.torch_cuda and (mirror := os.environ.get("CUDAMATRIX_TORCH_MIRROR")):
            names = {canonicalize_name(Requirement(text).name) for text in requirements}
            url = json.dumps(f"{mirror.rstrip('/')}/{self._backend()}")
            text += f'[[tool.uv.index]]\nname = "pytorch"\nurl = {url}\nexplicit = true\n[tool.uv.sources]\n'
            text += "".join(f'{name} = {{ index = "pytorch" }}\n' for name in _TORCH_FAMILY if name in names)
        return text

    def _backend(self) -> str:
        return f"cu{str(self.torch_cuda).replace('.', '')}"


def _environment() -> dict[str, str]:
    defaults = {"UV_CACHE_DIR": str(resolver_cache() / "uv"), "UV_HTTP_TIMEOUT": "180"}
    if "PIP_INDEX_URL" in os.environ and "UV_INDEX_URL" not in os.environ:
        defaults["UV_DEFAULT_INDEX"] = os.environ["PIP_INDEX_URL"]
    inherited = {name: value for name, value in os.environ.items() if name != "UV_TORCH_BACKEND"}
    return defaults | inherited | {"UV_PYTHON_DOWNLOADS": "never", "NO_COLOR": "1"}


def _files_of(entry: dict[str, Any]) -> list[dict[str, Any]]:
    return [*entry.get("wheels", []), *([entry["sdist"]] if "sdist" in entry else [])]


def _filename(file: dict[str, Any]) -> str:
    return str(file.get("name") or unquote(urlsplit(_url(file)).path.rpartition("/")[2]))


def _url(file: dict[str, Any]) -> str:
    """The file's URL, with the login that uv leaves out, if an index on that host is configured with one."""
    if not file.get("url", "").startswith("http"):
        raise FailedError(f"uv chose the local file {file.get('path') or file.get('url')}. A lock needs an index.")
    url = urlsplit(file["url"])
    for name, value in _environment().items():
        if re.fullmatch(r"UV_(DEFAULT_INDEX|INDEX|(EXTRA_)?INDEX_URL)|CUDAMATRIX_TORCH_MIRROR", name):
            for scheme, login, host in re.findall(r"(https?)://([^/\s]+)@([^/\s]+)", value):
                if (scheme, host) == (url.scheme, url.netloc):
                    return str(url._replace(netloc=f"{login}@{host}").geturl())
    return str(url.geturl())
