"""`up` and `accept`: launch a cluster, test it, and keep it or not."""

import shlex
from collections.abc import Callable
from dataclasses import dataclass

from efalaunch.acceptance import conda
from efalaunch.acceptance.estimate import longest_seconds, modelled_seconds
from efalaunch.acceptance.evidence import Evidence
from efalaunch.acceptance.journal import Journal
from efalaunch.api import running
from efalaunch.api.ours import Replacements, install_conda, introduce
from efalaunch.api.results import Preview, Result
from efalaunch.api.variables import with_variables
from efalaunch.aws.session import Aws
from efalaunch.cluster.connect.access import open_cluster
from efalaunch.cluster.connect.trust import share_node_key
from efalaunch.cluster.lifecycle.deadline import check_armed, set_deadline
from efalaunch.cluster.lifecycle.launch import check_preflight
from efalaunch.cluster.lifecycle.launch import launch as launch_plan
from efalaunch.cluster.lifecycle.teardown import tear_down, warn_of_leftovers
from efalaunch.cluster.plan.planning import plan_launch
from efalaunch.cluster.plan.request import LaunchPlan
from efalaunch.errors import AwsError, EfalaunchError
from efalaunch.jobs.runner import Runner
from efalaunch.model.cluster import Cluster
from efalaunch.model.findings import Finding, verdict_of
from efalaunch.model.options import (
    MAX_NODES,
    AccessOptions,
    AwsOptions,
    LaunchOptions,
    Level,
    VerifyOptions,
    require,
)
from efalaunch.model.progress import Progress
from efalaunch.util.text import name_list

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
    access: AccessOptions | None = None,
    aws: AwsOptions | None = None,
    progress: Progress | None = None,
) -> Preview:
    """What `up` would do, or with `accepting` what `accept` would. Creates nothing."""
    replacements = replace if accepting else None
    return _order(launch, tests, access, aws, progress or Progress(), verify, replacements).preview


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
    order = _order(launch, tests, access, aws, progress, verify, None)
    if not verify:
        _approve(order, approve, progress)
        with _Custody(order, progress, disposable=False):
            return _unverified(order, progress)
    with running.journal_for(order.evidence, order.tests, order.plan.name, progress) as journal:
        _approve(order, approve, progress)
        with _Custody(order, journal, disposable=False):
            cluster = _launch_and_test(order, journal, 0, keep=None)
            return Result(running.finish(journal, order.aws.options), journal.folder, cluster)


def accept(
    launch: LaunchOptions,
    tests: VerifyOptions | None = None,
    *,
    replace: int = 0,
    keep: bool = False,
    access: AccessOptions | None = None,
    aws: AwsOptions | None = None,
    progress: Progress | None = None,
    approve: Approval | None = None,
) -> Result:
    """Launch a cluster, test it, replace up to `replace` bad nodes, and remove it.

    With `keep`, a cluster that passed stays, and its deadline is lifted. Raises AwsError, once the
    reports are written, if anything could not be removed or the deadline could not be lifted.
    """
    progress = progress or Progress()
    order = _order(launch, tests, access, aws, progress, True, replace)
    with running.journal_for(order.evidence, order.tests, order.plan.name, progress) as journal:
        _approve(order, approve, progress)

        def passed() -> bool:
            # A large node can take many minutes to terminate, so the verdict goes out first.
            verdict = verdict_of(journal.judge().findings)
            journal.note(f"The verdict is {verdict}; the reports are in {journal.folder}.")
            return keep and verdict == "pass"

        with _Custody(order, journal, disposable=True) as custody:
            cluster = _launch_and_test(order, journal, replace, keep=passed)
            if cluster:
                cluster = _lift_deadline(order, cluster, journal, custody)
            else:
                custody.remove()
            return Result(running.finish(journal, order.aws.options), journal.folder, cluster)


