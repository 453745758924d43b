"""`efalaunch ami`."""

from typing import Annotated

import typer

import efalaunch
from efalaunch.cli.output import Output
from efalaunch.model.options import AwsOptions


def ami(
    aws: AwsOptions,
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
    with output.progress() as progress:
        image = efalaunch.ami(ami, type=type, aws=aws, progress=progress)
    output.emit(
        image.to_json(),
        lambda: (
            f"{image.id}  {image.name}\n{image.architecture}, made {image.created[:10]}, "
            f"login {image.login_user}, {image.root_gib} GiB on {image.root_device}"
        ),
    )
