"""Living with a cluster: `ssh`, `exec`, `hostfile`, `allow` and `ttl`."""

import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal, TextIO

import typer

from efalaunch.cli.output import ClusterName, Output, Yes
from efalaunch.cli.prompts import confirm
from efalaunch.cli.streams import ending_with_the_reader, say
from efalaunch.errors import AwsError, ExitCode, UsageError
from efalaunch.model.cluster import Cluster
from efalaunch.model.options import AccessOptions, AwsOptions, option, require
from efalaunch.model.progress import Progress
from efalaunch.model.remote import Outcome, Shell
from efalaunch.util.durations import format_duration, parse_duration
from efalaunch.util.parallel import fan_out
from efalaunch.util.text import name_list, plural

if TYPE_CHECKING:
    from efalaunch.aws.session import Aws

#: What OpenSSH exits with when it has no exit code to pass on.
DROPPED = 255
_OFF = ("off", "none", "never", "lift")
_UNLIMITED = 1 << 62
_EXEC_TIMEOUT = 3600


@dataclass(frozen=True, kw_only=True)
class ExecOptions:
    """Where a command runs, and for how long."""

    node: tuple[str, ...] = field(
        default=(), metadata=option("Only these nodes, such as 3 or 0-7,12; repeatable.", "N")
    )
    timeout: float | None = field(
        default=None,
        metadata=option(
            "End the command after this long. Default: 1h.", "DURATION", parse_duration
        ),
    )


def ssh(
    aws_options: AwsOptions,
    access: AccessOptions,
    output: Output,
    words: Annotated[list[str] | None, typer.Argument(metavar="[NAME] [-- COMMAND]")] = None,
    node: Annotated[
        str | None,
        typer.Option("--node", metavar="N", help="The node's number or name. Default: the first."),
    ] = None,
) -> int:
    """Open a shell on a node, or run one command there, and exit with its exit code.

    Example:
      efalaunch ssh train --node 3
      efalaunch ssh -- nvidia-smi -L
    """
    from efalaunch.cluster.connect.access import open_cluster
    from efalaunch.cluster.connect.commands import choose_nodes, user_command
    from efalaunch.ssh.failure import ConnectError
    from efalaunch.ssh.terminal import attach

    name, command = split_command(words or [], sys.argv)
    aws, cluster = _find(aws_options, name)
    chosen = choose_nodes(cluster, [] if node is None else [node])
    require(node is None or len(chosen) == 1, "ssh takes one node.", "Use exec for several.")
    target = min(chosen, key=lambda each: each.state != "running").name
    with ExitStack() as waiting:
        progress = waiting.enter_context(output.progress())
        with open_cluster(aws, cluster, access, progress) as fleet:
            try:
                code = attach(
                    fleet, target, user_command(command) if command else None, waiting.close
                )
            except ConnectError as error:
                kind = UsageError if error.refused else AwsError
                raise kind(f"Cannot reach {target}. {error}") from None
    if code is None:
        say(f"The session on {target} ended without an exit code.")
    return DROPPED if code is None else code


def exec_(
    options: ExecOptions,
    aws_options: AwsOptions,
    access: AccessOptions,
    output: Output,
    words: Annotated[list[str] | None, typer.Argument(metavar="[NAME] -- COMMAND")] = None,
) -> int:
    """Run a command on all nodes at once, and exit 1 if it fails on any.

    One quoted word is a line of bash; several are a program and its arguments.

    Example:
      efalaunch exec train -- nvidia-smi -L
      efalaunch exec --node 0-3 -- 'fi_info -p efa | grep -c domain'
    """
    from efalaunch.cluster.connect.access import open_cluster
    from efalaunch.cluster.connect.commands import choose_nodes, user_command

    name, command = split_command(words or [], sys.argv)
    require("".join(command).strip(), "There is no command to run.", "Put it after `--`.")
    aws, cluster = _find(aws_options, name)
    names = [node.name for node in choose_nodes(cluster, options.node)]
    script, timeout = user_command(command), options.timeout or _EXEC_TIMEOUT
    with open_cluster(aws, cluster, access, _notes()) as fleet:
        if output.wants_json:
            outcomes = fan_out(lambda n: fleet.run(n, script, timeout=timeout), names)
        else:
            outcomes = _run_labelled(fleet, names, script, timeout)
    failed = [name for name, outcome in outcomes.items() if not outcome.ok]
    if output.wants_json:
        results = [_result(name, outcome) for name, outcome in outcomes.items()]
        output.emit({"cluster": cluster.name, "nodes": results, "failed": failed}, str)
    if failed:
        say(f"Failed on {len(failed)} of {plural(len(names), 'node')}: {name_list(failed, 12)}.")
    return ExitCode.FAIL if failed else ExitCode.OK


