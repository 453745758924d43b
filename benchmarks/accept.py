"""Times a simulated `accept --level standard` with five bad nodes, at 64 nodes and at 512.

Usage: python -m benchmarks.accept [--beside COMMIT] [--faults KIND,...] [NODES...]

The sizes default to 64 and 512. The launcher has 256 open files at most. A two-node run with no
fault comes first. With --beside, that commit's launcher repeats the last run, in today's simulator.
"""

import argparse
import io
import json
import resource
import subprocess
import sys
import tarfile
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from benchmarks.peers import ROOT

BIN = Path(sys.executable).parent
OPEN_FILES = 256
#: Found by the pair rounds, by the probe, from the logs and under load.
FAULTS = ("slow-node", "slow-rail", "xid", "gdr-off", "throttle")

# The command itself, with a count of its further pages, its log bytes and what it uses.
LAUNCHER = f"""
import atexit, json, resource, sys, time
from pathlib import Path
resource.setrlimit(resource.RLIMIT_NOFILE, ({OPEN_FILES}, {OPEN_FILES}))
from botocore.client import BaseClient
from efalaunch.cli.main import main
from efalaunch.jobs.logstream import LogStream
sizes, unpack = [], LogStream.__call__
LogStream.__call__ = lambda self, data: sizes.append(len(data)) or unpack(self, data)
pages, call = [], BaseClient._make_api_call
def counted(self, action, arguments):
    pages.extend([action] * ("NextToken" in arguments))
    return call(self, action, arguments)
BaseClient._make_api_call = counted
def save():
    used = resource.getrusage(resource.RUSAGE_SELF)
    megabytes = used.ru_maxrss / 1e6
    if (status := Path("/proc/self/status")).exists():  # Linux's ru_maxrss includes the parent's.
        megabytes = int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6
    figures = {{"cpu": sum(used[:2]), "megabytes": megabytes, "sent": sum(sizes), "pages": pages}}
    Path("launcher.json").write_text(json.dumps(figures))
atexit.register(save)
sys.exit(main())
"""

# Another commit's command, which is first on the path. Only its CPU time is wanted.
OTHER_LAUNCHER = f"""
import atexit, json, resource, sys
from pathlib import Path
resource.setrlimit(resource.RLIMIT_NOFILE, ({OPEN_FILES}, {OPEN_FILES}))
sys.path.insert(0, "src")
from efalaunch.cli.main import main
def save():
    cpu = sum(resource.getrusage(resource.RUSAGE_SELF)[:2])
    Path("launcher.json").write_text(json.dumps({{"cpu": cpu}}))
atexit.register(save)
sys.exit(main())
"""


@dataclass
class Run:
    """What one run took and found."""

    nodes: int
    seconds: float
    cpu: float
    launcher: dict
    ledger: dict
    report: dict
    log_bytes: int

    @property
    def exact(self) -> bool:
        """Whether the faulty nodes are all bad, and every other node is good."""
        return len(self.report["nodes"]) == self.nodes and all(
            node["status"] == ("bad" if node["instance_id"] in self.ledger["faulty"] else "good")
            for node in self.report["nodes"]
        )

    @property
    def calls(self) -> Counter:
        """AWS calls by action, with dry runs and without a reply's further pages."""
        made = Counter(self.ledger["api_calls"]) + Counter(self.ledger["dry_runs"])
        return made - Counter(self.launcher["pages"])


def accept(folder: Path, nodes: int, faults: tuple[str, ...], program: str = LAUNCHER) -> Run:
    """Run it in an empty folder, with the faults spread over the cluster."""
    simulator = [BIN / "efalaunch-sim", "--ledger", "ledger.json"]
    for number, fault in enumerate(faults):
        simulator += ["--fault", f"{fault}@{(2 * number + 1) * nodes // (2 * len(faults))}"]
    command = f"accept --type p5.48xlarge --count {nodes} --level standard --out run --json --yes"
    before, started = _cpu(), time.monotonic()
    done = subprocess.run(
        [*simulator, "--", sys.executable, "-c", program, *command.split()],
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=1800,
    )
    seconds, cpu = time.monotonic() - started, _cpu() - before
    if done.returncode != (1 if faults else 0):
        raise SystemExit(f"accept exited with {done.returncode}:\n{done.stderr[-4000:]}")
    launcher, ledger = (
        json.loads((folder / f"{n}.json").read_text()) for n in ("launcher", "ledger")
    )
    log_bytes = sum(path.stat().st_size for path in folder.glob("run/nodes/*/*.nccl.log"))
    return Run(nodes, seconds, cpu, launcher, ledger, json.loads(done.stdout), log_bytes)


