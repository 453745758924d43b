"""Availability Zones and Local Zones, and the address pools that they draw on."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from efalaunch.aws.errors import translated
from efalaunch.aws.session import Aws
from efalaunch.errors import UsageError
from efalaunch.model.stacks import regular_zones


@dataclass(frozen=True)
class Zone:
    """A zone of the region, whether or not the account may use it yet."""

    name: str
    id: str
    local: bool
    available: bool
    opted_in: bool
    #: What the account opts in to.
    group: str
    #: An Elastic IP attaches only within the network border group that it was allocated in.
    border_group: str


def describe_zones(aws: Aws) -> list[Zone]:
    """Every zone of the region, with the Local Zones that the account has not opted in to."""
    with translated("listing the zones"):
        items = aws.ec2.describe_availability_zones(AllAvailabilityZones=True)["AvailabilityZones"]
    return [
        Zone(
            name=item["ZoneName"],
            id=item.get("ZoneId", ""),
            local=item.get("ZoneType") == "local-zone",
            available=item["State"] == "available",
            opted_in=item.get("OptInStatus") != "not-opted-in",
            group=item.get("GroupName", ""),
            border_group=item.get("NetworkBorderGroup", ""),
        )
        for item in items
    ]


def border_groups(aws: Aws, zone_names: Iterable[str]) -> dict[str, str]:
    """By name, for the zones that have their own. The region's own zones take no call."""
    wanted = set(zone_names)
    wanted -= set(regular_zones(aws.region, wanted))
    if not wanted:
        return {}
    found = {zone.name: zone.border_group for zone in describe_zones(aws) if zone.name in wanted}
    for name in sorted(wanted - found.keys()):
        raise UsageError(f"EC2 does not list the zone {name}.", "Give a --subnet in another zone.")
    return found


def in_border_group(group: str | None) -> dict[str, Any]:
    """The argument of AllocateAddress and ReleaseAddress. None is the region's own group."""
    return {"NetworkBorderGroup": group} if group else {}
