"""RunInstances."""

import base64
import re
from dataclasses import dataclass

from efalaunch.sim.account.actions import action
from efalaunch.sim.account.ec2 import admission, catalog, lifecycle, volumes
from efalaunch.sim.account.ec2.capacity import members_of, placement_group_named
from efalaunch.sim.account.ec2.interfaces import new_interface
from efalaunch.sim.account.ec2.keys import key_named
from efalaunch.sim.account.ec2.layout import Slot, read_layout
from efalaunch.sim.account.ec2.resources import add, get, tags_by_kind
from efalaunch.sim.account.errors import DryRunError, RefusalError, require
from efalaunch.sim.account.state import ACCOUNT_ID, Region, now
from efalaunch.sim.account.wire import Json
from efalaunch.sim.faults import bad_paths, node_faults

MAX_USER_DATA = 16384
#: The whole of EC2's bucket for launched instances.
MAX_COUNT = 1000
_VALUE = "InvalidParameterValue"
_TAGGABLE = ("instance", "volume", "network-interface", "spot-instances-request")


@dataclass(frozen=True)
class _Order:
    """A request that passed validation."""

    params: Json
    demand: admission.Demand
    image: Json
    disks: dict[str, Json]
    tags: dict[str, list[Json]]
    public_key: str | None
    profile: Json | None
    target: Json | None


@action("ec2")
def run_instances(region: Region, params: Json) -> Json:
    if not params.get("DryRun") and (earlier := _replay(region, params)):
        return earlier
    order = _validate(region, params)
    if params.get("DryRun"):
        raise DryRunError
    places = admission.admit(region, params, order.demand, order.target)
    reservation = {"ReservationId": region.account.new_id("r"), "OwnerId": ACCOUNT_ID, "Groups": []}
    instances = []
    for number, place in enumerate(places):
        instance = _new_instance(region, order, place)
        instance.update(AmiLaunchIndex=number, reservation=reservation)
        instances.append(instance)
    if volumes.over_gp3_quota(region):
        for instance in instances:
            instance["doom"] = ("Client.VolumeLimitExceeded", "Volume limit exceeded")
    region.account.random.shuffle(instances)
    reply = reservation | {"Instances": instances}
    if params.get("ClientToken"):
        region.tables["client-token"][_token_key(region, params)] = {
            "params": params,
            "reply": reply,
        }
    return reply


def _token_key(region: Region, params: Json) -> str:
    """Naming a subnet or zone makes a token zonal: in another zone it launches again."""
    subnet_id = (params.get("NetworkInterfaces") or [params])[0].get("SubnetId")
    zone = region.tables["subnet"].get(subnet_id, {}).get("AvailabilityZone")
    return f"{zone}/{params.get('ClientToken')}"


def _replay(region: Region, params: Json) -> Json | None:
    earlier = region.tables["client-token"].get(_token_key(region, params))
    if earlier is None:
        return None
    message = (
        "Arguments on this idempotent request are inconsistent with arguments used in previous "
        "request(s)."
    )
    same = earlier["params"] | {"DryRun": False} == params | {"DryRun": False}
    require(same, "IdempotentParameterMismatch", message)
    states = {lifecycle.state_of(instance) for instance in earlier["reply"]["Instances"]}
    message = "The client token is associated with a terminated instance. Use a different token."
    require("terminated" not in states, "IdempotentInstanceTerminated", message)
    return dict(earlier["reply"])