def _cpu() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def figures(run: Run) -> dict[str, str]:
    """One column of the table."""
    keys = run.calls["GetConsoleOutput"]
    return {
        "Wall s, with the simulator": f"{run.seconds:.1f}",
        "CPU s, with the simulator": f"{run.cpu:.1f}",
        "Launcher's CPU s": f"{run.launcher['cpu']:.1f}",
        "Launcher's peak MB": f"{run.launcher['megabytes']:.0f}",
        "Exactly the faulty nodes named": "yes" if run.exact else "NO",
        "Left alive": str(len(run.ledger["alive"])),
        "SSH sessions a node": f"{run.ledger['ssh_commands'] / run.nodes:.1f}",
        "AWS calls for host keys": str(keys),
        "AWS calls for further pages": str(len(run.launcher["pages"])),
        "Other AWS calls": str(run.calls.total() - keys),
        "Longest mpirun command, bytes": str(max(len(t["command"]) for t in run.report["tests"])),
        "NCCL logs on disk, MB": f"{run.log_bytes / 1e6:.1f}",
        "Share of that sent": f"{run.launcher['sent'] / run.log_bytes:.1%}",
    }


def show(runs: list[Run]) -> None:
    """Print a Markdown table, and the calls and phases that differ with size."""
    columns = [figures(run) for run in runs]
    print("| Simulated |", " | ".join(f"{run.nodes} nodes" for run in runs), "|")
    print("|---" * (len(runs) + 1) + "|")
    for row in columns[0]:
        print(f"| {row} |", " | ".join(column[row] for column in columns), "|")
    first, last = runs[1], runs[-1]
    ratio = last.seconds / first.seconds
    print(f"\n{last.nodes} nodes take {ratio:.1f} times as long as {first.nodes}.")
    for action in sorted(first.calls | last.calls):
        if first.calls[action] != last.calls[action]:
            print(f"{action}: {first.calls[action]} calls, then {last.calls[action]}")
    for phase in last.report["phases"]:
        print(f"{phase['seconds']:6.1f} s  {phase['name']}")


def beside(commit: str, run: Run, faults: tuple[str, ...]) -> None:
    """Repeat a run with another commit's launcher, and print how their CPU times compare."""
    archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=ROOT)
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder, filter="data")
        subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)
        other = accept(Path(folder), run.nodes, faults, OTHER_LAUNCHER)
    ours, theirs = run.launcher["cpu"], other.launcher["cpu"]
    print(
        f"\nAt {run.nodes} nodes the launcher of {commit} takes {theirs:.1f} s of CPU, and "
        f"{'is' if other.exact else 'is NOT'} exact. Today's takes {ours:.1f} s, or "
        f"{ours / theirs:.0%} of that."
    )


def main() -> None:
    """Print every figure. Fail if a run's answer was wrong, since its time then means nothing."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accept")
    parser.add_argument("sizes", nargs="*", type=int, default=[64, 512], metavar="NODES")
    parser.add_argument("--beside", metavar="COMMIT")
    parser.add_argument("--faults", type=lambda text: tuple(text.split(",")), default=FAULTS)
    given = parser.parse_args()
    runs = []
    for nodes, faults in [(2, ()), *((size, given.faults) for size in given.sizes)]:
        with tempfile.TemporaryDirectory() as folder:
            runs.append(accept(Path(folder), nodes, faults))
    show(runs)
    for run in runs:
        if not run.exact or run.ledger["alive"]:
            found = "\n".join(finding["summary"] for finding in run.report["findings"][:20])
            raise SystemExit(f"At {run.nodes} nodes the answer was wrong, or left things:\n{found}")
    if given.beside:
        beside(given.beside, runs[-1], given.faults)


if __name__ == "__main__":
    main()
