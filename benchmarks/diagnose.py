"""Times `efalaunch diagnose` against `grep -c -F` on a generated log of 4,096 ranks.

Usage: python -m benchmarks.diagnose [MEGABYTES...]    (default: 100 1000)

There are three shapes: channels over the network are a quarter of all lines, or a third, or a
third with the time before every line, as `kubectl logs --timestamps` gives them.
Times are CPU seconds of the whole process, start-up included.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Iterator
from itertools import count, repeat, zip_longest
from pathlib import Path
from typing import NamedTuple

from efalaunch.diagnosis.collector import key_strings

RANKS, GPUS, CHANNELS = 4096, 8, 16
EFALAUNCH = [str(Path(sys.executable).with_name("efalaunch")), "diagnose", "--json"]

START_UP = """\
NCCL_SOCKET_IFNAME set by environment to ^docker,lo,veth
Bootstrap: Using enp71s0:10.1.{a}.{b}<0>
cudaDriverVersion 12080
NCCL version 2.27.7+cuda12.8
NET/Plugin: Loaded net plugin Libfabric (v10)
NET/Plugin: Failed to find ncclCollNetPlugin_v10 symbol.
NET/OFI Initializing aws-ofi-nccl 1.16.3
NET/OFI Using Libfabric version 2.1
NET/OFI Using CUDA driver version 12080 with runtime 12080
NET/OFI Configuring AWS-specific options
NET/OFI Setting provider_filter to efa
NET/OFI Internode latency set at 75.0 us
NET/OFI Using transport protocol RDMA (platform set)
NET/OFI Selected provider is efa, fabric is efa-direct (found 32 nics)
NET/OFI Creating one domain per process
NET/OFI Support for DMA-BUF registrations: false
NET/OFI Adding FI_EFA_FORK_SAFE=1 to environment
Initialized NET plugin Libfabric
TUNER/Plugin: Could not find: libnccl-tuner.so. Using internal tuner plugin."""

COMMUNICATOR = """\
Assigned NET plugin Libfabric to comm
Using network Libfabric
ncclCommInitRankConfig {comm} - Init START
Bootstrap timings total 1.482210 (create 0.000041, send 0.000310, recv 0.901220, ring 0.512001)
MNNVL busId 0x53000 fabric UUID 0.0 cliqueId 0x0 state 3 healthMask 0x0
Setting affinity for GPU {gpu} to 0-47,96-143
NVLS multicast support is available on dev {gpu} (NVLS_NCHANNELS 16)
comm 0x55e0c1a7f2d0 rank {rank} nRanks 4096 nNodes 512 localRanks 8 localRank {gpu} MNNVL 0
Trees {trees}
P2P Chunksize set to 524288
[Proxy Service] Device {gpu} CPU core 12
[Proxy Service UDS] Device {gpu} CPU core 14
threadThresholds 8/8/64 | 32768/8/64 | 512 | 512
16 coll channels, 16 collnet channels, 16 nvls channels, 16 p2p channels, 2 p2p channels per peer
ncclCommInitRankConfig {comm} - Init COMPLETE
Init timings - ncclCommInitRankConfig: rank {rank} nranks 4096 total 6.10 (kernels 0.21, rest 0.02)
[Proxy Progress] Device {gpu} CPU core 20"""


def rank_messages(rank: int, first: bool, dense: bool) -> Iterator[str]:
    """What one rank logs for one communicator, with its ring and tree connections."""
    node, gpu = divmod(rank, GPUS)
    if first:
        yield from START_UP.format(a=node // 250, b=node % 250 + 1).splitlines()
    comm = (
        f"comm 0x55e0c1a7f2d0 rank {rank} nranks {RANKS} cudaDev {gpu} nvmlDev {gpu} "
        "busId 53000 commId 0x6c1f0e2a9b7d4c35"
    )
    trees = " ".join(f"[{c}] {rank + 1}/-1/-1->{rank}->{rank - 1}" for c in range(CHANNELS))
    yield from COMMUNICATOR.format(comm=comm, gpu=gpu, rank=rank, trees=trees).splitlines()
    # A GPU leads its node on the channels of its own NIC, and uses NVLink on all the others.
    # With `dense` it also has channels to other nodes on some of those, as for all-to-all.
    for kind, hops in (("rings", (1,)), ("trees", (1, 2, 4))):
        for channel in range(CHANNELS):
            link = f"Channel {channel:02}/0 : {rank}[{gpu}] ->"
            yield f"{link} {node * GPUS + (gpu + 1) % GPUS}[{(gpu + 1) % GPUS}] via P2P/CUMEM"
            others = (1,) if dense and kind == "rings" and channel < 7 else ()
            for hop in hops if channel % GPUS == gpu else others:
                for way in ("receive", "send"):
                    peer = (rank + hop * GPUS) % RANKS
                    yield f"{link} {peer}[{gpu}] [{way}] via NET/Libfabric/{gpu}/GDRDMA"
        yield f"Connected all {kind}"


def write_log(path: Path, megabytes: int, dense: bool, stamped: bool = False) -> None:
    """Ranks interleave, as under srun, and make communicators until the log is large enough."""
    shuffle = random.Random(0).shuffle
    stamps = (f"2026-01-02T03:04:05.{n:09}Z " for n in count()) if stamped else repeat("")
    with path.open("w") as file:
        for number in range(sys.maxsize):
            for start in range(0, RANKS, 512):
                ranks = list(range(start, start + 512))
                shuffle(ranks)
                logs = [_prefixed(rank, number, dense) for rank in ranks]
                for lines in zip_longest(*logs, fillvalue=""):
                    file.writelines(next(stamps) + line for line in lines if line)
                if file.tell() >= megabytes * 1_000_000:
                    return


def _prefixed(rank: int, number: int, dense: bool = False) -> list[str]:
    node, gpu = divmod(rank, GPUS)
    host, pid = f"ip-10-1-{node // 250}-{node % 250 + 1}", 20000 + rank
    prefix = f"{node:3}: {host}:{pid}:{pid + 300 + number} [{gpu}] NCCL INFO "
    return [f"{prefix}{message}\n" for message in rank_messages(rank, number == 0, dense)]


class Cost(NamedTuple):
    """What one process used."""

    seconds: float
    megabytes: float
    output: bytes


def measure(command: list[str]) -> Cost:
    """Run a command to its end. It is started by a bare Python, whose size it inherits."""
    parent = (
        "import os, subprocess, sys; p = subprocess.Popen(sys.argv[1:], stderr=subprocess.DEVNULL);"
        "u = os.wait4(p.pid, 0)[2]; print(u.ru_utime + u.ru_stime, u.ru_maxrss, file=sys.stderr)"
    )
    run = subprocess.run(
        [sys.executable, "-S", "-c", parent, *command],
        capture_output=True,
        check=True,
        env=os.environ | {"LC_ALL": "C"},
    )
    seconds, size = map(float, run.stderr.split())
    return Cost(seconds, size / (1e6 if sys.platform == "darwin" else 1e3), run.stdout)


def compare(folder: Path, megabytes: int, dense: bool, stamped: bool) -> None:
    """Print one size's figures."""
    log, keys = folder / "large.log", folder / "keys"
    write_log(log, megabytes, dense, stamped)
    keys.write_text("\n".join(key_strings()) + "\n")
    grep = measure(["grep", "-c", "-F", "-f", str(keys), str(log)])
    ours = measure([*EFALAUNCH, str(log)])
    result = json.loads(ours.output)
    if result["transport"] != "efa" or len(result["hosts"]) != RANKS // GPUS:
        raise SystemExit("The log was misread, so its time means nothing.")
    channels = sum(host["gdr_channels"] for host in result["hosts"])
    lines = int(measure(["grep", "-c", "", str(log)]).output)
    if channels != int(measure(["grep", "-c", "-F", "/GDRDMA", str(log)]).output):
        raise SystemExit("The channels were miscounted, so the time means nothing.")
    print(
        f"{log.stat().st_size / 1e6:,.0f} MB, {channels / lines:.0%} network channels, "
        f"{'with times, ' * stamped}"
        f"{int(grep.output):,} lines with a key: "
        f"diagnose {ours.seconds:.2f} s, {ours.megabytes:.0f} MB; grep {grep.seconds:.2f} s; "
        f"ratio {ours.seconds / grep.seconds:.2f}"
    )
    log.unlink()


