"""`efalaunch infra deploy`, `status` and `destroy`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

from efalaunch.cli.output import Output, Yes, table
from efalaunch.cli.prompts import confirm
from efalaunch.model import stacks as names
from efalaunch.model.options import AwsOptions

if TYPE_CHECKING:
    from efalaunch.aws.stack_plan import Failure
    from efalaunch.aws.stacks import StackState

Nat = Annotated[
    bool | None,
    typer.Option(
        "--nat/--no-nat", help="Add private subnets and a NAT gateway, which is billed by the hour."
    ),
]
ConnectEndpoint = Annotated[
    bool | None,
    typer.Option(
        "--connect-endpoint/--no-connect-endpoint",
        help="Add an Instance Connect Endpoint, for --connect eice.",
    ),
]
VpcCidr = Annotated[
    str | None,
    typer.Option(metavar="CIDR", help=f"The VPC's /16. Default: {names.DEFAULT_VPC_CIDR}."),
]
PrivateCidr = Annotated[
    str | None,
    typer.Option(
        metavar="CIDR", help=f"The private subnets' /16. Default: {names.DEFAULT_PRIVATE_CIDR}."
    ),
]
GatewayZone = Annotated[
    str | None,
    typer.Option(
        metavar="ZONE", help="Where the NAT gateway and the endpoint go. Default: the first zone."
    ),
]


def deploy(
    account: AwsOptions,
    output: Output,
    nat: Nat = None,
    connect_endpoint: ConnectEndpoint = None,
    vpc_cidr: VpcCidr = None,
    private_cidr: PrivateCidr = None,
    gateway_zone: GatewayZone = None,
    yes: Yes = False,
) -> None:
    """Create or update the network, security group, IAM and placement groups.

    This is `cdk deploy` without Node. An option that you leave out keeps its deployed value.
    Nothing but --nat costs money while idle.

    Example:
      efalaunch infra deploy --region us-east-2
      efalaunch infra deploy --nat --connect-endpoint
    """
    from efalaunch.aws import stack_deploy
    from efalaunch.aws.session import Aws
    from efalaunch.aws.stack_plan import InfraOptions, is_on, parts_removed

    options = InfraOptions(
        nat=nat,
        connect_endpoint=connect_endpoint,
        vpc_cidr=vpc_cidr,
        private_cidr=private_cidr,
        gateway_zone=gateway_zone,
    )
    aws = Aws(account)
    with output.progress() as progress:
        plan = stack_deploy.plan_deploy(aws, options, progress)
    if nat and not is_on(plan.deployed, names.NAT_PARAMETER):
        confirm(f"Add a NAT gateway in {aws.region}, billed by the hour even while idle?", yes)
    if removed := parts_removed(plan.deployed, plan.parameters):
        confirm(f"Remove {' and '.join(removed)} from {aws.region}?", yes)
    with output.progress() as progress:
        change, state = stack_deploy.deploy(aws, plan, progress)
    document = {**_document(aws.region, state), "change": change}
    headline = f"The {names.STACK} stack in {aws.region} " + (
        "is up to date." if change == "unchanged" else f"was {change}."
    )
    next_step = "Next: efalaunch up --type p5.48xlarge --count 2 --dry-run"
    output.emit(document, lambda: "\n\n".join([headline, *_resources(document), next_step]))


def status(account: AwsOptions, output: Output) -> None:
    """Show the infrastructure, or why its last deployment failed.

    Example:
      efalaunch infra status --query operator_policy_arn
    """
    from efalaunch.aws.session import Aws
    from efalaunch.aws.stack_plan import remedy_for
    from efalaunch.aws.stack_watch import failures_of
    from efalaunch.aws.stacks import describe_stack

    aws = Aws(account)
    state = describe_stack(aws)
    troubled = state and ("ROLLBACK" in state.status or "FAILED" in state.status)
    failures = failures_of(aws, state) if state and troubled else []
    document = _document(aws.region, state, failures)
    where = f"The {names.STACK} stack in {aws.region}"
    lines = [
        f"{where} is {state.status}."
        if state
        else f"{where} is not deployed. Run `efalaunch infra deploy`.",
        *(f"  {failure.resource}: {failure.reason}" for failure in failures),
        remedy_for(failures),
    ]
    output.emit(document, lambda: "\n\n".join(["\n".join(lines).strip(), *_resources(document)]))


def destroy(account: AwsOptions, output: Output, yes: Yes = False) -> None:
    """Delete the infrastructure. Refused while any cluster uses it.

    Example:
      efalaunch infra destroy --region us-east-2 --yes
    """
    from efalaunch.aws import stack_deploy
    from efalaunch.aws.session import Aws

    aws = Aws(account)
    with output.progress() as progress:
        state = stack_deploy.plan_destroy(aws, progress)
    if state:
        confirm(f"Delete the {names.STACK} stack, with its VPC and IAM, from {aws.region}?", yes)
        with output.progress() as progress:
            stack_deploy.destroy(aws, state, progress)
    outcome = "was deleted" if state else "is not deployed, so there is nothing to delete"
    output.emit(
        {"stack": names.STACK, "region": aws.region, "destroyed": state is not None},
        lambda: f"The {names.STACK} stack in {aws.region} {outcome}.",
    )


def _document(
    region: str, state: "StackState | None", failures: "Sequence[Failure]" = ()
) -> dict[str, Any]:
    from efalaunch.aws.stacks import parse_outputs

    return {
        "stack": names.STACK,
        "region": region,
        "deployed": bool(state and state.usable),
        "status": state.status if state else None,
        "parameters": dict(state.parameters) if state else {},
        "failures": [asdict(failure) for failure in failures],
        **(asdict(parse_outputs(state.outputs)) if state and state.usable else {}),
    }


def _resources(document: dict[str, Any]) -> list[str]:
    if not document["deployed"]:
        return []
    zones = document["zones"]
    has_nat = any(zone["private_subnet_id"] for zone in zones)
    first, *rest = [
        ("VPC", document["vpc_id"]),
        ("EFA security group", document["security_group_id"]),
        ("Instance profile", document["instance_profile_arn"]),
        ("Operator policy", document["operator_policy_arn"]),
        ("Instance Connect Endpoint", document["connect_endpoint_id"] or "none"),
        ("NAT gateway", "one, billed by the hour" if has_nat else "none"),
    ]
    headers = ("ZONE", "PUBLIC SUBNET", "PRIVATE SUBNET", "PLACEMENT GROUP")
    return [table(first, rest), table(headers, [list(zone.values()) for zone in zones])]
