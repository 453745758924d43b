"""Which nodes get a pod, what the pod asks for, and how long to wait for it."""

import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from efalaunch.errors import UsageError
from efalaunch.kube.choice import USUAL_TAINTS, choose
from efalaunch.kube.manifest import hostnames, pod_for
from efalaunch.kube.nodes import EFA, GPU, HYPERPOD_HEALTH, read_nodes
from efalaunch.kube.startup import PATIENCE, PULL_PATIENCE, Startup, Status, status_of
from efalaunch.model.options import TargetOptions
from tests.kube.objects import node, pod


def chosen(nodes, pods=(), selector=None, type=None, tolerated=USUAL_TAINTS):
    return choose(read_nodes(nodes, pods), selector, type, tolerated)


def taint(key, effect="NoSchedule"):
    return {"taints": [{"key": key, "effect": effect}]}


def test_a_hyperpod_node_s_type_topology_and_instance():
    layers = {f"topology.k8s.aws/network-node-layer-{n}": f"nn-{n}" for n in (3, 1, 2)}
    provider = "aws:///use2-az2/sagemaker/cluster/hyperpod-abc123-i-0123456789abcdef0"
    choice = chosen([node("a", "ml.p5.48xlarge", labels=layers, providerID=provider)])
    (only,) = choice.nodes
    assert (choice.type, only.hyperpod, choice.unavailable) == ("p5.48xlarge", True, {})
    assert only.node.topology == ("nn-1", "nn-2", "nn-3")
    assert only.node.instance_id == "i-0123456789abcdef0"


@pytest.mark.parametrize(
    ("differences", "id", "words"),
    [
        ({"gpus": 7}, "gpu-missing", "7 of 8 GPUs"),
        ({"efa": 31}, "efa-missing", "31 of 32 EFA devices"),
        ({"gpus": 0, "efa": 0}, "gpu-missing", "0 of 8"),
        ({"gpus": 0, "ready": "Unknown"}, "node-unavailable", "not ready"),
        ({"gpus": 0, "since": time.time() + 3600}, "node-unavailable", "in a few minutes"),
        ({"gpus": 0, "efa": 31, "since": time.time() + 3600}, "efa-missing", "31 of 32"),
        ({"gpus": 0, "unschedulable": True}, "node-unavailable", "cordoned"),
        ({"gpus": 7, "unschedulable": True}, "gpu-missing", "7 of 8"),
        ({"efa": 0, **taint("team")}, "node-unavailable", "--tolerate team"),
        ({"unschedulable": True}, "node-unavailable", "cordoned"),
        ({"labels": {HYPERPOD_HEALTH: "Unschedulable"}}, "node-unavailable", "HyperPod"),
        (taint("team"), "node-unavailable", "--tolerate team"),
        ({"type": "p4d.24xlarge", "efa": 4}, "type-mismatch", "p4d.24xlarge, not a p5.48xlarge"),
    ],
)
def test_a_node_that_gets_no_pod(differences, id, words):
    ((name, why),) = chosen([node("a"), node("b"), node("c", **differences)]).unavailable.items()
    assert (name, why.id, why.nodes) == ("c", id, ("c",))
    assert words in why.summary + why.remedy
    assert why.blames == id.endswith("-missing") != why.unproven


def test_only_a_device_that_is_not_there_at_all_calls_for_another_node():
    nodes = [node("absent", gpus=7), node("no-plugin", efa=0), node("xid", gpus=7), node("whole")]
    nodes[2]["status"]["capacity"][GPU] = "8"
    actions = {name: why.action for name, why in chosen(nodes).unavailable.items()}
    assert actions == {"absent": "replace", "no-plugin": "reboot", "xid": "reboot"}


