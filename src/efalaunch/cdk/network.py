"""A VPC for EFA clusters: a large subnet and a placement group in each zone."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import jsii
from aws_cdk import Aws, CfnTag, Fn, Stack
from aws_cdk import aws_ec2 as ec2
from constructs import Construct, DependencyGroup

from efalaunch.cdk.nag import accept
from efalaunch.cdk.security_group import ANYWHERE, EfaSecurityGroup
from efalaunch.cdk.switches import Switch, both, only_if, value_if
from efalaunch.model.stacks import (
    DEFAULT_PRIVATE_CIDR,
    DEFAULT_VPC_CIDR,
    MAX_LOCAL_ZONES,
    MAX_ZONES,
)

#: A /19 has 8,187 usable addresses: 255 nodes at 32 each.
SUBNET_HOST_BITS = 13
SSH_PORT = 22


@dataclass(frozen=True)
class Zone:
    """An Availability Zone or Local Zone to build in."""

    name: str
    used: Switch = True


def _zones(given: Sequence[str | Zone]) -> list[Zone]:
    return [Zone(zone) if isinstance(zone, str) else zone for zone in given]


def _named(*words: str) -> list[CfnTag]:
    return [CfnTag(key="Name", value="-".join((Aws.STACK_NAME, *words)))]


class ZoneSubnet(Construct):
    """The /19 that a zone's position gives it in `block`, so adding a zone moves no other."""

    def __init__(
        self, scope: Construct, id: str, *, zone: str, position: int, block: str, routes: "Routes"
    ) -> None:
        super().__init__(scope, id)
        self.routes = routes
        # Deployed subnets must keep the very same expression: a new CidrBlock replaces a subnet.
        blocks = MAX_ZONES if position < MAX_ZONES else MAX_ZONES + MAX_LOCAL_ZONES
        self.cidr = Fn.select(position, Fn.cidr(block, blocks, str(SUBNET_HOST_BITS)))
        self.subnet_id = ec2.CfnSubnet(
            self,
            "Resource",
            vpc_id=routes.vpc_id,
            availability_zone=zone,
            cidr_block=self.cidr,
            tags=_named(routes.kind, zone),
        ).ref
        ec2.CfnSubnetRouteTableAssociation(
            self, "Routes", subnet_id=self.subnet_id, route_table_id=routes.table_id
        )


class Routes(Construct):
    """A route table whose default route is an internet gateway or a NAT gateway."""

    def __init__(
        self,
        scope: Construct,
        id: str,
        *,
        vpc_id: str,
        gateway_id: str | None = None,
        nat_gateway_id: str | None = None,
    ) -> None:
        super().__init__(scope, id)
        self.vpc_id = vpc_id
        self.kind = "public" if gateway_id else "private"
        self.table_id = ec2.CfnRouteTable(
            self, "Resource", vpc_id=vpc_id, tags=_named(self.kind)
        ).ref
        self.default = ec2.CfnRoute(
            self,
            "Out",
            route_table_id=self.table_id,
            destination_cidr_block=ANYWHERE,
            gateway_id=gateway_id,
            nat_gateway_id=nat_gateway_id,
        )


class ConnectEndpoint(Construct):
    """An Instance Connect Endpoint that may reach SSH on the nodes of a group, and nothing else."""

    def __init__(
        self, scope: Construct, id: str, *, vpc_id: str, subnet_id: str, node_group_id: str
    ) -> None:
        super().__init__(scope, id)
        group = ec2.CfnSecurityGroup(
            self,
            "Group",
            group_description="Instance Connect Endpoint: SSH to the EFA nodes",
            vpc_id=vpc_id,
            security_group_egress=[
                ec2.CfnSecurityGroup.EgressProperty(
                    ip_protocol="tcp",
                    from_port=SSH_PORT,
                    to_port=SSH_PORT,
                    destination_security_group_id=node_group_id,
                    description="SSH to the nodes",
                )
            ],
        )
        ec2.CfnSecurityGroupIngress(
            self,
            "NodeIngress",
            group_id=node_group_id,
            ip_protocol="tcp",
            from_port=SSH_PORT,
            to_port=SSH_PORT,
            source_security_group_id=group.attr_group_id,
            description="SSH from the Instance Connect Endpoint",
        )
        self.endpoint_id = ec2.CfnInstanceConnectEndpoint(
            self,
            "Tunnel",
            subnet_id=subnet_id,
            security_group_ids=[group.attr_group_id],
            preserve_client_ip=False,
        ).ref


