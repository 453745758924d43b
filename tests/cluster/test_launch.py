"""Planning and launching, against the simulated account."""

import threading
from pathlib import Path

import pytest
from botocore.exceptions import ReadTimeoutError

from efalaunch.aws.images import resolve_image
from efalaunch.aws.instances import any_instance
from efalaunch.cluster.connect.access import open_cluster
from efalaunch.cluster.connect.address import allow_caller
from efalaunch.cluster.connect.keys import generate_key_pair
from efalaunch.cluster.connect.state import private_key_path
from efalaunch.cluster.lifecycle.inventory import (
    describe_context,
    find_cluster,
    hardware_of,
    refresh,
    with_topology,
)
from efalaunch.cluster.lifecycle.replace import replace_nodes
from efalaunch.cluster.lifecycle.teardown import tear_down
from efalaunch.errors import AwsError, CapacityError, UsageError
from efalaunch.model.options import AccessOptions
from tests.cluster.launching import P5, errors, simulated_account, warnings

P_QUOTA, G_QUOTA = "L-417A185B", "L-DB2E81BA"
SEED_PATTERN = "Deep Learning AMI GPU PyTorch 2.0.? (Amazon Linux 2) ????????"


@pytest.fixture
def bare():
    with simulated_account("--bare") as account:
        yield account


def tags_of(item):
    return {tag["Key"]: tag["Value"] for tag in item.get("Tags") or item["TagSet"]}


def ingress_of(account, cluster):
    found = account.ec2.describe_security_groups(GroupIds=[cluster.ssh_group_id])
    return found["SecurityGroups"][0]["IpPermissions"]


def test_a_launch_sends_the_planned_request_once_and_tags_everything(account):
    before = account.sim.mutations()
    plan = account.plan(P5, name="train", tag=("team=a b",), volume_size=200)
    assert account.sim.mutations() == before
    assert not errors(plan)
    assert not warnings(plan)

    cluster = account.launch(plan)
    (sent,) = account.sent
    sent["NetworkInterfaces"][0]["Groups"].remove(cluster.ssh_group_id)
    assert sent == plan.request
    assert sent["MetadataOptions"]["HttpTokens"] == "required"
    assert "InstanceInitiatedShutdownBehavior" not in sent
    assert [node.name for node in cluster.nodes] == ["node-0", "node-1"]
    assert [bool(node.public_address) for node in cluster.nodes] == [True, False]
    assert find_cluster(account.aws, None) == cluster
    assert cluster.hourly_usd == plan.hourly_usd > 0
    assert private_key_path(cluster.id).stat().st_mode & 0o777 == 0o600
    assert [(rule["FromPort"], rule["IpRanges"]) for rule in ingress_of(account, cluster)] == [
        (22, [{"CidrIp": "127.0.0.1/32"}])
    ]

    ours = [{"Name": "tag:efalaunch:id", "Values": [cluster.id]}]
    volumes = account.ec2.describe_volumes(Filters=ours)["Volumes"]
    assert [(v["Size"], v["VolumeType"], v["Encrypted"]) for v in volumes] == [
        (200, "gp3", True)
    ] * 2
    everything = [
        *account.instances(cluster),
        *volumes,
        *account.ec2.describe_network_interfaces(Filters=ours)["NetworkInterfaces"],
        *account.ec2.describe_addresses(Filters=ours)["Addresses"],
        *account.ec2.describe_key_pairs(Filters=ours)["KeyPairs"],
        *account.ec2.describe_security_groups(Filters=ours)["SecurityGroups"],
    ]
    assert [tags_of(item)["team"] for item in everything] == ["a b"] * (2 + 2 + 64 + 3)

    assert all(len(node.topology) == 3 for node in with_topology(account.aws, cluster).nodes)
    assert hardware_of(account.aws, cluster).efa_devices == 32
    context, (efa,) = describe_context(account.aws, cluster), plan.security_groups
    assert context["image_name"] == plan.image.name
    assert context["security_groups"] == f"{efa} (all traffic from {efa}, to {efa})"
    account.sim.deny("ec2:DescribeInstanceTopology")
    assert with_topology(account.aws, cluster) == cluster
    assert "name-in-use" in errors(account.plan(name="train"))


def test_a_poll_that_finds_nothing_does_not_go_through_the_cluster_five_at_a_time(account):
    account.sim.add_faults("unreachable")
    cluster = account.launch(count=16)
    account.calls.clear()
    assert not any_instance(account.aws, cluster.id, ["pending"])
    assert account.calls == {"DescribeInstances": 2}
    last = max(node.instance_id for node in cluster.nodes)  # The simulator pages in this order.
    account.ec2.terminate_instances(InstanceIds=[last])
    assert any_instance(account.aws, cluster.id, ["shutting-down", "terminated"])


