"""The PyTorch benchmark under real torch, read by the code that reads nccl-tests. It uses gloo."""

import socket
from dataclasses import replace

import pytest

from efalaunch.diagnosis.reader import read_log
from efalaunch.jobs.direct import DirectJob, Wrapper
from efalaunch.jobs.job import Job
from efalaunch.jobs.mpirun import MpirunLauncher
from efalaunch.model.toolchain import Toolchain
from efalaunch.nccl.catalog import BENCHMARKS, bus_factor
from efalaunch.nccl.launches import torch_files, torch_launch
from efalaunch.nccl.sizing import MIB, Sizing
from efalaunch.nccl.training import read_result
from tests.jobs.local import LocalShell
from tests.real import fetch

SIZING = Sizing(MIB // 4, MIB, 2, 1, 1)
# Rank 1 loses one element of every all-reduce, and is late in returning.
SPOILED = """\
import os, runpy, sys, time, torch.distributed as dist
real = dist.all_reduce
def spoiled(values):
    real(values)
    if os.environ["RANK"] == "1":
        values[7] += 1
        time.sleep(0.2)
dist.all_reduce = spoiled
runpy.run_path("sound.py", run_name="__main__")
"""


def run(folder, name, gpus, python, files):
    launcher = MpirunLauncher(LocalShell(folder), {"GLOO_SOCKET_IFNAME": "lo"})
    tools = {n: Toolchain(root=str(folder / n), address="127.0.0.1") for n in "ab"}
    members = {node: launcher.workspace.prepare(node, each, {}) for node, each in tools.items()}
    launch = torch_launch(BENCHMARKS[name], SIZING, tools["a"], None, gpus=gpus, logged=True)
    launch = replace(launch, argv=tuple("gloo" if w == "nccl" else w for w in launch.argv))
    job = Job("perf", dict.fromkeys("ab", launch), members, gpus, 600)
    try:
        outcome = DirectJob(launcher, job, files, lambda *_: Wrapper((python,))).wait()
        results = [read_result(p.open()) for p in sorted(folder.glob("*/tmp/*/logs/perf.result"))]
    finally:
        for node in "ab":
            launcher.workspace.clear(node)
    (folder / "out").write_text(outcome.output)
    return outcome, list(read_log(folder / "out").tables), results


@pytest.mark.parametrize(
    ("name", "gpus"),
    [
        ("all_reduce_split", 2),
        ("all_gather", 1),
        ("reduce_scatter", 1),
        ("alltoall", 1),
        ("alltoall_split", 2),
    ],
)
def test_its_table_reads_as_that_of_nccl_tests(tmp_path, name, gpus):
    outcome, (table,), results = run(tmp_path, name, gpus, fetch.torch_python(), torch_files())
    assert outcome.exit_code == 0, outcome.output
    host = socket.gethostname().partition(".")[0]
    assert table.ranks == [(rank, rank % gpus, host, rank % gpus) for rank in range(2 * gpus)]
    assert (table.complete, table.out_of_bounds) == (True, 0)
    assert [(row.size, row.out_of_place.wrong) for row in table.rows] == [(MIB // 4, 0), (MIB, 0)]
    half = table.rows[-1].out_of_place
    assert half.busbw == pytest.approx(
        MIB / half.time / 1000 * bus_factor(BENCHMARKS[name], 2), abs=0.011
    )
    assert [(each["correct"], each["world"]) for each in results] == [(True, 2 * gpus)] * 2
    assert results[0]["libraries"] == {"libnccl": [], "plugin": [], "libfabric": []}


def test_one_rank_s_wrong_element_and_delay_reach_the_table(tmp_path):
    files = {"torch_perf.py": SPOILED, "sound.py": torch_files()["torch_perf.py"]}
    outcome, (table,), _ = run(tmp_path, "all_reduce", 1, fetch.torch_python(), files)
    assert (outcome.exit_code, table.out_of_bounds) == (1, 4)
    assert all(row.wrong == 2 and row.in_place.time >= 200_000 for row in table.rows)
