"""NCCL's debug log: its lines by version, its filters, and where it goes."""

import os
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from efalaunch.sim.node.images import release
from efalaunch.sim.node.nccl.stack import Stack
from efalaunch.sim.node.node import Node
from efalaunch.sim.node.tree import write_file

#: A message, after the subsystems under which it is logged.
Message = tuple[str, str]

#: Variables that NCCL reports as text; it reports the numeric ones with a full stop.
_TEXT_SETTINGS = ("NCCL_SOCKET_IFNAME", "NCCL_ALGO", "NCCL_PROTO", "NCCL_TOPO_FILE", "NCCL_NET")
_UNREPORTED = ("NCCL_DEBUG", "NCCL_TESTS_", "NCCL_NET_PLUGIN", "NCCL_ASYNC_")


@dataclass(eq=False)
class Process:
    """One process of a job, and what it has printed and logged."""

    stack: Stack
    pid: int
    #: Its rank in MPI.
    number: int
    devices: range
    stdout: list[str] = field(default_factory=list)
    stderr: list[str] = field(default_factory=list)
    _log: list[str] = field(default_factory=list)
    _log_mode: int = os.O_TRUNC

    @property
    def node(self) -> Node:
        """Where it runs."""
        return self.stack.node

    def info(self, device: int, messages: Iterable[str]) -> None:
        """Log messages that have passed `shown`."""
        start = f"{self.node.hostname}:{self.pid}:{self.pid + 97} [{device}] NCCL INFO "
        self._log += [f"{start}{message}\n" for message in messages]

    def warn(self, place: str, message: str) -> None:
        """Log a warning."""
        if _level(self.stack) in ("WARN", "INFO", "TRACE"):
            stamp = time.strftime("[%Y-%m-%d %H:%M:%S] ") if self.stack.nccl_from(2, 26) else ""
            thread = f"{self.node.hostname}:{self.pid}:{self.pid + 97} [{self.devices[0]}]"
            self._log.append(f"\n{stamp}{thread} {place} NCCL WARN {message}\n")

    def flush_log(self) -> None:
        """Write the log to NCCL_DEBUG_FILE, or to standard output if that cannot be opened."""
        text = "".join(self._log)
        self._log.clear()
        path = self.stack.env.get("NCCL_DEBUG_FILE", "")
        path = path.replace("%h", self.node.hostname).replace("%p", str(self.pid))
        if path and _level(self.stack) in ("WARN", "INFO", "TRACE"):
            root = f"{self.node.root}/"
            # An absolute path names a place on the node, never on the real machine.
            if not path.startswith(root):
                path = root + path if path.startswith("/") else f"{self.node.home}/{path}"
            try:
                if text or self._log_mode == os.O_TRUNC:
                    write_file(path, "" if self.node.processes.disk_full else text, self._log_mode)
                self._log_mode = os.O_APPEND
                return
            except OSError:
                pass
        self.stdout.append(text)


def _level(stack: Stack) -> str:
    return stack.env.get("NCCL_DEBUG", "").upper()


def shown(stack: Stack, messages: Iterable[Message]) -> list[str]:
    """The messages that NCCL_DEBUG and NCCL_DEBUG_SUBSYS let through."""
    if _level(stack) not in ("INFO", "TRACE"):
        return []
    setting = stack.env.get("NCCL_DEBUG_SUBSYS", "INIT,ENV").upper()
    chosen = set(setting.removeprefix("^").split(","))
    if setting.startswith("^"):
        chosen = {"INIT", "NET", "ENV", "GRAPH"} - chosen
    passes = {
        kind: "ALL" in chosen or kind == "ALL" or not chosen.isdisjoint(kind.split("|"))
        for kind in ("ALL", "INIT", "NET", "ENV", "GRAPH", "INIT|NET", "ENV|NET")
    }
    return [text for kind, text in messages if passes[kind]]


def version_line(stack: Stack) -> str:
    """What the first rank prints at any debug level."""
    return f"NCCL version {stack.nccl.version}\n" if _level(stack) else ""


