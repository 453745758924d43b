"""One input for the commands of many nodes, each of which reads at its own pace."""

import os
import tempfile
import threading
from collections.abc import Iterator
from typing import Protocol

from efalaunch.errors import UsageError
from efalaunch.model.options import require

_PIECE = 1 << 16


class Readable(Protocol):
    """A file that is open for reading bytes."""

    def read(self, size: int, /) -> bytes:
        """Up to that many bytes, and none at the end."""


class Broadcast:
    """Reads only as far as the fastest node asks. A temporary file keeps it for the others."""

    def __init__(self, source: Readable) -> None:
        require(hasattr(source, "read"), "stdin cannot be read.", "Give bytes, text or a file.")
        # `read1` returns what a pipe has, where a buffered `read` would wait for more.
        self._read = getattr(source, "read1", source.read)
        self._kept = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
        self._size = 0
        self._ended = False
        self._failure: UsageError | None = None
        self._reading = threading.Lock()

    def close(self) -> None:
        """Drop what was kept."""
        self._kept.close()

    def pieces(self) -> Iterator[bytes]:
        """The whole input. Raises UsageError, and never just ends, if it cannot be read."""
        offset = 0
        while offset < self._size or self._read_beyond(offset):
            piece = os.pread(self._kept.fileno(), min(_PIECE, self._size - offset), offset)
            offset += len(piece)
            yield piece

    def _read_beyond(self, offset: int) -> bool:
        # Whoever holds the lock may wait long, and what it read before is for us too.
        while not self._reading.acquire(timeout=0.2):
            if offset < self._size:
                return True
        try:
            if offset == self._size and not (self._ended or self._failure):
                self._read_more()
        finally:
            self._reading.release()
        if self._failure:
            raise self._failure
        return offset < self._size

    def _read_more(self) -> None:
        try:
            piece = self._read(_PIECE)
            count = self._kept.write(piece.encode() if isinstance(piece, str) else piece)
            self._kept.flush()
        except (OSError, ValueError, TypeError) as error:
            self._failure = UsageError(
                f"Cannot pass on the input: {error}.", "Check it, and the space in TMPDIR."
            )
        else:
            self._size, self._ended = self._size + count, not count
