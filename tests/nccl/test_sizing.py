"""Ceilings, and the time that tests are planned to take."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from efalaunch.acceptance.plan import Plan
from efalaunch.acceptance.stages import longest_seconds, modelled_seconds
from efalaunch.model.hardware import KNOWN_HARDWARE
from efalaunch.model.options import VerifyOptions
from efalaunch.nccl.catalog import BENCHMARKS, ceiling
from efalaunch.nccl.sizing import GIB, STEP, size_up

P5, P4D = KNOWN_HARDWARE["p5.48xlarge"], KNOWN_HARDWARE["p4d.24xlarge"]


@pytest.mark.parametrize(
    ("name", "hardware", "nodes", "expected"),
    [
        ("all_reduce", P5, 2, 750),
        ("all_reduce", P5, 4, 400),
        ("all_reduce", P4D, 2, 93.75),
        ("all_reduce_split", P5, 64, 50),
        ("pair", P4D, 2, 6.25),
        ("alltoall", P5, 2, 93.75),
        ("alltoall", P5, 8, 56.25),
    ],
)
def test_ceilings_follow_from_line_rate(name, hardware, nodes, expected):
    assert ceiling(BENCHMARKS[name], hardware, nodes) == pytest.approx(expected)


@pytest.mark.parametrize("nodes", [1, 2, 17, 64, 512])
@pytest.mark.parametrize("hardware", KNOWN_HARDWARE.values(), ids=KNOWN_HARDWARE)
def test_the_model_keeps_quick_under_two_minutes_and_standard_under_ten(hardware, nodes):
    options = VerifyOptions()
    quick, standard = (
        modelled_seconds(Plan(v, options), hardware, nodes) for v in ("quick", "standard")
    )
    assert quick < 120
    assert quick < standard < 600 < longest_seconds(Plan("standard", options))


@given(
    st.sampled_from(list(BENCHMARKS.values())),
    st.sampled_from([None, *KNOWN_HARDWARE.values()]),
    st.integers(2, 1000),
    st.integers(15_000, 300_000),
)
def test_messages_fit_the_gpu_and_the_last_step_lands_on_the_largest(
    benchmark, hardware, nodes, mib
):
    sizing = size_up(benchmark, hardware, nodes, hardware.gpus if hardware else 8, mib)
    assert 3 * sizing.max_bytes + 5 * GIB <= mib << 20
    assert sizing.max_bytes in [sizing.min_bytes * STEP**step for step in range(8)]
    assert sizing.timeout > 3 * sizing.seconds
