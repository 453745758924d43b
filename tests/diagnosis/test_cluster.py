"""`diagnose --cluster` on simulated nodes. The job is a stand-in: files in each node's /proc, a
thread behind each rank's dump pipe, and a RAS responder on a loopback port of its own."""

import json
import os
import pickle
import select
import socketserver
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from efalaunch.diagnosis import collected, survey
from efalaunch.diagnosis.reader import diagnose_logs
from efalaunch.errors import UsageError
from tests.cluster.living import living
from tests.diagnosis.logs import ids, only
from tests.diagnosis.test_dumps import job, late, upto
from tests.diagnosis.test_hangs import ras_text
from tests.simulator import Simulator

XID = "[{:12.6f}] NVRM: Xid (PCI:0000:00:1e): 79, pid=1, GPU has fallen off the bus.\n"


@contextmanager
def in_thread(work, stop):
    thread = threading.Thread(target=work)
    thread.start()
    try:
        yield
    finally:
        stop()
        thread.join()


@contextmanager
def ras_responder(asked):
    """Answers as NCCL does before 2.28.7, which has no JSON."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            for line in self.rfile:
                asked.append(line.decode().strip())
                if line == b"verbose status\n":
                    self.wfile.write(ras_text().encode())
                    return
                self.wfile.write(b"ERROR: Unknown command " + line)

    with (
        socketserver.TCPServer(("127.0.0.1", 0), Handler) as server,
        in_thread(server.serve_forever, server.shutdown),
    ):
        yield server.server_address[1]


@contextmanager
def rank_process(root, container, rank, dump, port):
    """A rank that started 30 s after its node did, and dumps only when its pipe is written to."""
    variables = {
        "RANK": rank,
        "SLURM_PROCID": 0,
        "HF_TOKEN": "hush",
        "NCCL_RAS_ADDR": f"127.0.0.1:{port}",
        "TORCH_FR_DUMP_TEMP_FILE": "/it's a dump $(false) ",
        "TORCH_NCCL_DEBUG_INFO_PIPE_FILE": "/pipe",
    }
    process = root / "proc" / str(4_190_000 + rank)
    process.mkdir()
    (process / "maps").write_text("7f00-7f10 r-xp 0 0:0 1 /venv/lib/libnccl.so.2\n")
    (process / "stat").write_text(f"1 (pt main) S {'0 ' * 18}3000 0\n")
    (process / "environ").write_text("".join(f"{k}={v}\0" for k, v in variables.items()))
    (process / "root").symlink_to(container)
    os.mkfifo(container / f"pipe{rank}.pipe")
    pipe = os.open(container / f"pipe{rank}.pipe", os.O_RDWR)

    def answer():
        while select.select([pipe], [], [], 600)[0] and os.read(pipe, 100) != b"stop":
            (container / f"it's a dump $(false) {rank}").write_bytes(pickle.dumps(dump, 2))

    with in_thread(answer, lambda: os.write(pipe, b"stop")):
        yield
    os.close(pipe)


def test_a_hung_job_on_a_cluster(tmp_path):
    with Simulator() as sim, living(sim, "train", 2) as cluster, ExitStack() as stack:
        roots = [Path(root) for root in cluster.outputs('echo "$EFALAUNCH_NODE_ROOT"')]
        idle = cluster.sim.run("efalaunch", "diagnose", "--cluster", "train")
        assert (idle.returncode, "[nothing-collected]" in idle.stdout) == (3, True), idle.stderr

        asked = []
        port = stack.enter_context(ras_responder(asked))
        for rank, dump in late().items():
            stack.enter_context(rank_process(roots[rank // 2], tmp_path, rank, dump, port))
        # The first node's Xid is from before the job.
        for root, seconds in zip(roots, (20, 45), strict=True):
            with (root / ".sim/boot/kernel-log").open("a") as log:
                log.write(XID.format(seconds))
        folder = tmp_path / "evidence"
        flags = ("--cluster", "train", "--apart", "0", "--save", folder, "--json")
        done = cluster.sim.run("efalaunch", "diagnose", *flags)
        instance = cluster.instances()[1]

    assert done.returncode == 1, done.stderr
    result, host = json.loads(done.stdout), "ip-" + instance["PrivateIpAddress"].replace(".", "-")
    (culprit,) = result["culprits"]
    assert (culprit["rank"], culprit["host"]) == (2, host)
    assert (culprit["instance_id"], culprit["points_to"]) == (instance["InstanceId"], "hardware")
    assert (result["findings"][0]["id"], result["findings"][0]["nodes"]) == ("gpu-xid", [host])
    assert (result["dumps"], result["ras_reports"], result["folder"]) == (4, 2, str(folder))
    assert asked == ["set format json", "verbose status"] * 2
    index = json.loads((folder / collected.INDEX).read_text())
    assert all(len(pair) == 2 for pair in index["nodes"][0]["counters"].values())
    assert index["nodes"][0]["counters"]
    assert not any(b"hush" in file.read_bytes() for file in folder.rglob("*") if file.is_file())
    assert diagnose_logs([folder]).to_json()["culprits"] == result["culprits"]


def saved(folder, *nodes):
    (folder / collected.INDEX).write_text(collected.index_text("train", list(nodes)))
    return diagnose_logs([folder])


def test_a_node_that_is_down_and_counters_that_grow(tmp_path):
    counters = {"efa0/retrans_timeout_events": [3, 9], "efa0/rx_drops": [5, 5], "efa0/tx": [1, 2]}
    result = saved(
        tmp_path,
        collected.CollectedNode("node-0", "a", "10.0.0.1", counters=counters),
        collected.CollectedNode("node-1", "b", "10.0.0.2", "i-1", error="timed out"),
    )
    assert only(result, "node-unreachable").nodes == ("b",)
    (line,) = only(result, "efa-counters").evidence
    assert line.endswith("node-0: efa0/retrans_timeout_events from 3 to 9")


def test_a_job_that_moved_between_the_readings_is_not_hung(tmp_path):
    for number, dumps in enumerate((job({r: upto(1) for r in range(4)}), late()), 1):
        for rank, dump in dumps.items():
            dump["entries"][-1]["time_created_ns"] = number
            (tmp_path / f"dump-{number}-rank_{rank}").write_bytes(pickle.dumps(dump, 2))
    result = saved(tmp_path, collected.CollectedNode("node-0", "a", "10.0.0.1"))
    assert (ids(result), result.culprits) == (["dumps-inconclusive"], [])


@pytest.mark.parametrize(("text", "reason"), [('{"version": 2}', "newer"), ("[", "damaged")])
def test_an_index_that_cannot_be_read(tmp_path, text, reason):
    (tmp_path / collected.INDEX).write_text(text)
    with pytest.raises(UsageError, match=reason):
        diagnose_logs([tmp_path])


def test_torchruns_own_process_is_no_rank():
    output = "process 7 0\nvariable SLURM_PROCID=1\nprocess 8 0\nvariable RANK=9\nprocess x\n"
    assert survey.parse(output).ranks() == {8: 9}
