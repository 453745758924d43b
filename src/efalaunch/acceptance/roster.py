"""The nodes of a run, and the state of each. Nothing else changes that state."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from efalaunch.jobs.job import Member
from efalaunch.model.cluster import Node
from efalaunch.model.findings import Finding
from efalaunch.model.remote import Outcome


@dataclass
class NodeEntry:
    """What run.json keeps of a node that the run set out to test."""

    name: str
    address: str
    instance_id: str | None = None
    topology: tuple[str, ...] = ()
    replaced_by: str | None = None
    #: Why it did not answer, at first or later.
    unreachable: str | None = None
    #: Why it answered but took no further part in the tests.
    excluded: Finding | None = field(default=None, metadata={"alias": "benched"})
    #: The scripts whose output is in its folder, such as probe, after and dcgm.
    outputs: list[str] = field(default_factory=list)
    #: It is unreachable because the way to it failed, which says nothing about the node.
    cut_off: bool = False
    #: The run took it out of the cluster, with no successor.
    removed: bool = False
    #: Its machine no longer exists.
    terminated: bool = False
    #: What stood against it when it was replaced or removed.
    causes: list[Finding] = field(default_factory=list)

    @property
    def retired(self) -> bool:
        """Whether it has left the cluster that the verdict is about."""
        return self.removed or self.replaced_by is not None

    @property
    def answers(self) -> bool:
        """Whether it is in the cluster and, as far as is known, can be reached."""
        return not (self.retired or self.unreachable)


@dataclass
class Activity:
    """What the run has under way on a node. None of it is stored."""

    number: int
    #: The run's folder may exist there.
    touched: bool = False
    member: Member | None = None
    sampling: bool = False
    #: It has run a job, so its libraries have been read from the volume once.
    warm: bool = False
    #: A job has loaded its GPUs and ended well.
    loaded: bool = False
    #: The jobs whose logs are still on the node.
    unsent_logs: list[str] = field(default_factory=list)


class Roster:
    """Threads may call its methods at once, each for a node of its own."""

    def __init__(self, entries: dict[str, NodeEntry]) -> None:
        self.entries = entries
        #: Nodes that the latest judgement holds at fault.
        self.blamed: frozenset[str] = frozenset()
        self._activity = {name: Activity(number) for number, name in enumerate(entries)}
        self._machines: dict[tuple[str, ...], str] = {}
        self._duplicates: dict[str, str] = {}

    def __getitem__(self, name: str) -> NodeEntry:
        return self.entries[name]

    def activity(self, name: str) -> Activity:
        """What is under way on a node."""
        return self._activity[name]

    def update(self, nodes: Sequence[Node]) -> list[str]:
        """Bring the roster in line with the nodes that exist now. Returns the new names."""
        existing = {node.name for node in nodes}
        for entry in self.entries.values():
            if entry.name not in existing and not entry.terminated:
                entry.terminated = True
                if not entry.retired:
                    entry.unreachable = entry.unreachable or "its instance was terminated"
        new = [node for node in nodes if node.name not in self._activity]
        for node in new:
            entry = NodeEntry(node.name, node.address, node.instance_id, node.topology)
            self.entries[node.name] = entry
            self._activity[node.name] = Activity(len(self._activity))
        return [node.name for node in new]

    def present(self) -> list[str]:
        """The nodes that the verdict is about."""
        return [name for name, entry in self.entries.items() if not entry.retired]

    def answering(self) -> list[str]:
        """The present nodes that can be reached."""
        return [name for name, entry in self.entries.items() if entry.answers]

    def out(self) -> set[str]:
        """The nodes whose failures in tests need no other explanation."""
        entries = self.entries.values()
        return {e.name for e in entries if e.excluded or not e.answers} | self.blamed

    def is_ready(self, name: str) -> bool:
        """Whether a node can take part in a job."""
        entry = self.entries[name]
        return entry.answers and not entry.excluded and self._activity[name].member is not None

    def takes_scripts(self, name: str) -> bool:
        """Whether a node can run a script that leaves its GPUs alone."""
        return self.entries[name].answers and name not in self._duplicates

    def untested(self) -> list[str]:
        """The nodes that have turned up since the last ones were tested."""
        entries = self.entries.values()
        return [e.name for e in entries if e.answers and not (e.outputs or e.excluded)]

    def number(self, name: str) -> int:
        """A node's place in the order in which the run met them."""
        return self._activity[name].number

    def member(self, name: str) -> Member:
        """A node that has been prepared for jobs."""
        member = self._activity[name].member
        assert member is not None
        return member

    def to_clear(self) -> list[str]:
        """The nodes that still exist, and on which the run may have left something."""
        return [
            name
            for name, entry in self.entries.items()
            if self._activity[name].touched and not (entry.retired or entry.terminated)
        ]

    def is_duplicate(self, name: str, identity: tuple[str, ...]) -> bool:
        """Whether this is another name for a machine that the roster has, and so is not tested.

        Instances are distinct whatever they hold: a replacement can get the host and the address
        of the node that it replaces.
        """
        if self.entries[name].instance_id is None:
            first = self._machines.setdefault(identity, name)
            if first != name:
                self._duplicates[name] = first
        return name in self._duplicates

    def drop_duplicates(self) -> dict[str, str]:
        """Forget those other names, and return each with the machine's first name."""
        return {n: first for n, first in self._duplicates.items() if self.entries.pop(n, None)}

    def exclude(self, name: str, reason: Finding) -> None:
        """Take a node out of the tests. The first reason stands."""
        self.entries[name].excluded = self.entries[name].excluded or reason

    def lose(self, name: str, outcome: Outcome) -> None:
        """A node did not answer."""
        self.entries[name].unreachable = outcome.reason
        self.entries[name].cut_off = outcome.cut_off

    def add_output(self, name: str, kind: str) -> None:
        """A script's output is now in the node's folder."""
        if kind not in self.entries[name].outputs:
            self.entries[name].outputs.append(kind)

    def retire(self, name: str, successor: str | None, causes: Iterable[Finding]) -> None:
        """A node leaves the cluster, replaced or not."""
        entry = self.entries[name]
        entry.replaced_by, entry.removed, entry.causes = successor, successor is None, list(causes)
