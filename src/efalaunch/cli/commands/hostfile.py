"""`efalaunch hostfile`."""

from typing import Annotated, Literal

import typer

import efalaunch
from efalaunch.cli.arguments import ClusterName
from efalaunch.cli.output import Output
from efalaunch.model.options import AwsOptions


def hostfile(
    aws: AwsOptions,
    output: Output,
    name: ClusterName = None,
    format: Annotated[
        Literal["openmpi", "slurm", "deepspeed", "plain"],
        typer.Option("--format", case_sensitive=False, help="Who will read it."),
    ] = "openmpi",
    slots: Annotated[
        int | None,
        typer.Option(metavar="N", help="Ranks on each node. Default: its GPUs."),
    ] = None,
    good: Annotated[
        bool, typer.Option("--good/--no-good", help="Leave out nodes whose last verdict is bad.")
    ] = False,
) -> None:
    """Print the running nodes, with those close on the network next to each other.

    Example:
      efalaunch hostfile train > hosts
      efalaunch hostfile --format deepspeed --good
    """
    with output.progress() as progress:
        made = efalaunch.hostfile(
            name, format=format, slots=slots, good=good, aws=aws, progress=progress
        )
    output.emit(made.to_json(), lambda: made.text)
