"""Joins ranks, addresses, host names and instance ids."""

import re

from efalaunch.diagnosis.hang.ras import Process
from efalaunch.diagnosis.observations import Observations

_ADDRESS = re.compile(r"(?:ip-)?(\d{1,3})[.-](\d{1,3})[.-](\d{1,3})[.-](\d{1,3})(?:\.[a-z].*)?")
_INSTANCE = re.compile(r"i-[0-9a-f]{17}")


def _short(name: str) -> str:
    """An address for EC2's ip-10-0-0-1, and otherwise the name without its domain."""
    match = _ADDRESS.fullmatch(name)
    return ".".join(match.groups()) if match else name.partition(".")[0].lower()


class Places:
    """Where each rank ran. One host may go by a short name, a long one and an address."""

    def __init__(self, seen: Observations) -> None:
        self._same = {_short(name): _short(host) for name, host in seen.aliases.items()}
        known = (*seen.hosts, *seen.aliases.values())
        self._names = {self.key_of(name): name for name in known if name}
        self._instances = {self.key_of(host): id for id, host in seen.instances.items()}
        self._ranks = {
            (self.key_of(host), pid): rank for (host, pid), rank in seen.process_ranks.items()
        }
        tasks = seen.task_hosts
        #: The host of each global rank that has one, from the surest source. One task to a host
        #: may be torchrun.
        self.hosts = dict(tasks) if len(set(tasks.values())) < len(tasks) else {}
        for reading in seen.ras.readings:
            self._ranks |= {(self.key_of(p.host), p.pid): r for p, r in reading.ranks.items()}
            self.hosts |= {rank: process.host for process, rank in reading.ranks.items()}
        self.hosts |= seen.named_hosts | {r: host for r, host in seen.rank_hosts.items() if host}
        self.hosts = {rank: self.name_of(host) for rank, host in self.hosts.items()}

    def key_of(self, name: str) -> str:
        """The same for every name of a host."""
        return self._same.get(short := _short(name), short)

    def name_of(self, name: str) -> str:
        """The name that the logs use for a host."""
        return self._names.get(self.key_of(name), name)

    def host_of(self, rank: int) -> str | None:
        """The host of a global rank."""
        return self.hosts.get(rank)

    def rank_of(self, process: Process) -> int | None:
        """The global rank of a process."""
        return self._ranks.get((self.key_of(process.host), process.pid))

    def instance_of(self, host: str | None) -> str | None:
        """A host's instance id."""
        if match := _INSTANCE.match(host or ""):
            return match[0]
        return self._instances.get(self.key_of(host)) if host else None
