"""The Capacity Blocks that EC2 has for sale. Nothing here buys one."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from efalaunch.aws.errors import error_code, translated
from efalaunch.aws.session import Aws
from efalaunch.errors import UsageError
from efalaunch.model.capacity import CapacityOptions
from efalaunch.model.options import require

MAX_BLOCK_INSTANCES = 64
MAX_WEEKS_AHEAD = 8
#: Instance types that are sold only as whole UltraServers: instances in each, largest first.
_ULTRASERVERS = {"p6e-gb200.36xlarge": {"u-p6e-gb200x72": 18, "u-p6e-gb200x36": 9}}


@dataclass(frozen=True)
class Offer:
    """A Capacity Block that can be bought."""

    id: str
    instance_type: str | None
    count: int | None
    ultraserver_type: str | None
    ultraserver_count: int | None
    zone: str
    local_zone: bool
    starts_at: datetime
    ends_at: datetime
    #: For the whole block, paid on purchase.
    fee: float | None
    currency: str

    @property
    def hours(self) -> float:
        """Every block ends at 11:30 UTC, so this may differ from the length asked for."""
        return (self.ends_at - self.starts_at).total_seconds() / 3600

    @property
    def node_hourly(self) -> float | None:
        """The fee for one instance and one hour."""
        if self.fee is None or not self.count or self.hours <= 0:
            return None
        return self.fee / self.count / self.hours


def instance_type_of(type_name: str) -> str:
    """The instance type in an UltraServer type that we know; any other name as it is."""
    return next((name for name, sizes in _ULTRASERVERS.items() if type_name in sizes), type_name)


def offer_request(search: CapacityOptions, now: datetime) -> dict[str, Any]:
    """The arguments of DescribeCapacityBlockOfferings."""
    start, end = search.window
    require(
        start is None or start <= now + timedelta(weeks=MAX_WEEKS_AHEAD),
        f"EC2 sells blocks that start within {MAX_WEEKS_AHEAD} weeks.",
        "Give an earlier --start-after.",
    )
    require(end is None or end > now, "--end-before has passed.", "Give a later date.")
    return {
        **_contents((search.type or "").strip().lower(), search.count or 1),
        "CapacityDurationHours": search.hours,
        # Otherwise the Local Zones that the account has not opted in to are left out in silence.
        "AllAvailabilityZones": True,
        **({"StartDateRange": start} if start and start > now else {}),
        **({"EndDateRange": end} if end else {}),
    }


def _contents(type_name: str, count: int) -> dict[str, Any]:
    if type_name.startswith("u-"):
        return {"UltraserverType": type_name, "UltraserverCount": count}
    if sizes := _ULTRASERVERS.get(type_name):
        fitting = [kind for kind, each in sizes.items() if count % each == 0]
        require(
            fitting,
            f"{type_name} is sold only as whole UltraServers.",
            f"Give a --count that is a multiple of {min(sizes.values())}.",
        )
        return {"UltraserverType": fitting[0], "UltraserverCount": count // sizes[fitting[0]]}
    require(
        count <= MAX_BLOCK_INSTANCES,
        f"A Capacity Block holds up to {MAX_BLOCK_INSTANCES} instances.",
        "Lower --count.",
    )
    return {"InstanceType": type_name, "InstanceCount": count}


def find_offers(aws: Aws, request: Mapping[str, Any]) -> list[Offer]:
    """The soonest first, and of those the cheapest."""
    try:
        with translated("looking for Capacity Blocks"):
            pages = aws.ec2.get_paginator("describe_capacity_block_offerings").paginate(**request)
            offers = [parse_offer(i) for page in pages for i in page["CapacityBlockOfferings"]]
    except UsageError as error:
        if not error_code(error).startswith("Invalid") or error.remedy:
            raise
        remedy = "Check --type, --count and the dates. Only P and Trn types are sold in blocks."
        raise UsageError(error.message, remedy) from error
    return sorted(offers, key=lambda offer: (offer.starts_at, offer.fee or 0, offer.zone))


def parse_offer(item: Mapping[str, Any]) -> Offer:
    """Read one entry of DescribeCapacityBlockOfferings."""
    return Offer(
        id=item["CapacityBlockOfferingId"],
        instance_type=item.get("InstanceType"),
        count=item.get("InstanceCount"),
        ultraserver_type=item.get("UltraserverType"),
        ultraserver_count=item.get("UltraserverCount"),
        zone=item.get("AvailabilityZone", ""),
        local_zone=item.get("ZoneType") == "local-zone",
        starts_at=item["StartDate"],
        ends_at=item["EndDate"],
        fee=float(item["UpfrontFee"]) if item.get("UpfrontFee") else None,
        currency=item.get("CurrencyCode", "USD"),
    )
