"""The real back end and campaign, over an API server and pods that are in memory."""

import re
import threading
from collections import Counter
from functools import cache, partial

import pytest

import efalaunch
from efalaunch.backends import kubernetes
from efalaunch.errors import UsageError
from efalaunch.jobs.job import JobOutcome
from efalaunch.kube import pods
from efalaunch.kube.nodes import GPU, HYPERPOD_HEALTH
from efalaunch.model.progress import Progress
from efalaunch.model.remote import Outcome
from tests.acceptance import memory
from tests.kube import objects
from tests.kube.pod import PodNode

RUNNING = {"phase": "Running", "podIP": "10.2.0.1"}


class Api:
    """Stands for the kubeconfig and the client. Each pod at once gets its node's `statuses`."""

    context, namespace = "prod", "default"

    def __init__(self, cluster):
        self.nodes = {machine.name: objects.node(machine.name) for machine in cluster}
        self.others, self.events, self.ours, self.statuses = [], [], [], {}
        self.calls = Counter()
        self.limits, self.refusal = {}, None

    def items(self, path, **query):
        self.calls["list"] += 1
        lists = {"/api/v1/nodes": self.nodes.values(), "/api/v1/pods": self.others}
        return list(lists.get(path, self.events if path.endswith("events") else self.ours))

    def create(self, path, pod):
        if self.refusal and self.ours:
            raise self.refusal
        (name,) = re.findall(r"node-\d+", str(pod["spec"]["affinity"]))
        pod["spec"]["containers"][0]["resources"]["limits"] |= self.limits
        self.ours.append(pod | {"status": self.statuses.get(name, RUNNING)})

    def watch(self, path, seconds, **query):
        self.calls["watch"] += 1
        return (("ADDED", pod) for pod in self.ours)

    def delete_all(self, path, **query):
        self.calls["delete"] += 1
        self.ours = []

    def close(self):
        pass


@pytest.fixture(scope="module")
def printed(tmp_path_factory):
    @cache
    def printed(type):
        node = PodNode(tmp_path_factory.mktemp("pod"), type)
        return tuple(text.replace(str(node.root), "") for text in node.printed())

    return printed


@pytest.fixture
def build(tmp_path, monkeypatch, printed):
    def build(size):
        cluster = memory.Cluster(tmp_path / str(size), size)
        cluster.check_permission = lambda pod: None
        api = Api(cluster)
        monkeypatch.setattr(memory, "_printed", printed)
        monkeypatch.setattr(kubernetes, "Kubeconfig", lambda context: api)
        monkeypatch.setattr(kubernetes, "Client", lambda config: api)
        monkeypatch.setattr(pods, "PodShell", lambda *_: cluster)
        monkeypatch.setattr(kubernetes, "PodLauncher", lambda _, env, *rest: Launcher(cluster, env))
        return cluster, api

    return build


class Launcher(memory.MemoryLauncher):
    lacks = kubernetes.PodLauncher.lacks


def verify(cluster, **options):
    result = efalaunch.verify(kubernetes=True, container="train:1", out=cluster.folder, **options)
    return memory.Tested(result.record)


def test_healthy_nodes_pass_through_pytorch_even_when_strict(build):
    cluster, api = build(3)
    tested = verify(cluster, strict=True, level="deep")
    assert (tested.verdict, tested.nodes("good"), api.ours) == ("pass", [0, 1, 2], [])
    assert set(tested.ids("warning")) == {"check-not-made"}
    listed = " ".join(finding.summary for finding in tested.record.findings)
    assert all(words in listed for words in ("kernel log", "DCGM", "each EFA device"))
    names = {test.name for test in tested.record.tests}
    assert names >= {"node_all_reduce", "pair", "reduce_scatter", "alltoall_split"}
    assert {job.launches[job.nodes[0]].argv[0] for job in cluster.jobs} == {"torch_perf.py"}
    assert efalaunch.rejudge(cluster.folder).record.findings == tested.record.findings


def test_among_48_nodes_each_fault_is_blamed_on_its_own_node(build):
    small, few = build(2)
    verify(small, level="quick")
    cluster, api = build(48)
    cluster[5].speed = 0.5
    cluster[17].edit("log", "Using network Libfabric", "Using network Socket")
    cluster[23].edit("probe", r"(?m)^(gpus: .*)570\.172\.08", r"\g<1>550.90.07")
    cluster[24].edit("probe", "aws-ofi-nccl 1.16.2", "aws-ofi-nccl 1.17.0")
    api.nodes["node-5"] = objects.node("node-5", "ml.p5.48xlarge")
    api.nodes["node-30"] = objects.node("node-30", efa=31)
    api.nodes["node-31"] = objects.node("node-31", unschedulable=True)
    api.others.append(objects.pod("training", "node-32", {GPU: "8"}))

    tested = verify(cluster)

    assert (tested.verdict, tested.nodes("bad")) == ("fail", [5, 17, 23, 30])
    assert (tested.nodes("unknown"), len(tested.nodes("good"))) == ([31, 32], 42)
    assert tested.record.pair_rounds <= 5
    assert not {"node-30", "node-31", "node-32"} & {node for node, _ in cluster.titles}
    assert tested.record.next_steps[:4] == (
        "kubectl label node node-5 sagemaker.amazonaws.com/node-health-status="
        "UnschedulablePendingReplacement --overwrite --context prod",
        *(f"kubectl cordon node-{n} --context prod" for n in (17, 23, 30)),
    )
    assert (api.calls, api.ours) == (few.calls, [])


