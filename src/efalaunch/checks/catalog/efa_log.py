"""What the EFA driver wrote to the kernel log."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from efalaunch.checks.catalog.xid import READ_LOG, require_access
from efalaunch.checks.check import Check, Subject, fault, warning
from efalaunch.checks.readings import Output, Reading, whole_number
from efalaunch.model.findings import Finding
from efalaunch.util.text import name_list

# After each of these, efa_com.c in amzn/amzn-drivers sends the device no more commands, so no job
# can open it until the driver is loaded again. Its other errors are mostly an application's, such
# as memory that could not be registered.
_DEAD = (
    "Admin queue is closed|Wait for completion .polling. timeout|send any completion for admin cmd"
    "|receive any MSI-X interrupt for admin cmd"
)
_FAILED = "[Ff]ailed|[Tt]imeout|[Ee]rror|unexpected"
_REGISTERED = "IB device registered"

# A device's lines start with its PCI address. Registering it anew settles what came before.
_COMMAND = rf"""{READ_LOG}
printf '%s\n' "$log" | awk '
  match($0, /(^|[] ])efa [0-9a-f]+:[0-9a-f]+:[0-9a-f]+[.][0-7]/) {{
    device = substr($0, RSTART, RLENGTH); sub(/.* /, "", device)
    if ($0 ~ /{_REGISTERED}/) {{ delete count["dead " device]; next }}
    if ($0 ~ /{_DEAD}/) key = "dead " device
    else if ($0 ~ /{_FAILED}/) key = "failed " device
    else next
    count[key]++; last[key] = $0
  }}
  END {{ for (key in count) print key, count[key], last[key] }}'
"""
_ROW = re.compile(r"(dead|failed) (\S+) ([0-9]+) (.*)")


class Complaint(NamedTuple):
    """The driver's lines of one gravity about one device."""

    device: str
    fatal: bool
    times: int
    last_line: str


def _parse(output: Output) -> tuple[Complaint, ...]:
    require_access(output)
    found = []
    for line in output.succeeded():
        if not (row := _ROW.fullmatch(line)):
            raise output.unreadable(line)
        found.append(Complaint(row[2], row[1] == "dead", whole_number(row[3]), row[4].strip()))
    return tuple(sorted(found))


DRIVER_LOG = Reading("efa-log", "dmesg", _COMMAND, _parse)


def _judge(node: Subject) -> Iterator[Finding]:
    complaints = node.probe[DRIVER_LOG]
    dead = {each.device: each for each in complaints if each.fatal}
    if dead:
        finding = fault(
            "efa-device-dead",
            f"The EFA driver gave up on device {name_list(dead)}, which takes no more commands.",
            "reboot",
            "Reboot the node. Replace it if this returns.",
            (each.last_line for each in dead.values()),
        )
        yield replace(finding, count=sum(each.times for each in dead.values()))
    if others := [each for each in complaints if each.device not in dead]:
        finding = warning(
            "efa-driver-errors",
            "The EFA driver logged errors since boot.",
            "This is usually a job that asked for too much. Compare the times with failed jobs.",
            (each.last_line for each in others),
        )
        yield replace(finding, count=sum(each.times for each in others))


DRIVER = Check(
    "the kernel log for EFA's errors",
    (DRIVER_LOG,),
    _judge,
    {
        "efa-device-dead": "Error: a device's admin queue timed out or is closed.",
        "efa-driver-errors": "Warning: any other error of the driver.",
    },
    needs_gpu=False,
)
