import json
import os
import shlex
import shutil
import subprocess
import tarfile
from contextlib import nullcontext
from dataclasses import replace
from hashlib import sha256

import pytest

from cudamatrix.errors import FailedError, HostError
from cudamatrix.image.built import find_cached
from cudamatrix.image.model import make_config
from cudamatrix.publish.export import export_image
from support import cli, require_tool, write_matrix
from support.images import plans_in


def run(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


@pytest.fixture(scope="module")
def base(small):
    """The small image's first layer alone, because compressing all of it takes a minute."""
    image = find_cached(plans_in(small.folder)[0])
    with image.open_layers() as layers:
        first = layers[0]
    config = make_config(image.settings, [first.digest])
    return replace(image, config=config, size=first.size, open_layers=lambda: nullcontext([first]))


@pytest.fixture(scope="module")
def base_sif(base, tmp_path_factory):
    require_tool("apptainer")
    path = tmp_path_factory.mktemp("sif") / "a:b c" / "base.sif"
    export_image(base, "sif", path)
    return path


@pytest.mark.slow
def test_a_sif_keeps_the_environment_and_leaves_nothing_behind(base_sif):
    assert list(base_sif.parent.iterdir()) == [base_sif]
    # Reading the objects of a SIF starts no container.
    objects = run("apptainer", "sif", "list", base_sif).stdout
    assert "Squashfs" in objects
    described = [line.split()[0] for line in objects.splitlines() if "JSON.Generic" in line]
    assert "CUDA_HOME=/opt/cuda" in "".join(
        run("apptainer", "sif", "dump", n, base_sif).stdout for n in described
    )


@pytest.mark.slow
@pytest.mark.long
def test_the_probe_runs_under_apptainer(small, tmp_path):
    require_tool("apptainer")
    exported = cli(
        "export", small.id, tmp_path / "small.sif", "--json", cwd=small.folder, status=0
    ).json
    (tmp_path / "json.py").write_text("raise SystemExit('a module of the host was imported')")
    command = [*shlex.split(exported["commands"][-1]), "cudamatrix-probe", "--json"]
    done = run(*command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    os.remove(exported["file"])
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    assert report["id"] == small.id
    assert {check["status"] for check in report["checks"] if check["level"] == "static"} == {
        "passed"
    }


@pytest.mark.slow
def test_an_archive_holds_the_image_and_needs_no_apptainer(small, tmp_path):
    path = tmp_path / "my image.TAR"
    path.write_text("old")
    arguments = ("export", small.id, path, "--json")
    assert "--force" in cli(*arguments, cwd=small.folder, status=2).err
    assert path.read_text() == "old"
    exported = cli(
        *arguments, "--force", cwd=small.folder, env={"PATH": str(tmp_path)}, status=0
    ).json
    with tarfile.open(path) as tar:
        (manifest,) = json.load(tar.extractfile("manifest.json"))
        digest = sha256(tar.extractfile(manifest["Config"]).read()).hexdigest()
    path.unlink()
    assert (manifest["RepoTags"], f"sha256:{digest}") == ([small.tag], small.image_id)
    assert shlex.split(exported["commands"][0]) == [
        "apptainer",
        "build",
        f"{small.id}.sif",
        f"docker-archive:{path}",
    ]


@pytest.mark.slow
def test_a_layout_is_written_without_an_engine_and_skopeo_reads_it(small, tmp_path):
    layout, no_engine = tmp_path / "layout", {"DOCKER_HOST": f"unix://{tmp_path}/none"}
    cli("export", small.id, layout, cwd=small.folder, env=no_engine, status=0)
    assert "--force" in cli("export", small.id, layout, cwd=small.folder, status=2).err
    assert (
        "other files"
        in cli("export", small.id, tmp_path, "--force", cwd=small.folder, status=2).err
    )
    # On the way, skopeo unpacks each blob, and names the result by its digest.
    copied = run(
        require_tool("skopeo"),
        "--insecure-policy",
        "copy",
        "--dest-decompress",
        f"oci:{layout}",
        f"dir:{tmp_path}/plain",
    )
    assert copied.returncode == 0, copied.stderr
    config = json.loads((tmp_path / "plain" / small.image_id.removeprefix("sha256:")).read_text())
    assert all(
        (tmp_path / "plain" / name.removeprefix("sha256:")).exists()
        for name in config["rootfs"]["diff_ids"]
    )
    shutil.rmtree(tmp_path)


def test_a_failed_conversion_keeps_the_old_file(base, tmp_path, monkeypatch):
    program, path = tmp_path / "apptainer", tmp_path / "old.sif"
    program.write_text(
        "#!/bin/sh\n"
        '[ "$2" = --help ] && exit\n'
        "echo half > image.sif\n"
        "echo 'FATAL: out of inodes' >&2\n"
        "exit 255\n"
    )
    program.chmod(0o755)
    path.write_text("old")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(FailedError, match="out of inodes"):
        export_image(base, "sif", path)
    assert (path.read_text(), set(tmp_path.iterdir())) == ("old", {program, path})


def test_refusals_come_before_any_work(tmp_path):
    write_matrix(tmp_path, "{cuda: 11.7, arch: 61}")
    assert "ends in .sif" in cli("export", "cu117-sm61", "image.zip", cwd=tmp_path, status=2).err
    assert (
        "export a .tar"
        in cli("export", "cu117-sm61", cwd=tmp_path, env={"PATH": str(tmp_path)}, status=3).err
    )


def test_a_disk_that_is_too_small(base, tmp_path):
    with pytest.raises(HostError, match="is free"):
        export_image(replace(base, size=1 << 60), "archive", tmp_path / "huge.tar")
