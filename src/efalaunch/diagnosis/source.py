"""Turns log files, however they were saved, into bounded pieces of plain UTF-8."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from efalaunch.diagnosis.origin import last_message_start
from efalaunch.errors import UsageError
from efalaunch.util.text import encoding_of, natural_key, printable

STDIN = Path("-")
PIECE_BYTES = 1 << 20
#: A compressed log may expand by any ratio up to this size, and by MAX_EXPANSION beyond it.
FREE_EXPANSION_BYTES = 32 << 20
MAX_EXPANSION = 200

_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ\x00": lzma.open,
}
_BINARY_MAGIC = (b"\x7fELF", b"\x89PNG", b"%PDF-", b"\xff\xd8\xff", b"PK\x03\x04", b"(\xb5/\xfd")
_CONTROLS = bytes([*range(1, 7), *range(14, 27), *range(28, 32), 127])
#: Scripts, documents and our own reports quote error messages without being logs.
_NOT_LOGS = re.compile(r"\.(py|sh|md|html|xml|toml|ya?ml|sbatch|c|cc|cu|h)$|^(report|run)\.json$")
_ESCAPES = re.compile(rb"\x1b(?:\[[0-?]{0,40}[ -/]?[@-~]|\][^\x07\x1b\n]{0,400}\x07|\(B)")
#: Forums curl quotes and lengthen minus signs.
_TYPED = {
    fancy.encode(): plain
    for plain, forms in ((b"'", "\u2018\u2019"), (b'"', "\u201c\u201d"), (b"-", "\u2013\u2212"))
    for fancy in forms
}
_TYPOGRAPHY = re.compile(b"|".join(_TYPED))
_JSON_LINE = re.compile(rb'\n\{ ?"[^\n]*')
#: A record's text in `aws logs get-log-events`, whose other lines are blanked; and the rows of the
#: console's CSV and of its table.
_EVENT = re.compile(rb'(?m)^ +"message": ("[^\n]*"),? *$')
_EVENT_REST = re.compile(
    rb'(?m)^ +(?:[{}],?|"(?:timestamp|ingestionTime|logStreamName|eventId)": [^\n]*)$'
)
_CSV_ROW = re.compile(rb'(?m)^\d{13},(?:"([^\n]*)"|([^"\n][^\n]*))$')
_TABLE_ROW = re.compile(rb"(?m)^\| \d{13} \| ([^\n]*)\|$")
_EXPORT = re.compile(rb'\n(?:(?:\| )?\d{13}(?:,| \|)| +"message": ")')
_QUOTED = {b"\\n": b"\r", b"\\t": b" ", b'\\"': b'"', b"\\'": b"'"}
_QUOTING = re.compile(b"|".join(map(re.escape, _QUOTED)))
_JSON_TEXT_KEYS = ("log", "message", "msg", "MESSAGE", "@message", "textPayload", "text", "line")


class NotTextError(UsageError):
    """The file is binary."""


def files_in(folder: Path) -> list[Path]:
    """The files under a folder that could be logs, in natural order."""
    found: list[Path] = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += (Path(parent, n) for n in names if n[0] != "." and not _NOT_LOGS.search(n))
    return sorted(filter(Path.is_file, found), key=lambda path: natural_key(str(path)))


class LogFile:
    """One log, read once from start to end."""

    def __init__(self, path: Path, name: str | None = None) -> None:
        self.path = path
        name = name or ("<stdin>" if path == STDIN else str(path))
        #: What evidence calls it.
        self.name = " ".join(printable(name).splitlines())
        #: Why a compressed log could not be read to its end, if so.
        self.damage: str | None = None

    def pieces(self, blocks: Iterator[bytes] | None = None) -> Iterator[bytes]:
        """Whole lines, about PIECE_BYTES at a time. Only a longer line is ever split.

        `blocks` are the file's, for a caller that has looked at the first of them.
        """
        return map(_plain, _whole_lines(self._text(blocks or self.blocks())))

    def blocks(self) -> Iterator[bytes]:
        """The file's bytes, unpacked."""
        if self.path == STDIN and sys.stdin is None:
            raise UsageError("Standard input is closed.", "Pipe a log in, or name a file.")
        try:
            with ExitStack() as stack:
                raw = (
                    sys.stdin.buffer
                    if self.path == STDIN
                    else stack.enter_context(self.path.open("rb"))
                )
                yield from self._blocks(raw)
        except OSError as error:
            raise UsageError(
                f"Cannot read the log {self.name}: {error.strerror or error}.", "Check the path."
            ) from None

    def _blocks(self, raw: Any) -> Iterator[bytes]:
        head = raw.read(PIECE_BYTES)
        for magic, decompressor in _DECOMPRESSORS.items():
            if head.startswith(magic):
                packed = _Rewound(head, raw)
                yield from self._unpack(decompressor(packed), packed)
                return
        while head:
            yield head
            head = raw.read(PIECE_BYTES) if len(head) == PIECE_BYTES else b""

    def _unpack(self, unpacked: Any, packed: "_Rewound") -> Iterator[bytes]:
        total, block = 0, bytearray()
        try:
            # read1 hands over what precedes any damage; read would drop it.
            while part := unpacked.read1(PIECE_BYTES):
                total += len(part)
                if total > max(FREE_EXPANSION_BYTES, packed.position * MAX_EXPANSION):
                    raise UsageError(
                        f"The log {self.name} expands to over {MAX_EXPANSION} times its size.",
                        "If it really is a log, unpack it into a pipe: "
                        "zcat FILE | efalaunch diagnose -",
                    )
                block += part
                if len(block) >= PIECE_BYTES:
                    yield bytes(block)
                    block.clear()
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            self.damage = str(error)
            if not total:
                raise UsageError(
                    f"The compressed log {self.name} is damaged: {error}.", "Copy it again."
                ) from None
        if block:
            yield bytes(block)

    def _text(self, blocks: Iterator[bytes]) -> Iterator[bytes]:
        """UTF-8 without NULs, which shared file systems leave in logs with several writers."""
        empty, checked, old_mac = True, False, False
        for block in _as_utf8(blocks):
            empty = False
            text = block.replace(b"\0", b"") if b"\0" in block else block
            if text and not checked:
                if _is_binary(text):
                    break
                checked, old_mac = True, b"\n" not in text and len(text) < PIECE_BYTES
            yield text.replace(b"\r", b"\n") if old_mac else text
        if not (empty or checked):
            raise NotTextError(
                f"The log {self.name} is a binary file, not text.",
                "Give a text log, plain or compressed with gzip, bzip2 or xz.",
            )


