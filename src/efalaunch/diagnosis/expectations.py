"""Judges NIC counts and bandwidth against an instance type."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from efalaunch.diagnosis.job import Claim, Job, claim
from efalaunch.diagnosis.observations import UNNAMED
from efalaunch.diagnosis.tables import Table
from efalaunch.model.hardware import Hardware

#: Shares of the ceiling. Published results of healthy nodes reach 80-94% of the line rate.
WARN_BELOW, FAIL_BELOW = 0.78, 0.7
_GIB = 1 << 30
_RINGS = ("all_reduce", "all_gather", "reduce_scatter")


def judge_against(hardware: Hardware, job: Job) -> Iterator[Claim]:
    """What falls short of the type."""
    for count, hosts in job.said("nics").items():
        detail = f"{hardware.instance_type} has {hardware.efa_devices}; the plugin found {count}."
        for host in hosts:
            if int(count) < hardware.efa_devices and "efa" in job.hosts[host].providers:
                yield claim("nic-count", host, [job.line(host, "nics", count)], detail)
    for table in job.seen.tables.tables:
        if table.rows:
            yield from _bandwidth(table, hardware, job)


def _bandwidth(table: Table, hardware: Hardware, job: Job) -> Iterator[Claim]:
    nodes = _full_nodes(table, hardware, job)
    ceiling = _ceiling(table, hardware, nodes) if nodes > 1 else None
    # Each node's share of a message shrinks as nodes are added, so large runs need large sizes.
    large_enough = _GIB * min(8, max(1, nodes // 8)) * 0.99
    if ceiling is None or max(row.size for row in table.rows) < large_enough:
        yield claim("bandwidth-not-judged", UNNAMED, [table.peak_line])
        return
    if _shares_nics(table, hardware, job):
        ceiling /= 2
        yield claim("nics-shared", UNNAMED, [table.peak_line])
    share = (table.peak_busbw or 0) / ceiling
    if share < WARN_BELOW:
        detail = (
            f"The peak of {table.peak_busbw:g} GB/s is {share:.0%} of the {ceiling:.4g} GB/s "
            f"that the network of {hardware.instance_type} allows."
        )
        # Without GPUDirect the PCIe bus may be the limit, and no figure for that is published.
        failed = share < FAIL_BELOW and hardware.gpudirect
        found = claim("low-bandwidth", UNNAMED, [table.peak_line], detail)
        yield replace(found, severity="error" if failed else "warning")


def _shares_nics(table: Table, hardware: Hardware, job: Job) -> bool:
    """Whether every group has one GPU a node, and NCCL gave each two of those GPUs one NIC."""
    used = {len(host.net_devices) for host in job.hosts.values() if host.net_devices}
    groups = len({rank.group for rank in table.ranks})
    return groups == hardware.gpus <= hardware.efa_devices and used == {hardware.gpus / 2}


def _full_nodes(table: Table, hardware: Hardware, job: Job) -> int:
    """How many nodes took part with all their GPUs; 0 if that is not known to be so."""
    if table.ranks:
        per_host = Counter(rank.host for rank in table.ranks)
        return len(per_host) if set(per_host.values()) == {hardware.gpus} else 0
    # For all-reduce, busbw / algbw is 2(n-1)/n, which gives the number of ranks away.
    half = max(table.rows, key=lambda row: row.busbw).in_place
    ratio = half.busbw / half.algbw if half.algbw >= 1 else 0
    if ratio > 1.01:
        ranks = 2 / max(2 - ratio, 0.001)
        return round(ranks / hardware.gpus)
    most = max(job.seen.hosts.values(), key=lambda host: host.ranks, default=None)
    return most.nodes if most and most.ranks == most.nodes * hardware.gpus else 0


def _ceiling(table: Table, hardware: Hardware, nodes: int) -> float | None:
    """The busbw at which the network is full; None for collectives that do not fill it."""
    name = (table.collective or "").removesuffix("_perf")
    if hardware.line_rate is None or (name and name not in (*_RINGS, "alltoall")):
        return None
    groups = len({rank.group for rank in table.ranks}) or 1
    if name in _RINGS or (not name and table.rows[-1].redop not in (None, "none")):
        return hardware.line_rate / groups
    # An unnamed test that reduces nothing may be alltoall, whose ceiling is the lower.
    ranks = max(2, nodes * hardware.gpus // groups)
    return hardware.line_rate / hardware.gpus * (ranks - 1) / ranks * nodes / (nodes - 1)
