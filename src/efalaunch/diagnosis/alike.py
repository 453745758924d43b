"""Reads a run's many NCCL logs, of which the healthy ones say the same few things.

A log's gist is every line that the reader would look at, less only the host's name and address,
and the numbers of processes, ranks and communicators. Where a log that was read in full held no
finding, another with the same gist holds none either, and proves the same.
"""

import re
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from efalaunch.diagnosis.channels import CHANNEL_KEY
from efalaunch.diagnosis.citation import cite
from efalaunch.diagnosis.collector import keys_in, signatures_by_key
from efalaunch.diagnosis.hosts import HostEvidence
from efalaunch.diagnosis.reader import Reading, read_log
from efalaunch.diagnosis.source import PIECE_BYTES, LogFile
from efalaunch.model.hardware import Hardware

_MOST_GISTS = 64
_LONGEST_LINE = 500
_NEWLINE = ord("\n")

_CHANNEL = re.compile(re.escape(CHANNEL_KEY.encode()))
_WRITER = re.compile(rb"\n([\w.-]{1,100}):(\d{1,10}):\d{1,10} (?=\[\d{1,3}\] NCCL INFO )")
#: The end of a second writer's name, where two lines ran together.
_ANOTHER_WRITER = re.compile(rb":\d+ \[")
_ADDRESS = re.compile(rb":\d{1,3}\.\d{1,3}\.\d{1,3}\.\d{1,3}<0>")
_INCIDENTAL = (
    (re.compile(rb" comm 0x[0-9a-f]{1,16} rank \d{1,7} "), b" comm 0x0 rank 0 "),
    (re.compile(rb" commId 0x[0-9a-f]{1,16} "), b" commId 0x0 "),
    (re.compile(rb" : \d{1,7}\[\w{1,6}\] -> \d{1,7}\[\w{1,6}\] "), b" : 0[0] -> 0[0] "),
    (_ADDRESS, b":0.0.0.0<0>"),
)


class Gist(NamedTuple):
    """What a log says, and the lines that say it."""

    meaning: Hashable
    lines: list[bytes]


def gist_of(data: bytes) -> Gist | None:
    """None unless each line that matters is a plain INFO line of one and the same host."""
    hits = keys_in(data)
    ends = [end for end, _ in hits] + [found.end() for found in _CHANNEL.finditer(data)]
    if not ends or b"\r" in data or not data.endswith(b"\n"):
        return None
    lines = _lines_with(data, ends)
    parts = _WRITER.split(b"\n" + b"\n".join(lines))
    hosts, pids, said = parts[1::3], parts[2::3], b"\n".join(parts[3::3])
    if len(hosts) != len(lines) or len(set(hosts)) != 1 or len(set(_ADDRESS.findall(said))) > 1:
        return None
    if max(map(len, lines)) > _LONGEST_LINE or _ANOTHER_WRITER.search(said):
        return None
    for pattern, constant in _INCIDENTAL:
        said = pattern.sub(constant, said)
    numbers = {pid: number for number, pid in enumerate(dict.fromkeys(pids))}
    keys = tuple(key for _, key in hits)
    return Gist((said, tuple(map(numbers.__getitem__, pids)), keys, _matches(data, hits)), lines)


def _lines_with(data: bytes, ends: list[int]) -> list[bytes]:
    """The lines in which these keys end, in order and once each."""
    lines, stop = [], -1
    for end in sorted(ends):
        if end - 1 > stop:
            stop = data.find(_NEWLINE, end - 1)
            lines.append(data[data.rfind(_NEWLINE, 0, end - 1) + 1 : stop])
    return lines


def _matches(data: bytes, hits: list[tuple[int, int]]) -> tuple[bool, ...]:
    """A signature sees the whole line, with all that the gist leaves out."""
    by_key, found = signatures_by_key(), []
    for end, key in hits:
        if key in by_key:
            line = data[data.rfind(b"\n", 0, end - 1) + 1 : data.find(b"\n", end - 1)].decode()
            found += [signature.matches(line) for signature in by_key[key]]
    return tuple(found)


class NodeLogs:
    """`read_log` with bare proof, in a fraction of its time for a log that is like another."""

    def __init__(self) -> None:
        #: What each healthy gist shows, and which of its lines are the proof.
        self._healthy: dict[Hashable, tuple[HostEvidence, list[int]]] = {}

    def read(
        self, path: Path, data: bytes, node: str, hardware: Hardware | None, name: str
    ) -> Reading:
        """`data` is the file's content, or at least the first PIECE_BYTES of it."""
        gist = None
        if len(data) < PIECE_BYTES and data.isascii():
            gist = gist_of(b"".join(LogFile(path, name).pieces(iter([data]))))
        if gist and (known := self._healthy.get((gist.meaning, hardware))):
            evidence, places = known
            proof = tuple(cite(name, gist.lines[place].decode()).text for place in places)
            return Reading([], [], {node: replace(evidence, proof=proof)})
        reading = read_log(path, node, hardware=hardware, name=name, bare_proof=True)
        evidence = reading.hosts[node]
        if gist and evidence.transport == "efa" and not (reading.findings or reading.tables):
            self._remember(gist, hardware, evidence)
        return reading

    def _remember(self, gist: Gist, hardware: Hardware | None, evidence: HostEvidence) -> None:
        lines, proof = [line.strip() for line in gist.lines], map(str.encode, evidence.proof)
        places = [lines.index(line) for line in proof if line in lines]
        if len(places) == len(evidence.proof):
            if len(self._healthy) >= _MOST_GISTS:
                del self._healthy[next(iter(self._healthy))]
            self._healthy[gist.meaning, hardware] = evidence, places
