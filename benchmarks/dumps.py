"""Times `efalaunch diagnose` against PyTorch's analyzer on generated flight-recorder dumps.

Usage: python -m benchmarks.dumps [RANKS...]    (default: 512 4096)

The analyzer runs on the first size only, under this Python or the one that EFALAUNCH_TEST_PYTHON
names, if that has torch. Times are CPU seconds of the whole process, start-up included.
"""

import json
import os
import pickle
import pickletools
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.diagnose import EFALAUNCH, Cost, measure

GPUS, ENTRIES, CULPRIT = 8, 2000, 137
#: A step: the group's local id, its name, and the call.
STEP = (
    (1, ("@tensor", "tensor"), "_all_gather_base", 1 << 20, GPUS << 20),
    (1, ("@tensor", "tensor"), "_reduce_scatter_base", GPUS << 20, 1 << 20),
    (2, ("@data", "data"), "all_reduce", 1 << 24, 1 << 24),
    (0, ("0", "default_pg"), "all_reduce", 1, 1),
)
FRAMES = [
    {"name": name, "filename": file, "line": line}
    for name, file, line in (
        ("all_reduce", "/venv/site-packages/torch/distributed/distributed_c10d.py", 3245),
        ("wrapper", "/venv/site-packages/torch/distributed/c10d_logger.py", 83),
        *((f"layer_{n}", "/job/model.py", 100 + n) for n in range(8)),
        ("<module>", "/job/train.py", 40),
    )
]
ANALYZER = (
    "import os, sys; os.dup2(1, 2);"
    "from torch.distributed.flight_recorder.fr_trace import main; main(sys.argv[1:])"
)


def _entry(record: int, seq: int, done: bool) -> dict[str, Any]:
    local_id, group, name, size_in, size_out = STEP[record % len(STEP)]
    created = 1_700_000_000_000_000_000 + record * 1_000_000
    return {
        "frames": list(FRAMES),
        "record_id": record,
        "pg_id": local_id,
        "process_group": (*group,),
        "thread_name": "python",
        "thread_id": "140159705987968",
        "collective_seq_id": seq,
        "p2p_seq_id": 0,
        "op_id": seq,
        "profiling_name": sys.intern(f"nccl:{name}"),
        "time_created_ns": created,
        "input_sizes": [[size_in]],
        "input_dtypes": ["BFloat16"],
        "output_sizes": [[size_out]],
        "output_dtypes": ["BFloat16"],
        "state": "completed" if done else "scheduled",
        "time_discovered_started_ns": None,
        "time_discovered_completed_ns": created + 500_000 if done else None,
        "retired": done,
        "timeout_ms": 600_000,
        "is_p2p": False,
    }


def _template(entries: int) -> bytes:
    """A dump with stand-ins for what differs between ranks. Its last all-reduce never ends."""
    counts, made = [0, 0, 0], []
    for record in range(entries):
        local_id = STEP[record % len(STEP)][0]
        counts[local_id] += 1
        made.append(_entry(record, counts[local_id], done=record < ENTRIES - 1))
    groups = {name: desc for _, (name, desc), *_ in STEP}
    dump = {
        "version": "2.10",
        "pg_config": {n: {"name": n, "desc": d, "ranks": f"@{d} ranks"} for n, d in groups.items()},
        "comm_lib_version": "2.27.7",
        "pg_status": {
            str(local_id): {
                "last_enqueued_collective": count,
                "last_started_collective": -1,
                "last_completed_collective": count - (local_id == 0 and entries == ENTRIES),
            }
            for local_id, count in enumerate(counts)
        },
        "entries": made,
    }
    # Like PyTorch's own pickler, keep in the memo only what is used again.
    return pickletools.optimize(pickle.dumps(dump, protocol=2))


def _string(text: str) -> bytes:
    return pickle.BINUNICODE + len(text).to_bytes(4, "little") + text.encode()


def write_dumps(folder: Path, ranks: int) -> None:
    """A job with tensor and data parallelism, in which CULPRIT never enters the last call."""
    waiting, culprit = _template(ENTRIES), _template(ENTRIES - 1)
    for rank in range(ranks):
        node, gpu = divmod(rank, GPUS)
        data = culprit if rank == CULPRIT else waiting
        for stand_in, value in {
            "@tensor": 1 + GPUS + node,
            "@data": 1 + gpu,
            "@tensor ranks": list(range(node * GPUS, (node + 1) * GPUS)),
            "@data ranks": list(range(gpu, ranks, GPUS)),
            "@default_pg ranks": list(range(ranks)),
        }.items():
            data = data.replace(_string(stand_in), _string(str(value)))
        (folder / f"rank_{rank}").write_bytes(data)


def _analyzer(folder: Path, ours: Cost) -> None:
    python = os.environ.get("EFALAUNCH_TEST_PYTHON", sys.executable)
    if subprocess.call([python, "-c", "import torch"], stderr=subprocess.DEVNULL):
        print("Skipping PyTorch's analyzer. To install it: pip install torch", file=sys.stderr)
        return
    theirs = measure([python, "-c", ANALYZER, str(folder), "--prefix", "rank_"])
    named = re.findall(rb"missing ranks: \{([\d, ]+)\}", theirs.output)
    if named != [b"%d" % CULPRIT]:
        raise SystemExit(f"The analyzer named {named}, so its time means nothing.")
    print(
        f"  PyTorch's analyzer, same culprit: {theirs.seconds:.1f} s, {theirs.megabytes:,.0f} MB; "
        f"diagnose is {theirs.seconds / ours.seconds:.1f} times as fast, in "
        f"{ours.megabytes / theirs.megabytes:.1%} of the memory"
    )


def main(sizes: tuple[int, ...]) -> None:
    """Print every figure."""
    for ranks in sizes:
        with tempfile.TemporaryDirectory() as name:
            write_dumps(Path(name), ranks)
            size = sum(file.stat().st_size for file in Path(name).iterdir())
            ours = measure([*EFALAUNCH, name])
            if [one["rank"] for one in json.loads(ours.output)["culprits"]] != [CULPRIT]:
                raise SystemExit("The dumps were misread, so their time means nothing.")
            print(
                f"{ranks:,} ranks, {size / 1e6:,.0f} MB: diagnose {ours.seconds:.1f} s, "
                f"{ours.megabytes:.0f} MB; {ours.seconds / ranks * 1000:.1f} ms a rank",
                flush=True,
            )
            if ranks == sizes[0]:
                _analyzer(Path(name), ours)


if __name__ == "__main__":
    main(tuple(map(int, sys.argv[1:])) or (512, 4096))
