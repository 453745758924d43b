"""Puts the ranks' dumps side by side, group by group."""

from collections.abc import Mapping
from functools import cached_property

from efalaunch.diagnosis.hang.dumps import Call, Dump, GroupKey, Progress

#: No rank finishes one of these before all have entered it.
SYNCHRONISING = ("all_", "reduce_scatter", "barrier")
_MOST_UNLISTED = 1024


class Group:
    """One process group, as all the dumps show it."""

    def __init__(
        self,
        key: GroupKey,
        members: frozenset[int],
        progress: dict[int, Progress],
        dumps: Mapping[int, Dump],
    ) -> None:
        self.key, self.progress, self._dumps = key, progress, dumps
        self.members = sorted(members | progress.keys())
        self.heard = tuple(rank for rank in self.members if rank in dumps)
        self.unheard = tuple(rank for rank in self.members if rank not in dumps)
        #: Each rank's first unfinished collective.
        self.pending = {rank: one.pending for rank, one in progress.items() if one.pending}

    def enqueued(self, rank: int, near: int) -> int:
        """The last collective that a rank enqueued, where its peers are at `near`.

        A dump of unfinished entries alone has none for a group in which the rank is idle. Its
        counters are then known only by local ids, which need not be the same as its peers'.
        """
        if rank in self.progress:
            return self.progress[rank].last.seq
        idle = self._dumps[rank].idle
        usual = idle.get(next(iter(self.progress.values())).local_id, 0)
        return near - 1 if usual != near and near - 1 in idle.values() else usual

    def call(self, rank: int, seq: int) -> Call:
        """A rank's collective of this number, with its frame if that was kept."""
        one = self.progress[rank]
        kept = (call for call in (one.pending, one.last) if call and call.seq == seq)
        state = "scheduled" if one.pending and one.pending.seq < seq else "completed"
        return next(kept, Call(seq, one.calls[seq], state, "", 0))

    def failed(self) -> dict[int, Call]:
        """Gloo's last calls that cannot have succeeded, since a rank never made them.

        A rank without a dump is taken not to have, if another still stands in the call.
        """
        top = max(one.last.seq for one in self.progress.values())
        reached = {self.enqueued(rank, top) for rank in self.heard}
        standing = {call.seq for call in self.pending.values()}
        lacking = reached == {top - 1, top} or (self.unheard and reached == standing == {top})
        return {
            rank: one.last._replace(state="given up")
            for rank, one in self.progress.items()
            if lacking and one.hides_failure and one.last.seq == top
        }

    @cached_property
    def moving(self) -> bool:
        """Whether the dumps were taken at different moments of a running job.

        One rank has then finished a collective that another, itself busy, has yet to enqueue.
        """
        busy = min((self.progress[rank].last.seq for rank in self.pending), default=None)
        return busy is not None and any(
            busy < seq < (one.pending.seq if one.pending else one.last.seq + 1)
            and call.startswith(SYNCHRONISING)
            and not (one.hides_failure and seq == one.last.seq)
            for one in self.progress.values()
            for seq, call in one.calls.items()
        )


def world_of(dumps: Mapping[int, Dump]) -> frozenset[int]:
    """Every rank that the dumps show the job to have."""
    listed = {ranks for dump in dumps.values() for ranks in dump.members.values()}
    return frozenset(range(max([*dumps, *(max(ranks) for ranks in listed if ranks)]) + 1))


def groups_of(dumps: Mapping[int, Dump]) -> list[Group]:
    """The groups in which any rank has made a collective call."""
    progress: dict[GroupKey, dict[int, Progress]] = {}
    for rank in sorted(dumps):
        for key, one in dumps[rank].progress.items():
            progress.setdefault(key, {})[rank] = one
    world = world_of(dumps)
    # Gloo lists no group under its name. Any rank without a dump may then belong to it.
    unheard = frozenset(sorted(world - dumps.keys())[:_MOST_UNLISTED])
    return [
        Group(key, key[1] or (world if key[0] == "0" else unheard), ranks, dumps)
        for key, ranks in progress.items()
    ]
