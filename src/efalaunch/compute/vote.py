"""The vote on the hashes of the GPUs' results.

cuBLAS gives the same bits for the same inputs on GPUs of one model with one toolkit. A fault gives
bits that no other GPU gives. GPUs that agree with each other against the majority, or many that
agree with nobody, show instead that the premise does not hold there, and nobody is blamed.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from efalaunch.compute.subject import Subject, grouped
from efalaunch.model.findings import Finding
from efalaunch.util.text import plural


@dataclass
class Vote:
    """The outcome over all the problems."""

    #: Those that gave the majority's result to some problem.
    agreed: set[Subject] = field(default_factory=set)
    #: For each dissenter, what it got wrong in its test (0) and its retest (1).
    dissent: dict[Subject, dict[int, list[str]]] = field(default_factory=dict)
    #: Those whose differences cannot be held against them, with the first such problem.
    split: dict[Subject, str] = field(default_factory=dict)

    def is_wrong(self, subject: Subject) -> bool:
        """Whether it dissented in both tests."""
        return len(self.dissent.get(subject, ())) > 1


def hold_vote(subjects: Sequence[Subject]) -> Vote:
    """Among the GPUs with the same model, driver and libraries."""
    vote = Vote()
    for peers in grouped(subjects, lambda s: (s.gpu.name, s.driver)):
        ballots: dict[tuple[object, ...], list[_Ballot]] = defaultdict(list)
        for peer in peers:
            for attempt, test in enumerate(peer.tests):
                for problem, hashes in test.hashes.items():
                    key = (problem, test.processors, test.cuda, test.cublas)
                    ballots[key].append((peer, attempt, hashes))
        for (name, *_), cast in ballots.items():
            _count(vote, str(name), cast)
    return vote


_Ballot = tuple[Subject, int, frozenset[str]]


def _count(vote: Vote, problem: str, ballots: list[_Ballot]) -> None:
    given: dict[Subject, frozenset[str]] = defaultdict(frozenset)
    for subject, _, hashes in ballots:
        given[subject] |= hashes
    support = Counter(each for hashes in given.values() for each in hashes)
    winner, votes = support.most_common(1)[0]
    others = {subject for subject, hashes in given.items() if hashes != {winner}}
    alone = {s for s in others if any(support[each] == 1 for each in given[s])}
    has_majority = votes > 1 and 2 * votes > len(given)
    if not has_majority or len(alone) > max(1, len(given) // 4):
        for subject in given if others else ():
            vote.split.setdefault(subject, f"{problem}: {_tally(support, len(given))}")
        return
    vote.agreed |= given.keys() - others
    for subject in others - alone:
        vote.split.setdefault(subject, f"{problem}: {_tally(support, len(given))}")
    for subject, attempt, hashes in ballots:
        if subject in alone and (own := sorted(each for each in hashes if support[each] == 1)):
            line = f"{problem} gave {own[0]}, where {votes} of {len(given)} GPUs gave {winner}"
            vote.dissent.setdefault(subject, {}).setdefault(attempt, []).append(line)


def _tally(support: Counter[str], gpus: int) -> str:
    most = max(support.values())
    return f"{len(support)} results from {plural(gpus, 'GPU')}, the commonest from {most}"


def judge_vote(vote: Vote) -> Iterator[Finding]:
    """Agreement gives no finding: it does not show that a GPU is free of corruption."""
    for subject, tests in vote.dissent.items():
        evidence = tuple(
            f"{subject.node} GPU {subject.gpu.index}, {('test', 'retest')[attempt]}: {line}"
            for attempt, lines in sorted(tests.items())
            for line in lines[:3]
        )
        if vote.is_wrong(subject):
            yield Finding(
                id="gpu-wrong-results",
                severity="error",
                summary=f"{subject.name} computed other results than its peers, twice running, "
                "and reported no error.",
                remedy="Replace the node, and distrust what was trained on it.",
                nodes=(subject.node,),
                evidence=evidence,
                action="replace",
                blames=True,
            )
            continue
        cleared = bool(0 in tests and subject.retest and not subject.retest.error)
        yield Finding(
            id="gpu-dissented",
            severity="warning",
            summary=f"{subject.name} computed other results than its peers once, "
            f"{'but not on a retest' if cleared else 'and no retest settled it'}.",
            remedy="Corruption comes and goes. Run with --burn 30m before you train on this node.",
            nodes=(subject.node,),
            evidence=evidence,
            action="retest",
            unproven=not cleared,
        )
    for subject, line in vote.split.items():
        yield Finding(
            id="gpu-vote-split",
            severity="warning",
            summary="GPUs gave different results in a way that points to no one of them.",
            remedy="Compare their CUDA installations. Two GPUs alone need a third to settle it.",
            nodes=(subject.node,),
            evidence=(line,),
        )
