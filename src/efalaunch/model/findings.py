"""Findings, the one shape of every result, and the verdict that follows from them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

Severity = Literal["error", "warning", "info"]
Verdict = Literal["pass", "fail", "inconclusive"]
Action = Literal["replace", "reboot", "fix", "retest"]
Transport = Literal["efa", "socket", "ib", "libfabric-other", "mixed", "unknown"]

SEVERITY_ORDER: dict[Severity, int] = {"error": 0, "warning": 1, "info": 2}


@dataclass(frozen=True)
class Finding:
    """One thing observed, with its evidence and what to do about it."""

    id: str
    severity: Severity
    summary: str
    remedy: str = ""
    nodes: tuple[str, ...] = ()
    evidence: tuple[str, ...] = ()
    action: Action | None = None
    #: The fault lies in `nodes` themselves; otherwise they are only where it was seen.
    blames: bool = False
    #: Evidence that a pass needs is missing, so the verdict is at best inconclusive.
    unproven: bool = False
    #: How many times it was seen, where repeats were merged.
    count: int = 1
    #: --waive named it, so it is a warning that blames nobody.
    waived: bool = False

    def to_json(self) -> dict[str, Any]:
        """The published form."""
        return {**vars(self), "nodes": list(self.nodes), "evidence": list(self.evidence)}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Finding":
        """Read the published form, ignoring keys that a later release added."""
        known = {key: data[key] for key in cls.__dataclass_fields__ if key in data}
        known.update(nodes=tuple(data["nodes"]), evidence=tuple(data["evidence"]))
        return cls(**known)


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    """Errors, then gaps in the evidence, then the rest; equals keep their order."""
    return sorted(findings, key=lambda f: (SEVERITY_ORDER[f.severity], not f.unproven))


def verdict_of(findings: Iterable[Finding]) -> Verdict:
    """Any error fails; otherwise any gap in the evidence is inconclusive."""
    found = list(findings)
    if any(finding.severity == "error" for finding in found):
        return "fail"
    return "inconclusive" if any(finding.unproven for finding in found) else "pass"
