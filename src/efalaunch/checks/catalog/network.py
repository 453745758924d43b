"""The primary IP interface, over which MPI and NCCL's bootstrap talk."""

import re
from collections.abc import Iterator
from ipaddress import IPv4Address
from typing import NamedTuple

from efalaunch.checks.check import Check, Subject, warning
from efalaunch.checks.readings import Output, Reading, UnknownError
from efalaunch.model.findings import Finding

_COMMAND = """
echo "ssh ${SSH_CONNECTION:-}"
ip -o -4 route show default
exec ip -o -4 addr show
"""
_ADDRESS = re.compile(r"[0-9]+: ([\w.-]{1,15})(?:@\S+)?\s+inet ([0-9.]+)", re.ASCII)
_ROUTE = re.compile(r"default .*?\bdev (\S+)(?:.* metric ([0-9]{1,10}))?")
VIRTUAL = ("lo", "docker", "veth", "br-", "virbr", "cni")


class Network(NamedTuple):
    """The primary interface and its address, and the name of every interface that has one."""

    interface: str
    address: str
    names: tuple[str, ...]


def _parse(output: Output) -> Network:
    addresses: dict[str, str] = {}
    metrics: dict[str, int] = {}
    dialled = []
    for line in output.succeeded():
        if found := _ADDRESS.match(line):
            addresses.setdefault(found[1], str(IPv4Address(found[2])))
        elif found := _ROUTE.match(line):
            metrics.setdefault(found[1], int(found[2] or 0))
        elif line.startswith("ssh "):
            dialled = line.split()[3:4]
    if not addresses:
        raise UnknownError("ip listed no IPv4 address")

    # Every interface of a P5 may have a default route. The primary one has the lowest metric.
    def rank(name: str) -> tuple[float, bool, bool]:
        metric = metrics.get(name, float("inf"))
        return metric, name.startswith(VIRTUAL), addresses[name] not in dialled

    primary = min(addresses, key=rank)
    return Network(primary, addresses[primary], tuple(addresses))


NETWORK = Reading("network", "ip", _COMMAND, _parse)


def _primary(node: Subject) -> list[str]:
    return [node.probe[NETWORK].interface]


def _judge(node: Subject) -> Iterator[Finding]:
    own, names = node.probe[NETWORK].interface, node.peers.tally(_primary)
    if len(names) > 1 and names[own] * 2 <= names.total():
        yield warning(
            "interface-names",
            "The primary interface does not have the same name on every node.",
            "Set NCCL_SOCKET_IFNAME to a prefix that fits all nodes, or leave it unset. "
            "One exact name would stop NCCL's bootstrap on the others.",
            (f"{name}: {count} of {names.total()} nodes" for name, count in names.most_common()),
        )


INTERFACE = Check(
    "the primary interface",
    (NETWORK,),
    _judge,
    {"interface-names": "Warning: its name differs between nodes."},
    decisive=False,
    needs_gpu=False,
)
