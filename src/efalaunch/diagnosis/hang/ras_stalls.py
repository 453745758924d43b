"""Judges RAS readings: who does not answer, and who stays behind."""

from collections.abc import Callable
from dataclasses import dataclass

from efalaunch.diagnosis.hang.ras import Communicator, Process, Reading
from efalaunch.diagnosis.hang.stall import Stall, Suspect, operation_name, rank_list
from efalaunch.util.text import name_list, plural

#: A process's global rank, where anything gives it.
RankOf = Callable[[Process], int | None]


@dataclass(frozen=True)
class RasStall:
    """A stall, under the id of its finding."""

    id: str
    stall: Stall
    #: False for what a running job also shows for a moment.
    lasting: bool
    hosts: tuple[str, ...] = ()


def stall_in(readings: list[Reading], rank_of: RankOf, timed_out: bool) -> RasStall | None:
    """What the last reading shows. `timed_out` says that the job is known to stand still."""
    readings = sorted(readings, key=lambda r: r.time) if all(r.time for r in readings) else readings
    *earlier, last = readings
    before = next((r for r in reversed(earlier) if not r.time or r.time != last.time), None)
    if last.unresponsive:
        again = before is not None and bool(before.unresponsive.keys() & last.unresponsive.keys())
        return _unresponsive(last, rank_of, timed_out or again or bool(last.dead))
    if failed := [one for one in last.communicators.values() if one.failed]:
        who = _described(list(failed[0].failed.values()), rank_of)
        stall = Stall(note=f"RAS reports an error in {who}.", evidence=(failed[0].line,))
        return RasStall("nccl-error", stall, True, _hosts(list(failed[0].failed.values())))
    uneven = {name: one for name, one in last.communicators.items() if one.levels}
    if before:
        uneven = {
            name: one
            for name, one in uneven.items()
            if name in before.communicators and _counts(before.communicators[name]) == _counts(one)
        }
    if uneven:
        return _uneven(uneven, rank_of, timed_out or before is not None)
    if mixed := [one for one in last.communicators.values() if one.mixed_status]:
        note = "RAS shows a communicator that some ranks are running and others are not."
        return RasStall("collective-mismatch", Stall((), note, (mixed[0].line,)), False)
    return None


def _counts(one: Communicator) -> dict[str, dict[int, int]]:
    return {
        op: {n: level.count for n, level in levels.items()} for op, levels in one.levels.items()
    }


def _hosts(processes: list[Process]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(process.host for process in processes))


def _described(processes: list[Process], rank_of: RankOf) -> str:
    ranks = [rank for rank in map(rank_of, processes) if rank is not None]
    if len(ranks) == len(processes):
        return f"{rank_list(ranks)} on {name_list(_hosts(processes))}"
    return name_list(f"process {process.pid} on {process.host}" for process in processes)


def _unresponsive(reading: Reading, rank_of: RankOf, lasting: bool) -> RasStall:
    processes = [p for p in reading.unresponsive if p in reading.dead or not reading.dead]
    evidence = tuple(reading.unresponsive[process] for process in processes[:3])
    ranks = sorted(rank for rank in map(rank_of, processes) if rank is not None)
    deed = "stopped answering NCCL's RAS" + ", which gave up after a minute" * bool(reading.dead)
    if lasting and len(ranks) == len(processes):
        waiting = max(0, reading.gpus - len(ranks))
        stall = Stall((Suspect(tuple(ranks), "silent", deed, waiting, evidence),))
    else:
        stall = Stall((), f"It is {_described(processes, rank_of)}.", evidence)
    return RasStall("rank-unresponsive", stall, lasting, _hosts(processes))


def _uneven(uneven: dict[str, Communicator], rank_of: RankOf, lasting: bool) -> RasStall:
    # A rank that is ahead in one communicator waits there, and so is late for the others.
    waiting = {
        process
        for one in uneven.values()
        for levels in one.levels.values()
        for process in levels[max(levels)].ranks.values()
        if len(one.levels) == 1
    }
    suspects: dict[tuple[int, ...], Suspect] = {}
    notes: list[str] = []
    evidence: list[str] = []
    for name, one in sorted(uneven.items(), key=lambda item: -item[1].size):
        for operation, levels in one.levels.items():
            low, high = levels[min(levels)], levels[max(levels)]
            call = f"{operation_name(operation)} {min(levels) + 1} of communicator {name}"
            others = sum(level.count for level in levels.values()) - low.count
            few_behind = low.count <= others
            listed = list((low if few_behind else high).ranks.values())
            late = [process for process in listed if process not in waiting]
            ranks = tuple(sorted(rank for rank in map(rank_of, late) if rank is not None))
            if lasting and few_behind and ranks:
                lines = (low.line, high.line)
                suspects.setdefault(
                    ranks, Suspect(ranks, "absent", f"never entered {call}", others, lines)
                )
            note = f"RAS shows {plural(others, 'rank')} in {call} and {low.count:,} not yet there"
            side = "behind" if few_behind else "ahead"
            notes.append(
                f"{note}; {side}: {_described(listed, rank_of)}." if listed else f"{note}."
            )
            evidence += (one.line, low.line, high.line)
    stall = Stall(tuple(suspects.values()), " ".join(notes[:2]), tuple(evidence[:3]), "split")
    return RasStall("collective-mismatch", stall, lasting)
