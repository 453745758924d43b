"""A node's GPUs as NVML reports them, idle and under load.

The `nvidia-smi` stand-in reads them from `.sim/boot/gpus`, where each line holds a field's name,
its unit and one value for each GPU, and from `.sim/boot/gpu-processes`.
"""

import contextlib
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from efalaunch.sim.node.chassis import Chassis
from efalaunch.sim.node.images import release
from efalaunch.sim.node.tree import write_file

_NA = "[N/A]"
_UNITS = {
    "memory": "MiB",
    "utilization": "%",
    "power": "W",
    "clocks": "MHz",
    "fan": "%",
}
_REASONS = {
    "gpu_idle": 0x1,
    "applications_clocks_setting": 0x2,
    "sw_power_cap": 0x4,
    "hw_slowdown": 0x8,
    "sync_boost": 0x10,
    "sw_thermal_slowdown": 0x20,
    "hw_thermal_slowdown": 0x40,
    "hw_power_brake_slowdown": 0x80,
}
#: The first driver whose fabric cells do not repeat the name of their field.
_PLAIN_FABRIC = 590
#: The most samples that one job adds to a sampler's output.
_MAX_SAMPLES = 30
#: A sampler started just before a job may reach the simulator just after it.
_LATE_SECONDS = 2


@dataclass(frozen=True)
class Sampler:
    """A running `nvidia-smi --query-gpu ... --loop`."""

    write: Callable[[str], object]
    wait_until_killed: Callable[[], object]
    interval: float
    fields: list[str]
    indexes: list[int]
    units: bool


class Gpus:
    """The GPUs of one boot."""

    def __init__(self, node: Chassis) -> None:
        self._node, self._boot = node, node.boots
        self._samplers: list[Sampler] = []
        self._last_job: tuple[float, Collection[int], float] = (0, (), 0)
        #: The name and the GPUs of each process that holds some.
        self.holders: dict[int, tuple[str, Collection[int]]] = {}
        self._publish()

    def ran(self, indexes: Collection[int], seconds: float) -> None:
        """Give each sampler the rows that it would have printed during a job of this length."""
        with self._node.lock:
            self._last_job = (time.time(), indexes, seconds)
            for sampler in self._samplers:
                self._sample(sampler, indexes, seconds)

    def sample_until_killed(self, sampler: Sampler) -> None:
        """Be `nvidia-smi --loop`. Nothing changes between jobs, so it prints only once then."""
        with self._node.lock:
            self._sample(sampler, self._held(), 0)
            when, indexes, seconds = self._last_job
            if time.time() - when < _LATE_SECONDS:
                self._sample(sampler, indexes, seconds)
            self._samplers.append(sampler)
        sampler.wait_until_killed()
        with self._node.lock:
            self._samplers.remove(sampler)

    @contextlib.contextmanager
    def held(self, pid: int, name: str, indexes: Collection[int]) -> Iterator[None]:
        """Show a real process as running on these GPUs."""
        with self._node.lock:
            self.holders[pid] = (name, indexes)
            self._publish()
        try:
            yield
        finally:
            with self._node.lock, contextlib.suppress(OSError):
                del self.holders[pid]
                if self._node.powered and self._node.boots == self._boot:
                    self._publish()

    def _held(self) -> set[int]:
        return {index for _, indexes in self.holders.values() for index in indexes}

    def _sample(self, sampler: Sampler, busy: Collection[int], seconds: float) -> None:
        rows = []
        for index in sampler.indexes:
            values = self._state(index, index in busy)
            if not values.keys() >= set(sampler.fields):
                values |= _identity(self._node, index)
                values["timestamp"] = time.strftime("%Y/%m/%d %H:%M:%S.000", time.gmtime())
            cells = (_cell(name, values[name], sampler.units) for name in sampler.fields)
            rows.append(", ".join(cells) + "\n")
        count = min(max(int(seconds / sampler.interval), 1), _MAX_SAMPLES)
        sampler.write("".join(rows) * count)

    def _publish(self) -> None:
        node, held = self._node, self._held()
        gpus = [
            _identity(node, index) | self._state(index, index in held)
            for index in range(len(node.gpu_slots))
        ]
        table = "".join(
            "\t".join((name, _unit(name), *(str(gpu[name]) for gpu in gpus))) + "\n"
            for name in (gpus[0] if gpus else ())
        )
        processes = "".join(
            f"{pid}\t{name}\t{index}\n"
            for pid, (name, indexes) in self.holders.items()
            for index in indexes
        )
        _replace(node.root / ".sim/boot/gpus", table)
        _replace(node.root / ".sim/boot/gpu-processes", processes)

    def _state(self, index: int, busy: bool) -> dict[str, object]:
        """The fields that change with load."""
        node = self._node
        model = node.hardware.gpu
        assert model
        hot = busy and node.has("throttle") and index == node.weak_gpu
        reasons = 0x48 if hot else 0 if busy else 0x1
        used = model.memory_mib // 3 if busy else 0
        clock = model.max_mhz // 2 if hot else model.max_mhz if busy else 345
        values: dict[str, object] = {
            "index": index,
            "pstate": "P0",
            "utilization.gpu": 100 if busy else 0,
            "utilization.memory": 31 if busy else 0,
            "memory.used": used,
            "memory.free": model.memory_mib - used,
            "temperature.gpu": 91 if hot else (44 if busy else 27) + index % 4,
            "temperature.memory": (52 if busy else 35) + index % 3,
            "power.draw": f"{model.watts * (0.45 if busy else 0.1):.2f}",
            "clocks.sm": clock,
            "clocks.current.sm": clock,
            # Cards without NVLink slow their PCIe link when idle.
            "pcie.link.gen.current": model.pcie_generation if busy or model.nvlinks else 1,
            "pcie.link.width.current": model.pcie_width,
        }
        for group in ("clocks_throttle_reasons", "clocks_event_reasons"):
            values[f"{group}.active"] = f"0x{reasons:016X}"
            for name, bit in _REASONS.items():
                values[f"{group}.{name}"] = "Active" if reasons & bit else "Not Active"
        return values


