"""Shows that a watch's memory stays flat, on nodes that fail, recover and are replaced.

Usage: python -m benchmarks.health_memory [SWEEPS [NODES]]    (default: 1000 8)

Each node's answer is canned, and is printed by a command on one real OpenSSH server. Each sweep is
parsed, judged, written as metrics and worded for a webhook. No AWS is used.
"""

import gc
import random
import resource
import shlex
import sys
import tempfile
import threading
import time
from itertools import count
from pathlib import Path

from efalaunch.model.health import HealthOptions
from efalaunch.model.progress import Progress
from efalaunch.model.remote import Outcome, Shell
from efalaunch.monitor.outlets import open_outlets
from efalaunch.monitor.webhook import message
from efalaunch.ssh.hosts import open_hosts
from tests.monitor.memory import XID, Nodes
from tests.sshd import Sshds


class NodesOverSsh(Nodes):
    """Their answers cross one connection, which lasts as long as the watch."""

    def __init__(self, size: int, shell: Shell, host: str) -> None:
        super().__init__(size)
        self._ssh, self._host = shell, host

    def run(self, node: str, script: str, *, timeout: float) -> Outcome:
        """Have the server print what the node would."""
        canned: Outcome = super().run(node, script, timeout=timeout)
        if not canned.ok:
            return canned
        return self._ssh.run(self._host, f"printf %s {shlex.quote(canned.stdout)}", timeout=timeout)


def peak_mib() -> float:
    """The most resident memory so far. Linux gives KiB, and macOS bytes."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1 << (20 if sys.platform == "darwin" else 10))


def main(sweeps: int = 1000, size: int = 8) -> None:
    """Print a Markdown table."""
    with tempfile.TemporaryDirectory() as folder, Sshds(Path(folder) / "sshd") as sshds:
        sshds.start()
        with open_hosts(sshds.nodes, sshds.access()) as shell:
            watch(NodesOverSsh(size, shell, sshds.nodes[0].name), sweeps, Path(folder) / "a.prom")


def watch(nodes: Nodes, sweeps: int, metrics: Path) -> None:
    """Python's allocated blocks show a leak long before the resident size does."""
    dice, numbers, changes = random.Random(0), count(len(nodes.said)), 0
    print("| Sweeps | Changes told | Peak MiB | Allocated blocks | Threads | CPU s |")
    print("|---|---|---|---|---|---|")
    with open_outlets(HealthOptions(metrics=metrics), None, Progress()) as publish:
        for sweep in range(1, sweeps + 1):
            number = int(dice.choice(list(nodes.said)).removeprefix("node-"))
            nodes.heal(number)
            if (luck := dice.random()) < 0.2:
                nodes.reading(number, "xids", XID.replace("99.1", f"{sweep}.0"))
            elif luck < 0.3:
                nodes.silence(number)
            elif luck < 0.5:
                nodes.edit(number, "rx_drops=0", f"rx_drops={sweep * 1000}")
            elif luck < 0.6:
                del nodes.said[f"node-{number}"]
                nodes.heal(next(numbers))
            health = nodes.sweep()
            publish(health)
            message(health)
            changes += len(health.changes)
            if sweep % max(sweeps // 5, 1) == 0:
                gc.collect()
                blocks = sys.getallocatedblocks()
                sizes = f"{peak_mib():.1f} | {blocks:,} | {threading.active_count()}"
                print(f"| {sweep} | {changes} | {sizes} | {time.process_time():.0f} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
