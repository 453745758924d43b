"""Whether EC2 has room for a valid launch: markets, reservations, quotas and capacity."""

from collections import Counter
from dataclasses import dataclass

from efalaunch.sim.account import quotas
from efalaunch.sim.account.ec2 import catalog
from efalaunch.sim.account.ec2.layout import Slot
from efalaunch.sim.account.ec2.lifecycle import state_of
from efalaunch.sim.account.ec2.resources import get
from efalaunch.sim.account.errors import RefusalError, require
from efalaunch.sim.account.state import Region
from efalaunch.sim.account.wire import Json

_VALUE = "InvalidParameterValue"


@dataclass(frozen=True)
class Demand:
    """What each instance of a launch takes."""

    info: Json
    zone: str
    slots: list[Slot]
    #: None for on-demand.
    market: str | None
    group: Json | None


def read_market(params: Json, info: Json) -> str | None:
    """The market of a valid request."""
    options = params.get("InstanceMarketOptions", {})
    market = options.get("MarketType")
    require(market in (None, "spot", "capacity-block"), _VALUE, f"Invalid market type '{market}'")
    message = (
        f"The instance type {info['InstanceType']} is not supported for {market or 'on-demand'}."
    )
    require((market or "on-demand") in info["SupportedUsageClasses"], "Unsupported", message)
    spot = options.get("SpotOptions", {})
    if market == "spot" and spot.get("SpotInstanceType", "one-time") == "one-time":
        message = (
            "The request with type 'one-time' is not supported when instanceInterruptionBehavior "
            "is not 'terminate'."
        )
        behavior = spot.get("InstanceInterruptionBehavior", "terminate")
        require(behavior == "terminate", "InvalidParameterCombination", message)
        message = (
            "instanceInitiatedShutdownBehavior 'stop' is not supported for one-time Spot Instances."
        )
        behavior = params.get("InstanceInitiatedShutdownBehavior", "terminate")
        require(behavior == "terminate", "InvalidParameterCombination", message)
    return str(market) if market else None


def targeted_reservation(region: Region, params: Json, demand: Demand) -> Json | None:
    """The reservation that a valid request names."""
    target = params.get("CapacityReservationSpecification", {}).get("CapacityReservationTarget")
    if not target:
        message = "The market type capacity-block requires a Capacity Reservation target."
        require(demand.market != "capacity-block", _VALUE, message)
        return None
    reservation = get(region, "capacity-reservation", target.get("CapacityReservationId"))
    block = reservation["ReservationType"] == "capacity-block"
    message = "The market type (purchasing) option is not valid."
    require(demand.market == ("capacity-block" if block else None), _VALUE, message)
    message = "Capacity Blocks do not support placement groups."
    require(not (block and demand.group), "InvalidParameterCombination", message)
    about = f"Capacity Reservation {reservation['CapacityReservationId']}"
    message = f"{about} does not match the instance's type, platform, zone or placement group."
    require(_matches(reservation, demand, targeted=True), _VALUE, message)
    state = reservation["State"]
    require(state == "active", _VALUE, f"{about} is not active: it is {state}.")
    return reservation


def _matches(reservation: Json, demand: Demand, *, targeted: bool) -> bool:
    """An open reservation in no placement group also serves a launch into one."""
    group = reservation.get("PlacementGroupArn")
    return (
        reservation["InstanceType"] == demand.info["InstanceType"]
        and reservation["AvailabilityZone"] == demand.zone
        and reservation["InstancePlatform"] == "Linux/UNIX"
        and (not demand.group or group == demand.group["GroupArn"] or not (group or targeted))
    )


def _open_places(region: Region, params: Json, demand: Demand) -> list[Json]:
    """An open reservation for each instance that can have one."""
    preference = params.get("CapacityReservationSpecification", {})
    if demand.market or preference.get("CapacityReservationPreference") == "none":
        return []
    return [
        reservation
        for reservation in region.all("capacity-reservation")
        if (reservation["State"], reservation["InstanceMatchCriteria"]) == ("active", "open")
        and _matches(reservation, demand, targeted=False)
        for _ in range(min(reservation["AvailableInstanceCount"], params["MaxCount"]))
    ]


