"""Swapping nodes for new ones during `accept`, which still has the plan of its launch."""

from collections.abc import Sequence
from dataclasses import replace

from efalaunch.aws.errors import NO_CAPACITY, error_code
from efalaunch.aws.instances import Instance, find_instances, set_tag, terminate
from efalaunch.aws.session import Aws
from efalaunch.cluster.connect.address import ensure_address
from efalaunch.cluster.lifecycle import batch
from efalaunch.cluster.lifecycle.inventory import carry_over, cluster_from, number_of
from efalaunch.cluster.plan.naming import node_name, node_number
from efalaunch.cluster.plan.request import LaunchPlan
from efalaunch.errors import AwsError, CapacityError, EfalaunchError
from efalaunch.model import tags
from efalaunch.model.cluster import Cluster
from efalaunch.model.progress import Progress
from efalaunch.util.text import name_list

#: A terminated node's place in a reservation or quota takes some minutes to come back.
RELEASE_SECONDS = 1200


def replace_nodes(
    aws: Aws, plan: LaunchPlan, cluster: Cluster, names: Sequence[str], progress: Progress
) -> tuple[Cluster, dict[str, str]]:
    """The cluster with new nodes in place of these, and each old name's new one.

    New nodes are launched first, so that EC2 cannot hand the same hosts back. Only where a
    reservation, quota or subnet is full do the old ones go first. On an error the new nodes are
    terminated, and `refresh` tells whether the old ones are still there.
    """
    names = list(dict.fromkeys(names))
    if not names:
        return cluster, {}
    old = [node.instance_id for node in cluster.nodes if node.name in names and node.instance_id]
    start = _next_number(aws, cluster, names)
    numbers = range(start, start + len(names))
    progress.phase(f"Replacing {name_list(names)}")
    launcher = _Launcher(aws, plan, cluster, numbers, progress)
    try:
        instances = launcher.before_or_after(old)
        now = carry_over(cluster, cluster_from(aws.region, instances))
        if cluster.route == "public":
            now = ensure_address(aws, now, avoid=names)
    except BaseException as error:
        try:
            batch.end_batch(aws, cluster.id, start, launcher.ids)
        except EfalaunchError as second:  # It must not hide the first error, or an interrupt.
            progress.warn(f"Some replacement nodes may remain. {second}")
        if isinstance(error, EfalaunchError):
            raise _explained(error, plan, cluster, len(names)) from error
        raise
    end_nodes(aws, cluster, old)
    now = replace(now, nodes=tuple(node for node in now.nodes if node.instance_id not in old))
    return now, dict(zip(names, map(node_name, numbers), strict=True))


def remove_nodes(aws: Aws, cluster: Cluster, names: Sequence[str], progress: Progress) -> Cluster:
    """The cluster without these nodes, which then no longer count as missing."""
    progress.phase(f"Removing {name_list(names)}")
    if cluster.route == "public":
        cluster = ensure_address(aws, cluster, avoid=names)
    left = tuple(node for node in cluster.nodes if node.name not in names)
    set_tag(
        aws, [node.instance_id for node in left if node.instance_id], tags.COUNT, str(len(left))
    )
    end_nodes(
        aws, cluster, [n.instance_id for n in cluster.nodes if n.name in names and n.instance_id]
    )
    return replace(cluster, nodes=left, count=len(left))


def _next_number(aws: Aws, cluster: Cluster, names: Sequence[str]) -> int:
    """No name is used twice, not even that of a replacement that died."""
    gone = find_instances(aws, {tags.CLUSTER_ID: cluster.id}, ("shutting-down", "terminated"))
    known = [*names, *(node.name for node in cluster.nodes)]
    return 1 + max(cluster.count - 1, *map(node_number, known), *map(number_of, gone))


def end_nodes(aws: Aws, cluster: Cluster, ids: Sequence[str]) -> None:
    """Terminate these instances, or raise."""
    refused = terminate(aws, cluster.id, ids).refused
    if refused:
        raise AwsError(
            f"Could not terminate {name_list(refused)}: {next(iter(refused.values()))}.",
            f"`efalaunch down {cluster.name}` removes the whole cluster.",
        )


def _explained(
    error: EfalaunchError, plan: LaunchPlan, cluster: Cluster, count: int
) -> EfalaunchError:
    if error_code(error) in batch.ZONAL:
        return CapacityError(
            f"{cluster.zone} has no room for {count} more {cluster.instance_type} "
            f"({error_code(error)}).",
            "Give --wait to keep trying, or use a capacity reservation.",
        )
    better = batch.explained(error, plan, count)
    return type(better)(better.message, better.remedy, better.findings)


class _Launcher:
    """Launches the nodes with these numbers beside the cluster's others."""

    def __init__(
        self, aws: Aws, plan: LaunchPlan, cluster: Cluster, numbers: range, progress: Progress
    ) -> None:
        self.aws, self.plan, self.cluster = aws, plan, cluster
        self.numbers, self.progress = numbers, progress
        self.placement = next(p for p in plan.placements if p.subnet_id == cluster.subnet_id)
        self.ids: list[str] = []

    def before_or_after(self, old: Sequence[str]) -> list[Instance]:
        """All live instances, once the new ones run."""
        aws, wait = self.aws, self.plan.options.wait or 0
        if deadline := self.cluster.deadline:
            # The good nodes end at the deadline, and still have tests to run.
            wait = min(wait, max(0.0, (deadline - aws.clock.now()).total_seconds() / 2))
        try:
            self._send(NO_CAPACITY - batch.FULL if not self.plan.reservation else set(), wait)
        except EfalaunchError as error:
            # A full reservation has also been reported as a plain lack of capacity.
            full = batch.FULL | (NO_CAPACITY if self.plan.reservation else set())
            if error_code(error) not in full:
                raise
            self.progress.note(
                f"There is no room for spare nodes ({error_code(error)}), so the old ones go "
                "first. EC2 may hand the same hosts back."
            )
            end_nodes(aws, self.cluster, old)
            batch.wait_until_terminated(aws, self.cluster.id, old)
            self._send(batch.FULL | NO_CAPACITY, max(wait, RELEASE_SECONDS))
        return batch.wait_until_running(aws, self.cluster.id, self.ids, self.progress)

    def _send(self, passing: frozenset[str] | set[str], seconds: float) -> None:
        """Try until the time is up, for as long as the refusal is one that may pass."""
        made = self.aws.made[self.cluster.id]
        for _ in self.aws.clock.tries(seconds, first=2, most=30):
            made.requests += 1
            request = self.plan.request_for(
                self.placement,
                self.cluster.deadline,
                ssh_group_id=self.cluster.ssh_group_id,
                numbers=self.numbers,
                attempt=made.requests,
            )
            try:
                self.ids = batch.send(self.aws, self.cluster.id, request)
                return
            except EfalaunchError as error:
                if error_code(error) not in passing:
                    raise
                last = error
        raise last
