"""Decides which transport each host used, from what its processes said."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from efalaunch.diagnosis.citation import Citation
from efalaunch.diagnosis.facts import PLUGIN_NETWORKS
from efalaunch.diagnosis.observations import UNNAMED, Host, Observations, Process
from efalaunch.model.findings import Transport

#: Whether a host's job spans nodes. "maybe" is a job small enough for one, seen only in part.
Span = Literal["one node", "maybe", "many nodes"]

_MOST_GPUS_A_NODE = 8
_VERBS_NETWORKS = ("IB", "gIB", "UCX", "SPCX", "NCCL RDMA Plugin")


@dataclass(frozen=True)
class HostEvidence:
    """What the logs show of one host. Sets are over all of its processes."""

    transport: Transport = "unknown"
    #: Lower case and without layers: `efa;ofi_rxr` is `efa`.
    providers: frozenset[str] = frozenset()
    #: As NCCL names them: `Libfabric`, `AWS Libfabric`, `Socket`, `IB`.
    networks: frozenset[str] = frozenset()
    nic_counts: frozenset[int] = frozenset()
    #: Lines for channels over the network, and those of them that use GPUDirect RDMA.
    net_channels: int = 0
    gdr_channels: int = 0
    #: Distinct process ids: all, those with Init COMPLETE, and those that themselves selected
    #: efa, did not then fail, and use no network but the plugin's.
    processes: int = 0
    completed: int = 0
    efa_processes: int = 0
    nccl_version: str | None = None
    plugin_version: str | None = None
    libfabric_version: str | None = None
    #: The instances that its EFA errors name as the peer.
    peer_instance_ids: tuple[str, ...] = ()
    #: The first line of each kind that proves EFA.
    proof: tuple[str, ...] = ()
    #: The numbers of the network devices that its channels use.
    net_devices: frozenset[int] = frozenset()

    def to_json(self) -> dict[str, Any]:
        """The published form."""
        return {
            key: sorted(value) if isinstance(value, frozenset) else value
            for key, value in vars(self).items()
        }


def combined(transports: Iterable[Transport]) -> Transport:
    """One word for several transports. No evidence either way changes nothing."""
    known = set(transports) - {"unknown"}
    return "mixed" if len(known) > 1 else next(iter(known), "unknown")


def evidence_of(host: Host, seen: Observations, bare_proof: bool = False) -> HostEvidence:
    """Sum up one host. With `bare_proof`, its proof comes without file and line."""
    everyone = host.processes.values()
    named = [process for pid, process in host.processes.items() if pid]
    transport = _transport(host, seen)
    lines = (line.text if bare_proof else str(line) for line in _proof(host))
    return HostEvidence(
        transport=transport,
        providers=frozenset(name for process in everyone for name in process.providers),
        networks=frozenset(name for process in everyone for name in process.networks),
        nic_counts=frozenset(map(int, host.said("nics"))),
        net_channels=sum(process.net_channels for process in everyone),
        gdr_channels=sum(process.gdr_channels for process in everyone),
        processes=len(named),
        completed=sum(process.completed for process in named),
        efa_processes=sum(map(_proves_efa, named)),
        nccl_version=next(iter(host.said("nccl")), None),
        plugin_version=next(iter(host.said("plugin")), None),
        libfabric_version=next(iter(host.said("libfabric")), None),
        peer_instance_ids=tuple(host.said("peer")),
        proof=tuple(dict.fromkeys(lines)) if transport == "efa" else (),
        net_devices=frozenset(host.net_devices),
    )


def _proof(host: Host) -> list[Citation]:
    return [
        *host.said("plugin").values(),
        *(line for name, line in host.said("provider").items() if name == "efa"),
        *[line for name, line in host.said("network").items() if name in PLUGIN_NETWORKS][:1],
        *host.said("gdr channel").values(),
        *host.said("completed").values(),
    ]


def span_of(host: Host, hosts_on_a_network: int, listed_hosts: int) -> Span:
    """Whether this host's traffic leaves it. With no evidence at all, assume that it does.

    `listed_hosts` is the most hosts in any list of ranks that nccl-tests printed.
    """
    if host.nodes:
        return "one node" if host.nodes == 1 else "many nodes"
    if any(process.net_channels for process in host.processes.values()):
        return "many nodes"
    if listed_hosts > 1:
        return "many nodes"
    ranks = host.ranks
    if 0 < ranks <= max(host.top_device + 1, len(host.processes.keys() - {""})):
        return "one node"
    if hosts_on_a_network > 1:
        return "many nodes"
    if listed_hosts or set(host.said("interface")) == {"lo"}:
        return "one node"
    return "maybe" if 0 < ranks <= _MOST_GPUS_A_NODE else "many nodes"


def _proves_efa(process: Process) -> bool:
    return (
        process.providers == ("efa",)
        and not process.failed
        and bool(process.networks)
        and set(process.networks) <= set(PLUGIN_NETWORKS)
    )


def _transport(host: Host, seen: Observations) -> Transport:
    # Launchers drop repeated lines and PyTorch quotes errors without their prefix, so a failure
    # that cannot be placed casts doubt on every provider line that no network line backs up.
    unplaced = seen.hosts[UNNAMED].processes.get("") if UNNAMED in seen.hosts else None
    doubted = any(p and p.failed and not p.providers for p in (unplaced, *host.processes.values()))
    used: set[Transport] = set()
    foreign = False
    for process in host.processes.values():
        for network in process.networks:
            transport = _network_transport(network, process)
            foreign |= transport == "unknown" and network not in PLUGIN_NETWORKS
            used.add(transport)
        if not (process.networks or process.failed or doubted):
            used.add(_provider_transport(process.providers))
    transport = combined(used)
    if foreign and transport == "efa":
        return "mixed"
    if transport != "unknown" or host.said("network") or host.said("provider"):
        return transport
    # NCCL 2.4 and 2.5 never name the network: it is the first that has a device.
    if host.said("ib device"):
        return "ib"
    no_other = (host.said("no plugin") or host.said("plugin failed")) and host.said("no ib")
    return "socket" if no_other and host.said("socket ready") else "unknown"


def _network_transport(network: str, process: Process) -> Transport:
    if network == "Socket":
        return "socket"
    if network not in PLUGIN_NETWORKS:
        return "ib" if network.startswith(_VERBS_NETWORKS) else "unknown"
    if process.failed:
        return "unknown"
    if providers := process.providers or tuple(process.host.said("provider")):
        return _provider_transport(providers)
    return "efa" if process.host.said("efa address") else "unknown"


def _provider_transport(providers: Iterable[str]) -> Transport:
    return combined("efa" if name == "efa" else "libfabric-other" for name in providers)
