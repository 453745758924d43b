"""One RunInstances request seen through: all of its nodes running, or none."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from efalaunch.aws import quotas
from efalaunch.aws.calls import LAG_SECONDS
from efalaunch.aws.created import seen_through
from efalaunch.aws.errors import (
    NO_CAPACITY,
    THROTTLED,
    error_code,
    error_message,
    is_unknown_profile,
    outcome_unknown,
)
from efalaunch.aws.instances import (
    GONE,
    Instance,
    any_instance,
    find_instances,
    run_instances,
    terminate,
)
from efalaunch.aws.session import Aws
from efalaunch.cluster.plan.request import LaunchPlan
from efalaunch.errors import AwsError, CapacityError, EfalaunchError, UsageError
from efalaunch.model import tags
from efalaunch.model.progress import Progress
from efalaunch.util.durations import format_duration
from efalaunch.util.text import name_list, plural

RUNNING_SECONDS = 1200
TERMINATED_SECONDS = 1500
#: EC2 refills its allowance at two instances a second, so a second try of 1,000 waits this long.
THROTTLE_SECONDS = 600
MAX_UNANSWERED = 6

#: Refusals that another zone might not give.
ZONAL = NO_CAPACITY | {"Unsupported", "InsufficientFreeAddressesInSubnet"}
#: Refusals that ending one of our own nodes would lift.
FULL = frozenset(
    {
        "InstanceLimitExceeded",
        "InsufficientFreeAddressesInSubnet",
        "MaxSpotInstanceCountExceeded",
        "NetworkInterfaceLimitExceeded",
        "ReservationCapacityExceeded",
        "VcpuLimitExceeded",
        "VolumeLimitExceeded",
    }
)
_ADVICE = {
    "Client.VolumeLimitExceeded": f"Raise the quota {quotas.GP3_TIB}, or lower --volume-size.",
    "Client.InternalError": "Check that you may use the KMS key that encrypts EBS volumes.",
    "Client.InvalidKMSKey": "Check that you may use the KMS key that encrypts EBS volumes.",
    "Client.InstanceInitiatedShutdown": "Is the deadline too short?",
}


class NodesDiedError(AwsError):
    """EC2 accepted the request and then ended some of its instances."""

    for_lack_of_capacity = False


def send(aws: Aws, cluster_id: str, request: Mapping[str, Any]) -> list[str]:
    """Repeat the very same request, token and all, until EC2 has said yes or no."""
    clock, made = aws.clock, aws.made[cluster_id]
    started, unanswered_before = clock.monotonic(), made.unanswered
    for _ in clock.tries(THROTTLE_SECONDS, first=0.5, most=15):
        try:
            ids = seen_through(
                lambda: run_instances(aws, cluster_id, request),
                meanwhile=lambda: end_batch(aws, cluster_id, _first_node(request)),
            )
        except EfalaunchError as error:
            last = error
            unanswered = made.unanswered - unanswered_before
            lagging = _not_propagated(error) and clock.monotonic() - started < LAG_SECONDS
            silent = outcome_unknown(error) and unanswered < MAX_UNANSWERED
            if not (lagging or silent or error_code(error) in THROTTLED):
                break
        else:
            made.unanswered = unanswered_before  # The token's one answer covers every try.
            return ids
    if made.unanswered > unanswered_before and error_code(last) in ZONAL | FULL:
        # Had the unanswered try succeeded, its token would have brought that answer back. Its
        # nodes would cause just such a refusal, though, so look before trying another zone.
        for _ in clock.tries(10):
            found = [
                i.id for i in _batch(aws, cluster_id, _first_node(request), ("pending", "running"))
            ]
            if len(found) == request["MinCount"]:
                made.unanswered = unanswered_before
                return found
    raise last


def _not_propagated(error: EfalaunchError) -> bool:
    """Our key pair and group are seconds old, and the instance profile may be."""
    return error_code(error) in (
        "InvalidKeyPair.NotFound",
        "InvalidGroup.NotFound",
        "InvalidSecurityGroupID.NotFound",
    ) or (is_unknown_profile(error))


def _first_node(request: Mapping[str, Any]) -> int:
    node_tags = request["TagSpecifications"][0]["Tags"]
    return next(int(tag["Value"]) for tag in node_tags if tag["Key"] == tags.FIRST_NODE)


def _batch(aws: Aws, cluster_id: str, first_node: int, states: Sequence[str]) -> list[Instance]:
    tagged = {tags.CLUSTER_ID: cluster_id, tags.FIRST_NODE: str(first_node)}
    return list(find_instances(aws, tagged, states))


def end_batch(aws: Aws, cluster_id: str, first_node: int, known: Sequence[str] = ()) -> None:
    """Terminate the nodes of one request, whether or not its reply arrived."""
    terminate(aws, cluster_id, known)
    found = _batch(aws, cluster_id, first_node, ("pending", "running", "stopping", "stopped"))
    result = terminate(aws, cluster_id, [instance.id for instance in found])
    for id_, reason in result.refused.items():
        remedy = f"Run `{aws.options.command('down')}`."
        raise AwsError(f"Could not terminate {id_}: {reason}.", remedy)


def wait_until_running(
    aws: Aws, cluster_id: str, ids: Collection[str], progress: Progress
) -> list[Instance]:
    """Every live instance of the cluster, once all of `ids` run. Raises if one never will."""
    wanted, tagged = set(ids), {tags.CLUSTER_ID: cluster_id}
    progress.phase("Starting the nodes", len(wanted))
    running: set[str] = set()
    for _ in aws.clock.tries(RUNNING_SECONDS):
        try:
            if dead := [i for i in find_instances(aws, tagged, GONE) if i.id in wanted]:
                raise _died(dead, len(wanted))
            if any_instance(aws, cluster_id, ["pending"]):
                continue
            instances = list(find_instances(aws, tagged))
        except AwsError as error:
            if isinstance(error, NodesDiedError):
                raise
            continue  # A short outage is no reason to give up nodes that were hard to get.
        ready = {i.id for i in instances if i.state == "running" and i.primary_interface_id}
        progress.advance(len((ready & wanted) - running))
        running |= ready & wanted
        if wanted <= ready:
            return instances
    raise AwsError(
        f"Not all of the nodes were running after {format_duration(RUNNING_SECONDS)}.",
        "Try again, perhaps in another --zone.",
    )


def _died(dead: Sequence[Instance], total: int) -> NodesDiedError:
    reason = Counter(instance.reason for instance in dead).most_common(1)[0][0]
    reason = reason.rstrip(".") or "no reason given"
    error = NodesDiedError(
        f"EC2 terminated {len(dead)} of {plural(total, 'new node')} during the launch "
        f"({name_list(instance.id for instance in dead)}): {reason}.",
        next(
            (advice for start, advice in _ADVICE.items() if reason.startswith(start)),
            "A cluster is all of its nodes or none. Try again, with --wait or in another --zone.",
        ),
    )
    error.for_lack_of_capacity = reason.startswith("Server.")
    return error


def wait_until_terminated(aws: Aws, cluster_id: str, ids: Collection[str]) -> None:
    """Until then they hold their addresses and their places in a reservation."""
    for _ in aws.clock.tries(TERMINATED_SECONDS, most=10):
        going = find_instances(aws, {tags.CLUSTER_ID: cluster_id}, ["shutting-down"])
        if not any(instance.id in ids for instance in going):
            return
    raise AwsError(f"EC2 has still not terminated {name_list(ids)}.", "Try again later.")


def explained(error: EfalaunchError, plan: LaunchPlan, count: int) -> EfalaunchError:
    """A refusal at launch, naming the quota and the need where it is about one."""
    code, name = error_code(error), plan.instance_type.name
    quota = quotas.vcpu_quota(name, plan.options.spot)
    needed = f"{count * plan.instance_type.vcpus} vCPUs"
    if code == "NetworkInterfaceLimitExceeded":
        each = len(plan.placements[0].layout.interfaces)
        quota, needed = quotas.INTERFACES, f"{count * each} network interfaces"
    elif code == "VolumeLimitExceeded":
        quota, needed = quotas.GP3_TIB, f"{count * plan.volume_gib} GiB"
    elif code == "AddressLimitExceeded":
        quota, needed = quotas.ADDRESSES, "1 Elastic IP"
    elif code == "AuthFailure.ServiceLinkedRoleCreationNotPermitted":
        return UsageError(
            "The account has never used Spot, and you may not make the role that it needs.",
            "Have someone run: aws iam create-service-linked-role "
            "--aws-service-name spot.amazonaws.com",
        )
    elif code not in ("VcpuLimitExceeded", "MaxSpotInstanceCountExceeded", "InstanceLimitExceeded"):
        return error
    if quota is None:
        return error
    return CapacityError(
        f"{count} x {name} need {needed}, which the quota {quota} does not leave. "
        f"EC2 said: {error_message(error)} ({code}).",
        f"Free some, or ask for more: {quota.how_to_raise('N')}",
    )
