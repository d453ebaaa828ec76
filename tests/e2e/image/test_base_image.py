"""`base:` with an image from a real registry."""

import zipfile

import pytest

from cudamatrix.image.build.context import Contexts
from cudamatrix.image.build.inputs import FixedFiles
from cudamatrix.image.build.plan import Plan
from cudamatrix.image.build.stages import split_stages
from cudamatrix.lock.fetch import fetch
from cudamatrix.lock.model import read_lock
from cudamatrix.lock.sources.download import cached_path
from cudamatrix.lock.store import LockStore
from cudamatrix.matrix.load import load_matrix
from support import ROOT
from support.registries import PASSWORD, USER, logged_in, registry


def another_cuda():
    lock = read_lock(ROOT / "images/cu126-sm61/lock.json")
    runtime = lock.find("nvidia-cuda-runtime-cu12")
    fetch(lock, [runtime])
    with zipfile.ZipFile(cached_path(runtime.sha256)) as wheel:
        library = wheel.read("nvidia/cuda_runtime/lib/libcudart.so.12")
    folder = "/usr/local/cuda-12.6/lib64"
    return FixedFiles({f"{folder}/libcudart.so.12": library, "/etc/ld.so.conf.d/cuda.conf": f"{folder}\n".encode()})


@pytest.mark.slow
def test_a_base_is_pinned_pulled_and_audited(engine, small, project, tmp_path):
    matrix = load_matrix(small.folder / "matrix.yaml")
    debian = Plan.of(matrix, matrix.rows[0], LockStore(matrix).current(matrix.rows[0])).stages[1]
    theirs = split_stages(
        f"FROM {debian.tag}\nADD cuda.tar /\nENV PATH=/theirs:/usr/sbin:/usr/bin\nUSER 1000",
        {"cuda.tar": another_cuda()},
    )
    (tmp_path / "registry").mkdir()
    with registry(tmp_path / "registry") as host, Contexts([theirs]) as contexts:
        name, login = f"{host}/their/base:1", logged_in(tmp_path / "docker", host)
        engine.build(contexts.stream(theirs), name, len, no_cache=False)
        engine.push(name, {"username": USER, "password": PASSWORD}, lambda *_: None)
        (pinned,) = engine.inspect(name)["RepoDigests"]
        engine.remove(name)
        project.write(base=name)
        project.cli("build", project.id, env=login, status=0)

    dockerfile = (project.folder / "images" / project.id / "Dockerfile").read_text()
    assert f"FROM {name}@{pinned.partition('@')[2]} AS base" in dockerfile
    assert "/theirs" in project.run("echo $PATH")
    (report,) = project.cli("verify", project.id, "--json", status=0).json["images"]
    assert [(found["cause"], found["severity"]) for found in report["findings"]] == [("mixed-libraries", "warning")]
    assert "cuda-12.6" in str(report["findings"])
    # A second CUDA is only a warning, so its check passes and carries the text.
    checks = {check["name"]: check for check in report["checks"]}
    static = {name: check["status"] for name, check in checks.items() if check["level"] == "static"}
    assert (static.pop("debian-packages-agree"), set(static.values())) == ("not-run", {"passed"})
    assert "CUDA is there twice" in checks["audit-libraries"]["detail"]
