"""Everything that preflight wants to know of the account, asked at once and only read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from efalaunch.aws import network, pricing, quotas
from efalaunch.aws.errors import error_message
from efalaunch.aws.instance_types import InstanceType, zones_offering
from efalaunch.aws.instances import first_instance
from efalaunch.aws.reservations import Reservation, idle_reservations, placement_strategy
from efalaunch.aws.resources import key_pair_tags
from efalaunch.aws.session import Aws
from efalaunch.cluster.plan.naming import key_pair_name
from efalaunch.cluster.plan.site import Site
from efalaunch.errors import EfalaunchError
from efalaunch.model import tags
from efalaunch.model.options import LaunchOptions, Route
from efalaunch.util.parallel import fan_out


@dataclass(frozen=True)
class Usage:
    """A quota's limit and how much of it is taken, in one unit."""

    limit: float
    used: float


@dataclass(frozen=True)
class NameHolder:
    """What already has the name."""

    owner: str | None
    has_nodes: bool


@dataclass(frozen=True, kw_only=True)
class Survey:
    """None is a question that was not asked, or else one that is in `unanswered`."""

    holder: NameHolder | None = None
    groups: Mapping[str, network.Group] | None = None
    offered_in: frozenset[str] | None = None
    ways_out: Mapping[str, network.WayOut] | None = None
    #: Of the placement group that the user named; 'missing' if there is none.
    placement_strategy: str | None = None
    has_ssm_endpoint: bool | None = None
    #: Whether the VPC has a route to another private network, which may be a hub VPC.
    is_peered: bool | None = None
    idle_reservations: Sequence[Reservation] | None = None
    vcpus: Usage | None = None
    addresses: Usage | None = None
    interfaces: Usage | None = None
    gp3_gib: Usage | None = None
    #: For one node, by zone.
    prices: Mapping[str, float | None] | None = None
    #: Why, by the field's name.
    unanswered: Mapping[str, str] = field(default_factory=dict)


def own_placement_group(options: LaunchOptions) -> str | None:
    """The group that the user named, if any."""
    name = (options.placement_group or "").strip()
    return name if name and name.lower() != "none" else None


def _name_holder(aws: Aws, name: str) -> NameHolder | None:
    if instance := first_instance(aws, {tags.CLUSTER: name}):
        return NameHolder(instance.tags.get(tags.OWNER), has_nodes=True)
    key_tags = key_pair_tags(aws, key_pair_name(name))
    return None if key_tags is None else NameHolder(key_tags.get(tags.OWNER), has_nodes=False)


def _list_prices(aws: Aws, type_name: str, tenancy: str, site: Site) -> dict[str, float | None]:
    groups = {subnet.zone: site.border_groups.get(subnet.zone) for subnet in site.subnets}
    prices = {g: pricing.on_demand_price(aws, type_name, tenancy, g) for g in set(groups.values())}
    return {zone: prices[group] for zone, group in groups.items()}


def take_survey(
    aws: Aws,
    name: str,
    options: LaunchOptions,
    route: Route,
    instance_type: InstanceType,
    site: Site,
    reservation: Reservation | None,
) -> Survey:
    """A question that fails loses no other answer."""
    zones = sorted({subnet.zone for subnet in site.subnets})
    tenancy = reservation.tenancy if reservation else "default"
    questions: dict[str, Callable[[], object]] = {
        "holder": lambda: _name_holder(aws, name),
        "groups": lambda: network.describe_groups(aws, site.security_groups),
        "offered_in": lambda: zones_offering(aws, instance_type.name),
        "ways_out": lambda: network.describe_ways_out(
            aws, site.vpc_id, [subnet.id for subnet in site.subnets]
        ),
        "interfaces": lambda: Usage(
            quotas.quota_limit(aws, quotas.INTERFACES), quotas.interfaces_in_use(aws, zones)
        ),
        "gp3_gib": lambda: Usage(
            quotas.quota_limit(aws, quotas.GP3_TIB) * 1024, quotas.gp3_gib_in_use(aws)
        ),
    }
    if options.spot:
        questions["prices"] = lambda: pricing.spot_prices(aws, instance_type.name)
    elif not reservation or reservation.market != "capacity-block":
        questions["prices"] = lambda: _list_prices(aws, instance_type.name, tenancy, site)
    # A reservation's vCPUs were counted against the quota when it was made.
    if not reservation and (quota := quotas.vcpu_quota(instance_type.name, options.spot)):
        questions["vcpus"] = lambda: Usage(
            quotas.vcpu_limit(aws, quota),
            quotas.vcpus_in_use(aws, instance_type, options.spot),
        )
    if not reservation:
        questions["idle_reservations"] = lambda: idle_reservations(aws, instance_type.name)
    if route == "public":
        questions["addresses"] = lambda: Usage(
            quotas.quota_limit(aws, quotas.ADDRESSES), quotas.addresses_in_use(aws)
        )
    if route == "ssm":
        questions["has_ssm_endpoint"] = lambda: network.has_session_manager_endpoint(
            aws, site.vpc_id
        )
        questions["is_peered"] = lambda: network.is_peered(aws, site.vpc_id)
    if group := own_placement_group(options):
        questions["placement_strategy"] = lambda: placement_strategy(aws, group) or "missing"
    return _ask(questions)


def _ask(questions: Mapping[str, Callable[[], object]]) -> Survey:
    unanswered: dict[str, str] = {}

    def ask(name: str) -> Any:
        try:
            return questions[name]()
        except EfalaunchError as error:
            unanswered[name] = error_message(error)
            return None

    answers = fan_out(ask, questions)
    return Survey(**answers, unanswered=dict(sorted(unanswered.items())))
