"""The node checks from inside a container, which sees only part of the node.

Its image may lack awk, so the readings that use awk are taken by Python, in the same format.
"""

import shlex
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any

from efalaunch.checks import smi
from efalaunch.checks.catalog import (
    clock,
    efa,
    host,
    network,
    nvlink,
    sampler,
    settings,
    software,
    traffic,
    versions,
    xid,
)
from efalaunch.checks.check import Check, Subject, readings_of, run_checks, warning
from efalaunch.checks.judge import subject_of
from efalaunch.checks.load import LOAD_CHECKS
from efalaunch.checks.predictions import ANSWERED_BY_TESTS
from efalaunch.checks.probe import NODE_CHECKS, READINGS, NodeFacts
from efalaunch.checks.readings import Answers, Reading, UnknownError, script_for
from efalaunch.model.findings import Finding
from efalaunch.model.hardware import Hardware
from efalaunch.util.text import name_list

NOT_MADE = "check-not-made"

_PYTHON = 'exec python3 -IS -c "$EFALAUNCH_READINGS" "$R"'
# An image's systemctl knows nothing of the node's services. A node that is booting is probed again.
_FABRIC = f"""
gpus=$({smi.query("index", "fabric.state", "fabric.status")} 2>/dev/null)
printf '%s\\n' "$gpus"
read -r uptime rest <"$R/proc/uptime"
case $gpus in *'In Progress'*|*'Not Started'*)
  [ "${{uptime%.*}}" -ge {nvlink.BOOT_SECONDS} ] || echo booting ;;
esac
"""
_COMMANDS: dict[Reading[Any], str] = {
    efa.DEVICES: f"{_PYTHON} devices {' '.join(efa.COUNTERS)}",
    settings.SETTINGS: f"{_PYTHON} settings",
    sampler.SAMPLES: f"{sampler.STOP}{_PYTHON} samples {sampler.BUSY}",
    nvlink.FABRIC: _FABRIC,
    **dict.fromkeys((xid.KERNEL_LOG, clock.TRACKING, network.NETWORK), "exit 127"),
    software.MPI_VERSION: "exit 127",
}
_LOAD_READINGS = readings_of(LOAD_CHECKS)

#: What a container cannot see.
_HIDDEN = (xid.XIDS, xid.NEW_XIDS, clock.CLOCK, network.INTERFACE)
#: The other versions are those of the image.
_THE_NODE_S = ("driver", "kernel", "vbios", "efa_driver")


def _script(title: str, readings: Sequence[Reading[Any]], setup: str = "") -> str:
    own: dict[Reading[Any] | None, Reading[Any]] = {}
    for reading in sorted(readings, key=lambda each: each.after is not None):
        command = _COMMANDS.get(reading, reading.command)
        own[reading] = replace(reading, command=command, after=own.get(reading.after))
    program = files(__package__).joinpath("confined.py.txt").read_text(encoding="utf-8")
    setup += f"\nexport EFALAUNCH_READINGS={shlex.quote(program)}"
    return script_for(title, list(own.values()), None, setup)


@cache
def probe_script() -> str:
    """As `probe.probe_script`."""
    return _script("probe the node from a container", READINGS)


def after_script(workdir: str) -> str:
    """As `load.after_script`."""
    return _script("look again from a container", _LOAD_READINGS, sampler.in_workdir(workdir))


def _not_made(subjects: Iterable[str], why: str) -> Finding:
    return warning(
        NOT_MADE,
        f"Not checked, since {why}: {name_list(subjects, most=12)}.",
        "To check that too, run `efalaunch verify --hosts` over SSH.",
    )


def never_made(also: Iterable[str] = ()) -> Finding:
    """The list of what was checked on no node, with `also` added."""
    subjects = [check.subject for check in _HIDDEN if check is not xid.NEW_XIDS]
    return _not_made([*subjects, *also], "a pod cannot")


