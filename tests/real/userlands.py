"""The shells, awks and coreutils that images have, each put on a canned node's PATH."""

import shlex
import shutil

from tests.real import fetch

#: Each is a shell, an awk and coreutils. Ubuntu has the first, Amazon Linux the second, and
#: Ubuntu 26.04 the last, whose coreutils are a rewrite in Rust.
USERLANDS = {
    "dash-mawk": ("dash", "mawk", "gnu"),
    "bash-gawk": ("bash", "gawk", "gnu"),
    "dash-busybox": ("dash", "busybox", "gnu"),
    "bash-original-awk": ("bash", "original-awk", "gnu"),
    "dash-mawk-uutils": ("dash", "mawk", "uutils"),
}
COREUTILS = ("cat", "cksum", "cp", "date", "dd", "env", "head", "id", "mkdir", "mv", "nohup")
COREUTILS += ("readlink", "rm", "rmdir", "sleep", "tail", "timeout", "wc")


def wrap(path, *argv):
    """Write a program that runs this command with its arguments."""
    path.unlink(missing_ok=True)
    path.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, argv))} "$@"\n')
    path.chmod(0o755)


def uutils():
    """The command of the multi-call binary, from Debian testing and run on its own C library."""
    libraries = ("libc6", "libgcc-s1", "libselinux1", "libpcre2-8-0", "libsystemd0")
    tree = fetch.debian("rust-coreutils", *libraries, suite="forky")
    loader = next(tree.glob("usr/lib/*-linux-gnu/ld-linux*.so.*"))
    return loader, "--library-path", loader.parent, tree / "usr/bin/coreutils"


def equip(node, userland):
    """Give a canned node these programs."""
    shell, awk, coreutils = USERLANDS[userland]
    for name in (*COREUTILS, "gzip", "sed"):
        node.link(f"bin/{name}", shutil.which(name))
    node.link("bin/sh", shutil.which(shell))
    if awk == "gawk":
        tree = fetch.debian("gawk", "libsigsegv2", "libmpfr6", "libreadline8")
        libraries = ":".join(map(str, tree.glob("**/lib/*-linux-gnu")))
        gawk = (shutil.which("env"), f"LD_LIBRARY_PATH={libraries}", tree / "usr/bin/gawk")
        wrap(node.root / "bin/awk", *gawk)
    else:
        node.link("bin/awk", next(fetch.debian(awk).glob(f"**/bin/{awk}")))
    if coreutils == "uutils":
        command = uutils()
        for name in COREUTILS:
            wrap(node.root / "bin" / name, *command, name)