def test_the_topology_of_more_than_twenty_nodes_takes_one_call(account):
    account.sim.add_faults("unreachable")
    cluster = account.launch(type="g6e.8xlarge", count=21)
    assert all(len(node.topology) == 3 for node in with_topology(account.aws, cluster).nodes)
    assert account.calls["DescribeInstanceTopology"] == 1


def test_a_node_that_ec2_ends_while_it_boots_is_reported_with_the_reason(account):
    cluster = account.launch()
    access = AccessOptions(ssh_port=int(account.sim.env["EFALAUNCH_SSH_PORT"]), connect_timeout=15)
    with open_cluster(account.aws, cluster, access, account.notes) as shell:
        assert shell.run("node-0", "true", timeout=120).ok
        account.ec2.terminate_instances(InstanceIds=[cluster.nodes[1].instance_id])
        account.aws.clock.skipped += 60
        outcome = shell.run("node-1", "true", timeout=120)
    assert outcome.trouble == "unreachable"
    assert "Client.UserInitiatedShutdown" in outcome.detail


def test_allow_opens_the_ports_that_the_launch_opened(account):
    cluster = account.launch(access={"ssh_port": 2222})
    newcomer = AccessOptions(ssh_cidr="203.0.113.7", ssh_port=2222)
    assert [allow_caller(account.aws, cluster, newcomer)[1] for _ in range(2)] == [True, False]
    admitted = {rule["FromPort"]: len(rule["IpRanges"]) for rule in ingress_of(account, cluster)}
    assert admitted == {22: 2, 2222: 2}


def test_calls_do_not_grow_with_the_cluster(account):
    def calls(count):
        account.reset()
        cluster = account.launch(count=count)
        assert [node.name for node in cluster.nodes] == [f"node-{n}" for n in range(count)]
        del account.calls["DescribeInstances"]  # Polling and paging.
        account.calls.pop("GetCallerIdentity", None)
        return account.calls.copy()

    account.sim.add_faults("unreachable")
    few = calls(2)
    assert few["RunInstances"] == 1
    assert few.total() < 35
    assert calls(12) == few


@pytest.mark.parametrize(
    ("wanted", "architecture", "name", "user"),
    [
        (None, "x86_64", "Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04)", "ubuntu"),
        (None, "arm64", "ARM64 Base OSS Nvidia Driver GPU AMI (Ubuntu 24.04)", "ubuntu"),
        ("AL2023", "x86_64", "Base OSS Nvidia Driver GPU AMI (Amazon Linux 2023)", "ec2-user"),
        ("pytorch", "x86_64", "PyTorch 2.13 (Ubuntu 26.04)", "ubuntu"),
        ("pytorch-2.13", "x86_64", "PyTorch 2.13 (Ubuntu 26.04)", "ubuntu"),
        ("pytorch-ubuntu-24.04", "x86_64", "PyTorch 2.10 (Ubuntu 24.04)", "ubuntu"),
        ("pytorch-2.7", "arm64", "PyTorch 2.7 (Ubuntu 22.04)", "ubuntu"),
        (SEED_PATTERN, "x86_64", "PyTorch 2.0.1 (Amazon Linux 2) 20231003", "ec2-user"),
    ],
)
def test_images_are_amazons_newest_with_or_without_ssm(account, wanted, architecture, name, user):
    image = resolve_image(account.aws, wanted, architecture)
    assert name in image.name
    assert (image.amazon, image.architecture, image.login_user) == (True, architecture, user)
    account.sim.deny("ssm:*")
    assert resolve_image(account.aws, wanted, architecture) == image
    assert resolve_image(account.aws, image.id, architecture) == image


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"type": "p5.48xlage"}, "Did you mean p5.48xlarge"),
        ({"type": "t3.micro"}, "no EFA"),
        ({"name": "a b"}, "cannot be a cluster's name"),
        ({"ami": "ami-0123456789abcdef0"}, "No x86_64 image"),
        ({"ami": "pytorch-1.1"}, "No x86_64 image"),
        ({"zone": "us-west-9z"}, "no subnet in the zone"),
        ({"subnet": ("subnet-0123456789abcdef0",)}, "cannot be found"),
        ({"security_group": ("default",)}, "not an id"),
        ({"capacity_reservation": "cr-0123456789abcdef0"}, "no capacity reservation"),
        ({"capacity_reservation": ""}, "is empty"),
        ({"capacity_reservation": "cr-1", "spot": True}, "not both"),
        ({"instance_profile": "arn:aws:iam::123456789012:role/x"}, "not its role"),
        ({"user_data": Path("missing.sh")}, "Cannot read"),
    ],
)
def test_bad_input_is_refused_with_a_next_step(account, options, complaint):
    with pytest.raises(UsageError, match=complaint) as refusal:
        account.plan(**options)
    assert refusal.value.remedy


