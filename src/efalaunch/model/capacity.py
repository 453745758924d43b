"""What to ask EC2 for when looking for a Capacity Block."""

from dataclasses import dataclass, field
from datetime import UTC, date, datetime

from efalaunch.errors import UsageError
from efalaunch.model.options import Options, option, require
from efalaunch.util.durations import format_duration, parse_duration

DAY = 86400
#: The lengths that EC2 sells: whole days to two weeks, then whole weeks.
BLOCK_DAYS = (*range(1, 15), *range(21, 183, 7))


def parse_moment(text: str) -> datetime:
    """An ISO 8601 date or time, in UTC unless it says otherwise."""
    try:
        moment = datetime.fromisoformat(text.strip().upper())
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    except (ValueError, OverflowError):
        raise UsageError(
            f"{text[:40]!r} is not a date.", "Give one like 2027-03-01 or 2027-03-01T09:00-08:00."
        ) from None


@dataclass(frozen=True, kw_only=True)
class CapacityOptions(Options):
    """Which reservations to list, and which Capacity Blocks to price."""

    type: str | None = field(
        default=None, metadata=option("Only this instance type, or UltraServer type.", "TYPE")
    )
    count: int | None = field(
        default=None, metadata=option("Show the blocks on offer for this many of --type.", "N")
    )
    duration: float | None = field(
        default=None,
        metadata=option(
            "A block's length: 1d to 14d, or whole weeks to 182d. Default: 1d.",
            "DURATION",
            parse_duration,
        ),
    )
    start_after: str | None = field(
        default=None, metadata=option("A block's earliest start, in UTC.", "DATE")
    )
    end_before: str | None = field(
        default=None, metadata=option("A block's latest end, in UTC.", "DATE")
    )
    ended: bool = field(
        default=False, metadata=option("Also list expired and cancelled reservations.")
    )

    def __post_init__(self) -> None:
        for name in ("start_after", "end_before"):
            if isinstance(moment := getattr(self, name), date):
                object.__setattr__(self, name, moment.isoformat())
        super().__post_init__()
        start, end = self.window
        if self.count is not None or self.duration is not None or start or end:
            require(
                self.type and self.type.strip() and self.count is not None,
                "Offers are for a type and a count.",
                "Give both --type and --count.",
            )
        require(
            self.count is None or self.count > 0,
            f"--count {self.count} is out of range.",
            "Give 1 or more.",
        )
        days = 1 if self.duration is None else self.duration / DAY
        nearest = sorted(sorted(BLOCK_DAYS, key=lambda sold: abs(sold - days))[:2])
        require(
            days in BLOCK_DAYS,
            f"EC2 sells no block of {format_duration(days * DAY)}: only whole days to 14, and "
            "whole weeks to 182 days.",
            f"Give --duration {nearest[0]}d or {nearest[1]}d.",
        )
        require(
            start is None or end is None or start < end,
            "--end-before is not later than --start-after.",
            "Leave room between them for the whole block.",
        )

    @property
    def window(self) -> tuple[datetime | None, datetime | None]:
        """The earliest start and the latest end."""
        start, end = self.start_after, self.end_before
        return (
            None if start is None else parse_moment(start),
            None if end is None else parse_moment(end),
        )

    @property
    def hours(self) -> int:
        """The length to ask for."""
        return round((self.duration or DAY) / 3600)
