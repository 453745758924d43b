"""Times a cold sweep of 20 facts from real OpenSSH servers on loopback, beside other tools.

Usage: python -m benchmarks.ssh_sweep [HOSTS [ROUNDS]]    (default: 256 3)

Each tool is a new process given the same single script, in turn within each round. The figures are
medians, start-up included. CPU is the client's alone. Peers run only under `python -m benchmarks`.
"""

import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.peers import from_pypi, from_system
from tests.sshd import Sshds

SCRIPT = "; ".join(f"echo fact{number}=$$" for number in range(19)) + "; echo last=$(uname -s)"

ARGUMENTS = "import sys; script, key, known, port, user, *hosts = sys.argv[1:]; port = int(port)\n"

OURS = """
import os
from pathlib import Path
from efalaunch.model.cluster import Node
from efalaunch.model.options import AccessOptions
from efalaunch.util.parallel import fan_out
from efalaunch.ssh.hosts import open_hosts
access = AccessOptions(ssh_key=Path(key), known_hosts=Path(known), ssh_port=port,
                       ssh_config=Path(os.devnull), jump=os.environ.get("JUMP"))
with open_hosts([Node(host, host) for host in hosts], access) as shell:
    for outcome in fan_out(lambda host: shell.run(host, script, timeout=300), hosts).values():
        print(outcome.stdout)
"""

BARE = """
import paramiko, socket
from concurrent.futures import ThreadPoolExecutor
identity = paramiko.PKey.from_path(key)
def visit(host):
    raw = socket.create_connection((host, port))
    raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with paramiko.Transport(raw) as transport:
        transport.connect(username=user, pkey=identity)
        channel = transport.open_session()
        channel.exec_command("echo last=")
        return channel.makefile().read().decode()
print(*ThreadPoolExecutor(64).map(visit, hosts))
"""

PARALLEL_SSH = """
from pssh.clients import ParallelSSHClient
client = ParallelSSHClient(hosts, user=user, port=port, pkey=key, pool_size=64, allow_agent=False)
for output in client.run_command(script):
    print(*output.stdout)
"""


def contenders(sshds: Sshds) -> dict[str, tuple[list[str], dict[str, str]]]:
    """Each tool's command line and extra variables."""
    hosts = [server.address for server in sshds.servers]
    given = [SCRIPT, str(sshds.key), str(sshds.known_hosts), str(sshds.port), sshds.user, *hosts]
    ssh = f"-F /dev/null -i {sshds.key} -p {sshds.port} -oUserKnownHostsFile={sshds.known_hosts}"
    # The key exchange that the libraries use; OpenSSH's default is a slower, post-quantum one.
    ssh += " -oKexAlgorithms=curve25519-sha256"
    peer = ["-f", "64", "-w", ",".join(hosts)]

    def python(code: str, interpreter: str = sys.executable) -> list[str]:
        return [interpreter, "-c", ARGUMENTS + code, *given]

    found = {
        "efalaunch": (python(OURS), {}),
        "efalaunch, one jump": (python(OURS), {"JUMP": f"{hosts[0]}:{sshds.port}"}),
        "bare paramiko, one echo": (python(BARE), {}),
    }
    if interpreter := from_pypi("parallel-ssh", "python"):
        found["parallel-ssh"] = (python(PARALLEL_SSH, interpreter), {})
    if from_system("pdsh", "pdsh"):
        argv = ["pdsh", "-R", "ssh", "-t", "120", *peer, SCRIPT]
        found["pdsh"] = (argv, {"PDSH_SSH_ARGS_APPEND": ssh})
    if from_system("clustershell", "clush"):
        found["clush"] = (["clush", "--nostdin", "-t", "120", "-o", ssh, *peer, SCRIPT], {})
    return found


def sweep(argv: list[str], variables: dict[str, str]) -> tuple[float, float, int]:
    """Wall seconds, CPU seconds, and how many hosts answered."""

    def cpu() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    cpu_before, started = cpu(), time.monotonic()
    done = subprocess.run(argv, env=os.environ | variables, capture_output=True, text=True)
    return time.monotonic() - started, cpu() - cpu_before, done.stdout.count("last=")


def main(hosts: int = 256, rounds: int = 3) -> None:
    """Print a Markdown table."""
    with tempfile.TemporaryDirectory() as folder, Sshds(Path(folder)) as sshds:
        for _ in range(hosts):
            sshds.start()
        tools = contenders(sshds)
        runs = [{name: sweep(*tool) for name, tool in tools.items()} for _ in range(rounds)]
    ours = statistics.median(run["efalaunch"][0] for run in runs)
    print(f"| Client | Wall s | Times ours | Client CPU s | Fewest of {hosts} hosts |")
    print("|---|---|---|---|---|")
    for name in tools:
        wall, cpu, answered = zip(*(run[name] for run in runs), strict=True)
        seconds = statistics.median(wall)
        middle = f"{seconds:.2f} | {seconds / ours:.2f} | {statistics.median(cpu):.2f}"
        print(f"| {name} | {middle} | {min(answered)} |")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
