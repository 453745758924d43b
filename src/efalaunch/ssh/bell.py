"""Waiting for a channel's data."""

import threading
from contextlib import suppress

import paramiko

#: Well inside a channel's window.
_MUCH = 1 << 16


class Bell:
    """Rings when a channel gets data or ends. `Channel.fileno` would cost two open files.

    It is a bare lock, since an Event takes more CPU than decrypting a small packet does.
    """

    def __init__(self, channel: paramiko.Channel, last_byte: bytes | None = None) -> None:
        """With `last_byte`, output rings only if it ends in that, or once much is unread."""
        self._silent = threading.Lock()
        output, feed = channel.in_buffer, channel.in_buffer.feed

        def feed_and_ring(data: bytes) -> None:
            feed(data)
            if data[-1:] == last_byte or len(output) >= _MUCH:
                self.set()

        if last_byte:
            output.feed = feed_and_ring  # type: ignore[method-assign]
        else:
            output.set_event(self)  # type: ignore[arg-type]
        # The end of a channel closes both its buffers, so it always rings.
        channel.in_stderr_buffer.set_event(self)  # type: ignore[arg-type]

    def set(self) -> None:
        """Ring. paramiko knows it by this name."""
        with suppress(RuntimeError):
            self._silent.release()

    def clear(self) -> None:
        """Go on ringing when one buffer empties: the other may not have."""

    def wait(self, seconds: float) -> bool:
        """Whether it rings in this time, or has rung since the last wait."""
        return self._silent.acquire(timeout=max(seconds, 0))
