"""The compute test within a run, on a cluster in memory."""

import json
import re
import tarfile
from functools import partial

import jsonschema
import pytest

import efalaunch
from efalaunch.acceptance.plan import Plan
from efalaunch.acceptance.stages import longest_seconds, modelled_seconds
from efalaunch.acceptance.stages.compute import Compute
from efalaunch.errors import UsageError
from efalaunch.jobs.job import JobOutcome
from efalaunch.model.hardware import known_hardware
from efalaunch.model.options import VerifyOptions
from efalaunch.report.document import schema
from efalaunch.report.support import ARCHIVE, TICKET
from tests.acceptance.memory import P5, Cluster
from tests.compute.printed import steps

WRONG = steps(wrong={"load": ["bad"]})


@pytest.fixture
def make(tmp_path):
    return partial(Cluster, tmp_path)


def spoil(machine, index, answers):
    machine.gpus = {"compute": {index: answers}, "compute-retest": {index: answers}}


def lengths(machine):
    return [float(re.search(r"'\{\"seconds\": ([\d.]+)", script)[1]) for script in machine.computed]


def test_only_nodes_that_stand_out_are_retested_and_the_rest_are_proven(make):
    cluster = make(4)
    spoil(cluster[1], 3, steps(0.8))
    spoil(cluster[2], 5, WRONG)
    run = cluster.test()
    assert (run.verdict, run.nodes("bad"), run.nodes("good")) == ("fail", [1, 2], [0, 3])
    assert [len(machine.computed) for machine in cluster] == [1, 2, 2, 1]
    slow = run.record.nodes[1].gpus[3]
    assert run.finding("gpu-slow").summary.startswith(f"GPU 3 ({slow.uuid}) has 80%")
    document = json.loads((cluster.folder / "report.json").read_text())
    jsonschema.validate(document, schema())
    assert document["nodes"][1]["compute"][3]["tflops"] == 560


def test_a_bad_gpu_and_its_bad_replacement_are_replaced(make):
    cluster = make(3)
    spoil(cluster[0], 0, WRONG)
    cluster.on_launch = lambda machine: machine.number == 3 and spoil(machine, 7, steps(memory=0.7))
    run = cluster.test(replacements=2)
    assert (run.verdict, run.nodes("good")) == ("pass", [1, 2, 4])
    causes = [node.replaced_for for node in run.record.nodes if node.status == "replaced"]
    assert causes == [("gpu-wrong-results",), ("gpu-slow",)]


def test_slowness_can_be_waived_and_wrong_results_cannot(make):
    cluster = make(2)
    spoil(cluster[1], 3, steps(0.8))
    assert cluster.test(waive=("gpu-slow",)).verdict == "pass"
    with pytest.raises(UsageError, match="cannot be waived"):
        cluster.test(waive=("gpu-wrong-results",))


@pytest.mark.parametrize(
    ("outcome", "reason"),
    [
        (JobOutcome("sh", "exited", 127, "the node has no python3\n"), "the node has no python3"),
        (JobOutcome("sh", "exited", 139, 'efalaunch-compute {"format": 1}\n'), "exited with 139"),
        (JobOutcome("sh", "exited", 0, "\x1b[2J\x00junk"), "junk"),
        (JobOutcome("sh", "exited", 0, ""), "cut off"),
        (JobOutcome("sh", "deadline", 124, ""), "it hung"),
        (JobOutcome("sh", "lost", None, "", "srun gave up"), "srun gave up"),
    ],
)
def test_a_test_that_fails_on_every_node_leaves_a_healthy_cluster_passing(make, outcome, reason):
    cluster = make(2)
    for machine in cluster:
        machine.answers["compute"] = outcome
    run = cluster.test()
    assert (run.verdict, run.nodes("good")) == ("pass", [0, 1])
    finding = run.finding("compute-not-run")
    assert (finding.nodes, finding.blames) == (("node-0", "node-1"), False)
    assert reason in finding.summary


def test_a_burn_runs_at_any_level_and_its_retest_is_shorter(make, tmp_path):
    cluster = make(2)
    assert cluster.test(level="quick").record.nodes[0].compute == ()
    cluster.folder = tmp_path / "burn"
    spoil(cluster[1], 0, steps(0.7, start=1, seconds=3600))
    run = cluster.test(level="quick", burn=3600.0)
    assert (lengths(cluster[0]), lengths(cluster[1])) == ([3600], [3600, 300])
    assert "from 700.0 to 490.0 TFLOPS in 1h" in run.finding("gpu-faded").evidence[0]


def test_it_adds_under_a_minute_and_a_burn_adds_to_the_estimate_and_the_deadline():
    hardware = known_hardware(P5)
    plain, burn = Plan("standard"), Plan("standard", VerifyOptions(burn=3615.0))
    assert Compute().seconds(plain, hardware, 512) <= 60
    more = modelled_seconds(burn, hardware, 2) - modelled_seconds(plain, hardware, 2)
    assert more == pytest.approx(3600)
    assert longest_seconds(burn) - longest_seconds(plain) > 3600


def test_a_report_judges_the_raw_files_again(make):
    cluster = make(2)
    cluster.test()
    raw = cluster.folder / "nodes/node-1/compute.txt"
    raw.write_text(raw.read_text().replace("0123456789abcdef", "bad", 1))
    found = efalaunch.rejudge(cluster.folder)
    assert (found.verdict, found.findings[0].id) == ("inconclusive", "gpu-dissented")
    raw.unlink()
    assert efalaunch.rejudge(cluster.folder).verdict == "inconclusive"


def test_the_support_bundle_has_the_figures_and_the_raw_files(make):
    cluster = make(3)
    spoil(cluster[1], 3, steps(memory=0.75))
    uuid = cluster.test().record.nodes[1].gpus[3].uuid
    efalaunch.rejudge(cluster.folder, support_bundle=True)
    ticket = (cluster.folder / TICKET).read_text()
    assert f"GPU 3 ({uuid}), slow: " in ticket
    assert "memory bandwidth 2,175.0 GB/s (75%)" in ticket
    with tarfile.open(cluster.folder / ARCHIVE) as archive:
        assert "support-bundle/nodes/node-1/compute-retest.txt" in archive.getnames()
