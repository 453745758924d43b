"""A shell on one of our clusters, by whichever route it has."""

import threading
from dataclasses import replace
from datetime import timedelta
from functools import partial

from efalaunch.aws.access import SSH_PORT, Pace, console_output
from efalaunch.aws.session import Aws
from efalaunch.aws.tunnel_ssm import find_plugin
from efalaunch.cluster.connect.boot_failures import Casualties
from efalaunch.cluster.connect.entrance import Entrance
from efalaunch.cluster.connect.hostkeys import NodeTrust
from efalaunch.cluster.connect.reboot import Reboot
from efalaunch.cluster.connect.routes import Door, EiceDoor, PublicDoor, SsmDoor
from efalaunch.cluster.connect.state import private_key_path
from efalaunch.errors import UsageError
from efalaunch.model.cluster import Cluster, Node
from efalaunch.model.options import AccessOptions, Route, require
from efalaunch.model.progress import Progress
from efalaunch.ssh.carriers import HOSTS_PER_JUMP, Direct, Jump
from efalaunch.ssh.failure import ConnectError, Patience
from efalaunch.ssh.fleet import Fleet
from efalaunch.ssh.identity import Identities, Keyring, default_key_files
from efalaunch.ssh.known_hosts import KnownHost, KnownHosts
from efalaunch.ssh.link import Carrier, Endpoint
from efalaunch.ssh.resolver import Resolver
from efalaunch.ssh.scope import Scope

#: A P5 can take over a quarter of an hour to boot, and its console lags by minutes more.
BOOT_TIME = timedelta(minutes=25)
#: For sshd, the SSM agent and the network, once the console shows that a node has booted.
_SETTLING = 120.0
#: cloud-init installs the key, and lifts the ban on logins, a little after sshd starts.
_KEY_DELAY = 60.0
#: How long a wait for host keys may go without a word to the user.
_UNEXPLAINED = 15.0
_LIVE = ("pending", "running")


def boot_patience(boot_left: float, access: AccessOptions) -> Patience:
    """How long to wait for a node that may take this many more seconds to boot."""
    chosen = access.connect_timeout
    if boot_left <= 0:
        usual = Patience.of(chosen)
        return replace(usual, pending=usual.silent)
    if chosen:
        return Patience(chosen, chosen, min(chosen, _KEY_DELAY), chosen, rebooting=chosen)
    whole = max(boot_left, _SETTLING)
    # With no word from the console, silence may still be the boot.
    unvouched = access.trust_on_first_use or access.known_hosts
    silent = whole if unvouched else _SETTLING
    denied = _KEY_DELAY * (3 if unvouched else 1)
    return Patience(silent, silent, denied, whole, rebooting=BOOT_TIME.total_seconds())


def check_access(access: AccessOptions, route: Route) -> None:
    """Refuse, before anything is launched, settings with which no node could be reached."""
    _check_route(access, route)
    if route == "ssm":
        find_plugin()
    keyring = Keyring()
    try:
        if access.ssh_key:
            Identities(keyring, [access.ssh_key], only=True).require("Check --ssh-key.")
        if access.jump:
            Resolver(access, Scope(), keyring, Progress().warn).jump(access.jump)
    finally:
        keyring.close()


def open_cluster(aws: Aws, cluster: Cluster, access: AccessOptions, progress: Progress) -> Fleet:
    """Returns at once. Each `run` first waits, up to a deadline, for that node's key and sshd."""
    return _Opening(aws, cluster, access, progress).fleet()


def _check_route(access: AccessOptions, route: Route) -> None:
    require(
        not access.jump or route in ("public", "private"),
        f"--jump cannot be combined with --connect {route}.",
        "Use --jump with --connect private.",
    )