def _validate(region: Region, params: Json) -> _Order:
    _check_scalars(params)
    info = catalog.type_info(params.get("InstanceType", "m1.small"))
    image = get(region, "image", params.get("ImageId"))
    name, architectures = info["InstanceType"], info["ProcessorInfo"]["SupportedArchitectures"]
    message = (
        f"The architecture '{architectures[-1]}' of the specified instance type does not match "
        f"the architecture '{image['Architecture']}' of the specified AMI."
    )
    require(image["Architecture"] in architectures, _VALUE, message)
    slots = read_layout(region, params, info)
    zone, placement = slots[0].subnet["AvailabilityZone"], params.get("Placement", {})
    named = placement.get("AvailabilityZone") or placement.get("AvailabilityZoneId") or zone
    message = f"Value ({named}) for parameter availabilityZone is invalid. The subnet is in {zone}"
    require(catalog.zone_name(region, named) == zone, _VALUE, message)
    message = (
        f"Your requested instance type ({name}) is not supported in your requested Availability "
        f"Zone ({zone})."
    )
    require(zone in catalog.zones_offering(region, name), "Unsupported", message)
    group = _placement_group(region, placement, info, zone)
    demand = admission.Demand(info, zone, slots, admission.read_market(params, info), group)
    tags = tags_by_kind(region, params, *_TAGGABLE)
    if params.get("MetadataOptions", {}).get("InstanceMetadataTags") == "enabled":
        for key in (tag["Key"] for tag in tags["instance"]):
            message = f"'{key}' is not a valid tag key when tags are in instance metadata."
            require(re.fullmatch(r"[\w+=,.:@-]+", key, re.ASCII), _VALUE, message)
    return _Order(
        params=params,
        demand=demand,
        image=image,
        disks=volumes.read_disks(params, image),
        tags=tags,
        public_key=key_named(region, params["KeyName"])["public"] if "KeyName" in params else None,
        profile=_instance_profile(region, params),
        target=admission.targeted_reservation(region, params, demand),
    )


def _check_scalars(params: Json) -> None:
    message = "The simulator does not launch from launch templates."
    require("LaunchTemplate" not in params, "UnsupportedOperation", message)
    message = "MinCount must be at least 1, and no more than MaxCount."
    require(1 <= params["MinCount"] <= params["MaxCount"], _VALUE, message)
    message = f"At most {MAX_COUNT} instances can be launched at once."
    require(params["MinCount"] <= MAX_COUNT, "ResourceCountExceeded", message)
    token = params.get("ClientToken", "")
    require(
        token.isascii() and len(token) <= 64, _VALUE, "Client tokens are up to 64 ASCII characters"
    )
    behavior = params.get("InstanceInitiatedShutdownBehavior", "stop")
    require(behavior in ("stop", "terminate"), _VALUE, f"Invalid shutdown behavior '{behavior}'")
    tokens = params.get("MetadataOptions", {}).get("HttpTokens", "optional")
    require(tokens in ("optional", "required"), _VALUE, f"Invalid value '{tokens}' for HttpTokens")
    try:
        size = len(base64.b64decode(params.get("UserData", ""), validate=True))
    except ValueError as error:
        raise RefusalError(
            "InvalidUserData.Malformed", "Invalid BASE64 encoding of user data."
        ) from error
    message = f"User data is limited to {MAX_USER_DATA} bytes"
    require(size <= MAX_USER_DATA, "InvalidUserData.Malformed", message)


def _placement_group(region: Region, placement: Json, info: Json, zone: str) -> Json | None:
    name = placement.get("GroupName") or placement.get("GroupId")
    if not name:
        return None
    group = placement_group_named(region, name)
    strategy = group["Strategy"]
    message = f"{strategy} placement groups are not supported by {info['InstanceType']}."
    require(strategy in info["PlacementGroupInfo"]["SupportedStrategies"], "Unsupported", message)
    zones = {member["Placement"]["AvailabilityZone"] for member in members_of(region, group)}
    message = f"The placement group '{name}' has instances in another Availability Zone."
    require(strategy != "cluster" or zones <= {zone}, _VALUE, message)
    return group


def _instance_profile(region: Region, params: Json) -> Json | None:
    given, account = params.get("IamInstanceProfile"), region.account
    if not given:
        return None
    message = (
        "The parameter 'iamInstanceProfile.name' may not be used in combination with "
        "'iamInstanceProfile.arn'"
    )
    require(len(given) == 1, "InvalidParameterCombination", message)
    ((key, value),) = given.items()
    name = value.rpartition("/")[2]
    arns = [a for a in account.iam if ":instance-profile/" in a and a.endswith(f"/{name}")]
    arn = arns[0] if arns else account.moto.instance_profile_arn(name)
    if not params.get("DryRun") and account.strikes_once("eventual-consistency"):
        arn = None
    message = (
        f"Value ({value}) for parameter iamInstanceProfile.{key.lower()} is invalid. Invalid IAM "
        f"Instance Profile {'ARN' if key == 'Arn' else 'name'}"
    )
    require(arn and value == (arn if key == "Arn" else name), _VALUE, message)
    return {"Arn": arn, "Id": "AIPA" + name.encode().hex().upper()[-17:]}


