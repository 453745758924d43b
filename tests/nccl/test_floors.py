"""The floors against published results, and a user's floors against the built-in ones."""

import pytest

from efalaunch.model.hardware import KNOWN_HARDWARE, Hardware
from efalaunch.nccl.catalog import BENCHMARKS
from efalaunch.nccl.sizing import size_up
from efalaunch.nccl.thresholds import Thresholds, read_thresholds

P4D, P4DE = "p4d.24xlarge", "p4de.24xlarge"
P5, P5E, P5EN = "p5.48xlarge", "p5e.48xlarge", "p5en.48xlarge"
B200, B300, GB200 = "p6-b200.48xlarge", "p6-b300.48xlarge", "p6e-gb200.36xlarge"

#: By source: type, nodes, test and bus bandwidth in GB/s. The two- to four-node runs of
#: NVIDIA/nccl#527 are left out, since their author reports them as slow.
PUBLISHED = {
    "NVIDIA/nccl#527": [(P4D, 1, "node_all_reduce", 230.8)],
    "aws/aws-parallelcluster, nccl_common.py": [
        (P4D, 2, "all_reduce", 45.8),
        (P5, 2, "all_reduce", 250),
        (B200, 2, "all_reduce", 631.2),
        (GB200, 2, "all_reduce", 719.2),
    ],
    "awslabs/awsome-distributed-ai": [
        (P4DE, 2, "all_reduce", 78.3),
        (P5, 2, "all_reduce", 437.9),
        (P5, 2, "all_reduce", 487.3),
        (P5, 4, "alltoall", 53.9),
        (P5, 8, "alltoall", 51.1),
        (P5EN, 16, "all_reduce", 369.9),
        (B200, 4, "all_reduce", 375),
        (B200, 4, "all_reduce", 377),
        (B300, 2, "all_reduce", 654),
        (B300, 2, "alltoall", 179.6),
        (B300, 4, "alltoall", 116.9),
        (B300, 8, "alltoall", 103.2),
        (B300, 16, "alltoall", 84),
        (B300, 32, "alltoall", 74.4),
    ],
    "Hugging Face, Smol Training Playbook": [
        (P5, 1, "node_all_reduce", 480),
        (P5, 2, "all_reduce", 479),
        (P5, 3, "all_reduce", 320),
        (P5, 16, "all_reduce", 350),
        (P5, 2, "alltoall", 81),
        (P5, 16, "alltoall", 45),
        (P5, 2, "pair", 42),  # sendrecv
    ],
    "stas00/ml-engineering": [
        (P5EN, 1, "node_all_reduce", 366),  # without NVLS
        (P5EN, 4, "all_reduce", 364.9),
        (B200, 1, "node_all_reduce", 682),  # without NVLS
        (B200, 1, "node_all_reduce", 740.6),
        (B200, 4, "all_reduce", 381.8),
    ],
    "a guide validated on the Base DLAMI 20261002": [
        (B200, 1, "node_all_reduce", 711),
        (B200, 2, "all_reduce", 702),
        (B200, 2, "alltoall", 89),
    ],
    "Azure/AI-benchmarking-guide, four GB200 GPUs": [(GB200, 1, "node_all_reduce", 673.1)],
    "NVIDIA/nccl#235, 6 GB/s a node": [("p3dn.24xlarge", 32, "all_reduce_split", 6 / 8)],
    "a run on G7e": [("g7e.8xlarge", 2, "all_reduce_split", 12.37)],
}
FIGURES = [row for rows in PUBLISHED.values() for row in rows]


def floor_of(type, nodes, name):
    """As a run would have it, with the allowance for latency."""
    hardware, benchmark = KNOWN_HARDWARE[type], BENCHMARKS[name]
    share = size_up(benchmark, hardware, nodes, hardware.gpus, 80_000).bandwidth_share
    return Thresholds().floor(benchmark, hardware, nodes, share)


@pytest.mark.parametrize(("type", "nodes", "name", "busbw"), FIGURES)
def test_a_published_healthy_result_draws_no_warning(type, nodes, name, busbw):
    floor = floor_of(type, nodes, name)
    assert floor.fail <= floor.warn <= busbw


def test_the_p4d_result_with_nccl_2_7_does_not_fail():
    # aws/aws-parallelcluster still gates on it, and gives 45.8 for NCCL 2.19.
    assert floor_of(P4D, 2, "all_reduce").fail < 26.6


