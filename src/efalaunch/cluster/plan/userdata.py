"""What a node runs at first boot: our own parts beside the user's, as cloud-init reads them."""

import base64
import codecs
import email
import gzip
import hashlib
import io
import re
import shlex
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from efalaunch.errors import UsageError
from efalaunch.util.text import encoding_of, read_bytes

#: EC2's limit, before base64.
MAX_BYTES = 16384
#: For a file that may fit once it is decoded or compressed.
_MAX_FILE_BYTES = 64 * MAX_BYTES

_GZIP = b"\x1f\x8b"
_BOOTHOOK = b"#cloud-boothook"
_SCRIPT = (b"#!", _BOOTHOOK)
_MIME = (b"content-type:", b"mime-version:")
_NOT_UTF_8 = re.compile("[\0\udc80-\udcff]")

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
    return _typed_part(name, text.encode())


def _typed_part(name: str, body: bytes) -> Part:
    for start, content_type in _CONTENT_TYPES.items():
        if body.lower().startswith(start.encode()):
            return Part(name, content_type, body)
    raise UsageError(
        "cloud-init would ignore the user data, because its first line does not say what it is.",
        "Start it with #!/bin/bash or #cloud-config.",
    )


def read_user_data(path: Path) -> list[Part]:
    """A script, a cloud-config or a MIME file of several, gzipped or not."""
    saved = read_bytes(path, "user data", _MAX_FILE_BYTES)
    packed = saved.startswith(_GZIP)
    data = _as_on_linux(_unpacked(saved, path) if packed else saved)
    if len(data) > MAX_BYTES and not packed:
        raise _too_large(len(data))
    if not data.lower().startswith(_MIME):
        return [_typed_part("50-user-data", data)]
    leaves = [p for p in email.message_from_bytes(data).walk() if not p.is_multipart()]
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


def _unpacked(saved: bytes, path: Path) -> bytes:
    try:
        data = gzip.GzipFile(fileobj=io.BytesIO(saved)).read(_MAX_FILE_BYTES + 1)
    except (OSError, EOFError, zlib.error):
        raise UsageError(f"The gzip file {path} is damaged.", "Compress it again.") from None
    if len(data) > _MAX_FILE_BYTES:
        raise UsageError(
            f"The user data {path} unpacks to over the limit of {_MAX_FILE_BYTES:,} bytes.",
            "Check that it is the right file.",
        )
    return data


def _as_on_linux(saved: bytes) -> bytes:
    """Without what an editor added. A file whose first line cloud-init can read is not decoded."""
    data = saved.removeprefix(codecs.BOM_UTF8).lstrip()
    if not data.lower().startswith((*map(str.encode, _CONTENT_TYPES), *_MIME)):
        data = saved.decode(encoding_of(saved), "replace").lstrip().encode()
    if b"\0" in data and not data.lower().startswith((*_SCRIPT, *_MIME)):
        raise UsageError("The user data is not text.", "Check that it is the right file.")
    if b"\0" in data:
        # An installer with an archive appended, in which CR is data.
        return data
    return data.replace(b"\r\n", b"\n") if b"\n" in data else data.replace(b"\r", b"\n")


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
    """The UserData argument. Parts are compressed only to fit the limit, theirs first."""
    if not ours and not theirs:
        return None
    plain = [_as_utf_8(part) for part in theirs]
    if not ours and [part.name for part in theirs] == ["50-user-data"]:
        body = plain[0].body
        # cloud-init takes anything with these words near its start for MIME.
        if len(body) <= MAX_BYTES and b"mime-version:" not in body.lower():
            return body.decode()
    document = _multipart([*ours, *plain])
    if len(document) > MAX_BYTES:
        document = _multipart([*ours, *map(_compressed, theirs)])
    if len(document) > MAX_BYTES:
        document = _multipart([*map(_compressed, [*ours, *theirs])])
    if len(document) > MAX_BYTES:
        raise _too_large(len(document))
    return document


def _as_utf_8(part: Part) -> Part:
    """cloud-init drops a text part that is not UTF-8."""
    text = part.body.decode(errors="surrogateescape")
    if not part.content_type.startswith("text/") or not _NOT_UTF_8.search(text):
        return part
    if part.body.startswith(_SCRIPT):
        return _escaped(part, _NOT_UTF_8)
    # YAML has no way to say a stray byte. Taken line by line, one cannot spoil the other lines.
    lines = (
        line.decode(encoding_of(line), "replace") for line in part.body.splitlines(keepends=True)
    )
    return replace(part, body="".join(lines).encode())


def _escaped(part: Part, unsafe: re.Pattern[str]) -> Part:
    """A script without those characters, which overwrites itself with this one and runs it."""

    def octal(found: re.Match[str]) -> str:
        return "".join(f"\\0{byte:03o}" for byte in found[0].encode(errors="surrogateescape"))

    first = f"{_BOOTHOOK.decode()}\n" if part.body.startswith(_BOOTHOOK) else ""
    script = part.body.removeprefix(_BOOTHOOK).lstrip().decode(errors="surrogateescape")
    text = unsafe.sub(octal, script.replace("\\", "\\\\"))
    wrapper = (
        f"{first}#!/bin/sh\n# efalaunch: restore the bytes that cloud-init cannot carry\n"
        f'printf %b {shlex.quote(text)} >"$0.new" &&\n'
        'chmod 700 "$0.new" && mv -f "$0.new" "$0" && exec "$0"\n'
    )
    return replace(part, body=wrapper.encode())


def _compressed(part: Part) -> Part:
    # cloud-init unpacks such a part, and then knows its type only by its first line. It garbles
    # all but ASCII on the way.
    packed = part
    if part.body.startswith(_SCRIPT) and not part.body.isascii():
        packed = _escaped(part, re.compile("[^\x01-\x7f]"))
    if (
        part.headers
        or not packed.body.isascii()
        or not any(
            part.body.startswith(start.encode()) and part.content_type == content_type
            for start, content_type in _CONTENT_TYPES.items()
        )
    ):
        return _as_utf_8(part)
    packed = Part(part.name, "application/x-gzip", gzip.compress(packed.body, mtime=0))
    return min(packed, _as_utf_8(part), key=lambda each: len(_multipart([each])))


def _multipart(parts: Sequence[Part]) -> str:
    # No part can contain its own digest, and equal parts give an equal request.
    boundary = hashlib.sha256(b"".join(part.body for part in parts)).hexdigest()[:24]
    lines = [f'Content-Type: multipart/mixed; boundary="{boundary}"', "MIME-Version: 1.0", ""]
    for part in parts:
        # cloud-init garbles anything but ASCII that comes unencoded.
        plain = part.body.isascii() and b"\r" not in part.body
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
