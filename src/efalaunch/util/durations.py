"""Durations as people type and read them."""

import re

from efalaunch.errors import UsageError

MAX_SECONDS = 366 * 86400

_UNITS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}
_PART = r"(\d{1,9}(?:\.\d{1,9})?)\s*([a-z]+)\s*"


def parse_duration(text: str) -> float:
    """Seconds in '90s', '1h30m' or '2 days'. A bare number is refused: its unit is a guess."""
    cleaned = text.strip().lower()
    parts = re.findall(_PART, cleaned) if re.fullmatch(f"(?:{_PART}){{1,4}}", cleaned) else []
    if not parts or any(unit not in _UNITS for _, unit in parts):
        raise UsageError(
            f"{text[:40]!r} is not a duration.", "Give a number and a unit: 90s, 45m, 1h30m or 2d."
        )
    seconds = sum(float(number) * _UNITS[unit] for number, unit in parts)
    if not 0 < seconds <= MAX_SECONDS:
        raise UsageError(f"The duration {text!r} is out of range.", "Give 1s to 366d.")
    return seconds


def format_duration(seconds: float) -> str:
    """The two largest units: '45s', '3m 20s', '2d 4h'."""
    whole = max(0, round(seconds))
    for large, big, small, little in (
        (86400, "d", 3600, "h"),
        (3600, "h", 60, "m"),
        (60, "m", 1, "s"),
    ):
        if whole >= large:
            rest = whole % large // small
            return f"{whole // large}{big}" + (f" {rest}{little}" if rest else "")
    return f"{whole}s"
