"""One authenticated SSH connection."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import paramiko
from paramiko.common import cMSG_GLOBAL_REQUEST
from paramiko.packet import Packetizer

from efalaunch.ssh.failure import ConnectError, Patience
from efalaunch.ssh.identity import Identities
from efalaunch.ssh.scope import Gate, Scope
from efalaunch.ssh.stream import Stream

#: What paramiko raises when a connection breaks.
BROKEN = (paramiko.SSHException, OSError, EOFError)
#: For a host that has begun to talk: a busy machine at either end is slow, not dead.
HANDSHAKE_LIMIT = 45.0

_RSA_SIGNATURES = ("rsa-sha2-512", "rsa-sha2-256")

# paramiko logs a traceback for each failed handshake. Ours are outcomes, with their own words.
logging.getLogger("paramiko").addHandler(logging.NullHandler())
logging.getLogger("paramiko").propagate = False


class HostTrust(Protocol):
    """Decides whether a host is who it should be."""

    def key_types(self) -> Collection[str]:
        """The kinds of key that are known for it, if any. May raise ConnectError."""

    def check(self, key: paramiko.PKey) -> None:
        """Raise ConnectError unless this key will do."""

    def remember(self, key: paramiko.PKey) -> None:
        """The host with this key has let us in."""


class Carrier(Protocol):
    """A way to get a stream to a host."""

    gate: Gate
    #: How many of our open files a stream takes.
    files: int
    #: Seconds that a stream may take to carry its first byte, even to a healthy host.
    start_up: float

    def ready(self) -> object:
        """Get set, under a deadline of its own. The result changes when it had to start over."""

    def open(self, host: str, port: int, timeout: float) -> Stream:
        """A stream, or ConnectError."""


@dataclass(frozen=True)
class Endpoint:
    """An SSH server, and all that it takes to log in to it."""

    host: str
    port: int
    user: str
    identities: Identities
    trust: HostTrust
    carrier: Carrier
    #: Asked anew for every connection: a node is only booting once.
    patience: Callable[[], Patience]


class _Packetizer(Packetizer):
    def start_handshake(self, timeout: float) -> None:
        """Start no timer thread: `Link.log_in` sets an alarm for the whole exchange."""

    def set_outbound_cipher(self, *args: Any, **options: Any) -> None:
        """Pad GCM with zeros, as paramiko does its other counter modes: it saves a system call."""
        options["sdctr"] |= options["aead"]
        super().set_outbound_cipher(*args, **options)


class _AnyChannel(dict[int, bool]):
    """paramiko notes each channel for good, only to tell a late message from a stray one.

    A watch opens one for every sweep, for weeks. Here it notes none, and ignores both kinds.
    """

    def __setitem__(self, number: int, seen: bool) -> None:
        pass

    def __contains__(self, number: object) -> bool:
        return True


class _Transport(paramiko.Transport):
    def _parse_debug(self, message: paramiko.Message) -> None:
        """sshd remarks on each login. paramiko would escape that byte by byte, for a muted log."""


class Link:
    """A connection that any number of threads may open channels on."""

    def __init__(self, stream: Stream, scope: Scope) -> None:
        self.stream = stream
        self.scope = scope
        self.transport = _Transport(stream, packetizer_class=_Packetizer)  # type: ignore[arg-type]
        self.transport.banner_timeout = self.transport.auth_timeout = HANDSHAKE_LIMIT
        self.transport.channels_seen = _AnyChannel()
        stream.on_close.append(lambda: scope.discard(self.close))
        scope.add(self.close)

    @property
    def alive(self) -> bool:
        """Whether it is still connected, as far as we know."""
        return self.transport.is_active()

    @property
    def fresh(self) -> bool:
        """Whether new work should use it."""
        return self.alive and time.monotonic() < self.stream.retires

    def close(self) -> None:
        """Drop it, waking whatever waits on it."""
        self.stream.close()
        with suppress(*BROKEN):
            self.transport.close()

    def log_in(self, endpoint: Endpoint, key_types: Collection[str], timeout: float) -> None:
        """Check the host and authenticate, or close and raise ConnectError."""
        try:
            self._prefer(key_types)
            with self.scope.alarm(HANDSHAKE_LIMIT, self.close):
                self._exchange_keys(timeout)
                host_key = self.transport.get_remote_server_key()
                endpoint.trust.check(host_key)
                self._authenticate(endpoint)
            endpoint.trust.remember(host_key)
        except BaseException as error:
            self.close()
            if isinstance(error, Exception) and not isinstance(error, ConnectError):
                raise self._failure(endpoint, error) from None
            raise
        self.stream.on_quiet = self._ping

    def close_if_dead(self, quiet: float) -> None:
        """After something timed out: if all is silent, ping, and close unless that is answered."""
        heard = self.stream.heard
        if time.monotonic() - heard < quiet:
            return
        threading.Thread(target=self._ping, daemon=True).start()
        deadline = time.monotonic() + min(max(quiet, 3), 10)
        while self.alive and self.stream.heard == heard:
            if time.monotonic() > deadline:
                self.close()
            time.sleep(0.05)

    def _prefer(self, key_types: Collection[str]) -> None:
        options = self.transport.get_security_options()
        known = {*key_types, *(_RSA_SIGNATURES if "ssh-rsa" in key_types else ())}
        options.key_types = sorted(options.key_types, key=lambda name: name not in known)
        # AES-GCM needs no separate MAC, which halves paramiko's work for each packet.
        options.ciphers = sorted(options.ciphers, key=lambda name: "gcm" not in name)
        # paramiko would offer host certificates too, but cannot check who signed them.
        certificates: Sequence[str] = [f"{n}-cert-v01@openssh.com" for n in options.key_types]
        self.transport.disabled_algorithms = {"keys": certificates}

    def _event(self) -> threading.Event:
        """One that closing sets too. Without an event, paramiko polls ten times a second."""
        event = threading.Event()
        self.stream.on_close.append(event.set)
        return event

    def _exchange_keys(self, timeout: float) -> None:
        done = self._event()
        self.transport.start_client(done)
        if not done.wait(timeout) and not self.stream.answered:
            raise TimeoutError
        while self.alive and not done.wait(0.5):
            pass
        if not (self.alive and self.transport.initial_kex_done):
            raise self.transport.get_exception() or EOFError

    def _authenticate(self, endpoint: Endpoint) -> None:
        for key in endpoint.identities.keys():  # noqa: SIM118 (not a dict)
            answered = self._event()
            self.transport.auth_publickey(endpoint.user, key, answered)
            in_time = answered.wait(HANDSHAKE_LIMIT)
            refusal = self.transport.get_exception()
            if not (in_time and self.alive):
                raise refusal or EOFError
            if self.transport.is_authenticated():
                endpoint.identities.worked(key)
                return
        raise ConnectError(
            "denied",
            f"{endpoint.host} refused the login as {endpoint.user}. {endpoint.identities.advice()}",
        )

    def _failure(self, endpoint: Endpoint, error: Exception) -> ConnectError:
        where = f"{endpoint.host} port {endpoint.port}"
        if isinstance(error, paramiko.ssh_exception.IncompatiblePeer):
            return ConnectError("rejected", f"Cannot talk to the SSH server on {where}: {error}.")
        if words := self.stream.explain():
            return ConnectError("silent", f"The tunnel to {where} closed: {words}")
        if isinstance(error, TimeoutError):
            return ConnectError("silent", f"{where} does not answer.")
        return ConnectError("silent", f"{where} closed the connection before the login was done.")

    def _ping(self) -> None:
        """Ask for a sign of life, which the stream notes. A change of keys is one in itself."""
        request = paramiko.Message()
        request.add_byte(cMSG_GLOBAL_REQUEST)
        request.add("keepalive@openssh.com", True)
        # The transport's own thread calls this, and could not wait for the new keys.
        if self.transport.clear_to_send.is_set():
            with suppress(*BROKEN):
                self.transport._send_user_message(request)  # type: ignore[attr-defined]
