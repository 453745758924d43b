"""Programs that hang, flood or lie, and output that was damaged on its way."""

import os
import signal
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from efalaunch.checks.catalog.dcgm import judge_dcgm
from efalaunch.checks.judge import judge_nodes
from efalaunch.checks.load import judge_load
from efalaunch.checks.probe import PROBE_TIMEOUT, READINGS, parse_probe, probe_script
from efalaunch.checks.readings import Answers, Reading, UnknownError, script_for
from efalaunch.model.findings import verdict_of
from efalaunch.util.text import printable
from tests.checks.node import Node, brief


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    node = Node(tmp_path_factory.mktemp("good"), "p4d.24xlarge")
    before = node.run(probe_script())
    node.carry_traffic()
    return before, node.after(), node.hardware


def reading(name, command, seconds=20):
    return Reading(name, name, command, lambda output: list(output.succeeded()), seconds)


def test_the_probe_ends_within_two_minutes():
    assert PROBE_TIMEOUT <= 120


def test_this_machine_does_not_pass():
    done = subprocess.run(
        ["sh"], input=probe_script(), capture_output=True, text=True, check=True, timeout=130
    )
    facts = parse_probe(done.stdout)
    if facts.gpus and facts.efa_devices:
        pytest.skip("this machine has GPUs and EFA")
    assert facts.complete
    assert facts.toolchain.hostname == os.uname().nodename
    assert verdict_of(judge_nodes({"here": facts}, None)) != "pass"


def test_the_probe_writes_nothing(node):
    def files():
        return {path: path.lstat().st_mtime_ns for path in node.root.rglob("*")}

    before = files()
    node.env["TMPDIR"] = str(node.root / "tmp")
    node.probe()
    assert files() == before


def test_a_hanging_nvidia_smi_loses_no_other_answer(node):
    node.program("bin/nvidia-smi", "trap '' TERM; sleep 600")
    node.remove("sys/class/infiniband/rdmap3s0")
    findings = node.findings(limit=5)
    assert set(brief(findings)) == {
        "check-unknown:unproven",
        "check-unknown:warning",
        "efa-missing:replace",
    }
    assert any("nvidia-smi did not finish in time" in finding.summary for finding in findings)


def test_a_program_that_outlives_its_kill_does_not_hold_the_output_open(node):
    # In a session of its own it escapes the kill and keeps its pipe, like one stuck in the kernel.
    stuck = reading("stuck", 'setsid sleep 300 & echo $! >"$R/pid"; wait', seconds=2)
    fine = reading("fine", "echo yes")
    try:
        answers = Answers(node.run(script_for("test", [stuck, fine])), [stuck, fine])
    finally:
        os.kill(int((node.root / "pid").read_text()), signal.SIGKILL)
    assert (answers.complete, answers.get(stuck), answers[fine]) == (True, None, ["yes"])


@pytest.mark.parametrize(
    "command",
    [
        "awk 'BEGIN { for (i = 0; i < 5000; i++) print i }'",
        """awk 'BEGIN { text = "x"; while (length(text) < 60000) text = text text
                        while (1) printf "%s", text }'""",
    ],
)
def test_a_flood_is_unknown_and_stays_on_the_node(node, command):
    flood = reading("flood", command)
    text = node.run(script_for("test", [flood]))
    assert len(text) < 20_000
    with pytest.raises(UnknownError):
        Answers(text, [flood])[flood]


def test_a_program_that_lacks_a_library_is_not_called_missing(node):
    broken = reading("broken", "echo 'x: error while loading shared libraries: libz.so'; exit 127")
    with pytest.raises(UnknownError, match=r"libz\.so"):
        Answers(node.run(script_for("test", [broken])), [broken])[broken]


def test_a_program_cannot_answer_for_another(node, good):
    node.remove("bin/nvidia-smi")
    node.answer("clock", good[0].replace("\n", "\n\r"))
    facts = node.probe()
    assert (facts.complete, facts.gpus) == (True, ())


def test_a_program_that_reads_its_input_does_not_eat_the_script(node):
    node.program("bin/chronyc", "cat; say clock")
    assert node.findings() == []


@pytest.mark.parametrize("program", ["nvidia-smi", "sudo", "df"])
@pytest.mark.parametrize("body", ["exit 0", "exit 1"])
def test_a_program_that_says_nothing_never_passes(node, program, body):
    node.program(f"bin/{program}", body)
    assert verdict_of(node.findings()) == "inconclusive"


def verdicts(before, after, hardware):
    facts = {"a": parse_probe(before)}
    findings = judge_nodes(facts, hardware), judge_load(facts, {"a": after}, hardware, ["a"])
    for finding in (*findings[0], *findings[1]):
        assert all(text == printable(text) for text in (finding.summary, *finding.evidence))
    return tuple(map(verdict_of, findings))


def test_banners_and_crlf_change_nothing(good):
    before, after, hardware = good
    assert verdicts(f"Welcome\n{before}".replace("\n", "\r\n"), after, hardware) == ("pass", "pass")


def test_an_answer_given_twice_does_not_pass(good):
    before, after, hardware = good
    assert "pass" not in verdicts(before * 2, after * 2, hardware)


@given(share=st.floats(0, 0.999))
def test_cut_off_output_neither_passes_nor_fails(good, share):
    before, after, hardware = good
    cut = [text[: int((len(text) - 2) * share)] for text in (before, after)]
    assert verdicts(cut[0], after, hardware)[0] == "inconclusive"
    assert verdicts(before, cut[1], hardware)[1] == "inconclusive"


def test_every_lost_line_is_noticed(good):
    lines = good[0].splitlines()
    for lost in range(len(lines)):
        facts = parse_probe("\n".join(lines[:lost] + lines[lost + 1 :]))
        assert not facts.complete or any(facts.answers.get(r) is None for r in READINGS)


WORDS = st.sampled_from(["", "-1", "9" * 390, "²", "nan", "[N/A]", ",", "=", "/", "\x1b[2J", "0"])


@given(data=st.data())
def test_nonsense_inside_well_formed_readings_crashes_nothing(good, data):
    texts = []
    for text in good[:2]:
        rows = [row.split(" ") for row in text.split("\n")]
        tags = sorted({row[0] for row in rows if row[0].endswith(":")})
        for tag in data.draw(st.sets(st.sampled_from(tags))):
            row = data.draw(st.sampled_from([row for row in rows if row[0] == tag]))
            row[data.draw(st.integers(1, len(row) - 1))] = data.draw(WORDS | st.text(max_size=8))
        texts.append("\n".join(" ".join(row) for row in rows))
    assert len(verdicts(*texts, data.draw(st.sampled_from([good[2], None])))) == 2


@given(lines=st.lists(st.text(max_size=30).map(lambda text: text.replace("\n", "")), max_size=4))
def test_garbage_from_every_program_never_passes(good, lines):
    names = [reading.name for reading in READINGS] + ["samples", "dcgm"]
    body = [f"{name}: {line}" for name in names for line in lines]
    body += [f"{name}= 0 {len(lines)}" for name in names]
    text = "\n".join(["efalaunch-readings 1", *body, "efalaunch-readings end"])
    assert "pass" not in verdicts(text, text, good[2]) + verdicts(text, text, None)
    assert verdict_of(judge_dcgm({"a": text})) != "pass"
