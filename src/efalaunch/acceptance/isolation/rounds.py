"""Which pairs to test next. Every pair of a round runs at once, so no node is in two."""

from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import count
from typing import NamedTuple

from efalaunch.acceptance.isolation.blame import History, Pair, assign_blame
from efalaunch.acceptance.isolation.pairs import PairResult

SCREENING_ROUNDS = 2
CONFIRMING_ROUNDS = 2
#: The last round only repeats pairs that may be a bad path.
MAX_ROUNDS = SCREENING_ROUNDS + CONFIRMING_ROUNDS + 1

# Among more nodes than this, two rounds without one pass cannot be a few bad nodes' doing.
SMALL_CLUSTER = 8
#: The most rounds in which every pair of a small cluster meets.
SURVEY_ROUNDS = SMALL_CLUSTER + 1
#: A node that is 20% down cannot reach more than this share of line rate.
_SURELY_HEALTHY = 0.8


class Standing(NamedTuple):
    """Where isolation stands before a round."""

    #: Those fit to test, in topology order.
    nodes: Sequence[str]
    results: Sequence[PairResult]
    #: Nodes whose failures need no explaining.
    excused: Collection[str] = ()
    #: The most that the network allows a pair, where that is known.
    ceiling: float | None = None


def isolation_rounds(standing: Callable[[], Standing], first: int = 0) -> Iterator[list[Pair]]:
    """Every round to play. The caller plays each one before it asks for the next."""
    now = standing()
    tested = {node for result in now.results for node in result.pair}
    yield from _steps(standing, first, set(now.nodes) - tested if tested else None)
    surveyed = 0
    while surveyed < SURVEY_ROUNDS and (pairs := survey_round(standing())):
        surveyed += 1
        yield pairs
    now = standing()
    if surveyed and assign_blame(now.results, now.excused).doubtful:
        yield from _steps(standing, SCREENING_ROUNDS, None)


def _steps(
    standing: Callable[[], Standing], first: int, newcomers: set[str] | None
) -> Iterator[list[Pair]]:
    for step in count(first):
        now = standing()
        pairs = plan_round(now.nodes, now.results, step, newcomers=newcomers, excused=now.excused)
        if not pairs:
            return
        yield pairs


def surveys(nodes: int) -> bool:
    """Whether a cluster is of a size at which every pair may have to meet."""
    return 2 < nodes <= SMALL_CLUSTER


def survey_round(now: Standing) -> list[Pair]:
    """Pairs of a small cluster that have not met, while its best pair may itself be a slow one.

    Nodes are judged against that pair. With only two healthy nodes, one pair alone shows it up.
    """
    figures = [result.busbw for result in now.results if result.busbw is not None]
    if not (surveys(len(now.nodes)) and figures):
        return []
    trusted = now.ceiling is not None and max(figures) > now.ceiling * _SURELY_HEALTHY
    if trusted and not assign_blame(now.results, now.excused).unresolved:
        return []
    return _most_pairs(list(now.nodes), {result.pair for result in now.results})


def _most_pairs(nodes: list[str], met: set[frozenset[str]]) -> list[Pair]:
    """The most pairs that have not met and can run at once. Eight nodes allow trying every way."""
    if len(nodes) < 2:
        return []
    first, *rest = nodes
    choices = [
        [(first, other), *_most_pairs([node for node in rest if node != other], met)]
        for other in rest
        if frozenset((first, other)) not in met
    ]
    return max([*choices, _most_pairs(rest, met)], key=len)


def plan_round(
    nodes: Sequence[str],
    results: Sequence[PairResult],
    step: int,
    *,
    newcomers: Collection[str] | None = None,
    excused: Collection[str] = (),
) -> list[Pair]:
    """The pairs for step 0, 1, ... of isolation; none when nothing more can be learnt.

    `nodes` are those fit to test, in topology order. With `newcomers`, only they are screened,
    against nodes that have already passed.
    """
    if len(nodes) < 2 or step >= MAX_ROUNDS:
        return []
    history = History(results, excused)
    if step < SCREENING_ROUNDS:
        if newcomers is None or not any(history.vouched(node) for node in nodes):
            return _near(nodes) if step == 0 else _far(nodes)
        untested = [n for n in nodes if n in newcomers or not history.vouched(n)]
        return _with_good_partners(untested, nodes, history, taken=set())
    if len(nodes) == 2 and set(history.failures[nodes[0]]) <= {nodes[1]}:
        # Only a pair that both passed and failed has more to tell.
        mixed = history.failures[nodes[0]] and history.passes[nodes[0]]
        return [(nodes[0], nodes[1])] if mixed and step < MAX_ROUNDS - 1 else []
    if len(nodes) > SMALL_CLUSTER and not any(history.vouched(node) for node in nodes):
        return []

    repeats = _repeats(nodes, history) if step > SCREENING_ROUNDS else []
    if step == MAX_ROUNDS - 1:
        return repeats
    taken = {node for pair in repeats for node in pair}
    suspects = [node for node in nodes if node not in taken and _suspect(node, history, step)]
    return repeats + _with_good_partners(suspects, nodes, history, taken)


