"""Words for a cluster's cost, deadline and parts, which several commands print."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime

from efalaunch.model.options import AwsOptions
from efalaunch.util.durations import format_duration
from efalaunch.util.text import name_list, plural


def dollars(amount: float | None) -> str:
    """An amount, or 'unknown'."""
    return "unknown" if amount is None else f"${amount:,.2f}"


def time_left(text: str | None, now: datetime) -> str:
    """How far off an ISO 8601 time is."""
    if text is None:
        return "none"
    left = (datetime.fromisoformat(text) - now).total_seconds()
    return f"in {format_duration(left)}" if left > 0 else f"passed {format_duration(-left)} ago"


def counted(kinds: Sequence[str]) -> str:
    """'2 instances, 1 Elastic IP'."""
    words = {"address": "Elastic IP"}
    return ", ".join(
        plural(count, words.get(kind, kind.replace("-", " ")))
        for kind, count in Counter(kinds).items()
    )


def unconfirmed_text(name: str, nodes: Sequence[str], aws: AwsOptions) -> str:
    """What follows a deadline that these nodes have not confirmed; nothing if all have."""
    again = aws.command("ttl", name, "DURATION")
    return f", but is not confirmed on {name_list(nodes)}; `{again}` sets it again" if nodes else ""
