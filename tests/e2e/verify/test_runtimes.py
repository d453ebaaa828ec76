"""`verify` and `run` under the real runtimes, also where the GPU does not reach the container."""

import os
import shutil
import subprocess

import pytest

from cudamatrix.image.layers.store import path_of
from support import cli, cli_process, require_tool
from support.hosts import host_with

pytestmark = pytest.mark.skipif(
    bool(shutil.which("nvidia-smi")), reason="these show what happens without a GPU"
)


@pytest.fixture
def with_gpu(tmp_path):
    """nvidia-smi shows a GPU, which no runtime can pass in."""
    return {"PATH": host_with(tmp_path, "NVIDIA GeForce GTX 1080 Ti, 6.1, 535.104.05")["PATH"]}


@pytest.fixture(scope="module")
def podman(tmp_path_factory):
    """The variables of a Podman with a store of its own."""
    program, folder = require_tool("podman"), tmp_path_factory.mktemp("pm")
    (folder / "storage").write_text(
        f'[storage]\ndriver="overlay"\ngraphroot="{folder}/g"\nrunroot="{folder}/r"\n'
    )
    (folder / "settings").write_text(
        '[containers]\ndefault_ulimits=["nofile=1024:1024", "nproc=4096:4096"]\n'
        f'[engine]\ncgroup_manager="cgroupfs"\nevents_logger="none"\ntmp_dir="{folder}/t"\n'
    )
    env = {
        "CONTAINERS_STORAGE_CONF": str(folder / "storage"),
        "CONTAINERS_CONF": str(folder / "settings"),
    }
    yield env
    left = subprocess.run(
        [program, "ps", "--all", "--quiet"], env=os.environ | env, capture_output=True, check=True
    )
    subprocess.run(
        [program, "rmi", "--all", "--force"], env=os.environ | env, capture_output=True, check=True
    )
    subprocess.run(["umount", folder / "g/overlay"], capture_output=True, check=False)
    assert left.stdout == b""


def not_passed(report):
    (check,) = (check for check in report["checks"] if check["status"] == "failed")
    assert (check["name"], check["cause"], report["status"]) == (
        "gpu-passed",
        "gpu-not-passed",
        "failed",
    )
    return check["detail"]


def test_a_gpu_that_docker_does_not_pass_is_an_error(elsewhere, with_gpu):
    require_tool("docker")
    assert "could not select device driver" in not_passed(elsewhere.verify(env=with_gpu, status=1))
    assert 'name="gpu-passed"><failure' in elsewhere.report.with_name("junit.xml").read_text()
    assert (
        "[gpu-not-passed]"
        in cli("run", elsewhere.id, cwd=elsewhere.folder, env=with_gpu, status=3).err
    )
    cli_process(
        "run", elsewhere.id, "--no-gpu", "--", "true", cwd=elsewhere.folder, env=with_gpu, status=0
    )


@pytest.mark.slow
def test_podman(elsewhere, podman, with_gpu, same_as_docker):
    report = elsewhere.verify("--runtime", "podman", "--no-gpu", env=podman | with_gpu)
    same_as_docker(report)
    assert report["runtime"] == "podman"
    detail = not_passed(elsewhere.verify("--runtime", "podman", env=podman | with_gpu, status=1))
    assert "nvidia.com/gpu=all" in detail
    assert "nvidia-ctk cdi generate" in detail

    arguments = [
        "run",
        elsewhere.id,
        "--runtime",
        "podman",
        "--",
        "sh",
        "-c",
        "cat matrix.yaml; exit 7",
    ]
    assert "images:" in cli_process(*arguments, cwd=elsewhere.folder, env=podman, status=7).out
    assert (
        "[gpu-not-passed]"
        in cli_process(*arguments, cwd=elsewhere.folder, env=podman | with_gpu, status=3).err
    )


