"""All-reduce among the GPUs of each node alone."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from efalaunch.acceptance.isolation.pairs import healthy_level
from efalaunch.acceptance.merging import share_blame
from efalaunch.acceptance.plan import Plan
from efalaunch.acceptance.results import JobResult
from efalaunch.acceptance.run import Run
from efalaunch.acceptance.session import Session
from efalaunch.acceptance.stages.collectives import benchmark_seconds
from efalaunch.acceptance.stages.stage import GATHER_SECONDS, NodeStage
from efalaunch.model.findings import Finding
from efalaunch.model.hardware import Hardware
from efalaunch.model.record import TestStatus
from efalaunch.nccl.catalog import NODE


class OneNode(NodeStage):
    """With no other node involved, a failure is the node's own. Slowness has to show twice."""

    name = NODE.name
    finding_ids = ("slow-node", "transient-dip")

    def applies(self, plan: Plan) -> bool:
        return plan.thorough

    def seconds(self, plan: Plan, hardware: Hardware, nodes: int) -> float:
        return benchmark_seconds(NODE, hardware, 1) + GATHER_SECONDS

    def longest(self, plan: Plan) -> float:
        return 2 * plan.longest_job

    def run(self, session: Session, node: str) -> None:
        if session.facts(node).toolchain.gpus > 1:
            _test(session, node, 1)

    def retest(self, session: Session, nodes: Sequence[str]) -> bool:
        run = session.so_far()
        slow_jobs = self.statuses(run)
        slow = {result.job.nodes[0] for result in run.results if result.job.id in slow_jobs}
        again = [node for node in nodes if node in slow]
        session.each("Retesting slow nodes", lambda node: _test(session, node, 2), again)
        return bool(again)

    def statuses(self, run: Run) -> dict[str, TestStatus]:
        """Under its floor or well under its peers.

        Only types with a floor are compared: over PCIe, healthy nodes differ too much.
        """
        share = run.evidence.thresholds.suspect_below
        by_type: dict[str | None, dict[str, float]] = defaultdict(dict)
        slow = []
        for result in run.results:
            job, measured = result.job, result.measured
            if result.scope == "node" and measured.floor and measured.busbw is not None:
                by_type[run.type_of(job.nodes[0])][job.id] = measured.busbw
                slow += [job.id] if measured.status == "slow" else []
        for figures in by_type.values():
            needed = (healthy_level(figures.values(), share) or 0) * share
            slow += [id for id, busbw in figures.items() if busbw < needed]
        return dict.fromkeys(slow, "slow")

    def judge(self, run: Run, earlier: Sequence[Finding]) -> list[Finding]:
        by_node = defaultdict(list)
        for result in run.results:
            if result.scope == "node":
                by_node[result.job.nodes[0]].append(result)
        slow = self.statuses(run)
        found = (f for node, tests in by_node.items() for f in _judge_node(node, tests, slow))
        return share_blame(found, by_node)

    def lacking(self, run: Run) -> set[str]:
        tested = {result.job.nodes[0] for result in run.results if result.scope == "node"}
        return {name for name, facts in run.facts.items() if len(facts.gpus) > 1} - tested


def _test(session: Session, node: str, attempt: int) -> None:
    session.run_benchmark(f"node-{session.roster.number(node)}-{attempt}", NODE, [node], attempt)
    session.gather(node)


def _judge_node(node: str, tests: list[JobResult], slow: Collection[str]) -> Iterator[Finding]:
    broken = next((result for result in tests if result.broke), None)
    dips = [result for result in tests if result.job.id in slow]
    figures = tuple(f"{result.job.id}: {result.measured.busbw} GB/s" for result in tests)
    if broken and (finding := broken.measured.finding):
        yield replace(
            finding,
            summary=f"The node fails on its own. {finding.summary}",
            remedy="Replace it.",
            evidence=tuple(symptom.summary for symptom in broken.symptoms[:2]) + finding.evidence,
            action="replace",
            blames=True,
        )
    elif len(dips) >= 2:
        yield Finding(
            id="slow-node",
            severity="error",
            summary="The node is slow between its own GPUs, twice running.",
            remedy="Replace it.",
            nodes=(node,),
            evidence=figures,
            action="replace",
            blames=True,
        )
    elif dips:
        yield Finding(
            id="transient-dip",
            severity="warning",
            summary="The node was slow between its own GPUs once.",
            remedy="--soak shows whether it is flaky.",
            nodes=(node,),
            evidence=figures,
            unproven=tests[-1].measured.status != "ok" or tests[-1] is dips[0],
        )
    elif tests[-1].measured.finding:
        yield tests[-1].measured.finding
