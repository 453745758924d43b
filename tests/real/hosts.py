"""Hosts made of Linux namespaces, on a network that reaches nothing else.

Each has its own name, interfaces, processes, /tmp, /opt, /sys and /home, so the launcher's scripts
run as on a real node, with no EFALAUNCH_NODE_ROOT. All of them see one shared folder as /mnt.
"""

import os
import shlex
import shutil
import subprocess
import time
from pathlib import Path

from tests.real.fetch import unavailable

PATH = "/opt/canned/bin:/usr/sbin:/usr/bin:/sbin:/bin"
UID = 41000
#: /tmp comes last, since the others are mounted from under it.
_OWN = ("opt", "sys", "home", "root", "tmp")
_ETC = {
    "passwd": (
        "root:x:0:0::/root:/bin/sh\nsshd:x:41009:41009::/run/sshd:/bin/false\n"
        f"ubuntu:x:{UID}:{UID}::/home/ubuntu:/bin/bash\nother:x:{UID + 1}:{UID}::/:/bin/sh\n"
    ),
    "group": f"root:x:0:\nubuntu:x:{UID}:\n",
    "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
    "hosts": "127.0.0.1 localhost\n198.18.0.254 head\n198.18.0.253 login\n"
    + "".join(f"198.18.0.{n} gpu{n}\n" for n in range(1, 100)),
}


def need(*programs):
    """Skip without these or without namespaces, except in CI, which installs them."""
    missing = [name for name in programs if not shutil.which(name, path=PATH)]
    reason = f"not installed: {', '.join(missing)}" if missing else _namespace_trouble()
    if reason:
        unavailable(reason)


def _namespace_trouble():
    if os.geteuid() != 0:
        return "making hosts out of namespaces takes root"
    script = (
        "unshare --net --mount --uts --ipc --pid --fork --mount-proc sh -ec "
        "'ip link add name v0 type veth peer name v1; ip link add name br0 type bridge'"
    )
    tried = subprocess.run(script, shell=True, env={"PATH": PATH}, capture_output=True, text=True)
    return f"no namespaces here: {tried.stderr.strip()}" if tried.returncode else ""


def wait_for(condition, what, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting for {what}"
        time.sleep(0.05)
    return result


class Host:
    """Lives until its pipe from this process closes. The kernel then ends all that runs on it."""

    def __init__(self, name, tree, setup, *, own_processes=True):
        self.name, self.tree = name, tree
        self.address = None
        self._spaces = ["--net", "--mount", "--uts"]
        self._started = []
        more = ["--ipc", "--pid", "--fork", "--mount-proc"] if own_processes else []
        script = f"hostname {name}; ip link set lo up\n{setup}\necho up; cat; exit"
        self._keeper = subprocess.Popen(
            ["unshare", *self._spaces, *more, "sh", "-ec", script],
            env={"PATH": PATH},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        assert self._keeper.stdout.readline() == b"up\n"
        self.pid = self._keeper.pid
        if own_processes:
            self._spaces += ["--ipc", f"--pid=/proc/{self.pid}/ns/pid_for_children"]

    def enter(self, *argv):
        return ["nsenter", f"--target={self.pid}", *self._spaces, *map(str, argv)]

    def sh(self, script):
        """Run this as root, and return what it printed."""
        argv = self.enter("sh", "-ec", script)
        done = subprocess.run(argv, env=self.env, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start(self, *argv):
        with (self.tree / "daemons.log").open("a") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self._started.append(subprocess.Popen(self.enter(*argv), env=self.env, **streams))

    @property
    def env(self):
        return {"PATH": PATH, "SLURM_CONF": "/mnt/slurm.conf"}

    def processes(self, user="ubuntu"):
        """The command line of each of a user's living processes, by its id on this host."""
        rows = (row.split(None, 3) for row in self.sh("ps -eo user,stat,pid,args").splitlines())
        return {int(pid): args for who, stat, pid, args in rows if who == user and stat[0] != "Z"}

    def close(self):
        self._keeper.communicate(timeout=60)
        for process in self._started:
            process.wait(60)


class Network:
    """A head node with a bridge, and hosts that are plugged into it."""

    def __init__(self, folder, visible=()):
        """`visible` are folders of this machine that hosts see even under /tmp or /opt."""
        self.folder, self.shared = folder, folder / "shared"
        self._visible = [Path(p) for p in visible if Path(p).parts[1] in _OWN]
        self.hosts = []
        for name in ("ranks", "munge"):
            (self.shared / name).mkdir(parents=True)
        self.shared.chmod(0o755)
        (self.shared / "ranks").chmod(0o1777)
        for name, text in _ETC.items():
            (self.shared / name).write_text(text)
            (self.shared / name).chmod(0o644)
        self.head = self.add_host("head")
        self.head.sh(
            "ip link add name br0 type bridge; ip addr add 198.18.0.254/24 dev br0\n"
            "ip link set br0 up"
        )

    def _common(self):
        binds = "".join(f"mount --bind /mnt/{name} /etc/{name}\n" for name in _ETC)
        return (
            f"mount --bind {shlex.quote(str(self.shared))} /mnt\n{binds}"
            "mount -t tmpfs -o mode=755 run /run; mkdir -m 755 /run/sshd\n"
            "ln -s /mnt/munge /run/munge\n"
        )

    def add_host(self, name):
        """Its folders are those under `folder/name`, where files may be put beforehand."""
        tree = self.folder / name
        for place in (*_OWN, "home/ubuntu", "sys/devices/system"):
            (tree / place).mkdir(parents=True, exist_ok=True)
        setup = f"cd {shlex.quote(str(tree))}\n{self._common()}"
        setup += f"chmod -R a+rX .; chmod 1777 tmp; chown -R {UID}:{UID} home/ubuntu sys\n"
        for path in ("/sys/devices/system", *(shlex.quote(str(p)) for p in self._visible)):
            setup += f"mkdir -p .{path}; mount --bind {path} .{path}\n"
        setup += "".join(f"mount -c --rbind {place} /{place}\n" for place in _OWN)
        setup += "mount -t tmpfs shm /dev/shm; cd /"
        self.hosts.append(Host(name, tree, setup))
        return self.hosts[-1]

    def add_desk(self, name):
        """A host that keeps this machine's files and processes, for the launcher to run on."""
        (self.folder / name).mkdir()
        self.hosts.append(Host(name, self.folder / name, self._common(), own_processes=False))
        return self.hosts[-1]

    def plug(self, host, interface, address, *, bridged=True):
        """Join a host to the bridge, or else to the head node alone."""
        port = f"to-{host.name}"
        here = ["ip", "link", "add", "name", port, "type", "veth", "peer", "name", interface]
        outside = ["nsenter", f"--target={self.head.pid}", "--net"]
        subprocess.run([*outside, *here, "netns", str(host.pid)], env={"PATH": PATH}, check=True)
        self.head.sh(f"ip link set {port} up {'master br0' * bridged}")
        host.sh(f"ip addr add {address}/24 dev {interface} metric 100; ip link set {interface} up")
        host.address = address

    def close(self):
        for host in self.hosts:
            host.close()
