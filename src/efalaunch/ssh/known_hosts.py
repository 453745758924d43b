"""OpenSSH's known_hosts files, as sshd(8) describes them."""

import base64
import hmac
import os
import re
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

import paramiko

from efalaunch.ssh.failure import ConnectError
from efalaunch.util.text import read_text

_MAX_FILE_BYTES = 64 << 20


@dataclass(frozen=True)
class Entry:
    """One line."""

    marker: str
    key_type: str
    key: str
    matches: Callable[[str], bool]


def parse_known_hosts(text: str) -> list[Entry]:
    """Every line that can be read. paramiko's own reader knows no wildcards and no markers."""
    entries = []
    for line in text.splitlines():
        words = line.split()
        marker = words.pop(0) if words and words[0].startswith("@") else ""
        if len(words) >= 3 and not words[0].startswith("#"):
            entries.append(Entry(marker, words[1], words[2], _matcher(words[0])))
    return entries


def _matcher(hosts: str) -> Callable[[str], bool]:
    if hosts.startswith("|1|"):
        try:
            salt, digest = map(base64.b64decode, hosts[3:].split("|"))
        except ValueError:
            return lambda name: False
        return lambda name: hmac.digest(salt, name.encode(), "sha1") == digest
    if not re.search(r"[*?!]", hosts):
        return set(hosts.lower().split(",")).__contains__
    patterns = hosts.lower().replace("[", "[[]").split(",")

    def matches(name: str) -> bool:
        hits = [pattern for pattern in patterns if fnmatchcase(name, pattern.removeprefix("!"))]
        return bool(hits) and not any(pattern.startswith("!") for pattern in hits)

    return matches


class KnownHosts:
    """Some files, read once. New keys go into the first."""

    def __init__(self, files: Sequence[Path], warn: Callable[[str], None]) -> None:
        self.file = files[0]
        self._warn = warn
        self._warned = False
        self._lock = threading.Lock()
        self.entries = [
            entry
            for path in files
            if os.access(path, os.R_OK)
            for entry in parse_known_hosts(read_text(path, "known hosts file", _MAX_FILE_BYTES))
        ]

    def add(self, name: str, key: paramiko.PKey) -> None:
        """Pin a key that nothing vouched for, and say so."""
        line = f"{name} {key.get_name()} {key.get_base64()}\n"
        with self._lock:
            self.entries = [*self.entries, *parse_known_hosts(line)]
            try:
                self._append(line)
                fate = f"pinned in {self.file}"
            except OSError as error:
                fate = f"not pinned, since {self.file} cannot be written ({error.strerror})"
            if not self._warned:
                self._warned = True
                self._warn(f"Unknown host keys, first that of {name}, are trusted and {fate}.")

    def _append(self, line: str) -> None:
        self.file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self.file.open("ab+") as file:
            size = file.tell()
            unfinished = size and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write((b"\n" if unfinished else b"") + line.encode())


class KnownHost:
    """The `HostTrust` of one host. A changed key is refused even with `accept_new`."""

    def __init__(self, known: KnownHosts, name: str, *, accept_new: bool) -> None:
        self._known = known
        self._name = name.lower()
        self._accept_new = accept_new

    @cached_property
    def _entries(self) -> list[Entry]:
        return [entry for entry in self._known.entries if entry.matches(self._name)]

    def _keys(self, marker: str = "") -> set[str]:
        return {entry.key for entry in self._entries if entry.marker == marker}

    def key_types(self) -> Collection[str]:
        """The kinds of key listed for it."""
        return {entry.key_type for entry in self._entries if not entry.marker}

    def check(self, key: paramiko.PKey) -> None:
        """Refuse a revoked, changed or unknown key."""
        subject = f"The host key of {self._name} ({key.fingerprint})"
        if key.get_base64() in self._keys("@revoked"):
            raise ConnectError("rejected", f"{subject} is revoked.")
        if key.get_base64() in self._keys():
            return
        if self._keys():
            raise ConnectError(
                "rejected",
                f"{subject} is not the known one. If the host was reinstalled, remove its line "
                f"from {self._known.file}.",
            )
        if not self._accept_new:
            note = " Host certificates are not checked." if self._keys("@cert-authority") else ""
            raise ConnectError(
                "rejected",
                f"{subject} is not in {self._known.file}.{note} Add it, give --known-hosts, "
                "or pass --trust-on-first-use.",
            )

    def remember(self, key: paramiko.PKey) -> None:
        """Pin the key if it is the first."""
        if not self._keys():
            self._known.add(self._name, key)
            del self._entries
