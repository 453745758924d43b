"""A run folder that is judged again: what it remembers, and whose evidence it takes."""

import json
import re
import shutil

import pytest

from efalaunch.api.report import rejudge
from efalaunch.errors import UsageError
from efalaunch.model.options import JudgeOptions
from tests.acceptance.memory import Cluster
from tests.acceptance.test_campaign import break_gpu


@pytest.fixture(scope="module")
def passed(tmp_path_factory):
    """Two runs that passed, on hosts with different names."""
    folders = []
    for first_host in (0, 7):
        cluster = Cluster(tmp_path_factory.mktemp("passed"), 2, ours=False)
        for machine in cluster:
            machine.host += first_host
        assert cluster.test().verdict == "pass"
        folders.append(cluster.folder)
    return folders


@pytest.fixture
def folder(passed, tmp_path):
    return shutil.copytree(passed[0], tmp_path / "run")


def without_headings(folder):
    """As a release that wrote none left it."""
    for path in [*folder.glob("nodes/*/*"), *folder.glob("tests/*")]:
        path.write_text(path.read_text().partition("\n")[2])
    document = json.loads((folder / "run.json").read_text())
    for key in ("run_id", "stages", "python", "waived", "remedies"):
        del document[key]
    (folder / "run.json").write_text(json.dumps(document))
    return folder


@pytest.mark.parametrize("headings", [True, False])
@pytest.mark.parametrize(
    ("other_run", "source", "target"),
    [
        (False, "nodes/node-0/probe.txt", "nodes/node-1/probe.txt"),
        (False, "nodes/node-0/after.txt", "nodes/node-1/after.txt"),
        (False, "nodes/node-0/all_reduce.nccl.log", "nodes/node-1/all_reduce.nccl.log"),
        (False, "nodes/node-1/all_gather.nccl.log", "nodes/node-1/all_reduce.nccl.log"),
        (False, "tests/all_gather.out", "tests/reduce_scatter.out"),
        (True, "tests/all_reduce.out", "tests/all_reduce.out"),
        (True, "nodes/node-1/probe.txt", "nodes/node-1/probe.txt"),
        (True, "nodes/node-1/pair-1-0.nccl.log", "nodes/node-1/pair-1-0.nccl.log"),
    ],
)
def test_a_file_from_elsewhere_proves_nothing(
    passed, folder, tmp_path, headings, other_run, source, target
):
    other = shutil.copytree(passed[1], tmp_path / "other") if other_run else folder
    if not headings:
        for each in {folder, other}:
            without_headings(each)
    assert rejudge(folder).verdict == "pass"
    shutil.copy(other / source, folder / target)
    result = rejudge(folder)
    assert (result.verdict, result.findings[0].id) == ("inconclusive", "evidence-misplaced")


def test_thresholds_are_remembered_until_others_are_given_or_they_are_reset(folder, tmp_path):
    def floors(gbs):
        (tmp_path / "floors.toml").write_text(f"[floors]\nall_gather = {gbs}\n")
        return JudgeOptions(thresholds=tmp_path / "floors.toml")

    assert rejudge(folder, floors(399)).verdict == "fail"
    (tmp_path / "floors.toml").unlink()
    assert rejudge(folder, support_bundle=True).verdict == "fail"
    assert rejudge(folder, floors(300)).verdict == "pass"
    assert rejudge(folder, floors(399)).verdict == "fail"
    assert rejudge(folder, reset=True).verdict == rejudge(folder).verdict == "pass"


def slow_down(folder):
    path = folder / "tests/all_gather.out"
    path.write_text(re.sub(r"\b340\.00\b", "300.00", path.read_text()))


def test_a_baseline_and_then_its_waiver_are_remembered(folder, passed, tmp_path):
    slow_down(folder)
    baseline = shutil.copytree(passed[1], tmp_path / "baseline")
    assert rejudge(folder, baseline=baseline).verdict == "fail"
    shutil.rmtree(baseline)
    assert rejudge(folder, support_bundle=True).verdict == "fail"
    assert rejudge(folder, JudgeOptions(waive=("baseline-slower",))).verdict == "pass"
    assert [f.id for f in rejudge(folder).findings if f.waived] == ["baseline-slower"]


def test_a_run_keeps_its_own_baseline(make, passed):
    cluster = make(2, ours=False)
    cluster.efficiency = 0.8
    assert set(cluster.test(baseline=passed[0]).ids()) == {"baseline-slower"}
    assert rejudge(cluster.folder, reset=True).verdict == "fail"


def test_a_baseline_that_turns_out_to_be_of_another_type_leaves_the_run_inconclusive(make, passed):
    with_type = make(2, "p4d.24xlarge").test(baseline=passed[0], level="quick")
    assert (with_type.verdict, with_type.ids("warning")[0]) == (
        "inconclusive",
        "baseline-not-compared",
    )


def test_a_waiver_after_the_run_does_not_prove_a_node_that_was_left_out(make):
    cluster = make(3)
    break_gpu(cluster[0])
    cluster.test(level="quick")
    result = rejudge(cluster.folder, JudgeOptions(waive=("gpu-xid",)))
    assert (result.verdict, result.findings[0].id) == ("inconclusive", "not-tested")


def test_a_run_that_was_cut_short_is_incomplete(folder):
    path = folder / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"complete": False}))
    assert rejudge(folder).findings[0].id == "incomplete"


@pytest.mark.parametrize(("text", "said"), [("{", "--reset"), ('{"version": 2}', "newer")])
def test_a_damaged_or_newer_memory_is_refused_and_can_be_reset(folder, text, said):
    (folder / "judging.json").write_text(text)
    with pytest.raises(UsageError, match=said):
        rejudge(folder)
    assert rejudge(folder, reset=True).verdict == "pass"


def test_a_secret_in_env_is_in_no_file(make):
    cluster = make(2)
    cluster[0].edit("log", r"\Z", "ip:1:1 [0] NCCL INFO got s3cr3t-v4lue and HF_TOKEN=hf_abc123\n")
    cluster.test(env=("MY_PASSWORD=s3cr3t-v4lue",), level="quick")
    kept = "".join(path.read_text() for path in cluster.folder.rglob("*") if path.is_file())
    assert "NCCL INFO got" in kept
    assert not re.search("s3cr3t|hf_abc123", kept)
