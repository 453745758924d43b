"""A launch as a value, and the RunInstances request that follows from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property
from typing import Any

from efalaunch.aws.calls import tag_specifications
from efalaunch.aws.images import Image
from efalaunch.aws.instance_types import InstanceType
from efalaunch.aws.reservations import Reservation
from efalaunch.cluster.connect.keys import KeyPair
from efalaunch.cluster.plan.deadline_scripts import deadline_boot_script
from efalaunch.cluster.plan.layout import Layout, hardware_for
from efalaunch.cluster.plan.naming import key_pair_name
from efalaunch.cluster.plan.userdata import Part, assemble, text_part
from efalaunch.model import tags
from efalaunch.model.cluster import Market
from efalaunch.model.findings import Finding
from efalaunch.model.hardware import Hardware
from efalaunch.model.options import LaunchOptions, Route


@dataclass(frozen=True)
class Placement:
    """One place to try: a subnet, and what depends on it."""

    zone: str
    zone_id: str
    subnet_id: str
    layout: Layout
    #: The Placement argument: the group and tenancy, if any.
    arguments: Mapping[str, str] = field(default_factory=dict)
    node_hourly_usd: float | None = None
    #: Where its Elastic IP must come from, if not from the region's own pool.
    border_group: str | None = None


@dataclass(frozen=True, kw_only=True)
class LaunchPlan:
    """Everything that a launch will do. Making one creates nothing."""

    name: str
    id: str
    options: LaunchOptions
    #: --count, or else what the reservation implies.
    count: int
    planned_at: datetime
    instance_type: InstanceType
    image: Image
    login_user: str
    route: Route
    vpc_id: str
    #: In the order in which they are tried.
    placements: tuple[Placement, ...]
    #: Why each other zone is not tried.
    passed_over: Mapping[str, str]
    security_groups: tuple[str, ...]
    #: The IamInstanceProfile argument; empty for none.
    profile: Mapping[str, str]
    reservation: Reservation | None
    #: For everything made: the user's, and those that say whose it is.
    tags: Mapping[str, str]
    key: KeyPair
    ssh_ports: tuple[int, ...]
    #: Address ranges and security groups that the cluster's own group admits.
    ssh_sources: tuple[str, ...]
    own_parts: tuple[Part, ...]
    user_parts: tuple[Part, ...]
    #: Seconds from the launch to the deadline.
    ttl: float | None
    preflight: tuple[Finding, ...] = ()

    @property
    def market(self) -> Market:
        """How the nodes are bought."""
        if self.reservation:
            return self.reservation.market
        return "spot" if self.options.spot else "on-demand"

    @property
    def hardware(self) -> Hardware:
        """What each node should have."""
        return hardware_for(self.instance_type)

    @property
    def volume_gib(self) -> int:
        """The root volume's size."""
        return self.options.volume_size or self.image.root_gib or 0

    @property
    def hourly_usd(self) -> float | None:
        """For the whole cluster, in the dearest zone that may be tried."""
        prices = [placement.node_hourly_usd for placement in self.placements]
        if None in prices:
            return None
        return max(filter(None, prices), default=0) * self.count or None

    @cached_property
    def request(self) -> dict[str, Any]:
        """The first RunInstances call, without the cluster's own group, which has no id yet."""
        return self.request_for(self.placements[0], self.deadline_from(self.planned_at))

    def deadline_from(self, start: datetime) -> datetime | None:
        """The deadline of nodes that are launched then."""
        if self.ttl is None:
            return None
        return (start + timedelta(seconds=self.ttl)).replace(microsecond=0)

    def user_data(self, deadline: datetime | None) -> str | None:
        """The deadline's part runs first, so that no script of the user's can hold it up."""
        timer = (
            [text_part("00-efalaunch-deadline", deadline_boot_script(deadline))] if deadline else []
        )
        return assemble([*timer, *self.own_parts], self.user_parts)

    def request_for(
        self,
        placement: Placement,
        deadline: datetime | None,
        *,
        ssh_group_id: str | None = None,
        numbers: range | None = None,
        attempt: int = 0,
    ) -> dict[str, Any]:
        """RunInstances' arguments for the nodes with these numbers: by default, all."""
        numbers = numbers or range(self.count)
        tagged = ["volume", "network-interface", *["spot-instances-request"] * self.options.spot]
        request = {
            "ImageId": self.image.id,
            "InstanceType": self.instance_type.name,
            "MinCount": len(numbers),
            "MaxCount": len(numbers),
            "ClientToken": f"efalaunch-{self.id}-{numbers.start}-{attempt}",
            "KeyName": key_pair_name(self.name),
            "NetworkInterfaces": self._interfaces(placement, ssh_group_id),
            "BlockDeviceMappings": self._volumes(),
            "MetadataOptions": {"HttpEndpoint": "enabled", "HttpTokens": "required"},
            "Placement": dict(placement.arguments),
            "IamInstanceProfile": dict(self.profile),
            "UserData": self.user_data(deadline),
            "InstanceInitiatedShutdownBehavior": "terminate" if deadline else None,
            **purchase_arguments(self.market, self.reservation.id if self.reservation else None),
            "TagSpecifications": [
                *tag_specifications(self._node_tags(placement, deadline, numbers), "instance"),
                *tag_specifications(self.tags, *tagged),
            ],
        }
        return {name: value for name, value in request.items() if value}

    def _interfaces(self, placement: Placement, ssh_group_id: str | None) -> list[dict[str, Any]]:
        # AssociatePublicIpAddress stays out: EC2 refuses it beside a second interface.
        return [
            {
                "NetworkCardIndex": interface.card,
                "DeviceIndex": interface.device,
                "InterfaceType": interface.kind,
                "SubnetId": placement.subnet_id,
                "Groups": [
                    *self.security_groups,
                    *([ssh_group_id] if ssh_group_id and interface.primary else []),
                ],
                "DeleteOnTermination": True,
            }
            for interface in placement.layout.interfaces
        ]

    def _volumes(self) -> list[dict[str, Any]]:
        root = {"VolumeSize": self.volume_gib, "VolumeType": "gp3"}
        # An image's other volumes may be set to outlive the instance, and would go on billing.
        always = {"Encrypted": True, "DeleteOnTermination": True}
        return [
            {"DeviceName": self.image.root_device, "Ebs": root | always},
            *({"DeviceName": device, "Ebs": dict(always)} for device in self.image.other_volumes),
        ]

    def _node_tags(
        self, placement: Placement, deadline: datetime | None, numbers: range
    ) -> dict[str, str]:
        price = placement.node_hourly_usd
        return {
            **self.tags,
            tags.COUNT: str(self.count),
            tags.FIRST_NODE: str(numbers.start),
            tags.ROUTE: self.route,
            tags.LOGIN_USER: self.login_user,
            tags.MARKET: self.market,
            **({tags.HOURLY_USD: str(price)} if price else {}),
            **({tags.DEADLINE: deadline.strftime("%Y-%m-%dT%H:%M:%SZ")} if deadline else {}),
        }


def purchase_arguments(market: Market, reservation_id: str | None) -> dict[str, Any]:
    """RunInstances' arguments for how the nodes are bought."""
    arguments: dict[str, Any] = {}
    if market != "on-demand":
        arguments["InstanceMarketOptions"] = {"MarketType": market}
    if market == "spot":
        # A persistent request would launch the nodes again after teardown.
        arguments["InstanceMarketOptions"]["SpotOptions"] = {
            "SpotInstanceType": "one-time",
            "InstanceInterruptionBehavior": "terminate",
        }
    if reservation_id:
        arguments["CapacityReservationSpecification"] = {
            "CapacityReservationTarget": {"CapacityReservationId": reservation_id}
        }
    return arguments
