"""`ssh`, `exec`, `hostfile` and `allow` on the default route."""

import fcntl
import json
import os
import select
import signal
import struct
import sys
import termios
from pathlib import Path

import pytest

from tests.cluster.living import eventually, living
from tests.simulator import Simulator
from tests.sshd import make_key


@pytest.fixture(scope="module")
def sim():
    with Simulator() as simulator:
        yield simulator


@pytest.fixture(scope="module")
def cluster(sim):
    make_key(sim.folder / "friend")
    with living(sim, "train", 3, "--authorize-key", "friend.pub") as running:
        yield running


def test_exec_labels_lines_and_makes_them_printable(cluster):
    line = r"printf 'a\033[2Jb\nno end'; echo oops >&2"
    done = cluster.sim.run("efalaunch", "exec", "--node", "0,node-2", "--", line)
    assert done.returncode == 0
    assert sorted(done.stdout.splitlines()) == [
        f"node-{number}: {text}" for number in (0, 2) for text in ("ab", "no end")
    ]
    assert sorted(done.stderr.splitlines()) == ["node-0: oops", "node-2: oops"]


def test_exec_passes_arguments_unchanged(cluster):
    words = ["train", "--json", "--", "$HOME", "a  b", "';'"]
    document = cluster.json("exec", "--node", "1-2", "--", "printf", "%s|", *words)
    assert [node["stdout"] for node in document["nodes"]] == ["|".join(words) + "|"] * 2


def test_exec_fails_if_one_node_does_and_has_a_logins_path(cluster):
    address = cluster.instances()[1]["PrivateIpAddress"]
    line = f'fi_info --version && case "$SSH_CONNECTION" in *" {address} 22") exit 9; esac'
    document = cluster.json("exec", "--", line, code=1)
    assert [node["exit_code"] for node in document["nodes"]] == [0, 9, 0]
    assert document["failed"] == ["node-1"]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["exec", "train", "uptime"], "Put `--` before"),
        (["exec", "train", "--"], "no command"),
        (["exec", "--node", "7", "--", "true"], "no node '7'"),
        (["ssh", "--node", "0-1"], "one node"),
        (["ssh", "--connect", "ssm", "--jump", "edge"], "cannot be combined"),
        (["allow", "--ssh-cidr", "::1"], "not an IPv4"),
        (["ttl", "90"], "not a duration"),
        (["ttl", "+1h"], "no deadline to extend"),
    ],
)
def test_mistakes(cluster, words, complaint):
    done = cluster.sim.run("efalaunch", *words)
    assert (done.returncode, done.stdout) == (2, "")
    assert complaint in done.stderr


def test_ssh_carries_input_and_the_exit_code(cluster):
    done = cluster.run("ssh", "--node", "2", "--", "tr a-z A-Z; exit 5", input="hello")
    assert (done.returncode, done.stdout, done.stderr) == (5, "HELLO", "")


def test_ssh_on_a_terminal_is_raw_follows_its_size_and_restores_it(cluster):
    ours, theirs = os.openpty()
    seen = bytearray()

    def resize(lines, columns):
        fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))

    def shows(size):
        os.write(ours, b"stty size\n")
        while select.select([ours], [], [], 0.2)[0]:
            seen.extend(os.read(ours, 1 << 16))
        return size in seen

    resize(31, 101)
    before = termios.tcgetattr(theirs)
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    with cluster.sim.start("efalaunch", "ssh", **streams) as process:
        try:
            eventually(lambda: shows(b"31 101"))
            assert not termios.tcgetattr(theirs)[3] & (termios.ICANON | termios.ISIG)
            resize(40, 132)
            process.send_signal(signal.SIGWINCH)
            eventually(lambda: shows(b"40 132"))
            os.write(ours, b"exit 6\n")
            assert process.wait(60) == 6
        finally:
            process.kill()
    assert termios.tcgetattr(theirs) == before
    os.close(ours)
    os.close(theirs)


