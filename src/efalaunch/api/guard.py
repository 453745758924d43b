"""The end of a launch: remove the cluster, or leave it running and say so."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

from efalaunch.acceptance.store.evidence import Evidence
from efalaunch.api.keeping import Ask, Decision, Question, decide, hold_deadline
from efalaunch.aws.session import Aws
from efalaunch.cluster.lifecycle.deadline import bring_forward, set_deadline
from efalaunch.cluster.lifecycle.teardown import Removal, tear_down, warn_of_leftovers
from efalaunch.cluster.plan.request import LaunchPlan
from efalaunch.errors import AwsError, EfalaunchError, ExitCode
from efalaunch.model.cluster import Cluster
from efalaunch.model.conversion import convert_duration
from efalaunch.model.findings import Finding, Verdict, verdict_of, worst_first
from efalaunch.model.options import KeepOptions
from efalaunch.model.progress import Progress
from efalaunch.model.remote import Shell
from efalaunch.util.durations import parse_duration
from efalaunch.util.text import name_list

#: How soon nodes that EC2 would not terminate end themselves. The entry node must outlast the
#: orders that go through it to the others.
_SOON = timedelta(minutes=2)


class ClusterGuard:
    """Tears down or reports the cluster when the block raises, and closes its shell.

    An interrupt removes the cluster until `decide` has said that it stays. An error leaves the
    cluster of `up` running; for `accept`, which gives `keeping`, it counts as not passing.
    """

    def __init__(
        self,
        aws: Aws,
        plan: LaunchPlan,
        evidence: Evidence,
        progress: Progress,
        keeping: KeepOptions | None = None,
        ask: Ask | None = None,
    ) -> None:
        self._aws, self._plan, self._evidence, self._progress = aws, plan, evidence, progress
        self._keeping, self._ask = keeping, ask
        self._down = aws.options.command("down", plan.name)
        self._current: Callable[[], tuple[Cluster, Shell]] | None = None
        self._decision: Decision | None = None
        self._passed = False
        #: What is known of the deadline, once it is no longer the launch's own.
        self._deadline_note: str | None = None

    def watch(self, current: Callable[[], tuple[Cluster, Shell]]) -> None:
        """Take a function that gives the cluster as it now is, with an open shell on it.

        The shell stays open until the nodes are terminated, since it outlives the credentials.
        """
        self._current = current

    def decide(self, findings: Sequence[Finding], folder: Path) -> bool:
        """Announce the verdict of these findings, and return whether the cluster stays."""
        verdict = verdict_of(findings)
        self._passed = verdict == "pass"
        worst = [f.summary for f in worst_first(findings) if f.severity == "error" or f.unproven]
        # A large node can take many minutes to terminate, so the verdict goes out first.
        self._decide(verdict, worst[:3], f"The verdict is {verdict}; the reports are in {folder}.")
        return self._decision != "remove"

    def carry_out(self) -> Cluster | None:
        """Do what was decided, and return the cluster if it stays."""
        if self._decision not in (None, "remove"):
            return self._change_deadline()
        removal = self._remove(hurry=False)
        if removal.left:
            raise AwsError(
                f"The tests are done, but these are left: {removal.describe_left()}.",
                f"Run `{self._down}`.",
            )
        return None

    def __enter__(self) -> "ClusterGuard":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        try:
            if error is not None:
                self._clean_up(error)
        except BaseException as later:
            error = later
            raise
        finally:
            self._close_shell()
            if error is not None:
                self._report(error)

    def _decide(self, verdict: Verdict | None, reasons: Sequence[str], news: str) -> None:
        decision = decide(self._keeping or KeepOptions(), verdict)
        if decision == "ask" and not self._ask:
            decision = "remove"
        # Set before the news goes out, so that an interrupt in answer to it leaves the cluster.
        self._decision = "keep" if decision == "ask" else decision
        if news:
            self._progress.note(news)
        if decision == "ask" and self._ask:
            answer = self._ask(Question(self._watched()[0], verdict, tuple(reasons)))
            if answer not in ("keep", "remove"):
                answer = convert_duration("The answer of ask", answer, parse_duration)
            self._decision = answer

    def _watched(self) -> tuple[Cluster, Shell]:
        assert self._current is not None, "watch() comes first"
        return self._current()

    def _close_shell(self) -> None:
        if self._current:
            self._current()[1].close()

    def _clean_up(self, error: BaseException) -> None:
        state = self._evidence.cluster_state
        if not isinstance(error, Exception):
            if self._decision in (None, "remove") and state != "removed":
                warn_of_leftovers(self._remove(hurry=True), self._progress)
        # A launch that fails has itself removed what it could.
        elif self._keeping and state == "running":
            if self._decision is None and self._current:
                self._decide(None, [str(error)], "")
                if self._decision != "remove":
                    with suppress(EfalaunchError):
                        self._change_deadline()
            if self._decision in (None, "remove"):
                warn_of_leftovers(self._remove(hurry=False), self._progress)

    def _remove(self, *, hurry: bool) -> Removal:
        evidence = self._evidence
        evidence.cluster_state, evidence.next_steps = "leftovers", [self._down]
        removal = tear_down(
            self._aws, self._progress, self._plan.id, hurry=hurry, once_terminated=self._close_shell
        )
        if not removal.left:
            evidence.cluster_state, evidence.next_steps = "removed", []
            return removal
        if removal.nodes_remain:
            self._deadline_note = self._bring_deadline_forward()
        return removal

    def _bring_deadline_forward(self) -> str | None:
        """Have nodes that EC2 would not terminate end themselves. Needs SSH alone."""
        if self._current is None:
            return None
        cluster, shell = self._current()
        soon = (self._aws.clock.now() + _SOON).replace(microsecond=0)
        # Without a deadline from the launch, a node that shuts down only stops.
        if cluster.deadline is None or cluster.deadline <= soon:
            return None
        self._progress.phase("Bringing the deadline forward over SSH")
        missed = bring_forward(shell, cluster, soon)
        if len(missed) == len(cluster.nodes):
            return None
        but = f", except {name_list(missed, 20)}, which did not confirm it" if missed else ""
        return f"The deadline was brought forward: its nodes terminate at {_utc(soon)}{but}."

    def _change_deadline(self) -> Cluster:
        """Lift it, or move it to the end of the hold. The cluster stays even if this fails."""
        (cluster, shell), options = self._watched(), self._aws.options
        deadline = None
        if isinstance(self._decision, int | float):
            limit, now = self._plan.options.max_cost, self._aws.clock.now()
            deadline = hold_deadline(cluster, self._decision, limit, now)
        lift = options.command("ttl", cluster.name, "off")
        self._progress.phase("Moving the deadline" if deadline else "Lifting the deadline")
        if cluster.deadline:
            self._deadline_note = (
                f"Its deadline, {_utc(cluster.deadline)}, was being changed and may still hold on "
                f"some nodes; `{lift}` lifts it."
            )
        try:
            cluster = set_deadline(self._aws, shell, cluster, deadline)
        except EfalaunchError as error:
            self._record_unconfirmed(error, cluster, lifting=deadline is None)
            if deadline is None:
                return cluster
            cluster = replace(cluster, deadline=deadline)
        if deadline:
            self._deadline_note = f"It is held until {_utc(deadline)}; `{lift}` keeps it."
            self._progress.note(f"Cluster {cluster.name} is still running. {self._deadline_note}")
            self._evidence.advisories.append(
                Finding(
                    id="cluster-held",
                    severity="info",
                    summary=f"The cluster is held until {_utc(deadline)}, and then terminates.",
                    remedy=f"`{lift}` keeps it, and `{self._down}` ends it now.",
                )
            )
        else:
            self._deadline_note = "Its deadline is lifted."
            self._progress.note(f"The deadline is lifted: the cluster runs until `{self._down}`.")
        return cluster

    def _record_unconfirmed(
        self, error: EfalaunchError, cluster: Cluster, *, lifting: bool
    ) -> None:
        """Raises, unless the cluster did not pass and some of its nodes took the change."""
        missed = tuple(node for finding in error.findings for node in finding.nodes)
        if self._passed and lifting:
            failure = Finding(
                id="deadline-not-lifted",
                severity="error",
                summary=error.message,
                remedy=error.remedy,
            )
            self._evidence.findings += [failure, *error.findings]
            raise error
        last_resort = f"A node that does not answer may bill on until `{self._down}`."
        # The node that failed the run may well be one that does not answer.
        self._evidence.advisories.append(
            Finding(
                id="deadline-unconfirmed",
                severity="warning",
                summary=error.message,
                remedy=f"{error.remedy} {last_resort}",
                nodes=missed,
            )
        )
        if not 0 < len(missed) < len(cluster.nodes):
            raise error
        self._progress.warn(f"{error.message} {last_resort}")

    def _report(self, error: BaseException) -> None:
        """Add to the error what still runs, and the command that ends it."""
        state, created = self._evidence.cluster_state, self._aws.made[self._plan.id]
        if state == "removed":
            error.add_note("Everything that was launched has been removed.")
            return
        if state is None and not created.ids:
            return
        if failure := self._aws.credentials_failure():
            error.add_note(f"The AWS credentials have expired or been revoked. {failure.remedy}")
        name, prepaid = self._plan.name, self._plan.market == "capacity-block"
        running = "running in its prepaid Capacity Block" if prepaid else "running and billing"
        if state == "running":
            error.add_note(f"Cluster {name} is still {running}; `{self._down}` ends it.")
        elif created.of_kind("instance"):
            error.add_note(f"Cluster {name} may still be {running}. Run `{self._down}`.")
        else:
            error.add_note(f"Parts of cluster {name} are left, and may bill. Run `{self._down}`.")
        if state == "running" or created.of_kind("instance"):
            error.add_note(self._deadline_note or self._describe_deadline())
        # Exit code 2 promises that nothing was launched.
        if isinstance(error, EfalaunchError) and error.exit_code == ExitCode.USAGE:
            error.exit_code = ExitCode.AWS

    def _describe_deadline(self) -> str:
        if self._current is None:
            return f"`{self._aws.options.command('ls')}` shows whether it has a deadline."
        deadline = self._current()[0].deadline
        if deadline is None:
            return "It has no deadline."
        lift = self._aws.options.command("ttl", self._plan.name, "off")
        return f"It stays under its deadline, {_utc(deadline)}; `{lift}` lifts that."


def _utc(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"
