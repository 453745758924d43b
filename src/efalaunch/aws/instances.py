"""Starting, finding and ending instances."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from efalaunch.aws.calls import batches, filters, making, tags_of
from efalaunch.aws.errors import error_code, error_message, translated
from efalaunch.aws.replies import primary_interfaces_only
from efalaunch.aws.session import Aws
from efalaunch.errors import EfalaunchError
from efalaunch.model import tags

LIVE = ("pending", "running", "stopping", "stopped")
NOT_TERMINATED = (*LIVE, "shutting-down")
#: An instance in one of these will not run unless someone starts it.
GONE = ("shutting-down", "terminated", "stopping", "stopped")

#: A P5 describes 32 interfaces, so a full page of 1,000 would take hundreds of MB to parse.
_PAGE = 100
_SMALLEST_PAGE = 5
_MAX_TERMINATE = 1000
_MAX_TAGGED = 200
_TOPOLOGY_PAGE = 100
#: MaxResults cannot accompany InstanceIds, and this is the default.
_TOPOLOGY_PAGE_BY_ID = 20


@dataclass(frozen=True)
class Instance:
    """The part of EC2's description that we use."""

    id: str
    state: str
    launched_at: datetime
    tags: Mapping[str, str]
    launch_index: int
    instance_type: str
    image_id: str
    zone: str
    vpc_id: str
    subnet_id: str
    address: str
    public_address: str | None
    primary_interface_id: str | None
    #: The primary interface's security groups: id by name.
    groups: Mapping[str, str]
    placement_group: str | None
    capacity_reservation_id: str | None
    #: Why it last changed state, such as 'Server.InternalError: ...'.
    reason: str


def _primary_interface(item: Mapping[str, Any]) -> Mapping[str, Any]:
    # Device 0 repeats on every card, and EC2 lists interfaces in any order.
    for interface in item.get("NetworkInterfaces", ()):
        slot = interface.get("Attachment", {})
        if slot.get("DeviceIndex") == 0 and slot.get("NetworkCardIndex", 0) == 0:
            return dict(interface)
    return {}


def _instance(item: Mapping[str, Any]) -> Instance:
    primary = _primary_interface(item)
    reason = item.get("StateReason", {})
    code, words = reason.get("Code", ""), reason.get("Message", "")
    return Instance(
        id=item["InstanceId"],
        state=item["State"]["Name"],
        launched_at=item["LaunchTime"],
        tags=tags_of(item),
        launch_index=item.get("AmiLaunchIndex", 0),
        instance_type=item["InstanceType"],
        image_id=item.get("ImageId", ""),
        zone=item.get("Placement", {}).get("AvailabilityZone", ""),
        vpc_id=item.get("VpcId", ""),
        subnet_id=item.get("SubnetId", ""),
        address=primary.get("PrivateIpAddress") or item.get("PrivateIpAddress", ""),
        public_address=primary.get("Association", {}).get("PublicIp")
        or item.get("PublicIpAddress"),
        primary_interface_id=primary.get("NetworkInterfaceId"),
        groups={
            group.get("GroupName", ""): group["GroupId"]
            for group in primary.get("Groups") or item.get("SecurityGroups", ())
        },
        placement_group=item.get("Placement", {}).get("GroupName") or None,
        capacity_reservation_id=item.get("CapacityReservationId"),
        reason=words if words.startswith(code) else f"{code}: {words}",
    )


def _pages(
    aws: Aws, tagged: Mapping[str, str], states: Iterable[str] | None, size: int
) -> Iterator[tuple[list[Instance], bool]]:
    """Each page's instances, and whether more pages follow."""
    conditions: dict[str, str | Iterable[str]] = {f"tag:{k}": v for k, v in tagged.items()}
    if tags.CLUSTER_ID not in tagged:
        conditions["tag-key"] = tags.CLUSTER_ID
    if states is not None:
        conditions["instance-state-name"] = states
    with translated("looking for instances"):
        paginator = aws.ec2.get_paginator("describe_instances")
        pages = iter(
            paginator.paginate(Filters=filters(conditions), PaginationConfig={"PageSize": size})
        )
        while page := _next_page(pages):
            found = (_instance(item) for r in page["Reservations"] for item in r["Instances"])
            # Filters treat * and ? as wildcards, and teardown trusts this list.
            ours = [i for i in found if tags.CLUSTER_ID in i.tags]
            yield [i for i in ours if tagged.items() <= i.tags.items()], bool(page.get("NextToken"))


@primary_interfaces_only()
def _next_page(pages: Iterator[Mapping[str, Any]]) -> Any:
    """The setting must not stay on across a `yield`, where the caller makes calls of its own."""
    return next(pages, None)


def find_instances(
    aws: Aws, tagged: Mapping[str, str], states: Iterable[str] | None = LIVE
) -> Iterator[Instance]:
    """Our instances that have these tags, a page at a time. None means any state."""
    for instances, _ in _pages(aws, tagged, states, _PAGE):
        yield from instances


