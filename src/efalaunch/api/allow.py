"""`allow`: admit another address, or another person's key, to a cluster's SSH."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from efalaunch.api.account import open_account
from efalaunch.api.variables import with_variables
from efalaunch.cluster.connect.access import open_cluster
from efalaunch.cluster.connect.address import allow_caller
from efalaunch.cluster.connect.commands import choose_nodes
from efalaunch.cluster.connect.keys import read_public_keys
from efalaunch.cluster.connect.openssh import route_of
from efalaunch.cluster.connect.people import admit_keys
from efalaunch.cluster.lifecycle.inventory import find_cluster
from efalaunch.errors import ExitCode
from efalaunch.model.options import AccessOptions, AwsOptions
from efalaunch.model.progress import Progress


@dataclass(frozen=True)
class Allowed:
    """The addresses and keys that a cluster now admits."""

    cluster: str
    #: None if keys alone were admitted, on a route that needs no address.
    cidr: str | None
    #: False if it admitted those addresses already.
    added: bool
    #: The lines for authorized_keys, and the nodes that have them.
    keys: list[str] = field(default_factory=list)
    nodes: list[str] = field(default_factory=list)
    #: False if every one of those nodes had the keys already.
    keys_added: bool = False
    #: Why a node did not get the keys, by name.
    failed: Mapping[str, str] = field(default_factory=dict)

    @property
    def exit_code(self) -> ExitCode:
        """What the command exits with."""
        return ExitCode.FAIL if self.failed else ExitCode.OK

    def to_json(self) -> dict[str, Any]:
        """The published form."""
        return asdict(self)


def allow(
    name: str | None = None,
    *,
    authorize_key: Sequence[Path] = (),
    access: AccessOptions | None = None,
    aws: AwsOptions | None = None,
    progress: Progress | None = None,
) -> Allowed:
    """Let SSH in from `ssh_cidr`, by default this machine's address, besides what is admitted.

    The public keys in the files `authorize_key` are added on every node.
    """
    keys = list(dict.fromkeys(key for path in authorize_key for key in read_public_keys(path)))
    account, access = open_account(aws), with_variables(access or AccessOptions())
    cluster, progress = find_cluster(account, name, changing=True), progress or Progress()
    cidr, added = None, False
    public = route_of(cluster, access) == cluster.route == "public"
    if not keys or (cluster.ssh_group_id and (public or access.ssh_cidr)):
        cidr, added = allow_caller(account, cluster, access)
    if cidr == "0.0.0.0/0":
        progress.warn("SSH is now open to the whole internet.")
    if not keys:
        return Allowed(cluster.name, cidr, added)
    progress.phase("Adding keys")
    with open_cluster(account, cluster, access, progress) as shell:
        outcomes = admit_keys(shell, [node.name for node in choose_nodes(cluster)], keys)
    return Allowed(
        cluster.name,
        cidr,
        added,
        keys=keys,
        nodes=[node for node, outcome in outcomes.items() if outcome.ok],
        keys_added=any("added" in outcome.stdout.split() for outcome in outcomes.values()),
        failed={node: outcome.reason for node, outcome in outcomes.items() if not outcome.ok},
    )
