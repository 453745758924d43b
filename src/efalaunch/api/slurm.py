"""`verify --slurm`: the same tests, through srun, on a partition's idle nodes."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from efalaunch.acceptance.estimate import longest_seconds
from efalaunch.acceptance.evidence import Evidence, NodeEntry
from efalaunch.acceptance.journal import Journal
from efalaunch.api import running
from efalaunch.api.results import Result
from efalaunch.errors import UsageError
from efalaunch.jobs.srun import SlurmRunner
from efalaunch.model.cluster import Node
from efalaunch.model.findings import Finding
from efalaunch.model.options import MAX_NODES, VerifyOptions, require
from efalaunch.model.progress import Progress
from efalaunch.slurm.allocation import Allocation
from efalaunch.slurm.partition import SlurmNode, read_partition
from efalaunch.slurm.programs import locate
from efalaunch.util.text import name_list


def verify_slurm(
    partition: str | None,
    only: Sequence[Node],
    evidence: Evidence,
    tests: VerifyOptions,
    progress: Progress,
) -> Result:
    """Test a partition, or those of its nodes that are in `only`."""
    nodes = _chosen(read_partition(partition), only)
    idle = [node for node in nodes if node.standing == "idle"]
    require(
        idle,
        f"No node of {nodes[0].partition} is idle, so none can be tested.",
        "Wait for jobs to end, or power up or resume some nodes; see `sinfo`.",
    )
    require(
        len(idle) <= MAX_NODES,
        f"{len(idle):,} nodes are over the limit of {MAX_NODES:,}.",
        "Name some of them with --hosts.",
    )
    evidence.context["slurm_partition"] = nodes[0].partition
    with running.journal_for(evidence, tests, f"slurm-{nodes[0].partition}", progress) as journal:
        journal.phase("Allocating the nodes")
        with closing(Allocation(idle, longest_seconds(evidence.level, tests))) as allocation:
            _set_aside(nodes, evidence, named=bool(only))
            runner = SlurmRunner(allocation, tests.environment)
            hosts = [Node(node.name, node.name) for node in idle]
            running.clear(running.run_tests(runner, journal, tests, hosts))
        return Result(running.finish(journal, first=list(_drain_commands(journal))), journal.folder)


def _chosen(nodes: list[SlurmNode], only: Sequence[Node]) -> list[SlurmNode]:
    names = {node.name for node in only}
    if strangers := sorted(names - {node.name for node in nodes}):
        raise UsageError(
            f"The partition {nodes[0].partition} has no {name_list(strangers)}.",
            "Give --partition, or correct the hosts file.",
        )
    return [node for node in nodes if not names or node.name in names]


def _set_aside(nodes: Sequence[SlurmNode], evidence: Evidence, *, named: bool) -> None:
    """A node that jobs can land on has to be proven. One that is off or drained need not be."""
    skipped = []
    for node in nodes:
        if node.standing in ("out-of-service", "powered-down") and not named:
            skipped.append(node)
        elif node.standing != "idle":
            summary = f"{node.name} was not tested: Slurm has it as {node.state}."
            id = "gpus-busy" if node.standing == "busy" else "slurm-unavailable"
            finding = Finding(
                id=id,
                severity="warning",
                summary=summary,
                remedy="Test again when it is idle.",
                nodes=(node.name,),
                unproven=True,
            )
            evidence.nodes[node.name] = NodeEntry(node.name, node.name, benched=finding)
    if skipped:
        summary = (
            f"Left out, as drained, down or powered off: {name_list(n.name for n in skipped)}."
        )
        states = tuple(f"{node.name}: {node.state}" for node in skipped[:12])
        evidence.remarks.append(
            Finding(
                id="slurm-skipped",
                severity="warning",
                summary=summary,
                remedy="",
                nodes=(),
                evidence=states,
            )
        )


def _drain_commands(journal: Journal) -> Iterator[str]:
    judgement = journal.judge()
    for name in journal.evidence.nodes:
        if name in judgement.bad:
            cause = next(f.id for f in judgement.findings if f.blames and name in f.nodes)
            reason = shlex.quote(f"efalaunch: {cause}")
            # sudo has a PATH of its own, which need not hold Slurm's folder.
            scontrol = shlex.quote(str(Path(locate("sinfo")).with_name("scontrol")))
            yield f"sudo {scontrol} update NodeName={name} State=DRAIN Reason={reason}"
