"""What EC2 says of instance types."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, cast

from efalaunch.aws.calls import filters
from efalaunch.aws.errors import error_code, translated
from efalaunch.aws.session import Aws
from efalaunch.errors import UsageError
from efalaunch.model.hardware import KNOWN_HARDWARE

_ALL_INTERFACES = ("interface", "efa", "efa-only")


@dataclass(frozen=True)
class Card:
    """One network card."""

    index: int
    slots: int
    interface_types: frozenset[str]


@dataclass(frozen=True)
class InstanceType:
    """The part of DescribeInstanceTypes that we use."""

    name: str
    architecture: str
    vcpus: int
    cards: tuple[Card, ...]
    max_efa: int
    max_interfaces: int
    gbps: float | None
    #: NVIDIA GPUs only.
    gpus: int
    #: For people: '8 H100', '16 Trainium2' or nothing.
    accelerators: str
    nvme_gb: int | None
    usage_classes: frozenset[str]
    takes_cluster_placement: bool


def parse_gbps(performance: str) -> float | None:
    """The rate in '3200 Gigabit', '4x 100 Gigabit' or 'Up to 12.5 Gigabit'.

    The cards' own rates must not be summed: that halves p6-b200 and quadruples g6e.
    """
    match = re.search(r"(?:(\d+)x *)?(\d+(?:\.\d+)?) *Gigabit", performance)
    return int(match[1] or 1) * float(match[2]) if match else None


def parse_instance_type(item: Mapping[str, Any]) -> InstanceType:
    """Read one entry of DescribeInstanceTypes."""
    network = item["NetworkInfo"]
    gpus = item.get("GpuInfo", {}).get("Gpus", [])
    devices = gpus or item.get("NeuronInfo", {}).get("NeuronDevices", [])
    architectures = item["ProcessorInfo"]["SupportedArchitectures"]
    cards = [
        Card(
            card["NetworkCardIndex"],
            card["MaximumNetworkInterfaces"],
            frozenset(card.get("InterfaceTypes") or _ALL_INTERFACES),
        )
        for card in network.get("NetworkCards", ())
    ]
    return InstanceType(
        name=item["InstanceType"],
        architecture="x86_64" if "x86_64" in architectures else architectures[0],
        vcpus=item["VCpuInfo"]["DefaultVCpus"],
        cards=tuple(sorted(cards, key=lambda card: card.index)),
        max_efa=network.get("EfaInfo", {}).get("MaximumEfaInterfaces", 1)
        if network.get("EfaSupported")
        else 0,
        max_interfaces=network["MaximumNetworkInterfaces"],
        gbps=parse_gbps(network.get("NetworkPerformance", "")),
        gpus=sum(gpu["Count"] for gpu in gpus if gpu.get("Manufacturer") == "NVIDIA"),
        accelerators=", ".join(f"{d.get('Count', 1)} {d.get('Name', '')}" for d in devices),
        nvme_gb=item.get("InstanceStorageInfo", {}).get("TotalSizeInGB"),
        usage_classes=frozenset(item.get("SupportedUsageClasses", ())),
        takes_cluster_placement="cluster"
        in item.get("PlacementGroupInfo", {}).get("SupportedStrategies", ["cluster"]),
    )


def describe_type(aws: Aws, typed: str) -> InstanceType:
    """One type, which must exist in the region."""
    name = typed.strip().lower()
    if re.fullmatch(r"[a-z0-9-]{1,30}\.[a-z0-9-]{1,30}", name):
        try:
            with translated("describing the instance type"):
                answer = aws.ec2.describe_instance_types(InstanceTypes=[cast(Any, name)])
            for item in answer["InstanceTypes"]:
                return parse_instance_type(item)
        except UsageError as error:
            if not error_code(error).startswith(("InvalidInstanceType", "InvalidParameterValue")):
                raise
    if name in KNOWN_HARDWARE:
        raise UsageError(
            f"{name} is not offered in {aws.region}.",
            "Choose another --region, or a type from `efalaunch types`.",
        )
    whole = [known for known in KNOWN_HARDWARE if known.startswith(f"{name}.")]
    near = whole[-1:] or get_close_matches(name[:60], KNOWN_HARDWARE, n=1)
    raise UsageError(
        f"There is no instance type {typed[:60]!r} in {aws.region}.",
        (f"Did you mean {near[0]}? " if near else "") + "`efalaunch types` lists those with EFA.",
    )


def efa_types(aws: Aws) -> list[InstanceType]:
    """Every type in the region that takes an EFA."""
    with translated("listing the instance types"):
        pages = aws.ec2.get_paginator("describe_instance_types").paginate(
            Filters=filters({"network-info.efa-supported": "true"}),
            PaginationConfig={"PageSize": 100},
        )
        found = [parse_instance_type(item) for page in pages for item in page["InstanceTypes"]]
    return [instance_type for instance_type in found if instance_type.max_efa]


def zones_offering(aws: Aws, name: str) -> frozenset[str]:
    """The names of the zones that have this type at all."""
    with translated("asking which zones offer the type"):
        pages = aws.ec2.get_paginator("describe_instance_type_offerings").paginate(
            LocationType="availability-zone", Filters=filters({"instance-type": name})
        )
        return frozenset(o["Location"] for page in pages for o in page["InstanceTypeOfferings"])
