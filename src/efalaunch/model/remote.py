"""Running a script on a node, whatever carries it there."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol

MAX_OUTPUT_BYTES = 8 << 20
#: A drop on the jump host cuts every node at once, so among hundreds some are unlucky repeatedly.
ATTEMPTS = 8

#: Where scripts find /sys, /proc, /opt, /usr/local, /etc and /tmp. Empty on an ordinary node.
NODE_ROOT = '"${EFALAUNCH_NODE_ROOT:-}"'

Trouble = Literal["unreachable", "refused", "dropped", "timeout", "overflow", "garbled"]


@dataclass(frozen=True)
class Outcome:
    """What came of one script on one node.

    `trouble` says why there is no exit code: the node never answered, it or its host key failed
    authentication, the connection broke after the script had started, the deadline passed, the
    output passed its limit, or it ended without the script's status. Output that arrived before
    then is kept.
    """

    exit_code: int | None
    stdout: str = ""
    stderr: str = ""
    trouble: Trouble | None = None
    detail: str = ""
    #: The node was never asked, since the way to it failed.
    cut_off: bool = False

    @property
    def ok(self) -> bool:
        """Whether the script ran to its end and succeeded."""
        return self.exit_code == 0

    @property
    def reason(self) -> str:
        """One line on why it did not succeed."""
        last = self.stderr.strip().rpartition("\n")[2][:300]
        return self.detail or last or self.trouble or f"exit code {self.exit_code}"


class Shell(Protocol):
    """A way to run POSIX sh on named nodes, from many threads at once."""

    def run(
        self,
        node: str,
        script: str,
        *,
        timeout: float,
        sink: Callable[[bytes], object] | None = None,
        limit: int = MAX_OUTPUT_BYTES,
    ) -> Outcome:
        """Run the script at most once, connecting first if need be.

        A node's trouble is an outcome, never an exception. `timeout` counts from the script's
        start; connecting has its own deadline. With a `sink`, standard output goes there in pieces
        and is not kept, and what the sink raises passes through. The script travels on standard
        input, so it may be long and may hold secrets; only its first line, by custom a comment
        that names it, is logged when it contains a private key. What login files print is dropped.
        """

    def close(self) -> None:
        """Drop every connection. Scripts in flight end with trouble."""


def run_repeatable(shell: Shell, node: str, script: str, timeout: float) -> Outcome:
    """Run a script that is safe to repeat, again each time that the connection drops under it."""
    for _ in range(ATTEMPTS):
        outcome = shell.run(node, script, timeout=timeout)
        if outcome.trouble != "dropped":
            break
    return outcome
