"""Jobs on nodes whose shell is already inside the training image, with no MPI, awk or gzip."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib import resources
from typing import NamedTuple

from efalaunch.jobs import scripts
from efalaunch.jobs.direct import DirectJob, Wrapper
from efalaunch.jobs.handle import Handle
from efalaunch.jobs.job import Job
from efalaunch.jobs.launcher import Launcher
from efalaunch.jobs.workspace import Workspace
from efalaunch.model.remote import Shell
from efalaunch.model.toolchain import Toolchain

#: containerd and CRI-O give a pod's own interface this name.
_INTERFACE = {"NCCL_SOCKET_IFNAME": "=eth0"}


class Pod(NamedTuple):
    """Where other pods reach it, and its interpreter that has PyTorch."""

    address: str
    python: str
    #: Where that PyTorch keeps CUDA's libraries, as a search path. It may be in any environment.
    cuda: str = ""


class PodWorkspace(Workspace):
    """Packs the logs with Python."""

    def clear(self, node: str) -> str:
        """Whatever cannot be cleared goes with the pod."""
        super().clear(node)
        return ""

    def gather_script(self, job_ids: list[str], marker: str) -> str:
        program = resources.files(__package__).joinpath("gather.py.txt").read_text()
        pack = f'python3 -IS -c {shlex.quote(program)} "$marker" "$@"'
        return scripts.gather_script(self.run_id, job_ids, marker, pack)


class PodLauncher(Launcher):
    """Ranks are Python programs, each started in a folder that holds `files`."""

    def __init__(
        self,
        shell: Shell,
        environment: Mapping[str, str],
        pods: Mapping[str, Pod],
        files: Mapping[str, str],
    ) -> None:
        self.workspace = PodWorkspace(shell, environment, with_key=False)
        self._pods, self._files = pods, files

    def lacks(self, tools: Toolchain) -> list[str]:
        return [] if tools.gpus else ["an NVIDIA GPU"]

    def script(self, id: str, node: str, script: str, timeout: float) -> Handle:
        """It can find cuBLAS, which the compute test needs."""
        if cuda := self._pods[node].cuda:
            title, _, body = script.partition("\n")
            path = f"${{LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}}{shlex.quote(cuda)}"
            script = f"{title}\nLD_LIBRARY_PATH={path}; export LD_LIBRARY_PATH\n{body}"
        return super().script(id, node, script, timeout)

    def program(
        self, id: str, node: str, argv: Sequence[str], timeout: float, step_flags: Sequence[str]
    ) -> Handle:
        """Ranks get no help in finding libraries, so that they load what training would."""
        return super().script(id, node, f"# run {id}\nexec {shlex.join(argv)} 2>&1\n", timeout)

    def ranks(self, job: Job) -> Handle:
        pods = self._pods
        members = {
            node: replace(member, tools=replace(member.tools, address=pods[node].address))
            for node, member in job.members.items()
        }
        launches = {
            node: replace(launch, environment=launch.environment | _INTERFACE)
            for node, launch in job.launches.items()
        }
        job = replace(job, members=members, launches=launches)
        return DirectJob(self, job, self._files, lambda node, _: Wrapper((pods[node].python,)))
