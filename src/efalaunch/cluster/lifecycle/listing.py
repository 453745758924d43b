"""Everything in the region that has our tags, cluster by cluster, leftovers included."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from efalaunch.aws.created import Kind
from efalaunch.aws.instances import NOT_TERMINATED, Instance, find_instances
from efalaunch.aws.resources import KINDS, Resource, find_resources
from efalaunch.aws.session import Aws
from efalaunch.cluster.lifecycle.inventory import cluster_from
from efalaunch.cluster.plan.naming import check_name
from efalaunch.errors import EfalaunchError, UsageError
from efalaunch.model import tags
from efalaunch.model.cluster import Cluster
from efalaunch.model.progress import Progress
from efalaunch.util.parallel import fan_out
from efalaunch.util.text import name_list

_BILLED = ("pending", "running")


@dataclass(frozen=True)
class Entry:
    """What remains of one launch."""

    id: str
    name: str
    owner: str
    #: None once no node is left.
    cluster: Cluster | None
    shutting_down: int
    #: Things that serve no node any more.
    leftovers: tuple[Resource, ...]

    @property
    def state(self) -> str:
        """One word for it."""
        if self.cluster:
            return state_of(self.cluster)
        return "shutting-down" if self.shutting_down else "leftovers"

    def to_json(self, now: datetime) -> dict[str, Any]:
        """The published form."""
        return {
            "name": self.name,
            "id": self.id,
            "owner": self.owner,
            "state": self.state,
            **summarize(self.cluster, now),
            "leftovers": [{"kind": item.kind, "id": item.id} for item in self.leftovers],
        }


def state_of(cluster: Cluster) -> str:
    """The nodes' common state, or 'degraded' if they differ or some are gone."""
    states = {node.state for node in cluster.nodes}
    if states == {"pending", "running"}:
        states = {"pending"}
    return states.pop() if len(states) == 1 and len(cluster.nodes) >= cluster.count else "degraded"


def summarize(cluster: Cluster | None, now: datetime) -> dict[str, Any]:
    """Size, age and cost. Cost counts each running node from its last start."""
    if cluster is None:
        unknown = ("instance_type", "zone", "count", "created_at", "age_seconds", "deadline")
        unpriced = ("hourly_usd", "cost_usd", "prepaid", "ends_at")
        return {"node_count": 0, **dict.fromkeys(unknown + unpriced), "deadline_unconfirmed": []}
    starts = [n.launched_at or now for n in cluster.nodes if n.state in _BILLED]
    hours = sum(max(0.0, (now - start).total_seconds()) for start in starts) / 3600
    price = cluster.node_hourly_usd
    return {
        "node_count": len(cluster.nodes),
        "instance_type": cluster.instance_type,
        "zone": cluster.zone,
        "count": cluster.count,
        "created_at": cluster.created_at.isoformat(),
        "age_seconds": max(0, round((now - cluster.created_at).total_seconds())),
        "deadline": cluster.deadline.isoformat() if cluster.deadline else None,
        "deadline_unconfirmed": list(cluster.deadline_unconfirmed),
        "prepaid": cluster.prepaid,
        "ends_at": cluster.ends_at.isoformat() if cluster.ends_at else None,
        "hourly_usd": None if price is None else round(price * len(starts), 2),
        "cost_usd": None if price is None else round(price * hours, 2),
    }


def describe_cluster(cluster: Cluster, now: datetime) -> dict[str, Any]:
    """The published form of a cluster and its nodes."""
    same = ("region", "image_id", "login_user", "route", "vpc_id", "subnet_id", "market")
    placed = ("placement_group", "capacity_reservation_id")
    of_node = ("name", "instance_id", "state", "address", "public_address")
    return {
        "name": cluster.name,
        "id": cluster.id,
        "owner": cluster.owner,
        "state": state_of(cluster),
        **summarize(cluster, now),
        **{key: getattr(cluster, key) for key in (*same, *placed)},
        "nodes": [{key: getattr(node, key) for key in of_node} for node in cluster.nodes],
    }


def list_clusters(aws: Aws, progress: Progress, name: str | None = None) -> list[Entry]:
    """Every owner's, sorted. With a name, the nodes of other clusters are not fetched."""
    named = {} if name is None else {tags.CLUSTER: check_name(name)}

    def look(kind: Kind) -> Sequence[Instance | Resource]:
        if kind == "instance":
            return list(find_instances(aws, named, NOT_TERMINATED))
        try:
            return [r for r in find_resources(aws, kind) if named.items() <= r.tags.items()]
        except EfalaunchError as error:
            unread.append(error)
            return []

    unread: list[EfalaunchError] = []
    kinds: tuple[Kind, ...] = ("instance", *KINDS)
    by_id: defaultdict[str, list[Instance | Resource]] = defaultdict(list)
    for items in fan_out(look, kinds).values():
        for item in items:
            by_id[item.tags[tags.CLUSTER_ID]].append(item)
    for error in unread:
        progress.warn(f"Some leftovers may be missed. {error.message}")
    entries = [_entry(aws.region, id_, items) for id_, items in by_id.items()]
    return sorted(entries, key=lambda entry: (entry.name, entry.id))


def _entry(region: str, cluster_id: str, items: Sequence[Instance | Resource]) -> Entry:
    found: Mapping[str, str] = items[0].tags
    instances = [item for item in items if isinstance(item, Instance)]
    live = [instance for instance in instances if instance.state != "shutting-down"]
    return Entry(
        id=cluster_id,
        name=found.get(tags.CLUSTER) or cluster_id,
        owner=found.get(tags.OWNER, ""),
        cluster=cluster_from(region, live) if live else None,
        shutting_down=len(instances) - len(live),
        leftovers=tuple(
            item
            for item in items
            if isinstance(item, Resource)
            and (not live or item.kind in ("volume", "network-interface"))
        ),
    )


def select_for_removal(
    entries: Sequence[Entry], owner: str, name: str | None, everything: bool = False
) -> list[Entry]:
    """What `down` means: only ever this owner's, and with no name only if there is no doubt."""
    if name is not None:
        check_name(name)
    named = [entry for entry in entries if name in (None, entry.name)]
    own = [entry for entry in named if entry.owner == owner]
    if everything:
        return own
    if name is not None and named and not own:
        raise UsageError(
            f"{name} belongs to {named[0].owner or 'nobody'}, and you are {owner}.",
            f"To remove it all the same, add --owner {named[0].owner!r}.",
        )
    names = sorted({entry.name for entry in own})
    if len(names) > 1:
        raise UsageError(
            f"You have several clusters: {name_list(names, 8)}.", "Name one, or give --all."
        )
    return own
