"""Boils one rank's flight-recorder dump down to where that rank stands in each group."""

import re
from dataclasses import dataclass, field
from functools import lru_cache
from math import prod
from pathlib import PurePath
from typing import Any, NamedTuple

from efalaunch.diagnosis.citation import cite
from efalaunch.diagnosis.hang.dump_file import DumpError, check_depth
from efalaunch.diagnosis.hang.stall import SAME_SIZE, operation_name

MAX_ENTRIES = 1_000_000
MAX_GROUPS = 1024
#: Of all its groups' lists of ranks together. A pickle can refer to one list many times over.
MAX_LISTED = 8 << 20
MAX_RANK = 1 << 20
#: The calls of a group that are compared between ranks, before and from its first unfinished one.
_BEFORE, _AFTER = 16, 16

_LIBRARY = re.compile(r"(?:^|/)(?:torch|(?:site|dist)-packages|lib/python[\d.]+)/")
_TORCH = re.compile(r"(?:^|/)torch/")
_PEER = re.compile(r"(send|recv) \d+(?:->|<-)(\d{1,7})")
_ANY_TYPE = ("gather", "scatter", "barrier", "coalesced")

#: A group's name and, where the dump lists them, its ranks. Splitting gives groups one name.
GroupKey = tuple[str, frozenset[int]]


class Call(NamedTuple):
    """One entry."""

    seq: int
    operation: str
    state: str
    #: The user's own frame, as `train.py:17 in step`; empty if the dump has none.
    frame: str
    #: Its place among all the entries of its rank.
    position: int


@dataclass(slots=True)
class Progress:
    """Where a rank stands in one group."""

    #: The rank's own number for the group.
    local_id: str
    last: Call
    #: The first collective that has not finished.
    pending: Call | None
    #: What must be alike on all ranks, for the collectives round that one.
    calls: dict[int, str]
    #: Gloo marks a call as done even when it failed.
    hides_failure: bool


class Transfer(NamedTuple):
    """An unfinished send or receive."""

    group: GroupKey
    call: Call
    #: Within the group, if the entry gives it.
    peer: int | None


@dataclass
class Dump:
    """One rank's dump."""

    rank: int
    file: str
    nccl_version: str = ""
    progress: dict[GroupKey, Progress] = field(default_factory=dict)
    transfers: list[Transfer] = field(default_factory=list)
    #: The ranks of each group that it lists, by name.
    members: dict[str, frozenset[int]] = field(default_factory=dict)
    #: By local id, the last collective enqueued in the groups that have no entry left.
    idle: dict[str, int] = field(default_factory=dict)
    entries: int = 0
    #: When its last entry was made, in nanoseconds.
    time: int = 0

    def cite(self, group: GroupKey, call: Call | None) -> str:
        """A line of evidence for an entry, or for there being none."""
        if call is None:
            return cite(self.file, f"rank {self.rank} has no entry for group {group[0]}")
        what = self.progress[group].calls.get(call.seq) if group in self.progress else None
        text = f"rank {self.rank}, group {group[0]}, #{call.seq}: {what or call.operation}"
        return cite(self.file, f"{text}, {call.state}" + f", at {call.frame}" * bool(call.frame))


def rank_in_name(file: str) -> int:
    """A dump's rank, which only the name of its file or folder gives."""
    path = PurePath(file)
    stem = re.sub(r"(\.[A-Za-z]\w{0,6})+$", "", path.name)
    for pattern, text in (
        (r"(?i)rank\D?(\d+)", stem),
        (r"\d+", stem),
        (r"(?i)rank\D?(\d+)", path.parent.name),
    ):
        if (found := re.findall(pattern, text)) and int(found[-1]) < MAX_RANK:
            return int(found[-1])
    raise DumpError("has no rank in its name, as rank_3 has")


def summarise(document: Any, file: str) -> Dump:
    """Read a decoded dump of any version."""
    if not isinstance(document, dict) or not document.keys() & {"entries", "pg_config"}:
        check_depth([document])
        raise DumpError("is not a flight-recorder dump")
    check_depth([value for key, value in document.items() if key != "entries"])
    try:
        return _summarise(document, file)
    except (TypeError, KeyError, AttributeError, ValueError, IndexError, OverflowError):
        check_depth([document])
        raise DumpError("is not laid out as a flight-recorder dump") from None


