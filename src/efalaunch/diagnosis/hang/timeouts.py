"""Compares what the ranks' watchdogs said, to find the ranks that the others wait for."""

from collections.abc import Mapping
from dataclasses import replace

from efalaunch.diagnosis.hang.stall import SAME_SIZE, Stall, Suspect, disagreement, rank_list, sides
from efalaunch.diagnosis.hang.watchdog import DEFAULT, UNKNOWN, Report, WatchdogLines

#: Each rank numbers these for itself.
_TRANSFERS = ("send", "recv", "coalesced", "recvanysource")
#: With tensors of different sizes, the watchdog would see broadcasts or reductions instead.
_EVEN_LISTS = frozenset({"all_gather", "reduce_scatter"})

Reports = dict[int, Report]


def stall_in(lines: WatchdogLines, world: int, hosts: Mapping[int, str]) -> Stall | None:
    """What the lines show. `world` is the size of the job, or 0, and `hosts` are its ranks'."""
    if lines.named:
        return Stall(
            tuple(
                Suspect(tuple(ranks), "absent", f"never entered {call}", evidence=(line,))
                for (call, line), ranks in sides(lines.named)
            )
        )
    groups = _by_group(lines)
    # Whoever stands in a call of one group has a reason to be late for another.
    busy = {rank for group in groups for rank, one in group.items() if one.seq is not None}
    stalls = []
    for reports in sorted(groups, key=len, reverse=True):
        waiting = {
            rank: one
            for rank, one in reports.items()
            if one.seq is not None and one.operation not in _TRANSFERS
        }
        if lines.ambiguous or len({one.local_rank for one in reports.values()}) < len(reports):
            continue  # These are several groups, which the lines do not tell apart.
        if waiting:
            stalls.append(
                _mismatch(waiting)
                or _absent(reports, waiting, busy | lines.timed_out)
                or _behind(waiting)
                or _level(reports, waiting, busy | lines.timed_out, lines, world, hosts)
            )
    named: dict[tuple[int, ...], Suspect] = {}
    for suspect in (suspect for stall in stalls for suspect in stall.suspects):
        named.setdefault(suspect.ranks, suspect)
    heard = [suspect for suspect in named.values() if suspect.kind != "silent"]
    if named:
        return Stall(tuple(heard or named.values()))
    if not stalls and (lines.timed_out or any(one.timed_out for one in lines.reports.values())):
        return Stall(note="These lines hold no sequence numbers that can be compared.")
    return next(iter(stalls), None)


def _by_group(lines: WatchdogLines) -> list[Reports]:
    """The line that gives the operation names no group, and is joined to the one that does."""
    groups: dict[str, Reports] = {}
    placed: dict[tuple[int, int | None], Report] = {}
    for one in lines.reports.values():
        if one.group != UNKNOWN:
            groups.setdefault(one.group, {})[one.rank] = placed[one.rank, one.seq] = replace(one)
    by_seq = {one.seq: one.group for one in placed.values() if one.timed_out}
    for one in lines.reports.values():
        if one.group != UNKNOWN:
            continue
        if (twin := placed.get((one.rank, one.seq))) and twin.local_rank == one.local_rank:
            twin.operation, twin.elements, twin.timed_out = one.operation, one.elements, True
            twin.line = one.line
        else:
            only = DEFAULT if groups.keys() == {DEFAULT} and one.rank == one.local_rank else UNKNOWN
            group = by_seq.get(one.seq, only)
            groups.setdefault(group, {}).setdefault(one.rank, replace(one, group=group))
    return list(groups.values())


def _in_group(report: Report) -> str:
    return f" of group {report.group}" if report.group else ""


def _call(waiting: Reports, seq: int | None) -> str:
    there = [one for one in waiting.values() if one.seq == seq]
    operation = next((one.operation for one in there if one.operation), "collective")
    return f"{operation} {seq}{_in_group(there[0])}"


def _mismatch(waiting: Reports) -> Stall | None:
    seq = min(one.seq or 0 for one in waiting.values())
    there = {rank: one for rank, one in waiting.items() if one.seq == seq and one.operation}
    if not there:
        return None
    sized = all(one.elements for one in there.values())
    calls = {
        rank: f"{one.operation} of {one.elements[0]:,} values"
        if sized and one.elements and one.operation in SAME_SIZE | _EVEN_LISTS
        else one.operation
        for rank, one in there.items()
    }
    place = f"collective {seq}{_in_group(next(iter(there.values())))}"
    return disagreement(calls, place, {rank: one.line for rank, one in there.items()})


