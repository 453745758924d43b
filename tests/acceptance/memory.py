"""A back end in memory, on which a whole run takes no process, no socket and no time.

Its probes are what the real scripts print on `tests.checks.node.Node`. A test spoils a machine
through its fields, and reads the outcome from the record.
"""

import gzip
import re
import tempfile
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import count
from pathlib import Path

from efalaunch.api import runs
from efalaunch.backends.backend import Backend
from efalaunch.checks.probe import probe_script
from efalaunch.errors import CapacityError
from efalaunch.jobs.handle import Handle
from efalaunch.jobs.job import JobOutcome
from efalaunch.jobs.launcher import Launcher
from efalaunch.model.cluster import Node
from efalaunch.model.hardware import known_hardware
from efalaunch.model.options import VerifyOptions
from efalaunch.model.progress import Progress
from efalaunch.model.remote import Outcome
from efalaunch.nccl.catalog import BENCHMARKS, link_rate
from tests.checks.node import Node as FileNode
from tests.compute.printed import answer_to

P5 = "p5.48xlarge"


@cache
def _printed(type):
    """The probe's output, and that of the look after load, on a healthy node."""
    with tempfile.TemporaryDirectory() as folder:
        node = FileNode(Path(folder) / "node", type)
        for tests in node.root.glob("usr/local/cuda-*/efa/test-*"):
            node.program(tests.relative_to(node.root) / "alltoall_perf")
        probe = node.run(probe_script())
        node.carry_traffic()
        return probe.replace(str(node.root), ""), node.after().replace(str(node.root), "")


@dataclass
class Machine:
    """One node. By default it is healthy."""

    number: int
    type: str = P5
    #: The number of the host that it is on, which gives its address and its GPUs.
    host: int | None = None
    #: Its share of a healthy speed over the network, and between its own GPUs.
    speed: float = 1.0
    nvlink_speed: float = 1.0
    #: Patterns to replace in what it prints, by "probe", "after" or "log".
    edits: dict = field(default_factory=dict)
    #: By script title or job name, what to answer in place of the usual: a value or a function.
    answers: dict = field(default_factory=dict)
    #: By "compute" or "compute-retest" and then by index, the `steps` of GPUs that are not sound.
    gpus: dict = field(default_factory=dict)
    #: The scripts of the compute tests that it has run.
    computed: list = field(default_factory=list)
    silent: bool = False
    logs: dict = field(default_factory=dict)

    def __post_init__(self):
        self.host = self.number if self.host is None else self.host

    @property
    def name(self):
        return f"node-{self.number}"

    @property
    def address(self):
        return f"10.1.{self.host // 250}.{self.host % 250 + 1}"

    @property
    def hostname(self):
        return "ip-" + self.address.replace(".", "-")

    @property
    def instance_id(self):
        return f"i-{self.number:017x}"

    def edit(self, kind, pattern, text):
        self.edits.setdefault(kind, []).append((pattern, text))
        return self

    def reading(self, name, *lines, status=0):
        """Put these lines in the place of one reading of the probe."""
        text = "".join(f"{name}: {line}\n" for line in lines) + f"{name}= {status} {len(lines)}\n"
        return self.edit("probe", rf"(?m)^{name}: .*\n", "").edit(
            "probe", rf"(?m)^{name}= .*\n", lambda _: text
        )

    def edited(self, kind, text):
        for pattern, new in self.edits.get(kind, ()):
            text = re.sub(pattern, new, text)
        return text

    def prints(self, kind):
        text = _printed(self.type)[kind == "after"]
        text = text.replace("ip-10-0-0-5", self.hostname).replace("10.0.0.5", self.address)
        text = text.replace("i-0123456789abcdef0", self.instance_id)
        return self.edited(kind, re.sub(r"GPU-(\d)\b", rf"GPU-{self.host:035x}\1", text))

    def answer(self, key):
        found = next((a for start, a in self.answers.items() if key.startswith(start)), None)
        return found() if callable(found) else found


