"""Grade pair tests against their floor and against each other."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

#: Under this many pairs of one kind in a round, their own spread says too little.
FEW_PAIRS = 8


@dataclass(frozen=True)
class PairTest:
    """One measurement. `busbw` is None if the job failed or hung."""

    a: str
    b: str
    round: int
    busbw: float | None
    floor: float | None = None


@dataclass(frozen=True)
class PairResult:
    """A graded pair test."""

    a: str
    b: str
    round: int
    passed: bool
    busbw: float | None = None
    #: What healthy pairs of its kind reach.
    reference: float | None = None

    @property
    def pair(self) -> frozenset[str]:
        """The two nodes, in no order."""
        return frozenset((self.a, self.b))

    def partner(self, node: str) -> str:
        """The other node."""
        return self.b if node == self.a else self.a


def healthy_level(values: Iterable[float], suspect_below: float) -> float | None:
    """The best of few values, or the upper quartile of those near the best.

    A plain median or quartile would itself be a bad result once a third of the nodes are bad.
    """
    ordered = sorted(values)
    if not ordered:
        return None
    near = [value for value in ordered if value >= ordered[-1] * suspect_below]
    return near[-1] if len(near) < FEW_PAIRS else near[len(near) * 3 // 4]


def grade(
    tests: Sequence[PairTest], topology: Mapping[str, Sequence[str]], suspect_below: float
) -> list[PairResult]:
    """A pair passes at or above both its floor and a share of its peers' level.

    Its peers are the pairs that share as many switch layers, or all pairs where those are few.
    """
    kinds = [_shared_layers(topology.get(t.a, ()), topology.get(t.b, ())) for t in tests]
    in_round = Counter((kind, test.round) for kind, test in zip(kinds, tests, strict=True))
    plentiful = {kind for (kind, _), count in in_round.items() if count >= FEW_PAIRS}
    values: dict[int | None, list[float]] = defaultdict(list)
    for kind, test in zip(kinds, tests, strict=True):
        if test.busbw is not None:
            values[None].append(test.busbw)
            values[kind].append(test.busbw)
    levels = {kind: healthy_level(found, suspect_below) for kind, found in values.items()}

    results = []
    for kind, test in zip(kinds, tests, strict=True):
        level = levels.get(kind if kind in plentiful else None)
        needed = max(test.floor or 0.0, (level or 0.0) * suspect_below)
        passed = test.busbw is not None and test.busbw >= needed
        results.append(PairResult(test.a, test.b, test.round, passed, test.busbw, level))
    return results


def _shared_layers(one: Sequence[str], other: Sequence[str]) -> int:
    return sum(1 for upper, lower in zip(one, other, strict=False) if upper == lower)
