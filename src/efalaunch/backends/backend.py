"""What a back end supplies: nodes, a shell, a launcher and remedies."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from efalaunch.errors import UsageError
from efalaunch.model.cluster import Node
from efalaunch.model.findings import Finding
from efalaunch.model.progress import Progress
from efalaunch.model.record import NodeRecord, RunRecord
from efalaunch.model.remote import Shell

if TYPE_CHECKING:
    from efalaunch.jobs.launcher import Launcher

#: Whether a run would have had a finding of this id, if the node had that fault.
LookedFor = Callable[[NodeRecord, str], bool]


@dataclass(frozen=True)
class Remedies:
    """Advice that depends on where the nodes come from. It is stored with the run."""

    unreachable: str = "Check the way to it and the node itself, or replace it."
    #: How to get another node in the place of a bad one.
    replace: str = ""
    #: The flag that limits replacements.
    limit_flag: str = "--replace"


class Backend(ABC):
    """Some nodes, and the means to run commands on them until `close`."""

    #: Goes into the name of the run folder.
    label: str
    shell: Shell
    remedies = Remedies()
    #: Whether its shell is inside the training image. That hides part of the node from the checks,
    #: and has PyTorch in the place of nccl-tests, so its launcher gets an interpreter's arguments.
    confined = False

    @abstractmethod
    def nodes(self) -> Sequence[Node]:
        """The nodes that a pass has to cover, as they are now."""

    @abstractmethod
    def launcher(self, environment: Mapping[str, str]) -> "Launcher":
        """What starts jobs on them, with these variables in every rank."""

    def context(self) -> dict[str, str]:
        """Where they run, for the reports."""
        return {}

    def unavailable(self) -> Mapping[str, Finding]:
        """Those of the nodes that must be left alone, each with the reason."""
        return {}

    def advisories(self) -> Sequence[Finding]:
        """What else people should know. It does not change the verdict."""
        return ()

    def may_replace(self, name: str) -> bool:
        """Whether this run may swap that node out."""
        return True

    def replace(self, names: Sequence[str], progress: Progress) -> Mapping[str, str]:
        """Swap these nodes for new ones, and return each one's successor."""
        raise UsageError("These nodes are not ours to replace.")

    def remove(self, names: Sequence[str], progress: Progress) -> None:
        """Take these nodes out of the cluster for good."""
        raise UsageError("These nodes are not ours to remove.")

    def commands_for(self, causes: Mapping[str, Finding]) -> list[str]:
        """What to run about the bad nodes, each of which comes with its chief finding."""
        return []

    def keep_verdicts(self, record: RunRecord, looked_for: LookedFor) -> Sequence[Finding]:
        """Keep each node's verdict with the cluster, if that can be done. Returns warnings."""
        return ()

    def close(self) -> None:
        """Drop the connections, and give back whatever was held."""
        self.shell.close()
