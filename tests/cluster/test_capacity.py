"""Finding capacity: zones, Spot, reservations and replacements."""

from datetime import UTC, datetime, timedelta

import pytest

from efalaunch.cluster.lifecycle.inventory import (
    refresh,
)
from efalaunch.cluster.lifecycle.replace import replace_nodes
from efalaunch.errors import AwsError, CapacityError, UsageError
from tests.cluster.launching import P5, SMALL, errors, warnings

G_QUOTA = "L-DB2E81BA"


@pytest.fixture
def reserve(account):
    made = []

    def create(count=2, **terms):
        made.append(
            account.ec2.create_capacity_reservation(
                InstanceType=SMALL,
                InstancePlatform="Linux/UNIX",
                AvailabilityZone=account.sim.outputs()["Zone2"],
                InstanceCount=count,
                InstanceMatchCriteria="targeted",
                **terms,
            )["CapacityReservation"]["CapacityReservationId"]
        )
        return made[-1]

    yield create
    for id_ in made:
        account.ec2.cancel_capacity_reservation(CapacityReservationId=id_)


def buy_block(account, **when):
    offering = account.ec2.describe_capacity_block_offerings(
        InstanceType=P5, InstanceCount=2, CapacityDurationHours=48, **when
    )["CapacityBlockOfferings"][0]
    return account.ec2.purchase_capacity_block(
        CapacityBlockOfferingId=offering["CapacityBlockOfferingId"], InstancePlatform="Linux/UNIX"
    )["CapacityReservation"]["CapacityReservationId"]


def test_a_zone_without_capacity_is_passed_over_and_one_cluster_results(account):
    plan = account.plan()
    first, second, *_ = plan.placements
    account.sim.add_faults(f"no-capacity@{first.zone}", "lost-reply", "api-throttle")
    before = account.launched()
    cluster = account.launch(plan)
    assert cluster.zone == second.zone
    assert cluster.placement_group == second.arguments["GroupName"]
    assert account.launched() - before == 2
    assert account.sent[-1] == account.sent[-2]
    assert account.plan(zone=second.zone_id).placements == (second,)


def test_with_no_capacity_anywhere_each_zone_gets_a_line(account):
    account.sim.add_faults("no-capacity")
    with pytest.raises(CapacityError) as refusal:
        account.launch(type=P5)
    zones = [value for key, value in account.sim.outputs().items() if key.startswith("Zone")]
    assert [f.summary.partition(":")[0] for f in refusal.value.findings] == sorted(zones)
    assert account.alive() == []


def test_wait_retries_and_the_deadline_counts_from_the_launch_that_worked(account):
    plan = account.plan(wait=7200, ttl=3600, zone=account.sim.outputs()["Zone1"])
    account.sim.add_faults("no-capacity")

    def capacity_returns(**_):
        if len(account.sent) == 2:
            account.aws.clock.skipped += 3000
            account.sim.clear_faults()

    with account.on("after-call.ec2.RunInstances", capacity_returns):
        cluster = account.launch(plan)
    assert cluster.deadline - plan.planned_at > timedelta(seconds=6500)
    assert account.sent[-1]["InstanceInitiatedShutdownBehavior"] == "terminate"
    assert str(int(cluster.deadline.timestamp())) in account.sent[-1]["UserData"]


def test_a_reservation_that_the_launch_would_pass_by_is_pointed_out(account, reserve):
    id_ = reserve()
    assert f"--capacity-reservation {id_}" in warnings(account.plan())["reservation-unused"].remedy
    assert not warnings(account.plan(count=3))
    assert not warnings(account.plan(capacity_reservation=id_))


def test_a_reservation_implies_the_places_that_are_free(account, reserve):
    id_ = reserve(3)
    assert not warnings(account.plan(None, None, capacity_reservation=id_))
    account.launch(type=None, count=1, capacity_reservation=id_)
    plan = account.plan(None, None, capacity_reservation=id_)
    assert (plan.request["InstanceType"], plan.request["MaxCount"]) == (SMALL, 2)
    assert "--count 3 --wait" in warnings(plan)["reservation-partly-used"].remedy


def test_the_interface_quota_is_for_each_zone_in_preflight_and_at_launch(account, quota):
    first, second = (account.sim.outputs()[f"Zone{n}"] for n in (1, 2))
    quota("L-DF5E4CA3", 2)
    account.launch(zone=first)
    assert "interface-quota" in errors(account.plan(zone=first))
    assert account.launch(zone=second).zone == second


def test_spot(account):
    cluster = account.launch(spot=True, ttl=3600)
    assert {instance["InstanceLifecycle"] for instance in account.instances(cluster)} == {"spot"}
    assert 0 < cluster.hourly_usd < account.plan().hourly_usd


