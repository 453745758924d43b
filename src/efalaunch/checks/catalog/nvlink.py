"""The links between a node's GPUs, and the fabric manager that sets up their switches."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from efalaunch.checks import smi
from efalaunch.checks.catalog.gpus import INVENTORY, cards_of, require_every_gpu
from efalaunch.checks.catalog.host import is_another_type
from efalaunch.checks.check import Check, Subject, fault, gap, warning
from efalaunch.checks.readings import Output, Reading, UnknownError, not_understood, whole_number
from efalaunch.model.findings import Finding

FABRIC_WAIT = 55
#: A node younger than this may still be starting its services.
BOOT_SECONDS = 600
SLOW_LINK = 0.9

_STOPPED = ("activating", "inactive", "deactivating", "failed", "unknown")
#: Drivers up to 580 repeat the field's name: "0, state  Completed, status Success".
_LABEL = re.compile("^(?:state|status) +")
#: NVML's errors, as they are named and as they are worded.
_FAILURE = re.compile(
    "NVML_ERROR_[A-Z_]+|Timeout|Insufficient Resources|Unknown Error|Invalid Argument|Not Found"
    "|Not Ready|System is not in ready state|Invalid State",
    re.IGNORECASE,
)
_GPU = re.compile(r"GPU ([0-9]{1,3}):")
_SPEED = re.compile(r"\s*Link [0-9]+: ([0-9]{1,4}(?:\.[0-9]+)?) GB/s")
_DOWN = re.compile(r"Link [0-9]+: <inactive>|all links are inActive")
_NO_NVLINK = "Device does not have or support Nvlink"
#: Blackwell's "FEC Errors - 0" and "Raw Errors Lane 0" grow on a healthy link, and do not match.
_COUNTER = "(Errors|Tx discards|Link recovery (failed|successful) events)"
_ERRORS = re.compile(rf"\s*(Link [0-9]+: [A-Za-z ]*{_COUNTER}): (?P<count>[0-9]{{1,20}})\s*$")

# sshd answers before the fabric manager has trained the links, so a fresh node gets time.
_FABRIC_COMMAND = f"""
read -r uptime rest <"$R/proc/uptime"
uptime=${{uptime%.*}} limit=
while :; do
  service=$(systemctl is-active nvidia-fabricmanager 2>/dev/null)
  if [ "$service" = inactive ]; then
    case $(systemctl list-jobs --no-legend nvidia-fabricmanager.service 2>/dev/null) in
      *fabricmanager*' start '*) service=activating ;;
    esac
  fi
  gpus=$({smi.query("index", "fabric.state", "fabric.status")} 2>/dev/null)
  case $service:$gpus in
    activating:*|active:*'In Progress'*|active:*'Not Started'*) ;;
    *) break ;;
  esac
  [ "${{uptime:-0}}" -lt {BOOT_SECONDS} ] || break
  now=$(date +%s)
  [ "$now" -lt "${{limit:=$((now + {FABRIC_WAIT}))}}" ] || {{ echo booting; break; }}
  sleep 2
done
printf 'service %s\\n%s\\n' "$service" "$gpus"
"""


class Fabric(NamedTuple):
    """The fabric manager's service, and each GPU's registration with it (H100 and later)."""

    #: None where systemctl gave no answer that we know.
    running: bool | None
    #: What systemctl said.
    service: str
    registered: tuple[int, ...]
    #: The line of each GPU that takes part in a fabric and is not ready.
    unready: tuple[str, ...]
    unread: tuple[str, ...]
    booting: bool


class Links(NamedTuple):
    """One GPU's active links."""

    active: int
    slowest: float


def _registration(row: list[str]) -> bool | None:
    """Whether a GPU has registered, or None if it is in no fabric."""
    state, status = (_LABEL.sub("", cell) for cell in row)
    if smi.is_absent(state):
        return None
    if state == "Completed" and (status in ("Success", "NVML_SUCCESS") or smi.is_absent(status)):
        return True
    if state in ("Not Started", "In Progress") or (
        state == "Completed" and _FAILURE.fullmatch(status)
    ):
        return False
    raise ValueError(state)


