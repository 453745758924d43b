"""Findings from the tests that can name a node: one-node tests and pair rounds."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from efalaunch.acceptance.blame import Blame
from efalaunch.acceptance.pairs import Meeting, PairTest, grade, healthy_level
from efalaunch.acceptance.results import JobResult
from efalaunch.model.findings import Finding
from efalaunch.nccl.thresholds import Thresholds
from efalaunch.util.text import name_list, natural_key, plural

_REPLACE = "Replace it: `efalaunch accept --replace N` does that."


def slow_alone(results: Sequence[JobResult], thresholds: Thresholds) -> set[str]:
    """The ids of the one-node jobs that are under their floor or well under their peers.

    Only types with a floor are compared: over PCIe, healthy nodes differ too much.
    """
    alone = [r for r in results if r.scope == "node" and r.measured.floor]
    figures = {r.job.id: r.measured.busbw for r in alone if r.measured.busbw is not None}
    needed = (
        healthy_level(figures.values(), thresholds.suspect_below) or 0
    ) * thresholds.suspect_below
    under_floor = {result.job.id for result in alone if result.measured.status == "slow"}
    return under_floor | {id for id, busbw in figures.items() if busbw < needed}


def node_test_findings(results: Sequence[JobResult], slow: Collection[str]) -> Iterator[Finding]:
    """With no other node involved, a failure is the node's own. Slowness has to show twice."""
    by_node = defaultdict(list)
    for result in results:
        if result.scope == "node":
            by_node[result.job.nodes[0]].append(result)
    for node, attempts in by_node.items():
        broken = next((result for result in attempts if result.broke), None)
        dips = [result for result in attempts if result.job.id in slow]
        figures = tuple(f"{r.job.id}: {r.measured.busbw} GB/s" for r in attempts)
        if broken and broken.measured.finding:
            finding = broken.measured.finding
            causes = tuple(symptom.summary for symptom in broken.symptoms[:2])
            yield replace(
                finding,
                summary=f"{node} fails on its own. {finding.summary}",
                remedy=_REPLACE,
                evidence=causes + finding.evidence,
                action="replace",
                blames=True,
            )
        elif len(dips) >= 2:
            summary = f"{node} is slow between its own GPUs, twice running."
            yield Finding(
                id="slow-node",
                severity="error",
                summary=summary,
                remedy=_REPLACE,
                nodes=(node,),
                evidence=figures,
                action="replace",
                blames=True,
            )
        elif dips:
            retested = attempts[-1].measured.status == "ok" and attempts[-1] is not dips[0]
            summary = f"{node} was slow between its own GPUs once."
            remedy = "--soak shows whether it is flaky."
            yield Finding(
                id="transient-dip",
                severity="warning",
                summary=summary,
                remedy=remedy,
                nodes=(node,),
                evidence=figures,
                unproven=not retested,
            )
        elif attempts[-1].measured.finding:
            yield attempts[-1].measured.finding


def meetings_of(
    results: Sequence[JobResult], topology: Mapping[str, Sequence[str]], thresholds: Thresholds
) -> list[Meeting]:
    """The pair tests that gave an answer either way, graded."""
    tests = [
        PairTest(
            result.job.nodes[0],
            result.job.nodes[-1],
            result.job.round,
            result.measured.busbw,
            result.measured.floor.fail if result.measured.floor else None,
        )
        for result in results
        if result.scope == "pair" and result.measured.status != "unproven"
    ]
    return grade(tests, topology, thresholds.suspect_below)


