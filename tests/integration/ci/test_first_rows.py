"""The rows that `init` finds, with stand-ins for the packages."""

import pytest
import yaml

from support.indexes import COMPILES, CUDA

PROJECT = """
[project]
name = "app"
version = "1"
dependencies = ["six"]
optional-dependencies = {plots = ["seaborn"], serve = ["fastapi"], all = ["fastapi", "seaborn"]}
[project.scripts]
app = "app.cli:main"
"""


@pytest.fixture
def init(indexes):
    indexes.add("cuda-toolkit", "12.8.0", [f"{name}==12.8.1; extra == 'cudart'" for name in CUDA])

    def run(files, *options, status=0):
        for name, text in files.items():
            (indexes.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (indexes.folder / name).write_text(text)
        run.result = indexes.run("init", "--json", *options, status=status).json
        return yaml.safe_load((indexes.folder / "matrix.yaml").read_text())["images"]

    return run


def test_extras_and_packages_follow_from_the_imports(init, indexes):
    for name in ("seaborn", "fastapi", "pyyaml", "tensorflow"):
        indexes.add(name, "1.0")
    files = {
        "pyproject.toml": PROJECT,
        "app/__init__.py": "",
        "app/cli.py": "import fastapi, six",
        "app/plots.py": "import seaborn",
        "app/settings.py": "import yaml, somebodys_private_module",
        "app/convert.py": "import tensorflow",
        "docs/conf.py": "import tqdm",
    }
    (row,) = init(files)
    assert (row["extras"], row["pip"]) == (["serve"], ["-e .", "pyyaml"])
    assert "pip: [pyyaml]: app/settings.py:1 imports yaml." in init.result["choices"]
    assert "since this host has none" in init.result["choices"][0]
    assert "locking" not in indexes.run("lock").err


@pytest.mark.parametrize(
    ("version", "call", "added"),
    [("2.9.0", "load", ["torchcodec"]), ("2.8.0", "load", None), ("2.9.0", "compliance", None)],
)
def test_a_function_that_imports_a_package_brings_it(init, indexes, version, call, added):
    indexes.add("torchaudio", version)
    indexes.add("torchcodec", "1.0")
    code = f"import torchaudio\ndef read(path): return torchaudio.{call}(path)"
    (row,) = init({"requirements.txt": "torchaudio", "app.py": code})
    assert row.get("pip") == added


@pytest.mark.parametrize(
    ("files", "is_left_out"),
    [
        ({"requirements.txt": "six", "train.py": ""}, True),
        ({"pyproject.toml": PROJECT, "app/__init__.py": "", "app/cli.py": ""}, False),
    ],
)
def test_it_says_when_the_image_will_lack_the_code(init, files, is_left_out):
    init(files)
    assert any("copy: {.: /app}" in remark for remark in init.result["remarks"]) == is_left_out


def test_a_package_that_does_not_lock_is_left_out_and_said(init):
    (row,) = init({"requirements.txt": "six", "a.py": "", "b.py": "", "plot.py": "import seaborn"})
    assert "pip" not in row
    assert init.result["locks"] is True
    assert "Left out pip: [seaborn]: No index of the row has seaborn." in init.result["remarks"]


def test_all_refusals_are_followed_at_once(init, indexes):
    indexes.add_sdist("one", "1.0", COMPILES.replace("setup(", "setup(name='one', "))
    indexes.add_sdist("two", "1.0", COMPILES.replace("setup(", "setup(name='two', "))
    (row,) = init({"requirements.txt": "one\ntwo"})
    assert (row["sdist"], init.result["locks"]) == (["one", "two"], True)


def test_several_gpus_get_the_fewest_rows_that_keep_the_pins(init):
    gpus = [word for gpu in ("GTX 1080 Ti", "T4", "RTX 5090") for word in ("--gpu", gpu)]
    # No shipped lock has this Python with torch 2.8, so the stacks come from the stand-ins.
    project = "[project]\nname = 'a'\nrequires-python = '>=3.12'\ndependencies = ['torch==2.8.0']"
    rows = init({"pyproject.toml": project}, *gpus)
    assert [(row["cuda"], row["arch"]) for row in rows] == [("12.6", "61+75"), ("12.8", 120)]
    assert init.result["images"] == ["cu126-sm61-sm75", "cu128-sm120"]


def test_its_own_matrix_is_made_anew_and_an_edited_one_is_kept(init, indexes):
    init({"requirements.txt": "six"}, "--gpu", "61")
    assert [row["arch"] for row in init({}, "--gpu", "86")] == [86]
    assert [path.name for path in indexes.folder.glob("images/cu*")] == ["cu126-sm86"]
    edited = (indexes.folder / "matrix.yaml").read_text() + "# mine\n"
    init({"matrix.yaml": edited}, "--gpu", "61", status=2)
    assert (indexes.folder / "matrix.yaml").read_text() == edited


def test_no_dependency_file_is_said(indexes):
    assert "Found no dependency file" in indexes.run("init").out


def test_an_application_is_not_installed(init):
    text = PROJECT + "[tool.uv]\npackage = false\n"
    (row,) = init({"pyproject.toml": text, "app/__init__.py": "", "app/cli.py": "import six"})
    assert "pip" not in row
