"""Building cu117-sm61, beside what a user does without us, on the same builder and with all downloads on disk.

The baseline bootstraps the same Debian with Debian's Python and pip, copies the same wheels in and pip-installs them.
The floor is the engine just taking in the finished tree. It needs about 25 GB of disk.
"""

import tempfile
import time
import uuid
from pathlib import Path

import docker
from timing import ROOT, cudamatrix, line

from cudamatrix.files import PACKAGE, cache_folder
from cudamatrix.image.build.context import Contexts
from cudamatrix.image.build.inputs import FixedFiles, Input
from cudamatrix.image.build.stages import split_stages
from cudamatrix.image.engine import Engine, connect
from cudamatrix.image.install.layers import PackageLayer
from cudamatrix.lock.fetch import fetch
from cudamatrix.lock.model import Lock, read_lock
from cudamatrix.lock.sources.debian import read_index
from cudamatrix.lock.sources.debian_solver import Archive

ID = "cu117-sm61"
TAG = "cudamatrix-stage:benchmark"
BASELINE = """
FROM scratch
ADD base.tar install.tar /
RUN ["/bin/sh", "/build/install.sh"]
ADD wheels.tar /
RUN pip install --break-system-packages --no-index --no-deps --no-cache-dir --ignore-installed /build/wheel/*.whl
"""


def baseline(engine: Engine, lock: Lock) -> tuple[float, int]:
    python = Archive(read_index("debian", "main")).closure(["python3-pip"], lock.layers["base"])
    debs = (*lock.layers["base"], *python)
    wheels = tuple(package for package in lock.packages if package.kind == "wheel" and package.name != "pip")
    fetch(lock, [*debs, *wheels])
    # Our own bootstrap, without the part that makes it repeatable.
    script = (PACKAGE / "image/steps/dpkg.sh").read_text().partition("\n# Logs")[0]
    inputs: dict[str, Input] = {
        "base.tar": PackageLayer("base", debs),
        "install.tar": FixedFiles({"/build/install.sh": script.encode()}),
        "wheels.tar": PackageLayer("build", wheels),
    }
    stage = split_stages(BASELINE, inputs)
    started = time.perf_counter()
    with Contexts([stage]) as contexts:
        engine.build(contexts.stream(stage), TAG, len, no_cache=True)
    seconds = time.perf_counter() - started
    size = size_of(TAG)
    engine.remove(TAG)
    return seconds, size


def floor(engine: Engine) -> float:
    with tempfile.NamedTemporaryFile(dir=cache_folder()) as tree:
        tree.writelines(engine.export(f"cudamatrix:{ID}"))
        tree.flush()
        started = time.perf_counter()
        docker.from_env(timeout=3600).api.import_image_from_file(tree.name, *TAG.split(":"))
        seconds = time.perf_counter() - started
    engine.remove(TAG)
    return seconds


def another_arch(engine: Engine) -> tuple[float, int]:
    variant = f"benchmark-{uuid.uuid4().hex[:8]}"
    with tempfile.TemporaryDirectory() as folder:
        row = f"{{cuda: 11.7, torch: 2.0.1, arch: 75, variant: {variant}}}"
        Path(folder, "matrix.yaml").write_text(f"version: 1\nimages: [{row}]\n")
        seconds = cudamatrix("build", "--all", cwd=Path(folder)).seconds
    tag = f"cudamatrix:cu117-sm75-{variant}"
    ours, first = (engine.inspect(name)["RootFS"]["Layers"] for name in (tag, f"cudamatrix:{ID}"))
    history = docker.from_env().api.history(tag)
    new = sum(entry["Size"] for entry in history[: len(set(ours) - set(first))])
    engine.remove(tag)
    return seconds, new


def size_of(tag: str) -> int:
    return sum(entry["Size"] for entry in docker.from_env().api.history(tag))


def main() -> None:
    engine, lock = connect(), read_lock(ROOT / "images" / ID / "lock.json")
    fetch(lock, lock.packages)
    print(f"{engine.name}, {engine.info['Driver']}, {engine.info['NCPU']} cores")
    plain, plain_size = baseline(engine, lock)
    line("baseline", f"{plain:.0f} s, {plain_size / 1e9:.2f} GB")
    ours = cudamatrix("build", ID, "--no-cache")
    line(
        "no layer cached",
        f"{ours.seconds:.0f} s, {ours.seconds / plain:.2f}",
        "at most 0.8",
        ours.seconds <= 0.8 * plain,
    )
    seconds = floor(engine)
    line("the engine's floor", f"{seconds:.0f} s, {seconds / plain:.2f}")
    seconds, new = another_arch(engine)
    line("another arch", f"{seconds:.1f} s, {seconds / plain:.3f}", "at most 0.05", seconds <= 0.05 * plain)
    line("its new layers", f"{new / 1e6:.2f} MB", "under 5 MB", new < 5e6)
    seconds = cudamatrix("build", ID).seconds
    line("nothing changed", f"{seconds:.2f} s", "under 2 s", seconds < 2)
    size = size_of(f"cudamatrix:{ID}")
    line("image size", f"{size / 1e9:.2f} GB", "at most 4.9 GB", size <= 4.9e9)
    line("our peak memory", f"{ours.peak_bytes / 1e6:.0f} MB", "under 300 MB", ours.peak_bytes < 300e6)


if __name__ == "__main__":
    main()
