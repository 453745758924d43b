"""Reads the lines that state a fact, such as a provider or a version, rather than a fault."""

import re
from collections.abc import Callable
from typing import NamedTuple

from efalaunch.diagnosis.channels import CHANNEL_KEY
from efalaunch.diagnosis.observations import (
    MAX_PROCESSES,
    MAX_VALUES,
    UNNAMED,
    Observations,
    Process,
    Setting,
)
from efalaunch.diagnosis.origin import task_in_prefix
from efalaunch.diagnosis.scanner import Message

#: Lines that every process logs, often many times; see Scanner.
PROCESS_KEYS = (
    CHANNEL_KEY, "Using network ", " nNodes ", "Init START", "Init COMPLETE", "threadThresholds",
)  # fmt: skip
HOST_KEYS = (
    "NCCL version ", " aws-ofi-nccl ", "Using Libfabric version ", "Bootstrap : Using",
    "Bootstrap: Using", " set by environment to ",
)  # fmt: skip
#: For the scanner: an assignment, as printed by `env`, `set -x` or an mpirun command line.
ASSIGNMENT_PATTERN = r"(?:NCCL|FI_EFA|RDMAV)_[A-Z0-9_]+="
PLUGIN_NETWORKS = ("AWS Libfabric", "Libfabric", "OFI")

_KNOWN_NETWORKS = (*PLUGIN_NETWORKS, "Socket", "NCCL RDMA Plugin")
# Known names come first, so that they are read even when the next line ran into them.
_NETWORK = rf"({'|'.join(_KNOWN_NETWORKS)}|[A-Za-z]\w{{0,39}})"
_VERSION = r"(\d{1,3}\.\d{1,3}\.\d{1,3})"
_ASSIGNMENT = re.compile(r"(?<![\w$])((?:TORCH_)?(?:NCCL|FI|RDMAV)_[A-Z0-9_]{1,60})=(\S{0,200})")
_SHELL_CONTEXT = re.compile(r"(?:^|[:\]+)]|\bexport|\benv|\bENV| -[xe]|=\S*) *$")
_MAX_VALUES_A_PROCESS = 8
_MAX_TASKS_A_HOST = 16

Handler = Callable[[Observations, Message, re.Match[str]], None]


class Fact(NamedTuple):
    """A literal to search for, the pattern that reads the line, and what to do with it."""

    key: str
    pattern: str
    handler: Handler


def _with(values: tuple[str, ...], value: str) -> tuple[str, ...]:
    if value in values or len(values) >= _MAX_VALUES_A_PROCESS:
        return values
    return (*values, value)


def _note(kind: str) -> Handler:
    def handler(seen: Observations, message: Message, match: re.Match[str]) -> None:
        seen.process(message).host.note(kind, ".".join(match.groups()), message)

    return handler


def _use_network(process: Process, name: str, message: Message) -> None:
    if name in process.networks:
        return
    # A name that was cut short proves nothing.
    if name in _KNOWN_NETWORKS or not any(known.startswith(name) for known in _KNOWN_NETWORKS):
        process.networks = _with(process.networks, name)
        process.host.note("network", name, message)


def _network(seen: Observations, message: Message, match: re.Match[str]) -> None:
    _use_network(seen.process(message), match[1], message)


def _channel(seen: Observations, message: Message, match: re.Match[str]) -> None:
    process = seen.process(message)
    _use_network(process, match[1], message)
    process.net_channels += 1
    process.gdr_channels += bool(match[3])
    process.host.note("gdr channel" if match[3] else "plain channel", "", message)
    if match[2]:
        process.host.net_devices.add(int(match[2]))


def _provider(seen: Observations, message: Message, match: re.Match[str]) -> None:
    name = match[1].lower()
    if name in ("e", "ef"):
        return
    process = seen.process(message)
    process.providers = _with(process.providers, name)
    process.failed = False
    process.host.note("provider", name, message)
    if match[2]:
        process.host.note("nics", match[2], message)


