"""The simulator's half of the `torch` stand-in: one all-reduce through PyTorch's own NCCL."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from efalaunch.sim.contract import Cloud
from efalaunch.sim.node.calls import Call
from efalaunch.sim.node.nccl import communicator
from efalaunch.sim.node.nccl.bandwidth import Fabric
from efalaunch.sim.node.nccl.communicator import Group, NcclError
from efalaunch.sim.node.nccl.job import cuda_error, leave_stuck_rank
from efalaunch.sim.node.nccl.log import Process
from efalaunch.sim.node.nccl.meetings import Meetings
from efalaunch.sim.node.nccl.stack import Library, find_library, library_path, load_stack


def torch_all_reduce(call: Call, meetings: Meetings, cloud: Cloud) -> int:
    """The argument is JSON from libexec/torch.py. The sum, or an error, goes to standard error."""
    request = json.loads(call.argv[1])

    def act(calls: Sequence[Call]) -> list[int] | None:
        requests = [json.loads(each.argv[1]) for each in calls]
        total = sum(each["value"] for each in requests)
        if request["backend"] == "nccl":
            processes = [load_process(*each) for each in zip(calls, requests, strict=True)]
            error = _all_reduce(processes, request["bytes"], cloud)
            for each, process in zip(calls, processes, strict=True):
                process.flush_log()
                each.out("".join(process.stdout))
                each.err(error)
            if error:
                return [1] * len(calls)
            if stuck := {each.node: each for each in calls if each.node.has("hang")}:
                for node, each in stuck.items():
                    leave_stuck_rank(node, ["python"], each.env)
                return None
            total += any(each.node.has("wrong-results") for each in calls)
        for each in calls:
            each.err(repr(total))
        return [0] * len(calls)

    return meetings.join(call, request["meeting"], request["rank"], request["size"], act)


def load_process(call: Call, request: dict[str, Any]) -> Process:
    """A rank, with the libraries that its interpreter would load."""
    packages = Path(request["packages"])
    static = find_library("libtorch_cuda.so", [f"{packages}/torch/lib"])
    nccl = static or find_library("libnccl.so.2", [f"{packages}/nvidia/nccl/lib"])
    # A conda interpreter looks in its own environment first.
    own = [str(packages.parents[1])] if (packages.parents[2] / "conda-meta").is_dir() else []
    folders = [*own, *library_path(call.node, call.env)]
    stack = load_stack(call.node, call.env, nccl or Library("", "0"), folders)
    mapped = (stack.nccl, stack.plugin, stack.libfabric if stack.plugin else None)
    (call.node.root / "proc/self/maps").write_text(
        "".join(
            f"7f{number}a0000000-7f{number}a8000000 r-xp 00000000 103:01 {4100 + number}"
            f"    {os.path.realpath(library.path)}\n"
            for number, library in enumerate(mapped, 10)
            if library
        )
    )
    device = request["device"]
    return Process(stack, request["pid"], request["rank"], range(device, device + 1))


def _all_reduce(processes: Sequence[Process], size: int, cloud: Cloud) -> str:
    """The text of PyTorch's exception, if there is one."""
    if error := next(filter(None, map(cuda_error, processes)), None):
        return f"CUDA error: {error}"
    groups = [Group([(process, process.devices[0]) for process in processes])]
    try:
        communicator.start(processes, groups, cloud)
    except NcclError as error:
        version = processes[0].stack.nccl.version.partition("+")[0]
        return f"NCCL error in: ProcessGroupNCCL.cpp:3699, {error}, NCCL version {version}"
    Fabric(groups).carry("all_reduce", size, 0)
    return ""
