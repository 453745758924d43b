"""`ls`, `status` and `down`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from efalaunch.cli.output import ClusterName, Output, Yes, table
from efalaunch.cli.prompts import confirm, on_terminal
from efalaunch.model.cluster import Cluster
from efalaunch.model.options import AwsOptions, require
from efalaunch.util.durations import format_duration
from efalaunch.util.text import name_list, plural

if TYPE_CHECKING:
    from efalaunch.api.removing import Downed
    from efalaunch.cluster.lifecycle.listing import Entry


def ls(aws_options: AwsOptions, output: Output) -> None:
    """List every owner's clusters in the region, with their cost, deadline and leftovers.

    Example: efalaunch ls --query "clusters[?state=='running'].name"
    """
    from efalaunch.aws.session import Aws
    from efalaunch.cluster.lifecycle.listing import list_clusters

    aws = Aws(aws_options)
    with output.progress() as progress:
        entries = list_clusters(aws, progress)
    now = aws.clock.now()
    rows = [entry.to_json(now) for entry in entries]
    output.emit({"region": aws.region, "clusters": rows}, lambda: _ls_text(aws.region, rows, now))


def status(aws_options: AwsOptions, output: Output, name: ClusterName = None) -> None:
    """Show a cluster and each of its nodes, as AWS sees them.

    Example: efalaunch status train --query "nodes[].address"
    """
    from efalaunch.aws.session import Aws
    from efalaunch.cluster.lifecycle.inventory import find_cluster
    from efalaunch.cluster.lifecycle.listing import describe_cluster

    aws = Aws(aws_options)
    cluster, now = find_cluster(aws, name), aws.clock.now()
    document = describe_cluster(cluster, now)
    output.emit(document, lambda: _status_text(cluster, document, now))


def down(
    aws_options: AwsOptions,
    output: Output,
    name: ClusterName = None,
    all: Annotated[bool, typer.Option("--all", help="Every cluster of this owner.")] = False,
    yes: Yes = False,
) -> int:
    """Terminate a cluster and remove everything made for it. Safe to repeat.

    Example: efalaunch down train --yes
    """
    from efalaunch.api import removing

    require(
        not all or yes or on_terminal(),
        "There is no terminal on which to confirm --all.",
        "Add --yes.",
    )
    with output.progress() as progress:

        def approve(chosen: Sequence["Entry"]) -> None:
            with progress.paused():
                confirm(f"Remove {name_list(map(_described, chosen), 10)} for good?", yes)

        result = removing.down(name, all=all, aws=aws_options, progress=progress, approve=approve)
    output.emit(result.to_json(), lambda: _down_text(result, name) + _others_text(result.others))
    return result.exit_code


def _dollars(amount: float | None) -> str:
    return "unknown" if amount is None else f"${amount:,.2f}"


def _deadline(text: str | None, now: datetime) -> str:
    if text is None:
        return "none"
    left = (datetime.fromisoformat(text) - now).total_seconds()
    return f"in {format_duration(left)}" if left > 0 else f"passed {format_duration(-left)} ago"


def _counted(kinds: Sequence[str]) -> str:
    words = {"address": "Elastic IP"}
    return ", ".join(
        plural(count, words.get(kind, kind.replace("-", " ")))
        for kind, count in Counter(kinds).items()
    )


def _ls_text(region: str, rows: Sequence[Mapping[str, Any]], now: datetime) -> str:
    if not rows:
        return f"No clusters in {region}."

    def live_cells(row: Mapping[str, Any]) -> list[object]:
        return [
            f"{row['node_count']}/{row['count']}",
            row["instance_type"],
            row["zone"],
            format_duration(row["age_seconds"]),
            _dollars(row["hourly_usd"]),
            _dollars(row["cost_usd"]),
            _deadline(row["deadline"], now),
        ]

    live_headers = ("NODES", "TYPE", "ZONE", "AGE", "AN HOUR", "SO FAR", "DEADLINE")
    text = table(
        ("NAME", "OWNER", "STATE", *live_headers, "LEFTOVERS"),
        (
            (
                row["name"],
                row["owner"],
                row["state"],
                *(live_cells(row) if row["node_count"] else [None] * len(live_headers)),
                _counted([item["kind"] for item in row["leftovers"]]) or None,
            )
            for row in rows
        ),
    )
    if any(row["state"] == "leftovers" for row in rows):
        text += (
            "\n\nUnless their launch is still under way, `efalaunch down NAME` removes leftovers."
        )
    return text


def _status_text(cluster: Cluster, document: Mapping[str, Any], now: datetime) -> str:
    facts = {
        "Cluster": f"{cluster.name} ({document['state']})",
        "Owner": cluster.owner,
        "Nodes": f"{len(cluster.nodes)} of {cluster.count} x {cluster.instance_type}, "
        f"{cluster.market}, in {cluster.zone}",
        "Image": cluster.image_id,
        "Access": f"as {cluster.login_user}, by the {cluster.route} route",
        "Age": format_duration(document["age_seconds"]),
        "Cost": "unknown"
        if document["hourly_usd"] is None
        else f"{_dollars(document['hourly_usd'])} an hour, {_dollars(document['cost_usd'])} so far",
        "Deadline": _deadline(document["deadline"], now)
        + (f" ({cluster.deadline:%Y-%m-%d %H:%M %Z})" if cluster.deadline else ""),
    }
    nodes = table(
        ("NODE", "INSTANCE", "STATE", "ADDRESS", "PUBLIC ADDRESS"),
        ((n.name, n.instance_id, n.state, n.address, n.public_address) for n in cluster.nodes),
    )
    return "\n".join([*(f"{label + ':':10}{fact}" for label, fact in facts.items()), "", nodes])


def _described(entry: "Entry") -> str:
    if entry.cluster is None:
        return f"the leftovers of {entry.name}"
    return f"{entry.name} ({len(entry.cluster.nodes)} x {entry.cluster.instance_type})"


def _down_text(result: "Downed", name: str | None) -> str:
    names, removal = result.clusters, result.removal
    if not names:
        wanted = f"cluster named {name}" if name else "cluster"
        return f"Nothing to remove: {result.owner} has no {wanted} in {result.region}."
    removed = _counted([item.kind for item in removal.removed]) or "nothing"
    lines = [f"{name_list(names, 10)}: removed {removed}."]
    if removal.left:
        lines += ["Could not remove:", *(f"  {item}" for item in removal.left)]
        lines.append("Run this command again once that is put right.")
    return "\n".join(lines)


def _others_text(others: Sequence["Entry"]) -> str:
    if not others:
        return ""
    listed = name_list(f"{entry.name} ({entry.owner})" for entry in others)
    return f"\nLeft alone, as other owners': {listed}. --owner acts as one of them."
