"""VPCs and subnets, and the loopback addresses that stand for theirs.

A VPC keeps the CIDR block that it was given, but one outside 127.0.0.0/8 is shadowed by a /16
inside it. Interfaces get the shadow's addresses, so nothing that dials one leaves the machine.
"""

from ipaddress import IPv4Address, IPv4Network

from efalaunch.sim.account.actions import action, call
from efalaunch.sim.account.ec2 import catalog
from efalaunch.sim.account.ec2.resources import (
    create,
    describe,
    filters_for,
    get,
    remove,
    require_unused,
)
from efalaunch.sim.account.errors import RefusalError, require
from efalaunch.sim.account.state import ACCOUNT_ID, Region
from efalaunch.sim.account.wire import Json

#: The first four addresses of a subnet, and the last.
RESERVED = 5
_LOOPBACK = IPv4Network("127.0.0.0/8")
#: A block from one of these can be added only to a VPC that began in the same one.
_EXCLUSIVE = ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "198.19.0.0/16")


def parse_cidr(text: str) -> IPv4Network:
    """A CIDR block. Like EC2, this clears any host bits."""
    try:
        if "/" in text:
            return IPv4Network(text, strict=False)
    except ValueError:
        pass
    raise RefusalError("InvalidParameterValue", f"CIDR block {text} is malformed")


def take_address(region: Region, subnet: Json, interface: Json, wanted: str | None = None) -> str:
    """Give an interface a free loopback address in a subnet that has one."""
    block, used = subnet["block"], region.account.addresses
    first, size = int(block.network_address) + subnet["shift"] + 4, block.num_addresses - RESERVED
    if wanted:
        subnet["cursor"] = _offset(subnet, wanted)
    for _ in range(size):
        address = str(IPv4Address(first + subnet["cursor"] % size))
        subnet["cursor"] += 1
        if address not in used:
            used[address] = interface
            subnet["AvailableIpAddressCount"] -= 1
            interface["nominal"] = IPv4Address(int(IPv4Address(address)) - subnet["shift"])
            return address
        require(not wanted, "InvalidIPAddress.InUse", f"Address {wanted} is in use.")
    message = f"There are not enough free addresses in subnet '{subnet['SubnetId']}'"
    raise RefusalError("InsufficientFreeAddressesInSubnet", message)


def _offset(subnet: Json, address: str) -> int:
    block: IPv4Network = subnet["block"]
    offset = int(parse_cidr(f"{address}/32").network_address) - int(block.network_address) - 4
    message = f"Address {address} does not fall within the subnet's usable range"
    require(0 <= offset < block.num_addresses - RESERVED, "InvalidParameterValue", message)
    return offset


def _shift(region: Region, block: IPv4Network) -> int:
    """What to add to an address in this block to get its loopback stand-in."""
    if block.subnet_of(_LOOPBACK):
        return 0
    shadow = IPv4Address(f"127.{100 + region.account.serial('shadow') % 150}.0.0")
    return int(shadow) - (int(block.network_address) & 0xFFFF0000)


def _association(region: Region, params: Json) -> Json:
    block = parse_cidr(params.get("CidrBlock", ""))
    require(16 <= block.prefixlen <= 28, "InvalidVpc.Range", f"The CIDR '{block}' is invalid.")
    return {
        "AssociationId": region.account.new_id("vpc-cidr-assoc"),
        "CidrBlock": str(block),
        "CidrBlockState": {"State": "associated"},
        "block": block,
        "shift": _shift(region, block),
    }


def _restricted(block: IPv4Network, present: list[IPv4Network]) -> bool:
    """The VPC guide's table of blocks that cannot be added to a VPC."""

    def within(text: str, *blocks: IPv4Network) -> bool:
        return any(each.subnet_of(IPv4Network(text)) for each in blocks)

    return (
        any(within(home, block) and not within(home, present[0]) for home in _EXCLUSIVE)
        or (within("10.0.0.0/16", block) and within("10.0.0.0/15", *present))
        or within("172.31.0.0/16", block)
    )


@action("ec2")
def associate_vpc_cidr_block(region: Region, params: Json) -> Json:
    vpc, association = get(region, "vpc", params["VpcId"]), _association(region, params)
    clash = any(association["block"].overlaps(a["block"]) for a in vpc["CidrBlockAssociationSet"])
    require(not clash, "CidrConflict", "The CIDR conflicts with another of the VPC's")
    message = f"The CIDR '{association['CidrBlock']}' is restricted."
    present = [a["block"] for a in vpc["CidrBlockAssociationSet"]]
    require(not _restricted(association["block"], present), "InvalidVpc.Range", message)
    vpc["CidrBlockAssociationSet"].append(association)
    return {"VpcId": vpc["VpcId"], "CidrBlockAssociation": association}


@action("ec2")
def disassociate_vpc_cidr_block(region: Region, params: Json) -> Json:
    for vpc in region.all("vpc"):
        for association in vpc["CidrBlockAssociationSet"][1:]:
            if association["AssociationId"] == params["AssociationId"]:
                subnets = (s for s in region.all("subnet") if s["VpcId"] == vpc["VpcId"])
                used = any(s["block"].subnet_of(association["block"]) for s in subnets)
                require(not used, "InvalidCidrBlock.InUse", "The CIDR block has subnets")
                vpc["CidrBlockAssociationSet"].remove(association)
                return {"VpcId": vpc["VpcId"]}
    raise RefusalError("InvalidVpcCidrBlockAssociationID.NotFound", "No such association")