def test_hostfile(cluster):
    addresses = sorted(instance["PrivateIpAddress"] for instance in cluster.instances())
    lines = cluster.run("hostfile").stdout.splitlines()
    assert sorted(lines) == [f"{address} slots=1" for address in addresses]
    document = cluster.json("hostfile", "--format", "Slurm", "--slots", "2")
    assert document["hostfile"].count("ip-") == 6


PYTHON = """
import json, efalaunch as e
results = {
    "ls": e.ls(), "status": e.status("train"), "exec": e.exec("train", ["echo", "a b"], node=1),
    "hostfile": e.hostfile(format="plain"), "ttl": e.ttl("train"), "ami": e.ami("pytorch"),
    "types": e.types("g4dn.8"), "infra": e.infra_status(),
}
print(json.dumps({name: result.to_json() for name, result in results.items()}))
for call in (lambda: e.ttl(None, "5s", owner="ann"), lambda: e.exec(None, "true", owner="ann"),
             lambda: e.allow(owner="ann"), lambda: e.open_shell(None, "true", owner="ann")):
    try:
        call()
    except e.UsageError as error:
        print(error.message)
"""


def test_the_python_functions_and_that_none_changes_another_owners_cluster_unnamed(cluster):
    done = cluster.sim.run(sys.executable, "-c", PYTHON)
    assert done.returncode == 0, done.stderr
    first, *refusals = done.stdout.splitlines()
    got = json.loads(first)
    assert [row["name"] for row in got["ls"]["clusters"]] == ["train"]
    assert got["hostfile"]["hostfile"].split() == [n["address"] for n in got["hostfile"]["nodes"]]
    assert [node["instance_id"] for node in got["status"]["nodes"]] == cluster.ids()
    assert [(n["name"], n["stdout"]) for n in got["exec"]["nodes"]] == [("node-1", "a b\n")]
    assert (got["ttl"]["deadline"], got["infra"]["deployed"]) == (None, True)
    assert ("PyTorch" in got["ami"]["name"], got["types"]["types"][0]["gpus"]) == (True, 1)
    assert [line[:25] for line in refusals] == ["You, ann, have no cluster"] * 4


def test_another_machine_needs_an_authorized_key(cluster, tmp_path):
    elsewhere = {"EFALAUNCH_STATE_DIR": tmp_path, "HOME": tmp_path}
    done = cluster.run("exec", "--", "true", env=elsewhere)
    assert done.returncode == 2
    assert "--authorize-key" in done.stderr
    assert cluster.outputs("echo in", "--ssh-key", "friend", env=elsewhere) == ["in"] * 3


def test_host_keys_are_fetched_once_and_then_enforced(cluster):
    cluster.outputs("true")
    fetched = cluster.sim.ledger()["api_calls"]["GetConsoleOutput"]
    state = Path(cluster.sim.env["EFALAUNCH_STATE_DIR"])
    first, _, last = (next(state.rglob(f"host-keys-{each}.json")) for each in cluster.ids())
    true_pins = last.read_bytes()
    last.write_bytes(first.read_bytes())
    try:
        document = cluster.json("exec", "--trust-on-first-use", "--", "true", code=1)
    finally:
        last.write_bytes(true_pins)
    assert [node["trouble"] for node in document["nodes"]] == [None, None, "refused"]
    assert cluster.sim.ledger()["api_calls"]["GetConsoleOutput"] == fetched


def test_a_caller_who_is_shut_out_is_told_to_allow_and_the_address_stays(sim, cluster):
    with living(sim, "moved", 2, "--ssh-cidr", "203.0.113.7") as moved:
        done = moved.run("ssh", "--connect-timeout", "3s", "--", "true")
        assert done.returncode == 4
        assert "efalaunch allow moved" in done.stderr
        assert moved.holders() == [0]
        assert sim.env["EFALAUNCH_ADDRESS_URL"].startswith("http://127.0.0.1:")
        looked_up = moved.json("allow", env={"EFALAUNCH_SSH_CIDR": None})
        assert (looked_up["cidr"], looked_up["added"]) == ("127.0.0.1/32", True)
        assert not moved.json("allow")["added"]
        assert moved.outputs("echo in") == ["in"] * 2
