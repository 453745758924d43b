"""`down`: remove clusters, found again by their tags."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from efalaunch.api.variables import with_variables
from efalaunch.aws.session import Aws
from efalaunch.cluster.lifecycle.listing import Entry, list_clusters, select_for_removal
from efalaunch.cluster.lifecycle.teardown import Removal, remove_listed
from efalaunch.errors import ExitCode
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

    @property
    def exit_code(self) -> ExitCode:
        """What the command exits with."""
        return ExitCode.AWS if self.removal.left else ExitCode.OK

    def to_json(self) -> dict[str, Any]:
        """The published form."""
        return {"clusters": list(self.clusters), **self.removal.to_json()}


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
    account, progress = Aws(with_variables(aws or AwsOptions())), progress or Progress()
    entries = list_clusters(account, progress, name)
    chosen = select_for_removal(entries, account.owner, name, all)
    removal = Removal()
    if chosen:
        if approve:
            approve(chosen)
        removal = remove_listed(account, progress, chosen)
    others = [entry for entry in entries if entry.owner != account.owner and name is None]
    names = tuple(sorted({entry.name for entry in chosen}))
    return Downed(names, removal, account.owner, account.region, tuple(others))
