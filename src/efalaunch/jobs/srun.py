"""Run jobs as steps of a Slurm allocation, where mpirun and SSH are not needed."""

import shlex
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from functools import cached_property

from efalaunch.jobs.handle import Handle
from efalaunch.jobs.job import Job, JobOutcome
from efalaunch.jobs.launcher import Launcher
from efalaunch.jobs.scripts import MAX_JOB_OUTPUT_BYTES, marked_script
from efalaunch.jobs.workspace import Workspace
from efalaunch.model.remote import NODE_ROOT, Outcome
from efalaunch.slurm import programs
from efalaunch.slurm.allocation import Allocation, Sink


class StepJob(Handle):
    """A job whose srun runs on this machine, since Slurm ends whatever an ended step leaves."""

    def __init__(
        self,
        workspace: Workspace,
        id: str,
        nodes: Sequence[str],
        command: str,
        step: Callable[[Sink], Outcome],
        *,
        is_script: bool = False,
    ) -> None:
        """`step` runs it to its end or its deadline."""
        super().__init__(workspace, id, nodes)
        self._command, self._step, self._is_script = command, step, is_script
        self._output = bytearray()
        self._followed = 0
        self._ended: Future[Outcome] = Future()
        # A daemon, so that an interrupt does not wait for the step's deadline.
        self._thread = threading.Thread(target=self._run, daemon=True)

    def _run(self) -> None:
        try:
            self._ended.set_result(self._step(self._output.extend))
        except Exception as error:
            self._ended.set_exception(error)

    def start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def follow(self) -> str:
        new = self._output[self._followed :]
        self._followed += len(new)
        return new.decode(errors="replace")

    def wait(self) -> JobOutcome:
        self.start()
        # A signal that lands on another thread does not wake an untimed wait.
        while self._thread.is_alive():
            self._thread.join(0.2)
        outcome, output = self._ended.result(), self._output.decode(errors="replace")
        output += "" if self._is_script else outcome.stderr
        if outcome.trouble == "timeout":
            return JobOutcome(self._command, "deadline", None, output, errors=outcome.stderr)
        if outcome.trouble:
            return JobOutcome(self._command, "lost", None, output, outcome.reason, loss=outcome)
        return JobOutcome(self._command, "exited", outcome.exit_code, output, errors=outcome.stderr)


class SrunLauncher(Launcher):
    """Starts every job with srun."""

    def __init__(self, allocation: Allocation, environment: Mapping[str, str]) -> None:
        super().__init__(allocation, environment)
        self._allocation = allocation
        listed = programs.finish(programs.start(["srun", "--mpi=list"]), 30)
        self._mpi = "pmix" if "pmix" in listed.stdout + listed.stderr else "pmi2"

    @cached_property
    def runtimes(self) -> tuple[str, ...]:
        """Not Docker, whose containers would be outside the allocation."""
        usage = programs.finish(programs.start(["srun", "--help"]), 30)
        return ("pyxis", "apptainer") if "--container-image" in usage.stdout else ("apptainer",)

    def ranks(self, job: Job) -> Handle:
        argv = self._allocation.step(job.nodes, job.ranks_per_node, self._mpi)
        argv += ["sh", "-c", self._rank_script(job)]

        def step(sink: Sink) -> Outcome:
            limit = MAX_JOB_OUTPUT_BYTES
            return self._allocation.execute(argv, job.timeout, sink=sink, limit=limit)

        return StepJob(self.workspace, job.id, job.nodes, shlex.join(argv), step)

    def script(self, id: str, node: str, script: str, timeout: float) -> Handle:
        marked = marked_script(self.workspace.marker(id), script)

        def step(sink: Sink) -> Outcome:
            return self._allocation.run(node, marked, timeout=timeout, sink=sink)

        return StepJob(self.workspace, id, [node], "sh -s", step, is_script=True)

    def program(
        self, id: str, node: str, argv: Sequence[str], timeout: float, step_flags: Sequence[str]
    ) -> Handle:
        if not step_flags:
            return super().program(id, node, argv, timeout, step_flags)
        srun = [*self._allocation.step([node], 1), *step_flags, *argv]

        def step(sink: Sink) -> Outcome:
            return self._allocation.execute(srun, timeout, sink=sink, limit=MAX_JOB_OUTPUT_BYTES)

        return StepJob(self.workspace, id, [node], shlex.join(srun), step, is_script=True)

    def daemon(self, node: str, script: str, seconds: float) -> Outcome:
        return self._allocation.hold(node, script, seconds)

    def _rank_script(self, job: Job) -> str:
        """What every rank runs. Nodes that are alike, which is usually all, share a branch."""
        branches: dict[str, list[str]] = defaultdict(list)
        for node, launch in job.launches.items():
            member = job.members[node]
            settings = {
                **launch.environment,
                "OMPI_MCA_pml": "ob1",
                "OMPI_MCA_btl": "tcp,self",
                "OMPI_MCA_btl_tcp_if_include": str(member.tools.interface),
                "NCCL_DEBUG_FILE": f"{member.workdir}/logs/{job.id}.%h.%p",
                "EFALAUNCH_JOB": self.workspace.marker(job.id),
            }
            exports = shlex.join(f"{key}={value}" for key, value in settings.items())
            branches[f"export {exports}; set -- {shlex.join(launch.argv)}"].append(node)
        *rare, (usual, _) = sorted(branches.items(), key=lambda branch: len(branch[1]))
        cases = "".join(f"{'|'.join(nodes)}) {body};; " for body, nodes in rare)
        chosen = f'case "$SLURMD_NODENAME" in {cases}*) {usual};; esac' if rare else usual
        folder = f"{NODE_ROOT}/tmp/efalaunch-{self.workspace.run_id}"
        return f'{chosen}; . {folder}/environment; exec "$@"'
