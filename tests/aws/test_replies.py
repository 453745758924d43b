"""Leaving interfaces out of a reply changes nothing else that botocore reads from it."""

import random

import botocore.session
import pytest
from botocore.parsers import EC2QueryParser

from efalaunch.aws.replies import before_parse, primary_interfaces_only


@pytest.fixture(scope="module")
def parse():
    model = botocore.session.get_session().get_service_model("ec2")
    shape = model.operation_model("DescribeInstances").output_shape

    def parse(xml):
        response = {"body": xml.encode(), "headers": {}, "status_code": 200}
        before_parse(response)
        return EC2QueryParser().parse(response, shape)["Reservations"][0]["Instances"]

    return parse


def interface(card, device):
    slot = "" if card is None else f"<networkCardIndex>{card}</networkCardIndex>"
    return (
        f"<item><networkInterfaceId>eni-{card}-{device}</networkInterfaceId>"
        "<description>&lt;/item&gt;&lt;deviceIndex&gt;1</description>"
        "<groupSet><item><groupId>sg-1</groupId></item><item><groupId>sg-2</groupId></item></groupSet>"
        f"<attachment><deviceIndex>{device}</deviceIndex>{slot}</attachment>"
        "<ipv6AddressesSet/></item>"
    )


def instance(number, slots):
    listed = "".join(interface(*slot) for slot in slots)
    interfaces = f"<networkInterfaceSet>{listed}</networkInterfaceSet>"
    return (
        f"<item><instanceId>i-{number}</instanceId>"
        f"{interfaces if slots else '<networkInterfaceSet/>'}"
        "<tagSet><item><key>Name</key><value>a</value></item></tagSet></item>"
    )


def reply(instances):
    return (
        '<DescribeInstancesResponse xmlns="http://ec2.amazonaws.com/doc/2016-11-15/">'
        f"<reservationSet><item><instancesSet>{''.join(instances)}</instancesSet></item>"
        "</reservationSet></DescribeInstancesResponse>"
    )


@pytest.mark.parametrize("seed", range(20))
def test_only_the_secondary_interfaces_go_and_only_when_asked(parse, seed):
    dice = random.Random(seed)
    slots = [(0, 0), (None, 0), (0, 1), (1, 0), (10, 0), (31, 1)]
    xml = reply(instance(n, dice.sample(slots, dice.randint(0, 6))) for n in range(4))
    xml = xml.replace("><", ">\n  <") if seed % 2 else xml

    expected = parse(xml)
    assert sum(len(each["NetworkInterfaces"]) for each in expected) == xml.count("<attachment>")
    for each in expected:
        each["NetworkInterfaces"] = [
            found
            for found in each["NetworkInterfaces"]
            if found["NetworkInterfaceId"] in ("eni-0-0", "eni-None-0")
        ]
    with primary_interfaces_only():
        assert parse(xml) == expected
