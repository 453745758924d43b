"""Elastic IPs and the public addresses that EC2 assigns, all on loopback."""

import sys
from ipaddress import IPv4Address

from efalaunch.sim.account.actions import action
from efalaunch.sim.account.ec2 import catalog
from efalaunch.sim.account.ec2.resources import create, filtered, filters_for, get, remove, select
from efalaunch.sim.account.errors import RefusalError, require
from efalaunch.sim.account.quotas import ELASTIC_IPS, quota
from efalaunch.sim.account.state import ACCOUNT_ID, Region
from efalaunch.sim.account.wire import Json

#: How many releases of a stranded address are refused.
STALE_RELEASES = 3
_LINK = ("AssociationId", "NetworkInterfaceId", "InstanceId", "PrivateIpAddress")


def new_public_address(region: Region) -> str:
    """macOS answers on 127.0.0.1 alone."""
    if sys.platform == "darwin":
        return "127.0.0.1"
    return str(IPv4Address("127.254.0.9") + region.account.serial("public-address") % 65000)


def show_public_address(region: Region, interface: Json, association: Json | None) -> None:
    """Change an interface's public address, in EC2's descriptions and on the nodes."""
    account, before = region.account, interface["Association"]
    interface["Association"] = interface["PrivateIpAddresses"][0]["Association"] = association
    instance_id = (interface["Attachment"] or {}).get("InstanceId")
    if instance_id is None:
        return
    instance = region.tables["instance"][instance_id]
    if interface is instance["primary"]:
        instance["PublicIpAddress"] = association["PublicIp"] if association else None
    if before:
        account.tell_nodes(lambda: account.machines.set_public_address(before["PublicIp"], None))
    if association:
        address = association["PublicIp"]
        account.tell_nodes(lambda: account.machines.set_public_address(address, instance_id))


def attach_address(region: Region, address: Json, interface: Json) -> None:
    """Point an Elastic IP at an interface, undoing what either had before."""
    near = address["NetworkBorderGroup"] == catalog.border_group(
        region, interface["AvailabilityZone"]
    )
    message = "Cannot associate addresses across network border groups"
    require(near, "OperationNotPermitted", message)
    if address["NetworkInterfaceId"]:
        detach_address(region, region.tables["network-interface"][address["NetworkInterfaceId"]])
    detach_address(region, interface)
    address.update(
        AssociationId=region.account.new_id("eipassoc"),
        NetworkInterfaceId=interface["NetworkInterfaceId"],
        InstanceId=(interface["Attachment"] or {}).get("InstanceId"),
        PrivateIpAddress=interface["PrivateIpAddress"],
    )
    link = {key: address[key] for key in ("PublicIp", "AllocationId", "AssociationId")}
    show_public_address(region, interface, link | {"IpOwnerId": ACCOUNT_ID})


def detach_address(region: Region, interface: Json) -> None:
    """Take away an interface's public address, if it has one."""
    if association := interface["Association"]:
        if "AllocationId" in association:
            region.tables["elastic-ip"][association["AllocationId"]].update(dict.fromkeys(_LINK))
        show_public_address(region, interface, None)


def strand_address(region: Region, interface: Json) -> None:
    """Under `eventual-consistency`, the Elastic IP of a dying interface is slow to learn of it."""
    allocation_id = (interface["Association"] or {}).get("AllocationId")
    if allocation_id and region.account.has_fault("eventual-consistency"):
        stale = [interface["NetworkInterfaceId"]] * STALE_RELEASES
        region.tables["elastic-ip"][allocation_id]["stale"] = stale


