"""What every NCCL program goes through: finding its GPUs, and perhaps never ending."""

import contextlib
import shutil
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from efalaunch.sim.node.nccl.log import Process
from efalaunch.sim.node.node import Node
from efalaunch.sim.node.tree import write_tree


@dataclass(frozen=True)
class Rank:
    """A process that is to be started."""

    node: Node
    argv: Sequence[str]
    env: Mapping[str, str]
    number: int = 0
    #: Its place among the ranks of its node.
    local: int = 0
    #: Set where the process really exists.
    pid: int | None = None


def cuda_error(process: Process) -> str | None:
    """Why CUDA would not give a process its GPUs."""
    node = process.node
    if not node.gpu_slots:
        return "no CUDA-capable device is detected"
    if node.fabric_manager == "failed":
        return "system not yet initialized"
    return "invalid device ordinal" if process.devices.stop > len(node.gpu_slots) else None


def aborts(process: Process) -> str | None:
    """What libfabric prints before it aborts a process that asks for what the device lacks."""
    stack = process.stack
    asked = stack.env.get("FI_EFA_USE_DEVICE_RDMA") == "1"
    if asked and stack.provider == "efa" and not process.node.hardware.rdma_read:
        return (
            "FI_EFA_USE_DEVICE_RDMA=1 was set by user, but EFA device has no rdma-read "
            "capability.  Application will abort().\n"
        )
    return None


@contextlib.contextmanager
def listed(node: Node, pid: int, argv: Sequence[str], env: Mapping[str, str]) -> Iterator[None]:
    """Show a real process in the node's /proc, for as long as it lasts."""
    folder = node.processes.own_entry(pid)
    files = {
        "environ": "".join(f"{name}={value}\0" for name, value in env.items()),
        "cmdline": "".join(f"{word}\0" for word in argv),
        "comm": argv[0].rpartition("/")[2][:15] + "\n",
    }
    with contextlib.suppress(OSError):
        write_tree(folder, files)
    try:
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def leave_stuck_rank(node: Node, argv: Sequence[str], env: Mapping[str, str]) -> None:
    """Start a process that holds the node's GPUs, and that outlives its launcher until killed."""
    quiet = subprocess.DEVNULL
    try:
        sleeper = node.processes.start(
            [f"{node.root}/usr/bin/sleep", "86400"],
            env,
            cwd=node.home,
            stdin=quiet,
            stdout=quiet,
            stderr=quiet,
        )
    except OSError:
        return
    shown = contextlib.ExitStack()
    shown.enter_context(listed(node, sleeper.pid, argv, env))
    shown.enter_context(node.gpus.held(sleeper.pid, argv[0], range(len(node.gpu_slots))))

    def wait() -> None:
        with shown:
            sleeper.wait()

    threading.Thread(target=wait, daemon=True).start()
