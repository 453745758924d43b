"""Fitting a finding's remedy to the back end, and to what has become of its nodes."""

from dataclasses import replace

from efalaunch.acceptance.store.evidence import Evidence
from efalaunch.model.findings import Finding

#: Their remedies are about the account, the flags or the floors, and hold with no node left.
_NEEDS_NO_NODE = frozenset(
    {
        *("bandwidth-low", "bandwidth-marginal", "below-peers", "transient-dip", "flaky-suspect"),
        *("unresolved", "all-pairs-failed", "bad-path", "single-node", "no-floor", "not-tested"),
        *("test-hung", "test-failed", "test-unreadable", "wrong-results", "evidence-misplaced"),
        *("check-contradicted", "pytorch-failed", "pytorch-own-stack", "tooling-failed"),
        *("efa-unproven", "peer-unreachable", "nics-shared", "cannot-test", "no-nvidia-gpu"),
    }
)
_NEXT_TIME = (
    "The node is gone. With `accept --replace N` such a node is replaced, and with --hold the "
    "cluster stays for a closer look."
)


def fit_remedy(finding: Finding, evidence: Evidence) -> Finding:
    """No remedy sends people to a node that no longer exists."""
    if not (finding.remedy and finding.nodes):
        return finding
    entries = [evidence.nodes[name] for name in finding.nodes if name in evidence.nodes]
    gone = evidence.cluster_state in ("removed", "leftovers")
    if not (gone or (entries and all(entry.terminated for entry in entries))):
        how = evidence.remedies.replace if finding.blames and finding.action == "replace" else ""
        return replace(finding, remedy=f"{finding.remedy} {how}".strip())
    if finding.blames or finding.action in ("replace", "reboot") or finding.id == "unreachable":
        remedy = _NEXT_TIME if gone else f"The node is gone. {evidence.remedies.replace}".strip()
    elif finding.id in _NEEDS_NO_NODE or finding.id.startswith("conda-"):
        remedy = finding.remedy
    else:
        remedy = (
            "These nodes are gone, and `accept --hold 1h` would keep the next ones. "
            f"If those show it too: {finding.remedy}"
        )
    return replace(finding, remedy=remedy)
