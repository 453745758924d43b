"""The primary IP interface, over which MPI and NCCL's bootstrap talk."""

import re
from collections.abc import Iterator, Sequence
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
_METRIC = re.compile(r"\bmetric ([0-9]{1,10})")
VIRTUAL = ("lo", "docker", "veth", "br-", "virbr", "cni")


class Network(NamedTuple):
    """The primary interface and its address, and the name of every interface that has one."""

    interface: str
    address: str
    names: tuple[str, ...]


def _default_routes(lines: Sequence[str]) -> dict[str, tuple[bool, int]]:
    """For each interface, whether its best default route's link is down, and that route's metric.

    A multipath route gives its metric first, and then an interface for each next hop.
    """
    routes: dict[str, tuple[bool, int]] = {}
    for line in (line for line in lines if line.startswith("default ")):
        metric = int(found[1]) if (found := _METRIC.search(line)) else 0
        for hop in line.split("nexthop"):
            if device := re.search(r"\bdev (\S+)", hop):
                rank = ("linkdown" in hop.split(), metric)
                routes[device[1]] = min(rank, routes.get(device[1], rank))
    return routes


def _parse(output: Output) -> Network:
    lines = output.succeeded()
    addresses: dict[str, str] = {}
    # ip lists an interface's link-scoped addresses, which no peer can use, before its global ones.
    for line in sorted(lines, key=lambda line: " scope link " in line):
        if found := _ADDRESS.match(line):
            addresses.setdefault(found[1], str(IPv4Address(found[2])))
    if not addresses:
        raise output.unreadable(lines[-1]) if lines[1:] else UnknownError("ip listed no address")
    routes = _default_routes(lines)
    dialled = lines[0].split()[3:4]
    order = {name: place for place, name in enumerate(routes)}

    # Every interface of a P5 may have a default route. The primary one has the lowest metric, and
    # of equal routes the kernel uses the first.
    def rank(name: str) -> tuple[tuple[bool, float], bool, bool, int]:
        route = routes.get(name, (True, float("inf")))
        return route, name.startswith(VIRTUAL), addresses[name] not in dialled, order.get(name, 0)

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
