"""How long a collective takes, and which devices carry it.

The curves are fitted to bus bandwidths that AWS and others publish: for p5.48xlarge on two nodes,
289 GB/s at 128 MiB and 487 at 16 GiB; for rings, 80 to 88% of the line rate on P5 and P5e, and 91
to 94% on later types. Nobody publishes figures for split tests, so those are estimates.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from efalaunch.sim.node.nccl.communicator import Group
from efalaunch.sim.node.nccl.stack import Stack
from efalaunch.sim.node.node import Node

SLOW_NODE, SLOW_RAIL, BAD_PATH, THROTTLED, NO_GPUDIRECT, SHARED_GPU = 0.8, 0.75, 0.6, 0.98, 0.4, 0.5
#: GB/s that one node moves over TCP.
_TCP_RATE = 3.0
_HOP_US = 15


@dataclass(frozen=True)
class Curve:
    """Time against size: a latency, a rate, and a ramp between them."""

    #: Bus bandwidth in GB/s at the largest sizes.
    peak: float
    latency_us: float
    ramp: float

    def microseconds(self, bus_bytes: float) -> float:
        """The time for this many bytes, counted as bus bandwidth counts them."""
        transfer = bus_bytes / self.peak / 1000
        return self.latency_us + transfer + self.ramp * math.cbrt(transfer)


def bus_factor(collective: str, ranks: int) -> float:
    """Bus bandwidth over algorithm bandwidth."""
    return (2 if collective == "all_reduce" else 1) * (ranks - 1) / ranks


class Fabric:
    """The speeds of a job's nodes, fixed for the length of the job."""

    def __init__(self, groups: Sequence[Group]) -> None:
        self._groups = groups
        gpus: dict[Node, list[int]] = {}
        stacks: dict[Node, Stack] = {}
        rails: dict[Node, dict[int, int]] = {}
        for group in groups:
            for stack, devices in group.gpus.items():
                gpus.setdefault(stack.node, []).extend(devices)
                stacks[stack.node] = stack
                rails.setdefault(stack.node, {}).update({d: group.rail(stack, d) for d in devices})
        self.gpus = gpus
        networked = any(group.networked for group in groups)
        self._health = {node: _health(node, networked) for node in gpus}
        self._rails = {node: _rails(stacks[node], rails[node]) for node in gpus}
        first = groups[0].nodes[0]
        self.dice = first.dice("noise", first.jobs_run, len(gpus))
        self._noise = 1 + min(max(self.dice.gauss(0, 0.007), -0.015), 0.015)

    def curves(self, collective: str, group: Group) -> list[Curve]:
        """The algorithms that a group could use. NCCL takes the quickest for each size."""
        local = min(_local_rate(stack.node, collective) for stack in group.gpus)
        if not group.networked:
            return [Curve(local * self._noise, 8 + 3 * len(group.ranks), 8)]
        nodes, ranks = len(group.nodes), len(group.ranks)
        # A ring is as slow as its slowest rail.
        line = min(
            min(self._rails[stack.node][device] for device in devices) * len(devices)
            for stack, devices in group.gpus.items()
        )
        health = min(self._health[node] for node in group.nodes) * self._noise
        health *= BAD_PATH if _crosses_bad_path(group.nodes, collective == "alltoall") else 1
        hops = (nodes - 1) * (2 if collective == "all_reduce" else 1)
        latency = 40 + _HOP_US * hops
        if nodes == 1:
            return [Curve(line * 0.9 * health, latency, 12)]
        efficiency = min(map(_ring_efficiency, group.nodes))
        if ranks == nodes:
            rate = line * (efficiency - (0.035 if collective == "alltoall" else 0.01))
            return [Curve(rate * health, latency, 12)]
        if collective == "alltoall":
            ceiling = line / (ranks / nodes) * (ranks - 1) / ranks * nodes / (nodes - 1)
            return [Curve(min(ceiling * 0.88, local) * health, latency, 12)]
        ring = Curve(min(line * efficiency, local * 1.04) * health, latency, 8)
        if collective != "all_reduce" or _forces_ring(group):
            return [ring]
        if nodes == 2:
            # A tree's payload crosses once, so the network has room to spare and a slow rail hides.
            rate = min(line * bus_factor(collective, ranks) * 0.86, local * 1.027, 760)
            return [Curve(rate * health, 70, 36)]
        return [ring, Curve(ring.peak * 0.6, 70 + 2 * _HOP_US * math.log2(nodes), 36)]

    def carry(self, collective: str, payload_bytes: float, seconds: float) -> None:
        """Show the job on each node: its devices' counters, and its GPUs under load."""
        traffic: dict[Node, Counter[int]] = {node: Counter() for node in self.gpus}
        for group in self._groups:
            nodes, ranks = len(group.nodes), len(group.ranks)
            sent = payload_bytes * bus_factor(collective, ranks)
            if collective == "alltoall" and nodes > 1:
                sent = payload_bytes * (ranks / nodes) * (nodes - 1) / nodes
            elif collective == "all_reduce" and nodes == 2 and not _forces_ring(group):
                sent = payload_bytes
            for stack, devices in group.gpus.items() if group.networked else ():
                if stack.transport == "efa":
                    rails = [group.rail(stack, device) for device in devices]
                    _spread(traffic[stack.node], stack.node, rails, sent)
        for node, devices in self.gpus.items():
            if node.powered:
                node.counters.carry(traffic[node])
                node.gpus.ran(devices, seconds)


