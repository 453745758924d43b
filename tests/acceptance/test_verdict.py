"""What each kind of evidence does to the verdict."""

import json

import pytest

from efalaunch.errors import UsageError
from efalaunch.jobs.job import JobOutcome
from efalaunch.model.remote import Outcome
from tests.acceptance.test_campaign import break_gpu

QUICK = {"level": "quick"}
STARTED = "# nThread 1 nGpus 1\n"
CRASH = JobOutcome("mpirun", "exited", 1, STARTED + "Segmentation fault\n")
HANG = JobOutcome("mpirun", "deadline", 124, STARTED)
NO_MPI = JobOutcome("mpirun", "exited", 1, "-----\nA requested component was not found\n-----\n")
TORCH = 'efalaunch-torch {"correct": true, "world": 2, "torch": "2.13"}\n'
SYSTEM = {
    "libnccl": ["/usr/local/cuda-12.8/lib/libnccl.so.2"],
    "plugin": ["/opt/amazon/ofi-nccl/lib/libnccl-net.so"],
    "libfabric": ["/opt/amazon/efa/lib/libfabric.so.1"],
}


def stop_fabric_manager(machine):
    machine.reading("fabric", "service failed", *(f"{n}, Not Started, N/A" for n in range(8)))


def test_a_prediction_on_every_node_yields_to_tests_at_full_speed(make):
    cluster = make(2)
    for machine in cluster:
        stop_fabric_manager(machine)
    run = cluster.test()
    assert (run.verdict, run.nodes("good")) == ("pass", [0, 1])
    assert any("Not Started" in line for line in run.finding("check-contradicted").evidence)


def test_a_prediction_stands_where_the_tests_are_slow(make):
    cluster = make(2)
    cluster.efficiency = 0.3
    for machine in cluster:
        stop_fabric_manager(machine)
    assert "fabric-manager" in cluster.test(**QUICK).ids()


def test_a_prediction_on_one_node_blames_it(make):
    cluster = make(3)
    stop_fabric_manager(cluster[1])
    run = cluster.test(**QUICK)
    assert (run.ids(), run.nodes("bad")) == (["fabric-manager"], [1])


def test_damage_on_every_node_is_never_overruled(make):
    cluster = make(2)
    for machine in cluster:
        break_gpu(machine)
    run = cluster.test(**QUICK)
    assert (run.ids(), run.nodes("bad")) == (["gpu-xid"], [])


@pytest.mark.parametrize(
    ("reading", "verdict", "id"),
    [("fabric", "pass", "check-contradicted"), ("ecc", "inconclusive", "check-unknown")],
)
def test_unknown_wording_passes_only_where_the_tests_answer_its_question(
    make, reading, verdict, id
):
    cluster = make(2)
    cluster[0].reading(reading, "a wording of next year")
    run = cluster.test(**QUICK)
    assert run.verdict == verdict
    assert "a wording of next year" in run.finding(id).evidence[0]


@pytest.mark.parametrize("level", ["quick", "standard"])
def test_a_launcher_that_fails_everywhere_is_inconclusive_and_is_quoted(make, level):
    cluster = make(4)
    for machine in cluster:
        machine.answers.update({"node-": NO_MPI, "pair": NO_MPI, "all_": NO_MPI})
    run = cluster.test(level=level, replacements=2)
    assert (run.verdict, run.nodes("unknown")) == ("inconclusive", [0, 1, 2, 3])
    assert "A requested component was not found" in run.finding("tooling-failed").summary


@pytest.mark.parametrize("outcome", [NO_MPI, CRASH, HANG], ids=["start", "crash", "hang"])
def test_a_node_whose_pairs_all_break_is_blamed(make, outcome):
    cluster = make(4)
    cluster[2].answers["pair"] = outcome
    run = cluster.test()
    assert (run.ids(), run.nodes("bad")) == (["node-fails-pairs"], [2])


def test_nodes_of_two_types_are_said_to_differ_and_none_is_blamed(make):
    cluster = make(5, ours=False)
    cluster[3].type = cluster[4].type = "p4d.24xlarge"
    run = cluster.test()
    assert (run.verdict, run.nodes("good"), run.nodes("bad")) == ("inconclusive", [0, 1, 2], [])
    assert "3 x p5.48xlarge and 2 x p4d.24xlarge" in run.finding("type-mismatch").summary


def test_nodes_of_another_type_than_was_given_are_inconclusive(make):
    run = make(2).test(told="p6-b200.48xlarge")
    assert (run.verdict, run.ids(), run.nodes("good")) == ("inconclusive", [], [])
    assert "not p6-b200.48xlarge" in run.finding("type-mismatch").summary


