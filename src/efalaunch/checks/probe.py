"""The probe: one script that reads all that the node checks need, and the facts it yields."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from typing import Any

from efalaunch.checks.catalog import (
    clock,
    disks,
    efa,
    gpus,
    host,
    memory,
    network,
    nvlink,
    pcie,
    settings,
    software,
    versions,
    xid,
)
from efalaunch.checks.check import readings_of
from efalaunch.checks.readings import Answers, Reading, longest_wait, script_for
from efalaunch.model.hardware import Hardware
from efalaunch.model.record import Gpu
from efalaunch.model.toolchain import Toolchain

NODE_CHECKS = (
    host.TYPE,
    gpus.COUNT,
    efa.COUNT,
    efa.PROVIDER,
    xid.XIDS,
    memory.ECC,
    memory.ROW_REMAPS,
    nvlink.FABRIC_MANAGER,
    nvlink.NVLINK,
    pcie.WIDTH,
    software.TOOLS,
    versions.DRIFT,
    efa.GPUDIRECT,
    host.MEMLOCK,
    host.HUGE_PAGES,
    disks.NVME,
    disks.TMP,
    disks.SHM,
    clock.CLOCK,
    settings.HARMFUL,
    network.INTERFACE,
    gpus.BUSY,
)
READINGS = readings_of(NODE_CHECKS)

#: Seconds within which the probe ends, whatever hangs.
PROBE_TIMEOUT = longest_wait(READINGS) + 10
#: Seconds for which a node that is still starting is probed again.
STARTING_WAIT = 180


@dataclass(frozen=True)
class NodeFacts:
    """What the probe learned of one node."""

    answers: Answers
    toolchain: Toolchain
    instance_type: str | None
    instance_id: str | None
    versions: dict[str, str]
    gpus: tuple[Gpu, ...]
    efa_devices: tuple[str, ...]
    #: The processes on the GPUs, or None if that is not known.
    busy: tuple[str, ...] | None

    @property
    def complete(self) -> bool:
        """Whether the probe ran from its start to its end. A reading may still be unknown."""
        return self.answers.complete

    def still_starting(self, hardware: Hardware | None) -> bool:
        """Whether it has just booted and was not ready, so that a later probe may learn more."""
        machine, fabric = self.answers.get(host.HOST), self.answers.get(nvlink.FABRIC)
        if not machine or machine.uptime is None or machine.uptime >= nvlink.BOOT_SECONDS:
            return False
        needs_fabric = hardware is None or hardware.nvswitch
        return self.answers.late or bool(needs_fabric and fabric and fabric.booting)


@cache
def probe_script(limit: int | None = None) -> str:
    """The script, which changes nothing. `limit` shortens every deadline to so many seconds."""
    return script_for("probe the node", READINGS, limit)


def parse_probe(text: str, readings: Iterable[Reading[Any]] = READINGS) -> NodeFacts:
    """Read the script's output. Whatever is missing or malformed becomes unknown."""
    answers = Answers(text, readings)
    inventory, machine = answers.get(gpus.INVENTORY), answers.get(host.HOST)
    devices = answers.get(efa.DEVICES)
    cards = inventory.cards if inventory else ()
    installed = answers.get(software.INSTALLED) or ()
    chosen = software.select(installed, cards[0].driver if cards else None)
    return NodeFacts(
        answers=answers,
        toolchain=_toolchain(answers, cards, chosen),
        instance_type=machine.instance_type if machine else None,
        instance_id=machine.instance_id if machine else None,
        versions=versions.versions_of(answers, chosen),
        gpus=tuple(card.gpu for card in cards),
        efa_devices=tuple(devices.by_name) if devices else (),
        busy=answers.get(gpus.PROCESSES),
    )


def _toolchain(
    answers: Answers, cards: tuple[gpus.Card, ...], chosen: software.Selection
) -> Toolchain:
    machine, net = answers.get(host.HOST), answers.get(network.NETWORK)
    return Toolchain(
        root=machine.root if machine else "",
        user=machine.user if machine else "",
        hostname=machine.hostname if machine else "",
        interface=net.interface if net else None,
        address=net.address if net else None,
        gpus=len(cards),
        gpu_memory_mib=min((card.memory_mib for card in cards), default=0),
        mpirun=chosen.mpirun.path if chosen.mpirun else None,
        mpi_version=answers.get(software.MPI_VERSION),
        tests_dir=chosen.tests.path if chosen.tests else None,
        tests=tuple(chosen.tests.target.split()) if chosen.tests else (),
        library_path=chosen.library_path,
        plugin=chosen.plugin.path if chosen.plugin else None,
        plugin_version=chosen.plugin_version,
        libnccl=chosen.nccl.target if chosen.nccl else None,
        libfabric=chosen.libfabric.target if chosen.libfabric else None,
        libfabric_version=answers.get(efa.LIBFABRIC_VERSION),
        python=chosen.python.path if chosen.python else None,
        conda=chosen.conda.path if chosen.conda else None,
    )