def _plugin_failed(seen: Observations, message: Message, _: re.Match[str]) -> None:
    process = seen.process(message)
    process.failed = True
    process.host.note("plugin failed", "", message)


def _communicator(seen: Observations, message: Message, match: re.Match[str]) -> None:
    process = seen.process(message)
    host, rank, ranks = process.host, int(match[1]), int(match[2])
    host.ranks = max(host.ranks, ranks)
    if match[3]:
        host.nodes = max(host.nodes, int(match[3]))
    if message.device and 0 < int(message.device) < 16:
        host.top_device = max(host.top_device, int(message.device))
    task = None if message.glued else task_in_prefix(message.text)
    if task is not None and len(seen.label_hosts) < MAX_PROCESSES:
        same = seen.label_hosts.get(task, host.name) == host.name
        seen.label_hosts[task] = host.name if same else UNNAMED
    if ranks > seen.world_size:
        seen.world_size, seen.rank_hosts, seen.process_ranks = ranks, {}, {}
    if ranks == seen.world_size and len(seen.rank_hosts) < MAX_PROCESSES:
        first = seen.rank_hosts.setdefault(rank, host.name)
        if first != host.name:
            seen.rank_hosts[rank] = UNNAMED
        if message.pid and len(seen.process_ranks) < MAX_PROCESSES:
            seen.process_ranks.setdefault((host.name, int(message.pid)), rank)


def _size(seen: Observations, _: Message, match: re.Match[str]) -> None:
    seen.stated_size = max(seen.stated_size, int(match[1]))


def _torchrun_rank(seen: Observations, message: Message, match: re.Match[str]) -> None:
    """A rank in torchrun's list of failures, and with it the lower ranks of its node."""
    if host := re.search(r"host +: ([A-Za-z0-9][\w.-]{0,99}\w)", message.preceding(1)):
        for rank in range(max(0, int(match[1]) - int(match[2])), int(match[1]) + 1):
            seen.place_rank(rank, host[1])


def _tasks(seen: Observations, _: Message, match: re.Match[str]) -> None:
    for first, last in re.findall(r"(\d{1,6})(?:-(\d{1,6}))?", match[2]):
        for task in range(int(first), int(last or first) + 1)[:_MAX_TASKS_A_HOST]:
            if len(seen.task_hosts) < MAX_PROCESSES:
                seen.task_hosts[task] = match[1]


def _completed(seen: Observations, message: Message, _: re.Match[str]) -> None:
    process = seen.process(message)
    if not process.completed:
        process.completed = True
        seen.last_init = seen.order_of(message)
        process.host.note("completed", "", message)


def _interface(seen: Observations, message: Message, match: re.Match[str]) -> None:
    host = seen.process(message).host
    host.note("interface", match[1], message)
    if match[2] and host.name and len(seen.aliases) < MAX_PROCESSES:
        # Hosts that share an address, such as Docker's bridge, are not the same host.
        known = seen.aliases.setdefault(match[2], host.name)
        seen.aliases[match[2]] = known if known == host.name else match[2]


def _finished(seen: Observations, message: Message, _: re.Match[str]) -> None:
    seen.finished_at = seen.order_of(message)


def _harness(seen: Observations, message: Message, match: re.Match[str]) -> None:
    seen.run_closed = match[1] == "stop"


def _device(seen: Observations, message: Message, _: re.Match[str]) -> None:
    if message.device and 0 < int(message.device) < 16:
        host = seen.process(message).host
        host.top_device = max(host.top_device, int(message.device))


def _dotted(code: int) -> str:
    return f"{code // 10000}.{code // 100 % 100}.{code % 100}"


