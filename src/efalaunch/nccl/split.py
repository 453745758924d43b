"""How a split test really ran, as its table and its nodes' logs show."""

from collections import Counter
from dataclasses import replace

from efalaunch.diagnosis.tables import Half, Table


def width_of(table: Table) -> int | None:
    """How many GPUs each group took from each node; None if the ranks were not split evenly."""
    sizes = Counter((rank.group, rank.host) for rank in table.ranks)
    groups, hosts = {group for group, _ in sizes}, {host for _, host in sizes}
    widths = set(sizes.values())
    if len(sizes) != len(groups) * len(hosts):
        return None
    # One group of two GPUs a node is what a program prints that ignored the split.
    return widths.pop() if widths == {1} or (widths == {2} and len(groups) > 1) else None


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
