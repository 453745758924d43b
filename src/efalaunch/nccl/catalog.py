"""The benchmarks, and the most that the network allows each of them."""

from dataclasses import dataclass
from typing import Literal

from efalaunch.model.hardware import Hardware
from efalaunch.model.record import Scope

Collective = Literal["all_reduce", "all_gather", "reduce_scatter", "alltoall"]


@dataclass(frozen=True)
class Benchmark:
    """One way of running an nccl-tests program."""

    name: str
    collective: Collective
    scope: Scope
    #: Run in groups that each take the same GPU, or two, from every node, so that the network is
    #: the limit. Its figure is always one GPU's share.
    split: bool = False

    @property
    def program(self) -> str:
        """Its file name in nccl-tests."""
        return f"{self.collective}_perf"


NODE = Benchmark("node_all_reduce", "all_reduce", "node")
PAIR = Benchmark("pair", "all_reduce", "pair", split=True)
QUICK = (
    Benchmark("all_reduce_split", "all_reduce", "cluster", split=True),
    Benchmark("all_reduce", "all_reduce", "cluster"),
    Benchmark("all_gather", "all_gather", "cluster"),
    Benchmark("reduce_scatter", "reduce_scatter", "cluster"),
)
#: Some Deep Learning AMIs ship only the three programs above.
ALLTOALL = (
    Benchmark("alltoall", "alltoall", "cluster"),
    Benchmark("alltoall_split", "alltoall", "cluster", split=True),
)
BENCHMARKS = {benchmark.name: benchmark for benchmark in (NODE, PAIR, *QUICK, *ALLTOALL)}


def split_width(hardware: Hardware | None, gpus: int) -> int:
    """How many of a node's GPUs go in each group of a split test.

    NCCL 2.30.7 gives a GPU that is alone in its group the first network device on its PCIe switch.
    Where two GPUs share a switch, both then take the same device, unless they are in one group.
    """
    return 2 if hardware and hardware.paired_gpus and gpus == hardware.gpus else 1


def width_factor(benchmark: Benchmark, nodes: int, width: int) -> float:
    """A split group's bus bandwidth over one GPU's share, with `width` GPUs from each node."""
    if benchmark.collective == "alltoall" and nodes > 1 and width > 1:
        return _alltoall_gain(nodes, width)
    return width


def _alltoall_gain(nodes: int, gpus: int) -> float:
    """Bus bandwidth also counts the bytes that stay on the node."""
    ranks = nodes * gpus
    return (ranks - 1) / ranks * nodes / (nodes - 1)


def bus_factor(benchmark: Benchmark, ranks: int) -> float:
    """Bus bandwidth over algorithm bandwidth in a group of `ranks`, as nccl-tests defines them."""
    return (2 if benchmark.collective == "all_reduce" else 1) * (ranks - 1) / ranks


def link_rate(benchmark: Benchmark, hardware: Hardware | None, nodes: int) -> float | None:
    """The bus bandwidth, in GB/s, at which the slowest link is full. None where it is unknown."""
    if hardware is None or not hardware.gpus:
        return None
    if benchmark.scope == "node":
        return hardware.nvlink_rate
    if hardware.line_rate is None:
        return None
    per_gpu = hardware.line_rate / hardware.gpus
    if benchmark.split or hardware.gpus == 1:
        return per_gpu
    if not hardware.nvlinks:
        # Between the GPUs of one node these go over PCIe, which may be slower than the network.
        return None
    if benchmark.collective == "alltoall":
        return per_gpu * _alltoall_gain(nodes, hardware.gpus)
    return hardware.line_rate


def ceiling(benchmark: Benchmark, hardware: Hardware | None, nodes: int) -> float | None:
    """The most bus bandwidth that the network allows."""
    rate = link_rate(benchmark, hardware, nodes)
    if rate is None or hardware is None or benchmark.scope == "node":
        return None
    if benchmark.name == "all_reduce" and nodes == 2:
        # On two nodes NCCL picks a tree, whose payload crosses the network only once.
        return rate * bus_factor(benchmark, nodes * hardware.gpus)
    return rate
