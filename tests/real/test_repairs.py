"""Repairs in the simulator, under the operator policy."""

import json

import pytest

import efalaunch
from efalaunch.aws.launched import read_launch
from efalaunch.cluster.connect.keys import generate_key_pair
from efalaunch.cluster.lifecycle import lock
from efalaunch.cluster.lifecycle.census import take_census
from efalaunch.cluster.lifecycle.changes import plan_replace
from efalaunch.cluster.lifecycle.lock import RepairLock
from efalaunch.cluster.lifecycle.relaunch import Pattern
from efalaunch.cluster.lifecycle.repair import Repairer
from efalaunch.errors import CapacityError, UsageError
from tests.cluster.launching import P5
from tests.repairs import simulated
from tests.repairs.simulated import QUICK, SMALL, reserve

account, shared_account = simulated.account, simulated.shared_account


def locking(account, cluster):
    return RepairLock(account.aws, take_census(account.aws, cluster).tags, "test", account.notes)


def swap(account, cluster, choice, retries=2):
    """Replace nodes with no look at them and no tests."""
    census = take_census(account.aws, cluster)
    change = plan_replace(census, choice)
    launched = read_launch(account.aws, census.cluster.nodes[0].instance_id)
    pattern = Pattern(census.cluster, launched, census.tags, cluster.count)
    with locking(account, cluster) as held:
        repairer = Repairer(account.aws, census, held, account.notes, lambda nodes: None)
        repairer.swap(pattern, change.seats, change.ending, wait=0, retries=retries)
    return repairer.look_again().cluster


def launches_and_ends(account, since):
    return [m[:3] for m in account.sim.mutations()[since:] if m.endswith("Instances")]


@pytest.mark.parametrize(
    "options",
    [
        {"type": P5, "nic_layout": "efa-only", "volume_size": 200, "ttl": 3600, "tag": "team=ml"},
        {"spot": True, "instance_profile": "none", "placement_group": "none"},
    ],
    ids=["p5", "spot"],
)
def test_the_request_that_is_read_back_is_the_launchs_own(account, options):
    cluster = account.launch(count=1, **options)
    account.sim.enforce_operator_policy()
    census = take_census(account.aws, cluster)
    launched = read_launch(account.aws, cluster.nodes[0].instance_id)
    again = Pattern(cluster, launched, census.tags, 1).request(range(1), (), census.deadline(), 0)

    def comparable(request):
        request = json.loads(json.dumps(request))
        for interface in request["NetworkInterfaces"]:
            interface["Groups"].sort()
        for each in request["TagSpecifications"]:
            each["Tags"] = {
                t["Key"]: t["Value"] for t in each["Tags"] if "untested" not in t["Key"]
            }
        profile = "".join(request.get("IamInstanceProfile", {}).values()).rpartition("/")[2]
        return request | {"ClientToken": "", "IamInstanceProfile": profile}

    assert comparable(again) == comparable(account.sent[0])


def test_in_a_full_reservation_the_old_go_first_but_never_all_at_once(account):
    reservation = reserve(account, 2)
    cluster = account.launch(type=SMALL, capacity_reservation=reservation)
    mark = len(account.sim.mutations())
    now = swap(account, cluster, "0-1")
    assert launches_and_ends(account, mark) == ["Ter", "Run", "Ter", "Run"]
    assert [node.name for node in now.nodes] == ["node-2", "node-3"]
    assert {i["CapacityReservationId"] for i in account.instances(now)} == {reservation}
    account.ec2.cancel_capacity_reservation(CapacityReservationId=reservation)
    with pytest.raises(CapacityError, match=r"is cancelled.*Nothing was changed"):
        efalaunch.replace(node=2, force=True, connect_timeout=1)


def test_no_node_is_ended_without_a_successor_and_one_that_dies_at_launch_gets_another(account):
    cluster = account.launch(type=SMALL)
    mark = len(account.sim.mutations())
    account.sim.add_faults("no-capacity")
    with pytest.raises(CapacityError, match=r"no room for 1 more.*--wait"):
        swap(account, cluster, 0)
    account.sim.clear_faults()
    account.sim.add_faults(f"dies-pending@{account.launched()}")
    now = swap(account, cluster, 0)
    assert launches_and_ends(account, mark) == ["Run", "Run", "Ter"]
    assert [(node.name, node.public_address) for node in now.nodes] == [
        ("node-1", cluster.nodes[0].public_address),
        ("node-3", None),
    ]


