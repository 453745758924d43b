"""`up` and `accept`: launch a cluster, test it, and keep it or not."""

from collections.abc import Callable
from dataclasses import dataclass

from efalaunch.acceptance import conda
from efalaunch.acceptance.estimate import longest_seconds, modelled_seconds
from efalaunch.acceptance.evidence import Evidence
from efalaunch.acceptance.journal import Journal
from efalaunch.api import running
from efalaunch.api.guard import ClusterGuard
from efalaunch.api.keeping import ASK_SECONDS, Ask, credential_warnings, keep_warnings
from efalaunch.api.ours import Replacements, install_conda, introduce
from efalaunch.api.results import Preview, Result
from efalaunch.api.variables import with_variables
from efalaunch.aws.session import Aws
from efalaunch.cluster.connect.access import open_cluster
from efalaunch.cluster.connect.trust import share_node_key
from efalaunch.cluster.lifecycle.deadline import confirm_deadline
from efalaunch.cluster.lifecycle.launch import check_preflight
from efalaunch.cluster.lifecycle.launch import launch as launch_plan
from efalaunch.cluster.plan.planning import plan_launch
from efalaunch.cluster.plan.request import LaunchPlan
from efalaunch.jobs.runner import Runner
from efalaunch.model.cluster import Cluster
from efalaunch.model.options import (
    MAX_NODES,
    AccessOptions,
    AwsOptions,
    KeepOptions,
    LaunchOptions,
    Level,
    VerifyOptions,
    require,
)
from efalaunch.model.progress import Progress

#: Sees the launch after preflight and before any spend, and raises to call it off.
Approval = Callable[[Preview], None]


@dataclass(frozen=True)
class _Order:
    """A launch that has been planned, with the tests that are to follow."""

    aws: Aws
    plan: LaunchPlan
    access: AccessOptions
    tests: VerifyOptions
    evidence: Evidence
    preview: Preview


def preview(
    launch: LaunchOptions,
    tests: VerifyOptions | None = None,
    *,
    verify: bool = True,
    accepting: bool = False,
    replace: int = 0,
    keep: bool = False,
    hold: float | None = None,
    min_good: int | None = None,
    access: AccessOptions | None = None,
    aws: AwsOptions | None = None,
    progress: Progress | None = None,
) -> Preview:
    """What `up` would do, or with `accepting` what `accept` would. Creates nothing."""
    replacements = replace if accepting else None
    keeping, progress = KeepOptions(keep=keep, hold=hold, min_good=min_good), progress or Progress()
    return _order(launch, tests, access, aws, progress, verify, replacements, keeping).preview


def up(
    launch: LaunchOptions,
    tests: VerifyOptions | None = None,
    *,
    verify: bool = True,
    access: AccessOptions | None = None,
    aws: AwsOptions | None = None,
    progress: Progress | None = None,
    approve: Approval | None = None,
) -> Result:
    """Launch a cluster, test it at level quick, and leave it running whatever the verdict.

    A launch that fails, and a KeyboardInterrupt at any point, remove all that was made.
    """
    progress = progress or Progress()
    order = _order(launch, tests, access, aws, progress, verify, None, KeepOptions())
    if not verify:
        _approve(order, approve, progress)
        with ClusterGuard(order.aws, order.plan, order.evidence, progress) as guard:
            return _unverified(order, guard, progress)
    with running.journal_for(order.evidence, order.tests, order.plan.name, progress) as journal:
        _approve(order, approve, progress)
        with ClusterGuard(order.aws, order.plan, order.evidence, journal) as guard:
            cluster = _launch_and_test(order, journal, guard, 0, keep=None)
            return Result(running.finish(journal, order.aws.options), journal.folder, cluster)


def accept(
    launch: LaunchOptions,
    tests: VerifyOptions | None = None,
    *,
    replace: int = 0,
    keep: bool = False,
    hold: float | None = None,
    min_good: int | None = None,
    access: AccessOptions | None = None,
    aws: AwsOptions | None = None,
    progress: Progress | None = None,
    approve: Approval | None = None,
    ask: Ask | None = None,
) -> Result:
    """Launch a cluster, test it, replace up to `replace` bad nodes, and remove it.

    With `keep`, a cluster that passed stays, and its deadline is lifted. One that did not pass
    stays for `hold`; failing that, with `keep`, `ask` decides. Raises AwsError, once the reports
    are written, if anything could not be removed or the deadline could not be changed.
    """
    progress = progress or Progress()
    keeping = KeepOptions(keep=keep, hold=hold, min_good=min_good)
    order = _order(launch, tests, access, aws, progress, True, replace, keeping)
    with running.journal_for(order.evidence, order.tests, order.plan.name, progress) as journal:
        _approve(order, approve, progress)

        def stays() -> bool:
            return guard.decide(journal.judge().findings, journal.folder)

        with ClusterGuard(order.aws, order.plan, order.evidence, journal, keeping, ask) as guard:
            _launch_and_test(order, journal, guard, replace, keep=stays)
            cluster = guard.carry_out()
            return Result(running.finish(journal, order.aws.options), journal.folder, cluster)