def _parse_fabric(output: Output) -> Fabric:
    service, registered, unready, unread = "", [], [], []
    for line in smi.lines_of(output):
        if line.partition(" ")[0] == "service":
            service = line[8:]
        # Older drivers have no such fields, and the service decides.
        elif not (line == "booting" or "is not a valid field" in line or smi.is_lost(line)):
            index, *row = smi.cells(line)
            try:
                if ready := _registration(row):
                    registered.append(whole_number(index))
                elif ready is not None:
                    unready.append(line)
            except ValueError:
                unread.append(line)
    running = True if service in ("active", "reloading") else False if service in _STOPPED else None
    booting = "booting" in output.lines
    return Fabric(running, service, tuple(registered), tuple(unready), tuple(unread), booting)


def _by_gpu(output: Output) -> smi.Rows[int, list[str]]:
    sections: smi.Rows[int, list[str]] = smi.Rows()
    lines: list[str] | None = None
    for line in smi.lines_of(output):
        if heading := _GPU.match(line):
            lines = sections[int(heading[1])] = []
        elif lines is None or smi.is_lost(line):
            sections.set_aside(line)
        else:
            lines.append(line)
    return sections


def _parse_links(output: Output) -> smi.Rows[int, Links]:
    sections = _by_gpu(output)
    links: smi.Rows[int, Links] = smi.Rows()
    links.lost, links.unread = sections.lost, sections.unread
    for index, lines in sections.items():
        found, unread = _links_of(tuple(lines))
        links.unread += unread
        if found:
            links[index] = found
    return links


@lru_cache(maxsize=16)
def _links_of(lines: tuple[str, ...]) -> tuple[Links | None, tuple[str, ...]]:
    """One GPU's links, and its lines that were not understood. Healthy GPUs all say the same."""
    speeds = [float(found[1]) for line in lines if (found := _SPEED.match(line))]
    down = any(map(_DOWN.search, lines))
    unread = tuple(x for x in lines if not (_SPEED.match(x) or _DOWN.search(x) or x == _NO_NVLINK))
    # A link in unknown wording must not be counted as one that is down.
    known = down or (speeds and not unread)
    return Links(len(speeds), min(speeds, default=0)) if known else None, unread


def _parse_errors(output: Output) -> dict[int, dict[str, int]]:
    return {
        index: {found[1]: int(found["count"]) for line in lines if (found := _ERRORS.match(line))}
        for index, lines in _by_gpu(output).items()
    }


FABRIC = Reading("fabric", "systemctl or nvidia-smi", _FABRIC_COMMAND, _parse_fabric, 75)
LINKS = Reading("nvlinks", "nvidia-smi", "exec nvidia-smi nvlink -s", _parse_links, 35, FABRIC)
LINK_ERRORS = Reading(
    "nvlink-errors",
    "nvidia-smi",
    f"""
text=$(nvidia-smi nvlink -e) || {{ status=$?; printf '%s\\n' "$text"; exit $status; }}
printf '%s\\n' "$text" | grep -E '^GPU|{_COUNTER}: [1-9]' || :
""",
    _parse_errors,
    35,
    FABRIC,
)


def _runs_fabric_manager(node: Subject) -> list[bool]:
    return [bool(node.probe[FABRIC].running)]


def _judge_fabric(node: Subject) -> Iterator[Finding]:
    if node.hardware and (node.hardware.nvlinks == 0 or node.hardware.gpus == 1):
        return
    if is_another_type(node):
        return
    fabric = node.probe[FABRIC]
    if node.hardware and node.hardware.nvlinks:
        needed = node.hardware.nvswitch
    else:
        running = node.peers.tally(_runs_fabric_manager)
        needed = running[True] >= max(running[False], 1)
    evidence = [f"nvidia-fabricmanager: {fabric.service or 'no answer'}", *fabric.unready]
    if fabric.booting:
        yield gap(
            "fabric-manager-starting",
            f"The node has just booted, and its fabric manager was not ready in {FABRIC_WAIT} s.",
            "Verify again in a few minutes.",
            evidence,
        )
    elif fabric.unready or (needed and fabric.running is False):
        yield fault(
            "fabric-manager",
            "The fabric manager has not set up the NVSwitch fabric, so CUDA programs cannot start."
            if fabric.running is not False or not needed
            else "The fabric manager is not running, and the NVSwitch fabric needs it.",
            "fix",
            "Read `journalctl -u nvidia-fabricmanager`: its version must equal the driver's. "
            "Restart it or reboot, and replace the node if it still fails.",
            evidence,
        )
    elif fabric.unread:
        cards_of(node)
        raise not_understood("nvidia-smi", fabric.unread[0])
    elif needed and fabric.running is None:
        if not fabric.registered and fabric.service:
            raise not_understood("systemctl", fabric.service)
        if not fabric.registered:
            cards_of(node)
            raise UnknownError("neither systemctl nor nvidia-smi reported its state")
        require_every_gpu(node, fabric.registered)


