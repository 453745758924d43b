"""Choosing the node through which all the others are reached, and another when it fails."""

import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from efalaunch.cluster.connect.routes import Door
from efalaunch.model.cluster import Node
from efalaunch.model.progress import Progress
from efalaunch.ssh.failure import ConnectError, Patience
from efalaunch.ssh.link import Endpoint, Link
from efalaunch.ssh.peer import GIVEN_UP_FOR, reach
from efalaunch.ssh.scope import Scope
from efalaunch.util.text import name_list

#: With this many silent, the fault is in the route and not in the nodes.
MOST_CANDIDATES = 5
_LONGEST_TURN = 20.0


def candidates(nodes: Sequence[Node], failed: Collection[str]) -> list[Node]:
    """A few nodes to try, spread out because neighbours tend to fail together."""
    left = [node for node in nodes if node.name not in failed]
    places = dict.fromkeys((0, len(left) - 1, len(left) // 2))
    return [left[place] for place in places] if left else []


class Entrance:
    """Connects to any one node. `endpoint` gives a node's login; the door gives the way there."""

    def __init__(
        self,
        nodes: Sequence[Node],
        endpoint: Callable[[str], Endpoint],
        door: Door,
        scope: Scope,
        progress: Progress,
    ) -> None:
        self._nodes = sorted(nodes, key=lambda node: not node.public_address)
        self._endpoint = endpoint
        self._door = door
        self._scope = scope
        self._progress = progress
        self._lock = threading.Lock()
        self._current = self._nodes[0]
        self._failure: tuple[float, ConnectError] | None = None

    def connect(self, patience: Patience | None) -> Link:
        """A new connection. With `patience`, only the node that served last is tried."""
        with self._lock:
            if self._failure and time.monotonic() < self._failure[0] + GIVEN_UP_FOR:
                raise ConnectError(self._failure[1].cause, str(self._failure[1]))
            try:
                return self._try(self._current, patience) if patience else self._search()
            except ConnectError as error:
                self._failure = time.monotonic(), error
                raise

    def _try(self, node: Node, patience: Patience) -> Link:
        host, carrier = self._door.lead_to(node)
        endpoint = replace(self._endpoint(node.name), host=host, carrier=carrier)
        return reach(endpoint, self._scope, patience)

    def _search(self) -> Link:
        first, started = self._current, time.monotonic()
        whole = self._endpoint(first.name).patience()
        turn = min(whole.silent / 2, _LONGEST_TURN)
        each = replace(
            whole,
            silent=turn,
            absent=min(turn, whole.absent),
            pending=min(turn, whole.pending),
            # An address that has just been moved may lead to its last holder a little longer.
            stranger=turn,
        )
        silent: dict[str, float] = {}
        while True:
            began = time.monotonic()
            try:
                return self._try(self._current, each)
            except ConnectError as error:
                self._scope.pause()
                if error.cause in ("denied", "rejected", "lost"):
                    raise
                if error.cause != "pending":
                    if not silent and (reason := self._door.barred()):
                        raise ConnectError("lost", reason) from None
                    silent.setdefault(self._current.name, began)
                if self._turn_to_another(silent):
                    continue
                since = started if error.cause == "pending" else min(silent.values())
                if time.monotonic() - since >= whole.limit(error.cause):
                    self._current = first
                    self._door.give_up()
                    raise self._despair(error, silent) from None
                self._current = self._next_in_round(silent)
                self._scope.pause(max(0, began + 1 - time.monotonic()))

    def _turn_to_another(self, silent: Collection[str]) -> bool:
        """Choose a node that has booted and not yet failed us, if there is one."""
        if len(silent) >= MOST_CANDIDATES:
            return False
        for node in candidates(self._nodes, {*silent, self._current.name}):
            try:
                self._endpoint(node.name).trust.key_types()
            except ConnectError:
                continue
            self._progress.note(f"{self._current.name} does not answer; going in by {node.name}.")
            self._current = node
            return True
        return False

    def _next_in_round(self, silent: Collection[str]) -> Node:
        """Any of the silent may yet be the first to finish booting."""
        tried = [node for node in self._nodes if node.name in silent]
        if self._current not in tried:
            return self._current
        return tried[(tried.index(self._current) + 1) % len(tried)]

    @staticmethod
    def _despair(error: ConnectError, silent: Collection[str]) -> ConnectError:
        tried = f" Tried {name_list(silent, MOST_CANDIDATES)}." if len(silent) > 1 else ""
        return ConnectError(error.cause, f"{error}{tried}")
