"""A config and known hosts with which OpenSSH itself reaches a cluster."""

import re
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from efalaunch.aws.access import SSH_PORT
from efalaunch.cluster.connect.hostkeys import load_pins
from efalaunch.model.cluster import Cluster, Node
from efalaunch.model.options import AccessOptions, AwsOptions, Route, require
from efalaunch.ssh.resolver import jump_address

Setting = tuple[str, str]


def host_key(cluster_id: str, node: Node) -> str | None:
    """A node's pinned key as `type base64`, if this machine has more than its fingerprint."""
    pins = [pin for pin in load_pins(cluster_id, node) if pin.key]
    return f"{pins[0].type} {pins[0].key}" if pins else None


def route_of(cluster: Cluster, access: AccessOptions) -> Route:
    """The way in that these options choose."""
    return access.connect or ("private" if access.jump else cluster.route)


@dataclass(frozen=True)
class ConfigPlan:
    """All that a config is made from. Paths are absolute."""

    cluster: Cluster
    #: The nodes that it lists, with their host keys.
    keys: Mapping[Node, str]
    access: AccessOptions
    aws: AwsOptions
    identity: Path | None
    known_hosts: Path

    def alias(self, node: Node) -> str:
        """What the user types for a node."""
        return _word(f"{self.cluster.name}-{node.name.removeprefix('node-')}")

    def known_hosts_text(self) -> str:
        """Each key is for its instance, the entry, and its address as --known-hosts asks."""
        lines = []
        for node, key in self.keys.items():
            address = node.address if self._port == SSH_PORT else f"[{node.address}]:{self._port}"
            lines.append(f"{node.instance_id},{self._entry_key},{address} {key}\n")
        return "".join(lines)

    def config_text(self) -> str:
        """A block for each node, after one for the entry if the route has one."""
        cluster, blocks = self.cluster, []
        if route_of(cluster, self.access) == "public":
            public = next((n.public_address for n in cluster.nodes if n.public_address), None)
            require(
                public,
                f"The cluster {cluster.name} has no public address.",
                f"Leave out --connect to use its own route, {cluster.route}.",
            )
            # Any node's key will do here, so the config still works after the address has moved.
            blocks.append(self._block(self._entry, str(public), self._entry_key, self._bastion()))
        blocks += [
            self._block(self.alias(node), node.address, str(node.instance_id), self._way_to(node))
            for node in self.keys
        ]
        head = f"# The cluster {_word(cluster.name)}, from `efalaunch ssh-config`.\n"
        return "\n".join([head, *blocks])

    @property
    def _port(self) -> int:
        return self.access.ssh_port or SSH_PORT

    @property
    def _entry(self) -> str:
        return _word(f"{self.cluster.name}-entry")

    @property
    def _entry_key(self) -> str:
        return _word(f"entry-{self.cluster.id}".lower())

    def _block(self, alias: str, address: str, key_name: str, way: Sequence[Setting]) -> str:
        identity = self.identity
        settings = [
            ("HostName", _word(address)),
            ("Port", str(self._port)),
            ("User", _word(self.access.ssh_user or self.cluster.login_user)),
            *([("IdentityFile", _path(identity)), ("IdentitiesOnly", "yes")] if identity else []),
            ("HostKeyAlias", _word(key_name)),
            ("UserKnownHostsFile", _path(self.known_hosts)),
            ("StrictHostKeyChecking", "yes"),
            ("CheckHostIP", "no"),
            # AWS forgets an idle flow after as little as 350 seconds.
            ("ServerAliveInterval", "30"),
            *way,
        ]
        return f"Host {alias}\n" + "".join(f"    {key} {value}\n" for key, value in settings)

    def _way_to(self, node: Node) -> list[Setting]:
        route = route_of(self.cluster, self.access)
        if route == "public":
            return [("ProxyJump", self._entry)]
        if route == "private":
            return self._bastion()
        holder = next((each for each in self.keys if each.public_address), node)
        if route == "ssm" and node != holder:
            # In a public subnet, only the agent of the node with the address can reach AWS.
            return [("ProxyJump", self.alias(holder))]
        flags = [f"--{key}={value}" for key, value in vars(self.aws).items() if value]
        # -P keeps the folder in which ssh runs off the module path.
        program = [sys.executable, "-P", "-m", "efalaunch.cli.tunnel"]
        words = [*program, self.cluster.name, str(node.instance_id), route, str(self._port)]
        return [("ProxyCommand", _command([*words, *flags]))]

    def _bastion(self) -> list[Setting]:
        """ProxyJump would look the bastion up in this config alone, when it is given with -F."""
        access = self.access
        if not access.jump:
            return []
        *earlier, last = (hop.strip() for hop in access.jump.split(","))
        hop, words = jump_address(last), ["ssh"]
        known = access.known_hosts and f"UserKnownHostsFile={_path(access.known_hosts)}"
        for flag, value in (
            ("-F", access.ssh_config),
            ("-i", access.ssh_key),
            ("-o", known),
            ("-J", ",".join(earlier)),
            ("-l", hop.user),
            ("-p", hop.port),
        ):
            words += [flag, str(value)] if value else []
        return [("ProxyCommand", f"{_command(words)} -W %h:%p -- {_command([hop.host])}")]


def _word(text: str) -> str:
    """Anyone in the account may write the tags that give names, and a config can run commands."""
    require(
        re.fullmatch(r"\w[\w.@-]*", text, re.ASCII),
        f"{text[:80]!r} cannot go into an SSH config.",
        "Use letters, digits, dots and dashes. Was a tag of the cluster edited?",
    )
    return text


def _path(path: Path) -> str:
    require(
        str(path).isprintable() and not re.search(r'["\\]|\$\{', str(path)),
        f"The path {str(path)[:200]!r} cannot go into an SSH config.",
        "Use one with no quotes, backslashes or control characters.",
    )
    return '"' + str(path).replace("%", "%%") + '"'


def _command(words: Sequence[str]) -> str:
    line = shlex.join(words)
    require(line.isprintable(), f"{line[:200]!r} cannot go into an SSH config.", "Correct it.")
    return line.replace("%", "%%")
