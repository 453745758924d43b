"""Times `efalaunch health` on real OpenSSH servers on loopback, beside clush with the same script.

Usage: python -m benchmarks.health_sweep [HOSTS [ROUNDS]]    (default: 256 3)

Every server is the same canned p5.48xlarge under a job. efalaunch parses and judges the answers,
and clush only prints them. Each is a new process, in turn within each round. The figures are
medians, start-up included. CPU is the client's alone. clush runs only under `python -m benchmarks`.
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.peers import from_system
from efalaunch.checks.passive import passive_script
from tests.monitor.memory import training_node
from tests.sshd import Sshds

#: A command line, and how many healthy hosts its output shows.
Tool = tuple[list[str], Callable[[str], int]]


def good_nodes(output: str) -> int:
    """How many hosts `health --json` found good."""
    return sum(node["status"] == "good" for node in json.loads(output)["nodes"])


def contenders(sshds: Sshds) -> dict[str, Tool]:
    """efalaunch, and clush at its default fan-out and at ours."""
    hosts, file = [server.address for server in sshds.servers], sshds.folder / "hosts"
    file.write_text("\n".join(hosts))
    ours = [sys.executable, "-m", "efalaunch", "health", "--json", f"--hosts={file}"]
    ours += [f"--ssh-key={sshds.key}", f"--known-hosts={sshds.known_hosts}"]
    ours += [f"--ssh-port={sshds.port}", f"--ssh-config={os.devnull}"]
    found: dict[str, Tool] = {"efalaunch health": (ours, good_nodes)}
    ssh = f"-F /dev/null -i {sshds.key} -p {sshds.port} -oUserKnownHostsFile={sshds.known_hosts}"
    # The key exchange that paramiko uses; OpenSSH's default is a slower, post-quantum one.
    ssh += " -oKexAlgorithms=curve25519-sha256"
    for width in sorted({min(64, len(hosts)), len(hosts)}) if _has_clush() else ():
        argv = ["clush", "-t", "120", "-o", ssh, "-f", str(width), "-w", ",".join(hosts), "sh"]
        found[f"clush, {width} at once"] = (argv, lambda text: text.count("readings end"))
    return found


def _has_clush() -> bool:
    return bool(from_system("clustershell", "clush"))


def sweep(tool: Tool, state: Path) -> tuple[float, float, int]:
    """Wall seconds, CPU seconds, and how many hosts were seen to be healthy."""

    def cpu() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    argv, count = tool
    env = os.environ | {"EFALAUNCH_STATE_DIR": str(state)}
    cpu_before, started = cpu(), time.monotonic()
    done = subprocess.run(argv, env=env, input=passive_script(), capture_output=True, text=True)
    return time.monotonic() - started, cpu() - cpu_before, count(done.stdout)


def main(hosts: int = 256, rounds: int = 3) -> None:
    """Print a Markdown table."""
    with tempfile.TemporaryDirectory() as name, Sshds(Path(name) / "sshd") as sshds:
        root = training_node(Path(name) / "node").root
        for _ in range(hosts):
            sshds.start(env={"EFALAUNCH_NODE_ROOT": root, "PATH": f"{root}/bin:/usr/bin:/bin"})
        tools, state = contenders(sshds), Path(name) / "state"
        runs = [{key: sweep(tool, state) for key, tool in tools.items()} for _ in range(rounds)]
    ours = statistics.median(run["efalaunch health"][0] for run in runs)
    print(f"| Client | Wall s | Times ours | Client CPU s | Fewest of {hosts} hosts |")
    print("|---|---|---|---|---|")
    for key in tools:
        wall, cpu, answered = zip(*(run[key] for run in runs), strict=True)
        seconds = statistics.median(wall)
        middle = f"{seconds:.2f} | {seconds / ours:.2f} | {statistics.median(cpu):.2f}"
        print(f"| {key} | {middle} | {min(answered)} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
