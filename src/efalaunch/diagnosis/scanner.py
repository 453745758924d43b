"""Finds the few lines that matter in a large log, without running Python on the others."""

import io
import threading
from collections.abc import Iterator, Sequence
from itertools import chain, islice, takewhile

import hyperscan

from efalaunch.diagnosis.channels import Channels
from efalaunch.diagnosis.citation import Citation, cite
from efalaunch.diagnosis.origin import STAMP, last_message_start
from efalaunch.diagnosis.wrapped import continues

#: How much of an overlong line is read before and after a key.
_BEFORE, _AFTER = 2048, 4096
_NEWLINE, _COLON = b"\n:"

_MAX_KNOWN = 100_000


class Piece:
    """Part of a log. Lines are counted only when one is cited."""

    def __init__(self, name: str, data: bytes, first_line: int, after: bytes = b"") -> None:
        """`after` is the piece that follows, for messages that run on into it."""
        self.name, self.data, self.after = name, data, after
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

    @property
    def place(self) -> str:
        """`file:line`."""
        return f"{self._piece.name}:{self.line}"

    @classmethod
    def alone(cls, name: str, line: int, text: str) -> "Message":
        """A message that is not read from a piece."""
        return _split(Piece(name, b"", line), 0, text)[-1]

    def bytes_after(self, size: int) -> bytes:
        """The log from the start of this line on."""
        window = self._piece.data[self._offset : self._offset + size]
        return window + self._piece.after[: size - len(window)]

    def following(self, most: int, *, blank: bool = False) -> Iterator["Message"]:
        """The lines after this one. Some exports put a blank one after each."""
        piece = self._piece
        lines = io.BytesIO(self.bytes_after(min(_AFTER + 400 * most, 1 << 17)))
        # What a container runtime held in one record is now parted by carriage returns.
        own = lines.readline().decode(errors="replace").rstrip("\n").partition(self.text)[2]
        first = self.line
        texts = chain(
            ((first, part) for part in own.split("\r")[1:]),
            (
                (number, part)
                for number, line in enumerate(lines, first + 1)
                for part in line.decode(errors="replace").rstrip("\n").split("\r")
            ),
        )
        for number, text in islice((pair for pair in texts if blank or pair[1].strip()), most):
            yield Message(Piece(piece.name, b"", number), 0, text[:_AFTER])

    def continuation(self) -> str:
        """The next lines, as far as they could be the rest of this one, wrapped."""
        return "".join(takewhile(continues, (line.text for line in self.following(3, blank=True))))

    def preceding(self, most: int) -> str:
        """The lines before this one, as far as the piece holds them."""
        window = self._piece.data[max(0, self._offset - 400 * most) : self._offset]
        return "\n".join(window.decode(errors="replace").split("\n")[-most - 1 :])

    def cite(self, around: str = "") -> Citation:
        """`file:line: text`, safe to print, and shortened to keep `around` in view."""
        return cite(self.place, self.text, around)


class Repeats:
    """Knows the routine lines of a log that have been read once."""

    def __init__(self) -> None:
        self.channels = Channels()
        #: A key, who logged it, and what followed.
        self.known: set[tuple[int, bytes, bytes]] = set()
        #: Keys that have nothing more to tell.
        self.spent: frozenset[int] = frozenset()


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

        The first keys mark routine lines, and the very first is that of channels. The first
        `per_process` need reading once for each process and text after the key. The next
        `per_host`, and the very last key, need reading once for each host and message of NCCL.
        """
        self._per_process, self._routine = per_process, per_process + per_host
        self._last = len(literals) + len(patterns) - 1
        # Two databases compile ten times faster than one, which matters for a small log.
        self._literals, self._patterns = hyperscan.Database(), hyperscan.Database()
        self._literals.compile(
            [key.encode() for key in literals[1:]], list(range(1, len(literals))), literal=True
        )
        numbers = {p: n for n, group in enumerate(patterns, len(literals)) for p in group}
        self._patterns.compile([p.encode() for p in numbers], list(numbers.values()))
        self._lock = threading.Lock()

    def messages(self, piece: Piece, repeats: Repeats) -> Iterator[tuple[Message, list[int]]]:
        """Each message on a line that holds keys, with the keys of that line.

        A routine line is yielded once. Further channel lines are counted in `repeats`.
        """
        data, routine, known = piece.data, self._routine, repeats.known
        find, rfind = data.find, data.rfind
        hits = self.hits(data)
        hits += ((end, 0) for end in repeats.channels.unread(data))
        hits.sort()
        if len(known) > _MAX_KNOWN:
            known.clear()
        stop = 0
        for index, (end, key) in enumerate(hits):
            if end <= stop or key in repeats.spent:
                continue
            # Most of a large log's time goes here, so the usual path calls no Python function.
            if (
                (0 < key < routine or key == self._last)
                and (before := rfind(_NEWLINE, end - 512, end)) >= 0
                and (after := find(_NEWLINE, end, end + 128)) > 0
                and (stamp := rfind(b"] NCCL I", before, end)) > 0
                and (thread := rfind(_COLON, before, stamp)) > 0
            ):
                if key < self._per_process:
                    kind = (key, data[before + 1 : thread].rpartition(b" ")[2], data[end:after])
                else:
                    host = data[before + 1 : thread].rpartition(b":")[0].rpartition(b" ")[2]
                    kind = (key, host, data[stamp:after])
                if kind in known:
                    continue
                known.add(kind)
            start, stop = _extent(data, end, stop)
            found = _keys_until(hits, index, stop)
            for part in data[start:stop].decode(errors="replace").split("\r"):
                for message in _split(piece, start, part):
                    yield message, found

    def hits(self, data: bytes) -> list[tuple[int, int]]:
        """Where each key but the channels' ends, and its number."""
        hits: list[tuple[int, int]] = []

        def record(key: int, _start: int, end: int, _flags: int, _context: object) -> None:
            hits.append((end, key))

        with self._lock:
            self._literals.scan(data, match_event_handler=record)
            self._patterns.scan(data, match_event_handler=record)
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
