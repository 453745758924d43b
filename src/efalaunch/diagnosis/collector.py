"""Runs logs through the scanner and hands each message to whatever reads its keys."""

import re
from collections.abc import Callable
from functools import cache

from efalaunch.diagnosis.facts import (
    ASSIGNMENT_PATTERN,
    FACTS,
    HOST_KEYS,
    PROCESS_KEYS,
    Fact,
    read_assignments,
)
from efalaunch.diagnosis.observations import Observations, Sightings
from efalaunch.diagnosis.scanner import Message, Piece, Repeats, Scanner
from efalaunch.diagnosis.signatures import signatures
from efalaunch.diagnosis.source import LogFile
from efalaunch.diagnosis.tables import ROW_PATTERNS, TableReader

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
_REPEATED = re.compile(r"\[repeated (\d{1,6})x across cluster\]")


def _fact_reader(fact: Fact) -> Reader:
    # Compiled on first use: a small log needs few of the patterns.
    compiled = cache(lambda: re.compile(fact.pattern))

    def read(seen: Observations, message: Message) -> None:
        if match := compiled().search(message.text):
            fact.handler(seen, message, match)

    return read


def _table_reader(method: Callable[[TableReader, Message], None]) -> Reader:
    return lambda seen, message: method(seen.tables, message)


def key_strings() -> list[str]:
    """Every literal that the reader searches for."""
    keys = [*(fact.key for fact in FACTS), *_TABLE_LINES, *(row.key for row in signatures())]
    return list(dict.fromkeys([*PROCESS_KEYS, *HOST_KEYS, *keys]))


@cache
def _compiled() -> tuple[Scanner, list[Route]]:
    """The scanner, and the route of each of its keys."""
    routes: dict[str, tuple[list[Reader], list[int]]] = {key: ([], []) for key in key_strings()}
    for fact in FACTS:
        routes[fact.key][0].append(_fact_reader(fact))
    for key, method in _TABLE_LINES.items():
        routes[key][0].append(_table_reader(method))
    for index, signature in enumerate(signatures()):
        routes[signature.key][1].append(index)
    table = [(key, readers, rows) for key, (readers, rows) in routes.items()]
    table += [("", [_table_reader(TableReader.on_row)], []), ("", [read_assignments], [])]
    return Scanner(
        list(routes), [ROW_PATTERNS, [ASSIGNMENT_PATTERN]], len(PROCESS_KEYS), len(HOST_KEYS)
    ), table


class Collector:
    """Reads any number of logs into one set of observations."""

    def __init__(self, only_host: str | None = None) -> None:
        self.seen = Observations(only_host)
        self._order = 0

    def read(self, log: LogFile) -> None:
        """Add one log."""
        scanner, routes = _compiled()
        seen, line, piece = self.seen, 1, None
        repeats = Repeats()
        for data in log.pieces():
            if piece:
                line = piece.line_at(len(piece.data))
            piece = Piece(log.name, data, line)
            seen.saw_nccl = seen.saw_nccl or b"NCCL INFO" in data or b"NCCL WARN" in data
            for message, keys in scanner.messages(piece, repeats):
                self._dispatch(message, [routes[key] for key in keys])
            if repeats.channels.full:
                self._count_channels(repeats)
        self._count_channels(repeats)
        seen.tables.end_file()
        if piece:
            self._note_ending(piece)

    def _dispatch(self, message: Message, routes: list[Route]) -> None:
        rows: list[int] = []
        for literal, readers, candidates in routes:
            if literal in message.text:
                rows += candidates
                for reader in readers:
                    reader(self.seen, message)
        if rows:
            self._match(message, rows)

    def _count_channels(self, repeats: Repeats) -> None:
        """Channels are the only routine lines whose number matters."""
        for repeat in repeats.channels.take_repeats():
            process = self.seen.process_named(repeat.word, repeat.pid)
            process.net_channels += repeat.times
            process.gdr_channels += repeat.times * repeat.gdr

    def _match(self, message: Message, candidates: list[int]) -> None:
        table = signatures()
        matched = [index for index in candidates if table[index].matches(message.text)]
        if not matched:
            return
        explained = [index for index in matched if table[index].cause.stage != "unexplained"]
        # A line counts once for each cause, by its gravest wording and then the table's first.
        ranked = sorted(explained or matched, key=lambda i: (table[i].severity != "error", i))
        repeated = _REPEATED.search(message.text)
        who, times = self.seen.author(message), int(repeated[1]) if repeated else 1
        self._order += 1
        for index in {table[index].cause.id: index for index in reversed(ranked)}.values():
            if index not in self.seen.sightings:
                self.seen.sightings[index] = Sightings(table[index])
            self.seen.sightings[index].add(who, self._order, times, message)

    def _note_ending(self, piece: Piece) -> None:
        data = piece.data.rstrip()
        start = data.rfind(b"\n") + 1
        last = data[start:][-400:].decode(errors="replace")
        if re.search("Init COMPLETE|Launch mode|Init timings|Connected all (rings|trees)", last):
            self.seen.ends_at_init = Message(piece, start, last).cite()
