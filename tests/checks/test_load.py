"""The sampler, and what is judged after the tests."""

import subprocess
import time
from pathlib import Path

import pytest

from efalaunch.checks.load import after_script, judge_load, watch_script
from tests.checks.node import Node, brief

UNPROVEN = "check-unknown:unproven"


@pytest.fixture
def before(node):
    facts = node.probe()
    node.carry_traffic()
    return facts


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_running(pid):
    try:
        return bool(Path(f"/proc/{pid}/cmdline").read_bytes())
    except OSError:
        return False


def watch(node, seconds):
    node.run(watch_script(str(node.workdir), seconds))
    return int((node.workdir / "gpu-samples.pid").read_text())


def sampled(node, times=1):
    eventually(lambda: (node.workdir / "gpu-samples.csv").read_text() == node.samples * times)


@pytest.mark.parametrize("field", ["samples", "old-samples"])
def test_the_sampler_runs_detached_until_the_second_look(node, before, field):
    node.answer("samples", ["Field is not a valid field to query."], "exit 2")
    node.answer(field, node.samples, 'echo $$ >"$EFALAUNCH_NODE_ROOT/smi"; exec sleep 60')
    pid = watch(node, 60)
    smi = node.root / "smi"
    eventually(lambda: smi.exists() and smi.read_text())
    assert is_running(pid)
    after = node.run(after_script(str(node.workdir)))
    assert not is_running(pid)
    assert not is_running(int(smi.read_text()))
    assert judge_load({"a": before}, {"a": after}, node.hardware, ["a"]) == []


def test_the_sampler_ends_by_itself_and_a_second_replaces_the_first(node):
    node.answer("samples", node.samples, "exec sleep 600")
    first = watch(node, 60)
    sampled(node)
    second = watch(node, 2)
    assert not is_running(first)
    sampled(node, times=2)
    eventually(lambda: not is_running(second))


def test_a_recorded_id_that_now_belongs_to_another_process_is_left_alone(node):
    with subprocess.Popen(["sleep", "60"]) as other:
        (node.workdir / "gpu-samples.pid").write_text(f"{other.pid}\n")
        node.after()
        survived = other.poll() is None
        other.kill()
    assert survived


@pytest.mark.parametrize(
    ("mask", "times", "expected"),
    [
        (0x48, 1, ["throttle:replace"]),
        (0x88, 1, ["throttle:replace"]),
        (0x8, 3, ["throttle:replace"]),
        (0x8, 1, ["throttle:warning"]),
        (0x20, 6, ["throttle:warning"]),
        (0x2, 6, ["throttle:warning"]),
        (0x0, 6, []),
    ],
)
def test_throttling_is_judged_by_its_reason(node, before, mask, times, expected):
    row = f"3, {node.busy_row}"
    node.samples = node.samples.replace(row, f"{row[:-16]}{mask:016x}", times)
    assert brief(node.load_findings(before)) == expected


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("3, 100, 5, 16", "3, 100, 3, 16", ["pcie-link:replace"]),
        ("3, 100, 5, 16", "3, 100, 5, 8", ["pcie-link:replace"]),
        ("100, 5, 16", "100, 4, 16", ["pcie-link:warning"]),
        ("3, 100, 5, 16", "3, 100, [N/A], [N/A]", [UNPROVEN]),
        ("3, 100,", "3, 0,", [UNPROVEN]),
        ("0x0000000000000004", "[N/A]", [UNPROVEN]),
        ("0x0000000000000004", "0x00000000", [UNPROVEN]),
    ],
)
def test_samples_that_show_a_slow_link_or_nothing(node, before, old, new, expected):
    node.samples = node.samples.replace(old, new)
    assert brief(node.load_findings(before)) == expected


def test_a_few_slowdown_flags_in_a_long_soak_do_not_condemn_the_node(node, before):
    row = f"3, {node.busy_row}"
    node.samples = (node.samples * 100).replace(row, f"{row[:-1]}8", 5)
    assert brief(node.load_findings(before)) == ["throttle:warning"]


def test_no_samples_or_no_answer_is_unproven(node, before):
    node.samples = ""
    assert brief(node.load_findings(before)) == [UNPROVEN]
    assert UNPROVEN in brief(judge_load({"a": before}, {"a": ""}, node.hardware, []))


