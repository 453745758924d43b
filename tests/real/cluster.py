"""GPU nodes on a network of namespaces, and the launcher run against them."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.checks.node import Node
from tests.real.hosts import PATH, Network, wait_for

TYPE, GPUS = "g7.12xlarge", 2
PROGRAMS = ("mpirun", "mpicc", "cc", "ip", "ps", "unshare", "nsenter", "setpriv")
AWKWARD = {
    "SPACES": "  two  words ",
    "QUOTES": 'it\'s "so" \\',
    "EQUALS": "a=b==",
    "COLON": ":",
    "DOLLAR": "$HOME `id` $(id); *",
    "LINES": "one\ntwo\n",
    "EMPTY": "",
    "FLAG": "--mca",
    "ACCENT": "naïve,%s",
}


def env_flags(environment):
    return [f"--env={name}={value}" for name, value in environment.items()]


class CannedGpus(Node):
    """Only the programs that need hardware are canned. The rest are this machine's own."""

    def __init__(self, root, benchmark, instance_type=TYPE):
        if instance_type == TYPE:
            super().__init__(root, "g6e.12xlarge", gpus=GPUS, nvme_gb=1900)
        else:
            super().__init__(root, instance_type)
        self.write("sys/devices/virtual/dmi/id/product_name", instance_type)
        self.answer("samples", self.samples)
        self.change("gpus", "GPU-", f"GPU-{root.name}-", -1)
        for path in ("usr", "tmp", "opt/amazon/openmpi", "bin/ip"):
            self.remove(path)
        for link in [path for path in (root / "bin").iterdir() if path.is_symlink()]:
            link.unlink()
        for folder in ("canned", "mood", "nccl-tests/build"):
            (root / "opt" / folder).mkdir(parents=True)
        for folder in ("bin", "answers"):
            (root / folder).rename(root / "opt/canned" / folder)
        for name in ("all_reduce", "all_gather", "reduce_scatter", "alltoall"):
            os.link(benchmark, root / f"opt/nccl-tests/build/{name}_perf")

    def write(self, path, text=""):
        return super().write(path, text.replace("$EFALAUNCH_NODE_ROOT", "/opt/canned"))


@dataclass
class Run:
    """The launcher, once it has ended."""

    code: int
    stdout: str
    stderr: str
    folder: Path

    @property
    def report(self):
        return json.loads((self.folder / "report.json").read_text())

    @property
    def statuses(self):
        return {node["name"]: node["status"] for node in self.report["nodes"]}

    def ids(self, severity):
        return [f["id"] for f in self.report["findings"] if f["severity"] == severity]

    def __str__(self):
        outputs = (path.read_text()[-2000:] for path in sorted(self.folder.glob("tests/*")))
        return "\n".join([self.stdout, self.stderr, *outputs])


class Cluster(Network):
    """A subclass adds the daemons, `desk` (where the launcher runs) and its `flags`."""

    instance_type, level = TYPE, "quick"

    def __init__(self, folder, visible=(), openmpi=None):
        """`openmpi` is the prefix of an Open MPI to use in place of the system's."""
        super().__init__(folder, [*visible, *filter(None, [openmpi])])
        self._openmpi = openmpi
        self.nodes, self.flags, self.prefix = [], [], []
        self._launchers = []
        self._benchmark = folder / "benchmark"
        source = Path(__file__).with_name("benchmark.c")
        compiler = f"{openmpi}/bin/mpicc" if openmpi else "mpicc"
        env = {"PATH": PATH, "HOME": folder, "OMPI_CC": "cc"}
        subprocess.run([compiler, "-o", self._benchmark, source], env=env, check=True)

    def add_node(self, primary="ens5", secondary="ens6"):
        """It has a second interface in the subnet, and one for Docker. Neither leads anywhere."""
        number = len(self.nodes) + 1
        canned = CannedGpus(self.folder / f"gpu{number}", self._benchmark, self.instance_type)
        if self._openmpi:
            canned.link("opt/amazon/openmpi", self._openmpi)
        node = self.add_host(f"gpu{number}")
        node.sh(
            f"ip link add name {secondary} type veth peer name docker0\n"
            f"ip addr add 198.18.0.{100 + number}/24 dev {secondary} metric 900\n"
            "ip addr add 172.17.0.1/16 dev docker0\n"
            f"ip link set {secondary} up; ip link set docker0 up\n"
            "echo 1 > /proc/sys/net/ipv4/conf/all/arp_ignore\n"
            f"ip route add default via 198.18.0.254 dev {secondary} metric 900"
        )
        self.plug(node, primary, f"198.18.0.{number}")
        node.sh(f"ip route add default via 198.18.0.254 dev {primary} metric 100")
        self.nodes.append(node)
        return node

    def start(self, *flags, **environment):
        """Start `efalaunch verify`, to be seen to its end by `finish`."""
        folder = self.desk.tree / f"run{len(self._launchers)}"
        argv = [Path(sys.executable).with_name("efalaunch"), "verify", "--level", self.level]
        argv += ["--out", folder, *self.flags, *flags]
        process = subprocess.Popen(
            self.desk.enter(*self.prefix, *argv),
            env=os.environ | self.desk.env | {"COLUMNS": "200"} | environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        process.folder = folder
        self._launchers.append(process)
        return process

    def finish(self, process):
        stdout, stderr = process.communicate(timeout=400)
        assert "Traceback" not in stderr
        return Run(process.returncode, stdout, stderr, process.folder)

    def verify(self, *flags, **environment):
        return self.finish(self.start(*flags, **environment))

    def verify_until_hung(self, *flags):
        """With the shortest deadline by which the ranks have started, which depends on the load."""
        for seconds in (3, 12, 48):
            run = self.verify(*flags, f"--test-timeout={seconds}")
            if self.ranks():
                return run
        raise AssertionError(run)

    def mood(self, node, name):
        """See benchmark.c. Remove the file that this returns to end the mood."""
        path = node.tree / "opt/mood" / name
        path.touch()
        return path

    def ranks(self):
        """The host, rank and environment of each rank that has got through MPI's start."""
        found = []
        for path in sorted((self.shared / "ranks").iterdir()):
            host, rank, _ = path.name.split(".")
            entries = path.read_bytes().decode().split("\0")[:-1]
            found.append((host, int(rank), dict(entry.split("=", 1) for entry in entries)))
        return found

    def await_ranks(self, launcher, count):
        wait_for(lambda: len(self.ranks()) >= count or launcher.poll() is not None, "the ranks")
        assert launcher.poll() is None, str(self.finish(launcher))

    def files(self):
        """What is in the places where a run could leave something."""
        listing = (
            "find /tmp /dev/shm /home -xdev -mindepth 1 -printf '%p %y %m %u %l\\n' | sort\n"
            "find /home -type f -exec cksum {} + | sort"
        )
        return {node.name: node.sh(listing).splitlines() for node in self.nodes}

    def reset(self):
        for process in self._launchers:
            if process.poll() is None:
                process.terminate()
                process.communicate(timeout=120)
        for folder in (self.shared / "ranks", *(node.tree / "opt/mood" for node in self.nodes)):
            for path in folder.iterdir():
                path.unlink()
