"""Projects whose requirements only their build backend knows, with the real setuptools."""

import shutil

import pytest

from cudamatrix.lock.model import read_lock
from support import CASES
from support.packages import tarred

pytestmark = [pytest.mark.slow, pytest.mark.network]

# It skips a header, changes its list in a class, imports its package and reads above its folder.
SETUP = """
from pathlib import Path
from setuptools import setup
from app import VERSION

with open("requirements.txt") as file:
    next(file)
    requires = file.read().splitlines()

class Feature:
    def __init__(self, package):
        requires.append(package)

Feature("idna")
extras = {path.stem: path.read_text() for path in Path("extras").glob("*.txt")}
Path("../README.md").read_text()
setup(name="app", version=VERSION, install_requires=requires, extras_require=extras)
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def lock(project):
    project.cli("lock", status=0)
    return read_lock(project.folder / "images" / project.id / "lock.json")


def names(lock):
    return {package.name for package in lock.layers["packages"]}


def test_the_lock_follows_what_the_backend_read_and_nothing_else(project, monkeypatch):
    folder = project.folder / "sub"
    files = {
        "../README.md": "",
        "setup.py": SETUP,
        "requirements.txt": "package\nsix\n",
        "extras/fast.txt": "iniconfig",
        "extras/slow.txt": "mdurl",
        "app/__init__.py": "import six\nVERSION = '1'",
        "app/model.py": "",
        "train.py": "",
        "serve.py": "",
    }
    write(folder, files)
    project.write(project="sub/setup.py", extras=["fast"])
    first = lock(project)
    assert (names(first), first.projects) == ({"six", "idna", "iniconfig"}, ())

    with monkeypatch.context() as patch:
        patch.delattr("cudamatrix.image.containers.connect")
        shutil.rmtree(project.folder / "images")
        assert lock(project) == first
    write(folder, {"app/model.py": "edited = 1", "app/new.py": "", "notes.txt": ""})
    (folder / "requirements.txt").write_bytes(b"package\r\nsix\r\n")
    project.cli("render", "--check", status=0)

    write(folder, {"extras/more.txt": ""})
    assert "sub/extras/*.txt changed" in project.cli("render", "--check", status=1).err
    write(folder, {"requirements.txt": "package\nsix\ntoml\n"})
    assert "sub/requirements.txt" in project.cli("render", "--check", status=1).err
    assert names(lock(project)) == {"six", "idna", "iniconfig", "toml"}


def test_the_answers_pins_are_held_against_the_row(project):
    setup = "from setuptools import setup\nsetup(install_requires=['torch==' + '1.13.1'])"
    write(project.folder, {"setup.py": setup})
    project.write(project="setup.py", torch="2.0.1")
    assert "torch==1.13.1" in project.cli("lock", status=1).err


def test_a_failing_backend_is_quoted(project):
    write(project.folder, {"setup.py": "import sys\nsys.exit('needs a ' + 'teapot')"})
    project.write(project="setup.py")
    assert "| needs a teapot" in project.cli("lock", status=1).err


def test_an_archive_tells_its_version_and_its_setup_requires(project):
    setup = (
        b"from setuptools import setup\n"
        b"setup(name='ops', version=str(3), install_requires=['si' + 'x'], "
        b"setup_requires=['to' + 'ml'])"
    )
    (project.folder / "ops.tar").write_bytes(tarred({"ops/setup.py": setup}))
    project.write(pip=["./ops.tar"])
    locked = lock(project)
    assert (locked.find("ops").version, names(locked)) == ("3", {"six"})
    assert any(tool.startswith("toml-") for tool in locked.find("ops").build)


def test_a_released_lock_gets_its_answer_and_keeps_its_pins(project):
    shutil.copytree(CASES / "old-locks/computed", project.folder, dirs_exist_ok=True)
    (path,) = project.folder.glob("images/*/lock.json")
    old = read_lock(path)
    project.cli("lock", status=0)
    new = read_lock(path)
    assert (new.layers, new.find("six").version) == (old.layers, "1.15.0")
    assert new.answers[0].requires == ("six",)
    project.cli("render", "--check", status=0)


@pytest.mark.long
def test_a_backend_that_imports_numpy_gets_it(project):
    setup = """
import numpy
from setuptools import Extension, setup

extension = Extension("fast", ["fast.c"], include_dirs=[numpy.get_include()])
requires = [f"numpy=={numpy.__version__}"]
setup(name="app", version="1", ext_modules=[extension], install_requires=requires)
"""
    write(project.folder / "sub", {"setup.py": setup, "fast.c": ""})
    project.write(project="sub/setup.py")
    locked = lock(project)
    assert locked.answers[0].requires == (f"numpy=={locked.find('numpy').version}",)
