"""Judging a plan before anything is spent. Pure: the survey has done the asking."""

import ipaddress
import math
from collections.abc import Iterator, Mapping

from efalaunch.aws import quotas
from efalaunch.aws.errors import DENIED, error_code, error_message, is_transient, is_unknown_profile
from efalaunch.aws.network import Group
from efalaunch.aws.reservations import Reservation
from efalaunch.cluster.connect.keys import holds_private_key
from efalaunch.cluster.plan.layout import lacks_card_rule
from efalaunch.cluster.plan.request import LaunchPlan
from efalaunch.cluster.plan.survey import Survey, Usage, own_placement_group
from efalaunch.errors import EfalaunchError
from efalaunch.model.findings import Finding
from efalaunch.util.durations import format_duration
from efalaunch.util.text import name_list, plural

#: A large GPU node can take this long to boot.
BOOT_SECONDS = 600

_SUBJECTS = {
    "holder": "whether the name is in use",
    "groups": "the security group's rules",
    "offered_in": "which zones offer the type",
    "ways_out": "the subnets' routes",
    "placement_strategy": "the placement group",
    "has_ssm_endpoint": "the VPC's endpoints",
    "vcpus": "the vCPU quota",
    "addresses": "the Elastic IP quota",
    "interfaces": "the network interface quota",
    "gp3_gib": "the gp3 storage quota",
}


def judge_plan(plan: LaunchPlan, survey: Survey) -> Iterator[Finding]:
    """Every problem at once."""
    yield from _name(plan, survey)
    yield from _groups(plan, survey.groups)
    yield from _image(plan)
    yield from _cards(plan)
    yield from _placement_group(plan, survey)
    yield from _quotas(plan, survey)
    yield from _exposure(plan)
    yield from _cost(plan, survey)
    yield from _idle_reservations(plan, survey)
    if plan.reservation:
        yield from _reservation(plan, plan.reservation)
        yield from _reservation_times(plan, plan.reservation)
    elif plan.market not in plan.instance_type.usage_classes:
        ways = name_list(sorted(plan.instance_type.usage_classes))
        yield Finding(
            id="market-unsupported",
            severity="error",
            summary=f"{plan.instance_type.name} is not sold as {plan.market}, only as {ways}.",
            remedy="Leave --spot out." if plan.options.spot else "Give --capacity-reservation.",
        )
    for question, why in survey.unanswered.items():
        if question in _SUBJECTS:
            summary = f"Could not check {_SUBJECTS[question]}."
            yield Finding(id="check-skipped", severity="warning", summary=summary, evidence=(why,))


def name_taken(name: str, owner: str | None, has_nodes: bool) -> Finding:
    """The refusal of a name that another launch holds."""
    holder = "a cluster" if has_nodes else "a launch under way, or the leftovers of a cluster,"
    return Finding(
        id="name-in-use",
        severity="error",
        summary=f"The name {name} is in use by {holder} of {owner or 'an unknown owner'}.",
        remedy=f"Choose another --name, or remove that one with `efalaunch down {name}`.",
    )


def _name(plan: LaunchPlan, survey: Survey) -> Iterator[Finding]:
    if survey.holder:
        yield name_taken(plan.name, survey.holder.owner, survey.holder.has_nodes)


def _groups(plan: LaunchPlan, groups: Mapping[str, Group] | None) -> Iterator[Finding]:
    if groups is None:
        return
    ids = plan.security_groups
    strays = [id_ for id_ in ids if id_ not in groups or groups[id_].vpc_id != plan.vpc_id]
    if strays:
        yield Finding(
            id="security-group-missing",
            severity="error",
            summary=f"{plan.vpc_id} has no security group {name_list(strays)}.",
            remedy="Give a --security-group of the subnet's VPC.",
        )
        return
    # Every interface is in all of the groups, so a rule in any that names any will do.
    for direction, word, peers, effect in (
        (
            "ingress",
            "from",
            [g.all_in_from for g in groups.values()],
            "A rule for an address range",
        ),
        ("egress", "to", [g.all_out_to for g in groups.values()], "Egress to 0.0.0.0/0"),
    ):
        if not any(found & set(ids) for found in peers):
            yield Finding(
                id=f"no-{direction}-rule",
                severity="error",
                summary=f"The security group {name_list(ids)} has no {direction} rule "
                "that allows all "
                f"traffic {word} itself. {effect} does not match EFA's packets, "
                "so NCCL would hang.",
                remedy=f"Add it: aws ec2 authorize-security-group-{direction} --group-id {ids[0]} "
                f"--ip-permissions 'IpProtocol=-1,UserIdGroupPairs=[{{GroupId={ids[0]}}}]'",
            )
    if plan.options.conda and not any(group.reaches_internet for group in groups.values()):
        yield Finding(
            id="no-internet-route",
            severity="error",
            summary=f"--conda needs the internet, and {name_list(ids)} lets no HTTPS out to it.",
            remedy="Add an egress rule for TCP port 443 to 0.0.0.0/0.",
        )
    if wide := [group.id for group in groups.values() if group.open_to_world]:
        yield Finding(
            id="open-to-world",
            severity="warning",
            summary=f"The security group {name_list(wide)} has a port open to 0.0.0.0/0.",
            remedy="efalaunch does not need it: the cluster's own group admits SSH.",
        )


