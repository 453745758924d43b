"""What the simulated account and the simulated nodes know of each other."""

import socket
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class Machine:
    """An instance, as its hardware and its first boot see it."""

    instance_id: str
    #: Launch order in the account, from 0.
    index: int
    #: Its entry in DescribeInstanceTypes.
    type_info: Mapping[str, Any]
    #: Decides the login user and the software's layout and versions.
    image_name: str
    #: One for each interface that has an IP, the primary first. All are loopback addresses.
    addresses: tuple[str, ...]
    efa_interfaces: int
    #: The key pair's public half, in OpenSSH form.
    public_key: str | None
    user_data: bytes
    #: Node faults, by kind.
    faults: frozenset[str]
    #: Launch indexes of the machines to which its path is slow.
    bad_paths: frozenset[int]


class Cloud(Protocol):
    """The account, as the nodes need it. Any thread may call it."""

    def admits_ssh(self, source_address: str, instance_id: str) -> bool:
        """Whether security groups let SSH in from this address, which may be another node's."""

    def efa_isolated(self, instance_ids: list[str]) -> set[str]:
        """Those that security groups or zones keep from exchanging EFA traffic with the rest."""

    def has_internet(self, instance_id: str) -> bool:
        """Whether it has a route out."""

    def powered_off(self, instance_id: str) -> None:
        """The machine shut itself down; the account stops or terminates it."""


class Machines(Protocol):
    """The nodes, as the account needs them. Any thread may call it."""

    #: The port that stands for 22 on every node.
    port: int
    ssh_commands: int

    def boot(self, machine: Machine) -> None:
        """Start a machine, or start a stopped one again. Returns at once."""

    def halt(self, instance_id: str) -> None:
        """Cut its power: its processes end and its connections drop. Safe to repeat."""

    def reboot(self, instance_id: str) -> None:
        """Restart it, keeping its disk."""

    def set_faults(
        self, instance_id: str, faults: frozenset[str], bad_paths: frozenset[int]
    ) -> None:
        """Change the faults of a machine that has booted. They show before this returns."""

    def set_public_address(self, address: str, instance_id: str | None) -> None:
        """Point a loopback address at a machine, or at nothing."""

    def console_output(self, instance_id: str) -> str:
        """What it has printed on its serial console so far."""

    def open_ssh(self, instance_id: str) -> socket.socket:
        """A stream to its sshd that passes no security group. OSError if it does not answer."""

    def close(self) -> None:
        """Halt everything."""
