"""A cluster and its nodes, as read back from AWS."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from efalaunch.model.options import Route

Market = Literal["on-demand", "spot", "capacity-block", "interruptible-capacity-reservation"]


@dataclass(frozen=True)
class Node:
    """One machine. Hosts of someone else's cluster have only a name and an address."""

    name: str
    address: str
    instance_id: str | None = None
    state: str = "running"
    public_address: str | None = None
    primary_interface_id: str | None = None
    launched_at: datetime | None = None
    #: Network nodes from the top of the hierarchy down; empty where unknown.
    topology: tuple[str, ...] = ()
    #: The deadline that it was last seen to keep.
    confirmed_deadline: datetime | None = None


@dataclass(frozen=True)
class Cluster:
    """One of our clusters. `nodes` are those not yet terminated, in launch order."""

    name: str
    #: Random, and different for every launch under one name.
    id: str
    owner: str
    region: str
    zone: str
    instance_type: str
    image_id: str
    login_user: str
    route: Route
    vpc_id: str
    subnet_id: str
    created_at: datetime
    nodes: tuple[Node, ...]
    #: How many nodes were asked for.
    count: int
    #: The cluster's own group, which admits SSH.
    ssh_group_id: str | None = None
    node_hourly_usd: float | None = None
    deadline: datetime | None = None
    #: A one-time Spot Instance cannot stop, so its shutdown behaviour cannot be changed.
    market: Market = "on-demand"
    placement_group: str | None = None
    capacity_reservation_id: str | None = None
    #: When EC2 starts to terminate a Capacity Block's nodes. Only `with_block_ends` reads it.
    ends_at: datetime | None = None

    @property
    def prepaid(self) -> bool:
        """Whether its nodes are paid for already, so that running them adds no hourly cost."""
        return self.market == "capacity-block"

    @property
    def deadline_unconfirmed(self) -> tuple[str, ...]:
        """The nodes that are not on record as keeping the deadline, and so may bill past it."""
        if self.deadline is None:
            return ()
        moment = self.deadline.replace(microsecond=0)
        return tuple(node.name for node in self.nodes if node.confirmed_deadline != moment)

    @property
    def hourly_usd(self) -> float | None:
        """What all its nodes cost an hour."""
        return None if self.node_hourly_usd is None else self.node_hourly_usd * len(self.nodes)
