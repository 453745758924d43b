"""A line of evidence: where it stands, and its text, safe to print."""

from collections.abc import Iterator, Mapping
from itertools import count

from efalaunch.util.secrets import redact, redact_bytes
from efalaunch.util.text import printable

_MAX_QUOTE = 600
_calls = count()


class Citation(str):
    """Reads as `place: text`, and keeps both parts."""

    __slots__ = ("place", "text")

    #: `file:line`, or the file alone where it has no lines.
    place: str
    text: str


def safe(text: str) -> str:
    """The text without secrets or anything that could steer a terminal."""
    text = text if text.isascii() and text.isprintable() else printable(text)
    # The two agree. The second is far quicker, but takes as long to set up as this many calls.
    return redact(text) if next(_calls) < 1000 else redact_bytes(text.encode()).decode()


def cite(place: str, text: str, around: str = "") -> Citation:
    """Quote a text, shortened to keep `around` in view."""
    # Shortening comes second, since it could part a secret from the name that gives it away.
    text = safe(text)
    if len(text) > _MAX_QUOTE:
        start = max(0, min(text.find(around) - 200, len(text) - _MAX_QUOTE))
        more = len(text) > start + _MAX_QUOTE
        text = "..." * bool(start) + text[start : start + _MAX_QUOTE] + "..." * more
    text = text.strip()
    citation = Citation(f"{place}: {text}")
    citation.place, citation.text = place, text
    return citation


class FirstLines(Mapping[str, Citation]):
    """Values, each with the line that first gave it. Few are quoted, so that is put off."""

    __slots__ = ("_lines",)

    def __init__(self) -> None:
        self._lines: dict[str, tuple[str, str]] = {}

    def add(self, value: str, place: str, text: str) -> None:
        """Keep a value's line."""
        self._lines[value] = (
            place,
            text if len(text) <= _MAX_QUOTE else cite("", text, value).text,
        )

    def __getitem__(self, value: str) -> Citation:
        return cite(*self._lines[value], value)

    def __contains__(self, value: object) -> bool:
        return value in self._lines

    def __iter__(self) -> Iterator[str]:
        return iter(self._lines)

    def __len__(self) -> int:
        return len(self._lines)
