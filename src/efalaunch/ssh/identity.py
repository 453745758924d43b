"""The keys that we log in with, from files and from the agent."""

import os
import socket
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import paramiko
from paramiko.agent import AgentSSH

from efalaunch.errors import UsageError
from efalaunch.util.paths import expand_path
from efalaunch.util.text import name_list, read_text

_MAX_KEY_BYTES = 1 << 16
_AGENT_TIMEOUT = 30


class LockedKeyError(UsageError):
    """A private key needs its passphrase."""


def load_key(path: Path) -> paramiko.PKey:
    """The private key in a file, with its certificate if one lies beside it."""
    text = read_text(path, "private key", _MAX_KEY_BYTES)
    clean = "".join(line.strip() + "\n" for line in text.strip().splitlines())
    try:
        if clean.encode() == expand_path(path).read_bytes():
            return paramiko.PKey.from_path(expand_path(path))
        # paramiko tells a key's type only from a file, and reads only a clean one.
        with tempfile.NamedTemporaryFile("w") as copy:
            copy.write(clean)
            copy.flush()
            return paramiko.PKey.from_path(copy.name)
    except (TypeError, paramiko.PasswordRequiredException):
        raise LockedKeyError(
            f"The private key {path} has a passphrase.", f"Run `ssh-add {path}` first."
        ) from None
    except Exception:  # Parsers of three libraries, each with its own errors.
        raise UsageError(
            f"{path} is not an RSA, ECDSA or Ed25519 private key.",
            "Give the private half, in OpenSSH or PEM form, not the .pub file.",
        ) from None


class _Agent(AgentSSH):
    """One connection to ssh-agent, with a deadline, for many threads."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._turn = threading.Lock()
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(_AGENT_TIMEOUT)
        with suppress(OSError, paramiko.SSHException):
            self._socket.connect(path)
            self._connect(self._socket)  # type: ignore[attr-defined]

    def _send_message(self, message: object) -> object:
        with self._turn:
            return super()._send_message(message)  # type: ignore[misc]

    def close(self) -> None:
        self._socket.close()


class Keyring:
    """Loads each key once, however many hosts use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loaded: dict[Path, paramiko.PKey | UsageError] = {}
        self._agent: _Agent | None = None
        #: The key that last got in. It goes first, since servers allow few tries.
        self.favourite: paramiko.PKey | None = None

    def from_file(self, path: Path) -> paramiko.PKey | UsageError:
        """The key, or what is wrong with it."""
        with self._lock:
            if path not in self._loaded:
                try:
                    self._loaded[path] = load_key(path)
                except UsageError as error:
                    self._loaded[path] = error
            return self._loaded[path]

    def from_agent(self) -> Sequence[paramiko.PKey]:
        """The agent's keys; none without one."""
        with self._lock:
            if self._agent is None and (path := os.environ.get("SSH_AUTH_SOCK")):
                self._agent = _Agent(path)
            return self._agent.get_keys() if self._agent else ()

    def close(self) -> None:
        """Leave the agent."""
        if self._agent:
            self._agent.close()


class Identities:
    """The keys to offer one host. With `only`, the agent serves just for locked `files`."""

    def __init__(self, keyring: Keyring, files: Sequence[Path], *, only: bool) -> None:
        self._keyring = keyring
        self._files = [expand_path(path) for path in files]
        self._only = only

    @cached_property
    def _problems(self) -> dict[Path, UsageError]:
        found = {path: self._keyring.from_file(path) for path in self._files}
        return {path: error for path, error in found.items() if isinstance(error, UsageError)}

    def keys(self) -> list[paramiko.PKey]:
        """In the order to try them."""
        loaded = map(self._keyring.from_file, self._files)
        found = [key for key in loaded if isinstance(key, paramiko.PKey)]
        if not self._only:
            found += self._keyring.from_agent()
        for path, problem in self._problems.items() if self._only else ():
            public = _public_half(path)
            if public or isinstance(problem, LockedKeyError):
                found += [
                    k for k in self._keyring.from_agent() if k.get_base64() in public or not public
                ]
        distinct = {key.asbytes(): key for key in reversed(found)}
        ordered = [key for key in found if distinct[key.asbytes()] is key]
        return sorted(ordered, key=lambda key: key is not self._keyring.favourite)

    def worked(self, key: paramiko.PKey) -> None:
        """Note that a host accepted this key."""
        self._keyring.favourite = key

    def require(self, remedy: str) -> None:
        """Refuse at once if there is no key to offer."""
        if not self.keys():
            for problem in self._problems.values():
                raise problem
            raise UsageError("There is no SSH key to log in with.", remedy)

    def advice(self) -> str:
        """What to tell someone whose login was refused."""
        tried = [str(path) for path in self._files if path not in self._problems]
        if not self._only and self._keyring.from_agent():
            tried.append("the agent's keys")
        parts = [f"Tried {name_list(tried)}."] if tried else []
        parts += [str(problem) for problem in self._problems.values()]
        return " ".join([*parts, "Check --ssh-user and --ssh-key."])


def default_key_files() -> list[Path]:
    """Those of OpenSSH's default identities that exist."""
    paths = [Path(f"~/.ssh/id_{kind}").expanduser() for kind in ("ed25519", "ecdsa", "rsa")]
    return [path for path in paths if os.access(path, os.R_OK)]


def _public_half(path: Path) -> list[str]:
    """The words of a key's .pub file, by which the agent's copy is recognised."""
    try:
        return read_text(path.with_name(path.name.removesuffix(".pub") + ".pub"), "key").split()
    except (UsageError, ValueError):
        return []
