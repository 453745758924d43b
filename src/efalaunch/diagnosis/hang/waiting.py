"""Follows who waits for whom across the process groups of a job's dumps."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from efalaunch.diagnosis.hang.dumps import Call, Dump, GroupKey, Transfer
from efalaunch.diagnosis.hang.groups import SYNCHRONISING, Group, groups_of, world_of
from efalaunch.diagnosis.hang.stall import Kind, Stall, Suspect, disagreement, rank_list, sides
from efalaunch.util.text import plural

_MOST_SEQUENCE_NUMBERS = 8
_MOST_WAITS_SEARCHED = 200


@dataclass(frozen=True, eq=False)
class Wait:
    """Ranks that stand in one call, and what the other ranks of that call have done."""

    group: GroupKey
    call: Call
    waiters: tuple[int, ...]
    absent: tuple[int, ...] = ()
    #: Ranks that made the call, and whose GPU has not got as far as it.
    behind: tuple[int, ...] = ()
    #: Ranks without a dump.
    unheard: tuple[int, ...] = ()
    #: How many have finished it.
    finished: int = 0
    transfer: bool = False

    @property
    def laggards(self) -> tuple[int, ...]:
        """The ranks that are known to hold it up."""
        return (*self.absent, *self.behind)

    def __str__(self) -> str:
        return f"{self.call.operation} {self.call.seq} of group {self.group[0]}"


def stall_in(dumps: Mapping[int, Dump], damaged: frozenset[int] = frozenset()) -> Stall | None:
    """Why the job stands still; None if the dumps show nothing amiss.

    `damaged` are ranks whose dump could not be read, and which are therefore not silent.
    """
    groups = groups_of(dumps)
    if found := _mismatch(groups, dumps):
        return found
    if any(group.moving for group in groups):
        return None
    collectives = [wait for group in groups for wait in _waits(group)]
    waits = [*collectives, *_transfer_waits(groups, dumps)]
    if not waits:
        return None
    # A receive may be posted long before it is needed, so the second try leaves transfers out.
    if suspects := _roots(waits, dumps) or _roots(collectives, dumps):
        return Stall(suspects)
    return _deadlock(collectives, dumps) or _unexplained(waits, groups, dumps, damaged)


def _mismatch(groups: list[Group], dumps: Mapping[int, Dump]) -> Stall | None:
    found = [stall for group in groups if (stall := _first_difference(group, dumps))]
    suspects = tuple(suspect for stall in found for suspect in stall.suspects)
    return Stall(suspects) if suspects else next(iter(found), None)


def _first_difference(group: Group, dumps: Mapping[int, Dump]) -> Stall | None:
    calls: dict[int, dict[int, str]] = {}
    for rank, progress in group.progress.items():
        for seq, call in progress.calls.items():
            calls.setdefault(seq, {})[rank] = call
    # A difference that every rank has long left behind did not stop the job.
    earliest = 0 if group.pending else min(p.last.seq for p in group.progress.values())
    for seq in sorted(calls):
        if seq < earliest or len(set(calls[seq].values())) == 1:
            continue
        made = {ranks[0]: group.call(ranks[0], seq) for _, ranks in sides(calls[seq])}
        lines = {rank: dumps[rank].cite(group.key, call) for rank, call in made.items()}
        stall = disagreement(calls[seq], f"collective {seq} of group {group.key[0]}", lines)
        if stall:
            placed = (_placed(one, made[one.ranks[0]], None) for one in stall.suspects)
            return replace(stall, suspects=tuple(placed))
    return None


def _placed(suspect: Suspect, own: Call | None, others: Call | None) -> Suspect:
    """With the frames of the suspect's call and of the call that the others wait in."""
    parts = []
    if others and others.frame:
        parts.append(f"The others wait at {others.frame}.")
    if own and own.frame:
        which = "last call before it" if suspect.kind == "absent" else "call"
        parts.append(f"The {which} on rank {suspect.ranks[0]} is at {own.frame}.")
    return replace(suspect, where=" ".join(parts))


