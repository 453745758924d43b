"""Ranks of a Python program, started on each node without MPI, perhaps inside a container."""

import json
import secrets
import shlex
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from importlib import resources
from typing import TYPE_CHECKING

from efalaunch.jobs import scripts
from efalaunch.jobs.handle import Handle
from efalaunch.jobs.job import Job, JobOutcome
from efalaunch.jobs.workspace import SCRIPT_TIMEOUT
from efalaunch.model.remote import Outcome, run_repeatable
from efalaunch.util.parallel import fan_out

if TYPE_CHECKING:
    from efalaunch.jobs.launcher import Launcher

#: Seconds that a node's ranks get to end by themselves once another node's have failed.
STOP_SECONDS = 20
#: Characters kept of what a node prints, unless it is the first or the one that failed.
_TAIL = 2000


@dataclass(frozen=True)
class Wrapper:
    """How one node starts Python."""

    #: Up to and including the interpreter, such as `docker run ... IMAGE python3`.
    argv: tuple[str, ...] = ("python3",)
    #: A script that ends what a signal from us cannot reach. It fails if anything is left.
    undo: str = ""
    #: Under Slurm, more flags for the srun that runs `argv`.
    step_flags: tuple[str, ...] = ()


#: From a node's name, and the folders that its ranks have to see at the same paths.
Wrap = Callable[[str, tuple[str, ...]], Wrapper]


class DirectJob(Handle):
    """Each `Launch.argv` is the interpreter's arguments, in a folder that holds `files`.

    Ranks get RANK, LOCAL_RANK, WORLD_SIZE, LOCAL_WORLD_SIZE, MASTER_ADDR and MASTER_PORT. The first
    node to fail ends the others, and decides the outcome.
    """

    def __init__(
        self,
        launcher: "Launcher",
        job: Job,
        files: Mapping[str, str],
        wrap: Wrap = lambda node, folders: Wrapper(),
    ) -> None:
        super().__init__(launcher.workspace, job.id, job.nodes)
        self._job = job
        starter = resources.files(__package__).joinpath("ranks.py.txt").read_text()
        self._files = {**files, "ranks.py": starter, "wanted": ""}
        # Below the ports that the kernel hands out, and clear of torchrun's 29500.
        self._port = 20000 + secrets.randbelow(8000)
        self._wrappers = {
            node: wrap(node, (self._folder(node), f"{member.workdir}/logs"))
            for node, member in job.members.items()
        }
        self._parts = {
            node: launcher.program(
                job.id, node, self._argv(node), job.timeout, self._wrappers[node].step_flags
            )
            for node in job.nodes
        }
        self._ended: dict[str, JobOutcome] = {}
        self._staged: dict[str, Outcome] | None = None
        self._failed = threading.Event()

    def _folder(self, node: str) -> str:
        return f"{self._job.members[node].workdir}/ranks/{self.id}"

    def _argv(self, node: str) -> tuple[str, ...]:
        return (*self._wrappers[node].argv, f"{self._folder(node)}/ranks.py")

    def _stage(self, index: int) -> Outcome:
        job, node = self._job, self.nodes[index]
        launch = job.launches[node]
        environment = {
            **launch.environment,
            **self.workspace.environment,
            "WORLD_SIZE": str(len(self.nodes) * job.ranks_per_node),
            "LOCAL_WORLD_SIZE": str(job.ranks_per_node),
            "MASTER_ADDR": str(job.members[self.nodes[0]].tools.address),
            "MASTER_PORT": str(self._port),
            "NCCL_DEBUG_FILE": f"{job.members[node].workdir}/logs/{job.id}.%h.%p",
            "EFALAUNCH_JOB": self.workspace.marker(job.id),
        }
        settings = {
            "argv": launch.argv,
            "environment": environment,
            "first_rank": index * job.ranks_per_node,
            "ranks": job.ranks_per_node,
            "seconds": job.timeout + 2 * scripts.KILL_GRACE_SECONDS,
        }
        files = {**self._files, "ranks.json": json.dumps(settings)}
        undo = self._wrappers[node].undo
        script = scripts.share_script(self.workspace.run_id, self.id, files, undo)
        return self.workspace.change(node, script)

    def _ready(self) -> bool:
        """Give every node its files, once. No rank starts unless all can."""
        if self._staged is None:
            staged = fan_out(self._stage, range(len(self.nodes)))
            self._staged = dict(zip(self.nodes, staged.values(), strict=True))
        return all(outcome.ok for outcome in self._staged.values())

    def start(self) -> None:
        if self._ready():
            fan_out(lambda node: self._parts[node].start(), self.nodes)

    def follow(self) -> str:
        """What the first node has printed, which is where rank 0 is."""
        return self._parts[self.nodes[0]].follow()

    def kill(self) -> dict[str, Outcome]:
        return fan_out(lambda node: self._parts[node].kill()[node], self.nodes)

    def wait(self) -> JobOutcome:
        if not self._ready():
            node, why = next((n, each) for n, each in (self._staged or {}).items() if not each.ok)
            shown = shlex.join(self._argv(node))
            return JobOutcome(shown, "lost", None, "", f"{node}: {why.reason}", loss=why)
        fan_out(self._see_through, self.nodes, width=len(self.nodes))
        return self._outcome()

    def _see_through(self, node: str) -> None:
        self._ended[node] = self._parts[node].wait()
        if self._ended[node].exit_code != 0 and not self._failed.is_set():
            self._failed.set()
            self._stop_the_rest()

    def _stop_the_rest(self) -> None:
        """Asking first keeps what they have printed."""

        def stop(node: str) -> None:
            script = scripts.stop_script(self.workspace.run_id, self.id)
            run_repeatable(self.workspace.shell, node, script, SCRIPT_TIMEOUT)
            deadline = time.monotonic() + STOP_SECONDS
            while node not in self._ended and time.monotonic() < deadline:
                time.sleep(0.05)
            if node not in self._ended:
                self._parts[node].kill()

        fan_out(stop, [node for node in self.nodes if node not in self._ended])

    def _outcome(self) -> JobOutcome:
        """The output ends with that of the first node to fail."""
        lead = self.nodes[0]
        decider = next((node for node, ended in self._ended.items() if ended.exit_code != 0), lead)
        printed = {node: ended.output + ended.errors for node, ended in self._ended.items()}
        others = [node for node in self.nodes if node not in (lead, decider)]
        tails = dict.fromkeys(printed[node][-_TAIL:] for node in others)
        whole = [printed[node] for node in dict.fromkeys((lead, decider))]
        texts = [*whole[:-1], *list(tails)[:100], whole[-1]]
        outcome = self._ended[decider]
        started = (*self._wrappers[lead].step_flags, *self._argv(lead))
        return replace(
            outcome,
            command=f"{shlex.join(started)}  # {shlex.join(self._job.launches[lead].argv)}",
            output="".join(text.removesuffix("\n") + "\n" for text in texts if text),
            detail=f"{decider}: {outcome.detail}" if outcome.detail else "",
            errors="",
        )