def _new_instance(region: Region, order: _Order, reservation: Json | None) -> Json:
    account, params, demand = region.account, order.params, order.demand
    index, cpus, group = len(account.instances), demand.info["VCpuInfo"], demand.group or {}
    spot = demand.market == "spot"
    fields = {
        **{key: order.image[key] for key in ("ImageId", "Architecture", "RootDeviceName")},
        **{key: order.image[key] for key in ("RootDeviceType", "PlatformDetails", "EnaSupport")},
        "InstanceType": demand.info["InstanceType"],
        "KeyName": params.get("KeyName"),
        "ClientToken": params.get("ClientToken", ""),
        "IamInstanceProfile": order.profile,
        "InstanceLifecycle": demand.market,
        "SpotInstanceRequestId": account.new_id("sir") if spot else None,
        "CapacityReservationId": reservation["CapacityReservationId"] if reservation else None,
        "CapacityReservationSpecification": params.get(
            "CapacityReservationSpecification", {"CapacityReservationPreference": "open"}
        ),
        "Placement": {
            "AvailabilityZone": demand.zone,
            "AvailabilityZoneId": catalog.zone_ids(region)[demand.zone],
            "GroupName": group.get("GroupName", ""),
            "GroupId": group.get("GroupId"),
            "Tenancy": "default",
        },
        "CpuOptions": {
            "CoreCount": cpus.get("DefaultCores"),
            "ThreadsPerCore": cpus.get("DefaultThreadsPerCore"),
        },
        "MetadataOptions": {"State": "applied", "HttpTokens": "optional", "HttpEndpoint": "enabled"}
        | params.get("MetadataOptions", {}),
        "PublicDnsName": "",
        "BlockDeviceMappings": [],
        "index": index,
        "image_name": order.image["Name"],
        "public_key": order.public_key,
        "auto_public": demand.slots[0].public,
        "faults": node_faults(account.faults, index),
        "bad_paths": bad_paths(account.faults, index),
        "attributes": {
            "UserData": params.get("UserData"),
            "DisableApiTermination": params.get("DisableApiTermination", False),
            "DisableApiStop": params.get("DisableApiStop", False),
            "InstanceInitiatedShutdownBehavior": params.get(
                "InstanceInitiatedShutdownBehavior", "terminate" if spot else "stop"
            ),
        },
    }
    interfaces = [_new_interface(region, slot, order) for slot in demand.slots]
    instance = add(region, "instance", fields, order.tags["instance"])
    account.instances[instance["InstanceId"]] = (region, instance)
    if "dies-pending" in instance["faults"]:
        instance["doom"] = ("Server.InternalError", "Internal error on launch")
    if reservation:
        reservation["AvailableInstanceCount"] -= 1
    _plug_in(region, instance, interfaces)
    volumes.attach_disks(region, instance, order.disks, order.tags["volume"])
    lifecycle.start(region, instance)
    return instance


def _new_interface(region: Region, slot: Slot, order: _Order) -> Json:
    tags = order.tags["network-interface"]
    interface = new_interface(
        region, slot.subnet, slot.groups, slot.type, tags=tags, address=slot.address
    )
    attachment = {
        "AttachmentId": "eni-attach-" + interface["NetworkInterfaceId"][4:],
        "NetworkCardIndex": slot.card,
        "DeviceIndex": slot.device,
        "DeleteOnTermination": slot.delete_on_termination,
        "Status": "attached",
        "AttachTime": now(),
    }
    interface.update(Attachment=attachment, Status="in-use", Description=slot.description)
    return interface


def _plug_in(region: Region, instance: Json, interfaces: list[Json]) -> None:
    primary = instance["primary"] = interfaces[0]
    for interface in interfaces:
        interface["Attachment"]["InstanceId"] = instance["InstanceId"]
    # EC2 lists them in no order, so the first is seldom the primary.
    region.account.random.shuffle(interfaces)
    domain = "ec2" if region.name == "us-east-1" else f"{region.name}.compute"
    instance.update(
        {key: primary[key] for key in ("PrivateIpAddress", "SubnetId", "VpcId")},
        NetworkInterfaces=interfaces,
        SecurityGroups=primary["Groups"],
        PrivateDnsName=f"ip-{primary['PrivateIpAddress'].replace('.', '-')}.{domain}.internal",
    )
