"""The example workflow is valid, and its shell steps do what they say."""

import json
import subprocess
from pathlib import Path

import pytest
import yaml

from efalaunch.report.document import to_json
from tests.real import fetch
from tests.report import records
from tests.simulator import Simulator

WORKFLOW = Path(__file__).parents[2] / "examples" / "scheduled-acceptance.yml"
STEPS = {s.get("name"): s for s in yaml.safe_load(WORKFLOW.read_text())["jobs"]["accept"]["steps"]}


@pytest.fixture(scope="module")
def sim():
    with Simulator() as simulator:
        yield simulator


def run_step(sim, name, folder, cluster):
    env = {**sim.env, "CLUSTER": cluster, "GITHUB_STEP_SUMMARY": str(folder / "page.md")}
    command = ["bash", "-e", "-c", STEPS[name]["run"]]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_workflow_passes_actionlint():
    argv = [fetch.installed("actionlint"), WORKFLOW]
    lint = subprocess.run(argv, capture_output=True, text=True, timeout=120)
    assert (lint.returncode, lint.stdout) == (0, "")


def test_a_whole_job_publishes_its_results(sim, tmp_path):
    then = records.job("all_reduce_split", ["node-0", "node-1"], 30.0, powers=range(3, 34))
    baseline = records.run(2, endpoint="http://127.0.0.1:5000", tests=(then,))
    (tmp_path / "efa-baseline.json").write_text(json.dumps(to_json(baseline)))

    for step in ("Accept", "Tear down", "Publish the summary"):
        run_step(sim, step, tmp_path, "ci-12345678901-1")

    uploaded = tmp_path / STEPS["Publish junit.xml, the report and the evidence"]["with"]["path"]
    assert (uploaded / "junit.xml").is_file()
    assert "pass" in (tmp_path / "page.md").read_text().lower()
    assert "baseline-bandwidth" in (tmp_path / "page.md").read_text()
    assert sim.ledger()["alive"] == []


def test_a_cancelled_job_removes_its_own_cluster_and_no_other(sim, tmp_path):
    up = ("efalaunch", "up", "--type", "g4dn.8xlarge", "--count", "1", "--no-verify", "--name")
    assert sim.run(*up, "training").returncode == 0
    others = sim.ledger()["alive"]
    assert sim.run(*up, "ci-12345678902-1").returncode == 0

    assert STEPS["Tear down"]["if"].startswith("always()")
    for step in ("Tear down", "Publish the summary"):
        run_step(sim, step, tmp_path, "ci-12345678902-1")

    assert sorted(sim.ledger()["alive"]) == sorted(others) != []
    assert sim.run("efalaunch", "down", "training", "--yes").returncode == 0
