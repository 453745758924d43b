"""Follow the stack: wait for it, find out why it failed, and see what depends on it."""

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

from efalaunch.aws.errors import translated
from efalaunch.aws.session import Aws
from efalaunch.aws.stack_plan import Failure
from efalaunch.aws.stacks import StackState, describe_stack
from efalaunch.errors import AwsError
from efalaunch.model import stacks as names
from efalaunch.model import tags
from efalaunch.util.durations import format_duration
from efalaunch.util.text import printable

if TYPE_CHECKING:
    from mypy_boto3_cloudformation.type_defs import StackEventTypeDef
    from mypy_boto3_ec2.type_defs import FilterTypeDef, InstanceTypeDef, TagTypeDef

#: CloudFormation itself keeps trying to delete a subnet that is in use for about 20 minutes.
WAIT_SECONDS = 45 * 60
_MAX_EVENTS = 1000
_STARTS = ("CREATE_IN_PROGRESS", "UPDATE_IN_PROGRESS", "DELETE_IN_PROGRESS")
_ALIVE = ["pending", "running", "shutting-down", "stopping", "stopped"]


def settle(aws: Aws, name_or_id: str) -> StackState | None:
    """Wait until no operation is running. None means that the stack is gone."""
    for _ in aws.clock.tries(WAIT_SECONDS):
        state = describe_stack(aws, name_or_id)
        if state is None or not state.busy:
            return state
    raise AwsError(
        f"CloudFormation is still working on the {names.STACK} stack after "
        f"{format_duration(WAIT_SECONDS)}.",
        "It goes on without us; `efalaunch infra status` shows where it stands.",
    )


def failures_of(aws: Aws, state: StackState) -> list[Failure]:
    """What went wrong in the stack's latest operation, first cause first."""
    failures: list[Failure] = []
    with translated(f"reading the {names.STACK} stack's events"):
        for event in islice(_events(aws, state.id), _MAX_EVENTS):
            status = event.get("ResourceStatus", "")
            reason = " ".join(printable(event.get("ResourceStatusReason", "")).split())[:600]
            if event.get("ResourceType") == "AWS::CloudFormation::Stack":
                if status in _STARTS:
                    break
            elif status.endswith("_FAILED") and "cancelled" not in reason:
                failures.append(Failure(event.get("LogicalResourceId", ""), status, reason))
    if not failures and state.reason:
        return [Failure(names.STACK, state.status, printable(state.reason))]
    return list(dict.fromkeys(reversed(failures)))


def _events(aws: Aws, stack_id: str) -> Iterator["StackEventTypeDef"]:
    """Newest first."""
    paginator = aws.cloudformation.get_paginator("describe_stack_events")
    for page in paginator.paginate(StackName=stack_id):
        yield from page["StackEvents"]


def dependants_of(aws: Aws, state: StackState) -> list[str]:
    """Whatever lives in the stack's VPC or uses its instance profile, whoever owns it, in words."""
    vpc = state.outputs.get(names.VPC_OUTPUT)
    if vpc is None:
        return []
    profile = state.outputs.get(names.INSTANCE_PROFILE_OUTPUT)
    in_vpc: FilterTypeDef = {"Name": "vpc-id", "Values": [vpc]}
    ours: FilterTypeDef = {"Name": "tag-key", "Values": [tags.CLUSTER_ID]}
    with translated("looking for clusters that use the stack"):
        instances = _instances(aws, in_vpc) | {
            id: instance
            for id, instance in _instances(aws, ours).items()
            if profile and instance.get("IamInstanceProfile", {}).get("Arn") == profile
        }
        groups = [
            group
            for page in aws.ec2.get_paginator("describe_security_groups").paginate(
                Filters=[in_vpc, ours]
            )
            for group in page["SecurityGroups"]
        ]
    users = {_cluster(i.get("Tags", [])) or f"instance {id}" for id, i in instances.items()}
    leftovers = {_cluster(g.get("Tags", [])) or g["GroupId"] for g in groups} - users
    return sorted(users) + [f"leftovers of {name}" for name in sorted(leftovers)]


def _instances(aws: Aws, which: "FilterTypeDef") -> dict[str, "InstanceTypeDef"]:
    pages = aws.ec2.get_paginator("describe_instances").paginate(
        Filters=[which, {"Name": "instance-state-name", "Values": _ALIVE}]
    )
    return {
        instance["InstanceId"]: instance
        for page in pages
        for reservation in page["Reservations"]
        for instance in reservation["Instances"]
    }


def _cluster(listed: "list[TagTypeDef]") -> str | None:
    found = {tag["Key"]: tag["Value"] for tag in listed}
    if tags.CLUSTER not in found:
        return None
    return printable(f"cluster {found[tags.CLUSTER]} (owner {found.get(tags.OWNER, 'unknown')})")
