"""What the launcher makes of sinfo's output, and of a machine without it."""

import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from efalaunch.api.verify import verify
from efalaunch.errors import UsageError
from efalaunch.model.options import TargetOptions
from efalaunch.slurm.partition import SlurmNode, parse_sinfo


def node(state="idle", resources="(null)", limit="infinite"):
    (only,) = parse_sinfo(f"gpu-st-p5-1|gpu*|{state}|{resources}|{limit}\n")
    return only


def test_a_node_has_a_line_for_each_partition_and_other_lines_are_skipped():
    text = (
        "CLUSTER: a|b\r\nip-10-1-2-3|dev*|idle|(null)|infinite\r\n\nip-10-1-2-3|p5|IDLE|gpu:8|5:00"
    )
    assert parse_sinfo(text) == [
        SlurmNode("ip-10-1-2-3", "dev", True, "idle", 0, None),
        SlurmNode("ip-10-1-2-3", "p5", False, "idle", 8, 5),
    ]


@pytest.mark.parametrize(
    ("standing", "states"),
    [
        ("idle", "idle"),
        ("busy", "allocated allocated+ mixed mixed- completing reserved planned blocked idle@"),
        ("silent", "idle* idle# allocated# unknown unknown* reboot reboot^"),
        ("out-of-service", "down down* drained drained* draining fail failing inval maint"),
        ("powered-down", "idle~ idle% idle! down~ powered_down future"),
    ],
)
def test_states(standing, states):
    assert {node(state).standing for state in states.split()} == {standing}


@pytest.mark.parametrize(
    ("resources", "gpus"),
    [
        ("(null)", 0),
        ("gpu:8", 8),
        ("gpu:h100:8(S:0-1)", 8),
        ("gpu:8(S:0,1),efa:32", 8),
        ("mps:400,gpu:a100:2(S:0),gpu:1g.5gb:7(S:1)", 9),
        ("gpumem:80,shard:h100:64", 0),
    ],
)
def test_gpus(resources, gpus):
    assert node(resources=resources).gpus == gpus


@pytest.mark.parametrize(
    ("limit", "minutes"),
    [("infinite", None), ("n/a", None), ("30:00", 30), ("1:05:00", 65), ("2-01:00:00", 2940)],
)
def test_time_limits(limit, minutes):
    assert node(limit=limit).most_minutes == minutes


@given(st.lists(st.text("gpu:8(|,*-; $'\n٣"), max_size=6).map("|".join))
def test_any_text_gives_names_that_are_safe_in_a_command(text):
    for each in parse_sinfo(text):
        assert not set(each.name) & set("(|,*; $'\n")


def test_without_slurm_the_error_points_to_the_login_node(tmp_path, monkeypatch):
    if shutil.which("sinfo", path="/opt/slurm/bin"):
        pytest.skip("Slurm is where ParallelCluster puts it")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match="sinfo is not on PATH"):
        verify(target=TargetOptions(slurm=True))
    assert not list(Path().iterdir())