def test_a_waived_fault_blames_nobody_and_its_node_is_proven(make):
    cluster = make(3)
    break_gpu(cluster[0])
    run = cluster.test(waive=("GPU_XID", "throttle"), replacements=1, **QUICK)
    assert (run.verdict, run.nodes("good")) == ("pass", [0, 1, 2])
    assert (run.finding("gpu-xid").waived, run.finding("gpu-xid").blames) == (True, False)
    assert "throttle" in run.finding("waiver-unused").summary


def test_strict_spares_a_waived_warning(make):
    cluster = make(2)
    cluster[0].edit("probe", "5128", "0")
    assert cluster.test(strict=True, waive=("huge-pages",), **QUICK).verdict == "pass"


@pytest.mark.parametrize("id", ["unreachable", "test-failed", "test-hung", "efa-missing"])
def test_no_waiver_makes_up_for_missing_proof(make, id):
    cluster = make(3)
    cluster[2].silent = id == "unreachable"
    cluster[2].answers["all_gather"] = {"test-failed": CRASH, "test-hung": HANG}.get(id)
    if id == "efa-missing":
        cluster[2].edit("log", "found 32", "found 31").edit("log", "Init COMPLETE", "Init START")
    assert cluster.test(waive=(id,), **QUICK).verdict == "inconclusive"


def test_a_node_that_ended_after_its_tests_does_not_pass_by_a_waiver(make):
    cluster = make(2)
    cluster.efficiency = 0.3
    after = Outcome(0, cluster[1].prints("after"))
    cluster[1].answers["look again"] = lambda: cluster.machines.pop("node-1") and after
    run = cluster.test(waive=("unreachable",), **QUICK)
    assert (run.verdict, run.finding("not-tested").nodes) == ("inconclusive", ("node-1",))


def test_a_node_that_no_peer_can_start_ranks_on_is_not_taken_for_broken_tooling(make):
    cluster = make(3)
    cluster[1].answers["pair"] = JobOutcome("mpirun", "exited", 255, "ssh: Permission denied")
    run = cluster.test()
    assert (run.nodes("bad"), run.nodes("good")) == ([1], [0, 2])


@pytest.mark.parametrize(
    ("id", "said"),
    [("socket-fallback", "cannot be"), ("wrong-results", "cannot be"), ("gpu-xdi", "gpu-xid")],
)
def test_some_waivers_are_refused_before_anything_runs(make, id, said):
    cluster = make(2)
    with pytest.raises(UsageError, match=said):
        cluster.test(waive=(id,))
    assert not cluster.titles


def test_no_remedy_sends_people_to_a_node_that_is_gone(make):
    cluster = make(4)
    stop_fabric_manager(cluster[0])
    cluster[1].silent = True
    run = cluster.test(state="removed", **QUICK)
    for id in ("fabric-manager", "unreachable"):
        assert run.finding(id).remedy.startswith("The node is gone.")


def answering(title, outcome):
    return lambda machine: machine.answers.update({title: outcome})


def crashing_and(title, outcome):
    return lambda machine: machine.answers.update({"all_reduce_split": CRASH, title: outcome})


def dying(machine):
    machine.answers["all_gather"] = lambda: setattr(machine, "silent", True) or CRASH


SPOILS = {
    "unreachable": (lambda m: setattr(m, "silent", True), "inconclusive"),
    "node-died": (dying, "fail"),
    "gpus-busy": (lambda m: m.reading("processes", "7, python, 9"), "inconclusive"),
    "cannot-test": (lambda m: m.reading("software", "root "), "inconclusive"),
    "staging-failed": (answering("prepare", Outcome(1, stderr="No space")), "inconclusive"),
    "garbled-output": (answering("probe", Outcome(None, trouble="overflow")), "inconclusive"),
    "ranks-stuck": (crashing_and("end what", Outcome(1, stderr="still running: 7")), "fail"),
    "disk-full": (crashing_and("see whether", Outcome(0, "full\n")), "fail"),
    "test-failed": (answering("all_gather", CRASH), "fail"),
    "test-hung": (answering("all_gather", HANG), "fail"),
    "test-lost": (answering("all_gather", JobOutcome("", "lost", None, "")), "inconclusive"),
    "test-unreadable": (answering("all_gather", JobOutcome("", "exited", 0, "")), "inconclusive"),
    "efa-unproven": (lambda m: m.edit("log", "Init COMPLETE", ""), "inconclusive"),
    "socket-fallback": (lambda m: m.edit("log", "network Libfabric", "network Socket"), "fail"),
    "not-efa": (lambda m: m.edit("log", "provider is efa", "provider is tcp"), "fail"),
    "efa-missing": (lambda m: m.edit("log", "found 32", "found 31"), "fail"),
    "gdr-disabled": (lambda m: m.edit("log", "/GDRDMA", ""), "fail"),
    "bandwidth-low": (lambda m: setattr(m, "speed", 0.8), "fail"),
    "bandwidth-marginal": (lambda m: setattr(m, "speed", 0.88), "pass"),
    "cleanup-failed": (answering("remove what", Outcome(1, stderr="busy")), "pass"),
    "test-skipped": (lambda m: m.edit("probe", " all_gather_perf", ""), "inconclusive"),
}


