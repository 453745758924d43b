"""The values of `health`: its options, what EC2 says of a node, and a node's last verdict."""

from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Literal

from efalaunch.model.options import Options, option, parse_seconds, require
from efalaunch.util.durations import MAX_SECONDS

NodeHealth = Literal["good", "bad", "unknown"]

#: Findings that only EC2 can tell of, so that no test on the node disproves them.
FROM_EC2 = frozenset({"scheduled-event", "status-impaired"})


@dataclass(frozen=True)
class LastVerdict:
    """A node that nothing has judged is unknown."""

    health: NodeHealth = "unknown"
    #: The ids of the findings for which it is bad.
    causes: tuple[str, ...] = ()
    #: When it last changed. Looking again and finding the same leaves this alone.
    since: datetime | None = None


@dataclass(frozen=True)
class FailedCheck:
    """A status check that EC2 reports as impaired."""

    name: str
    since: datetime | None = None
    remediation: str = ""


@dataclass(frozen=True)
class ScheduledEvent:
    """Something that EC2 has yet to do to an instance."""

    code: str
    description: str
    not_before: datetime | None


@dataclass(frozen=True)
class InstanceStatus:
    """What EC2 holds against a running instance."""

    failed: tuple[FailedCheck, ...] = ()
    events: tuple[ScheduledEvent, ...] = ()


@dataclass(frozen=True, kw_only=True)
class HealthOptions(Options):
    """Which nodes to judge, and whom to tell."""

    hosts: Path | None = field(
        default=None,
        metadata=option("Judge the hosts in this file, over SSH. Needs no AWS.", "FILE"),
    )
    type: str | None = field(
        default=None,
        metadata=option("The hosts' instance type. Default: the one that they report.", "TYPE"),
    )
    waive: tuple[str, ...] = field(
        default=(), metadata=option("Let this finding only warn; repeatable.", "ID")
    )
    metrics: Path | None = field(
        default=None, metadata=option("Write Prometheus metrics to this file.", "FILE")
    )
    webhook: str | None = field(
        default=None,
        repr=False,
        metadata=option("Post each change to this URL, as Slack takes it.", "URL"),
    )


@dataclass(frozen=True, kw_only=True)
class WatchOptions(Options):
    """How to keep watching."""

    watch: float | None = field(
        default=None,
        metadata=option(
            "Look again this often, and report what changes.", "INTERVAL", parse_seconds
        ),
    )
    listen: str | int | None = field(
        default=None,
        metadata=option(
            "Serve the metrics, on loopback unless an address is given. Implies --watch 1m.",
            "[ADDRESS:]PORT",
            str,
        ),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.watch is None or 0 < self.watch <= MAX_SECONDS,
            f"--watch {self.watch or 0:g} is out of range.",
            "Give an interval, such as 30s or 5m.",
        )
