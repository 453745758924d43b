"""What makes jobs for a run. A subclass knows how to start ranks: with mpirun, srun or another."""

import shlex
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from efalaunch.jobs import scripts
from efalaunch.jobs.detached import DetachedJob
from efalaunch.jobs.direct import DirectJob, Wrap
from efalaunch.jobs.handle import Handle
from efalaunch.jobs.job import Command, Job
from efalaunch.jobs.workspace import Workspace
from efalaunch.model.remote import Outcome, Shell
from efalaunch.model.toolchain import Toolchain


class Launcher(ABC):
    """Its jobs run on nodes that its workspace has prepared."""

    #: Whether the nodes have to log in to each other.
    needs_key = False

    @property
    def runtimes(self) -> tuple[str, ...]:
        """The container runtimes that its jobs may use, in order of preference."""
        return ("docker", "apptainer")

    def __init__(self, shell: Shell, environment: Mapping[str, str]) -> None:
        self.workspace = Workspace(shell, environment, with_key=self.needs_key)

    def lacks(self, tools: Toolchain) -> list[str]:
        """What a node still needs before it can take part in a job with ranks."""
        needs = {
            "an NVIDIA GPU": tools.gpus,
            "nccl-tests": tools.tests_dir,
            "a primary network interface": tools.interface and tools.address,
        }
        return [name for name, present in needs.items() if not present]

    @abstractmethod
    def ranks(self, job: Job) -> Handle:
        """A job whose ranks find each other through MPI. It has not started."""

    def direct(self, job: Job, files: Mapping[str, str], wrap: Wrap) -> Handle:
        """A job whose ranks are a Python program among `files`, and need no MPI."""
        return DirectJob(self, job, files, wrap)

    def script(self, id: str, node: str, script: str, timeout: float) -> Handle:
        """A job that is one POSIX sh script on one node. It has not started."""
        command = Command(("sh", "script.sh"), {"script.sh": script}, is_script=True)
        return DetachedJob(self.workspace, id, [node], command, timeout)

    def program(
        self, id: str, node: str, argv: Sequence[str], timeout: float, step_flags: Sequence[str]
    ) -> Handle:
        """A job that is one program on one node. `step_flags` are for Slurm alone."""
        return self.script(id, node, f"# run {id}\nexec {shlex.join(argv)} 2>&1\n", timeout)

    def daemon(self, node: str, script: str, seconds: float) -> Outcome:
        """Run a short script that leaves a process behind, for at most this long.

        Clearing the workspace ends that process.
        """
        return self.workspace.change(node, scripts.marked_script(self.workspace.run_id, script))