def _image(plan: LaunchPlan) -> Iterator[Finding]:
    image, instance_type = plan.image, plan.instance_type
    what = f"The image {image.id} ({image.name})"
    another = "Choose another --ami, or leave it out."
    if image.architecture != instance_type.architecture:
        summary = f"{what} is {image.architecture}, and the type is {instance_type.architecture}."
        yield Finding(id="image-architecture", severity="error", summary=summary, remedy=another)
    if image.state != "available" or image.root_gib is None:
        trouble = "has no EBS root volume" if image.state == "available" else f"is {image.state}"
        yield Finding(
            id="image-unusable", severity="error", summary=f"{what} {trouble}.", remedy=another
        )
    elif plan.volume_gib < image.root_gib:
        summary = f"--volume-size {plan.volume_gib} is below the image's {image.root_gib} GiB."
        yield Finding(
            id="volume-too-small",
            severity="error",
            summary=summary,
            remedy=f"Give {image.root_gib} or more.",
        )
    if image.deprecated_at and image.deprecated_at <= plan.planned_at:
        yield Finding(
            id="image-deprecated",
            severity="warning",
            summary=f"{what} has been deprecated since {image.deprecated_at:%Y-%m-%d}, and "
            "gets no fixes.",
            remedy="Leave --ami out for the current one.",
        )
    if image.login_guessed and plan.login_user == image.login_user:
        summary = f"{what} does not name its system, so the login is taken as {image.login_user}."
        yield Finding(
            id="login-user-guessed",
            severity="warning",
            summary=summary,
            remedy="If not, give --ssh-user.",
        )
    # From the DLAMI release notes' lists of supported types.
    if (instance_type.name.startswith("p3dn.") and "OSS Nvidia" in image.name) or (
        instance_type.name.startswith("p6-b300.") and "GPU PyTorch" in image.name
    ):
        yield Finding(
            id="image-unsupported",
            severity="warning",
            summary=f"{what} does not list {instance_type.name} among the types that it supports.",
            remedy="Use a Base image for p6-b300, and one with the proprietary driver for p3dn.",
        )
    if not instance_type.gpus:
        summary = f"{instance_type.name} has no NVIDIA GPU, so NCCL cannot be tested on it."
        yield Finding(id="no-gpus", severity="warning", summary=summary)


def _cards(plan: LaunchPlan) -> Iterator[Finding]:
    if lacks_card_rule(plan.instance_type):
        yield Finding(
            id="cards-unknown",
            severity="warning",
            summary=f"efalaunch has no rule for the network cards of {plan.instance_type.name}, "
            f"and will put an EFA on all {plan.hardware.efa_devices} that take one. On other p6e "
            "types cards share their bandwidth, and AWS uses only some.",
            remedy="Compare `up --dry-run --json` with the EC2 guide's layout for the type. If "
            "they differ, launch the nodes yourself and test them with `verify --hosts`.",
        )


def _placement_group(plan: LaunchPlan, survey: Survey) -> Iterator[Finding]:
    name = own_placement_group(plan.options)
    if survey.placement_strategy == "missing":
        yield Finding(
            id="placement-group-missing",
            severity="error",
            summary=f"There is no placement group {name!r}.",
            remedy="Check --placement-group, or give none.",
        )
    elif survey.placement_strategy not in (None, "cluster"):
        yield Finding(
            id="placement-group-strategy",
            severity="warning",
            summary=f"{name} is a {survey.placement_strategy} placement group, which "
            "keeps nodes apart.",
            remedy="Use one with the cluster strategy.",
        )
    elif (
        plan.options.placement_group is None
        and not plan.reservation
        and plan.count > 1
        and plan.instance_type.takes_cluster_placement
        and "GroupName" not in plan.placements[0].arguments
    ):
        yield Finding(
            id="no-placement-group",
            severity="info",
            summary="No placement group is used, so the nodes may be far apart in the zone.",
            remedy="Give a cluster --placement-group.",
        )


