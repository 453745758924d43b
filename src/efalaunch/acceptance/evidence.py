"""run.json: what a run did and where its raw output is. A verdict needs nothing else."""

import json
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

from efalaunch.errors import UsageError
from efalaunch.jobs.job import JobRecord
from efalaunch.model.findings import Finding
from efalaunch.model.hardware import Hardware
from efalaunch.model.options import Level
from efalaunch.model.record import Phase
from efalaunch.model.shapes import MisshapenError, reader_of
from efalaunch.model.version import __version__
from efalaunch.nccl.thresholds import Thresholds
from efalaunch.report.folder import replacing
from efalaunch.util.text import read_text

FORMAT_VERSION = 1
FILE_NAME = "run.json"
MAX_BYTES = 512 << 20


def now() -> datetime:
    """The time, in UTC."""
    return datetime.now(UTC)


@dataclass
class NodeEntry:
    """A node that the run set out to test."""

    name: str
    address: str
    instance_id: str | None = None
    topology: tuple[str, ...] = ()
    replaced_by: str | None = None
    #: Why it did not answer, at first or later.
    unreachable: str | None = None
    #: Why it answered but took no further part in the tests.
    benched: Finding | None = None
    #: The scripts whose output is in its folder, such as probe, after and dcgm.
    outputs: list[str] = field(default_factory=list)
    #: It is unreachable because the way to it failed, which says nothing about the node.
    cut_off: bool = False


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
    #: What the run itself ran into, which no raw output shows.
    notes: list[Finding] = field(default_factory=list)
    #: Remarks on the launch and the teardown. They never change the verdict.
    remarks: list[Finding] = field(default_factory=list)
    phases: list[Phase] = field(default_factory=list)
    hourly_usd: float | None = None
    cluster_state: Literal["running", "removed", "leftovers"] | None = None
    next_steps: list[str] = field(default_factory=list)
    complete: bool = False
    started_at: datetime = field(default_factory=now)
    finished_at: datetime = field(default_factory=now)
    tool_version: str = __version__
    version: int = FORMAT_VERSION


def _plain(value: Any) -> Any:
    return value.isoformat() if isinstance(value, datetime) else vars(value)


def save_evidence(evidence: Evidence, folder: Path) -> None:
    """Replace run.json whole."""
    with replacing(folder / FILE_NAME) as file:
        file.write(json.dumps(evidence, default=_plain).encode())


def load_evidence(folder: Path) -> Evidence:
    """Read a run folder's run.json."""
    path = folder / FILE_NAME
    again = "Give a run folder as efalaunch wrote it."
    if not path.is_file():
        raise UsageError(f"There is no run in {folder}: {FILE_NAME} is missing.", again)
    try:
        document = json.loads(read_text(path, "run record", MAX_BYTES))
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}.", again) from None
    version = document.get("version") if isinstance(document, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UsageError(f"{path} is from a newer release.", "Upgrade efalaunch.")
    try:
        evidence: Evidence = reader_of(Evidence)(document)
    except MisshapenError as error:
        raise UsageError(f"{path} is damaged: {error.where[1:] or 'it'} {error}.", again) from None
    if any(not job.nodes or set(job.nodes) - evidence.nodes.keys() for job in evidence.jobs):
        raise UsageError(f"{path} is damaged: a test names a node that is not listed.", again)
    return evidence
