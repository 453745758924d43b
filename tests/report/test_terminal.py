import io
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len
from rich.console import Console

from efalaunch.model.findings import Finding
from efalaunch.report.baseline import compare
from efalaunch.report.terminal import ending
from efalaunch.report.words import node_ranges
from tests.report import records

FOLDER = Path("efalaunch-runs/20260301-093000-train")


def screen(record, folder=FOLDER, width=80):
    console = Console(file=io.StringIO(), width=width, color_system=None)
    console.print(ending(record, folder, width), soft_wrap=True)
    return console.file.getvalue()


def rows(text, width=80):
    return sum(max(1, -(-cell_len(line) // width)) for line in text.splitlines())


def test_a_pass_shows_its_evidence():
    text = screen(records.run(2, endpoint="http://127.0.0.1:5000"))
    lines = text.splitlines()
    assert lines[0].startswith("PASS: 2 of 2 nodes passed")
    assert lines[1].startswith("Not real AWS")
    first_result = next(line for line in lines if "floor " in line)
    assert first_result.split() == ["*", "all_reduce_split", "46.0", "floor", "35.0", "ok"]
    for expected in ("provisional", "provider is efa", "network Libfabric", "GDRDMA", "$15.90"):
        assert expected in text
    assert "was removed" in text


def test_a_bad_node_comes_with_its_cause_its_action_and_the_next_command():
    record = records.run(16, slow=[3, 9])
    text = screen(record)
    assert text.startswith("FAIL: 2 of 16 nodes are bad")
    assert "Not real AWS" not in text
    for finding in record.findings:
        (node,) = (node for node in record.nodes if node.name in finding.nodes)
        assert f"BAD {node.instance_id}: {finding.summary} {finding.remedy}" in " ".join(
            text.split()
        )
    assert text.endswith(f"Next:   {record.next_steps[0]}\n")


def test_every_bad_node_of_512_is_named_on_one_screen():
    slow = range(3, 512, 21)
    text = screen(records.run(512, slow, endpoint="http://127.0.0.1:5000"))
    assert rows(text) <= 23
    assert f"node-[{','.join(map(str, slow))}]" in "".join(text.split())
    assert "Replace it" in text


def test_an_unfinished_run_is_no_pass_and_says_that_it_is_billing():
    text = screen(records.unfinished())
    assert text.startswith("INCONCLUSIVE: The run did not finish")
    assert "still running and billing at $220.16 an hour" in text


def test_a_shared_cause_blames_no_node():
    names = tuple(f"node-{index}" for index in range(8))
    shared = Finding("socket-fallback", "error", "NCCL used TCP.", "Mend the path.", names)
    text = screen(records.run(8, findings=[shared]))
    assert "no single node is to blame" in text
    assert "ERROR node-[0-7]: NCCL used TCP.\n  Mend the path." in text


def test_a_replaced_node_is_explained():
    assert "20% slower than its peers with every partner.\n  Replaced by node-6." in screen(
        records.replaced()
    )


def test_what_changed_since_the_baseline_is_shown():
    record = records.run(context={"image_id": "ami-0bbb"})
    text = screen(replace(record, findings=tuple(compare(record, records.run()))))
    assert "ami-0aaa -> ami-0bbb" in text
    assert "within the 5% noise margin" in " ".join(text.split())


def test_a_long_path_stays_on_one_line():
    folder = Path("/a folder/[red]" + "long/" * 30)
    assert f"Report: {folder}/report.html\n" in screen(records.run(), folder)


def test_untrusted_text_is_neither_markup_nor_control_codes():
    text = screen(records.awkward("[red]x[/b]\x1b[2J\x07\r\u202e\ud800"))
    assert "[red]x[/b]" in text
    assert text.replace("\n", "").isprintable()


FINDINGS = st.builds(
    Finding,
    id=st.text("abc", max_size=2),
    severity=st.sampled_from(["error", "warning", "info"]),
    summary=st.sampled_from(["", "Short.", "word " * 90, "\u65e5" * 200, records.AWKWARD]),
    remedy=st.sampled_from(["", "Replace it.", "x" * 300]),
    nodes=st.sets(st.integers(0, 39).map("node-{}".format)).map(sorted).map(tuple),
    blames=st.booleans(),
    unproven=st.booleans(),
)
BASE = records.run(40, slow=range(0, 40, 3), endpoint="http://x", cluster_state="running")


@given(st.lists(FINDINGS, max_size=30), st.integers(0, 4), st.sampled_from([80, 100, 200]))
def test_it_fits_one_screen_whatever_was_found(findings, steps, width):
    record = replace(BASE, findings=tuple(findings), next_steps=("efalaunch x" * 9,) * steps)
    assert rows(screen(record, width=width), width) <= 23


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("node-10 node-2", "node-2, node-10"),
        ("node-0 node-1 node-2 node-9 node-10 node-12", "node-[0-2,9-10,12]"),
        ("gpu-08 gpu-09 gpu-10 head login-1", "gpu-[08-10], head, login-1"),
    ],
)
def test_many_names_read_as_ranges(names, expected):
    assert node_ranges(names.split()) == expected


@pytest.mark.parametrize("count", [5, 9])
def test_nodes_with_different_faults_each_keep_their_cause_and_action(count):
    findings = [
        replace(records.slow_finding(n), id=f"fault-{n}", summary=f"node-{n} has fault {n}.")
        for n in range(count)
    ]
    text = screen(replace(records.run(16, slow=range(count)), findings=tuple(findings)))
    assert rows(text) <= 23
    assert all(finding.summary in text for finding in findings)
    assert text.lower().count("replace") == count


def test_bandwidth_rows_that_are_left_out_are_counted():
    text = screen(records.run(16, slow=[1, 3, 5, 7]))
    shown = sum("floor " in line or "no floor" in line for line in text.splitlines())
    assert f"And {8 - shown} more tests, all ok: see report.html." in text


@pytest.mark.parametrize("count", range(1, 9))
def test_no_word_or_command_of_a_remedy_is_broken(count):
    command = "`efalaunch verify training-cluster --level standard --region us-east-2 --profile ml`"
    remedy = f"Reinstall the driver everywhere. Afterwards run {command} and compare. " * 2
    findings = [
        Finding(id=f"f{n}", severity="error", summary="No.", remedy=remedy) for n in range(count)
    ]
    text = screen(records.run(findings=findings))
    assert text.count("`") == 2 * text.count(command)
    assert (command in text) or count > 1
    allowed = {*remedy.split(), "...", "(More", "in", "report.html.)", "ERROR", "No."}
    assert set(text.split("\n\n")[1].split()) <= allowed


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"status": "failed", "transport": "socket", "floor": 25.0}, "failed: ran over TCP"),
        ({"status": "failed", "floor": 25.0}, "failed: see gpudirect-off"),
        ({"status": "slow", "floor": 25.0, "scope": "pair"}, "slow: behind its peers"),
        ({"status": "slow", "floor": 35.0}, "slow: under the floor"),
    ],
)
def test_a_figure_that_is_not_ok_says_why(changes, expected):
    cause = Finding(id="gpudirect-off", severity="error", summary="No.", nodes=("node-1",))
    test = records.job("all_reduce", ["node-0", "node-1"], 31.8, **changes)
    assert expected in screen(records.run(2, findings=[cause], tests=(test,)))
