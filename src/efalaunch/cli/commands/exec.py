"""`efalaunch exec`."""

import fcntl
import io
import shlex
import sys
import termios
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated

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
from efalaunch.util.text import name_list, plural, printable

if TYPE_CHECKING:
    from efalaunch.api.exec import ExecResult

_UNREAD = "The command does not get your piped input. Pass --stdin to send it to every node."


@dataclass(frozen=True, kw_only=True)
class ExecOptions:
    """How a command is run."""

    timeout: float | None = field(
        default=None,
        metadata=option(
            "End the command after this long. Default: 1h; with --detach, never.",
            "DURATION",
            parse_duration,
        ),
    )
    stdin: bool = field(default=False, metadata=option("Send standard input to every node."))
    detach: bool = field(
        default=False, metadata=option("Leave the command running, and say where its log is.")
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

    One quoted word is a line of bash; several are a program and its arguments. torchrun needs no
    flags to span the nodes.

    Example:
      efalaunch exec train -- nvidia-smi -L
      efalaunch exec --node 0-3 -- 'fi_info -p efa | grep -c domain'
      efalaunch exec --detach -- torchrun train.py
    """
    name, command = split_command(words or [], sys.argv, configured)
    require("".join(command).strip(), "There is no command to run.", "Put it after `--`.")
    # Notes and warnings alone: a live line would get in among the command's output.
    progress = Status(announce=True)
    if warned := not options.stdin and _input_waits():
        progress.warn(_UNREAD)
    with ending_with_the_reader():
        result = efalaunch.exec(
            name,
            command,
            node=node or None,
            timeout=options.timeout or None,
            # Unbuffered, since a thread that still waits on it would hold a buffer's lock at exit.
            stdin=io.FileIO(0, closefd=False) if options.stdin else None,
            detach=options.detach,
            on_lines=None if output.wants_json else _print_labelled,
            access=access,
            aws=aws,
            progress=progress,
        )
    if not (options.stdin or warned) and _input_waits():
        progress.warn(_UNREAD)
    if output.wants_json:
        output.emit(result.to_json(), str)
    elif options.detach:
        _print_started(result, node or [], aws, access)
    if failed := result.failed:
        nodes = plural(len(result.nodes), "node")
        say(f"Failed on {len(failed)} of {nodes}: {name_list(failed, 12)}.")
    return result.exit_code


def _print_labelled(node: str, stream: str, lines: list[str]) -> None:
    target = sys.stdout if stream == "stdout" else sys.stderr
    target.write("".join(f"{node}: {line}\n" for line in lines))
    target.flush()


def _input_waits() -> bool:
    """Whether a pipe or a file has bytes for us. CI systems leave an empty pipe open."""
    try:
        return not sys.stdin.isatty() and any(fcntl.ioctl(0, termios.FIONREAD, bytes(4)))
    except OSError:
        return False


def _print_started(
    result: "ExecResult", chosen: list[str], aws: AwsOptions, access: AccessOptions
) -> None:
    for name, outcome in result.nodes.items():
        if job := result.started.get(name):
            _print_labelled(name, "stdout", [printable(f"process {job.pid}, log {job.log}")])
        if not outcome.ok:
            reason = outcome.detail or f"exit code {outcome.exit_code}"
            _print_labelled(name, "stderr", printable(outcome.stderr + reason).split("\n"))
    if len(result.failed) < len(result.nodes):
        nodes = (f"--node={each}" for each in chosen)
        again = aws.command("exec", result.cluster, *nodes, *access.flags())
        base = f"{result.folder}/$(hostname)"
        say(f"Follow it: {again} -- {shlex.quote(f'tail -f {base}.log')}")
        say(f"Stop it:   {again} -- {shlex.quote(f'kill -- -$(cat {base}.pid)')}")