def test_preflight_gives_every_problem_at_once_and_nothing_is_made(account, quota):
    arm = resolve_image(account.aws, None, "arm64").id
    account.sim.add_faults("no-egress-rule")
    account.sim.deny("ec2:AllocateAddress")
    for code, value in {P_QUOTA: 192, "L-0263D0A3": 0, "L-DF5E4CA3": 99, "L-7A658B76": 0}.items():
        quota(code, value)
    plan = account.plan(P5, 256, nic_layout="efa", ami=arm, volume_size=9, placement_group="nope")
    found = errors(plan)
    assert found.keys() >= {
        *("no-egress-rule", "subnet-full", "image-architecture", "volume-too-small"),
        *("vcpu-quota", "address-quota", "interface-quota", "storage-quota"),
        *("placement-group-missing", "permission-denied"),
    }
    assert "egress rule that allows all traffic to itself" in found["no-egress-rule"].summary
    assert "49152 vCPUs" in found["vcpu-quota"].summary
    assert P_QUOTA in found["vcpu-quota"].summary
    before = account.sim.mutations()
    with pytest.raises(UsageError) as refusal:
        account.launch(plan)
    assert len(refusal.value.findings) == len(found)
    assert account.sim.mutations() == before


def test_a_check_that_may_not_run_is_a_warning(account):
    account.sim.deny("servicequotas:*", "pricing:*", "ec2:DescribeRouteTables")
    plan = account.plan(ami=SEED_PATTERN)
    assert not errors(plan)
    assert warnings(plan).keys() == {"check-skipped", "cost-unknown", "image-deprecated"}
    assert plan.hourly_usd is None
    assert "max-cost-unknown" in errors(account.plan(max_cost=10))


def test_a_zone_that_lacks_the_type_is_refused_with_those_that_have_it(account):
    plan = account.plan()
    (lacking, *_) = plan.passed_over
    refusal = errors(account.plan(zone=lacking))["type-not-offered"]
    assert plan.placements[0].zone in refusal.remedy


def test_options_that_need_a_missing_route_are_refused(account):
    assert errors(account.plan(conda="pytorch")).keys() == {"no-internet-route"}
    assert not errors(account.plan(count=1, conda="pytorch", pulls=True))
    assert "no-registry-route" in warnings(account.plan(pulls=True))
    assert "no-registry-route" not in warnings(account.plan(count=1, pulls=True))
    assert errors(account.plan(access={"connect": "eice"})).keys() == {"no-connect-endpoint"}
    wide = {"ssh_cidr": "0.0.0.0/0"}
    assert "open-to-world" in warnings(account.plan(access=wide))
    assert "open-to-world" in errors(account.plan(access=wide | {"connect": "private"}))


def test_the_private_route_has_no_address_and_admits_only_the_vpc(account):
    cluster = account.launch(access={"connect": "private", "ssh_cidr": None})
    assert not any(node.public_address for node in cluster.nodes)
    vpc = account.ec2.describe_vpcs(VpcIds=[cluster.vpc_id])["Vpcs"][0]
    (rule,) = ingress_of(account, cluster)
    assert rule["IpRanges"] == [{"CidrIp": vpc["CidrBlock"]}]


def test_the_deadline_is_the_shortest_asked_for(account):
    hourly = account.plan().hourly_usd
    assert account.plan(default_ttl=900).ttl == 900
    plan = account.plan(max_cost=hourly * 2, ttl=86400, default_ttl=9000)
    assert plan.ttl == pytest.approx(7200)
    assert "deadline-short" in warnings(plan)


def test_a_clusters_whole_life_fits_the_operator_policy_and_eventual_consistency(account):
    account.sim.add_faults("eventual-consistency")
    account.sim.enforce_operator_policy()
    try:
        plan, before = account.plan(spot=True, ttl=3600), account.launched()
        assert not warnings(plan)
        cluster = account.launch(plan)
        assert len(cluster.nodes) == account.launched() - before == 2
        replace_nodes(account.aws, plan, cluster, ["node-0"], account.notes)
        assert not tear_down(account.aws, account.notes, cluster.id).left
    finally:
        account.sim.enforce_operator_policy(False)
    assert account.alive() == []