def _unless(check: Check, hidden: Callable[[Subject], bool], why: str) -> Check:
    """Where its evidence is hidden, the check is listed as not made. Any fault still stands."""

    def judge(node: Subject) -> Iterator[Finding]:
        if not hidden(node):
            yield from check.judge(node)
            return
        with suppress(UnknownError):
            yield from check.judge(node)
        yield _not_made([check.subject], why)

    return replace(check, judge=judge)


def _has_no_counters(node: Subject) -> bool:
    devices = node.probe[efa.DEVICES].by_name.values()
    return bool(devices) and all(count is None for each in devices for count in each.counters)


def _reports_no_fabric(node: Subject) -> bool:
    fabric = node.probe[nvlink.FABRIC] if node.hardware and node.hardware.nvswitch else None
    return fabric is not None and not (fabric.registered or fabric.unready or fabric.unread)


def _judge_drift(node: Subject) -> Iterator[Finding]:
    own = {part: version for part, version in node.versions.items() if part in _THE_NODE_S}
    with suppress(UnknownError):
        yield from versions.DRIFT.judge(replace(node, versions=own))
    if "driver" not in own:
        raise UnknownError("nvidia-smi gave no driver version")


def _judge_memlock(node: Subject) -> Iterator[Finding]:
    """IPC_LOCK lifts the limit, but a container's capabilities only reach root."""
    if node.probe[host.HOST].user not in ("root", "0"):
        remedy = "Run the image as root, or set LimitMEMLOCK=infinity for the nodes' containerd."
        yield from (replace(finding, remedy=remedy) for finding in host.MEMLOCK.judge(node))


def _confine(check: Check) -> Check:
    if check is host.MEMLOCK:
        return replace(check, judge=_judge_memlock)
    if check is efa.PROVIDER:
        why = "the image has no fi_info that answers"
        return _unless(check, lambda node: node.probe.get(efa.DOMAINS) is None, why)
    if check is nvlink.FABRIC_MANAGER:
        return _unless(check, _reports_no_fabric, "these GPUs do not report it to a pod")
    if check is traffic.TRAFFIC or check is traffic.ERRORS:
        # The kernel shows hw_counters only in the node's own network namespace.
        return _unless(check, _has_no_counters, "a pod is shown no EFA counters")
    return replace(check, judge=_judge_drift) if check is versions.DRIFT else check


def _confined(checks: Iterable[Check]) -> tuple[Check, ...]:
    """mpirun and nccl-tests are not used, and NCCL's own log shows the plugin."""
    return tuple(_confine(check) for check in checks if check not in (*_HIDDEN, software.TOOLS))


_NODE_CHECKS, _LOAD_CHECKS = _confined(NODE_CHECKS), _confined(LOAD_CHECKS)
_ANSWERED = tuple(c for c in _NODE_CHECKS if c.subject in {a.subject for a in ANSWERED_BY_TESTS})


def judge_nodes(
    facts: Mapping[str, NodeFacts], hardware: Hardware | None, working: Collection[str] = ()
) -> list[Finding]:
    """As `judge.judge_nodes`."""
    subjects = {name: subject_of(node, hardware, node.answers) for name, node in facts.items()}
    for name in subjects.keys() & working:
        subjects[name] = replace(subjects[name], answered=_ANSWERED)
    return run_checks(_NODE_CHECKS, subjects)


@lru_cache(maxsize=1024)
def _answers(text: str) -> Answers:
    return Answers(text, _LOAD_READINGS)


def judge_load(
    facts: Mapping[str, NodeFacts],
    after: Mapping[str, str],
    hardware: Hardware | None,
    crossed: Collection[str],
) -> list[Finding]:
    """As `load.judge_load`."""
    subjects = {
        name: subject_of(facts[name], hardware, _answers(text), name in crossed)
        for name, text in after.items()
        if name in facts
    }
    return run_checks(_LOAD_CHECKS, subjects)
