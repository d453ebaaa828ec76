"""The command line of `run`, with no engine."""

import csv
import os

import pytest

from cudamatrix.publish import launch
from support import cli, write_matrix

SERVICE = "entrypoint: [python, app.py], workdir: /work/app, ports: [8000, 53/udp]"


@pytest.fixture
def printed(tmp_path, monkeypatch):
    def run(*arguments, keys="", gpu=False, runtime="docker", folder=tmp_path):
        monkeypatch.setattr(launch, "host_has_gpu", lambda: gpu)
        write_matrix(folder, f"{{cuda: 11.7, arch: 61, {keys}}}")
        options = ["--print", "--json", "--runtime", runtime]
        no_engine = {"DOCKER_HOST": f"unix://{tmp_path}/none"}
        result = cli("run", "cu117-sm61", *options, *arguments, cwd=folder, env=no_engine, status=0)
        assert ("no NVIDIA GPU" in result.err) != gpu
        return result.json["command"]

    return run


def values(command, option):
    return [command[index + 1] for index, word in enumerate(command) if word == option]


def test_a_shell_as_the_user_in_this_folder(printed, tmp_path):
    command = printed()
    assert command[-3:] == ["--entrypoint=", "cudamatrix:cu117-sm61", "bash"]
    assert values(command, "--user") == [f"{os.getuid()}:{os.getgid()}"]
    assert values(command, "--mount") == [f"type=bind,source={tmp_path},destination=/work"]
    assert values(command, "--workdir") == ["/work"]


@pytest.mark.parametrize(("runtime", "flag"), [("docker", "--gpus"), ("podman", "--device"), ("apptainer", "--nv")])
def test_gpus_are_asked_for_only_where_there_are_some(printed, runtime, flag):
    assert flag in printed(runtime=runtime, gpu=True)
    assert flag not in printed(runtime=runtime)


def test_a_service_starts_in_its_own_workdir_and_a_command_replaces_it(printed):
    service, command = printed(keys=SERVICE), printed("--", "ls", "--json", keys=SERVICE)
    assert service[-1] == "cudamatrix:cu117-sm61"
    assert "--entrypoint=" not in service
    assert values(service, "--publish") == ["127.0.0.1:8000:8000/tcp", "127.0.0.1:53:53/udp"]
    assert (values(service, "--workdir"), values(command, "--workdir")) == (["/work/app"], ["/workspace"])
    assert command[-4:] == ["--entrypoint=", "cudamatrix:cu117-sm61", "ls", "--json"]


def test_any_folder_name(printed, tmp_path):
    (folder := tmp_path / 'a,b: "c" é').mkdir()
    assert f"source={folder}" in next(csv.reader(values(printed(folder=folder), "--mount")))


def test_apptainer_without_an_engine_takes_the_exported_file(printed, tmp_path):
    (tmp_path / "cu117-sm61.sif").touch()
    assert printed(runtime="apptainer")[-2:] == [str(tmp_path / "cu117-sm61.sif"), "bash"]
