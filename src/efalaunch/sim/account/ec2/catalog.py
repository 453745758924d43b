"""Regions, zones, instance types and where they are offered, from moto's data."""

import copy
from dataclasses import dataclass
from functools import cache

from efalaunch.sim.account.actions import action
from efalaunch.sim.account.ec2.resources import filtered, filters_for, paged
from efalaunch.sim.account.errors import require
from efalaunch.sim.account.moto_bridge import ec2_data_path, read_ec2_data
from efalaunch.sim.account.state import Region
from efalaunch.sim.account.wire import Json

#: Example list prices, the same in every region.
HOURLY_USD = {
    "p3dn.24xlarge": 31.212, "p4d.24xlarge": 21.957642, "p4de.24xlarge": 27.44705,
    "p5.4xlarge": 6.88, "p5.48xlarge": 55.04, "p5en.48xlarge": 63.296,
    "p6-b200.48xlarge": 113.9328, "g4dn.8xlarge": 2.176, "g4dn.12xlarge": 3.912,
    "g5.8xlarge": 2.448, "g5.48xlarge": 16.288, "g6.48xlarge": 13.3504, "g6e.48xlarge": 30.13118,
    "trn1.32xlarge": 21.5,
}  # fmt: skip
_OFFERINGS = "instance_type_offerings/availability-zone"
_COMPASS = {"northeast": "ne", "northwest": "nw", "southeast": "se", "southwest": "sw"}
_TYPE_FILTERS = filters_for(
    "InstanceType", "CurrentGeneration", "BareMetal", "Hypervisor", "FreeTierEligible",
    "InstanceStorageSupported", "BurstablePerformanceSupported", "NetworkInfo.EfaSupported",
    "NetworkInfo.EfaInfo.MaximumEfaInterfaces", "NetworkInfo.MaximumNetworkCards",
    "NetworkInfo.MaximumNetworkInterfaces", "NetworkInfo.NetworkPerformance",
    "NetworkInfo.EnaSupport",
    processor_info__supported_architecture="ProcessorInfo.SupportedArchitectures",
    supported_usage_class="SupportedUsageClasses",
    vcpu_info__default_vcpus="VCpuInfo.DefaultVCpus",
    memory_info__size_in_mib="MemoryInfo.SizeInMiB",
)  # fmt: skip


@dataclass(frozen=True)
class LocalZone:
    """A Local Zone. Its group's name is also that of its network border group."""

    id: str
    group: str
    instance_types: tuple[str, ...]


_LOCAL_ZONES = {
    "us-east-1": {
        "us-east-1-atl-2a": LocalZone("use1-atl2-az1", "us-east-1-atl-2", ("p6-b300.48xlarge",)),
        "us-east-1-dfw-2a": LocalZone("use1-dfw2-az1", "us-east-1-dfw-2", ("p6e-gb200.36xlarge",)),
    }
}


def _gb200(b200: Json) -> Json:
    """p6e-gb200.36xlarge, which moto lacks: card 0 takes no EFA, and odd cards have one slot."""
    info = copy.deepcopy(b200)
    cards = [
        {
            "NetworkCardIndex": index,
            "MaximumNetworkInterfaces": 1 if index % 2 else 2,
            "InterfaceTypes": [["interface", "efa", "efa-only"], ["efa-only"]][index % 2]
            if index
            else ["interface"],
            "NetworkPerformance": f"{400 if index % 2 else 200 if index else 100} Gigabit",
        }
        for index in range(17)
    ]
    info["InstanceType"] = "p6e-gb200.36xlarge"
    info["SupportedUsageClasses"] = ["capacity-block", "on-demand"]
    info["ProcessorInfo"] = {"SupportedArchitectures": ["arm64"], "Manufacturer": "NVIDIA"}
    info["VCpuInfo"] = {"DefaultVCpus": 144, "DefaultCores": 144, "DefaultThreadsPerCore": 1}
    info["MemoryInfo"] = {"SizeInMiB": 983040}
    gpu = {"Name": "GB200", "Manufacturer": "NVIDIA", "MemoryInfo": {"SizeInMiB": 189440}}
    info["GpuInfo"] = {"Gpus": [gpu | {"Count": 4}], "TotalGpuMemoryInMiB": 4 * 189440}
    info["NetworkInfo"].update(
        NetworkCards=cards,
        MaximumNetworkCards=17,
        MaximumNetworkInterfaces=sum(1 if index % 2 else 2 for index in range(17)),
        EfaInfo={"MaximumEfaInterfaces": 16},
        NetworkPerformance="1600 Gigabit",
    )
    return info


@cache
def instance_types() -> dict[str, Json]:
    """Every type's entry in DescribeInstanceTypes."""
    types: dict[str, Json] = read_ec2_data("instance_types.json.gz")
    types.setdefault("p6e-gb200.36xlarge", _gb200(types["p6-b200.48xlarge"]))
    return types


@cache
def region_names() -> list[str]:
    """The regions that exist."""
    return sorted(path.name.partition(".")[0] for path in ec2_data_path(_OFFERINGS).iterdir())


@cache
def offerings(region_name: str) -> dict[str, set[str]]:
    """The zones that offer each type. So that any can be tried, the rest are in the first zone."""
    offered: dict[str, set[str]] = {}
    for row in read_ec2_data(f"{_OFFERINGS}/{region_name}.json.gz"):
        if row["Location"][:-1] == region_name:
            offered.setdefault(row["InstanceType"], set()).add(row["Location"])
    first = min(min(names) for names in offered.values())
    return {name: offered.get(name, {first}) for name in instance_types()}


