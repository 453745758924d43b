"""Whether a tested cluster is kept, held or removed, and what preflight says about that."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Literal

from efalaunch.aws.session import Aws
from efalaunch.cluster.connect.access import BOOT_TIME
from efalaunch.cluster.plan.request import LaunchPlan
from efalaunch.model.cluster import Cluster
from efalaunch.model.findings import Finding, Verdict
from efalaunch.model.options import KeepOptions
from efalaunch.util.durations import format_duration

#: How long a person has to answer, while the cluster bills.
ASK_SECONDS = 300

#: Keep it with no deadline, remove it, or hold it for this many seconds.
Decision = Literal["keep", "remove"] | float


@dataclass(frozen=True)
class Question:
    """A cluster that was to be kept did not pass. Should it be removed?"""

    cluster: Cluster
    #: None if an error ended the run before it had one.
    verdict: Verdict | None
    #: The worst findings, or the error.
    reasons: tuple[str, ...]
    #: How long to wait for a person.
    seconds: float = ASK_SECONDS


Ask = Callable[[Question], Decision]


def decide(options: KeepOptions, verdict: Verdict | None) -> Decision | Literal["ask"]:
    """What the options say to do. `verdict` is None after an error."""
    if verdict == "pass":
        return "keep" if options.keep else "remove"
    if options.hold:
        return options.hold
    return "ask" if options.keep else "remove"


def hold_deadline(
    cluster: Cluster, seconds: float, max_cost: float | None, now: datetime
) -> datetime:
    """When a hold ends: after these seconds, or sooner on reaching --max-cost."""
    if max_cost and cluster.hourly_usd:
        spent = (now - cluster.created_at).total_seconds()
        seconds = min(seconds, max_cost / cluster.hourly_usd * 3600 - spent)
    return (now + timedelta(seconds=seconds)).replace(microsecond=0)


def keep_warnings(options: KeepOptions, plan: LaunchPlan) -> list[Finding]:
    """Warn when one bad node would cost a whole cluster of reserved capacity."""
    if not (options.keep and plan.reservation) or options.hold or options.min_good:
        return []
    return [
        Finding(
            id="keep-all-or-nothing",
            severity="warning",
            summary=f"With --keep alone, one bad node has every node in {plan.reservation.id} "
            "terminated, and reserved capacity is paid for either way.",
            remedy="Add --min-good N to keep the good nodes, or --hold 2h for time to decide.",
        )
    ]


def credential_warnings(
    aws: Aws, plan: LaunchPlan, test_seconds: float, replacements: int
) -> list[Finding]:
    """Warn when the credentials may end before the run does."""
    expiry = aws.credentials_expire_at
    if expiry is None:
        return []
    # Looking for a bad node repeats the tests, and replacements boot and are tested in their turn.
    wave = BOOT_TIME.total_seconds() + 2 * test_seconds
    needed = (plan.options.wait or 0) + wave * (2 if replacements else 1)
    left = (expiry - aws.clock.now()).total_seconds()
    if left >= needed:
        return []
    return [
        Finding(
            id="credentials-expiring",
            severity="warning",
            summary=f"The AWS credentials expire in {format_duration(left)}, at "
            f"{expiry.astimezone(UTC):%H:%M} UTC, and the run may take {format_duration(needed)}. "
            "Without them it cannot remove the cluster.",
            remedy="Get new ones first, or use a --profile, whose credentials are renewed.",
        )
    ]