def _spread(traffic: Counter[int], node: Node, devices: Sequence[int], sent: float) -> None:
    for device in devices:
        cards = node.cards_used(device)
        for card in cards:
            traffic[card] += int(sent / len(devices) / len(cards))


def _ring_efficiency(node: Node) -> float:
    """The share of line rate that a healthy ring reaches."""
    return 0.86 if node.hardware.instance_type.startswith(("p5.48", "p5e.")) else 0.945


def _forces_ring(group: Group) -> bool:
    return group.ranks[0][0].stack.env.get("NCCL_ALGO", "").lower() == "ring"


def _crosses_bad_path(nodes: Sequence[Node], every_pair: bool) -> bool:
    indexes = [node.machine.index for node in nodes]
    for place, node in enumerate(nodes):
        if bad := node.machine.bad_paths:
            neighbours = (indexes[place - 1], indexes[(place + 1) % len(nodes)])
            if not bad.isdisjoint(indexes if every_pair else neighbours):
                return True
    return False


def _health(node: Node, networked: bool) -> float:
    """The share of its network speed that a node gives this job."""
    with node.lock:
        node.jobs_run += networked
        spell = node.has("flaky") and node.dice("flaky", node.jobs_run).random() < 0.5
    health = SLOW_NODE if spell or node.has("slow-node") else 1
    return health * _gpu_health(node)


def _gpu_health(node: Node) -> float:
    return (THROTTLED if node.has("throttle") else 1) * (SHARED_GPU if node.gpus.holders else 1)


def _local_rate(node: Node, collective: str) -> float:
    """Bus bandwidth between the GPUs of one node."""
    hardware = node.hardware
    assert hardware.gpu
    rate = hardware.gpu.busbw * _gpu_health(node)
    if hardware.nvlinks:
        rate *= node.nvlinks_up(node.weak_gpu) / hardware.nvlinks
    # Only all-reduce gains from the NVSwitch's own reductions, on Hopper and later.
    return rate * 0.76 if hardware.nvlinks >= 18 and collective != "all_reduce" else rate


def _rails(stack: Stack, devices: Mapping[int, int]) -> Mapping[int, float]:
    """The GB/s that the network gives each GPU in a job. `devices` holds the rail of each."""
    node = stack.node
    hardware = node.hardware
    if stack.transport != "efa":
        return dict.fromkeys(devices, min(hardware.gbps / 8 * 0.6, _TCP_RATE) / len(devices))
    card_rate = hardware.gbps / 8 / max(hardware.max_efa, node.machine.efa_interfaces)
    if hardware.gpudirect and not stack.gpudirect:
        card_rate *= NO_GPUDIRECT
    users = Counter(card for rail in devices.values() for card in node.cards_used(rail))
    slow = node.weak_gpu if node.has("slow-rail") else None
    return {
        device: sum(card_rate / users[card] for card in node.cards_used(rail))
        * (SLOW_RAIL if rail == slow else 1)
        for device, rail in devices.items()
    }