def _runtime_version(seen: Observations, message: Message, match: re.Match[str]) -> None:
    """NCCL's own line ends in "+cuda". PyTorch's errors give the version it was built with."""
    version = match[1]
    major, minor, patch = map(int, version.split("."))
    if major >= 20:  # PyTorch 1.10 prints 2.10.3 as 21.0.3.
        version = _dotted(major * 1000 + minor * 100 + patch)
    seen.process(message).host.note("nccl" if match[2] else "nccl quoted", version, message)


def _version_code(seen: Observations, message: Message, match: re.Match[str]) -> None:
    seen.process(message).host.note("nccl linked", _dotted(int(match[1])), message)


def _instance(seen: Observations, message: Message, match: re.Match[str]) -> None:
    host = seen.process(message).host
    if match[1] == "My":
        if host.name and len(seen.instances) < MAX_PROCESSES:
            seen.instances[match[2]] = host.name
    elif match[2] in seen.peers or len(seen.peers) < MAX_VALUES:
        seen.peers[match[2]] += 1
        host.note("peer", match[2], message)


def _remember(seen: Observations, message: Message, name: str, value: str, seen_in: str) -> None:
    key = (name, value, seen_in)
    seen.info_on |= (name, value.upper()) == ("NCCL_DEBUG", "INFO") and seen_in != "prose"
    if key not in seen.settings:
        if len(seen.settings) >= MAX_VALUES:
            return
        seen.settings[key] = Setting(name, value, message.cite(name), seen_in)
    seen.settings[key].hosts.add(seen.process(message).host.name)


def _setting(seen: Observations, message: Message, match: re.Match[str]) -> None:
    _remember(seen, message, match[1], match[2].removesuffix("."), "nccl")


def read_assignments(seen: Observations, message: Message) -> None:
    """Variables that a job script printed. Advice in an error message is not an assignment."""
    if message.pid:
        return
    for match in _ASSIGNMENT.finditer(message.text):
        before = message.text[max(0, match.start() - 80) : match.start()]
        assigned = _SHELL_CONTEXT.search(before) and not message.text.lstrip().startswith("#")
        seen_in = "shell" if assigned else "prose"
        _remember(seen, message, match[1], match[2].strip("\"',;"), seen_in)


_PROVIDER = (
    r"Selected [Pp]rovider is (efa|tcp|sockets|[A-Za-z]\w{0,29})"
    r"(?:[^(]{0,120}\(found (\d{1,4}) nics)?"
)
_CHANNEL = rf" via NET/{_NETWORK}(?:/|(?<=/Socket))(?:(\d{{1,3}})[\d()]*(/GDRDMA)?)?"
_INTERFACE = r"Using (?:\[0\])?([\w.@-]{1,20}):(\d+\.\d+\.\d+\.\d+)?"
#: What torchrun, Megatron, Lightning, Transformers and torchtitan print when training is over.
_FINISHED_KEYS = (
    "worker group successfully finished", "[after training is done]", "`Trainer.fit` stopped: ",
    "'train_runtime': ", "Training completed",
)  # fmt: skip
#: How Lightning, Megatron, DeepSpeed's launcher, torchrun and PyTorch give the size of the job.
_SIZES = {
    "processes registered. ": r"Starting with (\d{1,6}) processes",
    "using world size: ": r"using world size: (\d{1,6})\b",
    "dist_world_size=": r"dist_world_size=(\d{1,6})\b",
    "global_world_sizes=[": r"global_world_sizes=\[(\d{1,6})\b",
    "initialization options: ": r"size: (\d{1,6}), global rank: ",
}
_HOST = r"(?<![\w.-])([A-Za-z0-9][\w.-]{0,99})"
_RANKS = r"rank (\d{1,7}) nranks (\d{1,7}) cudaDev()"
_VERSION_TUPLE = r"NCCL version(?: is)?:? +\((\d{1,3}), (\d{1,3}), (\d{1,3})\)"
_PLUGIN_FAILURE_KEYS = (
    "aws-ofi-nccl initialization failed",
    "NET/OFI Initializing plugin failed",
    "NET/OFI Unable to find a protocol that worked",
    "NET/OFI GDR disabled on GDR-supported",
    "Failed to initialize NET plugin Libfabric",
    "Failed to initialize NET plugin AWS Libfabric",
)

