"""Findings that follow from the roster: nodes that were left out, lost or replaced."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from efalaunch.acceptance.merging import share_blame
from efalaunch.acceptance.run import Run
from efalaunch.model.findings import Finding

FINDING_IDS = (
    *("unreachable", "node-died", "staging-failed", "garbled-output", "ranks-stuck", "disk-full"),
    *("duplicate-host", "nodes-missing", "slurm-unavailable", "evidence-misplaced"),
    *("node-unavailable", "pod-not-started"),
)

#: With more reasons than this, unreachable nodes share a summary and differ in their evidence.
_MOST_REASONS = 3


def roster_findings(run: Run, earlier: Sequence[Finding]) -> Iterator[Finding]:
    """Why nodes took no part, or stopped answering."""
    entries = run.evidence.nodes.values()
    told = {(f.id, name) for f in earlier if f.id == "no-nvidia-gpu" for name in f.nodes}
    excluded = (e.excluded for e in entries if e.excluded and (e.excluded.id, e.name) not in told)
    yield from share_blame(excluded, run.facts or run.present)

    died = _died(run)
    reasons = {entry.name: entry.unreachable for entry in entries if entry.unreachable}
    quote = len(set(reasons.values())) <= _MOST_REASONS
    for name, reason in reasons.items():
        if name in died:
            yield Finding(
                id="node-died",
                severity="error",
                summary="The node stopped answering during a test that failed.",
                remedy="Read its console output, and replace it.",
                nodes=(name,),
                evidence=(reason,),
                action="replace",
                blames=True,
            )
        else:
            why = f": {reason.rstrip('.')}" if quote else ""
            yield Finding(
                id="unreachable",
                severity="warning",
                summary=f"The node could not be reached{why}.",
                remedy=run.evidence.remedies.unreachable,
                nodes=(name,),
                evidence=(reason,),
                action="retest",
                unproven=True,
            )


def _died(run: Run) -> set[str]:
    """Nodes that fell silent in a test. If all did, it is likelier that we lost the network."""
    if run.lost.issuperset(run.present):
        return set()
    troubled = (r for r in run.results if r.broke or r.job.ending == "lost" or r.never_started)
    in_them = {node for result in troubled for node in result.job.nodes}
    return {name for name in in_them & run.lost if not run.evidence.nodes[name].cut_off}


def retire(run: Run, findings: Iterable[Finding]) -> list[Finding]:
    """What was wrong with a node that has left stays on record, but no longer counts."""
    entries = run.evidence.nodes
    kept = [_as_history(cause, (name,)) for name in entries for cause in entries[name].causes]
    for finding in findings:
        present = tuple(node for node in finding.nodes if node not in run.retired)
        if present or not finding.nodes:
            kept.append(replace(finding, nodes=present))
        gone = tuple(n for n in finding.nodes if n in run.retired and not entries[n].causes)
        if gone and (finding.blames or finding.id == "unreachable"):
            kept.append(_as_history(finding, gone))
    return kept


def _as_history(finding: Finding, nodes: tuple[str, ...]) -> Finding:
    return replace(
        finding, severity="info", nodes=nodes, remedy="", action=None, blames=True, unproven=False
    )
