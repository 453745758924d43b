"""Finds the few lines that matter in a large log, without running Python on the others."""

import threading
from collections.abc import Iterator, Sequence

import hyperscan

from efalaunch.diagnosis.citation import Citation, cite
from efalaunch.diagnosis.origin import STAMP, last_message_start

#: How much of an overlong line is read before and after a key.
_BEFORE, _AFTER = 2048, 4096
_NEWLINE, _BRACKET = b"\n["

_MAX_SPELLINGS = 30_000


class Piece:
    """Part of a log. Lines are counted only when one is cited."""

    def __init__(self, name: str, data: bytes, first_line: int) -> None:
        self.name, self.data = name, data
        self._offset, self._line = 0, first_line

    def line_at(self, offset: int) -> int:
        """The number of the line at an offset. Offsets must not decrease."""
        self._line += self.data.count(b"\n", self._offset, offset)
        self._offset = max(self._offset, offset)
        return self._line


class Message:
    """One line, or one part of lines that ran together."""

    __slots__ = ("_offset", "_piece", "device", "glued", "pid", "text", "word")

    def __init__(self, piece: Piece, offset: int, text: str) -> None:
        self._piece, self._offset, self.text = piece, offset, text
        #: From NCCL's own prefix: the word that ends in the host name, the process and the GPU.
        self.word = self.pid = self.device = ""
        #: Whether it follows another message on its line, so that `word` may start with junk.
        self.glued = False

    @property
    def line(self) -> int:
        """Its line number."""
        return self._piece.line_at(self._offset)

    def cite(self, around: str = "") -> Citation:
        """`file:line: text`, safe to print, and shortened to keep `around` in view."""
        return cite(f"{self._piece.name}:{self.line}", self.text, around)


class Repeats:
    """Counts the routine lines of a log, beyond the first of each kind from each process."""

    def __init__(self) -> None:
        #: By key, `host:pid`, GPU and the text after the key. A list of one is a mutable count.
        self.counts: dict[tuple[int, bytes, int, bytes], list[int]] = {}
        #: The same counts by a line's exact start and end, which is quicker to look up.
        self.spellings: dict[bytes, list[int]] = {}

    def count(self, key: int, prefix: bytes, rest: bytes) -> bool:
        """Count a line if it is a repeat. `prefix` is as in `\\n3: host:pid:tid [0`."""
        if len(prefix) < 3 or prefix[-2] != _BRACKET or b"\r" in rest:
            return False
        who = prefix[1:].rpartition(b":")[0].rpartition(b" ")[2]
        kind = (key, who, prefix[-1], rest if key else rest.translate(None, b"0123456789"))
        count = self.counts.get(kind)
        if count is None:
            self.counts[kind] = [0]
            return False
        count[0] += 1
        if not key:
            if len(self.spellings) > _MAX_SPELLINGS:
                self.spellings.clear()
            self.spellings[prefix + rest] = count
        return True

    def said_before(self, key: int, prefix: bytes, message: bytes) -> bool:
        """Whether any process of this host has logged this message."""
        kind = (key, prefix.rsplit(b":", 2)[0].rpartition(b" ")[2], 0, message)
        known = kind in self.counts
        if not known and prefix[-2:-1] == b"[":
            self.counts[kind] = [0]
        return known


class Scanner:
    """Searches for many keys at once. Safe to share between threads."""

    def __init__(
        self,
        literals: Sequence[str],
        patterns: Sequence[Sequence[str]],
        per_process: int,
        per_host: int,
    ) -> None:
        """Keys are numbered in order, literals first; a later key is any of several patterns.

        The first keys mark routine lines. The first `per_process` need reading once for each
        process and text after the key (after key 0, digits make no difference). The next
        `per_host` need reading once for each host and message.
        """
        self._per_process, self._routine = per_process, per_process + per_host
        # Two databases compile ten times faster than one, which matters for a small log.
        self._literals, self._patterns = hyperscan.Database(), hyperscan.Database()
        self._literals.compile(
            [key.encode() for key in literals], list(range(len(literals))), literal=True
        )
        numbers = {p: n for n, group in enumerate(patterns, len(literals)) for p in group}
        self._patterns.compile([p.encode() for p in numbers], list(numbers.values()))
        self._lock = threading.Lock()

    def messages(self, piece: Piece, repeats: Repeats) -> Iterator[tuple[Message, list[int]]]:
        """Each message on a line that holds keys, with the keys of that line.

        A routine line is yielded once, and after that only counted in `repeats`.
        """
        data, routine = piece.data, self._routine
        find, rfind, spelt = data.find, data.rfind, repeats.spellings.get
        hits = self._hits(data)
        stop = 0
        for index, (end, key) in enumerate(hits):
            if end <= stop:
                continue
            # Most of a large log's time goes here, so the usual path calls no Python function.
            if (
                key < routine
                and (before := rfind(_NEWLINE, end - 512, end)) >= 0
                and (after := find(_NEWLINE, end, end + 128)) > 0
                and (stamp := rfind(b"] NCCL I", before, end)) > 0
            ):
                prefix, rest = data[before:stamp], data[end:after]
                if not key and (count := spelt(prefix + rest)):
                    count[0] += 1
                    continue
                if key >= self._per_process:
                    if repeats.said_before(key, prefix, data[stamp:after]):
                        continue
                elif repeats.count(key, prefix, rest):
                    continue
            start, stop = _extent(data, end, stop)
            found = _keys_until(hits, index, stop)
            for part in data[start:stop].decode(errors="replace").split("\r"):
                for message in _split(piece, start, part):
                    yield message, found

    def _hits(self, data: bytes) -> list[tuple[int, int]]:
        """Where each key ends, and its number, in order."""
        hits: list[tuple[int, int]] = []

        def record(key: int, _start: int, end: int, _flags: int, _context: object) -> None:
            hits.append((end, key))

        with self._lock:
            self._literals.scan(data, match_event_handler=record)
            self._patterns.scan(data, match_event_handler=record)
        hits.sort()
        return hits


def _keys_until(hits: list[tuple[int, int]], index: int, stop: int) -> list[int]:
    found = []
    while index < len(hits) and hits[index][0] <= stop:
        if hits[index][1] not in found:
            found.append(hits[index][1])
        index += 1
    return found


def _extent(data: bytes, end: int, read_to: int) -> tuple[int, int]:
    """The line round a key that ends here, or as much of an overlong line as is read at once."""
    floor = end - _BEFORE if end > _BEFORE else 0
    start = data.rfind(_NEWLINE, floor, end) + 1
    if start < max(floor, read_to):
        start = last_message_start(data, floor, end) or max(floor, min(read_to, end - 256))
    stop = data.find(_NEWLINE, end, end + _AFTER)
    if stop < 0:
        stop = min(len(data), end + _AFTER)
        if stop < len(data):
            stop = last_message_start(data, end, stop) or stop
    return start, stop


def _split(piece: Piece, offset: int, text: str) -> list[Message]:
    """Separate messages that several processes wrote onto one line."""
    messages = [Message(piece, offset, text)]
    begun = 0
    for stamp in STAMP.finditer(text):
        colon = stamp.start()
        word = text.rfind(" ", 0, colon) + 1
        message = messages[-1]
        if message.pid:
            # The last word stays in both, since nothing marks where a host name begins.
            message.text = text[begun:colon]
            begun = word
            message = Message(piece, offset, text[word:])
            message.glued = True
            messages.append(message)
        message.word = text[word:colon]
        message.pid, message.device = stamp.groups()
    return messages
