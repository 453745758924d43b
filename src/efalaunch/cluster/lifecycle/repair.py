"""Launching and ending the nodes of a running cluster, under its lock."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime

from efalaunch.aws.errors import NO_CAPACITY, error_code, error_message
from efalaunch.aws.instances import GONE, find_instances, set_tag
from efalaunch.aws.reservations import describe_reservation
from efalaunch.aws.session import Aws
from efalaunch.cluster.connect.address import ensure_address
from efalaunch.cluster.lifecycle import batch
from efalaunch.cluster.lifecycle.census import UNTESTED, Census, take_census
from efalaunch.cluster.lifecycle.changes import Seat
from efalaunch.cluster.lifecycle.inventory import number_of, refresh
from efalaunch.cluster.lifecycle.lock import RepairLock
from efalaunch.cluster.lifecycle.relaunch import Pattern
from efalaunch.cluster.lifecycle.replace import RELEASE_SECONDS, end_nodes
from efalaunch.cluster.plan.naming import node_name
from efalaunch.errors import CapacityError, EfalaunchError, UsageError
from efalaunch.model import tags
from efalaunch.model.cluster import Node
from efalaunch.model.progress import Progress
from efalaunch.util.durations import format_duration
from efalaunch.util.text import name_list, plural

#: The token was used before, for another request or for nodes that have since ended.
_TOKEN_USED = frozenset({"IdempotentParameterMismatch", "IdempotentInstanceTerminated"})
_MOST_USED_TOKENS = 20
#: Seconds for which a reading of the cluster's deadline is trusted.
_FRESH = 20


def check_launch(aws: Aws, pattern: Pattern, deadline: datetime | None) -> None:
    """Refuse, before any node is ended, a launch that is sure to fail."""
    now = aws.clock.now()
    _require_time_left(aws, pattern.cluster.name, deadline)
    pattern.user_data(deadline)
    if pattern.reservation_id:
        reservation = describe_reservation(aws, pattern.reservation_id)
        over = reservation.usable_until is not None and reservation.usable_until <= now
        if over or reservation.state != "active":
            raise CapacityError(
                f"{reservation.id} is {'ending' if over else reservation.state}, so it takes no "
                "new nodes. Nothing was changed.",
                f"`{aws.options.command('capacity')}` lists the account's reservations.",
            )


def _require_time_left(aws: Aws, name: str, deadline: datetime | None) -> None:
    if deadline and deadline <= aws.clock.now():
        raise UsageError(
            f"The deadline of {name} has passed, so a new node would end at once.",
            f"Move it with `{aws.options.command('ttl', name, 'DURATION')}`.",
        )


class Repairer:
    """Changes a cluster's nodes. A failure undoes nothing, since new nodes are hard to get."""

    def __init__(
        self,
        aws: Aws,
        census: Census,
        lock: RepairLock,
        progress: Progress,
        before_ending: Callable[[Sequence[Node]], None],
    ) -> None:
        """`before_ending` has the last word on nodes that are about to go, and raises to object."""
        self._aws, self._lock, self._progress = aws, lock, progress
        self._before_ending = before_ending
        self.census, self.next_number = census, census.next_number
        self._read_at = aws.clock.monotonic()
        self._ending: list[Node] = []
        #: The nodes that it has launched and seen running, each with the place that it took.
        self.added: dict[str, Seat] = {}
        self.removed: list[Node] = []

    def look_again(self) -> Census:
        """Read the cluster again. A listing that lags does not bring back what was ended."""
        census, gone = take_census(self._aws, self.census.cluster), self.removed
        ids = {node.instance_id for node in gone}
        nodes = tuple(node for node in census.cluster.nodes if node.instance_id not in ids)
        self.census = replace(census, cluster=replace(census.cluster, nodes=nodes))
        self._read_at = self._aws.clock.monotonic()
        return self.census

    def swap(
        self,
        pattern: Pattern,
        seats: Sequence[Seat],
        ending: Sequence[Node],
        *,
        wait: float,
        retries: int,
    ) -> None:
        """Fill the seats, and then end these nodes.

        New nodes come first, so that EC2 cannot hand the same hosts back. Only where a
        reservation, quota or subnet is full do the old ones go first.
        """
        self._ending = list(ending)
        while seats:
            self._progress.phase(f"Launching {plural(len(seats), 'node')}")
            started = self._launch(pattern, seats, wait)
            seats, death = self._see_running(started)
            if death and (retries := retries - len(seats)) < 0:
                raise batch.NodesDiedError(death.message, "Run the command again.")
            if death:
                self._progress.warn(f"{death.message} Launching again.")
        self.end(self._ending)

    def end(self, nodes: Sequence[Node]) -> None:
        """Terminate nodes, once the public address has moved to another."""
        if not nodes:
            return
        aws, names = self._aws, [node.name for node in nodes]
        self._progress.phase(f"Ending {name_list(names)}")
        self._lock.check()
        self._before_ending(nodes)
        self._lock.check()
        cluster = refresh(aws, self.census.cluster)
        ensure_address(aws, cluster, avoid=[*names, *(node.name for node in self.removed)])
        end_nodes(aws, cluster, [node.instance_id or "" for node in nodes])
        self.removed += nodes
        self._ending = [node for node in self._ending if node not in nodes]

    def set_count(self, count: int) -> None:
        """Record how many nodes the cluster should have."""
        self._tag([node.name for node in self.census.cluster.nodes], tags.COUNT, str(count))

    def mark_tested(self, names: Collection[str]) -> None:
        """No later command needs to finish the work on these nodes."""
        self._tag(self.census.untested.intersection(names), UNTESTED, None)

    def _tag(self, names: Collection[str], key: str, value: str | None) -> None:
        if ids := [n.instance_id or "" for n in self.census.cluster.nodes if n.name in names]:
            self._lock.check()
            set_tag(self._aws, ids, key, value)

    def _launch(self, pattern: Pattern, seats: Sequence[Seat], wait: float) -> dict[str, Seat]:
        """By instance id. A successor has a request of its own, whose tags say whose it is."""
        groups = [(seat, 1) for seat in seats if seat]
        groups += [((), seats.count(()))] if () in seats else []
        started: dict[str, Seat] = {}
        for seat, count in groups:
            try:
                ids = self._find_room(pattern, seat, count, wait, alone=not started)
            except EfalaunchError as error:
                raise self._explained(error, pattern, count) from error
            started |= dict.fromkeys(ids, seat)
            self.next_number += count
        return started

    def _find_room(
        self, pattern: Pattern, seat: Seat, count: int, wait: float, *, alone: bool
    ) -> list[str]:
        # A full reservation has also been reported as a plain lack of capacity.
        full = batch.FULL | (NO_CAPACITY if pattern.reservation_id else frozenset())
        scarce = batch.FULL | NO_CAPACITY
        going = {node.name for node in (*self._ending, *self.removed, *self.census.ended)}
        if not (seat and seat[-1].name in going):
            return self._send(pattern, seat, count, scarce, wait)
        try:
            return self._send(pattern, seat, count, scarce - full, wait)
        except EfalaunchError as error:
            if error_code(error) not in full:
                raise
            code = error_code(error)
        first = self._ending
        staying = set(self.census.cluster.nodes).difference(first, self.removed)
        if alone and not staying and len(first) > 1:
            # A command that is run again needs some node to read the launch from.
            first = first[:-1]
        if first:
            self._progress.note(
                f"There is no room for a spare node ({code}), so the old ones go first. "
                "EC2 may hand the same hosts back."
            )
        self.end(first)
        seconds = max(wait, RELEASE_SECONDS)
        self._progress.phase(f"Waiting up to {format_duration(seconds)} for EC2 to free the place")
        ended = [node.instance_id or "" for node in (*self.removed, *self.census.ended)]
        batch.wait_until_terminated(self._aws, pattern.cluster.id, ended)
        return self._send(pattern, seat, count, scarce, seconds)

    def _send(
        self, pattern: Pattern, seat: Seat, count: int, passing: Collection[str], seconds: float
    ) -> list[str]:
        """Try until the time is up, for as long as the refusal is one that may pass."""
        aws, numbers = self._aws, range(self.next_number, self.next_number + count)
        made = aws.made[f"{pattern.cluster.id}/{numbers.start}"]
        for _ in aws.clock.tries(seconds, first=2, most=30):
            for _ in range(_MOST_USED_TOKENS):
                request = pattern.request(numbers, seat, self._deadline(), made.requests)
                made.requests += 1
                self._lock.check()
                try:
                    return batch.send(aws, pattern.cluster.id, request)
                except EfalaunchError as error:
                    last = error
                if error_code(last) not in _TOKEN_USED:
                    break
            if error_code(last) not in passing:
                break
        raise last

    def _deadline(self) -> datetime | None:
        """`ttl` may have moved it during a long wait, or the wait may have outlasted it."""
        if self._aws.clock.monotonic() - self._read_at > _FRESH:
            with suppress(EfalaunchError):
                self.look_again()
        deadline = self.census.deadline([node.name for node in (*self._ending, *self.removed)])
        _require_time_left(self._aws, self.census.cluster.name, deadline)
        return deadline

    def _see_running(self, started: dict[str, Seat]) -> tuple[list[Seat], EfalaunchError | None]:
        """The seats of the nodes that EC2 ended on the way, and why it did."""
        aws, cluster, death = self._aws, self.census.cluster, None
        alive = set(started)
        while True:
            try:
                instances = batch.wait_until_running(aws, cluster.id, alive, self._progress)
                break
            except batch.NodesDiedError as error:
                death = error
                alive -= {i.id for i in find_instances(aws, {tags.CLUSTER_ID: cluster.id}, GONE)}
        # The request of a command that was killed can show up late. Its nodes go now.
        known = {*alive, *(node.instance_id for node in (*cluster.nodes, *self.removed))}
        if strays := [i.id for i in instances if UNTESTED in i.tags and i.id not in known]:
            self._lock.check()
            end_nodes(aws, cluster, strays)
            self.removed += [Node(id, "", id) for id in strays]
        new = sorted((each for each in instances if each.id in alive), key=number_of)
        self.added |= {node_name(number_of(each)): started[each.id] for each in new}
        self.look_again()
        return [seat for id, seat in started.items() if id not in alive], death

    def _explained(self, error: EfalaunchError, pattern: Pattern, count: int) -> EfalaunchError:
        code, cluster = error_code(error), pattern.cluster
        if code not in batch.ZONAL | batch.FULL:
            return type(error)(error.message, error.remedy, error.findings)
        where = pattern.reservation_id or cluster.zone
        return CapacityError(
            f"There is no room for {count} more {cluster.instance_type} in {where}. "
            f"EC2 said: {error_message(error)} ({code}).",
            "Give --wait to keep trying."
            if code in NO_CAPACITY
            else "Free some, or ask for more in Service Quotas.",
        )
