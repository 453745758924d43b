"""The split tests: how they are launched, and how a table is judged by the split that it ran."""

from datetime import UTC, datetime

import pytest

from efalaunch.diagnosis.hosts import HostEvidence
from efalaunch.diagnosis.tables import Half, Rank, Row, Table
from efalaunch.jobs.job import JobRecord
from efalaunch.model.hardware import KNOWN_HARDWARE
from efalaunch.model.toolchain import Toolchain
from efalaunch.nccl.catalog import BENCHMARKS
from efalaunch.nccl.launches import benchmark_launch
from efalaunch.nccl.measure import measure
from efalaunch.nccl.sizing import GIB, size_up
from efalaunch.nccl.thresholds import Thresholds

P5, P5EN, B200 = (KNOWN_HARDWARE[f"{name}.48xlarge"] for name in ("p5", "p5en", "p6-b200"))


def environment(name, hardware, gpus=8, **overrides):
    benchmark = BENCHMARKS[name]
    sizing = size_up(benchmark, hardware, 2, gpus, 80_000)
    return benchmark_launch(
        benchmark, sizing, Toolchain(), hardware, gpus=gpus, logged=True, overrides=overrides
    ).environment


@pytest.mark.parametrize("name", BENCHMARKS)
def test_no_benchmark_may_use_the_nvlink_between_nodes(name):
    assert environment(name, KNOWN_HARDWARE["p6e-gb200.36xlarge"], 4)["NCCL_MNNVL_ENABLE"] == "0"


@pytest.mark.parametrize(
    ("name", "hardware", "overrides", "mask", "algorithm"),
    [
        ("pair", P5, {}, "0x7", None),
        ("pair", None, {}, "0x7", None),
        ("pair", P5EN, {}, "0x6", "Ring"),
        ("all_reduce_split", B200, {"NCCL_ALGO": "RING"}, "0x6", "Ring"),
        ("all_reduce_split", B200, {"NCCL_ALGO": "Tree"}, "0x7", None),
        ("alltoall_split", B200, {}, "0x6", None),
        ("all_reduce", B200, {}, None, None),
    ],
)
def test_gpus_that_share_a_switch_go_in_one_ring(name, hardware, overrides, mask, algorithm):
    found = environment(name, hardware, **overrides)
    assert (found.get("NCCL_TESTS_SPLIT_MASK"), found.get("NCCL_ALGO")) == (mask, algorithm)


def judged(busbw, mask, name="pair", hardware=P5EN, thresholds=None, logs=()):
    half = Half(1000, busbw, busbw, 0)
    table = Table(
        "",
        ranks=[Rank(rank, rank & mask, f"host-{rank // 8}", rank % 8) for rank in range(16)],
        rows=[Row(4 * GIB, GIB, "float", "sum", half, half)],
        complete=True,
        peak_busbw=busbw,
    )
    job = JobRecord(name, name, ("a", "b"), 8, "", datetime.now(UTC), 1, 60, "exited", 0)
    return measure(job, BENCHMARKS[name], [table], (), hardware, thresholds or Thresholds(), logs)


@pytest.mark.parametrize(
    ("name", "mask", "printed", "status", "figure"),
    [
        ("pair", 7, 46, "ok", 46),
        ("pair", 7, 37, "slow", 37),
        ("pair", 6, 92, "ok", 46),
        ("pair", 6, 74, "slow", 37),
        ("pair", 6, 46, "slow", 23),
        ("alltoall_split", 7, 44, "ok", 44),
        ("alltoall_split", 6, 66, "ok", 44),
    ],
)
def test_the_figure_is_one_gpus_share_whichever_split_ran(name, mask, printed, status, figure):
    result = judged(printed, mask, name)
    assert (result.status, result.ceiling) == (status, 50)
    assert result.busbw == result.peak_busbw == result.rows[-1].busbw == figure


def test_a_users_floor_for_one_gpu_keeps_its_meaning():
    assert judged(84, 6, thresholds=Thresholds(floors={"pair": 44})).status == "slow"


@pytest.mark.parametrize(("mask", "printed"), [(0, 46), (4, 46), (15, 46), (7, 92), (6, 140)])
def test_another_split_or_more_than_the_network_carries_proves_nothing(mask, printed):
    result = judged(printed, mask)
    assert (result.status, result.finding.id) == ("unproven", "test-unreadable")


def log(devices, nics=16):
    return HostEvidence("efa", nic_counts=frozenset([nics]), net_devices=frozenset(devices))


SHARED, WHOLE = log([0, 2, 4, 6]), log(range(8))


@pytest.mark.parametrize("thresholds", [Thresholds(), Thresholds(floors={"pair": 39})])
def test_two_gpus_on_one_device_are_inconclusive_and_not_slow(thresholds):
    result = judged(23, 7, thresholds=thresholds, logs=[SHARED, SHARED])
    assert (result.status, result.finding.id, result.finding.unproven) == (
        "ok",
        "nics-shared",
        True,
    )
    assert (result.busbw, result.floor.fail, result.ceiling) == (23, 19.5, 25)


@pytest.mark.parametrize(
    ("printed", "mask", "hardware", "logs"),
    [
        (18, 7, P5EN, [SHARED, SHARED]),
        (35, 7, P5EN, [SHARED, SHARED]),
        (46, 6, P5EN, [SHARED, SHARED]),
        (23, 7, P5EN, [WHOLE, WHOLE]),
        (23, 7, P5EN, [WHOLE, SHARED]),
        (23, 7, P5EN, [log([0, 1, 2, 3], nics=8)] * 2),
        (23, 7, P5EN, []),
        (3, 7, KNOWN_HARDWARE["p4d.24xlarge"], [log([0, 1, 2, 3], nics=4)] * 2),
    ],
)
def test_what_shared_devices_do_not_explain_is_slow(printed, mask, hardware, logs):
    result = judged(printed, mask, hardware=hardware, logs=logs)
    assert (result.status, result.finding.id) == ("slow", "bandwidth-low")
