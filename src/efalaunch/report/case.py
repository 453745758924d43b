"""Which nodes and jobs a support case is about."""

from dataclasses import dataclass

from efalaunch.model.findings import Finding, worst_first
from efalaunch.model.record import NodeRecord, RunRecord, TestRecord
from efalaunch.report import digest
from efalaunch.report.words import measured

#: When the nodes share a fault, a few of them show it as well as all would.
MOST_WITNESSES = 8


@dataclass(frozen=True)
class Case:
    """The part of a run that AWS Support needs."""

    #: The nodes that are to blame, or else some of those on which the fault was seen.
    suspects: tuple[NodeRecord, ...]
    blamed: bool
    partners: tuple[NodeRecord, ...]
    #: A healthy pair that is apart from the suspects, where the run had one.
    control: TestRecord | None
    #: The suspects' jobs, those that went wrong first.
    tests: tuple[TestRecord, ...]
    findings: tuple[Finding, ...]


def case_of(record: RunRecord) -> Case:
    """Choose the suspects, their partners and a control pair."""
    blamed = [node for node in record.nodes if node.status in ("bad", "replaced")]
    suspects = blamed or _witnesses(record)
    names = {node.name for node in suspects}
    tests = [
        test
        for test in record.tests
        if not names.isdisjoint(test.nodes) or (test.scope == "cluster" and test.status != "ok")
    ]
    left_for = {(node.name, each) for node in blamed for each in node.replaced_for}
    met = {name for test in tests if test.scope == "pair" for name in test.nodes} - names
    return Case(
        suspects=tuple(suspects),
        blamed=bool(blamed),
        partners=tuple(node for node in record.nodes if node.name in met),
        control=_control(record, names),
        tests=tuple(sorted(tests, key=lambda test: test.status == "ok")),
        findings=tuple(
            finding
            for finding in worst_first(record.findings)
            if _concerns_support(finding) or any((n, finding.id) in left_for for n in finding.nodes)
        ),
    )


def _concerns_support(finding: Finding) -> bool:
    """A replaced node's fault is only information to the run, but it is what the case is about."""
    if finding.id.startswith(digest.BASELINE_PREFIX):
        return finding.id in ("baseline-slower", "baseline-versions", "baseline-image")
    return finding.blames or digest.kind_of(finding) != "info"


def _witnesses(record: RunRecord) -> list[NodeRecord]:
    by_name = {node.name: node for node in record.nodes}
    for names in (
        [n for f in record.findings if f.severity == "error" for n in f.nodes],
        [n for test in record.tests if test.status != "ok" for n in test.nodes],
        [n for f in record.findings if digest.kind_of(f) != "info" for n in f.nodes],
        list(by_name)[:2],
    ):
        if known := [by_name[name] for name in dict.fromkeys(names) if name in by_name]:
            return known[:MOST_WITNESSES]
    return []


def _control(record: RunRecord, suspects: set[str]) -> TestRecord | None:
    """The median healthy pair, since the best one would overstate the gap."""
    good = {node.name for node in record.nodes if node.status == "good"} - suspects
    healthy = [
        test
        for test in record.tests
        if (test.scope, test.status, test.transport) == ("pair", "ok", "efa")
        and measured(test.peak_busbw)
        and good.issuperset(test.nodes)
    ]
    healthy.sort(key=lambda test: test.peak_busbw or 0)
    return healthy[len(healthy) // 2] if healthy else None