def _link_counts(node: Subject) -> list[int]:
    links = node.probe[LINKS]
    return [links.get(card.gpu.index, Links(0, 0)).active for card in cards_of(node)]


def _link_speeds(node: Subject) -> list[float]:
    return [links.slowest for links in node.probe[LINKS].values() if links.active]


def _expected_links(node: Subject) -> int:
    if is_another_type(node):
        return 0
    if node.hardware and node.hardware.nvlinks is not None:
        return node.hardware.nvlinks
    return 0 if len(cards_of(node)) == 1 else int(node.peers.usual(_link_counts))


def _judge_links(node: Subject) -> Iterator[Finding]:
    if not (expected := _expected_links(node)):
        learned = node.hardware is None or node.hardware.nvlinks is None
        if learned and len(cards_of(node)) > 1 and (said := node.probe.get(LINKS)) is not None:
            said.require_understood()
        return
    fabric = node.probe.get(FABRIC)
    if fabric and fabric.booting:
        raise UnknownError("the fabric manager was still starting")
    state, speed = node.probe[LINKS], node.peers.usual(_link_speeds)
    stopped = fabric and fabric.running is False and node.hardware and node.hardware.nvswitch
    if stopped and state and not any(links.active for links in state.values()):
        raise UnknownError("the fabric manager, which brings the links up, is not running")
    poor = {
        index: f"GPU {index}: {links.active} of {expected} links up, the slowest at "
        f"{links.slowest:g} GB/s where most run at {speed:g}"
        for index, links in state.items()
        if links.active < expected or links.slowest < SLOW_LINK * speed
    }
    if poor:
        yield fault(
            "nvlink-error",
            f"NVLinks are down or slow on {smi.gpu_list(poor)}.",
            "replace",
            "Replace the node, unless a reboot brings the links back.",
            poor.values(),
        )
    state.require_understood()
    require_every_gpu(node, state)


def _judge_errors(node: Subject) -> Iterator[Finding]:
    if not _expected_links(node):
        return
    before, after = node.probe[LINK_ERRORS], node.latest[LINK_ERRORS]
    both = [index for index in after if index in before]
    growth = {index: Counter(after[index]) - Counter(before[index]) for index in both}
    if grown := [index for index in both if growth[index]]:
        yield warning(
            "nvlink-errors-growing",
            f"NVLink error counters of {smi.gpu_list(grown)} grew during the tests.",
            "Run the tests again, and replace the node if they keep growing.",
            (f"GPU {i} {name}: +{count}" for i in grown for name, count in growth[i].items()),
        )
    require_every_gpu(node, both)


FABRIC_MANAGER = Check(
    "the fabric manager",
    (INVENTORY, FABRIC),
    _judge_fabric,
    {
        "fabric-manager": "Error: not running on an NVSwitch type, or a GPU has not registered.",
        "fabric-manager-starting": f"Unproven: still starting after a wait of {FABRIC_WAIT} s, "
        f"within {BOOT_SECONDS // 60} minutes of boot.",
    },
)
NVLINK = Check(
    "NVLink",
    (INVENTORY, FABRIC, LINKS, LINK_ERRORS),
    _judge_links,
    {"nvlink-error": f"Error: a link is down, or under {SLOW_LINK:.0%} of the usual speed."},
)
NVLINK_ERRORS = Check(
    "NVLink's error counters",
    (LINK_ERRORS,),
    _judge_errors,
    {"nvlink-errors-growing": "Warning: a link's error counter grew."},
    decisive=False,
)
