"""How a command ends: errors and signals become a message and an exit code."""

import errno
import json as json_module
import os
import re
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

import typer

from efalaunch.errors import EfalaunchError, ExitCode
from efalaunch.util.text import printable

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def guarded(call: Callable[[], int | None], *, json: bool, account_flags: str = "") -> int:
    """Run a command to its exit code, with no traceback on the terminal."""
    _interrupt_once()
    try:
        code = int(call() or ExitCode.OK)
        sys.stdout.flush()
        return code
    except EfalaunchError as error:
        report_error(error, json=json)
        advice = " ".join([error.remedy, *(finding.remedy for finding in error.findings)])
        # In another region `down` finds nothing and exits 0, which would read as all clear.
        if account_flags and re.search(r"`efalaunch (down|ls)\b(?![^`]*--)", advice):
            say(f"Add {account_flags} to that command.")
        return error.exit_code
    except KeyboardInterrupt as interrupt:
        say(" ".join(["Interrupted.", *getattr(interrupt, "__notes__", ())]))
        return ExitCode.INTERRUPTED
    except BrokenPipeError:
        # The reader left, as `head` does.
        _abandon_stdout()
        return 128 + signal.SIGPIPE
    except (typer.Exit, typer.TyperException):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _NO_ROOM:
            _abandon_stdout()
            say(f"Error: cannot write {error.filename or 'the output'}: {error.strerror}.")
            say("Free some space. `efalaunch ls` shows whether anything is still billing.")
            return ExitCode.INCONCLUSIVE
        _report_bug(error)
        return ExitCode.BUG


def _abandon_stdout() -> None:
    """Keep the interpreter's last flush from complaining."""
    with suppress(OSError, ValueError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def say(text: str) -> None:
    """A line on standard error. A closed terminal must not stop a clean-up, so this never fails."""
    with suppress(OSError, ValueError):
        print(printable(text), file=sys.stderr, flush=True)


def report_error(error: EfalaunchError, *, json: bool) -> None:
    """The cause and the next step on standard error, and with --json on standard output too."""
    say(f"Error: {error.message}")
    for finding in error.findings:
        say(f"  {finding.severity}: {finding.summary} {finding.remedy} [{finding.id}]")
        for line in finding.evidence[:6]:
            say(f"      {line}")
    for line in filter(None, [error.remedy, *getattr(error, "__notes__", ())]):
        say(line)
    if json:
        findings = [finding.to_json() for finding in error.findings]
        document = {"error": error.message, "remedy": error.remedy, "findings": findings}
        try:
            print(json_module.dumps(document, indent=2), flush=True)
        except OSError:
            _abandon_stdout()


def _interrupt_once() -> None:
    """Only the first signal interrupts: a cancelled CI job sends more, during the clean-up."""
    names = [name for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
    # Under nohup a hang-up is to stay ignored.
    numbers = [
        getattr(signal, name)
        for name in names
        if name != "SIGHUP" or signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    ]

    def again(_number: int, _frame: FrameType | None) -> None:
        with suppress(OSError):
            os.write(2, b"Still cleaning up. If you kill this, run `efalaunch down` afterwards.\n")

    def first(_number: int, _frame: FrameType | None) -> None:
        for number in numbers:
            signal.signal(number, again)
        raise KeyboardInterrupt

    for number in numbers:
        signal.signal(number, first)


def _report_bug(error: Exception) -> None:
    import tempfile
    import traceback

    from efalaunch.util.secrets import redact

    say(redact(f"Error: efalaunch itself failed: {type(error).__name__}: {error}"))
    for line in getattr(error, "__notes__", ()):
        say(line)
    with suppress(OSError):
        with tempfile.NamedTemporaryFile("w", prefix="efalaunch-bug-", delete=False) as file:
            file.write(redact("".join(traceback.format_exception(error))))
        say(f"Please report it with {file.name}.")
    say("Run `efalaunch ls` to see whether anything is still billing.")
