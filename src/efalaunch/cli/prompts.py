"""Questions, which are asked only on a terminal."""

import os
import select
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from efalaunch.cli.streams import say
from efalaunch.errors import UsageError
from efalaunch.util.durations import format_duration, parse_duration
from efalaunch.util.text import plural, printable

if TYPE_CHECKING:
    from efalaunch.api.keeping import Decision, Question

_YES = ("y", "yes")


def on_terminal() -> bool:
    """Whether there is someone to ask."""
    return sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()


def confirm(question: str, yes: bool) -> None:
    """Ask, on a terminal only, and refuse to go on without a yes."""
    if yes or not on_terminal():
        return
    _prompt(f"{question} [y/N] ")
    if sys.stdin.readline().strip().lower() not in _YES:
        raise UsageError(
            "Not confirmed, so nothing was changed.", "Pass --yes to skip the question."
        )


def ask_before_removing(question: "Question") -> "Decision":
    """Ask what becomes of a cluster that did not pass. With no answer in time, it is removed."""
    cluster, end = question.cluster, time.monotonic() + question.seconds
    _discard_typed_ahead()
    say(f"Cluster {cluster.name} did not pass:")
    for reason in question.reasons:
        say(f"  {reason}")
    say(
        "y removes it, n keeps it with no deadline, and a duration such as 2h holds it that long. "
        f"With no answer in {format_duration(question.seconds)} it is removed."
    )
    while True:
        _prompt(f"Remove its {plural(len(cluster.nodes), 'node')}? [y/n/DURATION] ")
        line = _read_line(end - time.monotonic())
        if not line:
            say("\nNo answer, so it is removed.")
            return "remove"
        answer = line.strip().lower()
        if answer in (*_YES, "remove"):
            return "remove"
        if answer in ("n", "no", "keep"):
            return "keep"
        with suppress(UsageError):
            return parse_duration(answer)


def _prompt(text: str) -> None:
    with suppress(OSError):
        print(printable(text), end="", file=sys.stderr, flush=True)


def _discard_typed_ahead() -> None:
    """A key pressed during the tests is no answer to a question that had not been asked."""
    if sys.platform != "win32":
        import termios

        with suppress(termios.error, OSError):
            termios.tcflush(sys.stdin, termios.TCIFLUSH)


def _read_line(seconds: float) -> str:
    """A line from the terminal, or nothing once the time is up or the input has ended."""
    with suppress(OSError):
        if select.select([sys.stdin], [], [], max(0.0, seconds))[0]:
            return os.read(sys.stdin.fileno(), 4096).decode(errors="replace")
    return ""
