"""`exec`: run a command on many nodes at once."""

import io
import re
import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from efalaunch.api.account import open_account
from efalaunch.api.variables import with_variables
from efalaunch.aws.session import Aws
from efalaunch.cluster.connect import commands
from efalaunch.cluster.connect.access import open_cluster
from efalaunch.cluster.connect.broadcast import Broadcast, Readable
from efalaunch.cluster.connect.commands import Lines, NodeChoice, choose_nodes
from efalaunch.cluster.lifecycle.inventory import find_cluster, hardware_of
from efalaunch.errors import EfalaunchError, ExitCode
from efalaunch.model.cluster import Cluster
from efalaunch.model.options import AccessOptions, AwsOptions, require
from efalaunch.model.progress import Progress
from efalaunch.model.remote import Outcome
from efalaunch.ssh.fleet import Fleet
from efalaunch.util.durations import MAX_SECONDS
from efalaunch.util.parallel import fan_out

_UNLIMITED = 1 << 62
_DEFAULT_TIMEOUT = 3600
_START_TIMEOUT = 120

Stream = Literal["stdout", "stderr"]
#: Takes a node's name, the stream and some whole lines. It is called by one thread at a time.
LineHandler = Callable[[str, Stream, list[str]], object]


@dataclass(frozen=True)
class Started:
    """A detached command on one node."""

    #: Its process id, which is also that of its process group.
    pid: int
    log: str


@dataclass(frozen=True)
class ExecResult:
    """How a command ended on each node, or for a detached one, how its start did."""

    cluster: str
    #: By name. Each has `exit_code`, `stdout`, `stderr` and `ok`.
    nodes: Mapping[str, Outcome]
    #: For a detached command: its folder under each node's home, and its `pid` and `log` by name.
    folder: str | None = None
    started: Mapping[str, Started] = field(default_factory=dict)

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
        nodes = [
            {
                "name": name,
                **vars(outcome),
                **(vars(job) if (job := self.started.get(name)) else {}),
            }
            for name, outcome in self.nodes.items()
        ]
        detached = {"folder": self.folder} if self.folder else {}
        return {"cluster": self.cluster, "nodes": nodes, "failed": self.failed, **detached}


def exec(
    name: str | None = None,
    command: str | Sequence[str] = (),
    *,
    node: NodeChoice | None = None,
    timeout: float | None = None,
    stdin: str | bytes | Readable | None = None,
    detach: bool = False,
    on_lines: LineHandler | None = None,
    access: AccessOptions | None = None,
    aws: AwsOptions | None = None,
    progress: Progress | None = None,
) -> ExecResult:
    """Run a line of bash, or a program and its arguments, on all nodes or on those in `node`.

    Each gets all of `stdin`, and the PET_* variables with which torchrun spans those nodes. With
    `on_lines`, output goes there as it comes, and the result holds none. With `detach`, the command
    is left running, with no timeout unless one is given; otherwise that is an hour.
    """
    words = [command] if isinstance(command, str) else command
    require("".join(words).strip(), "There is no command to run.", "Give it after the name.")
    in_range = timeout is None or 0 < timeout <= MAX_SECONDS
    require(in_range, "The timeout is out of range.", "Give 1s to 366d.")
    account, access = open_account(aws), with_variables(access or AccessOptions())
    cluster = find_cluster(account, name, changing=True)
    exports = commands.torchrun_exports(
        choose_nodes(cluster, node), _processes_per_node(account, cluster), words
    )
    with ExitStack() as stack:
        source = stdin.encode() if isinstance(stdin, str) else stdin
        file = io.BytesIO(source) if isinstance(source, bytes) else source
        shared = None if file is None else stack.enter_context(closing(Broadcast(file)))
        fleet = stack.enter_context(open_cluster(account, cluster, access, progress or Progress()))
        # After an interrupt, ranks that nobody watches would keep their GPUs.
        stack.callback(fleet.end_scripts)
        if detach:
            folder = f"efalaunch-logs/{account.clock.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
            script = commands.detached_script(words, folder, timeout)
            outcomes = fan_out(
                lambda each: _start(fleet, each, exports[each] + script, folder, shared), exports
            )
            return _detached_result(cluster.name, folder, outcomes)
        run = partial(_run_streaming, fleet, on_lines, threading.Lock()) if on_lines else fleet.run
        script = commands.user_command(words)
        outcomes = fan_out(
            lambda each: run(
                each,
                exports[each] + script,
                timeout=timeout or _DEFAULT_TIMEOUT,
                source=shared.pieces() if shared else None,
            ),
            exports,
        )
    return ExecResult(cluster.name, outcomes)


def _processes_per_node(account: Aws, cluster: Cluster) -> int | str:
    try:
        return max(hardware_of(account, cluster).gpus, 1)
    except EfalaunchError:
        return "auto"  # torchrun then counts the GPUs itself.


def _run_streaming(
    fleet: Fleet,
    on_lines: LineHandler,
    turn: AbstractContextManager[object],
    name: str,
    script: str,
    **options: Any,
) -> Outcome:
    def hand_over(stream: Stream, lines: list[str]) -> None:
        with turn:
            on_lines(name, stream, lines)

    out, err = Lines(partial(hand_over, "stdout")), Lines(partial(hand_over, "stderr"))
    outcome = fleet.run(
        name, script, sink=out.feed, error_sink=err.feed, limit=_UNLIMITED, **options
    )
    out.flush()
    err.feed(outcome.stderr.encode())
    err.flush()
    if not outcome.ok:
        err.feed(f"{outcome.detail or f'exit code {outcome.exit_code}'}\n".encode())
    return replace(outcome, stderr="")


def _start(fleet: Fleet, name: str, script: str, folder: str, shared: Broadcast | None) -> Outcome:
    if shared:
        keep = commands.keep_input_script(folder)
        kept = fleet.run(name, keep, timeout=_DEFAULT_TIMEOUT, source=shared.pieces())
        if not kept.ok:
            return kept
    return fleet.run(name, script, timeout=_START_TIMEOUT)


def _detached_result(cluster: str, folder: str, outcomes: Mapping[str, Outcome]) -> ExecResult:
    said = {n: re.fullmatch(r"([0-9]{1,9}) (.+)\n", o.stdout) for n, o in outcomes.items()}
    started = {name: Started(int(found[1]), found[2]) for name, found in said.items() if found}
    quiet = {name: replace(outcome, stdout="") for name, outcome in outcomes.items()}
    return ExecResult(cluster, quiet, folder, started)
