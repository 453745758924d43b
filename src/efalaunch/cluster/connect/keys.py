"""The cluster's own key pair, and the public keys of the people whom it admits."""

import base64
import re
from dataclasses import dataclass, field
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from efalaunch.errors import UsageError
from efalaunch.util.paths import expand_path
from efalaunch.util.text import read_text

MAX_KEY_FILE_BYTES = 64 << 10

_PUBLIC_KEY = re.compile(
    r"(?P<options>.*?\s)??(?P<kind>(?:ssh|ecdsa|sk)-[\w@.-]+)\s+(?P<blob>AAAA[A-Za-z0-9+/]+={0,2})"
    r"(?:\s+(?P<comment>.*))?"
)
_OPENSSH_MAGIC = b"openssh-key-v1\0"
_GIVE_PUBLIC = "Give an OpenSSH public key, such as ~/.ssh/id_ed25519.pub."


@dataclass(frozen=True)
class KeyPair:
    """Both halves, in OpenSSH's forms."""

    public: str
    private: bytes = field(repr=False)


def generate_key_pair() -> KeyPair:
    """Made here and imported, so that the private half never crosses the network."""
    key = Ed25519PrivateKey.generate()
    return KeyPair(
        key.public_key()
        .public_bytes(serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH)
        .decode(),
        key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.OpenSSH,
            serialization.NoEncryption(),
        ),
    )


def holds_private_key(text: str) -> bool:
    """In PEM's, OpenSSH's or PuTTY's form."""
    return "PRIVATE KEY" in text or "PuTTY-User-Key-File" in text


def read_public_keys(path: Path) -> list[str]:
    """The keys in a .pub or authorized_keys file, as lines for authorized_keys."""
    text = read_text(path, "public key", MAX_KEY_FILE_BYTES)
    if holds_private_key(text):
        raise UsageError(f"{path} holds a private key, which must stay with you.", _GIVE_PUBLIC)
    if "BEGIN SSH2 PUBLIC KEY" in text:
        raise UsageError(f"{path} is in SSH2's format.", f"Convert it: ssh-keygen -i -f {path}")
    keys = [
        _checked(line.strip(), f"Line {number} of {path}")
        for number, line in enumerate(text.split("\n"), 1)
        if line.strip() and not line.lstrip().startswith("#")
    ]
    if not keys:
        raise UsageError(f"{path} holds no key.", _GIVE_PUBLIC)
    return keys


def _checked(line: str, where: str) -> str:
    match = _PUBLIC_KEY.fullmatch(line)
    if not match:
        raise UsageError(f"{where} is not a public key.", _GIVE_PUBLIC)
    key = f"{match['kind']} {match['blob']}"
    try:
        serialization.load_ssh_public_key(key.encode())
    except (ValueError, UnsupportedAlgorithm):
        raise UsageError(f"{where} is a damaged or unknown kind of key.", _GIVE_PUBLIC) from None
    # Options such as from="..." restrict the key, so dropping them would widen its access.
    options = (match["options"] or "").strip()
    comment = re.sub(r"[^\w@.+ -]", "", match["comment"] or "", flags=re.ASCII)[:80].strip()
    return " ".join(filter(None, (options, key, comment)))


def public_half(path: Path) -> str:
    """The public key of a private key's file, without asking for its passphrase."""
    text = read_text(path, "SSH key", MAX_KEY_FILE_BYTES)
    if not holds_private_key(text):  # As with ssh -i, a public key stands for one in the agent.
        return read_public_keys(path)[0]
    try:
        if "BEGIN OPENSSH PRIVATE KEY" in text:
            return _checked(_openssh_public_half(text), str(path))
        key = serialization.load_pem_private_key(text.encode(), None).public_key()
        return key.public_bytes(
            serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
        ).decode()
    except (ValueError, TypeError, UnsupportedAlgorithm):
        beside = expand_path(path).with_name(f"{path.name}.pub")
        if beside.is_file():
            return read_public_keys(beside)[0]
        raise UsageError(
            f"Cannot find the public half of {path}.",
            f"Write it beside the key: ssh-keygen -y -f {path} > {beside}",
        ) from None


def _openssh_public_half(text: str) -> str:
    """It is stored in the clear, after the cipher, the KDF and a count (OpenSSH's PROTOCOL.key)."""
    data = base64.b64decode("".join(s for s in text.splitlines() if not s.startswith("-----")))
    if not data.startswith(_OPENSSH_MAGIC):
        raise ValueError("not an OpenSSH key")
    rest = data.removeprefix(_OPENSSH_MAGIC)
    for _ in range(3):
        rest = _take_string(rest)[1]
    blob = _take_string(rest[4:])[0]
    return f"{_take_string(blob)[0].decode()} {base64.b64encode(blob).decode()}"


def _take_string(data: bytes) -> tuple[bytes, bytes]:
    end = 4 + int.from_bytes(data[:4])
    return data[4:end], data[end:]
