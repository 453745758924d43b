"""Reading the text that people give us, and showing text that we do not trust."""

import codecs
import re
from collections.abc import Iterable
from pathlib import Path

from efalaunch.errors import UsageError
from efalaunch.util.paths import expand_path

MAX_TEXT_FILE_BYTES = 8 << 20

_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)?|[@-_])")
_CONTROLS = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def printable(text: str) -> str:
    """Drop whatever could steer a terminal or is illegal in XML. Tabs and newlines stay."""
    return _CONTROLS.sub("", _ESCAPES.sub("", text))


def encoding_of(head: bytes) -> str:
    """The codec for a file that starts with these bytes."""
    for mark, codec in _BYTE_ORDER_MARKS:
        if head.startswith(mark):
            return codec
    sample = head[:4096]
    even, odd = sample[0::2].count(0), sample[1::2].count(0)
    if max(even, odd) > len(sample) * 0.35 and min(even, odd) <= len(sample) * 0.02:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def read_text(path: Path, what: str, limit: int = MAX_TEXT_FILE_BYTES) -> str:
    """A small file as clean text with LF line ends, however it was saved. `what` names it."""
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
    codec = encoding_of(data)
    try:
        text = data.decode(codec)
    except UnicodeDecodeError:
        text = data.decode("cp1252" if codec == "utf-8" else codec, errors="replace")
    if "\x00" in text:
        raise UsageError(f"The {what} {path} is not text.", "Check that it is the right file.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def natural_key(name: str) -> list[tuple[int, str]]:
    """A sort key that puts node-2 before node-10."""
    return [(int(p), "") if p.isdecimal() else (-1, p) for p in re.split(r"(\d{1,18})", name)]


def name_list(names: Iterable[str], most: int = 4) -> str:
    """'a, b and 3 more', for a sentence about any number of nodes."""
    items = list(names)
    if len(items) > most:
        items = [*items[: most - 1], f"{len(items) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def plural(count: int, noun: str) -> str:
    """'1 node', '2 nodes'."""
    return f"{count:,} {noun}" + ("" if count == 1 else "s")
