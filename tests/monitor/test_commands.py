"""`health`, `status` and `hostfile` on one simulated cluster, whose faults strike as it runs."""

import json
import signal
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

import efalaunch
from efalaunch.aws.session import Aws
from efalaunch.monitor import ec2, reader
from efalaunch.monitor.judge import would_show
from tests.cluster.living import eventually, living
from tests.monitor.memory import brief, statuses, told
from tests.simulator import Simulator


@pytest.fixture(scope="module")
def shared_cluster():
    with Simulator() as sim, living(sim, "train", 3) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster, monkeypatch):
    """The Python interface of this process reaches it too."""
    for name, value in shared_cluster.sim.env.items():
        if name.startswith(("AWS_", "EFALAUNCH_")):
            monkeypatch.setenv(name, value)
    monkeypatch.setattr(reader, "GRACE", 60)
    yield shared_cluster
    shared_cluster.sim.cure()
    shared_cluster.sim.allow_all()


def kept():
    return [node["health"] for node in efalaunch.status("train").to_json()["nodes"]]


def test_a_cluster_under_a_job_passes_with_a_command_a_node_and_no_new_tags(cluster):
    assert kept() == ["unknown"] * 3
    efalaunch.exec("train", ["setsid train >/dev/null 2>&1 </dev/null &"])

    def all_busy():
        health = efalaunch.health("train")
        assert (health.exit_code, health.findings) == (0, ())
        return all(would_show("throttle", facts) for facts in health.facts.values())

    eventually(all_busy)
    assert kept() == ["good"] * 3
    before = cluster.sim.ledger()
    efalaunch.health("train")
    after = cluster.sim.ledger()
    assert after["ssh_commands"] - before["ssh_commands"] == 3
    assert Counter(after["api_calls"]) - Counter(before["api_calls"]) == {
        "DescribeInstances": 2,
        "DescribeInstanceTypes": 1,
        "DescribeInstanceStatus": 1,
    }


def test_bad_nodes_are_named_kept_and_left_out_of_the_hostfile(cluster):
    cluster.sim.strike("xid@1", "scheduled-event@2", "status-impaired@2")
    found = cluster.json("health", code=1)
    assert [node["status"] for node in found["nodes"]] == ["good", "bad", "bad"]
    assert sorted((f["id"], *f["nodes"]) for f in found["findings"]) == [
        ("gpu-xid", "node-1"),
        ("scheduled-event", "node-2"),
        ("status-impaired", "node-2"),
    ]
    assert found["next_steps"][0] == "efalaunch reboot train --node node-1"
    assert kept() == ["good", "bad", "bad"]
    done = cluster.run("hostfile", "--format", "plain")
    assert (len(done.stdout.split()), "node-1 (gpu-xid)" in done.stderr) == (3, True)
    assert [node.name for node in efalaunch.hostfile("train", good=True).nodes] == ["node-0"]

    cluster.sim.cure()
    cluster.sim.deny("ec2:DescribeInstanceStatus")
    health = efalaunch.health("train")
    assert brief(health) == [("aws-unread", "warning"), ("failed-earlier", "warning", "node-2")]
    assert (health.exit_code, kept()) == (0, ["good", "good", "bad"])
    cluster.sim.deny("ec2:CreateTags")
    health = efalaunch.health("train")
    assert (brief(health), health.exit_code) == ([("health-not-kept", "warning")], 0)


def test_a_watch_outlives_dropped_connections_and_keys_that_expire(cluster, monkeypatch):
    sim, sessions = cluster.sim, []
    monkeypatch.setattr(ec2, "Aws", lambda options: sessions.append(Aws(options)) or sessions[-1])
    with closing(efalaunch.watch_health("train", watch=0.01)) as sweeps:
        assert told(next(sweeps)) == []
        sim.strike("drop-connections@0", "efa-missing@2", "status-impaired@1")
        assert told(next(sweeps)) == [
            ("found", "status-impaired", "node-1"),
            ("found", "efa-missing", "node-2"),
        ]
        sim.cure()
        sessions[0].session.get_credentials().access_key = "EXPIRED"
        health = next(sweeps)
        assert told(health) == [("found", "aws-unread"), ("recovered", "efa-missing", "node-2")]
        assert statuses(health) == ["good", "bad", "good"]
        health = next(sweeps)
        assert sorted(told(health)) == [
            ("recovered", "aws-unread"),
            ("recovered", "status-impaired", "node-1"),
        ]
    assert (health.verdict, kept()) == ("pass", ["good"] * 3)


def test_hosts_need_nothing_of_aws_and_their_file_is_followed(cluster, tmp_path):
    addresses, hosts = [node.address for node in efalaunch.status().nodes], tmp_path / "hosts"
    hosts.write_text("\n".join(addresses[:2]))
    (key,) = Path(cluster.sim.env["EFALAUNCH_STATE_DIR"]).rglob("id_ed25519")
    (tmp_path / "known").touch()
    access = {"ssh_key": key, "ssh_user": "ubuntu", "known_hosts": tmp_path / "known"}
    entry = efalaunch.status().nodes[0].public_address
    jump = f"ubuntu@{entry}:{cluster.sim.env['EFALAUNCH_SSH_PORT']}"
    calls = cluster.sim.ledger()["api_calls"]
    sweeps = efalaunch.watch_health(
        hosts=hosts, watch=0.01, jump=jump, trust_on_first_use=True, **access
    )
    with closing(sweeps):
        assert statuses(next(sweeps)) == ["good"] * 2
        hosts.unlink()
        assert told(next(sweeps)) == [("found", "hosts-unread")]
        hosts.write_text("\n".join(addresses[1:]))
        health = next(sweeps)
    assert told(health)[:2] == [("left", None, addresses[0]), ("joined", None, addresses[2])]
    assert (health.verdict, cluster.sim.ledger()["api_calls"]) == ("pass", calls)


def test_the_command_prints_a_line_for_each_change_until_it_is_interrupted(cluster):
    query = "[verdict, changes[].[kind, finding.id]]"
    with cluster.sim.start("efalaunch", "health", "--watch", "1s", "--query", query) as watch:
        try:
            assert json.loads(watch.stdout.readline()) == ["pass", []]
            cluster.ec2.terminate_instances(InstanceIds=cluster.ids()[2:])
            while ["left", None] not in (line := json.loads(watch.stdout.readline()))[1]:
                pass
            assert line == ["fail", [["left", None], ["found", "nodes-missing"]]]
        finally:
            watch.send_signal(signal.SIGINT)
    assert (watch.returncode, list(cluster.sim.folder.iterdir())) == (130, [])


def test_a_watch_says_that_a_cluster_is_gone_once_down_has_removed_its_key(cluster):
    with closing(efalaunch.watch_health("train", watch=0.01)) as sweeps:
        next(sweeps)
        efalaunch.down("train")
        health = next(sweeps)
    assert (health.nodes, brief(health)) == ((), [("nodes-missing", "error")])
