"""What a repair needs to know of a cluster: its nodes, those before them, and unfinished work."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from efalaunch.aws.instances import LIVE, Instance, find_instances
from efalaunch.aws.session import Aws
from efalaunch.cluster.lifecycle.inventory import carry_over, cluster_from, number_of
from efalaunch.cluster.lifecycle.retired_hosts import Retired, read_retired
from efalaunch.cluster.lifecycle.verdicts import verdicts_of
from efalaunch.cluster.plan.naming import node_name, node_number
from efalaunch.errors import UsageError
from efalaunch.model import tags
from efalaunch.model.cluster import Cluster, Node
from efalaunch.model.health import LastVerdict

#: On a node from its launch by a repair until its tests have run.
UNTESTED = tags.PREFIX + "untested"
#: The nodes that had its place before it, oldest first: `1 NAME/INSTANCE/ADDRESS ...`.
REPLACES = tags.PREFIX + "replaces"

_VERSION = "1"
_EARLIER = re.compile(r"(node-[0-9]{1,6}(?:-i-[0-9a-f]+)?)/([\w-]*)/([0-9.]*)")
_MAX_TAG_VALUE = 256


@dataclass(frozen=True)
class Census:
    """Each mapping is by the name of a node that has not been terminated."""

    cluster: Cluster
    #: Nodes that have been terminated, and that EC2 still lists, as it does for about an hour.
    ended: tuple[Node, ...] = ()
    predecessors: Mapping[str, tuple[Node, ...]] = field(default_factory=dict)
    verdicts: Mapping[str, LastVerdict] = field(default_factory=dict)
    untested: frozenset[str] = frozenset()
    deadlines: Mapping[str, datetime | None] = field(default_factory=dict)
    #: For whatever else is made for the cluster: whose it is, and the user's own.
    tags: Mapping[str, str] = field(default_factory=dict)
    retired: Retired = field(default_factory=Retired)

    @property
    def bad(self) -> set[str]:
        """The nodes whose last verdict was bad."""
        return {name for name, verdict in self.verdicts.items() if verdict.health == "bad"}

    @property
    def next_number(self) -> int:
        """A name is not used twice."""
        earlier = [node for nodes in self.predecessors.values() for node in nodes]
        used = (node_number(node.name) + 1 for node in (*self.cluster.nodes, *self.ended, *earlier))
        return max(self.cluster.count, self.retired.next_number, *used)

    def successor_of(self, name: str) -> str | None:
        """The latest node that was launched in this one's place."""
        latest_first = (node.name for node in reversed(self.cluster.nodes))
        earlier = self.predecessors
        return next((n for n in latest_first if name in (e.name for e in earlier.get(n, ()))), None)

    def deadline(self, ignoring: Collection[str] = ()) -> datetime | None:
        """The one that most nodes keep. A node that was down when `ttl` ran still has the last."""
        kept = [when for name, when in self.deadlines.items() if name not in ignoring]
        votes = Counter(kept or self.deadlines.values())
        tied = [when for when, number in votes.items() if number == max(votes.values())]
        return min(filter(None, tied), default=None)


def take_census(aws: Aws, cluster: Cluster) -> Census:
    """Read the cluster again."""
    instances = list(find_instances(aws, {tags.CLUSTER_ID: cluster.id}, None))
    live = {each.id: each for each in instances if each.state in LIVE}
    if not live:
        raise UsageError(
            f"The cluster {cluster.name} has no nodes left to read its launch from.",
            f"Remove what remains with `{aws.options.command('down', cluster.name)}`.",
        )
    cluster = carry_over(cluster, cluster_from(aws.region, live.values()))
    by_name = {node.name: live[node.instance_id or ""] for node in cluster.nodes}
    verdicts = verdicts_of(live.values())
    return Census(
        cluster=cluster,
        ended=tuple(
            Node(node_name(number_of(each)), each.address, each.id, each.state)
            for each in sorted(instances, key=number_of)
            if each.id not in live
        ),
        predecessors={n: parse_lineage(i.tags.get(REPLACES, "")) for n, i in by_name.items()},
        verdicts={name: verdicts[each.id] for name, each in by_name.items()},
        untested=frozenset(name for name, each in by_name.items() if UNTESTED in each.tags),
        deadlines={name: cluster_from(aws.region, [i]).deadline for name, i in by_name.items()},
        tags=_common_tags(cluster, live.values()),
        retired=read_retired(aws, cluster.id),
    )


def _common_tags(cluster: Cluster, instances: Iterable[Instance]) -> dict[str, str]:
    """A tag that only some nodes have says something of those nodes, and is not handed on."""
    first, *rest = (each.tags for each in instances)
    return {
        "Name": cluster.name,
        **{
            key: value
            for key, value in first.items()
            if not key.startswith(("aws:", tags.PREFIX)) and all(t.get(key) == value for t in rest)
        },
        tags.CLUSTER: cluster.name,
        tags.CLUSTER_ID: cluster.id,
        tags.OWNER: cluster.owner,
        tags.FORMAT: tags.FORMAT_VERSION,
    }


def format_lineage(nodes: Sequence[Node]) -> str:
    """The value of REPLACES. The oldest are dropped to fit."""
    words = [f"{node.name}/{node.instance_id or ''}/{node.address}" for node in nodes]
    while len(value := " ".join([_VERSION, *words])) > _MAX_TAG_VALUE:
        del words[0]
    return value


def parse_lineage(value: str) -> tuple[Node, ...]:
    """What cannot be read is left out."""
    version, *words = value.split(" ")
    found = filter(None, map(_EARLIER.fullmatch, words if version == _VERSION else ()))
    return tuple(Node(m[1], m[3], m[2] or None, "terminated") for m in found)
