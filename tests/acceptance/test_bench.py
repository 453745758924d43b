"""A node that has only just booted."""

from efalaunch.jobs.runner import Runner

from efalaunch.acceptance.session import Bench
from efalaunch.acceptance.store.evidence import Evidence, NodeEntry
from efalaunch.acceptance.store.journal import Journal
from efalaunch.checks.probe import probe_script
from efalaunch.model.options import VerifyOptions
from efalaunch.model.progress import Progress
from efalaunch.model.remote import Outcome
from efalaunch.nccl.catalog import NODE
from efalaunch.nccl.sizing import COLD_SECONDS
from tests.checks.node import Node


class Booting:
    """A shell on which nvidia-smi is too slow for the first probe, and all else succeeds."""

    def __init__(self, probe):
        late = "\n".join(line for line in probe.splitlines() if not line.startswith("gpus"))
        self.probes = [late, probe]

    def run(self, _node, script, **_limits):
        if script == probe_script():
            return Outcome(0, self.probes.pop(0))
        return Outcome(0, "0 1\nready 22\n")


def test_it_is_probed_again_and_its_first_test_gets_time_for_a_cold_volume(tmp_path):
    node = Node(tmp_path / "node", efa_devices=1)
    node.write("proc/uptime", "40.5 1.0\n")
    evidence = Evidence("standard", hardware=node.hardware, nodes={"a": NodeEntry("a", "a")})
    runner = Runner(Booting(node.run(probe_script())), {})
    bench = Bench(runner, Journal(tmp_path, evidence, Progress()), VerifyOptions(), 60)
    bench.examine("a")
    assert bench.ready("a")
    first, second = (bench.run(f"node-0-{n}", NODE, ["a"], n) for n in (1, 2))
    assert first.timeout == second.timeout + COLD_SECONDS
