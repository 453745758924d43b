"""`efalaunch replace`."""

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
from efalaunch.model.options import AccessOptions, AwsOptions


def replace(
    new: NewNodeOptions,
    tests: RepairTests,
    access: AccessOptions,
    aws: AwsOptions,
    output: Output,
    name: ClusterName = None,
    node: TypedNodes = None,
    bad: Annotated[
        bool,
        typer.Option(
            "--bad", help="The nodes last judged bad, and any that are lost.", callback=typed_only
        ),
    ] = False,
    force: Force = False,
    yes: Yes = False,
) -> int:
    """Swap nodes of a running cluster for tested new ones. Safe to repeat.

    Example:
      efalaunch replace train --node 3
      efalaunch replace train --bad --yes
    """
    with output.progress() as progress:
        result = efalaunch.replace(
            name,
            tests,
            node=node or None,
            bad=bad,
            force=force,
            wait=new.wait,
            retries=new.retries,
            access=access,
            aws=aws,
            progress=progress,
            approve=asking(progress, yes),
        )
    return show_repair(output, result)
