"""What a node runs at first boot: our own parts beside the user's, as cloud-init reads them."""

import base64
import email
import gzip
import hashlib
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from efalaunch.errors import UsageError
from efalaunch.util.text import read_text

#: EC2's limit, before base64.
MAX_BYTES = 16384

#: cloud-init's first lines. A prefix comes after the longer ones that start with it.
_CONTENT_TYPES = {
    "#!": "text/x-shellscript",
    "#cloud-boothook": "text/cloud-boothook",
    "#cloud-config-archive": "text/cloud-config-archive",
    "#cloud-config": "text/cloud-config",
    "#include-once": "text/x-include-once-url",
    "#include": "text/x-include-url",
    "#part-handler": "text/part-handler",
    "## template: jinja": "text/jinja2",
}


@dataclass(frozen=True)
class Part:
    """One part. cloud-init runs scripts in the order of their names."""

    name: str
    content_type: str
    body: bytes
    #: Further headers of a part that came in a MIME file, such as Merge-Type.
    headers: tuple[tuple[str, str], ...] = ()


def text_part(name: str, text: str) -> Part:
    """A part whose first line says what it is."""
    for start, content_type in _CONTENT_TYPES.items():
        if text.lower().startswith(start):
            return Part(name, content_type, text.encode())
    raise UsageError(
        "cloud-init would ignore the user data, because its first line does not say what it is.",
        "Start it with #!/bin/bash or #cloud-config.",
    )


def read_user_data(path: Path) -> list[Part]:
    """A script, a cloud-config or a MIME file of several."""
    # UTF-16 doubles a file that fits once it is decoded.
    text = read_text(path, "user data", 64 * MAX_BYTES).lstrip()
    if len(text.encode()) > MAX_BYTES:
        raise _too_large(len(text.encode()))
    if not text.lower().startswith(("content-type:", "mime-version:")):
        return [text_part("50-user-data", text)]
    leaves = [p for p in email.message_from_bytes(text.encode()).walk() if not p.is_multipart()]
    parts = [
        Part(
            f"50-user-data-{number:03}",
            leaf.get_content_type(),
            body,
            tuple((k, str(v)) for k, v in leaf.items() if k.lower().endswith("merge-type")),
        )
        for number, leaf in enumerate(leaves)
        if isinstance(body := leaf.get_payload(decode=True), bytes)
        and leaf.get_content_maintype() != "multipart"
    ]
    if not parts:
        raise UsageError(f"The MIME file {path} has no parts.", "Check its boundary lines.")
    return parts


def authorize_part(user: str, keys: Sequence[str]) -> Part:
    """Adds public keys to the login user's. A script, since a cloud-config would not merge."""
    return text_part(
        "01-efalaunch-keys",
        f"""#!/bin/sh
# efalaunch: admit more keys
set -eu
user={shlex.quote(user)}
home=$(getent passwd "$user" | cut -d: -f6)
root=${{EFALAUNCH_NODE_ROOT:-}}
home=${{home:-/home/$user}}
folder=$root${{home#"$root"}}/.ssh
umask 077
mkdir -p "$folder"
printf '%s\\n' '' {" ".join(map(shlex.quote, keys))} >>"$folder/authorized_keys"
chown "$user:" "$folder" "$folder/authorized_keys" || true
""",
    )


def assemble(ours: Sequence[Part], theirs: Sequence[Part]) -> str | None:
    """The UserData argument. Theirs is compressed only if ours would push it past the limit."""
    if not ours and not theirs:
        return None
    if not ours and [part.name for part in theirs] == ["50-user-data"]:
        return theirs[0].body.decode()
    document = _multipart([*ours, *theirs])
    if len(document) > MAX_BYTES:
        document = _multipart([*ours, *map(_compressed, theirs)])
    if len(document) > MAX_BYTES:
        raise _too_large(len(document))
    return document


def _compressed(part: Part) -> Part:
    # cloud-init unpacks such a part, and then knows its type only by its first line.
    if (
        part.headers
        or not part.body.isascii()
        or not any(
            part.body.startswith(start.encode()) and part.content_type == content_type
            for start, content_type in _CONTENT_TYPES.items()
        )
    ):
        return part
    return Part(part.name, "application/x-gzip", gzip.compress(part.body, mtime=0))


def _multipart(parts: Sequence[Part]) -> str:
    # No part can contain its own digest, and equal parts give an equal request.
    boundary = hashlib.sha256(b"".join(part.body for part in parts)).hexdigest()[:24]
    lines = [f'Content-Type: multipart/mixed; boundary="{boundary}"', "MIME-Version: 1.0", ""]
    for part in parts:
        # cloud-init garbles anything but ASCII that comes unencoded.
        plain = part.body.isascii()
        charset = '; charset="utf-8"' if part.content_type.startswith("text/") else ""
        lines += [
            f"--{boundary}",
            f"Content-Type: {part.content_type}{charset}",
            f"Content-Transfer-Encoding: {'7bit' if plain else 'base64'}",
            f'Content-Disposition: attachment; filename="{part.name}"',
            *(f"{name}: {value}" for name, value in part.headers),
            "",
            (part.body if plain else base64.encodebytes(part.body)).decode(),
        ]
    return "\n".join([*lines, f"--{boundary}--", ""])


def _too_large(size: int) -> UsageError:
    return UsageError(
        f"The user data comes to {size:,} bytes, and EC2 allows {MAX_BYTES:,}.",
        "Shorten --user-data, for example by having it fetch a script, or admit fewer keys.",
    )
