"""What a sweep finds, and what a watch tells of it, on nodes in memory."""

import threading
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from efalaunch.checks.passive import judge_passive, parse_passive, passive_script
from efalaunch.model.findings import Finding
from efalaunch.model.remote import Outcome
from efalaunch.monitor import counters, reader
from efalaunch.monitor.counters import Sample, judge_growth
from efalaunch.monitor.judge import would_show
from efalaunch.monitor.sweeper import FINDING_IDS
from tests.monitor.memory import XID, Nodes, brief, printed, statuses, told, training_node


def test_a_busy_healthy_cluster_passes_with_one_command_a_node():
    nodes = Nodes(3)
    health = nodes.sweep()
    assert (health.exit_code, health.findings, health.changes) == (0, (), ())
    assert (statuses(health), nodes.commands) == (["good"] * 3, 3)
    assert len(health.to_json()["nodes"][1]["gpus"]) == 8


def test_a_fault_blames_its_node_and_a_waiver_lifts_that():
    for waived, code, status in (((), 1, "bad"), (("gpu-xid",), 0, "good")):
        nodes = Nodes(2, waived)
        nodes.reading(1, "xids", XID)
        health = nodes.sweep()
        assert (health.exit_code, statuses(health)) == (code, ["good", status])
        assert health.findings[0].waived == bool(waived)


@pytest.mark.parametrize(
    "answer",
    [
        Outcome(None, trouble="unreachable"),
        Outcome(None, trouble="dropped"),
        Outcome(127, stderr="timeout is not installed"),
        "",
        "\x1b[2Jgarbage",
        lambda: printed()[:-300],
        lambda: printed().replace("xids= 0", "xids= 77"),
    ],
)
def test_a_node_that_cannot_be_seen_is_unknown(answer):
    nodes = Nodes(2)
    nodes.said["node-1"] = answer
    health = nodes.sweep()
    assert (health.exit_code, statuses(health)) == (3, ["good", "unknown"])


def test_no_waiver_makes_a_silent_node_good_or_a_silent_cluster_pass():
    nodes = Nodes(2, ["unreachable"])
    nodes.silence(1)
    assert (nodes.sweep().verdict, statuses(nodes.sweep())) == ("pass", ["good", "unknown"])
    nodes.silence(0)
    assert nodes.sweep().verdict == "inconclusive"


def test_secrets_and_escapes_from_a_node_reach_no_finding():
    nodes = Nodes(2)
    nodes.reading(1, "xids", f"{XID} \x1b]0;x\x07 AWS_SECRET_ACCESS_KEY=hunter2hunter2")
    (line,) = nodes.sweep().findings[0].evidence
    assert ("Xid" in line, "hunter2" in line, "\x1b" in line) == (True, False, False)


EFA = "[ 812.3] efa 0000:4f:00.0 rdmap79s0:"
TIMED_OUT = f"{EFA} The device didn't send any completion for admin cmd GET_STATS(16) status 0"
NO_MEMORY = f"{EFA} Failed to process command REG_MR (opcode 7) comp_status 1 err -12"
REGISTERED = "[ 900.0] efa 0000:4f:00.0 efa_0: IB device registered"


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    return training_node(tmp_path_factory.mktemp("node") / "root", "p4d.24xlarge")


def found_on(node):
    facts = parse_passive(node.run(passive_script()))
    return [(f.id, f.severity, f.count) for f in judge_passive({"a": facts}, node.hardware)]


@pytest.mark.parametrize(
    ("log", "found"),
    [
        (["efa: module verification failed", "ena 0000:47:00.0: Admin queue is closed"], []),
        ([NO_MEMORY] * 2000, [("efa-driver-errors", "warning", 2000)]),
        ([TIMED_OUT, f"{EFA} Admin queue is closed", NO_MEMORY], [("efa-device-dead", "error", 2)]),
        ([TIMED_OUT, REGISTERED], []),
    ],
)
def test_the_efa_drivers_kernel_lines(node, log, found):
    node.answer("kernel", log)
    assert found_on(node) == found


def test_an_old_driver_and_an_image_with_nothing_to_test_with(tmp_path):
    node = training_node(tmp_path / "root", "p4d.24xlarge")
    node.answer("samples", ['Field "clocks_event_reasons.active" is not a valid field'], "exit 2")
    node.answer("old-samples", [f"0, 100, 85, 300, 900, 5, 0x{0x20:016x}"])
    for path in ("opt/amazon/openmpi", "opt/amazon/ofi-nccl", "usr/local"):
        node.remove(path)
    assert found_on(node) == [("plugin-missing", "warning", 1), ("throttle", "warning", 1)]


def test_only_a_busy_node_disproves_throttling_and_none_a_slow_test():
    nodes = Nodes(2)
    nodes.edit(1, "0x0000000000000004", "0x0000000000000048")
    nodes.edit(0, "gpu-now: 3, 100", "gpu-now: 3, 0")
    health = nodes.sweep()
    assert brief(health) == [("throttle", "error", "node-1")]
    idle, busy = health.facts.values()
    assert (would_show("throttle", idle), would_show("throttle", busy)) == (False, True)
    assert (would_show("gpu-xid", busy), would_show("slow-node", busy)) == (True, False)


