"""One SSH session: a real shell on a node, joined to a channel."""

import contextlib
import fcntl
import os
import re
import select
import shutil
import signal
import struct
import subprocess
import sys
import termios
import threading
from collections.abc import Callable
from pathlib import Path

import paramiko

from efalaunch.sim.node import mishaps
from efalaunch.sim.node.node import Node
from efalaunch.sim.node.turns import TURNS

BASH = shutil.which("bash", path=os.defpath) or shutil.which("bash")
_CHUNK = 1 << 16
#: A new session has no controlling terminal until its leader asks for one.
_TAKE_TERMINAL = (
    "import fcntl, os, signal, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0);"
    "signal.signal(signal.SIGPIPE, signal.SIG_DFL); os.execv(sys.argv[1], sys.argv[1:])"
)
_GONE = (OSError, EOFError, paramiko.SSHException)
#: /proc itself, or a process in it by number, pattern or variable.
_READS_PROCESSES = re.compile(rb"/proc/?(?![a-z/_.-])")


def shell_command(command: str) -> list[str]:
    """How sshd runs a command, without this machine's start-up files."""
    return [BASH, "--norc", "-c", command] if BASH else ["/bin/sh", "-c", command]


class Session:
    """As with sshd, a command without a terminal outlives its connection.

    A shell that has answered and waits for more input is at rest. That input counts as a new
    command, which takes its turn and meets its mishaps.
    """

    def __init__(self, node: Node, channel: paramiko.Channel, source: str) -> None:
        self.channel = channel
        self._node = node
        self._number = 0
        self._turn = contextlib.ExitStack()
        self._resting = False
        self._env = {**node.environment, "SSH_CONNECTION": f"{source} 50022 {node.address} 22"}
        self._size: tuple[int, int] | None = None
        self._terminal: int | None = None
        self._process: subprocess.Popen[bytes] | None = None
        #: One that came while the command waited for its turn.
        self._early_signal: str | None = None

    def want_terminal(self, term: str, width: int, height: int) -> None:
        """Run the coming command on a pseudo-terminal."""
        self._env["TERM"] = term
        self._size = (width, height)

    def resize(self, width: int, height: int) -> None:
        """Follow the client's window."""
        if self._terminal is not None:
            with contextlib.suppress(OSError, struct.error):
                size = struct.pack("4H", height, width, 0, 0)
                fcntl.ioctl(self._terminal, termios.TIOCSWINSZ, size)

    def signal(self, name: str) -> None:
        """Signal the command's process group."""
        if self._process and self._process.returncode is None:
            with contextlib.suppress(OSError, KeyError):
                os.killpg(self._process.pid, signal.Signals[f"SIG{name}"])
        self._early_signal = None if self._process else name

    def start(self, command: bytes | None) -> None:
        """Run a command, or a login shell. Returns at once."""
        threading.Thread(target=self._run, args=(command,), daemon=True).start()

    def _run(self, command: bytes | None) -> None:
        argv = self._login_shell() if command is None else shell_command(os.fsdecode(command))
        with self._turn, contextlib.suppress(*_GONE, ValueError):
            self._begin_command()
            self._prepare_for(command or b"")
            status = self._on_terminal(argv, self._size) if self._size else self._on_pipes(argv)
            # A machine that loses its power reports nothing.
            if self._node.powered:
                self.channel.send_exit_status(status if status >= 0 else 128 - status)
                self.channel.shutdown_write()
        with contextlib.suppress(*_GONE):
            self.channel.close()

    def _begin_command(self) -> None:
        self._resting, self._number = False, next(self._node.commands)
        self._turn.enter_context(TURNS.turn(newcomer=not self._number))
        mishaps.begin_command(self._node, self._number)
        self._give_way()

    def _give_way(self) -> None:
        if self._process and TURNS.crowded:
            with contextlib.suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, self._process.pid, 10)

    def _prepare_for(self, text: bytes) -> None:
        """Finding processes is too slow to do for every command, so /proc is filled on demand."""
        if _READS_PROCESSES.search(text):
            self._node.processes.show()

    def _login_shell(self) -> list[str]:
        profile = self._node.root / "etc/profile"
        if BASH and self._size:
            return [BASH, "--noprofile", "--rcfile", str(profile), "-i"]
        self._env["BASH_ENV"] = self._env["ENV"] = str(profile)
        return [BASH or "/bin/sh"]

    def _on_pipes(self, argv: list[str]) -> int:
        pipe = subprocess.PIPE
        node = self._node
        process = self._process = node.processes.start(
            argv, self._env, cwd=node.home, stdin=pipe, stdout=pipe, stderr=pipe
        )
        self._give_way()
        if self._early_signal:
            self.signal(self._early_signal)
        assert process.stdin
        assert process.stdout
        assert process.stderr
        self._feed(process.stdin.fileno(), process.stdin.close)
        spoiler = mishaps.Spoiler(node, self._number, self.channel.sendall)

        def send(data: bytes) -> None:
            if not self.channel.eof_received and _is_alone(process.pid):
                self._turn.close()
                self._resting = True
                if spoiler.struck:
                    spoiler.end_answer(data)
                    self.channel.in_buffer.close()
                    return
            spoiler(data)

        with process.stdout, process.stderr, contextlib.suppress(*_GONE):
            _drain(
                {
                    process.stdout.fileno(): send,
                    process.stderr.fileno(): self.channel.sendall_stderr,
                }
            )
            spoiler.end()
        return process.wait()

    def _on_terminal(self, argv: list[str], size: tuple[int, int]) -> int:
        terminal, inner = os.openpty()
        try:
            self._terminal = terminal
            self.resize(*size)
            try:
                process = self._process = self._node.processes.start(
                    [sys.executable, "-S", "-I", "-c", _TAKE_TERMINAL, *argv],
                    self._env,
                    cwd=self._node.home,
                    stdin=inner,
                    stdout=inner,
                    stderr=inner,
                )
            finally:
                os.close(inner)
            keyboard = os.dup(terminal)
            self._feed(keyboard, lambda: self._hang_up(keyboard))
            with contextlib.suppress(*_GONE):
                _drain({terminal: self.channel.sendall})
            return process.wait()
        finally:
            self._terminal = None
            os.close(terminal)

    def _hang_up(self, keyboard: int) -> None:
        os.close(keyboard)
        # The end of input alone leaves a terminal open; the end of the channel hangs it up.
        self.channel.status_event.wait()
        self.signal("HUP")

    def _feed(self, descriptor: int, done: Callable[[], None]) -> None:
        def copy() -> None:
            before = b""
            with contextlib.suppress(*_GONE):
                while data := self.channel.recv(_CHUNK):
                    if self._resting:
                        self._begin_command()
                    self._prepare_for(before[-5:] + data)
                    before = data
                    write_all(descriptor, data)
            with contextlib.suppress(OSError):
                done()

        threading.Thread(target=copy, daemon=True).start()


def _is_alone(pid: int) -> bool:
    """Whether a process has no children. Only Linux says; elsewhere it is taken to have none."""
    try:
        return not Path(f"/proc/{pid}/task/{pid}/children").read_bytes()
    except OSError:
        return True


def write_all(descriptor: int, data: bytes) -> None:
    """Write everything, however little each write takes."""
    view = memoryview(data)
    while view:
        view = view[os.write(descriptor, view) :]


def _drain(sinks: dict[int, Callable[[bytes], None]]) -> None:
    """Copy from each descriptor to its sink until all have ended."""
    poll = select.poll()
    for descriptor in sinks:
        poll.register(descriptor, select.POLLIN)
    while sinks:
        for descriptor, _ in poll.poll():
            if data := os.read(descriptor, _CHUNK):
                sinks[descriptor](data)
            else:
                poll.unregister(descriptor)
                del sinks[descriptor]