def admit(region: Region, params: Json, demand: Demand, target: Json | None) -> list[Json | None]:
    """For each instance that there is room for, its reservation or None. At least MinCount."""
    if target:
        reserved = [target] * min(target["AvailableInstanceCount"], params["MaxCount"])
        message = (
            "The requested reservation does not have sufficient compatible and available "
            "capacity for this request."
        )
        limits = [(len(reserved), RefusalError("ReservationCapacityExceeded", message))]
    else:
        reserved = _open_places(region, params, demand)
        limits = [(len(reserved) + n, error) for n, error in _unreserved_limits(region, demand)]
    count = params["MaxCount"]
    for room, error in (*_network_limits(region, demand), *limits):
        if room < params["MinCount"]:
            raise error
        count = min(count, room)
    return [*reserved, *[None] * count][:count]


def _network_limits(region: Region, demand: Demand) -> list[tuple[int, RefusalError]]:
    limits = []
    needs = Counter(slot.subnet["SubnetId"] for slot in demand.slots if slot.type != "efa-only")
    for subnet_id, need in needs.items():
        free = region.tables["subnet"][subnet_id]["AvailableIpAddressCount"]
        message = (
            f"There are not enough free addresses in subnet '{subnet_id}' to satisfy the "
            "requested number of instances."
        )
        limits.append((free // need, RefusalError("InsufficientFreeAddressesInSubnet", message)))
    # Despite its name, the quota is enforced in each zone.
    used = sum(i["AvailabilityZone"] == demand.zone for i in region.all("network-interface"))
    free = quotas.quota(region.account, quotas.INTERFACES) - used
    message = "The maximum number of network interfaces has been reached."
    error = RefusalError("NetworkInterfaceLimitExceeded", message)
    return [*limits, (int(free // len(demand.slots)), error)]


def _unreserved_limits(region: Region, demand: Demand) -> list[tuple[int, RefusalError]]:
    name, spot = demand.info["InstanceType"], demand.market == "spot"
    code = quotas.vcpu_quota_code(name, spot)
    limit = quotas.quota(region.account, code)
    room = max(
        0, int((limit - _vcpus_used(region, code)) // demand.info["VCpuInfo"]["DefaultVCpus"])
    )
    message = (
        f"You have requested more vCPU capacity than your current vCPU limit of {limit:.0f} "
        "allows for the instance bucket that the specified instance type belongs to."
    )
    error = RefusalError("VcpuLimitExceeded", message)
    if spot:
        error = RefusalError("MaxSpotInstanceCountExceeded", "Max spot instance count exceeded")
    limits = [(room, error)]
    here = {demand.zone, catalog.zone_ids(region)[demand.zone]}
    if any(
        f.kind == "no-capacity" and (not f.zones or f.zones & here) for f in region.account.faults
    ):
        message = (
            f"We currently do not have sufficient {name} capacity in the Availability Zone you "
            f"requested ({demand.zone})."
        )
        limits.append((0, RefusalError("InsufficientInstanceCapacity", message, 500)))
    return limits


def _vcpus_used(region: Region, code: str) -> int:
    """Running instances count, and so do reservations, used or not. Capacity Blocks do not."""
    held: Counter[tuple[str, bool]] = Counter()
    for instance in region.all("instance"):
        market = instance["InstanceLifecycle"]
        if state_of(instance) in ("pending", "running") and market != "capacity-block":
            held[instance["InstanceType"], market == "spot"] += 1
    for reservation in region.all("capacity-reservation"):
        if (reservation["State"], reservation["ReservationType"]) == ("active", "default"):
            held[reservation["InstanceType"], False] += reservation["AvailableInstanceCount"]
    return sum(
        count * int(catalog.type_info(name)["VCpuInfo"]["DefaultVCpus"])
        for (name, spot), count in held.items()
        if quotas.vcpu_quota_code(name, spot) == code
    )