def _waits(group: Group) -> Iterator[Wait]:
    pending = group.failed() | group.pending
    by_seq = sorted(sides({rank: call.seq for rank, call in pending.items()}))
    half = _MOST_SEQUENCE_NUMBERS // 2
    for seq, ranks in by_seq[:half] + by_seq[half:][-half:]:
        absent = [rank for rank in group.heard if group.enqueued(rank, seq) < seq]
        entered = set(group.heard) - set(absent)
        behind = [rank for rank in entered if rank in pending and pending[rank].seq < seq]
        # The states differ only with TORCH_NCCL_ENABLE_TIMING.
        started = [rank for rank in ranks if pending[rank].state == "started"]
        finished = sum(rank not in pending or pending[rank].seq > seq for rank in entered)
        if group.unheard and not pending[ranks[0]].operation.startswith(SYNCHRONISING):
            finished = 0  # Some can finish a broadcast while others wait for a rank that is gone.
        if started and not (absent or finished):
            behind += set(ranks) - set(started)
            ranks = started
        if finished and not absent and group.progress[ranks[0]].hides_failure:
            continue  # Gloo retires a call a moment after it returns.
        yield Wait(
            group.key,
            pending[ranks[0]],
            tuple(ranks),
            tuple(absent),
            tuple(sorted(behind)),
            group.unheard,
            finished,
        )


def _transfer_waits(groups: list[Group], dumps: Mapping[int, Dump]) -> Iterator[Wait]:
    members = {group.key: group.members for group in groups}

    def peer_of(transfer: Transfer) -> int | None:
        ranks = members.get(transfer.group) or sorted(transfer.group[1])
        known = transfer.peer is not None and transfer.peer < len(ranks)
        return ranks[transfer.peer or 0] if known else None

    posted = {(r, peer_of(t), t.call.operation) for r, d in dumps.items() for t in d.transfers}
    for rank, dump in dumps.items():
        for transfer in dump.transfers:
            wait = Wait(transfer.group, transfer.call, (rank,), transfer=True)
            peer = peer_of(transfer)
            if peer is None or (peer, rank, _OTHER_END.get(transfer.call.operation)) in posted:
                yield wait
            else:
                yield (
                    replace(wait, absent=(peer,))
                    if peer in dumps
                    else replace(wait, unheard=(peer,))
                )


_OTHER_END = {"send": "recv", "recv": "send"}


def _blockers(waits: list[Wait], dumps: Mapping[int, Dump]) -> dict[int, Wait]:
    """Each rank's earliest unfinished call. Its later ones are only queued behind that."""
    first: dict[int, tuple[int, Wait]] = {}
    for wait in waits:
        for rank in wait.waiters:
            progress = None if wait.transfer else dumps[rank].progress[wait.group]
            position = (progress.pending or progress.last if progress else wait.call).position
            if rank not in first or position < first[rank][0]:
                first[rank] = (position, wait)
    return {rank: wait for rank, (_, wait) in first.items()}


def _roots(waits: list[Wait], dumps: Mapping[int, Dump]) -> tuple[Suspect, ...]:
    """The ranks that are waited for and wait for nobody."""
    blockers = _blockers(waits, dumps)
    found: dict[tuple[Wait, Kind], list[int]] = {}
    waiting: dict[int, list[Wait]] = {}
    # A suspect is best explained by a call that ranks stand in, and that waits for it alone.
    for wait in sorted(
        waits,
        key=lambda w: (
            w.transfer,
            blockers[w.waiters[0]] is not w,
            len(w.laggards),
            -len(w.waiters),
        ),
    ):
        for rank in wait.laggards:
            own = blockers.get(rank)
            if own and (own.laggards or not own.finished):
                continue
            if rank not in waiting:
                kind: Kind = "absent" if not own and rank in wait.absent else "stuck"
                found.setdefault((own or wait, kind), []).append(rank)
            waiting.setdefault(rank, []).append(wait)
    suspects = []
    for (wait, kind), ranks in found.items():
        held_up = {rank for one in {w for r in ranks for w in waiting[r]} for rank in one.waiters}
        suspects.append(_suspect(wait, kind, ranks, len(held_up - waiting.keys()), dumps))
    return tuple(sorted(suspects, key=lambda one: (-one.waiting, one.ranks)))


