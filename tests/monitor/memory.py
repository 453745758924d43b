"""Nodes in memory, which answer with what the real script prints on a canned node."""

import re
import tempfile
from functools import cache
from pathlib import Path

from efalaunch.checks.passive import passive_script
from efalaunch.model.cluster import Node
from efalaunch.model.remote import Outcome
from efalaunch.monitor.sources import Source
from efalaunch.monitor.sweeper import Sweeper
from tests.checks.node import Node as FileNode

XID = "1 [ 99.1] NVRM: Xid (PCI:0000:a3:00): 79, pid=1, GPU has fallen off the bus."


def training_node(root, type="p5.48xlarge"):
    """A healthy node whose GPUs are all busy."""
    node = FileNode(root, type)
    rows = (f"{i}, 100, 61, 612.5, 1980, 70000, 0x{4:016x}" for i in range(node.hardware.gpus))
    node.answer("samples", rows)
    node.answer("processes", ["4242, python, 70000"])
    for device in node.devices:
        node.count(device, tx_pkts=1000, retrans_pkts=0, rdma_write_bytes=7)
    return node


@cache
def printed():
    with tempfile.TemporaryDirectory() as folder:
        node = training_node(Path(folder) / "node")
        return node.run(passive_script()).replace(str(node.root), "")


class Nodes(Source):
    """Both the source and its shell. `said` has each node's text, or its outcome."""

    def __init__(self, size, waived=()):
        self.shell, self.said, self.known, self.commands = self, {}, [], 0
        for number in range(size):
            self.heal(number)
        self.sweep = Sweeper(self, waived).sweep

    @property
    def nodes(self):
        return [Node(name, name) for name in self.said]

    def heal(self, number):
        self.said[f"node-{number}"] = printed().replace("i-0123456789abcdef0", f"i-{number:017x}")

    def edit(self, number, old, new):
        assert old in self.said[f"node-{number}"]
        self.said[f"node-{number}"] = self.said[f"node-{number}"].replace(old, new, 1)

    def reading(self, number, name, *lines, status=0):
        """Put these lines in the place of one reading."""
        text = re.sub(rf"(?m)^{name}[:=] .*\n", "", self.said[f"node-{number}"])
        new = "".join(f"{name}: {line}\n" for line in lines) + f"{name}= {status} {len(lines)}\n"
        self.said[f"node-{number}"] = new + text

    def silence(self, number):
        self.said[f"node-{number}"] = Outcome(None, trouble="unreachable", detail="No answer.")

    def refresh(self):
        return list(self.known)

    def run(self, node, script, *, timeout):
        self.commands += 1
        said = self.said[node]
        said = said() if callable(said) else said
        return Outcome(0, said) if isinstance(said, str) else said

    def close(self):
        pass


def statuses(health):
    return [node.status for node in health.nodes]


def brief(health):
    return [(f.id, f.severity, *f.nodes) for f in health.findings]


def told(health):
    return [(c.kind, c.finding and c.finding.id, *c.nodes) for c in health.changes]
