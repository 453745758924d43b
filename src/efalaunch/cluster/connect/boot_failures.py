"""Noticing nodes that EC2 ends while they boot, whose consoles would be waited for in vain."""

import threading
from contextlib import suppress

from efalaunch.aws.instances import GONE, Instance, find_instances
from efalaunch.aws.session import Aws
from efalaunch.errors import EfalaunchError
from efalaunch.model import tags
from efalaunch.model.cluster import Node

_POLL_SECONDS = 30


class Casualties:
    """One search serves all the nodes of a cluster. Any thread may ask."""

    def __init__(self, aws: Aws, cluster_id: str) -> None:
        self._aws, self._cluster_id = aws, cluster_id
        self._lock = threading.Lock()
        self._next_look = aws.clock.monotonic() + _POLL_SECONDS
        self._gone: dict[str, Instance] = {}

    def fate_of(self, node: Node) -> str | None:
        """A sentence on why the node will never answer, if EC2 says so."""
        with self._lock:
            due = self._aws.clock.monotonic() >= self._next_look
            if due:
                self._next_look = self._aws.clock.monotonic() + _POLL_SECONDS
        if due:
            with suppress(EfalaunchError):
                found = find_instances(self._aws, {tags.CLUSTER_ID: self._cluster_id}, GONE)
                self._gone = {instance.id: instance for instance in found}
        instance = self._gone.get(node.instance_id or "")
        if instance is None:
            return None
        return (
            f"{node.name} is {instance.state}: {instance.reason.rstrip('.') or 'no reason given'}."
        )
