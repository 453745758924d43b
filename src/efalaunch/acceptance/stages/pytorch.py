"""An all-reduce in the training environment, since PyTorch can bring its own NCCL and plugin."""

import secrets
from collections.abc import Iterator, Sequence

from efalaunch.acceptance.plan import Plan
from efalaunch.acceptance.results import JobResult
from efalaunch.acceptance.run import Run
from efalaunch.acceptance.session import Session
from efalaunch.acceptance.stages.stage import ClusterStage
from efalaunch.checks.probe import NodeFacts
from efalaunch.diagnosis.hosts import HostEvidence
from efalaunch.model.findings import Finding
from efalaunch.model.hardware import Hardware
from efalaunch.model.record import TestStatus
from efalaunch.nccl import training
from efalaunch.util.parallel import fan_out
from efalaunch.util.text import name_list


class Pytorch(ClusterStage):
    """One rank a node, where --python or the image gives every node an interpreter."""

    name = training.NAME
    needs_host = True
    finding_ids = ("pytorch-failed", "pytorch-unproven", "pytorch-own-stack", "pytorch-stack")

    def applies(self, plan: Plan) -> bool:
        return (plan.options.python or "").lower() != "none"

    def seconds(self, plan: Plan, hardware: Hardware, nodes: int) -> float:
        return training.SECONDS if plan.options.python or plan.image_has_pytorch else 0

    def longest(self, plan: Plan) -> float:
        return plan.options.test_timeout or training.TIMEOUT

    def run(self, session: Session, nodes: Sequence[str]) -> bool:
        pythons = {n: _python(session.plan.options.python, session.facts(n)) for n in nodes}
        if not all(pythons.values()):
            return True
        session.journal.phase(f"Testing PyTorch on {len(nodes)} nodes")
        prepared = fan_out(lambda n: session.prepare(n, training.training_files(pythons[n])), nodes)
        if not all(prepared.values()):
            return False
        # Below the ports that the kernel hands out, and clear of torchrun's 29500.
        port = 20000 + secrets.randbelow(8000)
        members = {node: session.roster.member(node) for node in nodes}
        lead = members[nodes[0]].tools
        session.run_ranks(
            session.job_id(self.name),
            self.name,
            {node: training.training_launch(each, lead, port) for node, each in members.items()},
            ranks_per_node=1,
            timeout=training.TIMEOUT,
            round=session.attempt,
        )
        return True

    def judge(self, run: Run, earlier: Sequence[Finding]) -> Iterator[Finding]:
        for result in run.final:
            if result.job.name == self.name and run.culprits(earlier).isdisjoint(result.job.nodes):
                yield from _judge_job(run, result)
        tested = run.final[0].job.nodes if run.final else ()
        without = _without_python(run, tested)
        if 0 < len(without) < len(tested) and self.name in (run.evidence.stages or ()):
            yield Finding(
                id="test-skipped",
                severity="warning",
                summary=f"PyTorch was not tested: its environment is not on {name_list(without)}.",
                remedy="Give --python an interpreter that every node has.",
            )

    def statuses(self, run: Run) -> dict[str, TestStatus]:
        statuses: dict[str, TestStatus] = {}
        for result in run.results:
            found = list(_judge_job(run, result)) if result.job.name == self.name else []
            if any(finding.severity == "error" for finding in found):
                statuses[result.job.id] = "failed"
            elif any(finding.unproven for finding in found):
                statuses[result.job.id] = "unproven"
        return statuses

    def lacking(self, run: Run) -> set[str]:
        tested = run.final[0].job.nodes if run.final else ()
        return set() if _without_python(run, tested) else run.left_out_of(self.name)


def _python(chosen: str | None, facts: NodeFacts) -> str:
    return chosen or facts.toolchain.python or ""


def _without_python(run: Run, nodes: Sequence[str]) -> list[str]:
    return [n for n in nodes if n in run.facts and not _python(run.evidence.python, run.facts[n])]


def _judge_job(run: Run, result: JobResult) -> Iterator[Finding]:
    job = result.job
    for node in job.nodes:
        text = run.raw.log_text(node, job.id) if node in result.logs else ""
        reported = training.read_result(text.splitlines())
        if node in run.facts and (reported or result.finished):
            facts, log = run.facts[node], result.logs.get(node, HostEvidence())
            yield from training.judge_result(
                node, reported, log, facts.toolchain, dict(facts.versions), len(job.nodes)
            )
