"""What Kubernetes says of its nodes, and which of them can be tested. It makes no call."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from efalaunch.model.cluster import Node
from efalaunch.model.findings import Finding
from efalaunch.model.hardware import KNOWN_HARDWARE
from efalaunch.model.options import MAX_NODES, require
from efalaunch.util.text import name_list, natural_key

GPU, EFA = "nvidia.com/gpu", "vpc.amazonaws.com/efa"
HUGE_PAGES, MEMORY, PODS = "hugepages-2Mi", "memory", "pods"
HYPERPOD_HEALTH = "sagemaker.amazonaws.com/node-health-status"
#: The taints that keep other work off GPU nodes.
USUAL_TAINTS = (GPU, EFA, "aws.amazon.com/efa")

_TYPE = "node.kubernetes.io/instance-type"
_LAYERS = tuple(f"topology.k8s.aws/network-node-layer-{number}" for number in (1, 2, 3, 4))
_MOST_HUGE_PAGES, _MOST_MEMORY = 5120 << 20, 8 << 30
_DEVICES = {
    GPU: ("gpu-missing", "GPUs", "NVIDIA's device plugin"),
    EFA: ("efa-missing", "EFA devices", "AWS's EFA device plugin"),
}
_QUANTITY = re.compile(r"([+-]?[0-9.]+(?:[eE][+-]?[0-9]+)?)([numkKMGTPE]?)(i?)")


def quantity(text: object) -> int:
    """A Kubernetes quantity, such as 5120Mi or 1e3, rounded down."""
    found = _QUANTITY.fullmatch(str(text))
    if not found:
        return 0
    power = "num_kMGTPE".index(found[2].replace("K", "k") or "_") - 3
    return int(Decimal(found[1]) * Decimal(1024 if found[3] else 1000) ** power)


@dataclass(frozen=True)
class KubeNode:
    """A node, and what the pods on it have left free."""

    node: Node
    labels: Mapping[str, str]
    allocatable: Mapping[str, int]
    free: Mapping[str, int]
    #: The pods that hold GPUs or EFA devices, as namespace/name.
    holders: tuple[str, ...]
    cordoned: bool
    #: Why it is not ready; "" if it is.
    unready: str
    #: The keys of the taints that keep pods off it.
    taints: tuple[str, ...]

    @property
    def name(self) -> str:
        """Its name in Kubernetes."""
        return self.node.name

    @property
    def type(self) -> str:
        """Its EC2 instance type; "" if it has no label for that."""
        return self.labels.get(_TYPE, "").removeprefix("ml.")

    @property
    def hyperpod(self) -> bool:
        """Whether SageMaker HyperPod manages it."""
        return HYPERPOD_HEALTH in self.labels or self.labels.get(_TYPE, "").startswith("ml.")

    @property
    def requests(self) -> dict[str, int]:
        """What our pod asks for: every device, and the memory that it can have."""
        wanted = {
            GPU: self.allocatable[GPU],
            EFA: self.allocatable[EFA],
            HUGE_PAGES: min(_MOST_HUGE_PAGES, max(0, self.free[HUGE_PAGES])) >> 21 << 21,
            MEMORY: min(_MOST_MEMORY, self.allocatable[MEMORY] // 8),
        }
        return {name: amount for name, amount in wanted.items() if amount}


def read_nodes(nodes: Iterable[Any], pods: Iterable[Any]) -> list[KubeNode]:
    """From the API's nodes, and its pods that have not ended."""
    by_node = defaultdict(list)
    for pod in pods:
        by_node[pod["spec"].get("nodeName")].append(pod)
    found = (_read_node(node, by_node[node["metadata"]["name"]]) for node in nodes)
    return sorted(found, key=lambda each: natural_key(each.name))


