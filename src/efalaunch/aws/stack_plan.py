"""Decide what to ask of CloudFormation, and explain what it answers. Nothing here calls AWS."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from ipaddress import IPv4Network

from efalaunch.aws.zones import Zone
from efalaunch.errors import UsageError
from efalaunch.model import stacks as names
from efalaunch.model.options import require

_DEFAULTS = {
    names.VPC_CIDR_PARAMETER: names.DEFAULT_VPC_CIDR,
    names.PRIVATE_CIDR_PARAMETER: names.DEFAULT_PRIVATE_CIDR,
    names.NAT_PARAMETER: "false",
    names.CONNECT_ENDPOINT_PARAMETER: "false",
}

#: A VPC takes a second block from one of these only if its first is from the same one.
_FAMILIES = tuple(
    map(IPv4Network, ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "198.19.0.0/16"))
)
_DOCKER_BRIDGE = "172.17.0.0/16"

_LOCAL_KEYS = [names.LOCAL_ZONE_PARAMETER.format(n + 1) for n in range(names.MAX_LOCAL_ZONES)]

_OPTIONAL_PARTS = {
    names.NAT_PARAMETER: "the NAT gateway",
    names.CONNECT_ENDPOINT_PARAMETER: "the Instance Connect Endpoint",
}

#: Words of a failed resource's reason, in lower case, and what to do about it.
_REMEDIES = (
    (
        ("maximum number of vpcs", "maximum number of internet gateways"),
        "Delete an unused VPC, or raise the 'VPCs per Region' quota.",
    ),
    (
        ("maximum number of addresses",),
        "Release an Elastic IP, or raise that quota: the NAT gateway needs one.",
    ),
    (
        ("attached to entities",),
        "Detach the operator policy from its users, groups and roles.",
    ),
    (
        ("not authorized", "accessdenied", "access denied", "unauthorized"),
        "Use credentials that may create and delete VPC resources and IAM roles and policies; "
        "the operator policy does not allow that.",
    ),
    (
        ("has dependencies", "dependent object", "in use", "mapped public address"),
        "Remove what still uses it; `efalaunch ls` shows clusters and their leftovers. "
        "GuardDuty, where it is on, adds a VPC endpoint and a security group of its own.",
    ),
    (
        ("notavailableinzone", "availability zone"),
        "Choose another zone with --gateway-zone, after `efalaunch infra destroy`.",
    ),
    (("cidr",), "Choose another --vpc-cidr or --private-cidr."),
)


@dataclass(frozen=True, kw_only=True)
class InfraOptions:
    """What to deploy. None keeps the deployed value, or on a first deployment the default."""

    nat: bool | None = None
    connect_endpoint: bool | None = None
    vpc_cidr: str | None = None
    private_cidr: str | None = None
    #: The first zone, which holds the NAT gateway and the Instance Connect Endpoint.
    gateway_zone: str | None = None
    #: Names or ids of Local Zones to add. "none" removes those that are deployed.
    local_zones: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self.parameters()

    def parameters(self) -> dict[str, str]:
        """The stack parameters that were chosen."""
        chosen = {
            names.NAT_PARAMETER: _word(self.nat),
            names.CONNECT_ENDPOINT_PARAMETER: _word(self.connect_endpoint),
            names.VPC_CIDR_PARAMETER: _block("--vpc-cidr", self.vpc_cidr),
            names.PRIVATE_CIDR_PARAMETER: _block("--private-cidr", self.private_cidr),
        }
        return {key: value for key, value in chosen.items() if value is not None}


@dataclass(frozen=True)
class Failure:
    """A resource that CloudFormation could not create, change or delete."""

    resource: str
    status: str
    reason: str


def _word(flag: bool | None) -> str | None:
    return None if flag is None else str(flag).lower()


def _block(flag: str, text: str | None) -> str | None:
    if text is None:
        return None
    try:
        block = IPv4Network(text.strip())
    except ValueError:
        block = None
    require(
        block and block.prefixlen == 16,
        f"{flag} {text[:40]!r} is not an IPv4 /16.",
        "Give one like 10.42.0.0/16, which holds a /19 for each zone. "
        "To use a smaller network of your own, give `up` --subnet and --security-group.",
    )
    require(
        str(block) != _DOCKER_BRIDGE,
        f"{flag} {block} is the range of Docker's bridge on a DLAMI, so the two would collide.",
        "Give one like 10.42.0.0/16.",
    )
    return str(block)


def plan_parameters(
    options: InfraOptions, zones: Sequence[str], deployed: Mapping[str, str]
) -> dict[str, str]:
    """Every parameter's value. Whatever is `deployed` stays where it is unless chosen otherwise."""
    kept = {key: deployed.get(key, default) for key, default in _DEFAULTS.items()}
    if options.gateway_zone is not None:
        zones = _with_first(options.gateway_zone.strip().lower(), zones, deployed)
    planned = kept | options.parameters() | _place_zones(zones, deployed)
    vpc, private = names.VPC_CIDR_PARAMETER, names.PRIVATE_CIDR_PARAMETER
    if deployed and planned[vpc] != kept[vpc]:
        raise UsageError(
            f"The VPC is {kept[vpc]}, and a VPC's range cannot change.",
            "Run `efalaunch infra destroy` first, or leave --vpc-cidr out.",
        )
    if is_on(planned, names.NAT_PARAMETER):
        require(
            planned[private] == kept[private] or not is_on(kept, names.NAT_PARAMETER),
            f"The private subnets are in {kept[private]}, and their range cannot change.",
            "Deploy with --no-nat first, or leave --private-cidr out.",
        )
        require(
            planned[private] != planned[vpc],
            f"The public and the private subnets cannot both be in {planned[vpc]}.",
            "Give another --private-cidr.",
        )
        require(
            _may_add(IPv4Network(planned[private]), IPv4Network(planned[vpc])),
            f"EC2 does not let a VPC in {planned[vpc]} add {planned[private]}.",
            "Give a --private-cidr in 100.64.0.0/10, which any VPC may add.",
        )
    return planned


