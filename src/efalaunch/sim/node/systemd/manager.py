"""One boot's systemd: it loads units from the node's disk, and runs them."""

import contextlib
import os
import re
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from functools import partial

from efalaunch.sim.node.alarms import Alarms
from efalaunch.sim.node.chassis import Chassis
from efalaunch.sim.node.exits import ExitError
from efalaunch.sim.node.systemd.units import Unit, parse_calendar, parse_unit

FABRIC_MANAGER = "nvidia-fabricmanager.service"
#: The system's own program folders, which on a simulated node are its stand-ins.
_SYSTEM_FOLDER = re.compile(r"(?<![\w./-])(?:/usr)?/s?bin/")


class Systemd:
    """Timers live in memory, so they end with the boot; enabled units start again at the next."""

    def __init__(self, node: Chassis, alarms: Alarms, power: Callable[[bool], None]) -> None:
        """`power` is told whether to start the machine again after stopping it."""
        self._node, self._alarms, self._power = node, alarms, power
        self._boot = node.boots
        self._lock = threading.RLock()
        self.folder = node.root / "etc/systemd/system"
        self._stamps = node.root / "var/lib/systemd/timers"
        self._loaded: dict[str, Unit] = {}
        #: Units that systemd-run made, which have no file.
        self.transient: dict[str, Unit] = {}
        self.states = {FABRIC_MANAGER: node.fabric_manager}
        #: When each unit was last started.
        self._started: dict[str, float] = {}
        #: When each timer last rang, and when it next will.
        self.rang: dict[str, float] = {}
        self.next_elapse: dict[str, float] = {}
        self._running: dict[str, subprocess.Popen[bytes]] = {}
        self._shutdown: object = None

    def start_enabled(self) -> None:
        """What booting does."""
        for link in sorted(self.folder.glob("*.wants/*")):
            with contextlib.suppress(ExitError):
                self.start(link.name, wait=False)

    def unit(self, name: str) -> Unit | None:
        """A unit as it was when first used, or at the last daemon-reload."""
        with self._lock, contextlib.suppress(OSError):
            if name not in self._loaded and name not in self.transient:
                text = (self.folder / name).read_text(errors="replace")
                self._loaded[name] = parse_unit(name, text)
        return self.transient.get(name) or self._loaded.get(name)

    def reload(self) -> None:
        """daemon-reload."""
        with self._lock:
            self._loaded.clear()
            for name in list(self.next_elapse):
                self._schedule(name)

    def state(self, name: str) -> str:
        """What is-active prints."""
        return self.states.get(name, "inactive")

    def start(self, name: str, *, wait: bool = True) -> None:
        """Start a unit unless it is active. ExitError if it cannot be started."""
        if name == FABRIC_MANAGER:
            self._set_fabric_manager(self._node.fabric_manager)
            self._require(name, self.state(name) == "active")
            return
        if not (unit := self.unit(name)):
            raise ExitError(5, f"Failed to start {name}: Unit {name} not found.")
        with self._lock:
            if self.state(name) in ("active", "activating"):
                return
            if unit.is_timer:
                self._start_timer(unit)
                return
            self.states[name] = "activating" if unit.last("Type") == "oneshot" else "active"
            self._started[name] = time.time()
            for timer in [timer for timer in self.rang if self.state(timer) == "active"]:
                self._schedule(timer)
        service = threading.Thread(target=self._run_service, args=(unit,), daemon=True)
        service.start()
        if wait and unit.last("Type") == "oneshot":
            service.join()
            self._require(name, self.state(name) != "failed")

    def stop(self, name: str) -> None:
        """Stop a unit. ExitError if there is no such unit."""
        if name == FABRIC_MANAGER:
            self._set_fabric_manager("inactive")
            return
        if not self.unit(name) and name not in self.states:
            raise ExitError(5, f"Failed to stop {name}: Unit {name} not loaded.")
        with self._lock:
            self.states[name] = "inactive"
            self.next_elapse.pop(name, None)
            process = self._running.pop(name, None)
            if process and process.returncode is None:
                with contextlib.suppress(OSError):
                    os.killpg(process.pid, signal.SIGTERM)

    def shut_down(self, seconds: float | None, *, restart: bool = False) -> None:
        """Schedule the machine's end, in place of any other; None only cancels."""
        self._shutdown = ticket = object()

        def act() -> None:
            if self._current() and self._shutdown is ticket:
                self._power(restart)

        if seconds is not None:
            # A moment's grace lets the command that asked for it return, as on a real machine.
            self._alarms.at(time.time() + seconds + 0.3, act)

    def _current(self) -> bool:
        return self._node.powered and self._node.boots == self._boot

    @staticmethod
    def _require(name: str, started: bool) -> None:
        if not started:
            message = f"Job for {name} failed because the control process exited with error code."
            raise ExitError(1, message)

    def _set_fabric_manager(self, state: str) -> None:
        self.states[FABRIC_MANAGER] = state
        path = self._node.root / ".sim/boot/fabric-manager"
        # The file is shared with other nodes, so it is replaced and not written over.
        path.unlink(missing_ok=True)
        path.write_text(f"{state}\n")

    def _start_timer(self, timer: Unit) -> None:
        name, now = timer.name, time.time()
        if not self.unit(timer.service):
            raise ExitError(
                1, f"Job for {name} failed: unit {timer.service} to trigger not loaded."
            )
        monotonic = ("OnBootSec", "OnStartupSec", "OnActiveSec", "OnUnitActiveSec")
        if not (self._calendar(timer) or any(map(timer.spans, monotonic))):
            raise ExitError(1, f"Failed to start {name}: Unit {name} has a bad unit file setting.")
        self.states[name] = "active"
        self._started[name] = now
        self.rang.setdefault(name, 0)
        if timer.flag("Persistent") and not (self._stamps / name).exists():
            self._stamp(name, now)
        self._schedule(name)

    def _calendar(self, timer: Unit) -> list[float]:
        zones = not self._node.image.from_2023
        moments = (parse_calendar(text, zones=zones) for text in timer.all("OnCalendar"))
        return [moment for moment in moments if moment is not None]

    def _stamp(self, name: str, when: float) -> None:
        self._stamps.mkdir(parents=True, exist_ok=True)
        (self._stamps / name).write_text(str(when))

    def _schedule(self, name: str) -> None:
        self.next_elapse.pop(name, None)
        if not (timer := self.unit(name)):
            return
        # A date that passed before the timer started counts only if it is persistent.
        since = self._started[name]
        if timer.flag("Persistent"):
            with contextlib.suppress(OSError, ValueError):
                since = float((self._stamps / name).read_text())
        moments = [moment for moment in self._calendar(timer) if moment > since]
        for setting, base in (
            ("OnBootSec", self._node.booted_at),
            ("OnStartupSec", self._node.booted_at),
            ("OnActiveSec", self._started[name]),
            ("OnUnitActiveSec", self._started.get(timer.service)),
        ):
            moments += [base + span for span in timer.spans(setting)] if base else []
        if coming := [moment for moment in moments if moment > self.rang[name]]:
            self.next_elapse[name] = min(coming)
            self._alarms.at(min(coming), partial(self._ring, timer, min(coming)))

    def _ring(self, timer: Unit, when: float) -> None:
        with self._lock, contextlib.suppress(ExitError, OSError):
            if not self._current() or self.next_elapse.get(timer.name) != when:
                return
            self.rang[timer.name] = max(time.time(), when)
            if timer.flag("Persistent"):
                self._stamp(timer.name, time.time())
            self._schedule(timer.name)
            self.start(timer.service, wait=False)

    def _run_service(self, unit: Unit) -> None:
        env = dict(self._node.root_environment)
        process, succeeded = None, True
        try:
            for setting in unit.all("Environment"):
                env.update(word.partition("=")[::2] for word in shlex.split(setting))
            for line in unit.all("ExecStartPre") + unit.all("ExecStart"):
                command = _SYSTEM_FOLDER.sub("", line.lstrip("-+!@"))
                argv = shlex.split(command.replace("%%", "%").replace("$$", "$"))
                with (self._node.root / "var/log/syslog").open("ab") as log:
                    process = self._running[unit.name] = self._node.processes.start(
                        argv,
                        env,
                        cwd=self._node.root,
                        stdin=subprocess.DEVNULL,
                        stdout=log,
                        stderr=log,
                    )
                if process.wait() and not line.startswith("-"):
                    succeeded = False
                    break
        except (OSError, ValueError):
            succeeded = False
        with self._lock:
            # Unless it was stopped meanwhile.
            if self._running.get(unit.name) is process:
                self._running.pop(unit.name, None)
                rest = "active" if unit.flag("RemainAfterExit") else "inactive"
                self.states[unit.name] = rest if succeeded else "failed"