def _absent(reports: Reports, waiting: Reports, busy: set[int]) -> Stall | None:
    seq = min(one.seq or 0 for one in waiting.values())
    # Without its counters, the waiting ranks' group is a guess, which the numbers must bear out.
    least = 0 if any(one.enqueued is not None for one in waiting.values()) else seq - 1
    absent = sorted(
        rank
        for rank, one in reports.items()
        if rank not in busy and one.enqueued is not None and least <= one.enqueued < seq
    )
    if not absent:
        return None
    evidence = (reports[absent[0]].line, next(iter(waiting.values())).line)
    deed = f"never entered {_call(waiting, seq)}"
    return Stall((Suspect(tuple(absent), "absent", deed, len(waiting), evidence),))


def _behind(waiting: Reports) -> Stall | None:
    (lowest, behind), *ahead = sorted(sides({r: one.seq or 0 for r, one in waiting.items()}))
    if not ahead:
        return None
    seq, most = max(ahead, key=lambda side: len(side[1]))
    evidence = (waiting[behind[0]].line, waiting[most[0]].line)
    others = len(waiting) - len(behind)
    if len(behind) > others:
        note = (
            f"Most ranks ({rank_list(behind)}) stand in {_call(waiting, lowest)}. Ahead of them, "
            f"in {_call(waiting, seq)}: {rank_list(most)}."
        )
        return Stall((), note, evidence, "split")
    deed = f"never finished {_call(waiting, lowest)}, while others reached number {seq}"
    return Stall((Suspect(tuple(behind), "stuck", deed, others, evidence),))


def _level(
    reports: Reports,
    waiting: Reports,
    busy: set[int],
    lines: WatchdogLines,
    world: int,
    hosts: Mapping[int, str],
) -> Stall:
    """All that report stand in the same call, so only the silent can be behind."""
    first = next(iter(waiting.values()))
    call, evidence = _call(waiting, first.seq), (first.line,)
    members, complete = _members(reports, world)
    size, last = len(members), world - 1 if world else max(hosts, default=0)
    if not complete and size % 2 and size == last and reports.keys() == set(range(size)):
        members.append(last)  # Other lines show that the job has just this one rank more.
    unheard = [rank for rank in members if rank not in reports]
    silent = [rank for rank in unheard if rank not in busy]
    # With no word on the group's size, an odd one means that its last ranks are silent too.
    whole = complete or len(members) % 2 == 0
    if silent and whole and not lines.incomplete and _stands_out(silent, len(members), hosts):
        deed = f"reported no time-out and probably never entered {call}"
        return Stall((Suspect(tuple(silent), "silent", deed, len(waiting), evidence),))
    if not unheard and len(waiting) > 1 and whole:
        which = "Every rank" if complete else "Every rank that reports"
        return Stall((), f"{which} ({rank_list(waiting)}) entered {call}.", evidence, "level")
    note = f"The log shows {rank_list(waiting)} in {call}"
    rest = f", and no time-out from {rank_list(silent)}" if silent else ", and no rank behind"
    return Stall((), f"{note}{rest}.", evidence)


def _members(reports: Reports, world: int) -> tuple[list[int], bool]:
    """The group's global ranks as far as they can be worked out, and whether those are all."""
    ordered = sorted(reports.values(), key=lambda one: one.local_rank)
    low, high = ordered[0], ordered[-1]
    steps = high.local_rank - low.local_rank
    stride = (high.rank - low.rank) // steps if steps else 1
    start = low.rank - stride * low.local_rank
    regular = all(one.rank == start + stride * one.local_rank for one in ordered)
    if not regular or start < 0 or stride < 1:
        return list(reports), False
    size = world if low.group in (DEFAULT, UNKNOWN) and (start, stride) == (0, 1) else 0
    for one in ordered:
        # These two split a tensor evenly over the group.
        if one.operation in ("all_gather_into_tensor", "reduce_scatter_tensor") and one.elements:
            size = min(max(one.elements) // max(1, min(one.elements)), 1 << 20)
        elif one.operation in _EVEN_LISTS and one.elements and min(one.elements):
            parts, rest = divmod(max(one.elements), min(one.elements))
            size = parts if not rest and high.local_rank < parts <= 1 << 20 else size
    count = min(max(size, high.local_rank + 1), 1 << 20)
    return [start + stride * index for index in range(count)], size > high.local_rank


def _stands_out(silent: list[int], size: int, hosts: Mapping[int, str]) -> bool:
    """Whether silence means anything. Launchers kill the rest once one rank has timed out."""
    if len(silent) == 1:
        return size >= 4 or (size == 3 and silent[0] in hosts)
    places = {hosts.get(rank, "") for rank in silent}
    whole_host = len(places) == 1 and all(places) and size >= 3 * len(silent)
    return whole_host or size >= 16 * len(silent)