@action("ec2")
def create_vpc(region: Region, params: Json) -> Json:
    association = _association(region, params)
    fields = {
        "CidrBlock": association["CidrBlock"],
        "CidrBlockAssociationSet": [association],
        "State": "available",
        "OwnerId": ACCOUNT_ID,
        "IsDefault": False,
        "InstanceTenancy": "default",
        "attributes": {"EnableDnsSupport": {"Value": True}, "EnableDnsHostnames": {"Value": False}},
    }
    vpc = create(region, "vpc", params, fields)
    vpc_id = vpc["VpcId"]
    table = call(region, "ec2", "CreateRouteTable", VpcId=vpc_id)["RouteTable"]
    main = {"Main": True, "RouteTableId": table["RouteTableId"]}
    main["RouteTableAssociationId"] = region.account.new_id("rtbassoc")
    table["Associations"].append(main | {"AssociationState": {"State": "associated"}})
    about = {"GroupName": "default", "Description": "default VPC security group", "VpcId": vpc_id}
    group_id = call(region, "ec2", "CreateSecurityGroup", **about)["GroupId"]
    group = region.tables["security-group"][group_id]
    group.pop("hidden_until", None)
    rule = {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group_id}]}
    call(region, "ec2", "AuthorizeSecurityGroupIngress", GroupId=group_id, IpPermissions=[rule])
    vpc.update(main_table=table, default_group=group)
    return {"Vpc": vpc}


@action("ec2")
def delete_vpc(region: Region, params: Json) -> Json:
    vpc = get(region, "vpc", params["VpcId"])
    vpc_id, own = vpc["VpcId"], (vpc["main_table"], vpc["default_group"])
    for kind in ("subnet", "security-group", "route-table", "vpc-endpoint", "internet-gateway"):
        others = (item for item in region.all(kind) if not any(item is o for o in own))
        require_unused(vpc_id, (item.get("VpcId") == vpc_id for item in others))
    vpc["default_group"]["GroupName"] = ""
    call(region, "ec2", "DeleteSecurityGroup", GroupId=vpc["default_group"]["GroupId"])
    remove(region, "route-table", vpc["main_table"])
    remove(region, "vpc", vpc)
    return {}


@action("ec2")
def describe_vpcs(region: Region, params: Json) -> Json:
    paths = filters_for("VpcId", "State", "IsDefault", "OwnerId", "CidrBlock", cidr="CidrBlock")
    return describe(region, "vpc", params, "Vpcs", paths | {"isDefault": "IsDefault"})


@action("ec2")
def modify_vpc_attribute(region: Region, params: Json) -> Json:
    attributes = get(region, "vpc", params["VpcId"])["attributes"]
    attributes.update({key: params[key] for key in attributes if key in params})
    return {}


@action("ec2")
def describe_vpc_attribute(region: Region, params: Json) -> Json:
    vpc, key = get(region, "vpc", params["VpcId"]), "E" + params["Attribute"][1:]
    return {"VpcId": vpc["VpcId"], key: vpc["attributes"].get(key, {"Value": False})}


@action("ec2")
def create_subnet(region: Region, params: Json) -> Json:
    vpc, block = get(region, "vpc", params["VpcId"]), parse_cidr(params.get("CidrBlock", ""))
    homes = [a for a in vpc["CidrBlockAssociationSet"] if block.subnet_of(a["block"])]
    require(
        homes and block.prefixlen <= 28, "InvalidSubnet.Range", f"The CIDR '{block}' is invalid."
    )
    siblings = [subnet for subnet in region.all("subnet") if subnet["VpcId"] == vpc["VpcId"]]
    clash = any(block.overlaps(subnet["block"]) for subnet in siblings)
    require(
        not clash, "InvalidSubnet.Conflict", f"The CIDR '{block}' conflicts with another subnet"
    )
    zones = catalog.zone_ids(region)
    named = params.get("AvailabilityZone") or params.get("AvailabilityZoneId")
    zone = catalog.zone_name(region, named or min(catalog.zones(region.name)))
    fields = {
        "VpcId": vpc["VpcId"],
        "CidrBlock": str(block),
        "AvailabilityZone": zone,
        "AvailabilityZoneId": zones[zone],
        "AvailableIpAddressCount": block.num_addresses - RESERVED,
        "State": "available",
        "OwnerId": ACCOUNT_ID,
        "DefaultForAz": False,
        "MapPublicIpOnLaunch": False,
        "Ipv6Native": False,
        "block": block,
        "shift": homes[0]["shift"],
        "cursor": 0,
    }
    subnet = create(region, "subnet", params, fields)
    subnet["SubnetArn"] = region.arn("ec2", f"subnet/{subnet['SubnetId']}")
    return {"Subnet": subnet}


@action("ec2")
def modify_subnet_attribute(region: Region, params: Json) -> Json:
    subnet = get(region, "subnet", params["SubnetId"])
    if "MapPublicIpOnLaunch" in params:
        subnet["MapPublicIpOnLaunch"] = params["MapPublicIpOnLaunch"]["Value"]
    return {}


@action("ec2")
def delete_subnet(region: Region, params: Json) -> Json:
    subnet_id = get(region, "subnet", params["SubnetId"])["SubnetId"]
    require_unused(subnet_id, (i["SubnetId"] == subnet_id for i in region.all("network-interface")))
    for table in region.all("route-table"):
        table["Associations"] = [a for a in table["Associations"] if a.get("SubnetId") != subnet_id]
    del region.tables["subnet"][subnet_id]
    return {}


@action("ec2")
def describe_subnets(region: Region, params: Json) -> Json:
    paths = filters_for(
        "SubnetId", "VpcId", "AvailabilityZone", "AvailabilityZoneId", "CidrBlock", "State",
        "DefaultForAz", "MapPublicIpOnLaunch", "OwnerId", "AvailableIpAddressCount",
    )  # fmt: skip
    return describe(region, "subnet", params, "Subnets", paths)
