"""What cloud-init does at boot: the login key, user data, and host keys on the console."""

import contextlib
import email
import gzip
import subprocess
import time
import zlib
from pathlib import Path

from efalaunch.sim.node.node import Node

_BOOTHOOK = b"#cloud-boothook"


def install_login_key(node: Node) -> None:
    """Put the key pair's public half in authorized_keys."""
    folder = node.home / ".ssh"
    folder.mkdir(mode=0o700, exist_ok=True)
    key = node.machine.public_key
    (folder / "authorized_keys").write_text(f"{key.strip()}\n" if key else "")
    (folder / "authorized_keys").chmod(0o600)


def shell_parts(user_data: bytes) -> list[bytes]:
    """The scripts and boothooks in user data: one, or MIME parts, each perhaps gzipped."""
    if user_data.startswith(b"\x1f\x8b"):
        try:
            user_data = gzip.decompress(user_data)
        except (OSError, EOFError, zlib.error):
            return []
    if user_data.startswith((b"#!", _BOOTHOOK)):
        # cloud-init cannot write out a part that is not UTF-8.
        return [user_data] if user_data.decode(errors="ignore").encode() == user_data else []
    if b"mime-version:" not in user_data[:4096].lower():
        return []
    bodies = [part.get_payload(decode=True) for part in email.message_from_bytes(user_data).walk()]
    return [
        script
        for body in bodies
        if isinstance(body, bytes) and body != user_data
        for script in shell_parts(body)
    ]


def run_user_data(node: Node, *, first: bool) -> None:
    """Run the boothooks, and at the first boot the scripts. Only a script's failure is an error."""
    folder = node.root / "var/lib/cloud/instance"
    parts = list(enumerate(shell_parts(node.machine.user_data), 1))
    for number, part in parts:
        if part.startswith(_BOOTHOOK):
            _run(node, folder / f"part-{number:03}", part.removeprefix(_BOOTHOOK).lstrip())
    if first:
        (folder / "user-data.txt").write_bytes(node.machine.user_data)
        scripts = [(number, part) for number, part in parts if not part.startswith(_BOOTHOOK)]
        statuses = [_run(node, folder / f"part-{number:03}", part) for number, part in scripts]
        (folder / "status").write_text("error\n" if any(statuses) else "done\n")


def _run(node: Node, path: Path, script: bytes) -> int:
    """Run a script if it knows of EFALAUNCH_NODE_ROOT. Others would act on the real machine."""
    with (
        contextlib.suppress(OSError),
        (node.root / "var/log/cloud-init-output.log").open("ab", buffering=0) as log,
    ):
        path.write_bytes(script)
        if b"EFALAUNCH_NODE_ROOT" not in script:
            log.write(f"Not run on a simulated node: {path.name}\n".encode())
            return 0
        first = script.partition(b"\n")[0].decode(errors="replace")
        interpreter = first[2:].split() if first.startswith("#!") else ["/bin/sh"]
        return node.processes.start(
            [*interpreter, str(path)],
            node.root_environment,
            cwd=node.root,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
        ).wait()
    return 1


def console_text(node: Node, *, new_keys: bool) -> str:
    """The end of a boot's console output. Host keys are printed only by the boot that made them."""
    system, host = node.image.system, node.hostname
    source = "DataSourceEc2Local" if node.provisioned else "DataSourceNone"
    now = time.gmtime()
    stamp = f"{time.strftime('%b', now)} {now.tm_mday:2} {time.strftime('%H:%M:%S', now)}"
    prefix = f"<14>{stamp} {'ec2' if node.image.from_2023 else 'cloud-init'}: "
    kinds = ("ECDSA", "ED25519")
    keys = [
        prefix + "#" * 61,
        prefix + "-----BEGIN SSH HOST KEY FINGERPRINTS-----",
        *(
            f"{prefix}256 {key.fingerprint} root@{host} ({kind})"
            for key, kind in zip(node.host_keys, kinds, strict=True)
        ),
        prefix + "-----END SSH HOST KEY FINGERPRINTS-----",
        prefix + "#" * 61,
        "-----BEGIN SSH HOST KEY KEYS-----",
        *(f"{key.get_name()} {key.get_base64()} root@{host}" for key in node.host_keys),
        "-----END SSH HOST KEY KEYS-----",
    ]
    lines = [
        f"[    0.000000] Linux version {system.kernel}",
        f"ci-info: | {next(iter(node.interfaces))} | True | {node.address} | global |",
        *(keys if new_keys else ()),
        f"[   61.204417] cloud-init[1893]: Cloud-init v. 25.2 finished at "
        f"{time.strftime('%a, %d %b %Y %H:%M:%S +0000', now)}. Datasource {source}."
        "  Up 61.19 seconds",
        "",
        f"{system.pretty_name} {host} ttyS0",
    ]
    return "".join(f"{line}\r\n" for line in lines)
