"""`exec -- torchrun train.py` with real torchrun, on simulated nodes. gloo stands in for NCCL."""

import shlex
import subprocess

from tests.real.fetch import torch_python
from tests.real.hosts import need

TRAIN = """\
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
print(f"rank {dist.get_rank()} of {dist.get_world_size()} has {total.item()}", flush=True)
dist.destroy_process_group()
"""
SESSION = """\
set -e
efalaunch up --type g4dn.8xlarge --count 3 --no-verify >&2
efalaunch cp --node 1-2 train.py : >&2
efalaunch cp --node 1-2 torchrun :/opt/pytorch/bin/ >&2
efalaunch exec --node 1-2 --timeout 5m -- torchrun train.py
efalaunch down --yes >&2
"""


def test_torchrun_spans_the_chosen_nodes_with_no_flags(tmp_path):
    need("unshare", "ip")
    (tmp_path / "train.py").write_text(TRAIN)
    (tmp_path / "torchrun").write_text(
        "#!/bin/sh\nexport GLOO_SOCKET_IFNAME=lo\n"
        f'exec {shlex.quote(torch_python())} -m torch.distributed.run "$@"\n'
    )
    (tmp_path / "torchrun").chmod(0o755)
    # torchrun listens on every interface, so it gets a network that has only loopback.
    inside = 'ip link set lo up && exec efalaunch-sim -- sh -c "$0"'
    done = subprocess.run(
        ["unshare", "--net", "sh", "-c", inside, SESSION],
        cwd=tmp_path,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    ranks = sorted(line for line in done.stdout.splitlines() if " has " in line)
    assert ranks == ["node-1: rank 0 of 2 has 3", "node-2: rank 1 of 2 has 3"]
