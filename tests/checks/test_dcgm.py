import pytest

from efalaunch.checks.catalog.dcgm import DCGM, dcgm_script, judge_dcgm
from efalaunch.model.hardware import known_hardware
from tests.checks.node import brief

ROWS = """Diagnostic|Result
DCGM Version|4.2.3
software|Pass
|GPU0: Pass
memory|Pass
|GPU0: Pass
|GPU1: Pass
pcie|Pass
|GPU0: Pass
"""


def table(rows):
    cells = (row.split("|") for row in rows.splitlines())
    return ["Successfully ran diagnostic for group."] + [f"| {a:26}| {b:47}|" for a, b in cells]


def diagnose(node, text, status=0, hardware=None):
    node.program("bin/dcgmi", '[ "$*" = "diag -r 2" ] && say dcgm')
    node.answer("dcgm", text, f"exit {status}")
    findings = judge_dcgm({"a": node.run(dcgm_script())}, hardware)
    assert {finding.id for finding in findings} <= {"check-unknown", *DCGM.rules}
    return findings


@pytest.mark.parametrize(
    ("old", "new", "status", "expected"),
    [
        ("", "", 0, []),
        ("", "", 226, ["check-unknown:unproven"]),
        ("GPU1: Pass", "GPU1: Fail", 226, ["dcgm:replace"]),
        ("|GPU1: Pass", "Info: GPU0|Allocated memory\n|GPU1: Fail", 0, ["dcgm:replace"]),
        ("|GPU1: Pass", "Info: GPU0|A note that ends with\n|Fail", 0, []),
        ("software|Pass", "software|Fail", 226, ["dcgm:fix"]),
        ("pcie|Pass", "pcie|Warn", 0, ["dcgm:warning"]),
        ("GPU1: Pass", "GPU1: Skip", 0, ["check-unknown:unproven"]),
        ("GPU1: Pass", "GPU1: Fine", 0, ["check-unknown:unproven"]),
        ("pcie|Pass", "pcie|Fine", 0, ["check-unknown:unproven"]),
        ("memory|", "other|", 0, ["check-unknown:unproven"]),
    ],
)
def test_the_table_is_judged_row_by_row(node, old, new, status, expected):
    assert brief(diagnose(node, table(ROWS.replace(old, new)), status)) == expected


def link(what):
    return (
        f"GPU 0 is running at PCI link {what}, which is below the minimum allowed link generation "
        "of 16 (parameter 'min_pci_width') Check DCGM and system configuration. This error may be "
        "eliminated with an updated configuration."
    )


@pytest.mark.parametrize(
    ("kind", "test", "messages", "expected"),
    [
        ("g6.8xlarge", "pcie", [link("width 8X")] * 2, []),
        ("g6.8xlarge", "pcie", [link("generation 1"), link("width 8X")], []),
        ("g6.8xlarge", "pcie", [link("width 4X")], ["dcgm:replace"]),
        ("g6.8xlarge", "pcie", [link("width 8X"), "Detected 99 PCIe replays"], ["dcgm:replace"]),
        ("g6.8xlarge", "pcie", [link("width 8X") + ", and worse"], ["check-unknown:unproven"]),
        ("p5.48xlarge", "pcie", [link("width 8X")], ["dcgm:replace"]),
        ("p5.48xlarge", "pcie", ["Cannot open library libcuda.so"], ["check-unknown:unproven"]),
        ("p5.48xlarge", "software", ["GPU 0: row remapping failed."], ["dcgm:replace"]),
    ],
)
def test_a_failure_is_judged_by_its_reasons(node, kind, test, messages, expected):
    notes = "".join(
        f"{'' if start else 'Warning: GPU0'}|{text[start : start + 45]}\n"
        for text in messages
        for start in range(0, len(text), 45)
    )
    rows = ROWS.replace(f"{test}|Pass\n|GPU0: Pass\n", f"{test}|Fail\n|GPU0: Fail\n{notes}")
    assert brief(diagnose(node, table(rows), 226, known_hardware(kind))) == expected


def test_no_host_engine_is_unproven(node):
    [finding] = diagnose(node, ["Error: Unable to connect to host engine."], 255)
    assert finding.unproven
    assert "host engine" in finding.summary


def test_dcgm_is_optional(node):
    assert brief(judge_dcgm({"a": node.run(dcgm_script())})) == ["dcgm-missing:warning"]


def test_a_real_failure_on_a_continuation_row(node, sample):
    [finding] = diagnose(node, sample("dcgmi-diag-one-gpu-fails"))
    assert brief([finding]) == ["dcgm:replace"]
    assert finding.evidence[0] == "GPU Memory: Fail - GPU: 0"
    assert "13.3 seconds started at 9.7 seconds into the test for GPU 0" in finding.evidence[1]


def test_a_real_failure_of_the_setup(node, sample):
    [finding] = diagnose(node, sample("dcgmi-diag-persistence-fail"))
    assert brief([finding]) == ["dcgm:fix"]
    assert "currently disabled" in finding.evidence[1]
