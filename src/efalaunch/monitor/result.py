"""What one sweep over the nodes found."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from datetime import datetime
from typing import Any, Literal

from efalaunch.checks.probe import NodeFacts
from efalaunch.errors import ExitCode
from efalaunch.model.findings import Finding, Verdict, verdict_of
from efalaunch.model.record import NodeRecord
from efalaunch.report.words import node_ranges

SCHEMA_VERSION = 1

_EXIT_CODES = {"pass": ExitCode.OK, "fail": ExitCode.FAIL, "inconclusive": ExitCode.INCONCLUSIVE}


@dataclass(frozen=True)
class Change:
    """Something that differs from the sweep before."""

    kind: Literal["found", "recovered", "joined", "left"]
    #: Empty for a finding about the whole cluster.
    nodes: tuple[str, ...]
    #: What was found, or what is no longer found. None for nodes that joined or left.
    finding: Finding | None = None

    def __str__(self) -> str:
        who = node_ranges(self.nodes)
        if self.finding is None:
            return f"{who} {self.kind} the cluster."
        finding, where = self.finding, f" on {who}" if who else ""
        if self.kind == "recovered":
            return f"recovered{where}: {finding.id} is no longer found."
        return f"{finding.severity}{where}: {finding.summary} [{finding.id}]"

    def to_json(self) -> dict[str, Any]:
        """The published form."""
        finding = self.finding.to_json() if self.finding else None
        return {"kind": self.kind, "nodes": list(self.nodes), "finding": finding}


@dataclass(frozen=True, kw_only=True)
class Health:
    """The nodes at one moment."""

    nodes: tuple[NodeRecord, ...]
    findings: tuple[Finding, ...]
    checked_at: datetime
    seconds: float = 0.0
    #: Our cluster's name; None for someone else's hosts.
    cluster: str | None = None
    #: None on real AWS, else the URL that stood in for it.
    endpoint: str | None = None
    #: When EC2 starts to terminate the nodes of a Capacity Block.
    ends_at: datetime | None = None
    #: Commands to run next.
    next_steps: tuple[str, ...] = ()
    #: Since the watch's last sweep. In a first sweep, every error and warning is new.
    changes: tuple[Change, ...] = ()
    #: What each node that answered said.
    facts: Mapping[str, NodeFacts] = field(default_factory=dict, repr=False, compare=False)

    @property
    def verdict(self) -> Verdict:
        """Any error fails; otherwise anything that could not be seen is inconclusive."""
        return verdict_of(self.findings)

    @property
    def exit_code(self) -> int:
        """What the command exits with."""
        return _EXIT_CODES[self.verdict]

    def names(self, status: str) -> list[str]:
        """The nodes that are good, bad or unknown."""
        return [node.name for node in self.nodes if node.status == status]

    @property
    def headline(self) -> str:
        """'train: FAIL, 63 of 64 nodes good, 1 bad'."""
        others = "".join(
            f", {count} {status}"
            for status in ("bad", "unknown")
            if (count := len(self.names(status)))
        )
        good = f"{len(self.names('good'))} of {len(self.nodes)} nodes good"
        simulated = " (simulated)" if self.endpoint else ""
        return f"{self.cluster or 'hosts'}{simulated}: {self.verdict.upper()}, {good}{others}"

    def to_json(self) -> dict[str, Any]:
        """The published form."""
        return {
            "schema_version": SCHEMA_VERSION,
            "verdict": self.verdict,
            "cluster": self.cluster,
            "endpoint": self.endpoint,
            "checked_at": self.checked_at.isoformat(),
            "seconds": round(self.seconds, 3),
            "ends_at": self.ends_at.isoformat() if self.ends_at else None,
            "nodes": [_lists(asdict(node)) for node in self.nodes],
            "findings": [finding.to_json() for finding in self.findings],
            "changes": [change.to_json() for change in self.changes],
            "next_steps": list(self.next_steps),
        }


def _lists(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: list(value) if type(value) is tuple else value for key, value in fields.items()}
