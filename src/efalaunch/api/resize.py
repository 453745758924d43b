"""`resize`: grow or shrink a running cluster."""

from efalaunch.api.repair_run import Limits
from efalaunch.api.repairs import Approval, Repaired, repair
from efalaunch.cluster.connect.commands import NodeChoice
from efalaunch.cluster.lifecycle.changes import plan_resize
from efalaunch.model.options import AccessOptions, AwsOptions, VerifyOptions
from efalaunch.model.progress import Progress


def resize(
    name: str | None = None,
    tests: VerifyOptions | None = None,
    *,
    count: int,
    node: NodeChoice | None = None,
    force: bool = False,
    wait: float | None = None,
    retries: int | None = None,
    access: AccessOptions | None = None,
    aws: AwsOptions | None = None,
    progress: Progress | None = None,
    approve: Approval | None = None,
) -> Repaired:
    """Grow to `count` with tested nodes, or shrink: by `node`, else by bad nodes, then the last.

    `force`, `wait` and `retries` are as in `replace`.
    """
    return repair(
        "resize",
        name,
        lambda census: plan_resize(census, count, node),
        tests=tests,
        limits=Limits(force, wait, retries),
        access=access,
        aws=aws,
        progress=progress,
        approve=approve,
    )
