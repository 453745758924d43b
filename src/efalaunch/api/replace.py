"""`replace`: swap nodes of a running cluster for tested new ones."""

from efalaunch.api.repair_run import Limits
from efalaunch.api.repairs import Approval, Repaired, repair
from efalaunch.cluster.connect.commands import NodeChoice
from efalaunch.cluster.lifecycle.changes import plan_replace
from efalaunch.model.options import AccessOptions, AwsOptions, VerifyOptions, require
from efalaunch.model.progress import Progress


def replace(
    name: str | None = None,
    tests: VerifyOptions | None = None,
    *,
    node: NodeChoice | None = None,
    bad: bool = False,
    force: bool = False,
    wait: float | None = None,
    retries: int | None = None,
    access: AccessOptions | None = None,
    aws: AwsOptions | None = None,
    progress: Progress | None = None,
    approve: Approval | None = None,
) -> Repaired:
    """Replace these nodes, or with `bad` those whose last verdict was bad and any that are lost.

    A node whose GPUs are in use is refused without `force`. Up to `retries` new nodes that fail
    their tests are replaced in turn. If it is cut short, calling it again finishes the work.
    """
    require(bad != (node is not None), "Say which nodes to replace.", "Give --node or --bad.")
    return repair(
        "replace",
        name,
        lambda census: plan_replace(census, node),
        tests=tests,
        limits=Limits(force, wait, retries),
        access=access,
        aws=aws,
        progress=progress,
        approve=approve,
    )
