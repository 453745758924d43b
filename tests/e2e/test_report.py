"""A saved run is judged again from its raw output, and no damage to that yields a pass."""

import re
import shutil
import subprocess

import pytest

import efalaunch
from tests.e2e.account import Account


@pytest.fixture(scope="module")
def passed(simulator, tmp_path_factory):
    run = Account(simulator, tmp_path_factory.mktemp("passed")).accept(2)
    assert run.code == 0
    return run.folder


@pytest.fixture
def folder(passed, tmp_path):
    return shutil.copytree(passed, tmp_path / "run")


def report(*arguments):
    argv = ["efalaunch", "report", *map(str, arguments)]
    return subprocess.run(argv, capture_output=True, text=True, timeout=120)


def test_judging_again_gives_the_same_report(folder):
    before = (folder / "report.json").read_text()
    (folder / "report.html").unlink()
    assert report(folder).returncode == 0
    assert (folder / "report.json").read_text() == before
    assert (folder / "report.html").exists()


LOG, TABLE = "nodes/node-1/all_reduce_split.nccl.log", "tests/all_reduce_split.out"
LAST_ROW = r"(?m)^( *4294967296 +\d+ +float +sum +-1).*$"
DAMAGE = {
    "no log": (LOG, None, None, "efa-unproven"),
    "an empty log": (LOG, r"(?s).+", "", "efa-unproven"),
    "one rank without a provider": (LOG, r".*Selected provider.*\n", "", "efa-unproven"),
    "one rank that never got ready": (LOG, r"Init COMPLETE", "Init START", "efa-unproven"),
    "one rank over tcp": (LOG, r"provider is efa", "provider is tcp", "not-efa"),
    "one rank on sockets": (
        LOG,
        r"Using network Libfabric",
        "Using network Socket",
        "socket-fallback",
    ),
    "one rank short of a device": (LOG, r"found 32 nics", "found 31 nics", "efa-missing"),
    "one channel without GPUDirect": (LOG, r"/GDRDMA", "", "gdr-disabled"),
    "no output": (TABLE, None, None, "test-unreadable"),
    "a cut-off table": (TABLE, r"(?s)# Out of bounds.*", "", "test-unreadable"),
    "no largest size": (TABLE, LAST_ROW, "", "test-unreadable"),
    "a missing rank": (TABLE, r".*Rank +9 .*\n", "", "test-unreadable"),
    "unchecked results": (
        TABLE,
        LAST_ROW,
        r"\1 9000 46.00 46.00 N/A 9000 46.00 46.00 N/A",
        "test-unreadable",
    ),
    "more than line rate": (
        TABLE,
        LAST_ROW,
        r"\1 900 460.00 460.00 0 900 460.00 460.00 0",
        "test-unreadable",
    ),
    "wrong values": (TABLE, LAST_ROW, r"\1 9000 46.00 46.00 0 9000 46.00 46.00 3", "wrong-results"),
    "a slow largest size": (
        TABLE,
        LAST_ROW,
        r"\1 9000 31.00 31.00 0 9000 31.00 31.00 0",
        "bandwidth-low",
    ),
    "no probe": ("nodes/node-0/probe.txt", None, None, None),
    "half a probe": ("nodes/node-0/probe.txt", r"(?s)(.{2000}).*", r"\1", None),
    "no second look": ("nodes/node-0/after.txt", None, None, None),
    "no pair log": ("nodes/node-0/pair-2-0.nccl.log", None, None, "efa-unproven"),
    "no pair output": ("tests/pair-1-0.out", None, None, "test-unreadable"),
    "no one-node output": ("tests/node-0-1.out", None, None, "test-unreadable"),
    "a test that is not listed": ("run.json", r'\{"id": "all_gather".*?\}, ', "", "not-tested"),
}


@pytest.mark.parametrize(("name", "pattern", "text", "id"), DAMAGE.values(), ids=DAMAGE)
def test_missing_or_damning_evidence_never_passes(folder, name, pattern, text, id):
    path = folder / name
    if pattern is None:
        path.unlink()
    else:
        changed, count = re.subn(pattern, text, path.read_text(), count=1)
        assert count
        path.write_text(changed)
    result = efalaunch.rejudge(folder)
    assert result.verdict != "pass"
    assert id is None or id in [finding.id for finding in result.findings]


def test_an_old_nccl_tests_that_ignores_the_split_proves_nothing(folder):
    path = folder / TABLE
    path.write_text(re.sub(r"Group +\d+ ", "", path.read_text()))
    result = efalaunch.rejudge(folder)
    assert (result.verdict, "split mask" in result.findings[0].summary) == ("inconclusive", True)


def test_the_oldest_plugins_lines_are_proof_without_a_count_of_devices(folder):
    for path in folder.glob("nodes/*/*.nccl.log"):
        text = re.sub(
            r"Initializing aws-ofi-nccl \S+", "Using aws-ofi-nccl 1.4.0aws", path.read_text()
        )
        text = re.sub(r"Selected provider is efa.*", "Selected Provider is efa", text)
        path.write_text(text.replace("Using network Libfabric", "Using network AWS Libfabric"))
    assert efalaunch.rejudge(folder).verdict == "pass"


def test_strict_makes_a_warning_fail(folder):
    path = folder / TABLE
    path.write_text(re.sub(LAST_ROW, r"\1 9000 37.00 37.00 0 9000 37.00 37.00 0", path.read_text()))
    assert efalaunch.rejudge(folder).verdict == "pass"
    assert efalaunch.rejudge(folder, efalaunch.JudgeOptions(strict=True)).verdict == "fail"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_new_thresholds_change_the_verdict_and_lose_nothing(folder, tmp_path, encoding):
    floors = tmp_path / "floors.toml"
    floors.write_bytes("\r\n[Floors]\r\nAll-Gather = 399\r\n".encode(encoding))
    judged = efalaunch.rejudge(folder, efalaunch.JudgeOptions(thresholds=floors))
    assert (judged.verdict, [finding.id for finding in judged.findings]) == (
        "fail",
        ["bandwidth-low"],
    )
    assert "--level standard" not in judged.findings[0].remedy, "the run was at that level"
    assert efalaunch.rejudge(folder, support_bundle=True).verdict == "fail"
    assert efalaunch.rejudge(folder, reset=True).verdict == "pass"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[floors]\nall_redcue = 1", "Did you mean all_reduce"),
        ("pair = 40", r"\[floors\]"),
        ("[fractions]\npair = 80", "from 0 to 1"),
        ("[floors]\npair = nan", "GB/s"),
        ("[floors]\npair = ", "not valid TOML"),
        ("version = 2", "Upgrade"),
    ],
)
def test_a_bad_thresholds_file_is_refused(folder, tmp_path, text, said):
    (tmp_path / "floors.toml").write_text(text)
    with pytest.raises(efalaunch.UsageError, match=said):
        efalaunch.rejudge(folder, efalaunch.JudgeOptions(thresholds=tmp_path / "floors.toml"))


@pytest.mark.parametrize(
    ("text", "said"),
    [("{", "not valid JSON"), ("[]", "damaged"), ('{"version": 2}', "newer release")],
)
def test_a_damaged_or_newer_run_is_refused(folder, text, said):
    (folder / "run.json").write_text(text)
    with pytest.raises(efalaunch.UsageError, match=said):
        efalaunch.rejudge(folder)