def test_the_lock_admits_one_and_passes_on_only_when_its_holder_falls_silent(
    account, monkeypatch, tmp_path
):
    cluster = account.launch(type=SMALL, count=1)
    account.sim.enforce_operator_policy()
    monkeypatch.setattr(lock, "BEAT_SECONDS", 3600)
    with locking(account, cluster) as first:
        with pytest.raises(UsageError, match="Another command is changing"):
            locking(account, cluster).__enter__()

        monkeypatch.setenv("EFALAUNCH_STATE_DIR", str(tmp_path / "another-machine"))
        with monkeypatch.context() as patch:
            patch.setattr(account.aws.clock, "sleep", lambda _: first._beat())
            with pytest.raises(UsageError, match="Another command is changing"):
                locking(account, cluster).__enter__()

        monkeypatch.setattr(lock, "LEASE_SECONDS", 4)
        monkeypatch.setattr(lock, "_LAG_SECONDS", 0)
        with locking(account, cluster) as second:
            with pytest.raises(UsageError, match="no longer holds the lock"):
                first.check()
            first.__exit__()
            second.check()
    assert len(account.ec2.describe_key_pairs()["KeyPairs"]) == 1


def test_a_week_of_a_cluster(account, monkeypatch, tmp_path):
    sim, first = account.sim, account.launched()
    cluster = account.launch(type=SMALL, count=3, name="train", ttl=7200)
    ids = [node.instance_id for node in cluster.nodes]
    sim.enforce_operator_policy()
    deadline = efalaunch.ttl("train", "9h").deadline

    # EC2 ends the entry node. What is left can be tested, and does not pass as a whole.
    account.ec2.terminate_instances(InstanceIds=ids[:1])
    result = efalaunch.verify(**QUICK)
    (missing,) = [f for f in result.findings if f.id == "nodes-missing"]
    assert (result.verdict, [n.status for n in result.record.nodes]) == ("fail", ["good", "good"])
    assert "replace train --bad" in missing.remedy
    assert "resize train --count 2" in missing.remedy

    # An older stack's policy is named before anything changes.
    for action, call in (
        ("ec2:DescribeInstanceAttribute", lambda: efalaunch.replace(bad=True)),
        ("ec2:RebootInstances", lambda: efalaunch.reboot(node=1)),
    ):
        sim.deny(action)
        with pytest.raises(UsageError, match="efalaunch infra deploy"):
            call()
    sim.allow_all()

    # With all the others at work, the new node is tested alone. The first one is bad.
    efalaunch.exec("train", ["sh", "-c", "nohup train 600 >/dev/null 2>&1 &"])
    sim.add_faults(f"xid@{first + 3}")
    result = efalaunch.replace(bad=True, **QUICK)
    assert (result.exit_code, result.added, result.removed) == (3, ("node-4",), ("node-3",))
    assert result.replaced == {"node-0": "node-4", "node-3": "node-4"}
    assert {"no-idle-peers", "some-nodes-only"} <= {finding.id for finding in result.findings}
    assert result.record.tests == ()
    assert "Xid" in (result.folder / "nodes/node-3/dmesg.txt").read_text()
    assert "ReportInstanceStatus" in sim.mutations()
    again = efalaunch.replace(node=0)
    assert (again.exit_code, again.findings[0].id) == (3, "replacement-unproven")
    assert efalaunch.replace(bad=True, progress=account.notes).exit_code == 0
    assert "still has node-4, whose health is unknown" in account.notes.lines[-1]
    now = efalaunch.status().cluster
    assert (now.deadline, now.deadline_unconfirmed) == (deadline, ())
    assert result.record.hourly_usd == now.hourly_usd == cluster.hourly_usd
    assert [host.cause for host in take_census(account.aws, now).retired.hosts] == ["gpu-xid"]

    for command in (efalaunch.replace, efalaunch.reboot):
        with pytest.raises(UsageError, match="node-1 may be at work"):
            command(node=1)
    slow = {"Key": "efalaunch:health", "Value": "1 bad 2026-03-01T09:30:00Z gpu-slow"}
    account.ec2.create_tags(Resources=ids[1:2], Tags=[slow])
    result = efalaunch.reboot(node=1, force=True, **QUICK)
    assert (result.verdict, [n.name for n in result.record.nodes]) == ("pass", ["node-1", "node-4"])
    assert (result.folder / "nodes/node-1/probe-before-reboot.txt").exists()
    # Quick tests say nothing of a GPU's speed.
    assert [f.nodes for f in result.findings if f.id == "failed-earlier"] == [("node-1",)]
    assert [node.name for node in efalaunch.hostfile(good=True).nodes] == ["node-2", "node-4"]

    # Running a replacement again changes nothing, and hides no bad successor.
    mark = len(sim.mutations())
    assert efalaunch.replace(node=ids[0]).exit_code == 0
    assert sim.mutations()[mark:] == []
    sim.strike(f"xid@{first + 4}")
    result = efalaunch.verify(node="node-4", **QUICK)
    assert result.record.next_steps[0] == "efalaunch replace train --node 4"
    again = efalaunch.replace(node=0)
    assert (again.exit_code, again.findings[0].id) == (1, "replacement-bad")

    # `force` and `count` in the settings are for other commands.
    flags = {"EFALAUNCH_FORCE": "true", "EFALAUNCH_COUNT": "2"}
    assert (
        "may be at work"
        in account.command("resize", "--count", 2, "--node", 2, env=flags, expect=2).stderr
    )
    result = efalaunch.resize(count=2, progress=account.notes)
    assert any("still has node-1, last judged bad" in line for line in account.notes.lines)
    assert (result.removed, result.verdict, result.exit_code) == (("node-4",), None, 0)
    assert efalaunch.status().state == "running"


