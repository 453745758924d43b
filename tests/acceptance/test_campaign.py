"""The order of a run, its replacements and its removals."""

from itertools import combinations

import pytest

from efalaunch.acceptance.plan import Plan
from efalaunch.acceptance.stages import STAGES, longest_seconds, stages_of
from efalaunch.jobs.job import JobOutcome
from efalaunch.model.options import VerifyOptions
from efalaunch.model.remote import Outcome
from efalaunch.nccl.sizing import COLD_SECONDS
from tests.acceptance.memory import Machine

XID = "1 [  9.1] NVRM: Xid (PCI:0000:a0:00): 79, pid=1, GPU has fallen off the bus."


def break_gpu(machine):
    return machine.reading("xids", XID)


def test_a_healthy_cluster_passes_in_two_rounds_and_is_cleared(make):
    cluster = make(4)
    run = cluster.test()
    assert (run.verdict, run.nodes("good"), run.record.pair_rounds) == ("pass", [0, 1, 2, 3], 2)
    last = dict(cluster.titles)
    assert set(last.values()) == {"remove what the tests left"}


def test_each_stage_adds_to_the_deadline_and_has_a_name_of_its_own():
    plans = [Plan("quick"), Plan("standard"), Plan("deep"), Plan("deep", conda="pytorch")]
    seconds = [longest_seconds(plan) for plan in plans]
    assert seconds == sorted(set(seconds))
    assert len({stage.name for stage in STAGES}) == len(STAGES)
    assert "pytorch" not in [s.name for s in stages_of(Plan("quick", VerifyOptions(python="None")))]


def test_a_node_that_has_just_booted_is_probed_again_and_gets_time_for_a_cold_volume(make):
    cluster = make(2)
    young = Machine(0).edit("probe", "uptime 4000", "uptime 40").edit("probe", r"gpus[:=].*\n", "")
    answers = iter([Outcome(0, young.prints("probe"))])
    cluster[0].answers["probe"] = lambda: next(answers, None)
    assert cluster.test(level="quick").verdict == "pass"
    assert cluster.jobs[0].timeout > COLD_SECONDS > cluster.jobs[1].timeout


@pytest.mark.parametrize(
    ("type", "efficiency", "size", "slow"),
    [
        ("g6e.48xlarge", 0.5, 3, [1]),
        ("g6e.48xlarge", 0.5, 4, [0, 3]),
        ("p4d.24xlarge", 0.95, 8, [0, 1, 2, 3, 4]),
        ("p5.48xlarge", 0.85, 5, [0, 2, 3]),
    ],
)
def test_nodes_that_are_a_fifth_down_are_named_if_two_are_healthy(
    make, type, efficiency, size, slow
):
    cluster = make(size, type)
    cluster.efficiency = efficiency
    for number in slow:
        cluster[number].speed = 0.8
    run = cluster.test()
    assert (run.nodes("bad"), set(run.ids())) == (slow, {"slow-node"})
    assert len(run.nodes("good")) == size - len(slow)


def test_a_healthy_small_cluster_far_below_line_rate_tries_every_pair_and_passes(make):
    cluster = make(4, "g6e.48xlarge")
    cluster.efficiency = 0.5
    assert cluster.test().verdict == "pass"
    met = {frozenset(job.nodes) for job in cluster.jobs if job.id.startswith("pair")}
    assert met == set(map(frozenset, combinations(cluster.machines, 2)))


def test_a_healthy_node_that_ends_while_another_is_replaced_is_replaced_too(make):
    cluster = make(3)
    break_gpu(cluster[0])
    cluster.on_launch = lambda _: cluster.machines.pop("node-1", None)
    run = cluster.test(replacements=2, level="quick")
    assert (run.verdict, run.nodes("replaced"), run.nodes("good")) == ("pass", [0, 1], [2, 3, 4])
    assert [node.replaced_for for node in run.record.nodes[:2]] == [("gpu-xid",), ("unreachable",)]


def test_a_node_that_ends_after_its_last_test_is_not_handed_over_as_proven(make):
    cluster = make(3)
    after = Outcome(0, cluster[2].prints("after"))
    cluster[2].answers["look again"] = lambda: cluster.machines.pop("node-2") and after
    run = cluster.test(level="quick")
    assert (run.verdict, run.nodes("unknown")) == ("inconclusive", [2])


def test_a_replacement_on_the_same_host_and_address_is_tested_like_any_other(make):
    cluster = make(3)
    break_gpu(cluster[0])
    cluster.on_launch = lambda machine: setattr(machine, "host", 0)
    run = cluster.test(replacements=1)
    assert (run.verdict, run.nodes("good")) == ("pass", [1, 2, 3])
    assert sorted(cluster.jobs[-1].nodes) == sorted(cluster.machines)
    assert run.finding("same-host").nodes == ("node-3",)


def test_two_names_for_one_host_are_tested_once(make):
    cluster = make(3, ours=False)
    cluster[2].host = 1
    run = cluster.test(level="quick")
    assert (run.verdict, len(run.nodes("good"))) == ("pass", 2)
    assert "duplicate-host" in run.ids("warning")


