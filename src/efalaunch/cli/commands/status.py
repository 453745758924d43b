"""`efalaunch status`."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import efalaunch
from efalaunch.cli.arguments import ClusterName
from efalaunch.cli.clusters import dollars, time_left, unconfirmed_text
from efalaunch.cli.output import Output, table
from efalaunch.model.cluster import Cluster
from efalaunch.model.health import LastVerdict
from efalaunch.model.options import AwsOptions
from efalaunch.util.durations import format_duration

if TYPE_CHECKING:
    from efalaunch.api.status import ClusterStatus


def status(aws: AwsOptions, output: Output, name: ClusterName = None) -> None:
    """Show a cluster and each of its nodes, as AWS sees them, with its last verdict.

    Example: efalaunch status train --query "nodes[].address"
    """
    found = efalaunch.status(name, aws=aws)
    document = found.to_json()
    output.emit(document, lambda: _text(found, document, aws))


def _cost(cluster: Cluster, document: Mapping[str, Any]) -> str:
    if cluster.prepaid:
        return "prepaid"
    if document["hourly_usd"] is None:
        return "unknown"
    return f"{dollars(document['hourly_usd'])} an hour, {dollars(document['cost_usd'])} so far"


def _when(moment: datetime | None, now: datetime) -> str:
    if moment is None:
        return "none"
    return f"{time_left(moment.isoformat(), now)} ({moment.astimezone(UTC):%Y-%m-%d %H:%M} UTC)"


def _health(verdict: LastVerdict, now: datetime) -> str:
    causes = f" ({', '.join(verdict.causes)})" if verdict.causes else ""
    age = f" for {format_duration((now - verdict.since).total_seconds())}" if verdict.since else ""
    return f"{verdict.health}{age * (verdict.health == 'bad')}{causes}"


def _text(found: "ClusterStatus", document: Mapping[str, Any], aws: AwsOptions) -> str:
    cluster, now = found.cluster, found.read_at
    health = {name: _health(verdict, now) for name, verdict in found.health.items()}
    facts = {
        "Cluster": f"{cluster.name} ({document['state']})",
        "Owner": cluster.owner,
        "Nodes": f"{len(cluster.nodes)} of {cluster.count} x {cluster.instance_type}, "
        f"{cluster.market}, in {cluster.zone}",
        "Image": cluster.image_id,
        "Access": f"as {cluster.login_user}, by the {cluster.route} route",
        "Age": format_duration(document["age_seconds"]),
        "Cost": _cost(cluster, document),
        "Deadline": _when(cluster.deadline, now)
        + unconfirmed_text(cluster.name, cluster.deadline_unconfirmed, aws),
    }
    if cluster.prepaid:
        ends = cluster.ends_at
        facts["Block"] = f"EC2 ends the nodes {_when(ends, now)}" if ends else "end unknown"
    nodes = table(
        ("NODE", "INSTANCE", "STATE", "ADDRESS", "PUBLIC ADDRESS", "HEALTH"),
        (
            (n.name, n.instance_id, n.state, n.address, n.public_address, health[n.name])
            for n in cluster.nodes
        ),
    )
    return "\n".join([*(f"{label + ':':10}{fact}" for label, fact in facts.items()), "", nodes])
