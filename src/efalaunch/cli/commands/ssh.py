"""`efalaunch ssh`."""

import sys
from contextlib import ExitStack
from typing import Annotated

import typer

import efalaunch
from efalaunch.cli.arguments import ConfiguredName, split_command
from efalaunch.cli.output import Output
from efalaunch.model.options import (
    AccessOptions,
    AwsOptions,
)


def ssh(
    aws: AwsOptions,
    access: AccessOptions,
    output: Output,
    words: Annotated[list[str] | None, typer.Argument(metavar="[NAME] [-- COMMAND]")] = None,
    node: Annotated[
        str | None,
        typer.Option(
            "--node", metavar="N", help="Its number, name, id or address. Default: the first."
        ),
    ] = None,
    configured: ConfiguredName = None,
) -> int:
    """Open a shell on a node, or run one command there, and exit with its exit code.

    Example:
      efalaunch ssh train --node 3
      efalaunch ssh -- nvidia-smi -L
    """
    name, command = split_command(words or [], sys.argv, configured)
    with ExitStack() as waiting:
        progress = waiting.enter_context(output.progress())
        return efalaunch.open_shell(
            name,
            command,
            node=node,
            on_connected=waiting.close,
            access=access,
            aws=aws,
            progress=progress,
        )
