"""`efalaunch infra deploy`, `status` and `destroy`."""

from collections.abc import Callable
from typing import Annotated, Any

import typer

import efalaunch
from efalaunch.cli.arguments import Yes
from efalaunch.cli.output import Output, table
from efalaunch.cli.progress import Status
from efalaunch.cli.prompts import confirm
from efalaunch.model import stacks as names
from efalaunch.model.options import AwsOptions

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
LocalZone = Annotated[
    list[str] | None,
    typer.Option(
        metavar="ZONE|none",
        help="Add subnets in this Local Zone, or remove all with none; repeatable.",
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
    local_zone: LocalZone = None,
    yes: Yes = False,
) -> None:
    """Create or update the network, security group, IAM and placement groups.

    This is `cdk deploy` without Node. An option that you leave out keeps its deployed value.
    Nothing but --nat costs money while idle.

    Example:
      efalaunch infra deploy --region us-east-2
      efalaunch infra deploy --nat --connect-endpoint
    """
    with output.progress() as progress:
        infra = efalaunch.infra_deploy(
            nat=nat,
            connect_endpoint=connect_endpoint,
            vpc_cidr=vpc_cidr,
            private_cidr=private_cidr,
            gateway_zone=gateway_zone,
            local_zone=local_zone or (),
            aws=account,
            progress=progress,
            approve=_asking(progress, yes),
        )
    document = infra.to_json()
    headline = f"The {names.STACK} stack in {infra.region} " + (
        "is up to date." if infra.change == "unchanged" else f"was {infra.change}."
    )
    next_step = "Next: efalaunch up --type p5.48xlarge --count 2 --dry-run"
    output.emit(document, lambda: "\n\n".join([headline, *_resources(document), next_step]))


def status(account: AwsOptions, output: Output) -> None:
    """Show the infrastructure, or why its last deployment failed.

    Example:
      efalaunch infra status --query operator_policy_arn
    """
    infra = efalaunch.infra_status(aws=account)
    document, state = infra.to_json(), infra.state
    where = f"The {names.STACK} stack in {infra.region}"
    lines = [
        f"{where} is {state.status}."
        if state
        else f"{where} is not deployed. Run `efalaunch infra deploy`.",
        *(f"  {failure.resource}: {failure.reason}" for failure in infra.failures),
        infra.remedy,
    ]
    output.emit(document, lambda: "\n\n".join(["\n".join(lines).strip(), *_resources(document)]))


def destroy(account: AwsOptions, output: Output, yes: Yes = False) -> None:
    """Delete the infrastructure. Refused while any cluster uses it.

    Example:
      efalaunch infra destroy --region us-east-2 --yes
    """
    with output.progress() as progress:
        done = efalaunch.infra_destroy(
            aws=account, progress=progress, approve=_asking(progress, yes)
        )
    outcome = "was deleted" if done.destroyed else "is not deployed, so there is nothing to delete"
    output.emit(done.to_json(), lambda: f"The {names.STACK} stack in {done.region} {outcome}.")


def _asking(progress: Status, yes: bool) -> Callable[[str], None]:
    def approve(question: str) -> None:
        with progress.paused():
            confirm(question, yes)

    return approve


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
