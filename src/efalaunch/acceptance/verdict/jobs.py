"""What every job is judged by, whichever stage ran it: its ending, its speed and its logs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from efalaunch.acceptance.merging import share_blame
from efalaunch.acceptance.results import JobResult
from efalaunch.acceptance.run import Run
from efalaunch.model.findings import Finding

FINDING_IDS = (
    *("test-hung", "test-failed", "test-lost", "test-unreadable", "tooling-failed"),
    *("wrong-results", "bandwidth-low", "bandwidth-marginal", "nics-shared", "floor-implausible"),
    *("efa-unproven", "socket-fallback", "not-efa", "efa-missing", "gdr-disabled"),
)

_STILL_SLOW = (
    "The pair rounds found no node at fault. --soak looks for one that is slow only at times; "
    "--thresholds sets your own floors."
)
#: Remedies for a run that has already done what `--level standard` adds.
_AFTER_PAIRS = {
    "bandwidth-low": _STILL_SLOW,
    "bandwidth-marginal": _STILL_SLOW,
    "wrong-results": "Do not train on these nodes. --soak repeats the search for the one at fault.",
}


def faults_in_logs(run: Run) -> list[Finding]:
    """What NCCL's logs hold against the nodes that wrote them."""
    return share_blame((f for result in run.results for f in result.faults), _on_a_network(run))


def _on_a_network(run: Run) -> set[str]:
    """The nodes whose logs could show a fault in NCCL's network.

    One that was out of the tests before they crossed nodes does not show that the rest differ.
    """
    logs = [(r, node, log) for r in run.results for node, log in r.logs.items()]
    telling = [(r, node) for r, node, log in logs if log.transport != "unknown"]
    crossing = {node for result, node in telling if result.scope != "node"}
    return crossing or {node for _, node in telling} or {node for _, node, _ in logs}


def job_findings(run: Run, earlier: Sequence[Finding]) -> Iterator[Finding]:
    """A job with a known culprit in it says nothing about its other nodes."""
    culprits = run.culprits(earlier)
    errors = [finding for finding in earlier if finding.severity == "error"]
    failed_pairs = {node for r in run.pairs if not r.passed for node in r.pair}
    never_passed = failed_pairs - {node for r in run.pairs if r.passed for node in r.pair}
    slowed_by = [{*f.nodes} for f in errors if f.id == "bad-path"]
    slowed_by += [{node} for f in errors for node in never_passed.intersection(f.nodes)]
    error_ids = {finding.id for finding in errors}

    def is_explained(result: JobResult) -> bool:
        """Whether another finding already accounts for this job's being slow."""
        if result.measured.busbw is None:
            return False
        if result.scope == "pair":
            return result.measured.status == "slow"
        nodes = set(result.job.nodes)
        has_fault = any(fault.id in error_ids for fault in result.faults)
        return has_fault or any(cause <= nodes for cause in slowed_by)

    for result in run.results:
        if not culprits.isdisjoint(result.job.nodes):
            continue
        yield from result.symptoms
        finding = result.measured.finding
        if finding is None or result.scope == "node" or is_explained(result):
            continue
        if run.evidence.level != "quick":
            finding = replace(finding, remedy=_AFTER_PAIRS.get(finding.id, finding.remedy))
        yield finding
