"""Stand-in programs that run inside the simulator, where they can see every node.

A stand-in reaches it in one of two ways. `libexec/call.sh` names a request on a FIFO and runs the
reply as a shell script, which is several times cheaper than starting Python. A program that must
hand its streams to other processes is told to call again through `client.py`, which lends them.
"""

import contextlib
import marshal
import os
import select
import shlex
import shutil
import socket
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from efalaunch.sim.node.exits import ExitError as ExitError
from efalaunch.sim.node.node import Node
from efalaunch.sim.node.session import write_all

CLIENT = Path(__file__).with_name("client.py")
PYTHON = os.path.realpath(sys.executable)


class _NeedsStreamsError(Exception):
    pass


class Call:
    """One run of a stand-in, by the real process `pid`."""

    def __init__(
        self,
        node: Node,
        argv: list[str],
        env: dict[str, str],
        cwd: str,
        pid: int,
        link: int,
        streams: Sequence[int] = (),
    ) -> None:
        """`link` leads to the process, and breaks when it goes."""
        self.node, self.argv, self.env, self.cwd, self.pid = node, argv, env, Path(cwd), pid
        self._link, self._streams = link, streams
        self._lock = threading.Lock()
        self._waker, self._woken = socket.socketpair()

    @property
    def program(self) -> str:
        """The name that it was called by."""
        return self.argv[0].rpartition("/")[2]

    @property
    def as_root(self) -> bool:
        """Whether it came through sudo, cloud-init or systemd."""
        return self.env.get("USER") == "root"

    def streams(self) -> Sequence[int]:
        """Its standard input, output and error. Ask before acting: the call may start again."""
        if not self._streams:
            raise _NeedsStreamsError
        return self._streams

    def out(self, text: str) -> None:
        """Write to its standard output."""
        self._write(1, text)

    def err(self, text: str) -> None:
        """Write to its standard error."""
        self._write(2, text)

    def killed(self, within: float | None = None) -> bool:
        """Wait for the process to be killed, for ever by default."""
        poll = select.poll()
        poll.register(self._link, select.POLLIN)
        poll.register(self._woken, select.POLLIN)
        return bool(poll.poll(None if within is None else min(within, 2e6) * 1000))

    def wake(self) -> None:
        """End `killed`'s wait, now and for good."""
        self._waker.close()

    def close(self) -> None:
        """Its descriptors are about to be closed, so later writes must go nowhere."""
        with self._lock:
            self._link, self._streams = -1, ()
        self._waker.close()
        self._woken.close()

    def _write(self, stream: int, text: str) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._streams:
                write_all(self._streams[stream], os.fsencode(text))
            elif text:
                write_all(self._link, os.fsencode(f"printf %s {shlex.quote(text)} >&{stream}\n"))


class CallServer:
    """Answers calls in a folder that only this user can enter."""

    def __init__(self, nodes: Mapping[str, Node], run: Callable[[Call], int]) -> None:
        """`nodes` is keyed by instance id, which is the name of a node's root."""
        self._nodes, self._run = nodes, run
        # A socket's path has about 100 bytes, which a long TMPDIR would use up.
        short = len(tempfile.gettempdir()) < 60
        self.folder = Path(tempfile.mkdtemp(prefix="efalaunch-", dir=None if short else "/tmp"))
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(self.folder / "socket"))
        self._listener.listen(4096)
        os.mkfifo(self.folder / "requests")
        self._requests = os.open(self.folder / "requests", os.O_RDWR)
        threading.Thread(target=self._accept, daemon=True).start()
        threading.Thread(target=self._read_requests, daemon=True).start()

    def close(self) -> None:
        """Stop answering."""
        os.write(self._requests, b"end\n")
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _read_requests(self) -> None:
        with os.fdopen(self._requests, "rb") as requests:
            while (line := requests.readline().strip()).isdigit():
                threading.Thread(target=self._serve_shell, args=(int(line),), daemon=True).start()

    def _serve_shell(self, pid: int) -> None:
        request, reply = self.folder / str(pid), self.folder / f"{pid}.reply"
        with contextlib.suppress(OSError, KeyError, ValueError):
            count, cwd, *words = os.fsdecode(request.read_bytes()).split("\0")[:-1]
            argv, settings = words[: int(count) + 1], words[int(count) + 1 :]
            env = dict(setting.partition("=")[::2] for setting in settings)
            with reply.open("wb", buffering=0) as script:
                request.unlink()
                reply.unlink()
                # A reply that is cut short must not look like success.
                script.write(b"trap 'exit 255' EXIT\n")
                try:
                    code = self._answer(Call(self._node(env), argv, env, cwd, pid, script.fileno()))
                    script.write(f"trap - EXIT; exit {code}\n".encode())
                except _NeedsStreamsError:
                    client = shlex.join((PYTHON, "-S", "-I", str(CLIENT), f"{self.folder}/socket"))
                    script.write(os.fsencode(f'exec {client} "$@"\n'))

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                link, _ = self._listener.accept()
                threading.Thread(target=self._serve_client, args=(link,), daemon=True).start()

    def _serve_client(self, link: socket.socket) -> None:
        with link, contextlib.suppress(OSError, EOFError, KeyError):
            size, streams, _, _ = socket.recv_fds(link, 4, 3)
            try:
                request = link.recv(int.from_bytes(size, "big"), socket.MSG_WAITALL)
                argv, raw_env, cwd, pid = marshal.loads(request)
                env = {os.fsdecode(key): os.fsdecode(value) for key, value in raw_env.items()}
                node = self._node(env)
                code = self._answer(Call(node, argv, env, cwd, pid, link.fileno(), streams))
            finally:
                for descriptor in streams:
                    os.close(descriptor)
            link.send(bytes([code]))

    def _node(self, env: Mapping[str, str]) -> Node:
        return self._nodes[env["EFALAUNCH_NODE_ROOT"].rpartition("/")[2]]

    def _answer(self, call: Call) -> int:
        try:
            return self._run(call) % 256 if call.node.powered else 255
        except ExitError as end:
            call.err(f"{end}\n" if str(end) else "")
            return end.code % 256
        except _NeedsStreamsError:
            raise
        except Exception:
            call.err(f"{call.program}: the simulator failed\n{traceback.format_exc()}")
            return 70
        finally:
            call.close()