@pytest.mark.parametrize("part", ["nvidia.com/mig-1g.10gb", "nvidia.com/gpu.shared"])
def test_gpus_that_are_split_or_shared_are_not_missing(part):
    split, whole_again = node("a", gpus=6), node("b")
    split["status"]["allocatable"][part] = "14"
    whole_again["status"]["allocatable"][part] = "0"
    (why,) = chosen([split, whole_again]).unavailable.values()
    assert (why.nodes, why.blames, why.evidence) == (("a",), False, (part,))


def test_a_fault_that_eks_s_agent_reports_keeps_a_node_from_passing():
    nodes = [node("a"), node("b")]
    for each, state in zip(nodes, ("True", "False"), strict=True):
        each["status"]["conditions"] += [
            {"type": "AcceleratedHardwareReady", "status": state, "reason": "NvidiaXID79Error"},
            {"type": "MemoryPressure", "status": "False"},
        ]
    (why,) = chosen(nodes).unavailable.values()
    assert (why.nodes, why.unproven) == (("b",), True)
    assert why.evidence == ("AcceleratedHardwareReady: NvidiaXID79Error",)


def test_a_killed_run_s_pod_comes_with_the_command_that_removes_it():
    left = pod("efalaunch-0a1b2c3d-17", "a", {GPU: "8"})
    (why,) = chosen([node("a")], [left]).unavailable.values()
    assert "--namespace efalaunch --selector efalaunch/run=0a1b2c3d`" in why.remedy


def test_the_pod_asks_only_for_cpus_that_are_free():
    pods = [pod("etl", "a", {"cpu": "181"}), pod("etl", "b", {"cpu": "191"})]
    pods += [pod(f"agent-{n}", "a", {"cpu": "250m"}) for n in range(20)]
    choice = chosen(map(node, "ab"), pods)
    assert ([n.requests.get("cpu") for n in choice.nodes], choice.unavailable) == ([2, None], {})


def test_usual_tolerated_and_soft_taints_are_no_obstacle():
    nodes = [node("a", **taint(GPU)), node("b", **taint("team"))]
    nodes.append(node("c", **taint("spare", "PreferNoSchedule")))
    assert chosen(nodes, tolerated=(*USUAL_TAINTS, "team")).unavailable == {}


def test_other_pods_are_never_pushed_out():
    sidecar = pod("x", "", {"memory": "1000Gi"})["spec"]["containers"][0]
    pods = [
        pod("training", "a", {GPU: "1"}),
        pod("storage", "b", {EFA: "1"}),
        pod(
            "cache",
            "c",
            {"memory": "985Gi"},
            initContainers=[sidecar | {"restartPolicy": "Always"}],
        ),
        pod("cache", "d", {"memory": "985Gi", "hugepages-2Mi": "8Gi"}, initContainers=[sidecar]),
    ]
    choice = chosen(map(node, "abcd"), pods)
    ids = {name: why.id for name, why in choice.unavailable.items()}
    assert ids == {"a": "gpus-busy", "b": "gpus-busy", "c": "node-unavailable"}
    assert choice.nodes[3].requests["hugepages-2Mi"] == (10256 - 8192) << 20


def test_without_a_selector_only_types_that_have_efa_here_count():
    nodes = [node("a"), node("b", efa=0), node("web", "m5.large", 0, 0)]
    nodes += [node(f"serve-{n}", "g5.12xlarge", 4, 0) for n in range(3)]
    assert [each.name for each in chosen(nodes).nodes] == ["a", "b"]
    assert chosen(nodes, selector="team=x").type == "p5.48xlarge"


def test_an_unknown_type_is_held_to_its_peers():
    choice = chosen([node("a", "p9.48xlarge", 16, 64), node("b", "p9.48xlarge", 16, 63)])
    assert [why.summary for why in choice.unavailable.values()] == [
        "The node advertises 63 of 64 EFA devices."
    ]


