"""The quotas that a launch draws on, and how much of each is in use."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from efalaunch.aws.calls import filters
from efalaunch.aws.errors import error_code, translated
from efalaunch.aws.instance_types import InstanceType
from efalaunch.aws.session import Aws
from efalaunch.errors import UsageError


@dataclass(frozen=True)
class Quota:
    """A quota, as Service Quotas names it."""

    service: str
    code: str
    name: str
    #: The quota that some accounts have in its place.
    or_else: "Quota | None" = None

    def __str__(self) -> str:
        return f"'{self.name}' ({self.code})"

    def how_to_raise(self, value: float | str) -> str:
        """The command that asks for more."""
        return (
            "aws service-quotas request-service-quota-increase "
            f"--service-code {self.service} --quota-code {self.code} --desired-value {value}"
        ) + (f" (or for {self.or_else}, if the account has that quota)" if self.or_else else "")


ADDRESSES = Quota("ec2", "L-0263D0A3", "EC2-VPC Elastic IPs")
INTERFACES = Quota("vpc", "L-DF5E4CA3", "Network interfaces per Region")
GP3_TIB = Quota("ebs", "L-7A658B76", "Storage for General Purpose SSD (gp3) volumes, in TiB")
_P5_SPOT = Quota("ec2", "L-C4BD4855", "All P5 Spot Instance Requests")

#: Each class of vCPU quota: the letters that its families start with, and its two codes.
_CLASSES = {
    "P": (("p",), "L-417A185B", "L-7212CCBC"),
    "G and VT": (("g", "gr", "vt"), "L-DB2E81BA", "L-3819A6DF"),
    "Trn": (("trn",), "L-2C3B7624", "L-6B0D517C"),
    "Inf": (("inf",), "L-1945791B", "L-B5D1601B"),
    "DL": (("dl",), "L-6E869C2A", "L-85EED4F7"),
    "F": (("f",), "L-74FC7D96", "L-88CF9481"),
    "X": (("x",), "L-7295265B", "L-E3A00192"),
    "HPC": (("hpc",), "L-F7808C92", None),
    "High Memory": (("u",), "L-43DA4232", None),
    "Standard": (
        ("a", "c", "d", "h", "i", "im", "is", "m", "r", "t", "z"),
        "L-1216C47A",
        "L-34B43A08",
    ),
}


def _class_of(instance_type: str) -> str | None:
    letters = re.split(r"[^a-z]", instance_type)[0]
    return next((name for name, (starts, *_) in _CLASSES.items() if letters in starts), None)


def vcpu_quota(instance_type: str, spot: bool) -> Quota | None:
    """The quota that counts this type's vCPUs; None for a family that we do not know."""
    name = _class_of(instance_type)
    if name is None:
        return None
    _, on_demand, spot_code = _CLASSES[name]
    if not spot:
        return Quota("ec2", on_demand, f"Running On-Demand {name} instances")
    if spot_code is None:
        return None
    own = _P5_SPOT if instance_type.startswith("p5") else None
    return Quota("ec2", spot_code, f"All {name} Spot Instance Requests", own)


def quota_limit(aws: Aws, quota: Quota) -> float:
    """The account's value, which Service Quotas may hold only as AWS's default."""
    try:
        with translated(f"reading the quota {quota}"):
            answer = aws.quotas.get_service_quota(ServiceCode=quota.service, QuotaCode=quota.code)
        return answer["Quota"]["Value"]
    except UsageError as error:
        if error_code(error) != "NoSuchResourceException":
            raise
    with translated(f"reading the quota {quota}"):
        return aws.quotas.get_aws_default_service_quota(
            ServiceCode=quota.service, QuotaCode=quota.code
        )["Quota"]["Value"]


def vcpu_limit(aws: Aws, quota: Quota) -> float:
    """Some accounts still have a Spot quota for P5 alone, and the larger of the two is trusted."""
    limit = quota_limit(aws, quota)
    if quota.or_else:
        with suppress(UsageError):
            return max(limit, quota_limit(aws, quota.or_else))
    return limit


def vcpus_in_use(aws: Aws, instance_type: InstanceType, spot: bool) -> int:
    """Of the same class and market. Capacity Blocks draw on neither quota."""
    name = _class_of(instance_type.name)
    starts = _CLASSES[name][0] if name else ()
    used = 0
    with translated("counting the vCPUs in use"):
        for page in aws.ec2.get_paginator("describe_instances").paginate(
            Filters=filters(
                {
                    "instance-state-name": ("pending", "running"),
                    "instance-type": [f"{start}*" for start in starts],
                }
            ),
            PaginationConfig={"PageSize": 200},
        ):
            for item in (i for r in page["Reservations"] for i in r["Instances"]):
                lifecycle = item.get("InstanceLifecycle") or None
                if _class_of(item["InstanceType"]) != name or lifecycle != (
                    "spot" if spot else None
                ):
                    continue
                cpu = item.get("CpuOptions", {})
                used += (
                    instance_type.vcpus
                    if item["InstanceType"] == instance_type.name
                    else cpu.get("CoreCount", 0) * cpu.get("ThreadsPerCore", 1)
                )
    return used


def addresses_in_use(aws: Aws) -> int:
    """Elastic IPs from Amazon's pool. Those that the account brought itself do not count."""
    with translated("counting the Elastic IPs"):
        addresses = aws.ec2.describe_addresses()["Addresses"]
    return sum(
        (address.get("PublicIpv4Pool") or "amazon") == "amazon"
        and not address.get("ServiceManaged")
        for address in addresses
    )


def interfaces_in_use(aws: Aws, zones: Sequence[str]) -> int:
    """In the emptiest of these zones: despite its name, the quota applies to each zone."""
    with translated("counting the network interfaces"):
        pages = aws.ec2.get_paginator("describe_network_interfaces").paginate(
            Filters=filters({"availability-zone": zones}), PaginationConfig={"PageSize": 1000}
        )
        counts = Counter(i.get("AvailabilityZone") for p in pages for i in p["NetworkInterfaces"])
    return min(counts[zone] for zone in zones)


def gp3_gib_in_use(aws: Aws) -> int:
    """In the whole region."""
    with translated("adding up the gp3 volumes"):
        pages = aws.ec2.get_paginator("describe_volumes").paginate(
            Filters=filters({"volume-type": "gp3"}), PaginationConfig={"PageSize": 500}
        )
        return sum(volume["Size"] for page in pages for volume in page["Volumes"])
