"""The one way to start, follow, wait for and kill a long command on nodes."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from efalaunch.jobs import scripts
from efalaunch.jobs.job import JobOutcome
from efalaunch.jobs.workspace import SCRIPT_TIMEOUT, Workspace
from efalaunch.model.remote import Outcome, run_repeatable
from efalaunch.util.parallel import fan_out


class Handle(ABC):
    """A job. Its processes carry the run's mark, so clearing the workspace also ends them."""

    def __init__(self, workspace: Workspace, id: str, nodes: Sequence[str]) -> None:
        self.workspace, self.id, self.nodes = workspace, id, tuple(nodes)

    @abstractmethod
    def start(self) -> None:
        """Start it unless it has been started, and return at once. `wait` tells of any failure."""

    @abstractmethod
    def follow(self) -> str:
        """What it has printed since the last call."""

    @abstractmethod
    def wait(self) -> JobOutcome:
        """Start it if need be, and see it to its end or its deadline."""

    def kill(self) -> dict[str, Outcome]:
        """End its processes on each node. An outcome is a failure where any outlive SIGKILL."""
        workspace = self.workspace
        script = scripts.kill_script(workspace.run_id, self.id)
        return fan_out(
            lambda node: run_repeatable(workspace.shell, node, script, SCRIPT_TIMEOUT), self.nodes
        )