def soak_round(nodes: Sequence[str], number: int) -> list[Pair]:
    """A round of a round-robin, in which everyone meets everyone before any pair recurs."""
    seats: list[str | None] = [*nodes, None] if len(nodes) % 2 else [*nodes]
    turn = number % (len(seats) - 1)
    circle = [seats[0], *seats[1 + turn :], *seats[1 : 1 + turn]]
    facing = [(circle[index], circle[-1 - index]) for index in range(len(circle) // 2)]
    return [(one, other) for one, other in facing if one and other]


def _near(nodes: Sequence[str]) -> list[Pair]:
    """Neighbours. With an odd count the last node rests."""
    return list(zip(nodes[0::2], nodes[1::2], strict=False))


def _far(nodes: Sequence[str]) -> list[Pair]:
    """Each node with the one half the cluster away. With an odd count the first node rests."""
    playing = nodes[len(nodes) % 2 :]
    half = len(playing) // 2
    return list(zip(playing[:half], playing[half:], strict=True))


def _suspect(node: str, history: History, step: int) -> bool:
    if not history.vouched(node):
        return True
    # At first no failure is put down to the partner, whose own record is still short.
    return bool(history.failures[node] if step == SCREENING_ROUNDS else history.witnesses(node))


def _repeats(nodes: Sequence[str], history: History) -> list[Pair]:
    """Pairs that have only ever failed, though both ends fail with no other good node."""
    present = set(nodes)
    pairs = []
    for node in nodes:
        partners = set(history.witnesses(node))
        if history.vouched(node) and len(partners) == 1:
            partner = partners.pop()
            mutual = set(history.witnesses(partner)) == {node}
            if mutual and node < partner in present and partner not in history.passes[node]:
                pairs.append((node, partner))
    return pairs


def _with_good_partners(
    suspects: Sequence[str], nodes: Sequence[str], history: History, taken: set[str]
) -> list[Pair]:
    """Give each suspect the best free node that has passed, and pair off those left without."""
    place = {node: index for index, node in enumerate(nodes)}
    free = {node for node in nodes if history.vouched(node)} - taken
    waiting = set(suspects)
    pairs: list[Pair] = []
    left: list[str] = []

    def choices(node: str) -> int:
        return len(free - history.met(node))

    # Nodes that have never passed go first, and of those, the ones with least choice.
    for node in sorted(suspects, key=lambda n: (history.vouched(n), choices(n))):
        if node not in waiting:
            continue
        waiting.discard(node)
        met = history.met(node)
        candidates = free - {node}
        if not history.vouched(node) and len(set(history.witnesses(node))) < 2:
            candidates = candidates - met or (candidates if not history.failures[node] else set())
        if not candidates:
            left += [] if history.vouched(node) else [node]
            continue
        partner = min(
            candidates,
            key=lambda n: (n in met, bool(history.failures[n]), abs(place[n] - place[node]), n),
        )
        pairs.append((node, partner))
        free -= {node, partner}
        waiting.discard(partner)
    return pairs + _among_themselves(left, history)


def _among_themselves(nodes: list[str], history: History) -> list[Pair]:
    """Two nodes that failed with the same partner are the likeliest both to be good."""
    failed_with = {node: set(history.failures[node]) for node in nodes}
    options = [
        (-len(failed_with[one] & failed_with[other]), index, one, other)
        for index, one in enumerate(nodes)
        for other in nodes[index + 1 : index + 1 + 2 * SMALL_CLUSTER]
        if other not in failed_with[one]
    ]
    pairs: list[Pair] = []
    used: set[str] = set()
    for _, _, one, other in sorted(options):
        if not {one, other} & used:
            pairs.append((one, other))
            used |= {one, other}
    return pairs
