"""The simulator's half of the images' `torch`: process groups that run collectives side by side."""

import json
from collections.abc import Sequence

from efalaunch.sim.contract import Cloud
from efalaunch.sim.node.calls import Call
from efalaunch.sim.node.nccl import communicator
from efalaunch.sim.node.nccl.bandwidth import Fabric, bus_factor
from efalaunch.sim.node.nccl.communicator import Group, NcclError
from efalaunch.sim.node.nccl.job import cuda_error
from efalaunch.sim.node.nccl.log import Process
from efalaunch.sim.node.nccl.meetings import Meetings
from efalaunch.sim.node.nccl.pytorch import load_process
from efalaunch.sim.node.nccl.stack import Stack
from efalaunch.sim.node.node import Node


def torch_group(call: Call, meetings: Meetings, cloud: Cloud) -> int:
    """A job's first collective. The argument is JSON from libexec/image_torch.py.

    Standard error gets an exception's text, or the seconds of that collective at each power of two.
    """
    request = json.loads(call.argv[1])

    def act(calls: Sequence[Call]) -> list[int] | None:
        requests = [json.loads(each.argv[1]) for each in calls]
        processes = [load_process(*each) for each in zip(calls, requests, strict=True)]
        stacks: dict[Node, Stack] = {}
        members: dict[str, list[tuple[Process, int]]] = {}
        for process, each in zip(processes, requests, strict=True):
            process.stack = stacks.setdefault(process.node, process.stack)
            members.setdefault(each["group"], []).append((process, each["device"]))
        groups = {name: Group(ranks) for name, ranks in members.items()}
        error = _start(processes, list(groups.values()), cloud)
        for each, process in zip(calls, processes, strict=True):
            process.flush_log()
            each.err(error)
        if error or any(node.has("hang") for node in stacks):
            return [1] * len(calls) if error else None
        fabric, collective = Fabric(list(groups.values())), request["collective"]
        times = {name: _seconds(fabric, collective, group) for name, group in groups.items()}
        fabric.carry(collective, request["bytes"], 0)
        wrong = any(node.has("wrong-results") for node in stacks)
        for each, own in zip(calls, requests, strict=True):
            each.err(json.dumps({"seconds": times[own["group"]], "wrong": wrong}))
        return [0] * len(calls)

    return meetings.join(call, request["meeting"], request["rank"], request["size"], act)


def _start(processes: Sequence[Process], groups: Sequence[Group], cloud: Cloud) -> str:
    if error := next(filter(None, map(cuda_error, processes)), None):
        return f"CUDA error: {error}"
    try:
        communicator.start(processes, groups, cloud)
    except NcclError as error:
        return f"NCCL error in: ProcessGroupNCCL.cpp:3699, {error}"
    return ""


def _seconds(fabric: Fabric, collective: str, group: Group) -> list[float]:
    curves, factor = fabric.curves(collective, group), bus_factor(collective, len(group.ranks))
    return [min(c.microseconds(factor * 2**power) for c in curves) / 1e6 for power in range(40)]
