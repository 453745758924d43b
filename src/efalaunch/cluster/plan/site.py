"""The network that a launch will use: the stack's, the user's own, or some of each."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from efalaunch.aws.network import Subnet, describe_subnets
from efalaunch.aws.session import Aws
from efalaunch.aws.stacks import Stacks, read_stacks
from efalaunch.errors import EfalaunchError, UsageError
from efalaunch.model.options import LaunchOptions, Route, require
from efalaunch.util.text import name_list

#: An interface takes five groups, and one is the cluster's own.
MAX_GROUPS = 4
MAX_SUBNETS = 30


@dataclass(frozen=True)
class Site:
    """Subnets of one VPC, in the order in which to try them."""

    vpc_id: str
    subnets: tuple[Subnet, ...]
    security_groups: tuple[str, ...]
    #: The IamInstanceProfile argument; empty for none.
    profile: Mapping[str, str]
    #: The stack's, by zone.
    placement_groups: Mapping[str, str]
    #: Whether the VPC is the stack's.
    in_stack: bool = False
    #: By zone, for Local Zones.
    border_groups: Mapping[str, str] = field(default_factory=dict)


def parse_ids(given: Sequence[str], prefix: str, flag: str, most: int) -> tuple[str, ...]:
    """Ids from a repeated flag, each of which may be a list."""
    ids = tuple(dict.fromkeys(" ".join(given).replace(",", " ").lower().split()))
    require(ids or not given, f"{flag} is empty.", f"Give an id that starts with {prefix}-.")
    for id_ in ids:
        require(
            re.fullmatch(rf"{prefix}-[0-9a-z]{{1,32}}", id_),
            f"{flag} {id_[:50]!r} is not an id.",
            f"Give one like {prefix}-0123456789abcdef0.",
        )
    require(len(ids) <= most, f"{flag} is given {len(ids)} times.", f"Give up to {most}.")
    return ids


def _profile(given: str | None, stacks: Stacks | None) -> dict[str, str]:
    if given is None:
        return {"Arn": stacks.instance_profile_arn} if stacks else {}
    text = given.strip()
    if text.lower() == "none":
        return {}
    require(
        re.fullmatch(r"(arn:[\w-]+:iam::\d{12}:instance-profile/(\S*/)?)?[\w+=,.@-]{1,128}", text),
        f"--instance-profile {text[:80]!r} is not an instance profile's name or ARN.",
        "Give the profile, not its role: `aws iam list-instance-profiles` lists them.",
    )
    return {"Arn" if text.startswith("arn:") else "Name": text}


def _stacks(aws: Aws, needed: bool) -> Stacks | None:
    if not needed:
        with suppress(EfalaunchError):  # People with their own network may not see CloudFormation.
            return read_stacks(aws)
        return None
    stacks = read_stacks(aws)
    if stacks is None:
        raise UsageError(
            f"The efalaunch stack is not deployed in {aws.region}.",
            "Run `efalaunch infra deploy` or `cdk deploy`, "
            "or give both --subnet and --security-group.",
        )
    return stacks


def find_site(aws: Aws, options: LaunchOptions, route: Route) -> Site:
    """Fill in from the stack whatever the options leave out."""
    subnet_ids = parse_ids(options.subnet, "subnet", "--subnet", MAX_SUBNETS)
    groups = parse_ids(options.security_group, "sg", "--security-group", MAX_GROUPS)
    stacks = _stacks(aws, needed=not (subnet_ids and groups))
    zones = stacks.zones if stacks else ()
    subnet_ids = subnet_ids or tuple(
        (route != "public" and zone.private_subnet_id) or zone.public_subnet_id for zone in zones
    )
    found = describe_subnets(aws, subnet_ids)
    missing = [id_ for id_ in subnet_ids if id_ not in found]
    require(
        not missing,
        f"{name_list(missing)} cannot be found in {aws.region}.",
        "Check --subnet and --region." if options.subnet else "Deploy the stack again.",
    )
    vpcs = sorted({subnet.vpc_id for subnet in found.values()})
    require(len(vpcs) == 1, f"The subnets are in {name_list(vpcs)}.", "Give subnets of one VPC.")
    if stacks and not groups:
        require(
            stacks.vpc_id == vpcs[0],
            f"The stack's security group is not in {vpcs[0]}, where --subnet is.",
            "Give --security-group too.",
        )
        groups = (stacks.security_group_id,)
    return Site(
        vpc_id=vpcs[0],
        subnets=tuple(found[id_] for id_ in subnet_ids),
        security_groups=groups,
        profile=_profile(options.instance_profile, stacks),
        placement_groups={zone.name: zone.placement_group for zone in zones},
        in_stack=stacks is not None and stacks.vpc_id == vpcs[0],
    )
