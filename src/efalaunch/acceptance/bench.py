"""The test bench: what a run does on nodes, with all that comes back kept in the journal."""

import math
import secrets
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace

from efalaunch.acceptance import vitals
from efalaunch.acceptance.evidence import now
from efalaunch.acceptance.journal import Journal
from efalaunch.acceptance.verdict import hardware_of
from efalaunch.checks.catalog.dcgm import DCGM_TIMEOUT, dcgm_script
from efalaunch.checks.load import AFTER_TIMEOUT, after_script, watch_script
from efalaunch.checks.probe import PROBE_TIMEOUT, STARTING_WAIT, NodeFacts, probe_script
from efalaunch.jobs.job import Job, JobRecord
from efalaunch.jobs.runner import Runner
from efalaunch.model.findings import Finding
from efalaunch.model.hardware import KNOWN_HARDWARE, Hardware
from efalaunch.model.options import VerifyOptions
from efalaunch.model.remote import Outcome, run_repeatable
from efalaunch.nccl import training
from efalaunch.nccl.catalog import Benchmark
from efalaunch.nccl.launches import benchmark_launch
from efalaunch.nccl.sizing import COLD_SECONDS, size_up
from efalaunch.util.parallel import fan_out
from efalaunch.util.secrets import redact
from efalaunch.util.text import name_list

_SILENT = ("unreachable", "refused")


