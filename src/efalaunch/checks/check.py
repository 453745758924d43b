"""What a check is, what its judge may look at, and how checks are run over a cluster."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from efalaunch.checks.readings import Answers, Reading, UnknownError
from efalaunch.model.findings import Action, Finding
from efalaunch.model.hardware import Hardware
from efalaunch.model.toolchain import Toolchain
from efalaunch.util.text import name_list

K = TypeVar("K", bound=Hashable)

MAX_EVIDENCE = 12


@dataclass(frozen=True)
class Subject:
    """One node under judgement, with what it should have and its peers."""

    #: What the probe found.
    probe: Answers
    toolchain: Toolchain
    versions: Mapping[str, str]
    hardware: Hardware | None
    #: What the script under judgement found: the probe again, or one that ran after the tests.
    latest: Answers
    #: It finished a test that sends every GPU's traffic over the network.
    crossed: bool = False
    #: The checks whose question the tests have answered for this node.
    answered: tuple["Check", ...] = ()
    peers: "Peers" = field(default_factory=lambda: Peers())

    @property
    def is_p_family(self) -> bool:
        """Whether it is a known multi-GPU training type, which has ECC and x16 links throughout."""
        return bool(self.hardware and self.hardware.nvlinks)


class Peers:
    """All the nodes of a run. Each tally is made once, so judging stays linear in their number."""

    def __init__(self) -> None:
        self.subjects: list[Subject] = []
        self._tallies: dict[object, Counter[Any]] = {}

    def tally(self, values: Callable[[Subject], Iterable[K]]) -> Counter[K]:
        """How often each value occurs, over the nodes where it is known."""
        if values not in self._tallies:
            tally = self._tallies[values] = Counter()
            for subject in self.subjects:
                try:
                    tally.update(list(values(subject)))
                except UnknownError:
                    continue
        return self._tallies[values]

    def usual(self, values: Callable[[Subject], Iterable[float]]) -> float:
        """The commonest amount. Faults take away, so a tie goes to the larger."""
        tally = self.tally(values)
        return max(tally, key=lambda value: (tally[value], value), default=0)


@dataclass(frozen=True)
class Check:
    """One entry in the catalogue."""

    #: Completes "Could not check ...".
    subject: str
    readings: tuple[Reading[Any], ...]
    #: Raises UnknownError where it lacks evidence. What it yielded before then stands.
    judge: Callable[[Subject], Iterable[Finding]]
    #: Each finding id, with when it is given.
    rules: Mapping[str, str]
    #: Whether it can fail a node, so that a pass needs its evidence.
    decisive: bool = True
    needs_gpu: bool = True


def fault(
    id: str, summary: str, action: Action, remedy: str, evidence: Iterable[str] = ()
) -> Finding:
    """An error that lies in the node itself."""
    return Finding(
        id=id,
        severity="error",
        summary=summary,
        remedy=remedy,
        nodes=(),
        evidence=_few(evidence),
        action=action,
        blames=True,
    )


def error(id: str, summary: str, remedy: str, evidence: Iterable[str] = ()) -> Finding:
    """An error for which this node cannot be blamed."""
    return Finding(
        id=id,
        severity="error",
        summary=summary,
        remedy=remedy,
        nodes=(),
        evidence=_few(evidence),
        action="fix",
    )


def warning(id: str, summary: str, remedy: str, evidence: Iterable[str] = ()) -> Finding:
    """Worth a look, but no reason to refuse the node."""
    return Finding(
        id=id, severity="warning", summary=summary, remedy=remedy, nodes=(), evidence=_few(evidence)
    )


def gap(id: str, summary: str, remedy: str, evidence: Iterable[str] = ()) -> Finding:
    """Evidence that a pass needs is missing."""
    return Finding(
        id=id,
        severity="warning",
        summary=summary,
        remedy=remedy,
        nodes=(),
        evidence=_few(evidence),
        unproven=True,
    )


def contradicted(finding: Finding) -> Finding:
    """The warning that takes the place of a prediction. Its evidence starts with the raw line."""
    return replace(
        finding,
        id="check-contradicted",
        severity="warning",
        summary=f"The tests ran over EFA at full speed, which outranks a check: {finding.summary}",
        remedy="The nodes work. The check may have misread them, so please report its evidence.",
        evidence=finding.evidence or (finding.summary,),
        action=None,
        blames=False,
        unproven=False,
    )


def _few(evidence: Iterable[str]) -> tuple[str, ...]:
    lines = list(evidence)
    if len(lines) > MAX_EVIDENCE:
        lines[MAX_EVIDENCE - 1 :] = [f"and {len(lines) - MAX_EVIDENCE + 1} more"]
    return tuple(lines)


def readings_of(checks: Iterable[Check]) -> tuple[Reading[Any], ...]:
    """Every reading that the checks need, once."""
    return tuple(dict.fromkeys(reading for check in checks for reading in check.readings))


def run_checks(checks: Sequence[Check], subjects: Mapping[str, Subject]) -> list[Finding]:
    """Every check on every node. Each finding names one node."""
    peers = Peers()
    peers.subjects = [replace(subject, peers=peers) for subject in subjects.values()]
    return [
        replace(finding, nodes=(name,))
        for name, subject in zip(subjects, peers.subjects, strict=True)
        for finding in _check_one(checks, subject)
    ]


def _check_one(checks: Sequence[Check], node: Subject) -> list[Finding]:
    found: list[Finding] = []
    unknown: dict[tuple[str, bool, bool], list[str]] = defaultdict(list)
    for check in checks:
        if check.needs_gpu and node.hardware and not node.hardware.gpus:
            continue
        try:
            for finding in check.judge(node):
                found.append(finding)
        except UnknownError as reason:
            answered = any(check is each for each in node.answered)
            unknown[str(reason), check.decisive, answered].append(check.subject)
    for (why, decisive, answered), subjects in unknown.items():
        finding = (gap if decisive else warning)(
            "check-unknown",
            f"Could not check {name_list(subjects, most=len(checks))}: {why}.",
            "Put that right on the node and verify again. Its raw answer is in the run folder.",
            [why],
        )
        found.append(contradicted(finding) if answered else finding)
    if not node.latest.complete and not any(finding.unproven for finding in found):
        found.append(gap("check-unknown", "The node's answer was cut off.", "Verify again."))
    return found
