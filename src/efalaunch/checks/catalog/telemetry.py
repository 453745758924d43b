"""What the GPUs and the EFA devices are doing at this moment, under whatever job is running."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from efalaunch.checks import smi
from efalaunch.checks.catalog.sampler import BUSY
from efalaunch.checks.check import Check, Subject, fault, warning
from efalaunch.checks.readings import Output, Reading, whole_number
from efalaunch.model.findings import Finding

#: Beside `efa.COUNTERS`, with which they would not fit on a line. Only metrics use them.
TRAFFIC_COUNTERS = (
    "rx_pkts",
    "send_bytes",
    "recv_bytes",
    "rdma_read_bytes",
    "rdma_write_bytes",
    "retrans_bytes",
)

_FIELDS = ("index", "utilization.gpu", "temperature.gpu", "power.draw", "clocks.sm", "memory.used")
#: NVML's clock event reasons. The plain slowdown flag, 0x8, also shows while clocks change.
_HARDWARE = {0x40: "overheating", 0x80: "the power brake"}
_SOFTWARE_THERMAL = 0x20

# Driver 535 renamed the field, and nvidia-smi exits 2 on one that it does not know.
_GPU_COMMAND = f"""
text=$({smi.query(*_FIELDS, "clocks_event_reasons.active")})
status=$?
[ $status != 2 ] || exec {smi.query(*_FIELDS, "clocks_throttle_reasons.active")}
printf '%s\\n' "$text"
exit $status
"""
_TRAFFIC_COMMAND = rf"""
exec awk -v names='{" ".join(TRAFFIC_COUNTERS)}' 'BEGIN {{
  total = split(names, name, " ")
  for (i = 1; i < ARGC; i++) {{
    line = ARGV[i]; sub(/.*\//, "", line)
    for (n = 1; n <= total; n++) {{
      path = ARGV[i] "/ports/1/hw_counters/" name[n]
      line = line " " ((getline count < path) > 0 ? count : "-")
      close(path)
    }}
    print line
  }}
}}' "$R"/sys/class/infiniband/*
"""


class GpuState(NamedTuple):
    """One GPU. None is what it did not report."""

    utilization: float | None
    celsius: float | None
    watts: float | None
    sm_mhz: float | None
    used_mib: float | None
    reasons: int | None

    @property
    def busy(self) -> bool:
        """Whether it is under load."""
        return (self.utilization or 0) >= BUSY


def _state(row: list[str]) -> tuple[int, GpuState]:
    index, *cells, mask = row
    use, celsius, watts, mhz, used = (
        float(cell) if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", cell) else None for cell in cells
    )
    reasons = int(mask, 16) if re.fullmatch(r"0x[0-9A-Fa-f]{16}", mask) else None
    return whole_number(index), GpuState(use, celsius, watts, mhz, used, reasons)


def _parse_traffic(output: Output) -> dict[str, dict[str, int]]:
    return {
        name: {
            counter: whole_number(value)
            for counter, value in zip(TRAFFIC_COUNTERS, values, strict=True)
            if value != "-"
        }
        for name, *values in map(str.split, output.succeeded())
    }


GPU_STATE = Reading("gpu-now", "nvidia-smi", _GPU_COMMAND, lambda out: smi.table(out, _state))
EFA_TRAFFIC = Reading("efa-traffic", "the EFA driver", _TRAFFIC_COMMAND, _parse_traffic)


def _judge(node: Subject) -> Iterator[Finding]:
    state = node.probe[GPU_STATE]

    def slowed(bit: int, reason: str) -> dict[int, str]:
        return {
            index: f"GPU {index}: {reason}, at {gpu.celsius or 0:g} C and {gpu.sm_mhz or 0:g} MHz"
            for index, gpu in state.items()
            if (gpu.reasons or 0) & bit
        }

    severe = {i: line for bit, why in _HARDWARE.items() for i, line in slowed(bit, why).items()}
    if severe:
        yield fault(
            "throttle",
            f"The hardware is slowing {smi.gpu_list(severe)} down.",
            "replace",
            "Replace the node: its cooling or power supply is at fault.",
            severe.values(),
        )
    elif mild := slowed(_SOFTWARE_THERMAL, "software thermal slowdown"):
        summary = "The driver is holding the clocks of a hot GPU down."
        yield warning("throttle", summary, "Watch its temperature.", mild.values())
    state.require_understood()


THROTTLING_NOW = Check(
    "throttling",
    (GPU_STATE,),
    _judge,
    {
        "throttle": "Error: a GPU is slowed by overheating or the power brake at this moment. "
        "Warning: by a software thermal slowdown."
    },
    decisive=False,
)