def _summarise(document: dict[str, Any], file: str) -> Dump:
    entries, config = document.get("entries") or [], document.get("pg_config") or {}
    if len(entries) > MAX_ENTRIES or len(config) > MAX_GROUPS:
        raise DumpError(f"has over {MAX_ENTRIES:,} entries or {MAX_GROUPS:,} groups")
    if sum(len(group["ranks"]) for group in config.values()) > MAX_LISTED:
        raise DumpError(f"lists over {MAX_LISTED >> 20} MiB of ranks")
    by_group: dict[tuple[Any, bool], list[int]] = {}
    for position, entry in enumerate(entries):
        # Up to version 1.4 a group has only its local id, and nothing marks a transfer.
        named = entry.get("process_group")
        transfer = entry.get("is_p2p")
        if transfer is None:
            transfer = _PEER.search(entry["profiling_name"][:100]) is not None
        key = (named[0] if named else entry["pg_id"], transfer)
        (by_group.get(key) or by_group.setdefault(key, [])).append(position)
    if len(by_group) > 2 * MAX_GROUPS:
        raise DumpError(f"has over {MAX_GROUPS:,} groups")
    version = document.get("comm_lib_version") or document.get("nccl_version") or ""
    dump = Dump(rank_in_name(file), file, _word(version), entries=len(entries))
    dump.members = {_word(name): _ranks(group["ranks"]) for name, group in config.items()}
    dump.time = int(entries[-1].get("time_created_ns") or 0) if entries else 0
    used = set()
    for (name, transfer), positions in by_group.items():
        check_depth([entries[positions[0]], entries[positions[-1]]])
        group = (_word(name), dump.members.get(_word(name), frozenset()))
        used.add(_word(entries[positions[0]].get("pg_id", "")))
        if transfer:
            dump.transfers += _transfers(group, entries, positions)
        else:
            dump.progress[group] = _progress(entries, positions)
    for local_id, status in (document.get("pg_status") or {}).items():
        if _word(local_id) not in used:
            dump.idle[_word(local_id)] = _number(status["last_enqueued_collective"])
    return dump


def _word(value: Any) -> str:
    if not isinstance(value, str | int):
        raise TypeError
    return str(value)[:200]


def _number(value: Any) -> int:
    return int(_word(value)[:20])


def _ranks(listed: Any) -> frozenset[int]:
    return _parsed_ranks(listed if isinstance(listed, str) else " ".join(map(_word, listed)))


@lru_cache(maxsize=16384)
def _parsed_ranks(text: str) -> frozenset[int]:
    """Remembered, since every dump lists the ranks of the whole job."""
    ranks = frozenset(map(int, re.findall(r"\d+", text)))
    if max(ranks, default=0) >= MAX_RANK:
        raise DumpError(f"names a rank over {MAX_RANK:,}")
    return ranks


def _is_gloo(entry: dict[str, Any]) -> bool:
    return bool(entry["profiling_name"].startswith("gloo"))


def _finished(entry: dict[str, Any]) -> bool:
    """NCCL retires a call that timed out too. Gloo has no events, so its state never changes."""
    return entry.get("state") == "completed" or bool(entry.get("retired") and _is_gloo(entry))


def _first_unfinished(entries: list[Any], positions: list[int]) -> int:
    """Counted from the end, since the parts of a coalesced call are never marked as finished."""
    index = len(positions)
    while index and not _finished(entries[positions[index - 1]]):
        index -= 1
    return index


def _seq(entry: dict[str, Any]) -> int:
    return _number(entry["collective_seq_id" if "collective_seq_id" in entry else "seq_id"])


def _progress(entries: list[Any], positions: list[int]) -> Progress:
    first = _first_unfinished(entries, positions)
    window = (entries[p] for p in positions[max(0, first - _BEFORE) : first + _AFTER])
    last = entries[positions[-1]]
    return Progress(
        _word(last.get("pg_id", "")),
        _call(entries, positions[-1]),
        _call(entries, positions[first]) if first < len(positions) else None,
        {_seq(entry): _signature(entry) for entry in window},
        _is_gloo(last),
    )


def _transfers(group: GroupKey, entries: list[Any], positions: list[int]) -> list[Transfer]:
    found: list[Transfer] = []
    for position in positions[_first_unfinished(entries, positions) :][:_AFTER]:
        entry = entries[position]
        peer = _PEER.search(entry["profiling_name"][:100])
        call = _call(entries, position, framed=not found)
        call = call._replace(seq=_number(entry.get("p2p_seq_id", 0)))
        found.append(Transfer(group, call, int(peer[2]) if peer else None))
    return found


def _call(entries: list[Any], position: int, framed: bool = True) -> Call:
    entry = entries[position]
    state = "completed" if _finished(entry) else _word(entry.get("state", "scheduled"))
    operation = operation_name(_word(entry["profiling_name"]))
    frame = _own_frame(entry.get("frames") or []) if framed else ""
    return Call(_seq(entry), operation, state, frame, position)


def _signature(entry: dict[str, Any]) -> str:
    sizes, types = entry.get("input_sizes") or [], entry.get("input_dtypes") or [""]
    elements = sum(prod(map(_number, shape[:16])) for shape in sizes[:8])
    return _described(_word(entry["profiling_name"]), elements, _word(types[0]))


@lru_cache(maxsize=4096)
def _described(name: str, elements: int, dtype: str) -> str:
    """Remembered, so that all ranks share one string."""
    operation = operation_name(name)
    if operation in SAME_SIZE:
        return f"{operation} of {elements:,} {dtype}".strip() + " values"
    return operation if not dtype or operation in _ANY_TYPE else f"{operation} of {dtype} values"


def _own_frame(frames: list[Any]) -> str:
    """The innermost frame of the user's code, or failing that the innermost outside PyTorch."""
    python = [frame for frame in frames[:200] if _word(frame["filename"]).endswith(".py")]
    for foreign in (_LIBRARY, _TORCH):
        for frame in python:
            if not foreign.search(file := _word(frame["filename"])):
                return f"{file}:{_word(frame['line'])} in {_word(frame['name'])}"
    return ""
