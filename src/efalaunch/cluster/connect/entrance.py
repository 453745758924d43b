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
#: Causes that leave hope for the nodes that are still booting.
_OF_ONE_NODE = ("denied", "keyless")
_TROUBLES = {
    "pending": "is still booting",
    "rebooting": "is booting again",
    "denied": "refuses the key",
    "keyless": "has no login key",
    "stranger": "shows another host key",
}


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
        *,
        own_login: bool = False,
    ) -> None:
        """`own_login`: the key and user are the cluster's own, so a refusal is the node's fault."""
        self._own_login = own_login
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
            denied=min(turn / 4, whole.denied),
            pending=min(turn, whole.pending),
            rebooting=min(turn, whole.rebooting),
            # An address that has just been moved may lead to its last holder a little longer.
            stranger=turn,
        )
        # Moving the address ends other people's sessions, so a wrong key must not move it about.
        node_may_be_at_fault = self._own_login or whole.denied > 0
        failed: dict[str, float] = {}
        hopeless: set[str] = set()
        first_seen: dict[tuple[str, str], float] = {}
        while True:
            began, name = time.monotonic(), self._current.name
            try:
                return self._try(self._current, each)
            except ConnectError as error:
                self._scope.pause()
                if error.cause in ("rejected", "lost"):
                    raise
                if error.cause == "denied" and not node_may_be_at_fault:
                    raise
                since = first_seen.setdefault((name, error.cause), began)
                if error.booting:
                    failed.pop(name, None)
                else:
                    if not failed and (reason := self._door.barred()):
                        raise ConnectError("lost", reason) from None
                    failed.setdefault(name, began)
                if error.cause == "pending":
                    since = started
                elif error.cause not in ("rebooting", *_OF_ONE_NODE):
                    since = min(when for other, when in failed.items() if other not in hopeless)
                spent = time.monotonic() - since >= whole.limit(error.cause)
                if spent and error.cause in _OF_ONE_NODE:
                    hopeless.add(name)
                if self._turn_to_another(failed, error):
                    continue
                following = self._next_in_round(failed, hopeless)
                if following is None or (spent and name not in hopeless):
                    self._current = first
                    self._door.give_up()
                    raise self._despair(error, failed) from None
                self._current = following
                self._scope.pause(max(0, began + 1 - time.monotonic()))

    def _turn_to_another(self, failed: Collection[str], error: ConnectError) -> bool:
        """Choose a node that has booted and not yet failed us, if there is one."""
        if len(failed) >= MOST_CANDIDATES:
            return False
        for node in candidates(self._nodes, {*failed, self._current.name}):
            try:
                self._endpoint(node.name).trust.key_types()
            except ConnectError:
                continue
            trouble = _TROUBLES.get(error.cause, "does not answer")
            self._progress.note(f"{self._current.name} {trouble}; going in by {node.name}.")
            self._current = node
            return True
        return False

    def _next_in_round(self, failed: Collection[str], hopeless: Collection[str]) -> Node | None:
        """Any that has failed may yet be the first to finish booting, unless it is hopeless."""
        if self._current.name not in failed:
            return self._current
        after = self._nodes.index(self._current) + 1
        ring = [n for n in self._nodes[after:] + self._nodes[:after] if n.name not in hopeless]
        untried = ring if len(failed) < MOST_CANDIDATES else []
        return next(iter([node for node in ring if node.name in failed] or untried), None)

    @staticmethod
    def _despair(error: ConnectError, failed: Collection[str]) -> ConnectError:
        tried = f" Tried {name_list(failed, MOST_CANDIDATES)}." if len(failed) > 1 else ""
        return ConnectError(error.cause, f"{error}{tried}")
