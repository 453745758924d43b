"""Two nodes in a jail, each with a real Docker daemon and real Apptainer.

The host's own tests come from the back end in memory. All that has to do with the image is real,
and is done by an ordinary user, to whom Docker's containers belong to root.
"""

import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

from efalaunch.jobs.launcher import Launcher
from efalaunch.model.remote import Outcome
from tests.acceptance.memory import Cluster, MemoryLauncher
from tests.real import fetch, jail
from tests.real.hosts import wait_for
from tests.real.image import torch_image

TYPE, NODES = "g4dn.8xlarge", ("node-0", "node-1")
ECR = "123456789012.dkr.ecr.us-east-1.amazonaws.com"
PASSWORD = "cGFzc3dvcmQgb2YgdGhlIHRlc3Q="
_USER = ("setpriv", "--reuid=1000", "--regid=1000", "--clear-groups")
#: By how their first lines start, the scripts that the back end in memory answers.
_CANNED = ("# efalaunch: ", "# probe", "# see whether")

_NETWORK = """\
ip link add name enp71s0 type veth peer name v1; ip link set v1 up; ip link set enp71s0 up
ip address add 10.1.0.1/24 dev enp71s0; ip address add 10.1.0.2/24 dev enp71s0
"""
# EFA's device is /dev/null under another name.
_NODE = """\
hostname {hostname}; cd {tree}
for file in passwd group hosts; do mount --bind ../$file /etc/$file; done
mount --bind ../bin /opt; mount -t tmpfs -o mode=755 run /run; mount --bind lib /var/lib
mount -t tmpfs -o mode=755 dev dev; mkdir dev/infiniband dev/shm dev/pts
for name in null zero full random urandom tty; do
  : > dev/$name; mount --bind /dev/$name dev/$name
done
: > dev/infiniband/uverbs0; mount --bind /dev/null dev/infiniband/uverbs0
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts; ln -s pts/ptmx dev/ptmx
ln -s fd/0 dev/stdin; ln -s fd/1 dev/stdout; ln -s fd/2 dev/stderr
ln -s /proc/self/fd dev/fd; mount --rbind dev /dev
mkdir -p .{cache}; mount --rbind {cache} .{cache}; chmod 1777 tmp; chown 1000 home
mount --bind home /home; mount -c --rbind tmp /tmp; cd /; mount --make-rshared /
echo '{{"deprecated-key-path": "/run/key.json"}}' > /run/daemon.json
XDG_RUNTIME_DIR=/run HOME=/run dockerd --rootless --config-file /run/daemon.json --group 1000 \\
  --host unix:///run/docker.sock --data-root /var/lib/docker --exec-root /run/docker \\
  --bridge none --iptables=false --ip-forward=false > /var/lib/docker.log 2>&1 &
"""
_PROGRAMS = {
    # Docker takes --gpus only if it finds this.
    "nvidia-container-runtime-hook": "cat > /dev/null",
    # Nothing in a user namespace may raise a hard limit.
    "docker": """\
for word; do
  shift; [ "$word" != memlock=-1 ] || word=memlock=65536; set -- "$@" "$word"
done
exec {parts}/usr/bin/docker "$@"
""",
    "aws": f'[ "$*" = "ecr get-login-password --region us-east-1" ] && echo {PASSWORD}',
}
_ETC = {
    "passwd": "root:x:0:0::/run:/bin/sh\nubuntu:x:1000:1000::/home:/bin/sh\n",
    "group": "root:x:0:\nubuntu:x:1000:\n",
    "hosts": f"127.0.0.1 localhost {ECR}\n10.1.0.1 ip-10-1-0-1\n10.1.0.2 ip-10-1-0-2\n",
}


