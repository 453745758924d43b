"""Standard output and standard error, made safe against a reader that has left."""

import errno
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, TextIO

from efalaunch.util.text import printable

if TYPE_CHECKING:
    from rich.console import Console


class _Pipe(io.FileIO):
    """Drops what nobody is left to read, so that a command still ends with its own exit code."""

    forgiving = True

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if self.forgiving and error.errno in (errno.EPIPE, errno.EBADF, errno.ECONNRESET):
                return len(data)
            raise


def protect_streams() -> None:
    """Call once, before anything is opened or printed."""
    # Otherwise the first socket would take a closed stream's number, and get its output.
    while (number := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(number, True)
    os.close(number)
    sys.stdin = sys.stdin or open(0, closefd=False)  # noqa: SIM115
    sys.stdout, sys.stderr = _protected(sys.stdout, 1), _protected(sys.stderr, 2)


def _protected(stream: TextIO | None, number: int) -> TextIO:
    if isinstance(stream, io.TextIOWrapper) and stream.isatty():
        stream.reconfigure(errors="replace")
        return stream
    return io.TextIOWrapper(
        io.BufferedWriter(_Pipe(number, "w", closefd=False)),
        encoding=stream.encoding if stream else "utf-8",
        errors="replace",
        line_buffering=number == 2,
    )


@contextmanager
def ending_with_the_reader() -> Iterator[None]:
    """Let a closed pipe raise, for a remote command whose output may have no end."""
    _Pipe.forgiving = False
    try:
        yield
    finally:
        _Pipe.forgiving = True


def abandon_stdout() -> None:
    """Keep the interpreter's last flush from complaining."""
    with suppress(OSError, ValueError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def say(text: str) -> None:
    """A line on standard error. A closed terminal must not stop a clean-up, so this never fails."""
    with suppress(OSError, ValueError):
        sys.stderr.write(f"{printable(text)}\n")
        sys.stderr.flush()


def console(*, stderr: bool = False) -> "Console":
    """A console that takes text as text, never as markup."""
    from rich.console import Console

    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else 120
    # Notes pass through the live line's console, and must not have their commands wrapped.
    return Console(
        stderr=stderr, markup=False, emoji=False, highlight=False, width=width, soft_wrap=stderr
    )
