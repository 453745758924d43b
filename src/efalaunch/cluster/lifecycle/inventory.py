"""Reading clusters back from their tags."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import TypeVar, get_args

from efalaunch.aws.images import image_by_id
from efalaunch.aws.instance_types import describe_type
from efalaunch.aws.instances import Instance, find_instances, first_instance, read_topology
from efalaunch.aws.network import describe_groups, zone_id_of
from efalaunch.aws.session import Aws
from efalaunch.cluster.plan.layout import hardware_for
from efalaunch.cluster.plan.naming import check_name, group_name, node_name
from efalaunch.errors import EfalaunchError, UsageError
from efalaunch.model import tags
from efalaunch.model.cluster import Cluster, Market, Node
from efalaunch.model.hardware import KNOWN_HARDWARE, Hardware
from efalaunch.model.options import Route
from efalaunch.util.text import name_list

Choice = TypeVar("Choice")


def is_newer_format(found: Mapping[str, str]) -> bool:
    """Whether a later release wrote these tags."""
    return found.get(tags.FORMAT, tags.FORMAT_VERSION) != tags.FORMAT_VERSION


def _number(text: str | None) -> float | None:
    try:
        value = float(text or "")
    except ValueError:
        return None
    return value if math.isfinite(value) and value >= 0 else None


def _moment(text: str | None) -> datetime | None:
    try:
        moment = datetime.fromisoformat(text or "")
    except ValueError:
        return None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _one_of(text: str | None, choices: Sequence[Choice]) -> Choice:
    return next((choice for choice in choices if choice == text), choices[0])


def number_of(instance: Instance) -> int:
    """Its place in launch order."""
    return int(_number(instance.tags.get(tags.FIRST_NODE)) or 0) + instance.launch_index


def _nodes(instances: Sequence[Instance]) -> Iterable[Node]:
    seen: Counter[int] = Counter()
    for instance in instances:
        number = number_of(instance)
        seen[number] += 1
        yield Node(
            # A copy made with the console's "launch more like this" has its original's tags.
            name=node_name(number) + (f"-{instance.id}" if seen[number] > 1 else ""),
            address=instance.address,
            instance_id=instance.id,
            state=instance.state,
            public_address=instance.public_address,
            primary_interface_id=instance.primary_interface_id,
            launched_at=instance.launched_at,
            confirmed_deadline=_moment(instance.tags.get(tags.DEADLINE_CONFIRMED)),
        )


def cluster_from(region: str, instances: Iterable[Instance]) -> Cluster:
    """The cluster of these instances, at least one. Edited tags fall back to defaults."""
    ordered = sorted(instances, key=lambda i: (number_of(i), i.launched_at, i.id))
    first, found = ordered[0], ordered[0].tags
    deadlines = [_moment(instance.tags.get(tags.DEADLINE)) for instance in ordered]
    return Cluster(
        name=found.get(tags.CLUSTER) or found[tags.CLUSTER_ID],
        id=found[tags.CLUSTER_ID],
        owner=found.get(tags.OWNER, ""),
        region=region,
        zone=first.zone,
        instance_type=first.instance_type,
        image_id=first.image_id,
        login_user=found.get(tags.LOGIN_USER) or "ubuntu",
        route=_one_of(found.get(tags.ROUTE), get_args(Route)),
        vpc_id=first.vpc_id,
        subnet_id=first.subnet_id,
        created_at=min(instance.launched_at for instance in ordered),
        nodes=tuple(_nodes(ordered)),
        count=int(_number(found.get(tags.COUNT)) or len(ordered)),
        ssh_group_id=first.groups.get(group_name(found[tags.CLUSTER_ID])),
        node_hourly_usd=_number(found.get(tags.HOURLY_USD)),
        # The earliest, because losing any one node ends a job.
        deadline=min(filter(None, deadlines), default=None),
        market=_one_of(found.get(tags.MARKET), get_args(Market)),
        placement_group=first.placement_group,
        capacity_reservation_id=first.capacity_reservation_id,
    )


def _instances_by_cluster(aws: Aws, name: str | None) -> dict[str, list[Instance]]:
    by_id: defaultdict[str, list[Instance]] = defaultdict(list)
    for instance in find_instances(aws, {} if name is None else {tags.CLUSTER: check_name(name)}):
        by_id[instance.tags[tags.CLUSTER_ID]].append(instance)
    return by_id


def find_clusters(aws: Aws) -> list[Cluster]:
    """Every owner's clusters that still have a node."""
    return [cluster_from(aws.region, found) for found in _instances_by_cluster(aws, None).values()]


def find_cluster(aws: Aws, name: str | None, *, changing: bool = False) -> Cluster:
    """The cluster with this name, whoever owns it; with no name, this owner's only one.

    Unless the caller is `changing` it, the region's only cluster will do, whoever owns that.
    """
    return find_cluster_and_instances(aws, name, changing=changing)[0]