def first_instance(
    aws: Aws, tagged: Mapping[str, str], states: Iterable[str] = LIVE
) -> Instance | None:
    """Any one of them, mostly from a small reply at any size.

    EC2 cuts a page before it filters by state, so a small page may be empty and yet not the last.
    Going on at that size would take 200 calls for 1,000 nodes.
    """
    instances, more = next(_pages(aws, tagged, states, _SMALLEST_PAGE))
    if instances or not more:
        return next(iter(instances), None)
    return next(find_instances(aws, tagged, states), None)


def any_instance(aws: Aws, cluster_id: str, states: Iterable[str]) -> bool:
    """Whether any node is in one of these states, for polling."""
    return first_instance(aws, {tags.CLUSTER_ID: cluster_id}, states) is not None


def run_instances(aws: Aws, cluster_id: str, request: Mapping[str, Any]) -> list[str]:
    """Send the request once, and give the new ids."""
    with making(aws, cluster_id, "launching the nodes"), primary_interfaces_only():
        answer = aws.once.ec2.run_instances(**request)
        ids = [item["InstanceId"] for item in answer["Instances"]]
        aws.made[cluster_id].ids.update(dict.fromkeys(ids, "instance"))
    return ids


def set_tag(aws: Aws, ids: Sequence[str], key: str, value: str | None) -> None:
    """Put one tag on instances, or with None remove it."""
    with translated("tagging the nodes"):
        for batch in batches(ids, _MAX_TAGGED):
            if value is None:
                aws.ec2.delete_tags(Resources=batch, Tags=[{"Key": key}])
            else:
                aws.ec2.create_tags(Resources=batch, Tags=[{"Key": key, "Value": value}])


def reboot(aws: Aws, ids: Sequence[str]) -> None:
    """Ask EC2 to reboot instances. It answers before they have gone down."""
    with translated("rebooting a node"):
        aws.ec2.reboot_instances(InstanceIds=list(ids))


@dataclass
class Termination:
    """What EC2 said to each id."""

    accepted: list[str] = field(default_factory=list)
    #: Long gone, or too new to be known.
    unknown: list[str] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)


def terminate(aws: Aws, cluster_id: str, ids: Sequence[str]) -> Termination:
    """End instances. One bad id fails a whole call, so the rest are sent again without it."""
    result = Termination()
    waiting = list(batches(ids, _MAX_TERMINATE))
    while waiting:
        batch = waiting.pop()
        try:
            with translated("terminating the nodes"):
                aws.ec2.terminate_instances(InstanceIds=batch)
            result.accepted += batch
        except EfalaunchError as error:
            waiting += _sort_out(batch, error, result)
    for id_ in result.accepted:
        aws.made[cluster_id].ids.pop(id_, None)
    return result


def _sort_out(batch: list[str], error: EfalaunchError, result: Termination) -> list[list[str]]:
    """Record the ids that a refusal is about, and give the batches still to try."""
    code = error_code(error)
    if code not in ("InvalidInstanceID.NotFound", "OperationNotPermitted"):
        result.refused.update(
            dict.fromkeys(batch, f"{error_message(error)} ({code or 'no reply'})")
        )
        return []
    named = set(re.findall(r"i-[0-9a-f]+", str(error.__cause__))) & set(batch)
    if not named and len(batch) > 1:
        return [batch[: len(batch) // 2], batch[len(batch) // 2 :]]
    for id_ in named or batch:
        if code == "OperationNotPermitted":
            result.refused[id_] = error_message(error)
        else:
            result.unknown.append(id_)
    rest = [id_ for id_ in batch if named and id_ not in named]
    return [rest] if rest else []


def read_topology(
    aws: Aws, ids: Sequence[str], zone: str, instance_type: str
) -> dict[str, tuple[str, ...]]:
    """Each instance's network nodes, from the top down. EC2 allows one request a second."""
    found: dict[str, tuple[str, ...]] = {}
    missing, next_turn = set(ids), 0.0

    def read(request: dict[str, Any], most_pages: int) -> None:
        nonlocal next_turn
        for _ in range(most_pages):
            aws.clock.sleep(next_turn - aws.clock.monotonic())
            page = aws.ec2.describe_instance_topology(**request)
            next_turn = aws.clock.monotonic() + 1
            for item in page["Instances"]:
                if item["InstanceId"] in missing:
                    missing.remove(item["InstanceId"])
                    found[item["InstanceId"]] = tuple(item.get("NetworkNodes", ()))
            if not missing or not page.get("NextToken"):
                return
            request["NextToken"] = page["NextToken"]

    with translated("reading the topology"):
        # A filter's pages are five times as large, but hold the account's other instances too. So
        # it gets no more pages than asking by id would take.
        alike = filters({"availability-zone": zone, "instance-type": instance_type})
        read(
            {"Filters": alike, "MaxResults": _TOPOLOGY_PAGE}, (len(ids) - 1) // _TOPOLOGY_PAGE_BY_ID
        )
        for batch in batches(sorted(missing), _TOPOLOGY_PAGE):
            read({"InstanceIds": batch}, len(batch))
    return found
