"""Placement groups and capacity reservations."""

from datetime import datetime

from efalaunch.sim.account.actions import action
from efalaunch.sim.account.ec2 import catalog, lifecycle
from efalaunch.sim.account.ec2.resources import (
    create,
    describe,
    filtered,
    filters_for,
    get,
    remove,
    select,
)
from efalaunch.sim.account.errors import RefusalError, require
from efalaunch.sim.account.state import ACCOUNT_ID, Region, now
from efalaunch.sim.account.wire import Json

_KIND = "capacity-reservation"


def placement_group_named(region: Region, name: str) -> Json:
    """A placement group, by name, id or ARN."""
    for group in region.all("placement-group"):
        if name in (group["GroupName"], group["GroupId"], group["GroupArn"]):
            return group
    raise RefusalError("InvalidPlacementGroup.Unknown", f"The placement group '{name}' is unknown.")


def members_of(region: Region, group: Json) -> list[Json]:
    """The instances that are in a placement group."""
    return [
        instance
        for instance in region.all("instance")
        if instance["Placement"].get("GroupId") == group["GroupId"]
        and lifecycle.state_of(instance) != "terminated"
    ]


@action("ec2")
def create_placement_group(region: Region, params: Json) -> Json:
    name, strategy = params.get("GroupName", ""), params.get("Strategy")
    valid = name and strategy in ("cluster", "spread", "partition")
    require(valid, "InvalidParameterValue", "A placement group needs a name and a strategy.")
    taken = any(group["GroupName"] == name for group in region.all("placement-group"))
    message = f"The placement group '{name}' already exists."
    require(not taken, "InvalidPlacementGroup.Duplicate", message)
    fields = {"GroupName": name, "Strategy": strategy, "State": "available"}
    fields["GroupArn"] = region.arn("ec2", f"placement-group/{name}")
    return {"PlacementGroup": create(region, "placement-group", params, fields)}


@action("ec2")
def delete_placement_group(region: Region, params: Json) -> Json:
    group = placement_group_named(region, params["GroupName"])
    message = f"The placement group '{group['GroupName']}' is in use and may not be deleted."
    require(not members_of(region, group), "InvalidPlacementGroup.InUse", message)
    remove(region, "placement-group", group)
    return {}


@action("ec2")
def describe_placement_groups(region: Region, params: Json) -> Json:
    groups = [placement_group_named(region, name) for name in params.get("GroupNames", ())]
    groups = groups or select(region, "placement-group", params, "GroupIds")
    paths = filters_for("GroupName", "GroupArn", "State", "Strategy")
    return {"PlacementGroups": filtered(groups, params, paths)}


def reserve(region: Region, params: Json, terms: Json, start: datetime | None) -> Json:
    """A reservation that becomes active at `start` and expires at its EndDate."""
    count, account = terms["InstanceCount"], region.account
    waiting = (start - now()).total_seconds() if start else 0
    fields = {
        "OwnerId": ACCOUNT_ID,
        "InstanceType": terms["InstanceType"],
        "InstancePlatform": params["InstancePlatform"],
        "AvailabilityZone": terms["AvailabilityZone"],
        "AvailabilityZoneId": catalog.zone_ids(region, everywhere=True)[terms["AvailabilityZone"]],
        "Tenancy": params.get("Tenancy", "default"),
        # Until it starts, a reservation holds nothing.
        "TotalInstanceCount": 0,
        "AvailableInstanceCount": 0,
        "State": "scheduled",
        "CreateDate": now(),
        "StartDate": start or now(),
        "EndDate": terms.get("EndDate"),
        "EndDateType": "limited" if terms.get("EndDate") else "unlimited",
    }
    reservation = create(region, _KIND, params, fields)
    arn = region.arn("ec2", f"{_KIND}/{reservation['CapacityReservationId']}")
    reservation["CapacityReservationArn"] = arn

    def begin() -> None:
        if reservation["State"] == "scheduled":
            reservation.update(
                State="active", TotalInstanceCount=count, AvailableInstanceCount=count
            )

    if waiting > 0:
        account.after(waiting, begin)
    else:
        begin()
    if end := terms.get("EndDate"):
        account.after((end - now()).total_seconds(), lambda: reservation.update(State="expired"))
    return reservation


@action("ec2")
def create_capacity_reservation(region: Region, params: Json) -> Json:
    name = catalog.type_info(params["InstanceType"])["InstanceType"]
    named = params.get("AvailabilityZone") or params.get("AvailabilityZoneId", "")
    zone = catalog.zone_name(region, named)
    message = f"Your requested instance type ({name}) is not supported in {zone}."
    require(zone in catalog.zones_offering(region, name), "Unsupported", message)
    require(params["InstanceCount"] > 0, "InvalidParameterValue", "InstanceCount must be positive")
    if "PlacementGroupArn" in params:
        placement_group_named(region, params["PlacementGroupArn"])
    terms = params | {"AvailabilityZone": zone}
    reservation = reserve(region, params, terms, params.get("StartDate"))
    reservation.update(
        ReservationType="default",
        InstanceMatchCriteria=params.get("InstanceMatchCriteria", "open"),
        PlacementGroupArn=params.get("PlacementGroupArn"),
    )
    return {"CapacityReservation": reservation}


@action("ec2")
def cancel_capacity_reservation(region: Region, params: Json) -> Json:
    reservation = get(region, _KIND, params["CapacityReservationId"])
    message = "Capacity Blocks cannot be cancelled."
    require(reservation["ReservationType"] == "default", "InvalidParameterValue", message)
    reservation.update(State="cancelled", AvailableInstanceCount=0)
    return {"Return": True}


@action("ec2")
def describe_capacity_reservations(region: Region, params: Json) -> Json:
    paths = filters_for(
        "InstanceType", "OwnerId", "InstancePlatform", "AvailabilityZone", "Tenancy", "State",
        "EndDateType", "InstanceMatchCriteria", "PlacementGroupArn",
    )  # fmt: skip
    return describe(region, _KIND, params, "CapacityReservations", paths)
