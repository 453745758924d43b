"""What a stage can do on the nodes, with all that comes back kept in the run folder."""

import math
import threading
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from efalaunch.acceptance import vitals
from efalaunch.acceptance.plan import Plan
from efalaunch.acceptance.roster import Roster
from efalaunch.acceptance.run import Run, hardware_for
from efalaunch.acceptance.store.evidence import now
from efalaunch.acceptance.store.journal import Journal
from efalaunch.acceptance.store.raw import heading
from efalaunch.checks import confined
from efalaunch.checks.load import AFTER_TIMEOUT, after_script, watch_script
from efalaunch.checks.probe import NodeFacts
from efalaunch.jobs.handle import Handle
from efalaunch.jobs.job import Job, JobOutcome, JobRecord, Launch
from efalaunch.jobs.launcher import Launcher
from efalaunch.jobs.logstream import LogFile
from efalaunch.jobs.sequel import Sequel
from efalaunch.model.findings import Finding
from efalaunch.model.hardware import Hardware
from efalaunch.model.remote import Outcome, run_repeatable
from efalaunch.nccl.catalog import Benchmark
from efalaunch.nccl.launches import benchmark_launch, torch_launch
from efalaunch.nccl.sizing import COLD_SECONDS, size_up
from efalaunch.util.parallel import fan_out
from efalaunch.util.secrets import redact
from efalaunch.util.text import name_list

Item = TypeVar("Item", bound=Hashable)

_SILENT = ("unreachable", "refused")


