"""From a host's name to an endpoint, by the user's ssh_config and our flags."""

import getpass
import re
import shlex
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import paramiko

from efalaunch.errors import UsageError
from efalaunch.model.options import AccessOptions
from efalaunch.ssh.addresses import Address, parse_address
from efalaunch.ssh.carriers import HOSTS_PER_JUMP, Direct, Jump, Tunnel
from efalaunch.ssh.config import load_config
from efalaunch.ssh.failure import Patience
from efalaunch.ssh.identity import Identities, Keyring, default_key_files
from efalaunch.ssh.known_hosts import KnownHost, KnownHosts
from efalaunch.ssh.link import Carrier, Endpoint
from efalaunch.ssh.peer import reach
from efalaunch.ssh.scope import Scope
from efalaunch.ssh.stream import program_stream
from efalaunch.util.paths import expand_path

_MOST_HOPS = 8

Settings = Mapping[str, str]


class Resolver:
    """Endpoints that share their keys, known hosts and jump connections."""

    def __init__(
        self, access: AccessOptions, scope: Scope, keyring: Keyring, warn: Callable[[str], None]
    ) -> None:
        self._access = access
        self._scope = scope
        self._keyring = keyring
        self._warn = warn
        self._config = load_config(access.ssh_config)
        self._direct = Direct()
        self._proxy_gate = Tunnel.new_gate()
        self._known: dict[tuple[Path, ...], KnownHosts] = {}
        self._jumps: dict[tuple[str, int], Jump] = {}
        self._riders: Counter[str] = Counter()

    def node(self, address: Address) -> Endpoint:
        """A node. What its address says outranks the flags, and they outrank the config."""
        access = self._access
        chosen = Address(
            address.host, address.user or access.ssh_user, address.port or access.ssh_port
        )
        return self._endpoint(chosen, access.jump, 0)

    def jump(self, hops: str, depth: int = 0) -> Jump:
        """The carrier for one more host behind these jumps, listed as for ProxyJump."""
        if depth >= _MOST_HOPS:
            raise UsageError(
                f"The jump host {hops} is reached through itself.",
                "Give it `ProxyJump none` in the SSH config.",
            )
        lane = (hops, self._riders[hops] // HOSTS_PER_JUMP)
        self._riders[hops] += 1
        if lane not in self._jumps:
            earlier, _, last = hops.rpartition(",")
            address = jump_address(last)
            endpoint = self._endpoint(address, earlier, depth + 1)
            connect = partial(reach, endpoint, self._scope)
            self._jumps[lane] = Jump(f"the jump host {address.host}", connect)
        return self._jumps[lane]

    def _endpoint(self, address: Address, hops: str | None, depth: int) -> Endpoint:
        settings = self._lookup(address.host)
        host = settings["hostname"]
        port = address.port or _number(settings, "port", 65535) or 22
        user = address.user or settings.get("user") or getpass.getuser()
        tokens = {"h": host, "n": address.host, "p": str(port), "r": user}
        name = settings.get("hostkeyalias") or (host if port == 22 else f"[{host}]:{port}")
        lenient = settings.get("stricthostkeychecking", "").lower()
        trust = KnownHost(
            self._known_hosts(settings, tokens),
            name,
            accept_new=self._access.trust_on_first_use
            or lenient in ("no", "off", "false", "accept-new"),
        )
        timeout = self._access.connect_timeout
        configured = _number(settings, "connecttimeout", 86400)
        patience = Patience(configured) if configured and not timeout else Patience.of(timeout)
        carrier = self.jump(hops, depth) if hops else self._carrier(settings, tokens, depth)
        identities = self._identities(settings, is_jump=depth > 0)
        return Endpoint(host, port, user, identities, trust, carrier, lambda: patience)

    def _lookup(self, host: str) -> Settings:
        try:
            settings = self._config.lookup(host)
            # Names are not case-sensitive, but Host patterns are.
            if host != host.lower() and settings == {**self._config.lookup("-"), "hostname": host}:
                return self._config.lookup(host.lower())
        except paramiko.SSHException as error:
            raise UsageError(f"The SSH config fails for {host}: {error}.", "Correct it.") from None
        return settings

    def _carrier(self, settings: Settings, tokens: Mapping[str, str], depth: int) -> Carrier:
        kind, _, value = settings.get("proxy", "").partition(" ")
        if not value or value.lower() == "none":
            return self._direct
        if kind == "proxyjump":
            return self.jump(_expand(value, tokens), depth)
        command = _expand(value, {key: shlex.quote(word) for key, word in tokens.items()})
        return Tunnel(lambda _: program_stream(["/bin/sh", "-c", command]), self._proxy_gate)

    def _identities(self, settings: Settings, *, is_jump: bool) -> Identities:
        chosen = [self._access.ssh_key] if self._access.ssh_key else []
        if chosen and not is_jump:
            return Identities(self._keyring, chosen, only=True)
        listed = [Path(name) for name in settings.get("identityfile", ()) if name != "none"]
        files = [path for path in listed if expand_path(path).exists()] or default_key_files()
        only = settings.get("identitiesonly", "").lower() in ("yes", "true")
        return Identities(self._keyring, [*chosen, *files], only=only)

    def _known_hosts(self, settings: Settings, tokens: Mapping[str, str]) -> KnownHosts:
        own = settings.get("userknownhostsfile", "~/.ssh/known_hosts ~/.ssh/known_hosts2")
        shared = settings.get("globalknownhostsfile", "/etc/ssh/ssh_known_hosts")
        names = [_expand(n, {**tokens, "d": "~"}) for n in shlex.split(f"{own} {shared}")]
        paths = [Path("/dev/null" if name == "none" else name) for name in names]
        chosen = self._access.known_hosts
        files = tuple(expand_path(path) for path in ([chosen] if chosen else paths))
        if chosen and not files[0].exists() and not self._access.trust_on_first_use:
            raise UsageError(f"The known hosts file {chosen} does not exist.", "Check the path.")
        if files not in self._known:
            self._known[files] = KnownHosts(files, self._warn)
        return self._known[files]


def jump_address(text: str) -> Address:
    """One hop of --jump or ProxyJump."""
    try:
        return parse_address(text.strip().removeprefix("ssh://"))
    except ValueError:
        raise UsageError(
            f"{text[:80]!r} is not a jump host.", "Write it as [USER@]HOST[:PORT]."
        ) from None


def _expand(text: str, tokens: Mapping[str, str]) -> str:
    return re.sub("%(.)", lambda found: {**tokens, "%": "%"}.get(found[1], found[0]), text)


def _number(settings: Settings, keyword: str, most: int) -> int | None:
    value = settings.get(keyword, "none").removesuffix("s")
    if value == "none":
        return None
    if not re.fullmatch("[0-9]{1,5}", value) or int(value) > most:
        raise UsageError(f"The SSH config has {keyword} {value[:20]!r}.", f"Give 1 to {most}.")
    return int(value)
