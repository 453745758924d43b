"""Describing and controlling instances that exist."""

import base64
import random

from efalaunch.sim.account.actions import action
from efalaunch.sim.account.ec2 import lifecycle
from efalaunch.sim.account.ec2.interfaces import set_groups
from efalaunch.sim.account.ec2.lifecycle import BY_USER, GONE, state_of
from efalaunch.sim.account.ec2.resources import filtered, filters_for, get, paged, select
from efalaunch.sim.account.errors import require
from efalaunch.sim.account.state import Region, now
from efalaunch.sim.account.wire import Json

MAX_CONSOLE_BYTES = 65536
_FILTERS = filters_for(
    "InstanceId", "InstanceType", "ImageId", "KeyName", "ClientToken", "SubnetId", "VpcId",
    "PrivateIpAddress", "PrivateDnsName", "Architecture", "InstanceLifecycle",
    "CapacityReservationId",
    instance_state_name="State.Name", instance_state_code="State.Code",
    availability_zone="Placement.AvailabilityZone", placement_group_name="Placement.GroupName",
    ip_address="PublicIpAddress", launch_index="AmiLaunchIndex",
    reservation_id="reservation.ReservationId", state_reason_code="StateReason.Code",
    instance__group_id="SecurityGroups.GroupId", instance__group_name="SecurityGroups.GroupName",
    iam_instance_profile__arn="IamInstanceProfile.Arn",
    network_interface__group_id="NetworkInterfaces.Groups.GroupId",
    network_interface__network_interface_id="NetworkInterfaces.NetworkInterfaceId",
)  # fmt: skip
#: The types that DescribeInstanceTopology knows, by prefix, and their levels.
_LEVELS = {
    "p6-b200.": 4, "p6-b300.": 4, "p3dn.": 3, "p4d": 3, "p5.48": 3, "p5e": 3, "p6e-": 3, "g6e.": 3,
    "g7e.": 3, "trn1": 3, "trn2.48": 3, "hpc": 3,
}  # fmt: skip


def _require_at_most(params: Json, limit: int) -> None:
    count = len(params.get("InstanceIds", ()))
    message = f"{count} exceeds the maximum number of instance IDs that can be specified ({limit})."
    require(count <= limit, "InvalidParameterValue", message)


def _named(region: Region, params: Json, allowed: tuple[str, ...] = ()) -> list[Json]:
    """The instances to change. One bad id or state fails the whole call."""
    _require_at_most(params, 1000)
    instances = select(region, "instance", params, "InstanceIds")
    for instance in instances:
        message = (
            f"The instance '{instance['InstanceId']}' is {state_of(instance)}, and not in a valid "
            "state for this operation."
        )
        require(not allowed or state_of(instance) in allowed, "IncorrectInstanceState", message)
    return instances


def _require_unprotected(instances: list[Json], attribute: str) -> None:
    for instance in instances:
        message = (
            f"The instance '{instance['InstanceId']}' is protected. Modify its '{attribute}' "
            "instance attribute and try again."
        )
        require(not instance["attributes"][attribute], "OperationNotPermitted", message)


def _changes(instances: list[Json], before: list[Json]) -> list[Json]:
    return [
        {
            "InstanceId": instance["InstanceId"],
            "PreviousState": was,
            "CurrentState": instance["State"],
        }
        for instance, was in zip(instances, before, strict=True)
    ]


@action("ec2")
def describe_instances(region: Region, params: Json) -> Json:
    # EC2 looks tags up first, but cuts a page before it applies the other filters. So a page can
    # be short or empty, and still have a token.
    by_tag = {"Filters": [f for f in params.get("Filters", ()) if f.get("Name", "")[:3] == "tag"]}
    instances = filtered(select(region, "instance", params, "InstanceIds"), by_tag, _FILTERS)
    page, token = paged(instances, params)
    reservations: dict[str, Json] = {}
    for instance in filtered(page, params, _FILTERS):
        about = instance["reservation"]
        reservation = reservations.setdefault(about["ReservationId"], about | {"Instances": []})
        reservation["Instances"].append(instance)
    return {"Reservations": list(reservations.values()), "NextToken": token}


def _network_nodes(region: Region, instance: Json) -> list[str]:
    """A path from the top of a tree that forks four ways, and that ignores launch order."""
    levels = next((n for p, n in _LEVELS.items() if instance["InstanceType"].startswith(p)), 0)
    chance = random.Random(instance["InstanceId"])
    path, nodes = f"{region.account.seed}/{instance['Placement']['AvailabilityZone']}", []
    for _ in range(levels if state_of(instance) == "running" else 0):
        nodes.append(f"nn-{random.Random(path).getrandbits(68):017x}")
        path += str(chance.randrange(4))
    return nodes


