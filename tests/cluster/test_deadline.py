"""Confirming a deadline and bringing it forward, with the node's scripts in a real shell."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from efalaunch.cluster.lifecycle import deadline
from efalaunch.cluster.plan import deadline_scripts
from efalaunch.errors import UsageError
from efalaunch.model.cluster import Cluster, Node
from efalaunch.model.options import AwsOptions
from efalaunch.model.remote import Outcome
from tests.cluster.test_ttl import Box

AWS = SimpleNamespace(options=AwsOptions(region="us-west-2"))
END = datetime(2037, 6, 1, 20, tzinfo=UTC)
SOONER, LATER = END - timedelta(hours=1), END + timedelta(hours=1)
NODES = tuple(Node(f"node-{n}", str(n), f"i-{n}") for n in range(3))
CLUSTER = Cluster("c", "c", *"......", "public", ".", ".", END, NODES, 3, deadline=END)


class Boxes(dict):
    """A shell on nodes that have booted with the deadline. One that is removed is unreachable."""

    def run(self, node, script, timeout):
        if node not in self:
            return Outcome(None, trouble="unreachable")
        done = self[node].run(script)
        return Outcome(done.returncode, done.stdout, done.stderr)

    def file(self, node):
        return self[node].root / "etc/efalaunch/deadline"

    def held(self):
        return [self.file(node).read_text().split()[1] for node in self]


def seconds(moment):
    return f"{moment.timestamp():.0f}"


@pytest.fixture
def shell(tmp_path):
    boxes = Boxes()
    for node in NODES:
        (tmp_path / node.name).mkdir()
        boxes[node.name] = Box(tmp_path / node.name)
        boxes[node.name].run(deadline_scripts.deadline_boot_script(END))
    return boxes


@pytest.fixture
def tagged(monkeypatch):
    found = {}
    monkeypatch.setattr(
        deadline, "set_tag", lambda _, ids, key, value: found.update(dict.fromkeys(ids, value))
    )
    monkeypatch.setattr(deadline, "refresh", lambda _, cluster: cluster)
    return found


@pytest.mark.parametrize("trouble", ["silent", "not asked", "no file", "no timer", "image's own"])
def test_a_node_that_does_not_confirm_is_named_and_not_tagged(shell, tagged, tmp_path, trouble):
    if trouble == "silent":
        del shell["node-2"]
    elif trouble == "no file":
        shell.file("node-2").unlink()
    elif trouble == "no timer":
        (tmp_path / "node-2/systemctl").write_text("#!/bin/sh\nexit 3\n")
    elif trouble == "image's own":
        shell.file("node-2").write_text("1 none\n")
    answering = ["node-0", "node-1"] if trouble == "not asked" else None
    (finding,) = deadline.confirm_deadline(AWS, shell, CLUSTER, answering)
    assert (finding.id, finding.nodes) == ("deadline-unconfirmed", ("node-2",))
    assert "`efalaunch down c --region us-west-2`" in finding.remedy
    assert tagged == dict.fromkeys(["i-0", "i-1"], END.isoformat())


@pytest.mark.parametrize("changed", [LATER, None])
def test_a_change_since_the_launch_is_no_fault(shell, tagged, monkeypatch, changed):
    for box in shell.values():
        box.run(deadline_scripts.change_script(changed))
    monkeypatch.setattr(deadline, "refresh", lambda _, c: replace(c, deadline=changed))
    assert deadline.confirm_deadline(AWS, shell, CLUSTER) == []
    assert set(tagged.values()) == {changed and changed.isoformat()}


def test_a_tag_that_aws_refuses_fails_nothing(shell, monkeypatch):
    def refuse(*_):
        raise UsageError("TagLimitExceeded")

    monkeypatch.setattr(deadline, "set_tag", refuse)
    assert deadline.confirm_deadline(AWS, shell, CLUSTER) == []


def test_only_the_present_deadline_counts_as_confirmed():
    held = zip(NODES, (END, LATER, None), strict=True)
    cluster = replace(CLUSTER, nodes=tuple(replace(n, confirmed_deadline=at) for n, at in held))
    assert cluster.deadline_unconfirmed == ("node-1", "node-2")
    assert replace(cluster, deadline=None).deadline_unconfirmed == ()


def test_bringing_forward_never_delays_or_rearms_what_was_lifted(shell):
    shell["node-1"].run(deadline_scripts.change_script(None))
    shell.file("node-2").unlink()
    assert deadline.bring_forward(shell, CLUSTER, SOONER) == ["node-1"]
    assert shell.held() == [seconds(SOONER), "none", seconds(SOONER)]
    del shell["node-2"]
    assert deadline.bring_forward(shell, CLUSTER, LATER) == ["node-1", "node-2"]
    assert shell.held() == [seconds(SOONER), "none"]


def test_nodes_that_would_only_stop_are_left_running(shell):
    assert len(deadline.bring_forward(shell, replace(CLUSTER, deadline=None), SOONER)) == 3
    assert shell.held() == [seconds(END)] * 3


def test_a_node_of_the_first_release_obeys_a_change(tmp_path):
    box = Box(tmp_path)
    (box.root / "etc/efalaunch").mkdir(parents=True)
    (box.root / "etc/efalaunch/deadline").write_text(f"1 {seconds(END)}\n")
    assert box.run(deadline_scripts.READ_SCRIPT).stdout.strip() == seconds(END)
    assert box.run(deadline_scripts.change_script(datetime(2020, 1, 1, tzinfo=UTC))).returncode == 0
    assert box.shuts_down()


def test_a_later_boot_does_not_bring_back_the_launchs_deadline(tmp_path):
    box = Box(tmp_path)
    (box.root / "var/lib/cloud/instance").mkdir(parents=True)
    hook = deadline_scripts.deadline_boot_script(datetime(2020, 1, 1, tzinfo=UTC))
    box.run(hook)
    (box.root / "etc/efalaunch/deadline").unlink()
    assert box.run(hook).returncode == 0
    assert not box.shuts_down()