@cache
def zones(region_name: str) -> dict[str, str]:
    """Zone ids by name. As in a real account, the two orders differ."""
    names = sorted(set().union(*offerings(region_name).values()))
    area, compass, number = region_name.split("-")
    short = area + _COMPASS.get(compass, compass[0]) + number
    return {name: f"{short}-az{(n + 1) % len(names) + 1}" for n, name in enumerate(names)}


def local_zones(region: Region) -> dict[str, LocalZone]:
    """By name, opted in to or not."""
    return _LOCAL_ZONES.get(region.name, {})


def zone_ids(region: Region, *, everywhere: bool = False) -> dict[str, str]:
    """`zones`, and the Local Zones: those that the account has opted in to, or else all."""
    return zones(region.name) | {
        name: zone.id
        for name, zone in local_zones(region).items()
        if everywhere or zone.group in region.tables["opted-in"]
    }


def zones_offering(region: Region, type_name: str, *, everywhere: bool = False) -> set[str]:
    """Those of `zone_ids` that have the type."""
    local = {n for n, zone in local_zones(region).items() if type_name in zone.instance_types}
    visible = local and local & zone_ids(region, everywhere=everywhere).keys()
    return offerings(region.name)[type_name] | visible


def border_group(region: Region, zone: str) -> str:
    """The network border group from which a zone's Elastic IPs must come."""
    local = local_zones(region).get(zone)
    return local.group if local else region.name


def zone_name(region: Region, name_or_id: str, *, everywhere: bool = False) -> str:
    """The name of a zone that the account may use."""
    known = zone_ids(region, everywhere=everywhere)
    name = next((n for n, zone_id in known.items() if zone_id == name_or_id), name_or_id)
    require(name in known, "InvalidParameterValue", f"Invalid availability zone: [{name_or_id}]")
    return name


def type_info(name: str) -> Json:
    """The entry of a type that a request names."""
    message = f"Invalid value '{name}' for InstanceType."
    require(name in instance_types(), "InvalidParameterValue", message)
    return instance_types()[name]


@action("ec2")
def describe_instance_types(region: Region, params: Json) -> Json:
    types, names = instance_types(), params.get("InstanceTypes", [])
    require(len(names) <= 100, "InvalidParameterValue", "At most 100 instance types may be named")
    unknown = ", ".join(name for name in names if name not in types)
    message = f"The following supplied instance types do not exist: [{unknown}]"
    require(all(name in types for name in names), "InvalidInstanceType", message)
    items = filtered((types[name] for name in names or types), params, _TYPE_FILTERS)
    page, token = paged(items, params, 100, range(5, 101))
    return {"InstanceTypes": page, "NextToken": token}


@action("ec2")
def describe_instance_type_offerings(region: Region, params: Json) -> Json:
    kind, ids = params.get("LocationType", "region"), zone_ids(region)
    places = {
        "region": dict.fromkeys(ids, region.name),
        "availability-zone": {name: name for name in ids},
        "availability-zone-id": ids,
    }
    require(kind in places, "InvalidParameterValue", f"Invalid location type: {kind}")
    rows = (
        {"InstanceType": name, "LocationType": kind, "Location": place}
        for name in instance_types()
        for place in sorted({places[kind][z] for z in zones_offering(region, name)}, reverse=True)
    )
    page, token = paged(
        filtered(rows, params, filters_for("InstanceType", "Location")), params, 1000
    )
    return {"InstanceTypeOfferings": page, "NextToken": token}


@action("ec2")
def describe_availability_zones(region: Region, params: Json) -> Json:
    named = [*params.get("ZoneNames", ()), *params.get("ZoneIds", ())]
    everywhere = params.get("AllAvailabilityZones", False)
    wanted = {zone_name(region, name, everywhere=everywhere) for name in named}
    rows = (
        {
            "ZoneName": name,
            "ZoneId": zone_id,
            "State": "available",
            "RegionName": region.name,
            "ZoneType": "availability-zone",
            "OptInStatus": "opt-in-not-required",
            "GroupName": f"{region.name}-zg-1",
            "NetworkBorderGroup": region.name,
            "Messages": [],
            **_as_local_zone(region, name),
        }
        for name, zone_id in zone_ids(region, everywhere=everywhere).items()
        if not wanted or name in wanted
    )
    paths = filters_for("ZoneName", "ZoneId", "State", "RegionName", "ZoneType", "OptInStatus")
    return {"AvailabilityZones": filtered(rows, params, paths)}


def _as_local_zone(region: Region, name: str) -> Json:
    if (zone := local_zones(region).get(name)) is None:
        return {}
    return {
        "ZoneType": "local-zone",
        "OptInStatus": "opted-in" if zone.group in region.tables["opted-in"] else "not-opted-in",
        "GroupName": zone.group,
        "NetworkBorderGroup": zone.group,
    }


@action("ec2")
def modify_availability_zone_group(region: Region, params: Json) -> Json:
    group = params["GroupName"]
    known = any(zone.group == group for zone in local_zones(region).values())
    require(known, "InvalidParameterValue", f"Invalid zone group: [{group}]")
    message = "Contact AWS Support to opt out of a zone group."
    require(params["OptInStatus"] == "opted-in", "InvalidParameterValue", message)
    region.tables["opted-in"][group] = {}
    return {"Return": True}


@action("ec2")
def describe_regions(region: Region, params: Json) -> Json:
    rows = (
        {
            "RegionName": n,
            "Endpoint": f"ec2.{n}.amazonaws.com",
            "OptInStatus": "opt-in-not-required",
        }
        for n in region_names()
        if n in params.get("RegionNames", [n])
    )
    return {"Regions": filtered(rows, params, filters_for("RegionName", "OptInStatus"))}