@action("ec2")
def describe_instance_topology(region: Region, params: Json) -> Json:
    _require_at_most(params, 100)
    rows = [
        {
            "InstanceId": instance["InstanceId"],
            "InstanceType": instance["InstanceType"],
            "GroupName": instance["Placement"]["GroupName"] or None,
            "AvailabilityZone": instance["Placement"]["AvailabilityZone"],
            "ZoneId": instance["Placement"]["AvailabilityZoneId"],
            "instance": instance,
        }
        for instance in select(region, "instance", params, "InstanceIds")
        if state_of(instance) not in GONE
    ]
    if names := params.get("GroupNames"):
        rows = [row for row in rows if row["GroupName"] in names]
    rows = filtered(rows, params, filters_for("AvailabilityZone", "InstanceType", "ZoneId"))
    page, token = paged(rows, params, 20, range(1, 101))
    for row in page:
        row["NetworkNodes"] = _network_nodes(region, row["instance"])
    return {"Instances": page, "NextToken": token}


@action("ec2")
def terminate_instances(region: Region, params: Json) -> Json:
    instances = _named(region, params)
    _require_unprotected(instances, "DisableApiTermination")
    before = [instance["State"] for instance in instances]
    for instance in instances:
        lifecycle.terminate(region, instance, BY_USER)
    return {"TerminatingInstances": _changes(instances, before)}


@action("ec2")
def stop_instances(region: Region, params: Json) -> Json:
    instances = _named(region, params, ("running", "stopping", "stopped"))
    _require_unprotected(instances, "DisableApiStop")
    spot = any(instance["InstanceLifecycle"] == "spot" for instance in instances)
    require(not spot, "UnsupportedOperation", "You can't stop a one-time Spot Instance.")
    before = [instance["State"] for instance in instances]
    for instance in instances:
        lifecycle.stop(region, instance, BY_USER)
    return {"StoppingInstances": _changes(instances, before)}


@action("ec2")
def start_instances(region: Region, params: Json) -> Json:
    instances = _named(region, params, ("stopped", "pending", "running"))
    before = [instance["State"] for instance in instances]
    for instance in instances:
        if state_of(instance) == "stopped":
            lifecycle.start(region, instance)
    return {"StartingInstances": _changes(instances, before)}


@action("ec2")
def reboot_instances(region: Region, params: Json) -> Json:
    ids = [instance["InstanceId"] for instance in _named(region, params, ("running",))]

    def reboot() -> None:
        for instance_id in ids:
            region.account.machines.reboot(instance_id)

    region.account.tell_nodes(reboot)
    return {}


@action("ec2")
def describe_instance_attribute(region: Region, params: Json) -> Json:
    instance, name = get(region, "instance", params["InstanceId"]), params["Attribute"]
    values = instance["attributes"] | {"InstanceType": instance["InstanceType"]}
    key = name[:1].upper() + name[1:]
    if name == "groupSet":
        return {"InstanceId": instance["InstanceId"], "Groups": instance["SecurityGroups"]}
    message = f"Value ({name}) for parameter attribute is invalid. Unknown attribute."
    require(key in values and key != name, "InvalidParameterValue", message)
    return {"InstanceId": instance["InstanceId"], key: {"Value": values[key]}}


@action("ec2")
def modify_instance_attribute(region: Region, params: Json) -> Json:
    (instance,) = _named(region, {"InstanceIds": [params["InstanceId"]]})
    require(state_of(instance) not in GONE, "IncorrectInstanceState", "The instance is terminated.")
    changes = {k: v for k, v in params.items() if k not in ("InstanceId", "DryRun", "Value")}
    if name := changes.pop("Attribute", None):
        text = params.get("Value")
        value = {"true": True, "false": False}.get(str(text).lower(), text)
        changes[name[:1].upper() + name[1:]] = {"Value": value}
    message = "Exactly one attribute must be specified."
    require(len(changes) == 1, "InvalidParameterCombination", message)
    ((key, change),) = changes.items()
    if key == "Groups":
        message = (
            "There are multiple interfaces attached to the instance. Please specify an interface "
            "ID for the operation instead."
        )
        require(len(instance["NetworkInterfaces"]) == 1, "InvalidInstanceID", message)
        set_groups(region, instance["primary"], change)
        return {}
    message = f"The simulator does not change {key}."
    require(key in instance["attributes"] and key != "UserData", "UnsupportedOperation", message)
    if key == "InstanceInitiatedShutdownBehavior":
        message = (
            "Modifying 'instanceInitiatedShutdownBehavior' is not supported for spot instances."
        )
        require(instance["InstanceLifecycle"] != "spot", "UnsupportedOperation", message)
        valid = change.get("Value") in ("stop", "terminate")
        require(valid, "InvalidParameterValue", "The shutdown behavior must be stop or terminate.")
    instance["attributes"][key] = change.get("Value")
    return {}


@action("ec2")
def get_console_output(region: Region, params: Json) -> Json:
    instance, account, text = get(region, "instance", params["InstanceId"]), region.account, ""
    if state_of(instance) != "pending" and "doom" not in instance:
        with account.unlocked():
            account.flush()
            text = account.machines.console_output(instance["InstanceId"])
    output = base64.b64encode(text.encode()[-MAX_CONSOLE_BYTES:]).decode()
    return {"InstanceId": instance["InstanceId"], "Timestamp": now(), "Output": output or None}
