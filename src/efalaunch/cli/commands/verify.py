"""`efalaunch verify`."""

from typing import Annotated

import typer

import efalaunch
from efalaunch.cli.arguments import ClusterName, Nodes
from efalaunch.cli.output import Output
from efalaunch.cli.results import show_result
from efalaunch.cli.tuning import tune_for_tests
from efalaunch.model.options import AccessOptions, AwsOptions, TargetOptions, VerifyOptions


def verify(
    target: TargetOptions,
    tests: VerifyOptions,
    access: AccessOptions,
    aws: AwsOptions,
    output: Output,
    name: ClusterName = None,
    node: Nodes = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", hidden=True)] = False,
) -> int:
    """Test a running cluster, ours or anyone's, and leave it as it was.

    Example: efalaunch verify --hosts hosts.txt --ssh-user ubuntu --level quick
    """
    tune_for_tests()
    with output.progress() as progress:
        result = efalaunch.verify(
            name, tests, node=node or None, target=target, access=access, aws=aws, progress=progress
        )
    return show_result(output, result)
