"""One sh on a node that runs script after script.

A session for each script would cost two more round trips, the login files, and a dozen packets
through paramiko.
"""

import re
import shlex
import time
from contextlib import suppress
from functools import partial
from typing import Protocol

import paramiko

from efalaunch.model.remote import MAX_OUTPUT_BYTES, Outcome
from efalaunch.ssh.bell import Bell
from efalaunch.ssh.link import BROKEN, Link
from efalaunch.ssh.script import Output, Sink, collect, end_script, outcome_of, send, whole
from efalaunch.util.marks import Divider, new_mark

#: How sh reports a child that SIGHUP, SIGKILL or SIGTERM ended.
_KILLED = (129, 137, 143)
#: More than the lines of our own after a script's output take.
_ROOM = 200
_STATUS = re.compile(rb"(\d{1,3})\n")


def request(script: str, mark: str, most_errors: int) -> str:
    """What makes sh print a script's output, the mark, its errors and status, and an end mark.

    The script gets a process of its own. Both its streams are pipes that are read to their end, so
    nothing that it leaves running can write into the answer of a later script. A mark too many
    says that output was lost on the way.
    """
    run = f'printf %s {shlex.quote(script)} | sh -s 2>&4 3>&- 4>&-; echo "{mark}$?" >&4'
    relayed = f"{{ {run}; }} | cat >&3 || echo {mark}"
    errors = f"{{ {relayed}; }} 4>&1 | head -c {most_errors + _ROOM}"
    answer = f'rest=$({errors}; echo {mark}.); printf %s "{mark}$rest{mark}"'
    return f"{{ {answer}; }} 3>&1 2>/dev/null\n"


class _Answer:
    """What comes back for one `request`."""

    def __init__(self, mark: str, output: Output, most_errors: int) -> None:
        self._divider, self._output, self._most_errors = Divider(mark), output, most_errors
        self._mark, self._end = mark.encode(), f"{mark}.{mark}".encode()

    def feed(self, data: bytes) -> None:
        self._output.feed(self._divider.before(data))

    @property
    def overflowed(self) -> bool:
        return self._output.overflowed or len(self._divider.kept) > self._most_errors + 2 * _ROOM

    def is_whole(self) -> bool:
        return self._divider.kept.endswith(self._end)

    def cut_short(self) -> None:
        """Keep what only looked like the start of the mark."""
        if not self._divider.found:
            self._output.feed(bytes(self._divider.kept))

    def ending(self) -> tuple[int | None, bytes]:
        """The status, unless it or some output was lost, and the standard error."""
        before, _, after = bytes(self._divider.kept).removesuffix(self._end).partition(self._mark)
        status = None if self._mark in after else _STATUS.match(after)
        return (int(status[1]), before + after[status.end() :]) if status else (None, before)


class LastingSh:
    """A channel on which `COMMAND` has started. One thread uses it at a time."""

    def __init__(self, channel: paramiko.Channel, link: Link, quiet: float) -> None:
        """`quiet` seconds into a script, the connection must show that it is alive."""
        self._channel, self._link, self._quiet = channel, link, quiet
        self._mark = new_mark()
        self._bell = Bell(channel, self._mark[-1].encode())
        self._used = self._in_flight = self._sound = False

    @property
    def idle(self) -> bool:
        """Whether it gave its last answer whole, and nothing has happened to it since."""
        channel = self._channel
        disturbed = channel.closed or channel.eof_received or channel.recv_ready()
        return self._sound and self._link.fresh and not disturbed

    def close(self) -> None:
        """End it. Only a script in flight is signalled: earlier ones share its process group."""
        if self._in_flight:
            end_script(self._channel)
        with suppress(*BROKEN):
            self._channel.close()

    def run(self, script: str, timeout: float, sink: Sink | None, limit: int) -> Outcome:
        """See a script to its end."""
        deadline, mark, quiet = time.monotonic() + timeout, self._mark, self._quiet
        start = None if self._used else new_mark()
        self._used, self._in_flight, self._sound = True, True, False
        most_errors = min(limit, MAX_OUTPUT_BYTES)
        out, login_errors = Output(start, limit, sink), Output(None, MAX_OUTPUT_BYTES)
        answer = _Answer(mark, out, most_errors)
        text = (f"echo {start}\n" if start else "") + whole(script)
        send(self._channel, request(text, mark, most_errors), timeout)

        wait = partial(collect, self._channel, self._bell, answer, login_errors)
        trouble = wait(min(deadline, time.monotonic() + quiet), answer.is_whole)
        if trouble == "timeout":
            self._link.close_if_dead(quiet)
            trouble = wait(deadline, answer.is_whole)
        if trouble or not answer.is_whole():
            answer.cut_short()
            if trouble is None and (not start or self._channel.exit_status in _KILLED):
                # A site may limit how long a session lasts, so a new one can do better.
                trouble = "dropped"
            elif trouble is None and out.started:
                trouble = "garbled"
            errors = "" if trouble else login_errors.text
            return outcome_of(None, out, errors, trouble, timeout, limit)
        self._in_flight = False
        status, said = answer.ending()
        if len(said) > most_errors:
            trouble = "overflow"
        elif status is None or status in _KILLED:
            trouble = "dropped"
        self._sound = trouble is None
        errors = said[:most_errors].decode(errors="replace")
        return outcome_of(status, out, errors, trouble, timeout, limit)


class _KeepsSh(Protocol):
    def run_lasting(
        self, node: str, script: str, *, timeout: float, sink: Sink | None, limit: int
    ) -> Outcome: ...

    def close(self) -> None: ...


class LastingShell:
    """The `Shell` that runs every script through `Fleet.run_lasting`."""

    def __init__(self, fleet: _KeepsSh) -> None:
        self._fleet = fleet

    def run(
        self,
        node: str,
        script: str,
        *,
        timeout: float,
        sink: Sink | None = None,
        limit: int = MAX_OUTPUT_BYTES,
    ) -> Outcome:
        """See `Shell.run`."""
        return self._fleet.run_lasting(node, script, timeout=timeout, sink=sink, limit=limit)

    def close(self) -> None:
        """See `Shell.close`."""
        self._fleet.close()
