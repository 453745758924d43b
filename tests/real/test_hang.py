"""`diagnose` on what real PyTorch writes. There is no GPU, so gloo stands in for NCCL."""

import os
import subprocess

import efalaunch
from tests.real import fetch

# Rank 2 skips a call of its pair. Rank 3 waits for it there, and ranks 0 and 1 wait for both.
JOB = """\
import datetime, os, pathlib, sys, time
import torch, torch.distributed as dist
from torch._C import _distributed_c10d as c10d

rank, folder = int(sys.argv[1]), pathlib.Path(sys.argv[2])
dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(minutes=5), 4, rank)
pair = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]
values = torch.ones(8)

def dump(name):
    for form, data in (("pickle", c10d._dump_fr_trace()), ("json", c10d._dump_fr_trace_json())):
        (folder / f"{name}-{form}").mkdir(exist_ok=True)
        (folder / f"{name}-{form}" / f"rank_{rank}").write_bytes(data)

def step():
    dist.all_reduce(values, group=pair)
    dist.all_reduce(values)

step()
step()
dump("healthy")
if rank < 2:
    dist.all_reduce(values, group=pair)
    dist.all_reduce(values, async_op=True)
elif rank == 3:
    dist.all_reduce(values, group=pair, async_op=True)
dump("hung")
(folder / f"done-{rank}").touch()
while len(list(folder.glob("done-*"))) < 4:
    time.sleep(0.1)
os._exit(0)
"""


def test_the_rank_that_skipped_a_call_is_named(tmp_path):
    python, script = fetch.torch_python(), tmp_path / "train.py"
    script.write_text(JOB)
    env = os.environ | {"TORCH_FR_BUFFER_SIZE": "2000", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [subprocess.Popen([python, script, str(n), tmp_path], env=env) for n in range(4)]
    try:
        assert [rank.wait(300) for rank in ranks] == [0] * 4
    finally:
        for rank in ranks:
            rank.kill()

    for form in ("json", "pickle"):
        healthy = efalaunch.diagnose(tmp_path / f"healthy-{form}")
        assert (healthy.exit_code, healthy.dumps, healthy.culprits) == (0, 4, [])
        hung = efalaunch.diagnose(tmp_path / f"hung-{form}")
        assert [culprit.rank for culprit in hung.culprits] == [2]
        assert "never entered all_reduce 3 of group 2; 3 ranks wait" in hung.culprits[0].reason
    assert f"{script}:17 in step" in hung.findings[0].summary
    (tmp_path / "hung-pickle" / "rank_2").unlink()
    assert [one.rank for one in efalaunch.diagnose(tmp_path / "hung-pickle").culprits] == [2]