def awkward_inputs(folder: Path) -> None:
    """Print the figures for a small log, and for inputs that could hang a reader."""
    packer = zlib.compressobj(wbits=31)
    bomb = b"".join(packer.compress(b"x" * 1_000_000) for _ in range(1000)) + packer.flush()
    inputs = {
        "small log": ("".join(_prefixed(0, 0)).encode(), 1),
        "100 MB line of filler": (b"x" * 1000, 100_000),
        "100 MB line of keys": (b"NCCL INFO Using network Socket ".ljust(50), 2_000_000),
        "gzip bomb of 1 GB": (bomb, 1),
    }
    path = folder / "awkward.log"
    for name, (unit, times) in inputs.items():
        path.write_bytes(unit * times)
        cost = measure([*EFALAUNCH, str(path)])
        print(f"{name}: {cost.seconds:.2f} s, {cost.megabytes:.0f} MB")


def main(sizes: tuple[int, ...] = (100, 1000)) -> None:
    """Print every figure."""
    with tempfile.TemporaryDirectory() as folder:
        for megabytes in sizes:
            for dense, stamped in ((False, False), (True, False), (True, True)):
                compare(Path(folder), megabytes, dense, stamped)
        awkward_inputs(Path(folder))


if __name__ == "__main__":
    main(tuple(map(int, sys.argv[1:])) or (100, 1000))