@jsii.implements(ec2.IConnectable)
class EfaNetwork(Construct):
    """The VPC, its subnets, placement groups, S3 endpoint and EFA security group.

    `cidr` and `private_cidr` are /16s. Only `nat` costs money while idle. `zones` defaults to the
    stack's. The account must have opted in to each of `local_zones`.
    """

    def __init__(
        self,
        scope: Construct,
        id: str,
        *,
        zones: Sequence[str | Zone] | None = None,
        local_zones: Sequence[str | Zone] = (),
        cidr: str = DEFAULT_VPC_CIDR,
        nat: Switch = False,
        private_cidr: str = DEFAULT_PRIVATE_CIDR,
        connect_endpoint: Switch = False,
    ) -> None:
        super().__init__(scope, id)
        regular = _zones(Stack.of(self).availability_zones[:MAX_ZONES] if zones is None else zones)
        local = _zones(local_zones)
        if not 1 <= len(regular) <= MAX_ZONES or regular[0].used is not True:
            raise ValueError(f"Give 1 to {MAX_ZONES} zones, the first of them always used.")
        if len(local) > MAX_LOCAL_ZONES:
            raise ValueError(f"Give up to {MAX_LOCAL_ZONES} Local Zones.")
        #: The Local Zones come last. The lists below are in the same order.
        self.zones = [*regular, *local]
        self._positions = {**dict(enumerate(regular)), **dict(enumerate(local, MAX_ZONES))}
        self._public: list[ZoneSubnet] = []
        self._private: list[ZoneSubnet] = []
        self._cidr = cidr
        self.cfn_vpc = ec2.CfnVPC(
            self,
            "Vpc",
            cidr_block=cidr,
            enable_dns_hostnames=True,
            enable_dns_support=True,
            tags=_named(),
        )
        accept(self.cfn_vpc, "VPC7", "Flow logs cost money while idle, and nothing here may.")
        self.security_group = EfaSecurityGroup(self, "EfaGroup", vpc_id=self.cfn_vpc.ref)
        self.public_subnet_ids: list[str] = []
        self.placement_groups: list[str] = []
        #: Each zone's private subnet, and the switch under which it exists.
        self.private_subnets: list[tuple[str, Switch]] = []
        self.connect_endpoint_id: str | None = None

        public = self._add_public_side(cidr)
        tables = [public.table_id]
        if nat is not False:
            tables.append(value_if(nat, self._add_private_side(private_cidr, nat, public).table_id))
        ec2.CfnVPCEndpoint(
            self,
            "S3Endpoint",
            vpc_id=self.cfn_vpc.ref,
            service_name=f"com.amazonaws.{Aws.REGION}.s3",
            vpc_endpoint_type="Gateway",
            route_table_ids=tables,
        )
        if connect_endpoint is not False:
            endpoint = ConnectEndpoint(
                self,
                "Connect",
                vpc_id=self.cfn_vpc.ref,
                subnet_id=self.public_subnet_ids[0],
                node_group_id=self.security_group.group_id,
            )
            only_if(connect_endpoint, endpoint)
            self.connect_endpoint_id = endpoint.endpoint_id

    @property
    def connections(self) -> ec2.Connections:
        """The EFA security group's, and so the nodes'."""
        return self.security_group.connections

    @cached_property
    def vpc(self) -> ec2.IVpc:
        """For other constructs. It leaves out subnets that depend on a CloudFormation condition."""
        vpc = ec2.Vpc.from_vpc_attributes(
            self,
            "ImportedVpc",
            vpc_id=self.cfn_vpc.ref,
            vpc_cidr_block=self._cidr,
            availability_zones=[zone.name for zone in self.zones if zone.used is True],
            public_subnet_ids=[subnet.subnet_id for subnet in self._public],
            public_subnet_route_table_ids=[subnet.routes.table_id for subnet in self._public],
            public_subnet_ipv4_cidr_blocks=[subnet.cidr for subnet in self._public],
            private_subnet_ids=[subnet.subnet_id for subnet in self._private] or None,
            private_subnet_route_table_ids=[s.routes.table_id for s in self._private] or None,
            private_subnet_ipv4_cidr_blocks=[subnet.cidr for subnet in self._private] or None,
        )
        # An imported subnet would tell what waits for its way to the internet that it has one.
        for imported, own in zip(
            (*vpc.public_subnets, *vpc.private_subnets),
            (*self._public, *self._private),
            strict=True,
        ):
            for scope in (imported, vpc):
                waits_for = cast(DependencyGroup, scope.internet_connectivity_established)
                waits_for.add(own, own.routes.default)
        return vpc

    def _add_public_side(self, cidr: str) -> Routes:
        gateway = ec2.CfnInternetGateway(self, "Gateway", tags=_named())
        attachment = ec2.CfnVPCGatewayAttachment(
            self, "GatewayAttachment", vpc_id=self.cfn_vpc.ref, internet_gateway_id=gateway.ref
        )
        routes = Routes(self, "PublicRoutes", vpc_id=self.cfn_vpc.ref, gateway_id=gateway.ref)
        routes.default.node.add_dependency(attachment)
        for position, zone in self._positions.items():
            subnet = ZoneSubnet(
                self,
                f"Public{position + 1}",
                zone=zone.name,
                position=position,
                block=cidr,
                routes=routes,
            )
            # A cluster placement group binds to the zone of its first instance.
            group = ec2.CfnPlacementGroup(self, f"Placement{position + 1}", strategy="cluster")
            only_if(zone.used, subnet)
            only_if(zone.used, group)
            self.public_subnet_ids.append(subnet.subnet_id)
            if zone.used is True:
                self._public.append(subnet)
            self.placement_groups.append(group.ref)
        return routes

    def _add_private_side(self, cidr: str, nat: Switch, public: Routes) -> Routes:
        shared = Construct(self, "Nat")
        block = ec2.CfnVPCCidrBlock(shared, "Block", vpc_id=self.cfn_vpc.ref, cidr_block=cidr)
        # One gateway serves every zone: one each could exceed the quota of 5 Elastic IPs.
        address = ec2.CfnEIP(shared, "Address", domain="vpc", tags=_named("nat"))
        address.node.add_dependency(public.default)
        gateway = ec2.CfnNatGateway(
            shared,
            "Gateway",
            allocation_id=address.attr_allocation_id,
            subnet_id=self.public_subnet_ids[0],
            tags=_named(),
        )
        routes = Routes(shared, "Routes", vpc_id=self.cfn_vpc.ref, nat_gateway_id=gateway.ref)
        only_if(nat, shared)
        for position, zone in self._positions.items():
            subnet = ZoneSubnet(
                self,
                f"Private{position + 1}",
                zone=zone.name,
                position=position,
                block=cidr,
                routes=routes,
            )
            subnet.node.add_dependency(block)
            used = both(self, f"HasPrivate{position + 1}", nat, zone.used)
            only_if(used, subnet)
            self.private_subnets.append((subnet.subnet_id, used))
            if used is True:
                self._private.append(subnet)
        return routes