def pair_findings(
    blame: Blame, meetings: Sequence[Meeting], thresholds: Thresholds, excused: Collection[str]
) -> Iterator[Finding]:
    """What isolation concluded, with the measurements behind it."""
    by_node: dict[str, list[Meeting]] = defaultdict(list)
    for meeting in meetings:
        for node in meeting.pair:
            by_node[node].append(meeting)

    def lines(*nodes: str) -> tuple[str, ...]:
        theirs = dict.fromkeys(meeting for node in nodes for meeting in by_node[node])
        return tuple(_line(meeting) for meeting in sorted(theirs, key=lambda m: m.passed)[:12])

    for node in blame.bad:
        yield _convicted(node, by_node[node], lines(node))
    for node in blame.flaky:
        failed = sum(not meeting.passed for meeting in by_node[node])
        summary = f"{node} is flaky: it failed {failed} of {len(by_node[node])} pair tests."
        yield Finding(
            id="flaky-node",
            severity="error",
            summary=summary,
            remedy=_REPLACE,
            nodes=(node,),
            evidence=lines(node),
            action="replace",
            blames=True,
        )
    for pair in blame.paths:
        summary = f"The path between {name_list(pair)} is bad; each passes with other nodes."
        remedy = "Send `efalaunch report RUN_DIR --support-bundle` to AWS Support, or launch again."
        yield Finding(
            id="bad-path",
            severity="error",
            summary=summary,
            remedy=remedy,
            nodes=pair,
            evidence=lines(*pair),
            action="fix",
        )
    if nodes := blame.doubtful:
        summary = f"{name_list(nodes)} failed some pair tests, too few to say whether by chance."
        remedy = "Run again with --soak 10m."
        yield Finding(
            id="flaky-suspect",
            severity="warning",
            summary=summary,
            remedy=remedy,
            nodes=nodes,
            evidence=lines(*nodes),
            action="retest",
            unproven=True,
        )
    if nodes := tuple(sorted(blame.unresolved, key=natural_key)):
        yield _unresolved(nodes, meetings, lines(*nodes[:12]))
    for pair in blame.dips:
        summary = "A pair was slow once, and passed when it was tested again."
        yield Finding(
            id="transient-dip",
            severity="warning",
            summary=summary,
            remedy="--soak shows whether a node is flaky.",
            nodes=pair,
            evidence=lines(*pair)[:2],
        )
    for meeting in meetings:
        level = (meeting.reference or 0) * thresholds.warn_below
        lagging = meeting.passed and (meeting.busbw or 0) < level
        if lagging and not any(node in excused for node in meeting.pair):
            summary = (
                f"Some pairs passed, but are under {thresholds.warn_below:.0%} of their peers."
            )
            remedy = "Watch these nodes, or raise suspect_below in --thresholds."
            yield Finding(
                id="below-peers",
                severity="warning",
                summary=summary,
                remedy=remedy,
                nodes=(meeting.a, meeting.b),
                evidence=(_line(meeting),),
            )


def _convicted(node: str, meetings: Sequence[Meeting], evidence: tuple[str, ...]) -> Finding:
    partners = plural(len({meeting.partner(node) for meeting in meetings}), "partner")
    rated = [m for m in meetings if m.busbw is not None and m.reference]
    id, summary = "node-fails-pairs", f"{node} fails or hangs with each of {partners}."
    if rated:
        best = max(rated, key=lambda meeting: meeting.busbw or 0)
        id = "slow-node"
        summary = (
            f"{node} is slow: at most {best.busbw:.1f} GB/s with {partners}, where healthy pairs "
            f"reach {best.reference:.1f}."
        )
    return Finding(
        id=id,
        severity="error",
        summary=summary,
        remedy=_REPLACE,
        nodes=(node,),
        evidence=evidence,
        action="replace",
        blames=True,
    )


def _unresolved(
    nodes: tuple[str, ...], meetings: Sequence[Meeting], evidence: tuple[str, ...]
) -> Finding:
    figures = [m.busbw for m in meetings if m.busbw is not None and not m.passed]
    how = (
        f"reach at most {max(figures):.1f} GB/s in pairs, too little"
        if figures
        else "fail pair tests"
    )
    if any(meeting.passed for meeting in meetings) or len(nodes) <= 3:
        summary = f"{name_list(nodes)} {how}; which is at fault is unresolved."
        remedy = "Test with more nodes: naming a culprit takes two good partners."
        return Finding(
            id="unresolved",
            severity="error",
            summary=summary,
            remedy=remedy,
            nodes=nodes,
            evidence=evidence,
            action="retest",
        )
    summary = "Every pair is slow or fails, so the cause is one that the nodes share."
    remedy = "Check the security group, the placement group, the image and NCCL's settings."
    return Finding(
        id="all-pairs-failed",
        severity="error",
        summary=summary,
        remedy=remedy,
        nodes=nodes,
        evidence=evidence,
        action="fix",
    )


def _line(meeting: Meeting) -> str:
    figure = "failed or hung" if meeting.busbw is None else f"{meeting.busbw:.1f} GB/s"
    outcome = "" if meeting.busbw is None else ", passed" if meeting.passed else ", slow"
    return f"round {meeting.round}, {meeting.a} and {meeting.b}: {figure}{outcome}"
