"""What Kubernetes says of its nodes, and what the pods on them leave free. It makes no call."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

from kubernetes.utils.quantity import parse_quantity

from efalaunch.model.cluster import Node
from efalaunch.util.text import natural_key

GPU, EFA = "nvidia.com/gpu", "vpc.amazonaws.com/efa"
HUGE_PAGES, MEMORY, CPU, PODS = "hugepages-2Mi", "memory", "cpu", "pods"
TYPE = "node.kubernetes.io/instance-type"
HYPERPOD_HEALTH = "sagemaker.amazonaws.com/node-health-status"
#: Seconds for which a node that has become ready may still be starting its device plugins.
PLUGIN_SECONDS = 600

_LAYERS = tuple(f"topology.k8s.aws/network-node-layer-{number}" for number in (1, 2, 3, 4))
#: What NVIDIA's plugin advertises in the place of GPUs that it splits by MIG, or shares.
_PART_OF_A_GPU = re.compile(r"nvidia\.com/(mig-.+|gpu\.shared)")
#: The conditions of EKS's node monitoring agent, which reads the kernel's log as a pod cannot.
_MONITORED = (
    *("AcceleratedHardwareReady", "NetworkingReady", "KernelReady"),
    *("StorageReady", "ContainerRuntimeReady"),
)
_MOST_HUGE_PAGES, _MOST_MEMORY = 5120 << 20, 8 << 30
#: A rank and its NCCL proxy thread both spin. With no request, any other pod could starve them.
_CPUS_PER_GPU = 2


@dataclass(frozen=True)
class KubeNode:
    """A node, and what the pods on it have left free."""

    node: Node
    labels: Mapping[str, str]
    #: Unlike `allocatable`, it includes the devices that their plugin holds to be unhealthy.
    capacity: Mapping[str, int]
    allocatable: Mapping[str, int]
    free: Mapping[str, int]
    #: The resources that are parts of its GPUs.
    gpu_parts: tuple[str, ...]
    #: The pods that hold GPUs or EFA devices, as namespace/name.
    holders: tuple[str, ...]
    cordoned: bool
    #: Why it is not ready; "" if it is.
    unready: str
    just_ready: bool
    #: The faults that EKS's node monitoring agent reports.
    reported: tuple[str, ...]
    #: The keys of the taints that keep pods off it.
    taints: tuple[str, ...]

    @property
    def name(self) -> str:
        """Its name in Kubernetes."""
        return self.node.name

    @property
    def type(self) -> str:
        """Its EC2 instance type; "" if it has no label for that."""
        return self.labels.get(TYPE, "").removeprefix("ml.")

    @property
    def hyperpod(self) -> bool:
        """Whether SageMaker HyperPod manages it."""
        return HYPERPOD_HEALTH in self.labels or self.labels.get(TYPE, "").startswith("ml.")

    @property
    def requests(self) -> dict[str, int]:
        """What our pod asks for: every device, and the memory and CPUs that it can have."""
        wanted = {
            GPU: self.allocatable[GPU],
            EFA: self.allocatable[EFA],
            HUGE_PAGES: min(_MOST_HUGE_PAGES, self.free[HUGE_PAGES]) >> 21 << 21,
            MEMORY: min(_MOST_MEMORY, self.allocatable[MEMORY] // 8),
            CPU: min(_CPUS_PER_GPU * self.allocatable[GPU], self.free[CPU] // 2),
        }
        return {name: amount for name, amount in wanted.items() if amount > 0}


def read_nodes(
    nodes: Iterable[Any], pods: Iterable[Any], now: datetime | None = None
) -> list[KubeNode]:
    """From the API's nodes, and its pods that have not ended."""
    by_node, now = defaultdict(list), now or datetime.now(UTC)
    for pod in pods:
        by_node[pod["spec"].get("nodeName")].append(pod)
    found = (_read_node(node, by_node[node["metadata"]["name"]], now) for node in nodes)
    return sorted(found, key=lambda each: natural_key(each.name))


def _read_node(node: Any, pods: Sequence[Any], now: datetime) -> KubeNode:
    name, labels = node["metadata"]["name"], node["metadata"].get("labels", {})
    spec, status = node.get("spec", {}), node.get("status", {})
    offered = status.get("allocatable", {})
    allocatable = {key: _amount(offered, key) for key in (GPU, EFA, HUGE_PAGES, MEMORY, CPU, PODS)}
    parts = tuple(key for key in offered if _PART_OF_A_GPU.fullmatch(key) and _amount(offered, key))
    free, holders = dict(allocatable), []
    for pod in pods:
        held = {key: _requested(pod["spec"], key) for key in free} | {PODS: Decimal(1)}
        free = {key: free[key] - held[key] for key in free}
        if held[GPU] or held[EFA]:
            holders.append(f"{pod['metadata']['namespace']}/{pod['metadata']['name']}")
    addresses = (a["address"] for a in status.get("addresses", ()) if a["type"] == "InternalIP")
    instance = re.search(r"\bi-[0-9a-f]{8,17}$", spec.get("providerID", ""))
    conditions = {each["type"]: each for each in status.get("conditions", ())}
    ready = conditions.get("Ready", {})
    since = ready.get("lastTransitionTime")
    return KubeNode(
        node=Node(
            name,
            next(addresses, name),
            instance[0] if instance else None,
            topology=tuple(labels[layer] for layer in _LAYERS if layer in labels),
        ),
        labels=labels,
        capacity={key: int(_amount(status.get("capacity", {}), key)) for key in (GPU, EFA)},
        allocatable={key: int(amount) for key, amount in allocatable.items()},
        free={key: int(amount) for key, amount in free.items()},
        gpu_parts=parts,
        holders=tuple(holders),
        cordoned=bool(spec.get("unschedulable")),
        unready="" if ready.get("status") == "True" else ready.get("message") or "no status",
        just_ready=bool(since)
        and (now - datetime.fromisoformat(since)).total_seconds() < PLUGIN_SECONDS,
        reported=tuple(
            ": ".join(filter(None, (kind, each.get("reason"), each.get("message"))))
            for kind, each in conditions.items()
            if kind in _MONITORED and each["status"] == "False"
        ),
        taints=tuple(t["key"] for t in spec.get("taints", ()) if t["effect"] != "PreferNoSchedule"),
    )


def _requested(spec: Any, key: str) -> Decimal:
    """As the scheduler counts: sidecars add up, and other init containers run one at a time."""
    running = peak = Decimal(0)
    for container in spec.get("initContainers", ()):
        peak = max(peak, running + (amount := _own_request(container, key)))
        running += amount if container.get("restartPolicy") == "Always" else 0
    running += sum(_own_request(container, key) for container in spec["containers"])
    return max(running, peak, _own_request(spec, key)) + _amount(spec.get("overhead", {}), key)


def _own_request(holder: Any, key: str) -> Decimal:
    return _amount(holder.get("resources", {}).get("requests", {}), key)


def _amount(resources: Mapping[str, str], key: str) -> Decimal:
    return Decimal(parse_quantity(resources.get(key, 0)))
