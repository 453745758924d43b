"""run.json: what a run did and where its raw output is. A verdict needs nothing else."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from efalaunch.acceptance.roster import NodeEntry
from efalaunch.backends.backend import Remedies
from efalaunch.errors import UsageError
from efalaunch.jobs.job import JobRecord
from efalaunch.model.findings import Finding
from efalaunch.model.hardware import Hardware
from efalaunch.model.options import Level
from efalaunch.model.record import Phase
from efalaunch.model.version import __version__
from efalaunch.nccl.thresholds import Thresholds
from efalaunch.report.folder import replacing
from efalaunch.util.jsondata import from_data, read_json, to_bytes
from efalaunch.util.secrets import redact

FORMAT_VERSION = 1
FILE_NAME = "run.json"
MAX_BYTES = 512 << 20


def now() -> datetime:
    """The time, in UTC."""
    return datetime.now(UTC)


@dataclass
class ContainerRun:
    """The test of --container's image."""

    reference: str
    #: How to start the image as it was tested.
    command: str = ""
    #: Kept apart from the host's jobs, since they say nothing of the nodes.
    jobs: list[JobRecord] = field(default_factory=list)


@dataclass
class Evidence:
    """Everything about a run that is not a node's or a job's own output."""

    level: Level
    endpoint: str | None = None
    cluster: str | None = None
    #: None leaves it to the type that the nodes report.
    hardware: Hardware | None = None
    thresholds: Thresholds = field(default_factory=Thresholds)
    strict: bool = False
    context: dict[str, str] = field(default_factory=dict)
    nodes: dict[str, NodeEntry] = field(default_factory=dict)
    jobs: list[JobRecord] = field(default_factory=list)
    #: What the run itself ran into, which no raw output shows. These count in the verdict.
    findings: list[Finding] = field(default_factory=list, metadata={"alias": "notes"})
    #: Findings on the launch and the teardown, which never change the verdict.
    advisories: list[Finding] = field(default_factory=list, metadata={"alias": "remarks"})
    phases: list[Phase] = field(default_factory=list)
    hourly_usd: float | None = None
    cluster_state: Literal["running", "removed", "leftovers"] | None = None
    next_steps: list[str] = field(default_factory=list)
    complete: bool = False
    started_at: datetime = field(default_factory=now)
    finished_at: datetime = field(default_factory=now)
    tool_version: str = __version__
    version: int = FORMAT_VERSION
    # A folder of version 1 need not have the keys from here on.
    #: Stands at the top of each raw file.
    run_id: str | None = None
    #: The stages whose evidence a pass needs. None leaves that to the level.
    stages: list[str] | None = None
    #: The interpreter that --python named.
    python: str | None = None
    waived: list[str] = field(default_factory=list)
    remedies: Remedies = field(default_factory=Remedies)
    container: ContainerRun | None = None
    #: The nodes were seen from inside a container, and tested through PyTorch.
    confined: bool = False


def save_evidence(evidence: Evidence, folder: Path) -> None:
    """Replace run.json whole."""
    with replacing(folder / FILE_NAME) as file:
        file.write(to_bytes(evidence, redact))


def load_evidence(folder: Path) -> Evidence:
    """Read a run folder's run.json."""
    path = folder / FILE_NAME
    again = "Give a run folder as efalaunch wrote it."
    if not path.is_file():
        raise UsageError(f"There is no run in {folder}: {FILE_NAME} is missing.", again)
    document = read_json(path, "run record", MAX_BYTES)
    version = document.get("version") if isinstance(document, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UsageError(f"{path} is from a newer release.", "Upgrade efalaunch.")
    evidence = from_data(Evidence, document, path, again)
    jobs = [*evidence.jobs, *(evidence.container.jobs if evidence.container else ())]
    if any(not job.nodes or set(job.nodes) - evidence.nodes.keys() for job in jobs):
        raise UsageError(f"{path} is damaged: a test names a node that is not listed.", again)
    return evidence
