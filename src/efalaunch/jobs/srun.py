"""Run jobs as steps of a Slurm allocation, where mpirun and SSH are not needed."""

import shlex
from collections import defaultdict
from collections.abc import Mapping

from efalaunch.jobs.job import Job, JobOutcome
from efalaunch.jobs.runner import Runner
from efalaunch.jobs.scripts import MAX_JOB_OUTPUT_BYTES
from efalaunch.model.remote import NODE_ROOT, Outcome
from efalaunch.model.toolchain import Toolchain
from efalaunch.slurm import programs
from efalaunch.slurm.allocation import Allocation


class SlurmRunner(Runner):
    """Starts jobs with srun."""

    def __init__(self, allocation: Allocation, environment: Mapping[str, str]) -> None:
        super().__init__(allocation, environment)
        self._allocation = allocation
        listed = programs.finish(programs.start(["srun", "--mpi=list"]), 30)
        self._mpi = "pmix" if "pmix" in listed.stdout + listed.stderr else "pmi2"

    def lacks(self, tools: Toolchain) -> list[str]:
        return [need for need in super().lacks(tools) if need != "mpirun"]

    def _admitted_key(self) -> None:
        return None

    def start_in_background(self, node: str, script: str, seconds: float) -> Outcome:
        return self._allocation.hold(node, script, seconds)

    def run(self, job: Job) -> JobOutcome:
        argv = self._allocation.step(job.nodes, job.ranks_per_node, self._mpi)
        argv += ["sh", "-c", self._rank_script(job)]
        outcome = self._allocation.execute(argv, job.timeout, limit=MAX_JOB_OUTPUT_BYTES)
        shown, output = shlex.join(argv), outcome.stdout + outcome.stderr
        if outcome.trouble == "timeout":
            return JobOutcome(shown, "deadline", None, output)
        if outcome.trouble:
            return JobOutcome(shown, "lost", None, output, outcome.reason)
        return JobOutcome(shown, "exited", outcome.exit_code, output)

    def _rank_script(self, job: Job) -> str:
        """What every rank runs. Nodes that are alike, which is usually all, share a branch."""
        branches: dict[str, list[str]] = defaultdict(list)
        for node, launch in job.launches.items():
            member = self.members[node]
            settings = {
                **launch.environment,
                "OMPI_MCA_pml": "ob1",
                "OMPI_MCA_btl": "tcp,self",
                "OMPI_MCA_btl_tcp_if_include": str(member.tools.interface),
                "NCCL_DEBUG_FILE": f"{member.workdir}/logs/{job.id}.%h.%p",
                "EFALAUNCH_JOB": self.marker(job),
            }
            exports = shlex.join(f"{key}={value}" for key, value in settings.items())
            branches[f"export {exports}; set -- {shlex.join(launch.argv)}"].append(node)
        *rare, (usual, _) = sorted(branches.items(), key=lambda branch: len(branch[1]))
        cases = "".join(f"{'|'.join(nodes)}) {body};; " for body, nodes in rare)
        chosen = f'case "$SLURMD_NODENAME" in {cases}*) {usual};; esac' if rare else usual
        return f'{chosen}; . {NODE_ROOT}/tmp/efalaunch-{self.run_id}/environment; exec "$@"'