@pytest.mark.parametrize(
    ("nodes", "selector", "words"),
    [
        ([], "a=b", "No node matches"),
        ([node("web", "m5.large", 0, 0)], None, "No node has GPUs and EFA"),
        ([node("a", efa=0), node("b", efa=0)], None, "Install AWS's EFA device plugin"),
        ([node(f"n{n}") for n in range(1001)], None, "over the limit"),
    ],
)
def test_nothing_to_test_is_an_error_and_blames_no_node(nodes, selector, words):
    with pytest.raises(UsageError, match=words):
        chosen(nodes, selector=selector)


@given(st.lists(st.tuples(st.integers(6, 8), st.integers(30, 32), st.booleans()), min_size=1))
def test_exactly_the_whole_and_idle_nodes_get_a_pod(states):
    nodes = [node(f"n{n}", gpus=gpus, efa=efa) for n, (gpus, efa, _) in enumerate(states)]
    pods = [pod("job", f"n{n}", {GPU: "1"}) for n, state in enumerate(states) if state[2]]
    spared = {f"n{n}" for n, state in enumerate(states) if state != (8, 32, False)}
    assert chosen(nodes, pods).unavailable.keys() == spared


def test_the_pod_takes_every_device_and_one_capability():
    (only,) = read_nodes([node("a")], [])
    spec = pod_for(only, "p", "run", "image:1", 99.5, USUAL_TAINTS)["spec"]
    (container,) = spec["containers"]
    limits = {GPU: "8", EFA: "32", "hugepages-2Mi": str(5120 << 20)}
    assert container["resources"] == {
        "limits": limits,
        "requests": limits | {"memory": str(8 << 30), "cpu": "16"},
    }
    assert container["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["IPC_LOCK"]}
    assert spec["activeDeadlineSeconds"] == 100
    assert not [key for key in spec if key.startswith("host") and key != "hostname"]


def test_pods_take_their_nodes_names_if_those_tell_them_apart():
    assert hostnames(["ip-10-0-3-7.ec2.internal", "i-0abc"]) == {
        "ip-10-0-3-7.ec2.internal": "ip-10-0-3-7",
        "i-0abc": "i-0abc",
    }
    assert hostnames(["gpu.rack-1", "gpu.rack-2"]) == hostnames(["a", "b" * 64]) == {}


def status(**fields):
    return status_of(pod("p", "a", {}) | {"status": {"phase": "Pending"} | fields})


def test_a_pod_that_cannot_start_says_why():
    refused = status(
        phase="Failed", reason="UnexpectedAdmissionError", message="no healthy devices"
    )
    assert refused == Status("failed", "UnexpectedAdmissionError: no healthy devices")
    ended = {"terminated": {"reason": "StartError", "message": '"sh": not found'}}
    assert status(phase="Failed", containerStatuses=[{"state": ended}]).said.endswith("not found")
    waiting = {"waiting": {"reason": "InvalidImageName"}}
    assert status(containerStatuses=[{"state": waiting}]).state == "failed"


def test_a_failed_pull_gets_longer_where_other_nodes_have_the_image():
    startup = Startup("ab")
    startup.update("a", Status("unpulled", "ErrImagePull: 429 Too Many Requests"), 10)
    assert startup.seconds_left(500) == float("inf")
    startup.update("b", Status("unpulled", "ErrImagePull"), 12)
    startup.update("a", Status("unpulled", "ImagePullBackOff"), 20)
    assert startup.seconds_left(20) == 12 + PATIENCE - 20
    assert "429" in startup.statuses["a"].said
    assert startup.update("b", Status("running"), 25)
    assert startup.seconds_left(25) == PULL_PATIENCE
    assert startup.update("a", Status("running"), 40)
    assert startup.seconds_left(40) == 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"selector": "a=b"}, "--selector needs --kubernetes"),
        ({"kubernetes": True, "slurm": True}, "cannot go with"),
        ({"kubernetes": True, "namespace": "a/../b"}, "not a namespace's name"),
        ({"kubernetes": True, "tolerate": ("team=x:NoSchedule",)}, "the key alone"),
    ],
)
def test_options_that_do_not_fit(options, words):
    with pytest.raises(UsageError, match=words):
        TargetOptions(**options)