def sample(at, instance="i-1", links=0, **efa):
    return Sample(at, instance, {"rdmap0s0": efa}, {"GPU 0": {"Link 1: CRC Errors": links}})


@pytest.mark.parametrize(
    ("now", "ids"),
    [
        (sample(60, rx_drops=5160), []),
        (sample(60, rx_drops=5161), ["efa-errors"]),
        (sample(3600, rx_drops=8000), []),
        (sample(60, rx_drops=4000), []),
        (sample(60, "i-2", rx_drops=9000), []),
        (sample(60, rdma_read_wr_err=9000), []),
        (sample(60, retrans_pkts=90_000, tx_pkts=10**8), []),
        (sample(60, retrans_pkts=90_000, tx_pkts=10**6), ["efa-retransmits"]),
        (sample(60, links=1), ["nvlink-errors-growing"]),
    ],
)
def test_only_growth_past_the_allowance_warns(now, ids):
    found = list(judge_growth(sample(0, rx_drops=5000, retrans_pkts=0, tx_pkts=0), now))
    assert [finding.id for finding in found] == ids
    assert not any(f.severity == "error" or f.blames or f.unproven for f in found)


def test_growth_shows_between_sweeps_and_across_an_absence():
    nodes = Nodes(2)
    nodes.edit(1, "rx_drops=0", "rx_drops=70000")
    assert nodes.sweep().findings == ()
    text = nodes.said["node-1"]
    nodes.silence(1)
    nodes.sweep()
    nodes.said["node-1"] = text.replace("rx_drops=70000", "rx_drops=90000")
    health = nodes.sweep()
    assert (brief(health), health.exit_code) == ([("efa-errors", "warning", "node-1")], 0)


def test_counters_are_kept_for_the_next_command_and_a_bad_file_is_ignored(tmp_path):
    path, samples = tmp_path / "new/counters.json", {"a": sample(1.5, rx_drops=2**63)}
    counters.save_samples(path, samples)
    assert counters.load_samples(path) == samples
    for text in (path.read_text().replace('"version": 1', '"version": 2'), "[]", "{"):
        path.write_text(text)
        assert counters.load_samples(path) == {}


def test_each_change_is_told_once_and_a_node_out_of_sight_has_not_recovered():
    nodes = Nodes(3)
    nodes.sweep()
    nodes.reading(1, "xids", XID)
    broken = nodes.said["node-1"]
    assert told(nodes.sweep()) == [("found", "gpu-xid", "node-1")]
    nodes.reading(1, "xids", "7" + XID[1:].replace("99.1", "150.0"))
    assert told(nodes.sweep()) == []
    nodes.silence(1)
    assert told(nodes.sweep()) == [("found", "unreachable", "node-1")]
    nodes.said["node-1"] = broken
    assert told(nodes.sweep()) == [("recovered", "unreachable", "node-1")]
    nodes.reading(2, "xids", XID)
    assert told(nodes.sweep()) == [("found", "gpu-xid", "node-2")]
    nodes.heal(1)
    del nodes.said["node-2"]
    nodes.heal(3)
    assert told(nodes.sweep()) == [
        ("left", None, "node-2"),
        ("joined", None, "node-3"),
        ("recovered", "gpu-xid", "node-1"),
    ]
    assert told(nodes.sweep()) == []


def test_a_finding_about_the_cluster_is_told_again_only_when_it_gets_worse():
    nodes = Nodes(1)
    ending = Finding(id="block-ending", severity="info", summary="It ends.")
    heard = []
    for severity in ("info", "warning", "warning", "error", "error", "info"):
        nodes.known = [replace(ending, severity=severity)]
        heard.append([change.kind for change in nodes.sweep().changes])
    assert heard == [[], ["found"], [], ["found"], [], ["recovered"]]


@settings(max_examples=12)
@given(st.lists(st.sampled_from(["well", "xid", "silent"]), max_size=7))
def test_a_fault_and_its_recovery_alternate(states):
    nodes, standing = Nodes(2), False
    for state in states:
        nodes.heal(1)
        if state != "well":
            nodes.reading(1, "xids", XID) if state == "xid" else nodes.silence(1)
        now = standing if state == "silent" else state == "xid"
        kinds = [kind for kind, id, *_ in told(nodes.sweep()) if id == "gpu-xid"]
        assert kinds == ([] if now == standing else ["found" if now else "recovered"])
        standing = now


def test_a_hung_node_holds_up_no_later_sweep_and_gets_no_second_script(monkeypatch):
    monkeypatch.setattr(reader, "GRACE", 0)
    nodes, release = Nodes(2), threading.Event()
    nodes.silence(1)
    nodes.sweep()
    nodes.said["node-1"] = lambda: release.wait(60) and printed()
    assert [statuses(nodes.sweep()) for _ in range(3)] == [["good", "unknown"]] * 3
    assert nodes.commands == 4 + 2
    monkeypatch.setattr(reader, "GRACE", 60)
    release.set()
    assert statuses(nodes.sweep()) == ["good", "good"]


def test_every_finding_is_in_the_manual():
    docs = Path(__file__).parents[2] / "docs"
    manual = (docs / "health.md").read_text() + (docs / "checks.md").read_text()
    assert {id for id in FINDING_IDS if f"`{id}`" not in manual} == set()
