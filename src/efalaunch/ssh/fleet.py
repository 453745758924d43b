"""A shell on many nodes over SSH."""

import logging
import resource
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Self

import paramiko

from efalaunch.model.remote import ATTEMPTS, MAX_OUTPUT_BYTES, Outcome
from efalaunch.ssh.failure import ConnectError
from efalaunch.ssh.lasting import LastingSh
from efalaunch.ssh.link import BROKEN, Endpoint, Link
from efalaunch.ssh.peer import Peer, reach
from efalaunch.ssh.scope import Scope
from efalaunch.ssh.script import COMMAND, Sink, end_script, run_script

log = logging.getLogger("efalaunch.ssh")

# sshd allows ten sessions on a connection (MaxSessions), and frees them a moment late.
_SESSIONS = 8
# What a node may send ahead of a slow sink.
_WINDOW = 1 << 19
# OpenSSH's own. A stream moves at most one window in each round trip.
_WIDE_WINDOW = 1 << 21
_MOST_STALLS = 3
_LONGEST_START = 30.0
_LONGEST_ENDING = 5.0


class _Host:
    def __init__(self, endpoint: Endpoint, scope: Scope) -> None:
        self.endpoint = endpoint
        self.peer = Peer(partial(reach, endpoint, scope))
        self.sessions = threading.Semaphore(_SESSIONS)
        self.lock = threading.Lock()
        self.users = 0
        self._spare: LastingSh | None = None

    @property
    def start_limit(self) -> float:
        """Seconds in which it has to respond."""
        return min(max(self.endpoint.patience().silent, 2), _LONGEST_START)

    def swap_spare(self, new: LastingSh | None) -> LastingSh | None:
        """Only one sh is kept, since each counts as a session."""
        with self.lock:
            old, self._spare = self._spare, new
        return old


