"""`status`: one cluster and its nodes."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from efalaunch.api.account import open_account
from efalaunch.cluster.lifecycle.blocks import with_block_ends
from efalaunch.cluster.lifecycle.inventory import find_cluster
from efalaunch.cluster.lifecycle.listing import describe_cluster, state_of
from efalaunch.model.cluster import Cluster, Node
from efalaunch.model.options import AwsOptions


@dataclass(frozen=True)
class ClusterStatus:
    """A cluster as AWS saw it at one moment."""

    cluster: Cluster
    read_at: datetime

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
        return describe_cluster(self.cluster, self.read_at)


def status(name: str | None = None, *, aws: AwsOptions | None = None) -> ClusterStatus:
    """Show the cluster of this name, or the only one, and each of its nodes."""
    account = open_account(aws)
    (cluster,) = with_block_ends(account, [find_cluster(account, name)])
    return ClusterStatus(cluster, account.clock.now())