def _quotas(plan: LaunchPlan, survey: Survey) -> Iterator[Finding]:
    count, instance_type = plan.count, plan.instance_type
    interfaces = min(len(placement.layout.interfaces) for placement in plan.placements)
    vcpu_quota = quotas.vcpu_quota(instance_type.name, plan.options.spot)
    demands: list[tuple[str, quotas.Quota | None, Usage | None, int, str, int]] = [
        ("vcpu", vcpu_quota, survey.vcpus, count * instance_type.vcpus, "vCPUs", 1),
        ("address", quotas.ADDRESSES, survey.addresses, 1, "Elastic IP", 1),
        ("interface", quotas.INTERFACES, survey.interfaces, count * interfaces, "interfaces", 1),
        ("storage", quotas.GP3_TIB, survey.gp3_gib, count * plan.volume_gib, "GiB", 1024),
    ]
    for subject, quota, usage, needed, unit, per_quota_unit in demands:
        if quota and usage and usage.used + needed > usage.limit:
            enough = math.ceil((usage.used + needed) / per_quota_unit)
            yield Finding(
                id=f"{subject}-quota",
                severity="error",
                summary=f"The launch needs {needed:.0f} {unit}, and the quota {quota} allows "
                f"{usage.limit:.0f}, with {usage.used:.0f} in use.",
                remedy=f"Free some, or ask for more: {quota.how_to_raise(enough)}",
            )


def _exposure(plan: LaunchPlan) -> Iterator[Finding]:
    for source in plan.ssh_sources:
        if "/" in source and ipaddress.ip_network(source, strict=False).prefixlen == 0:
            yield Finding(
                id="open-to-world",
                severity="warning" if plan.route == "public" else "error",
                summary=f"--ssh-cidr {source} opens SSH to the whole internet.",
                remedy="Give your own address or your network's range.",
            )
    if plan.route == "ssm" and not plan.profile:
        yield Finding(
            id="no-instance-profile",
            severity="warning",
            summary="With no instance profile, Session Manager works only by Default "
            "Host Management.",
            remedy="Give an --instance-profile that has AmazonSSMManagedInstanceCore.",
        )
    if any(holds_private_key(part.body.decode(errors="replace")) for part in plan.user_parts):
        yield Finding(
            id="secret-in-user-data",
            severity="warning",
            summary="--user-data seems to hold a private key, which any process on a "
            "node can read.",
            remedy="Have the script fetch it from Secrets Manager.",
        )


def _cost(plan: LaunchPlan, survey: Survey) -> Iterator[Finding]:
    nodes = f"{plan.count} x {plan.instance_type.name}"
    if plan.hourly_usd is not None:
        price = "current Spot price" if plan.options.spot else "on-demand list price"
        yield Finding(
            id="cost",
            severity="info",
            summary=f"{nodes} cost ${plan.hourly_usd:,.2f} an hour at the {price}.",
        )
    elif plan.market == "capacity-block":
        yield Finding(
            id="cost",
            severity="info",
            summary="The Capacity Block is paid for, so there is no hourly cost.",
        )
    else:
        why = tuple(filter(None, [survey.unanswered.get("prices")]))
        summary = f"The hourly cost of {nodes} is unknown."
        yield Finding(id="cost-unknown", severity="warning", summary=summary, evidence=why)
    if plan.options.max_cost is not None and plan.hourly_usd is None:
        summary = "--max-cost cannot set a deadline without an hourly cost."
        yield Finding(
            id="max-cost-unknown",
            severity="error",
            summary=summary,
            remedy="Give --ttl in its place.",
        )
    if plan.ttl is not None and plan.ttl < BOOT_SECONDS:
        yield Finding(
            id="deadline-short",
            severity="warning",
            summary=f"The deadline is {format_duration(plan.ttl)} after the launch, which "
            "may be before "
            "the nodes have booted.",
            remedy="Raise --ttl or --max-cost.",
        )


def _idle_reservations(plan: LaunchPlan, survey: Survey) -> Iterator[Finding]:
    # EC2 uses even an open one only if the launch happens to land in its zone.
    roomy = [r for r in survey.idle_reservations or () if r.free >= plan.count]
    for reservation in roomy[:1]:
        yield Finding(
            id="reservation-unused",
            severity="warning",
            summary=f"{reservation.id} has room for these nodes in {reservation.zone} "
            "and is already "
            "paid for, but this launch may buy other capacity.",
            remedy=f"To use it, give --capacity-reservation {reservation.id}.",
        )