class Bench:
    """Methods that take one node, and `run`, may be called from many threads at once."""

    def __init__(
        self, runner: Runner, journal: Journal, options: VerifyOptions, longest: float
    ) -> None:
        """`longest` is the most seconds that the tests can take, after which samplers end."""
        self.runner, self.journal, self.options = runner, journal, options
        self.nodes = journal.evidence.nodes
        #: Nodes that are another name for a machine already seen, with its first name.
        self.aliases: dict[str, str] = {}
        #: Nodes whose GPU sampler is running.
        self.watched: set[str] = set()
        self._longest = longest
        self._machines: dict[tuple[str, ...], str] = {}
        self._ungathered: dict[str, list[str]] = {}
        self._warm: set[str] = set()
        self._hardware: Hardware | None = None
        self._stopping = threading.Event()

    def ready(self, node: str) -> bool:
        """Whether a node can take part in a job."""
        entry = self.nodes[node]
        out = entry.unreachable or entry.benched or entry.replaced_by
        return node in self.runner.members and not (out or self._stopping.is_set())

    def python_of(self, node: str) -> str | None:
        """The interpreter for the PyTorch test."""
        chosen = self.options.python or self.journal.raw.facts(node).toolchain.python
        return None if chosen is None or chosen.lower() == "none" else chosen

    def examine(self, node: str) -> None:
        """Probe a node and, unless something is in the way, make it ready for jobs."""
        if not self._probe(node):
            return
        facts = self.journal.raw.facts(node)
        if facts.gpus:
            identity = (facts.toolchain.address or node, *(gpu.uuid for gpu in facts.gpus))
            if (first := self._machines.setdefault(identity, node)) != node:
                self.aliases[node] = first
                return
        self.nodes[node].benched = self._obstacle(node, facts)
        if self.nodes[node].benched or self._stopping.is_set():
            return
        python = self.python_of(node)
        files = training.training_files(python) if python else {}
        if reason := self.runner.stage(node, facts.toolchain, files):
            summary = f"{node} could not be prepared for tests: {reason.rstrip('.')}."
            self._bench(node, "staging-failed", summary, "Check that /tmp and ~/.ssh have room.")
        else:
            self.watch(node)

    def _probe(self, node: str) -> bool:
        """sshd answers before the GPUs are up, and a new volume is slow on each first read."""
        raw, end = self.journal.raw, time.monotonic() + STARTING_WAIT
        while self._collect(node, "probe", probe_script(), PROBE_TIMEOUT):
            raw.forget_facts(node)
            starting = raw.facts(node).still_starting(self.hardware(node))
            if not starting or time.monotonic() > end or self._stopping.is_set():
                return True
        return False

    def _obstacle(self, node: str, facts: NodeFacts) -> Finding | None:
        if self.journal.evidence.hardware and not self.journal.evidence.hardware.gpus:
            return _untested(
                node, "no-nvidia-gpu", "NCCL needs NVIDIA GPUs, and was not tested.", ""
            )
        if lacks := self.runner.lacks(facts.toolchain):
            if not facts.complete:
                return vitals.garbled(node, "Its probe did not arrive whole.")
            summary = f"NCCL was not tested on {node}: its probe did not find {name_list(lacks)}."
            remedy = "The Base Deep Learning AMI on a GPU type has all that the tests need."
            return _untested(node, "cannot-test", summary, remedy)
        if facts.busy != () and not self.options.force:
            state = "are in use" if facts.busy else "may be in use"
            summary = f"The GPUs of {node} {state}, so they were not loaded."
            remedy = "Wait for that work to end, or pass --force to test beside it."
            return replace(_untested(node, "gpus-busy", summary, remedy), evidence=facts.busy or ())
        return None

    def _bench(self, node: str, id: str, summary: str, remedy: str) -> None:
        self.nodes[node].benched = _untested(node, id, summary, remedy)

    def watch(self, node: str) -> None:
        """Sample a node's GPUs from now until `look_again`."""
        script = watch_script(self.runner.members[node].workdir, math.ceil(self._longest))
        self.watched.add(node)
        self._heard(node, self.runner.start_in_background(node, script, self._longest))

    def look_again(self, node: str, *, loaded: bool) -> None:
        """End a node's sampler and, if it was under load, keep what it saw."""
        self.watched.discard(node)
        script = after_script(self.runner.members[node].workdir)
        if self.nodes[node].unreachable:
            return
        if loaded:
            self._collect(node, "after", script, AFTER_TIMEOUT)
        else:
            run_repeatable(self.runner.shell, node, script, AFTER_TIMEOUT)

    def diagnose(self, node: str) -> None:
        """Run DCGM's diagnostics."""
        self._collect(node, "dcgm", dcgm_script(), DCGM_TIMEOUT)

    def _collect(self, node: str, kind: str, script: str, timeout: float) -> bool:
        outcome = run_repeatable(self.runner.shell, node, script, timeout)
        if not self._heard(node, outcome):
            return False
        with self.journal.writing():
            self.journal.raw.save(self.journal.raw.node_path(node, kind), redact(outcome.stdout))
        if kind not in self.nodes[node].outputs:
            self.nodes[node].outputs.append(kind)
        return True

    def _heard(self, node: str, outcome: Outcome) -> bool:
        if outcome.trouble == "overflow":
            entry = self.nodes[node]
            entry.benched = entry.benched or vitals.garbled(node, outcome.reason)
            return False
        silent = outcome.trouble in _SILENT or (outcome.trouble and not outcome.stdout)
        if silent and not self._stopping.is_set():
            self.nodes[node].unreachable = outcome.reason
            self.nodes[node].cut_off = outcome.cut_off
        return not silent

    def hardware(self, node: str | None = None) -> Hardware | None:
        """What to expect: of one node while the others are still booting, or else of all."""
        evidence, raw = self.journal.evidence, self.journal.raw
        if node is not None:
            return evidence.hardware or KNOWN_HARDWARE.get(raw.facts(node).instance_type or "")
        self._hardware = self._hardware or hardware_of(evidence, raw)
        return self._hardware

    def run(
        self, id: str, benchmark: Benchmark, nodes: Sequence[str], round: int, logged: bool = True
    ) -> JobRecord:
        """Run a benchmark on these nodes."""
        tools = {node: self.runner.members[node].tools for node in nodes}
        hardware = self.hardware(nodes[0] if len(nodes) == 1 else None)
        gpus = min(each.gpus for each in tools.values())
        memory = min(each.gpu_memory_mib for each in tools.values())
        sizing = size_up(benchmark, hardware, len(nodes), gpus, memory)
        launches = {
            node: benchmark_launch(benchmark, sizing, each, hardware, gpus=gpus, logged=logged)
            for node, each in tools.items()
        }
        timeout = sizing.timeout + (0 if self._warm.issuperset(nodes) else COLD_SECONDS)
        self._warm.update(nodes)
        job = Job(id, launches, gpus, self.options.test_timeout or timeout)
        record = replace(
            self._execute(job, benchmark.name, round),
            max_bytes=sizing.max_bytes,
            bandwidth_share=sizing.bandwidth_share,
            logged=logged,
        )
        return self._settle(record)

    def run_training(self, id: str, nodes: Sequence[str], round: int) -> JobRecord:
        """Run PyTorch's own all-reduce on these nodes."""
        members = self.runner.members
        # Below the ports that the kernel hands out, and clear of torchrun's 29500.
        port = 20000 + secrets.randbelow(8000)
        launches = {
            n: training.training_launch(members[n], members[nodes[0]].tools, port) for n in nodes
        }
        job = Job(id, launches, 1, self.options.test_timeout or training.TIMEOUT)
        return self._settle(self._execute(job, training.NAME, round))

    def _execute(self, job: Job, name: str, round: int) -> JobRecord:
        began, clock = now(), time.monotonic()
        outcome = self.runner.run(job)
        with self.journal.writing():
            self.journal.raw.save(self.journal.raw.output_path(job.id), redact(outcome.output))
        return JobRecord(
            id=job.id,
            name=name,
            nodes=job.nodes,
            ranks_per_node=job.ranks_per_node,
            command=outcome.command,
            started_at=began,
            seconds=time.monotonic() - clock,
            timeout=job.timeout,
            ending=outcome.ending,
            exit_code=outcome.exit_code,
            detail=outcome.detail,
            round=round,
        )

    def _settle(self, job: JobRecord) -> JobRecord:
        """After a job that went wrong, free its GPUs and fetch its logs while the nodes answer."""
        if self._stopping.is_set():
            return job
        for node in job.nodes if job.logged or job.exit_code != 0 else ():
            self._ungathered.setdefault(node, []).append(job.id)
        if job.exit_code != 0:
            fan_out(self._recover, job.nodes)
        self.journal.evidence.jobs.append(job)
        return job

    def _recover(self, node: str) -> None:
        outcome = self.runner.sweep(node)
        # Reading the environment of a process that is stuck in the kernel can hang too.
        if self._heard(node, outcome) and not outcome.ok and outcome.trouble != "dropped":
            summary = f"The ranks of a failed test on {node} could not be ended."
            self.nodes[node].benched = Finding(
                id="ranks-stuck",
                severity="error",
                summary=summary,
                remedy="Reboot it.",
                nodes=(node,),
                evidence=(outcome.reason,),
                action="reboot",
                blames=True,
            )
        self._check_vitals(node)
        self.gather(node)

    def _check_vitals(self, node: str) -> None:
        """Take a node out of the tests if it would spoil them for the others too."""
        if self.ready(node):
            script = vitals.vitals_script(self.runner.members[node].workdir)
            outcome = run_repeatable(self.runner.shell, node, script, vitals.TIMEOUT)
            if self._heard(node, outcome):
                self.nodes[node].benched = vitals.judge_vitals(node, outcome)

    def gather(self, node: str) -> None:
        """Fetch the logs that a node has not yet sent. Any that stay missing leave it unproven."""
        job_ids = self._ungathered.pop(node, [])
        if not job_ids or self.nodes[node].unreachable:
            return
        with self.journal.writing():
            reason = self.runner.gather(
                node, job_ids, lambda id: self.journal.raw.log_path(node, id)
            )
        if reason:
            self.journal.warn(f"The NCCL logs of {node} could not be gathered: {reason}")
            self._check_vitals(node)

    def stop(self) -> None:
        """Let no thread that is still at work start anything more."""
        self._stopping.set()

    def clear(self, nodes: Iterable[str]) -> None:
        """Leave these nodes as they were found, and remark on any where that failed."""

        def clear_one(node: str) -> str:
            if node in self.watched and node in self.runner.members:
                self.look_again(node, loaded=False)
            return self.runner.clear(node)

        reasons = {node: why for node, why in fan_out(clear_one, nodes).items() if why}
        if reasons:
            self.journal.evidence.remarks.append(
                Finding(
                    id="cleanup-failed",
                    severity="warning",
                    summary=f"The tests' files could not be removed from {name_list(reasons)}.",
                    remedy=f"Remove {self.runner.traces}.",
                    nodes=tuple(reasons),
                    evidence=tuple(dict.fromkeys(reasons.values()))[:3],
                )
            )


def _untested(node: str, id: str, summary: str, remedy: str) -> Finding:
    return Finding(
        id=id,
        severity="warning",
        summary=summary,
        remedy=remedy,
        nodes=(node,),
        action="retest",
        unproven=True,
    )
