"""Bring findings about single nodes together into findings about the cluster."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace

from efalaunch.model.findings import Finding
from efalaunch.util.text import natural_key

MAX_EVIDENCE = 12

_SEEN_TWICE = {
    "efa-missing",
    "plugin-missing",
    "no-efa-provider",
    "socket-fallback",
    "gdr-disabled",
    "disk-full",
}
_SHARED = "Every node has this, so look at what they share: the image, the launch or the settings."


def share_blame(findings: Iterable[Finding], examined: Collection[str]) -> list[Finding]:
    """A fault that every examined node has is no one node's."""
    found = list(findings)
    blamed: dict[str, set[str]] = defaultdict(set)
    for finding in found:
        if finding.blames:
            blamed[finding.id].update(finding.nodes)
    shared = {id for id, nodes in blamed.items() if len(nodes) > 1 and nodes >= set(examined)}
    return [
        replace(f, blames=False, action="fix", remedy=_shared_remedy(f))
        if f.blames and f.id in shared
        else f
        for f in found
    ]


def _shared_remedy(finding: Finding) -> str:
    """Advice to mend something still holds; advice to replace or reboot one node does not."""
    return finding.remedy if finding.action == "fix" else _SHARED


def blamed_by(findings: Iterable[Finding]) -> set[str]:
    """The nodes that these findings hold at fault."""
    return {node for f in findings if f.blames and f.severity == "error" for node in f.nodes}


def merge(findings: Iterable[Finding]) -> list[Finding]:
    """Findings that say the same of different nodes become one.

    So do a fault and its later sightings on the same nodes, such as by the probe and by NCCL.
    """
    groups: dict[tuple[object, ...], list[Finding]] = defaultdict(list)
    first_seen: dict[tuple[object, ...], tuple[object, ...]] = {}
    for f in findings:
        kind = (f.id, f.severity, f.blames, f.unproven, f.waived)
        key: tuple[object, ...] = (*kind, f.action, f.summary, f.remedy)
        if f.id in _SEEN_TWICE and f.nodes:
            key = first_seen.setdefault((*kind, f.nodes), key)
        groups[key].append(f)
    return [_merged(group) for group in groups.values()]


def _merged(group: list[Finding]) -> Finding:
    first = group[0]
    nodes = sorted({node for finding in group for node in finding.nodes}, key=natural_key)
    evidence = dict.fromkeys(line for finding in group for line in finding.evidence if line)
    return replace(
        first,
        nodes=tuple(nodes),
        evidence=tuple(evidence)[:MAX_EVIDENCE],
        count=sum(finding.count for finding in group),
    )
