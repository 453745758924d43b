"""What `replace`, `resize` and `reboot` have in common: lock, decide, change the nodes, test."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from efalaunch.api import runs
from efalaunch.api.account import open_account
from efalaunch.api.repair_run import Limits, RepairRun
from efalaunch.api.results import Result
from efalaunch.api.variables import with_variables
from efalaunch.aws.session import Aws
from efalaunch.backends.ec2 import Ec2Backend
from efalaunch.cluster.lifecycle.census import Census, take_census
from efalaunch.cluster.lifecycle.changes import Change
from efalaunch.cluster.lifecycle.inventory import find_cluster, hardware_of
from efalaunch.cluster.lifecycle.lock import RepairLock
from efalaunch.errors import ExitCode
from efalaunch.model.cluster import Cluster
from efalaunch.model.findings import Finding
from efalaunch.model.options import AccessOptions, AwsOptions, VerifyOptions, require
from efalaunch.model.progress import Progress
from efalaunch.util.text import name_list, plural

#: Sees the change before anything is ended, launched or rebooted, and raises to call it off.
Approval = Callable[[Change], None]


@dataclass(frozen=True)
class Repaired(Result):
    """The verdict is about the nodes that were tested, and is None where none had to be."""

    #: The new nodes that are still there.
    added: tuple[str, ...] = ()
    #: The nodes that this command terminated.
    removed: tuple[str, ...] = ()
    rebooted: tuple[str, ...] = ()
    #: For each node that has been replaced, the one that has its place now.
    replaced: Mapping[str, str] = field(default_factory=dict)

    @property
    def exit_code(self) -> ExitCode:
        """What the command exits with. Work that was done before may still be unproven."""
        unproven = any(finding.unproven for finding in self.problems)
        return super().exit_code or (ExitCode.INCONCLUSIVE if unproven else ExitCode.OK)

    def to_json(self) -> dict[str, Any]:
        """As `verify` gives it, with the changes."""
        return super().to_json() | {
            "added": list(self.added),
            "removed": list(self.removed),
            "rebooted": list(self.rebooted),
            "replaced": dict(self.replaced),
            "node_count": len(self.cluster.nodes) if self.cluster else 0,
        }


def repair(
    command: str,
    name: str | None,
    decide: Callable[[Census], Change],
    *,
    tests: VerifyOptions | None,
    limits: Limits,
    access: AccessOptions | None,
    aws: AwsOptions | None,
    progress: Progress | None,
    approve: Approval | None,
) -> Repaired:
    """Carry out what `decide` makes of the cluster."""
    tests, progress = tests or VerifyOptions(), progress or Progress()
    require(
        not (tests.force or tests.baseline),
        f"{command} never loads a busy node, and tests too few nodes to compare with a baseline.",
        "Leave force and baseline out of its tests. `verify` takes both.",
    )
    setup, account = runs.set_up(tests, "standard"), open_account(aws)
    access = with_variables(access or AccessOptions())
    census = take_census(account, find_cluster(account, name, changing=True))
    if (change := decide(census)).is_empty:
        return _unchanged(account, census, change, progress)
    with RepairLock(account, census.tags, command, progress) as lock:
        # What was read before may have changed under another command's lock.
        census = take_census(account, census.cluster)
        if (change := decide(census)).is_empty:
            return _unchanged(account, census, change, progress)
        cluster, evidence = census.cluster, setup.evidence
        evidence.hardware, evidence.endpoint = hardware_of(account, cluster), account.endpoint
        evidence.cluster, evidence.cluster_state = cluster.name, "running"
        with (
            runs.run_folder(setup, cluster.name, progress) as reporter,
            closing(Ec2Backend(account, cluster, access, progress, topology=False)) as backend,
        ):
            run = RepairRun(account, census, lock, backend, access, setup.plan, reporter, limits)
            run.prepare(change)
            if not (change.seats or change.untested or change.rebooting):
                # While the user can still choose a frozen node to go in the place of a good one.
                _warn_of_the_rest(account, census, [n.name for n in change.ending], progress)
            if approve:
                approve(change)
            with _saying_what_was_done(account, cluster, run, reporter.journal.folder):
                record = run.carry_out(change)
            if record:
                tested = [node.name for node in record.nodes]
                _warn_of_the_rest(account, run.repairer.census, tested, progress)
            return _result(run, change, Result(record, reporter.journal.folder, backend.cluster))


def _result(run: RepairRun, change: Change, tested: Result) -> Repaired:
    census = run.repairer.census
    removed = [node.name for node in run.repairer.removed]
    earlier = [seat[-1].name for seat in run.repairer.added.values() if seat]
    successors = {n: census.successor_of(n) for n in (*dict(change.succeeded), *earlier)}
    kept = tested.record or run.kept_evidence
    return Repaired(
        tested.record,
        tested.folder if kept else None,
        tested.cluster,
        problems=() if tested.record else tuple(run.evidence.advisories),
        added=tuple(name for name in run.repairer.added if name not in removed),
        removed=tuple(removed),
        rebooted=tuple(node.name for node in change.rebooting),
        replaced={old: new for old, new in successors.items() if new},
    )


def _unchanged(aws: Aws, census: Census, change: Change, progress: Progress) -> Repaired:
    """Running a command again must not turn its failure into a success."""
    replaced, cluster = dict(change.succeeded), census.cluster
    problems = [
        Finding(
            id="replacement-bad",
            severity="error",
            summary=f"{new} has the place of {old}, and its last verdict was bad.",
            remedy=f"Run `{aws.options.command('replace', cluster.name, '--node', new)}`.",
            nodes=(new,),
            evidence=census.verdicts[new].causes,
            action="replace",
            blames=True,
        )
        for old, new in replaced.items()
        if new in census.bad
    ]
    problems += [
        Finding(
            id="replacement-unproven",
            severity="warning",
            summary=f"{new} has the place of {old}, and is not known to be good.",
            remedy=f"When the nodes are idle, run `{aws.options.command('verify', cluster.name)}`.",
            nodes=(new,),
            action="retest",
            unproven=True,
        )
        for old, new in replaced.items()
        if census.verdicts[new].health == "unknown"
    ]
    _warn_of_the_rest(aws, census, list(replaced.values()), progress)
    return Repaired(None, None, cluster, problems=tuple(problems), replaced=replaced)


def _warn_of_the_rest(aws: Aws, census: Census, judged: Sequence[str], progress: Progress) -> None:
    """A repair's success says nothing of the other nodes. A frozen one is unknown, and not bad."""
    name, command = census.cluster.name, aws.options.command
    rest = [node.name for node in census.cluster.nodes if node.name not in judged]
    if bad := [node for node in rest if node in census.bad]:
        progress.warn(
            f"{name} still has {name_list(bad)}, last judged bad. "
            f"`{command('replace', name, '--bad')}` replaces such nodes."
        )
    if unknown := [node for node in rest if census.verdicts[node].health == "unknown"]:
        progress.warn(
            f"{name} still has {name_list(unknown)}, whose health is unknown. "
            f"`{command('health', name)}` judges such nodes, and one that does not answer needs "
            "`reboot` or `replace` with --node."
        )


@contextmanager
def _saying_what_was_done(
    aws: Aws, cluster: Cluster, run: RepairRun, folder: Path
) -> Iterator[None]:
    """A repair that is cut short keeps its new nodes, so it has to say that they are there."""
    try:
        yield
    except BaseException as error:
        made, done = aws.made[cluster.id], []
        if run.repairer.removed:
            done.append(f"Ended {name_list(node.name for node in run.repairer.removed)}.")
            done += [f"What was kept of the logs is in {folder}."] * run.kept_evidence
        if ids := made.of_kind("instance"):
            cost = "" if cluster.prepaid else " Those that run are billing."
            done.append(f"Launched {plural(len(ids), 'node')} ({name_list(ids)}).{cost}")
        if made.unanswered:
            done.append("EC2 may have launched nodes without saying so.")
        if done:
            status = aws.options.command("status", cluster.name)
            error.add_note(f"{' '.join(done)} Run this command again to finish; see `{status}`.")
        raise
