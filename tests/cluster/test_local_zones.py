"""A Capacity Block in a Local Zone, from the offer to the last address released."""

import re
import shlex
from dataclasses import replace

import pytest
from botocore.exceptions import ClientError

from efalaunch import capacity, down, ls
from efalaunch.aws import resources, stack_deploy
from efalaunch.aws.stack_plan import InfraOptions
from efalaunch.aws.stacks import read_stacks
from efalaunch.cluster.lifecycle.blocks import with_block_ends
from efalaunch.cluster.lifecycle.teardown import tear_down
from efalaunch.cluster.plan.preflight import judge_plan
from efalaunch.cluster.plan.survey import Survey
from efalaunch.errors import UsageError
from efalaunch.model import tags
from efalaunch.model.capacity import DAY, CapacityOptions
from tests.cluster.launching import errors, warnings

B300 = "p6-b300.48xlarge"
ATLANTA, POOL = "us-east-1-atl-2a", "us-east-1-atl-2"


def deploy(account, **options):
    plan = stack_deploy.plan_deploy(account.aws, InfraOptions(**options), account.notes)
    return stack_deploy.deploy(account.aws, plan, account.notes)[0]


def flags_of(command):
    words = shlex.split(command)
    return dict(zip(words[3::2], words[4::2], strict=True))


def command_in(refusal):
    return re.search("`(.*?)`", refusal.value.remedy)[1]


@pytest.fixture(scope="module")
def block(shared_account):
    """Bought, and made usable, by doing as efalaunch says."""
    account = shared_account
    found = capacity(CapacityOptions(type=B300, count=2, duration=2 * DAY))
    assert account.sim.mutations() == []
    [offer] = [offer for offer in found.offers if offer.local_zone]
    flags = flags_of(found.purchase_command(offer))
    id_ = account.ec2.purchase_capacity_block(
        CapacityBlockOfferingId=flags["--capacity-block-offering-id"],
        InstancePlatform=flags["--instance-platform"],
    )["CapacityReservation"]["CapacityReservationId"]

    with pytest.raises(UsageError, match="no subnet") as refusal:
        account.plan(None, None, capacity_reservation=id_)
    assert command_in(refusal) == f"efalaunch infra deploy --local-zone {ATLANTA}"
    with pytest.raises(UsageError, match="not opted in") as refusal:
        deploy(account, local_zones=(ATLANTA,))
    flags = flags_of(command_in(refusal))
    account.ec2.modify_availability_zone_group(
        GroupName=flags["--group-name"], OptInStatus=flags["--opt-in-status"]
    )
    assert deploy(account, local_zones=("use1-atl2-az1",)) == "updated"
    assert deploy(account) == "unchanged"
    return id_


def addresses(account):
    return [a["NetworkBorderGroup"] for a in account.ec2.describe_addresses()["Addresses"]]


def test_the_block_alone_says_what_to_launch_and_its_address_is_the_zones(account, block):
    cluster = account.launch(type=None, count=None, capacity_reservation=block)
    assert (cluster.instance_type, len(cluster.nodes), cluster.zone) == (B300, 2, ATLANTA)
    assert cluster.nodes[0].public_address
    assert addresses(account) == [POOL]

    [held] = capacity().reservations
    assert (held.id, held.free, held.total) == (block, 0, 2)
    [listed] = ls().to_json()["clusters"]
    assert (listed["prepaid"], listed["ends_at"][10:]) == (True, "T11:00:00+00:00")
    assert "reservation-full" in errors(account.plan(None, None, capacity_reservation=block))
    with pytest.raises(UsageError, match=f"Cannot remove the subnets in {ATLANTA}"):
        deploy(account, local_zones=("none",))
    account.sim.deny("ec2:DescribeCapacityReservations")
    assert with_block_ends(account.aws, [cluster]) == [cluster]
    account.sim.allow_all()

    down(cluster.name)  # In a new session, which remembers nothing of the launch.
    assert addresses(account) == []


