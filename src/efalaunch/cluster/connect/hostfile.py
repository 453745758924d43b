"""Hostfiles, with nodes that are close on the network next to each other."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

from efalaunch.model.cluster import Node

HostfileFormat = Literal["openmpi", "slurm", "deepspeed", "plain"]


def topology_order(nodes: Sequence[Node]) -> list[Node]:
    """Every switch's nodes together, larger groups first. Nodes of unknown place come last."""
    sizes = Counter(
        node.topology[: depth + 1] for node in nodes for depth in range(len(node.topology))
    )

    def place(node: Node) -> tuple[bool, list[tuple[int, str]]]:
        path = node.topology
        return not path, [(-sizes[path[: depth + 1]], name) for depth, name in enumerate(path)]

    return sorted(nodes, key=place)


def render_hostfile(nodes: Sequence[Node], format: HostfileFormat, slots: int) -> str:
    """The file's text, in topology order. `slots` is the number of ranks on each node."""
    addresses = [node.address for node in topology_order(nodes)]
    slots = max(slots, 1)
    if format == "plain":
        return "".join(f"{address}\n" for address in addresses)
    if format == "slurm":
        # SLURM_HOSTFILE takes a line for each task, and host names, not addresses.
        return "".join(f"{host_name(address)}\n" * slots for address in addresses)
    return "".join(f"{address} slots={slots}\n" for address in addresses)


def host_name(address: str) -> str:
    """The name that EC2 gives the node with this private address; any other host is kept."""
    parts = address.split(".")
    is_ipv4 = len(parts) == 4 and all(part.isdecimal() for part in parts)
    return "ip-" + "-".join(parts) if is_ipv4 else address