def _suspect(
    wait: Wait, kind: Kind, ranks: list[int], waiting: int, dumps: Mapping[int, Dump]
) -> Suspect:
    dump = dumps[ranks[0]]
    progress = dump.progress.get(wait.group)
    own = (progress.pending or progress.last) if progress else None
    evidence = (dump.cite(wait.group, own), dumps[wait.waiters[0]].cite(wait.group, wait.call))
    if wait.finished and kind == "stuck":
        deed = f"never finished {wait}, which {plural(wait.finished, 'other rank')} did"
    elif wait.transfer:
        deed = f"never matched the {wait} on rank {wait.waiters[0]}"
    else:
        deed = f"never entered {wait}" if kind == "absent" else f"enqueued {wait}, which never ran"
    suspect = Suspect(tuple(sorted(ranks)), kind, deed, waiting, tuple(dict.fromkeys(evidence)))
    if kind == "absent":
        calls = (one.last for one in dump.progress.values())
        return _placed(suspect, max(calls, key=lambda call: call.position, default=None), wait.call)
    return _placed(suspect, own, None)


def _deadlock(waits: list[Wait], dumps: Mapping[int, Dump]) -> Stall | None:
    """Ranks that wait for each other, since they called their groups in different orders."""
    blockers = _blockers(waits, dumps)
    leads_to = {w: {blockers[r] for r in w.laggards if r in blockers} for w in waits}

    def reach(start: Wait) -> set[Wait]:
        seen, todo = set[Wait](), [start]
        while todo:
            todo += (new := leads_to[todo.pop()] - seen)
            seen |= new
        return seen

    starts = [wait for wait in dict.fromkeys(blockers.values()) if wait.laggards]
    starts.sort(key=lambda wait: -len(wait.waiters))
    cycles = [found for wait in starts[:_MOST_WAITS_SEARCHED] if wait in (found := reach(wait))]
    if not cycles:
        return None
    shortest = min(cycles, key=len)
    cycle = sorted(shortest, key=lambda wait: (-len(wait.waiters), wait.waiters))
    most, *rest = cycle
    evidence = tuple(dumps[w.waiters[0]].cite(w.group, w.call) for w in cycle[:3])
    odd = tuple(rank for rank in most.laggards if blockers.get(rank) in rest)
    if not odd or len(odd) >= len(most.waiters):
        told = "; ".join(f"{rank_list(wait.waiters)} in {wait}" for wait in cycle[:3])
        return Stall(note=f"Ranks wait for each other: {told}.", evidence=evidence, doubt="split")
    own = blockers[odd[0]]
    deed = f"never entered {most}, and called {own} instead"
    suspect = Suspect(odd, "mismatch", deed, len(most.waiters), evidence)
    return Stall((_placed(suspect, own.call, most.call),))


def _unexplained(
    waits: list[Wait], groups: list[Group], dumps: Mapping[int, Dump], damaged: frozenset[int]
) -> Stall | None:
    """Every rank with a dump entered the calls that hold the rest up."""
    ends = [w for w in dict.fromkeys(_blockers(waits, dumps).values()) if not w.laggards]
    ends = sorted((w for w in ends if not w.finished), key=lambda w: (w.transfer, -len(w.waiters)))
    if not ends:
        return None
    short = [wait for wait in ends if wait.unheard]
    wait = (short or ends)[0]
    evidence = (dumps[wait.waiters[0]].cite(wait.group, wait.call),)
    if short:
        # A rank that is missing from several calls explains more than one missing from one.
        unheard = set.intersection(*(set(w.unheard) for w in short)) or set(wait.unheard)
        lacking = len(world_of(dumps)) - len(dumps)
        if len(dumps) > 1 and (lacking == 1 or lacking * 3 <= len(dumps)) and not unheard & damaged:
            waiting = len({rank for one in short for rank in one.waiters})
            deed = f"wrote no dump and may never have entered {wait}"
            suspect = Suspect(tuple(sorted(unheard)), "silent", deed, waiting, evidence)
            return Stall((_placed(suspect, None, wait.call),))
        note = f"{wait} is unfinished on {rank_list(wait.waiters)}"
        return Stall(
            (), f"In the dumps, {note}, and none was read from {rank_list(unheard)}.", evidence
        )
    if len(wait.waiters) == 1 and not wait.transfer:
        note = f"Rank {wait.waiters[0]} stands in {wait}, and no dump of a peer in it was read."
        return Stall((), note, evidence)
    where = f", at {wait.call.frame}" * bool(wait.call.frame)
    note = f"Every rank of its group ({rank_list(wait.waiters)}) entered {wait}{where}."
    if wait.transfer:
        note = f"Rank {wait.waiters[0]} stands in {wait}{where}, and no rank is behind."
    return Stall((), note, evidence, "level")
