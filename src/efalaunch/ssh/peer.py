"""Getting a connection and keeping one: retries, deadlines and the memory of failure."""

import logging
import random
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from efalaunch.ssh.failure import Cause, ConnectError, Patience
from efalaunch.ssh.link import Endpoint, Link
from efalaunch.ssh.scope import Scope

log = logging.getLogger("efalaunch.ssh")

#: A host that was given up fails at once for this long, and from then on gets one short try.
GIVEN_UP_FOR = 30.0
SECOND_LOOK = Patience(silent=3, absent=0)

_LONGEST_ATTEMPT = 15.0
_LONGEST_PAUSE = 5.0
_MOST_FRESH_STARTS = 3


def reach(endpoint: Endpoint, scope: Scope, patience: Patience | None = None) -> Link:
    """Try until logged in, or until one cause has lasted longer than it may.

    Time that the carrier or a missing host key takes is not held against the host.
    """
    if patience is SECOND_LOOK and endpoint.carrier.start_up:
        # Otherwise a watch would never get back in through a tunnel that is slow to start.
        longest = min(patience.silent + endpoint.carrier.start_up, endpoint.patience().silent)
        patience = replace(patience, silent=longest)
    since: dict[Cause, float] = {}
    ways: set[object] = set()
    pause = 0.1
    while True:
        scope.pause()
        way = endpoint.carrier.ready()
        patience = patience or endpoint.patience()
        if way not in ways and len(ways) < _MOST_FRESH_STARTS:
            ways.add(way)
            since.clear()
        try:
            return _attempt(endpoint, scope, patience, since)
        except ConnectError as error:
            now = time.monotonic()
            if error.cause == "rebooting" and error.cause not in since:
                # What its last boot did says nothing of the next.
                since.clear()
            left = since.setdefault(error.cause, now) + patience.limit(error.cause) - now
            log.debug("%s: %s", endpoint.host, error)
            if left <= 0 and (error.refused or endpoint.carrier.ready() in ways):
                raise
            if left <= 0 and len(ways) >= _MOST_FRESH_STARTS:
                raise
        # The jitter keeps hosts that one sshd dropped together from returning together.
        scope.pause(max(0, min(left, pause * random.uniform(0.5, 1.5))))
        pause = min(pause * 1.5, _LONGEST_PAUSE)


def _attempt(
    endpoint: Endpoint, scope: Scope, patience: Patience, since: dict[Cause, float]
) -> Link:
    key_types = endpoint.trust.key_types()
    with endpoint.carrier.gate.turn():
        scope.pause()
        now = time.monotonic()
        left = since.setdefault("silent", now) + patience.silent - now
        timeout = min(max(left, 1), _LONGEST_ATTEMPT)
        link = Link(endpoint.carrier.open(endpoint.host, endpoint.port, timeout), scope)
        link.log_in(endpoint, key_types, timeout)
    return link


class Peer:
    """The connection to one host, made when first needed and again when it has dropped."""

    def __init__(self, connect: Callable[[Patience | None], Link]) -> None:
        self._connect = connect
        self._lock = threading.Lock()
        self._link: Link | None = None
        self._failure: ConnectError | None = None
        self._failed_at = 0.0

    def link(self) -> Link:
        """A live connection, or ConnectError."""
        with self._lock:
            if self._link and self._link.fresh:
                return self._link
            if self._failure and time.monotonic() < self._failed_at + GIVEN_UP_FOR:
                raise ConnectError(self._failure.cause, str(self._failure))
            try:
                # A retired link is left to its scripts; the tunnel under it ends by itself.
                self._link = self._connect(SECOND_LOOK if self._failure else None)
            except ConnectError as error:
                self.give_up(error)
                raise
            self._failure = None
            return self._link

    def give_up(self, error: ConnectError) -> None:
        """Fail fast for a while, unless a connection is still up."""
        self._failure, self._failed_at = error, time.monotonic()

    def hang_up(self) -> None:
        """Drop the connection; the next use makes another."""
        if self._link:
            self._link.close()