def hostfile(
    aws_options: AwsOptions,
    output: Output,
    name: ClusterName = None,
    format: Annotated[
        Literal["openmpi", "slurm", "deepspeed", "plain"],
        typer.Option("--format", case_sensitive=False, help="Who will read it."),
    ] = "openmpi",
    slots: Annotated[
        int | None,
        typer.Option(min=1, max=1024, metavar="N", help="Ranks on each node. Default: its GPUs."),
    ] = None,
) -> None:
    """Print the running nodes, with those close on the network next to each other.

    Example:
      efalaunch hostfile train > hosts
      efalaunch hostfile --format deepspeed
    """
    from efalaunch.cluster.connect.hostfile import render_hostfile, topology_order
    from efalaunch.cluster.lifecycle.inventory import hardware_of, with_topology

    aws, cluster = _find(aws_options, name)
    nodes = [node for node in with_topology(aws, cluster).nodes if node.state == "running"]
    require(nodes, f"No node of {cluster.name} is running.", "See `efalaunch status`.")
    if left_out := [node.name for node in cluster.nodes if node.state != "running"]:
        say(f"Warning: left out {name_list(left_out)}, not running.")
    slots = slots or max(hardware_of(aws, cluster).gpus, 1)
    text = render_hostfile(nodes, format, slots)
    keys = ("name", "address", "instance_id", "topology")
    listed = [{key: getattr(node, key) for key in keys} for node in topology_order(nodes)]
    document = {"cluster": cluster.name, "format": format, "slots": slots, "nodes": listed}
    output.emit(document | {"hostfile": text}, lambda: text)


def allow(
    aws_options: AwsOptions,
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
    from efalaunch.cluster.connect.address import allow_caller

    aws, cluster = _find(aws_options, name)
    cidr, added = allow_caller(aws, cluster, AccessOptions(ssh_cidr=ssh_cidr, ssh_port=ssh_port))
    if cidr == "0.0.0.0/0":
        say("Warning: SSH is now open to the whole internet.")
    output.emit(
        {"cluster": cluster.name, "cidr": cidr, "added": added},
        lambda: f"{cluster.name} {'now' if added else 'already'} admits SSH from {cidr}.",
    )


def ttl(
    aws_options: AwsOptions,
    access: AccessOptions,
    output: Output,
    words: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME] [DURATION | +DURATION | off]")
    ] = None,
    yes: Yes = False,
) -> None:
    """Show, set, extend or lift the deadline at which a cluster's nodes terminate themselves.

    A duration counts from now, and with a + from the present deadline.

    Example:
      efalaunch ttl train 8h
      efalaunch ttl +30m
      efalaunch ttl train off
    """
    from efalaunch.cluster.connect.access import open_cluster
    from efalaunch.cluster.connect.commands import choose_nodes
    from efalaunch.cluster.lifecycle.deadline import set_deadline

    name, change = _split_change(words or [])
    aws, cluster = _find(aws_options, name)
    if change is not None:
        nodes = plural(len(choose_nodes(cluster, ())), "node")
        deadline = _new_deadline(cluster, change, aws.clock.now())
        if deadline and (cluster.deadline is None or deadline < cluster.deadline):
            confirm(f"Terminate the {nodes} of {cluster.name} {_when(deadline)}?", yes)
        with output.progress() as progress, open_cluster(aws, cluster, access, progress) as fleet:
            progress.phase(f"{'Setting' if deadline else 'Lifting'} the deadline on {nodes}")
            cluster = set_deadline(aws, fleet, cluster, deadline)
    fate = f"terminates {_when(cluster.deadline)}" if cluster.deadline else "has no deadline"
    output.emit(
        {"cluster": cluster.name, "deadline": cluster.deadline}, lambda: f"{cluster.name} {fate}."
    )


