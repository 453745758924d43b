"""The GPUs: that all are there, whole and free."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from efalaunch.checks import smi
from efalaunch.checks.catalog.host import is_another_type
from efalaunch.checks.check import Check, Subject, fault, gap, warning
from efalaunch.checks.readings import Output, Reading, UnknownError, not_understood, whole_number
from efalaunch.model.findings import Finding
from efalaunch.model.record import Gpu
from efalaunch.util.text import name_list, plural

_FIELDS = (
    "index",
    "pci.bus_id",
    "uuid",
    "serial",
    "name",
    "memory.total",
    "driver_version",
    "vbios_version",
    "mig.mode.current",
    "pcie.link.width.current",
)
_BUS_ID = re.compile(r"[0-9A-Fa-f]{4,8}:[0-9A-Fa-f]{2}:[0-9A-Fa-f]{2}\.[0-7]")
_DRIVER = re.compile(r"[0-9]+(?:\.[0-9]+)+")
_NO_DRIVER = re.compile(
    "couldn't communicate with the NVIDIA driver|Failed to initialize NVML: "
    "(?:Driver/library version mismatch|Driver Not Loaded|Unknown Error)"
)
_MOVE = "Replace the node, or stop and start it so that it moves to another host."
_NO_DEVICES = "No devices were found"
#: A lost GPU's index starts its row. A line of its own has the index or the bus id, by driver.
_WHICH = re.compile(rf"^([0-9]{{1,3}}),|for GPU ?({_BUS_ID.pattern}|[0-9]{{1,3}}):")
_NEEDS_RESET = re.compile("GPU requires reset|A GPU reset must occur")


@dataclass(frozen=True, slots=True)
class Card:
    """One GPU that answered."""

    gpu: Gpu
    memory_mib: int
    #: Empty, like `vbios`, where nvidia-smi gave something other than a version.
    driver: str
    vbios: str
    #: None where the wording is unknown.
    mig: bool | None
    pcie_width: int | None
    #: As nvidia-smi printed it.
    line: str


@dataclass(frozen=True)
class Inventory:
    """The GPUs that answered, and what nvidia-smi said of those that did not."""

    cards: tuple[Card, ...]
    complaints: tuple[str, ...]


def _card(line: str) -> Card:
    row = smi.cells(line)
    if len(row) != len(_FIELDS) or not row[0].isdigit() or not _BUS_ID.fullmatch(row[1]):
        raise ValueError(line)
    index, bus_id, uuid, serial, name, memory, driver, vbios, mig, width = row
    return Card(
        gpu=Gpu(whole_number(index), name, bus_id, uuid, serial if serial.isalnum() else ""),
        memory_mib=whole_number(memory) if memory.isdigit() else 0,
        driver=driver if _DRIVER.fullmatch(driver) else "",
        vbios=vbios if vbios[:1].isdigit() else "",
        mig=False if smi.is_absent(mig) else {"Enabled": True, "Disabled": False}.get(mig),
        pcie_width=(whole_number(width) or None) if width.isdigit() else None,
        line=line,
    )


def _parse_inventory(output: Output) -> Inventory:
    complaints = [
        line
        for line in output.lines
        if smi.is_lost(line) or _NO_DRIVER.search(line) or _NO_DEVICES in line
    ]
    if complaints:
        rest = (line for line in output.lines if line not in complaints)
        lines = [line for line in rest if len(smi.cells(line)) == len(_FIELDS)]
    else:
        lines = smi.lines_of(output)
    cards = tuple(map(_card, lines))
    distinct = min(len({c.gpu.bus_id for c in cards}), len({c.gpu.index for c in cards}))
    if distinct != len(cards) or not (cards or complaints):
        raise output.unreadable()
    return Inventory(cards, tuple(complaints))


def _parse_processes(output: Output) -> tuple[str, ...]:
    found = {}
    for line in output.succeeded():
        if line.startswith(("WARNING", "No running")):
            continue
        pid, *rest = smi.cells(line)
        if not pid.isdigit() or len(rest) < 2:
            raise output.unreadable(line)
        found[pid] = f"{','.join(rest[:-1])} (pid {whole_number(pid)})"
    return tuple(found.values())


INVENTORY = Reading("gpus", "nvidia-smi", f"exec {smi.query(*_FIELDS)}", _parse_inventory)
PROCESSES = Reading(
    "processes",
    "nvidia-smi",
    f"exec {smi.query('pid', 'process_name', 'used_memory', of='compute-apps')}",
    _parse_processes,
)


def cards_of(node: Subject) -> tuple[Card, ...]:
    """The GPUs that the probe found. Where there is none, no check of them can pass."""
    inventory = node.probe[INVENTORY]
    if inventory.cards:
        return inventory.cards
    lost = any(map(smi.is_lost, inventory.complaints))
    raise UnknownError(smi.ONE_LOST if lost else "no GPU answered")


def require_every_gpu(node: Subject, answered: Collection[int], said: Sequence[str] = ()) -> None:
    """A table that leaves out a GPU says nothing about it. `said` may show why."""
    if silent := [card.gpu.index for card in cards_of(node) if card.gpu.index not in answered]:
        quote = f" ({said[0]})" if said else ""
        raise UnknownError(f"nvidia-smi reported nothing for {smi.gpu_list(silent)}{quote}")


def lost_gpus(lines: Sequence[str], when: str = "") -> Finding:
    """The finding for lines in which nvidia-smi says that GPUs no longer answer."""
    names = list(dict.fromkeys(m[1] or m[2] for line in lines if (m := _WHICH.search(line))))
    several = len(names) > 1
    who = f"GPU{'s' * several} {name_list(names, most=8)}" if names else "A GPU"
    if all(_NEEDS_RESET.search(line) for line in lines):
        summary = f"{who} stopped answering{when}, and must be reset."
        remedy = "Reboot the node and verify again. Replace it if this returns."
        return fault("gpu-missing", summary, "reboot", remedy, lines)
    summary = f"{who} {'were' if several else 'was'} lost{when}."
    return fault("gpu-missing", summary, "replace", _MOVE, lines)


def _gpu_count(node: Subject) -> list[int]:
    return [len(node.probe[INVENTORY].cards)]


def _judge_count(node: Subject) -> Iterator[Finding]:
    if node.hardware and not node.hardware.gpus:
        yield gap(
            "no-nvidia-gpu",
            f"{node.hardware.instance_type} has no NVIDIA GPU, so its accelerators, NCCL and "
            "EFA's bandwidth could not be tested.",
            "Test it with the accelerator's own tools, or with fi_pingpong for EFA alone.",
        )
        return
    inventory = node.probe[INVENTORY]
    found = len(inventory.cards)
    expected = node.hardware.gpus if node.hardware else int(node.peers.usual(_gpu_count))
    if is_another_type(node):
        expected = found
    if any(_NO_DRIVER.search(line) for line in inventory.complaints):
        yield fault(
            "gpu-missing",
            "No GPU is usable, because the NVIDIA driver does not answer.",
            "fix",
            "Reboot if the driver was just upgraded. Otherwise install it for the running kernel.",
            inventory.complaints,
        )
    elif lost := [line for line in inventory.complaints if smi.is_lost(line)]:
        yield lost_gpus(lost)
    elif found < expected or inventory.complaints:
        yield fault(
            "gpu-missing",
            f"Only {found} of {expected} GPUs answer." if found else "The driver finds no GPU.",
            "replace",
            _MOVE,
            [
                *inventory.complaints,
                *(f"GPU {c.gpu.index}: {c.gpu.bus_id}" for c in inventory.cards),
            ],
        )
    elif found > expected and node.hardware:
        yield gap(
            "type-mismatch",
            f"The node has {found} GPUs, but {node.hardware.instance_type} has {expected}.",
            "Give the right --type: the expectations come from it.",
        )
    yield from _judge_mig(inventory.cards)


def _judge_mig(cards: Sequence[Card]) -> Iterator[Finding]:
    if split := {card.gpu.index: card.line for card in cards if card.mig}:
        yield fault(
            "gpu-mig",
            f"MIG is enabled on {smi.gpu_list(split)}, and NCCL needs whole GPUs.",
            "fix",
            "Run `sudo nvidia-smi -mig 0` and reboot.",
            split.values(),
        )
    for card in cards:
        if card.mig is None:
            raise not_understood("nvidia-smi", card.line)


def _judge_busy(node: Subject) -> Iterator[Finding]:
    if processes := node.probe[PROCESSES]:
        yield warning(
            "gpu-in-use",
            f"The GPUs are in use by {plural(len(processes), 'program')}.",
            "Wait for that work to end: a test would disturb it, and measure too little.",
            processes,
        )


COUNT = Check(
    "the GPU count",
    (INVENTORY,),
    _judge_count,
    {
        "gpu-missing": "Error: fewer GPUs than the type has, a lost GPU, or a dead driver.",
        "gpu-mig": "Error: a GPU is split by MIG.",
        "no-nvidia-gpu": "Unproven: the type has no NVIDIA GPU.",
        "type-mismatch": "Unproven: more GPUs than the type has.",
    },
    needs_gpu=False,
)
BUSY = Check(
    "whether the GPUs are in use",
    (PROCESSES,),
    _judge_busy,
    {"gpu-in-use": "Warning: a compute process holds a GPU."},
    decisive=False,
)
