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
from tests.real.image import TAG
from tests.real.kubernetes import NODES, TYPE, Cluster

ONE = ("--selector", "kubernetes.io/hostname=gpu-1")

VERIFY = ("verify", "--kubernetes", "--container", TAG, "--level", "quick")

# One process plays every command line, and gives up on a stuck pod as soon as it sees one.
EACH = r"""
import json, os, sys
from kubernetes.config import incluster_config
from efalaunch.kube import kubeconfig, pods, startup
from efalaunch.cli.main import main

startup.PATIENCE = 0
incluster_config.SERVICE_TOKEN_FILENAME = "token"
incluster_config.SERVICE_CERT_FILENAME = "certs/apiserver.crt"
kubeconfig._OWN_NAMESPACE = kubeconfig.Path("namespace")
os.environ |= {"KUBERNETES_SERVICE_HOST": "198.18.0.1", "KUBERNETES_SERVICE_PORT": "6443"}
command, cases = map(json.loads, sys.argv[1:])
for user, *flags in cases:
    os.environ["KUBECONFIG"] = "" if user == "service-account" else user
    sys.argv[1:] = command + flags
    try:
        main()
    except SystemExit as ending:
        print(ending.code)
    print(end="\0", file=sys.stderr, flush=True)
"""
SHELL = r"""
import json, sys, time
from efalaunch.backends.kubernetes import KubernetesBackend
from efalaunch.kube import shell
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
    "late": run("sleep 600", timeout=1),
    "flood": run("yes", limit=100000)["trouble"],
    "lacks": run("for p in awk sed gzip ip; do command -v $p; done; grep CapEff /proc/self/status"),
}
shell._PROTOCOLS.remove("v5.channel.k8s.io")
seen["older"] = run("cat; echo é; echo two >&2; exit 7")
backend._pods._client.delete_all(backend._pods._path, labelSelector=backend._pods.selector)
shell.ATTEMPTS = 1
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


def start(cluster, *flags):
    return cluster.python("-m", "efalaunch", *VERIFY, *flags)


def verify(cluster, *flags):
    process = start(cluster, *flags)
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
    cluster.create(*others)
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
        "UnschedulablePendingReboot --overwrite --context test"
    )
    jobs = json.loads((tmp_path / "run/run.json").read_text())["jobs"]
    assert [(job["nodes"], job["exit_code"]) for job in jobs] == [(list(NODES), 0)] * 4
    assert '"correct": true' in (tmp_path / "run/nodes/gpu-3/all_gather.nccl.log").read_text()
    assert " on      gpu-3 device " in (tmp_path / "run/tests/all_gather.out").read_text()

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
    assert (late["trouble"], seen["flood"], seen["older"]) == ("timeout", "overflow", streams)
    # Bit 14 is IPC_LOCK.
    assert seen["lacks"]["stdout"].split() == ["CapEff:", f"{1 << 14:016x}"]
    assert (gone["trouble"], gone["cut_off"]) == ("unreachable", True)


def test_refusals_come_in_kubernetes_s_words(cluster):
    cluster.kubeconfig("nobody", {"token": "nobody"})
    cluster.kubeconfig("expired", {"token": "a-token-of-yesterday"})
    limits = {"limits": [{"type": "Container", "default": {"memory": "64Mi"}}]}
    cluster.create(
        *namespace("guarded", labels={"pod-security.kubernetes.io/enforce": "baseline"}),
        # It keeps its pods to nodes that do not exist.
        *namespace("penned", annotations={"scheduler.alpha.kubernetes.io/node-selector": "a=b"}),
        *namespace("limited"),
        thing("LimitRange", "small", namespace="limited") | {"spec": limits},
    )
    cases = {
        "/bin/false has no PyTorch": ["service-account", "--container-python", "/bin/false"],
        'User "nobody" cannot list resource "nodes"': ["nobody"],
        "does not take the credentials: Unauthorized": ["expired"],
        'cannot deletecollection resource "pods"': ["user", "--namespace", "guarded"],
        'violates PodSecurity "baseline:latest"': ["admin", "--namespace", "guarded"],
        "less than or equal to memory limit of 64Mi": ["admin", "--namespace", "limited"],
        "didn't match Pod's node affinity/selector": ["admin", "--namespace", "penned"],
        "unable to parse requirement": ["user", "--selector", "a b c"],
        "127.0.0.1:9: connect: connection refused": ["user", "--container", "127.0.0.1:9/absent:1"],
    }
    command = json.dumps([*VERIFY, *ONE])
    process = cluster.python("-c", EACH, command, json.dumps(list(cases.values())))
    out, errors = process.communicate(timeout=900)
    assert process.returncode == 0, errors
    for words, code, said in zip(cases, out.split(), errors.split("\0")[:-1], strict=True):
        assert (code, words in " ".join(said.split())) == ("2", True), said
    assert not list(cluster.folder.glob("efalaunch-runs/*"))


def thing(kind, name, **metadata):
    return {"apiVersion": "v1", "kind": kind, "metadata": {"name": name, **metadata}}


def namespace(name, **metadata):
    return thing("Namespace", name, **metadata), thing("ServiceAccount", "default", namespace=name)


def running(cluster):
    return [pod for pod in cluster.pods() if pod["status"]["phase"] == "Running"]


def test_an_interrupted_run_removes_its_pods(cluster):
    process = start(cluster, *ONE)
    cluster.wait_for(cluster.pods, "a pod")
    process.send_signal(signal.SIGTERM)
    process.communicate(timeout=300)
    assert process.returncode in (130, 143)


def test_a_killed_run_s_pod_ends_by_itself_and_the_next_run_removes_it(cluster):
    process = start(cluster, "--selector", "kubernetes.io/hostname in (gpu-1, gpu-2)")
    first, second = cluster.wait_for(lambda: (pods := running(cluster))[1:] and pods, "pods")
    process.kill()
    process.communicate()
    assert ORPHAN_SECONDS < first["spec"]["activeDeadlineSeconds"] < 86400

    # Time is hurried: one's deadline is brought forward, and the other's sleeps are cut short.
    patch = json.dumps({"spec": {"activeDeadlineSeconds": 1}})
    cluster.kubectl("patch", "pod", first["metadata"]["name"], "-p", patch)
    hurry = "ln -sf /bin/true /bin/sleep; kill $(cat /proc/1/task/1/children)"
    cluster.kubectl("exec", second["metadata"]["name"], "--", "sh", "-c", hurry, check=False)
    cluster.wait_for(lambda: not running(cluster), "the pods to end")
    assert [pod["status"]["phase"] for pod in cluster.pods()] == ["Failed", "Succeeded"]

    assert verify(cluster, *ONE, "--container-python", "absent")[0] == 2
