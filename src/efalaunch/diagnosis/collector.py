"""Runs logs through the scanner and hands each message to whatever reads its keys."""

import re
from collections.abc import Callable, Iterator
from functools import cache
from itertools import chain, pairwise

from efalaunch.diagnosis.citation import safe
from efalaunch.diagnosis.exceptions import LINE_KEYS, TRACEBACK_KEY, Raised, Tracebacks
from efalaunch.diagnosis.facts import (
    ASSIGNMENT_PATTERN,
    FACTS,
    HOST_KEYS,
    PROCESS_KEYS,
    Fact,
    read_assignments,
)
from efalaunch.diagnosis.hang import ras, watchdog
from efalaunch.diagnosis.observations import MAX_VALUES, UNNAMED, Death, Observations, Sightings
from efalaunch.diagnosis.origin import REPEATED
from efalaunch.diagnosis.scanner import Message, Piece, Repeats, Scanner
from efalaunch.diagnosis.signatures import Signature, signatures
from efalaunch.diagnosis.source import LogFile
from efalaunch.diagnosis.tables import ROW_PATTERNS, TableReader
from efalaunch.diagnosis.wrapped import joined_lines

Reader = Callable[[Observations, Message], None]
#: A key's literal, what reads its facts, and the numbers of its signatures.
Route = tuple[str, list[Reader], list[int]]

_TABLE_LINES = {
    "Collective test starting": TableReader.on_start,
    "nThread ": TableReader.on_options,
    " Pid ": TableReader.on_rank,
    "algbw": TableReader.on_header,
    "Out of bounds values": TableReader.on_out_of_bounds,
    "Avg bus bandwidth": TableReader.on_average,
}
#: These lines hint at the size of a host's job, which adds nothing once NCCL has stated it.
_SIZE_HINTS = frozenset(map(PROCESS_KEYS.index, ("Init START", "threadThresholds")))
_VAGUE = ("unexplained", "ending")
#: How much of the end of each log is searched for wrapped messages, and how much of all logs.
_WRAPPED_TAIL, _WRAPPED_BYTES = 256 << 10, 4 << 20
_JUST_STARTED = re.compile("Init COMPLETE|Launch mode|Init timings|Connected all (rings|trees)")
_LAST_LINES = 200
_MANY_STEPS = 10
_PROGRESS = re.compile(
    rb"(?i)\b(?:loss|step|iter(?:ation)?|epoch)\b['\":= \[]{1,6}\d|it/s|s/it|MLLOG|HTTP/1.1. 200"
    rb"|busbw|throughput|Out of bounds values|Avg bus bandwidth"
)


def _fact_reader(fact: Fact) -> Reader:
    # Compiled on first use: a small log needs few of the patterns.
    compiled = cache(lambda: re.compile(fact.pattern))

    def read(seen: Observations, message: Message) -> None:
        if match := compiled().search(message.text):
            fact.handler(seen, message, match)

    return read


def _table_reader(method: Callable[[TableReader, Message], None]) -> Reader:
    return lambda seen, message: method(seen.tables, message)


_HANG_LINES: dict[str, Reader] = {
    **dict.fromkeys(watchdog.KEYS, lambda seen, message: seen.watchdog.read(message)),
    **dict.fromkeys(watchdog.NAMING_KEYS, lambda seen, message: seen.watchdog.read_named(message)),
    **dict.fromkeys(ras.KEYS, lambda seen, message: seen.ras.read(message)),
}


def key_strings() -> list[str]:
    """Every literal that the reader searches for."""
    keys = [*(fact.key for fact in FACTS), *_TABLE_LINES, *(row.key for row in signatures())]
    keys += (*_HANG_LINES, TRACEBACK_KEY, *LINE_KEYS)
    return list(dict.fromkeys([*PROCESS_KEYS, *HOST_KEYS, *keys]))


@cache
def _compiled() -> tuple[Scanner, list[Route]]:
    """The scanner, and the route of each of its keys."""
    routes: dict[str, tuple[list[Reader], list[int]]] = {key: ([], []) for key in key_strings()}
    for fact in FACTS:
        routes[fact.key][0].append(_fact_reader(fact))
    for key, method in _TABLE_LINES.items():
        routes[key][0].append(_table_reader(method))
    for key, reader in _HANG_LINES.items():
        routes[key][0].append(reader)
    for index, signature in enumerate(signatures()):
        routes[signature.key][1].append(index)
    table = [(key, readers, rows) for key, (readers, rows) in routes.items()]
    table += [("", [_table_reader(TableReader.on_row)], []), ("", [read_assignments], [])]
    return Scanner(
        list(routes), [ROW_PATTERNS, [ASSIGNMENT_PATTERN]], len(PROCESS_KEYS), len(HOST_KEYS)
    ), table


