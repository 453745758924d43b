"""Counts the lines of network channels, which can be a third of a log, without a Python loop."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, islice, repeat
from operator import itemgetter
from typing import NamedTuple

CHANNEL_KEY = " via NET/"
MAX_KINDS = 50_000

_KEY = CHANNEL_KEY.encode()
_WRITER = re.compile(rb"(?<![^ \n])([^ \n]{1,200}):(\d{1,10}):\d{1,10}(?: \[-?\d{1,10})?\Z")
_ROUTE = re.compile(rb"[A-Za-z][\w ]{0,39}/[\d()]{1,20}(?:/[A-Za-z()]{1,20}){0,3} *")
_DIGITS = b"0123456789"
_first, _middle, _last = itemgetter(0), itemgetter(1), itemgetter(2)

#: The newline before a line, unless another channel ran into it; the line up to the number of its
#: GPU; and what follows the key.
Spelling = tuple[bytes, bytes, bytes]


class Repeat(NamedTuple):
    """Channel lines of one process that are like one that was read in full."""

    word: str
    pid: str
    gdr: bool
    times: int


class Channels:
    """Picks out the channel lines that need reading, and counts the others."""

    def __init__(self) -> None:
        self._spellings: Counter[Spelling] = Counter()
        #: Each plain spelling's writer and route without digits, and the repeats of each of those.
        self._kind_of: dict[Spelling, tuple[bytes, bytes, bytes]] = {}
        self._repeats: dict[tuple[bytes, bytes, bytes], int] = {}
        #: Each host's routes with their digits, which name its devices.
        self._routes: set[tuple[bytes, bytes]] = set()
        #: Lines start with the time, so it pays to cut them down to their writer.
        self._prefixes_vary = False

    def unread(self, data: bytes) -> list[int]:
        """Where the key ends on each line that is the first of its kind, or is not plain."""
        chunks = data.split(_KEY)
        if len(chunks) == 1:
            return []
        cut = list(map(bytes.rpartition, chunks, repeat(b"\n")))
        starts = map(_first, map(bytes.rpartition, map(_last, cut), repeat(b"] NCCL INFO ")))
        if self._prefixes_vary:
            starts = map(_first, map(bytes.rpartition, starts, repeat(b" [")))
            starts = map(_last, map(bytes.rpartition, starts, repeat(b" ")))
        routes = map(_first, map(bytes.partition, islice(chunks, 1, None), repeat(b"\n")))
        spellings = list(zip(map(_middle, cut), starts, routes, strict=False))
        known = len(self._spellings)
        self._spellings.update(spellings)
        new = list(islice(reversed(self._spellings), len(self._spellings) - known))
        first, odd = set(), set()
        for spelling in reversed(new):
            newline, start, route = spelling
            writer = newline and _WRITER.search(start, max(0, len(start) - 240))
            if not (writer and _ROUTE.fullmatch(route)) or len(start) > 1000:
                odd.add(spelling)
                del self._spellings[spelling]
                continue
            kind = self._kind_of[spelling] = (writer[1], writer[2], route.translate(None, _DIGITS))
            if kind not in self._repeats or (writer[1], route) not in self._routes:
                self._repeats[kind] = self._repeats.get(kind, 0) - 1
                self._routes.add((writer[1], route))
                first.add(spelling)
        self._prefixes_vary |= len(new) - len(first) - len(odd) > 0.9 * len(spellings)
        if len(self._spellings) > MAX_KINDS:
            self._fold()
        return list(_ends(chunks, spellings, first, odd)) if first or odd else []

    @property
    def full(self) -> bool:
        """Whether it is time to take the repeats, so that memory stays bounded."""
        return max(len(self._repeats), len(self._routes)) > MAX_KINDS

    def take_repeats(self) -> Iterator[Repeat]:
        """The lines that were only counted, which are then forgotten."""
        self._fold()
        repeats, self._repeats = self._repeats, {}
        self._routes.clear()
        for (word, pid, route), times in repeats.items():
            if times:
                yield Repeat(
                    word.decode(errors="replace"), pid.decode(), b"/GDRDMA" in route, times
                )

    def _fold(self) -> None:
        for spelling, times in self._spellings.items():
            self._repeats[self._kind_of[spelling]] += times
        self._spellings.clear()
        self._kind_of.clear()


def _ends(
    chunks: list[bytes], spellings: list[Spelling], first: set[Spelling], odd: set[Spelling]
) -> Iterator[int]:
    offsets = accumulate(map(len, chunks))
    for number, (spelling, offset) in enumerate(zip(spellings, offsets, strict=False), 1):
        if spelling in first or spelling in odd:
            first.discard(spelling)
            yield offset + number * len(_KEY)