def test_a_spot_p5_refusal_names_both_quotas_that_may_govern_it(account):
    account.sim.add_faults("quota")
    remedy = errors(account.plan(P5, spot=True))["vcpu-quota"].remedy
    assert "L-7212CCBC" in remedy
    assert "L-C4BD4855" in remedy


def test_a_reservation_is_followed(account, reserve):
    group = account.ec2.create_placement_group(GroupName="theirs", Strategy="cluster")
    id_ = reserve(PlacementGroupArn=group["PlacementGroup"]["GroupArn"])
    assert "reservation-full" in errors(account.plan(count=3, capacity_reservation=id_))
    assert "reservation-mismatch" in errors(account.plan(P5, capacity_reservation=id_))
    with pytest.raises(UsageError, match="not in --zone"):
        account.plan(capacity_reservation=id_, zone=account.sim.outputs()["Zone1"])
    account.sim.add_faults("no-capacity", "quota")
    cluster = account.launch(capacity_reservation=id_)
    assert (cluster.capacity_reservation_id, cluster.placement_group) == (id_, "theirs")
    account.reset()
    account.ec2.delete_placement_group(GroupName="theirs")


def test_a_capacity_block_is_waited_for_and_its_end_is_heeded(account):
    tomorrow = buy_block(account, StartDateRange=datetime.now(UTC) + timedelta(days=1))
    assert (
        "--wait"
        in errors(account.plan(P5, capacity_reservation=tomorrow))["reservation-not-active"].remedy
    )

    assert "reservation-mismatch" in errors(account.plan(P5, 3, capacity_reservation=tomorrow))

    assert account.plan(None, None, capacity_reservation=tomorrow).count == 2

    soon = buy_block(account, StartDateRange=datetime.now(UTC) + timedelta(seconds=3))
    plan = account.plan(P5, capacity_reservation=soon, wait=3600, ttl=7 * 86400)
    assert "before the deadline" in warnings(plan)["block-ending"].summary
    cluster = account.launch(plan)
    assert (cluster.market, cluster.placement_group) == ("capacity-block", None)


def test_new_nodes_come_before_old_ones_go_and_take_the_address_and_deadline(account):
    plan = account.plan(count=3, ttl=3600)
    cluster = account.launch(plan)
    account.aws.clock.skipped += 600
    mark = len(account.sim.mutations())
    now, renamed = replace_nodes(account.aws, plan, cluster, ["node-0", "node-2"], account.notes)
    assert renamed == {"node-0": "node-3", "node-2": "node-4"}
    changes = account.sim.mutations()[mark:]
    assert (changes[0], changes[-1]) == ("RunInstances", "TerminateInstances")
    assert refresh(account.aws, now) == now
    assert [(node.name, node.public_address) for node in now.nodes] == [
        ("node-1", cluster.nodes[0].public_address),
        ("node-3", None),
        ("node-4", None),
    ]
    assert account.sent[-1]["UserData"] == account.sent[0]["UserData"]


@pytest.mark.parametrize("full", ["reservation", "quota"])
def test_old_nodes_go_first_where_there_is_no_room_for_spares(account, reserve, quota, full):
    if full == "quota":
        quota(G_QUOTA, 64)
    plan = account.plan(capacity_reservation=reserve() if full == "reservation" else None)
    cluster = account.launch(plan)
    now, renamed = replace_nodes(account.aws, plan, cluster, ["node-0"], account.notes)
    assert renamed == {"node-0": "node-2"}
    assert refresh(account.aws, now) == now
    assert [bool(node.public_address) for node in now.nodes] == [True, False]


def test_waiting_for_a_replacement_does_not_outlast_the_good_nodes(account):
    plan = account.plan(ttl=300, wait=400)
    cluster = account.launch(plan)
    account.sim.add_faults("no-capacity")
    with pytest.raises(AwsError):
        replace_nodes(account.aws, plan, cluster, ["node-0"], account.notes)
    assert account.aws.clock.now() < cluster.deadline


def test_a_failed_replacement_leaves_the_cluster_as_it_was(account):
    plan = account.plan()
    cluster = account.launch(plan)
    for fault in ("no-capacity", f"dies-pending@{account.launched()}"):
        account.sim.add_faults(fault)
        with pytest.raises(AwsError):
            replace_nodes(account.aws, plan, cluster, ["node-0", "node-1"], account.notes)
        assert refresh(account.aws, cluster) == cluster
        account.sim.clear_faults()
    assert replace_nodes(account.aws, plan, cluster, ["node-1"], account.notes)[1] == {
        "node-1": "node-4"
    }
