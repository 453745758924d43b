"""The ways in to a cluster's first hop: its public address, Session Manager or an endpoint."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Protocol

from efalaunch.aws.errors import DENIED, error_code
from efalaunch.aws.session import Aws
from efalaunch.aws.tunnel_ssm import SessionManager
from efalaunch.cluster.connect.address import point_address, shut_out
from efalaunch.errors import AwsError, EfalaunchError
from efalaunch.model.cluster import Cluster, Node
from efalaunch.model.options import AccessOptions
from efalaunch.ssh.carriers import Tunnel
from efalaunch.ssh.failure import ConnectError
from efalaunch.ssh.link import Carrier
from efalaunch.ssh.scope import Scope
from efalaunch.ssh.stream import Stream, program_stream


class Door(Protocol):
    """A route that reaches one node at a time."""

    def lead_to(self, node: Node) -> tuple[str, Carrier]:
        """The host to ask for, and what carries us there."""

    def barred(self) -> str | None:
        """After a silence: why no node can be reached this way, if that is so."""

    def give_up(self) -> None:
        """No node answered. Undo what trying them changed."""


@contextmanager
def _as_connect_error() -> Iterator[None]:
    try:
        yield
    except EfalaunchError as error:
        code = error_code(error)
        if code in ("TargetNotConnected", "InvalidTarget"):
            raise ConnectError(
                "silent",
                f"{error.message} A node needs the SSM agent, a role that allows Session Manager, "
                "and NAT or VPC endpoints to reach it.",
            ) from None
        # The node, or its interface, went while we were turning to it.
        gone = code.endswith(".NotFound") or code in ("IncorrectInstanceState", "InvalidInstanceID")
        passing = code not in DENIED and (gone or isinstance(error, AwsError))
        raise ConnectError("silent" if passing else "rejected", str(error)) from None


class PublicDoor:
    """The Elastic IP, moved to whichever node is wanted."""

    def __init__(self, aws: Aws, cluster: Cluster, access: AccessOptions, carrier: Carrier) -> None:
        self._aws, self._cluster, self._access = aws, cluster, access
        self._carrier = carrier
        holders = [node for node in cluster.nodes if node.public_address]
        self._first = self._holder = holders[0] if holders else None
        self._address = holders[0].public_address if holders else None

    def lead_to(self, node: Node) -> tuple[str, Carrier]:
        """Move the address there unless it is there."""
        if node != self._holder or not self._address:
            with _as_connect_error():
                self._address = point_address(self._aws, self._cluster, node)
            self._holder = node
        return self._address, self._carrier

    def barred(self) -> str | None:
        """Moving the address would not help a caller who is shut out, and would cut off others."""
        with suppress(EfalaunchError):
            if not self._access.jump and (cidr := shut_out(self._aws, self._cluster, self._access)):
                name = self._cluster.name
                return f"{name} does not admit your address, {cidr}. Run `efalaunch allow {name}`."
        return None

    def give_up(self) -> None:
        """Hand the address back."""
        if self._first:
            with suppress(ConnectError):
                self.lead_to(self._first)


class _TunnelDoor:
    def lead_to(self, node: Node) -> tuple[str, Carrier]:
        """A tunnel to its sshd."""

        def start(timeout: float) -> Stream:
            with _as_connect_error():
                return self._open(node, timeout)

        return node.address, Tunnel(start)

    def barred(self) -> None:
        """AWS itself says when a tunnel is refused."""

    def give_up(self) -> None:
        """Nothing was changed."""

    def _open(self, node: Node, timeout: float) -> Stream:
        raise NotImplementedError


class SsmDoor(_TunnelDoor):
    """One plugin process for each connection."""

    def __init__(self, aws: Aws, port: int, scope: Scope) -> None:
        self._sessions = SessionManager(aws)
        self._port = port
        self._scope = scope

    def _open(self, node: Node, timeout: float) -> Stream:
        call = self._sessions.start(node.instance_id or "", self._port)
        ending, ended = threading.Lock(), False

        def end() -> None:
            # A second caller waits, or the process would exit under the first one's call.
            nonlocal ended
            with ending:
                if not ended:
                    self._sessions.end(call.session_id)
                    ended = True
            self._scope.discard(end)

        self._scope.add(end)
        stream = program_stream(call.argv, call.environment)
        stream.on_close.append(end)
        return stream


class EiceDoor(_TunnelDoor):
    """One WebSocket for each connection."""

    def __init__(self, aws: Aws, cluster: Cluster, port: int) -> None:
        from efalaunch.aws.tunnel_eice import MAX_TUNNEL_SECONDS, ConnectEndpoint

        self._endpoint = ConnectEndpoint(aws, cluster.vpc_id, cluster.subnet_id)
        self._port = port
        # Work starts only in a tunnel's first half, so that it has the other half to finish in.
        self._serves_for = MAX_TUNNEL_SECONDS / 2

    def _open(self, node: Node, timeout: float) -> Stream:
        raw = self._endpoint.open(node.address, self._port, timeout)
        return Stream(raw, retires=time.monotonic() + self._serves_for)
