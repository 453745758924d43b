"""`exec`: run a command on many nodes at once."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from efalaunch.api.account import open_account
from efalaunch.api.variables import with_variables
from efalaunch.cluster.connect.access import open_cluster
from efalaunch.cluster.connect.commands import Lines, NodeChoice, choose_nodes, user_command
from efalaunch.cluster.lifecycle.inventory import find_cluster
from efalaunch.errors import ExitCode
from efalaunch.model.options import AccessOptions, AwsOptions, require
from efalaunch.model.progress import Progress
from efalaunch.model.remote import Outcome, Shell
from efalaunch.util.durations import MAX_SECONDS
from efalaunch.util.parallel import fan_out

_UNLIMITED = 1 << 62

Stream = Literal["stdout", "stderr"]
#: Takes a node's name, the stream and some whole lines. It is called by one thread at a time.
LineHandler = Callable[[str, Stream, list[str]], object]


@dataclass(frozen=True)
class ExecResult:
    """How a command ended on each node."""

    cluster: str
    #: By name. Each has `exit_code`, `stdout`, `stderr` and `ok`.
    nodes: Mapping[str, Outcome]

    @property
    def failed(self) -> list[str]:
        """The nodes on which it failed, or could not be run."""
        return [name for name, outcome in self.nodes.items() if not outcome.ok]

    @property
    def exit_code(self) -> ExitCode:
        """What the command exits with."""
        return ExitCode.FAIL if self.failed else ExitCode.OK

    def to_json(self) -> dict[str, Any]:
        """The published form."""
        nodes = [{"name": name, **vars(outcome)} for name, outcome in self.nodes.items()]
        return {"cluster": self.cluster, "nodes": nodes, "failed": self.failed}


def exec(
    name: str | None = None,
    command: str | Sequence[str] = (),
    *,
    node: NodeChoice | None = None,
    timeout: float = 3600,
    on_lines: LineHandler | None = None,
    access: AccessOptions | None = None,
    aws: AwsOptions | None = None,
    progress: Progress | None = None,
) -> ExecResult:
    """Run a line of bash, or a program and its arguments, on all nodes or on those in `node`.

    With `on_lines`, standard output goes there as it comes, and a node's standard error when that
    node has ended; the result then holds neither.
    """
    words = [command] if isinstance(command, str) else command
    require("".join(words).strip(), "There is no command to run.", "Give it after the name.")
    require(0 < timeout <= MAX_SECONDS, "The timeout is out of range.", "Give 1s to 366d.")
    account, access = open_account(aws), with_variables(access or AccessOptions())
    cluster = find_cluster(account, name, changing=True)
    names, script = [each.name for each in choose_nodes(cluster, node)], user_command(words)
    with open_cluster(account, cluster, access, progress or Progress()) as shell:
        if on_lines:
            outcomes = _run_streaming(shell, names, script, timeout, on_lines)
        else:
            outcomes = fan_out(lambda each: shell.run(each, script, timeout=timeout), names)
    return ExecResult(cluster.name, outcomes)


def _run_streaming(
    shell: Shell, names: Sequence[str], script: str, timeout: float, on_lines: LineHandler
) -> dict[str, Outcome]:
    turn = threading.Lock()

    def hand_over(name: str, stream: Stream, lines: list[str]) -> None:
        with turn:
            on_lines(name, stream, lines)

    def run(name: str) -> Outcome:
        out = Lines(partial(hand_over, name, "stdout"))
        err = Lines(partial(hand_over, name, "stderr"))
        outcome = shell.run(name, script, timeout=timeout, sink=out.feed, limit=_UNLIMITED)
        out.flush()
        err.feed(outcome.stderr.encode())
        err.flush()
        if not outcome.ok:
            err.feed(f"{outcome.detail or f'exit code {outcome.exit_code}'}\n".encode())
        return replace(outcome, stderr="")

    return fan_out(run, names)
