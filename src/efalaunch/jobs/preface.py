"""Two scripts in one command. A command costs round trips, and more CPU than most output does."""

import secrets
from collections.abc import Callable

from efalaunch.jobs.logstream import BrokenStreamError
from efalaunch.model.remote import MAX_OUTPUT_BYTES, Outcome, Shell


class Preface:
    """A short script that is safe to repeat, to run ahead of one that streams its output."""

    def __init__(self, script: str, timeout: float) -> None:
        self._script, self._timeout = script, timeout
        #: What it printed, once it has run to its end.
        self.output: str | None = None

    def run_before(
        self,
        shell: Shell,
        node: str,
        script: str,
        *,
        timeout: float,
        sink: Callable[[bytes], object],
        limit: int,
    ) -> Outcome:
        """`Shell.run` for the second script. The first is left out once it has run."""
        if self.output is not None:
            return shell.run(node, script, timeout=timeout, sink=sink, limit=limit)
        mark = f"efalaunch-next-{secrets.token_hex(8)}"
        title, _, body = script.partition("\n")
        both = f"{title}\n(\n{self._script}\n) 2>/dev/null\necho {mark}\n{body}"
        ending, kept = f"{mark}\n".encode(), bytearray()

        def part(data: bytes) -> None:
            if self.output is None:
                searched = max(0, len(kept) - len(ending))
                kept.extend(data)
                if (end := kept.find(ending, searched)) < 0:
                    if len(kept) > MAX_OUTPUT_BYTES:
                        raise BrokenStreamError("it printed without end")
                    return
                self.output = kept[:end].decode(errors="replace")
                data = bytes(kept[end + len(ending) :])
            sink(data)

        return shell.run(node, both, timeout=self._timeout + timeout, sink=part, limit=limit)
