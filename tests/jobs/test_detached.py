"""What becomes of a detached job whose output or whose session is lost."""

import os
import subprocess

import pytest

from efalaunch.jobs import detached, scripts
from efalaunch.jobs.mpirun import MpirunLauncher
from efalaunch.model.remote import Outcome


class LocalShell:
    """This machine's sh, after some outcomes that are given."""

    def __init__(self, root, first=()):
        self.env, self.first = {**os.environ, "EFALAUNCH_NODE_ROOT": str(root)}, list(first)

    def run(self, node, script, *, timeout):
        if self.first:
            return self.first.pop(0)
        done = subprocess.run(
            ["sh", "-s"], input=script, env=self.env, capture_output=True, text=True, timeout=60
        )
        return Outcome(done.returncode, done.stdout, done.stderr)


def wait_for(root, script, first=()):
    launcher = MpirunLauncher(LocalShell(root, first), {})
    (root / f"tmp/efalaunch-{launcher.workspace.run_id}/jobs").mkdir(parents=True)
    return launcher.script("job", "node", script, 60).wait()


def test_a_job_whose_output_is_gone_is_lost(tmp_path):
    assert wait_for(tmp_path, "echo said; rm output").ending == "lost"


@pytest.mark.parametrize(
    "size", [0, scripts.MAX_JOB_OUTPUT_BYTES, scripts.MAX_JOB_OUTPUT_BYTES + 9]
)
def test_output_is_cut_at_its_limit(tmp_path, size):
    outcome = wait_for(tmp_path, f"head -c {size} /dev/zero; exit 3")
    assert (outcome.exit_code, len(outcome.output)) == (3, min(size, scripts.MAX_JOB_OUTPUT_BYTES))


@pytest.mark.parametrize(("shortest", "ending"), [(-1, "exited"), (60, "lost")])
def test_a_job_outlives_sessions_that_end_unless_they_end_at_once(
    tmp_path, monkeypatch, shortest, ending
):
    monkeypatch.setattr(detached, "_SHORTEST_SESSION", shortest)
    assert wait_for(tmp_path, "true", [Outcome(None, trouble="garbled")] * 2).ending == ending
