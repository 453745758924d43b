"""Copies and input over real OpenSSH, between real tars, from node to node."""

import os
import shutil
import signal
import stat
from contextlib import closing
from itertools import repeat

import pytest

from efalaunch import Progress, UsageError
from efalaunch.cluster.connect.people import admit_keys
from efalaunch.cluster.transfer.fetching import Fetch
from efalaunch.cluster.transfer.packing import pack
from efalaunch.cluster.transfer.paths import read_request
from efalaunch.cluster.transfer.sending import Send
from efalaunch.ssh.hosts import open_hosts
from tests.sshd import Sshds, make_key

ODD = ["-rf", "a b", "it's", '"$(id)"', "new\nline", "tab\\t", "*", "[x]", "é", "\udcff", "n" * 255]


class Nodes(Progress):
    def __init__(self, sshds, count):
        self.sshds, self.warnings, self.on_phase = sshds, [], {}
        for number in range(count):
            sshds.start(env={"EFALAUNCH_NODE_ROOT": sshds.folder / f"root-{number}"})
        self.homes = [server.home for server in sshds.servers]
        self.names = [node.name for node in sshds.nodes]
        self.fleet = open_hosts(sshds.nodes, sshds.access())

    def close(self):
        self.fleet.close()

    def warn(self, text):
        self.warnings.append(text)

    def phase(self, name, total=None):
        self.on_phase.pop(name, lambda: None)()

    def send(self, *words, host_key=None):
        request = read_request(list(map(str, words[:-1])), words[-1])
        key = host_key or self.sshds.host_key
        send = Send(
            self.fleet, self.sshds.nodes, lambda _: key, request, pack(request.sources), self, 60
        )
        return [receipt.error for receipt in send.run().values()], send.transferred

    def fetch(self, *words):
        fetch = Fetch(read_request(words[:-1], str(words[-1])), self, 60, apart=False)
        return fetch.run(self.fleet, self.names[:1])[self.names[0]].error


@pytest.fixture
def nodes(tmp_path):
    with Sshds(tmp_path / "nodes") as sshds, closing(Nodes(sshds, 3)) as made:
        yield made


@pytest.fixture
def big(tmp_path):
    (tmp_path / "big").write_bytes(os.urandom(1 << 20))
    return tmp_path / "big"


def contents(folder):
    def of(path):
        status = path.lstat()
        if path.is_symlink():
            return path.readlink()
        return path.is_dir() or (path.read_bytes(), stat.S_IMODE(status.st_mode), status[8])

    return {path.relative_to(folder): of(path) for path in folder.rglob("*")}


def test_odd_names_go_there_and_back_and_cross_our_link_once(nodes, tmp_path, big):
    tree = tmp_path / "tree"
    (tree / "empty").mkdir(parents=True)
    for name in ODD:
        (tree / name).write_bytes(os.fsencode(name))
    (tree / "-rf").chmod(0o700)
    (tree / "link").symlink_to("a b")
    big.rename(tree / "big")
    errors, sent = nodes.send(tree, ":my $copy")
    assert (errors, sent >> 16, nodes.warnings) == ([None] * 3, 16, [])
    for home in nodes.homes:
        assert contents(home / "my $copy") == contents(tree)
        assert sorted(path.name for path in home.iterdir()) == ["my $copy", "tmp"]

    (nodes.homes[0] / "latest").symlink_to("my $copy")
    for number, source in enumerate((":latest", ":~/my $copy/", ":latest/.", ":latest/empty/..")):
        assert nodes.fetch(source, tmp_path / f"back-{number}") is None
        assert contents(tmp_path / f"back-{number}") == contents(tree)
    assert nodes.fetch(*(f":latest/{name}" for name in ODD), tmp_path / "each") is None
    assert sorted(path.name for path in (tmp_path / "each").iterdir()) == sorted(ODD)
    assert nodes.fetch(":latest/link", tmp_path / "renamed") is None
    assert (tmp_path / "renamed").read_text() == "a b"
    assert nodes.fetch(":nothing", ":latest/é", tmp_path / "some") == "nothing does not exist."
    assert [path.name for path in (tmp_path / "some").iterdir()] == ["é"]


def test_nodes_that_share_a_file_system_get_one_copy(nodes, tmp_path, big):
    (tmp_path / "fsx").mkdir()
    for home in nodes.homes:
        (home / "shared").symlink_to(tmp_path / "fsx")
    assert nodes.send(big, ":shared")[0] == [None] * 3
    assert [path.name for path in (tmp_path / "fsx").iterdir()] == ["big"]
    assert [server.logins() for server in nodes.sshds.servers] == [1, 1, 1]


def test_nothing_is_sent_to_nodes_that_lack_the_room(nodes, big):
    os.truncate(big, shutil.disk_usage(big).free)
    nodes.on_phase["Connecting"] = big.unlink  # Whatever goes wrong, this fills no disk.
    errors, sent = nodes.send(big, ":")
    assert (["twice its size" in error for error in errors], sent) == ([True] * 3, 0)
    assert [path.name for path in nodes.homes[0].iterdir()] == ["tmp"]


def test_a_file_that_tar_had_to_fill_up_is_not_kept(nodes, tmp_path):
    # A file in sysfs holds less than its size says, as one does that is being written anew.
    (nodes.homes[0] / "model").symlink_to("/sys/class/net/lo/mtu")
    assert "shrank" in nodes.fetch(":model", tmp_path / "model")
    assert not (tmp_path / "model").exists()


def test_the_first_node_dies_with_the_only_copy(nodes, big):
    nodes.on_phase["Copying between nodes"] = lambda: nodes.sshds.servers[0].signal(signal.SIGKILL)
    errors, sent = nodes.send(big, ":")
    assert ([bool(error) for error in errors], sent >> 20) == ([True, False, False], 2)
    assert [(home / "big").read_bytes() for home in nodes.homes[1:]] == [big.read_bytes()] * 2
    assert "Could not clean up" in nodes.warnings[-1]


def test_nodes_check_each_others_host_keys_and_then_get_their_copies_from_us(nodes, tmp_path, big):
    errors, sent = nodes.send(big, ":", host_key=make_key(tmp_path / "other"))
    assert (errors, sent >> 20) == ([None] * 3, 3)
    assert "Host key verification failed" in nodes.warnings[0]


def test_input_that_is_not_read_is_not_run_and_a_failed_source_passes_through(nodes):
    name, home = nodes.names[0], nodes.homes[0]
    outcome = nodes.fleet.run(name, "head -c 5", timeout=60, source=repeat(b'touch "$HOME/ran"\n'))
    assert (outcome.exit_code, outcome.stdout, (home / "ran").exists()) == (0, "touch", False)

    def failing():
        yield b"half"
        raise UsageError("The disk went.")

    with pytest.raises(UsageError, match="disk went"):
        nodes.fleet.run(name, "cat", timeout=60, source=failing())


def test_keys_are_admitted_once_with_their_options(nodes, tmp_path):
    keys = [f'from="127.0.0.1" {make_key(tmp_path / "ann")}', make_key(tmp_path / "bo")]
    file = nodes.homes[0] / ".ssh/authorized_keys"
    file.parent.mkdir()
    file.write_text("# no line end")
    for _ in range(2):
        assert admit_keys(nodes.fleet, nodes.names[:1], keys)[nodes.names[0]].ok
    assert file.read_text().splitlines() == ["# no line end", *keys]