def find_cluster_and_instances(
    aws: Aws, name: str | None, *, changing: bool = False
) -> tuple[Cluster, list[Instance]]:
    """`find_cluster`, with the instances that it was read from."""
    by_id = _instances_by_cluster(aws, name)
    clusters = [cluster_from(aws.region, instances) for instances in by_id.values()]
    if not clusters:
        raise UsageError(
            f"There is no cluster {f'named {name} ' if name else ''}in {aws.region}.",
            f"`{aws.options.command('ls')}` lists them, and `efalaunch up` launches one. "
            "Is --region right?",
        )
    # A cluster made in CI has another owner, and is still the obvious one to look at.
    obvious = len(clusters) == 1 and (name is not None or not changing)
    candidates = clusters if obvious else [c for c in clusters if c.owner == aws.owner]
    if not candidates and name is None:
        others = name_list(sorted(f"{cluster.name} ({cluster.owner})" for cluster in clusters), 8)
        raise UsageError(
            f"You, {aws.owner}, have no cluster in {aws.region}. Other owners have {others}.",
            "To act on one of those, give its name.",
        )
    if len(candidates) != 1:
        names = name_list(sorted(cluster.name for cluster in clusters), 8)
        raise UsageError(f"There are several clusters: {names}.", "Say which one.")
    cluster = candidates[0]
    if is_newer_format(by_id[cluster.id][0].tags):
        raise UsageError(f"A later release launched {cluster.name}.", "Upgrade efalaunch.")
    return cluster, by_id[cluster.id]


def refresh(aws: Aws, cluster: Cluster) -> Cluster:
    """The cluster as it is now, perhaps with no nodes. Topology already read is kept."""
    instances = list(find_instances(aws, {tags.CLUSTER_ID: cluster.id}))
    if not instances:
        return replace(cluster, nodes=())
    return carry_over(cluster, cluster_from(aws.region, instances))


def carry_over(before: Cluster, now: Cluster) -> Cluster:
    """Add to a new reading what only an earlier one knows."""
    topology = {node.instance_id: node.topology for node in before.nodes}
    return replace(
        now,
        nodes=tuple(replace(n, topology=topology.get(n.instance_id, ())) for n in now.nodes),
        created_at=min(before.created_at, now.created_at),
        ssh_group_id=now.ssh_group_id or before.ssh_group_id,
    )


def with_topology(aws: Aws, cluster: Cluster) -> Cluster:
    """Fill in the nodes' places in the network, where the type, region and permissions allow."""
    ids = [node.instance_id for node in cluster.nodes if node.instance_id and not node.topology]
    try:
        found = read_topology(aws, ids, cluster.zone, cluster.instance_type)
    except EfalaunchError:
        return cluster
    return replace(
        cluster,
        nodes=tuple(
            replace(node, topology=found.get(node.instance_id or "", node.topology))
            for node in cluster.nodes
        ),
    )


def hardware_of(aws: Aws, cluster: Cluster) -> Hardware:
    """What each of its nodes should have."""
    try:
        return hardware_for(describe_type(aws, cluster.instance_type))
    except EfalaunchError:
        if cluster.instance_type not in KNOWN_HARDWARE:
            raise
        return KNOWN_HARDWARE[cluster.instance_type]


def describe_context(aws: Aws, cluster: Cluster) -> dict[str, str]:
    """Where it runs, for reports and AWS Support. What cannot be read is left out."""
    context = {
        "account": "",
        "region": cluster.region,
        "zone": cluster.zone,
        "zone_id": "",
        "image_id": cluster.image_id,
        "image_name": "",
        "vpc_id": cluster.vpc_id,
        "subnet_id": cluster.subnet_id,
        "placement_group": cluster.placement_group,
        "capacity_reservation_id": cluster.capacity_reservation_id,
        "market": cluster.market,
        "owner": cluster.owner,
    }
    with suppress(EfalaunchError):
        context["account"] = aws.account
    with suppress(EfalaunchError):
        context["zone_id"] = zone_id_of(aws, cluster.zone)
    with suppress(EfalaunchError):
        if image := image_by_id(aws, cluster.image_id):
            context["image_name"] = image.name
    with suppress(EfalaunchError):
        context["security_groups"] = _efa_rules(aws, cluster)
    return {key: value for key, value in context.items() if value}


def _efa_rules(aws: Aws, cluster: Cluster) -> str:
    """The nodes' groups with the only rules that EFA's packets can match. No address is shown."""
    node = first_instance(aws, {tags.CLUSTER_ID: cluster.id})
    ids = sorted(set(node.groups.values()) - {cluster.ssh_group_id or ""}) if node else []
    groups = describe_groups(aws, ids).values() if ids else ()

    def named(peers: frozenset[str]) -> str:
        return " and ".join(sorted(peers)) or "no group"

    return "; ".join(
        f"{group.id} (all traffic from {named(group.all_in_from)}, to {named(group.all_out_to)})"
        for group in groups
    )
