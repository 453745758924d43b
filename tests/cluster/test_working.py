"""`exec`, `cp` and `allow` as people use them on a running cluster."""

import os
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from tests.cluster.living import eventually, living
from tests.simulator import Simulator
from tests.sshd import make_key

TRACES = 'cat .ssh/authorized_keys; find . "$TMPDIR" -name "*efalaunch-*" ! -name efalaunch-logs'


@pytest.fixture(scope="module")
def cluster():
    with Simulator() as simulator, living(simulator, "train", 3) as running:
        yield running


def test_exec_gives_torchrun_its_defaults_and_every_node_all_the_input(cluster):
    line = "echo $PET_NNODES $PET_NODE_RANK $PET_MASTER_ADDR $PET_NPROC_PER_NODE $(wc -c)"
    master = cluster.instances()[1]["PrivateIpAddress"]
    got = cluster.outputs(line, "--node", "1-2", "--stdin", input="é\n" * 10**6)
    assert got == [f"2 {rank} {master} 1 3000000" for rank in (0, 1)]


def test_exec_warns_of_unread_input_streams_errors_and_ends_its_command_on_ctrl_c(cluster):
    line = "echo waiting >&2; exec sleep 600"
    with cluster.sim.start(
        "efalaunch", "exec", "--node", "1", "--", line, stdin=subprocess.PIPE
    ) as process:
        print("hi", file=process.stdin, flush=True)
        try:
            assert "Pass --stdin" in process.stderr.readline()
            assert process.stderr.readline() == "node-1: waiting\n"
        finally:
            process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert cluster.outputs("pgrep -x sleep; echo $?", "--node", "1") == ["1"]


def test_a_detached_command_keeps_its_input_and_can_be_stopped_as_told(cluster):
    line = "cat; echo $PET_NODE_RANK >&2; sleep 600"
    access = ["--ssh-user=ubuntu", "--trust-on-first-use", "--connect-timeout=1m"]
    flags = ["--node", "1-2", "--detach", "--stdin", *access]
    done = cluster.run("exec", *flags, "--", line, input="rank ")
    assert done.returncode == 0, done.stderr
    logs = [Path(line.partition(", log ")[2]) for line in sorted(done.stdout.splitlines())]
    eventually(lambda: [log.read_text() for log in logs] == ["rank 0\n", "rank 1\n"])
    stop = done.stderr.partition("Stop it:")[2]
    assert set(access[:2]) <= set(stop.split())
    assert cluster.sim.run(*shlex.split(stop)).returncode == 0
    exits = [log.with_suffix(".exit") for log in logs]
    eventually(lambda: all(map(os.path.exists, exits)))
    assert [path.read_text() for path in exits] == ["143\n"] * 2


def test_cp_sends_once_and_a_node_that_fails_loses_no_others_copy(cluster):
    folder = cluster.sim.folder
    (folder / "src").mkdir()
    (folder / "src/it's $big").write_bytes(data := os.urandom(1 << 20))
    before = cluster.outputs(f"[ $PET_NODE_RANK != 0 ] || touch into; {TRACES}")
    sent = cluster.json("cp", "src", ":into/", code=1)
    assert (sent["failed"], sent["transferred_bytes"] >> 16) == (["node-0"], 16)
    assert cluster.outputs(TRACES) == before

    got = cluster.json("cp", ":into/s*", "back", code=1)
    assert got["nodes"][0]["error"] == "into/s* does not exist."
    assert sorted(path.name for path in (folder / "back").iterdir()) == ["node-1", "node-2"]
    assert (folder / "back/node-2/src/it's $big").read_bytes() == data


def test_cp_does_not_take_a_missing_file_for_a_cluster(cluster):
    done = cluster.sim.run("efalaunch", "cp", "missing.txt", "other", ":")
    assert (done.returncode, "missing.txt: No such file" in done.stderr) == (2, True), done.stderr


def test_ssh_config_names_a_key_under_the_home_folder_by_its_whole_path(cluster):
    make_key(key := cluster.sim.folder / "own-key")
    words = ["env", f"HOME={key.parent}", "efalaunch", "ssh-config", "--ssh-key", "~/own-key"]
    cluster.outputs("true")  # The nodes' host keys are now known, so it need not log in.
    assert f'IdentityFile "{key}"' in cluster.sim.run(*words).stdout


def test_allow_admits_a_person_later_and_only_when_that_is_typed(cluster, tmp_path):
    make_key(tmp_path / "alice")
    key = tmp_path / "alice.pub"
    assert cluster.json("allow", env={"EFALAUNCH_AUTHORIZE_KEY": key})["keys"] == []
    first, again = (cluster.json("allow", "--authorize-key", key) for _ in range(2))
    assert (len(first["nodes"]), first["keys_added"], again["keys_added"]) == (3, True, False)
    elsewhere = {"EFALAUNCH_STATE_DIR": tmp_path, "HOME": tmp_path}
    assert cluster.outputs("echo in", "--ssh-key", tmp_path / "alice", env=elsewhere) == ["in"] * 3
