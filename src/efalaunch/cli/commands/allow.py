"""`efalaunch allow`."""

from typing import Annotated

import typer

import efalaunch
from efalaunch.cli.arguments import ClusterName
from efalaunch.cli.output import Output
from efalaunch.model.options import AccessOptions, AwsOptions


def allow(
    aws: AwsOptions,
    output: Output,
    name: ClusterName = None,
    ssh_cidr: Annotated[
        str | None,
        typer.Option(metavar="CIDR", help="Addresses to admit. Default: yours, looked up."),
    ] = None,
    ssh_port: Annotated[
        int | None, typer.Option(metavar="PORT", help="The nodes' SSH port.")
    ] = None,
) -> None:
    """Let SSH in to a cluster from your present address, besides those that it admits already.

    Example:
      efalaunch allow train
      efalaunch allow train --ssh-cidr 198.51.100.0/24
    """
    access = AccessOptions(ssh_cidr=ssh_cidr, ssh_port=ssh_port)
    with output.progress() as progress:
        done = efalaunch.allow(name, access=access, aws=aws, progress=progress)
    output.emit(
        done.to_json(),
        lambda: f"{done.cluster} {'now' if done.added else 'already'} admits SSH from {done.cidr}.",
    )
