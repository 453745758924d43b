"""A Slurm partition's idle nodes, through srun."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from efalaunch.backends.backend import Backend, Remedies
from efalaunch.errors import UsageError
from efalaunch.jobs.launcher import Launcher
from efalaunch.jobs.srun import SrunLauncher
from efalaunch.model.cluster import Node
from efalaunch.model.findings import Finding
from efalaunch.model.options import MAX_NODES, require
from efalaunch.model.progress import Progress
from efalaunch.slurm.allocation import Allocation
from efalaunch.slurm.partition import SlurmNode, read_partition
from efalaunch.slurm.programs import locate
from efalaunch.util.text import name_list


class SlurmBackend(Backend):
    """Holds the idle nodes exclusively, for at most `seconds`."""

    shell: Allocation
    remedies = Remedies(unreachable="Check its slurmd and `sinfo -R`, or replace it.")

    def __init__(
        self, partition: str | None, only: Sequence[Node], seconds: float, progress: Progress
    ) -> None:
        """With `only`, just those of the partition's nodes."""
        nodes = _chosen(read_partition(partition), only)
        self._partition = nodes[0].partition
        self.label = f"slurm-{self._partition}"
        # A node that jobs can land on has to be proven. One that is off or drained need not be.
        off = () if only else ("out-of-service", "powered-down")
        self._skipped = [node for node in nodes if node.standing in off]
        self._nodes = [node for node in nodes if node.standing not in off]
        idle = [node for node in nodes if node.standing == "idle"]
        require(
            idle,
            f"No node of {self._partition} is idle, so none can be tested.",
            "Wait for jobs to end, or power up or resume some nodes; see `sinfo`.",
        )
        require(
            len(idle) <= MAX_NODES,
            f"{len(idle):,} nodes are over the limit of {MAX_NODES:,}.",
            "Name some of them with --hosts.",
        )
        progress.phase("Allocating the nodes")
        self.shell = Allocation(idle, seconds)

    def nodes(self) -> Sequence[Node]:
        return [Node(node.name, node.name) for node in self._nodes]

    def launcher(self, environment: Mapping[str, str]) -> Launcher:
        return SrunLauncher(self.shell, environment)

    def context(self) -> dict[str, str]:
        return {"slurm_partition": self._partition}

    def unavailable(self) -> dict[str, Finding]:
        return {
            node.name: Finding(
                id="gpus-busy" if node.standing == "busy" else "slurm-unavailable",
                severity="warning",
                summary=f"The node was not tested: Slurm has it as {node.state}.",
                remedy="Test again when it is idle.",
                nodes=(node.name,),
                unproven=True,
            )
            for node in self._nodes
            if node.standing != "idle"
        }

    def advisories(self) -> list[Finding]:
        names = name_list(node.name for node in self._skipped)
        finding = Finding(
            id="slurm-skipped",
            severity="warning",
            summary=f"Left out, as drained, down or powered off: {names}.",
            evidence=tuple(f"{node.name}: {node.state}" for node in self._skipped[:12]),
        )
        return [finding] if self._skipped else []

    def commands_for(self, causes: Mapping[str, Finding]) -> list[str]:
        # sudo has a PATH of its own, which need not hold Slurm's folder.
        scontrol = shlex.quote(str(Path(locate("sinfo")).with_name("scontrol")))
        return [
            f"sudo {scontrol} update NodeName={name} State=DRAIN "
            f"Reason={shlex.quote(f'efalaunch: {cause.id}')}"
            for name, cause in causes.items()
        ]


def _chosen(nodes: list[SlurmNode], only: Sequence[Node]) -> list[SlurmNode]:
    names = {node.name for node in only}
    if strangers := sorted(names - {node.name for node in nodes}):
        raise UsageError(
            f"The partition {nodes[0].partition} has no {name_list(strangers)}.",
            "Give --partition, or correct the hosts file.",
        )
    return [node for node in nodes if not names or node.name in names]
