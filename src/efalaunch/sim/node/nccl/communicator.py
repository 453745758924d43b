"""Starting a job's communicators: what each process logs, and why a job fails to start."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from efalaunch.sim.contract import Cloud
from efalaunch.sim.node.images import release
from efalaunch.sim.node.nccl import log
from efalaunch.sim.node.nccl.log import Process
from efalaunch.sim.node.nccl.stack import Stack
from efalaunch.sim.node.node import Node

_CHANNELS = 2
_INTERNAL = "internal error - please report this issue to the NCCL developers"
_INVALID = "invalid usage (run with NCCL_DEBUG=WARN for details)"
_REMOTE = "remote process exited or there was a network error"


class NcclError(Exception):
    """NCCL returned an error, whose text is the message, in these processes."""

    def __init__(self, message: str, processes: Sequence[Process]) -> None:
        super().__init__(message)
        self.processes = processes


@dataclass(frozen=True)
class Group:
    """One communicator: the process and the GPU of each rank."""

    ranks: Sequence[tuple[Process, int]]

    @cached_property
    def gpus(self) -> dict[Stack, list[int]]:
        """The GPUs of each node, in ring order."""
        gpus: dict[Stack, list[int]] = {}
        for process, device in self.ranks:
            gpus.setdefault(process.stack, []).append(device)
        return gpus

    @cached_property
    def nodes(self) -> list[Node]:
        """In ring order."""
        return list(dict.fromkeys(stack.node for stack in self.gpus))

    @cached_property
    def multi_node_nvlink(self) -> bool:
        """Whether its nodes are in one UltraServer, and talk over its NVLink."""
        servers = {stack.ultraserver for stack in self.gpus}
        return len(self.nodes) > 1 and len(servers) == 1 and None not in servers

    @cached_property
    def networked(self) -> bool:
        """Whether any of its bytes go through a network device."""
        if len(self.nodes) > 1:
            return not self.multi_node_nvlink
        return len(self.ranks) > 1 and self.ranks[0][0].stack.loops_back

    def rail(self, stack: Stack, device: int) -> int:
        """The GPU whose network device carries this GPU's bytes, which is usually itself.

        From 2.30.7 NCCL numbers a GPU among those of its PCIe switch that are in the communicator.
        One that is there alone takes the switch's first device.
        """
        alone = device ^ 1 not in self.gpus[stack]
        return device & ~1 if stack.paired_gpus and alone and stack.nccl_from(2, 30, 7) else device


def start(processes: Sequence[Process], groups: Sequence[Group], cloud: Cloud) -> None:
    """Log each process's start, up to Init COMPLETE or an NcclError."""
    stacks: dict[Stack, list[Process]] = {}
    for process in processes:
        stacks.setdefault(process.stack, []).append(process)
    first = processes[0]
    first.stdout.append(log.version_line(first.stack))
    errors = [error for each in stacks.items() if (error := _load(*each))]
    if not first.stack.nccl_from(2, 22):
        version = ("ALL", f"NCCL version {first.stack.nccl.version}")
        first.info(first.devices[0], log.shown(first.stack, [version]))
    if errors:
        raise errors[0]
    _check_versions(processes)
    networked = [group for group in groups if group.networked]
    if networked:
        _check_transports(processes)
    for group in groups:
        _connect(group)
    if networked and first.stack.transport == "efa":
        _check_rails(networked)
        _check_reach(networked, cloud)
    for group in groups:
        _complete(group)