def _read_node(node: Any, pods: Sequence[Any]) -> KubeNode:
    name, labels = node["metadata"]["name"], node["metadata"].get("labels", {})
    spec, status = node.get("spec", {}), node.get("status", {})
    allocatable = {
        key: quantity(status.get("allocatable", {}).get(key, 0))
        for key in (GPU, EFA, HUGE_PAGES, MEMORY, PODS)
    }
    free, holders = dict(allocatable), []
    for pod in pods:
        held = {key: _requested(pod["spec"], key) for key in allocatable} | {PODS: 1}
        free = {key: free[key] - held[key] for key in free}
        if held[GPU] or held[EFA]:
            holders.append(f"{pod['metadata']['namespace']}/{pod['metadata']['name']}")
    addresses = (a["address"] for a in status.get("addresses", ()) if a["type"] == "InternalIP")
    instance = re.search(r"\bi-[0-9a-f]{8,17}$", spec.get("providerID", ""))
    ready: Any = next((c for c in status.get("conditions", ()) if c["type"] == "Ready"), {})
    return KubeNode(
        node=Node(
            name,
            next(addresses, name),
            instance[0] if instance else None,
            topology=tuple(labels[layer] for layer in _LAYERS if layer in labels),
        ),
        labels=labels,
        allocatable=allocatable,
        free=free,
        holders=tuple(holders),
        cordoned=bool(spec.get("unschedulable")),
        unready="" if ready.get("status") == "True" else ready.get("message") or "no status",
        taints=tuple(t["key"] for t in spec.get("taints", ()) if t["effect"] != "PreferNoSchedule"),
    )


def _requested(spec: Any, key: str) -> int:
    """As the scheduler counts: sidecars add up, and other init containers run one at a time."""
    running = peak = 0
    for container in spec.get("initContainers", ()):
        peak = max(peak, running + (amount := _own_request(container, key)))
        running += amount if container.get("restartPolicy") == "Always" else 0
    running += sum(_own_request(container, key) for container in spec["containers"])
    overhead = quantity(spec.get("overhead", {}).get(key, 0))
    return max(running, peak, _own_request(spec, key)) + overhead


def _own_request(holder: Any, key: str) -> int:
    return quantity(holder.get("resources", {}).get("requests", {}).get(key, 0))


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
        f"See `kubectl get nodes -L {_TYPE}`, and check --context and --selector.",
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
    if node.type not in (type, ""):
        remedy = "Test each instance type on its own, with --selector."
        return left_alone(node.name, "type-mismatch", f"it is a {node.type}, not a {type}", remedy)
    again = "Test again when it takes pods."
    if node.unready:
        return left_alone(node.name, "node-unavailable", "it is not ready", again, [node.unready])
    for resource, (id, noun, plugin) in _DEVICES.items():
        if (count := node.allocatable[resource]) < expected[resource]:
            return Finding(
                id=id,
                severity="error",
                summary=f"The node advertises {count} of {expected[resource]} {noun}.",
                remedy=f"Replace it, unless the log of {plugin} there shows another cause.",
                nodes=(node.name,),
                evidence=(f"allocatable {resource}: {count}",),
                action="replace",
                blames=True,
            )
    if node.cordoned:
        return left_alone(node.name, "node-unavailable", "it is cordoned", again)
    if (health := node.labels.get(HYPERPOD_HEALTH, "Schedulable")) != "Schedulable":
        return left_alone(node.name, "node-unavailable", f"HyperPod has it as {health}", again)
    if taints := [key for key in node.taints if key not in tolerated]:
        remedy = f"To test it all the same, add --tolerate {taints[0]}."
        return left_alone(node.name, "node-unavailable", f"it has the taint {taints[0]}", remedy)
    again = "Test again when it is idle."
    if node.holders:
        why = "other pods hold its GPUs or EFA devices"
        return left_alone(node.name, "gpus-busy", why, again, node.holders)
    # The scheduler would make room by evicting pods of lower priority.
    if node.free[MEMORY] < node.requests.get(MEMORY, 0) or node.free[PODS] < 1:
        return left_alone(node.name, "node-unavailable", "it has no room for another pod", again)
    return None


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
