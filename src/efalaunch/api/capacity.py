"""`capacity`: the reservations that the account holds, and the Capacity Blocks on offer."""

import shlex
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from efalaunch.api.account import open_account
from efalaunch.aws.offers import Offer, find_offers, instance_type_of, offer_request
from efalaunch.aws.reservations import Reservation, list_reservations
from efalaunch.model.capacity import CapacityOptions
from efalaunch.model.options import AwsOptions

_ENDED = ("expired", "cancelled")


@dataclass(frozen=True)
class Capacity:
    """What `capacity` found."""

    region: str
    profile: str | None
    #: The active ones first, then by their start.
    reservations: tuple[Reservation, ...]
    #: None unless a type and a count were given.
    offers: tuple[Offer, ...] | None

    def purchase_command(self, offer: Offer) -> str:
        """The AWS CLI command that buys an offer. A purchase cannot be undone."""
        words = ["aws", "ec2", "purchase-capacity-block", "--region", self.region]
        words += ["--profile", self.profile] if self.profile else []
        words += ["--instance-platform", "Linux/UNIX", "--capacity-block-offering-id", offer.id]
        return shlex.join(words)

    def to_json(self) -> dict[str, Any]:
        """The published form."""
        return {
            "region": self.region,
            "reservations": [_reservation_json(held) for held in self.reservations],
            "offers": None if self.offers is None else list(map(self._offer_json, self.offers)),
        }

    def _offer_json(self, offer: Offer) -> dict[str, Any]:
        same = ("id", "instance_type", "count", "ultraserver_type", "ultraserver_count", "zone")
        return {
            **{key: getattr(offer, key) for key in (*same, "local_zone", "fee", "currency")},
            "starts_at": offer.starts_at.isoformat(),
            "ends_at": offer.ends_at.isoformat(),
            "hours": round(offer.hours, 2),
            "node_hourly": offer.node_hourly and round(offer.node_hourly, 2),
            "purchase_command": self.purchase_command(offer),
        }


def _iso(moment: datetime | None) -> str | None:
    return moment.isoformat() if moment else None


def _reservation_json(held: Reservation) -> dict[str, Any]:
    same = ("id", "state", "market", "instance_type", "zone", "zone_id", "total", "free")
    return {
        **{key: getattr(held, key) for key in same},
        "starts_at": _iso(held.starts_at),
        "ends_at": _iso(held.ends_at),
        "usable_until": _iso(held.usable_until),
    }


def capacity(search: CapacityOptions | None = None, *, aws: AwsOptions | None = None) -> Capacity:
    """List the account's reservations and, for a type and a count, blocks on offer. Never buys."""
    search = search or CapacityOptions()
    account = open_account(aws)
    now = account.clock.now()
    request = None if search.count is None else offer_request(search, now)
    type_name = instance_type_of((search.type or "").strip().lower())
    held = [
        reservation
        for reservation in list_reservations(account)
        if type_name in ("", reservation.instance_type)
        and (search.ended or reservation.state not in _ENDED)
    ]
    held.sort(key=lambda r: (r.state != "active", r.starts_at or now, r.id))
    offers = None if request is None else tuple(find_offers(account, request))
    return Capacity(account.region, account.options.profile, tuple(held), offers)
