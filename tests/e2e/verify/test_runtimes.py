"""`verify` and `run` under the real runtimes, also where the GPU does not reach the container."""

import filecmp
import os
import shlex
import shutil
import signal
import subprocess
import sys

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
def test_sigterm_stops_a_program_under_podman(elsewhere, podman):
    waits = ["python", "-uc", "import time; print('started'); time.sleep(30)"]
    command = [sys.executable, "-m", "cudamatrix", "run", "--runtime", "podman", "--", *waits]
    with subprocess.Popen(
        command,
        cwd=elsewhere.folder,
        env=os.environ | podman,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
    ) as running:
        assert running.stdout.readline() == b"started\n"
        running.send_signal(signal.SIGTERM)
        assert running.wait(60) == 128 + signal.SIGTERM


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
def test_a_kept_sif_is_not_converted_again(small, sif, tmp_path):
    shutil.copytree(small.folder, tmp_path, dirs_exist_ok=True)
    short_id = small.image_id.removeprefix("sha256:")[:12]
    kept = tmp_path / ".cudamatrix" / small.id / f"image-{short_id}.sif"
    kept.parent.mkdir(parents=True, exist_ok=True)
    kept.unlink(missing_ok=True)
    kept.symlink_to(sif)

    printed = cli("run", "--runtime", "apptainer", "--print", "--json", cwd=tmp_path, status=0)
    assert printed.json["command"][-2:] == [str(kept), "bash"]

    exported = cli("export", "--json", cwd=tmp_path, status=0).json
    copy = tmp_path / exported["file"]
    assert filecmp.cmp(copy, sif, shallow=False)
    assert os.access(copy, os.X_OK)
    subprocess.run([*shlex.split(exported["commands"][-1]), "true"], check=True)
    copy.unlink()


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
    listed = cli_process(*as_shipped, cwd=elsewhere.folder, env=with_driver, status=0)
    assert listed.out == ".kernels\n"
    refused = cli_process(*as_shipped, cwd=elsewhere.folder, env=bare | with_gpu, status=3)
    assert "[gpu-not-passed]" in refused.err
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