def _reservation(plan: LaunchPlan, reservation: Reservation) -> Iterator[Finding]:
    def mismatch(summary: str, remedy: str) -> Finding:
        return Finding(
            id="reservation-mismatch",
            severity="error",
            summary=f"{reservation.id} {summary}",
            remedy=remedy,
        )

    options = plan.options
    if reservation.instance_type != plan.instance_type.name:
        yield mismatch(
            f"is for {reservation.instance_type}, not {plan.instance_type.name}.",
            f"Give --type {reservation.instance_type}.",
        )
    if reservation.platform != "Linux/UNIX" and plan.image.amazon and "Deep" in plan.image.name:
        yield mismatch(
            f"is for {reservation.platform}, and a DLAMI is Linux/UNIX.", "Give a matching --ami."
        )
    group = own_placement_group(options)
    if group and not (reservation.placement_group_arn or "").endswith(f"/{group}"):
        yield mismatch(f"is not in the placement group {group}.", "Leave --placement-group out.")
    if reservation.upcoming and 0 < reservation.total < plan.count:
        yield mismatch(f"will hold only {plural(reservation.total, 'instance')}.", "Lower --count.")
    if reservation.state == "active" and reservation.free < plan.count:
        may_free = options.wait is not None and reservation.total >= plan.count
        yield Finding(
            id="reservation-full",
            severity="warning" if may_free else "error",
            summary=f"{reservation.id} has room for {plural(reservation.free, 'instance')} of its "
            f"{reservation.total}, and the launch needs {plan.count}.",
            remedy="Lower --count, or end some of its instances: --wait waits for them to go.",
        )


def _reservation_times(plan: LaunchPlan, reservation: Reservation) -> Iterator[Finding]:
    start, wait = plan.planned_at, plan.options.wait
    if reservation.upcoming:
        start = max(start, reservation.starts_at or start)
        away = (start - plan.planned_at).total_seconds()
        in_time = wait is not None and wait >= away
        yield Finding(
            id="reservation-not-active",
            severity="info" if in_time else "error",
            summary=f"{reservation.id} is {reservation.state}"
            + (f", and starts at {start:%Y-%m-%d %H:%M %Z}." if away else "."),
            remedy=""
            if in_time
            else f"Give --wait {math.ceil(away / 60) + 30}m, or come back then.",
        )
    elif reservation.state != "active":
        summary = f"{reservation.id} is {reservation.state}."
        yield Finding(
            id="reservation-not-active",
            severity="error",
            summary=summary,
            remedy="Give an active reservation.",
        )
        return
    end, deadline = reservation.usable_until, plan.deadline_from(start)
    if end is None:
        return
    summary = f"EC2 starts to terminate the Capacity Block's nodes at {end:%Y-%m-%d %H:%M %Z}"
    if end <= start:
        yield Finding(
            id="block-ending",
            severity="error",
            summary=f"{summary}, which has passed.",
            remedy="Extend the block.",
        )
    elif deadline and end < deadline:
        summary += f", {format_duration((deadline - end).total_seconds())} before the deadline."
        yield Finding(
            id="block-ending",
            severity="warning",
            summary=summary,
            remedy="Extend the block, or plan less work.",
        )
    else:
        yield Finding(id="block-ending", severity="info", summary=f"{summary}.")


def judge_rehearsal(plan: LaunchPlan, refusals: Mapping[str, EfalaunchError]) -> Iterator[Finding]:
    """What the dry runs said. Only a denial is sure to recur in the real call."""
    for action, error in refusals.items():
        code, said = error_code(error), (error_message(error),)
        if code in DENIED:
            yield Finding(
                id="permission-denied",
                severity="error",
                summary=f"You may not call ec2:{action} as this launch needs to.",
                remedy="Ask for the stack's operator policy; with your own profile, "
                "iam:PassRole too.",
                evidence=said,
            )
        elif is_unknown_profile(error):
            yield Finding(
                id="instance-profile-unknown",
                # The stack's exists, so it is only new, and the launch waits for it.
                severity="error" if plan.options.instance_profile else "warning",
                summary="EC2 does not know the instance profile "
                f"{name_list(plan.profile.values())}.",
                remedy="Check its name. If it is new, try again in a minute.",
            )
        elif is_transient(error):
            summary = f"Could not check the permission for ec2:{action}."
            yield Finding(id="check-skipped", severity="warning", summary=summary, evidence=said)
        else:
            summary = f"EC2 refused a dry run of {action} ({code or 'no reply'})."
            yield Finding(id="dry-run-refused", severity="warning", summary=summary, evidence=said)
