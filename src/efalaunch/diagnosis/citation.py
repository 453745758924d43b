"""A line of evidence: where it stands, and its text, safe to print."""

from efalaunch.util.secrets import redact
from efalaunch.util.text import printable

_MAX_QUOTE = 600


class Citation(str):
    """Reads as `place: text`, and keeps both parts."""

    __slots__ = ("place", "text")

    #: `file:line`, or the file alone where it has no lines.
    place: str
    text: str


def safe(text: str) -> str:
    """The text without secrets or anything that could steer a terminal."""
    return redact(printable(text))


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
