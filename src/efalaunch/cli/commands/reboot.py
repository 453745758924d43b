"""`efalaunch reboot`."""

import efalaunch
from efalaunch.cli.arguments import ClusterName, Yes
from efalaunch.cli.output import Output
from efalaunch.cli.repairs import Force, RepairTests, TypedNodes, asking, show_repair
from efalaunch.errors import UsageError
from efalaunch.model.options import AccessOptions, AwsOptions


def reboot(
    tests: RepairTests,
    access: AccessOptions,
    aws: AwsOptions,
    output: Output,
    name: ClusterName = None,
    node: TypedNodes = None,
    force: Force = False,
    yes: Yes = False,
) -> int:
    """Reboot nodes through EC2, wait for them, and test them again.

    Example: efalaunch reboot train --node 3
    """
    if not node:
        raise UsageError("Nothing says which nodes to reboot.", "Give --node.")
    with output.progress() as progress:
        result = efalaunch.reboot(
            name,
            tests,
            node=node,
            force=force,
            access=access,
            aws=aws,
            progress=progress,
            approve=asking(progress, yes),
        )
    return show_repair(output, result)
