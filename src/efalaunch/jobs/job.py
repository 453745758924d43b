"""A job to run across nodes, and the record of how it ended."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from efalaunch.model.remote import Outcome
from efalaunch.model.toolchain import Toolchain

#: The job's program exited, was ended at its deadline, or its first node stopped answering.
Ending = Literal["exited", "deadline", "lost"]


@dataclass(frozen=True)
class Member:
    """A node that is ready for jobs."""

    tools: Toolchain
    #: This run's folder on the node.
    workdir: str
    ssh_port: int = 22


@dataclass(frozen=True)
class Launch:
    """What the ranks of one node run."""

    argv: tuple[str, ...]
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Job:
    """Ranks on one node or several. The first node starts it and keeps its output."""

    id: str
    launches: Mapping[str, Launch]
    members: Mapping[str, Member]
    ranks_per_node: int
    timeout: float

    @property
    def nodes(self) -> tuple[str, ...]:
        """In rank order."""
        return tuple(self.launches)


@dataclass(frozen=True)
class Command:
    """What starts a job on its first node, and the files to write in the job's folder first."""

    argv: tuple[str, ...]
    files: dict[str, str]
    #: Whether standard error is kept apart, and --env withheld, as suits a script of our own.
    is_script: bool = False


@dataclass(frozen=True)
class JobOutcome:
    """How a job ended, and what it printed."""

    command: str
    ending: Ending
    exit_code: int | None
    #: Both streams of a job with ranks; standard output alone of a script.
    output: str
    detail: str = ""
    #: The end of a script's standard error.
    errors: str = ""
    #: Where the ending is "lost", what the shell said.
    loss: Outcome | None = None


@dataclass(frozen=True)
class JobRecord:
    """What the run folder keeps of a job, beside its output and its nodes' logs."""

    id: str
    #: The test's name, which jobs that do the same on other nodes share.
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
