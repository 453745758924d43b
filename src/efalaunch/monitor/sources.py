"""Where a sweep gets its nodes and its shell, and the simplest such source: a file of hosts."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from pathlib import Path

from efalaunch.cluster.connect.state import state_dir
from efalaunch.errors import UsageError
from efalaunch.model.cluster import Node
from efalaunch.model.findings import Finding
from efalaunch.model.hardware import Hardware
from efalaunch.model.options import AccessOptions
from efalaunch.model.progress import Progress
from efalaunch.model.remote import Shell
from efalaunch.monitor.result import Health
from efalaunch.ssh.hosts import open_hosts, read_hosts


class Source(ABC):
    """Nodes that may change between sweeps. `shell` is replaced when they do."""

    nodes: Sequence[Node]
    shell: Shell
    #: What each node should have. None leaves that to the type that it reports.
    hardware: Hardware | None = None
    #: The URL that stands in for AWS, if one does.
    endpoint: str | None = None
    #: Where a command leaves the counters for the next.
    counters_file: Path | None = None
    unreachable_remedy = "Check the route, the key and the host."

    @abstractmethod
    def refresh(self) -> list[Finding]:
        """Catch up with the nodes, and say what is known without asking them. It never raises."""

    def settle(self, health: Health, waived: Collection[str]) -> Health:
        """Keep the verdicts wherever they are kept, and add what follows from that."""
        return health

    def close(self) -> None:
        """Drop the connections."""
        self.shell.close()


class HostsSource(Source):
    """The file is read for each sweep, so a host can be swapped under a watch."""

    def __init__(
        self, path: Path, hardware: Hardware | None, access: AccessOptions, progress: Progress
    ) -> None:
        self._path, self._access, self._progress = path, access, progress
        self.hardware = hardware
        self.nodes = read_hosts(path)
        self.shell = open_hosts(self.nodes, access, progress)
        digest = hashlib.sha256(bytes(path.absolute())).hexdigest()[:16]
        self.counters_file = state_dir() / "hosts-v1" / f"counters-{digest}.json"
        self._fresh = True

    def refresh(self) -> list[Finding]:
        fresh, self._fresh = self._fresh, False
        # A pipe can be read only once.
        if fresh or self._path.is_fifo() or self._path.is_char_device():
            return []
        try:
            if (nodes := read_hosts(self._path)) != self.nodes:
                old, self.shell = self.shell, open_hosts(nodes, self._access, self._progress)
                self.nodes = nodes
                old.close()
        except UsageError as error:
            finding = Finding(
                id="hosts-unread",
                severity="warning",
                summary="The hosts file can no longer be used, so its last hosts are watched.",
                remedy=error.remedy,
                evidence=(error.message,),
            )
            return [finding]
        return []
