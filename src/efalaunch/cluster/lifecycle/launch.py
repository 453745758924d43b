"""Carrying out a plan: one cluster in one zone, or nothing at all."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from efalaunch.aws import resources
from efalaunch.aws.errors import NO_CAPACITY, error_code, error_message
from efalaunch.aws.instances import Instance, terminate
from efalaunch.aws.reservations import describe_reservation
from efalaunch.aws.session import Aws
from efalaunch.cluster.connect import state
from efalaunch.cluster.lifecycle import batch
from efalaunch.cluster.lifecycle.inventory import cluster_from
from efalaunch.cluster.lifecycle.teardown import tear_down, warn_of_leftovers
from efalaunch.cluster.plan import naming
from efalaunch.cluster.plan.preflight import name_taken
from efalaunch.cluster.plan.request import LaunchPlan, Placement
from efalaunch.errors import CapacityError, EfalaunchError, UsageError
from efalaunch.model import tags
from efalaunch.model.cluster import Cluster
from efalaunch.model.findings import Finding
from efalaunch.model.progress import Progress
from efalaunch.util.durations import format_duration
from efalaunch.util.text import plural


def check_preflight(plan: LaunchPlan) -> None:
    """Refuse a plan that has errors."""
    errors = [finding for finding in plan.preflight if finding.severity == "error"]
    if errors:
        raise UsageError(
            f"Preflight found {plural(len(errors), 'problem')}, so nothing was launched.",
            findings=errors,
        )


def launch(aws: Aws, plan: LaunchPlan, progress: Progress) -> Cluster:
    """Return once every node runs and can be reached. On any failure, leave nothing."""
    check_preflight(plan)
    give_up_at = aws.clock.monotonic() + (plan.options.wait or 0)
    _wait_for_reservation(aws, plan, give_up_at, progress)
    try:
        return _launch(aws, plan, give_up_at, progress)
    except BaseException as error:
        hurry = not isinstance(error, Exception)
        if isinstance(error, EfalaunchError) and aws.made[plan.id].of_kind("instance"):
            progress.warn("The launch failed, so its nodes are being removed.")
        warn_of_leftovers(tear_down(aws, progress, plan.id, hurry=hurry), progress)
        if isinstance(error, EfalaunchError):
            better = batch.explained(error, plan, plan.count)
            if better is not error:
                raise better from error
        raise


def _wait_for_reservation(
    aws: Aws, plan: LaunchPlan, give_up_at: float, progress: Progress
) -> None:
    """Before anything is made, since a block may be hours away."""
    reservation, count = plan.reservation, plan.count
    if reservation is None or (reservation.state == "active" and reservation.free >= count):
        return
    progress.phase(f"Waiting for {reservation.id}")
    for _ in aws.clock.tries(give_up_at - aws.clock.monotonic(), first=1, most=30):
        reservation = describe_reservation(aws, reservation.id)
        if reservation.state == "active" and reservation.free >= count:
            return
        if reservation.state != "active" and not reservation.upcoming:
            break
    raise CapacityError(
        f"{reservation.id} is {reservation.state}, with {reservation.free} of the {count} "
        "instances free, so nothing was launched.",
        "Try again with a longer --wait.",
    )


def _launch(aws: Aws, plan: LaunchPlan, give_up_at: float, progress: Progress) -> Cluster:
    progress.phase("Launching")
    state.store_private_key(plan.id, plan.key.private)
    _claim_name(aws, plan)
    group_id = resources.create_group(aws, naming.group_name(plan.id), plan.vpc_id, plan.tags)
    if plan.ssh_sources:
        resources.admit_ssh(aws, group_id, plan.ssh_ports, plan.ssh_sources)
    if plan.options.security_group:
        resources.close_egress(aws, group_id)

    search = _Search(aws, plan, group_id, progress)
    instances, address = search.run(give_up_at), search.address
    cluster = replace(cluster_from(aws.region, instances), ssh_group_id=group_id)
    if address is None:
        return cluster
    first, *rest = cluster.nodes
    resources.associate_address(aws, address[0], first.primary_interface_id or "")
    return replace(cluster, nodes=(replace(first, public_address=address[1]), *rest))


def _claim_name(aws: Aws, plan: LaunchPlan) -> None:
    key_name = naming.key_pair_name(plan.name)
    if not resources.claim_key_pair(aws, key_name, plan.key.public, plan.tags):
        owner = (resources.key_pair_tags(aws, key_name) or {}).get(tags.OWNER)
        finding = name_taken(plan.name, owner, has_nodes=False)
        raise UsageError(
            f"The name {plan.name} is in use, so nothing was launched.", findings=[finding]
        )


class _Search:
    """Tries each zone in turn, and goes round again for as long as --wait allows."""

    def __init__(self, aws: Aws, plan: LaunchPlan, group_id: str, progress: Progress) -> None:
        self.aws, self.plan, self.group_id, self.progress = aws, plan, group_id, progress
        self.attempts = 0
        self.refusals: dict[str, str] = {}
        #: The Elastic IP's allocation id and address, on the public route.
        self.address: tuple[str, str] | None = None
        self._border_group: str | None = None

    def run(self, give_up_at: float) -> list[Instance]:
        """The running nodes."""
        clock, placements = self.aws.clock, self.plan.placements
        for round_number in clock.tries(give_up_at - clock.monotonic(), first=2, most=60):
            if round_number == 1:
                self.progress.phase("Waiting for capacity")
            worth_repeating = []
            for placement in placements:
                outcome = self._try(placement)
                if isinstance(outcome, list):
                    return outcome
                if outcome:
                    worth_repeating.append(placement)
            placements = tuple(worth_repeating)
            if not placements:
                break
        raise self._no_capacity()

    def _try(self, placement: Placement) -> list[Instance] | bool:
        """The nodes, or else whether the zone may have room later."""
        aws, plan = self.aws, self.plan
        if plan.route == "public":
            self._hold_address(placement.border_group)
        now = aws.clock.now()
        request = plan.request_for(
            placement, plan.deadline_from(now), ssh_group_id=self.group_id, attempt=self.attempts
        )
        self.attempts += 1
        try:
            ids = batch.send(aws, plan.id, request)
        except EfalaunchError as error:
            code = error_code(error)
            if code not in batch.ZONAL and not _group_is_elsewhere(error):
                raise
            self._refused(placement, f"{error_message(error).partition('. ')[0]} ({code})")
            return code in NO_CAPACITY
        try:
            return self._see_started(placement, ids, now)
        except batch.NodesDiedError as error:
            # The survivors were billed, so another go needs the user's word that it is wanted.
            if plan.options.wait is None or not error.for_lack_of_capacity:
                raise
            batch.end_batch(aws, plan.id, 0, ids)
            self._refused(placement, error.message.rstrip("."))
            batch.wait_until_terminated(aws, plan.id, set(ids))
            return True

    def _hold_address(self, border_group: str | None) -> None:
        """Hold one that this zone's nodes can take. It comes first, as its quota may be full."""
        if self.address and border_group != self._border_group:
            resources.release_unused_address(self.aws, self.plan.id, self.address[0])
            self.address = None
        if self.address is None:
            self.address = resources.allocate_address(self.aws, self.plan.tags, border_group)
            self._border_group = border_group

    def _see_started(
        self, placement: Placement, ids: Sequence[str], since: datetime
    ) -> list[Instance]:
        price = placement.node_hourly_usd
        self.progress.billing(price and price * len(ids), since)
        self.progress.note(
            f"Launched {self.plan.name}: {len(ids)} x {self.plan.instance_type.name} "
            f"in {placement.zone}, with the {placement.layout.name} layout."
        )
        instances = batch.wait_until_running(self.aws, self.plan.id, ids, self.progress)
        # Should an unanswered request have been carried out after all, its nodes go now.
        strays = {instance.id for instance in instances} - set(ids)
        terminate(self.aws, self.plan.id, sorted(strays))
        return [instance for instance in instances if instance.id not in strays]

    def _refused(self, placement: Placement, why: str) -> None:
        if placement.zone not in self.refusals:
            self.progress.note(f"{placement.zone} could not take the nodes.")
        self.refusals[placement.zone] = why

    def _no_capacity(self) -> CapacityError:
        plan = self.plan
        lines = [f"{z}: {why}" for z, why in sorted({**plan.passed_over, **self.refusals}.items())]
        waited = f" in {format_duration(plan.options.wait)}" if plan.options.wait else ""
        summary = f"No zone had capacity for {plan.count} x {plan.instance_type.name}{waited}."
        remedy = (
            "Keep trying with --wait 2h, look for a Capacity Block with `efalaunch capacity`, "
            "or try --placement-group none, fewer nodes or another --region."
        )
        return CapacityError(
            summary,
            remedy,
            [Finding(id="no-capacity", severity="error", summary=line) for line in lines],
        )


def _group_is_elsewhere(error: EfalaunchError) -> bool:
    """A cluster placement group that has instances is tied to their zone."""
    said = error_message(error).lower()
    return "placement group" in said and "availability zone" in said