def per_gpu(nodes, name, busbw):
    """What each of eight GPUs put on the wire. A two-node all-reduce is a tree, and cannot tell."""
    if name == "alltoall":
        return busbw / ((8 * nodes - 1) / (8 * nodes) * nodes / (nodes - 1))
    return busbw / 8 if name == "all_reduce" and nodes > 2 else None


@pytest.mark.parametrize(
    ("type", "nodes", "name", "busbw"), [row for row in FIGURES if per_gpu(*row[1:])]
)
def test_what_it_put_on_the_wire_draws_no_warning_in_any_other_test(type, nodes, name, busbw):
    rate = per_gpu(nodes, name, busbw)
    for alike in (P5, P5E) if type == P5 else (type,):
        assert floor_of(alike, nodes, "all_reduce_split").warn <= rate
        assert floor_of(alike, nodes, "alltoall_split").warn <= rate
        assert floor_of(alike, nodes, "all_gather").warn <= 8 * rate
        assert floor_of(alike, nodes, "reduce_scatter").warn <= 8 * rate


def test_the_two_node_tree_of_p4de_clears_the_split_floor():
    assert floor_of(P4DE, 2, "pair").warn <= 78.3 / 1.875 / 8


@pytest.mark.parametrize(
    ("type", "healthy"), [(P5, 42), (P5E, 42), (P5EN, 46.2), (B200, 47.7), (B300, 95.8)]
)
def test_a_pair_that_is_a_fifth_under_a_published_result_fails(type, healthy):
    assert 0.8 * healthy < floor_of(type, 2, "pair").fail


@pytest.mark.parametrize("type", [P5, P5E])
def test_p5_fails_under_70_percent_and_warns_under_78(type):
    floor = Thresholds().floor(BENCHMARKS["pair"], KNOWN_HARDWARE[type], 2, 1)
    assert (floor.fail, floor.warn) == pytest.approx((35, 39))


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        (Hardware(P4D, 8, 4, 400, True, 12, True, 4, 8000), 180),
        (Hardware(P5, 8, 32, 3200, True, 18, True, 5, 30400), 270),
        (Hardware(B200, 8, 8, 3200, True, 18, True, 5, 30400), 540),
        (Hardware(B300, 8, 16, 6400, True, 18, True, None, 30400), 540),
        (Hardware(GB200, 4, 4, 1600, True, 18), 540),
    ],
)
def test_the_nvlink_floor_follows_the_generation_from_the_fields_that_runs_store(stored, expected):
    floor = Thresholds().floor(BENCHMARKS["node_all_reduce"], stored, 1, 1)
    assert floor.fail == pytest.approx(expected)


def test_every_type_with_nvlink_switches_has_an_nvlink_rate():
    assert all(each.nvlink_rate for each in KNOWN_HARDWARE.values() if each.nvswitch)


@pytest.mark.parametrize(
    ("type", "text", "doubted"),
    [
        (P5, "[floors]\npair = 0.8", True),
        (P5, "[floors]\nall_reduce = 44", True),
        (P5, "[floors]\nnode_all_reduce = 0", True),
        (P5, "[fractions]\nalltoall = 0.08", True),
        (P4D, "[floors]\npair = 0.8", True),
        ("g6e.48xlarge", "[floors]\nall_gather = 0.8", True),
        (None, "[floors]\npair = 0.8", True),
        (P5, "[floors]\npair = 30", False),
        (P5, "[fractions]\npair = 0.8", False),
        (P5, "", False),
        ("g5.48xlarge", "[floors]\npair = 0.8", False),
        (None, "[floors]\npair = 30", False),
        (None, "[fractions]\npair = 0.8", False),
    ],
)
def test_a_floor_that_would_pass_anything_opens_and_is_remarked(tmp_path, type, text, doubted):
    (tmp_path / "floors.toml").write_text(text)
    found = read_thresholds(tmp_path / "floors.toml").doubts(KNOWN_HARDWARE.get(type), 4)
    expected = [("floor-implausible", "warning", (text.replace("\n", " "),))] * doubted
    assert [(f.id, f.severity, f.evidence) for f in found] == expected


def test_a_share_under_floors_is_pointed_to_fractions():
    (doubt,) = Thresholds(floors={"pair": 0.8}).doubts(KNOWN_HARDWARE[P5], 2)
    assert "80%" in doubt.remedy
    assert "[fractions]" in doubt.remedy