def bootstrap_messages(stack: Stack) -> list[Message]:
    """From NCCL's start until it looks for a plugin."""
    messages = [("INIT", f"cudaDriverVersion {_cuda_code(stack.node.image.driver_cuda)}")]
    for name, value in stack.env.items():
        if name.startswith("NCCL_") and not name.startswith(_UNREPORTED):
            stop = "" if name in _TEXT_SETTINGS else "."
            messages.append(("ENV", f"{name} set by environment to {value}{stop}"))
    if stack.interface:
        colon = ":" if stack.nccl_from(2, 24) else " :"
        messages.append(("INIT", f"Bootstrap{colon} Using {_endpoint(stack)}"))
    if stack.nccl_from(2, 22):
        messages.append(("ALL", f"NCCL version {stack.nccl.version}"))
    return messages


def _cuda_code(version: str) -> int:
    major, minor = release(version)
    return major * 1000 + minor * 10


def _endpoint(stack: Stack) -> str:
    return f"{stack.interface}:{stack.node.interfaces.get(str(stack.interface), '127.0.0.1')}<0>"


def plugin_messages(stack: Stack) -> list[Message]:
    """Loading the plugin, and its search for a provider."""
    choice = stack.env.get("NCCL_NET_PLUGIN")
    chosen = []
    if choice and stack.nccl_from(2, 28):
        chosen.append(("ENV|NET", f"NCCL_NET_PLUGIN set by environment to {choice}"))
    if not (stack.plugin and stack.libfabric):
        return [*chosen, *(("INIT|NET", text) for text in _no_plugin(stack))]
    hardware = stack.node.hardware
    verb = "Initializing" if stack.plugin_from(1, 7, 1) else "Using"
    ofi = [f"{verb} aws-ofi-nccl {stack.plugin.version}"]
    if stack.plugin_from(1, 9):
        api = ".".join(stack.libfabric.version.split(".")[:2])
        ofi.append(f"Using Libfabric version {api}")
    if stack.plugin_from(1, 18):
        driver = _cuda_code(stack.node.image.driver_cuda)
        ofi.append(f"Using CUDA driver version {driver} with runtime {driver}")
        ofi.append("Plugin selected platform: AWS")
    ofi.append("Configuring AWS-specific options")
    if "FI_PROVIDER" not in stack.env:
        ofi.append("Setting provider_filter to efa")
    if hardware.instance_type.startswith("p4d"):
        prefix = os.path.dirname(os.path.dirname(stack.plugin.path))  # noqa: PTH120
        how = "topology file"
        if not stack.plugin_from(1, 16):
            how = "Setting NCCL_TOPO_FILE environment variable to"
        ofi.append(
            f"Running on {hardware.instance_type} platform, "
            f"{how} {prefix}/share/aws-ofi-nccl/xml/p4d-24xl-topo.xml"
        )
    quick = stack.plugin_from(1, 18) and hardware.instance_type.startswith(("p5en", "p6", "g7e"))
    ofi += [f"Internode latency set at {35 if quick else 75}.0 us", *_provider(stack)]
    lines = [*_loading(stack), *(f"NET/OFI {line}" for line in ofi)]
    return [*chosen, *(("INIT|NET", text) for text in lines)]


def _loading(stack: Stack) -> list[str]:
    if stack.nccl_from(2, 28):
        interface = 12 if stack.nccl_from(2, 30) and stack.plugin_from(1, 21) else 11
        return [
            f"NET/Plugin: Loaded net plugin Libfabric (v{interface})",
            f"Successfully loaded external network plugin {stack.plugin_name}",
        ]
    lines = []
    if stack.env.get("NCCL_NET_PLUGIN"):
        lines.append(f"NET/Plugin: Plugin name set by env to {stack.plugin_name}")
    if stack.plugin_from(1, 13):
        lines.append("NET/Plugin: Loaded net plugin Libfabric (v10)")
        lines.append("NET/Plugin: Failed to find ncclCollNetPlugin_v10 symbol.")
        lines.append(f"Successfully loaded external plugin {stack.plugin_name}")
    else:
        lines.append("NET/Plugin: Failed to find ncclCollNetPlugin_v6 symbol.")
        lines.append("NET/Plugin: Failed to find ncclCollNetPlugin symbol (v4 or v5).")
    return lines