class _Rewound(io.RawIOBase):
    """A stream with its first bytes put back, since a pipe cannot seek."""

    def __init__(self, head: bytes, rest: Any) -> None:
        self._head, self._rest = io.BytesIO(head), rest
        self.position = 0

    def read(self, size: int = -1) -> bytes:
        data = self._head.read(size) or self._rest.read(size)
        self.position += len(data)
        return data


def codec_of(head: bytes) -> str:
    """The codec of wide text, and otherwise UTF-8, in which stray bytes do no harm."""
    # Wide text always has NULs, and looking for one is far quicker than detection.
    codec = encoding_of(head[:65536]) if b"\0" in head[:65536] else "utf-8"
    return codec if codec.startswith(("utf-16", "utf-32")) else "utf-8"


def _as_utf8(blocks: Iterator[bytes]) -> Iterator[bytes]:
    head = next(blocks, b"")
    codec = codec_of(head)
    if codec == "utf-8":
        if head := head.removeprefix(codecs.BOM_UTF8):
            yield head
        yield from blocks
        return
    decoder = codecs.getincrementaldecoder(codec)(errors="replace")
    yield decoder.decode(head).encode(errors="replace")
    for block in blocks:
        yield decoder.decode(block).encode(errors="replace")


def _is_binary(head: bytes) -> bool:
    sample = head[:8192]
    if sample.startswith(_BINARY_MAGIC):
        return True
    controls = len(sample) - len(sample.translate(None, _CONTROLS))
    return controls > len(sample) * 0.05 and b"NCCL " not in sample


def _whole_lines(blocks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for block in blocks:
        if cut := block.rfind(b"\n") + 1:
            yield rest + memoryview(block)[:cut]
            rest = block[cut:]
            continue
        rest += block
        if len(rest) > PIECE_BYTES:
            boundary = last_message_start(rest, len(rest) - 8192, len(rest))
            yield rest[:boundary]
            # With no boundary in sight, overlap, so that no key string is cut in two.
            rest = rest[-256:] if boundary is None else rest[boundary:]
    if rest:
        yield rest


def _plain(piece: bytes) -> bytes:
    """Undo what terminals, browsers and container runtimes do. Line numbers stay the same."""
    # Each test is for one byte, which costs almost nothing when it is absent.
    if b"{" in piece:
        piece = _JSON_LINE.sub(_unwrap_json, b"\n" + piece)[1:]
    if b"\x1b" in piece:
        piece = _ESCAPES.sub(b"", piece)
    if b"\r" in piece:
        piece = piece.replace(b"\r\n", b"\n")
    if _EXPORT.search(b"\n" + piece[:2048]):
        piece = _unexported(piece)
    if b"\\" in piece and piece.count(b"\\n") > 1:
        piece = b"\n".join(map(_unquoted, piece.split(b"\n")))
    if b"\t" in piece:
        piece = piece.replace(b"\t", b" ")
    if b"\xc2" in piece:
        piece = piece.replace(b"\xc2\xa0", b" ")
    if b"\xe2" in piece:
        piece = _TYPOGRAPHY.sub(lambda match: _TYPED[match[0]], piece)
    return piece


def _unexported(piece: bytes) -> bytes:
    piece = _CSV_ROW.sub(lambda row: row[2] or row[1].replace(b'""', b'"'), piece)
    piece = _TABLE_ROW.sub(lambda row: row[1].rstrip(), piece)
    if b'"timestamp": ' not in piece:
        return piece
    return _EVENT.sub(
        lambda event: _JSON_LINE.sub(_unwrap_json, b'\n{"log":%s}' % event[1])[1:],
        _EVENT_REST.sub(b"", piece),
    )


def _unquoted(line: bytes) -> bytes:
    """Ansible, SageMaker and Python's exceptions quote a whole log as one string."""
    if line.count(b"\\n") < 2:
        return line
    return _QUOTING.sub(lambda match: _QUOTED[match[0]], line)


def _unwrap_json(match: re.Match[bytes]) -> bytes:
    try:
        record = json.loads(match[0].decode(errors="replace"), strict=False)
    except (ValueError, RecursionError):
        return match[0]
    for key in _JSON_TEXT_KEYS:
        if isinstance(text := record.get(key), str):
            return b"\n" + text.rstrip("\r\n").replace("\n", "\r").encode(errors="replace")
    return match[0]
