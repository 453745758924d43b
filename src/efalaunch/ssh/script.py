"""Running one script on an open channel."""

import secrets
import threading
import time
from collections.abc import Callable, Iterable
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
        self.on_start: Callable[[], object] = lambda: None

    def feed(self, data: bytes) -> None:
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
        return self._kept.decode(errors="replace")


class _Bell(threading.Event):
    """Rung by both of a channel's buffers. `Channel.fileno` would cost two open files."""

    def clear(self) -> None:
        """Stay set when one buffer empties: the other may not have."""

    def reset(self) -> None:
        super().clear()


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
    mark = f"efalaunch-{secrets.token_hex(8)}"
    out = _Output(f"{mark}\n".encode(), limit, sink)
    err = _Output(
        f"{mark}\n".encode(), limit if error_sink else min(limit, MAX_OUTPUT_BYTES), error_sink
    )
    # The braces make sh read all before it runs any, so a script cut short does nothing.
    marks, feeder = f"echo {mark}; echo {mark} >&2", None
    framed = f"{marks}\n{{ :\n{script}\n\n}} </dev/null\n"
    if source is not None:
        # sh reads ahead, so input waits for the mark. `exit` keeps unread input from being run.
        framed, feeder = f"{{ {marks}\n{script}\n\nexit\n}}\n", _Input(channel, source)
        out.on_start = feeder.start
    try:
        with suppress(*BROKEN):
            channel.settimeout(timeout)
            channel.sendall(framed.encode(errors="surrogateescape"))
            if not feeder:
                channel.shutdown_write()
        trouble = _collect(channel, out, err, deadline)
    finally:
        end_script(channel)
    if feeder and feeder.failure:
        raise feeder.failure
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
