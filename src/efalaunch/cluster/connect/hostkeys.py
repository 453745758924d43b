"""Host keys: read from a node's console, which only AWS can vouch for, and pinned by instance."""

import json
import logging
import os
import re
import tempfile
import threading
from collections.abc import Callable, Collection
from pathlib import Path

import paramiko

from efalaunch.cluster.connect.console import Pin, read_boot
from efalaunch.cluster.connect.reboot import missed_network
from efalaunch.cluster.connect.state import cluster_dir
from efalaunch.errors import AwsError, EfalaunchError, UsageError
from efalaunch.model.cluster import Node
from efalaunch.ssh.failure import ConnectError
from efalaunch.ssh.known_hosts import KnownHost

log = logging.getLogger("efalaunch.ssh")

FORMAT_VERSION = 1


def _pin_file(cluster_id: str, node: Node) -> Path:
    name = re.sub(r"[^\w-]", "_", node.instance_id or node.name)
    return cluster_dir(cluster_id) / f"host-keys-{name}.json"


def load_pins(cluster_id: str, node: Node) -> list[Pin]:
    """What is pinned for a node on this machine."""
    path = _pin_file(cluster_id, node)
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] > FORMAT_VERSION:
            raise UsageError(f"{path} is from a newer efalaunch.", "Upgrade efalaunch.")
        return [Pin(pin["type"], pin["fingerprint"], pin["key"]) for pin in stored["keys"]]
    except FileNotFoundError:
        return []
    except (OSError, ValueError, LookupError, TypeError):
        raise UsageError(
            f"The pinned host keys in {path} cannot be read.", "Delete it to fetch them again."
        ) from None


def _store_pins(cluster_id: str, node: Node, pins: Collection[Pin]) -> None:
    document = {"format": FORMAT_VERSION, "keys": list(map(vars, pins))}
    try:
        path = _pin_file(cluster_id, node)
        descriptor, draft = tempfile.mkstemp(dir=path.parent)
        with os.fdopen(descriptor, "wb") as file:
            file.write(json.dumps(document).encode())
        Path(draft).replace(path)
    except (OSError, UsageError) as error:
        # With a full disk the keys still hold for this run.
        log.debug("Cannot pin the host keys of %s: %s", node.name, error)


class NodeTrust:
    """The `HostTrust` of one of our nodes: its pins, else --known-hosts, else its console."""

    def __init__(
        self,
        cluster_id: str,
        node: Node,
        read_console: Callable[[bool], str],
        *,
        booting: Callable[[], bool],
        listed: KnownHost | None = None,
        on_first_use: Callable[[], None] | None = None,
        cure: Callable[[str, bool], ConnectError] | None = None,
    ) -> None:
        """`read_console` takes `latest`. With `on_first_use`, an unknown key is trusted.

        `cure` is `Reboot.cure`, for a boot that found no metadata.
        """
        self._cluster_id = cluster_id
        self._node = node
        self._read_console = read_console
        self._booting = booting
        self._listed = listed if listed and listed.key_types() else None
        self._on_first_use = on_first_use
        self._pins = load_pins(cluster_id, node)
        self._cure = cure
        self._failure: str | None = None
        #: Whether the console has no more to tell. Keys precede the line that says how a boot went.
        self._settled = bool(self._pins)
        self._lock = threading.Lock()
        #: Whether this machine has logged in to the node in this run.
        self.has_answered = False

    def key_types(self) -> Collection[str]:
        """The kinds of key pinned, after looking at the console if there are none."""
        if self._listed:
            return self._listed.key_types()
        with self._lock:
            try:
                if not self._settled:
                    self._fetch()
            except ConnectError as error:
                # Neither keys already seen nor the user's trust make a failed boot worth trying.
                failed = error.cause in ("rebooting", "keyless", "absent") and self._booting()
                if failed or not (self._pins or self._on_first_use):
                    raise
                self._settled = error.cause == "rejected"
        return {pin.type for pin in self._pins}

    def _fetch(self) -> None:
        name, booting = self._node.name, self._booting()
        remedy = (
            "Pass --trust-on-first-use to accept the key that it offers, or give --known-hosts."
        )
        try:
            boot = read_boot(self._read_console(True))
            booting = booting and not boot.finished
            if not (boot.pins or boot.failure or booting):
                boot = read_boot(self._read_console(False))
        except AwsError as error:
            raise ConnectError("pending", error.message) from None
        except EfalaunchError as error:
            raise ConnectError("rejected", f"{error.message} {remedy}") from None
        if boot.pins:
            self._pins, self._failure = boot.pins, None
            if not booting:
                self._settled = True
                _store_pins(self._cluster_id, self._node, self._pins)
            return
        # A reboot may clear the console.
        self._failure = None if boot.finished else boot.failure or self._failure
        if self._failure:
            self._pins = []
            if self._cure:
                raise self._cure(self._failure, booting)
            raise ConnectError("keyless", f"{missed_network(self._node)}.")
        if booting:
            raise ConnectError(
                "pending",
                f"The console of {name} shows no host key yet, so it may not have booted. "
                "Raise --connect-timeout, or pass --trust-on-first-use if its image prints none.",
            )
        raise ConnectError(
            "rejected",
            f"The console of {name} shows no host keys: they are printed only at "
            f"first boot. {remedy}",
        )

    def check(self, key: paramiko.PKey) -> None:
        """Refuse any key but a pinned one."""
        if self._listed:
            self._listed.check(key)
        elif self._pins and all(pin.fingerprint != key.fingerprint for pin in self._pins):
            raise ConnectError(
                "stranger",
                f"The host key of {self._node.name} ({key.fingerprint}) is not the one pinned in "
                f"{_pin_file(self._cluster_id, self._node)}. Something else may be answering. If "
                "you changed its keys, list the new one in --known-hosts.",
            )

    def remember(self, key: paramiko.PKey) -> None:
        """Pin the whole key, which the nodes need in order to know each other."""
        self.has_answered = True
        pin = Pin(key.get_name(), key.fingerprint, key.get_base64())
        settled, self._settled = self._settled, True
        if pin not in self._pins or not settled:
            if self._on_first_use and not self._pins and not self._listed:
                self._on_first_use()
            self._pins = [pin, *(old for old in self._pins if old.fingerprint != pin.fingerprint)]
            _store_pins(self._cluster_id, self._node, self._pins)
