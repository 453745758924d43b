"""The ways to a host: directly, through a jump host, or through a tunnel."""

from collections.abc import Callable

from paramiko.common import OPEN_FAILED_ADMINISTRATIVELY_PROHIBITED

from efalaunch.ssh.failure import Cause, ConnectError, Patience
from efalaunch.ssh.link import BROKEN, Link
from efalaunch.ssh.peer import Peer
from efalaunch.ssh.scope import Gate
from efalaunch.ssh.stream import Stream, tcp_stream

#: Each takes an open file of the jump's sshd, which has 1,024. At 1,000 nodes that makes four
#: connections: under MaxStartups' 10, and under an Instance Connect Endpoint's 20.
HOSTS_PER_JUMP = 256

# More handshakes at once only queue for our CPU, and use up their deadlines there.
_HANDSHAKES = 48


class Direct:
    """TCP from this machine."""

    files = 1
    start_up = 0.0

    def __init__(self) -> None:
        self.gate = Gate(_HANDSHAKES, hold=2)

    def ready(self) -> None:
        """Nothing to prepare."""

    def open(self, host: str, port: int, timeout: float) -> Stream:
        """Connect."""
        return tcp_stream(host, port, timeout)


class Tunnel:
    """A stream that something else sets up for each connection, such as a ProxyCommand."""

    files = 2
    # A program has to start, and perhaps to sign in to a service.
    start_up = 12.0

    def __init__(self, start: Callable[[float], Stream], gate: Gate | None = None) -> None:
        self._start = start
        self.gate = gate or self.new_gate()

    @staticmethod
    def new_gate() -> Gate:
        """Proxies mostly log in to one bastion, whose sshd drops logins beyond ten at once."""
        return Gate(8, hold=3)

    def ready(self) -> None:
        """Nothing to prepare."""

    def open(self, host: str, port: int, timeout: float) -> Stream:
        """Start the tunnel, which knows where it leads."""
        return self._start(timeout)


class Jump:
    """Channels of one connection to another SSH server."""

    files = 0
    start_up = 0.0

    def __init__(self, name: str, connect: Callable[[Patience | None], Link]) -> None:
        self._name = name
        self._peer = Peer(connect)
        self._current: Link | None = None
        self.gate = Gate(_HANDSHAKES, hold=2)

    def ready(self) -> Link:
        """Connect to the jump, unless connected."""
        try:
            self._current = self._peer.link()
        except ConnectError as error:
            cause: Cause = "rejected" if error.refused else "lost"
            raise ConnectError(cause, f"No way through {self._name}: {error}") from None
        return self._current

    def open(self, host: str, port: int, timeout: float) -> Stream:
        """Ask the jump to connect onward."""
        link = self._current or self.ready()
        try:
            channel = link.transport.open_channel(
                "direct-tcpip", (host, port), ("127.0.0.1", 0), timeout=timeout
            )
        except BROKEN as error:
            raise self._failure(link, f"{host} port {port}", error, timeout) from None
        return Stream(channel, link.stream.retires)

    def _failure(self, link: Link, where: str, error: Exception, waited: float) -> ConnectError:
        if "Timeout" in str(error):
            link.close_if_dead(waited)
            return ConnectError("silent", f"{where} does not answer {self._name}.")
        if not link.alive:
            return ConnectError("silent", f"The connection to {self._name} dropped.")
        if getattr(error, "code", None) == OPEN_FAILED_ADMINISTRATIVELY_PROHIBITED:
            return ConnectError(
                "absent",
                f"Forwarding to {where} is forbidden on {self._name} (AllowTcpForwarding).",
            )
        return ConnectError("absent", f"Cannot connect to {where} from {self._name}.")
