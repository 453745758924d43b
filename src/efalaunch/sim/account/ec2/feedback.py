"""ReportInstanceStatus, which EC2 takes only for running instances, and which changes nothing."""

from efalaunch.sim.account.actions import action
from efalaunch.sim.account.ec2.lifecycle import state_of
from efalaunch.sim.account.ec2.resources import get
from efalaunch.sim.account.errors import require
from efalaunch.sim.account.state import Region
from efalaunch.sim.account.wire import Json

_REASONS = {
    "instance-stuck-in-state", "unresponsive", "not-accepting-credentials",
    "password-not-available", "performance-network", "performance-instance-store",
    "performance-ebs-volume", "performance-other", "other",
}  # fmt: skip


@action("ec2")
def report_instance_status(region: Region, params: Json) -> Json:
    valid = params["Status"] in ("ok", "impaired") and _REASONS.issuperset(params["ReasonCodes"])
    require(valid, "InvalidParameterValue", "Invalid status or reason code.")
    for instance_id in params["Instances"]:
        running = state_of(get(region, "instance", instance_id)) == "running"
        require(running, "IncorrectInstanceState", f"The instance '{instance_id}' is not running.")
    return {}
