"""The clock, without which the logs of different nodes cannot be lined up."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from efalaunch.checks.check import Check, Subject, warning
from efalaunch.checks.readings import Output, Reading
from efalaunch.model.findings import Finding

MAX_OFFSET_MS = 100

_COMMAND = """
chronyc -n tracking 2>/dev/null && exit
status=$?
command -v timedatectl >/dev/null || exit $status
exec timedatectl status
"""
_LEAP = re.compile(r"^Leap status +: (.+)", re.MULTILINE)
_OFFSET = re.compile(r"^System time +: ([0-9]{1,12}\.[0-9]+) seconds.*", re.MULTILINE)
_SYSTEMD = re.compile(r"(?:System clock|NTP) synchronized: (.+)")
#: Whether each of chrony's and timedatectl's states means that the clock is synchronised.
_STATES = {
    **dict.fromkeys(("Normal", "Insert second", "Delete second", "yes"), True),
    **dict.fromkeys(("Not synchronised", "no"), False),
}


class Clock(NamedTuple):
    """timedatectl gives no offset."""

    synchronised: bool
    offset_ms: float | None
    #: The lines that say so.
    said: tuple[str, ...]


def _parse(output: Output) -> Clock:
    text = "\n".join(output.succeeded())
    offset = _OFFSET.search(text)
    state = (offset and _LEAP.search(text)) or _SYSTEMD.search(text)
    if not state:
        raise output.unreadable()
    if (synchronised := _STATES.get(state[1].strip())) is None:
        raise output.unreadable(state[0])
    if offset:
        return Clock(synchronised, float(offset[1]) * 1000, (state[0], offset[0]))
    return Clock(synchronised, None, (state[0],))


TRACKING = Reading("clock", "chronyc or timedatectl", _COMMAND, _parse)


def _judge(node: Subject) -> Iterator[Finding]:
    clock = node.probe[TRACKING]
    remedy = "Run chrony against the Amazon Time Sync Service. After boot it needs a minute."
    if not clock.synchronised:
        yield warning("clock", "The clock is not synchronised.", remedy, clock.said[:1])
    elif clock.offset_ms and clock.offset_ms > MAX_OFFSET_MS:
        summary = f"The clock is off by more than {MAX_OFFSET_MS} ms."
        yield warning("clock", summary, remedy, clock.said[1:])


CLOCK = Check(
    "the clock",
    (TRACKING,),
    _judge,
    {"clock": f"Warning: not synchronised, or off by more than {MAX_OFFSET_MS} ms."},
    decisive=False,
    needs_gpu=False,
)
