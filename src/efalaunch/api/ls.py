"""`ls`: every owner's clusters in a region."""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from efalaunch.api.account import open_account
from efalaunch.cluster.lifecycle.blocks import with_block_ends
from efalaunch.cluster.lifecycle.listing import Entry, list_clusters
from efalaunch.model.options import AwsOptions
from efalaunch.model.progress import Progress


@dataclass(frozen=True)
class Listing:
    """What `ls` found. Each entry has a `name`, `owner`, `state`, `cluster` and `leftovers`."""

    region: str
    clusters: tuple[Entry, ...]
    read_at: datetime

    def to_json(self) -> dict[str, Any]:
        """The published form."""
        rows = [entry.to_json(self.read_at) for entry in self.clusters]
        return {"region": self.region, "clusters": rows}


def ls(*, aws: AwsOptions | None = None, progress: Progress | None = None) -> Listing:
    """List every owner's clusters in the region, with their cost, deadline and leftovers."""
    account = open_account(aws)
    entries = list_clusters(account, progress or Progress())
    live = with_block_ends(account, [entry.cluster for entry in entries if entry.cluster])
    by_id = {cluster.id: cluster for cluster in live}
    listed = tuple(replace(entry, cluster=by_id.get(entry.id)) for entry in entries)
    return Listing(account.region, listed, account.clock.now())
