"""What the Python interface returns."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from efalaunch.errors import ExitCode
from efalaunch.model.cluster import Cluster
from efalaunch.model.findings import Finding, Verdict
from efalaunch.model.record import RunRecord
from efalaunch.report.document import to_json

_EXIT_CODES = {"pass": ExitCode.OK, "fail": ExitCode.FAIL, "inconclusive": ExitCode.INCONCLUSIVE}


@dataclass(frozen=True)
class Result:
    """How a run ended. After `up` without verification there is no record and no folder."""

    record: RunRecord | None
    folder: Path | None
    #: Our cluster, if it is still running.
    cluster: Cluster | None = None
    #: The archive and the ticket text, if a support bundle was asked for.
    support_bundle: tuple[Path, Path] | None = None
    #: What went wrong in setting up a cluster that was not verified.
    problems: tuple[Finding, ...] = ()

    @property
    def verdict(self) -> Verdict | None:
        """None if nothing was verified."""
        return self.record.verdict if self.record else None

    @property
    def findings(self) -> tuple[Finding, ...]:
        """Worst first."""
        return self.record.findings if self.record else self.problems

    @property
    def exit_code(self) -> ExitCode:
        """What the command exits with."""
        if self.record is None:
            failed = any(finding.severity == "error" for finding in self.problems)
            return ExitCode.FAIL if failed else ExitCode.OK
        return _EXIT_CODES[self.record.verdict]

    def to_json(self) -> dict[str, Any]:
        """report.json with the run folder's path, or the unverified cluster."""
        document: dict[str, Any]
        if self.record:
            document = to_json(self.record)
        else:
            nodes = self.cluster.nodes if self.cluster else ()
            document = {
                "verdict": None,
                "cluster": self.cluster.name if self.cluster else None,
                "nodes": [
                    {
                        "name": n.name,
                        "instance_id": n.instance_id,
                        "address": n.address,
                        "status": "unknown",
                    }
                    for n in nodes
                ],
                "hourly_usd": self.cluster.hourly_usd if self.cluster else None,
                "findings": [finding.to_json() for finding in self.problems],
            }
        document["run_dir"] = str(self.folder) if self.folder else None
        if self.support_bundle:
            archive, ticket = self.support_bundle
            document["support_bundle"] = {"archive": str(archive), "ticket": str(ticket)}
        return document


@dataclass(frozen=True)
class Preview:
    """What a launch would do."""

    name: str
    #: The arguments of RunInstances.
    request: dict[str, Any]
    preflight: tuple[Finding, ...]
    region: str
    zones: tuple[str, ...]
    image_name: str
    hourly_usd: float | None
    #: Modelled, not measured: from the first SSH to the verdict. None if nothing will be verified.
    test_seconds: float | None

    @property
    def refused(self) -> bool:
        """Whether preflight found an error."""
        return any(finding.severity == "error" for finding in self.preflight)

    @property
    def test_cost_usd(self) -> float | None:
        """The modelled time at the list price."""
        if self.hourly_usd is None or self.test_seconds is None:
            return None
        return round(self.hourly_usd * self.test_seconds / 3600, 2)

    def to_json(self) -> dict[str, Any]:
        """The published form."""
        return {
            "request": self.request,
            "preflight": [finding.to_json() for finding in self.preflight],
            "hourly_usd": self.hourly_usd,
            "estimate": {
                "basis": "modelled",
                "seconds": self.test_seconds,
                "cost_usd": self.test_cost_usd,
            },
        }
