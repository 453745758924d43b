"""systemctl, systemd-run, shutdown and their kin."""

import contextlib
import getopt
import re
import shlex
from collections.abc import Callable

from efalaunch.sim.node.calls import Call, ExitError
from efalaunch.sim.node.systemd import listings
from efalaunch.sim.node.systemd.manager import FABRIC_MANAGER, Systemd
from efalaunch.sim.node.systemd.units import Unit

_FLAGS = ["now", "quiet", "force", "no-pager", "no-legend", "no-block", "all", "value", "property="]
_TIMER_FLAGS = {
    "--on-active": "OnActiveSec",
    "--on-boot": "OnBootSec",
    "--on-unit-active": "OnUnitActiveSec",
    "--on-calendar": "OnCalendar",
}


def _options(call: Call, short: str, long: list[str]) -> tuple[list[tuple[str, str]], list[str]]:
    try:
        return getopt.gnu_getopt(call.argv[1:], short, long)
    except getopt.GetoptError as error:
        raise ExitError(1, f"{call.program}: unrecognized option '{error.opt}'") from None


def _need_root(call: Call, action: str) -> None:
    if not call.as_root:
        raise ExitError(1, f"Failed to {action}: Interactive authentication required.")


def shutdown(call: Call) -> int:
    """`shutdown [-h|-P|-r|-c] [now|+MINUTES]`. With no time it waits a minute."""
    options, words = _options(call, "hHPrc", ["halt", "poweroff", "reboot", "no-wall"])
    flags = dict(options)
    _need_root(call, "power off system via logind")
    when = re.fullmatch(r"now|\+(\d{1,7})", words[0] if words else "+1")
    if not when:
        raise ExitError(1, f"Failed to parse time specification: {words[0]}")
    seconds = None if "-c" in flags else 60 * int(when[1] or 0)
    call.node.systemd.shut_down(seconds, restart="-r" in flags or "--reboot" in flags)
    return 0


def power(call: Call, verb: str | None = None) -> int:
    """`poweroff`, `halt` and `reboot`."""
    verb = verb or call.program
    _need_root(call, f"{verb} system via logind")
    call.node.systemd.shut_down(0, restart=verb == "reboot")
    return 0


def systemd_run(call: Call) -> int:
    """A service, with a timer if asked, that lasts until the next boot."""
    names = ["unit=", "quiet", "collect", *(f"{flag[2:]}=" for flag in _TIMER_FLAGS)]
    options, argv = _options(call, "+qu:", names)
    _need_root(call, "start transient service unit")
    if not argv:
        raise ExitError(1, "Command line to execute required.")
    systemd, flags = call.node.systemd, dict(options)
    name = flags.get("--unit") or flags.get("-u") or f"run-u{call.pid}"
    command = shlex.join(argv).replace("%", "%%").replace("$", "$$")
    units = [Unit(f"{name}.service", {"ExecStart": [command]})]
    if times := {_TIMER_FLAGS[flag]: [text] for flag, text in options if flag in _TIMER_FLAGS}:
        units.append(Unit(f"{name}.timer", times))
    systemd.transient.update((unit.name, unit) for unit in units)
    systemd.start(units[-1].name)
    call.err(f"Running as unit: {units[-1].name}\n")
    return 0


def systemctl(call: Call) -> int:
    """The verbs that manage units, and those that stop the machine."""
    options, words = _options(call, "qfp:", _FLAGS)
    verb, *given = words or ["list-units"]
    names = [name if "." in name else f"{name}.service" for name in given]
    if verb in ("poweroff", "halt", "reboot"):
        return power(call, verb)
    control = _Systemctl(call, options)
    if verb in ("list-units", "list-timers", "list-jobs"):
        return control.listing(verb, given)
    if verb == "daemon-reload":
        _need_root(call, "reload daemon")
        call.node.systemd.reload()
        return 0
    if verb not in control.queries | control.changes:
        raise ExitError(1, f"Unknown command verb '{verb}'.")
    if not names:
        raise ExitError(1, "Too few arguments.")
    if verb in control.queries:
        return min([control.queries[verb](name) for name in names])
    for name in names:
        _need_root(call, f"{verb} {name}")
        control.changes[verb](name)
    return 0


