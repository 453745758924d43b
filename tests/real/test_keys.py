"""The run's key goes into authorized_keys and out again, by the real scripts under a real sh."""

import os
import shutil
import subprocess
import sys
import threading

import pytest

from efalaunch.jobs.workspace import Workspace
from efalaunch.model.remote import Outcome
from efalaunch.model.toolchain import Toolchain
from efalaunch.util.parallel import fan_out

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="nodes run Linux")

THEIRS = b"ssh-ed25519 AAAA me@laptop"


class SharedHome:
    """A shell on nodes that each have their own /tmp, and all the same home."""

    def __init__(self, folder, shell="sh"):
        self.folder, self.shell = folder, shell
        self.home = folder / "my home"
        self.keys = self.home / ".ssh/authorized_keys"
        self.keys.parent.mkdir(parents=True)

    def run(self, node, script, *, timeout):
        env = {"PATH": os.environ["PATH"], "HOME": self.home}
        env["EFALAUNCH_NODE_ROOT"] = self.folder / node
        done = subprocess.run(
            self.shell, input=script, env=env, capture_output=True, text=True, timeout=timeout
        )
        return Outcome(done.returncode, done.stdout, done.stderr)

    def state(self):
        return {
            path: (path.lstat().st_mode, path.lstat().st_ino, path.is_file() and path.read_bytes())
            for path in self.home.rglob("*")
        }

    def stage(self, nodes=("a",)):
        workspace = Workspace(self, {}, with_key=True)
        members = fan_out(lambda n: workspace.prepare(n, Toolchain(), {}), nodes)
        assert not any(isinstance(member, str) for member in members.values())
        (line,) = (x for x in self.keys.read_bytes().split(b"\n") if workspace.run_id.encode() in x)
        assert line.startswith(b"restrict ssh-ed25519 ")
        return workspace

    def clear(self, workspace):
        nodes = [path.parts[-3] for path in self.folder.glob(f"*/tmp/*{workspace.run_id}")] or ["a"]
        assert set(fan_out(workspace.clear, nodes).values()) == {""}
        assert not list(self.folder.glob(f"*/tmp/*{workspace.run_id}"))


def link(keys, text):
    keys.symlink_to("../elsewhere")
    if text:
        keys.write_bytes(text)


HOMES = {
    "usual": lambda keys: keys.write_bytes(THEIRS + b"\n"),
    "no final newline": lambda keys: keys.write_bytes(THEIRS),
    "blank lines, CRLF and Latin-1": lambda keys: keys.write_bytes(b"# caf\xe9\r\n\r\n\n\n"),
    "empty": lambda keys: keys.touch(),
    "no file": lambda keys: None,
    "no folder": lambda keys: keys.parent.rmdir(),
    "link": lambda keys: link(keys, THEIRS),
    "dangling link": lambda keys: link(keys, None),
}


@pytest.mark.parametrize(("shell", "nodes"), [("bash", "a"), ("sh", "abcdef")])
@pytest.mark.parametrize("kind", HOMES)
def test_a_home_is_left_byte_for_byte(tmp_path, kind, shell, nodes):
    if not shutil.which(shell):
        pytest.skip(f"no {shell}")
    home = SharedHome(tmp_path, shell)
    HOMES[kind](home.keys)
    before = home.state()
    home.clear(home.stage(nodes))
    assert home.state() == before


@pytest.mark.parametrize("kind", ["usual", "no final newline", "no folder", "link"])
def test_a_key_that_is_added_during_the_run_stays(tmp_path, kind):
    home = SharedHome(tmp_path)
    HOMES[kind](home.keys)
    workspace = home.stage()
    with home.keys.open("ab") as file:
        file.write(b"ssh-rsa BBBB new\n")
    home.clear(workspace)
    assert (
        home.keys.read_bytes() == (THEIRS + b"\n") * (kind != "no folder") + b"ssh-rsa BBBB new\n"
    )
    assert home.keys.is_symlink() == (kind == "link")


def test_two_runs_remove_only_their_own_keys(tmp_path):
    home = SharedHome(tmp_path)
    HOMES["usual"](home.keys)
    first, second = home.stage(), home.stage()
    home.clear(first)
    assert second.run_id in home.keys.read_text()
    home.clear(second)
    assert home.keys.read_bytes() == THEIRS + b"\n"


def test_clearing_after_an_interrupt_is_not_undone_by_a_slower_thread(tmp_path):
    sent, arrive = threading.Event(), threading.Event()

    class Slow(SharedHome):
        def run(self, node, script, *, timeout):
            if script.startswith("# prepare"):
                sent.set()
                arrive.wait(60)
            return super().run(node, script, timeout=timeout)

    home = Slow(tmp_path)
    before, workspace = home.state(), Workspace(home, {}, with_key=True)
    staging = threading.Thread(target=workspace.prepare, args=("a", Toolchain(), {}))
    staging.start()
    assert sent.wait(60)
    threading.Timer(0.2, arrive.set).start()
    home.clear(workspace)
    staging.join()
    assert not workspace.change("a", '# late\n: > "$HOME/late"').ok
    assert home.state() == before
