"""The probe's own workings. What it does on a GPU is in test_probe_on_gpu.py."""

import ast
import json
import shutil
import subprocess
import sys

import pytest

from cudamatrix.probe import blas
from cudamatrix.probe.outcome import CheckFailed, compare
from support import ROOT

PROBE = ROOT / "src/cudamatrix/probe"


@pytest.mark.parametrize("got", [[1.0, 2.1], [1.0, float("nan")], [1.0], []])
def test_a_wrong_value_is_caught(got):
    with pytest.raises(CheckFailed):
        compare("x", got, [1.0, 2.0], 1e-2)


def test_comparing_nothing_is_a_failure():
    with pytest.raises(CheckFailed):
        compare("x", [], [])


def test_the_gemm_reference(monkeypatch):
    for name, value in {"M": 2, "N": 1, "K": 3, "A": [1, 4, 2, 5, 3, 6], "B": [1, 10, 100], "C": [1, 2]}.items():
        monkeypatch.setattr(blas, name, value)
    assert blas.reference() == [2 * 321 - 1, 2 * 654 - 2]


def test_it_needs_only_the_standard_library_of_python_37():
    for path in PROBE.glob("*.py"):
        for node in ast.parse(path.read_text(), feature_version=(3, 7)).body:
            if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
                assert (getattr(node, "module", None) or node.names[0].name).split(".")[0] in sys.stdlib_module_names


def test_an_abort_a_hang_and_noise_are_results(tmp_path):
    modules = {
        "aborts": "import os; print('no kernel image is available', flush=True); os.abort()",
        "hangs": "import time; time.sleep(600)",
        "quits": "import os; os._exit(0)",
        "noisy": "print('{' * 200000)",
    }
    for name, text in modules.items():
        (tmp_path / f"{name}.py").write_text(text)
    shutil.copytree(PROBE, tmp_path / "renamed-probe")
    (tmp_path / "image.json").write_text(json.dumps({"imports": list(modules)}))
    command = [
        sys.executable,
        "-S",
        tmp_path / "renamed-probe",
        "--json",
        "--timeout=5",
        *(f"import-{m}" for m in modules),
    ]
    done = subprocess.run(command, capture_output=True, check=False, env={"PYTHONPATH": str(tmp_path)})
    aborts, hangs, quits, noisy = json.loads(done.stdout)["checks"]
    assert done.returncode == 1
    assert (aborts["status"], aborts["cause"]) == ("failed", "arch-not-built")
    assert (hangs["status"], hangs["detail"]) == ("failed", "no result after 5 s")
    assert (quits["status"], noisy["status"]) == ("failed", "passed")
