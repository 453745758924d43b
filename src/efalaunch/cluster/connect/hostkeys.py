"""Host keys: read from a node's console, which only AWS can vouch for, and pinned by instance."""

import base64
import hashlib
import json
import logging
import re
import tempfile
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass
from pathlib import Path

import paramiko

from efalaunch.cluster.connect.state import cluster_dir
from efalaunch.errors import AwsError, EfalaunchError, UsageError
from efalaunch.model.cluster import Node
from efalaunch.ssh.failure import ConnectError
from efalaunch.ssh.known_hosts import KnownHost

log = logging.getLogger("efalaunch.ssh")

FORMAT_VERSION = 1

_BLOCK = re.compile(r"-----(BEGIN|END) SSH HOST KEY (KEYS|FINGERPRINTS)-----")
_KEY = re.compile(r"(ssh-ed25519|ssh-rsa|ecdsa-sha2-nistp\d{3}) (AAAA[A-Za-z0-9+/]+={0,2})")
# cloud-init prints the keys before this line, or never.
_FINISHED = re.compile(r"Cloud-init v\. \S+ finished at")
_FINGERPRINT = re.compile(r"(\d{3,5}) (SHA256:[A-Za-z0-9+/]{43}) .{0,300}\((ED25519|ECDSA|RSA)\)")


@dataclass(frozen=True)
class Pin:
    """One key of a host. A console may show only its fingerprint."""

    type: str
    fingerprint: str
    key: str | None = None


def parse_console(text: str) -> list[Pin]:
    """The host keys in cloud-init's last whole blocks. Users' keys, printed elsewhere, stay out."""
    blocks = {"KEYS": "", "FINGERPRINTS": ""}
    marks = list(_BLOCK.finditer(text))
    for first, second in zip(marks, marks[1:], strict=False):  # noqa: RUF007
        if (first[1], second[1]) == ("BEGIN", "END") and first[2] == second[2]:
            blocks[first[2]] = text[first.end() : second.start()]
    pins = {}
    for bits, fingerprint, kind in _FINGERPRINT.findall(blocks["FINGERPRINTS"]):
        key_type = f"ecdsa-sha2-nistp{bits}" if kind == "ECDSA" else f"ssh-{kind.lower()}"
        pins[fingerprint] = Pin(key_type, fingerprint)
    for key_type, key in _KEY.findall(blocks["KEYS"]):
        # A kernel message can cut a line short. Such a key then matches no host.
        if len(key) % 4 == 0:
            digest = hashlib.sha256(base64.b64decode(key)).digest()
            fingerprint = "SHA256:" + base64.b64encode(digest).decode().rstrip("=")
            pins[fingerprint] = Pin(key_type, fingerprint, key)
    return list(pins.values())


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
    document = {"format": FORMAT_VERSION, "keys": [asdict(pin) for pin in pins]}
    try:
        path = _pin_file(cluster_id, node)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            json.dump(document, file)
        Path(file.name).replace(path)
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
    ) -> None:
        """`read_console` takes `latest`. With `on_first_use`, an unknown key is trusted."""
        self._cluster_id = cluster_id
        self._node = node
        self._read_console = read_console
        self._booting = booting
        self._listed = listed if listed and listed.key_types() else None
        self._on_first_use = on_first_use
        self._pins = load_pins(cluster_id, node)
        self._looked = False
        #: Whether this machine has logged in to the node in this run.
        self.has_answered = False

    def key_types(self) -> Collection[str]:
        """The kinds of key pinned, after looking at the console if there are none."""
        if self._listed:
            return self._listed.key_types()
        if not self._pins and not (self._on_first_use and self._looked):
            self._looked = True
            try:
                self._fetch()
            except ConnectError:
                if not self._on_first_use:
                    raise
        return {pin.type for pin in self._pins}

    def _fetch(self) -> None:
        name, booting = self._node.name, self._booting()
        remedy = (
            "Pass --trust-on-first-use to accept the key that it offers, or give --known-hosts."
        )
        try:
            console = self._read_console(True)
            pins = parse_console(console)
            booting = booting and not _FINISHED.search(console)
            if not pins and not booting:
                pins = parse_console(self._read_console(False))
        except AwsError as error:
            raise ConnectError("pending", error.message) from None
        except EfalaunchError as error:
            raise ConnectError("rejected", f"{error.message} {remedy}") from None
        if not pins and booting:
            raise ConnectError(
                "pending",
                f"The console of {name} shows no host key yet, so it may not have booted. "
                "Raise --connect-timeout, or pass --trust-on-first-use if its image prints none.",
            )
        if not pins:
            raise ConnectError(
                "rejected",
                f"The console of {name} shows no host keys: they are printed only at "
                f"first boot. {remedy}",
            )
        self._pins = pins
        _store_pins(self._cluster_id, self._node, pins)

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
        if pin not in self._pins:
            if self._on_first_use and not self._pins and not self._listed:
                self._on_first_use()
            self._pins = [pin, *(old for old in self._pins if old.fingerprint != pin.fingerprint)]
            _store_pins(self._cluster_id, self._node, self._pins)
