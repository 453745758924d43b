"""The stand-ins that the simulator's own process answers, by name."""

from collections.abc import Callable
from functools import partial

from efalaunch.sim.node.calls import Call, ExitError
from efalaunch.sim.node.compute import gpu_compute
from efalaunch.sim.node.conda import conda
from efalaunch.sim.node.dcgm import dcgmi
from efalaunch.sim.node.docker import Docker
from efalaunch.sim.node.mpi.mpirun import mpirun
from efalaunch.sim.node.nccl.benchmark import PROGRAMS
from efalaunch.sim.node.nccl.direct import nccl_tests, train
from efalaunch.sim.node.nccl.groups import torch_group
from efalaunch.sim.node.nccl.meetings import Meetings
from efalaunch.sim.node.nccl.pytorch import torch_all_reduce
from efalaunch.sim.node.network import Network
from efalaunch.sim.node.procps import match_processes
from efalaunch.sim.node.shelf import Shelf
from efalaunch.sim.node.smi_loop import nvidia_smi_loop
from efalaunch.sim.node.sshclient import ssh
from efalaunch.sim.node.systemctl import power, shutdown, systemctl, systemd_run


def dispatcher(network: Network, shelf: Shelf) -> Callable[[Call], int]:
    """A function that runs a call's program, and returns its exit code."""
    cloud, meetings = network.cloud, Meetings()
    programs: dict[str, Callable[[Call], int]] = {
        "conda": partial(conda, cloud=cloud, shelf=shelf),
        "dcgmi": dcgmi,
        "gpu-compute": gpu_compute,
        "docker": Docker(cloud, shelf).run,
        "nvidia-smi": nvidia_smi_loop,
        "shutdown": shutdown,
        "ssh": partial(ssh, network=network),
        "systemctl": systemctl,
        "systemd-run": systemd_run,
        "torch": partial(torch_all_reduce, meetings=meetings, cloud=cloud),
        "torch-group": partial(torch_group, meetings=meetings, cloud=cloud),
        "train": train,
        **dict.fromkeys(("halt", "poweroff", "reboot"), power),
        **dict.fromkeys(("killall", "pgrep", "pkill"), match_processes),
        **dict.fromkeys(("mpiexec", "mpirun"), partial(mpirun, network=network)),
        **dict.fromkeys(PROGRAMS, partial(nccl_tests, meetings=meetings, cloud=cloud)),
    }

    def run(call: Call) -> int:
        if call.program not in programs:
            raise ExitError(127, f"{call.program}: no such stand-in")
        return programs[call.program](call)

    return run
