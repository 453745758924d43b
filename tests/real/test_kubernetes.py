"""`verify --kubernetes` against a real API server, scheduler, kubelets and containerds.

The collectives run over gloo, so no run here may pass.
"""

import json
import signal
from collections import Counter

import pytest

from efalaunch.kube.manifest import ORPHAN_SECONDS
from efalaunch.kube.nodes import GPU
from tests.kube import objects
from tests.real.hosts import wait_for
from tests.real.image import TAG
from tests.real.kubernetes import NODES, TYPE, Cluster

ONE = ("--selector", "kubernetes.io/hostname=gpu-1")

SHELL = r"""
import json, os, subprocess, sys, time
from efalaunch.backends.kubernetes import KubernetesBackend
from efalaunch.model.options import TargetOptions
from efalaunch.model.progress import Progress

target = TargetOptions(kubernetes=True, selector="kubernetes.io/hostname=gpu-1")
backend = KubernetesBackend(target, sys.argv[1], Progress())
backend.start(None, 600, None)
def run(script, timeout=120, **more):
    return vars(backend.shell.run("gpu-1", script, timeout=timeout, **more))
sunk = bytearray()
seen = {
    "streams": run("cat; echo é; echo two >&2; exit 7"),
    "long": run(f"printf %s {'x' * 300000} | wc -c"),
    "binary": run("head -c 3000000 /dev/zero | tr '\\0' '\\377'", sink=sunk.extend),
    "sunk": sunk == b"\xff" * 3000000,
    "late": run("echo early; sleep 20", timeout=3),
    "flood": run("yes", limit=100000)["trouble"],
    "lacks": run("for p in awk sed gzip ip; do command -v $p; done; grep CapEff /proc/self/status"),
}
backend._pods._client.delete_all(backend._pods._path, labelSelector=backend._pods.selector)
while (gone := run("true"))["exit_code"] is not None or gone["trouble"] == "dropped":
    time.sleep(0.2)
backend.close()
print(json.dumps(seen | {"gone": gone}))
"""


@pytest.fixture(scope="module")
def started():
    cluster = Cluster()
    try:
        cluster.wait_until_ready()
        yield cluster
    finally:
        cluster.close()


@pytest.fixture
def cluster(started):
    yield started
    assert started.pods() == []


def start(cluster, *flags, image=TAG, user="user"):
    command = ("-m", "efalaunch", "verify", "--kubernetes", "--container", image)
    return cluster.python(*command, "--level", "quick", *flags, user=user)


def verify(cluster, *flags, **more):
    process = start(cluster, *flags, **more)
    out, errors = process.communicate(timeout=900)
    assert "Traceback" not in errors
    return process.returncode, out, " ".join(errors.split())


def test_collectives_cross_three_pods_and_other_nodes_are_left_alone(cluster, tmp_path):
    small = {"type": TYPE, "gpus": 1, "efa": 1}
    others = [
        objects.node("busy", **small),
        objects.node("cordoned", unschedulable=True, **small),
        objects.node("short", f"ml.{TYPE}", gpus=1, efa=0),
        objects.node("cpu", "m5.large", gpus=0, efa=0),
        objects.pod("training", "busy", {GPU: "1"}),
    ]
    cluster.kubectl(
        "create",
        "--validate=false",
        "-f-",
        input={"kind": "List", "apiVersion": "v1", "items": others},
    )
    before = cluster.kubectl("get", "nodes", "-o", "jsonpath={.items[*]['spec','metadata.labels']}")
    asked = len(cluster.requests())

    code, out, errors = verify(cluster, "--json", "--out", tmp_path / "run")

    report = json.loads(out)
    assert code == 1, errors
    found = {finding["id"]: finding for finding in report["findings"]}
    assert {node["name"]: node["status"] for node in report["nodes"]} == {
        **dict.fromkeys((*NODES, "busy", "cordoned"), "unknown"),
        "short": "bad",
    }
    assert found["gpus-busy"]["evidence"] == ["efalaunch/training"]
    assert found["node-unavailable"]["nodes"] == ["cordoned"]
    assert found["test-unreadable"]["nodes"] == list(NODES)
    assert [f["id"] for f in report["findings"] if f["severity"] == "error"] == [
        "efa-missing",
    ]
    assert "check-not-made" in found
    assert not {"check-unknown", "cleanup-failed"} & found.keys()
    assert report["next_steps"][0] == (
        "kubectl label node short sagemaker.amazonaws.com/node-health-status="
        "UnschedulablePendingReplacement --overwrite --context test"
    )
    jobs = json.loads((tmp_path / "run/run.json").read_text())["jobs"]
    assert [(job["nodes"], job["exit_code"]) for job in jobs] == [(list(NODES), 0)] * 4
    assert '"correct": true' in (tmp_path / "run/nodes/gpu-3/all_gather.nccl.log").read_text()

    requests = Counter(cluster.requests()[asked:])
    assert (requests["list", "nodes"], requests["create", "pods"]) == (1, 3)
    assert {resource for _, resource in requests} == {"nodes", "pods", "exec"}
    assert before == cluster.kubectl(
        "get", "nodes", "-o", "jsonpath={.items[*]['spec','metadata.labels']}"
    )
    assert (
        cluster.kubectl("get", "pod", "training", "-o", "jsonpath={.metadata.deletionTimestamp}")
        == ""
    )


