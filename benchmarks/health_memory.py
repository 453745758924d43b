"""Shows that a watch's memory stays flat, on nodes in memory that fail, recover and are replaced.

Usage: python -m benchmarks.health_memory [SWEEPS [NODES]]    (default: 1000 8)

Each sweep is parsed, judged, written as metrics and worded for a webhook. No SSH or AWS is used.
"""

import gc
import random
import resource
import sys
import tempfile
import threading
import time
from itertools import count
from pathlib import Path

from efalaunch.model.health import HealthOptions
from efalaunch.model.progress import Progress
from efalaunch.monitor.outlets import open_outlets
from efalaunch.monitor.webhook import message
from tests.monitor.memory import XID, Nodes


def peak_mib() -> float:
    """The most resident memory so far. Linux gives KiB, and macOS bytes."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1 << (20 if sys.platform == "darwin" else 10))


def main(sweeps: int = 1000, size: int = 8) -> None:
    """Print a Markdown table."""
    nodes, dice, numbers, changes = Nodes(size), random.Random(0), count(size), 0
    print("| Sweeps | Changes told | Peak MiB | Live objects | Threads | CPU s |")
    print("|---|---|---|---|---|---|")
    with (
        tempfile.TemporaryDirectory() as folder,
        open_outlets(HealthOptions(metrics=Path(folder) / "a.prom"), None, Progress()) as publish,
    ):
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
                sizes = f"{peak_mib():.1f} | {len(gc.get_objects()):,} | {threading.active_count()}"
                print(f"| {sweep} | {changes} | {sizes} | {time.process_time():.0f} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
