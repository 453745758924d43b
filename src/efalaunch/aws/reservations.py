"""Capacity reservations, Capacity Blocks and placement groups."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from efalaunch.aws.calls import filters, tags_of
from efalaunch.aws.errors import error_code, translated
from efalaunch.aws.session import Aws
from efalaunch.errors import UsageError
from efalaunch.model.cluster import Market


@dataclass(frozen=True)
class Reservation:
    """A reservation, as it is now."""

    id: str
    state: str
    instance_type: str
    zone: str
    zone_id: str
    total: int
    free: int
    market: Market = "on-demand"
    platform: str = "Linux/UNIX"
    tenancy: str = "default"
    placement_group_arn: str | None = None
    starts_at: datetime | None = None
    ends_at: datetime | None = None

    @property
    def upcoming(self) -> bool:
        """Whether it may yet become active."""
        return self.state in ("scheduled", "pending", "payment-pending", "assessing", "delayed")

    @property
    def usable_until(self) -> datetime | None:
        """When EC2 starts to terminate a Capacity Block's instances."""
        if self.market != "capacity-block" or self.ends_at is None:
            return None
        ultraserver = "-gb" in self.instance_type
        return self.ends_at - timedelta(minutes=60 if ultraserver else 30)


def describe_reservation(aws: Aws, reservation_id: str) -> Reservation:
    """One of the account's reservations, or one shared with it."""
    try:
        with translated("describing the capacity reservation"):
            answer = aws.ec2.describe_capacity_reservations(CapacityReservationIds=[reservation_id])
        items = answer["CapacityReservations"]
    except UsageError as error:
        if not error_code(error).startswith("InvalidCapacityReservationId"):
            raise
        items = []
    if not items:
        raise UsageError(
            f"There is no capacity reservation {reservation_id[:40]!r} in {aws.region}.",
            "Check the id and --region: `aws ec2 describe-capacity-reservations` lists them.",
        )
    return _reservation(items[0], aws.account)


def list_reservations(aws: Aws, conditions: Mapping[str, str] | None = None) -> list[Reservation]:
    """The account's own, and those shared with it, that pass these filters."""
    with translated("looking for capacity reservations"):
        pages = aws.ec2.get_paginator("describe_capacity_reservations").paginate(
            Filters=filters(conditions or {})
        )
        items = [item for page in pages for item in page["CapacityReservations"]]
    return [_reservation(item, aws.account) for item in items]


def idle_reservations(aws: Aws, instance_type: str) -> list[Reservation]:
    """Those for this type that are being paid for and have room."""
    found = list_reservations(aws, {"instance-type": instance_type, "state": "active"})
    return [reservation for reservation in found if reservation.free]


def _reservation(item: Mapping[str, Any], account: str) -> Reservation:
    market: Market = "on-demand"
    if item.get("ReservationType") == "capacity-block":
        market = "capacity-block"
    elif item.get("Interruptible"):
        market = "interruptible-capacity-reservation"
    group_arn = item.get("PlacementGroupArn", "")
    # Until it starts, a reservation shows no instances, and only this tag has its size.
    size = tags_of(item).get("aws:ec2capacityreservation:incrementalRequestedQuantity", "")
    return Reservation(
        id=item["CapacityReservationId"],
        state=item["State"],
        instance_type=item["InstanceType"],
        zone=item.get("AvailabilityZone", ""),
        zone_id=item.get("AvailabilityZoneId", ""),
        total=item.get("TotalInstanceCount") or (int(size) if size.isdecimal() else 0),
        free=item.get("AvailableInstanceCount", 0),
        market=market,
        platform=item.get("InstancePlatform", "Linux/UNIX"),
        tenancy=item.get("Tenancy", "default"),
        # Another account's group cannot be named. The reservation's hosts are in it anyway.
        placement_group_arn=group_arn if f":{account}:" in group_arn else None,
        starts_at=item.get("StartDate"),
        ends_at=item.get("EndDate"),
    )


def placement_strategy(aws: Aws, name: str) -> str | None:
    """A placement group's strategy; None if there is no such group."""
    with translated("describing the placement group"):
        answer = aws.ec2.describe_placement_groups(Filters=filters({"group-name": name}))
    return next((g["Strategy"] for g in answer["PlacementGroups"] if g["GroupName"] == name), None)
