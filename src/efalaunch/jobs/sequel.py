"""Two scripts in one command. A command costs round trips, and more CPU than most output does."""

from collections.abc import Callable

from efalaunch.jobs.logstream import BrokenStreamError
from efalaunch.model.remote import MAX_OUTPUT_BYTES, Outcome, Shell
from efalaunch.util.marks import Divider, new_mark


class Sequel:
    """A short script that is safe to repeat, to run after one that streams its output."""

    def __init__(self, script: str, timeout: float) -> None:
        self._script, self._timeout = script, timeout
        #: What it printed, if it ran to its end.
        self.output: str | None = None

    def run_after(
        self,
        shell: Shell,
        node: str,
        script: str,
        *,
        timeout: float,
        sink: Callable[[bytes], object],
        limit: int,
    ) -> Outcome:
        """`Shell.run` for the first script, whose output is whole before this one starts."""
        mark = new_mark()
        title, _, body = script.partition("\n")
        both = (
            f"{title}\n(\n{body}\n)\nfirst=$?\n"
            f"echo {mark}\n(\n{self._script}\n) 2>/dev/null\nexit $first\n"
        )
        divider = Divider(f"{mark}\n")

        def part(data: bytes) -> None:
            sink(divider.before(data))
            if len(divider.kept) > MAX_OUTPUT_BYTES:
                raise BrokenStreamError("it went on printing after its logs")

        outcome = shell.run(node, both, timeout=timeout + self._timeout, sink=part, limit=limit)
        if not divider.found:
            sink(bytes(divider.kept))
        elif outcome.trouble is None:
            self.output = divider.kept.decode(errors="replace")
        return outcome