@pytest.mark.parametrize("id", SPOILS)
def test_one_spoilt_node_gives_its_finding(make, id):
    (spoil, verdict), cluster = SPOILS[id], make(3)
    spoil(cluster[1])
    run = cluster.test(**QUICK)
    assert run.finding(id).remedy
    assert run.verdict == verdict or (id, run.verdict) == ("cannot-test", "fail")
    assert set(run.nodes("bad")) <= {1}


def test_one_node_cannot_prove_efa(make):
    assert make(1).test(**QUICK).ids("warning") == ["single-node"]


def test_an_unknown_type_has_no_floor(make):
    cluster = make(2)
    for machine in cluster:
        machine.edit("probe", "type p5.48xlarge", "type p9.48xlarge")
    run = cluster.test(**QUICK)
    assert (run.verdict, run.finding("no-floor").unproven) == ("inconclusive", True)


def test_a_floor_that_was_meant_as_a_share_is_remarked_on(make, tmp_path):
    (tmp_path / "floors.toml").write_text("[floors]\nall_reduce = 0.8\n")
    run = make(2).test(thresholds=tmp_path / "floors.toml", **QUICK)
    assert run.ids("warning") == ["floor-implausible"]


def test_a_node_that_is_slow_between_its_own_gpus_twice_is_blamed(make):
    cluster = make(3)
    cluster[0].nvlink_speed = 0.85
    run = cluster.test()
    assert (run.ids(), run.nodes("bad")) == (["slow-node"], [0])
    assert [job.id for job in cluster.jobs if job.nodes == ("node-0",)] == ["node-0-1", "node-0-2"]


def between(*numbers):
    return {f"node-{number}" for number in numbers}


PATHS = {
    "bad-path": (4, lambda job: 0.7 if set(job.nodes) == between(0, 1) else 1, "fail"),
    "transient-dip": (4, lambda job: 0.7 if job.id == "pair-1-0" else 1, "pass"),
    "below-peers": (4, lambda job: 0.93 if job.id == "pair-1-0" else 1, "pass"),
    "unresolved": (2, lambda job: 0.7, "fail"),
    "all-pairs-failed": (4, lambda job: 0.7, "fail"),
    "flaky-suspect": (
        10,
        lambda job: 0.7 if "node-0" in job.nodes and job.id[:6] in ("pair-1", "pair-2") else 1,
        "inconclusive",
    ),
}


@pytest.mark.parametrize("id", PATHS)
def test_pairs_that_are_slow_with_no_node_at_fault(make, id):
    size, speed, verdict = PATHS[id]
    cluster = make(size)
    cluster.path_speed = speed
    run = cluster.test()
    assert (run.verdict, run.nodes("bad"), run.finding(id).blames) == (verdict, [], False)


def test_a_node_that_is_slow_every_other_round_is_flaky(make):
    cluster = make(10)
    cluster.path_speed = lambda job: (
        0.7 if "node-0" in job.nodes and job.id[:6] in ("pair-1", "pair-2", "pair-4") else 1
    )
    run = cluster.test()
    assert (run.ids(), run.nodes("bad")) == (["flaky-node"], [0])


@pytest.mark.parametrize(
    ("line", "verdict", "id"),
    [
        (TORCH, "pass", "pytorch-own-stack"),
        (TORCH.replace("}", f', "libraries": {json.dumps(SYSTEM)}}}'), "pass", "pytorch-stack"),
        (TORCH.replace("true", "false"), "fail", "wrong-results"),
        ('efalaunch-torch {"error": "No module named torch"}\n', "fail", "pytorch-failed"),
        ("", "inconclusive", "pytorch-unproven"),
    ],
)
def test_pytorch_is_judged_by_what_each_rank_reports(make, line, verdict, id):
    cluster = make(2)
    for machine in cluster:
        machine.edit("log", r"\Z", line)
    run = cluster.test(python="/opt/python", **QUICK)
    assert (run.verdict, run.finding(id).nodes) == (verdict, ("node-0", "node-1"))
