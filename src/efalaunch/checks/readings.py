"""Taking many readings on a node in one script, and telling their answers apart again.

Readings run side by side. Each line that one prints comes back as `name: line`, followed by
`name= status count`. A program's output therefore cannot pose as another's, and a reading that hung
or was cut off has no status, or the wrong count.
"""

import re
import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Generic, TypeVar, cast

from efalaunch.model.remote import NODE_ROOT
from efalaunch.util.text import printable

T = TypeVar("T")

MAX_LINES = 1000
MAX_LINE_LENGTH = 400
_NOT_FOUND = 127
_FLOODED = 256
_BEGIN, _END = "efalaunch-readings 1", "efalaunch-readings end"
_STATUS = re.compile(r"([0-9]{1,3}) ([0-9]{1,6})")

# Takes pairs of name and command. `timeout` waits only for this shell, which can always be killed,
# and a program stuck in the kernel holds nothing but the pipe of the command substitution, so the
# SSH channel still closes. The memory limit, which the program does not inherit, stops one that
# prints without end. Each line is one short write, which a pipe never mixes with another's.
# The trap kills the process group that `timeout` made, since the `timeout` of uutils (Ubuntu 26.04)
# sends SIGKILL to its child alone.
_TAKE = f"""R={NODE_ROOT}
take() {{
  ulimit -S -v unlimited && ulimit -S -v 131072
  text=$(ulimit -S -v unlimited; eval "$2" 2>&1)
  status=$? count=0 IFS='
'
  set -f
  for line in $text; do
    [ $count -lt {MAX_LINES} ] || {{ status={_FLOODED}; break; }}
    printf '%s: %.{MAX_LINE_LENGTH}s\\n' "$1" "$line"
    count=$((count + 1))
  done
  echo "$1= $status $count"
}}
trap 'kill -s KILL 0' TERM
while [ $# != 0 ]; do take "$1" "$2" & shift 2; done
wait
"""


class UnknownError(Exception):
    """A reading gave no usable answer. The message says why, as a clause."""


def not_understood(program: str, line: str) -> UnknownError:
    """The error for wording that a parser does not know, which is never a fault of the node."""
    return UnknownError(f"the output of {program} was not understood ({line.strip()[:200]})")


@dataclass(frozen=True)
class Output:
    """What one reading printed, on both streams, without blank lines."""

    program: str
    status: int
    lines: Sequence[str]

    def succeeded(self) -> Sequence[str]:
        """The lines, provided that the program reported success."""
        if self.status:
            said = f" ({self.lines[-1].strip()[:160]})" if self.lines else ""
            raise UnknownError(f"{self.program} exited with {self.status}{said}")
        return self.lines

    def unreadable(self, line: str | None = None) -> UnknownError:
        """The error for output in no format that we know. It quotes this line, or the first."""
        if line is None and not self.lines:
            return UnknownError(f"{self.program} printed nothing")
        return not_understood(self.program, self.lines[0] if line is None else line)


@dataclass(frozen=True, eq=False)
class Reading(Generic[T]):
    """A command and its parser."""

    name: str
    #: What to call it in messages and in the catalogue.
    program: str
    #: POSIX sh, in which $R is the node's root.
    command: str
    #: Raises UnknownError or ValueError where the output is no answer.
    parse: Callable[[Output], T]
    #: On eight GPUs with no persistence daemon, nvidia-smi takes many seconds for each call.
    seconds: int = 60
    #: A reading that waits for hardware to come up, and so must end before this one starts.
    after: "Reading[Any] | None" = None


