"""The real processes of one node: showing them in its /proc, and ending them when it halts."""

import contextlib
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

_PROC = Path("/proc")
#: dash would drop the functions that the environment carries.
_SHELL = shutil.which("bash", path=os.defpath) or "/bin/sh"


class _Census:
    """This machine's processes by session. Nodes that ask at the same time share one count."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._began = -1
        self._by_session: dict[int | None, list[int]] = {}

    def take(self) -> Mapping[int | None, list[int]]:
        """A count that began after this call did."""
        asked = time.monotonic_ns()
        with self._lock:
            if self._began <= asked:
                self._began, self._by_session = time.monotonic_ns(), {}
                for pid in _all_pids():
                    self._by_session.setdefault(_session_of(pid), []).append(pid)
            return self._by_session


_CENSUS = _Census()


class Processes:
    """Each process starts a session, whose id is recorded; so does the `setsid` stand-in."""

    def __init__(self, root: Path, *, disk_may_fill: bool = False) -> None:
        self._root = root
        self._disk_may_fill = disk_may_fill
        self.disk_full = False
        self._lock = threading.Lock()
        self._sessions: set[int] = set()
        self._open = False
        self._showing = threading.Lock()
        self._shown: set[int] = set()

    def allow(self) -> None:
        """Let processes start, as the node now has power."""
        self._open = True

    def start(
        self, argv: Sequence[str], env: Mapping[str, str], **options: Any
    ) -> "subprocess.Popen[bytes]":
        """Start a process. OSError if the node has halted."""
        with self._lock:
            if not self._open:
                raise OSError("the node has halted")
            if self._disk_may_fill:
                limit = "ulimit -S -f 0; " if self.disk_full else ""
                argv = [_SHELL, "-c", f"trap '' XFSZ; {limit}exec \"$@\"", "sh", *argv]
            process = subprocess.Popen(argv, env=env, start_new_session=True, bufsize=0, **options)
            self._sessions.add(process.pid)
        return process

    def fill_disk(self) -> None:
        """From now on its processes can create files, but can write nothing into them.

        A limit on file size does that without root. Only Linux can set another process's.
        """
        with self._lock:
            self.disk_full = True
        (self._root / ".sim/disk-full").touch()
        hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
        limited: set[int] = set()
        while sys.platform == "linux" and (found := set(self.alive()) - limited):
            for pid in found:
                with contextlib.suppress(OSError):
                    resource.prlimit(pid, resource.RLIMIT_FSIZE, (0, hard))
            limited |= found

    def alive(self) -> list[int]:
        """The node's processes.

        The system reuses ids, so a member of a recorded session counts only if it still carries
        this node's root in its environment.
        """
        sessions = set(self._sessions)
        with contextlib.suppress(OSError, ValueError):
            sessions.update(map(int, (self._root / ".sim/sessions").read_text().split()))
        if not sessions:
            return []
        census = _CENSUS.take()
        return sorted(pid for each in sessions for pid in census.get(each, ()) if self._owns(pid))

    def show(self) -> None:
        """Bring the node's /proc up to date, with a link to the real entry of each process.

        A link leads nowhere once its process has ended, so only new processes need this.
        """
        if not _PROC.is_dir():
            return
        with self._showing:
            alive = set(self.alive())
            for pid in self._shown - alive:
                with contextlib.suppress(OSError):
                    (self._root / f"proc/{pid}").unlink()
            for pid in alive:
                with contextlib.suppress(OSError):
                    (self._root / f"proc/{pid}").symlink_to(_PROC / str(pid))
            self._shown = alive

    def own_entry(self, pid: int) -> Path:
        """A folder in the node's /proc in place of the link, for a process that plays another."""
        folder = self._root / f"proc/{pid}"
        with self._showing, contextlib.suppress(OSError):
            if folder.is_symlink():
                folder.unlink()
            folder.mkdir()
        return folder

    def end_all(self) -> None:
        """Kill them all, and whatever they start meanwhile."""
        with self._lock:
            self._open = False
        killed: set[int] = set()
        while found := set(self.alive()) - killed:
            send_signal(found, signal.SIGKILL)
            killed |= found
        self._sessions.clear()
        with contextlib.suppress(OSError):
            (self._root / ".sim/sessions").unlink()

    def _owns(self, pid: int) -> bool:
        marker = os.fsencode(f"EFALAUNCH_NODE_ROOT={self._root}")
        if not _PROC.is_dir():
            return marker in _ps("-Eww", "-p", str(pid))
        try:
            environment = (_PROC / str(pid) / "environ").read_bytes()
            # It is also empty for the instant of an exec, when only the folder tells.
            if not environment:
                return (_PROC / str(pid) / "cwd").readlink().is_relative_to(self._root)
        except OSError:
            return False
        return marker in environment.split(b"\0")


def send_signal(pids: Iterable[int], number: int) -> None:
    """Signal each process that is still there."""
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def command_line(pid: int) -> str:
    """A process's arguments, or nothing if it has gone."""
    if not _PROC.is_dir():
        return os.fsdecode(_ps("-ww", "-o", "args=", "-p", str(pid))).strip()
    try:
        return os.fsdecode((_PROC / str(pid) / "cmdline").read_bytes().replace(b"\0", b" ")).strip()
    except OSError:
        return ""


def _all_pids() -> list[int]:
    if _PROC.is_dir():
        return [int(name) for name in os.listdir(_PROC) if name.isdigit()]  # noqa: PTH208
    return [int(word) for word in _ps("-A", "-o", "pid=").split()]


def _session_of(pid: int) -> int | None:
    try:
        return os.getsid(pid)
    except OSError:
        return None


def _ps(*options: str) -> bytes:
    return subprocess.run(["/bin/ps", *options], capture_output=True, check=False).stdout