@pytest.mark.slow
def test_podman_takes_a_service_with_a_health_check(small, podman, tmp_path):
    shutil.copytree(small.folder, tmp_path, dirs_exist_ok=True)
    service = "cmd: [sleep, '99'], healthcheck: {command: ['true']}, variant: healthy"
    matrix = tmp_path / "matrix.yaml"
    matrix.write_text(matrix.read_text().replace("variant: test", service))
    cli("build", cwd=tmp_path, status=0)

    def verify():
        arguments = ("--verbose", "verify", "--runtime", "podman", "--json")
        return cli_process(*arguments, cwd=tmp_path, env=podman, status=0)

    first = verify()
    (report,) = first.json["images"]
    assert {check["name"]: check["status"] for check in report["checks"]}["service"] == "passed"
    assert "engine: save" not in first.err

    # As after `prune`, or after a pull by Podman itself.
    path_of(report["image_id"], "config").unlink()
    again = verify()
    assert again.json["images"][0]["image_id"] == report["image_id"]
    assert again.err.count("engine: save") == 1


@pytest.mark.slow
def test_apptainer_on_a_host_with_only_the_sif(elsewhere, sif, tmp_path, with_gpu, same_as_docker):
    bare, runtime = elsewhere.bare(tmp_path), ("--runtime", "apptainer")
    assert "cudamatrix export" in elsewhere.verify(*runtime, env=bare, status=1)["error"]
    (elsewhere.folder / sif.name).symlink_to(sif)
    same_as_docker(elsewhere.verify(*runtime, env=bare))
    assert "ldconfig" in not_passed(elsewhere.verify(*runtime, env=bare | with_gpu, status=1))

    arguments = ["run", elsewhere.id, "--", "sh", "-c", "cat matrix.yaml; exit 7"]
    assert "images:" in cli_process(*arguments, cwd=elsewhere.folder, env=bare, status=7).out
    assert (
        "[gpu-not-passed]"
        in cli_process(*arguments, cwd=elsewhere.folder, env=bare | with_gpu, status=3).err
    )

    # Any library under the driver's name shows that the program starts once the driver arrives.
    driver = tmp_path / "libcuda.so.1"
    subprocess.run([require_tool("c++"), "-shared", "-xc", os.devnull, "-o", driver], check=True)
    with_driver = bare | with_gpu | {"APPTAINER_CONTAINLIBS": str(driver)}
    assert "images:" in cli_process(*arguments, cwd=elsewhere.folder, env=with_driver, status=7).out

    as_shipped = [
        "run",
        elsewhere.id,
        "--no-mount",
        "--",
        "sh",
        "-c",
        "mkdir ~/.kernels && ls -A ~",
    ]
    assert cli_process(*as_shipped, cwd=elsewhere.folder, env=bare, status=0).out == ".kernels\n"
    assert "takes an image's id" in cli("run", sif.name, cwd=elsewhere.folder, status=2).err

    value = 'pa$sw0rd `id -u`, "q"'
    printenv = ["run", elsewhere.id, "-e", f"Q={value}", "--", "printenv", "Q"]
    assert cli_process(*printenv, cwd=elsewhere.folder, env=bare, status=0).out == f"{value}\n"

    # As an earlier run with a registry leaves it.
    kept = elsewhere.report.with_name("image-0123456789ab.sif")
    (elsewhere.folder / sif.name).rename(kept)
    same_as_docker(elsewhere.verify(*runtime, env=bare))
    assert '"gpu-passed"' in elsewhere.report.with_name("previous-report.json").read_text()
    kept.rename(elsewhere.folder / sif.name)

    matrix = elsewhere.folder / "matrix.yaml"
    (elsewhere.folder / "other.yaml").write_text(
        matrix.read_text().replace("variant", "env: {A: b}, variant")
    )
    assert (
        "other inputs"
        in elsewhere.verify(*runtime, "--matrix", "other.yaml", env=bare, status=1)["error"]
    )
