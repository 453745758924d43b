"""The clock, without which the logs of different nodes cannot be lined up."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from efalaunch.checks.check import Check, Subject, warning
from efalaunch.checks.readings import Output, Reading
from efalaunch.model.findings import Finding

MAX_OFFSET_MS = 100

_COMMAND = """
chronyc -n tracking 2>/dev/null || exec timedatectl status
"""


class Clock(NamedTuple):
    """timedatectl gives no offset."""

    synchronised: bool
    offset_ms: float | None


def _parse(output: Output) -> Clock:
    text = "\n".join(output.succeeded())
    leap = re.search(r"^Leap status +: (.+)", text, re.MULTILINE)
    offset = re.search(r"^System time +: ([0-9]{1,12}\.[0-9]+) seconds", text, re.MULTILINE)
    if leap and offset:
        return Clock("Not synchronised" not in leap[1], float(offset[1]) * 1000)
    if answer := re.search(r"(?:System clock|NTP) synchronized: (yes|no)", text):
        return Clock(answer[1] == "yes", None)
    raise output.unreadable()


TRACKING = Reading("clock", "chronyc or timedatectl", _COMMAND, _parse)


def _judge(node: Subject) -> Iterator[Finding]:
    clock = node.probe[TRACKING]
    remedy = "Run chrony against the Amazon Time Sync Service. After boot it needs a minute."
    if not clock.synchronised:
        yield warning("clock", "The clock is not synchronised.", remedy)
    elif clock.offset_ms and clock.offset_ms > MAX_OFFSET_MS:
        summary = f"The clock is off by more than {MAX_OFFSET_MS} ms."
        yield warning("clock", summary, remedy, [f"offset: {clock.offset_ms:,.0f} ms"])


CLOCK = Check(
    "the clock",
    (TRACKING,),
    _judge,
    {"clock": f"Warning: not synchronised, or off by more than {MAX_OFFSET_MS} ms."},
    decisive=False,
    needs_gpu=False,
)