def keys_in(data: bytes) -> list[tuple[int, int]]:
    """Where each key but the channels' ends, and its number."""
    return _compiled()[0].hits(data)


@cache
def signatures_by_key() -> dict[int, list[Signature]]:
    """For the keys that have any."""
    routes, table = _compiled()[1], signatures()
    return {key: [table[row] for row in rows] for key, (_, _, rows) in enumerate(routes) if rows}


class Collector:
    """Reads any number of logs into one set of observations."""

    def __init__(self, only_host: str | None = None, *, whole_job: bool = False) -> None:
        """With `whole_job`, the ends of the logs are searched for progress and wrapped messages."""
        self.seen = Observations(only_host)
        self._tracebacks = Tracebacks()
        self._wrapped_bytes_left = _WRAPPED_BYTES * whole_job
        self._whole_job = whole_job
        #: The last line of the file being read that held an error of any kind.
        self._last_trouble = 0

    def read(self, log: LogFile, blocks: Iterator[bytes] | None = None, host: str = "") -> None:
        """Add one log. `host` wrote the lines in it that name none."""
        scanner, routes = _compiled()
        seen, line, piece = self.seen, 1, None
        seen.file_number, seen.file_name, seen.file_host = seen.file_number + 1, log.name, host
        self._last_trouble = 0
        repeats, only = Repeats(), seen.hosts.get(seen.only_host) if seen.only_host else None
        for data, after in pairwise(chain(log.pieces(blocks), [b""])):
            if piece:
                line = piece.line_at(len(piece.data))
            piece = Piece(log.name, data, line, after)
            if not seen.saw_nccl or not seen.info_on:
                seen.info_on |= (info := b"NCCL INFO" in data)
                seen.saw_nccl |= info or b"NCCL WARN" in data
            for message, keys in scanner.messages(piece, repeats):
                self._dispatch(message, [routes[key] for key in keys])
                if only and only.nodes:
                    repeats.spent = _SIZE_HINTS
            if repeats.channels.full:
                self._count_channels(repeats)
            if len(after) < _WRAPPED_TAIL and self._wrapped_bytes_left > 0:
                self._read_wrapped(Piece(log.name, data, line))
        self._count_channels(repeats)
        if piece and self._whole_job:
            self._read_last_frames(piece)
            self._note_ending(piece)
        for reader in (seen.tables, seen.ras, self._tracebacks):
            reader.end_file()

    def _dispatch(self, message: Message, routes: list[Route]) -> None:
        rows: list[int] = []
        readers: list[Reader] = []
        for literal, own, candidates in routes:
            if literal in message.text:
                rows += candidates
                readers += [reader for reader in own if reader not in readers] if readers else own
        for reader in readers:
            reader(self.seen, message)
        if rows:
            self._record(message, [row for row in rows if signatures()[row].matches(message.text)])
        if TRACEBACK_KEY in message.text:
            self._raised(self._tracebacks.from_heading(message), message)
        elif "Error: " in message.text or "Exception: " in message.text:
            self._raised(self._tracebacks.from_last_line(message), message)

    def _count_channels(self, repeats: Repeats) -> None:
        """Channels are the only routine lines whose number matters."""
        for repeat in repeats.channels.take_repeats():
            process = self.seen.process_named(repeat.word, repeat.pid)
            process.net_channels += repeat.times
            process.gdr_channels += repeat.times * repeat.gdr

    def _record(self, message: Message, matched: list[int]) -> None:
        if not matched:
            return
        table, seen = signatures(), self.seen
        specific = [index for index in matched if table[index].cause.stage not in _VAGUE]
        # A line counts once for each cause, by its gravest wording and then the table's first.
        ranked = sorted(specific or matched, key=lambda i: (table[i].severity != "error", i))
        repeated = REPEATED.search(message.text)
        author, times = seen.author(message), int(repeated[1]) if repeated else 1
        order = seen.order_of(message)
        for index in {table[index].cause.id: index for index in reversed(ranked)}.values():
            row = table[index]
            if row.severity == "error":
                self._last_trouble = max(self._last_trouble, message.line)
            if index not in seen.sightings:
                seen.sightings[index] = Sightings(row)
            parts = _captured(row, message)
            if row.global_rank and parts:
                seen.place_rank(int(parts["rank"]), parts["host"])
            who = parts.get("host") or (UNNAMED if row.nameless else author)
            detail = row.detail.format(**parts) if parts or not row.capture else ""
            seen.sightings[index].add(who, order, times, message, detail)
            if parts.get("time"):
                seen.sightings[index].date(who, parts["time"], detail)

    def _raised(self, raised: Raised | None, heading: Message) -> None:
        """Keep an exception, unless a signature says more about it."""
        if raised is None:
            return
        seen, message = self.seen, raised.message
        self._last_trouble = max(self._last_trouble, message.line)
        known = (signatures()[row] for row in _matching(message.text))
        if any(row.severity == "error" and row.cause.stage != "ending" for row in known):
            return
        who = seen.author(heading)
        key = (who if raised.rank is None else raised.rank, raised.name)
        if key not in seen.deaths and len(seen.deaths) >= MAX_VALUES:
            return
        if key not in seen.deaths or seen.deaths[key].outrun:
            order, line = seen.order_of(message), message.cite(raised.name)
            outrun = not raised.uncaught and _progress_in(heading.bytes_after(16384)) >= _MANY_STEPS
            seen.deaths[key] = Death(
                who, raised.rank, raised.name, raised.text, raised.frame, order, line, False, outrun
            )
        seen.deaths[key].count += 1
        seen.deaths[key].uncaught |= raised.uncaught

    def _read_wrapped(self, piece: Piece) -> None:
        """Record the signatures that two lines match together, and neither does alone."""
        start = piece.data.rfind(b"\n", 0, max(0, len(piece.data) - _WRAPPED_TAIL)) + 1
        tail = piece.data[start:][-2 * _WRAPPED_TAIL :]
        self._wrapped_bytes_left -= len(tail)
        lines, first = tail.decode(errors="replace").split("\n"), piece.line_at(start)
        done = -1
        for index, text in joined_lines(lines):
            if index == done or not (rows := _matching(text)):
                continue
            apart = {*_matching(lines[index]), *_matching(lines[index + 1])}
            if new := [row for row in rows if row not in apart]:
                done = index
                self._record(Message.alone(piece.name, first + index, text), new)

    def _read_last_frames(self, piece: Piece) -> None:
        if b'  File "' not in piece.data[-8192:]:
            return
        lines = piece.data[-65536:].decode(errors="replace").split("\n")[-_LAST_LINES:]
        first = piece.line_at(len(piece.data)) - len(lines) + 1
        tail = [
            Message.alone(piece.name, number, text[:2000])
            for number, text in enumerate(lines, first)
            if text.strip()
        ]
        if raised := self._tracebacks.from_frames(tail):
            self._raised(raised, raised.message)

    def _note_ending(self, piece: Piece) -> None:
        seen, data = self.seen, piece.data.rstrip()
        start = data.rfind(b"\n") + 1
        last = data[start:][-400:].decode(errors="replace")
        # A run's own NCCL logs hold nothing else, so that is where they always end.
        if _JUST_STARTED.search(last) and not piece.name.endswith(".nccl.log"):
            seen.ends_at_init = Message(piece, start, last).cite()
        if self._last_trouble:
            calm = min(piece.line_at(start) - self._last_trouble, _LAST_LINES)
            tail = data[-65536:].split(b"\n")[-calm:] if calm > 0 else []
            if _progress_in(b"\n".join(tail)) >= 2:
                seen.went_on.add(seen.file_number)


def _progress_in(data: bytes) -> int:
    """How many lines show a job at work."""
    return sum(_PROGRESS.search(line[-2000:]) is not None for line in data.split(b"\n"))


def _matching(text: str) -> list[int]:
    """The numbers of the signatures that a text matches."""
    _, routes = _compiled()
    keys = {key for _, key in keys_in(text.encode(errors="replace"))}
    return [row for key in keys for row in routes[key][2] if signatures()[row].matches(text)]


def _captured(row: Signature, message: Message) -> dict[str, str]:
    if not row.capture:
        return {}
    more = (line.text for line in message.following(row.reach)) if row.reach else ()
    text = message.text
    if text.count("(") > text.count(")"):
        text = f"{text} {message.continuation().strip()}"
    text = message.preceding(row.back) + text if row.back else text
    match = re.search(row.capture, safe("\n".join([text, *more])), re.DOTALL)
    return match.groupdict("") if match else {}
