"""How a split test really ran, as its table and its nodes' logs show."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from efalaunch.diagnosis.hosts import HostEvidence
from efalaunch.diagnosis.tables import Half, Table
from efalaunch.model.hardware import Hardware

# What two GPUs on one device can each reach, as a share of the link rate, with room for rounding.
_SHARED_AT_MOST = 0.52


def width_of(table: Table) -> int | None:
    """How many GPUs each group took from each node; None if the ranks were not split evenly."""
    sizes = Counter((rank.group, rank.host) for rank in table.ranks)
    groups, hosts = {group for group, _ in sizes}, {host for _, host in sizes}
    widths = set(sizes.values())
    if len(sizes) != len(groups) * len(hosts):
        return None
    # One group of two GPUs a node is what a program prints that ignored the split.
    return widths.pop() if widths == {1} or (widths == {2} and len(groups) > 1) else None


def shared_devices(table: Table, logs: Sequence[HostEvidence], hardware: Hardware | None) -> bool:
    """Whether NCCL sent two GPUs' traffic through each device that it used, and left half idle.

    That is NCCL's choice only if every node found all its devices, and every node did the same.
    """
    if not (hardware and hardware.line_rate and logs and table.rows and width_of(table) == 1):
        return False
    if hardware.efa_devices < hardware.gpus:
        # Its GPUs share devices by design, and the link rate allows for that.
        return False
    halved = all(
        2 * len(log.net_devices) == hardware.gpus and log.nic_counts == {hardware.efa_devices}
        for log in logs
    )
    return halved and table.rows[-1].busbw <= _SHARED_AT_MOST * hardware.line_rate / hardware.gpus


def per_gpu(table: Table, factor: float) -> Table:
    """The table with its bus bandwidths divided by `factor`, to one GPU's share."""

    def share(half: Half) -> Half:
        return replace(half, busbw=round(half.busbw / factor, 2))

    if factor == 1:
        return table
    rows = [
        replace(row, out_of_place=share(row.out_of_place), in_place=share(row.in_place))
        for row in table.rows
    ]
    peak = table.peak_busbw and round(table.peak_busbw / factor, 2)
    return replace(table, rows=rows, peak_busbw=peak)
