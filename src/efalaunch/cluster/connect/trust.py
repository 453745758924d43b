"""Letting a cluster's nodes log in to each other, as the user's own mpirun needs."""

import hashlib
import hmac
from collections.abc import Collection, Sequence

from cryptography.hazmat.primitives import serialization as formats
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from efalaunch.cluster.connect.hostfile import host_name
from efalaunch.cluster.connect.hostkeys import load_pins
from efalaunch.cluster.connect.state import private_key_path
from efalaunch.model.cluster import Cluster, Node
from efalaunch.model.findings import Finding
from efalaunch.model.remote import Shell, run_repeatable
from efalaunch.util.parallel import fan_out
from efalaunch.util.text import name_list

_TIMEOUT = 60
# Old OpenSSH reads config lines of 1,024 characters at most.
_HOSTS_PER_LINE = 16
_INCLUDE = "Include efalaunch/config"


def share_node_key(
    shell: Shell,
    cluster: Cluster,
    names: Collection[str] | None = None,
    key: Ed25519PrivateKey | None = None,
) -> list[Finding]:
    """Give these nodes (default: all) a common key, and the host keys of the whole cluster.

    After a replacement, call it for the old nodes too: they have yet to learn the new host keys.
    `key` is the one that those have already, which only the launching machine can derive.
    """
    chosen = [node for node in cluster.nodes if names is None or node.name in names]
    # A host key is known in full only once we have logged in to its node.
    unseen = [node.name for node in chosen if not _known_hosts(cluster, [node])]
    fan_out(lambda name: run_repeatable(shell, name, "# say hello", _TIMEOUT), unseen)
    script = _script(key or _node_key(cluster), cluster.nodes, _known_hosts(cluster, cluster.nodes))
    outcomes = fan_out(
        lambda n: run_repeatable(shell, n, script, _TIMEOUT), [n.name for n in chosen]
    )
    failed = {name: outcome.reason for name, outcome in outcomes.items() if not outcome.ok}
    if not failed:
        return []
    return [
        Finding(
            id="node-key-missing",
            severity="warning",
            summary=f"The key for SSH between nodes did not reach {name_list(failed)}.",
            remedy="Your own mpirun cannot start ranks there until you set up SSH "
            "between the nodes.",
            nodes=tuple(failed),
            evidence=tuple(f"{name}: {reason}" for name, reason in failed.items()),
        )
    ]


def _node_key(cluster: Cluster) -> Ed25519PrivateKey:
    """Derived one way from the cluster's key, so that it is the same each time, yet not stored."""
    try:
        secret = private_key_path(cluster.id).read_bytes()
    except OSError:
        return Ed25519PrivateKey.generate()
    return Ed25519PrivateKey.from_private_bytes(hmac.digest(secret, b"node key", hashlib.sha256))


def _known_hosts(cluster: Cluster, nodes: Sequence[Node]) -> list[str]:
    lines = []
    for node in nodes:
        # One key a node is enough, since ssh asks for a type that it knows. Ed25519's is shortest.
        if pins := [pin for pin in load_pins(cluster.id, node) if pin.key]:
            pin = min(pins, key=lambda pin: pin.type != "ssh-ed25519")
            names = f"{node.address},{host_name(node.address)}"
            lines.append(f"{names} {pin.type} {pin.key}")
    return lines


def _config(nodes: Sequence[Node]) -> str:
    blocks = []
    for start in range(0, len(nodes), _HOSTS_PER_LINE):
        addresses = [node.address for node in nodes[start : start + _HOSTS_PER_LINE]]
        blocks.append(
            f"Host {' '.join([*addresses, *map(host_name, addresses)])}\n"
            "    IdentityFile ~/.ssh/efalaunch/id_ed25519\n"
            "    UserKnownHostsFile ~/.ssh/known_hosts ~/.ssh/efalaunch/known_hosts\n"
        )
    return "".join(blocks)


def _script(key: Ed25519PrivateKey, nodes: Sequence[Node], known_hosts: Sequence[str]) -> str:
    private = key.private_bytes(
        formats.Encoding.PEM, formats.PrivateFormat.OpenSSH, formats.NoEncryption()
    ).decode()
    public = key.public_key().public_bytes(formats.Encoding.OpenSSH, formats.PublicFormat.OpenSSH)
    known = "".join(f"{line}\n" for line in known_hosts)
    return f"""\
# share the node key
set -eu
umask 077
mkdir -p "$HOME/.ssh/efalaunch"
cd "$HOME/.ssh"
put() {{ cat >efalaunch/part && mv -f efalaunch/part "$1"; }}
put efalaunch/id_ed25519 <<'END-OF-FILE'
{private}END-OF-FILE
put efalaunch/known_hosts <<'END-OF-FILE'
{known}END-OF-FILE
put efalaunch/config <<'END-OF-FILE'
{_config(nodes)}END-OF-FILE
touch authorized_keys config
line='{public.decode()} efalaunch-nodes'
grep -qxF "$line" authorized_keys || printf '\\n%s\\n' "$line" >>authorized_keys
grep -qxF '{_INCLUDE}' config || {{ echo '{_INCLUDE}'; cat config; }} | put config
"""
