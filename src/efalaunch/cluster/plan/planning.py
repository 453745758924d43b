"""From options to a plan with its preflight findings, creating nothing."""

import re
from dataclasses import replace

from efalaunch.aws.access import ssh_ports
from efalaunch.aws.errors import is_unknown_profile
from efalaunch.aws.images import resolve_image
from efalaunch.aws.instance_types import describe_type
from efalaunch.aws.network import connect_endpoint_groups, vpc_ranges
from efalaunch.aws.permissions import rehearse
from efalaunch.aws.reservations import Reservation, describe_reservation
from efalaunch.aws.session import Aws
from efalaunch.aws.zones import border_groups
from efalaunch.cluster.connect.access import check_access
from efalaunch.cluster.connect.caller import caller_cidr
from efalaunch.cluster.connect.keys import generate_key_pair, public_half, read_public_keys
from efalaunch.cluster.plan import naming
from efalaunch.cluster.plan.layout import choose_layout
from efalaunch.cluster.plan.placement import choose_placements, registry_warnings, wanted_subnets
from efalaunch.cluster.plan.preflight import judge_plan, judge_rehearsal
from efalaunch.cluster.plan.request import LaunchPlan
from efalaunch.cluster.plan.site import find_site, parse_ids
from efalaunch.cluster.plan.survey import take_survey
from efalaunch.cluster.plan.userdata import authorize_part, read_user_data
from efalaunch.errors import EfalaunchError, UsageError
from efalaunch.model import tags
from efalaunch.model.findings import Finding, worst_first
from efalaunch.model.options import AccessOptions, LaunchOptions, Route, require
from efalaunch.model.progress import Progress
from efalaunch.util.durations import MAX_SECONDS, format_duration

#: The largest gp3 volume.
MAX_VOLUME_GIB = 65536
#: How long preflight gives a new instance profile to reach EC2.
PROFILE_SECONDS = 10

_JUMP_NOT_ADMITTED = Finding(
    id="ssh-source",
    severity="warning",
    summary="SSH will come from the jump host, but only this machine's address is admitted.",
    remedy="Give the jump host's public address as --ssh-cidr.",
)


def plan_launch(
    aws: Aws,
    options: LaunchOptions,
    access: AccessOptions,
    progress: Progress,
    default_ttl: float | None = None,
    *,
    pulls: bool = False,
) -> LaunchPlan:
    """Input that leaves nothing to plan is raised; all other problems are in `preflight`.

    `pulls` says that the nodes will need a container registry.
    """
    _check_options(options, access)
    if options.name is not None:
        naming.check_name(options.name)
    user_tags = naming.parse_tags(options.tag)
    user_parts = read_user_data(options.user_data) if options.user_data else []
    keys = [key for path in options.authorize_key for key in read_public_keys(path)]
    keys += [public_half(access.ssh_key)] if access.ssh_key else []
    route: Route = access.connect or ("private" if access.jump else "public")
    check_access(access, route)

    progress.phase("Preflight")
    owner = aws.owner
    reservation = _reservation(aws, options)
    type_name, count = type_and_count(options, reservation)
    implied = _partly_used(reservation) if reservation and options.count is None else []
    options = replace(options, type=type_name, count=count)
    name, cluster_id = naming.new_identity(options.name, type_name.strip())
    instance_type = describe_type(aws, type_name)
    choose_layout(instance_type, options.nic_layout, count)
    site = find_site(aws, options, route)
    subnets = wanted_subnets(aws.region, aws.options, site, options, reservation)
    pools = border_groups(aws, (subnet.zone for subnet in subnets))
    site = replace(site, subnets=subnets, border_groups=pools)
    image = resolve_image(aws, options.ami, instance_type.architecture)
    survey = take_survey(aws, name, options, route, instance_type, site, reservation)
    choice = choose_placements(options, count, route, instance_type, site, reservation, survey)
    ssh_sources, access_findings = _ssh_sources(aws, route, access, site.vpc_id)
    login_user = access.ssh_user or image.login_user
    plan = LaunchPlan(
        name=name,
        id=cluster_id,
        options=options,
        count=count,
        planned_at=aws.clock.now(),
        instance_type=instance_type,
        image=image,
        login_user=login_user,
        route=route,
        vpc_id=site.vpc_id,
        placements=choice.placements,
        passed_over=choice.passed_over,
        security_groups=site.security_groups,
        profile=site.profile,
        reservation=reservation,
        tags={
            "Name": name,
            **user_tags,
            tags.CLUSTER: name,
            tags.CLUSTER_ID: cluster_id,
            tags.OWNER: owner,
            tags.FORMAT: tags.FORMAT_VERSION,
        },
        key=generate_key_pair(),
        ssh_ports=ssh_ports(access.ssh_port),
        ssh_sources=tuple(ssh_sources),
        own_parts=(authorize_part(login_user, list(dict.fromkeys(keys))),) if keys else (),
        user_parts=tuple(user_parts),
        ttl=None,
    )
    plan = replace(plan, ttl=time_to_live(options, plan.hourly_usd, default_ttl))
    findings = [
        *judge_plan(plan, survey),
        *choice.findings,
        *access_findings,
        *implied,
        *(registry_warnings(plan, site, survey) if pulls else ()),
        *_cut_short(plan.ttl, default_ttl),
    ]
    findings += _rehearsal(aws, plan, refused=any(f.severity == "error" for f in findings))
    return replace(plan, preflight=tuple(worst_first(findings)))


