"""`hostfile`: a cluster's running nodes, for a launcher to read."""

from dataclasses import dataclass
from typing import Any

from efalaunch.api.account import open_account
from efalaunch.cluster.connect.hostfile import HostfileFormat, render_hostfile, topology_order
from efalaunch.cluster.lifecycle.inventory import (
    find_cluster_and_instances,
    hardware_of,
    with_topology,
)
from efalaunch.cluster.lifecycle.verdicts import node_verdicts
from efalaunch.model.cluster import Node
from efalaunch.model.options import AwsOptions, require
from efalaunch.model.progress import Progress
from efalaunch.util.text import name_list

MAX_SLOTS = 1024


@dataclass(frozen=True)
class Hostfile:
    """A hostfile. `text`, or `str()` of it, is the file."""

    cluster: str
    format: HostfileFormat
    slots: int
    #: In the file's order.
    nodes: tuple[Node, ...]
    text: str

    def __str__(self) -> str:
        return self.text

    def to_json(self) -> dict[str, Any]:
        """The published form."""
        nodes = [
            {
                "name": node.name,
                "address": node.address,
                "instance_id": node.instance_id,
                "topology": list(node.topology),
            }
            for node in self.nodes
        ]
        document = {"cluster": self.cluster, "format": self.format, "slots": self.slots}
        return {**document, "nodes": nodes, "hostfile": self.text}


def hostfile(
    name: str | None = None,
    *,
    format: HostfileFormat = "openmpi",
    slots: int | None = None,
    good: bool = False,
    aws: AwsOptions | None = None,
    progress: Progress | None = None,
) -> Hostfile:
    """List the running nodes, with those close on the network next to each other.

    `slots` is the number of ranks on each node, by default its GPUs. With `good`, those whose last
    verdict is bad are left out.
    """
    require(
        slots is None or 1 <= slots <= MAX_SLOTS,
        f"--slots {slots} is out of range.",
        f"Give 1 to {MAX_SLOTS}.",
    )
    account = open_account(aws)
    cluster, instances = find_cluster_and_instances(account, name)
    warn = (progress or Progress()).warn
    nodes = [node for node in with_topology(account, cluster).nodes if node.state == "running"]
    status = account.options.command("status", cluster.name)
    require(nodes, f"No node of {cluster.name} is running.", f"See `{status}`.")
    if left_out := [node.name for node in cluster.nodes if node.state != "running"]:
        warn(f"left out {name_list(left_out)}, not running.")
    if len(cluster.nodes) < cluster.count:
        warn(f"{cluster.name} has only {len(cluster.nodes)} of its {cluster.count} nodes.")
    verdicts = node_verdicts(cluster, instances)
    bad = [node for node in nodes if verdicts[node.name].health == "bad"]
    named = name_list(f"{n.name} ({', '.join(verdicts[n.name].causes) or 'bad'})" for n in bad)
    if good:
        nodes = [node for node in nodes if node not in bad]
        require(nodes, f"Every running node of {cluster.name} is bad.", f"See `{status}`.")
        if bad:
            warn(f"left out {named}, last judged bad.")
        if unknown := [n.name for n in nodes if verdicts[n.name].health == "unknown"]:
            check = account.options.command("health", cluster.name)
            warn(f"kept {name_list(unknown)}, whose health is unknown. `{check}` judges them.")
    elif bad:
        warn(f"the list has {named}, last judged bad. --good leaves such nodes out.")
    slots = slots or max(hardware_of(account, cluster).gpus, 1)
    text = render_hostfile(nodes, format, slots)
    return Hostfile(cluster.name, format, slots, tuple(topology_order(nodes)), text)
