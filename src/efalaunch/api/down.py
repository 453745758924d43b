"""`down`: remove clusters, found again by their tags."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from efalaunch.api.account import open_account
from efalaunch.cluster.lifecycle.inventory import find_clusters
from efalaunch.cluster.lifecycle.listing import Entry, list_clusters, select_for_removal
from efalaunch.cluster.lifecycle.teardown import Removal, remove_listed
from efalaunch.errors import ExitCode
from efalaunch.model.cluster import Cluster
from efalaunch.model.options import AwsOptions, require
from efalaunch.model.progress import Progress


@dataclass(frozen=True)
class Downed:
    """What `down` found and did."""

    clusters: tuple[str, ...]
    removal: Removal
    owner: str
    region: str
    #: Other owners' clusters, which were left alone.
    others: tuple[Entry, ...]
    #: If the name matched nothing, every owner's clusters that have a running node.
    still_running: tuple[Cluster, ...] = ()

    @property
    def exit_code(self) -> ExitCode:
        """What the command exits with."""
        return ExitCode.AWS if self.removal.left else ExitCode.OK

    def to_json(self) -> dict[str, Any]:
        """The published form."""
        running = [cluster.name for cluster in self.still_running]
        return {"clusters": list(self.clusters), **self.removal.to_json(), "still_running": running}


def down(
    name: str | None = None,
    *,
    all: bool = False,
    aws: AwsOptions | None = None,
    progress: Progress | None = None,
    approve: Callable[[Sequence[Entry]], None] | None = None,
) -> Downed:
    """Remove this owner's cluster of this name, its only one, or `all` of them. Safe to repeat.

    `approve` sees what is about to go, and raises to call it off.
    """
    require(not (all and name is not None), "--all takes no name.", "Give one or the other.")
    account, progress = open_account(aws), progress or Progress()
    entries = list_clusters(account, progress, name)
    chosen = select_for_removal(entries, account.owner, name, all)
    removal = Removal()
    if chosen:
        if approve:
            approve(chosen)
        removal = remove_listed(account, progress, chosen)
    others = [entry for entry in entries if entry.owner != account.owner and name is None]
    names = tuple(sorted({entry.name for entry in chosen}))
    existing = find_clusters(account) if name is not None and not chosen else []
    running = [c for c in existing if any(n.state in ("pending", "running") for n in c.nodes)]
    return Downed(names, removal, account.owner, account.region, tuple(others), tuple(running))
