"""`cp`: copy files and folders to nodes, or from them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from efalaunch.api.account import open_account
from efalaunch.api.variables import with_variables
from efalaunch.cluster.connect.access import open_cluster
from efalaunch.cluster.connect.commands import NodeChoice, choose_nodes
from efalaunch.cluster.connect.openssh import host_key
from efalaunch.cluster.lifecycle.inventory import find_cluster, find_clusters
from efalaunch.cluster.transfer.fetching import Fetch
from efalaunch.cluster.transfer.packing import pack
from efalaunch.cluster.transfer.paths import Direction, read_request
from efalaunch.cluster.transfer.receipt import Receipt
from efalaunch.cluster.transfer.sending import Send
from efalaunch.errors import ExitCode
from efalaunch.model.options import AccessOptions, AwsOptions, require
from efalaunch.model.progress import Progress
from efalaunch.util.durations import MAX_SECONDS
from efalaunch.util.text import name_list

_DEFAULT_TIMEOUT = 24 * 3600


@dataclass(frozen=True)
class Copied:
    """How a copy went on each node."""

    cluster: str
    direction: Direction
    #: By name. Each has `ok`, `error`, `files`, `bytes` and `path`.
    nodes: Mapping[str, Receipt]
    #: The bytes of archives that crossed this machine's link.
    transferred_bytes: int

    @property
    def failed(self) -> list[str]:
        """The nodes for which not everything was copied."""
        return [name for name, receipt in self.nodes.items() if not receipt.ok]

    @property
    def exit_code(self) -> ExitCode:
        """What the command exits with."""
        return ExitCode.FAIL if self.failed else ExitCode.OK

    def to_json(self) -> dict[str, Any]:
        """The published form."""
        nodes = [{"name": name, "ok": each.ok, **vars(each)} for name, each in self.nodes.items()]
        return {**vars(self), "nodes": nodes, "failed": self.failed}


def cp(
    name: str | None = None,
    sources: Sequence[str | os.PathLike[str]] = (),
    destination: str | os.PathLike[str] = "",
    *,
    node: NodeChoice | None = None,
    timeout: float | None = None,
    access: AccessOptions | None = None,
    aws: AwsOptions | None = None,
    progress: Progress | None = None,
) -> Copied:
    """Copy to all nodes or those in `node`, or from them. A path on the nodes starts with `:`.

    Fetched files go into a folder for each node, unless `node` names just one. `timeout` limits
    each transfer, by default to a day.
    """
    given = [sources] if isinstance(sources, str) else sources
    request = read_request([os.fspath(each) for each in given], os.fspath(destination))
    timeout = _DEFAULT_TIMEOUT if timeout is None else timeout
    require(0 < timeout <= MAX_SECONDS, "The timeout is out of range.", "Give 1s to 366d.")
    progress = progress or Progress()
    parcel = pack(request.sources) if request.direction == "to-nodes" else None
    if parcel and parcel.skipped:
        progress.warn(f"left out {name_list(parcel.skipped)}: not files, folders or links.")
    account, access = open_account(aws), with_variables(access or AccessOptions())
    cluster = find_cluster(account, name, changing=parcel is not None)
    nodes = choose_nodes(cluster, node)
    with open_cluster(account, cluster, access, progress) as fleet:
        if parcel:
            keys = partial(host_key, cluster.id)
            send = Send(fleet, nodes, keys, request, parcel, progress, timeout)
            return Copied(cluster.name, request.direction, send.run(), send.transferred)
        fleet.widen()
        fetch = Fetch(request, progress, timeout, apart=node is None or len(nodes) > 1)
        receipts = fetch.run(fleet, [each.name for each in nodes])
        return Copied(cluster.name, request.direction, receipts, fetch.transferred)


def is_cluster(name: str, aws: AwsOptions) -> bool:
    """Whether the region has a cluster of this name, for a command line that could mean a file."""
    return any(cluster.name == name for cluster in find_clusters(open_account(aws)))