def type_and_count(options: LaunchOptions, reservation: Reservation | None) -> tuple[str, int]:
    """What to launch. A reservation implies its type, and every place that is free in it."""
    type_name, count = options.type, options.count
    if reservation:
        type_name = reservation.instance_type if type_name is None else type_name
        # With no place free it implies its size, and preflight says that it is full or not active.
        count = count or reservation.free or reservation.total
        require(
            count,
            f"{reservation.id} is {reservation.state}, and shows no instances.",
            "Give --count." if reservation.upcoming else "`efalaunch capacity` lists the others.",
        )
    if type_name is None or count is None:
        raise UsageError(
            "Nothing says what to launch.", "Give --type and --count, or --capacity-reservation."
        )
    return type_name, count


def _partly_used(reservation: Reservation) -> list[Finding]:
    """Nodes that are still shutting down hold their places, and would shrink the next cluster."""
    if not 0 < reservation.free < reservation.total:
        return []
    return [
        Finding(
            id="reservation-partly-used",
            severity="warning",
            summary=f"Only {reservation.free} of the {reservation.total} places in "
            f"{reservation.id} are free, so the cluster will be that small.",
            remedy=f"To wait for the rest, give --count {reservation.total} --wait 30m.",
        )
    ]


def time_to_live(
    options: LaunchOptions, hourly_usd: float | None, default: float | None
) -> float | None:
    """The shorter of --ttl and the time that --max-cost buys."""
    limits = [] if options.ttl is None else [options.ttl]
    if options.max_cost is not None and hourly_usd:
        limits.append(min(options.max_cost / hourly_usd * 3600, MAX_SECONDS))
    return min(limits, default=default)


def _check_options(options: LaunchOptions, access: AccessOptions) -> None:
    require(
        not (options.spot and options.capacity_reservation),
        "Spot Instances cannot use a capacity reservation.",
        "Give --spot or --capacity-reservation, not both.",
    )
    require(
        options.volume_size is None or 1 <= options.volume_size <= MAX_VOLUME_GIB,
        f"--volume-size {options.volume_size} is out of range.",
        f"Give the image's size or more, up to {MAX_VOLUME_GIB} GiB.",
    )
    require(
        access.ssh_user is None or re.fullmatch(r"\w[\w.@-]{0,63}", access.ssh_user, re.ASCII),
        f"--ssh-user {(access.ssh_user or '')[:70]!r} is not a user's name.",
        "Give the image's login user, such as ubuntu.",
    )
    group = options.placement_group
    require(
        group is None or (0 < len(group.strip()) <= 255 and group.isprintable()),
        f"--placement-group {(group or '')[:40]!r} is not a name.",
        "Give a placement group's name, or none.",
    )


def _reservation(aws: Aws, options: LaunchOptions) -> Reservation | None:
    # An empty value is refused: a script's unset variable must not buy on-demand instead.
    if options.capacity_reservation is None:
        return None
    given = options.capacity_reservation.rpartition(":capacity-reservation/")[2]
    return describe_reservation(aws, parse_ids([given], "cr", "--capacity-reservation", 1)[0])


def _ssh_sources(
    aws: Aws, route: Route, access: AccessOptions, vpc_id: str
) -> tuple[list[str], list[Finding]]:
    """Whom the cluster's own group admits. Nodes reach each other through the EFA group."""
    try:
        if route == "public":
            by_jump = access.jump and not access.ssh_cidr
            return [caller_cidr(access)], [_JUMP_NOT_ADMITTED] if by_jump else []
        if route == "private":
            given = [caller_cidr(access)] if access.ssh_cidr else []
            inside = vpc_ranges(aws, vpc_id) if access.jump or not given else []
            return list(dict.fromkeys(given + inside)), []
        if route == "ssm":  # The agent connects to sshd from the node itself.
            return [], []
        groups = connect_endpoint_groups(aws, vpc_id)
    except EfalaunchError as error:
        return [], [
            Finding(id="ssh-source", severity="error", summary=error.message, remedy=error.remedy)
        ]
    if groups is not None:
        return groups, []
    summary = f"{vpc_id} has no Instance Connect Endpoint, which --connect eice needs."
    remedy = "Run `efalaunch infra deploy --connect-endpoint`, or make one in your own VPC."
    return [], [Finding(id="no-connect-endpoint", severity="error", summary=summary, remedy=remedy)]


def _cut_short(ttl: float | None, needed: float | None) -> list[Finding]:
    if ttl is None or needed is None or ttl >= needed:
        return []
    summary = (
        f"The deadline leaves {format_duration(ttl)}, and the run may need up to "
        f"{format_duration(needed)}."
    )
    return [
        Finding(
            id="deadline-short",
            severity="warning",
            summary=summary,
            remedy="Raise --ttl or --max-cost.",
        )
    ]


def _rehearsal(aws: Aws, plan: LaunchPlan, refused: bool) -> list[Finding]:
    for _ in aws.clock.tries(PROFILE_SECONDS, first=2):
        refusals = rehearse(
            aws,
            plan.request,
            cluster_tags=plan.tags,
            public_key=plan.key.public,
            group_name=naming.group_name(plan.id),
            vpc_id=plan.vpc_id,
            with_address=plan.route == "public",
            border_group=plan.placements[0].border_group,
        )
        if not any(map(is_unknown_profile, refusals.values())):
            break
    # A plan with errors is bound to be refused, and EC2 would only repeat one of them.
    return [
        f for f in judge_rehearsal(plan, refusals) if not (refused and f.id == "dry-run-refused")
    ]
