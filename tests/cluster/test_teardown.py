"""Nothing is left billing: `down`, `ls` and `status`, after crashes and interrupts too."""

import json
import shutil
import signal
import time

import pytest

from efalaunch.cluster.connect.state import private_key_path, state_dir
from efalaunch.cluster.lifecycle.inventory import find_cluster
from efalaunch.cluster.lifecycle.listing import list_clusters, select_for_removal
from efalaunch.cluster.lifecycle.teardown import remove_listed, tear_down
from efalaunch.errors import UsageError
from tests.cluster.launching import P5, SMALL

UP = ("efalaunch", "up", "--type", SMALL, "--count", 2, "--no-verify")
LAUNCH_CALLS = [
    "ImportKeyPair",
    "CreateSecurityGroup",
    "AuthorizeSecurityGroupIngress",
    "AllocateAddress",
    "RunInstances",
    "AssociateAddress",
]


def live_instances(account):
    states = [{"Name": "instance-state-name", "Values": ["pending", "running"]}]
    return account.ec2.describe_instances(Filters=states)["Reservations"]


def down_all(account):
    """`down --all --yes` as a new process would do it, without the time that one takes."""
    account.aws.made.clear()
    entries = list_clusters(account.aws, account.notes)
    chosen = select_for_removal(entries, account.aws.owner, None, everything=True)
    return remove_listed(account.aws, account.notes, chosen)


def eventually(condition):
    end = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.1)


def test_the_list_of_calls_to_crash_after_is_complete(account):
    mark = len(account.sim.mutations())
    account.launch()
    assert account.sim.mutations()[mark:] == LAUNCH_CALLS


@pytest.mark.parametrize("call", LAUNCH_CALLS)
def test_after_kill_9_down_all_leaves_nothing_even_without_local_state(account, call):
    account.sim.hold(LAUNCH_CALLS.index(call) + 1)
    with account.sim.start(*UP) as process:
        held = account.sim.wait_held()
        process.kill()
    account.sim.release()
    assert held == call
    assert account.alive()
    shutil.rmtree(state_dir())
    down_all(account)
    assert account.alive() == []


def test_nodes_that_are_not_yet_visible_after_a_crash_are_still_ended(account):
    plan, hidden = account.plan(), [True] * 6
    account.launch(plan)

    def hide(parsed, **_):
        if hidden and hidden.pop():
            parsed["Reservations"] = []

    with account.on("after-call.ec2.DescribeInstances", hide):
        assert not down_all(account).left
    assert not hidden
    assert account.alive() == []


def test_the_address_of_a_node_that_has_just_gone_is_not_taken_for_missing(account):
    cluster = account.launch()
    account.sim.add_faults("eventual-consistency")
    account.ec2.terminate_instances(InstanceIds=[node.instance_id for node in cluster.nodes])
    eventually(lambda: "AssociationId" not in account.ec2.describe_addresses()["Addresses"][0])
    assert not down_all(account).left
    assert account.calls["ReleaseAddress"] > 1
    assert account.alive() == []


def test_an_address_that_may_not_be_disassociated_goes_after_its_node(account):
    account.launch()
    account.sim.deny("ec2:DisassociateAddress")
    assert not down_all(account).left
    assert account.alive() == []


@pytest.mark.parametrize("nth", range(1, 5))
def test_a_teardown_that_died_part_way_is_finished_by_the_next(account, nth):
    cluster, done = account.launch(), []

    def die(model, **_):
        done.extend([model.name] * (not model.name.startswith("Describe")))
        if len(done) == nth:
            raise SystemExit

    with account.on("after-call.ec2", die), pytest.raises(SystemExit):
        tear_down(account.aws, account.notes, cluster.id)
    assert done[0] == "TerminateInstances"
    assert not down_all(account).left
    assert account.alive() == []


def test_sigterm_in_the_middle_of_run_instances_ends_the_nodes_before_the_reply(account):
    account.sim.hold(LAUNCH_CALLS.index("RunInstances") + 1)
    with account.sim.start(*UP) as process:
        assert account.sim.wait_held() == "RunInstances"
        process.send_signal(signal.SIGTERM)
        eventually(lambda: not live_instances(account))
        process.send_signal(signal.SIGINT)
        account.sim.release()
        _, stderr = process.communicate(timeout=120)
    assert process.returncode == 130, stderr
    assert account.alive() == []


def test_an_interrupt_in_a_launch_terminates_before_any_other_call(account):
    plan, after = account.plan(), []

    def interrupt_the_first_poll(model, **_):
        if model.name == "DescribeInstances" and not after:
            after.append("interrupt")
            raise KeyboardInterrupt
        after.extend([model.name] * bool(after))

    with account.on("before-call.ec2", interrupt_the_first_poll), pytest.raises(KeyboardInterrupt):
        account.launch(plan)
    assert after[:2] == ["interrupt", "TerminateInstances"]
    assert account.alive() == []