def _keep(argv, script, env):
    """Start namespaces that last until their pipe closes. Returns the process that made them."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen([*argv, "sh", "-ec", f"{script}echo up; cat"], env=env, **pipes)
    assert process.stdout.readline() == b"up\n"
    return process


def _first_process(process):
    """The process id, outside, of the first process in the namespaces that this one made."""
    pid = process.pid
    while Path(f"/proc/{pid}/comm").read_text() != "sh\n":
        pid = int(Path(f"/proc/{pid}/task/{pid}/children").read_text().split()[0])
    return pid


class Nodes:
    """They last until `close`."""

    def __init__(self):
        if reason := jail.trouble():
            fetch.unavailable(reason)
        parts = fetch.debian("docker.io", "containerd", "runc", "tini", depends=True)
        apptainer, self.archive = fetch.conda("apptainer"), torch_image()
        self.env = {
            "PATH": f"/opt:{parts}/usr/bin:{parts}/usr/sbin:{jail.PATH}:{apptainer}/bin",
            "HOME": "/home",
            "DOCKER_HOST": "unix:///run/docker.sock",
            # The jail has no /dev/fuse to mount an image with, and the registry has no TLS.
            "APPTAINER_UNSQUASH": "true",
            "APPTAINER_NO_HTTPS": "true",
        }
        # The jail's users cannot enter pytest's own folders.
        self.folder = Path(tempfile.mkdtemp(prefix="efalaunch-runtimes-"))
        self._write_files(parts)
        self._keepers = [_keep(jail.jailed(), _NETWORK, self.env)]
        self.pid, self._pids = _first_process(self._keepers[0]), {}
        for number, node in enumerate(NODES, 1):
            places = {"tree": self.folder / node, "cache": fetch.CACHE.resolve()}
            quoted = {key: shlex.quote(str(path)) for key, path in places.items()}
            script = _NODE.format(hostname=f"ip-10-1-0-{number}", **quoted)
            own = ("unshare", "--mount", "--uts", "--pid", "--fork", "--mount-proc")
            self._keepers.append(_keep([*self._enter(self.pid), *own], script, self.env))
            self._pids[node] = _first_process(self._keepers[-1])
        for node in NODES:
            wait_for(lambda node=node: self.run(node, "docker version").ok, "dockerd")

    def _write_files(self, parts):
        self.folder.chmod(0o755)
        for node in NODES:
            for name in ("tmp", "lib", "dev", "home"):
                (self.folder / node / name).mkdir(parents=True)
        (self.folder / "bin").mkdir()
        for name, text in _PROGRAMS.items():
            (self.folder / "bin" / name).write_text(f"#!/bin/sh\n{text.format(parts=parts)}\n")
            (self.folder / "bin" / name).chmod(0o755)
        for name, text in _ETC.items():
            (self.folder / name).write_text(text)
        jail.give(self.folder)

    @staticmethod
    def _enter(pid):
        spaces = ("--user", "--mount", "--net", "--pid", "--ipc", "--uts")
        return ["nsenter", f"--target={pid}", *spaces]

    def run(self, node, script, *, timeout=600, sink=None, root=False):
        """As `Shell.run`."""
        argv = [*self._enter(self._pids[node]), *(() if root else _USER), "sh"]
        done = subprocess.run(
            argv, input=script.encode(), env=self.env, capture_output=True, timeout=timeout
        )
        if sink:
            sink(done.stdout)
        return Outcome(done.returncode, "" if sink else done.stdout.decode(), done.stderr.decode())

    def sh(self, node, script, **options):
        outcome = self.run(node, script, **options)
        assert outcome.ok, outcome
        return outcome.stdout

    def processes(self, program):
        """The node and id of each process with this in its command line."""
        listings = {node: self.sh(node, "ps -eww -o pid,args").splitlines() for node in NODES}
        return [
            (n, row.split()[0]) for n, rows in listings.items() for row in rows if program in row
        ]

    def left_over(self):
        """The containers, the processes and the files of any run."""
        listing = "docker ps --all --quiet; find /tmp -maxdepth 1 -name 'efalaunch-*' -user 1000"
        found = [line for node in NODES for line in self.sh(node, listing).split()]
        return [*found, *self.processes("ranks.py"), *self.processes("torch_perf.py")]

    def sif(self):
        """The image as Apptainer's file, which is not compressed."""

        def build(folder):
            flags = "--mksquashfs-args '-noD -noF'"
            source = shlex.quote(f"docker-archive:{self.archive}")
            self.sh(NODES[0], f"apptainer -s build --disable-cache {flags} /home/x.sif {source}")
            shutil.move(self.folder / NODES[0] / "home/x.sif", folder / "train.sif")

        return fetch.cached("sif", str(self.archive), build) / "train.sif"

    def close(self):
        for keeper in reversed(self._keepers):
            keeper.communicate(timeout=120)
        shutil.rmtree(self.folder)


class _RealLauncher(MemoryLauncher):
    def script(self, id, node, script, timeout):
        kind = Launcher if id.startswith("container") else MemoryLauncher
        return kind.script(self, id, node, script, timeout)


class RealCluster(Cluster):
    def __init__(self, folder, nodes):
        super().__init__(folder, len(NODES), TYPE)
        self.real = nodes

    def launcher(self, environment):
        return _RealLauncher(self, environment)

    def run(self, node, script, *, timeout, sink=None, limit=0):
        of_the_host = script.startswith("# gather") and "container-" not in script
        if of_the_host or script.startswith(_CANNED):
            return super().run(node, script, timeout=timeout, sink=sink)
        return self.real.run(node, script, timeout=timeout, sink=sink)

    def test(self, container, **options):
        return super().test(container=str(container), level="quick", **options)