def test_hyperpod_is_asked_to_destroy_only_a_node_that_needs_replacing(build):
    cluster, api = build(6)
    hyperpod = partial(objects.node, type="ml.p5.48xlarge")
    api.nodes = {name: hyperpod(name) for name in api.nodes}
    api.nodes["node-0"] = hyperpod("node-0", efa=0)
    cluster[1].edit("log", "Using network Libfabric", "Using network Socket")
    pending = {HYPERPOD_HEALTH: "UnschedulablePendingReboot"}
    api.nodes["node-2"] = hyperpod("node-2", gpus=7, labels=pending)
    tested = verify(cluster, level="quick")
    assert tested.nodes("bad") == [0, 1, 2]
    assert [step for step in tested.record.next_steps if step.startswith("kubectl")] == [
        f"kubectl label node node-0 {HYPERPOD_HEALTH}=UnschedulablePendingReboot --overwrite "
        "--context prod",
        "kubectl cordon node-1 --context prod",
    ]


def test_a_run_without_proof_in_nccl_s_logs_does_not_pass(build):
    cluster, _ = build(2)
    for machine in cluster:
        machine.edit("log", r"(?s).+", "")
    tested = verify(cluster, level="quick")
    assert (tested.verdict, tested.nodes("good")) == ("inconclusive", [])


def test_an_image_that_is_off_efa_everywhere_is_at_fault_and_no_node(build):
    cluster, _ = build(2)
    seen = 'efalaunch-survey {"python": "python3", "torch": "2.8.0", "plugins": []}\n'
    for machine in cluster:
        machine.edit("log", r"(?m)^.*NET/OFI.*\n", "").edit("log", "Libfabric", "Socket")
        machine.answers["own-image"] = JobOutcome("python3", "exited", 0, seen)
    tested = verify(cluster, level="quick")
    assert (tested.verdict, tested.nodes("bad"), tested.record.next_steps) == ("fail", [], ())
    assert "Dockerfile" in tested.finding("container-no-plugin").remedy


def test_pods_get_a_heartbeat_while_the_run_lasts(build, monkeypatch):
    cluster, _ = build(2)
    monkeypatch.setattr(pods, "ORPHAN_SECONDS", 0.05)
    beat = threading.Event()
    cluster[1].answers["keep the pod"] = beat.set
    cluster[0].answers["probe"] = lambda: beat.wait(60) and None
    verify(cluster, level="quick")
    assert beat.is_set()


def test_short_nodes_are_blamed_although_no_other_could_be_tested(build):
    cluster, api = build(3)
    api.nodes |= {name: objects.node(name, gpus=7) for name in ("node-0", "node-1")}
    api.others.append(objects.pod("training", "node-2", {GPU: "8"}))
    assert verify(cluster).nodes("bad") == [0, 1]
    assert cluster.titles == []


def test_a_node_whose_pod_does_not_start_is_unproven_and_the_rest_are_tested(build):
    cluster, api = build(4)
    api.statuses["node-2"] = {"phase": "Failed", "reason": "UnexpectedAdmissionError"}
    api.statuses["node-1"] = RUNNING | {
        "containerStatuses": [{"name": "test", "imageID": "sha256:0ld"}]
    }
    cluster[3].answers["equip"] = Outcome(1, stderr="/tmp cannot be written\n")
    api.limits = {"cpu": "500m"}
    tested = verify(cluster, level="quick")
    assert (tested.verdict, tested.nodes("good")) == ("inconclusive", [0, 1])
    said = [f.evidence for f in tested.record.findings if f.id == "pod-not-started"]
    assert sorted(said) == [("/tmp cannot be written",), ("UnexpectedAdmissionError",)]
    assert "cpu: 500m" in tested.finding("pod-limited").summary
    assert "sha256:0ld: 1 node" in tested.finding("image-differs").evidence


def test_events_explain_a_pod_that_is_never_created(build):
    cluster, api = build(1)
    waiting = {"state": {"waiting": {"reason": "ContainerCreating"}}}
    api.statuses["node-0"] = {"phase": "Pending", "containerStatuses": [waiting]}

    def watch(*_, **__):
        about = {"name": api.ours[0]["metadata"]["name"]}
        api.events = [{"involvedObject": about, "message": "failed to assign an IP address"}]
        yield "ADDED", api.ours[0]

    api.watch = watch
    with pytest.raises(UsageError, match="ContainerCreating: failed to assign an IP address"):
        verify(cluster, connect_timeout=1)
    assert (api.ours, list(cluster.folder.glob("*"))) == ([], [])


def test_a_refusal_halfway_removes_the_pods_that_were_made(build, monkeypatch):
    cluster, api = build(3)
    monkeypatch.setattr(pods, "WIDTH", 1)
    api.refusal = UsageError("exceeded quota")
    with pytest.raises(UsageError, match="exceeded quota"):
        verify(cluster)
    assert api.ours == []


def test_pods_that_cannot_be_removed_are_announced(build):
    cluster, api = build(2)
    warnings, progress = [], Progress()
    progress.warn = warnings.append

    def expire():
        def refuse(*_, **__):
            raise UsageError("Unauthorized.")

        api.delete_all = refuse

    cluster[0].answers["probe"] = expire
    verify(cluster, level="quick", progress=progress)
    assert re.search(r"Unauthorized. Run: kubectl delete pods .* efalaunch/run=\w+", warnings[-1])
