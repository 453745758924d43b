"""Running one script on an open channel."""

import secrets
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import paramiko
from paramiko.common import cMSG_CHANNEL_REQUEST

from efalaunch.model.remote import MAX_OUTPUT_BYTES, Outcome, Trouble
from efalaunch.ssh.link import BROKEN
from efalaunch.util.durations import format_duration

#: All that the login shell sees, so it may be bash, zsh, csh or fish.
COMMAND = "exec sh -s"

_MOST_LOGIN_BYTES = 1 << 20
_PIECE = 1 << 18

Sink = Callable[[bytes], object]


class _Output:
    """One of a script's two streams. What comes before the mark is from login files."""

    def __init__(self, mark: bytes, limit: int, sink: Sink | None = None) -> None:
        self._mark = mark
        self._room = limit
        self._sink = sink
        self._kept = bytearray()
        self.started = False
        self.overflowed = False

    def feed(self, data: bytes) -> None:
        if not self.started:
            self._kept += data
            _, found, rest = self._kept.partition(self._mark)
            if not found:
                self.overflowed = len(self._kept) > _MOST_LOGIN_BYTES
                return
            self.started, self._kept, data = True, bytearray(), bytes(rest)
        if len(data) > self._room:
            self.overflowed, data = True, data[: self._room]
        self._room -= len(data)
        if data:
            (self._sink or self._kept.extend)(data)

    @property
    def text(self) -> str:
        return self._kept.decode(errors="replace")


class _Bell(threading.Event):
    """Rung by both of a channel's buffers. `Channel.fileno` would cost two open files."""

    def clear(self) -> None:
        """Stay set when one buffer empties: the other may not have."""

    def reset(self) -> None:
        super().clear()


def run_script(
    channel: paramiko.Channel, script: str, timeout: float, sink: Sink | None, limit: int
) -> Outcome:
    """Feed the script to `COMMAND`, already started on the channel, and see it to its end."""
    deadline = time.monotonic() + timeout
    mark = f"efalaunch-{secrets.token_hex(8)}"
    out = _Output(f"{mark}\n".encode(), limit, sink)
    err = _Output(f"{mark}\n".encode(), min(limit, MAX_OUTPUT_BYTES))
    # The braces make sh read all before it runs any, so a script cut short does nothing.
    framed = f"echo {mark}; echo {mark} >&2\n{{ :\n{script}\n\n}} </dev/null\n"
    try:
        with suppress(*BROKEN):
            channel.settimeout(timeout)
            channel.sendall(framed.encode(errors="surrogateescape"))
            channel.shutdown_write()
        trouble = _collect(channel, out, err, deadline)
    finally:
        if not channel.exit_status_ready():
            _terminate(channel)
        with suppress(*BROKEN):
            channel.close()
    if trouble is None and not out.started:
        said = " ".join((err.text or out.text).split())[-300:]
        detail = f"The login did not run sh: {said or 'it printed nothing'}"
        return Outcome(None, "", err.text, "refused", detail)
    details: dict[Trouble | None, str] = {
        "timeout": f"No result within {format_duration(timeout)}.",
        "overflow": f"The output passed its limit of {limit:,} bytes.",
        "dropped": "The connection dropped, or the command was killed, before it ended.",
    }
    return Outcome(
        None if trouble else channel.exit_status,
        out.text if out.started else "",
        err.text if err.started else "",
        trouble,
        details.get(trouble, ""),
    )


def _collect(
    channel: paramiko.Channel, out: _Output, err: _Output, deadline: float
) -> Trouble | None:
    bell = _Bell()
    channel.in_buffer.set_event(bell)
    channel.in_stderr_buffer.set_event(bell)
    while True:
        bell.reset()
        ended = channel.eof_received or channel.closed
        pieces = (
            _read(channel.recv_ready, channel.recv),
            _read(channel.recv_stderr_ready, channel.recv_stderr),
        )
        out.feed(pieces[0])
        err.feed(pieces[1])
        left = deadline - time.monotonic()
        if out.overflowed or err.overflowed:
            return "overflow"
        if ended and not any(pieces):
            if not channel.status_event.wait(max(left, 0)):
                return "timeout"
            return None if channel.exit_status >= 0 and channel.eof_received else "dropped"
        if left <= 0 and not ended:
            return "timeout"
        if not any(pieces):
            bell.wait(left)


def _read(ready: Callable[[], bool], receive: Callable[[int], bytes]) -> bytes:
    try:
        return receive(_PIECE) if ready() else b""
    except BROKEN:
        return b""


def _terminate(channel: paramiko.Channel) -> None:
    """Have sshd signal the script's process group (RFC 4254, 6.9).

    OpenSSH does so from 7.9 on, though some versions refuse it to root.
    """
    request = paramiko.Message()
    request.add_byte(cMSG_CHANNEL_REQUEST)
    request.add(channel.remote_chanid, "signal", False, "TERM")
    with suppress(*BROKEN):
        channel.get_transport()._send_user_message(request)  # type: ignore[attr-defined]
