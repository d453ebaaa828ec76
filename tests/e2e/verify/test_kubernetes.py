"""`verify` and `pick` on Kubernetes, with a real kubelet whose node only claims its GPUs."""

import base64
import json
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
import yaml

from support import cli, clusters, write_matrix
from support.clusters import claim_gpus, wait_for
from support.registries import logged_in, registry

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(shutil.which("nvidia-smi")), reason="the GPUs are claimed"),
]
ON = ("--on", "kubernetes", "--namespace", "lab", "--pull-secret", "credentials")
LABELS = {
    "gpu.product": "NVIDIA-GeForce-GTX-1080-Ti",
    "gpu.compute.major": 6,
    "gpu.compute.minor": 1,
}
LABELS |= {
    "cuda.driver-version.major": 535,
    "cuda.driver-version.minor": 104,
    "cuda.driver-version.revision": "05",
}


@pytest.fixture(scope="module")
def cluster(small, small_verified, elsewhere):
    """The small image is pushed, and the namespace `lab` enforces the `restricted` standard."""
    with tempfile.TemporaryDirectory() as name, registry(folder := Path(name)) as host:
        credentials = logged_in(folder / "docker", host)
        # The small project has the passing report that a push needs.
        verified = shutil.copytree(small.folder, folder / "verified")
        cli(
            "push",
            small.id,
            "--registry",
            f"{host}/lab/cuda",
            cwd=verified,
            env=credentials,
            status=0,
        )
        elsewhere.report.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(verified / ".cudamatrix" / small.id / "pushed.json", elsewhere.report.parent)
        with clusters.kubernetes(folder) as started:
            started.credentials, started.repository = credentials, f"{host}/lab/cuda"
            run = started.run
            run(
                "kubectl",
                "label",
                "node/localhost",
                *(f"nvidia.com/{key}={value}" for key, value in LABELS.items()),
            )
            run("kubectl", "taint", "nodes", "localhost", "nvidia.com/gpu=present:NoSchedule")
            claim_gpus(started, "localhost", "2")
            run("kubectl", "create", "namespace", "lab")
            run(
                "kubectl", "label", "namespace/lab", "pod-security.kubernetes.io/enforce=restricted"
            )
            secret = {
                "apiVersion": "v1",
                "kind": "Secret",
                "metadata": {"name": "credentials", "namespace": "lab"},
            }
            data = {
                ".dockerconfigjson": base64.b64encode(
                    (folder / "docker/config.json").read_bytes()
                ).decode()
            }
            secret |= {"type": "kubernetes.io/dockerconfigjson", "data": data}
            run("kubectl", "create", "--filename=-", stdin=json.dumps(secret))
            wait_for(
                lambda: run("kubectl", "get", "serviceaccounts", "--namespace=lab"),
                "the default account",
            )
            yield started


@pytest.fixture
def admin(cluster):
    yield cluster.env | cluster.credentials
    assert cluster.run("kubectl", "get", "jobs,pods", "--all-namespaces") == ""


@pytest.mark.long
def test_a_pod_that_cannot_pull(elsewhere, admin, without_audit):
    assert "--pull-secret" in elsewhere.verify(*ON[:-2], env=admin, status=3)["error"]


def test_a_host_with_only_kubectl_gives_the_local_report(
    cluster, elsewhere, admin, tmp_path, same_as_docker
):
    report = elsewhere.verify(
        *ON, "--no-gpu", "--toleration=nvidia.com/gpu", env=admin | elsewhere.bare(tmp_path)
    )
    same_as_docker(report)
    assert (report["node"], report["runtime"]) == ("localhost", "kubernetes")
    cli(
        "push",
        elsewhere.id,
        "--registry",
        cluster.repository,
        cwd=elsewhere.folder,
        env=admin,
        status=0,
    )
    cli("report", tmp_path / "site", cwd=elsewhere.folder, status=0)
    assert (
        json.loads((tmp_path / "site/evidence.json").read_text())["reports"][0]["node"]
        == "localhost"
    )


def test_a_user_who_cannot_list_nodes_reaches_the_gpus_node(
    cluster, elsewhere, admin, same_as_docker
):
    guest = admin | cluster.guest
    assert "Kubernetes refuses" in elsewhere.verify(*ON, env=guest, status=3)["error"]
    cluster.run(
        "kubectl",
        "create",
        "rolebinding",
        "guest",
        "--clusterrole=edit",
        "--user=guest",
        "--namespace=lab",
    )
    report = elsewhere.verify(*ON, env=guest, status=1)
    same_as_docker(report, **{"gpu-passed": "failed"})
    assert "--runtime-class nvidia" in report["findings"][-1]["remedy"]


def test_the_printed_job(cluster, elsewhere, admin):
    more = [
        "--print",
        "--toleration",
        "team=ml:noschedule",
        "--time-limit",
        "10m",
        "--runtime-class",
        "nvidia",
    ]
    text = cli("verify", elsewhere.id, *ON, *more, cwd=elsewhere.folder, env=admin, status=0).out
    cluster.run("kubectl", "create", "--dry-run=server", "--filename=-", stdin=text)
    pod = yaml.safe_load(text)["spec"]["template"]["spec"]
    assert pod["containers"][0]["image"].startswith(f"{cluster.repository}@sha256:")
    assert pod["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "1"}
    assert (pod["activeDeadlineSeconds"], pod["runtimeClassName"]) == (600, "nvidia")
    assert pod["tolerations"][1] == {
        "key": "team",
        "operator": "Equal",
        "value": "ml",
        "effect": "NoSchedule",
    }
    assert "nvidia.com/gpu.compute.major" in json.dumps(pod["affinity"])


def test_no_fitting_node_and_a_pod_that_stays_pending(cluster, elsewhere, admin, without_audit):
    cluster.run("kubectl", "taint", "nodes", "localhost", "team=ml:NoSchedule")
    try:
        assert (
            "--toleration team=ml:NoSchedule" in elsewhere.verify(*ON, env=admin, status=3)["error"]
        )
        error = elsewhere.verify(
            *ON, "--toleration=team", "--cpus=999", "--wait=3s", env=admin, status=3
        )["error"]
    finally:
        cluster.run("kubectl", "taint", "nodes", "localhost", "team-")
    assert "Insufficient cpu" in error
    assert not elsewhere.report.exists()


def test_a_pod_that_is_taken_away(cluster, elsewhere, admin):
    with elsewhere.running(*ON, env=admin, until="runs on localhost") as verify:
        cluster.run("kubectl", "delete", "pods", "--all", "--namespace=lab")
        said = verify.communicate(timeout=90)[1]
    assert (verify.returncode, "deleted, evicted or preempted" in said) == (3, True), said
    assert not elsewhere.report.exists()


def test_ctrl_c_leaves_no_job(elsewhere, admin):
    with elsewhere.running(*ON, env=admin, until="runs on localhost") as verify:
        verify.send_signal(signal.SIGINT)
        assert verify.wait(60) == 130


def test_pick(cluster, tmp_path):
    write_matrix(
        tmp_path, "{cuda: 12.6, arch: [61, 86]}", "{cuda: 11.7, arch: 61, driver: 550.54.14}"
    )
    picked = cli(
        "pick", "--on", "kubernetes", "--json", cwd=tmp_path, env=cluster.env, status=0
    ).json
    assert (picked["images"], picked["hosts"][0]["host"]["driver"]) == (
        ["cu126-sm61"],
        "535.104.05",
    )