def _order(
    launch: LaunchOptions,
    tests: VerifyOptions | None,
    access: AccessOptions | None,
    aws_options: AwsOptions | None,
    progress: Progress,
    verify: bool,
    replacements: int | None,
    keeping: KeepOptions,
) -> _Order:
    """`replacements` is None for `up`, which arms no deadline of its own."""
    tests, access = tests or VerifyOptions(), with_variables(access or AccessOptions())
    require(
        0 <= (replacements or 0) <= MAX_NODES,
        f"--replace {replacements} is out of range.",
        f"Give 0 to {MAX_NODES}.",
    )
    default: Level = "quick" if replacements is None else "standard"
    evidence = running.new_evidence(tests, default)
    ttl = None if replacements is None else longest_seconds(evidence.level, tests, replacements)
    if ttl and keeping.keep:
        ttl += ASK_SECONDS
    advice = []
    if launch.conda is not None:
        conda.parse_specs(launch.conda)
        tests = running.with_python(tests, conda.PYTHON)
        ttl = ttl and ttl + conda.TIMEOUT * (2 if replacements else 1)
        advice.append(conda.DEPRECATED)
    aws = Aws(with_variables(aws_options or AwsOptions()))
    plan = plan_launch(aws, launch, access, progress, default_ttl=ttl)
    keeping.check_count(plan.count)
    evidence.hardware = plan.hardware
    seconds = modelled_seconds(
        evidence.level, plan.hardware, plan.count, tests, pytorch=plan.image.has_pytorch
    )
    advice += keep_warnings(keeping, plan)
    advice += credential_warnings(aws, plan, seconds if verify else 0, replacements or 0)
    shown = Preview(
        name=plan.name,
        request=plan.request,
        preflight=(*plan.preflight, *advice),
        region=aws.region,
        zones=tuple(placement.zone for placement in plan.placements),
        image_name=plan.image.name,
        hourly_usd=plan.hourly_usd,
        test_seconds=round(seconds) if verify else None,
    )
    evidence.remarks += [finding for finding in shown.preflight if finding.severity == "warning"]
    return _Order(aws, plan, access, tests, evidence, shown)


def _approve(order: _Order, approve: Approval | None, progress: Progress) -> None:
    check_preflight(order.plan)
    for finding in order.preview.preflight:
        say = progress.warn if finding.severity == "warning" else progress.note
        say(f"{finding.summary} {finding.remedy}".strip())
    if approve:
        approve(order.preview)


def _unverified(order: _Order, guard: ClusterGuard, progress: Progress) -> Result:
    cluster = launch_plan(order.aws, order.plan, progress)
    order.evidence.cluster_state = "running"
    shell = open_cluster(order.aws, cluster, order.access, progress)
    guard.watch(lambda: (cluster, shell))
    progress.phase("Waiting for the nodes to answer")
    problems = share_node_key(shell, cluster)
    problems += confirm_deadline(order.aws, shell, cluster)
    if specs := order.plan.options.conda:
        problems += install_conda(shell, [node.name for node in cluster.nodes], specs, progress)
    return Result(None, None, cluster, problems=tuple(problems))


def _launch_and_test(
    order: _Order,
    journal: Journal,
    guard: ClusterGuard,
    replacements: int,
    keep: Callable[[], bool] | None,
) -> Cluster | None:
    """The cluster, made ready for its owner, unless `keep` declines it after the tests.

    With no `keep` it stays as it was launched, deadline and all.
    """
    aws, evidence = order.aws, order.evidence
    cluster = launch_plan(aws, order.plan, journal)
    evidence.cluster_state = "running"
    journal.billing(cluster.hourly_usd, cluster.created_at)
    cluster = introduce(aws, cluster, journal)
    runner = Runner(open_cluster(aws, cluster, order.access, journal), order.tests.environment)
    swaps = Replacements(aws, order.plan, cluster, order.access, runner, journal, replacements)
    guard.watch(lambda: (swaps.cluster, runner.shell))
    if specs := order.plan.options.conda:
        names = [node.name for node in cluster.nodes]
        evidence.notes += install_conda(runner.shell, names, specs, journal)
    bench = running.run_tests(
        runner,
        journal,
        order.tests,
        cluster.nodes,
        replacer=swaps if replacements else None,
        doomed=True,
    )
    if keep and not keep():
        return None
    running.clear(bench)
    answering = [
        name for name, node in evidence.nodes.items() if not (node.unreachable or node.replaced_by)
    ]
    evidence.remarks += share_node_key(runner.shell, swaps.cluster, answering)
    if keep is None:
        evidence.remarks += confirm_deadline(aws, runner.shell, swaps.cluster, answering)
    return swaps.cluster
