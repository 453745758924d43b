"""When EC2 will end the clusters that run in Capacity Blocks."""

from collections.abc import Sequence
from dataclasses import replace

from efalaunch.aws.reservations import list_reservations
from efalaunch.aws.session import Aws
from efalaunch.errors import EfalaunchError
from efalaunch.model.cluster import Cluster


def with_block_ends(aws: Aws, clusters: Sequence[Cluster]) -> list[Cluster]:
    """The same clusters with `ends_at`, which stays None where the block cannot be read.

    The end is asked for each time, and kept in no tag, since a block can be extended.
    """
    if not any(cluster.prepaid for cluster in clusters):
        return list(clusters)
    try:
        ends = {block.id: block.usable_until for block in list_reservations(aws)}
    except EfalaunchError:
        return list(clusters)
    return [replace(c, ends_at=ends.get(c.capacity_reservation_id or "")) for c in clusters]
