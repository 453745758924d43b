"""Reading the network that a cluster will sit in."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from efalaunch.aws.calls import filters
from efalaunch.aws.errors import translated
from efalaunch.aws.session import Aws

#: Where a subnet's default route leads. Only an address that is public can use a gateway.
WayOut = Literal["gateway", "nat", "none"]


@dataclass(frozen=True)
class Subnet:
    """A subnet, and the room in it."""

    id: str
    vpc_id: str
    zone: str
    zone_id: str
    free_addresses: int
    assigns_public_addresses: bool


@dataclass(frozen=True)
class Group:
    """What a security group's rules mean for EFA."""

    id: str
    vpc_id: str
    #: The groups from which it admits all protocols, and those to which it lets all out.
    all_in_from: frozenset[str]
    all_out_to: frozenset[str]
    #: Whether it lets HTTPS out to any address.
    reaches_internet: bool
    #: Whether it admits anything from any address.
    open_to_world: bool


def describe_subnets(aws: Aws, ids: Sequence[str]) -> dict[str, Subnet]:
    """Those of the subnets that exist. A filter, unlike a list of ids, forgives the others."""
    with translated("describing the subnets"):
        items = aws.ec2.describe_subnets(Filters=filters({"subnet-id": ids}))["Subnets"]
    return {
        item["SubnetId"]: Subnet(
            item["SubnetId"],
            item["VpcId"],
            item["AvailabilityZone"],
            item.get("AvailabilityZoneId", ""),
            item["AvailableIpAddressCount"],
            item.get("MapPublicIpOnLaunch", False),
        )
        for item in items
    }


def parse_group(item: Mapping[str, Any]) -> Group:
    """Read one entry of DescribeSecurityGroups.

    EC2 merges rules of one protocol, so a group may be named alone, beside other groups or beside
    address ranges, with or without ports of -1. No address range matches EFA's packets.
    """

    def peers(rules: Sequence[Mapping[str, Any]]) -> frozenset[str]:
        return frozenset(
            pair["GroupId"]
            for rule in rules
            if str(rule.get("IpProtocol")).lower() in ("-1", "all")
            for pair in rule.get("UserIdGroupPairs", ())
            if "GroupId" in pair
        )

    def anywhere(rule: Mapping[str, Any]) -> bool:
        return any(entry.get("CidrIp") == "0.0.0.0/0" for entry in rule.get("IpRanges", ()))

    def https(rule: Mapping[str, Any]) -> bool:
        protocol = str(rule.get("IpProtocol")).lower()
        return protocol in ("-1", "all") or (
            protocol in ("tcp", "6") and rule.get("FromPort", 0) <= 443 <= rule.get("ToPort", 0)
        )

    inbound, outbound = item.get("IpPermissions", ()), item.get("IpPermissionsEgress", ())
    return Group(
        id=item["GroupId"],
        vpc_id=item.get("VpcId", ""),
        all_in_from=peers(inbound),
        all_out_to=peers(outbound),
        reaches_internet=any(anywhere(rule) and https(rule) for rule in outbound),
        open_to_world=any(map(anywhere, inbound)),
    )


def describe_groups(aws: Aws, ids: Sequence[str]) -> dict[str, Group]:
    """Those of the groups that exist, as they are now."""
    with translated("describing the security groups"):
        answer = aws.ec2.describe_security_groups(Filters=filters({"group-id": ids}))
    return {item["GroupId"]: parse_group(item) for item in answer["SecurityGroups"]}


def way_out(tables: Sequence[Mapping[str, Any]], subnet_id: str) -> WayOut:
    """By the subnet's own route table, or else the VPC's main one."""

    def having(key: str, value: object) -> list[Mapping[str, Any]]:
        return [t for t in tables if any(a.get(key) == value for a in t.get("Associations", ()))]

    for table in (having("SubnetId", subnet_id) or having("Main", True))[:1]:
        for route in table.get("Routes", ()):
            if (
                route.get("DestinationCidrBlock") == "0.0.0.0/0"
                and route.get("State") != "blackhole"
            ):
                # A transit gateway, firewall or appliance is trusted to translate as NAT does.
                return "gateway" if route.get("GatewayId", "").startswith("igw-") else "nat"
    return "none"


def _route_tables(aws: Aws, vpc_id: str) -> Sequence[Mapping[str, Any]]:
    with translated("reading the route tables"):
        pages = aws.ec2.get_paginator("describe_route_tables").paginate(
            Filters=filters({"vpc-id": vpc_id})
        )
        return [table for page in pages for table in page["RouteTables"]]


def describe_ways_out(aws: Aws, vpc_id: str, subnet_ids: Sequence[str]) -> dict[str, WayOut]:
    """By subnet. Empty if no table is visible, as in a VPC that another account shares."""
    tables = _route_tables(aws, vpc_id)
    return {subnet_id: way_out(tables, subnet_id) for subnet_id in subnet_ids if tables}


def leads_to_peer(route: Mapping[str, Any]) -> bool:
    """Whether a route goes to a transit gateway, a peering, a VPN, an appliance or the like."""
    target = route.get("GatewayId") or route.get("NatGatewayId") or ""
    own = target.startswith(("local", "igw-", "nat-", "vpce-"))
    return not own and route.get("State") != "blackhole" and "DestinationCidrBlock" in route


def is_peered(aws: Aws, vpc_id: str) -> bool:
    """Whether the VPC has a route to another private network."""
    tables = _route_tables(aws, vpc_id)
    return any(leads_to_peer(route) for table in tables for route in table.get("Routes", ()))


def vpc_ranges(aws: Aws, vpc_id: str) -> list[str]:
    """The VPC's IPv4 ranges."""
    with translated("describing the VPC"):
        vpc = aws.ec2.describe_vpcs(VpcIds=[vpc_id])["Vpcs"][0]
    further = [
        block["CidrBlock"]
        for block in vpc.get("CidrBlockAssociationSet", ())
        if block.get("CidrBlockState", {}).get("State") == "associated"
    ]
    return list(dict.fromkeys([vpc["CidrBlock"], *further]))


def has_session_manager_endpoint(aws: Aws, vpc_id: str) -> bool:
    """Whether nodes can reach Session Manager without leaving the VPC."""
    with translated("describing the VPC's endpoints"):
        pages = aws.ec2.get_paginator("describe_vpc_endpoints").paginate(
            Filters=filters({"vpc-id": vpc_id})
        )
        return any(
            endpoint["ServiceName"].endswith(".ssmmessages")
            for page in pages
            for endpoint in page["VpcEndpoints"]
        )


def connect_endpoint_groups(aws: Aws, vpc_id: str) -> list[str] | None:
    """The security groups of the VPC's Instance Connect Endpoint; None if it has none ready."""
    with translated("looking for the Instance Connect Endpoint"):
        pages = aws.ec2.get_paginator("describe_instance_connect_endpoints").paginate(
            Filters=filters({"vpc-id": vpc_id})
        )
        for page in pages:
            for endpoint in page["InstanceConnectEndpoints"]:
                if endpoint.get("State", "").startswith(("create-complete", "update-")):
                    return list(endpoint.get("SecurityGroupIds", ()))
    return None


def zone_id_of(aws: Aws, zone: str) -> str:
    """The id, which unlike the name means the same place in every account."""
    with translated("describing the zone"):
        zones = aws.ec2.describe_availability_zones(ZoneNames=[zone])["AvailabilityZones"]
    return zones[0]["ZoneId"] if zones else ""
