"""How a copy went for one node, and progress in bytes."""

import threading
from dataclasses import dataclass

from efalaunch.model.progress import Progress

_MIB = 1 << 20


@dataclass(frozen=True)
class Receipt:
    """One node's part of a copy."""

    #: Why it failed, or None.
    error: str | None = None
    files: int = 0
    bytes: int = 0
    #: The folder or file that was written: on the node, or here.
    path: str | None = None

    @property
    def ok(self) -> bool:
        """Whether everything was copied."""
        return self.error is None


class Meter:
    """A phase that counts MiB. Any thread may add to it."""

    def __init__(self, progress: Progress, name: str, expected: int) -> None:
        self._progress, self._total = progress, -(-expected // _MIB)
        self._lock = threading.Lock()
        self.bytes = 0
        progress.phase(f"{name} (MiB)", self._total)

    def add(self, count: int) -> None:
        """Count bytes that have crossed the user's link."""
        with self._lock:
            before, self.bytes = self.bytes, self.bytes + count
            self._progress.advance(self.bytes // _MIB - before // _MIB)

    def complete(self) -> None:
        """Count what rounding left over."""
        self._progress.advance(max(self._total - self.bytes // _MIB, 0))
