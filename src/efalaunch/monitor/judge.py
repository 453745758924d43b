"""From what the nodes answered to findings, and each node's standing."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from efalaunch.acceptance.merging import blamed_by, merge, share_blame
from efalaunch.checks.catalog.telemetry import GPU_STATE
from efalaunch.checks.passive import PASSIVE_CHECKS, judge_passive
from efalaunch.checks.probe import NodeFacts
from efalaunch.model.cluster import Node
from efalaunch.model.findings import Finding, worst_first
from efalaunch.model.hardware import KNOWN_HARDWARE, Hardware
from efalaunch.model.record import NodeRecord
from efalaunch.report.words import evidence, shown

#: What one node answered, or why it did not.
Answer = NodeFacts | str

CHECK_IDS = frozenset(id for check in PASSIVE_CHECKS for id in check.rules)
#: The tests find these in ways that a reading cannot, so only tests can disprove them.
_SHOWN_BY_TESTS = frozenset({"pcie-link", "plugin-missing"})


def judge_answers(
    answers: Mapping[str, Answer], hardware: Hardware | None, remedy: str
) -> Iterator[Finding]:
    """Nodes are compared with those of their own type. `remedy` is for one that did not answer."""
    facts = {name: each for name, each in answers.items() if isinstance(each, NodeFacts)}
    reported = Counter(each.instance_type for each in facts.values() if each.instance_type)
    usual = next((kind for kind, _ in reported.most_common(1)), "")
    groups: dict[str, dict[str, NodeFacts]] = defaultdict(dict)
    for name, each in facts.items():
        groups[hardware.instance_type if hardware else each.instance_type or usual][name] = each
    for kind, group in groups.items():
        whole = [name for name, each in group.items() if each.complete] or list(group)
        yield from share_blame(judge_passive(group, hardware or KNOWN_HARDWARE.get(kind)), whole)
    for name, reason in answers.items():
        if isinstance(reason, str):
            yield Finding(
                id="unreachable",
                severity="warning",
                summary="The node could not be read.",
                remedy=remedy,
                nodes=(name,),
                evidence=(reason,),
                action="retest",
                unproven=True,
            )


def conclude(
    nodes: Sequence[Node],
    facts: Mapping[str, NodeFacts],
    findings: Iterable[Finding],
    waived: Collection[str],
) -> tuple[tuple[NodeRecord, ...], list[Finding]]:
    """Each node's standing, and the findings after waivers. No waiver makes an unread node good."""
    found = list(findings)
    if waived:
        from efalaunch.acceptance.verdict.waivers import waive

        found = [waive(finding, waived) for finding in found]
    bad = blamed_by(found)
    doubted = {n for f in found if f.severity == "error" or f.unproven for n in f.nodes}
    read = {name for name, each in facts.items() if each.complete}
    if not read and not any(f.severity == "error" or f.unproven for f in found):
        summary = "No node could be read."
        found.append(Finding(id="not-tested", severity="warning", summary=summary, unproven=True))

    def record(node: Node) -> NodeRecord:
        good = node.name in read and node.name not in doubted
        own = facts.get(node.name)
        return NodeRecord(
            name=node.name,
            instance_id=node.instance_id or (own.instance_id if own else None),
            status="bad" if node.name in bad else "good" if good else "unknown",
            address=node.address,
            versions=own.versions if own else {},
            gpus=own.gpus if own else (),
            efa_devices=own.efa_devices if own else (),
        )

    return tuple(map(record, nodes)), found


def for_people(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Merged over the nodes, worst first, and without secrets or control characters."""
    return tuple(
        replace(
            finding,
            summary=shown(finding.summary),
            remedy=shown(finding.remedy),
            evidence=tuple(map(shown, evidence(finding))),
        )
        for finding in worst_first(merge(findings))
    )


def would_show(cause: str, facts: NodeFacts | None) -> bool:
    """Whether this answer would show the finding, if the node still had it."""
    if facts is None:
        return False
    if cause == "throttle":
        gpus = facts.answers.get(GPU_STATE)
        return bool(gpus and all(gpu.busy and gpu.reasons is not None for gpu in gpus.values()))
    return cause in CHECK_IDS - _SHOWN_BY_TESTS
