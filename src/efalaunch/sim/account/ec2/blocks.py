"""Capacity Blocks: their offers, purchase and end."""

from datetime import timedelta

from efalaunch.sim.account.actions import action
from efalaunch.sim.account.ec2 import catalog, lifecycle
from efalaunch.sim.account.ec2.capacity import reserve
from efalaunch.sim.account.ec2.resources import paged
from efalaunch.sim.account.errors import require
from efalaunch.sim.account.state import Region, now
from efalaunch.sim.account.wire import Json

MAX_BLOCK_INSTANCES = 64
#: EC2 starts terminating a block's instances this long before it ends; twice that for UltraServers.
BLOCK_NOTICE = timedelta(minutes=30)
_HOURS = {24 * days for days in (*range(1, 15), *range(21, 183, 7))}
_FURTHEST = timedelta(weeks=8)
#: The instances in each.
_ULTRASERVERS = {
    "u-p6e-gb200x36": ("p6e-gb200.36xlarge", 9),
    "u-p6e-gb200x72": ("p6e-gb200.36xlarge", 18),
}
#: The only place where a scheduled block shows its size.
_QUANTITY_TAG = "aws:ec2capacityreservation:incrementalRequestedQuantity"
_VALUE = "InvalidParameterValue"


def _wanted(params: Json) -> Json:
    """The fields of an offering that say what is in it."""
    if kind := params.get("UltraserverType"):
        require(kind in _ULTRASERVERS, _VALUE, f"Invalid value '{kind}' for UltraserverType.")
        (name, each), count = _ULTRASERVERS[kind], params.get("UltraserverCount", 1)
        ultra = {"UltraserverType": kind, "UltraserverCount": count}
        return {"InstanceType": name, "InstanceCount": each * count, **ultra}
    info, count = catalog.type_info(params.get("InstanceType", "")), params.get("InstanceCount", 1)
    message = f"The instance type {info['InstanceType']} is not supported for Capacity Blocks."
    require("capacity-block" in info["SupportedUsageClasses"], _VALUE, message)
    message = f"A Capacity Block holds 1 to {MAX_BLOCK_INSTANCES} instances."
    require(1 <= count <= MAX_BLOCK_INSTANCES, _VALUE, message)
    return {"InstanceType": info["InstanceType"], "InstanceCount": count}


@action("ec2")
def describe_capacity_block_offerings(region: Region, params: Json) -> Json:
    """One offering a zone, from exactly StartDateRange (default: now) to an 11:30 UTC.

    An earlier EndDateRange cuts it short, so that a test can have a block that soon ends.
    """
    wanted, hours = _wanted(params), params["CapacityDurationHours"]
    message = "The duration must be in 1-day increments up to 14 days, or 7-day up to 182."
    require(hours in _HOURS, _VALUE, message)
    start = max(params.get("StartDateRange", now()), now())
    require(start <= now() + _FURTHEST, _VALUE, "The start date is more than 8 weeks away.")
    end = (start + timedelta(hours=hours)).replace(hour=11, minute=30, second=0, microsecond=0)
    end = min(end, params.get("EndDateRange", end))
    require(end > start, _VALUE, "The end date must be after the start date.")
    minutes = int((end - start).total_seconds() // 60)
    hourly = 0.6 * catalog.HOURLY_USD.get(wanted["InstanceType"], 100) * wanted["InstanceCount"]
    everywhere, local = params.get("AllAvailabilityZones", False), catalog.local_zones(region)
    zones = catalog.zones_offering(region, wanted["InstanceType"], everywhere=everywhere)
    offerings = [
        {
            "CapacityBlockOfferingId": region.account.new_id("cbo"),
            **wanted,
            "AvailabilityZone": zone,
            "ZoneType": "local-zone" if zone in local else "availability-zone",
            "StartDate": start,
            "EndDate": end,
            "CapacityBlockDurationHours": minutes // 60,
            "CapacityBlockDurationMinutes": minutes % 60,
            "UpfrontFee": f"{hourly * minutes / 60:.4f}",
            "CurrencyCode": "USD",
            "Tenancy": "default",
        }
        for zone in sorted(zones, key=lambda zone: (zone in local, zone))
        if zone in local or "UltraserverType" not in wanted
    ]
    page, token = paged(offerings, params, 1000, range(1, 1001))
    region.tables["offering"].update({o["CapacityBlockOfferingId"]: o for o in page})
    return {"CapacityBlockOfferings": page, "NextToken": token}


@action("ec2")
def purchase_capacity_block(region: Region, params: Json) -> Json:
    offering = region.tables["offering"].pop(params["CapacityBlockOfferingId"], {})
    message = "The Capacity Block offering does not exist"
    require(offering, "InvalidCapacityBlockOfferingId.NotFound", message)
    block = reserve(region, params, offering, offering["StartDate"])
    block.update(ReservationType="capacity-block", InstanceMatchCriteria="targeted")
    block["Tags"].append({"Key": _QUANTITY_TAG, "Value": str(offering["InstanceCount"])})

    def reclaim() -> None:
        for instance in region.all("instance"):
            if instance["CapacityReservationId"] == block["CapacityReservationId"]:
                lifecycle.terminate(
                    region, instance, ("Server.ScheduledStop", "The block is ending")
                )

    notice = BLOCK_NOTICE * (2 if "UltraserverType" in offering else 1)
    region.account.after((block["EndDate"] - notice - now()).total_seconds(), reclaim)
    return {"CapacityReservation": block}