class Answers:
    """The parsed readings of one script on one node."""

    def __init__(self, text: str, readings: Iterable[Reading[Any]]) -> None:
        rows = printable(text).split("\n")
        #: Whether the script ran once, from its start to its end.
        self.complete = rows.count(_BEGIN) == rows.count(_END) == 1
        lines: dict[str, list[str]] = defaultdict(list)
        for row in rows:
            tag, _, rest = row.partition(" ")
            lines[tag].append(rest)
        self._values: dict[str, object] = {}
        self._gaps: dict[str, str] = {}
        #: Whether any reading was ended at its deadline.
        self.late = False
        for reading in readings:
            name = reading.name
            try:
                output = self._output(reading, lines[f"{name}:"], lines[f"{name}="])
                self._values[name] = _parsed(reading, output)
            except UnknownError as gap:
                self._gaps[name] = str(gap)

    def _output(self, reading: Reading[Any], lines: list[str], statuses: list[str]) -> Output:
        if not statuses and not self.complete:
            raise UnknownError("the node's answer was cut off")
        if not statuses:
            self.late = True
            raise UnknownError(f"{reading.program} did not finish in time")
        status = _STATUS.fullmatch(statuses[0])
        if not status or len(statuses) > 1 or int(status[2]) != len(lines):
            raise UnknownError("the node's answer was garbled")
        # The loader gives the same status for a program that lacks a library.
        if int(status[1]) == _NOT_FOUND and not any("shared libraries" in x for x in lines):
            raise UnknownError(f"{reading.program} is not installed")
        if int(status[1]) == _FLOODED:
            raise UnknownError(f"{reading.program} printed over {MAX_LINES:,} lines")
        return Output(reading.program, int(status[1]), [x[:MAX_LINE_LENGTH] for x in lines])

    def __getitem__(self, reading: Reading[T]) -> T:
        """The reading's value, or UnknownError."""
        self.require(reading)
        return cast(T, self._values[reading.name])

    def require(self, *readings: Reading[Any]) -> None:
        """Raise UnknownError unless every one of the readings has a value."""
        for reading in readings:
            if reading.name in self._gaps:
                raise UnknownError(self._gaps[reading.name])

    def get(self, reading: Reading[T]) -> T | None:
        """The reading's value, or None."""
        return cast(T | None, self._values.get(reading.name))


def _parsed(reading: Reading[T], output: Output) -> T:
    try:
        return reading.parse(output)
    except ValueError as error:
        culprit = next((line for line in output.lines if str(error) in line), None)
        raise output.unreadable(culprit) from None


def whole_number(text: str) -> int:
    """A count as programs print it. `int` alone also takes signs, and numbers of any size."""
    if not (text.isascii() and text.isdigit() and len(text) <= 20):
        raise ValueError(text)
    return int(text)


def script_for(
    title: str, readings: Sequence[Reading[Any]], limit: int | None = None, setup: str = ""
) -> str:
    """A script that takes all the readings. `limit` shortens every deadline to so many seconds."""
    return "\n".join(
        [
            f"# efalaunch: {title}",
            "command -v timeout >/dev/null || { echo 'timeout is not installed' >&2; exit 127; }",
            f'export LC_ALL=C PATH="$PATH":{NODE_ROOT}/usr/sbin:{NODE_ROOT}/sbin',
            setup,
            _taking(tuple(readings), limit),
        ]
    )


@lru_cache(maxsize=16)
def _taking(readings: tuple[Reading[Any], ...], limit: int | None) -> str:
    def take(group: Sequence[Reading[Any]]) -> str:
        seconds = min(group[0].seconds, limit or group[0].seconds)
        pairs = " \\\n".join(f"{r.name} {shlex.quote(r.command.strip())}" for r in group)
        return f'timeout -k 1 {seconds} sh -c "$take" sh {pairs}'

    def start(ready: Iterable[Reading[Any]]) -> Iterator[str]:
        # Readings with the same deadline share one `timeout`, which ends only those still running.
        groups: dict[int, list[Reading[Any]]] = defaultdict(list)
        for reading in ready:
            if followers := [other for other in readings if other.after is reading]:
                yield from ("{", take([reading]), *start(followers), "wait", "} &")
            else:
                groups[reading.seconds].append(reading)
        yield from (f"{take(group)} &" for group in groups.values())

    return "\n".join(
        [
            f"take={shlex.quote(_TAKE)}",
            f"echo {_BEGIN}",
            # Sent as they came, the lines would each be a packet to decrypt.
            "all=$({",
            *start(reading for reading in readings if reading.after not in readings),
            "wait",
            "} </dev/null 2>/dev/null)",
            f'printf "%s\\n" "$all" "{_END}"\n',
        ]
    )


def longest_wait(readings: Sequence[Reading[Any]]) -> int:
    """Seconds that a script of these readings takes when every program hangs."""
    return max(
        r.seconds + (r.after.seconds if r.after and r.after in readings else 0) for r in readings
    )