class Session:
    """Threads may call its methods at once, each for nodes of its own."""

    def __init__(self, plan: Plan, launcher: Launcher, journal: Journal, longest: float) -> None:
        """`longest` is the most seconds that the tests can take, after which samplers end."""
        self.plan, self.launcher, self.journal = plan, launcher, journal
        self.workspace = launcher.workspace
        self.roster = Roster(journal.evidence.nodes)
        #: Which attempt at the whole-cluster tests this is, from 1.
        self.attempt = 0
        self._longest = longest
        self._stopping = threading.Event()
        self._started: dict[tuple[str, str], Handle] = {}
        journal.evidence.run_id = self.workspace.run_id

    @property
    def stopping(self) -> bool:
        """Whether the run has been cut short, so that nothing more may start."""
        return self._stopping.is_set()

    def stop(self) -> None:
        """Cut the run short."""
        self._stopping.set()

    def so_far(self) -> Run:
        """The evidence as it stands. Call it between phases, not from their threads."""
        return Run(self.journal.evidence, self.journal.raw)

    def job_id(self, name: str) -> str:
        """The id of a whole-cluster job in this attempt."""
        return f"{name}-{self.attempt}" if self.attempt > 1 else name

    def facts(self, node: str) -> NodeFacts:
        """What a node's probe found."""
        return self.journal.raw.facts(node)

    def hardware(self, node: str) -> Hardware | None:
        """What a node should have."""
        return hardware_for(self.facts(node).instance_type, self.journal.evidence.hardware)

    def is_ready(self, node: str) -> bool:
        """Whether a job may start on a node."""
        return self.roster.is_ready(node) and not self.stopping

    def each(self, phase: str, work: Callable[[Item], object], items: Sequence[Item]) -> None:
        """Do something for all the items at once, as a phase of its own."""

        def counted(item: Item) -> None:
            work(item)
            self.journal.advance()

        if items:
            self.journal.phase(phase, len(items))
            fan_out(counted, items)

    def prepare(self, node: str, files: Mapping[str, str] | None = None) -> bool:
        """Make the run's folder on a node, with these files in it. Says whether that worked."""
        activity = self.roster.activity(node)
        if activity.member and not files:
            return True
        activity.touched = True
        member = self.workspace.prepare(node, self.facts(node).toolchain, files or {})
        if isinstance(member, str):
            self.roster.exclude(node, vitals.not_prepared(node, member))
            return False
        activity.member = member
        return True

    def read(self, node: str, kind: str, script: str, timeout: float) -> bool:
        """Run a short script that is safe to repeat, and keep its output. Says if it answered."""
        outcome = run_repeatable(self.workspace.shell, node, script, timeout)
        if answered := self._answered(node, outcome):
            self.keep(node, kind, outcome.stdout)
        return answered

    def keep(self, node: str, kind: str, text: str) -> None:
        """Put a piece of evidence in a node's folder."""
        top = heading(self.workspace.run_id, node=node)
        with self.journal.writing():
            self.journal.raw.save_text(node, kind, top + redact(text))
        self.roster.add_output(node, kind)

    def _answered(self, node: str, outcome: Outcome) -> bool:
        """Whether a node answered. The roster learns of one that did not."""
        if outcome.trouble in ("overflow", "garbled"):
            self.roster.exclude(node, vitals.garbled(node, outcome.reason))
            return False
        silent = outcome.trouble in _SILENT or (outcome.trouble and not outcome.stdout)
        if silent and not self.stopping:
            self.roster.lose(node, outcome)
        return not silent

    def start_script(self, node: str, id: str, script: str, timeout: float) -> None:
        """Start a long script beside whatever comes next. `run_script` sees it to its end."""
        handle = self._started[node, id] = self.launcher.script(id, node, script, timeout)
        handle.start()

    def run_script(
        self, node: str, id: str, script: str, timeout: float, *, loads_gpus: bool = False
    ) -> JobOutcome:
        """Run a long script on a node that has been prepared."""
        if loads_gpus:
            self._start_sampler(node)
        started = self._started.pop((node, id), None)
        handle = started or self.launcher.script(id, node, script, timeout)
        outcome = handle.wait()
        if outcome.loss:
            self._answered(node, outcome.loss)
        if outcome.ending != "exited" and self.roster[node].answers:
            self._recover(handle)
        return outcome

    def run_benchmark(
        self,
        id: str,
        benchmark: Benchmark,
        nodes: Sequence[str],
        round: int,
        logged: bool = True,
        *,
        in_image: Callable[[Job], Handle] | None = None,
    ) -> JobRecord:
        """Run a benchmark with a rank for each GPU: nccl-tests, or `in_image` through PyTorch."""
        tools = {node: self.roster.member(node).tools for node in nodes}
        hardware = next(filter(None, map(self.hardware, nodes)), None)
        gpus = min(each.gpus for each in tools.values())
        memory = min(each.gpu_memory_mib for each in tools.values())
        sizing = size_up(benchmark, hardware, len(nodes), gpus, memory)
        overrides = self.workspace.environment
        launch = torch_launch if in_image or self.plan.confined else benchmark_launch
        launches = {
            node: launch(
                benchmark, sizing, each, hardware, gpus=gpus, logged=logged, overrides=overrides
            )
            for node, each in tools.items()
        }
        warm = not in_image and all(self.roster.activity(node).warm for node in nodes)
        return self.run_ranks(
            id,
            benchmark.name,
            launches,
            ranks_per_node=gpus,
            timeout=sizing.timeout + (0 if warm else COLD_SECONDS),
            round=round,
            describe=lambda record: replace(
                record,
                max_bytes=sizing.max_bytes,
                bandwidth_share=sizing.bandwidth_share,
                logged=logged,
            ),
            in_image=in_image,
        )

    def run_ranks(
        self,
        id: str,
        name: str,
        launches: Mapping[str, Launch],
        *,
        ranks_per_node: int,
        timeout: float,
        round: int,
        describe: Callable[[JobRecord], JobRecord] = lambda record: record,
        in_image: Callable[[Job], Handle] | None = None,
    ) -> JobRecord:
        """Run a job to its end, and record it. --test-timeout takes the place of `timeout`.

        `in_image` makes the handle of a job that tests --container's image, and not the nodes.
        """
        members = {node: self.roster.member(node) for node in launches}
        job = Job(id, launches, members, ranks_per_node, self.plan.options.test_timeout or timeout)
        self.start_samplers(job.nodes)
        began, clock = now(), time.monotonic()
        handle = (in_image or self.launcher.ranks)(job)
        outcome = handle.wait()
        top = heading(self.workspace.run_id, job=id)
        with self.journal.writing():
            self.journal.raw.save_output(id, top + redact(outcome.output))
        record = JobRecord(
            id=id,
            name=name,
            nodes=job.nodes,
            ranks_per_node=ranks_per_node,
            command=redact(outcome.command),
            started_at=began,
            seconds=time.monotonic() - clock,
            timeout=job.timeout,
            ending=outcome.ending,
            exit_code=outcome.exit_code,
            detail=outcome.detail,
            round=round,
        )
        record = describe(record)
        if not self.stopping:
            (self._record_in_image if in_image else self._record)(record, handle)
        return record

    def _record_in_image(self, job: JobRecord, handle: Handle) -> None:
        """However it went, no node is taken out of the tests for it."""
        if job.exit_code != 0:
            for node, outcome in handle.kill().items():
                self._answered(node, outcome)
        for activity in map(self.roster.activity, job.nodes):
            activity.unsent_logs.append(job.id)
        if container := self.journal.evidence.container:
            container.jobs.append(job)

    def _record(self, job: JobRecord, handle: Handle) -> None:
        for activity in map(self.roster.activity, job.nodes):
            activity.warm = True
            activity.loaded |= job.exit_code == 0
            if job.logged or job.exit_code != 0:
                activity.unsent_logs.append(job.id)
        if job.exit_code != 0:
            self._recover(handle)
        self.journal.evidence.jobs.append(job)

    def _recover(self, handle: Handle) -> None:
        """After a job that went wrong, free its GPUs and fetch its logs while the nodes answer."""
        if self.stopping:
            return
        outcomes = handle.kill()

        def recover(node: str) -> None:
            outcome = outcomes[node]
            # Reading the environment of a process that is stuck in the kernel can hang too.
            if self._answered(node, outcome) and not outcome.ok and outcome.trouble != "dropped":
                self.roster.exclude(node, vitals.stuck(node, outcome.reason))
            self._check_vitals(node)
            self.gather(node)

        fan_out(recover, handle.nodes)

    def _check_vitals(self, node: str) -> None:
        """Take a node out of the tests if it would spoil them for the others too."""
        if self.is_ready(node):
            script = vitals.vitals_script(self.roster.member(node).workdir)
            outcome = run_repeatable(self.workspace.shell, node, script, vitals.TIMEOUT)
            if self._answered(node, outcome) and (reason := vitals.judge_vitals(node, outcome)):
                self.roster.exclude(node, reason)

    def gather(self, node: str, then: Sequel | None = None) -> None:
        """Fetch the logs that a node has not yet sent. Any that stay missing leave it unproven."""
        activity, raw = self.roster.activity(node), self.journal.raw
        job_ids, activity.unsent_logs = activity.unsent_logs, []
        if not job_ids or not self.roster[node].answers:
            return
        run_id = self.workspace.run_id
        logs = {
            id: LogFile(raw.log_path(node, id), heading(run_id, node=node, job=id))
            for id in job_ids
        }
        with self.journal.writing():
            reason = self.workspace.gather(node, logs, then)
        for id in job_ids:
            raw.log_arrived(node, id)
        if reason:
            self.journal.warn(f"The NCCL logs of {node} could not be gathered: {reason}")
            self._check_vitals(node)

    def gather_all(self, nodes: Sequence[str]) -> None:
        """`gather`, as a phase."""
        waiting = [node for node in nodes if self.roster.activity(node).unsent_logs]
        self.each("Gathering logs", self.gather, waiting)

    def start_samplers(self, nodes: Sequence[str]) -> None:
        """Sample these nodes' GPUs from now until `stop_sampler`."""
        fan_out(self._start_sampler, [n for n in nodes if not self.roster.activity(n).sampling])

    def _start_sampler(self, node: str) -> None:
        activity = self.roster.activity(node)
        if not (activity.sampling or self.stopping):
            activity.sampling = True
            script = watch_script(self.roster.member(node).workdir, math.ceil(self._longest))
            self._answered(node, self.launcher.daemon(node, script, self._longest))

    def stop_sampler(self, node: str, *, keep: bool) -> None:
        """End a node's sampler, and with `keep` save what it and the counters show."""
        self.roster.activity(node).sampling = False
        if self.roster[node].answers:
            look = confined.after_script if self.plan.confined else after_script
            script = look(self.roster.member(node).workdir)
            if keep:
                self._read_with_logs(node, "after", script, AFTER_TIMEOUT)
            else:
                run_repeatable(self.workspace.shell, node, script, AFTER_TIMEOUT)

    def _read_with_logs(self, node: str, kind: str, script: str, timeout: float) -> None:
        """`gather` and then `read`, in one command where all goes well."""
        then = Sequel(script, timeout)
        self.gather(node, then)
        if then.output is not None:
            self.keep(node, kind, then.output)
        elif self.roster[node].answers:
            self.read(node, kind, script, timeout)

    def clear(self) -> None:
        """Leave the nodes as they were found, and advise of any where that failed."""

        def clear_one(node: str) -> str:
            if self.roster.activity(node).sampling:
                self.stop_sampler(node, keep=False)
            reason = self.workspace.clear(node)
            self.roster.activity(node).touched = False
            return reason

        reasons = {n: why for n, why in fan_out(clear_one, self.roster.to_clear()).items() if why}
        if reasons:
            self.journal.evidence.advisories.append(
                Finding(
                    id="cleanup-failed",
                    severity="warning",
                    summary=f"The tests' files could not be removed from {name_list(reasons)}.",
                    remedy=f"Remove {self.workspace.traces}.",
                    nodes=tuple(reasons),
                    evidence=tuple(dict.fromkeys(reasons.values()))[:3],
                )
            )