FACTS = (
    Fact(CHANNEL_KEY, _CHANNEL, _channel),
    Fact("Using network ", rf"(?:INFO +|^ *)Using network (?!plugin){_NETWORK}", _network),
    Fact("ternal Network ", rf"Using (?:in|ex)ternal Network {_NETWORK}", _network),
    Fact("Selected Provider is ", _PROVIDER, _provider),
    Fact("Selected provider is ", _PROVIDER, _provider),
    *(Fact(key, "", _plugin_failed) for key in _PLUGIN_FAILURE_KEYS),
    Fact("fi_addr_efa://", "", _note("efa address")),
    Fact("NET/IB : Using", r"NET/IB : Using \[0\](?!rdmap|efa)", _note("ib device")),
    Fact("NET/IB : No device found", "", _note("no ib")),
    Fact("Failed to open libibverbs", "", _note("no ib")),
    Fact(" set by environment to ", "NCCL_IB_DISABLE set by environment to 1", _note("no ib")),
    Fact("NET/Socket : Using", "", _note("socket ready")),
    Fact("No plugin found", r"NET/Plugin ?: .*No plugin found", _note("no plugin")),
    Fact("Init START", _RANKS, _communicator),
    Fact("Init COMPLETE", _RANKS, _communicator),
    Fact(" nNodes ", r"rank (\d{1,7}) nRanks (\d{1,7}) nNodes (\d{1,7}) ", _communicator),
    Fact("Init COMPLETE", r"nranks \d.*Init COMPLETE", _completed),
    *(Fact(key, pattern, _size) for key, pattern in _SIZES.items()),
    Fact(" (local_rank: ", r"rank +: (\d{1,6}) \(local_rank: (\d\d?)\)", _torchrun_rank),
    Fact("srun: error: ", rf"error: {_HOST}: tasks? ([\d,-]{{1,60}}): ", _tasks),
    Fact(" died from signal ", rf"{_HOST}: rank (\d{{1,6}}) died", _tasks),
    Fact("threadThresholds", "", _device),
    Fact("NCCL version ", rf"NCCL version {_VERSION}(\+)?", _runtime_version),
    *(
        Fact(key, _VERSION_TUPLE, _note("nccl quoted"))
        for key in ("NCCL version ", "NCCL version:")
    ),
    Fact("is using nccl==", rf"nccl=={_VERSION}", _note("nccl linked")),
    Fact("nccl-library=", r"nccl-library=(\d{5,6})\b", _version_code),
    Fact(" aws-ofi-nccl ", rf"(?:Using|Initializing) aws-ofi-nccl v?{_VERSION}", _note("plugin")),
    Fact("Using Libfabric version ", r"Libfabric version (\d{1,3}\.\d{1,3})", _note("libfabric")),
    Fact("NET/OFI Running on ", r"Running on (\S{1,40}) platform", _note("platform")),
    Fact("Setting NCCL_PROTO", "", _note("plugin set protocol")),
    Fact("Adding NCCL_PROTO", "", _note("plugin set protocol")),
    Fact("force simple protocol", "", _note("plugin set protocol")),
    Fact("Bootstrap : Using", _INTERFACE, _interface),
    Fact("Bootstrap: Using", _INTERFACE, _interface),
    *(Fact(key, "", _finished) for key in _FINISHED_KEYS),
    Fact('"key": "run_st', r'MLLOG .*"key": "run_(start|stop)"', _harness),
    Fact("My host id: i-", r"(My) host id: (i-[0-9a-f]{17})", _instance),
    Fact("Peer host id: i-", r"(Peer) host id: (i-[0-9a-f]{17})", _instance),
    Fact(
        " set by environment to ", r"\b([A-Z]\w{3,60}) set by environment to (\S{1,200})", _setting
    ),
)
