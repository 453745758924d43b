"""Which zones are worth trying, and how the nodes are placed in each."""

import re
from collections import defaultdict
from dataclasses import dataclass

from efalaunch.aws.instance_types import InstanceType
from efalaunch.aws.network import Subnet
from efalaunch.aws.reservations import Reservation
from efalaunch.cluster.plan.layout import Layout, choose_layout
from efalaunch.cluster.plan.request import LaunchPlan, Placement
from efalaunch.cluster.plan.site import Site
from efalaunch.cluster.plan.survey import Survey, own_placement_group
from efalaunch.model.findings import Finding
from efalaunch.model.options import AwsOptions, LaunchOptions, Route, require
from efalaunch.model.stacks import regular_zones
from efalaunch.util.text import name_list, plural

#: A name such as us-east-1-dfw-2a, or an id such as use1-dfw2-az1.
_LOCAL_ZONE = re.compile(r"[a-z-]+-\d+-[a-z]+-\d+[a-z]|[a-z]+\d+-[a-z]+\d+-az\d+")

_USE_NAT = "Run `efalaunch infra deploy --nat`, or give a --subnet that has NAT"
_HUB_ASSUMED = Finding(
    id="no-ssm-route",
    severity="warning",
    summary="The subnet has no NAT, and its VPC no ssmmessages endpoint. --connect ssm will work "
    "only if the nodes reach Session Manager's endpoints in another VPC, such as a hub.",
    remedy="If they do not, give a --subnet that has NAT, or use --connect eice.",
)


@dataclass(frozen=True)
class Choice:
    """Where to try. If nowhere will do, `findings` has errors and `placements` is for show."""

    placements: tuple[Placement, ...]
    passed_over: dict[str, str]
    findings: tuple[Finding, ...]


@dataclass(frozen=True)
class _Objection:
    id: str
    summary: str
    detail: str
    remedy: str


def wanted_subnets(
    region: str,
    account: AwsOptions,
    site: Site,
    options: LaunchOptions,
    reservation: Reservation | None,
) -> tuple[Subnet, ...]:
    """Those in the zone that --zone or the reservation names, or else all.

    The stack's Local Zones are used only when named: they are far away, and priced differently.
    """
    subnets = site.subnets
    if options.zone is not None:
        zone = options.zone.strip().lower()
        subnets = tuple(s for s in subnets if zone in (s.zone, s.zone_id))
        remedy = _how_to_get_a_subnet(account, site, options, zone)
        require(subnets, f"There is no subnet in the zone {zone[:40]!r}.", remedy)
    elif not reservation and not options.subnet:
        return tuple(s for s in subnets if regular_zones(region, [s.zone]))
    if reservation:
        # A reservation may be shared by another account, whose zone names differ from ours.
        subnets = tuple(
            s
            for s in subnets
            if (
                s.zone_id == reservation.zone_id
                if reservation.zone_id
                else s.zone == reservation.zone
            )
        )
        where = f"{reservation.id} is in {reservation.zone or reservation.zone_id}"
        require(subnets or not options.zone, f"{where}, not in --zone.", "Leave --zone out.")
        remedy = _how_to_get_a_subnet(
            account, site, options, reservation.zone or reservation.zone_id
        )
        require(subnets, f"{where}, where there is no subnet.", remedy)
    return subnets


def _how_to_get_a_subnet(account: AwsOptions, site: Site, options: LaunchOptions, zone: str) -> str:
    known = ", ".join(dict.fromkeys(f"{s.zone} ({s.zone_id})" for s in site.subnets))
    if options.subnet:
        return f"There are subnets in {known}. Give a --subnet in the zone."
    if _LOCAL_ZONE.fullmatch(zone):
        deploy = account.command("infra", "deploy", "--local-zone", zone)
        return f"That is a Local Zone. Add it to the stack with `{deploy}`, or give a --subnet."
    return (
        f"There are subnets in {known}. `{account.command('infra', 'deploy')}` adds the region's "
        "new zones; or give a --subnet in the zone."
    )