def test_exec_is_a_shell_like_any_other(cluster):
    out, errors = cluster.python("-c", SHELL, TAG).communicate(timeout=900)
    assert out, errors
    seen = json.loads(out)
    streams, late, gone = seen["streams"], seen["late"], seen["gone"]
    assert (streams["exit_code"], streams["stdout"], streams["stderr"]) == (7, "é\n", "two\n")
    assert (seen["long"]["stdout"], seen["binary"]["exit_code"], seen["sunk"]) == (
        "300000\n",
        0,
        True,
    )
    assert (late["trouble"], late["stdout"], seen["flood"]) == ("timeout", "early\n", "overflow")
    # Bit 14 is IPC_LOCK.
    assert seen["lacks"]["stdout"].split() == ["CapEff:", f"{1 << 14:016x}"]
    assert (gone["trouble"], gone["cut_off"]) == ("unreachable", True)


def test_refusals_come_in_kubernetes_s_words(cluster):
    cluster.kubeconfig("nobody", {"token": "nobody"})
    cluster.kubeconfig("expired", {"token": "a-token-of-yesterday"})
    cluster.kubectl("create", "namespace", "guarded")
    cluster.kubectl("label", "namespace", "guarded", "pod-security.kubernetes.io/enforce=baseline")
    cluster.kubectl("create", "serviceaccount", "default", "-n", "guarded")
    for user, flags, words in (
        ("nobody", (), 'User "nobody" cannot list resource "nodes"'),
        ("expired", (), "does not take the credentials: Unauthorized"),
        ("user", ("--namespace", "guarded"), 'cannot deletecollection resource "pods"'),
        ("admin", ("--namespace", "guarded"), 'violates PodSecurity "baseline:latest"'),
        ("user", ("--selector", "a b c"), "unable to parse requirement"),
        ("user", ("--container-python", "/bin/false", *ONE), "/bin/false has no PyTorch"),
    ):
        code, _, errors = verify(cluster, *flags, user=user)
        assert (code, words in errors) == (2, True), errors
    assert not list(cluster.folder.glob("efalaunch-runs/*"))


def test_an_image_that_cannot_be_pulled(cluster):
    code, _, errors = verify(cluster, *ONE, image="127.0.0.1:9/absent:1")
    assert code == 2
    assert "127.0.0.1:9: connect: connection refused" in errors
    assert "imagePullSecret" in errors


def test_a_pod_that_stays_pending(cluster):
    # The namespace keeps its pods to nodes that do not exist.
    rule = "scheduler.alpha.kubernetes.io/node-selector"
    cluster.kubectl("annotate", "namespace", "efalaunch", f"{rule}=team=other")
    try:
        code, _, errors = verify(cluster, *ONE, "--connect-timeout", "5s")
    finally:
        cluster.kubectl("annotate", "namespace", "efalaunch", f"{rule}-")
    assert code == 2
    assert "didn't match Pod's node affinity/selector" in errors


def running(cluster):
    return [pod for pod in cluster.pods() if pod["status"]["phase"] == "Running"]


def test_an_interrupted_run_removes_its_pods(cluster):
    process = start(cluster, *ONE)
    wait_for(cluster.pods, "a pod", 600)
    process.send_signal(signal.SIGTERM)
    process.communicate(timeout=300)
    assert process.returncode != 0


def test_a_killed_run_s_pod_ends_by_itself_and_the_next_run_removes_it(cluster):
    process = start(cluster, "--selector", "kubernetes.io/hostname in (gpu-1, gpu-2)")
    first, second = wait_for(lambda: (pods := running(cluster))[1:] and pods, "pods", 600)
    process.kill()
    process.communicate()
    assert ORPHAN_SECONDS < first["spec"]["activeDeadlineSeconds"] < 86400

    # Time is hurried: one's deadline is brought forward, and the other's sleeps are cut short.
    patch = json.dumps({"spec": {"activeDeadlineSeconds": 1}})
    cluster.kubectl("patch", "pod", first["metadata"]["name"], "-p", patch)
    hurry = "ln -sf /bin/true /usr/local/bin/sleep && ln -sf /bin/true /bin/sleep"
    cluster.kubectl("exec", second["metadata"]["name"], "--", "sh", "-c", hurry, check=False)
    wait_for(lambda: not running(cluster), "the pods to end", 300)
    assert [pod["status"]["phase"] for pod in cluster.pods()] == ["Failed", "Succeeded"]

    assert verify(cluster, *ONE, "--container-python", "absent")[0] == 2
