"""Removing a cluster, found again by its tags. Safe to repeat, from any machine."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from efalaunch.aws.created import Kind
from efalaunch.aws.errors import error_code, error_message
from efalaunch.aws.instances import LIVE, NOT_TERMINATED, any_instance, find_instances, terminate
from efalaunch.aws.resources import KINDS, Resource, find_resources, remove_resource
from efalaunch.aws.session import Aws
from efalaunch.cluster.connect import state
from efalaunch.cluster.lifecycle.listing import Entry
from efalaunch.errors import EfalaunchError
from efalaunch.model import tags
from efalaunch.model.progress import Progress
from efalaunch.util.text import name_list, plural

#: A large GPU node can take a quarter of an hour to terminate, and holds its group until then.
PATIENCE_SECONDS = 1500
#: After an interrupt. What is then left over costs nothing.
HURRIED_SECONDS = 45
#: How long a new instance may stay unknown to TerminateInstances or to a search by tag.
LAG_SECONDS = 20
#: How long a terminated node may go on holding its group.
RELEASE_SECONDS = 120

#: In place of an id, where the search itself failed.
_UNLISTED = "(not listed)"
#: A loose interface holds the group, so the group is last.
_LAST_SWEEP: tuple[Kind, ...] = (
    "address",
    "key-pair",
    "network-interface",
    "volume",
    "security-group",
)

_IN_USE = frozenset(
    {
        "DependencyViolation",
        "InvalidIPAddress.InUse",
        "InvalidNetworkInterface.InUse",
        "VolumeInUse",
    }
)
#: EC2 deletes a terminated node's interface some time before it frees the address on it. A release
#: in between is refused with this NotFound, though the address is there and billing.
_STALE_ASSOCIATION = ("address", "InvalidNetworkInterfaceID.NotFound")


@dataclass(frozen=True)
class Leftover:
    """Something that could not be removed, or could not be looked for."""

    kind: Kind
    id: str
    reason: str

    def __str__(self) -> str:
        return f"{self.kind} {self.id}: {self.reason}"


@dataclass(frozen=True)
class Removal:
    """What a teardown did."""

    removed: tuple[Resource, ...] = ()
    left: tuple[Leftover, ...] = ()

    @property
    def nodes_remain(self) -> bool:
        """Whether some node may still be running."""
        return any(item.kind == "instance" for item in self.left)

    def describe_left(self) -> str:
        """What is left, with each reason given once."""
        by_reason: dict[str, list[str]] = {}
        for item in self.left:
            by_reason.setdefault(item.reason, []).append(f"{item.kind} {item.id}")
        return "; ".join(f"{name_list(items)}: {reason}" for reason, items in by_reason.items())

    def to_json(self) -> dict[str, Any]:
        """The published form."""
        return {
            "removed": [{"kind": item.kind, "id": item.id} for item in self.removed],
            "left": [vars(item) for item in self.left],
        }


def tear_down(
    aws: Aws,
    progress: Progress,
    cluster_id: str | Sequence[str],
    *,
    hurry: bool = False,
    once_terminated: Callable[[], object] = lambda: None,
) -> Removal:
    """Remove one cluster or several: all instances first, since they are what costs.

    AWS's refusals are reported in the result, never raised. An interrupt shortens the waiting, and
    is raised when the work is done. Pass `hurry` when there has been one already.
    `once_terminated` runs before the long wait, if EC2 has agreed to end every node.
    """
    jobs = [
        _Teardown(aws, id_) for id_ in ([cluster_id] if isinstance(cluster_id, str) else cluster_id)
    ]
    try:
        patience = HURRIED_SECONDS if hurry else PATIENCE_SECONDS
        return _carry_out(jobs, progress, patience, once_terminated)
    except KeyboardInterrupt:
        warn_of_leftovers(_carry_out(jobs, progress, HURRIED_SECONDS, once_terminated), progress)
        raise


def remove_listed(aws: Aws, progress: Progress, entries: Sequence[Entry]) -> Removal:
    """Tear down what a listing found, without describing its nodes again before ending them."""
    for entry in entries:
        for node in entry.cluster.nodes if entry.cluster else ():
            aws.made[entry.id].ids[node.instance_id or ""] = "instance"
    return tear_down(aws, progress, [entry.id for entry in entries])


def warn_of_leftovers(removal: Removal, progress: Progress) -> None:
    """For callers that are about to raise, and so cannot return the removal."""
    if removal.left:
        progress.warn(
            f"Could not remove {removal.describe_left()}. "
            "In the same region, `efalaunch ls` shows what is left and `efalaunch down` removes it."
        )


def _carry_out(
    jobs: Sequence["_Teardown"],
    progress: Progress,
    patience: float,
    once_terminated: Callable[[], object],
) -> Removal:
    # Nothing is printed first: after a hang-up or a broken pipe, printing may fail.
    for job in jobs:
        job.end_instances()
    if not any(job.nodes_remain for job in jobs):
        once_terminated()
    for job in jobs:
        job.remove_unattached()
    progress.phase("Teardown")
    if ended := sum(item.kind == "instance" for job in jobs for item in job.removed):
        progress.note(
            f"Terminating {plural(ended, 'node')}; EC2 does not bill that time. "
            "Large GPU nodes can take a quarter of an hour."
        )
    for job in jobs:
        job.remove_rest(patience)
    return Removal(
        tuple(item for job in jobs for item in job.removed),
        tuple(item for job in jobs for item in job.left.values()),
    )


class _Teardown:
    """One cluster's teardown. Each step may be repeated."""

    def __init__(self, aws: Aws, cluster_id: str) -> None:
        self.aws = aws
        self.cluster_id = cluster_id
        self.made = aws.made[cluster_id]
        self.lag_ends = aws.clock.monotonic() + LAG_SECONDS
        self.removed: dict[Resource, None] = {}
        self.left: dict[tuple[Kind, str], Leftover] = {}

    @property
    def nodes_remain(self) -> bool:
        return any(kind == "instance" for kind, _ in self.left)

    def end_instances(self) -> None:
        """Terminate by id what this process launched, then by tag whatever else there is."""
        for _ in self.aws.clock.tries(LAG_SECONDS):
            self._terminate(self.made.of_kind("instance"))
            try:
                found = [i.id for i in find_instances(self.aws, {tags.CLUSTER_ID: self.cluster_id})]
            except EfalaunchError as error:
                self._leave("instance", _UNLISTED, error_message(error))
                return
            self._clear("instance")
            unknown = self._terminate(found)
            # These are too new to be seen, or long gone, and a policy may deny either kind.
            unseen = set(self.made.of_kind("instance")) - set(found)
            if not unknown and not unseen and not self.made.unanswered:
                return
        self.made.unanswered = 0
        for id_ in unseen:
            self.made.ids.pop(id_, None)

    def _terminate(self, ids: Iterable[str]) -> list[str]:
        fresh = [id_ for id_ in ids if Resource("instance", id_) not in self.removed]
        result = terminate(self.aws, self.cluster_id, fresh)
        for id_ in result.accepted:
            self._done(Resource("instance", id_))
        for id_, reason in result.refused.items():
            self._leave("instance", id_, reason)
        return result.unknown

    def remove_unattached(self) -> None:
        """What need not wait for the nodes to go. A node that stays keeps its way in."""
        if not self.nodes_remain:
            self._sweep(["address", "key-pair"])

    def remove_rest(self, patience: float) -> None:
        """Wait for the nodes to let go of their group, interfaces and volumes."""
        clock = self.aws.clock
        release_by = math.inf
        for _ in clock.tries(patience, most=10):
            # The nodes of a launch that was killed in mid-call may only now become visible.
            # Until they do, their hold on the group is what keeps this loop going.
            if not self.nodes_remain and self._any_node(LIVE):
                self.end_instances()
            if self.nodes_remain:
                self._keep_rest()
                return
            if self._any_node(NOT_TERMINATED):
                release_by = math.inf
                continue
            release_by = min(release_by, clock.monotonic() + RELEASE_SECONDS)
            if self._sweep(_LAST_SWEEP) or clock.monotonic() > release_by:
                break
        else:
            self._sweep(_LAST_SWEEP)
        state.forget(self.cluster_id)

    def _keep_rest(self) -> None:
        for kind in KINDS:
            for resource in self._find(kind):
                self._leave(kind, resource.id, "kept for the nodes that remain")

    def _any_node(self, states: Sequence[str]) -> bool:
        try:
            return any_instance(self.aws, self.cluster_id, states)
        except EfalaunchError:
            return False

    def _find(self, kind: Kind) -> list[Resource]:
        try:
            found = find_resources(self.aws, kind, self.cluster_id)
        except EfalaunchError as error:
            self._leave(kind, _UNLISTED, error_message(error))
            found = []
        unlisted = [Resource(kind, id_) for id_ in self.made.of_kind(kind)]
        return [item for item in dict.fromkeys(found + unlisted) if item not in self.removed]

    def _sweep(self, kinds: Iterable[Kind]) -> bool:
        """Try each thing once. False if waiting would help with some of them."""
        settled = True
        for kind in kinds:
            # What was in use a moment ago may have gone with its node.
            self._clear(kind)
            for resource in self._find(kind):
                settled &= self._remove(resource)
        return settled

    def _remove(self, resource: Resource) -> bool:
        try:
            remove_resource(self.aws, resource)
        except EfalaunchError as error:
            code = error_code(error)
            if code in _IN_USE or (resource.kind, code) == _STALE_ASSOCIATION:
                self._leave(resource.kind, resource.id, f"still in use ({error_message(error)})")
                return False
            if code.endswith("NotFound") or self._unlisted(resource):
                # What we made a moment ago is not gone: EC2 has yet to learn of it.
                if self.aws.clock.monotonic() > self.lag_ends:
                    self.made.ids.pop(resource.id, None)
                return resource.id not in self.made.ids
            self._leave(
                resource.kind, resource.id, f"{error_message(error)} ({code or 'no reply'})"
            )
            return True
        self._done(resource)
        return True

    def _unlisted(self, resource: Resource) -> bool:
        """What someone else has just removed may be refused as denied, not as missing."""
        try:
            return resource not in find_resources(self.aws, resource.kind, self.cluster_id)
        except EfalaunchError:
            return False

    def _done(self, resource: Resource) -> None:
        self.removed[resource] = None
        self.made.ids.pop(resource.id, None)
        self.left.pop((resource.kind, resource.id), None)

    def _clear(self, kind: Kind) -> None:
        self.left = {key: item for key, item in self.left.items() if item.kind != kind}

    def _leave(self, kind: Kind, id_: str, reason: str) -> None:
        self.left[kind, id_] = Leftover(kind, id_, reason)
