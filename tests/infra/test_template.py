"""What the template builds, for each number of zones and each option."""

import subprocess
from importlib.resources import files
from ipaddress import IPv4Network
from itertools import combinations

import pytest

from efalaunch.aws.stacks import parse_outputs
from efalaunch.errors import UsageError
from tests.infra.templates import TEMPLATE, Resolved, zones

PATH = files("efalaunch.aws") / "templates" / "efalaunch.json"
EVERYTHING = Resolved(**zones(6), Nat="true", ConnectEndpoint="true")


@pytest.mark.parametrize("count", [1, 2, 3, 6])
@pytest.mark.parametrize("nat", [False, True])
def test_each_zone_has_its_own_slash_19_and_placement_group(count, nat):
    stack = Resolved(**zones(count), Nat=str(nat).lower(), VpcCidr="172.20.0.0/16")
    subnets = stack.of_type("AWS::EC2::Subnet")
    found = parse_outputs(stack.outputs)

    assert [zone.name for zone in found.zones] == list(zones(count).values())
    assert len(subnets) == count * (2 if nat else 1)
    blocks = [IPv4Network(subnet["CidrBlock"]) for subnet in subnets.values()]
    assert {block.prefixlen for block in blocks} == {19}
    assert not any(a.overlaps(b) for a, b in combinations(blocks, 2))
    assert stack.of_type("AWS::EC2::PlacementGroup") == {
        zone.placement_group: {"Strategy": "cluster"} for zone in found.zones
    }
    assert len({zone.placement_group for zone in found.zones}) == count
    for zone in found.zones:
        public = subnets[zone.public_subnet_id]
        assert public["AvailabilityZone"] == zone.name
        assert IPv4Network(public["CidrBlock"]).subnet_of(IPv4Network("172.20.0.0/16"))
        assert (zone.private_subnet_id is not None) == nat
        if nat:
            assert subnets[zone.private_subnet_id]["AvailabilityZone"] == zone.name


def test_public_subnets_route_to_the_internet_and_private_ones_to_the_nat():
    associations = EVERYTHING.of_type("AWS::EC2::SubnetRouteTableAssociation").values()
    table_of = {a["SubnetId"]: a["RouteTableId"] for a in associations}
    route_of = {r["RouteTableId"]: r for r in EVERYTHING.of_type("AWS::EC2::Route").values()}
    [nat] = EVERYTHING.of_type("AWS::EC2::NatGateway").values()

    assert "GatewayId" in route_of[table_of[nat["SubnetId"]]]
    for zone in parse_outputs(EVERYTHING.outputs).zones:
        assert "GatewayId" in route_of[table_of[zone.public_subnet_id]]
        assert "NatGatewayId" in route_of[table_of[zone.private_subnet_id]]
        assert "NatBlock" in EVERYTHING.resources[zone.private_subnet_id]["DependsOn"]


@pytest.mark.parametrize("nat", ["false", "true"])
def test_the_s3_endpoint_serves_every_route_table(nat):
    stack = Resolved("eu-west-1", **zones(3, "eu-west-1"), Nat=nat)
    [endpoint] = stack.of_type("AWS::EC2::VPCEndpoint").values()
    assert endpoint["VpcEndpointType"] == "Gateway"
    assert endpoint["ServiceName"] == "com.amazonaws.eu-west-1.s3"
    assert set(endpoint["RouteTableIds"]) == set(stack.of_type("AWS::EC2::RouteTable"))


def test_nothing_is_billed_while_idle_by_default():
    free = """
        InstanceProfile InternetGateway ManagedPolicy PlacementGroup Role Route RouteTable
        SecurityGroup SecurityGroupEgress SecurityGroupIngress Subnet SubnetRouteTableAssociation
        VPC VPCEndpoint VPCGatewayAttachment
    """
    kinds = {r["Type"].split("::")[-1] for r in Resolved(**zones(6)).resources.values()}
    assert kinds == set(free.split())


def test_adding_a_zone_or_an_option_changes_nothing_but_the_s3_endpoint():
    before = Resolved(**zones(2)).resources
    assert [name for name in before if before[name] != EVERYTHING.resources[name]] == ["S3Endpoint"]


def test_the_efa_group_names_itself_both_ways_and_keeps_internet_egress():
    stack = Resolved(**zones(2))
    group = stack.outputs["EfaSecurityGroupId"]
    [ingress] = stack.of_type("AWS::EC2::SecurityGroupIngress").values()
    egress = stack.of_type("AWS::EC2::SecurityGroupEgress")
    [to_self] = [k for k, r in egress.items() if r.get("DestinationSecurityGroupId") == group]
    [to_world] = [k for k, r in egress.items() if r.get("CidrIp") == "0.0.0.0/0"]

    assert ingress["SourceSecurityGroupId"] == group
    for rule in (ingress, *egress.values()):
        assert (rule["GroupId"], rule["IpProtocol"]) == (group, "-1")
    # An inline rule, or one made earlier, would be removed when the self egress is created.
    assert "SecurityGroupEgress" not in stack.resources[group]["Properties"]
    assert to_self in stack.resources[to_world]["DependsOn"]