def _order(
    launch: LaunchOptions,
    tests: VerifyOptions | None,
    access: AccessOptions | None,
    aws_options: AwsOptions | None,
    progress: Progress,
    verify: bool,
    replacements: int | None,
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
    advice = []
    if launch.conda is not None:
        conda.parse_specs(launch.conda)
        tests = running.with_python(tests, conda.PYTHON)
        ttl = ttl and ttl + conda.TIMEOUT * (2 if replacements else 1)
        advice.append(conda.DEPRECATED)
    aws = Aws(with_variables(aws_options or AwsOptions()))
    plan = plan_launch(aws, launch, access, progress, default_ttl=ttl)
    evidence.hardware = plan.hardware
    seconds = modelled_seconds(
        evidence.level, plan.hardware, launch.count, tests, pytorch=plan.image.has_pytorch
    )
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


class _Custody:
    """Sees to it that no way out of a block leaves the cluster billing unannounced."""

    def __init__(self, order: _Order, progress: Progress, *, disposable: bool) -> None:
        """A `disposable` cluster is removed after any error, not only after an interrupt."""
        self._order, self._progress = order, progress
        self.disposable = disposable

    def __enter__(self) -> "_Custody":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        order = self._order
        # A launch that fails has removed what it made, and `remove` reports what it leaves.
        live = order.evidence.cluster_state == "running"
        interrupted = error is not None and not isinstance(error, Exception)
        if error is None or not (live or interrupted):
            return
        if interrupted or self.disposable:
            removal = tear_down(order.aws, self._progress, order.plan.id, hurry=interrupted)
            order.evidence.cluster_state = "leftovers" if removal.left else "removed"
            warn_of_leftovers(removal, self._progress)
            if not removal.left:
                error.add_note("Everything that was launched has been removed.")
        else:
            error.add_note(f"The cluster is still running and billing; `{self._down}` ends it.")

    @property
    def _down(self) -> str:
        # In another region or account `down` would find nothing, and exit 0.
        flags = running.account_flags(self._order.aws.options)
        return shlex.join(["efalaunch", "down", self._order.plan.name, *flags])

    def remove(self) -> None:
        """The ordinary end."""
        order = self._order
        order.evidence.cluster_state = "leftovers"
        order.evidence.next_steps = [self._down]
        removal = tear_down(order.aws, self._progress, order.plan.id)
        if removal.left:
            raise AwsError(
                f"The tests are done, but these are left: {name_list(map(str, removal.left))}.",
                f"Run `{self._down}`.",
            )
        order.evidence.cluster_state = "removed"


def _unverified(order: _Order, progress: Progress) -> Result:
    cluster = launch_plan(order.aws, order.plan, progress)
    order.evidence.cluster_state = "running"
    shell = open_cluster(order.aws, cluster, order.access, progress)
    try:
        progress.phase("Waiting for the nodes to answer")
        problems = share_node_key(shell, cluster)
        problems += check_armed(shell, cluster, [node.name for node in cluster.nodes])
        if specs := order.plan.options.conda:
            problems += install_conda(shell, [node.name for node in cluster.nodes], specs, progress)
    finally:
        shell.close()
    return Result(None, None, cluster, problems=tuple(problems))


def _launch_and_test(
    order: _Order, journal: Journal, replacements: int, keep: Callable[[], bool] | None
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
    try:
        if specs := order.plan.options.conda:
            names = [node.name for node in cluster.nodes]
            evidence.notes += install_conda(runner.shell, names, specs, journal)
        swaps = Replacements(aws, order.plan, cluster, order.access, runner, journal, replacements)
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
            name
            for name, node in evidence.nodes.items()
            if not (node.unreachable or node.replaced_by)
        ]
        evidence.remarks += share_node_key(runner.shell, swaps.cluster, answering)
        if keep is None:
            evidence.remarks += check_armed(runner.shell, swaps.cluster, answering)
        return swaps.cluster
    finally:
        runner.shell.close()


def _lift_deadline(order: _Order, cluster: Cluster, journal: Journal, custody: _Custody) -> Cluster:
    """If this fails the cluster stays, since it passed, but the run ends in an error."""
    journal.phase("Lifting the deadline")
    custody.disposable = False
    shell = open_cluster(order.aws, cluster, order.access, journal)
    try:
        cluster = set_deadline(order.aws, shell, cluster, None)
    except EfalaunchError as error:
        failure = Finding(
            id="deadline-not-lifted", severity="error", summary=error.message, remedy=error.remedy
        )
        order.evidence.notes += [failure, *error.findings]
        raise
    finally:
        shell.close()
    journal.note("The deadline is lifted: the cluster runs until `efalaunch down`.")
    return cluster
