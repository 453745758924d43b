"""Ranks without MPI, with the real scripts under this machine's own sh."""

import ast
import sys
import time
from importlib.resources import files
from pathlib import Path

import pytest

from efalaunch.jobs.direct import DirectJob, Wrapper
from efalaunch.jobs.job import Job, Launch
from efalaunch.jobs.mpirun import MpirunLauncher
from efalaunch.model.toolchain import Toolchain
from tests.jobs.local import LocalShell

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="nodes run Linux")

AWKWARD = "it's $HOME `id`\n"
RANK = """\
import os, sys, time
names = "RANK LOCAL_RANK WORLD_SIZE MASTER_ADDR OWN USERS".split()
os.write(1, (repr([os.environ[name] for name in names]) + "\\n").encode())
open(f"{sys.argv[2]}/{os.getpid()}.pid", "w").close()
if sys.argv[1] == "fail" and os.environ["RANK"] == "3":
    while sum(name.endswith(".pid") for name in os.listdir(sys.argv[2])) < 4:
        time.sleep(0.05)
    sys.exit("rank 3 gave up")
time.sleep(0 if sys.argv[1] == "pass" else 600)
"""


@pytest.fixture
def job(tmp_path):
    launcher = MpirunLauncher(LocalShell(tmp_path), {"USERS": AWKWARD})
    tools = {n: Toolchain(root=str(tmp_path / n), address=f"{n}.invalid") for n in "ab"}
    members = {node: launcher.workspace.prepare(node, each, {}) for node, each in tools.items()}

    def make(mood, timeout=600, undo=': > "$HOME/undone"', **variables):
        argv = ("-S", "rank.py", mood, str(tmp_path))
        launches = {n: Launch(argv, variables or {"OWN": n}) for n in "ab"}
        wrapper = Wrapper((sys.executable, "-S"), undo)
        job = Job("job", launches, members, 2, timeout)
        return DirectJob(launcher, job, {"rank.py": RANK}, lambda *_: wrapper)

    yield make
    for node in "ab":
        launcher.workspace.clear(node)


def living(folder):
    commands = (Path(f"/proc/{path.stem}/cmdline") for path in folder.glob("*.pid"))
    return [path for path in commands if path.exists() and b"rank.py" in path.read_bytes()]


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("name", ["jobs/ranks.py.txt", "nccl/torch_perf.py.txt"])
def test_the_programs_are_python_3_8(name):
    ast.parse(files("efalaunch").joinpath(name).read_text(), feature_version=(3, 8))


def test_every_rank_knows_its_place(job):
    outcome = job("pass").wait()
    assert (outcome.ending, outcome.exit_code) == ("exited", 0)
    assert sorted(map(ast.literal_eval, outcome.output.splitlines())) == [
        [str(rank), str(rank % 2), "4", "a.invalid", "ab"[rank // 2], AWKWARD] for rank in range(4)
    ]
    assert "$HOME" not in outcome.command


@pytest.mark.parametrize(
    ("start_up", "variables", "own"),
    [
        ("printf banner; export OWN=ofi USERS=lost RANK=9", {}, "ofi"),
        ("export OWN=ofi", {"OWN": "given"}, "given"),
        ("exit 0", {"OWN": "given"}, "given"),
    ],
)
def test_ranks_get_what_an_image_s_bash_would_give_them(job, tmp_path, start_up, variables, own):
    (tmp_path / "shinit").write_text(start_up)
    outcome = job("pass", BASH_ENV=str(tmp_path / "shinit"), **variables).wait()
    rows = sorted(ast.literal_eval(row) for row in outcome.output.splitlines() if row[0] == "[")
    assert [(row[0], *row[4:]) for row in rows] == [(str(n), own, AWKWARD) for n in range(4)]


def test_one_rank_s_failure_ends_those_of_every_node(job, tmp_path):
    outcome = job("fail").wait()
    assert (outcome.ending, outcome.exit_code) == ("exited", 1)
    assert outcome.output.count("a.invalid") == 4
    assert outcome.output.endswith("rank 3 gave up\n")
    until(lambda: not living(tmp_path))


def test_ranks_end_at_the_deadline(job, tmp_path):
    assert job("hang", timeout=1).wait().ending == "deadline"
    until(lambda: not living(tmp_path))


def test_killing_and_clearing_both_undo_the_wrapper(job, tmp_path):
    handle = job("hang", undo='echo x >> "$HOME/undone"; echo it stays >&2; exit 1')
    handle.start()
    until(lambda: len(living(tmp_path)) == 4)
    assert handle.kill()["b"].reason == "it stays"
    assert not living(tmp_path)
    assert handle.workspace.clear("b") == "it stays"
    assert (tmp_path / "b/undone").read_text() == "x\nx\n"
