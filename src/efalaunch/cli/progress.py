"""Progress on standard error: one live line on a terminal, plain lines elsewhere."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from efalaunch.cli.streams import console, say
from efalaunch.model.progress import Progress
from efalaunch.util.durations import format_duration
from efalaunch.util.text import printable

if TYPE_CHECKING:
    from rich.live import Live

# CI systems end a job that stays silent for ten minutes.
HEARTBEAT_SECONDS = 30


class Status(Progress):
    """Keeps the phase, its count, the time and the cost, and prints a line as each phase ends."""

    def __init__(self, *, announce: bool) -> None:
        self._announce = announce
        self._lock = threading.RLock()
        self._started = time.monotonic()
        self._name = ""
        self._total: int | None = None
        self._done = 0
        #: The count in the line last printed for this phase.
        self._printed: int | None = None
        self._billing: tuple[float, datetime] | None = None
        self.display: Live | None = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """End the phase, and leave the terminal free for a question or a result."""
        self.finish()
        if self.display:
            self.display.stop()
        yield
        if self.display:
            self.display.start()

    def phase(self, name: str, total: int | None = None) -> None:
        with self._lock:
            self.finish()
            self._name, self._total, self._done = name, total, 0
            self._printed = None
            if self._announce:
                self._print_phase()

    def finish(self) -> None:
        """Leave the phase's last state on the screen, unless it is there already."""
        with self._lock:
            self._print_phase()
            self._name = ""

    def _print_phase(self) -> None:
        count = min(self._done, self._total or 0)
        if self._name and count != self._printed:
            self._printed = count
            say(self.line())

    def advance(self, steps: int = 1) -> None:
        with self._lock:
            self._done += steps

    def note(self, text: str) -> None:
        # What the phase has done so far came before the note.
        with self._lock:
            self._print_phase()
            say(text)

    def warn(self, text: str) -> None:
        self.note(f"Warning: {text}")

    def billing(self, hourly_usd: float | None, since: datetime) -> None:
        self._billing = None if hourly_usd is None else (hourly_usd, since)

    def line(self) -> str:
        """'[1m 20s] Checking nodes 12/64 ($78.20 so far)'."""
        if not self._name:
            return ""
        text = f"[{format_duration(time.monotonic() - self._started)}] {self._name}"
        if self._total:
            text += f" {min(self._done, self._total)}/{self._total}"
        if self._billing:
            hourly, since = self._billing
            hours = max(0.0, (datetime.now(UTC) - since).total_seconds() / 3600)
            text += f" (${hourly * hours:,.2f} so far)"
        return printable(text)


@contextmanager
def open_progress(*, plain: bool) -> Iterator[Status]:
    """The kind of progress that suits standard error."""
    live = not plain and sys.stderr.isatty() and not console(stderr=True).is_dumb_terminal
    status = Status(announce=not live)
    with _live(status) if live else _heartbeat(status):
        try:
            yield status
        finally:
            status.finish()


@contextmanager
def _live(status: Status) -> Iterator[None]:
    from rich.live import Live
    from rich.spinner import Spinner
    from rich.text import Text

    spinner = Spinner("dots", style="cyan")

    def frame() -> Spinner:
        spinner.update(text=Text(status.line() or " ", no_wrap=True))
        return spinner

    status.display = Live(
        console=console(stderr=True), get_renderable=frame, transient=True, redirect_stdout=False
    )
    status.display.start()
    try:
        yield
    finally:
        with suppress(OSError):
            status.display.stop()


@contextmanager
def _heartbeat(status: Status) -> Iterator[None]:
    over = threading.Event()

    def beat() -> None:
        while not over.wait(HEARTBEAT_SECONDS):
            if line := status.line():
                say(line)

    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        over.set()


class _CallLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from efalaunch.util.secrets import redact

        say(redact(f"{record.name.removeprefix('efalaunch.')}: {record.getMessage()}"))


def show_calls() -> None:
    """Print our own debug log. botocore's stays off: it holds signed requests."""
    logger = logging.getLogger("efalaunch")
    logger.setLevel(logging.DEBUG)
    logger.handlers = [_CallLog()]
