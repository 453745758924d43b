"""The order of a run: nodes alone, then in pairs, then all together, replacing on the way."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import count
from typing import TypeVar

from efalaunch.acceptance import suspects
from efalaunch.acceptance.bench import Bench
from efalaunch.acceptance.blame import Pair, assign_blame
from efalaunch.acceptance.estimate import MAX_WAVES
from efalaunch.acceptance.evidence import NodeEntry
from efalaunch.acceptance.isolation import SCREENING_ROUNDS, plan_round, soak_round
from efalaunch.acceptance.pairs import Meeting
from efalaunch.acceptance.results import JobResult, measure_job
from efalaunch.acceptance.verdict import Judgement
from efalaunch.cluster.connect.hostfile import topology_order
from efalaunch.jobs.job import JobRecord
from efalaunch.model.cluster import Node
from efalaunch.model.findings import Finding
from efalaunch.nccl import training
from efalaunch.nccl.catalog import ALLTOALL, NODE, PAIR, QUICK, Benchmark
from efalaunch.util.parallel import fan_out
from efalaunch.util.text import name_list

Item = TypeVar("Item")

#: Replaces those of the named nodes that it can, and returns each one's successor.
Replacer = Callable[[Sequence[str]], dict[str, Node]]


class Campaign:
    """One run's tests."""

    def __init__(self, bench: Bench, replacer: Replacer | None = None) -> None:
        self._bench, self._replacer = bench, replacer
        self._journal, self._evidence = bench.journal, bench.journal.evidence
        self._thorough = self._evidence.level != "quick"
        self._pairs: list[JobResult] = []
        self._pair_rounds = 0
        self._attempts = 0
        self._waves = 0

    def run(self, nodes: Sequence[Node]) -> None:
        """Test until the verdict is about one settled set of nodes."""
        newcomers = list(nodes)
        while newcomers:
            judgement = self._examine(newcomers)
            if self._thorough:
                judgement = self._isolate(judgement, {node.name for node in newcomers})
            newcomers = self._replace(judgement) or self._replace(self._together(judgement))
        self._evidence.complete = True

    def _each(self, phase: str, work: Callable[[Item], object], items: Sequence[Item]) -> None:
        def counted(item: Item) -> None:
            work(item)
            self._journal.advance()

        if items:
            self._journal.phase(phase, len(items))
            fan_out(counted, items)

    def _fit(self, judgement: Judgement) -> list[str]:
        """The nodes worth testing further, in topology order."""
        broken = {r.job.nodes[0] for r in judgement.results if r.scope == "node" and r.broke}
        nodes = [
            Node(name, entry.address, topology=entry.topology)
            for name, entry in self._evidence.nodes.items()
            if self._bench.ready(name) and name not in judgement.bad and name not in broken
        ]
        return [node.name for node in topology_order(nodes)]

    def _examine(self, nodes: Sequence[Node]) -> Judgement:
        """Each node starts on its own tests as soon as it answers."""
        bench, entries = self._bench, self._evidence.nodes
        for node in nodes:
            entries[node.name] = NodeEntry(node.name, node.address, node.instance_id, node.topology)
        number = {name: index for index, name in enumerate(entries)}

        def alone(name: str, attempt: int) -> None:
            bench.run(f"node-{number[name]}-{attempt}", NODE, [name], attempt)
            bench.gather(name)

        def examine(name: str) -> None:
            bench.examine(name)
            if self._thorough and bench.ready(name) and bench.runner.members[name].tools.gpus > 1:
                alone(name, 1)
            if self._evidence.level == "deep" and bench.ready(name):
                bench.diagnose(name)

        names = [node.name for node in nodes]
        self._each("Checking each node as it answers", examine, names)
        for alias, first in bench.aliases.items():
            if entries.pop(alias, None):
                summary = f"{alias} is the same machine as {first}, and was tested once."
                self._evidence.notes.append(
                    Finding(
                        id="duplicate-host",
                        severity="warning",
                        summary=summary,
                        remedy="List it once.",
                    )
                )
        judgement = self._journal.judge()
        slow = {r.job.nodes[0] for r in judgement.results if r.job.id in judgement.slow_alone}
        if again := [name for name in self._fit(judgement) if name in slow and name in names]:
            self._each("Retesting slow nodes", lambda name: alone(name, 2), again)
            judgement = self._journal.judge()
        return judgement

    def _isolate(self, judgement: Judgement, newcomers: set[str]) -> Judgement:
        fit = self._fit(judgement)
        screened = None if self._pair_rounds == 0 else newcomers
        self._rounds(fit, judgement.excused, 0, screened)
        if self._bench.options.soak and self._soak(fit, judgement.excused):
            self._rounds(
                self._unblamed(fit, judgement.excused), judgement.excused, SCREENING_ROUNDS, None
            )
        self._each("Gathering logs", self._bench.gather, fit if len(fit) > 1 else [])
        return self._journal.judge()

    def _known(self, excused: Collection[str]) -> tuple[list[Meeting], set[str]]:
        """The graded pair tests, and the nodes whose failures in them need no explaining."""
        entries = self._evidence.nodes
        topology = {name: entry.topology for name, entry in entries.items()}
        out = {n for n, e in entries.items() if e.unreachable or e.benched or e.replaced_by}
        meetings = suspects.meetings_of(self._pairs, topology, self._evidence.thresholds)
        return meetings, out | set(excused)

    def _unblamed(self, nodes: Sequence[str], excused: Collection[str]) -> list[str]:
        blame = assign_blame(*self._known(excused))
        out = {*blame.bad, *blame.flaky, *blame.unresolved}
        return [node for node in nodes if self._bench.ready(node) and node not in out]

    def _rounds(
        self, fit: Sequence[str], excused: Collection[str], first: int, newcomers: set[str] | None
    ) -> None:
        for step in count(first):
            meetings, out = self._known(excused)
            if step >= SCREENING_ROUNDS and self._all_marginal(meetings):
                meetings = [replace(meeting, passed=False) for meeting in meetings]
            nodes = [node for node in fit if self._bench.ready(node)]
            pairs = plan_round(nodes, meetings, step, newcomers=newcomers, excused=out)
            if not pairs:
                return
            self._journal.phase(f"Pair round {self._pair_rounds + 1}", len(pairs))
            self._play(pairs, logged=True)

    def _all_marginal(self, meetings: Sequence[Meeting]) -> bool:
        """Whether every pair passed, but none at a healthy speed.

        In a small cluster each pair so far may hold a slow node, so the search has to go on.
        """
        return all(m.passed for m in meetings) and all(r.measured.finding for r in self._pairs)

    def _soak(self, fit: Sequence[str], excused: Collection[str]) -> bool:
        """Go round until the time is up, dropping nodes as they are convicted. Says if it ran."""
        nodes = self._unblamed(fit, excused)
        if len(nodes) < 2:
            return False
        self._journal.phase("Soaking")
        end = time.monotonic() + (self._bench.options.soak or 0)
        for number in count():
            self._play(soak_round(nodes, number), logged=False)
            nodes = self._unblamed(nodes, excused)
            if len(nodes) < 2 or time.monotonic() >= end:
                break
        return True

    def _play(self, pairs: Sequence[Pair], *, logged: bool) -> None:
        self._pair_rounds += 1

        def play(index: int) -> JobRecord:
            id = f"pair-{self._pair_rounds}-{index}"
            job = self._bench.run(id, PAIR, pairs[index], self._pair_rounds, logged)
            self._journal.advance()
            return job

        self._pairs += map(self._measured, fan_out(play, range(len(pairs))).values())

    def _measured(self, job: JobRecord) -> JobResult:
        raw, thresholds = self._journal.raw, self._evidence.thresholds
        return JobResult(job, measure_job(job, raw, self._bench.hardware(), thresholds))

    def _together(self, judgement: Judgement) -> Judgement:
        """The whole-cluster tests; once more without any culprit that only they bring to light."""
        for last in (False, True):
            fit = self._fit(judgement)
            hopeless = self._pairs and all(result.broke for result in self._pairs)
            if len(fit) > 1 and not hopeless:
                self._collectives(fit)
            self._look_again(list(self._evidence.nodes))
            judgement = self._journal.judge()
            left = self._fit(judgement)
            if last or len(left) < 2 or left == fit or self._replaceable(judgement):
                break
        return judgement

    def _collectives(self, nodes: Sequence[str]) -> None:
        bench = self._bench
        self._attempts += 1
        suffix = f"-{self._attempts}" if self._attempts > 1 else ""
        fan_out(bench.watch, [node for node in nodes if node not in bench.watched])
        for benchmark in self._benchmarks(nodes):
            self._journal.phase(f"Testing {benchmark.name} on {len(nodes)} nodes")
            job = bench.run(benchmark.name + suffix, benchmark, nodes, self._attempts)
            # After a crash or a hang the other tests would only repeat it, at the same price.
            if job.exit_code != 0:
                break
        else:
            self._training(training.NAME + suffix, nodes)
        self._each("Gathering logs", bench.gather, nodes)

    def _training(self, id: str, nodes: Sequence[str]) -> None:
        without = [node for node in nodes if not self._bench.python_of(node)]
        if not without:
            self._journal.phase(f"Testing PyTorch on {len(nodes)} nodes")
            self._bench.run_training(id, nodes, self._attempts)
        elif len(without) < len(nodes):
            summary = f"PyTorch was not tested: its environment is not on {name_list(without)}."
            remedy = "Give --python an interpreter that every node has."
            self._evidence.notes.append(
                Finding(id="test-skipped", severity="warning", summary=summary, remedy=remedy)
            )

    def _benchmarks(self, nodes: Sequence[str]) -> list[Benchmark]:
        tools = [self._bench.runner.members[node].tools for node in nodes]
        wanted = [*QUICK, *(ALLTOALL if self._thorough else ())]
        missing = sorted({b.program for b in wanted for t in tools if b.program not in t.tests})
        if missing:
            summary = f"Left out, as not installed on every node: {name_list(missing)}."
            remedy = "Build nccl-tests in /opt/nccl-tests to get every program."
            self._evidence.notes.append(
                Finding(id="test-skipped", severity="warning", summary=summary, remedy=remedy)
            )
        return [benchmark for benchmark in wanted if benchmark.program not in missing]

    def _look_again(self, names: Sequence[str]) -> None:
        bench = self._bench
        loaded = {node for job in self._evidence.jobs if job.exit_code == 0 for node in job.nodes}
        self._each(
            "Checking nodes after load",
            lambda name: bench.look_again(name, loaded=name in loaded),
            [name for name in names if name in bench.watched],
        )

    def _replaceable(self, judgement: Judgement) -> list[str]:
        """Bad nodes, and silent ones too unless all are silent, which is the route's fault."""
        present = [name for name in self._evidence.nodes if name not in judgement.replaced]
        silent = judgement.lost if set(present) - judgement.lost else set()
        if self._replacer is None or self._waves >= MAX_WAVES:
            return []
        return [name for name in present if name in judgement.bad or name in silent]

    def _replace(self, judgement: Judgement) -> list[Node]:
        culprits = self._replaceable(judgement)
        if not culprits or self._replacer is None:
            return []
        self._look_again(culprits)
        self._journal.judge()
        self._waves += 1
        successors = self._replacer(culprits)
        if successors.keys() != set(culprits):
            self._replacer = None
        for name, successor in successors.items():
            self._evidence.nodes[name].replaced_by = successor.name
            self._bench.runner.touched.discard(name)
        return list(successors.values())
