"""`up` and `accept`: launch a cluster, test it, and keep it or not."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from efalaunch.acceptance import conda
from efalaunch.acceptance.campaign import Campaign
from efalaunch.acceptance.merging import merge
from efalaunch.acceptance.reports import Reporter
from efalaunch.acceptance.stages import longest_seconds, modelled_seconds
from efalaunch.acceptance.store.evidence import Evidence
from efalaunch.api import runs
from efalaunch.api.guard import ClusterGuard
from efalaunch.api.keeping import ASK_SECONDS, Ask, credential_warnings, keep_warnings
from efalaunch.api.results import Preview, Result
from efalaunch.api.variables import with_variables
from efalaunch.aws.session import Aws
from efalaunch.backends.ec2 import Ec2Backend
from efalaunch.cluster.connect.access import open_cluster
from efalaunch.cluster.connect.trust import share_node_key
from efalaunch.cluster.lifecycle.deadline import confirm_deadline
from efalaunch.cluster.lifecycle.launch import check_preflight
from efalaunch.cluster.lifecycle.launch import launch as launch_plan
from efalaunch.cluster.plan.planning import plan_launch
from efalaunch.cluster.plan.request import LaunchPlan
from efalaunch.containers.reference import parse_reference
from efalaunch.model.cluster import Cluster
from efalaunch.model.findings import Finding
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
from efalaunch.model.remote import Shell
from efalaunch.util.parallel import fan_out

#: Sees the launch after preflight and before any spend, and raises to call it off.
Approval = Callable[[Preview], None]


@dataclass(frozen=True)
class _Order:
    """A launch that has been planned, with the tests that are to follow."""

    aws: Aws
    plan: LaunchPlan
    access: AccessOptions
    setup: runs.Setup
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
    evidence = order.setup.evidence
    if not verify:
        _approve(order, approve, progress)
        with ClusterGuard(order.aws, order.plan, evidence, progress) as guard:
            return _unverified(order, guard, progress)
    with runs.run_folder(order.setup, order.plan.name, progress) as reporter:
        _approve(order, approve, progress)
        with ClusterGuard(order.aws, order.plan, evidence, reporter.journal) as guard:
            backend, campaign = _launch_and_test(order, reporter, guard)
            _hand_over(backend, campaign, evidence)
            answering = campaign.roster.answering()
            evidence.advisories += confirm_deadline(
                order.aws, backend.shell, backend.cluster, answering
            )
            record = runs.finish(reporter, backend, order.aws.options)
            return Result(record, reporter.journal.folder, backend.cluster)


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
    with runs.run_folder(order.setup, order.plan.name, progress) as reporter:
        _approve(order, approve, progress)
        journal, evidence = reporter.journal, order.setup.evidence
        with ClusterGuard(order.aws, order.plan, evidence, journal, keeping, ask) as guard:
            backend, campaign = _launch_and_test(order, reporter, guard)
            record = reporter.write()
            counted = [f for f in record.findings if f not in evidence.advisories]
            if guard.decide(counted, journal.folder):
                _hand_over(backend, campaign, evidence)
            cluster = guard.carry_out()
            return Result(
                runs.finish(reporter, backend, order.aws.options), journal.folder, cluster
            )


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
    advice = []
    if launch.conda is not None:
        conda.parse_specs(launch.conda)
        tests = dataclasses.replace(tests, python=tests.python or conda.PYTHON)
        advice.append(conda.DEPRECATED)
    setup = runs.set_up(tests, default)
    evidence, test_plan = (
        setup.evidence,
        dataclasses.replace(
            setup.plan,
            conda=launch.conda,
            replacements=replacements or 0,
            min_good=keeping.min_good,
        ),
    )
    ttl = None
    if replacements is not None:
        ttl = longest_seconds(test_plan) + (ASK_SECONDS if keeping.keep else 0)
    aws = Aws(with_variables(aws_options or AwsOptions()))
    pulls = verify and tests.container is not None and not parse_reference(tests.container).is_file
    plan = plan_launch(aws, launch, access, progress, default_ttl=ttl, pulls=pulls)
    keeping.check_count(plan.count)
    evidence.hardware, evidence.endpoint = plan.hardware, aws.endpoint
    runs.check_baseline(setup)
    test_plan = dataclasses.replace(test_plan, image_has_pytorch=plan.image.has_pytorch)
    seconds = modelled_seconds(test_plan, plan.hardware, plan.count)
    advice += evidence.thresholds.doubts(plan.hardware, plan.count) if verify else []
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
    warnings = [finding for finding in shown.preflight if finding.severity == "warning"]
    # The verdict has its own look at the floors, and the pull shows whether there is a route.
    settled = ("floor-implausible", "no-registry-route")
    evidence.advisories += [finding for finding in warnings if finding.id not in settled]
    return _Order(aws, plan, access, dataclasses.replace(setup, plan=test_plan), shown)


def _approve(order: _Order, approve: Approval | None, progress: Progress) -> None:
    check_preflight(order.plan)
    for finding in order.preview.preflight:
        say = progress.warn if finding.severity == "warning" else progress.note
        say(f"{finding.summary} {finding.remedy}".strip())
    if approve:
        approve(order.preview)


def _unverified(order: _Order, guard: ClusterGuard, progress: Progress) -> Result:
    cluster = launch_plan(order.aws, order.plan, progress)
    order.setup.evidence.cluster_state = "running"
    shell = open_cluster(order.aws, cluster, order.access, progress)
    guard.watch(lambda: (cluster, shell))
    progress.phase("Waiting for the nodes to answer")
    problems = share_node_key(shell, cluster)
    problems += confirm_deadline(order.aws, shell, cluster)
    if specs := order.plan.options.conda:
        problems += _install_conda(shell, cluster, conda.parse_specs(specs), progress)
    return Result(None, None, cluster, problems=tuple(problems))


def _install_conda(
    shell: Shell, cluster: Cluster, specs: list[str], progress: Progress
) -> list[Finding]:
    progress.phase("Installing the conda environment", len(cluster.nodes))

    def install(name: str) -> list[Finding]:
        found = conda.install(shell, name, specs)
        progress.advance()
        return found

    by_node = fan_out(install, [node.name for node in cluster.nodes])
    return merge(finding for found in by_node.values() for finding in found)


def _launch_and_test(
    order: _Order, reporter: Reporter, guard: ClusterGuard
) -> tuple[Ec2Backend, Campaign]:
    journal, tests = reporter.journal, order.setup.plan
    cluster = launch_plan(order.aws, order.plan, journal)
    journal.evidence.cluster, journal.evidence.cluster_state = cluster.name, "running"
    journal.billing(cluster.hourly_usd, cluster.created_at)
    backend = Ec2Backend(
        order.aws, cluster, order.access, journal, plan=order.plan, topology=tests.thorough
    )
    guard.watch(lambda: (backend.cluster, backend.shell))
    campaign = runs.run_tests(tests, backend, reporter, disposable=True)
    journal.evidence.hourly_usd = backend.cluster.hourly_usd
    return backend, campaign


def _hand_over(backend: Ec2Backend, campaign: Campaign, evidence: Evidence) -> None:
    """Make a cluster that stays ready for its owner."""
    campaign.clear()
    answering = campaign.roster.answering()
    evidence.advisories += share_node_key(backend.shell, backend.cluster, answering)