def choose_placements(
    options: LaunchOptions,
    count: int,
    route: Route,
    instance_type: InstanceType,
    site: Site,
    reservation: Reservation | None,
    survey: Survey,
) -> Choice:
    """Sort the site's subnets into those to try and those that cannot work."""
    every, usable = [], []
    layout_notes: list[Finding] = []
    by_hub: set[str] = set()
    passed_over: dict[str, str] = {}
    objected: defaultdict[tuple[str, str, str], list[str]] = defaultdict(list)
    for subnet in site.subnets:
        layout, why = choose_layout(instance_type, options.nic_layout, count, subnet.free_addresses)
        arguments = _arguments(options, instance_type, site, subnet, reservation)
        price = (survey.prices or {}).get(subnet.zone)
        pool = site.border_groups.get(subnet.zone)
        every.append(
            Placement(subnet.zone, subnet.zone_id, subnet.id, layout, arguments, price, pool)
        )
        online = _is_online(count, route, subnet, layout, survey)
        if route == "ssm" and online is False and survey.has_ssm_endpoint is False:
            by_hub.add(subnet.id)
        objections = [
            *_room_objections(count, instance_type, subnet, layout, survey),
            *_route_objections(options, route, subnet, online, survey),
        ]
        # Preflight cannot see into a hub, but it can see that the stack's VPC has none.
        if subnet.id in by_hub and site.in_stack and survey.is_peered is False:
            objections.append(_no_ssm_route(subnet))
        for objection in objections:
            key = (objection.id, objection.summary, objection.remedy)
            objected[key].append(f"{subnet.zone}: {objection.detail}")
            passed_over.setdefault(subnet.zone, objection.detail)
        if not objections:
            usable.append(every[-1])
            if why and not layout_notes:
                summary = f"The efa-only layout is used in {subnet.zone}, because {why}."
                layout_notes.append(Finding(id="nic-layout", severity="info", summary=summary))
    if not usable:
        # A zone that lacks the type is no problem so long as another one has it.
        somewhere = any(s.zone in (survey.offered_in or ()) for s in site.subnets)
        errors = [
            Finding(id=id_, severity="error", summary=summary, remedy=remedy, evidence=tuple(lines))
            for (id_, summary, remedy), lines in objected.items()
            if not (somewhere and id_ == "type-not-offered")
        ]
        every.sort(key=lambda placement: placement.zone not in (survey.offered_in or ()))
        return Choice(tuple(every), passed_over, tuple(errors))
    for placement in usable:
        passed_over.pop(placement.zone, None)
    usable.sort(key=lambda placement: placement.subnet_id in by_hub)
    doubts = [_HUB_ASSUMED] if usable[-1].subnet_id in by_hub else []
    return Choice(tuple(usable), passed_over, (*doubts, *layout_notes, *_skipped(passed_over)))


def _skipped(passed_over: dict[str, str]) -> list[Finding]:
    return [
        Finding(id="zone-skipped", severity="info", summary=f"{zone} will not be tried: {why}.")
        for zone, why in passed_over.items()
    ]


def _arguments(
    options: LaunchOptions,
    instance_type: InstanceType,
    site: Site,
    subnet: Subnet,
    reservation: Reservation | None,
) -> dict[str, str]:
    arguments = {}
    group = own_placement_group(options)
    if reservation:
        # Its own group or none: ours would not match it, and a Capacity Block takes no group.
        if reservation.tenancy != "default":
            arguments["Tenancy"] = reservation.tenancy
        if options.placement_group is None and reservation.placement_group_arn:
            group = reservation.placement_group_arn.partition(":placement-group/")[2]
    elif options.placement_group is None and instance_type.takes_cluster_placement:
        group = site.placement_groups.get(subnet.zone)
    return arguments | ({"GroupName": group} if group else {})