def _target(region: Region, params: Json) -> Json:
    message = "You may specify either an instance ID or a network interface ID, but not both"
    by_instance = "InstanceId" in params
    require(by_instance != ("NetworkInterfaceId" in params), "InvalidParameterCombination", message)
    if by_instance:
        instance = get(region, "instance", params["InstanceId"])
        message = (
            f"There are multiple interfaces attached to instance '{instance['InstanceId']}'. "
            "Please specify an interface ID for the operation instead."
        )
        require(len(instance["NetworkInterfaces"]) <= 1, "InvalidInstanceID", message)
        interface: Json = instance["primary"]
    else:
        interface = get(region, "network-interface", params["NetworkInterfaceId"])
    if instance_id := (interface["Attachment"] or {}).get("InstanceId"):
        state = region.tables["instance"][instance_id]["State"]["Name"]
        message = (
            f"The {state} instance '{instance_id}' is not in a valid state for this operation."
        )
        code = "InvalidInstanceID" if by_instance else "IncorrectInstanceState"
        require(state in ("running", "stopped"), code, message)
    return interface


@action("ec2")
def allocate_address(region: Region, params: Json) -> Json:
    room = len(region.tables["elastic-ip"]) < quota(region.account, ELASTIC_IPS)
    require(room, "AddressLimitExceeded", "The maximum number of addresses has been reached.")
    message = "The address is not in a pool that this account owns"
    require("Address" not in params, "InvalidAddress.NotFound", message)
    group = params.get("NetworkBorderGroup", region.name)
    known = {catalog.border_group(region, zone) for zone in catalog.zone_ids(region)}
    require(group in known, "InvalidParameterValue", f"Invalid network border group: {group}")
    fields = {"PublicIp": new_public_address(region), "Domain": "vpc", **dict.fromkeys(_LINK)}
    fields.update(PublicIpv4Pool="amazon", NetworkBorderGroup=group)
    return create(region, "elastic-ip", params, fields)


@action("ec2")
def associate_address(region: Region, params: Json) -> Json:
    address = get(region, "elastic-ip", params.get("AllocationId"))
    interface = _target(region, params)
    message = "An efa-only network interface has no IP address to associate with"
    require(interface["PrivateIpAddress"], "InvalidParameterValue", message)
    routed = any(g.get("VpcId") == interface["VpcId"] for g in region.all("internet-gateway"))
    message = f"Network {interface['VpcId']} is not attached to any internet gateway"
    require(routed, "Gateway.NotAttached", message)
    if address["NetworkInterfaceId"] != interface["NetworkInterfaceId"]:
        free = not address["AssociationId"] or params.get("AllowReassociation", True)
        message = f"resource {address['AllocationId']} is already associated"
        require(free, "Resource.AlreadyAssociated", message)
        attach_address(region, address, interface)
    return {"AssociationId": address["AssociationId"]}


@action("ec2")
def disassociate_address(region: Region, params: Json) -> Json:
    wanted = params.get("AssociationId", "")
    for address in region.all("elastic-ip"):
        if address["AssociationId"] == wanted:
            detach_address(
                region, region.tables["network-interface"][address["NetworkInterfaceId"]]
            )
            return {}
    raise RefusalError(
        "InvalidAssociationID.NotFound", f"The association ID '{wanted}' does not exist"
    )


@action("ec2")
def release_address(region: Region, params: Json) -> Json:
    address = get(region, "elastic-ip", params.get("AllocationId"))
    found = params.get("NetworkBorderGroup", region.name) == address["NetworkBorderGroup"]
    require(found, "InvalidAddress.NotFound", f"Address {address['PublicIp']} not found.")
    if address.get("stale") and region.account.has_fault("eventual-consistency"):
        get(region, "network-interface", address["stale"].pop())
    message = f"Address {address['PublicIp']} is in use."
    require(not address["AssociationId"], "InvalidIPAddress.InUse", message)
    remove(region, "elastic-ip", address)
    return {}


@action("ec2")
def describe_addresses(region: Region, params: Json) -> Json:
    addresses = select(region, "elastic-ip", params, "AllocationIds")
    if wanted := set(params.get("PublicIps", ())):
        addresses = [address for address in addresses if address["PublicIp"] in wanted]
        require(len(addresses) >= len(wanted), "InvalidAddress.NotFound", "Address not found.")
    paths = filters_for("AllocationId", "PublicIp", "Domain", "NetworkBorderGroup", *_LINK)
    return {"Addresses": filtered(addresses, params, paths)}