def _load(stack: Stack, processes: Sequence[Process]) -> NcclError | None:
    def info(messages: Iterable[log.Message]) -> None:
        lines = log.shown(stack, messages)
        for process in processes:
            process.info(process.devices[0], lines)

    info(log.bootstrap_messages(stack))
    if not stack.interface:
        _warn(processes, "bootstrap.cc:48", "Bootstrap : no socket interface found")
        return NcclError(_INTERNAL, processes)
    info(log.plugin_messages(stack))
    if stack.plugin and not stack.provider:
        if stack.uneven_rails:
            most = max(len(stack.node.cards_near(slot)) for slot in stack.node.gpu_slots)
            message = f"Wrong number of NICs for device 0. Expected {most} but got {most - 1}"
            _warn(processes, "nccl_net_ofi_rdma_init:5412", f"NET/OFI {message}")
        _warn(
            processes,
            "nccl_net_ofi_create_plugin:352",
            "NET/OFI aws-ofi-nccl initialization failed",
        )
    if not stack.network:
        _warn(processes, "net.cc:579", f"Error: network {stack.env['NCCL_NET']} not found.")
        return NcclError(_INVALID, processes)
    info(log.network_messages(stack))
    return None


def _warn(processes: Iterable[Process], place: str, message: str) -> None:
    for process in processes:
        process.warn(place, message)


def _check_versions(processes: Sequence[Process]) -> None:
    first = processes[0].stack
    for process in processes:
        if process.stack is not first and version_code(process.stack) != version_code(first):
            _warn(
                processes,
                "init.cc:738",
                f"Mismatched NCCL version detected : rank {process.number} version "
                f"{version_code(process.stack)} rank 0 version {version_code(first)}",
            )
            raise NcclError(_INVALID, processes)


def version_code(stack: Stack) -> int:
    """NCCL's version as one number, such as 22707."""
    major, minor, patch, *_ = (*release(stack.nccl.version), 0, 0, 0)
    return major * 10000 + minor * 100 + patch


def _check_transports(processes: Sequence[Process]) -> None:
    stacks = {process.stack for process in processes}
    if len({stack.node for stack in stacks}) > 1 and (
        local := [process for process in processes if process.stack.interface == "lo"]
    ):
        message = "socketStartConnect: Connect to 127.0.0.1<41877> failed : Connection refused"
        _warn(local, "misc/socket.cc:485", message)
        raise NcclError(_REMOTE, local)
    transports = {stack: stack.transport for stack in stacks}
    if len(set(transports.values())) > 1:
        # A rank on sockets reads its peer's EFA address, fe80::..., as an address family.
        odd = [process for process in processes if transports[process.stack] != "efa"]
        _warn(
            odd,
            "misc/socket.cc:705",
            "ncclSocketInit: connecting to address  with family 33022 "
            "is neither AF_INET(2) nor AF_INET6(10)",
        )
        raise NcclError(_INTERNAL, odd)


def _check_rails(groups: Sequence[Group]) -> None:
    """The RDMA protocol joins two GPUs only if they have as many devices as each other."""
    for group in groups:
        rails: dict[int, dict[int, list[Process]]] = {}
        for process, device in group.ranks:
            node = process.node
            if node.hardware.protocol == "RDMA":
                count = len(node.cards_near(node.gpu_slots[device]))
                rails.setdefault(device, {}).setdefault(count, []).append(process)
        for device, counts in rails.items():
            if len(counts) > 1:
                few, many = min(counts), max(counts)
                message = f"NET/OFI Unexpected number of remote rails for dev {device}. Expected"
                _warn(counts[few], "prepare_recv_comm:4591", f"{message} {few} but got {many}")
                raise NcclError(_INTERNAL, counts[few])


def _check_reach(groups: Sequence[Group], cloud: Cloud) -> None:
    ids = list({node.machine.instance_id: None for group in groups for node in group.nodes})
    isolated = cloud.efa_isolated(ids) if len(ids) > 1 else set()
    cut = [
        process
        for group in groups
        for process, _ in group.ranks
        if process.node.machine.instance_id in isolated
    ]
    for process in cut:
        machine = process.node.machine
        process.warn(
            "ofi_process_cq:1039",
            f"NET/OFI Request 0x7f456c222f60 completed with error. RC: 113. Error: 15 (Unreachable "
            f"remote (never received a response) My EFA addr: fi_addr_efa://[fe80::{machine.index:x}"
            f":1]:0:142160333 My host id: {machine.instance_id} Peer EFA addr: "
            "fi_addr_efa://[fe80::2]:0:825957744 Peer host id: N/A). Completed length: 0",
        )
    if cut:
        raise NcclError(_REMOTE, cut)


