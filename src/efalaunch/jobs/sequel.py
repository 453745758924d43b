"""Two scripts in one command. A command costs round trips, and more CPU than most output does."""

import secrets
from collections.abc import Callable

from efalaunch.jobs.logstream import BrokenStreamError
from efalaunch.model.remote import MAX_OUTPUT_BYTES, Outcome, Shell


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
        mark = f"efalaunch-next-{secrets.token_hex(8)}"
        title, _, body = script.partition("\n")
        both = (
            f"{title}\n(\n{body}\n)\nfirst=$?\n"
            f"echo {mark}\n(\n{self._script}\n) 2>/dev/null\nexit $first\n"
        )
        parts = _Parts(f"{mark}\n".encode(), sink)
        outcome = shell.run(node, both, timeout=timeout + self._timeout, sink=parts, limit=limit)
        if not parts.parted:
            sink(bytes(parts.kept))
        elif outcome.trouble is None:
            self.output = parts.kept.decode(errors="replace")
        return outcome


class _Parts:
    """Passes on what comes before the mark, and keeps what follows it."""

    def __init__(self, mark: bytes, sink: Callable[[bytes], object]) -> None:
        self._mark, self._sink = mark, sink
        self.parted = False
        #: Until then, the last few bytes, in which the mark may have begun.
        self.kept = bytearray()

    def __call__(self, data: bytes) -> None:
        self.kept += data
        if not self.parted:
            before, found, after = self.kept.partition(self._mark)
            if not found:
                before, after = before[: -len(self._mark)], before[-len(self._mark) :]
            self.parted, self.kept = bool(found), after
            self._sink(bytes(before))
        if len(self.kept) > MAX_OUTPUT_BYTES:
            raise BrokenStreamError("it went on printing after its logs")
