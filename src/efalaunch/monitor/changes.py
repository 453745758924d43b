"""Telling what is new from what has been reported."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from efalaunch.model.findings import SEVERITY_ORDER, Finding
from efalaunch.monitor.result import Change, Health

#: Stands for the node in a finding about the whole cluster.
_CLUSTER = ""


@dataclass(frozen=True)
class _Reported:
    """One kind of finding on one node, from when it is first found until it recovers."""

    finding: Finding
    #: The errors that were told. A warning's wording can vary with each sweep, and is not news.
    summaries: frozenset[str]


class Changes:
    """Remembers only what stands now, so it does not grow with the sweeps."""

    def __init__(self) -> None:
        self._reported: dict[tuple[str, str], _Reported] = {}
        self._nodes: list[str] | None = None

    def since_last(self, health: Health) -> tuple[Change, ...]:
        """What to report of this sweep. A fault on a node that cannot be seen has not recovered."""
        names = [node.name for node in health.nodes]
        before = names if self._nodes is None else self._nodes
        self._nodes, present, known = names, {*names, _CLUSTER}, set(before)
        self._reported = {key: told for key, told in self._reported.items() if key[0] in present}
        moves = (
            Change("left", tuple(name for name in before if name not in present)),
            Change("joined", tuple(name for name in names if name not in known)),
        )
        findings = [finding for finding in health.findings if finding.severity != "info"]
        found = [
            Change("found", tuple(filter(None, nodes)), finding)
            for finding in findings
            if (nodes := [n for n in finding.nodes or (_CLUSTER,) if self._is_news(n, finding)])
        ]
        return (*(move for move in moves if move.nodes), *found, *self._recovered(findings))

    def _is_news(self, node: str, finding: Finding) -> bool:
        told = self._reported.get((node, finding.id))
        summaries = told.summaries if told else frozenset()
        if finding.severity == "error":
            news = finding.summary not in summaries
            summaries |= {finding.summary}
        else:
            news = told is None or _gravity(finding) < _gravity(told.finding)
        if news:
            self._reported[node, finding.id] = _Reported(finding, summaries)
        return news

    def _recovered(self, findings: list[Finding]) -> Iterable[Change]:
        standing = {(node, f.id) for f in findings for node in f.nodes or (_CLUSTER,)}
        unseen = {
            node
            for finding in findings
            if finding.unproven or finding.id == "unreachable"
            for node in finding.nodes
        }
        over: dict[str, list[tuple[str, Finding]]] = defaultdict(list)
        for node, id in [key for key in self._reported if key not in standing]:
            if node not in unseen or id == "unreachable":
                over[id].append((node, self._reported.pop((node, id)).finding))
        for each in over.values():
            nodes = tuple(node for node, _ in each if node)
            yield Change("recovered", nodes, replace(each[0][1], nodes=nodes))


def _gravity(finding: Finding) -> tuple[int, bool]:
    """Lower is worse."""
    return SEVERITY_ORDER[finding.severity], not finding.unproven
