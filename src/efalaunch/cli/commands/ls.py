"""`efalaunch ls`."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

import efalaunch
from efalaunch.cli.clusters import counted, dollars, time_left
from efalaunch.cli.output import Output, table
from efalaunch.model.options import (
    AwsOptions,
)
from efalaunch.util.durations import format_duration


def ls(aws: AwsOptions, output: Output) -> None:
    """List every owner's clusters in the region, with their cost, deadline and leftovers.

    Example: efalaunch ls --query "clusters[?state=='running'].name"
    """
    with output.progress() as progress:
        listing = efalaunch.ls(aws=aws, progress=progress)
    document = listing.to_json()
    output.emit(document, lambda: _text(listing.region, document["clusters"], listing.read_at))


def _text(region: str, rows: Sequence[Mapping[str, Any]], now: datetime) -> str:
    if not rows:
        return f"No clusters in {region}."
    blocks = any(row["prepaid"] for row in rows)
    live_headers = ["NODES", "TYPE", "ZONE", "AGE", "AN HOUR", "SO FAR", "DEADLINE"]
    live_headers += ["EC2 ENDS"] * blocks

    def live_cells(row: Mapping[str, Any]) -> list[object]:
        if not row["node_count"]:
            return [None] * len(live_headers)
        costs = [dollars(row["hourly_usd"]), dollars(row["cost_usd"])]
        ends = time_left(row["ends_at"], now) if row["ends_at"] else "unknown"
        return [
            f"{row['node_count']}/{row['count']}",
            row["instance_type"],
            row["zone"],
            format_duration(row["age_seconds"]),
            *(["prepaid"] * 2 if row["prepaid"] else costs),
            time_left(row["deadline"], now) + " (unconfirmed)" * bool(row["deadline_unconfirmed"]),
            *[ends if row["prepaid"] else None] * blocks,
        ]

    text = table(
        ("NAME", "OWNER", "STATE", *live_headers, "LEFTOVERS"),
        (
            (
                row["name"],
                row["owner"],
                row["state"],
                *live_cells(row),
                counted([item["kind"] for item in row["leftovers"]]) or None,
            )
            for row in rows
        ),
    )
    if any(row["state"] == "leftovers" for row in rows):
        text += (
            "\n\nUnless their launch is still under way, `efalaunch down NAME` removes leftovers."
        )
    return text
