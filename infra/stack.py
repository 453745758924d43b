"""The stack that `cdk deploy` and `efalaunch infra deploy` both deploy.

Every choice is a CloudFormation parameter, and both keep a parameter's earlier value. So either can
update what the other made. Under CDK, a lookup only fills in the zones' defaults.
"""

import re

from aws_cdk import (
    CfnCondition,
    CfnElement,
    CfnOutput,
    CfnParameter,
    Environment,
    Fn,
    LegacyStackSynthesizer,
    Stack,
    Token,
)
from constructs import Construct

from efalaunch.cdk.network import Zone
from efalaunch.cdk.node_role import NodeRole
from efalaunch.cdk.operator_policy import OperatorPolicy
from efalaunch.cdk.switches import Switch
from efalaunch.model import stacks as names
from infra.network import EfaNetwork


class EfalaunchStack(Stack):
    """The network and IAM, with the outputs through which the launcher finds them."""

    def __init__(self, scope: Construct, *, env: Environment | None = None) -> None:
        super().__init__(
            scope,
            names.STACK,
            env=env,
            description="efalaunch: network, placement groups and IAM for EFA clusters",
            analytics_reporting=False,
            # The only synthesizer that names neither the bootstrap roles nor their bucket.
            synthesizer=LegacyStackSynthesizer(),
        )
        connect = self._flag(names.CONNECT_ENDPOINT_PARAMETER, "Add an Instance Connect Endpoint.")
        self.network = EfaNetwork(
            self,
            "Network",
            zones=self._zones(),
            local_zones=[self._local_zone(n + 1) for n in range(names.MAX_LOCAL_ZONES)],
            cidr=self._block(names.VPC_CIDR_PARAMETER, names.DEFAULT_VPC_CIDR, "public"),
            nat=self._flag(names.NAT_PARAMETER, "Add private subnets and an hourly-billed NAT."),
            private_cidr=self._block(
                names.PRIVATE_CIDR_PARAMETER, names.DEFAULT_PRIVATE_CIDR, "private"
            ),
            connect_endpoint=connect,
        )
        self.nodes = NodeRole(self, "Node")
        self.operator = OperatorPolicy(self, "OperatorPolicy", node_roles=[self.nodes])
        self._add_outputs(connect)

    def _allocate_logical_id(self, element: CfnElement) -> str:
        """The construct path without CDK's hash, since people read these ids in stack events."""
        path = [scope.node.id for scope in element.node.scopes[len(self.node.scopes) :]]
        return re.sub("^Network|Resource$", "", "".join(path))

    def _zones(self) -> list[Zone]:
        known = not (Token.is_unresolved(self.account) or Token.is_unresolved(self.region))
        found = names.regular_zones(self.region, self.availability_zones) if known else []
        zones = []
        for number, default in enumerate([*found, *[""] * names.MAX_ZONES][: names.MAX_ZONES], 1):
            name = CfnParameter(
                self,
                names.ZONE_PARAMETER.format(number),
                default=default,
                description="An Availability Zone's name" + (", or empty." if number > 1 else "."),
            ).value_as_string
            used = number == 1 or CfnCondition(
                self, f"HasZone{number}", expression=Fn.condition_not(Fn.condition_equals(name, ""))
            )
            zones.append(Zone(name, used))
        return zones

    def _local_zone(self, number: int) -> Zone:
        key = names.LOCAL_ZONE_PARAMETER.format(number)
        name = CfnParameter(
            self, key, default="", description="A Local Zone that you have opted in to, or empty."
        ).value_as_string
        given = Fn.condition_not(Fn.condition_equals(name, ""))
        return Zone(name, CfnCondition(self, f"Has{key}", expression=given))

    def _block(self, name: str, default: str, kind: str) -> str:
        return CfnParameter(
            self,
            name,
            default=default,
            description=f"The /16 of the {kind} subnets.",
            allowed_pattern=r"^\d{1,3}\.\d{1,3}\.0\.0/16$",
            constraint_description=f"must be a /16, such as {default}",
        ).value_as_string

    def _flag(self, name: str, description: str) -> CfnCondition:
        value = CfnParameter(
            self, name, default="false", allowed_values=["true", "false"], description=description
        ).value_as_string
        return CfnCondition(self, f"Has{name}", expression=Fn.condition_equals(value, "true"))

    def _add_outputs(self, connect: Switch) -> None:
        outputs = Construct(self, "Outputs")

        def add(key: str, value: str | None, switch: Switch = True) -> None:
            if value:
                condition = switch if isinstance(switch, CfnCondition) else None
                CfnOutput(outputs, key, key=key, value=value, condition=condition)

        network = self.network
        add(names.VERSION_OUTPUT, names.FORMAT_VERSION)
        add(names.VPC_OUTPUT, network.cfn_vpc.ref)
        add(names.SECURITY_GROUP_OUTPUT, network.security_group.group_id)
        for at, zone in enumerate(network.zones):
            number = at + 1
            add(names.ZONE_OUTPUT.format(number), zone.name, zone.used)
            add(names.PUBLIC_SUBNET_OUTPUT.format(number), network.public_subnet_ids[at], zone.used)
            add(names.PRIVATE_SUBNET_OUTPUT.format(number), *network.private_subnets[at])
            add(
                names.PLACEMENT_GROUP_OUTPUT.format(number), network.placement_groups[at], zone.used
            )
        add(names.CONNECT_ENDPOINT_OUTPUT, network.connect_endpoint_id, connect)
        add(names.INSTANCE_PROFILE_OUTPUT, self.nodes.profile.attr_arn)
        add(names.NODE_ROLE_OUTPUT, self.nodes.role.role_arn)
        add(names.OPERATOR_POLICY_OUTPUT, self.operator.policy.ref)
