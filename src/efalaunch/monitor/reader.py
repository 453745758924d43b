"""Running the script on every node, without letting a dead one hold up each sweep."""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait

from efalaunch.checks.passive import PASSIVE_TIMEOUT, parse_passive, passive_script
from efalaunch.model.progress import Progress
from efalaunch.model.remote import Shell, run_repeatable
from efalaunch.monitor.judge import Answer

#: Seconds that a sweep waits for a node that did not answer the one before.
GRACE = 3.0


def read_node(shell: Shell, name: str) -> Answer:
    """One command, unless the connection drops under it."""
    outcome = run_repeatable(shell, name, passive_script(), PASSIVE_TIMEOUT)
    # An answer that was cut off may still show a fault.
    return parse_passive(outcome.stdout) if outcome.stdout or outcome.ok else outcome.reason


class Reader:
    """A node has at most one script under way. One that outlasts a sweep counts for the next."""

    def __init__(self) -> None:
        self._shell: Shell | None = None
        self._under_way: dict[str, Future[Answer]] = {}
        #: Why each node did not answer the last sweep.
        self._silent: dict[str, str] = {}

    def read(self, shell: Shell, names: Sequence[str], progress: Progress) -> dict[str, Answer]:
        """Every node's answer. The shell keeps the deadlines."""
        earlier = self._under_way if shell is self._shell else {}
        reads = {name: earlier.get(name) or _start(shell, name, progress) for name in names}
        patience = time.monotonic() + GRACE
        waiting = set(reads.values())
        expected = {reads[name] for name in names if name not in self._silent}
        while waiting & expected or (waiting and time.monotonic() < patience):
            # A signal that lands on another thread does not wake an untimed wait.
            waiting = wait(waiting, timeout=0.2).not_done
        self._shell = shell
        self._under_way = {name: read for name, read in reads.items() if read in waiting}
        answers = {
            name: self._silent[name] if read in waiting else read.result()
            for name, read in reads.items()
        }
        self._silent = {name: why for name, why in answers.items() if isinstance(why, str)}
        return answers


def _start(shell: Shell, name: str, progress: Progress) -> Future[Answer]:
    """An executor's threads would be joined at exit, long after an interrupt."""
    future: Future[Answer] = Future()

    def work() -> None:
        try:
            future.set_result(read_node(shell, name))
        except Exception as error:
            future.set_exception(error)
        progress.advance()

    threading.Thread(target=work, daemon=True).start()
    return future