def gpu_uuid(node: Chassis, index: int) -> str:
    """As NVML and CUDA write it."""
    return f"GPU-{_number(node, index)}"


def _number(node: Chassis, index: int) -> uuid.UUID:
    return uuid.uuid5(uuid.NAMESPACE_OID, f"{node.machine.instance_id}/{node.gpu_slots[index]}")


def _identity(node: Chassis, index: int) -> dict[str, object]:
    """The fields that load does not change. Those that start with `_` cannot be queried."""
    hardware, image = node.hardware, node.image
    model = hardware.gpu
    assert model
    slot = node.gpu_slots[index]
    weak = index == node.weak_gpu
    ampere = release(model.capability) >= (8, 0)
    uncorrected = 2 if weak and node.has("ecc") else 0
    remap_failed = weak and node.has("row-remap")
    fabric = hardware.nvswitch and release(model.capability) >= (9, 0)
    stuck = node.has("fabric-manager")
    state = ("In Progress" if stuck else "Completed") if fabric else "N/A"
    status = "Success" if fabric and not stuck else "N/A"
    driver = release(image.driver)[0]
    return {
        "index": index,
        "count": len(node.gpu_slots),
        "name": model.name,
        "uuid": gpu_uuid(node, index),
        "serial": f"165{_number(node, index).int % 10**10:010}",
        "pci.bus_id": f"00000000:{hardware.gpu_bus(slot):02X}:00.0",
        "driver_version": image.driver,
        "vbios_version": f"{87 + release(model.capability)[0]}.00.BC.00.01",
        "compute_cap": model.capability,
        "compute_mode": "Default",
        "persistence_mode": "Enabled",
        "mig.mode.current": "Disabled" if ampere and model.nvlinks else _NA,
        "memory.total": model.memory_mib,
        "fan.speed": _NA,
        "power.limit": f"{model.watts}.00",
        "clocks.max.sm": model.max_mhz,
        "pcie.link.gen.max": model.pcie_generation,
        "pcie.link.width.max": 16,
        "ecc.mode.current": "Enabled",
        "ecc.mode.pending": "Enabled",
        "ecc.errors.corrected.volatile.total": 0,
        "ecc.errors.corrected.aggregate.total": 0,
        "ecc.errors.uncorrected.volatile.total": uncorrected,
        "ecc.errors.uncorrected.aggregate.total": uncorrected,
        "retired_pages.pending": _NA if ampere else "Yes" if remap_failed else "No",
        "_remapped_rows.correctable": 0 if ampere else _NA,
        "_remapped_rows.uncorrectable": 8 * remap_failed if ampere else _NA,
        "_remapped_rows.pending": "No" if ampere else _NA,
        "_remapped_rows.failure": ("Yes" if remap_failed else "No") if ampere else _NA,
        "_cuda": image.driver_cuda,
        "_vcpus": hardware.vcpus,
        "_nvswitch": int(hardware.nvswitch),
        "_nvlinks": hardware.nvlinks,
        "_nvlinks_up": node.nvlinks_up(index),
        "_nvlink_rate": model.nvlink_rate,
        "_fabric.state": state,
        "_fabric.status": status,
        "fabric.state": f"state  {state}" if driver < _PLAIN_FABRIC else state,
        "fabric.status": f"status {status}" if driver < _PLAIN_FABRIC else status,
    }


def _unit(field: str) -> str:
    return _UNITS.get(field.partition(".")[0], "")


def _cell(field: str, value: object, units: bool) -> str:
    return f"{value} {_unit(field)}".strip() if units and value != _NA else str(value)


def _replace(path: Path, text: str) -> None:
    """Change a file without showing a reader half of it."""
    write_file(f"{path}.new", text)
    Path(f"{path}.new").replace(path)
