"""`reboot`: reboot nodes through EC2, and test them again."""

from efalaunch.api.repair_run import Limits
from efalaunch.api.repairs import Approval, Repaired, repair
from efalaunch.cluster.connect.commands import NodeChoice
from efalaunch.cluster.lifecycle.changes import plan_reboot
from efalaunch.model.options import AccessOptions, AwsOptions, VerifyOptions
from efalaunch.model.progress import Progress


def reboot(
    name: str | None = None,
    tests: VerifyOptions | None = None,
    *,
    node: NodeChoice,
    force: bool = False,
    access: AccessOptions | None = None,
    aws: AwsOptions | None = None,
    progress: Progress | None = None,
    approve: Approval | None = None,
) -> Repaired:
    """Reboot these nodes, wait for them, and test them. Busy ones are refused without `force`."""
    return repair(
        "reboot",
        name,
        lambda census: plan_reboot(census, node),
        tests=tests,
        limits=Limits(force),
        access=access,
        aws=aws,
        progress=progress,
        approve=approve,
    )
