"""What cloud-init prints on a node's serial console: its host keys, and how its boot ended."""

import base64
import hashlib
import re
from dataclasses import dataclass

_BLOCK = re.compile(r"-----(BEGIN|END) SSH HOST KEY (KEYS|FINGERPRINTS)-----")
_KEY = re.compile(r"(ssh-ed25519|ssh-rsa|ecdsa-sha2-nistp\d{3}) (AAAA[A-Za-z0-9+/]+={0,2})")
# cloud-init prints the keys before this line, or never.
_FINISHED = re.compile(r"Cloud-init v\. \S+ finished at")
# It falls back on DataSourceNone where that is on its list, as on Ubuntu, and otherwise gives up.
_NO_DATASOURCE = re.compile(
    r"Cloud-init v\. \S+ finished at .{0,60}Datasource DataSourceNone\b"
    r"|Can not apply stage final, no datasource found"
)
_FINGERPRINT = re.compile(r"(\d{3,5}) (SHA256:[A-Za-z0-9+/]{43}) .{0,300}\((ED25519|ECDSA|RSA)\)")


@dataclass(frozen=True)
class Pin:
    """One key of a host. A console may show only its fingerprint."""

    type: str
    fingerprint: str
    key: str | None = None


@dataclass(frozen=True)
class Boot:
    """The latest boot that a console shows."""

    pins: list[Pin]
    finished: bool
    #: The line, with its time, that ended the last boot to have found no metadata service.
    failure: str | None


def read_boot(text: str) -> Boot:
    """A boot without metadata has no login key, and host keys that the next boot replaces."""
    failure = None
    if ends := list(_NO_DATASOURCE.finditer(text)):
        line_start = text.rfind("\n", 0, ends[-1].start()) + 1
        failure, text = text[line_start : ends[-1].end()].strip(), text[ends[-1].end() :]
    return Boot(parse_console(text), bool(_FINISHED.search(text)), failure)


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
