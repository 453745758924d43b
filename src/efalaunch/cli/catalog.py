"""`ami` and `types`: what a launch would use."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from efalaunch.cli.output import Output, table
from efalaunch.model.options import AwsOptions
from efalaunch.util.text import natural_key

if TYPE_CHECKING:
    from efalaunch.aws.instance_types import InstanceType


def ami(
    aws_options: AwsOptions,
    output: Output,
    type: Annotated[
        str | None,
        typer.Option("--type", metavar="TYPE", help="Match this type. Default: any x86_64 one."),
    ] = None,
    ami: Annotated[
        str | None,
        typer.Option(
            "--ami",
            metavar="IMAGE",
            help="Image id, flavour or name pattern. Default: the latest Base DLAMI.",
        ),
    ] = None,
) -> None:
    """Show the image that a launch would use.

    Example: efalaunch ami --type p5.48xlarge --ami pytorch --query id
    """
    from efalaunch.aws.images import resolve_image
    from efalaunch.aws.instance_types import describe_type
    from efalaunch.aws.session import Aws

    aws = Aws(aws_options)
    architecture = "x86_64" if type is None else describe_type(aws, type).architecture
    image = resolve_image(aws, ami, architecture)
    deprecated = image.deprecated_at is not None and image.deprecated_at <= aws.clock.now()
    with output.progress() as progress:
        if deprecated:
            progress.warn(f"{image.id} has been deprecated since {image.deprecated_at:%Y-%m-%d}.")
        if type is not None and image.architecture != architecture:
            progress.warn(f"{image.id} is {image.architecture}, and {type} is {architecture}.")
    document = {
        "id": image.id,
        "name": image.name,
        "architecture": image.architecture,
        "created": image.created,
        "deprecated": deprecated,
        "login_user": image.login_user,
        "root_device": image.root_device,
        "root_gib": image.root_gib,
    }
    output.emit(
        document,
        lambda: (
            f"{image.id}  {image.name}\n{image.architecture}, made {image.created[:10]}, "
            f"login {image.login_user}, {image.root_gib} GiB on {image.root_device}"
        ),
    )


def types(
    aws_options: AwsOptions,
    output: Output,
    match: Annotated[
        str, typer.Argument(help="Show only types whose name has this in it.", show_default=False)
    ] = "",
    gpu: Annotated[bool, typer.Option("--gpu", help="Only types with NVIDIA GPUs.")] = False,
) -> None:
    """List the region's EFA instance types, with the interface layouts that each can take.

    Example: efalaunch types p5
    """
    from efalaunch.aws.instance_types import efa_types
    from efalaunch.aws.session import Aws

    aws = Aws(aws_options)
    found = [
        instance_type
        for instance_type in efa_types(aws)
        if match.strip().lower() in instance_type.name and (instance_type.gpus or not gpu)
    ]
    # GPU types come last, where they stay on the screen.
    found.sort(key=lambda item: (bool(item.gpus), natural_key(item.name)))
    rows = list(map(_type_json, found))
    output.emit({"region": aws.region, "types": rows}, lambda: _types_text(aws.region, rows))


def _type_json(instance_type: "InstanceType") -> dict[str, Any]:
    from efalaunch.cluster.plan.layout import hardware_for, layouts_of

    hardware = hardware_for(instance_type)
    return {
        "name": instance_type.name,
        "architecture": instance_type.architecture,
        "vcpus": instance_type.vcpus,
        "gpus": instance_type.gpus,
        "accelerators": instance_type.accelerators or None,
        "gbps": hardware.gbps,
        "network_cards": len(instance_type.cards),
        "efa_devices": hardware.efa_devices,
        "layouts": {
            name: {"interfaces": len(layout.interfaces), "addresses": layout.addresses}
            for name, layout in layouts_of(instance_type).items()
            if not isinstance(layout, str)
        },
    }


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