class Ended(Handle):
    """A job that has run by the time that anyone waits for it."""

    def __init__(self, workspace, id, nodes, run):
        super().__init__(workspace, id, nodes)
        self._run = cache(run)

    def start(self):
        self._run()

    def follow(self):
        return self._run().output

    def wait(self):
        return self._run()


class MemoryLauncher(Launcher):
    def __init__(self, cluster, environment):
        super().__init__(cluster, environment)
        self.cluster = cluster
        self._pids = count(1000)

    def script(self, id, node, script, timeout):
        def run():
            machine = self.cluster.machines[node]
            if outcome := machine.answer(id):
                return outcome
            if id.startswith("compute"):
                machine.computed.append(script)
                return JobOutcome("sh", "exited", 0, answer_to(script, machine.gpus.get(id)))
            return JobOutcome("sh", "exited", 127, "")

        return Ended(self.workspace, id, [node], run)

    def ranks(self, job):
        return Ended(self.workspace, job.id, job.nodes, lambda: self._run(job))

    def _run(self, job):
        machines = [self.cluster.machines[node] for node in job.nodes]
        self.cluster.jobs.append(job)
        if outcome := next(filter(None, (m.answer(job.id) for m in machines)), None):
            return outcome
        ranks = [(m, gpu, next(self._pids)) for m in machines for gpu in range(job.ranks_per_node)]
        for machine in machines:
            own = (_log(*rank, len(machines)) for rank in ranks if rank[0] is machine)
            machine.logs[job.id] = machine.edited("log", "".join(own))
        name = "node_all_reduce" if job.id.startswith("node-") else job.id.partition("-")[0]
        if name not in BENCHMARKS:
            return JobOutcome("mpirun", "exited", 0, "")
        benchmark, hardware = BENCHMARKS[name], known_hardware(machines[0].type)
        rate = (link_rate(benchmark, hardware, len(machines)) or 10) * self.cluster.efficiency
        if benchmark.scope == "node":
            rate *= machines[0].nvlink_speed
        else:
            rate *= min(machine.speed for machine in machines) * self.cluster.path_speed(job)
        argv = job.launches[job.nodes[0]].argv
        size = argv[argv.index("-e") + 1]
        size = int(size[:-1]) << {"M": 20, "G": 30}[size[-1]]
        return JobOutcome("mpirun", "exited", 0, _table(ranks, benchmark.split, size, rate))


def _log(machine, gpu, pid, nodes):
    hardware = known_hardware(machine.type)
    channel = f"via NET/Libfabric/{gpu}" + ("/GDRDMA" if hardware.gpudirect else "")
    lines = [
        "NET/OFI Initializing aws-ofi-nccl 1.16.2",
        f"NET/OFI Selected provider is efa, fabric is efa (found {hardware.efa_devices} nics)",
        "Using network Libfabric",
        *([f"Channel 00/0 : 0[{gpu}] -> 1[{gpu}] [send] {channel}"] if nodes > 1 else []),
        f"ncclCommInitRank comm 0x1 rank 0 nranks {nodes} cudaDev {gpu} - Init COMPLETE",
    ]
    return "".join(f"{machine.hostname}:{pid}:{pid} [{gpu}] NCCL INFO {line}\n" for line in lines)


def _table(ranks, split, size, rate):
    half = f"9000 {rate:.2f} {rate:.2f} 0"
    return "\n".join(
        [
            "# nThread 1 nGpus 1 minBytes 8 maxBytes 8 step: 4(factor) validation: 1",
            "# Using devices",
            *(
                f"#  Rank {rank:2} Group {gpu if split else 0:2} Pid {pid:6} on {m.hostname} "
                f"device {gpu:2} [0000:53:00] NVIDIA H100"
                for rank, (m, gpu, pid) in enumerate(ranks)
            ),
            "#  size count type redop root time algbw busbw #wrong time algbw busbw #wrong",
            f"{size} {size // 4} float sum -1 {half} {half}",
            "# Out of bounds values : 0 OK",
            f"# Avg bus bandwidth    : {rate:.2f}\n",
        ]
    )


