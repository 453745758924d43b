"""EC2's status checks and scheduled events."""

from collections.abc import Collection, Mapping
from typing import Any

from efalaunch.aws.calls import filters
from efalaunch.aws.errors import translated
from efalaunch.aws.session import Aws
from efalaunch.model.health import FailedCheck, InstanceStatus, ScheduledEvent

_PAGE = 1000
#: ApplicationStatus is left out: it is about what the owner runs, not about the node.
_CHECKS = {
    "SystemStatus": "system",
    "AttachedEbsStatus": "attached EBS",
    "PerformanceStatus": "performance",
    "InstanceStatus": "instance",
}
#: EC2 lists such events for up to a week longer, and marks them only in their description.
_OVER = ("[Completed]", "[Canceled]")


def status_from(item: Mapping[str, Any]) -> InstanceStatus:
    """One entry of DescribeInstanceStatus."""
    failed = []
    for key, name in _CHECKS.items():
        if (check := item.get(key, {})).get("Status") == "impaired":
            moments = (each.get("ImpairedSince") for each in (check, *check.get("Details", ())))
            since = next(filter(None, moments), None)
            failed.append(FailedCheck(name, since, check.get("Remediation", "")))
    events = tuple(
        ScheduledEvent(each.get("Code", ""), each.get("Description", ""), each.get("NotBefore"))
        for each in item.get("Events", ())
        if not each.get("Description", "").startswith(_OVER)
    )
    return InstanceStatus(tuple(failed), events)


def read_statuses(aws: Aws, ids: Collection[str], zone: str) -> dict[str, InstanceStatus]:
    """By id, for those that are running.

    It asks by zone: a call takes only 100 ids, and fails whole for one that EC2 does not know yet.
    """
    found: dict[str, InstanceStatus] = {}
    wanted = set(ids)
    with translated("reading the status checks"):
        for page in aws.ec2.get_paginator("describe_instance_status").paginate(
            Filters=filters({"availability-zone": zone}), PaginationConfig={"PageSize": _PAGE}
        ):
            for item in page["InstanceStatuses"]:
                if item["InstanceId"] in wanted:
                    found[item["InstanceId"]] = status_from(item)
            if len(found) == len(wanted):
                break
    return found
