"""New nodes beside borrowed ones, and a last look at old ones, on the back end in memory."""

import pytest

from efalaunch.acceptance import departures, newcomers
from efalaunch.acceptance.plan import Plan
from efalaunch.acceptance.run import Run
from efalaunch.api import runs
from efalaunch.backends import subset
from efalaunch.backends.subset import PeerTakenError, Trial
from efalaunch.cluster.lifecycle.retired_hosts import Host
from efalaunch.errors import UsageError
from efalaunch.model.hardware import known_hardware
from efalaunch.model.options import VerifyOptions
from efalaunch.model.progress import Progress
from efalaunch.model.remote import Outcome
from tests.acceptance.memory import P5, Cluster, Tested

LISTING = "list the GPUs"


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    def listing(machine):
        machine.answers[LISTING] = lambda: Outcome(0, machine.prints("probe"))

    monkeypatch.setattr(subset, "_PAUSES", (0,))
    made = Cluster(tmp_path, 6)
    made.on_launch = listing
    for machine in made:
        listing(machine)
    return made


def work(machine):
    machine.reading("processes", "4242, python, 70000")


def try_out(cluster, subjects, peers, retries=2):
    setup = runs.set_up(VerifyOptions(out=cluster.folder), "standard")
    trial = Trial(cluster, {}, cluster.replace)
    trial.include([f"node-{n}" for n in subjects], [f"node-{n}" for n in peers])
    with runs.run_folder(setup, "trial", Progress()) as reporter:
        runs.run_tests(Plan("standard", replacements=retries), trial, reporter).clear()
        cluster.run_so_far = Run(setup.evidence, reporter.journal.raw)
        return Tested(runs.finish(reporter, trial))


def test_peers_are_idle_sound_and_few(cluster):
    work(cluster[0])
    cluster[1].silent = True
    cluster[2].edit("probe", r"(?m)^gpus: 7,.*\n", "").edit("probe", r"(?m)^gpus= 0 8", "gpus= 0 7")
    cluster.replace(["node-5"], Progress())
    cluster.machines["node-5"] = cluster[4]
    chosen = newcomers.choose_peers(cluster, list(cluster.machines), known_hardware(P5))
    assert chosen == ["node-3", "node-4", "node-6"]
    assert cluster.jobs == []


def test_a_bad_new_node_is_replaced_and_a_bad_peer_is_only_named(cluster):
    cluster[5].speed = cluster[0].nvlink_speed = 0.3
    tested = try_out(cluster, [5], [0, 1, 2])
    assert (tested.nodes("replaced"), tested.nodes("bad")) == ([5], [0])
    assert "node-0" in cluster.machines
    assert 6 in tested.nodes("good")
    assert not {"node-3", "node-4"} & {node for node, _ in cluster.titles}


def test_replacing_again_stops_at_the_limit(cluster):
    cluster[5].speed = 0.3
    cluster.on_launch = lambda machine: setattr(machine, "speed", 0.3)
    tested = try_out(cluster, [5], [0, 1, 2], retries=1)
    assert (tested.verdict, tested.nodes("bad")) == ("fail", [6])
    assert tested.finding("replacements-exhausted").remedy == "Raise --retries."


def test_no_job_starts_on_a_peer_once_its_owner_has_begun_work(cluster):
    began = []

    def begin():
        work(cluster[0])
        began.append(len(cluster.jobs))

    cluster[0].answers["all_reduce_split"] = begin
    with pytest.raises(PeerTakenError) as taken:
        try_out(cluster, [5], [0, 1])
    assert began == [len(cluster.jobs)]
    finding = newcomers.peer_taken(taken.value, "efalaunch verify")
    assert (finding.unproven, finding.evidence) == (True, ("python (pid 4242)",))


def test_a_host_that_an_earlier_command_gave_back_is_named(cluster):
    uuids = departures.look_at(cluster, ["node-4"])["node-4"].uuids
    cluster.remove(["node-4"], Progress())
    cluster[5].host = 4
    try_out(cluster, [5], [0])
    hosts = [Host.of("node-4", uuids, "xid")]
    run, names = cluster.run_so_far, ["node-0", "node-5"]
    (found,) = newcomers.returned_hosts(run, names, hosts, lambda *_: True)
    assert (found.id, found.nodes, found.unproven) == ("same-host", ("node-5",), False)
    assert "node-4, which was ended for xid" in found.summary
    (found,) = newcomers.returned_hosts(run, names, hosts, lambda *_: False)
    assert (found.id, found.nodes, found.unproven) == ("same-host", ("node-5",), True)


@pytest.mark.parametrize(
    ("answer", "others_silent", "allowed"),
    [
        (None, False, True),
        (Outcome(None, trouble="unreachable"), False, True),
        (Outcome(None, trouble="unreachable"), True, False),
        (Outcome(None, trouble="unreachable", cut_off=True), False, False),
        (Outcome(None, trouble="refused"), False, False),
        (Outcome(0, "garbage"), False, False),
    ],
    ids=["idle", "dead", "all-silent", "cut-off", "wrong-key", "unreadable"],
)
def test_a_node_goes_without_force_only_if_it_is_idle_or_dead(
    cluster, answer, others_silent, allowed
):
    if answer:
        cluster[0].answers[LISTING] = answer
    cluster[1].silent = others_silent
    if allowed:
        departures.require_idle(cluster, ["node-0"], ["node-1"], "ended")
    else:
        with pytest.raises(
            UsageError, match=r"node-0 may be at work, so no node was ended.*--force"
        ):
            departures.require_idle(cluster, ["node-0"], ["node-1"], "ended")
