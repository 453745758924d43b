"""Regions, owners, endpoints, and what AWS's errors and descriptions are taken to mean."""

import json

import pytest
from botocore.exceptions import ClientError, NoCredentialsError, ReadTimeoutError

from efalaunch.aws.errors import error_code, outcome_unknown, translated
from efalaunch.aws.network import parse_group, way_out
from efalaunch.aws.pricing import parse_price
from efalaunch.aws.session import Aws, owner_of
from efalaunch.errors import EfalaunchError, UsageError
from efalaunch.model.options import AwsOptions


@pytest.mark.parametrize(
    ("resource", "owner"),
    [
        ("user/ann", "user/ann"),
        ("root", "root"),
        ("assumed-role/Admin/ann", "role/Admin/ann"),
        ("assumed-role/AWSReservedSSO_Dev_1/123456789", "role/AWSReservedSSO_Dev_1/123456789"),
        ("assumed-role/Box/i-0123456789abcdef0", "role/Box/i-0123456789abcdef0"),
        ("assumed-role/Admin/botocore-session-1798193233", "role/Admin"),
        ("assumed-role/Ci/run-18446744073-2", "role/Ci"),
    ],
)
def test_an_owner_outlasts_a_session_but_tells_people_apart(resource, owner):
    assert owner_of(f"arn:aws:sts::123456789012:{resource}") == owner


def test_the_region_is_chosen_as_in_the_aws_cli(monkeypatch):
    with pytest.raises(UsageError, match="--region"):
        Aws(AwsOptions())
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    assert Aws(AwsOptions()).region == "us-east-1"
    monkeypatch.setenv("AWS_REGION", "us-west-2")
    assert Aws(AwsOptions()).region == "us-west-2"
    assert Aws(AwsOptions(region="eu-north-1")).region == "eu-north-1"
    with pytest.raises(UsageError, match="--zone"):
        Aws(AwsOptions(region="us-east-1a"))
    with pytest.raises(UsageError, match="--profile"):
        Aws(AwsOptions(profile="missing"))


def test_only_a_stand_in_for_aws_is_reported_as_an_endpoint(monkeypatch):
    options = AwsOptions(region="us-east-1")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://me:secret@127.0.0.1:9")
    assert Aws(options).endpoint == "http://127.0.0.1:9"
    monkeypatch.delenv("AWS_ENDPOINT_URL")  # Reading the endpoint sends nothing.
    assert Aws(options).endpoint is None


def answer(code, status):
    reply = {
        "Error": {"Code": code, "Message": "No."},
        "ResponseMetadata": {"HTTPStatusCode": status},
    }
    return ClientError(reply, "RunInstances")


@pytest.mark.parametrize(
    ("error", "exit_code", "unknown"),
    [
        (answer("UnauthorizedOperation", 403), 2, False),
        (answer("ExpiredToken", 400), 2, False),
        (answer("InsufficientInstanceCapacity", 500), 4, False),
        (answer("VcpuLimitExceeded", 400), 4, False),
        (answer("RequestLimitExceeded", 503), 4, False),
        (answer("InternalError", 500), 4, True),
        (ReadTimeoutError(endpoint_url="http://127.0.0.1:9"), 4, True),
        (NoCredentialsError(), 2, False),
    ],
)
def test_errors_get_an_exit_code_and_say_whether_the_call_may_have_worked(
    error, exit_code, unknown
):
    with pytest.raises(EfalaunchError) as raised, translated("trying"):
        raise error
    assert raised.value.exit_code == exit_code
    assert raised.value.remedy
    assert outcome_unknown(raised.value) == unknown
    assert error_code(raised.value) == error_code(error)


SELF = [{"GroupId": "sg-1", "UserId": "123456789012"}]
WORLD = [{"CidrIp": "0.0.0.0/0"}]


@pytest.mark.parametrize(
    ("rule", "counts"),
    [
        ({"IpProtocol": "-1", "UserIdGroupPairs": SELF}, True),
        ({"IpProtocol": "-1", "FromPort": -1, "ToPort": -1, "UserIdGroupPairs": SELF}, True),
        (
            {
                "IpProtocol": "-1",
                "IpRanges": WORLD,
                "UserIdGroupPairs": [{"GroupId": "sg-2"}, *SELF],
            },
            True,
        ),
        ({"IpProtocol": "-1", "IpRanges": WORLD, "UserIdGroupPairs": []}, False),
        ({"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": "sg-2"}]}, False),
        ({"IpProtocol": "tcp", "FromPort": 0, "ToPort": 65535, "UserIdGroupPairs": SELF}, False),
    ],
)
def test_a_self_rule_is_recognised_in_each_form(rule, counts):
    group = parse_group({"GroupId": "sg-1", "IpPermissionsEgress": [rule]})
    assert ("sg-1" in group.all_out_to) == counts
    assert not group.all_in_from


def test_a_subnet_follows_its_own_route_table_or_else_the_main_one():
    def table(association, **route):
        return {
            "Associations": [association],
            "Routes": [{"DestinationCidrBlock": "0.0.0.0/0", **route}],
        }

    tables = [
        table({"Main": True}, GatewayId="igw-1"),
        table({"SubnetId": "a"}, NatGatewayId="nat-1"),
        table({"SubnetId": "b"}, NatGatewayId="nat-2", State="blackhole"),
    ]
    assert [way_out(tables, subnet) for subnet in "abc"] == ["nat", "none", "gateway"]


def test_a_capacity_blocks_price_of_zero_is_not_the_price():
    def product(usd):
        dimension = {"unit": "Hrs", "pricePerUnit": {"USD": usd}}
        return json.dumps({"terms": {"OnDemand": {"a": {"priceDimensions": {"b": dimension}}}}})

    assert parse_price([product("0.0000000000"), product("55.0400000000")]) == 55.04
    assert parse_price([product("0.0000000000")]) is None
