"""What `exec` and `ssh-config` decide, without a cluster."""

import io
import subprocess
import threading
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from unittest.mock import Mock

import pytest

from efalaunch import AccessOptions, AwsOptions, Node, UsageError
from efalaunch.api.ssh_config import _remove_namesakes
from efalaunch.cluster.connect import routes
from efalaunch.cluster.connect.broadcast import Broadcast
from efalaunch.cluster.connect.commands import Lines, torchrun_exports, user_command
from efalaunch.cluster.connect.openssh import ConfigPlan
from efalaunch.model.cluster import Cluster
from efalaunch.ssh.scope import Scope

NODES = (Node("node-0", "10.0.0.4", "i-0"), Node("node-3", "10.0.0.7", "i-3"))
CLUSTER = Cluster(
    name="train",
    id="ab12",
    owner="ann",
    region="us-east-2",
    zone="us-east-2a",
    instance_type="p5.48xlarge",
    image_id="ami-1",
    login_user="ubuntu",
    route="ssm",
    vpc_id="vpc-1",
    subnet_id="subnet-1",
    created_at=datetime(2026, 1, 1, tzinfo=UTC),
    nodes=NODES,
    count=2,
)
KEYS = dict.fromkeys(NODES, "ssh-ed25519 AAAA")
PLAN = ConfigPlan(CLUSTER, KEYS, AccessOptions(), AwsOptions(profile="50% a"), None, Path("/k"))


def test_standalone_torchrun_stays_on_its_own_node():
    assert "PET_NODE_RANK=1" in torchrun_exports(NODES, 8, ["torchrun", "x.py"])["node-3"]
    assert set(torchrun_exports(NODES, 8, ["torchrun --standalone x.py"]).values()) == {""}


def test_a_command_finds_what_pip_installed_for_the_user(tmp_path):
    (program := tmp_path / ".local/bin/torchrun").parent.mkdir(parents=True)
    program.symlink_to("/bin/echo")
    node = {"HOME": tmp_path, "EFALAUNCH_NODE_ROOT": tmp_path, "PATH": "/usr/bin:/bin"}
    script = user_command(["command -v torchrun"])
    assert subprocess.check_output(["sh", "-c", script], env=node, text=True) == f"{program}\n"


@pytest.mark.parametrize("size", [1, 2, 100])
def test_a_progress_bar_is_passed_on_each_time_that_it_is_drawn(size):
    data, found = b"\r 1%\r\r 2%\r\nloss\r\n\r 3%\r 4", []
    lines = Lines(found.extend)
    for start in range(0, len(data), size):
        lines.feed(data[start : start + size])
    assert found == [" 1%", " 2%", "loss", " 3%"]


def test_a_late_reader_gets_all_the_input_and_a_broken_input_never_looks_whole():
    data = bytes(range(256)) * 1000
    with closing(Broadcast(io.BytesIO(data))) as shared:
        assert [b"".join(shared.pieces()) for _ in range(2)] == [data, data]
    with closing(Broadcast(source := io.BytesIO(data))) as shared:
        next(shared.pieces())
        source.close()
        for _ in range(2):
            with pytest.raises(UsageError, match="Cannot pass on"):
                list(shared.pieces())


def test_each_node_has_its_own_tunnel_and_its_key_under_its_address_too():
    assert "efalaunch.cli.tunnel train i-3 ssm 22 '--profile=50%% a'\n" in PLAN.config_text()
    assert PLAN.known_hosts_text().endswith("i-3,entry-ab12,10.0.0.7 ssh-ed25519 AAAA\n")


def test_the_config_of_an_ended_cluster_does_not_hide_a_new_one_of_its_name(tmp_path):
    for id, name in {"new": "train", "old": "train", "other": "train-2"}.items():
        (tmp_path / id).mkdir()
        text = replace(PLAN, cluster=replace(CLUSTER, name=name, id=id)).config_text()
        (tmp_path / id / "ssh_config").write_text(text)
    assert _remove_namesakes(tmp_path / "new/ssh_config", PLAN.config_text())
    assert sorted(path.parent.name for path in tmp_path.glob("*/*")) == ["new", "other"]


@pytest.mark.parametrize(
    "change",
    [
        {"cluster": replace(CLUSTER, name="a *")},
        {"cluster": replace(CLUSTER, login_user="a\nForwardAgent yes")},
        {"aws": AwsOptions(owner="a\nForwardAgent yes")},
        {"identity": Path('/a"b')},
    ],
)
def test_text_from_tags_cannot_add_to_the_config(change):
    with pytest.raises(UsageError, match="cannot go into an SSH config"):
        replace(PLAN, **change).config_text()


def test_closing_waits_for_a_session_that_another_thread_is_ending(monkeypatch):
    events, begun, scope = [], threading.Event(), Scope()

    def end(session_id):
        begun.set()
        threading.Event().wait(0.1)
        events.append("ended")

    sessions = Mock(end=end, start=lambda *_: Mock(argv=["cat"], environment={}))
    monkeypatch.setattr(routes, "SessionManager", lambda aws: sessions)
    host, carrier = routes.SsmDoor(None, 22, scope).lead_to(NODES[0])
    threading.Thread(target=carrier.open(host, 22, 60).close).start()
    assert begun.wait(60)
    scope.close()
    assert events == ["ended"]