class Fleet:
    """The `Shell` of model/remote.py. It connects to each node when that is first used."""

    def __init__(
        self,
        endpoints: Mapping[str, Endpoint],
        scope: Scope,
        absent: Mapping[str, str] | None = None,
    ) -> None:
        """`absent` says, for nodes that have no endpoint, why not."""
        self._scope = scope
        self._absent = absent or {}
        self._window = _WINDOW
        self._running: set[paramiko.Channel] = set()
        self._hosts = {name: _Host(endpoint, scope) for name, endpoint in endpoints.items()}
        costs = [endpoint.carrier.files for endpoint in endpoints.values()]
        room = _room_for_files(sum(costs), len(costs))
        # With too few files to go round, nodes take turns, and hang up after each.
        self._turns = threading.Semaphore(room // max(costs)) if room < sum(costs) else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Drop every connection. Scripts in flight end with trouble."""
        self._scope.close()

    def widen(self) -> None:
        """Let later scripts send further ahead, for a few long streams from far away."""
        self._window = _WIDE_WINDOW

    def end_scripts(self) -> None:
        """Send SIGTERM to the scripts in flight, which merely closing would leave running."""
        channels = list(self._running)

        def end() -> None:
            for channel in channels:
                end_script(channel)
            # A connection that is dropped at once may take the signal with it.
            for channel in channels:
                with suppress(*BROKEN):
                    channel.get_transport().global_request("keepalive@openssh.com")

        if channels:
            ending = threading.Thread(target=end, daemon=True)
            ending.start()
            ending.join(_LONGEST_ENDING)

    def run(
        self,
        node: str,
        script: str,
        *,
        timeout: float,
        sink: Sink | None = None,
        limit: int = MAX_OUTPUT_BYTES,
        error_sink: Sink | None = None,
        source: Iterable[bytes] | None = None,
    ) -> Outcome:
        """Run the script at most once, connecting first if need be.

        `error_sink` is for standard error what `sink` is for standard output. `source` is the
        script's standard input; another thread reads it, and what it raises passes through.
        """

        def run(host: _Host) -> Outcome:
            channel, _ = self._start(host, _start_sh)
            self._running.add(channel)
            try:
                return run_script(channel, script, timeout, sink, limit, error_sink, source)
            finally:
                self._running.discard(channel)

        return self._logged(node, script, run)

    def run_lasting(
        self,
        node: str,
        script: str,
        *,
        timeout: float,
        sink: Sink | None = None,
        limit: int = MAX_OUTPUT_BYTES,
    ) -> Outcome:
        """`run` for a caller that has many scripts, and repeats any that was dropped.

        They share one sh on the node, so a connection that died unseen shows only as a dropped
        script. So does the status of SIGHUP, SIGKILL or SIGTERM; other signals give 128 plus their
        number. Standard error arrives, less any NULs, only once a script has ended.
        """

        def run(host: _Host) -> Outcome:
            sh = host.swap_spare(None)
            if not (sh and sh.idle):
                _dismiss(sh)
                sh = LastingSh(*self._start(host, _start_sh), host.start_limit)
            try:
                return sh.run(script, timeout, sink, limit)
            finally:
                _dismiss(host.swap_spare(sh) if sh.idle else sh)

        return self._logged(node, script, run)

    def _logged(self, node: str, script: str, run: Callable[[_Host], Outcome]) -> Outcome:
        if log.isEnabledFor(logging.DEBUG):
            secret = "PRIVATE KEY" in script
            first = script.partition("\n")[0].partition("PRIVATE KEY")[0]
            log.debug("%s: %s", node, first if secret else script)
        try:
            host = self._host(node)
            with host.sessions, self._turn(host):
                outcome = run(host)
        except ConnectError as error:
            outcome = error.outcome
        log.debug("%s: %s", node, outcome.detail or f"exit code {outcome.exit_code}")
        return outcome

    @contextmanager
    def session(
        self, node: str, start: Callable[[paramiko.Channel], object]
    ) -> Iterator[paramiko.Channel]:
        """A channel on which `start` has succeeded, or ConnectError. `start` may be repeated."""
        host = self._host(node)
        with host.sessions, self._turn(host):
            yield self._start(host, start)[0]

    def _host(self, node: str) -> _Host:
        if node not in self._hosts:
            raise ConnectError("lost", self._absent.get(node, f"{node} is not among the nodes."))
        return self._hosts[node]

    @contextmanager
    def _turn(self, host: _Host) -> Iterator[None]:
        turns = self._turns if host.endpoint.carrier.files else None
        with host.lock:
            if turns and not host.users:
                turns.acquire()
            host.users += 1
        try:
            yield
        finally:
            with host.lock:
                host.users -= 1
                if turns and not host.users:
                    host.peer.hang_up()
                    turns.release()

    def _start(
        self, host: _Host, start: Callable[[paramiko.Channel], object]
    ) -> tuple[paramiko.Channel, Link]:
        """A start that is cut short costs little and shows no fault, so it gets more tries."""
        stalls = breaks = 0
        while stalls < _MOST_STALLS and breaks < ATTEMPTS:
            self._scope.pause(0.1 * (stalls + breaks))
            link = host.peer.link()
            wait = host.start_limit
            end = time.monotonic() + wait
            with suppress(*BROKEN):
                return _open_session(link, start, wait, self._window), link
            stalled = time.monotonic() >= end - 0.1
            stalls, breaks = stalls + stalled, breaks + (not stalled)
            # It may hold the last session that sshd allows.
            _dismiss(host.swap_spare(None))
            if host.users == 1:
                link.close()
            else:
                link.close_if_dead(wait)
        error = ConnectError(
            "silent" if stalls == _MOST_STALLS else "lost",
            f"{host.endpoint.host} let us in, but starts no command.",
        )
        host.peer.give_up(error)
        raise error


def _start_sh(channel: paramiko.Channel) -> None:
    channel.exec_command(COMMAND)


def _dismiss(sh: LastingSh | None) -> None:
    if sh:
        sh.close()


def _open_session(
    link: Link, start: Callable[[paramiko.Channel], object], wait: float, window: int
) -> paramiko.Channel:
    channel = link.transport.open_session(window_size=window, timeout=wait)

    def abandon() -> None:
        with suppress(*BROKEN):
            channel.close()

    with link.scope.alarm(wait, abandon):
        start(channel)
    return channel


def _room_for_files(wanted: int, nodes: int) -> int:
    """Raise the limit on open files if need be, and say how many connections may take."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # Callers may also have a file open for each node.
    needed = wanted + nodes + 128
    if soft == resource.RLIM_INFINITY or soft >= needed:
        return wanted
    with suppress(OSError, ValueError):
        target = needed if hard == resource.RLIM_INFINITY else min(needed, hard)
        resource.setrlimit(resource.RLIMIT_NOFILE, (target, hard))
        soft = target
    return min(wanted, max(soft - nodes - 128, (soft - 32) // 2, 2))