@pytest.mark.parametrize("size", [3, 4])
def test_replacing_stops_when_the_new_node_differs_as_the_old_one_did(make, size):
    cluster = make(size)
    for number in range(size - 1):
        cluster[number].edit("probe", "570.172.08", "570.133.20")
    run = cluster.test(replacements=2, level="quick")
    assert (run.verdict, run.nodes("replaced"), run.nodes("bad")) == ("fail", [size - 1], [])
    assert run.record.nodes[size - 1].replaced_for == ("version-drift",)
    assert "the others that changed" in run.finding("version-drift").remedy


def test_a_bad_replacement_is_replaced_until_there_are_none_left(make):
    cluster = make(3)
    break_gpu(cluster[0])
    cluster.on_launch = break_gpu
    run = cluster.test(replacements=2, level="quick")
    assert (run.nodes("replaced"), run.nodes("bad"), run.nodes("good")) == ([0, 3], [4], [1, 2])
    assert run.ids("warning").count("replacements-exhausted") == 1


def test_without_capacity_the_rest_are_still_proven(make):
    cluster = make(3)
    break_gpu(cluster[0])
    cluster.has_capacity = False
    run = cluster.test(replacements=1, level="quick")
    assert (run.nodes("bad"), run.nodes("good")) == ([0], [1, 2])
    assert run.ids("warning").count("replacement-failed") == 1


def test_min_good_removes_bad_and_silent_nodes_and_passes_the_rest(make):
    cluster = make(6)
    cluster[1].speed, cluster[4].silent = 0.8, True
    run = cluster.test(min_good=4)
    assert (run.verdict, run.nodes("good")) == ("pass", [0, 2, 3, 5])
    assert list(cluster.machines) == ["node-0", "node-2", "node-3", "node-5"]
    assert run.record.nodes[1].replaced_for == ("slow-node",)
    assert "nodes-removed" in run.ids("warning")


@pytest.mark.parametrize("why", ["replacement-failed", "replacements-exhausted"])
def test_min_good_keeps_the_rest_when_a_node_that_fails_under_load_cannot_be_replaced(make, why):
    cluster = make(3)
    cluster[1].edit("after", r"(?m)^xids= .*\n", f"xids: {XID}\nxids= 0 1\n")
    cluster.has_capacity = why == "replacements-exhausted"
    if cluster.has_capacity:
        break_gpu(cluster[0])
    run = cluster.test(replacements=1, min_good=2, level="quick")
    assert (run.verdict, run.ids("warning")) == ("pass", [why, "nodes-removed"])
    assert sorted(cluster.jobs[-1].nodes) == sorted(cluster.machines)


def test_min_good_removes_nothing_if_too_few_would_be_left(make):
    cluster = make(3)
    break_gpu(cluster[0])
    run = cluster.test(min_good=3, level="quick")
    assert (run.verdict, len(cluster.machines)) == ("fail", 3)
    assert "too-few-good" in run.ids("warning")


def test_min_good_removes_nothing_if_the_rest_do_not_pass_together(make):
    cluster = make(3)
    break_gpu(cluster[0])
    cluster.efficiency = 0.3
    assert (cluster.test(min_good=2, level="quick").verdict, len(cluster.machines)) == ("fail", 3)


def test_a_removal_that_fails_leaves_the_verdict_a_fail(make):
    cluster = make(3)
    break_gpu(cluster[0])
    cluster.remove = super(type(cluster), cluster).remove
    run = cluster.test(min_good=2, level="quick")
    assert (run.verdict, "removal-failed" in run.ids("warning")) == ("fail", True)


def test_an_interrupt_in_a_long_script_clears_every_node(make):
    def interrupt():
        raise KeyboardInterrupt

    cluster = make(1)
    cluster[0].answers["dcgm"] = interrupt
    with pytest.raises(KeyboardInterrupt):
        cluster.test(level="deep")
    assert cluster.titles[-1] == ("node-0", "remove what the tests left")


def test_conda_is_judged_from_what_it_printed(make):
    cluster = make(2)
    said = "CondaHTTPError: HTTP 000 CONNECTION FAILED for url"
    cluster[0].answers["conda"] = JobOutcome("sh", "exited", 1, "", errors=said)
    cluster[1].answers["conda"] = JobOutcome("sh", "deadline", 124, "")
    run = cluster.test(conda="pytorch", level="quick")
    assert (run.ids(), run.finding("conda-unproven").nodes) == (["conda-no-route"], ("node-1",))


@pytest.mark.parametrize("trouble", ["dropped", "timeout"])
def test_a_node_that_fails_in_its_reading_after_load_has_sent_its_logs(make, trouble):
    cluster = make(4)
    cluster[2].edit("log", "/GDRDMA", "").answers["look again"] = Outcome(None, trouble=trouble)
    run = cluster.test(level="quick")
    assert (run.verdict, run.finding("gdr-disabled").nodes) == ("fail", ("node-2",))


def test_logs_that_cannot_be_sent_do_not_cost_a_node_its_reading_after_load(make):
    cluster = make(2)
    cluster[1].answers["gather NCCL logs"] = Outcome(None, trouble="dropped")
    run = cluster.test(level="quick")
    assert (run.verdict, run.finding("efa-unproven").nodes) == ("inconclusive", ("node-1",))
    assert "samples= 0" in (cluster.folder / "nodes/node-1/after.txt").read_text()
