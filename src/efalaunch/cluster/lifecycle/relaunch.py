"""The RunInstances request for more nodes like one that is running."""

import email
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from efalaunch.aws.calls import tag_specifications
from efalaunch.aws.launched import Launched
from efalaunch.cluster.lifecycle.census import REPLACES, UNTESTED, format_lineage
from efalaunch.cluster.lifecycle.changes import Seat
from efalaunch.cluster.plan.deadline_scripts import deadline_boot_script
from efalaunch.cluster.plan.request import purchase_arguments
from efalaunch.cluster.plan.userdata import Part, assemble, authorize_part, text_part
from efalaunch.model import tags
from efalaunch.model.cluster import Cluster

_DEADLINE_PART = "00-efalaunch-deadline"
_KEYS_PART = "01-efalaunch-keys"
_METADATA = ("HttpEndpoint", "HttpTokens", "HttpPutResponseHopLimit")


@dataclass(frozen=True)
class Pattern:
    """All that a cluster's new nodes have in common."""

    cluster: Cluster
    launched: Launched
    #: For everything made: whose it is, and the user's own.
    tags: Mapping[str, str]
    #: How many nodes the cluster should have.
    count: int
    #: The lines of authorized_keys now. None keeps the keys of the launch.
    keys: Sequence[str] | None = None

    @property
    def reservation_id(self) -> str | None:
        """The one that the launch named. EC2 finds an open one by itself."""
        instance = self.launched.instance
        target = instance.get("CapacityReservationSpecification", {})
        named = target.get("CapacityReservationTarget", {}).get("CapacityReservationId")
        if self.cluster.market in ("on-demand", "spot"):
            return str(named) if named else None
        return named or instance.get("CapacityReservationId")

    def user_data(self, deadline: datetime | None) -> str | None:
        """The launch's own, with this deadline and the keys as they are now."""
        parts = split_user_data(self.launched.user_data)
        ours = [text_part(_DEADLINE_PART, deadline_boot_script(deadline))] if deadline else []
        if self.keys is None:
            ours += [part for part in parts if part.name == _KEYS_PART]
        elif self.keys:
            ours.append(authorize_part(self.cluster.login_user, self.keys))
        return assemble(ours, [p for p in parts if p.name not in (_DEADLINE_PART, _KEYS_PART)])

    def request(
        self, numbers: range, seat: Seat, deadline: datetime | None, attempt: int
    ) -> dict[str, Any]:
        """RunInstances' arguments for the nodes with these numbers."""
        instance, spot = self.launched.instance, self.cluster.market == "spot"
        metadata, profile = instance.get("MetadataOptions", {}), instance.get("IamInstanceProfile")
        tagged = ["volume", "network-interface", *["spot-instances-request"] * spot]
        request = {
            "ImageId": instance["ImageId"],
            "InstanceType": instance["InstanceType"],
            "MinCount": len(numbers),
            "MaxCount": len(numbers),
            # The same for a command that is run again, which so gets the nodes of its first run.
            "ClientToken": f"efalaunch-{self.cluster.id}-{numbers.start}-repair-{attempt}",
            "KeyName": instance.get("KeyName"),
            "NetworkInterfaces": self._interfaces(),
            "BlockDeviceMappings": self._volumes(),
            "MetadataOptions": {key: metadata[key] for key in _METADATA if key in metadata},
            "Placement": self._placement(),
            "IamInstanceProfile": profile and {"Arn": profile["Arn"]},
            "UserData": self.user_data(deadline),
            "InstanceInitiatedShutdownBehavior": "terminate" if deadline else None,
            **purchase_arguments(self.cluster.market, self.reservation_id),
            "TagSpecifications": [
                *tag_specifications(self._node_tags(numbers, seat, deadline), "instance"),
                *tag_specifications(dict(sorted(self.tags.items())), *tagged),
            ],
        }
        return {name: value for name, value in request.items() if value}

    def _interfaces(self) -> list[dict[str, Any]]:
        found = {}
        for interface in self.launched.instance["NetworkInterfaces"]:
            attachment, kind = interface["Attachment"], interface.get("InterfaceType", "interface")
            slot = attachment.get("NetworkCardIndex", 0), attachment["DeviceIndex"]
            # Any other was attached later, by a person or a container network.
            if slot == (0, 0) or kind in ("efa", "efa-only"):
                found[slot] = {
                    "NetworkCardIndex": slot[0],
                    "DeviceIndex": slot[1],
                    "InterfaceType": kind,
                    "SubnetId": interface.get("SubnetId") or self.cluster.subnet_id,
                    "Groups": sorted(group["GroupId"] for group in interface.get("Groups", ())),
                    "DeleteOnTermination": True,
                }
        return [found[slot] for slot in sorted(found)]

    def _volumes(self) -> list[dict[str, Any]]:
        mappings = []
        for device, volume in sorted(self.launched.volumes.items()):
            kind = volume["VolumeType"]
            # EC2 describes the IOPS of every type, and takes them only for these.
            tuned = {"gp3": ("Iops", "Throughput"), "io1": ("Iops",), "io2": ("Iops",)}
            ebs = {"VolumeSize": volume["Size"], "VolumeType": kind}
            ebs |= {key: volume[key] for key in tuned.get(kind, ()) if key in volume}
            ebs |= {"Encrypted": True, "DeleteOnTermination": True}
            mappings.append({"DeviceName": device, "Ebs": ebs})
        return mappings

    def _placement(self) -> dict[str, str]:
        placement, arguments = self.launched.instance.get("Placement", {}), {}
        if placement.get("Tenancy", "default") != "default":
            arguments["Tenancy"] = placement["Tenancy"]
        # A Capacity Block takes no placement group.
        if placement.get("GroupName") and not self.cluster.prepaid:
            arguments["GroupName"] = placement["GroupName"]
        return arguments

    def _node_tags(self, numbers: range, seat: Seat, deadline: datetime | None) -> dict[str, str]:
        cluster, price = self.cluster, self.cluster.node_hourly_usd
        moment = deadline and deadline.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        return {
            **dict(sorted(self.tags.items())),
            tags.COUNT: str(self.count),
            tags.FIRST_NODE: str(numbers.start),
            tags.ROUTE: cluster.route,
            tags.LOGIN_USER: cluster.login_user,
            tags.MARKET: cluster.market,
            **({tags.HOURLY_USD: str(price)} if price else {}),
            **({tags.DEADLINE: moment} if moment else {}),
            **({REPLACES: format_lineage(seat)} if seat else {}),
            UNTESTED: "1",
        }


def split_user_data(data: bytes) -> list[Part]:
    """The parts that `assemble`, in this release or an earlier one, put together."""
    if not data.lower().startswith((b"content-type:", b"mime-version:")):
        return [text_part("50-user-data", data.decode(errors="replace"))] if data else []
    return [
        Part(
            leaf.get_filename() or f"50-user-data-{number:03}",
            leaf.get_content_type(),
            body,
            tuple((k, str(v)) for k, v in leaf.items() if k.lower().endswith("merge-type")),
        )
        for number, leaf in enumerate(email.message_from_bytes(data).walk())
        if isinstance(body := leaf.get_payload(decode=True), bytes)
    ]