@pytest.mark.parametrize(
    ("counters", "expected"),
    [
        ({"tx_bytes": 900}, ["efa-idle:replace"]),
        ({"rx_bytes": 5}, ["efa-idle:replace"]),
        ({"tx_bytes": 2**36}, ["efa-uneven:warning"]),
        ({"tx_bytes": 0}, [UNPROVEN]),
        ({"tx_bytes": "N/A"}, [UNPROVEN]),
        ({"rx_drops": 3}, ["efa-errors:warning"]),
        ({"retrans_timeout_events": 3}, []),
    ],
)
def test_each_devices_counters_are_judged_by_their_growth(node, before, counters, expected):
    node.count("rdmap7s0", **counters)
    findings = node.load_findings(before)
    assert brief(findings) == expected
    assert all("rdmap7s0" in finding.summary + str(finding.evidence) for finding in findings)


def test_idle_devices_blame_nobody_when_all_are_idle_and_matter_only_after_a_split_test(node):
    facts = node.probe()
    assert brief(node.load_findings(facts)) == ["efa-idle:error"]
    assert node.load_findings(facts, crossed=()) == []


def test_an_unused_device_is_a_warning_without_gpudirect(tmp_path):
    node = Node(tmp_path, "g6e.48xlarge")
    facts = node.probe()
    node.carry_traffic()
    node.count("rdmap1s0", tx_bytes=5)
    assert brief(node.load_findings(facts)) == ["efa-idle:warning"]


def test_a_device_that_disappears_fails(node, before):
    node.remove("sys/class/infiniband/rdmap7s0")
    assert brief(node.load_findings(before)) == ["efa-missing:replace"]


def test_only_an_outlier_is_named_for_retransmitting(node):
    node.count("rdmap0s0", tx_pkts=0, retrans_pkts=0)
    facts = dict.fromkeys("abc", node.probe())
    node.count("rdmap0s0", tx_pkts=10_000, retrans_pkts=10)
    usual = node.after()
    node.count("rdmap0s0", retrans_pkts=900)
    odd = node.after()
    [finding] = judge_load(facts, {"a": usual, "b": odd, "c": usual}, node.hardware, [])
    assert (finding.id, finding.nodes) == ("efa-retransmits", ("b",))
    assert judge_load(facts, dict.fromkeys("abc", odd), node.hardware, []) == []


def test_only_new_xids_count_and_one_that_returns_means_replace(node):
    old = "[5.0] NVRM: Xid (PCI:0000:53:00): 74, NVLink error"
    node.answer("kernel", [old])
    facts = node.probe()
    assert node.load_findings(facts, ()) == []
    node.answer("kernel", [old, "[9.0] NVRM: Xid (PCI:0000:64:00): 79, fallen off the bus"])
    assert brief(node.load_findings(facts, ())) == ["gpu-xid:reboot"]
    node.answer("kernel", [old.replace("5.0", "9.0")])
    assert brief(node.load_findings(facts, ())) == ["gpu-xid:replace"]


def test_errors_that_appear_under_load(node, before):
    node.change("ecc", "3, Enabled, 0", "3, Enabled, 1")
    node.change("nvlink-errors", "CRC Errors: 0", "CRC Errors: 12")
    findings = node.load_findings(before)
    assert brief(findings) == ["gpu-ecc:replace", "nvlink-errors-growing:warning"]
    assert findings[1].evidence == ("GPU 0 Link 0: CRC Errors: +12",)
    assert node.load_findings(node.probe(), ()) == []


def test_a_nonfatal_line_hides_no_fatal_one_before_or_during_the_tests(node):
    line = "[{}] NVRM: Xid (PCI:0000:53:00): 145, RLW_SRC_TRACK {} XC0 i0 Link 03".format
    node.answer("kernel", [line(1, "Nonfatal")])
    facts = node.probe()
    node.answer("kernel", [line(1, "Nonfatal"), line(2, "Fatal"), line(3, "Nonfatal")])
    for findings in (node.findings(), node.load_findings(facts, ())):
        assert brief(findings) == ["gpu-xid-minor:warning", "gpu-xid:reboot"]
        assert [f.evidence for f in findings if f.blames] == [(line(2, "Fatal"),)]
    assert node.load_findings(node.probe(), ()) == []


def test_blackwells_counters_that_grow_on_a_healthy_link_are_left_out(node, before):
    grown = ("FEC Errors - 0: 361", "Raw Errors Lane 0: 82", "Link recovery failed events: 1")
    node.change("nvlink-errors", "CRC Errors: 0", "\n\t Link 0: ".join(grown))
    [finding] = node.load_findings(before)
    assert finding.evidence == ("GPU 0 Link 0: Link recovery failed events: +1",)


def test_samples_in_unknown_wording_are_quoted(node, before):
    node.samples = node.samples.replace(", 100,", ", high,")
    [finding] = node.load_findings(before)
    assert finding.unproven
    assert "7, high, 5, 16" in finding.summary
