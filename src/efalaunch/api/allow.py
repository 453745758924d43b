"""`allow`: admit another address to a cluster's SSH."""

from dataclasses import asdict, dataclass
from typing import Any

from efalaunch.api.account import open_account
from efalaunch.api.variables import with_variables
from efalaunch.cluster.connect.address import allow_caller
from efalaunch.cluster.lifecycle.inventory import find_cluster
from efalaunch.model.options import AccessOptions, AwsOptions
from efalaunch.model.progress import Progress


@dataclass(frozen=True)
class Allowed:
    """The addresses that a cluster now admits."""

    cluster: str
    cidr: str
    #: False if it admitted them already.
    added: bool

    def to_json(self) -> dict[str, Any]:
        """The published form."""
        return asdict(self)


def allow(
    name: str | None = None,
    *,
    access: AccessOptions | None = None,
    aws: AwsOptions | None = None,
    progress: Progress | None = None,
) -> Allowed:
    """Let SSH in from `ssh_cidr`, by default this machine's address, besides what is admitted."""
    account, access = open_account(aws), with_variables(access or AccessOptions())
    cluster = find_cluster(account, name, changing=True)
    cidr, added = allow_caller(account, cluster, access)
    if cidr == "0.0.0.0/0":
        (progress or Progress()).warn("SSH is now open to the whole internet.")
    return Allowed(cluster.name, cidr, added)
