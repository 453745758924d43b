"""Status checks and scheduled events."""

from datetime import datetime, timedelta

from efalaunch.sim.account.actions import action
from efalaunch.sim.account.ec2.lifecycle import state_of
from efalaunch.sim.account.ec2.resources import filtered, filters_for, paged, select
from efalaunch.sim.account.errors import require
from efalaunch.sim.account.state import Region
from efalaunch.sim.account.wire import Json

_MOST_IDS = 100
#: The notice that EC2 usually gives of a retirement.
_NOTICE = timedelta(days=14)
_FILTERS = filters_for(
    "AvailabilityZone", "AvailabilityZoneId", "InstanceStatus.Status", "SystemStatus.Status",
    "AttachedEbsStatus.Status", instance_state_name="InstanceState.Name", event__code="Events.Code",
)  # fmt: skip


def _began(instance: Json, fault: str) -> datetime | None:
    """Since when it has had this fault, if it has it."""
    if fault not in instance["faults"]:
        return None
    began: datetime = instance.get("struck_at", {}).get(fault, instance["LaunchTime"])
    return began


def _check(instance: Json, impaired_since: datetime | None) -> Json:
    if state_of(instance) != "running":
        return {"Status": "not-applicable"}
    if impaired_since is None:
        return {"Status": "ok", "Details": [{"Name": "reachability", "Status": "passed"}]}
    detail = {"Name": "reachability", "Status": "failed", "ImpairedSince": impaired_since}
    return {"Status": "impaired", "Details": [detail]}


def _events(instance: Json) -> list[Json] | None:
    if not (announced := _began(instance, "scheduled-event")):
        return None
    event = {
        "InstanceEventId": "instance-event-" + instance["InstanceId"].removeprefix("i-"),
        "Code": "instance-retirement",
        "Description": "The instance is running on degraded hardware",
        "NotBefore": (announced + _NOTICE).replace(minute=0, second=0, microsecond=0),
    }
    return [event]


@action("ec2")
def describe_instance_status(region: Region, params: Json) -> Json:
    count = len(params.get("InstanceIds", ()))
    message = (
        f"{count} exceeds the maximum number of instance IDs that can be specified ({_MOST_IDS})."
    )
    require(count <= _MOST_IDS, "InvalidParameterValue", message)
    rows = [
        {
            "InstanceId": instance["InstanceId"],
            "AvailabilityZone": instance["Placement"]["AvailabilityZone"],
            "AvailabilityZoneId": instance["Placement"]["AvailabilityZoneId"],
            "InstanceState": instance["State"],
            "InstanceStatus": _check(instance, _began(instance, "unreachable")),
            "SystemStatus": _check(instance, _began(instance, "status-impaired")),
            "AttachedEbsStatus": _check(instance, None),
            "Events": _events(instance),
        }
        for instance in select(region, "instance", params, "InstanceIds")
        if state_of(instance) == "running" or params.get("IncludeAllInstances")
    ]
    page, token = paged(filtered(rows, params, _FILTERS), params)
    return {"InstanceStatuses": page, "NextToken": token}
