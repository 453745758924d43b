"""A job's handle, with the real scripts under this machine's own sh."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from efalaunch.jobs.mpirun import MpirunLauncher
from efalaunch.model.remote import Outcome
from efalaunch.model.toolchain import Toolchain

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="nodes run Linux")

# As dcgmi is started: under a `timeout` of its own, and so in another process group.
LONG = "# a long test\ntimeout 600 sh -c 'echo $$; exec sleep 600'\n"


class LocalShell:
    """One node, whose /proc is this machine's."""

    def __init__(self, root):
        (root / "proc").symlink_to("/proc")
        self.env = {"PATH": os.defpath, "HOME": str(root), "EFALAUNCH_NODE_ROOT": str(root)}
        self.drops = 0

    def run(self, _node, script, *, timeout, sink=None):
        done = subprocess.run(
            "sh", input=script, env=self.env, capture_output=True, text=True, timeout=timeout
        )
        if self.drops:
            self.drops -= 1
            return Outcome(None, trouble="dropped")
        if sink:
            sink(done.stdout.encode())
        return Outcome(done.returncode, done.stdout, done.stderr)


@pytest.fixture
def launcher(tmp_path):
    launcher = MpirunLauncher(LocalShell(tmp_path), {"HF_TOKEN": "for ranks only"})
    launcher.workspace.prepare("a", Toolchain(root=str(tmp_path)), {})
    yield launcher
    launcher.workspace.clear("a")


def started(launcher, id):
    job = launcher.script(id, "a", LONG, 600)
    job.start()
    deadline = time.monotonic() + 60
    while not (pid := job.follow()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert job.follow() == ""
    return job, int(pid)


def is_running(pid):
    try:
        return b"sleep" in Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return False


def test_a_script_runs_once_through_a_dropped_connection(launcher, tmp_path):
    script = '# count\necho x >> "$HOME/runs"; echo "out $HF_TOKEN"; echo err >&2; exit 3'
    launcher.workspace.shell.drops = 1
    outcome = launcher.script("count", "a", script, 60).wait()
    assert (outcome.ending, outcome.exit_code) == ("exited", 3)
    assert (outcome.output, outcome.errors) == ("out \n", "err\n")
    assert (tmp_path / "runs").read_text() == "x\n"


def test_kill_ends_one_job_and_clearing_ends_the_rest(launcher):
    (one, first), (_, second) = started(launcher, "one"), started(launcher, "one-2")
    assert one.kill()["a"].ok
    assert (is_running(first), one.wait().ending) == (False, "lost")
    assert launcher.workspace.clear("a") == ""
    assert not is_running(second)


def test_a_script_is_ended_at_its_deadline(launcher):
    assert launcher.script("slow", "a", "# slow\nexec sleep 600", 1).wait().ending == "deadline"


def test_nothing_starts_on_a_node_that_has_been_cleared(launcher, tmp_path):
    launcher.workspace.clear("a")
    assert launcher.script("late", "a", '# late\n: > "$HOME/late"', 9).wait().ending == "lost"
    assert not (tmp_path / "late").exists()
