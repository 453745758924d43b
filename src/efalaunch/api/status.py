"""`status`: one cluster and its nodes."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from efalaunch.api.account import open_account
from efalaunch.cluster.lifecycle.blocks import with_block_ends
from efalaunch.cluster.lifecycle.inventory import find_cluster_and_instances
from efalaunch.cluster.lifecycle.listing import describe_cluster, state_of
from efalaunch.cluster.lifecycle.verdicts import node_verdicts
from efalaunch.model.cluster import Cluster, Node
from efalaunch.model.health import LastVerdict
from efalaunch.model.options import AwsOptions


@dataclass(frozen=True)
class ClusterStatus:
    """A cluster as AWS saw it at one moment."""

    cluster: Cluster
    read_at: datetime
    #: The last verdict on each node, by name.
    health: Mapping[str, LastVerdict]

    @property
    def state(self) -> str:
        """The nodes' common state, or 'degraded'."""
        return state_of(self.cluster)

    @property
    def nodes(self) -> tuple[Node, ...]:
        """In launch order."""
        return self.cluster.nodes

    def to_json(self) -> dict[str, Any]:
        """The published form."""
        document = describe_cluster(self.cluster, self.read_at)
        for node in document["nodes"]:
            verdict = self.health[node["name"]]
            node["health"], node["health_causes"] = verdict.health, list(verdict.causes)
            node["health_since"] = verdict.since.isoformat() if verdict.since else None
        return document


def status(name: str | None = None, *, aws: AwsOptions | None = None) -> ClusterStatus:
    """Show the cluster of this name, or the only one, and each of its nodes."""
    account = open_account(aws)
    cluster, instances = find_cluster_and_instances(account, name)
    (cluster,) = with_block_ends(account, [cluster])
    return ClusterStatus(cluster, account.clock.now(), node_verdicts(cluster, instances))