def test_a_type_that_is_not_sold_in_blocks_is_refused_with_the_next_step(account):
    with pytest.raises(UsageError, match="not supported for Capacity Blocks") as refusal:
        capacity(type="g5.8xlarge", count=2)
    assert "Check --type" in refusal.value.remedy


def test_the_stacks_local_zone_is_used_only_when_named(account, block):
    assert ATLANTA not in {p.zone for p in account.plan(B300).placements}
    assert [p.border_group for p in account.plan(B300, zone=ATLANTA).placements] == [POOL]


def test_the_address_is_changed_when_the_search_crosses_into_a_local_zone(account, block):
    regional = account.plan(B300, 1).placements[0]
    [local] = [z.public_subnet_id for z in read_stacks(account.aws).zones if z.name == ATLANTA]
    account.sim.add_faults(f"no-capacity@{regional.zone}")
    cluster = account.launch(type=B300, count=1, subnet=(regional.subnet_id, local))
    assert (cluster.zone, addresses(account)) == (ATLANTA, [POOL])


def test_an_address_that_is_not_listed_yet_is_released_in_its_group(account, block):
    id_, _ = resources.allocate_address(account.aws, {tags.CLUSTER_ID: "new"}, POOL)
    with pytest.raises(ClientError, match=r"InvalidAddress\.NotFound"):
        account.ec2.release_address(AllocationId=id_)
    account.ec2.delete_tags(Resources=[id_], Tags=[{"Key": tags.CLUSTER_ID}])
    tear_down(account.aws, account.notes, "new")
    assert addresses(account) == []


def test_the_simulator_refuses_a_regional_address_in_a_local_zone(account, block):
    plan = account.plan(B300, 1, zone=ATLANTA)
    regional = replace(plan, placements=(replace(plan.placements[0], border_group=None),))
    with pytest.raises(UsageError, match="across network border groups"):
        account.launch(regional)


def test_an_ultraserver_type_without_a_card_rule_is_warned_of(account):
    plan = account.plan("p6e-gb200.36xlarge")
    assert "cards-unknown" not in warnings(plan)
    gb300 = replace(plan, instance_type=replace(plan.instance_type, name="p6e-gb300.36xlarge"))
    [finding] = [f for f in judge_plan(gb300, Survey()) if f.id == "cards-unknown"]
    assert (finding.severity, "all 16" in finding.summary) == ("warning", True)


def test_ssm_without_a_route_is_refused_only_where_there_can_be_no_hub(account, monkeypatch):
    monkeypatch.setenv("PATH", account.sim.env["PATH"])  # It has the Session Manager plugin.
    ssm = {"connect": "ssm"}
    assert "no-ssm-route" in errors(account.plan("p5.48xlarge", access=ssm))

    def attached(parsed, **_):
        for table in parsed["RouteTables"]:
            table["Routes"].append({"DestinationCidrBlock": "10.8.0.0/16", "TransitGatewayId": "t"})

    with account.on("after-call.ec2.DescribeRouteTables", attached):
        plan = account.plan("p5.48xlarge", access=ssm)
    assert "no-ssm-route" in warnings(plan)
    assert not errors(plan)

    vpc = account.ec2.create_vpc(CidrBlock="10.9.0.0/16")["Vpc"]["VpcId"]
    subnet = account.ec2.create_subnet(VpcId=vpc, CidrBlock="10.9.0.0/24")["Subnet"]["SubnetId"]
    group = account.ec2.create_security_group(GroupName="own", Description="own", VpcId=vpc)
    own = account.plan(access=ssm, subnet=(subnet,), security_group=(group["GroupId"],))
    assert "no-ssm-route" in warnings(own)
    account.ec2.delete_security_group(GroupId=group["GroupId"])
    account.ec2.delete_subnet(SubnetId=subnet)
    account.ec2.delete_vpc(VpcId=vpc)
