import json
from importlib import metadata

import pytest
from packaging.requirements import Requirement

from cudamatrix.ci.starter import PIN, installed_from, start_project
from support import cli

COMMIT = "0123456789abcdef0123456789abcdef01234567"
GIT = {"vcs": "git", "commit_id": COMMIT, "requested_revision": "main"}


def test_init_gives_a_matrix_that_checks_and_the_workflows(tmp_path):
    written = cli("init", "my project", "--json", cwd=tmp_path, status=0).json["written"]
    assert {path.removeprefix("my project/") for path in written} == {
        *("matrix.yaml", "matrix.schema.json", "noxfile.py", PIN, ".github/actions/cudamatrix/action.yml"),
        *(f".github/workflows/cudamatrix-{name}.yml" for name in ("pull-request", "publish", "watch")),
    }
    assert cli("check", "--json", cwd=tmp_path / "my project", status=0).json["findings"] == []


def test_init_keeps_what_exists(tmp_path):
    cli("init", cwd=tmp_path, status=0)
    mine = [tmp_path / "noxfile.py", tmp_path / ".github/workflows/cudamatrix-watch.yml"]
    for path in mine:
        path.write_text("# mine\n")
    assert cli("init", "--json", cwd=tmp_path, status=0).json["written"] == []
    assert [path.read_text() for path in mine] == ["# mine\n"] * 2


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        ({"url": "https://git.example/a/b.git", "vcs_info": GIT}, f"git+https://git.example/a/b.git@{COMMIT}"),
        (
            {"url": "https://me:secret@git.example:8443/b?token=secret", "vcs_info": GIT, "subdirectory": "tools"},
            f"git+https://git.example:8443/b@{COMMIT}#subdirectory=tools",
        ),
        ({"url": "file:///home/me/cudamatrix", "vcs_info": GIT}, None),
        ({"url": "ssh://git@git.example/b", "vcs_info": GIT}, None),
        ({"url": "file:///home/me/cudamatrix", "dir_info": {"editable": True}}, None),
        (None, None),
    ],
)
def test_the_pin_is_the_installed_commit_without_a_login(tmp_path, monkeypatch, origin, source):
    if origin:
        (tmp_path / "direct_url.json").write_text(json.dumps(origin))
    monkeypatch.setattr(metadata, "distribution", lambda _: metadata.Distribution.at(tmp_path))
    start_project(tmp_path, installed_from())
    lines = [line for line in (tmp_path / PIN).read_text().splitlines() if not line.startswith("#")]
    assert [Requirement(line).url for line in lines] == ([source] if source else [])


def test_without_an_address_init_names_the_variable(tmp_path):
    result = cli("init", cwd=tmp_path, status=0)
    assert ("CUDAMATRIX_SOURCE" in result.out) == (installed_from() is None)
