"""The GPUs: that all are there, whole and free."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from efalaunch.checks import smi
from efalaunch.checks.check import Check, Subject, fault, gap, warning
from efalaunch.checks.readings import Output, Reading, UnknownError, whole_number
from efalaunch.model.findings import Finding
from efalaunch.model.record import Gpu
from efalaunch.util.text import plural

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
_LOST = re.compile(
    "Unable to determine the device handle|No devices were found|GPU is lost|GPU requires reset"
)
_NO_DRIVER = re.compile("couldn't communicate with the NVIDIA driver|Failed to initialize NVML")


@dataclass(frozen=True, slots=True)
class Card:
    """One GPU that answered."""

    gpu: Gpu
    memory_mib: int
    driver: str
    vbios: str
    mig: bool
    pcie_width: int | None


@dataclass(frozen=True)
class Inventory:
    """The GPUs that answered, and what nvidia-smi said of those that did not."""

    cards: tuple[Card, ...]
    complaints: tuple[str, ...]


def _card(row: list[str]) -> Card:
    index, bus_id, uuid, serial, name, memory, driver, vbios, mig, width = row
    if not _BUS_ID.fullmatch(bus_id):
        raise ValueError(bus_id)
    gpu = Gpu(whole_number(index), name, bus_id, uuid, "" if smi.is_absent(serial) else serial)
    return Card(
        gpu,
        whole_number(memory) if memory.isdigit() else 0,
        driver,
        vbios,
        mig == "Enabled",
        whole_number(width) if width.isdigit() else None,
    )


def _parse_inventory(output: Output) -> Inventory:
    complaints = [x for x in output.lines if _LOST.search(x) or _NO_DRIVER.search(x)]
    if complaints:
        rows = [smi.cells(line) for line in output.lines if line not in complaints]
        rows = [row for row in rows if len(row) == len(_FIELDS)]
    else:
        rows = smi.table(output, len(_FIELDS))
    cards = tuple(_card(row) for row in rows)
    distinct = min(len({c.gpu.bus_id for c in cards}), len({c.gpu.index for c in cards}))
    if distinct != len(cards) or not (cards or complaints):
        raise output.unreadable()
    return Inventory(cards, tuple(complaints))


def _parse_processes(output: Output) -> tuple[str, ...]:
    found = {}
    for line in output.succeeded():
        if line.startswith(("WARNING", "No running")):
            continue
        pid, *name, _memory = smi.cells(line)
        found[pid] = f"{','.join(name)} (pid {whole_number(pid)})"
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
    if cards := node.probe[INVENTORY].cards:
        return cards
    raise UnknownError("no GPU answered")


def require_every_gpu(node: Subject, answered: Collection[int]) -> None:
    """A table that leaves out a GPU says nothing about it."""
    if silent := [card.gpu.index for card in cards_of(node) if card.gpu.index not in answered]:
        raise UnknownError(f"nvidia-smi reported nothing for {smi.gpu_list(silent)}")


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
    if any(_NO_DRIVER.search(line) for line in inventory.complaints):
        yield fault(
            "gpu-missing",
            "No GPU is usable, because the NVIDIA driver does not answer.",
            "fix",
            "Reboot if the driver was just upgraded. Otherwise install it for the running kernel.",
            inventory.complaints,
        )
    elif found < expected or inventory.complaints:
        yield fault(
            "gpu-missing",
            f"Only {found} of {expected} GPUs answer."
            if found < expected
            else "A GPU is missing or does not answer.",
            "replace",
            "Replace the node, or stop and start it so that it moves to another host.",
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
    if split := [card.gpu.index for card in inventory.cards if card.mig]:
        yield fault(
            "gpu-mig",
            f"MIG is enabled on {smi.gpu_list(split)}, and NCCL needs whole GPUs.",
            "fix",
            "Run `sudo nvidia-smi -mig 0` and reboot.",
        )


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
