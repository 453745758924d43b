"""The nodes of a partition, and which of them may be tested."""

import re
from dataclasses import dataclass
from typing import Literal

from efalaunch.errors import UsageError
from efalaunch.slurm.programs import ask
from efalaunch.util.text import name_list

Standing = Literal["idle", "busy", "silent", "out-of-service", "powered-down"]


@dataclass(frozen=True)
class SlurmNode:
    """One line of sinfo."""

    name: str
    partition: str
    is_default: bool
    state: str
    #: As Slurm schedules them; 0 where GPUs are not a generic resource.
    gpus: int
    #: The partition's time limit, if it has one.
    most_minutes: int | None

    @property
    def standing(self) -> Standing:
        """A cloud node that is off is left off: asking for it would launch an instance."""
        if self.state.endswith(("~", "%", "!")) or self.state.startswith(("power", "future")):
            return "powered-down"
        if self.state.startswith(("down", "drain", "fail", "inval", "maint")):
            return "out-of-service"
        if self.state.endswith(("*", "#")) or self.state.startswith(("reboot", "unknown")):
            return "silent"
        return "idle" if self.state == "idle" else "busy"


def parse_sinfo(text: str) -> list[SlurmNode]:
    """Read `sinfo --Node --noheader` in our format."""
    nodes = []
    for line in text.splitlines():
        fields = [field.strip() for field in line.split("|")]
        if len(fields) == 5 and re.fullmatch(r"\w[\w.-]*", fields[0], re.ASCII):
            name, partition, state, resources, limit = fields
            counts = re.findall(r"(?:^|,)gpu(?::[^:,(]+)?:([0-9]{1,4})(?=[,(]|$)", resources)
            nodes.append(
                SlurmNode(
                    name=name,
                    partition=partition.rstrip("*"),
                    is_default=partition.endswith("*"),
                    state=state.lower(),
                    gpus=sum(map(int, counts)),
                    most_minutes=_minutes(limit),
                )
            )
    return nodes


def _minutes(limit: str) -> int | None:
    """sinfo writes [[days-]hours:]minutes:seconds, or a word."""
    found = re.fullmatch(r"(?:(?:(\d{1,6})-)?(\d\d?):)?(\d\d?):\d\d", limit, re.ASCII)
    if not found:
        return None
    days, hours, minutes = (int(part or 0) for part in found.groups())
    return (days * 24 + hours) * 60 + minutes


def read_partition(name: str | None) -> list[SlurmNode]:
    """The nodes of this partition, or of the default one."""
    argv = ["sinfo", "--all", "--Node", "--noheader", "--format=%N|%P|%T|%G|%l"]
    everything = parse_sinfo(ask(argv, "listing the nodes").stdout)
    nodes = [n for n in everything if (n.partition == name if name else n.is_default)]
    if not nodes:
        known = name_list(sorted({node.partition for node in everything}), 12) or "none"
        problem = f"no partition {name[:60]!r} with nodes" if name else "no default partition"
        raise UsageError(
            f"Slurm has {problem}.", f"Give --partition; those with nodes are {known}."
        )
    return nodes