def split_command(words: Sequence[str], argv: Sequence[str]) -> tuple[str | None, list[str]]:
    """The cluster's name and the command. The parser drops `--`, so `argv` tells where it was."""
    command = list(argv[argv.index("--") + 1 :]) if "--" in argv else []
    names = words[: len(words) - len(command)]
    require(
        len(names) <= 1,
        f"Expected one cluster's name, not {' '.join(names)[:80]!r}.",
        "Put `--` before the command, like `efalaunch exec train -- nvidia-smi -L`.",
    )
    return (names[0] if names else None), command


def _find(options: AwsOptions, name: str | None) -> "tuple[Aws, Cluster]":
    from efalaunch.aws.session import Aws
    from efalaunch.cluster.lifecycle.inventory import find_cluster

    aws = Aws(options)
    return aws, find_cluster(aws, name)


def _notes() -> Progress:
    """Notes and warnings alone: a live line would get in among the command's output."""
    from efalaunch.cli.progress import Status

    return Status(announce=True)


def _run_labelled(
    shell: Shell, names: Sequence[str], script: str, timeout: float
) -> dict[str, Outcome]:
    """Print standard output as it comes, and each node's standard error when it has ended."""
    from efalaunch.cluster.connect.commands import Lines

    turn = threading.Lock()

    def show(stream: TextIO, name: str, lines: list[str]) -> None:
        with turn:
            stream.write("".join(f"{name}: {line}\n" for line in lines))
            stream.flush()

    def run(name: str) -> Outcome:
        out, err = (Lines(partial(show, stream, name)) for stream in (sys.stdout, sys.stderr))
        outcome = shell.run(name, script, timeout=timeout, sink=out.feed, limit=_UNLIMITED)
        out.flush()
        err.feed(outcome.stderr.encode())
        err.flush()
        if not outcome.ok:
            err.feed(f"{outcome.detail or f'exit code {outcome.exit_code}'}\n".encode())
        return Outcome(outcome.exit_code)

    with ending_with_the_reader():
        return fan_out(run, names)


def _result(name: str, outcome: Outcome) -> dict[str, Any]:
    return {"name": name, **vars(outcome)}


def _split_change(words: Sequence[str]) -> tuple[str | None, str | None]:
    """The cluster's name and the change, which is checked before AWS is asked anything."""
    require(len(words) <= 2, "ttl takes a name and one duration.", "Write it like 1h30m.")
    if not words or (len(words) == 1 and words[0][:1].isalpha() and words[0].lower() not in _OFF):
        return (words[0] if words else None), None
    change = words[-1].strip().lower()
    if change not in _OFF:
        parse_duration(change.removeprefix("+"))
    return (words[0] if len(words) == 2 else None), change


def _new_deadline(cluster: Cluster, change: str, now: datetime) -> datetime | None:
    if change in _OFF:
        return None
    start = now
    if change.startswith("+"):
        if cluster.deadline is None:
            raise UsageError(
                f"{cluster.name} has no deadline to extend.", "Leave out the + to set one."
            )
        start = max(now, cluster.deadline)
    span = timedelta(seconds=parse_duration(change.removeprefix("+")))
    return (start + span).replace(microsecond=0)


def _when(deadline: datetime) -> str:
    left = format_duration((deadline - datetime.now(UTC)).total_seconds())
    return f"at {deadline.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC, in {left}"
