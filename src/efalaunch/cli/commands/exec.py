"""`efalaunch exec`."""

import sys
from dataclasses import dataclass, field
from typing import Annotated

import typer

import efalaunch
from efalaunch.cli.arguments import ConfiguredName, Nodes, split_command
from efalaunch.cli.output import Output
from efalaunch.cli.progress import Status
from efalaunch.cli.streams import ending_with_the_reader, say
from efalaunch.model.options import (
    AccessOptions,
    AwsOptions,
    option,
    require,
)
from efalaunch.util.durations import parse_duration
from efalaunch.util.text import name_list, plural


@dataclass(frozen=True, kw_only=True)
class ExecOptions:
    """How long a command may run."""

    timeout: float | None = field(
        default=None,
        metadata=option(
            "End the command after this long. Default: 1h.", "DURATION", parse_duration
        ),
    )


def exec(
    options: ExecOptions,
    aws: AwsOptions,
    access: AccessOptions,
    output: Output,
    words: Annotated[list[str] | None, typer.Argument(metavar="[NAME] -- COMMAND")] = None,
    node: Nodes = None,
    configured: ConfiguredName = None,
) -> int:
    """Run a command on all nodes at once, and exit 1 if it fails on any.

    One quoted word is a line of bash; several are a program and its arguments.

    Example:
      efalaunch exec train -- nvidia-smi -L
      efalaunch exec --node 0-3 -- 'fi_info -p efa | grep -c domain'
    """
    name, command = split_command(words or [], sys.argv, configured)
    require("".join(command).strip(), "There is no command to run.", "Put it after `--`.")
    with ending_with_the_reader():
        result = efalaunch.exec(
            name,
            command,
            node=node or None,
            timeout=options.timeout or 3600,
            on_lines=None if output.wants_json else _print_labelled,
            access=access,
            aws=aws,
            # Notes and warnings alone: a live line would get in among the command's output.
            progress=Status(announce=True),
        )
    if output.wants_json:
        output.emit(result.to_json(), str)
    if failed := result.failed:
        nodes = plural(len(result.nodes), "node")
        say(f"Failed on {len(failed)} of {nodes}: {name_list(failed, 12)}.")
    return result.exit_code


def _print_labelled(node: str, stream: str, lines: list[str]) -> None:
    target = sys.stdout if stream == "stdout" else sys.stderr
    target.write("".join(f"{node}: {line}\n" for line in lines))
    target.flush()