def test_nothing_is_admitted_by_address():
    rules = [*EVERYTHING.of_type("AWS::EC2::SecurityGroupIngress").values()]
    for group in EVERYTHING.of_type("AWS::EC2::SecurityGroup").values():
        rules += group.get("SecurityGroupIngress", [])
    assert len(rules) == 2
    assert all("SourceSecurityGroupId" in rule for rule in rules)


def test_the_connect_endpoint_can_reach_ssh_on_the_nodes():
    nodes = EVERYTHING.outputs["EfaSecurityGroupId"]
    endpoint = EVERYTHING.resources[EVERYTHING.outputs["ConnectEndpointId"]]["Properties"]
    [group] = endpoint["SecurityGroupIds"]
    [out] = EVERYTHING.resources[group]["Properties"]["SecurityGroupEgress"]
    [into] = [
        rule
        for rule in EVERYTHING.of_type("AWS::EC2::SecurityGroupIngress").values()
        if rule["SourceSecurityGroupId"] == group
    ]
    assert endpoint["PreserveClientIp"] is False
    assert (out["DestinationSecurityGroupId"], out["FromPort"], out["ToPort"]) == (nodes, 22, 22)
    assert (into["GroupId"], into["FromPort"], into["ToPort"]) == (nodes, 22, 22)


def test_nodes_may_read_the_conda_bucket_pull_images_and_use_session_manager():
    [(name, role)] = EVERYTHING.of_type("AWS::IAM::Role").items()
    policy, pulling = role["Policies"]
    login, pull = pulling["PolicyDocument"]["Statement"]
    assert (login["Action"], login["Resource"]) == ("ecr:GetAuthorizationToken", "*")
    assert pull["Action"] == [
        "ecr:BatchCheckLayerAvailability",
        "ecr:BatchGetImage",
        "ecr:GetDownloadUrlForLayer",
    ]
    assert {(s["Action"], s["Resource"]) for s in policy["PolicyDocument"]["Statement"]} == {
        ("s3:ListBucket", "arn:aws:s3:::aws-ml-conda"),
        ("s3:GetObject", "arn:aws:s3:::aws-ml-conda/*"),
    }
    assert role["ManagedPolicyArns"] == ["arn:aws:iam::aws:policy/AmazonSSMManagedInstanceCore"]
    profile = EVERYTHING.resources[EVERYTHING.outputs["InstanceProfileArn"]]
    assert profile["Properties"]["Roles"] == [name]


def test_no_iam_name_would_collide_with_a_second_region():
    for resource in TEMPLATE["Resources"].values():
        fixed = {"RoleName", "InstanceProfileName", "ManagedPolicyName"}
        assert not fixed & set(resource.get("Properties", {}))


def test_the_template_needs_no_bucket_and_no_bootstrap():
    assert len(PATH.read_bytes()) < 51_200
    assert "bootstrap" not in PATH.read_text().lower()


def test_cfn_lint_is_clean():
    lint = subprocess.run(["cfn-lint", str(PATH)], capture_output=True, text=True, timeout=300)
    assert (lint.returncode, lint.stdout) == (0, "")


def test_a_stack_of_a_later_format_is_refused():
    with pytest.raises(UsageError, match="Upgrade efalaunch"):
        parse_outputs({**EVERYTHING.outputs, "FormatVersion": "2"})


def test_a_missing_output_is_named():
    outputs = {k: v for k, v in EVERYTHING.outputs.items() if k != "PlacementGroup3"}
    with pytest.raises(UsageError, match=r"PlacementGroup3.*infra deploy"):
        parse_outputs(outputs)


@pytest.mark.parametrize("nat", [False, True])
def test_local_zones_take_the_last_two_blocks_and_move_nothing(nat):
    chosen = {**zones(6), "Nat": str(nat).lower()}
    local = {"LocalZone1": "us-east-1-dfw-2a", "LocalZone2": "us-east-1-atl-2a"}
    stack = Resolved(**chosen, **local)
    subnets = stack.of_type("AWS::EC2::Subnet")
    found = parse_outputs(stack.outputs).zones[6:]

    assert Resolved(**chosen).resources.items() <= stack.resources.items()
    assert [subnets[zone.public_subnet_id]["AvailabilityZone"] for zone in found] == [
        *local.values()
    ]
    assert [bool(zone.private_subnet_id) for zone in found] == [nat, nat]
    assert len({subnet["CidrBlock"] for subnet in subnets.values()}) == len(subnets)
