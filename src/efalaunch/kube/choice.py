"""Which nodes can be tested, and what is held against the others. It makes no call."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from efalaunch.kube.manifest import NAME, RUN
from efalaunch.kube.nodes import EFA, GPU, HYPERPOD_HEALTH, MEMORY, PODS, TYPE, KubeNode
from efalaunch.model.findings import Finding
from efalaunch.model.hardware import KNOWN_HARDWARE
from efalaunch.model.options import MAX_NODES, require
from efalaunch.util.text import name_list

#: The taints that keep other work off GPU nodes.
USUAL_TAINTS = (GPU, EFA, "aws.amazon.com/efa")

_DEVICES = {
    GPU: ("gpu-missing", "GPUs", "NVIDIA's device plugin"),
    EFA: ("efa-missing", "EFA devices", "AWS's EFA device plugin"),
}
_ONCE_OPEN, _ONCE_IDLE = "Test again when it takes pods.", "Test again when it is idle."


@dataclass(frozen=True)
class Choice:
    """The nodes that a pass has to cover."""

    nodes: tuple[KubeNode, ...]
    #: The type that they are held to; "" if it is not known.
    type: str
    #: Those that get no pod, each with the reason.
    unavailable: Mapping[str, Finding]


def choose(
    nodes: Sequence[KubeNode], selector: str | None, type: str | None, tolerated: Collection[str]
) -> Choice:
    """Without a selector, the nodes that have GPUs and EFA, or whose type should have."""
    equipped = [node for node in nodes if node.allocatable[GPU] and node.allocatable[EFA]]
    if not selector:
        # Many clusters also run small GPU types, on which nobody meant to have EFA.
        kinds = {node.type for node in equipped} or KNOWN_HARDWARE.keys()
        nodes = [node for node in nodes if node.type in kinds and (node.type or node in equipped)]
    require(
        nodes,
        f"No node matches --selector {selector}." if selector else "No node has GPUs and EFA.",
        f"See `kubectl get nodes -L {TYPE}`, and check --context and --selector.",
    )
    require(
        len(nodes) <= MAX_NODES,
        f"{len(nodes):,} nodes are over the limit of {MAX_NODES:,}.",
        "Pick some of them with --selector.",
    )
    for resource, (_, _, plugin) in _DEVICES.items():
        require(
            any(node.allocatable[resource] for node in nodes),
            f"None of {name_list(node.name for node in nodes)} advertises {resource}.",
            f"Install {plugin}. Devices from dynamic resource allocation cannot be claimed.",
        )
    type = type or Counter(node.type for node in equipped or nodes).most_common(1)[0][0]
    if hardware := KNOWN_HARDWARE.get(type):
        expected = {GPU: hardware.gpus, EFA: hardware.efa_devices}
    else:
        alike = [node for node in nodes if node.type == type]
        expected = {key: max(1, *(node.allocatable[key] for node in alike)) for key in _DEVICES}
    reasons = {node.name: _obstacle(node, type, expected, tolerated) for node in nodes}
    return Choice(tuple(nodes), type, {name: why for name, why in reasons.items() if why})


def _obstacle(
    node: KubeNode, type: str, expected: Mapping[str, int], tolerated: Collection[str]
) -> Finding | None:
    def unavailable(why: str, remedy: str, evidence: Sequence[str] = ()) -> Finding:
        return left_alone(node.name, "node-unavailable", why, remedy, evidence)

    if node.type not in (type, ""):
        remedy = "Test each instance type on its own, with --selector."
        return left_alone(node.name, "type-mismatch", f"it is a {node.type}, not a {type}", remedy)
    if node.unready:
        return unavailable("it is not ready", _ONCE_OPEN, [node.unready])
    if node.gpu_parts:
        remedy = "NCCL needs whole GPUs. Turn MIG or sharing off, or leave it out with --selector."
        return unavailable("its GPUs are split or shared", remedy, node.gpu_parts)
    closed = _closed(node, tolerated)
    short = [resource for resource in _DEVICES if node.allocatable[resource] < expected[resource]]
    for resource in short:
        # No device at all is also how it looks while the plugin starts, or is kept off the node.
        if node.allocatable[resource] or not (closed or node.just_ready):
            return _missing(node, resource, expected[resource])
    if closed:
        return unavailable(*closed)
    if short:
        why = f"it has just become ready, and does not yet advertise {name_list(short)}"
        return unavailable(why, "Test again in a few minutes.")
    if node.reported:
        remedy = "See `kubectl describe node`. With automatic repair, EKS reboots or replaces it."
        return unavailable("EKS's node monitoring agent reports a fault", remedy, node.reported)
    if node.holders:
        why = "other pods hold its GPUs or EFA devices"
        return left_alone(node.name, "gpus-busy", why, _when_busy(node.holders), node.holders)
    # The scheduler would make room by evicting pods of lower priority.
    if node.free[MEMORY] < node.requests.get(MEMORY, 0) or node.free[PODS] < 1:
        return unavailable("it has no room for another pod", _ONCE_IDLE)
    return None


def _closed(node: KubeNode, tolerated: Collection[str]) -> tuple[str, str] | None:
    """Why somebody keeps pods off the node, and the remedy."""
    if node.cordoned:
        return "it is cordoned", _ONCE_OPEN
    if (health := node.labels.get(HYPERPOD_HEALTH, "Schedulable")) != "Schedulable":
        return f"HyperPod has it as {health}", _ONCE_OPEN
    if taint := next((key for key in node.taints if key not in tolerated), None):
        return f"it has the taint {taint}", f"To test it all the same, add --tolerate {taint}."
    return None


def _missing(node: KubeNode, resource: str, expected: int) -> Finding:
    """Only a device that the node does not have at all calls for another node."""
    id, noun, plugin = _DEVICES[resource]
    count, present = node.allocatable[resource], node.capacity[resource]
    absent = count > 0 and present < expected
    step = "Replace" if absent else "Reboot"
    return Finding(
        id=id,
        severity="error",
        summary=f"The node advertises {count} of {expected} {noun}.",
        remedy=f"{step} it, unless the log of {plugin} there shows another cause.",
        nodes=(node.name,),
        evidence=(f"{resource}: capacity {present}, allocatable {count}",),
        action="replace" if absent else "reboot",
        blames=True,
    )


def _when_busy(holders: Sequence[str]) -> str:
    for holder in holders:
        if ours := re.fullmatch(rf"(.+)/{NAME}-([0-9a-f]{{8}})-[0-9]+", holder):
            return (
                "Another run of efalaunch has it. If that was killed, run `kubectl delete pods "
                f"--namespace {ours[1]} --selector {RUN}={ours[2]}`."
            )
    return _ONCE_IDLE


def left_alone(node: str, id: str, why: str, remedy: str, evidence: Sequence[str] = ()) -> Finding:
    """The finding for a node that was not tested, and is not blamed."""
    return Finding(
        id=id,
        severity="warning",
        summary=f"The node was not tested: {why}.",
        remedy=remedy,
        nodes=(node,),
        evidence=tuple(evidence[:8]),
        action="retest",
        unproven=True,
    )
