"""Find the long-lived infrastructure through the stack's outputs."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from botocore.exceptions import ClientError

from efalaunch.aws.errors import error_code, translated
from efalaunch.aws.session import Aws
from efalaunch.errors import UsageError
from efalaunch.model import stacks as names

if TYPE_CHECKING:
    from mypy_boto3_cloudformation.type_defs import StackTypeDef

#: States in which the outputs name resources that exist. A failed or running update keeps them.
_USABLE = ("CREATE_COMPLETE", "UPDATE_", "IMPORT_")


@dataclass(frozen=True)
class StackZone:
    """What the stack has in one zone."""

    name: str
    public_subnet_id: str
    private_subnet_id: str | None
    placement_group: str


@dataclass(frozen=True)
class Stacks:
    """The deployed infrastructure."""

    vpc_id: str
    security_group_id: str
    instance_profile_arn: str
    connect_endpoint_id: str | None
    zones: tuple[StackZone, ...]
    node_role_arn: str = ""
    operator_policy_arn: str = ""


@dataclass(frozen=True)
class StackState:
    """The stack as CloudFormation describes it."""

    id: str
    status: str
    reason: str
    parameters: Mapping[str, str]
    outputs: Mapping[str, str]

    @property
    def usable(self) -> bool:
        """Whether clusters can be launched into it."""
        return self.status.startswith(_USABLE)

    @property
    def busy(self) -> bool:
        """Whether an operation is running. A change set under review is not one."""
        return self.status.endswith("_IN_PROGRESS") and self.status != "REVIEW_IN_PROGRESS"


def read_stacks(aws: Aws) -> Stacks | None:
    """The infrastructure in this region, or None if it is not deployed."""
    state = describe_stack(aws)
    if state is None:
        return None
    if not state.usable:
        raise UsageError(
            f"The {names.STACK} stack in {aws.region} is {state.status}.",
            "Wait for it to finish."
            if state.busy
            else "`efalaunch infra status` says why, and `efalaunch infra deploy` tries again.",
        )
    return parse_outputs(state.outputs)


def describe_stack(aws: Aws, name_or_id: str = names.STACK) -> StackState | None:
    """The stack's state, or None if there is no such stack any more."""
    with translated(f"describing the {names.STACK} stack"):
        try:
            found = aws.cloudformation.describe_stacks(StackName=name_or_id)["Stacks"]
        except ClientError as error:
            if error_code(error) == "ValidationError" and "does not exist" in str(error):
                return None
            raise
    return next((_state(s) for s in found if s["StackStatus"] != "DELETE_COMPLETE"), None)


def _state(stack: "StackTypeDef") -> StackState:
    return StackState(
        id=stack["StackId"],
        status=stack["StackStatus"],
        reason=stack.get("StackStatusReason", ""),
        parameters={
            p["ParameterKey"]: p.get("ParameterValue", "") for p in stack.get("Parameters", [])
        },
        outputs={o["OutputKey"]: o["OutputValue"] for o in stack.get("Outputs", [])},
    )


def check_format(outputs: Mapping[str, str]) -> None:
    """Refuse a stack that a later release made."""
    version = outputs.get(names.VERSION_OUTPUT, names.FORMAT_VERSION)
    if version != names.FORMAT_VERSION:
        raise UsageError(
            f"The {names.STACK} stack has format {version}, and this release reads format "
            f"{names.FORMAT_VERSION}.",
            "Upgrade efalaunch.",
        )


def parse_outputs(outputs: Mapping[str, str]) -> Stacks:
    """Read the stack's outputs."""
    check_format(outputs)
    try:
        return Stacks(
            vpc_id=outputs[names.VPC_OUTPUT],
            security_group_id=outputs[names.SECURITY_GROUP_OUTPUT],
            instance_profile_arn=outputs[names.INSTANCE_PROFILE_OUTPUT],
            connect_endpoint_id=outputs.get(names.CONNECT_ENDPOINT_OUTPUT),
            zones=tuple(
                StackZone(
                    name=outputs[names.ZONE_OUTPUT.format(number)],
                    public_subnet_id=outputs[names.PUBLIC_SUBNET_OUTPUT.format(number)],
                    private_subnet_id=outputs.get(names.PRIVATE_SUBNET_OUTPUT.format(number)),
                    placement_group=outputs[names.PLACEMENT_GROUP_OUTPUT.format(number)],
                )
                for number in range(1, names.MAX_ZONES + names.MAX_LOCAL_ZONES + 1)
                if number == 1 or names.ZONE_OUTPUT.format(number) in outputs
            ),
            node_role_arn=outputs.get(names.NODE_ROLE_OUTPUT, ""),
            operator_policy_arn=outputs.get(names.OPERATOR_POLICY_OUTPUT, ""),
        )
    except KeyError as missing:
        raise UsageError(
            f"The {names.STACK} stack has no output {missing}.",
            "Run `efalaunch infra deploy` to bring it up to date.",
        ) from None
