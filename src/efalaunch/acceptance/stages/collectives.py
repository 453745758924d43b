"""The collectives of nccl-tests, on the whole cluster."""

from collections.abc import Iterable, Iterator, Sequence

from efalaunch.acceptance.plan import Plan
from efalaunch.acceptance.run import Run
from efalaunch.acceptance.session import Session
from efalaunch.acceptance.stages.stage import GATHER_SECONDS, ClusterStage
from efalaunch.checks.probe import NodeFacts
from efalaunch.model.findings import Finding
from efalaunch.model.hardware import Hardware
from efalaunch.nccl.catalog import ALLTOALL, QUICK, Benchmark
from efalaunch.nccl.sizing import size_up
from efalaunch.util.text import name_list

# The model errs towards slow by taking the largest GPUs, which get the largest messages.
_GPU_MEMORY_MIB = 192 * 1024


def benchmark_seconds(benchmark: Benchmark, hardware: Hardware, nodes: int) -> float:
    """How long one job takes, by the model."""
    return size_up(benchmark, hardware, nodes, hardware.gpus, _GPU_MEMORY_MIB).seconds


class _Benchmarks(ClusterStage):
    """Runs some benchmarks one after another, as far as the nodes have their programs."""

    benchmarks: tuple[Benchmark, ...]

    def seconds(self, plan: Plan, hardware: Hardware, nodes: int) -> float:
        each = (benchmark_seconds(benchmark, hardware, nodes) for benchmark in self.benchmarks)
        return sum(each) if nodes > 1 else 0

    def longest(self, plan: Plan) -> float:
        """The whole cluster may be tested twice."""
        return 2 * len(self.benchmarks) * plan.longest_job

    def run(self, session: Session, nodes: Sequence[str]) -> bool:
        waived = session.journal.evidence.waived
        for benchmark in self._installed(
            () if session.plan.confined else map(session.facts, nodes)
        ):
            session.journal.phase(f"Testing {benchmark.name} on {len(nodes)} nodes")
            id = session.job_id(benchmark.name)
            job = session.run_benchmark(id, benchmark, nodes, session.attempt)
            failure = "test-hung" if job.ending == "deadline" else "test-failed"
            if job.exit_code != 0 and (failure not in waived or job.ending == "lost"):
                return False
        return True

    def judge(self, run: Run, earlier: Sequence[Finding]) -> Iterator[Finding]:
        installed = self._installed(_tested(run))
        absent = sorted({b.program for b in self.benchmarks if b not in installed})
        if absent and self.name in (run.evidence.stages or ()):
            yield Finding(
                id="test-skipped",
                severity="warning",
                summary=f"Left out, as not installed on every node: {name_list(absent)}.",
                remedy="Build nccl-tests in /opt/nccl-tests to get every program.",
            )

    def _installed(self, nodes: Iterable[NodeFacts]) -> list[Benchmark]:
        programs = [facts.toolchain.tests for facts in nodes]
        return [b for b in self.benchmarks if all(b.program in each for each in programs)]


def _tested(run: Run) -> list[NodeFacts]:
    """The nodes that needed nccl-tests' programs. PyTorch has every collective."""
    nodes = run.final[0].job.nodes if run.final and not run.evidence.confined else ()
    return [run.facts[node] for node in nodes if node in run.facts]


class Collectives(_Benchmarks):
    """The four tests in which every node has to prove EFA."""

    name = "collectives"
    always = True
    benchmarks = QUICK
    finding_ids = ("test-skipped", "no-floor")

    def seconds(self, plan: Plan, hardware: Hardware, nodes: int) -> float:
        return super().seconds(plan, hardware, nodes) + GATHER_SECONDS

    def judge(self, run: Run, earlier: Sequence[Finding]) -> Iterator[Finding]:
        yield from super().judge(run, earlier)
        headline = QUICK[0].name
        for result in run.final:
            if result.job.name == headline and result.finished and not result.measured.floor:
                yield Finding(
                    id="no-floor",
                    severity="warning",
                    summary="The nodes' line rate is unknown, so their bandwidth has no floor.",
                    remedy=f"Give --type, or a floor for {headline} in --thresholds.",
                    nodes=result.job.nodes,
                    action="retest",
                    unproven=True,
                )

    def lacking(self, run: Run) -> set[str]:
        return set(run.present) - run.proven()


class Alltoall(_Benchmarks):
    """The pattern of expert parallelism, which takes every path. Some images lack its program."""

    name = "alltoall"
    benchmarks = ALLTOALL

    def applies(self, plan: Plan) -> bool:
        return plan.thorough

    def lacking(self, run: Run) -> set[str]:
        return {node for b in self._installed(_tested(run)) for node in run.left_out_of(b.name)}
