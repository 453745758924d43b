"""`efalaunch resize`."""

from typing import Annotated

import typer

import efalaunch
from efalaunch.cli.arguments import ClusterName, Yes
from efalaunch.cli.output import Output
from efalaunch.cli.repairs import (
    Force,
    NewNodeOptions,
    RepairTests,
    TypedNodes,
    asking,
    show_repair,
    typed_only,
)
from efalaunch.errors import UsageError
from efalaunch.model.options import AccessOptions, AwsOptions


def resize(
    new: NewNodeOptions,
    tests: RepairTests,
    access: AccessOptions,
    aws: AwsOptions,
    output: Output,
    name: ClusterName = None,
    count: Annotated[
        int | None,
        typer.Option(metavar="N", help="How many nodes it should have.", callback=typed_only),
    ] = None,
    node: TypedNodes = None,
    force: Force = False,
    yes: Yes = False,
) -> int:
    """Grow a running cluster with tested nodes, or shrink it. Safe to repeat.

    It shrinks by the nodes of --node, else by bad ones and then the last.

    Example:
      efalaunch resize train --count 16
      efalaunch resize train --count 14 --node 3,7
    """
    if count is None:
        raise UsageError("Nothing says what size to make the cluster.", "Give --count.")
    with output.progress() as progress:
        result = efalaunch.resize(
            name,
            tests,
            count=count,
            node=node or None,
            force=force,
            wait=new.wait,
            retries=new.retries,
            access=access,
            aws=aws,
            progress=progress,
            approve=asking(progress, yes),
        )
    return show_repair(output, result)