def _connect(group: Group) -> None:
    size = len(group.ranks)
    routes = {stack: _routes(stack, group) for stack in group.gpus}
    for rank, (process, device) in enumerate(group.ranks):
        local, remote = routes[process.stack]
        if size == 1 or not (local or remote):
            continue
        me = f"{rank}[{device}]"
        lines = []
        if local:
            after = (rank + 1) % size
            hop = f"{me} -> {after}[{group.ranks[after][1]}] via {local}"
            lines += [f"Channel {channel:02}/0 : {hop}" for channel in range(_CHANNELS)]
        if remote:
            # Each GPU leaves the node through its own devices, to the same GPU of the next.
            step = 1 if len(group.nodes) == 1 else len(group.gpus[process.stack])
            before, after = (rank - step) % size, (rank + step) % size
            via = remote.format(group.rail(process.stack, device))
            for hop in (
                f"{before}[{group.ranks[before][1]}] -> {me} [receive]",
                f"{me} -> {after}[{group.ranks[after][1]}] [send]",
            ):
                lines += [f"Channel {channel:02}/0 : {hop} {via}" for channel in range(_CHANNELS)]
        process.info(device, lines)


def _routes(stack: Stack, group: Group) -> tuple[str, str]:
    """How its channels are logged within the node and over the network, if they are logged."""
    local = remote = ""
    if group.multi_node_nvlink and log.shown(stack, [("INIT", "-")]):
        local = "P2P/MNNVL"
    elif len(group.gpus[stack]) > 1 and not stack.loops_back and log.shown(stack, [("INIT", "-")]):
        direct = stack.node.hardware.nvlinks and stack.env.get("NCCL_P2P_DISABLE") != "1"
        peer = "P2P/CUMEM" if stack.nccl_from(2, 19) else "P2P/IPC"
        local = peer if direct else "SHM/direct/direct"
    if group.networked and log.shown(stack, [("INIT|NET", "-")]):
        own = len(stack.node.efa_cards) >= len(stack.node.gpu_slots) and stack.transport == "efa"
        remote = f"via NET/{stack.network}/{'{}' if own else '0'}{'/GDRDMA' * stack.gpudirect}"
    return local, remote


def _complete(group: Group) -> None:
    size = len(group.ranks)
    identity = hash((group.ranks[0][0].pid, group.ranks[0][0].node.address)) % (1 << 64)
    steps = {stack: _last_steps(stack, group) for stack in group.gpus}
    for rank, (process, device) in enumerate(group.ranks):
        if not (lines := steps[process.stack]):
            continue
        node = process.node
        call = "ncclCommInitRank " if process.stack.nccl_from(2, 21) else ""
        bus = node.hardware.gpu_bus(node.gpu_slots[device])
        done = (
            f"{call}comm 0x55b4{process.pid:06x}{device:x}0 rank {rank} nranks {size} cudaDev "
            f"{device} nvmlDev {device} busId {bus:x}000 commId {identity:#x} - Init COMPLETE"
        )
        process.info(device, (*lines, done))


def _last_steps(stack: Stack, group: Group) -> list[str]:
    rings = "Connected all rings"
    if stack.nccl_from(2, 24):
        rings += f", use ring PXN 0 GDR {int(stack.gpudirect or not group.networked)}"
    lines = (
        rings,
        "Connected all trees",
        "threadThresholds 8/8/64 | 128/8/64 | 512 | 512",
        f"{_CHANNELS} coll channels, 0 nvls channels, 2 p2p channels, 2 p2p channels per peer",
    )
    return log.shown(stack, [("INIT", line) for line in lines])
