"""What the pair rounds concluded, as findings."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from efalaunch.acceptance.isolation.blame import Blame
from efalaunch.acceptance.isolation.pairs import PairResult
from efalaunch.model.findings import Finding
from efalaunch.nccl.thresholds import Thresholds
from efalaunch.util.text import name_list, natural_key, plural

_REPLACE = "Replace it."


def pair_findings(
    blame: Blame, results: Sequence[PairResult], thresholds: Thresholds, excused: Collection[str]
) -> Iterator[Finding]:
    """What isolation concluded, with the measurements behind it."""
    by_node: dict[str, list[PairResult]] = defaultdict(list)
    for result in results:
        for node in result.pair:
            by_node[node].append(result)

    def lines(*nodes: str) -> tuple[str, ...]:
        theirs = dict.fromkeys(result for node in nodes for result in by_node[node])
        return tuple(_line(result) for result in sorted(theirs, key=lambda r: r.passed)[:12])

    for node in blame.bad:
        yield _convicted(node, by_node[node], lines(node))
    for node in blame.flaky:
        failed = sum(not result.passed for result in by_node[node])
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
        yield _unresolved(nodes, results, lines(*nodes[:12]))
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
    for result in results:
        level = (result.reference or 0) * thresholds.warn_below
        lagging = result.passed and (result.busbw or 0) < level
        if lagging and not any(node in excused for node in result.pair):
            summary = (
                f"Some pairs passed, but are under {thresholds.warn_below:.0%} of their peers."
            )
            remedy = "Watch these nodes, or raise suspect_below in --thresholds."
            yield Finding(
                id="below-peers",
                severity="warning",
                summary=summary,
                remedy=remedy,
                nodes=(result.a, result.b),
                evidence=(_line(result),),
            )


def _convicted(node: str, results: Sequence[PairResult], evidence: tuple[str, ...]) -> Finding:
    partners = plural(len({result.partner(node) for result in results}), "partner")
    rated = [r for r in results if r.busbw is not None and r.reference]
    id, summary = "node-fails-pairs", f"{node} fails or hangs with each of {partners}."
    if rated:
        best = max(rated, key=lambda result: result.busbw or 0)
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
    nodes: tuple[str, ...], results: Sequence[PairResult], evidence: tuple[str, ...]
) -> Finding:
    figures = [r.busbw for r in results if r.busbw is not None and not r.passed]
    how = (
        f"reach at most {max(figures):.1f} GB/s in pairs, too little"
        if figures
        else "fail pair tests"
    )
    if any(result.passed for result in results) or len(nodes) <= 3:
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


def _line(result: PairResult) -> str:
    figure = "failed or hung" if result.busbw is None else f"{result.busbw:.1f} GB/s"
    outcome = "" if result.busbw is None else ", passed" if result.passed else ", slow"
    return f"round {result.round}, {result.a} and {result.b}: {figure}{outcome}"
