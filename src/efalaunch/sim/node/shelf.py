"""What all nodes share: the stand-in programs, and those of this machine's tools that are safe."""

import os
import shutil
from pathlib import Path

from efalaunch.sim.node.tree import Store

_PACKAGE = Path(__file__).parent

#: Tools that only compute, or touch the files that they are given. A node's PATH has no others,
#: so it never finds this machine's own mpirun, package manager or network clients.
_TOOLS = """
[ awk base64 basename bash bc cat chmod cksum clear cmp comm cp cut dash date dd diff dirname du
echo egrep env expr false fgrep find flock fold getopt grep gunzip gzip head install join kill less
ln ls md5sum mkdir mkfifo mktemp more mv nice nl nohup od paste printenv printf ps pwd readlink
realpath rm rmdir sed seq sh sha1sum sha256sum shasum shuf sleep sort split ssh-keygen stat stdbuf
stty tac tail tar tee test timeout touch tput tr true truncate tty uniq vi wc which xargs xz yes
zcat
""".split()  # noqa: SIM905

#: Programs that the simulator's own process answers, through `libexec/call`.
_CALLED = """
docker halt killall pgrep pkill poweroff reboot shutdown ssh systemd-run train
""".split()  # noqa: SIM905

#: Programs that would reach the network or change this machine, and only say so.
_REFUSED = "apt apt-get aws curl dnf mount pip pip3 scp wget yum".split()  # noqa: SIM905


class Shelf:
    """Installs the programs once; nodes link to them."""

    def __init__(self, folder: Path) -> None:
        #: Every node's /usr/bin.
        self.bin = folder / "bin"
        #: Stand-ins that images keep off PATH, and their helpers.
        self.libexec = folder / "libexec"
        self.store = Store(folder / "store")
        self.setsid = host_tool("setsid")
        for name, target in (("bin", self.bin), ("libexec", self.libexec)):
            target.mkdir(parents=True)
            # Copies, because an installed wheel may have lost the files' execute bits.
            for source in (_PACKAGE / name).iterdir():
                if source.is_file():
                    shutil.copyfile(source, target / source.name)
                    (target / source.name).chmod(0o555)
        for name in _CALLED:
            (self.bin / name).symlink_to(self.libexec / "call")
        for name in _REFUSED:
            (self.bin / name).symlink_to(self.libexec / "refuse")
        for name in _TOOLS:
            if (tool := host_tool(name)) and not (self.bin / name).exists():
                (self.bin / name).symlink_to(tool)


def host_tool(name: str) -> str:
    """The path of one of this machine's programs, or nothing."""
    return shutil.which(name, path=os.defpath) or shutil.which(name) or ""
