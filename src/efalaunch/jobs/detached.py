"""A job that runs detached on its first node, and so outlives dropped connections."""

import re
import shlex
import threading
import time
from collections.abc import Sequence

from efalaunch.jobs import scripts
from efalaunch.jobs.handle import Handle
from efalaunch.jobs.job import Command, JobOutcome
from efalaunch.jobs.workspace import SCRIPT_TIMEOUT, Workspace
from efalaunch.model.remote import Outcome

#: How `timeout` exits when it has ended a command, with SIGTERM or with SIGKILL.
_TIMEOUT_CODES = (124, 137)
#: A shell that exits after more seconds than this may have met a site's limit on sessions.
_SHORTEST_SESSION = 5.0


class DetachedJob(Handle):
    """The node keeps the job's deadline, its output and its exit code."""

    def __init__(
        self, workspace: Workspace, id: str, nodes: Sequence[str], command: Command, timeout: float
    ) -> None:
        super().__init__(workspace, id, nodes)
        self._command, self._timeout = command, timeout
        self._followed = 0
        self._killed = threading.Event()

    def start(self) -> None:
        script = scripts.start_script(self.workspace.run_id, self.id, self._command, self._timeout)
        self.workspace.change(self.nodes[0], script)

    def follow(self) -> str:
        script = scripts.follow_script(self.workspace.run_id, self.id, self._followed)
        new = bytearray()
        self.workspace.shell.run(self.nodes[0], script, timeout=SCRIPT_TIMEOUT, sink=new.extend)
        self._followed += len(new)
        return new.decode(errors="replace")

    def kill(self) -> dict[str, Outcome]:
        self._killed.set()
        return super().kill()

    def wait(self) -> JobOutcome:
        shown = shlex.join(self._command.argv)
        outcome = self._await_end()
        ended = re.match(r"(\d{1,3}) (\d{1,9})\n", outcome.stdout)
        if not (outcome.ok and ended):
            return JobOutcome(shown, "lost", None, "", outcome.reason, loss=outcome)
        code, seconds = int(ended[1]), int(ended[2])
        hung = code in _TIMEOUT_CODES and seconds >= round(self._timeout) - 1
        output = outcome.stdout[ended.end() :]
        return JobOutcome(
            shown, "deadline" if hung else "exited", code, output, errors=outcome.stderr
        )

    def _await_end(self) -> Outcome:
        workspace = self.workspace
        deadline = time.monotonic() + self._timeout + scripts.KILL_GRACE_SECONDS + 5
        while not self._killed.is_set():
            left = max(1.0, deadline - time.monotonic())
            script = scripts.wait_script(
                workspace.run_id, self.id, self._command, self._timeout, left
            )
            began = time.monotonic()
            outcome = workspace.shell.run(self.nodes[0], script, timeout=left + 15)
            cut = outcome.trouble == "garbled" and time.monotonic() - began > _SHORTEST_SESSION
            again = cut or outcome.trouble == "dropped"
            if not again or time.monotonic() > deadline + SCRIPT_TIMEOUT:
                return outcome
            self._killed.wait(0.2)
        return Outcome(1, detail="It was killed")
