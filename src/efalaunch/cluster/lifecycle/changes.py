"""Deciding which nodes a repair ends, launches and tests.

Each decision starts from what EC2 shows now, so a command that was cut short is finished by
running it again, and one that had finished has nothing left to do.
"""

from dataclasses import dataclass, replace

from efalaunch.cluster.connect.commands import NodeChoice, choose_nodes, pick_nodes
from efalaunch.cluster.lifecycle.census import Census
from efalaunch.cluster.plan.naming import node_name
from efalaunch.errors import UsageError
from efalaunch.model.cluster import Cluster, Node
from efalaunch.model.options import MAX_NODES, require
from efalaunch.util.text import name_list, plural

#: A place for a new node, as the nodes that had it before, oldest first. A new place has none.
Seat = tuple[Node, ...]


@dataclass(frozen=True)
class Change:
    """What a repair is about to do."""

    cluster: Cluster
    #: How many nodes the cluster should have afterwards.
    count: int
    ending: tuple[Node, ...] = ()
    seats: tuple[Seat, ...] = ()
    rebooting: tuple[Node, ...] = ()
    #: Nodes that an earlier repair launched, and did not get to test.
    untested: tuple[str, ...] = ()
    #: Of the nodes that were asked for, those that have a successor already, with its name.
    succeeded: tuple[tuple[str, str], ...] = ()

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to do."""
        work = self.ending or self.seats or self.rebooting or self.untested
        return not work and self.count == self.cluster.count


def plan_replace(census: Census, choice: NodeChoice | None) -> Change:
    """Replace these nodes. None means the bad ones, and any that the cluster has lost."""
    cluster, live = census.cluster, {node.name for node in census.cluster.nodes}
    wanted = {node.name for node in _pick(census, choice)} if choice is not None else census.bad
    # A replacement that failed its tests, and whose own successor is already there.
    wanted |= {name for name in census.untested if census.successor_of(name)}
    chosen = [node for node in _ever(census) if node.name in wanted]
    succeeded = {n.name: name for n in chosen if (name := census.successor_of(n.name))}
    ending = [node for node in chosen if node.name in live]
    seats = [seat_of(census, node) for node in ending if node.name not in succeeded]
    vacant = max(0, cluster.count - (len(live) - len(ending) + len(seats)))
    lost = [node for node in chosen if node.name not in live and node.name not in succeeded]
    require(
        len(lost) <= vacant,
        f"{name_list(node.name for node in lost)} no longer "
        f"{'exists' if len(lost) == 1 else 'exist'}, but {cluster.name} lacks "
        f"{f'only {vacant}' if vacant else 'none'} of its {plural(cluster.count, 'node')}.",
        f"To add nodes, use `efalaunch resize {cluster.name} --count N`.",
    )
    seats += [(node,) for node in lost]
    if choice is None:
        seats += _vacancies(census, vacant)
    return Change(
        cluster,
        cluster.count,
        tuple(ending),
        tuple(seats),
        untested=_untested(census, ending),
        succeeded=tuple(succeeded.items()),
    )


def plan_resize(census: Census, count: int, choice: NodeChoice | None) -> Change:
    """Grow, or shrink by the named nodes, else by bad ones and then the last."""
    cluster, nodes = census.cluster, census.cluster.nodes
    require(
        1 <= count <= MAX_NODES,
        f"--count {count} is out of range.",
        f"Give 1 to {MAX_NODES} nodes. `efalaunch down {cluster.name}` removes them all.",
    )
    surplus = len(nodes) - count
    if choice is not None:
        ending = [node for node in _pick(census, choice) if node in nodes]
        left = len(nodes) - len(ending)
        require(
            left == count,
            f"{cluster.name} has {plural(len(nodes), 'node')}, so --node would leave {left}, "
            f"and --count asks for {count}.",
            "Name just the nodes that should go, or leave out --node.",
        )
    else:
        unfit = census.bad | {node.name for node in nodes if census.successor_of(node.name)}
        unfit |= {node.name for node in nodes if node.state not in ("pending", "running")}
        first_to_go = sorted(nodes, key=lambda node: node.name in unfit)[::-1]
        ending = [node for node in nodes if node in first_to_go[: max(0, surplus)]]
    seats: tuple[Seat, ...] = ((),) * max(0, -surplus)
    return Change(cluster, count, tuple(ending), seats, untested=_untested(census, ending))


def plan_reboot(census: Census, choice: NodeChoice) -> Change:
    """Reboot these nodes, which EC2 does only to running ones."""
    cluster = census.cluster
    nodes = choose_nodes(cluster, choice)
    for node in nodes:
        require(
            node.state == "running",
            f"{node.name} is {node.state}, and only a running node can be rebooted.",
            f"Start it, or use `efalaunch replace {cluster.name} --node {node.name}`.",
        )
    return Change(cluster, cluster.count, rebooting=tuple(nodes))


def seat_of(census: Census, node: Node) -> Seat:
    """The place that a node leaves."""
    return (*census.predecessors.get(node.name, ()), node)


def _ever(census: Census) -> list[Node]:
    """Every node that the cluster has had. Of those that EC2 has forgotten, only names are left."""
    known = {name: Node(name, "") for name in map(node_name, range(census.next_number))}
    earlier = [node for nodes in census.predecessors.values() for node in nodes]
    taken = {node.address for node in census.cluster.nodes}
    for node in (*census.ended, *earlier):
        known[node.name] = replace(node, address="") if node.address in taken else node
    return list((known | {node.name: node for node in census.cluster.nodes}).values())


def _pick(census: Census, choice: NodeChoice) -> list[Node]:
    ever, cluster = _ever(census), census.cluster
    words = [choice] if isinstance(choice, str | int) else list(choice)
    try:
        return pick_nodes(ever, words, cluster.name)
    except UsageError as error:
        # Its remedy would list nodes that are long gone.
        now = f"The nodes are {name_list(node.name for node in cluster.nodes)}."
        raise UsageError(error.message, now) from None


def _vacancies(census: Census, count: int) -> list[Seat]:
    """The places of lost nodes. Which nodes those were is known only while EC2 lists them."""
    ours = {host.node for host in census.retired.hosts}
    lost = [node for node in reversed(census.ended) if not census.successor_of(node.name)]
    seats: list[Seat] = [(node,) for node in sorted(lost, key=lambda node: node.name in ours)]
    return [*seats, *[()] * count][:count]


def _untested(census: Census, ending: list[Node]) -> tuple[str, ...]:
    nodes = census.cluster.nodes
    return tuple(n.name for n in nodes if n.name in census.untested and n not in ending)