def test_an_interrupt_does_not_abandon_a_teardown(account):
    cluster, pending = account.launch(), [KeyboardInterrupt]

    def interrupt(**_):
        if pending:
            raise pending.pop()

    with (
        account.on("before-call.ec2.TerminateInstances", interrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        tear_down(account.aws, account.notes, cluster.id)
    assert account.alive() == []
    assert not private_key_path(cluster.id).exists()


def test_a_protected_node_is_reported_and_keeps_its_way_in_while_the_others_go(account):
    cluster = account.launch(count=3, name="stuck")
    kept = cluster.nodes[0].instance_id
    account.ec2.modify_instance_attribute(InstanceId=kept, DisableApiTermination={"Value": True})
    report = json.loads(account.command("down", "--json", expect=4).stdout)
    assert len(report["removed"]) == 2
    assert [item["id"] for item in report["left"] if item["kind"] == "instance"] == [kept]
    assert find_cluster(account.aws, "stuck").nodes == cluster.nodes[:1]
    assert private_key_path(cluster.id).exists()
    account.ec2.modify_instance_attribute(InstanceId=kept, DisableApiTermination={"Value": False})
    assert not tear_down(account.aws, account.notes, cluster.id).left
    assert account.alive() == []


@pytest.mark.parametrize("denied", ["ReleaseAddress", "DescribeAddresses", "DescribeInstances"])
def test_what_could_not_be_removed_or_seen_is_never_called_done(account, denied):
    cluster = account.launch()
    account.sim.deny(f"ec2:{denied}")
    account.aws.made.clear()
    left = tear_down(account.aws, account.notes, cluster.id).left
    assert left[0].kind == ("instance" if denied == "DescribeInstances" else "address")
    assert "not authorized" in left[0].reason


def test_down_takes_only_this_owners_clusters_and_nothing_untagged(account):
    key = account.ec2.create_key_pair(KeyName="efalaunch-mine-too")["KeyPairId"]
    address = account.ec2.allocate_address()["AllocationId"]
    account.command(*UP[1:], "--name", "theirs", "--ttl", "2h", env={"EFALAUNCH_OWNER": "ann"})
    assert find_cluster(account.aws, None).name == "theirs"
    with pytest.raises(UsageError, match=r"Other owners have theirs \(ann\)"):
        find_cluster(account.aws, None, changing=True)
    assert find_cluster(account.aws, "theirs", changing=True).owner == "ann"
    before = account.alive()
    account.launch(name="mine")
    typo = account.command("down", "minee").stderr
    assert "mine and theirs (ann) are still running. Did you mean `efalaunch down mine" in typo
    assert find_cluster(account.aws, None).name == "mine"
    account.launch(name="also-mine")
    with pytest.raises(UsageError, match="several"):
        find_cluster(account.aws, None)

    with pytest.raises(UsageError, match="several"):
        select_for_removal(list_clusters(account.aws, account.notes), account.aws.owner, None)
    assert "--yes" in account.command("down", "--all", expect=2).stderr
    assert "--owner 'ann'" in account.command("down", "theirs", expect=2).stderr
    said = account.command("down", "--all", "--yes").stdout
    assert "removed 4 instances, 2 Elastic IPs, 2 key pairs, 2 security groups" in said
    assert "Nothing to remove" in account.command("down").stdout
    assert account.alive() == before

    account.command("down", "theirs", "--owner", "ann")
    assert sorted(account.alive()) == sorted([key, address])
    account.ec2.delete_key_pair(KeyPairId=key)
    account.ec2.release_address(AllocationId=address)


def test_ls_and_status_show_cost_deadline_and_leftovers(account):
    dead = account.launch(name="dead")
    account.ec2.terminate_instances(InstanceIds=[node.instance_id for node in dead.nodes])
    live = account.launch(name="live", ttl=7200)
    rows = json.loads(account.command("ls", "--query", "clusters").stdout)
    assert [(row["name"], row["state"]) for row in rows] == [
        ("dead", "leftovers"),
        ("live", "running"),
    ]
    assert rows[0].keys() == rows[1].keys()
    assert {item["kind"] for item in rows[0]["leftovers"]} == {
        "address",
        "key-pair",
        "security-group",
    }
    assert rows[1]["hourly_usd"] == pytest.approx(live.hourly_usd, abs=0.01)
    assert rows[1]["deadline"] == live.deadline.isoformat()
    assert "1 Elastic IP" in account.command("ls").stdout

    account.ec2.terminate_instances(InstanceIds=[live.nodes[1].instance_id])
    shown = account.command("status").stdout
    assert "degraded" in shown
    assert live.nodes[0].instance_id in shown


def test_a_cluster_of_a_later_release_is_refused_but_can_be_removed(account):
    cluster = account.launch(count=1)
    ids = [node.instance_id for node in cluster.nodes]
    account.ec2.create_tags(Resources=ids, Tags=[{"Key": "efalaunch:format", "Value": "2"}])
    with pytest.raises(UsageError, match="Upgrade"):
        find_cluster(account.aws, None)
    tear_down(account.aws, account.notes, cluster.id)
    assert account.alive() == []


def test_ami_and_types(account):
    old = account.command("ami", "--ami", "Deep Learning AMI GPU PyTorch 2.0.?*", "--type", P5)
    assert old.stdout.startswith("ami-")
    assert "deprecated" in old.stderr
    rows = json.loads(account.command("types", "p6-b300", "--query", "types").stdout)
    assert [row["layouts"] for row in rows] == [{"efa-only": {"interfaces": 17, "addresses": 1}}]
