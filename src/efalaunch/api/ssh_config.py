"""`ssh-config`: an OpenSSH config for a cluster, and the tunnel that such a config may run."""

import os
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from efalaunch.api.account import open_account
from efalaunch.api.variables import with_variables
from efalaunch.aws.session import Aws
from efalaunch.cluster.connect.access import check_access, open_cluster
from efalaunch.cluster.connect.address import ensure_address
from efalaunch.cluster.connect.commands import choose_nodes
from efalaunch.cluster.connect.openssh import ConfigPlan, host_key, route_of
from efalaunch.cluster.connect.relay import relay
from efalaunch.cluster.connect.state import cluster_dir, private_key_path
from efalaunch.cluster.lifecycle.inventory import find_cluster, refresh
from efalaunch.errors import AwsError, UsageError
from efalaunch.model.cluster import Cluster, Node
from efalaunch.model.options import AccessOptions, AwsOptions
from efalaunch.model.progress import Progress
from efalaunch.model.remote import run_repeatable
from efalaunch.util.parallel import fan_out
from efalaunch.util.paths import expand_path
from efalaunch.util.text import name_list


@dataclass(frozen=True)
class SshConfig:
    """An OpenSSH config. `text`, or `str()` of it, is the file, which is also saved as `path`."""

    cluster: str
    route: str
    #: The nodes, by the names that ssh takes.
    hosts: Mapping[str, Node]
    #: Why a node is not in it, by name.
    left_out: Mapping[str, str]
    text: str
    path: Path
    known_hosts: Path

    def __str__(self) -> str:
        return self.text

    @property
    def include(self) -> str:
        """The line for ~/.ssh/config that takes in the saved config of every cluster."""
        return f'Include "{self.path.parents[1]}/*/{self.path.name}"'

    def to_json(self) -> dict[str, Any]:
        """The published form."""
        hosts = [
            {"host": host, "name": n.name, "address": n.address, "instance_id": n.instance_id}
            for host, n in self.hosts.items()
        ]
        return {
            "cluster": self.cluster,
            "route": self.route,
            "hosts": hosts,
            "left_out": dict(self.left_out),
            "config": self.text,
            "path": str(self.path),
            "known_hosts": str(self.known_hosts),
            "include": self.include,
        }


def ssh_config(
    name: str | None = None,
    *,
    access: AccessOptions | None = None,
    aws: AwsOptions | None = None,
    progress: Progress | None = None,
) -> SshConfig:
    """Make and save a config with a host NAME-N for each node, whose host key is pinned."""
    account, access = open_account(aws), with_variables(access or AccessOptions())
    cluster, progress = find_cluster(account, name), progress or Progress()
    route = route_of(cluster, access)
    check_access(access, route)
    left_out = _learn_keys(account, cluster, access, progress)
    if route == "public":
        cluster = ensure_address(account, refresh(account, cluster))
    keys = {
        node: key
        for node in cluster.nodes
        if node.name not in left_out and (key := host_key(cluster.id, node))
    }
    for node in cluster.nodes:
        if node not in keys:
            left_out.setdefault(node.name, "Its host key could not be saved on this machine.")
    reason = next(iter(left_out.values()), "")
    if not keys:
        raise AwsError(f"No host key of {cluster.name} is known. {reason}")
    if left_out:
        progress.warn(f"left out {name_list(left_out)}. {reason}")

    # Editors run ssh in another folder, and without the variables of this shell.
    folder, own = cluster_dir(cluster.id).absolute(), private_key_path(cluster.id).absolute()
    files = {k: expand_path(v).absolute() for k, v in vars(access).items() if isinstance(v, Path)}
    profile = account.options.profile or os.environ.get("AWS_PROFILE")
    plan = ConfigPlan(
        cluster,
        keys,
        replace(access, **files),  # type: ignore[arg-type]
        AwsOptions(region=cluster.region, profile=profile, owner=cluster.owner),
        files.get("ssh_key") or (own if own.exists() else None),
        folder / "known_hosts",
    )
    text, path = plan.config_text(), folder / "ssh_config"
    _save(plan.known_hosts, plan.known_hosts_text())
    _save(path, text)
    if _remove_namesakes(path, text):
        progress.note(f"This replaces the saved config of another cluster named {cluster.name}.")
    hosts = {plan.alias(node): node for node in keys}
    return SshConfig(cluster.name, route, hosts, left_out, text, path, plan.known_hosts)


def _learn_keys(
    account: Aws, cluster: Cluster, access: AccessOptions, progress: Progress
) -> dict[str, str]:
    """Log in to nodes whose whole key is not pinned yet. Returns why that failed, by name."""
    # --known-hosts outranks the pins, and a login brings them into line.
    nodes = choose_nodes(cluster)
    unknown = [n.name for n in nodes if access.known_hosts or not host_key(cluster.id, n)]
    if not unknown:
        return {}
    progress.phase("Reading host keys")
    with open_cluster(account, cluster, access, progress) as shell:
        outcomes = fan_out(lambda name: run_repeatable(shell, name, "# say hello", 60), unknown)
    failed = {name: outcome.reason for name, outcome in outcomes.items() if not outcome.ok}
    if len(failed) == len(nodes) and outcomes[unknown[0]].trouble == "refused":
        raise UsageError(f"Cannot log in to {cluster.name}. {failed[unknown[0]]}")
    return failed


def _save(path: Path, text: str) -> None:
    try:
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            file.write(text)
        Path(file.name).replace(path)
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error.strerror}.",
            "Set EFALAUNCH_STATE_DIR to a folder that you can write.",
        ) from None


def _remove_namesakes(path: Path, text: str) -> bool:
    """ssh takes the first host that matches, which may be of a cluster that was ended elsewhere."""
    title, removed = text.partition("\n")[0].encode(), False
    for other in path.parents[1].glob(f"*/{path.name}"):
        with suppress(OSError):
            if other != path and other.read_bytes().partition(b"\n")[0] == title:
                other.unlink()
                removed = True
    return removed


def tunnel(name: str, instance_id: str, route: str, port: int, aws: AwsOptions) -> None:
    """Join the standard streams to a node's sshd, through Session Manager or an endpoint."""
    account = open_account(aws)
    cluster = find_cluster(account, name)
    node = next((node for node in cluster.nodes if node.instance_id == instance_id), None)
    if node is None:
        again = AwsOptions(region=aws.region, profile=aws.profile).command("ssh-config", name)
        raise UsageError(f"{instance_id} is no longer a node of {name}.", f"Run `{again}` again.")
    relay(account, cluster, node, route, port)
