"""Reading the text that people give us, and showing text that we do not trust."""

import codecs
import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from efalaunch.errors import UsageError
from efalaunch.util.paths import expand_path

MAX_TEXT_FILE_BYTES = 8 << 20

_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)?|[@-_])")
_CONTROLS = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "cp1252"),
    *("utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
)


def printable(text: str) -> str:
    """Drop whatever could steer a terminal or is illegal in XML. Tabs and newlines stay."""
    return _CONTROLS.sub("", _ESCAPES.sub("", text))


def encoding_of(head: bytes) -> str:
    """The codec for a file that starts with these bytes."""
    import chardet

    found = chardet.detect(
        head, max_bytes=len(head) or 1, include_encodings=_ENCODINGS, compat_names=False
    )["encoding"]
    # More than ASCII may follow a head that has nothing else.
    return "utf-8" if found is None or found == "ascii" else found


def read_bytes(path: Path, what: str, limit: int = MAX_TEXT_FILE_BYTES) -> bytes:
    """A file of at most `limit` bytes. `what` names it in an error."""
    try:
        with expand_path(path).open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise UsageError(
            f"Cannot read the {what} {path}: {error.strerror}.", "Check the path."
        ) from None
    if len(data) > limit:
        raise UsageError(
            f"The {what} {path} is over the limit of {limit:,} bytes.",
            "Check that it is the right file.",
        )
    return data


def read_text(path: Path, what: str, limit: int = MAX_TEXT_FILE_BYTES) -> str:
    """A small file as clean text with LF line ends, however it was saved. `what` names it."""
    # A line in cp1252 may have been added to a file that began as UTF-8 with a mark.
    data = read_bytes(path, what, limit).removeprefix(codecs.BOM_UTF8)
    text = data.decode(encoding_of(data), errors="replace")
    if "\x00" in text:
        raise UsageError(f"The {what} {path} is not text.", "Check that it is the right file.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


@lru_cache(maxsize=4096)
def natural_key(name: str) -> tuple[tuple[int, str], ...]:
    """A sort key that puts node-2 before node-10."""
    parts = re.split(r"(\d{1,18})", name)
    return tuple((int(part), "") if part.isdecimal() else (-1, part) for part in parts)


def name_list(names: Iterable[str], most: int = 4) -> str:
    """'a, b and 3 more', for a sentence about any number of nodes."""
    items = list(names)
    if len(items) > most:
        items = [*items[: most - 1], f"{len(items) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def plural(count: int, noun: str) -> str:
    """'1 node', '2 nodes'."""
    return f"{count:,} {noun}" + ("" if count == 1 else "s")