def test_a_node_that_does_not_come_back_from_a_reboot_is_not_passed(account, monkeypatch):
    account.launch(type=SMALL, count=1)
    monkeypatch.setattr("efalaunch.cluster.lifecycle.restart.reboot", lambda aws, ids: None)
    result = efalaunch.reboot(node=0, connect_timeout=2, **QUICK)
    assert result.exit_code == 3
    assert "not-rebooted" in [finding.id for finding in result.findings]


def test_a_frozen_entry_node_is_rebooted_by_way_of_another(account):
    first = account.launched()
    account.launch(type=SMALL, access={"ssh_port": int(account.sim.env["EFALAUNCH_SSH_PORT"])})
    account.sim.strike(f"freezes@{first}")
    # Or it would freeze again in one of its tests.
    with account.on("after-call.ec2.RebootInstances", lambda **_: account.sim.cure()):
        result = efalaunch.reboot(node=0, connect_timeout=4, progress=account.notes, **QUICK)
    assert (result.verdict, result.rebooted) == ("pass", ("node-0",))
    assert "node-0 does not answer; going in by node-1." in account.notes.lines
    peer = result.cluster.nodes[1].address
    assert not efalaunch.exec(None, f"ssh {peer} true", node=0).failed


def test_nothing_is_launched_that_could_not_be_tested_or_would_end_at_once(account, tmp_path):
    cluster, launched = account.launch(type=SMALL, count=1, ttl=600), account.launched()
    (stranger := tmp_path / "stranger").write_bytes(generate_key_pair().private)
    stranger.chmod(0o600)
    with pytest.raises(
        UsageError, match=r"No node of .* could be reached.*nothing was changed.*--force"
    ):
        efalaunch.resize(count=2, ssh_key=stranger, connect_timeout=1)

    account.sim.add_faults("no-capacity")
    account.aws.clock.skipped += 570
    with pytest.raises(UsageError, match=f"The deadline of {cluster.name} has passed"):
        efalaunch.resize(count=2, wait="1h")
    assert account.launched() == launched
