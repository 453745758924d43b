"""`efalaunch types`."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer

import efalaunch
from efalaunch.cli.output import Output, table
from efalaunch.model.options import (
    AwsOptions,
)


def types(
    aws: AwsOptions,
    output: Output,
    match: Annotated[
        str, typer.Argument(help="Show only types whose name has this in it.", show_default=False)
    ] = "",
    gpu: Annotated[bool, typer.Option("--gpu", help="Only types with NVIDIA GPUs.")] = False,
) -> None:
    """List the region's EFA instance types, with the interface layouts that each can take.

    Example: efalaunch types p5
    """
    document = efalaunch.types(match, gpu=gpu, aws=aws).to_json()
    output.emit(document, lambda: _types_text(document["region"], document["types"]))


def _types_text(region: str, rows: Sequence[Mapping[str, Any]]) -> str:
    if not rows:
        return f"No such EFA type in {region}."

    def cell(layout: Mapping[str, int] | None) -> str | None:
        return f"{layout['interfaces']}/{layout['addresses']}" if layout else None

    listing = table(
        ("TYPE", "ARCH", "VCPUS", "ACCELERATORS", "GBPS", "EFAS", "efa", "efa-only"),
        (
            (
                row["name"],
                row["architecture"],
                row["vcpus"],
                row["accelerators"],
                row["gbps"] and f"{row['gbps']:g}",
                row["efa_devices"],
                cell(row["layouts"].get("efa")),
                cell(row["layouts"].get("efa-only")),
            )
            for row in rows
        ),
    )
    return (
        f"{listing}\n\nThe last two columns give each --nic-layout's interfaces/addresses a node."
    )