class _Systemctl:
    def __init__(self, call: Call, options: list[tuple[str, str]]) -> None:
        self._call, self._options = call, options
        self._flags = dict(options)
        self._systemd: Systemd = call.node.systemd
        self.queries: dict[str, Callable[[str], int]] = {
            "is-active": self._is_active,
            "is-enabled": self._is_enabled,
            "status": self._status,
            "show": self._show,
        }
        self.changes: dict[str, Callable[[str], None]] = {
            "start": self._start,
            "stop": self._systemd.stop,
            "restart": self._restart,
            "enable": self._enable,
            "disable": self._disable,
        }

    def listing(self, verb: str, patterns: list[str]) -> int:
        legend = "--no-legend" not in self._flags
        for line in listings.listing(self._systemd, verb, patterns, legend=legend):
            self._say(line)
        return 0

    def _say(self, line: str) -> None:
        if not self._flags.keys() & {"-q", "--quiet"}:
            self._call.out(f"{line}\n")

    def _start(self, name: str) -> None:
        self._systemd.start(name, wait="--no-block" not in self._flags)

    def _restart(self, name: str) -> None:
        if not self._file_state(name):
            raise ExitError(5, f"Failed to restart {name}: Unit {name} not found.")
        self._systemd.stop(name)
        self._start(name)

    def _file_state(self, name: str) -> str:
        folder = self._systemd.folder
        if name == FABRIC_MANAGER or any(folder.glob(f"*.wants/{name}")):
            return "enabled"
        unit = self._systemd.unit(name)
        return "" if not unit else "disabled" if unit.all("WantedBy") else "static"

    def _with_file(self, name: str, verb: str) -> Unit:
        unit = self._systemd.unit(name)
        if not (unit and (self._systemd.folder / name).exists()):
            raise ExitError(1, f"Failed to {verb} unit: Unit {name} does not exist")
        return unit

    def _enable(self, name: str) -> None:
        folder = self._systemd.folder
        for target in " ".join(self._with_file(name, "enable").all("WantedBy")).split():
            link = folder / f"{target}.wants" / name
            link.parent.mkdir(exist_ok=True)
            with contextlib.suppress(FileExistsError):
                link.symlink_to(folder / name)
                self._call.err(f"Created symlink '{link}' → '{folder / name}'.\n")
        self._systemd.reload()
        if "--now" in self._flags:
            self._start(name)

    def _disable(self, name: str) -> None:
        self._with_file(name, "disable")
        for link in list(self._systemd.folder.glob(f"*.wants/{name}")):
            link.unlink(missing_ok=True)
            self._call.err(f"Removed '{link}'.\n")
        self._systemd.reload()
        if "--now" in self._flags:
            self._systemd.stop(name)

    def _is_active(self, name: str) -> int:
        self._say(state := self._systemd.state(name))
        return 0 if state == "active" else 3 if self._file_state(name) else 4

    def _is_enabled(self, name: str) -> int:
        self._say(state := self._file_state(name) or "not-found")
        return {"disabled": 1, "not-found": 4}.get(state, 0)

    def _status(self, name: str) -> int:
        if not (file_state := self._file_state(name)):
            raise ExitError(4, f"Unit {name} could not be found.")
        self._say("\n".join(listings.status(self._systemd, name, file_state)))
        return 0 if self._systemd.state(name) == "active" else 3

    def _show(self, name: str) -> int:
        properties = {
            "Id": name,
            "LoadState": "loaded" if self._file_state(name) else "not-found",
            "ActiveState": self._systemd.state(name),
            "UnitFileState": self._file_state(name),
            "NextElapseUSecRealtime": listings.timestamp(self._systemd.next_elapse.get(name)),
        }
        asked = ",".join(text for flag, text in self._options if flag in ("-p", "--property"))
        for key, value in properties.items():
            if not asked or key in asked.split(","):
                self._say(value if "--value" in self._flags else f"{key}={value}")
        return 0