def test_nodes_whose_every_reply_is_lost_are_found_and_removed(account):
    def lose(**_):
        raise ReadTimeoutError(endpoint_url="http://127.0.0.1")

    plan, before = account.plan(), account.launched()
    with account.on("after-call.ec2.RunInstances", lose), pytest.raises(AwsError):
        account.launch(plan)
    assert account.launched() - before == 2
    assert account.alive() == []


def test_a_node_that_dies_pending_takes_the_others_with_it(account):
    account.sim.add_faults(f"dies-pending@{account.launched() + 1}")
    with pytest.raises(AwsError, match=r"1 of 3 new nodes.*Server\.InternalError"):
        account.launch(count=3)
    assert account.alive() == []

    account.sim.add_faults(f"dies-pending@{account.launched() + 1}")
    cluster = account.launch(count=3, wait=600)
    assert [node.name for node in refresh(account.aws, cluster).nodes] == [
        "node-0",
        "node-1",
        "node-2",
    ]


def test_a_quota_that_fills_after_preflight_is_named_with_the_need(account, quota):
    plan = account.plan(P5)
    quota(P_QUOTA, 192)
    with pytest.raises(CapacityError, match=f"384 vCPUs.*{P_QUOTA}"):
        account.launch(plan)
    assert len(account.sent) == 1
    assert account.alive() == []


def test_two_launches_with_one_name_leave_one_whole_cluster(account):
    plans, outcomes = [account.plan(name="twin"), account.plan(name="twin")], []

    def race(plan):
        try:
            outcomes.append(account.launch(plan))
        except UsageError as error:
            outcomes.append(error)

    threads = [threading.Thread(target=race, args=[plan]) for plan in plans]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    loser, winner = sorted(outcomes, key=lambda outcome: not isinstance(outcome, UsageError))
    assert "in use" in str(loser)
    assert find_cluster(account.aws, "twin") == winner
    assert len(account.ec2.describe_key_pairs()["KeyPairs"]) == 1
    assert private_key_path(winner.id).exists()


def test_other_peoples_keys_get_in(account, tmp_path):
    for name in ("ann", "ci"):
        pair = generate_key_pair()
        (tmp_path / name).write_bytes(pair.private)
        (tmp_path / name).chmod(0o600)
        (tmp_path / f"{name}-public").write_text(pair.public)
    account.launch(authorize_key=(tmp_path / "ann-public",), access={"ssh_key": tmp_path / "ci"})
    assert "PRIVATE" not in account.sent[0]["UserData"]
    for name in ("ann", "ci"):
        elsewhere = {"EFALAUNCH_STATE_DIR": tmp_path / "elsewhere"}
        done = account.command(
            "exec", "--ssh-key", tmp_path / name, "--", "echo", "in", env=elsewhere
        )
        assert "in" in done.stdout


def test_a_network_of_ones_own_needs_no_stack(bare):
    account, ec2 = bare, bare.ec2
    zone = bare.aws.region + "a"
    with pytest.raises(UsageError, match="infra deploy"):
        account.plan()

    vpc = ec2.create_vpc(CidrBlock="10.9.0.0/16")["Vpc"]["VpcId"]
    subnet = ec2.create_subnet(VpcId=vpc, CidrBlock="10.9.0.0/24", AvailabilityZone=zone)
    group = ec2.create_security_group(GroupName="efa", Description="efa", VpcId=vpc)["GroupId"]
    own = {"subnet": (subnet["Subnet"]["SubnetId"],), "security_group": (group,)}
    assert errors(account.plan(**own, instance_profile="nope")).keys() == {
        *("no-ingress-rule", "no-egress-rule", "no-public-route", "instance-profile-unknown")
    }

    rule = [{"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group}]}]
    ec2.authorize_security_group_ingress(GroupId=group, IpPermissions=rule)
    ec2.authorize_security_group_egress(GroupId=group, IpPermissions=rule)

    def as_in_a_vpc_with_ipv6(parsed, **_):
        everywhere = [{"IpProtocol": "-1", "Ipv6Ranges": [{"CidrIpv6": "::/0"}]}]
        ec2.authorize_security_group_egress(GroupId=parsed["GroupId"], IpPermissions=everywhere)

    plan = account.plan(**own, access={"connect": "private"})
    with account.on("after-call.ec2.CreateSecurityGroup", as_in_a_vpc_with_ipv6):
        account.launch(plan)
    ours = [{"Name": "tag-key", "Values": ["efalaunch:id"]}]
    (ssh_group,) = ec2.describe_security_groups(Filters=ours)["SecurityGroups"]
    assert ssh_group["IpPermissionsEgress"] == []
    account.reset()
    assert [id_ for id_ in account.alive() if id_.startswith(("sg-", "i-", "key-"))] == [group]
