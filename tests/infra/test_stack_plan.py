"""Choosing the stack's parameters."""

from contextlib import nullcontext

import pytest
from hypothesis import given
from hypothesis import strategies as st

from efalaunch.aws.stack_plan import InfraOptions, place_local_zones, plan_parameters
from efalaunch.aws.zones import Zone
from efalaunch.errors import UsageError
from efalaunch.model.stacks import regular_zones
from tests.infra.templates import SECOND_BLOCKS, TEMPLATE

THREE = ["us-east-2a", "us-east-2b", "us-east-2c"]
some_zones = st.lists(
    st.sampled_from([f"us-east-1{c}" for c in "abcdefgh"]), min_size=1, unique=True
)


def placed(parameters):
    return [parameters[f"Zone{n}"] for n in range(1, 7)]


def test_the_defaults_are_the_templates_own():
    defaults = {name: p["Default"] for name, p in TEMPLATE["Parameters"].items()}
    local = place_local_zones((), [], {}, "us-east-1")
    assert plan_parameters(InfraOptions(), ["a"], {}) | local == {**defaults, "Zone1": "a"}


def test_local_and_wavelength_zones_are_left_out():
    names = ["us-west-2-lax-1a", "us-west-2b", "us-west-2-wl1-las-wlz-1", "us-west-2a", "dummy1a"]
    assert regular_zones("us-west-2", names) == ["us-west-2a", "us-west-2b"]


@given(some_zones, some_zones)
def test_a_deployed_zone_never_moves_whatever_the_region_offers_later(earlier, later):
    first = plan_parameters(InfraOptions(), earlier, {})
    second = plan_parameters(InfraOptions(), later, first)
    used = [zone for zone in placed(second) if zone]

    assert all(old in ("", new) for old, new in zip(placed(first), placed(second), strict=True))
    assert len(set(used)) == len(used) == min(6, len({*earlier, *later}))
    assert plan_parameters(InfraOptions(), later, second) == second


def test_options_left_out_keep_their_deployed_values():
    chosen = InfraOptions(nat=True, vpc_cidr=" 10.9.0.0/16\r\n", gateway_zone="US-EAST-2C")
    first = plan_parameters(chosen, THREE, {})
    assert (first["VpcCidr"], first["Nat"]) == ("10.9.0.0/16", "true")
    assert placed(first) == ["us-east-2c", "us-east-2a", "us-east-2b", "", "", ""]
    assert plan_parameters(chosen, THREE, first) == first
    second = plan_parameters(InfraOptions(connect_endpoint=True), THREE, first)
    assert second == {**first, "ConnectEndpoint": "true"}
    assert plan_parameters(InfraOptions(nat=False), THREE, second) == {**second, "Nat": "false"}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"vpc_cidr": "10.1.0.0/16"}, "range cannot change"),
        ({"private_cidr": "10.1.0.0/16"}, "--no-nat first"),
        ({"gateway_zone": "us-east-2b"}, "would replace subnets"),
        ({"gateway_zone": "us-west-2a"}, "Give one of us-east-2a"),
    ],
)
def test_a_change_that_would_replace_subnets_is_refused(options, words):
    deployed = plan_parameters(InfraOptions(nat=True), THREE, {})
    with pytest.raises(UsageError, match=words):
        plan_parameters(InfraOptions(**options), THREE, deployed)


def test_public_and_private_ranges_must_differ():
    with pytest.raises(UsageError, match="another --private-cidr"):
        plan_parameters(InfraOptions(nat=True, vpc_cidr="100.64.0.0/16"), THREE, {})


@pytest.mark.parametrize(("first", "second", "allowed"), SECOND_BLOCKS)
def test_a_second_range_that_ec2_would_refuse_is_refused_before_deploying(first, second, allowed):
    options = InfraOptions(nat=True, vpc_cidr=first, private_cidr=second)
    with nullcontext() if allowed else pytest.raises(UsageError, match="does not let a VPC"):
        assert plan_parameters(options, THREE, {})["PrivateCidr"] == second


def test_dockers_range_is_refused():
    with pytest.raises(UsageError, match="Docker"):
        InfraOptions(vpc_cidr="172.17.0.0/16")


@pytest.mark.parametrize("cidr", ["", "10.0.0.0", "10.0.0.0/20", "10.0.1.0/16", "fd00::/16", "x"])
def test_a_range_must_be_a_slash_16(cidr):
    with pytest.raises(UsageError, match="not an IPv4 /16"):
        InfraOptions(vpc_cidr=cidr)


LOCAL = [
    Zone(f"us-east-1-{city}-2a", f"use1-{city}2-az1", True, True, True, "group", "group")
    for city in ("atl", "dfw", "iah")
]


def test_a_local_zone_keeps_its_place_and_a_new_one_takes_a_free_one():
    deployed = {"LocalZone2": "us-east-1-dfw-2a"}

    def placed(*wanted):
        return list(place_local_zones(wanted, LOCAL, deployed, "us-east-1").values())

    assert placed() == placed("use1-dfw2-az1") == ["", "us-east-1-dfw-2a"]
    assert placed(" US-EAST-1-ATL-2A,use1-atl2-az1") == ["us-east-1-atl-2a", "us-east-1-dfw-2a"]
    assert placed("none") == ["", ""]
    for wanted, why in (
        ("use1-atl2-az1 use1-iah2-az1", "room for 2"),
        ("us-east-1a", "not a Local Zone"),
        ("none use1-atl2-az1", "cannot go with"),
        ("", "empty"),
    ):
        with pytest.raises(UsageError, match=why):
            placed(wanted)
