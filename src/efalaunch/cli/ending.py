"""How a command ends: errors and signals become a message and an exit code."""

import errno
import json as json_module
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

import typer

from efalaunch.cli.streams import abandon_stdout, say
from efalaunch.errors import EfalaunchError, ExitCode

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
        # This remedy suggests `down`, which in another region finds nothing and exits 0.
        if account_flags and any(finding.id == "name-in-use" for finding in error.findings):
            say(f"Add {account_flags} to that command.")
        return error.exit_code
    except KeyboardInterrupt as interrupt:
        say(" ".join(["Interrupted.", *getattr(interrupt, "__notes__", ())]))
        return ExitCode.INTERRUPTED
    except BrokenPipeError:
        # The reader of a remote command's output left, as `head` does.
        abandon_stdout()
        return 128 + signal.SIGPIPE
    except (typer.Exit, typer.TyperException):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno in _NO_ROOM:
            abandon_stdout()
            say(f"Error: cannot write {error.filename or 'the output'}: {error.strerror}.")
            say("Free some space. `efalaunch ls` shows whether anything is still billing.")
            _say_notes(error)
            return ExitCode.INCONCLUSIVE
        report_bug(error)
        return ExitCode.BUG


def report_error(error: EfalaunchError, *, json: bool) -> None:
    """The cause and the next step on standard error, and with --json on standard output too."""
    say(f"Error: {error.message}")
    for finding in error.findings:
        say(f"  {finding.severity}: {finding.summary} {finding.remedy} [{finding.id}]")
        for line in finding.evidence[:6]:
            say(f"      {line}")
    if error.remedy:
        say(error.remedy)
    _say_notes(error)
    if json:
        findings = [finding.to_json() for finding in error.findings]
        document = {"error": error.message, "remedy": error.remedy, "findings": findings}
        document["notes"] = getattr(error, "__notes__", [])
        try:
            print(json_module.dumps(document, indent=2), flush=True)
        except OSError:
            abandon_stdout()


def _say_notes(error: BaseException) -> None:
    """The notes say what still runs."""
    for line in getattr(error, "__notes__", ()):
        say(line)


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
            # The cluster may be one that is in use, and that this command never meant to remove.
            os.write(
                2,
                b"Still cleaning up. If you kill this, `efalaunch ls` shows what runs, and "
                b"`efalaunch down` removes a cluster that you do not want.\n",
            )

    def first(_number: int, _frame: FrameType | None) -> None:
        for number in numbers:
            signal.signal(number, again)
        raise KeyboardInterrupt

    for number in numbers:
        signal.signal(number, first)


def report_bug(error: Exception) -> None:
    """Say that efalaunch failed, and save the traceback."""
    import tempfile
    import traceback

    from efalaunch.util.secrets import redact

    say(redact(f"Error: efalaunch itself failed: {type(error).__name__}: {error}"))
    _say_notes(error)
    with suppress(OSError):
        with tempfile.NamedTemporaryFile("w", prefix="efalaunch-bug-", delete=False) as file:
            file.write(redact("".join(traceback.format_exception(error))))
        say(f"Please report it with {file.name}.")
    say("Run `efalaunch ls` to see whether anything is still billing.")
