"""What a stage is: when it applies, how long it takes, how it runs and how it is judged."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from efalaunch.acceptance.plan import Plan
from efalaunch.acceptance.run import Run
from efalaunch.acceptance.session import Session
from efalaunch.model.findings import Finding
from efalaunch.model.hardware import Hardware
from efalaunch.model.record import TestStatus

#: Modelled seconds to fetch the nodes' logs.
GATHER_SECONDS = 5.0


class Stage(ABC):
    """One test. It keeps no state: all that it learns goes into the run folder."""

    #: Stored in run.json, so it never changes.
    name: str
    #: Those that `judge` can give, which --waive then accepts.
    finding_ids: tuple[str, ...] = ()

    #: Whether a pass needs its evidence, whatever run.json says was planned.
    always = False
    #: Whether it has to run on the node itself, and so is left out where the shell is in an image.
    needs_host = False

    def applies(self, plan: Plan) -> bool:
        """Whether it is part of this run."""
        return True

    @abstractmethod
    def seconds(self, plan: Plan, hardware: Hardware, nodes: int) -> float:
        """How long it takes on a healthy cluster, by the model."""

    @abstractmethod
    def longest(self, plan: Plan) -> float:
        """How long it takes for one set of nodes if everything runs to its deadline."""

    def judge(self, run: Run, earlier: Sequence[Finding]) -> Iterable[Finding]:
        """Its findings, given those of the stages before it.

        How each job ended, its bandwidth and its proof of EFA are judged for every stage alike.
        """
        return ()

    def lacking(self, run: Run) -> set[str]:
        """The nodes that lack the evidence that a pass needs from this stage."""
        return set()

    def statuses(self, run: Run) -> Mapping[str, TestStatus]:
        """By job id, its jobs that look fine by themselves and are not."""
        return {}

    def next_steps(self, run: Run) -> list[str]:
        """Commands that it has shown to work, for the end of the report."""
        return []


class NodeStage(Stage):
    """A test of each node alone. A node starts on the next one without waiting for the others."""

    #: Whether a node has to be fit for jobs on its GPUs, or only has to answer.
    needs_gpus = True

    @abstractmethod
    def run(self, session: Session, node: str) -> None:
        """Test one node."""

    def retest(self, session: Session, nodes: Sequence[str]) -> bool:
        """Once all are done, look again at any of these that stand out. Says whether it did."""
        return False


class ClusterStage(Stage):
    """A test that needs several nodes at once."""

    #: Pairs are tested before bad nodes are replaced, and the whole cluster afterwards. What comes
    #: "after" runs last, on every node, and also on a node that is about to be replaced.
    phase: Literal["pairs", "together", "after"] = "together"

    @abstractmethod
    def run(self, session: Session, nodes: Sequence[str]) -> bool:
        """Test these nodes. False means that the next stages would only fail in the same way."""
