"""What the logs said, before any of it is judged. Its size does not grow with theirs."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from efalaunch.diagnosis.citation import Citation, FirstLines
from efalaunch.diagnosis.hang.dumps import Dump
from efalaunch.diagnosis.hang.ras import RasReports
from efalaunch.diagnosis.hang.watchdog import WatchdogLines
from efalaunch.diagnosis.origin import (
    host_in,
    host_in_prefix,
    rank_in_prefix,
    task_in_prefix,
    torch_rank,
)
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
#: A place in the order of reading holds the numbers of a file, a line and a message on it.
_FILE_SHIFT, _LINE_SHIFT = 60, 20
_KERNEL = re.compile(r"NVRM|Xid|infiniband \w+:|ut of memory: Kill|oom-kill")
_EC2_NAME = re.compile(r"ip(?:-\d{1,3}){4}|i-[0-9a-f]{17}")


class KernelLog(NamedTuple):
    """The author of a kernel line with no host name: perhaps a host that the path names."""

    file: str


class Task(NamedTuple):
    """The author of a line that has only srun's label."""

    number: int


#: A host's name, or a rank, a task or a file until its host is known.
Author = str | int | Task | KernelLog


def file_of(order: int) -> int:
    """The number of the file in which a place in the order of reading lies."""
    return order >> _FILE_SHIFT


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
    facts: dict[str, FirstLines] = field(default_factory=dict)
    #: The most nodes and ranks in any of its communicators; 0 if never stated.
    nodes: int = 0
    ranks: int = 0
    #: The highest GPU index that it logged from.
    top_device: int = 0
    net_devices: set[int] = field(default_factory=set)

    def note(self, kind: str, value: str, message: Message) -> None:
        """Remember the first line that gives this value."""
        values = self.facts.get(kind) or self.facts.setdefault(kind, FirstLines())
        if value not in values and len(values) < 16:
            values.add(value, message.place, message.text)

    def said(self, kind: str) -> Mapping[str, Citation]:
        """The values of one kind, each with its first line."""
        return self.facts.get(kind, {})


@dataclass
class Sightings:
    """Every match of one signature."""

    signature: Signature
    #: For each author: a count, the first lines, and what the first says beyond its cause.
    counts: Counter[Author] = field(default_factory=Counter)
    lines: dict[Author, list[tuple[int, str]]] = field(default_factory=dict)
    details: dict[Author, str] = field(default_factory=dict)
    #: When it happened to each author, where the wording gives that.
    times: dict[Author, str] = field(default_factory=dict)
    #: Where the last match is in the order of reading.
    last: int = 0

    def add(self, who: Author, order: int, times: int, message: Message, detail: str) -> None:
        """Count one matching message."""
        if who not in self.counts and len(self.counts) >= MAX_HOSTS:
            who = UNNAMED
        self.counts[who] += times
        self.last = max(self.last, order)
        if who not in self.lines and len(self.lines) >= MAX_VALUES:
            return
        self.details[who] = self.details.get(who) or detail
        lines = self.lines.setdefault(who, [])
        if len(lines) < (_MAX_QUOTED if len(self.lines) == 1 else 1):
            lines.append((order, message.cite(self.signature.key)))

    def date(self, who: Author, time: str, detail: str) -> None:
        """Of an author's matches that give a time, the earliest is the one to tell."""
        if who in self.details and (who not in self.times or time < self.times[who]):
            self.times[who], self.details[who] = time, detail


@dataclass
class Death:
    """The first exception of one type from one author."""

    who: Author
    rank: int | None
    name: str
    text: str
    frame: str
    order: int
    line: str
    #: It is known to have ended its process.
    uncaught: bool
    #: Many lines of progress follow it.
    outrun: bool
    count: int = 0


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
        #: The same by host and process id, and ranks' hosts that other lines than NCCL's give.
        self.process_ranks: dict[tuple[str, int], int] = {}
        self.named_hosts: dict[int, str] = {}
        #: The hosts of a launcher's tasks, which are ranks unless each starts ranks of its own.
        self.task_hosts: dict[int, str] = {}
        #: The hosts that srun's labels stood before; UNNAMED where steps differ.
        self.label_hosts: dict[int, str] = {}
        #: The size of the job as the program gave it.
        self.stated_size = 0
        #: The host that has each address.
        self.aliases: dict[str, str] = {}
        self.saw_nccl = self.info_on = False
        self.watchdog, self.ras = WatchdogLines(), RasReports()
        self.dumps: dict[int, Dump] = {}
        self.damaged_dumps: set[int] = set()
        #: The input is a folder that was collected from a cluster.
        self.collected = False
        #: A rank made further calls between its two readings.
        self.moved = False
        self.deaths: dict[tuple[Author, str], Death] = {}
        #: The files that end in progress, after their last sign of trouble.
        self.went_on: set[int] = set()
        #: Where the program last said that its work was done, and where NCCL last started.
        self.finished_at = self.last_init = 0
        #: A benchmark harness recorded the end of its run, so that only tear-down follows.
        self.run_closed = False
        #: The file being read: its number, its name, and its host if that is known.
        self.file_number, self.file_name, self.file_host = 0, "", ""
        self._last_order = 0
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

    def author(self, message: Message) -> Author:
        """The host that wrote a message, or failing that its rank or its file."""
        if message.pid or self.only_host:
            return self.process(message).host.name
        host = host_in_prefix(message.text) or self.file_host
        if host and (own := torch_rank(message.text)) is not None:
            self.place_rank(own, host)
        if host:
            return host
        if (rank := rank_in_prefix(message.text)) is not None:
            return rank
        if (task := task_in_prefix(message.text)) is not None:
            return Task(task)
        return KernelLog(self.file_name) if _KERNEL.search(message.text) else UNNAMED

    def place_rank(self, rank: int, host: str) -> None:
        """Note the host of a global rank."""
        if len(self.named_hosts) < MAX_PROCESSES:
            self.named_hosts.setdefault(rank, host)

    def host_name(self, who: Author) -> str:
        """The host of an author, once all the logs have been read."""
        if isinstance(who, int):
            return self.rank_hosts.get(who) or self.named_hosts.get(who, UNNAMED)
        if isinstance(who, str):
            return who
        if isinstance(who, Task):
            return self.task_hosts.get(who.number) or self.label_hosts.get(who.number, UNNAMED)
        path = who.file
        for name in sorted((n for n in self.hosts if n and n in path), key=len, reverse=True):
            if re.search(rf"(?<![A-Za-z0-9]){re.escape(name)}(?![A-Za-z0-9]|-\d)", path):
                return name
        return match[0] if (match := _EC2_NAME.search(path)) else UNNAMED

    def order_of(self, message: Message) -> int:
        """A message's place in the order of reading."""
        start = (self.file_number << _FILE_SHIFT) + (message.line << _LINE_SHIFT)
        same_line = start >> _LINE_SHIFT == self._last_order >> _LINE_SHIFT
        self._last_order = self._last_order + 1 if same_line else start
        return self._last_order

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
