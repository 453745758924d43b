"""What `systemctl status` and the list verbs print, in the layout of systemd 257."""

import time
from collections.abc import Sequence
from fnmatch import fnmatchcase

from efalaunch.sim.node.systemd.manager import Systemd

_MARKS = {"inactive": "\N{WHITE CIRCLE}", "failed": "\N{MULTIPLICATION SIGN}"}
_DOT = "\N{BLACK CIRCLE}"


def timestamp(when: float | None) -> str:
    """A moment as systemd writes it; nothing for None."""
    return time.strftime("%a %Y-%m-%d %H:%M:%S UTC", time.gmtime(when)) if when else ""


def status(systemd: Systemd, name: str, file_state: str) -> list[str]:
    """The unit's summary, without its log."""
    state, unit = systemd.state(name), systemd.unit(name)
    preset = "" if file_state == "static" else "; preset: enabled"
    lines = [
        f"{_MARKS.get(state, _DOT)} {name} - {_description(systemd, name)}",
        f"     Loaded: loaded (/etc/systemd/system/{name}; {file_state}{preset})",
        f"     Active: {state} ({'Result: exit-code' if state == 'failed' else _sub(name, state)})",
    ]
    if unit and unit.is_timer:
        when = systemd.next_elapse.get(name)
        trigger = f"{timestamp(when)}; {_span(when - time.time())} left" if when else "n/a"
        lines += [f"    Trigger: {trigger}", f"   Triggers: {_DOT} {unit.service}"]
    return lines


def listing(systemd: Systemd, verb: str, patterns: Sequence[str], *, legend: bool) -> list[str]:
    """The lines of list-units, list-timers or list-jobs."""
    if verb == "list-jobs":
        return ["No jobs running."] if legend else []
    states = {
        name: state
        for name, state in sorted(systemd.states.items())
        if state != "inactive" and any(fnmatchcase(name, each) for each in patterns or "*")
    }
    if verb == "list-timers":
        head = ["NEXT", "LEFT", "LAST", "PASSED", "UNIT", "ACTIVATES"]
        rows = [_timer_row(systemd, name) for name in states if name.endswith(".timer")]
        foot = [f"{len(rows)} timers listed.", "Pass --all to see loaded but inactive timers, too."]
    else:
        head = [" ", "UNIT", "LOAD", "ACTIVE", "SUB", "DESCRIPTION"]
        rows = [
            [
                *(_DOT if state == "failed" else " ", name, "loaded"),
                *(state, _sub(name, state), _description(systemd, name)),
            ]
            for name, state in states.items()
        ]
        foot = [
            f"{len(rows)} loaded units listed. Pass --all to see loaded but inactive units, too."
        ]
    return [*_table([head, *rows]), "", *foot] if legend else _table(rows)


def _timer_row(systemd: Systemd, name: str) -> list[str]:
    coming, last, unit = systemd.next_elapse.get(name), systemd.rang.get(name), systemd.unit(name)
    return [
        *((timestamp(coming), _span(coming - time.time())) if coming else "--"),
        *((timestamp(last), f"{_span(time.time() - last)} ago") if last else "--"),
        *(name, unit.service if unit else "-"),
    ]


def _description(systemd: Systemd, name: str) -> str:
    unit = systemd.unit(name)
    return (unit and unit.last("Description")) or name


def _sub(name: str, state: str) -> str:
    active = "waiting" if name.endswith(".timer") else "running"
    return {"active": active, "activating": "start", "inactive": "dead"}.get(state, state)


def _span(seconds: float) -> str:
    minutes, rest = divmod(max(0, int(seconds)), 60)
    if minutes < 5:
        return f"{minutes}min {rest}s" if minutes else f"{rest}s"
    return f"{minutes}min" if minutes < 60 else f"{minutes // 60}h {minutes % 60}min"


def _table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [" ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
