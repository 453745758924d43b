"""The bytes under an SSH connection: a socket, a channel of a jump, or a proxy program."""

import math
import os
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from paramiko import Channel

from efalaunch.ssh.bell import Bell
from efalaunch.ssh.failure import ConnectError
from efalaunch.util.text import printable

#: How often a quiet connection is pinged. AWS forgets idle flows after as little as 350 seconds.
KEEPALIVE = 25.0
#: A peer that has sent nothing for this long, pings unanswered, is dead.
SILENCE_LIMIT = 75.0

_MOST_PREAMBLE_BYTES = 1 << 14


class Stream:
    """What paramiko takes for a socket. It notices a dead peer, and wakes readers on closing."""

    def __init__(
        self,
        raw: socket.socket | Channel,
        retires: float = math.inf,
        keepalive: float = KEEPALIVE,
        silence_limit: float = SILENCE_LIMIT,
    ) -> None:
        self._raw = raw
        self._keepalive, self._silence_limit = keepalive, silence_limit
        self._bell = Bell(raw) if isinstance(raw, Channel) else None
        self._unread = memoryview(b"")
        self._closing = threading.Lock()
        #: After this time on the monotonic clock, new work should take a new connection.
        self.retires = retires
        self.heard = time.monotonic()
        #: Whether the SSH banner has come, and what came before it.
        self.answered = False
        self.preamble = b""
        self.on_quiet: Callable[[], object] = lambda: None
        self.on_close: list[Callable[[], object]] = []
        #: What the carrier knows of why the stream ended.
        self.explain: Callable[[], str] = str
        raw.settimeout(keepalive)

    def settimeout(self, seconds: float) -> None:
        """Ignore paramiko's wish to wake ten times a second, which adds up over 512 nodes."""

    def recv(self, size: int) -> bytes:
        """Up to `size` bytes; none at the end. TimeoutError means try again."""
        while not self._unread:
            try:
                arrived = self._receive()
            except TimeoutError:
                if time.monotonic() - self.heard > self._silence_limit:
                    return b""
                self.on_quiet()
                raise
            if not arrived or len(self.preamble) > _MOST_PREAMBLE_BYTES:
                return b""
            self.heard = time.monotonic()
            self._unread = memoryview(arrived if self.answered else self._from_banner(arrived))
        data, self._unread = self._unread[:size], self._unread[size:]
        return bytes(data)

    def _receive(self) -> bytes:
        raw = self._raw
        if self._bell and isinstance(raw, Channel):
            while not (raw.recv_ready() or raw.eof_received or raw.closed):
                if not self._bell.wait(self._keepalive):
                    raise TimeoutError
        return raw.recv(1 << 16)

    def _from_banner(self, arrived: bytes) -> bytes:
        """Hold back lines before the SSH banner: after one, paramiko waits only two seconds."""
        before, found, rest = (b"\n" + self.preamble + arrived).partition(b"\nSSH-")
        self.preamble, self.answered = before[1:], bool(found)
        return found[1:] + rest

    def send(self, data: bytes) -> int:
        """Send some of the data. TimeoutError means try again."""
        try:
            return self._raw.send(data)
        except TimeoutError:
            if time.monotonic() - self.heard > self._silence_limit:
                raise ConnectionResetError from None
            raise

    @property
    def _closed(self) -> bool:
        # paramiko reads this attribute of its socket.
        return self._closing.locked()

    def close(self) -> None:
        """End the stream. Safe to repeat, from any thread."""
        if not self._closing.acquire(blocking=False):
            return
        if isinstance(self._raw, socket.socket):
            with suppress(OSError):
                self._raw.shutdown(socket.SHUT_RDWR)
        with suppress(OSError, EOFError):
            self._raw.close()
        for action in self.on_close:
            action()


def tcp_stream(host: str, port: int, timeout: float) -> Stream:
    """Connect directly."""
    try:
        raw = socket.create_connection((host, port), timeout)
    except TimeoutError:
        raise ConnectError("silent", f"{host} port {port} does not answer.") from None
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConnectError("absent", f"Cannot connect to {host} port {port}: {reason}.") from None
    with suppress(OSError):
        raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Stream(raw)


def program_stream(argv: Sequence[str], environment: Mapping[str, str] | None = None) -> Stream:
    """Talk through a program's standard input and output, as ProxyCommand does."""
    try:
        ours, theirs = socket.socketpair()
        with theirs:
            complaints = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (closed with the stream)
            # In a session of its own, it outlives a Ctrl-C for as long as cleaning up needs it.
            process = subprocess.Popen(
                argv,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=complaints,
                env={**os.environ, **(environment or {})},
                start_new_session=True,
            )
    except OSError as error:
        raise ConnectError("lost", f"Cannot run {argv[0]}: {error.strerror}.") from None
    last_words = [""]
    ended = threading.Event()

    def end() -> None:
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        with complaints:
            size = os.fstat(complaints.fileno()).st_size
            tail = os.pread(complaints.fileno(), 300, max(0, size - 300))
        said = stream.preamble[-300:] + b" " + tail
        last_words[0] = " ".join(printable(said.decode(errors="replace")).split())
        ended.set()

    stream = Stream(ours)
    stream.on_close.append(end)
    stream.explain = lambda: last_words[0] if ended.wait(2) else ""
    return stream
