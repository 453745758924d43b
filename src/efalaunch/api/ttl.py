"""`ttl`: show, set, extend or lift a cluster's deadline."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from efalaunch.api.account import open_account
from efalaunch.api.variables import with_variables
from efalaunch.cluster.connect.access import open_cluster
from efalaunch.cluster.connect.commands import choose_nodes
from efalaunch.cluster.lifecycle.deadline import set_deadline
from efalaunch.cluster.lifecycle.inventory import find_cluster
from efalaunch.errors import UsageError
from efalaunch.model.cluster import Cluster
from efalaunch.model.conversion import convert_duration
from efalaunch.model.options import NO_DEADLINE, AccessOptions, AwsOptions, require
from efalaunch.model.progress import Progress
from efalaunch.util.durations import parse_duration
from efalaunch.util.text import plural


@dataclass(frozen=True)
class Deadline:
    """When a cluster's nodes terminate themselves."""

    cluster: str
    deadline: datetime | None
    #: The nodes that are not on record as keeping it.
    unconfirmed: tuple[str, ...] = ()

    def to_json(self) -> dict[str, Any]:
        """The published form."""
        return {
            "cluster": self.cluster,
            "deadline": self.deadline.isoformat() if self.deadline else None,
            "deadline_unconfirmed": list(self.unconfirmed),
        }


def ttl(
    name: str | None = None,
    duration: str | float | timedelta | None = None,
    *,
    access: AccessOptions | None = None,
    aws: AwsOptions | None = None,
    progress: Progress | None = None,
    approve: Callable[[Cluster, datetime], None] | None = None,
) -> Deadline:
    """Show the deadline, or set it "8h" from now, extend it by "+30m", or lift it with "off".

    `approve` sees a deadline that is sooner than the present one, and raises to call it off.
    """
    change = None if duration is None else _parse_change(duration)
    account, progress = open_account(aws), progress or Progress()
    cluster = find_cluster(account, name, changing=change is not None)
    if change is not None:
        nodes = plural(len(choose_nodes(cluster)), "node")
        deadline = _new_deadline(cluster, *change, account.clock.now())
        if approve and deadline and (cluster.deadline is None or deadline < cluster.deadline):
            approve(cluster, deadline)
        access = with_variables(access or AccessOptions())
        with open_cluster(account, cluster, access, progress) as shell:
            progress.phase(f"{'Setting' if deadline else 'Lifting'} the deadline on {nodes}")
            cluster = set_deadline(account, shell, cluster, deadline)
    return Deadline(cluster.name, cluster.deadline, cluster.deadline_unconfirmed)


def _parse_change(duration: str | float | timedelta) -> tuple[float | None, bool]:
    """The seconds, or None to lift the deadline, and whether they extend it."""
    if isinstance(duration, str):
        text = duration.strip().lower()
        seconds = None if text in NO_DEADLINE else parse_duration(text.removeprefix("+"))
        return seconds, text.startswith("+")
    seconds = convert_duration("duration", duration, parse_duration)
    require(seconds, "A duration of 0 would end the cluster now.", 'To lift it, give "off".')
    return seconds, False


def _new_deadline(
    cluster: Cluster, seconds: float | None, extends: bool, now: datetime
) -> datetime | None:
    if seconds is None:
        return None
    start = now
    if extends:
        if cluster.deadline is None:
            raise UsageError(
                f"{cluster.name} has no deadline to extend.", "Leave out the + to set one."
            )
        start = max(now, cluster.deadline)
    return (start + timedelta(seconds=seconds)).replace(microsecond=0)
