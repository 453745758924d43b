"""The record of one run, from which every report is rendered."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from efalaunch.model.findings import Finding, Transport, Verdict

NodeStatus = Literal["good", "bad", "unknown", "replaced"]
Scope = Literal["node", "pair", "cluster"]
TestStatus = Literal["ok", "slow", "failed", "hung", "unproven"]
GpuStatus = Literal["ok", "suspect", "slow", "wrong", "untested"]
Agreement = Literal["agreed", "dissented", "undecided"]


@dataclass(frozen=True)
class Row:
    """One message size of a test. Bandwidths are GB/s, from the better half of the row."""

    size: int
    busbw: float
    algbw: float
    time_us: float


@dataclass(frozen=True)
class Gpu:
    """What identifies a GPU to AWS Support."""

    index: int
    name: str
    bus_id: str
    uuid: str
    serial: str


@dataclass(frozen=True)
class GpuFigures:
    """What the compute test measured on one GPU. After a retest, each figure is the better one."""

    index: int
    uuid: str
    status: GpuStatus
    #: How its results fared in the vote.
    results: Agreement = "undecided"
    #: The precision of `tflops`, which is the speed at the end of the load.
    precision: str | None = None
    tflops: float | None = None
    memory_gbs: float | None = None
    host_gbs: float | None = None
    #: Each figure over its peers' median.
    tflops_share: float | None = None
    memory_share: float | None = None
    host_share: float | None = None
    load_seconds: float | None = None
    #: The speed at the end of the load over that at its start.
    end_over_start: float | None = None
    retested: bool = False


@dataclass(frozen=True)
class NodeRecord:
    """A node's standing, with its proof."""

    name: str
    instance_id: str | None
    status: NodeStatus
    address: str = ""
    topology: tuple[str, ...] = ()
    #: By component: kernel, driver, vbios, cuda, nccl, plugin, libfabric, efa_installer, mpi.
    versions: dict[str, str] = field(default_factory=dict)
    #: Lines of its NCCL log that prove EFA.
    proof: tuple[str, ...] = ()
    gpus: tuple[Gpu, ...] = ()
    efa_devices: tuple[str, ...] = ()
    replaced_by: str | None = None
    #: The ids of the findings for which it was replaced or removed.
    replaced_for: tuple[str, ...] = ()
    #: Empty where the compute test was not part of the run.
    compute: tuple[GpuFigures, ...] = ()


@dataclass(frozen=True)
class TestRecord:
    """One job. Jobs that do the same thing on other nodes share a name."""

    name: str
    nodes: tuple[str, ...]
    transport: Transport
    peak_busbw: float | None
    #: Unique in the run, and the stem of its raw files.
    id: str
    scope: Scope
    status: TestStatus
    #: The pair round, from 1.
    round: int | None = None
    #: Whether every byte crosses the network, which makes it the headline figure.
    split: bool = False
    floor: float | None = None
    ceiling: float | None = None
    rows: tuple[Row, ...] = ()
    command: str = ""
    started_at: datetime | None = None
    seconds: float = 0.0
    #: False once a later test of a changed set of nodes stands in its place.
    current: bool = True


@dataclass(frozen=True)
class Phase:
    """A stretch of the run, and what it cost at the list price."""

    name: str
    seconds: float
    cost_usd: float | None = None


@dataclass(frozen=True)
class RunRecord:
    """Everything that a report says."""

    verdict: Verdict
    #: None on real AWS, else the URL that stood in for it.
    endpoint: str | None
    nodes: tuple[NodeRecord, ...]
    tests: tuple[TestRecord, ...]
    pair_rounds: int
    findings: tuple[Finding, ...]
    level: str
    started_at: datetime
    finished_at: datetime
    #: False while the run is under way, and if it was cut short.
    complete: bool = True
    #: Our cluster's name; None for someone else's hosts.
    cluster: str | None = None
    instance_type: str | None = None
    #: Where it ran: account, region, zone, zone_id, image_id, image_name, subnet_id and the like.
    context: dict[str, str] = field(default_factory=dict)
    phases: tuple[Phase, ...] = ()
    hourly_usd: float | None = None
    #: What became of our cluster; None for someone else's.
    cluster_state: Literal["running", "removed", "leftovers"] | None = None
    #: Commands to run next, most useful first.
    next_steps: tuple[str, ...] = ()
    tool_version: str = ""
