"""Rounds of pair tests, which find the node at fault."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

from efalaunch.acceptance.isolation.blame import Pair, assign_blame
from efalaunch.acceptance.isolation.findings import pair_findings
from efalaunch.acceptance.isolation.pairs import PairResult
from efalaunch.acceptance.isolation.rounds import (
    MAX_ROUNDS,
    SCREENING_ROUNDS,
    SURVEY_ROUNDS,
    Standing,
    isolation_rounds,
    soak_round,
    surveys,
)
from efalaunch.acceptance.merging import blamed_by
from efalaunch.acceptance.plan import Plan
from efalaunch.acceptance.run import Run
from efalaunch.acceptance.session import Session
from efalaunch.acceptance.stages.collectives import benchmark_seconds
from efalaunch.acceptance.stages.stage import GATHER_SECONDS, ClusterStage
from efalaunch.model.findings import Finding
from efalaunch.model.hardware import Hardware
from efalaunch.model.record import TestStatus
from efalaunch.nccl.catalog import PAIR
from efalaunch.util.parallel import fan_out


class Pairs(ClusterStage):
    """All the pairs of a round run at once."""

    name = PAIR.name
    phase = "pairs"
    finding_ids = (
        *("slow-node", "node-fails-pairs", "flaky-node", "flaky-suspect", "bad-path"),
        *("unresolved", "all-pairs-failed", "transient-dip", "below-peers"),
    )

    def applies(self, plan: Plan) -> bool:
        return plan.thorough

    def seconds(self, plan: Plan, hardware: Hardware, nodes: int) -> float:
        if nodes < 2:
            return 0
        rounds = SCREENING_ROUNDS
        if surveys(nodes) and not (hardware.nvswitch and (hardware.gbps or 0) >= 3200):
            # Slower types fall too far short of line rate for their speed to show them healthy.
            rounds = max(rounds, nodes - 1 + nodes % 2)
        soak = plan.options.soak or 0
        return rounds * benchmark_seconds(PAIR, hardware, 2) + soak + GATHER_SECONDS

    def longest(self, plan: Plan) -> float:
        rounds = MAX_ROUNDS + SURVEY_ROUNDS + (MAX_ROUNDS - SCREENING_ROUNDS)
        return rounds * plan.longest_job + (plan.options.soak or 0)

    def run(self, session: Session, nodes: Sequence[str]) -> bool:
        _isolate(session, nodes, 0)
        if session.plan.options.soak and _soak(session, nodes):
            _isolate(session, _unblamed(session, nodes), SCREENING_ROUNDS)
        session.gather_all(nodes)
        results = [result for result in session.so_far().results if result.scope == "pair"]
        return not results or not all(r.broke or r.never_started for r in results)

    def judge(self, run: Run, earlier: Sequence[Finding]) -> Iterator[Finding]:
        excused = blamed_by(earlier) | run.lost | run.excluded | _with_causes(run)
        blame = assign_blame(run.pairs, excused)
        # Where all the nodes share a known fault, that is why no pair of them passes.
        faulty = {node for f in earlier if f.severity == "error" for node in f.nodes}
        if faulty.issuperset(blame.unresolved):
            blame = replace(blame, unresolved=())
        return pair_findings(blame, run.pairs, run.evidence.thresholds, excused)

    def statuses(self, run: Run) -> dict[str, TestStatus]:
        failed = {(result.round, result.pair) for result in run.pairs if not result.passed}
        return {
            result.job.id: "slow"
            for result in run.results
            if result.scope == "pair" and (result.job.round, frozenset(result.job.nodes)) in failed
        }

    def lacking(self, run: Run) -> set[str]:
        return set(run.present) - {node for result in run.pairs for node in result.pair}


def _with_causes(run: Run) -> set[str]:
    return {name for name, entry in run.evidence.nodes.items() if entry.causes}


def _standing(session: Session, nodes: Sequence[str]) -> Standing:
    run = session.so_far()
    results = [result for result in run.results if result.scope == "pair"]
    hopeless = bool(results) and all(
        result.never_started and not result.broke for result in results
    )
    # Until some pair starts, these are put down to the tooling. One node can cause them all, so
    # the next round has to leave it out.
    unstarted = [
        PairResult(r.job.nodes[0], r.job.nodes[-1], r.job.round, passed=False)
        for r in results
        if r.never_started and not r.broke
    ]
    ceilings = (result.measured.ceiling for result in results)
    return Standing(
        nodes=[] if hopeless and len(results) > 2 else list(filter(session.is_ready, nodes)),
        results=[*run.pairs, *unstarted],
        excused=session.roster.out(),
        ceiling=max(filter(None, ceilings), default=None),
    )


def _isolate(session: Session, nodes: Sequence[str], first_step: int) -> None:
    for pairs in isolation_rounds(lambda: _standing(session, nodes), first_step):
        session.journal.phase(f"Pair round {_next_round(session)}", len(pairs))
        _play(session, pairs, logged=True)


def _unblamed(session: Session, nodes: Sequence[str]) -> list[str]:
    now = _standing(session, nodes)
    blame = assign_blame(now.results, now.excused)
    out = {*blame.bad, *blame.flaky, *blame.unresolved}
    return [node for node in now.nodes if node not in out]


def _soak(session: Session, nodes: Sequence[str]) -> bool:
    """Go round until the time is up, dropping nodes as they are blamed. Says whether it ran."""
    if len(nodes := _unblamed(session, nodes)) < 2:
        return False
    # The soak's jobs keep no log, and are read in the light of those before them.
    session.gather_all(nodes)
    session.journal.phase("Soaking")
    end = time.monotonic() + (session.plan.options.soak or 0)
    for number in count():
        _play(session, soak_round(nodes, number), logged=False)
        nodes = _unblamed(session, nodes)
        if len(nodes) < 2 or time.monotonic() >= end:
            break
    return True


def _next_round(session: Session) -> int:
    jobs = reversed(session.journal.evidence.jobs)
    return 1 + next((job.round for job in jobs if job.name == PAIR.name), 0)


def _play(session: Session, pairs: Sequence[Pair], *, logged: bool) -> None:
    round = _next_round(session)

    def play(index: int) -> None:
        session.run_benchmark(f"pair-{round}-{index}", PAIR, pairs[index], round, logged)
        session.journal.advance()

    fan_out(play, range(len(pairs)))
