"""What the NVIDIA drivers wrote to the kernel log: Xids, SXids and GPUs that left the bus."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from efalaunch.checks.check import Check, Subject, fault, warning
from efalaunch.checks.readings import Output, Reading, UnknownError, not_understood, whole_number
from efalaunch.model.findings import Action, Finding
from efalaunch.util.text import name_list

# The classes of the health checks in awslabs/awsome-distributed-training, with 46 and 62 from
# aws/eks-node-monitoring-agent. A reboot is the one way to reset a GPU that works on every type.
_REPLACE = (54,)
_REBOOT = (46, 48, 62, 64, 74, 79, 95, 109, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158, 168)
#: Says which recovery the driver now asks for.
_RECOVERY = 154
#: NVLink 5 reports errors of any gravity under these, and each line says Fatal or Nonfatal.
_NVLINK_5 = range(144, 151)
_FATAL = re.compile("[ ,]Fatal")

_XID = re.compile(r"\b(S?Xid) \(([^)]*)\): ([0-9]{1,6})\b(.*)")
_OFF_THE_BUS = "GPU off the bus"
_UNREAD = "unread"
_NO_ACCESS = 77

# Ubuntu lets only root run dmesg, and journalctl prints nothing, successfully, for a user who may
# not read the journal.
READ_LOG = f"""
{{ log=$(dmesg) && [ -n "$log" ]; }} 2>/dev/null ||
  {{ log=$(sudo -n dmesg) && [ -n "$log" ]; }} 2>/dev/null ||
  {{ log=$(journalctl -k -q --no-pager) && [ -n "$log" ]; }} 2>/dev/null || exit {_NO_ACCESS}"""
# Repeats are counted on the node, so that thousands of harmless lines cannot crowd out a fatal one.
# Fatal lines are counted apart from others with the same number.
_COMMAND = rf"""{READ_LOG}
case $log in *Xid*|*'fallen off the bus'*) ;; *) exit 0 ;; esac
printf '%s\n' "$log" | awk '
  {{ key = "" }}
  /NVRM: Xid|: SXid/ {{ key = "unread" }}
  /fallen off the bus/ {{ key = "bus" }}
  match($0, /S?Xid \([^)]*\): [0-9]+/) {{
    key = substr($0, RSTART, RLENGTH) ($0 ~ /{_FATAL.pattern}/ ? " fatal" : "")
  }}
  key != "" {{ count[key]++; last[key] = $0 }}
  END {{ for (key in count) print count[key], last[key] }}'
"""


class Event(NamedTuple):
    """One kind of message about one device."""

    label: str
    device: str
    #: None where it is no reason to refuse the node.
    action: Action | None
    times: int
    last_line: str

    @property
    def kind(self) -> tuple[object, ...]:
        """What it has in common with its repeats."""
        return self.label, self.device, self.action, bool(_FATAL.search(self.last_line))


def _action(kind: str, code: int, text: str) -> Action | None:
    if kind == "SXid" or code in _NVLINK_5:
        return "reboot" if _FATAL.search(text) else None
    if code == _RECOVERY:
        return "reboot" if re.search("Reset|Reboot", text.rpartition(" to ")[2]) else None
    if code in _REPLACE:
        return "replace"
    return "reboot" if code in _REBOOT else None


def _event(row: str) -> Event:
    times, _, line = row.partition(" ")
    if found := _XID.search(line):
        kind, device, code, text = found.groups()
        action = _action(kind, int(code), text)
        return Event(f"{kind} {code}", device, action, whole_number(times), line.strip())
    if "fallen off the bus" in line:
        return Event(_OFF_THE_BUS, "", "reboot", whole_number(times), line.strip())
    return Event(_UNREAD, "", None, whole_number(times), line.strip())


def require_access(output: Output) -> None:
    """Raise UnknownError if `READ_LOG` could not read the log."""
    if output.status == _NO_ACCESS:
        raise UnknownError("this user cannot read it with dmesg, sudo -n dmesg or journalctl -k")


def _parse(output: Output) -> tuple[Event, ...]:
    require_access(output)
    events = map(_event, output.succeeded())
    return tuple(sorted(events, key=lambda event: (event.label, event.device)))


KERNEL_LOG = Reading("xids", "dmesg", _COMMAND, _parse)

_REMEDIES: dict[Action, str] = {
    "replace": "Replace the node.",
    "reboot": "Reboot the node and verify again. Replace it if the error returns.",
}


def _findings(events: Sequence[Event], when: str) -> Iterator[Finding]:
    by_action: dict[Action | None, list[Event]] = defaultdict(list)
    for event in events:
        if event.label != _UNREAD:
            by_action[event.action].append(event)
    for action, group in by_action.items():
        labels = name_list(dict.fromkeys(event.label for event in group))
        summary = f"The kernel logged {labels} {when}."
        lines = [event.last_line for event in group]
        if action:
            finding = fault("gpu-xid", summary, action, _REMEDIES[action], lines)
        else:
            remedy = "This is usually an application's fault or was corrected. Watch for repeats."
            finding = warning("gpu-xid-minor", summary, remedy, lines)
        yield replace(finding, count=sum(event.times for event in group))
    for event in events:
        if event.label == _UNREAD:
            raise not_understood("dmesg", event.last_line)


def _judge(node: Subject) -> Iterator[Finding]:
    return _findings(node.probe[KERNEL_LOG], "since boot")


def _judge_new(node: Subject) -> Iterator[Finding]:
    known = node.probe.get(KERNEL_LOG)
    before = {event.kind: event for event in known or ()}
    new = []
    for event in node.latest[KERNEL_LOG]:
        old = before.get(event.kind)
        if old is None:
            new.append(event)
        # The log is a ring, so a count can fall while new lines arrive.
        elif event.times > old.times or event.last_line != old.last_line:
            times = max(event.times - old.times, 1)
            new.append(event._replace(times=times, action="replace" if event.action else None))
    return _findings(new, "since boot" if known is None else "during the tests")


XIDS = Check(
    "the kernel log for Xids",
    (KERNEL_LOG,),
    _judge,
    {
        "gpu-xid": f"Error: Xid {', '.join(map(str, _REPLACE))} (replace); Xid "
        f"{', '.join(map(str, _REBOOT))}, an Xid {_RECOVERY} that asks for a reset, an SXid or "
        f"an Xid from {_NVLINK_5[0]} to {_NVLINK_5[-1]} whose line says Fatal, "
        "or a GPU off the bus with no Xid (reboot).",
        "gpu-xid-minor": "Warning: any other Xid or SXid.",
    },
)
NEW_XIDS = Check(
    "the kernel log for new Xids",
    (KERNEL_LOG,),
    _judge_new,
    {
        "gpu-xid": "Error: as before the tests. One that has come back means replace.",
        "gpu-xid-minor": "Warning: any other new Xid or SXid.",
    },
)
