"""Reads the reports of NCCL's RAS subsystem, in text and in JSON."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from efalaunch.diagnosis.citation import cite
from efalaunch.diagnosis.hang.stall import sides
from efalaunch.diagnosis.scanner import Message

KEYS = (
    "Job summary", ") MISMATCH", ") INCOMPLETE", ") ERROR", "Communicator ranks have different",
    "have launched up to operation", "have not launched any operations", " managed by process ",
    "considered dead", "Missing communicator data from", " managing GPU", "Communicators...",
)  # fmt: skip
_MAX_READINGS, _MAX_LISTED = 64, 262_144

_HEADING = re.compile(r"#(\d{1,7})-\d+ \(([0-9a-f]{1,16})\) (MISMATCH|INCOMPLETE|ERROR)")
_DIFFERENT = re.compile(r"ranks have different (?:(\w{1,30}) operation counts|status)")
_MANY = re.compile(r"(\d{1,7}) ranks have (?:launched up to operation (\d{1,20})|not launched)")
_RANK = re.compile(
    r"Rank (-?\d{1,10}) (?:has launched up to operation (\d{1,20}) |(has not launched) "
    r"any operations |[^-]{0,100})"
    r"-- GPU .{1,40} managed by process (\d{1,10}) on node ([\w.:-]{1,80})"
)
_PROCESS = re.compile(r"Process (\d{1,10}) on node ([\w.:-]{1,80}) managing GPU")
_TOTALS = re.compile(r"\d +\d+ +(\d{1,7}) *$")
_GROUP = re.compile(r"(\d{1,7}) +\d+ +\d+ +[\d-]+ +(\d{1,7}) +\d+ +[A-Z,]+ +[A-Z,]+ *$")
_JSON_START = re.compile(r'^\{\s*"', re.MULTILINE)


class Process(NamedTuple):
    """Where a rank runs. RAS gives an address for a host."""

    host: str
    pid: int


@dataclass
class Level:
    """The ranks that have launched one number of operations. Text lists only the few."""

    count: int
    line: str
    ranks: dict[int, Process] = field(default_factory=dict)


@dataclass
class Communicator:
    """One that has something amiss."""

    line: str
    size: int = 0
    #: For each type of collective whose counts differ, the ranks at each count.
    levels: dict[str, dict[int, Level]] = field(default_factory=dict)
    missing: dict[int, Process] = field(default_factory=dict)
    #: Ranks that report an error, and whether some ranks are running while others are not.
    failed: dict[int, Process] = field(default_factory=dict)
    mixed_status: bool = False


@dataclass
class Reading:
    """One report."""

    time: str = ""
    nccl_version: str = ""
    gpus: int = 0
    communicators: dict[str, Communicator] = field(default_factory=dict)
    #: Processes that did not answer, each with its line, and those of them given up as dead.
    unresponsive: dict[Process, str] = field(default_factory=dict)
    dead: set[Process] = field(default_factory=set)
    #: Global ranks, from a communicator of the whole job.
    ranks: dict[Process, int] = field(default_factory=dict)


class RasReports:
    """Builds readings from the lines of logs, in order, and from JSON."""

    def __init__(self) -> None:
        self.readings: list[Reading] = []
        self._open: Reading | None = None
        self._sizes: dict[str, int] = {}
        self._communicator: Communicator | None = None
        self._section, self._operation = "", ""
        self._level: Level | None = None
        self._listed = 0

    def end_file(self) -> None:
        """No report continues into the next file."""
        self._open = None

    def _begin(self) -> Reading:
        self._open, self._communicator, self._sizes, self._section = Reading(), None, {}, ""
        self._listed = 0
        self.readings = [*self.readings[1 - _MAX_READINGS :], self._open]
        return self._open

    def read(self, message: Message) -> None:
        """Any line with one of KEYS."""
        text = message.text
        self._listed += 1
        if "Job summary" in text:
            self._summary(message)
        elif self._open and self._listed > _MAX_LISTED:
            return
        elif "Communicators..." in text:
            rows = (_GROUP.search(line.text) for line in message.following(100))
            self._sizes = {row[1]: int(row[2]) for row in reversed(list(filter(None, rows)))}
        elif match := _HEADING.search(text):
            self._heading(match, message)
        elif re.search(r"job process(?:es are| is) considered dead", text):
            self._open, self._section = self._open or self._begin(), "DEAD"
        elif re.search(r"Missing communicator data from \d+ job process", text):
            self._open, self._section = self._open or self._begin(), "INCOMPLETE"
        elif (match := _PROCESS.search(text)) and self._open and self._section:
            process = Process(match[2], int(match[1]))
            self._open.unresponsive.setdefault(process, message.cite())
            if self._section == "DEAD":
                self._open.dead.add(process)
        elif self._open and self._communicator:
            self._detail(self._open, self._communicator, message)

    def _summary(self, message: Message) -> None:
        lines = [line.text for line in message.following(40)]
        if not any("Processes" in line and "Nodes" in line for line in lines[:5]):
            return
        reading = self._begin()
        for heading, row in pairwise(lines):
            if heading.count("(total)") == 3 and (match := _TOTALS.search(row)):
                reading.gpus = int(match[1])
                break

    def _heading(self, match: re.Match[str], message: Message) -> None:
        reading, name = self._open or self._begin(), match[2].lstrip("0")
        known = reading.communicators.get(name)
        if known and known.levels and match[3] == "MISMATCH" and not reading.gpus:
            reading = self._begin()  # The same heading again: a second report, pasted in part.
        self._communicator = reading.communicators.setdefault(
            name, Communicator(message.cite(), self._sizes.get(match[1], 0))
        )
        self._section, self._operation, self._level = match[3], "", None

    def _detail(self, reading: Reading, communicator: Communicator, message: Message) -> None:
        if match := _DIFFERENT.search(message.text):
            self._operation, self._level = match[1] or "", None
            communicator.mixed_status |= not match[1]
        elif (match := _MANY.search(message.text)) and self._operation:
            self._level = Level(int(match[1]), message.cite())
            communicator.levels.setdefault(self._operation, {})[int(match[2] or 0)] = self._level
        elif match := _RANK.search(message.text):
            rank, process = int(match[1]), Process(match[5], int(match[4]))
            if self._section == "INCOMPLETE":
                communicator.missing[rank] = process
                reading.unresponsive.setdefault(process, message.cite())
            elif self._section == "ERROR":
                communicator.failed[rank] = process
            elif self._operation and (match[2] or match[3]):
                alone = Level(1, message.cite(), {rank: process})
                communicator.levels.setdefault(self._operation, {})[int(match[2] or 0)] = alone
            elif self._level:
                self._level.ranks[rank] = process
            # NCCL 2.27.3 can print garbage for a rank.
            if 0 <= rank < communicator.size == reading.gpus:
                reading.ranks[process] = rank

    def read_json(self, text: str, file: str) -> str:
        """Take the JSON reports out of a text. Returns the rest, with its lines where they were."""
        rest: list[str] = []
        done, line = 0, 1
        for start, end, document in _documents(text):
            line += text.count("\n", done, start)
            try:
                reading = _from_json(document, f"{file}:{line}")
            except (TypeError, KeyError, AttributeError, ValueError, OverflowError):
                line -= text.count("\n", done, start)
                continue
            self.readings = [*self.readings[1 - _MAX_READINGS :], reading]
            line += (lines := text.count("\n", start, end))
            rest += (text[done:start], "\n" * lines)
            done = end
        return "".join([*rest, text[done:]])


def has_json_report(head: bytes) -> bool:
    """Whether a file that starts so holds a report in JSON."""
    return b'"communicators"' in head and (b'"nccl_version"' in head or b'"missing_ranks' in head)


def _documents(text: str) -> Iterator[tuple[int, int, Any]]:
    at, failures = 0, 0
    while failures < 100 and (match := _JSON_START.search(text, at)):
        try:
            document, at = json.JSONDecoder().raw_decode(text, match.start())
        except (ValueError, RecursionError):
            at, failures = match.end(), failures + 1
            continue
        yield match.start(), at, document


def _process(rank: dict[str, Any]) -> Process:
    return Process(rank["host"][:80].strip(), int(rank["pid"]))


def _from_json(document: dict[str, Any], place: str) -> Reading:
    reading = Reading(str(document.get("timestamp", ""))[:40])
    reading.nccl_version = document.get("nccl_version", "")[:40]
    everyone: set[Process] = set()
    for entry in document["communicators"]:
        name = entry["hash"][:40].removeprefix("0x").lstrip("0")
        if name in reading.communicators:
            name += f" {entry.get('secondary_hash', '')[:40]}"
        one = reading.communicators[name] = _communicator(entry, name, place, reading)
        listed = {_process(rank): int(rank["rank"]) for rank in entry["ranks"]}
        listed |= {process: rank for rank, process in one.missing.items()}
        everyone |= listed.keys()
        if one.size > reading.gpus:
            reading.gpus, reading.ranks = one.size, listed
    if len(everyone) > reading.gpus:
        reading.gpus, reading.ranks = len(everyone), {}  # No communicator holds the whole job.
    reading.communicators = {
        name: one
        for name, one in reading.communicators.items()
        if one.levels or one.missing or one.failed
    }
    return reading


def _communicator(entry: dict[str, Any], name: str, place: str, reading: Reading) -> Communicator:
    one = Communicator(cite(place, f"communicator {name}"), int(entry["size"]))
    ranks = {int(rank["rank"]): rank for rank in entry["ranks"]}
    for operation in next(iter(ranks.values()))["collective_counts"] if ranks else ():
        counts = sides({n: int(rank["collective_counts"][operation]) for n, rank in ranks.items()})
        for count, numbers in counts if len(counts) > 1 else ():
            text = f"communicator {name}: {operation} count {count} on {len(numbers)} of its ranks"
            one.levels.setdefault(operation[:30], {})[count] = Level(
                len(numbers), cite(place, text), {n: _process(ranks[n]) for n in numbers}
            )
    for number, rank in ranks.items():
        status = rank.get("status", {})
        # 7 is ncclInProgress.
        if {status.get("init_state", 0), status.get("async_error", 0)} - {0, 7}:
            one.failed[number] = _process(rank)
    for rank in entry.get("missing_ranks", []):
        process, status = _process(rank), rank.get("status", {})
        # A process that answers but has left the communicator is listed too.
        if status.get("unresponsive") or status.get("considered_dead"):
            one.missing[int(rank["rank"])] = process
            text = f"communicator {name}: no answer from process {process.pid} on {process.host}"
            reading.unresponsive.setdefault(process, cite(place, text))
            if status.get("considered_dead"):
                reading.dead.add(process)
    return one
