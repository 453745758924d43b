"""What the logs said, before any of it is judged. Its size does not grow with theirs."""

from collections import Counter
from dataclasses import dataclass, field

from efalaunch.diagnosis.citation import Citation
from efalaunch.diagnosis.origin import host_in, host_in_prefix, rank_in_prefix
from efalaunch.diagnosis.scanner import Message
from efalaunch.diagnosis.signatures import Signature
from efalaunch.diagnosis.tables import TableReader

#: The host of lines that name none.
UNNAMED = ""
#: Past these, further hosts and processes are read as unnamed, and further values are dropped.
MAX_HOSTS = 16_384
MAX_PROCESSES = 131_072
MAX_VALUES = 2_000
_MAX_QUOTED = 3


@dataclass(slots=True)
class Process:
    """What one process said about its network. Tuples keep it small."""

    host: "Host"
    providers: tuple[str, ...] = ()
    networks: tuple[str, ...] = ()
    #: The plugin failed, and selected no provider afterwards.
    failed: bool = False
    completed: bool = False
    net_channels: int = 0
    gdr_channels: int = 0


@dataclass
class Host:
    """What one host said."""

    name: str
    processes: dict[str, Process] = field(default_factory=dict)
    #: For each kind of fact, its values, each with the first line that gave it.
    facts: dict[str, dict[str, Citation]] = field(default_factory=dict)
    #: The most nodes and ranks in any of its communicators; 0 if never stated.
    nodes: int = 0
    ranks: int = 0
    #: The highest GPU index that it logged from.
    top_device: int = 0
    net_devices: set[int] = field(default_factory=set)

    def note(self, kind: str, value: str, message: Message) -> None:
        """Remember the first line that gives this value."""
        values = self.facts.get(kind) or self.facts.setdefault(kind, {})
        if value not in values and len(values) < 16:
            values[value] = message.cite(value)

    def said(self, kind: str) -> dict[str, Citation]:
        """The values of one kind, each with its first line."""
        return self.facts.get(kind, {})


@dataclass
class Sightings:
    """Every match of one signature."""

    signature: Signature
    #: By host name, or by rank until the rank's host is known: a count, and the first lines.
    counts: Counter[str | int] = field(default_factory=Counter)
    lines: dict[str | int, list[tuple[int, str]]] = field(default_factory=dict)

    def add(self, who: str | int, order: int, times: int, message: Message) -> None:
        """Count one matching message."""
        if who not in self.counts and len(self.counts) >= MAX_HOSTS:
            who = UNNAMED
        self.counts[who] += times
        if who not in self.lines and len(self.lines) >= MAX_VALUES:
            return
        lines = self.lines.setdefault(who, [])
        if len(lines) < (_MAX_QUOTED if len(self.lines) == 1 else 1):
            lines.append((order, message.cite(self.signature.key)))


@dataclass
class Setting:
    """One value of one environment variable."""

    name: str
    value: str
    line: str
    #: "nccl" if NCCL reported it, "shell" if a log assigns it, "prose" if a log only mentions
    #: it, and "file" if it is from a settings file.
    seen_in: str
    hosts: set[str] = field(default_factory=set)


class Observations:
    """The state that reading builds up."""

    def __init__(self, only_host: str | None = None) -> None:
        self.only_host = only_host
        self.hosts: dict[str, Host] = {}
        self.sightings: dict[int, Sightings] = {}
        self.tables = TableReader()
        self.settings: dict[tuple[str, str, str], Setting] = {}
        #: Instance ids: how often each was named as the silent peer, and whose they are.
        self.peers: Counter[str] = Counter()
        self.instances: dict[str, str] = {}
        #: The hosts of the ranks of the largest communicator; UNNAMED where two claim one rank.
        self.world_size = 0
        self.rank_hosts: dict[int, str] = {}
        self.saw_nccl = False
        #: The last line read, if NCCL had only just finished initialising there.
        self.ends_at_init = ""
        self._by_word: dict[tuple[str, str], Process] = {}
        self._process_count = 0

    def host(self, name: str) -> Host:
        """The record of a host, made on first use."""
        name = self.only_host or name
        if name not in self.hosts:
            name = name if len(self.hosts) < MAX_HOSTS else UNNAMED
            self.hosts.setdefault(name, Host(name))
        return self.hosts[name]

    def process(self, message: Message) -> Process:
        """Who wrote a message. Lines with no process id share one record for their host."""
        if message.pid:
            return self.process_named(message.word, message.pid, message.glued)
        return self._process(self.host(host_in_prefix(message.text)), "")

    def process_named(self, word: str, pid: str, glued: bool = False) -> Process:
        """The process behind NCCL's prefix."""
        if process := self._by_word.get((word, pid)):
            return process
        process = self._process(self.host(self._unglued(host_in(word), pid, glued)), pid)
        if len(self._by_word) >= MAX_PROCESSES // 2:
            self._by_word.clear()
        if len(word) < 200:
            self._by_word[word, pid] = process
        return process

    def author(self, message: Message) -> str | int:
        """The host that wrote a message, or failing that its rank."""
        if message.pid or self.only_host:
            return self.process(message).host.name
        rank = rank_in_prefix(message.text)
        return host_in_prefix(message.text) or (UNNAMED if rank is None else rank)

    def host_name(self, who: str | int) -> str:
        """The host of an author, once all the logs have been read."""
        return who if isinstance(who, str) else self.rank_hosts.get(who, UNNAMED)

    def _process(self, host: Host, pid: str) -> Process:
        if pid not in host.processes:
            self._process_count += 1
            pid = pid if self._process_count <= MAX_PROCESSES else ""
            host.processes.setdefault(pid, Process(host))
        return host.processes[pid]

    def _unglued(self, name: str, pid: str, glued: bool) -> str:
        """Recover `node-b` from `Socketnode-b`, where another line's end ran into the name."""
        if name in self.hosts:
            return name
        for start in range(1, len(name) - 2):
            known = self.hosts.get(name[start:])
            if known and (glued or (pid in known.processes and name[start - 1] not in "-_")):
                return known.name
        return name