def _no_plugin(stack: Stack) -> list[str]:
    if stack.nccl_from(2, 28):
        # A short name is first tried as it stands. A missing dependency gets its own line.
        choice = stack.env.get("NCCL_NET_PLUGIN", stack.plugin_name)
        absent = [] if choice == stack.plugin_name else [choice]
        lines = []
        if stack.lacking == stack.plugin_name:
            absent.append(stack.plugin_name)
        else:
            lines.append(
                f"NET/Plugin: {stack.plugin_name}: {stack.lacking}: "
                "cannot open shared object file: No such file or directory"
            )
        return [*lines, f"NET/Plugin: Could not find: {' '.join(absent)}"] if absent else lines
    if not stack.nccl_from(2, 18):
        return [
            f"NET/Plugin : No plugin found ({stack.plugin_name}), using internal implementation"
        ]
    if stack.nccl_from(2, 22):
        return [f"NET/Plugin: Could not find: {stack.plugin_name}. Using internal network plugin."]
    return [
        f"NET/Plugin : Plugin load ({stack.plugin_name}) returned 2 : {stack.lacking}: "
        "cannot open shared object file: No such file or directory",
        "NET/Plugin : No plugin found, using internal implementation",
    ]


def _provider(stack: Stack) -> list[str]:
    node, provider = stack.node, stack.provider
    if not provider:
        return [] if stack.uneven_rails else ["No eligible providers were found"]
    protocol = node.hardware.protocol if provider == "efa" else "SENDRECV"
    count = len(node.efa_cards if provider == "efa" else node.interfaces)
    suffix = " (platform set)" if stack.plugin_from(1, 13) else ""
    lines = [f"Using transport protocol {protocol}{suffix}"]
    if not stack.plugin_from(1, 6):
        return [f"Selected Provider is {provider}"]
    if not stack.plugin_from(1, 14):
        forks = "Setting FI_EFA_FORK_SAFE environment variable to 1"
        return [forks, *lines, f"Selected Provider is {provider} (found {count} nics)"]
    fabric = "efa-direct" if protocol == "RDMA" else provider
    lines.append(f"Selected provider is {provider}, fabric is {fabric} (found {count} nics)")
    if not stack.plugin_from(1, 17):
        lines.append("Creating one domain per process")
    lines.append("Adding FI_EFA_FORK_SAFE=1 to environment")
    if stack.plugin_from(1, 18) and stack.paired_gpus:
        lines.append("Adding NCCL_NETDEVS_POLICY=max:1 to environment")
    dmabuf = stack.plugin_from(1, 21) and stack.gpudirect
    return [*lines, f"Support for DMA-BUF registrations: {str(dmabuf).lower()}"]


def network_messages(stack: Stack) -> list[Message]:
    """NCCL's choice of network."""
    lines = [f"Using network {stack.network}"]
    if stack.nccl_from(2, 27):
        name = stack.network
        lines[:0] = [f"Initialized NET plugin {name}", f"Assigned NET plugin {name} to comm"]
    if stack.network == "Socket":
        lines[:0] = ["NET/IB : No device found.", f"NET/Socket : Using [0]{_endpoint(stack)}"]
    if stack.nccl_from(2, 24):
        stop = "" if stack.nccl_from(2, 28) else "."
        lines.append(f"PROFILER/Plugin: Could not find: libnccl-profiler.so{stop}")
    if stack.nccl_from(2, 22) and not stack.plugin:
        fallback = "" if stack.nccl_from(2, 29) else ". Using internal tuner plugin."
        lines.append(f"TUNER/Plugin: Could not find: libnccl-tuner.so{fallback}")
    return [("INIT", line) for line in lines]
