"""The links between a node's GPUs, and the fabric manager that sets up their switches."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from efalaunch.checks import smi
from efalaunch.checks.catalog.gpus import INVENTORY, cards_of, require_every_gpu
from efalaunch.checks.check import Check, Subject, fault, gap, warning
from efalaunch.checks.readings import Output, Reading, UnknownError, whole_number
from efalaunch.model.findings import Finding

FABRIC_WAIT = 55
#: A node younger than this may still be starting its services.
BOOT_SECONDS = 600
SLOW_LINK = 0.9

_SERVICE_STATES = ("active", "activating", "inactive", "deactivating", "failed", "unknown")
_GPU = re.compile(r"GPU ([0-9]{1,3}):")
_SPEED = re.compile(r"\s*Link [0-9]+: ([0-9]{1,4}(?:\.[0-9]+)?) GB/s")
_ERRORS = re.compile(r"\s*(Link [0-9]+: [A-Za-z ]+ Errors): ([0-9]{1,20})\s*$")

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

    service: str | None
    registered: tuple[int, ...]
    #: The state and status of each GPU that takes part in a fabric and is not ready.
    unready: dict[int, str]
    booting: bool


class Links(NamedTuple):
    """One GPU's active links."""

    active: int
    slowest: float


def _parse_fabric(output: Output) -> Fabric:
    service, registered, unready = None, [], {}
    for line in output.succeeded():
        row = smi.cells(line)
        if line.startswith("service ") and line[8:] in _SERVICE_STATES:
            service = line[8:]
        elif len(row) >= 3 and row[0].isdigit() and not smi.is_absent(row[1]):
            if row[1] == "Completed" and ("success" in row[2].lower() or smi.is_absent(row[2])):
                registered.append(whole_number(row[0]))
            else:
                unready[whole_number(row[0])] = ", ".join(row[1:])
    return Fabric(service, tuple(registered), unready, "booting" in output.lines)


def _by_gpu(output: Output) -> dict[int, list[str]]:
    sections: dict[int, list[str]] = {}
    lines: list[str] = []
    for line in output.succeeded():
        if heading := _GPU.match(line):
            lines = sections[int(heading[1])] = []
        else:
            lines.append(line)
    return sections


def _parse_links(output: Output) -> dict[int, Links]:
    links = {}
    for index, lines in _by_gpu(output).items():
        speeds = [float(found[1]) for line in lines if (found := _SPEED.match(line))]
        # A GPU with no link up gets one line: "... as all links are inActive".
        if speeds or any("inactive" in line.lower() for line in lines):
            links[index] = Links(len(speeds), min(speeds, default=0))
    return links


def _parse_errors(output: Output) -> dict[int, dict[str, int]]:
    return {
        index: {found[1]: int(found[2]) for line in lines if (found := _ERRORS.match(line))}
        for index, lines in _by_gpu(output).items()
    }


FABRIC = Reading("fabric", "systemctl or nvidia-smi", _FABRIC_COMMAND, _parse_fabric, 75)
LINKS = Reading("nvlinks", "nvidia-smi", "exec nvidia-smi nvlink -s", _parse_links, 35, FABRIC)
LINK_ERRORS = Reading(
    "nvlink-errors",
    "nvidia-smi",
    """
text=$(nvidia-smi nvlink -e) || exit
printf '%s\\n' "$text" | grep -E '^GPU|Errors: [1-9]' || :
""",
    _parse_errors,
    35,
    FABRIC,
)


def _runs_fabric_manager(node: Subject) -> list[bool]:
    return [node.probe[FABRIC].service == "active"]


def _judge_fabric(node: Subject) -> Iterator[Finding]:
    if node.hardware and (node.hardware.nvlinks == 0 or node.hardware.gpus == 1):
        return
    fabric = node.probe[FABRIC]
    if node.hardware and node.hardware.nvlinks:
        needed = node.hardware.nvswitch
    else:
        running = node.peers.tally(_runs_fabric_manager)
        needed = running[True] >= max(running[False], 1)
    evidence = [
        f"nvidia-fabricmanager: {fabric.service or 'no answer'}",
        *(f"GPU {index}: {state}" for index, state in fabric.unready.items()),
    ]
    if fabric.booting:
        yield gap(
            "fabric-manager-starting",
            f"The node has just booted, and its fabric manager was not ready in {FABRIC_WAIT} s.",
            "Verify again in a few minutes.",
            evidence,
        )
    elif fabric.unready or (needed and fabric.service not in ("active", None)):
        yield fault(
            "fabric-manager",
            "The fabric manager has not set up the NVSwitch fabric, so CUDA programs cannot start."
            if fabric.service == "active" or not needed
            else "The fabric manager is not running, and the NVSwitch fabric needs it.",
            "fix",
            "Read `journalctl -u nvidia-fabricmanager`: its version must equal the driver's. "
            "Restart it or reboot, and replace the node if it still fails.",
            evidence,
        )
    elif needed and fabric.service is None:
        if not fabric.registered:
            raise UnknownError("neither systemctl nor nvidia-smi reported its state")
        require_every_gpu(node, fabric.registered)


def _link_counts(node: Subject) -> list[int]:
    links = node.probe[LINKS]
    return [links.get(card.gpu.index, Links(0, 0)).active for card in cards_of(node)]


def _link_speeds(node: Subject) -> list[float]:
    return [links.slowest for links in node.probe[LINKS].values() if links.active]


def _expected_links(node: Subject) -> int:
    if node.hardware and node.hardware.nvlinks is not None:
        return node.hardware.nvlinks
    return 0 if len(cards_of(node)) == 1 else int(node.peers.usual(_link_counts))


def _judge_links(node: Subject) -> Iterator[Finding]:
    if not (expected := _expected_links(node)):
        return
    fabric = node.probe.get(FABRIC)
    if fabric and fabric.booting:
        raise UnknownError("the fabric manager was still starting")
    state, speed = node.probe[LINKS], node.peers.usual(_link_speeds)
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
