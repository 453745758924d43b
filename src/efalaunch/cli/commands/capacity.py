"""`capacity`: reservations held, and Capacity Blocks on offer."""

from datetime import UTC, datetime
from shlex import quote
from typing import TYPE_CHECKING

import efalaunch
from efalaunch.cli.output import Output, table
from efalaunch.model.capacity import CapacityOptions
from efalaunch.model.options import AwsOptions
from efalaunch.util.durations import format_duration

if TYPE_CHECKING:
    from efalaunch.api.capacity import Capacity
    from efalaunch.aws.offers import Offer

_KINDS = {"capacity-block": "block", "on-demand": "reservation"}
_GPU_FAMILIES = ("p", "g")


def capacity(aws_options: AwsOptions, search: CapacityOptions, output: Output) -> None:
    """List the account's reservations and Capacity Blocks, and price the blocks on offer.

    It never buys, since a purchase cannot be undone. It prints the AWS CLI command that does.

    Example:
      efalaunch capacity
      efalaunch capacity --type p5.48xlarge --count 16 --duration 28d
    """
    found = efalaunch.capacity(search, aws=aws_options)
    output.emit(found.to_json(), lambda: capacity_text(found, search))


def capacity_text(found: "Capacity", search: CapacityOptions) -> str:
    """What is held, then what is on offer."""
    return "\n\n".join([*_held(found, search), *_offered(found, search)])


def _when(moment: datetime | None) -> str | None:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M}" if moment else None


def _held(found: "Capacity", search: CapacityOptions) -> list[str]:
    if not found.reservations:
        of = f" of {search.type}" if search.type else ""
        return [f"The account holds no reservation or Capacity Block{of} in {found.region}."]
    listing = table(
        ("ID", "KIND", "STATE", "TYPE", "ZONE", "FREE", "STARTS (UTC)", "ENDS (UTC)", "NODES END"),
        (
            (
                held.id,
                _KINDS.get(held.market, "interruptible"),
                held.state,
                held.instance_type,
                held.zone or held.zone_id,
                f"{held.free if held.state == 'active' else '-'}/{held.total}",
                _when(held.starts_at),
                _when(held.ends_at),
                _when(held.usable_until),
            )
            for held in found.reservations
        ),
    )
    ready = [
        held.id
        for held in found.reservations
        if held.state == "active" and held.free and held.instance_type.startswith(_GPU_FAMILIES)
    ]
    launch = "Launch into what is free:\n  efalaunch accept --keep --hold 2h"
    flags = f"--region {found.region}" + (
        f" --profile {quote(found.profile)}" if found.profile else ""
    )
    return [listing, *(f"{launch} {flags} --capacity-reservation {id_}" for id_ in ready[:1])]


def _money(amount: float | None, offer: "Offer") -> str | None:
    if amount is None:
        return None
    return f"${amount:,.2f}" if offer.currency == "USD" else f"{amount:,.2f} {offer.currency}"


def _contents(offer: "Offer") -> str:
    if offer.ultraserver_type:
        return f"{offer.ultraserver_count} x {offer.ultraserver_type}"
    return f"{offer.count} x {offer.instance_type}"


def _offered(found: "Capacity", search: CapacityOptions) -> list[str]:
    if found.offers is None:
        return ["Give --type and --count to see the Capacity Blocks on offer."]
    if not found.offers:
        return [
            f"No block of {search.count} x {search.type} for {search.hours // 24}d is on offer in "
            f"{found.region}. Try other dates, a shorter --duration, fewer nodes or another region."
        ]
    listing = table(
        ("OFFER", "HOLDS", "ZONE", "STARTS (UTC)", "ENDS (UTC)", "LENGTH", "PRICE", "A NODE-HOUR"),
        (
            (
                offer.id,
                _contents(offer),
                offer.zone,
                _when(offer.starts_at),
                _when(offer.ends_at),
                format_duration(offer.hours * 3600),
                _money(offer.fee, offer),
                _money(offer.node_hourly, offer),
            )
            for offer in found.offers
        ),
    )
    local = [
        f"{zone} is a Local Zone. Before you buy there, see that "
        f"`efalaunch infra deploy --local-zone {zone}` works."
        for zone in sorted({offer.zone for offer in found.offers if offer.local_zone})
    ]
    # One command only: several lines pasted together would buy several blocks.
    buy = (
        "A block is paid for in advance, and cannot be changed or cancelled.\n"
        f"To buy the first, or another by its id:\n  {found.purchase_command(found.offers[0])}"
    )
    return [listing, *local, buy]
