"""Findings from what AWS says of a cluster: its size, its status checks, events and block."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta

from efalaunch.errors import EfalaunchError
from efalaunch.model.cluster import Cluster
from efalaunch.model.findings import Finding
from efalaunch.model.health import FailedCheck, InstanceStatus, ScheduledEvent
from efalaunch.model.options import AwsOptions
from efalaunch.util.text import name_list, plural

FINDING_IDS = (
    *("scheduled-event", "status-impaired", "nodes-missing", "block-ending", "aws-unread"),
    *("failed-earlier", "health-not-kept"),
)

#: From this long before, a reboot by EC2 is an error and the end of a block is a warning.
SOON = timedelta(hours=24)
#: The host is being given up, whenever that is due.
_ENDS_THE_NODE = ("instance-retirement", "instance-stop")
_INTERRUPTS = ("instance-reboot", "system-reboot", "system-maintenance")


def _when(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def judge_status(node: str, status: InstanceStatus, now: datetime) -> Iterator[Finding]:
    """EC2's word on one node."""
    yield from (_failed(node, check) for check in status.failed)
    yield from (_scheduled(node, event, now) for event in status.events)


def _failed(node: str, check: FailedCheck) -> Finding:
    # The instance check only says that the operating system is silent. A job that fills the memory
    # fails it too, and it lags after a reboot.
    of_host = check.name != "instance"
    since = f" since {_when(check.since)}" if check.since else ""
    return Finding(
        id="status-impaired",
        severity="error" if of_host else "warning",
        summary=f"The node fails EC2's {check.name} status check.",
        remedy="Replace the node: the fault is on AWS's side."
        if of_host
        else "Reboot the node unless it answers, and replace it if that does not help.",
        nodes=(node,),
        evidence=(f"{node}: impaired{since}. {check.remediation}".strip(),),
        action="replace" if of_host else "reboot",
        blames=of_host,
    )


def _scheduled(node: str, event: ScheduledEvent, now: datetime) -> Finding:
    start = event.not_before
    soon = start is not None and start - now <= SOON
    serious = event.code in _ENDS_THE_NODE or (event.code in _INTERRUPTS and soon)
    return Finding(
        id="scheduled-event",
        severity="error" if serious else "warning",
        summary=f"EC2 has scheduled {event.code or 'an event'}"
        + (f" from {_when(start)}." if start else "."),
        remedy="Save the job's state, and replace the node before then.",
        nodes=(node,),
        evidence=(event.description,),
        action="replace" if serious else None,
        blames=serious,
    )


def judge_cluster(cluster: Cluster, now: datetime, aws: AwsOptions) -> Iterator[Finding]:
    """Nodes that no longer exist, and the end of its Capacity Block."""
    if (missing := cluster.count - len(cluster.nodes)) > 0:
        refill = aws.command("replace", cluster.name, "--bad")
        yield Finding(
            id="nodes-missing",
            severity="error",
            summary=f"{missing} of the cluster's {plural(cluster.count, 'node')} no longer "
            f"exist{'s' * (missing == 1)}.",
            remedy=f"`{refill}` fills the gap." if cluster.nodes else "",
            action="replace",
        )
    if cluster.ends_at:
        soon = cluster.ends_at - now <= SOON
        yield Finding(
            id="block-ending",
            severity="warning" if soon else "info",
            summary=f"EC2 ends the Capacity Block's nodes from {_when(cluster.ends_at)}.",
            remedy="Extend the block, or copy off the nodes what must be kept." if soon else "",
        )


def unread(what: str, error: EfalaunchError | None, *, needed: bool) -> Finding:
    """AWS did not say something. If that is `needed`, the sweep is at best inconclusive."""
    return Finding(
        id="aws-unread",
        severity="warning",
        summary=f"Could not read {what} from AWS.",
        remedy=error.remedy if error else "",
        evidence=(error.message,) if error else (),
        unproven=needed,
    )


def failed_earlier(node: str, causes: Sequence[str], verify: str) -> Finding:
    """A node that reads as healthy stays bad with the cluster, for what only a load shows."""
    return Finding(
        id="failed-earlier",
        severity="warning",
        summary=f"The node is still on record as bad, for {name_list(causes)}, which this look "
        "could not disprove.",
        remedy=f"Replace it, or run `{verify}` when it is idle.",
        nodes=(node,),
    )
