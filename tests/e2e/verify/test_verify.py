import json
import shutil
from xml.etree import ElementTree

import pytest

pytestmark = pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="these show what happens without a GPU")

OWN_TESTS = """
import pytest

def test_good(host, image): assert host.check_output("echo $CUDAARCHS") == str(image.spec["arch"][0])
def test_bad(host): assert host.file("/nowhere").exists, "my message"
def test_command(host): host.check_output("echo one >&2; echo two >&2; exit 3")
@pytest.mark.slow
def test_environment(hots): pass
@pytest.mark.GPU
def test_on_gpu(host): raise AssertionError
"""


def checks_of(result):
    return {check["name"]: check for check in result.json["images"][0]["checks"]}


def test_without_a_gpu_every_gpu_check_is_not_run(small, small_verified):
    checks = checks_of(small_verified)
    assert {(check["level"], check["status"]) for check in checks.values()} == {
        ("static", "passed"),
        ("gpu", "not-run"),
    }
    assert {"kernel-built", "kernel-launch", "cublas-gemm", "cublaslt-gemm", "nvrtc-cuda-headers"} <= set(checks)

    folder = small.folder / ".cudamatrix" / small.id
    assert json.loads((folder / "report.json").read_text())["image_id"] == small.image_id
    suite = ElementTree.parse(folder / "junit.xml").find("testsuite")
    assert small.image_id in suite.get("name")
    assert int(suite.get("tests")) == len(checks)


@pytest.mark.slow
def test_require_gpu_and_the_users_own_tests(project):
    project.build()
    (project.folder / "smoke").mkdir()
    (project.folder / "smoke/test_mine.py").write_text(OWN_TESTS)
    (project.folder / "smoke/test_broken.py").write_text("def (")
    (project.folder / "pytest.ini").write_text("[pytest]\naddopts = -k nothing\n")
    checks = checks_of(project.cli("verify", project.id, "--json", "--require-gpu", status=1))
    assert {check["status"] for check in checks.values() if check["level"] == "gpu"} == {"failed"}
    assert "a GPU is required" in checks["on-gpu"]["detail"]
    assert (checks["good"]["status"], checks["bad"]["status"]) == ("passed", "failed")
    assert checks["bad"]["detail"].startswith("test_mine.py:5: my message")
    assert checks["environment"]["status"] == "passed"
    assert "no fixture 'hots'" in checks["environment (test_mine.py:7)"]["detail"]
    assert checks["command"]["detail"].endswith("ended with 3\none\ntwo")
    assert any(check["status"] == "failed" and "SyntaxError" in check["detail"] for check in checks.values())

    (project.folder / "other").mkdir()
    (project.folder / "other/misnamed.py").write_text(OWN_TESTS)
    project.write(tests="other")
    checks = checks_of(project.cli("verify", project.id, "--json", status=1))
    assert [name for name, check in checks.items() if check["status"] == "failed"] == ["own-tests"]
    project.write(tests="somke")
    assert "no file or folder somke" in project.cli("verify", project.id, status=2).err


@pytest.mark.slow
def test_a_broken_image_fails_each_check_that_it_should(project):
    damage = [
        "rm $(readlink /opt/cuda/lib64/libcublasLt.so) $(readlink /opt/cuda/include/cuda_fp16.h)",
        "cp /opt/cuda/lib64/libcudart.so /usr/lib/libcuda.so.999",
        "echo '.target sm_70' > /opt/cudamatrix/kernels/sm_61.cubin",
    ]
    project.build(run=" && ".join(damage), imports="absent")
    checks = checks_of(project.cli("verify", project.id, "--json", status=1))
    failed = {name: check["cause"] for name, check in checks.items() if check["status"] == "failed"}
    assert failed.items() >= {
        ("libraries-load", "missing-library"),
        ("nvrtc-cuda-headers", "nvrtc-include"),
        ("kernel-built", "arch-not-built"),
        ("no-driver-inside", None),
        ("cuda-home", None),
        ("import-absent", None),
    }
    assert checks["nvrtc-compile"]["status"] == "passed"