def _room_objections(
    count: int,
    instance_type: InstanceType,
    subnet: Subnet,
    layout: Layout,
    survey: Survey,
) -> list[_Objection]:
    found = []
    if survey.offered_in is not None and subnet.zone not in survey.offered_in:
        offered = ", ".join(sorted(survey.offered_in))
        found.append(
            _Objection(
                "type-not-offered",
                f"{instance_type.name} is not offered in the zone.",
                f"{instance_type.name} is not offered there",
                f"It is offered in {offered}." if offered else "Choose another --region.",
            )
        )
    needed = layout.addresses * count
    if needed > subnet.free_addresses:
        found.append(
            _Objection(
                "subnet-full",
                f"The subnet has too few free addresses for {plural(count, 'node')}.",
                f"{subnet.id} has {subnet.free_addresses:,} free addresses, of {needed:,} needed",
                "Use --nic-layout efa-only, which takes one address a node."
                if layout.addresses > 1
                else "Give a larger --subnet, or launch fewer nodes.",
            )
        )
    return found


def _is_online(
    count: int, route: Route, subnet: Subnet, layout: Layout, survey: Survey
) -> bool | None:
    """Whether every node would reach the internet. None if the routes could not be read."""
    way_out = (survey.ways_out or {}).get(subnet.id)
    if way_out is None:
        return None
    # EC2 gives a public address only to an instance with a single interface.
    all_public = (subnet.assigns_public_addresses and len(layout.interfaces) == 1) or (
        route == "public" and count == 1
    )
    return way_out == "nat" or (way_out == "gateway" and all_public)


def registry_warnings(plan: LaunchPlan, site: Site, survey: Survey) -> list[Finding]:
    """Warn where nodes could not pull an image. It may be on them already, so it is no error."""
    subnets = {subnet.id: subnet for subnet in site.subnets}
    reasons = [
        f"{place.zone}: {place.subnet_id} has no NAT, and not every node gets a public address"
        for place in plan.placements
        if _is_online(plan.count, plan.route, subnets[place.subnet_id], place.layout, survey)
        is False
    ]
    remedy = f"{_USE_NAT}; and use --connect ssm, eice or private."
    if survey.groups and not any(group.reaches_internet for group in survey.groups.values()):
        remedy = f"Add an egress rule for TCP port 443. {remedy if reasons else ''}".strip()
        reasons.append(f"{name_list(survey.groups)} lets no HTTPS out to the internet")
    warning = Finding(
        id="no-registry-route",
        severity="warning",
        summary="The nodes will have no route to the internet, so --container can pull only from "
        "within the VPC or through ECR's endpoints. A failed pull makes the run inconclusive.",
        remedy=remedy,
        evidence=tuple(reasons),
    )
    return [warning] if reasons else []


def _no_ssm_route(subnet: Subnet) -> _Objection:
    return _Objection(
        "no-ssm-route",
        "The nodes could not reach Session Manager, which --connect ssm needs.",
        f"{subnet.id} has no NAT, and its VPC no ssmmessages endpoint and no route to a hub",
        f"{_USE_NAT}; or use --connect eice.",
    )


def _route_objections(
    options: LaunchOptions, route: Route, subnet: Subnet, online: bool | None, survey: Survey
) -> list[_Objection]:
    way_out = (survey.ways_out or {}).get(subnet.id)
    if way_out is None:
        return []
    found = []
    if route == "public" and way_out != "gateway":
        found.append(
            _Objection(
                "no-public-route",
                "An Elastic IP would be unreachable, as the subnet has no internet gateway.",
                f"{subnet.id} has no route to an internet gateway",
                "Use --connect private, ssm or eice, or --jump, or give a public --subnet.",
            )
        )
    if options.conda and not online:
        found.append(
            _Objection(
                "no-internet-route",
                "--conda needs the internet on every node, and without NAT only a node with "
                "the Elastic IP has it.",
                f"{subnet.id} has no NAT",
                f"{_USE_NAT}; and use --connect ssm, eice or private.",
            )
        )
    return found