class _Opening:
    """What the endpoints of one cluster have in common."""

    def __init__(
        self, aws: Aws, cluster: Cluster, access: AccessOptions, progress: Progress
    ) -> None:
        self._aws, self._cluster, self._access, self._progress = aws, cluster, access, progress
        self._route = access.connect or ("private" if access.jump else cluster.route)
        _check_route(access, self._route)
        self._scope, self._keyring = Scope(), Keyring()
        self._scope.add(self._keyring.close)
        self._port = access.ssh_port or SSH_PORT
        # EC2 allows a burst of 100 such calls, then 20 a second.
        self._pace = Pace(90, 18, aws.clock)
        self._warned, self._explained = threading.Lock(), threading.Lock()
        self._opened = aws.clock.monotonic()
        self._listed = (
            KnownHosts([access.known_hosts], progress.warn) if access.known_hosts else None
        )
        self._endpoints: dict[str, Endpoint] = {}
        self._trusts: list[NodeTrust] = []
        self._casualties = Casualties(aws, cluster.id)

    def fleet(self) -> Fleet:
        nodes = [node for node in self._cluster.nodes if node.state in _LIVE]
        identities = self._identities()
        for node, carrier in zip(nodes, self._carriers(nodes) if nodes else (), strict=True):
            self._endpoints[node.name] = self._endpoint(node, identities, carrier)
        absent = {
            node.name: f"{node.name} is {node.state}."
            for node in self._cluster.nodes
            if node.state not in _LIVE
        }
        return Fleet(self._endpoints, self._scope, absent)

    def _identities(self) -> Identities:
        own = private_key_path(self._cluster.id)
        chosen = self._access.ssh_key or (own if own.exists() else None)
        files = [chosen] if chosen else default_key_files()
        identities = Identities(self._keyring, files, only=bool(chosen))
        identities.require(
            f"The key of {self._cluster.name} is on the machine that launched it. Give --ssh-key "
            "with a copy, or with a key that was added by --authorize-key."
        )
        return identities

    def _carriers(self, nodes: list[Node]) -> list[Carrier]:
        if self._route == "private":
            if not self._access.jump:
                return [Direct()] * len(nodes)
            resolver = self._resolver()
            return [resolver.jump(self._access.jump) for _ in nodes]
        chosen = self._access.ssh_key or self._access.ssh_user
        own_login = not chosen and private_key_path(self._cluster.id).exists()
        entrance = Entrance(
            nodes,
            self._endpoints.__getitem__,
            self._door(),
            self._scope,
            self._progress,
            own_login=own_login,
        )
        jumps = [Jump("the entry node", entrance.connect) for _ in nodes[::HOSTS_PER_JUMP]]
        return [jumps[place // HOSTS_PER_JUMP] for place in range(len(nodes))]

    def _resolver(self) -> Resolver:
        return Resolver(self._access, self._scope, self._keyring, self._progress.warn)

    def _door(self) -> Door:
        aws, cluster, access = self._aws, self._cluster, self._access
        if self._route == "ssm":
            return SsmDoor(aws, self._port, self._scope)
        if self._route == "eice":
            return EiceDoor(aws, cluster, self._port)
        if cluster.route != "public" and not any(node.public_address for node in cluster.nodes):
            raise UsageError(
                f"The cluster {cluster.name} has no public address.",
                f"Leave out --connect to use its own route, {cluster.route}.",
            )
        carrier = self._resolver().jump(access.jump) if access.jump else Direct()
        return PublicDoor(aws, cluster, access, carrier)

    def _endpoint(self, node: Node, identities: Identities, carrier: Carrier) -> Endpoint:
        reboot = Reboot(self._aws, self._cluster.id, node, self._progress)

        def boot_left() -> float:
            booted_by = (reboot.began or node.launched_at or self._cluster.created_at) + BOOT_TIME
            return 0 if trust.has_answered else (booted_by - self._aws.clock.now()).total_seconds()

        name = node.address if self._port == SSH_PORT else f"[{node.address}]:{self._port}"
        trust = NodeTrust(
            self._cluster.id,
            node,
            partial(self._read_console, node),
            booting=lambda: boot_left() > 0,
            listed=KnownHost(self._listed, name, accept_new=False) if self._listed else None,
            on_first_use=self._warn_of_first_use if self._access.trust_on_first_use else None,
            cure=reboot.cure,
        )
        self._trusts.append(trust)
        user = self._access.ssh_user or self._cluster.login_user
        return Endpoint(
            node.address,
            self._port,
            user,
            identities,
            trust,
            carrier,
            lambda: boot_patience(boot_left(), self._access),
        )

    def _read_console(self, node: Node, latest: bool) -> str:
        # Until some node has answered, giving up on this one could give up the way in for all.
        entered = any(trust.has_answered for trust in self._trusts)
        if entered and (fate := self._casualties.fate_of(node)):
            raise ConnectError("absent", fate)
        self._scope.pause(self._pace.delay())
        waited = self._aws.clock.monotonic() - self._opened
        if waited > _UNEXPLAINED and self._explained.acquire(blocking=False):
            self._progress.note("Reading host keys from the consoles, which lag a boot by minutes.")
        return console_output(self._aws, node.instance_id or "", latest=latest)

    def _warn_of_first_use(self) -> None:
        if self._warned.acquire(blocking=False):
            self._progress.warn("Pinning host keys that the nodes' consoles do not vouch for.")
