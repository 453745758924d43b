"""Run a command as the root of namespaces of its own, who outside them is nobody in particular.

The kernel refuses that user any change to this machine's settings, the network has only loopback,
and all that the command started ends with it. As a program: `python jail.py COMMAND...`.
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

#: The jail's ids from 0 are this machine's from here.
FIRST_ID, IDS = 200_000, 65_536
PATH = "/usr/sbin:/usr/bin:/sbin:/bin"

_CLONE_NEWUSER, _PR_SET_PDEATHSIG = 0x10000000, 1
_SET_UP = """\
ip link set lo up
for place in /run /var/lib /var/log /opt; do mount -t tmpfs -o mode=755 jail $place; done
exec "$@"
"""


def jailed(*argv):
    """The command line that runs this in a new jail. Killing it ends the jail."""
    return [sys.executable, __file__, *map(str, argv)]


def trouble():
    """Why there can be no jail here; "" if there can."""
    if os.geteuid() != 0:
        return "mapping a range of user ids takes root"
    tried = subprocess.run(jailed("true"), env={"PATH": PATH}, capture_output=True, text=True)
    return f"no user namespaces here: {tried.stderr.strip()[-200:]}" if tried.returncode else ""


def give(folder):
    """Make a folder, and what is in it, belong to the jail's root."""
    for path in (folder, *Path(folder).rglob("*")):
        os.lchown(path, FIRST_ID, FIRST_ID)


def _main(argv):
    libc = ctypes.CDLL(None, use_errno=True)
    unshare = shutil.which("unshare", path=PATH)
    if child := os.fork():
        _, status = os.waitpid(child, os.WUNTRACED)
        if os.WIFSTOPPED(status):
            for name in ("uid_map", "gid_map"):
                Path(f"/proc/{child}/{name}").write_text(f"0 {FIRST_ID} {IDS}")
            os.kill(child, signal.SIGCONT)
            _, status = os.waitpid(child, 0)
        return os.waitstatus_to_exitcode(status)
    if libc.unshare(_CLONE_NEWUSER):
        return os.strerror(ctypes.get_errno())
    # Only a process outside the namespace may map its ids.
    os.kill(os.getpid(), signal.SIGSTOP)
    os.setgroups([])
    os.setgid(0)
    os.setuid(0)
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    spaces = ("--mount", "--net", "--pid", "--ipc", "--uts", "--mount-proc", "--kill-child")
    return os.execv(unshare, [unshare, *spaces, "sh", "-ec", _SET_UP, "sh", *argv])


if __name__ == "__main__":
    sys.exit(_main(sys.argv[1:]))
