"""What a history of pair tests says about each node and path."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import comb

from efalaunch.acceptance.isolation.pairs import PairResult

#: How often a healthy pair is taken to dip by chance.
DIP_RATE = 0.01
#: The chance, for a whole cluster, that dips alone get a healthy node called flaky.
FALSE_BLAME_RATE = 0.005

Pair = tuple[str, str]


class History:
    """Pair results by node, less the failures with an `excused` node, known to be at fault."""

    def __init__(self, results: Sequence[PairResult], excused: Collection[str] = ()) -> None:
        self.results = [r for r in results if r.passed or not any(n in excused for n in r.pair)]
        self.passes: dict[str, list[str]] = defaultdict(list)
        self.failures: dict[str, list[str]] = defaultdict(list)
        for result in self.results:
            side = self.passes if result.passed else self.failures
            side[result.a].append(result.b)
            side[result.b].append(result.a)

    def vouched(self, node: str) -> bool:
        """Whether it has passed with anyone."""
        return bool(self.passes[node])

    def met(self, node: str) -> set[str]:
        """Everyone it has been tested with."""
        return {*self.passes[node], *self.failures[node]}

    def witnesses(self, node: str) -> list[str]:
        """Partners in its failures that have passed with others, once for each failure."""
        return [partner for partner in self.failures[node] if self.vouched(partner)]


@dataclass(frozen=True)
class Blame:
    """The explanation of every failed pair test."""

    #: Never passed, and failed with two nodes that pass with others.
    bad: tuple[str, ...] = ()
    #: Passed at times, but failed with several partners more often than chance allows.
    flaky: tuple[str, ...] = ()
    #: Both ends pass with others, and the pair failed every time, at least twice.
    paths: tuple[Pair, ...] = ()
    #: Failed more than once or was never retested, yet too seldom to be blamed.
    doubtful: tuple[str, ...] = ()
    #: Never passed, and had too few good partners to show whose fault that is.
    unresolved: tuple[str, ...] = ()
    #: Pairs that failed once, where nothing else is against either node.
    dips: tuple[Pair, ...] = ()


def assign_blame(results: Sequence[PairResult], excused: Collection[str] = ()) -> Blame:
    """Explain the failures with as few culprits as the evidence supports."""
    history = History(results, excused)
    failing = list(dict.fromkeys(n for r in history.results if not r.passed for n in (r.a, r.b)))
    bad = [n for n in failing if not history.vouched(n) and len(set(history.witnesses(n))) >= 2]
    unresolved = [
        node
        for node in failing
        if not history.vouched(node) and node not in bad and set(history.failures[node]) - set(bad)
    ]

    open_failures = {n: history.witnesses(n) for n in failing if history.vouched(n)}
    paths = [
        (node, partner)
        for node, partners in open_failures.items()
        for partner in dict.fromkeys(partners)
        if node < partner and partners.count(partner) >= 2 and partner not in history.passes[node]
    ]
    population = len({node for result in results for node in result.pair})
    flaky = _take_flaky(open_failures, history, population, {frozenset(path) for path in paths})
    paths = [path for path in paths if not set(path) & set(flaky)]
    for one, other in paths:
        _forget(open_failures, one, other)
        _forget(open_failures, other, one)

    doubtful = [node for node, partners in open_failures.items() if len(partners) >= 2]
    dips = []
    for node, partners in open_failures.items():
        if partners and node < partners[0] and not {node, partners[0]} & set(doubtful):
            if partners[0] in history.passes[node]:
                dips.append((node, partners[0]))
            else:
                doubtful += [node, partners[0]]
    return Blame(
        tuple(bad), tuple(flaky), tuple(paths), tuple(doubtful), tuple(unresolved), tuple(dips)
    )


def _take_flaky(
    failures: dict[str, list[str]], history: History, population: int, paths: set[frozenset[str]]
) -> list[str]:
    """Blame the least likely record first, since it explains its partners' failures too."""

    def chance(node: str) -> float:
        # A pair that always fails may be a bad path, so it counts once at most.
        partners = failures[node]
        off_path = [other for other in partners if frozenset((node, other)) not in paths]
        count = len(off_path) + len(set(partners) - set(off_path))
        if len(set(partners)) < 2 or not off_path:
            return 1.0
        return _at_least(count, count + len(history.passes[node]))

    flaky = []
    while suspects := [node for node, partners in failures.items() if len(partners) >= 2]:
        worst = min(suspects, key=chance)
        if chance(worst) * population > FALSE_BLAME_RATE:
            break
        flaky.append(worst)
        for partner in set(failures.pop(worst)):
            _forget(failures, partner, worst)
    return flaky


def _forget(failures: dict[str, list[str]], node: str, partner: str) -> None:
    failures[node] = [other for other in failures[node] if other != partner]


def _at_least(failures: int, tests: int) -> float:
    """An upper bound on the chance of this many dips in this many tests."""
    if failures <= tests * DIP_RATE:
        return 1.0
    # Integers, since a long soak overflows a float's range on both sides of this product.
    ways, odds = comb(tests, failures), round(1 / DIP_RATE) ** failures
    return 1.0 if ways >= odds else float(ways / odds)