def _may_add(second: IPv4Network, first: IPv4Network) -> bool:
    """The VPC guide's restrictions on a second block, as they apply to two different /16s."""
    if str(second) == "172.31.0.0/16" or (str(first), str(second)) == (
        "10.1.0.0/16",
        "10.0.0.0/16",
    ):
        return False
    return all(first.subnet_of(family) for family in _FAMILIES if second.subnet_of(family))


def _with_first(first: str, zones: Sequence[str], deployed: Mapping[str, str]) -> list[str]:
    require(
        first in zones,
        f"--gateway-zone {first[:40]!r} is not a zone of this region.",
        f"Give one of {', '.join(zones)}.",
    )
    current = deployed.get(names.ZONE_PARAMETER.format(1), first)
    require(
        current == first,
        f"The stack's gateway zone is {current}, and moving it would replace subnets.",
        "Run `efalaunch infra destroy` first, or leave --gateway-zone out.",
    )
    return [first, *(zone for zone in zones if zone != first)]


def _place_zones(zones: Sequence[str], deployed: Mapping[str, str]) -> dict[str, str]:
    """New zones go only into empty places: moving a zone would replace its subnets."""
    keys = [names.ZONE_PARAMETER.format(number + 1) for number in range(names.MAX_ZONES)]
    taken = {deployed.get(key) for key in keys}
    new = (zone for zone in zones if zone not in taken)
    placed = {key: deployed.get(key) or next(new, "") for key in keys}
    require(placed[keys[0]], "The region has no Availability Zone to use.", "Try another --region.")
    return placed


def place_local_zones(
    wanted: Sequence[str],
    zones: Sequence[Zone],
    deployed: Mapping[str, str],
    region: str,
    profile: str | None = None,
) -> dict[str, str]:
    """The Local Zones' parameters. One that is deployed keeps its place, and so its subnets."""
    words = " ".join(wanted).replace(",", " ").lower().split()
    require(words or not wanted, "--local-zone is empty.", "Give one like us-east-1-dfw-2a.")
    named = (word for word in words if word != "none")
    adding = dict.fromkeys(_local_zone(word, zones, region, profile) for word in named)
    placed = {key: deployed.get(key, "") for key in _LOCAL_KEYS}
    if "none" in words:
        require(
            not adding,
            "--local-zone none cannot go with another.",
            "Deploy with --local-zone none first.",
        )
        return dict.fromkeys(placed, "")
    new = [name for name in adding if name not in placed.values()]
    free = [key for key, name in placed.items() if not name]
    require(
        len(new) <= len(free),
        f"The stack has room for {names.MAX_LOCAL_ZONES} Local Zones.",
        "Deploy with --local-zone none first, or give `up` your own --subnet and --security-group.",
    )
    return placed | dict(zip(free, new, strict=False))


def _local_zone(word: str, zones: Sequence[Zone], region: str, profile: str | None) -> str:
    local = sorted((zone for zone in zones if zone.local), key=lambda zone: zone.name)
    account = shlex.join(["--region", region, *(["--profile", profile] if profile else [])])
    for zone in local:
        if word in (zone.name, zone.id):
            require(
                zone.opted_in,
                f"The account has not opted in to {zone.name}. Only AWS Support can undo that, "
                "so efalaunch leaves it to you.",
                f"Run `aws ec2 modify-availability-zone-group {account} --group-name "
                f"{zone.group} --opt-in-status opted-in`, then deploy again.",
            )
            return zone.name
    raise UsageError(
        f"--local-zone {word[:40]!r} is not a Local Zone of {region}.",
        f"Give one of {', '.join(zone.name for zone in local)}." if local else "Check --region.",
    )


def is_on(parameters: Mapping[str, str], flag: str) -> bool:
    """Whether an optional part is switched on."""
    return parameters.get(flag) == "true"


def parts_removed(deployed: Mapping[str, str], planned: Mapping[str, str]) -> list[str]:
    """The optional parts that an update takes away, in words."""
    return [
        part
        for flag, part in _OPTIONAL_PARTS.items()
        if is_on(deployed, flag) and not is_on(planned, flag)
    ] + [
        f"the subnets in {deployed[key]}"
        for key in _LOCAL_KEYS
        if deployed.get(key) and not planned.get(key)
    ]


def remedy_for(failures: Iterable[Failure]) -> str:
    """What to do about the first failure that is a known one; empty if none is."""
    for failure in failures:
        for words, remedy in _REMEDIES:
            if any(word in failure.reason.lower() for word in words):
                return remedy
    return ""
