"""Sharing a few processors among many nodes."""

import os
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from pathlib import Path

_PROCESSORS = os.cpu_count() or 1
_LOOK_SECONDS = 0.02
_CROWD = 64
_FEW_BOOTS = 16
_LONGEST_BOOTS = 45.0


class Turns:
    """Lets only a few commands begin at once.

    Real nodes have processors of their own. Here 512 commands at once would all run to their
    deadlines, and starve the SSH servers and the launcher. One that has run for `hold` seconds, or
    while the machine idles, is taken to be waiting for something and no longer keeps others out.

    Boots share one thread, which commands would starve, so many that are due go first.
    """

    def __init__(self, width: int = max(16, 4 * _PROCESSORS), hold: float = 3.0) -> None:
        self._width, self._hold = width, hold
        self._newcomers, self._queue = threading.Lock(), threading.Lock()
        self._changed = threading.Condition()
        self._waiting: set[object] = set()
        self._expiries: dict[object, float] = {}
        self._boots: set[Future[None]] = set()

    def put_first(self, boot: Future[None]) -> None:
        """Count a boot as due until it is done."""
        self._boots.add(boot)
        boot.add_done_callback(self._boots.discard)

    @property
    def crowded(self) -> bool:
        """Whether so many wait that logins need the processors more than commands do."""
        return len(self._waiting) > _CROWD

    @contextmanager
    def turn(self, *, newcomer: bool = False) -> Iterator[None]:
        """Wait for a place. Newcomers queue up to queue, so that work already begun gets done."""
        ticket, deadline = object(), time.monotonic() + _LONGEST_BOOTS
        self._waiting.add(ticket)
        with self._newcomers if newcomer else nullcontext(), self._queue, self._changed:
            while len(self._boots) > _FEW_BOOTS and time.monotonic() < deadline:
                self._changed.wait(_LOOK_SECONDS)
            while len(self._expiries) >= (_PROCESSORS + 1 if self.crowded else self._width):
                oldest, expiry = next(iter(self._expiries.items()))
                if not self._changed.wait(_LOOK_SECONDS) and (time.monotonic() > expiry or _idle()):
                    self._expiries.pop(oldest, None)
            self._expiries[ticket] = time.monotonic() + self._hold
            self._waiting.discard(ticket)
        try:
            yield
        finally:
            with self._changed:
                self._expiries.pop(ticket, None)
                self._changed.notify()


TURNS = Turns()


def _idle() -> bool:
    """Whether a processor is free once this thread sleeps. Only Linux says."""
    try:
        runnable = int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0])
    except (OSError, ValueError, IndexError):
        return False
    return runnable <= _PROCESSORS
