"""Runs that are disturbed on the way: by the network, a dying node, a full disk or garbage."""

import json

import pytest

from benchmarks import faults
from tests.e2e import conftest
from tests.e2e.account import P5

account, simulator = conftest.account, conftest.simulator

QUICK = ("--level", "quick", "--python", "none")


def test_dropped_connections_and_throttling_still_end_in_a_pass(account):
    account.fault("drop-connections", "api-throttle")
    run = account.accept(4, *QUICK)
    assert run.code == 0
    assert len(run.nodes("good")) == 4


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("dies@0", "node-died"), ("disk-fills@0", "disk-full"), ("disk-fills@2", "disk-full")],
)
def test_only_the_struck_node_is_blamed_even_if_it_leads_the_others(account, fault, cause):
    account.fault(fault)
    run = account.accept(3, *QUICK)
    assert (run.code, set(run.ids())) == (1, {cause})
    assert run.nodes("bad") == [f"node-{fault[-1]}"]
    assert len(run.nodes("good")) == 2


def test_a_node_that_prints_garbage_is_unproven_and_none_is_blamed(account):
    """Which finding says so depends on where the junk lands."""
    account.fault("garbage@0")
    run = account.accept(3, *QUICK)
    assert (run.code, run.nodes("bad")) == (3, [])
    assert "node-0" not in run.nodes("good")


def test_a_node_that_prints_without_end_is_unproven_and_the_rest_are_tested(account):
    account.fault("endless-output@0")
    run = account.accept(3, *QUICK)
    assert run.code == 3
    assert run.finding("garbled-output")["nodes"] == ["node-0"]
    assert run.nodes("good") == ["node-1", "node-2"]


def test_a_full_disk_on_the_launcher_is_inconclusive_and_removes_the_cluster(account, tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    accept = ("efalaunch", "accept", *P5, "--count", 2, *QUICK, "--json", "--out", disk / "run")
    done = account.simulator.run(*faults.small_disk(disk, 1 << 17), *accept, cwd=tmp_path)
    assert done.returncode == 3, done.stderr
    assert "Cannot write" in json.loads(done.stdout)["error"]
    assert (account.launched, account.alive) == (2, [])


def test_the_benchmark_notices_each_problem():
    def problems(mix, code, verdict, statuses=("good", "bad"), output="", alive=()):
        nodes = [{"instance_id": f"i-{n}", "status": s} for n, s in enumerate(statuses)]
        ledger = {"instances": ["i-0", "i-1"], "alive": alive}
        return faults.problems_of(mix, code, output, {"verdict": verdict, "nodes": nodes}, ledger)

    dying = faults.Mix(0, "quick", (), {1: "dies"}, None)
    healthy = faults.Mix(0, "quick", ("api-throttle",), {}, None)
    assert problems(dying, 1, "fail") == []
    assert problems(dying, 0, "pass", ("good", "good")) == ["false pass", "faulty node cleared"]
    assert problems(dying, None, "fail", alive=["i-0"]) == ["hang", "left billing"]
    assert problems(dying, 70, "fail") == ["traceback", "wrong exit code"]
    assert problems(healthy, 1, "fail") == ["healthy node blamed", "pass missed"]
