"""Message sizes, iterations and deadlines that keep a test to a few paid seconds at any size."""

from dataclasses import dataclass

from efalaunch.model.hardware import Hardware
from efalaunch.nccl.catalog import Benchmark, bus_factor, link_rate, split_width, width_factor

MIB = 1 << 20
GIB = 1 << 30

# The model behind every estimate. docs/performance.md states these too.
START_SECONDS = 12.0
START_SECONDS_PER_NODE = 0.015
NETWORK_HOP_SECONDS = 30e-6
LOCAL_HOP_SECONDS = 2e-6
EFFICIENCY = 0.9
#: GB/s for a test whose slowest link is PCIe or unknown.
UNKNOWN_RATE = 4.0

#: Added to the deadline of a node's first test. A new EBS volume fetches each block from S3 on its
#: first read, and CUDA and NCCL are hundreds of megabytes.
COLD_SECONDS = 240

STEP = 4
WARM_UP = 1
ITERATION_SECONDS = 0.2
MEASURING_SECONDS = 3.0


@dataclass(frozen=True)
class Sizing:
    """How a benchmark is to be run, and how long the model says that takes."""

    min_bytes: int
    max_bytes: int
    iterations: int
    seconds: float
    #: The share of an iteration at `max_bytes` that goes on moving bytes, and not on latency.
    bandwidth_share: float

    @property
    def timeout(self) -> float:
        """Room for a slow start, and for a test several times slower than it should be."""
        return round(60 + 5 * self.seconds)

    def arguments(self) -> tuple[str, ...]:
        """For nccl-tests. `-a 3` reports the slowest rank: the mean would hide a slow rail."""
        return (
            *("-b", _size(self.min_bytes), "-e", _size(self.max_bytes), "-f", str(STEP)),
            *("-g", "1", "-n", str(self.iterations), "-w", str(WARM_UP), "-c", "1", "-a", "3"),
        )


def size_up(
    benchmark: Benchmark, hardware: Hardware | None, nodes: int, gpus: int, gpu_memory_mib: int
) -> Sizing:
    """The largest messages that fit the GPUs and the time, and as many iterations as then fit."""
    rate = (link_rate(benchmark, hardware, nodes) or UNKNOWN_RATE) * 1e9 * EFFICIENCY
    width = split_width(hardware, gpus) if benchmark.split else gpus
    if benchmark.split:
        rate *= width_factor(benchmark, nodes, width)
    per_byte = max(bus_factor(benchmark, nodes * width), 0.5) / rate
    # nccl-tests keeps back up to 5 GiB, and checking results takes three buffers.
    room = (gpu_memory_mib * MIB - 5 * GIB) // 3
    wanted = 4 * GIB if benchmark.scope != "cluster" or benchmark.split else 16 * GIB
    largest = _power_of_two(max(64 * MIB, min(wanted, room, int(ITERATION_SECONDS / per_byte))))
    # In a large cluster small messages measure only latency, and at length.
    steps = 1 if benchmark.scope != "cluster" else 7 if nodes <= 64 else 3
    sizes = [largest // STEP**step for step in range(steps)]

    hops = 2 if benchmark.collective == "all_reduce" else 1
    local = nodes * (width - 1)
    latency = hops * ((nodes - 1) * NETWORK_HOP_SECONDS + local * LOCAL_HOP_SECONDS)
    sweep = sum(size * per_byte + latency for size in sizes)
    # Each size runs out of place and in place, with a pass to settle and one to check results.
    iterations = max(5, min(20, int(MEASURING_SECONDS / (2 * sweep)) - 2))
    seconds = sweep * (2 * (iterations + 2) + 2 * WARM_UP)
    return Sizing(
        min_bytes=sizes[-1],
        max_bytes=largest,
        iterations=iterations,
        seconds=START_SECONDS + START_SECONDS_PER_NODE * nodes + seconds,
        bandwidth_share=largest * per_byte / (largest * per_byte + latency),
    )


def _power_of_two(limit: int) -> int:
    return 1 << (limit.bit_length() - 1)


def _size(count: int) -> str:
    for unit, suffix in ((GIB, "G"), (MIB, "M"), (1024, "K")):
        if count % unit == 0:
            return f"{count // unit}{suffix}"
    return str(count)
