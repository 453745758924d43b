"""Running one script on an open channel."""

import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Protocol

import paramiko
from paramiko.common import cMSG_CHANNEL_REQUEST

from efalaunch.model.remote import MAX_OUTPUT_BYTES, Outcome, Trouble
from efalaunch.ssh.bell import Bell
from efalaunch.ssh.link import BROKEN
from efalaunch.util.durations import format_duration
from efalaunch.util.marks import new_mark

#: All that the login shell sees, so it may be bash, zsh, csh or fish.
COMMAND = "exec sh -s"

_MOST_LOGIN_BYTES = 1 << 20
_PIECE = 1 << 18

Sink = Callable[[bytes], object]


class _Receiver(Protocol):
    @property
    def overflowed(self) -> bool: ...

    def feed(self, data: bytes) -> None: ...


class Output:
    """One of a script's two streams. What comes before the mark's line is from login files."""

    def __init__(self, mark: str | None, limit: int, sink: Sink | None = None) -> None:
        self._mark = f"{mark}\n".encode()
        self._room = limit
        self._sink = sink
        self._kept = bytearray()
        self.started = mark is None
        self.overflowed = False
        self.on_start: Callable[[], object] = lambda: None

    def feed(self, data: bytes) -> None:
        """Take the next piece."""
        if not self.started:
            self._kept += data
            _, found, rest = self._kept.partition(self._mark)
            if not found:
                self.overflowed = len(self._kept) > _MOST_LOGIN_BYTES
                return
            self.started, self._kept, data = True, bytearray(), bytes(rest)
            self.on_start()
        if len(data) > self._room:
            self.overflowed, data = True, data[: self._room]
        self._room -= len(data)
        if data:
            (self._sink or self._kept.extend)(data)

    @property
    def text(self) -> str:
        """What was kept."""
        return self._kept.decode(errors="replace")


class _Input(threading.Thread):
    """Sends a script its standard input. If the source fails, the script is ended."""

    def __init__(self, channel: paramiko.Channel, source: Iterable[bytes]) -> None:
        super().__init__(daemon=True)
        self._channel, self._source = channel, source
        self.failure: Exception | None = None

    def run(self) -> None:
        try:
            for piece in self._source:
                try:
                    self._channel.sendall(piece)
                except BROKEN:
                    return
        except Exception as error:
            self.failure = error
            end_script(self._channel)
        else:
            with suppress(*BROKEN):
                self._channel.shutdown_write()


def run_script(
    channel: paramiko.Channel,
    script: str,
    timeout: float,
    sink: Sink | None,
    limit: int,
    error_sink: Sink | None = None,
    source: Iterable[bytes] | None = None,
) -> Outcome:
    """Feed the script to `COMMAND`, already started on the channel, and see it to its end."""
    deadline = time.monotonic() + timeout
    mark = new_mark()
    out = Output(mark, limit, sink)
    err = Output(mark, limit if error_sink else min(limit, MAX_OUTPUT_BYTES), error_sink)
    marks, feeder = f"echo {mark}; echo {mark} >&2", None
    framed = f"{marks}\n{whole(script)}"
    if source is not None:
        # sh reads ahead, so input waits for the mark. `exit` keeps unread input from being run.
        framed, feeder = f"{{ {marks}\n{script}\n\nexit\n}}\n", _Input(channel, source)
        out.on_start = feeder.start
    try:
        send(channel, framed, timeout)
        if not feeder:
            with suppress(*BROKEN):
                channel.shutdown_write()
        trouble = collect(channel, Bell(channel), out, err, deadline)
    finally:
        end_script(channel)
    if feeder and feeder.failure:
        raise feeder.failure
    errors = err.text if err.started or (trouble is None and not out.started) else ""
    return outcome_of(channel.exit_status, out, errors, trouble, timeout, limit)


def whole(script: str) -> str:
    """The braces make sh read all before it runs any, so a script cut short does nothing."""
    return f"{{ :\n{script}\n\n}} </dev/null\n"


def send(channel: paramiko.Channel, text: str, timeout: float) -> None:
    """Write to sh. If that fails, `collect` tells how."""
    with suppress(*BROKEN):
        channel.settimeout(timeout)
        channel.sendall(text.encode(errors="surrogateescape"))


def outcome_of(
    status: int | None,
    out: Output,
    errors: str,
    trouble: Trouble | None,
    timeout: float,
    limit: int,
) -> Outcome:
    """What a script came to, with any trouble put into words."""
    if trouble is None and not out.started:
        said = " ".join((errors or out.text).split())[-300:]
        detail = f"The login did not run sh: {said or 'it printed nothing'}"
        return Outcome(None, "", errors, "refused", detail)
    if trouble is None:
        return Outcome(status, out.text, errors)
    details = {
        "timeout": f"No result within {format_duration(timeout)}.",
        "overflow": f"The output passed its limit of {limit:,} bytes.",
        "dropped": "The connection dropped, or the command was killed, before it ended.",
        "garbled": "Its shell exited without saying how the script had ended.",
    }
    return Outcome(None, out.text if out.started else "", errors, trouble, details[trouble])


def collect(
    channel: paramiko.Channel,
    bell: Bell,
    out: _Receiver,
    err: _Receiver,
    deadline: float,
    enough: Callable[[], bool] = lambda: False,
) -> Trouble | None:
    """Read both streams until the channel's command ends, or there is `enough`."""
    while True:
        ended = channel.eof_received or channel.closed
        pieces = (
            _read(channel.recv_ready, channel.recv),
            _read(channel.recv_stderr_ready, channel.recv_stderr),
        )
        if pieces[0]:
            out.feed(pieces[0])
        if pieces[1]:
            err.feed(pieces[1])
        left = deadline - time.monotonic()
        if out.overflowed or err.overflowed:
            return "overflow"
        if enough():
            return None
        if ended and not any(pieces):
            if not channel.status_event.wait(max(left, 0)):
                return "timeout"
            return None if channel.exit_status >= 0 and channel.eof_received else "dropped"
        if left <= 0 and not ended:
            return "timeout"
        if not (ended or _PIECE in map(len, pieces)):
            bell.wait(left)


def _read(ready: Callable[[], bool], receive: Callable[[int], bytes]) -> bytes:
    try:
        return receive(_PIECE) if ready() else b""
    except BROKEN:
        return b""


def end_script(channel: paramiko.Channel) -> None:
    """Close a script's channel, after ending the script if it still runs."""
    if not channel.exit_status_ready():
        _terminate(channel)
    with suppress(*BROKEN):
        channel.close()


def _terminate(channel: paramiko.Channel) -> None:
    """Have sshd signal the script's process group (RFC 4254, 6.9).

    OpenSSH does so from 7.9 on, though some versions refuse it to root.
    """
    request = paramiko.Message()
    request.add_byte(cMSG_CHANNEL_REQUEST)
    request.add(channel.remote_chanid, "signal", False, "TERM")
    with suppress(*BROKEN):
        channel.get_transport()._send_user_message(request)  # type: ignore[attr-defined]
