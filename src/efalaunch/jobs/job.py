"""A job to run across nodes, and the record of how it ended."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

#: The job's program exited, was ended at its deadline, or its first node stopped answering.
Ending = Literal["exited", "deadline", "lost"]


@dataclass(frozen=True)
class Launch:
    """What the ranks of one node run."""

    argv: tuple[str, ...]
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Job:
    """One rank for each GPU of each node. The first node starts it and keeps its output."""

    id: str
    launches: Mapping[str, Launch]
    ranks_per_node: int
    timeout: float

    @property
    def nodes(self) -> tuple[str, ...]:
        """In rank order."""
        return tuple(self.launches)


@dataclass(frozen=True)
class JobOutcome:
    """How a job ended, and what it printed."""

    command: str
    ending: Ending
    exit_code: int | None
    output: str
    detail: str = ""


@dataclass(frozen=True)
class JobRecord:
    """What the run folder keeps of a job, beside its output and its nodes' logs."""

    id: str
    #: The benchmark's name, or pytorch.
    name: str
    nodes: tuple[str, ...]
    ranks_per_node: int
    command: str
    started_at: datetime
    seconds: float
    timeout: float
    ending: Ending
    exit_code: int | None
    detail: str = ""
    max_bytes: int = 0
    bandwidth_share: float = 1.0
    #: The pair round, or which attempt at the whole cluster, from 1.
    round: int = 1
    #: False for a soak's jobs, which log only their errors.
    logged: bool = True