class Cluster(Backend):
    """Both the back end and its shell."""

    label = "memory"

    def __init__(self, folder, size, type=P5, *, ours=True):
        self.folder, self.type, self.ours, self.shell = folder / "run", type, ours, self
        self.machines = {f"node-{n}": Machine(n, type) for n in range(size)}
        #: The share of each link's rate that healthy machines reach.
        self.efficiency = 0.85
        self.path_speed = lambda job: 1.0
        #: Sees each replacement before the run does.
        self.on_launch = lambda machine: None
        self.has_capacity = True
        self.jobs, self.titles = [], []
        self._numbers = count(size)

    def __getitem__(self, number):
        return self.machines[f"node-{number}"]

    def __iter__(self):
        return iter(list(self.machines.values()))

    def nodes(self):
        return [Node(m.name, m.address, m.instance_id if self.ours else None) for m in self]

    def launcher(self, environment):
        return MemoryLauncher(self, environment)

    def replace(self, names, progress):
        if not self.has_capacity:
            raise CapacityError("There is no room.", "Wait.")
        successors = {}
        for name in names:
            machine = Machine(next(self._numbers), self.type)
            self.machines[machine.name], successors[name] = machine, machine.name
            self.on_launch(machine)
        self.remove(names, progress)
        return successors

    def remove(self, names, progress):
        for name in names:
            self.machines.pop(name, None)

    def close(self):
        pass

    def run(self, node, script, *, timeout, sink=None, limit=0):
        machine = self.machines.get(node)
        title = script.partition("\n")[0].removeprefix("# ").removeprefix("efalaunch: ")
        self.titles.append((node, title))
        if machine is None or machine.silent:
            return Outcome(None, trouble="unreachable", detail="It did not answer")
        if outcome := machine.answer(title):
            return outcome
        if title == "gather NCCL logs":
            marker = re.search(r"marker=(\S+)", script)[1]
            ids = re.findall(r"([\w-]+)\.\*", re.search(r"for file in (.*); do", script)[1])
            parts = [f"{marker} {id}\n{machine.logs[id]}" for id in ids if id in machine.logs]
            sink(gzip.compress("".join([*parts, f"{marker} end\n"]).encode(), 1))
            if then := re.search(r"(?s)\necho (efalaunch-next-\w+)\n\(\n(.*)", script):
                outcome = self.run(node, then[2], timeout=timeout)
                sink(f"{then[1]}\n{outcome.stdout}".encode())
                return replace(outcome, stdout="")
        if title.startswith(("probe", "look again")):
            return Outcome(0, machine.prints("probe" if title.startswith("probe") else "after"))
        return Outcome(0, "sound\n" if title.startswith("see whether") else "ready 22\n")

    def test(self, *, replacements=0, min_good=None, conda=None, state=None, told=None, **options):
        """Run the tests. `told` is what --type gives, and `state` the cluster's at the end."""
        # Else every node's thread would find the cache empty, and run the real probe.
        for type in {machine.type for machine in self}:
            _printed(type)
        setup = runs.set_up(VerifyOptions(out=self.folder, **options), "standard")
        setup.evidence.hardware = known_hardware(told) if told else None
        plan = replace(setup.plan, replacements=replacements, min_good=min_good, conda=conda)
        with runs.run_folder(setup, self.label, Progress()) as reporter:
            runs.run_tests(plan, self, reporter).clear()
            setup.evidence.cluster_state = state
            return Tested(runs.finish(reporter, self))


class Tested:
    """A record, with short ways to ask about it."""

    __test__ = False

    def __init__(self, record):
        self.record, self.verdict = record, record.verdict

    def nodes(self, status):
        return [int(node.name[5:]) for node in self.record.nodes if node.status == status]

    def ids(self, severity="error"):
        return [f.id for f in self.record.findings if f.severity == severity]

    def finding(self, id):
        return next(finding for finding in self.record.findings if finding.id == id)
