"""Real builds in a real engine, on top of the small image."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from cudamatrix.errors import HostError
from cudamatrix.image import disk
from cudamatrix.image.builder import Builder
from cudamatrix.image.layers.store import layers_folder
from cudamatrix.image.plan import Plan
from cudamatrix.image.pruning import removable
from cudamatrix.lock.store import LockStore
from cudamatrix.matrix.load import load_matrix
from support import cli, cli_process, write_matrix


def stages_built(result):
    return [
        line.split()[0]
        for line in result.err.splitlines()
        if line.startswith("  ") and line.endswith(" s")
    ]


def link(source, target):
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def test_nothing_changed_builds_nothing(small):
    result = cli("build", small.id, "--json", cwd=small.folder, status=0)
    assert (result.json["images"][0]["image_id"], stages_built(result)) == (small.image_id, [])


def test_another_arch_adds_one_small_layer(engine, small, project):
    result = project.build(arch="70+86", imports=f"m{uuid.uuid4().hex}")
    assert stages_built(result) == ["arch-build", "arch"]
    ours, theirs = engine.inspect(project.tag), engine.inspect(small.tag)
    assert ours["RootFS"]["Layers"][:-1] == theirs["RootFS"]["Layers"][:-1]
    assert {"TORCH_CUDA_ARCH_LIST=7.0;8.6", "CUDAARCHS=70;86"} <= set(ours["Config"]["Env"])
    assert project.run("ls /opt/cudamatrix/kernels").split() == ["sm_70.cubin", "sm_86.cubin"]


@pytest.mark.slow
@pytest.mark.alone
def test_a_rebuild_from_scratch_elsewhere_gives_the_same_id(small, made_images, tmp_path):
    folder = shutil.copytree(small.folder, tmp_path / "andrer Ordner é")
    cli("build", small.id, "--record", cwd=folder, status=0)
    elsewhere = {
        "CUDAMATRIX_CACHE": str(tmp_path / "cache"),
        "TZ": "Pacific/Kiritimati",
        "LC_ALL": "C",
    }
    umask = os.umask(0o077)
    try:
        result = cli_process("reproduce", small.id, "--json", cwd=folder, env=elsewhere, status=0)
    finally:
        os.umask(umask)
        made_images.add_project(folder)
    shutil.rmtree(tmp_path / "cache")
    assert {"base-build", "python", "cuda", "common-caches-build", "arch-build"} <= set(
        stages_built(result)
    )
    assert result.json["image_id"] == small.image_id
    assert {check["status"] for check in result.json["checks"]} == {"passed"}


@pytest.mark.slow
@pytest.mark.alone
@pytest.mark.long
def test_reproduce_names_the_layer_and_the_files_that_differ(project):
    project.build(run=["echo same > /same", "echo same > /also; head -c 9 /dev/urandom > /random"])
    compared = project.cli("reproduce", project.id, "--json", status=1).json["checks"][0]
    assert [(layer["name"], layer["files"]) for layer in compared["layers"]] == [
        ("project", ["/random: content"])
    ]


@pytest.mark.slow
def test_install_scripts_leave_nothing_of_the_host_in_a_layer(project):
    """D-Bus draws an id. x11-common runs debconf, which gives a file the mode that it has."""
    project.build(apt=["dbus-daemon", "x11-common"])
    assert int(project.run("cat /var/lib/dbus/machine-id"), 16) == 1
    dates = project.run("stat -c %Y /bin/bash /var/cache/debconf/passwords.dat /etc/X11/Xsession")
    base, untouched, installed = map(int, dates.split())
    assert base == untouched < installed


@pytest.mark.slow
def test_another_arch_needs_no_downloads(project, tmp_path):
    project.write(arch="75")
    project.cli("lock", status=0)
    ignore = shutil.ignore_patterns("*.lock")
    shutil.copytree(layers_folder(), tmp_path / "cache/layers", ignore=ignore, copy_function=link)
    env = {"CUDAMATRIX_CACHE": str(tmp_path / "cache")}
    project.cli("build", project.id, env=env, status=0)
    assert not (tmp_path / "cache/sha256").exists()


def test_context_does_not_write_among_other_files(small):
    assert (
        "holds other files"
        in cli("context", small.id, "images/" + small.id, cwd=small.folder, status=2).err
    )


@pytest.mark.slow
def test_the_users_steps(project):
    text = 'a "b" $HOME \\ `c` é # {{ d }}'
    (project.folder / "src").mkdir()
    (project.folder / "src/a.txt").write_text("one")
    row = {
        "copy": {"./src": "/src"},
        "env": {"TEXT": text},
        "run": ['cat /src/a.txt >/made\nprintf %s "$TEXT" >>/made'],
    }
    project.build(**row)
    assert project.run("cat /made") == f"one{text}"
    (project.folder / "src/a.txt").write_text(uuid.uuid4().hex)
    assert "was built from other inputs" in project.cli("verify", project.id, status=1).err
    assert stages_built(project.build(**row)) == ["sources", "project"]


@pytest.mark.slow
def test_copies_join_folders_and_never_replace_a_link(project):
    """/var/cache is there already, and /var/lock is a link."""
    (project.folder / "src/cache").mkdir(parents=True)
    (project.folder / "src/link").symlink_to("a.txt")
    (project.folder / "src/a.txt").write_text("one")
    project.build(copy={"./src": "/var", "./src/a.txt": "/usr/local/cuda/include/"})
    assert project.run(
        "cd /usr/local/cuda/include; cat /var/link a.txt; ls -d cuda_runtime.h /var/cache/apt"
    ).split() == [
        "oneone/var/cache/apt",
        "cuda_runtime.h",
    ]
    project.write(copy={"./src": "/var/lock/src"})
    assert "Put those files in /run/lock" in project.cli("build", project.id, status=1).err


@pytest.mark.slow
def test_a_file_that_is_replaced_by_one_of_its_size_changes(project):
    (project.folder / "issue").write_text(text := "x" * len("Debian GNU/Linux 12\n"))
    project.build(copy={"issue": "/etc/issue.net"}, run=["echo a >/x", "echo b >/x"])
    assert project.run("cat /x /etc/issue.net") == f"b\n{text}"


@pytest.mark.slow
def test_a_failed_step_shows_its_error_and_its_log_and_the_next_row_goes_on(small, project):
    step = "echo a.cu:1: err''or: no; seq 500; pip install absent"
    project.write(run=step)
    with (project.folder / "matrix.yaml").open("a") as matrix:
        matrix.write((small.folder / "matrix.yaml").read_text().splitlines()[-1])
    result = project.cli("build", "--all", "--json", status=1)
    failed, built = result.json["images"]
    assert "| a.cu:1: error: no\n" in failed["error"]
    assert "The build has no network" in failed["error"]
    assert "\n250\n" in (project.folder / failed["error"].split()[-1]).read_text()
    assert built["image_id"] == small.image_id


@pytest.mark.slow
def test_the_build_has_no_network(project):
    project.build(run="cut -d: -f1 /proc/net/dev | tail -n +3 >/interfaces")
    assert not [name for name in project.run("cat /interfaces").split() if name.startswith("eth")]


@pytest.mark.slow
def test_killed_and_then_run_twice_at_once(project):
    project.write(run=f"echo started-{uuid.uuid4().hex}; sleep 4; echo done >/done")
    command = [sys.executable, "-m", "cudamatrix", "build", project.id]
    log = project.folder / ".cudamatrix" / project.id / "build.log"
    with subprocess.Popen(command, cwd=project.folder, stderr=subprocess.DEVNULL) as first:
        while not (log.exists() and "\nstarted-" in log.read_text()):
            with pytest.raises(subprocess.TimeoutExpired):
                first.wait(0.1)
        first.send_signal(signal.SIGKILL)
    with ThreadPoolExecutor(2) as pool:
        runs = [
            pool.submit(cli_process, "build", project.id, "--json", cwd=project.folder, status=0)
            for _ in range(2)
        ]
    results = [run.result() for run in runs]
    assert len({result.json["images"][0]["image_id"] for result in results}) == 1
    assert sorted(map(stages_built, results)) == [[], ["project"]]
    assert project.run("cat /done") == "done\n"


def test_no_engine(tmp_path):
    write_matrix(tmp_path, "{cuda: 11.7, arch: 61}")
    result = cli(
        "build",
        "cu117-sm61",
        "--json",
        cwd=tmp_path,
        env={"DOCKER_HOST": f"unix://{tmp_path}/none"},
        status=3,
    )
    assert "No Docker engine answers" in result.json["images"][0]["error"]
    assert not (tmp_path / "images").exists()


def test_no_permission_on_the_socket(tmp_path):
    # Root may open any socket, so it gives up its rights once Python has read our modules.
    script = (
        "import encodings.idna, netrc, os\n"
        "from cudamatrix.image.engine import HostError, connect\n"
        "os.getuid() or os.setuid(65534)\n"
        "try: connect()\n"
        "except HostError as error: print(error)"
    )
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(tmp_path / "sock"))
        (tmp_path / "sock").chmod(0)
        env = {"DOCKER_HOST": f"unix://{tmp_path}/sock", "HOME": "/nonexistent"}
        said = subprocess.run(
            [sys.executable, "-c", script], env=env, capture_output=True, text=True, check=False
        )
    assert "usermod -aG docker" in said.stdout, said.stderr


def test_too_little_disk_is_said_before_any_download(engine, small, tmp_path, monkeypatch):
    matrix = load_matrix(small.folder / "matrix.yaml")
    plan = Plan.of(matrix, matrix.rows[0], LockStore(matrix).current(matrix.rows[0]))
    monkeypatch.setenv("CUDAMATRIX_CACHE", str(tmp_path))
    monkeypatch.setattr(disk.shutil, "disk_usage", lambda _: SimpleNamespace(free=2e9))
    with pytest.raises(HostError, match=r"needs about .* GB .* 2\.0 GB is free"):
        Builder(engine, no_cache=True).build(plan)
    assert not (tmp_path / "sha256").exists()


@pytest.mark.slow
def test_prune_takes_only_our_unused_images(engine, small, project):
    project.build(run=f"echo {uuid.uuid4().hex} >/x")
    matrix = load_matrix(project.folder / "matrix.yaml")
    last = Plan.of(matrix, matrix.rows[0], LockStore(matrix).current(matrix.rows[0])).last
    theirs = f"cudamatrix:mine-{uuid.uuid4().hex}"
    engine.tag(small.tag, theirs)
    try:
        assert not {last.tag, last.parent.tag, project.tag} & set(
            removable(engine, finished_too=False)
        )
        assert {last.tag, project.tag, theirs} & set(removable(engine, finished_too=True)) == {
            last.tag,
            project.tag,
        }
        for tag in project.tags:
            engine.remove(tag)
        assert last.tag in removable(engine, finished_too=False)
    finally:
        engine.remove(theirs)


def test_prune_takes_only_our_files(tmp_path):
    names = [
        f"sha256/{'0' * 64}",
        f"sha256/{'0' * 64}.part",
        "cudamatrix-resolvers/uv/x",
        f"layers/{'0' * 64}.tar",
        "sha256/notes",
        "layers/mine.tar",
        "uv/theirs",
    ]
    for name in names:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("1234")
    env = {"CUDAMATRIX_CACHE": str(tmp_path), "DOCKER_HOST": f"unix://{tmp_path}/none"}
    for options in (["--dry-run"], []):
        assert json.loads(cli("prune", "--json", *options, env=env, status=0).out)["bytes"] == 16
    assert [name for name in names if (tmp_path / name).exists()] == names[4:]
