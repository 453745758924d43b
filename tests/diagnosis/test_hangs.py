import json

import pytest

from efalaunch.diagnosis.reader import diagnose_logs
from tests.diagnosis.logs import host, ids, info, only, warn

WORDINGS = {
    "2.3": "[PG {id} Rank {local}] Timeout at NCCL work: {seq}, last enqueued NCCL work: {seq}, "
    "last completed NCCL work: {done}.",
    "2.4": "[PG {id} (tp) Rank {local}] Exception (either an error or timeout) detected by "
    "watchdog at work: {seq}, last enqueued NCCL work: {seq}, last completed NCCL work: {done}.",
    "2.7": "[PG ID {id} PG GUID {id}(tp) Rank {local}]  failure detected by watchdog at work "
    "sequence id: {seq} PG status: last enqueued work: {seq}, last started work: -1, last "
    "completed work: {done}",
    "2.1": "",
}


def timeout(rank, seq=9, op="ALLREDUCE", size=8, *, group=0, local=None, wording="2.7"):
    local = rank if local is None else local
    status = WORDINGS[wording].format(id=group, local=local, seq=seq, done=seq - 1)
    start = f"[rank{rank}]:" * bool(status) + "[E101 ProcessGroupNCCL.cpp:600]"
    return (
        f"{start} [Rank {local}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum="
        f"{seq}, OpType={op}, NumelIn={size}, NumelOut={size}, Timeout(ms)=600000) ran for 600001 "
        f"milliseconds before timing out.\n{start} {status}\n"
    )


def signalled(rank, enqueued, completed):
    return (
        f"[rank{rank}]:[E101 ProcessGroupNCCL.cpp:1800] [PG ID 0 PG GUID 0(default_pg) Rank {rank}]"
        " Received a dump signal due to a collective timeout from  rank 0 and we will try our best"
        f" to dump the debug info. Last enqueued NCCL work: {enqueued}, last completed NCCL work: "
        f"{completed}.This is most likely\n"
    )


def all_but(odd, ranks=8, **how):
    return "".join(timeout(rank, **how) for rank in range(ranks) if rank not in odd)


def named(result):
    return [(culprit.rank, culprit.host) for culprit in result.culprits]


@pytest.mark.parametrize("wording", WORDINGS)
@pytest.mark.parametrize(
    ("odd", "says"),
    [
        ({"seq": 7}, "never finished all_reduce 7"),
        ({"op": "BROADCAST"}, "called broadcast of 8 values"),
        ({"size": 16}, "called all_reduce of 16 values"),
        (None, "reported no time-out"),
    ],
)
def test_the_odd_rank_in_every_wording(diagnose, wording, odd, says):
    log = all_but([5], wording=wording) + (timeout(5, wording=wording, **odd) if odd else "")
    result = diagnose(log)
    assert named(result) == [(5, None)]
    assert f"rank 5 {says}" in result.findings[0].summary


@pytest.mark.parametrize("width", [110, 131, 150])
def test_lines_that_a_terminal_wrapped(diagnose, width):
    lines = (all_but([5]) + timeout(5, size=16)).splitlines()
    log = "".join(f"{line[n : n + width]}\n" for line in lines for n in range(0, len(line), width))
    assert named(diagnose(log)) == [(5, None)]


def test_a_rank_that_only_answers_the_dump_signal(diagnose):
    log = host(0) + host(1) + timeout(0) + signalled(11, 8, 8) + signalled(12, 9, 8)
    (culprit,) = diagnose(log).culprits
    assert culprit.reason == (
        "rank 11 on gpu-1 never entered all_reduce 9 of group 0; 2 ranks wait for it"
    )


def test_a_rank_that_waits_in_another_group_passes_the_blame_on(diagnose):
    log = "".join(timeout(r, 70, group=5, local=r - 4) for r in (4, 5, 7))
    log += all_but([4, 5, 6, 7]) + "".join(signalled(r, 8, 8) for r in (4, 5, 6, 7))
    assert named(diagnose(log)) == [(6, None)]


@pytest.mark.parametrize(
    "log",
    [
        all_but([]),
        timeout(3),
        all_but([1], 5),
        timeout(0) + timeout(7),
        all_but([5]).replace("out.\n", "out. [repeated 2x across cluster]\n"),
        all_but([5]) + "[rank5]:[E101] [Rank 5] Some NCCL operations have failed or timed out.\n",
        "".join(timeout(r, 9 + r, "SEND") for r in range(4)),
        "".join(timeout(r, 9 + r // 6, group=2, local=r % 2, wording="2.3") for r in range(8)),
    ],
    ids=[
        "level",
        "one rank",
        "cut off",
        "two of many",
        "Ray",
        "garbled",
        "transfers",
        "groups of one id",
    ],
)
def test_nobody_is_named_without_grounds(diagnose, log):
    result = diagnose(log)
    assert (named(result), ids(result)) == ([], ["collective-timeout"])
    assert "To settle it" in result.findings[0].remedy


@pytest.mark.parametrize(
    ("line", "host"),
    [
        ("All distributed processes registered. Starting with 8 processes", None),
        ("srun: error: gpu-1: tasks 4-7: Terminated", "gpu-1"),
        ("  host      : gpu-1\n  rank      : 7 (local_rank: 3)", "gpu-1"),
    ],
)
def test_a_silent_last_rank_is_known_from_other_lines(diagnose, line, host):
    assert named(diagnose(all_but([7]))) == []
    assert named(diagnose(f"{all_but([7])}{line}\n")) == [(7, host)]


def test_a_few_ranks_of_a_group_are_not_filled_up_to_blame_a_host(diagnose):
    assert named(diagnose(host(0) + host(1) + all_but([1], 5, group=1))) == []
    assert named(diagnose(host(nodes=1) + all_but([7], group=1))) == [(7, "gpu-0")]


def test_a_task_that_is_alone_on_its_host_is_not_taken_for_a_rank(diagnose):
    assert named(diagnose(all_but([1]) + "srun: error: b: task 1: Terminated\n")) == [(1, None)]


def test_pytorchs_own_reports_name_ranks(diagnose):
    assert named(
        diagnose("RuntimeError: Ranks 3, 4 failed to pass monitoredBarrier in 9 ms\n")
    ) == [
        (3, None),
        (4, None),
    ]
    desync = timeout(0) + "  [6] finished collective #8, but didn't join collective #9\n"
    assert named(diagnose(desync)) == [(6, None)]


def test_an_xid_on_the_culprits_host_points_to_hardware(diagnose):
    log = host(0) + host(1) + all_but([11], 16)
    log += warn("NET/OFI note My host id: i-0123456789abcdef0", 1)
    xid = "Jan  1 10:00:00 {}.internal kernel: NVRM: Xid (PCI:0000:53:00): 79, pid=1\n"
    result = diagnose(log + xid.format("gpu-1"))
    assert ids(result, "error") == ["gpu-xid", "collective-timeout"]
    assert "rank 11 on gpu-1" in result.findings[0].summary
    assert "points to hardware. It is Xid 79." in result.findings[1].summary
    (culprit,) = result.culprits
    assert (culprit.points_to, culprit.instance_id) == ("hardware", "i-0123456789abcdef0")
    assert diagnose(log + xid.format("gpu-0")).culprits[0].points_to == "unknown"


def test_a_kernel_log_belongs_to_the_host_in_its_path(tmp_path):
    (tmp_path / "dmesg-gpu-1.txt").write_text("[9.1] NVRM: Xid (PCI:0000:53:00): 119, pid=1\n")
    (tmp_path / "train.log").write_text(host(0) + host(1) + all_but([11], 16))
    assert diagnose_logs([tmp_path]).culprits[0].points_to == "hardware"


def test_the_culprits_own_exception_points_to_the_program(diagnose):
    result = diagnose("[rank5]: KeyError: 'label'\n" + all_but([5]))
    assert ids(result) == ["program-exception", "collective-timeout"]
    assert result.culprits[0].points_to == "program"


def ras_text(errors="", warnings="", size=16):
    return f"""\
NCCL version 2.27.7 compiled with CUDA 12.8
Job summary
===========

  Nodes  Processes         GPUs  Processes     GPUs
(total)   per node  per process    (total)  (total)
      2          8            1         16       16

Communicators... (0.00s)
=============

Group     Comms     Nodes     Ranks     Ranks     Ranks    Status  Errors
    #  in group  per comm  per node  per comm  in group
    0         1         2         8  {size:8}        16   RUNNING  MISMATCH

Errors
======

{errors}
Warnings
========

{warnings}
"""


def behind(count=40, rank=11):
    return f"""\
#0-0 (00000000000000ab) MISMATCH
  Communicator ranks have different AllReduce operation counts
  15 ranks have launched up to operation {count + 1}
  Rank {rank} has launched up to operation {count} -- GPU 3 managed by process 103 on node 10.0.0.2
"""


def ras_json(count=40, time="10:00:00", dead=False):
    ranks = [
        {
            "rank": rank,
            "host": f"10.0.0.{1 + rank // 8}",
            "pid": 100 + rank % 8,
            "status": {"init_state": 0, "async_error": 0, "considered_dead": dead},
            "collective_counts": {"Broadcast": 2, "AllReduce": count + (rank != 11)},
        }
        for rank in range(16)
    ]
    missing = [ranks.pop(11)] if dead else []
    communicator = {"hash": "0xab", "size": 16, "ranks": ranks, "missing_ranks": missing}
    report = {"nccl_version": "2.28.7", "timestamp": time, "communicators": [communicator]}
    return f"OK\n{json.dumps(report, indent=2)}\n"


@pytest.mark.parametrize(
    "report",
    [lambda count, time: ras_text(warnings=behind(count)), ras_json],
    ids=["text", "JSON"],
)
def test_a_ras_mismatch_counts_only_if_it_stays(diagnose, report):
    once = diagnose(report(40, "10:00:00"))
    assert (ids(once, "warning"), named(once)) == (["collective-mismatch"], [])
    assert "behind: rank 11 on 10.0.0.2" in once.findings[0].summary
    moved = diagnose(report(40, "10:00:00") + report(55, "10:00:09"))
    assert (moved.findings, moved.exit_code) == ([], 0)
    stayed = diagnose(report(40, "10:00:00") + report(40, "10:00:09"))
    assert (named(stayed), stayed.exit_code) == ([(11, "10.0.0.2")], 1)
    assert "never entered all_reduce 41" in stayed.findings[0].summary


def test_a_rank_of_a_small_communicator_is_traced_through_its_process(diagnose):
    reports = ras_text(warnings=behind(rank=1), size=4) * 2
    assert named(diagnose(reports)) == []
    log = host(0) + host(1).replace("10.0.0.1", "10.0.0.2")
    assert named(diagnose(log + reports)) == [(11, "gpu-1")]


def test_a_process_that_ras_gave_up(diagnose):
    errors = """\
DEAD
  1 job process is considered dead (unreachable via the RAS network)
  Process 103 on node 10.0.0.2 managing GPU 3

#0-0 (00000000000000ab) INCOMPLETE
  Missing communicator data from 1 rank
  Rank 11 -- GPU 3 managed by process 103 on node 10.0.0.2
"""
    for log in (ras_text(errors), ras_json(dead=True)):
        result = diagnose(log)
        assert (ids(result), named(result)) == (["rank-unresponsive"], [(11, "10.0.0.2")])


def test_a_clean_ras_report_does_not_outweigh_a_time_out(diagnose):
    assert diagnose(ras_text()).exit_code == 0
    assert named(diagnose(ras_text() + all_but([15], 16))) == [(15, None)]


def test_security_groups_are_advised_only_on_aws(diagnose):
    for log in (all_but([]), "RuntimeError: Operation timed out!\n"):
        assert "security group" in only(diagnose(host() + log), "collective-timeout").remedy
        for start in ("", info("Using network IB"), host(provider="cxi")):
            assert "security group" not in only(diagnose(start + log), "collective-timeout").remedy


def test_an_all_gather_of_lists_gives_the_groups_size_and_a_mismatch(diagnose):
    def gathers(rank, size=8):
        return timeout(rank, op="ALLGATHER", size=size).replace(f"Out={size}", f"Out={size * 4}")

    log = "".join(map(gathers, range(3)))
    assert named(diagnose(log)) == [(3, None)]
    assert (
        "rank 3 called all_gather of 5 values" in diagnose(log + gathers(3, 5)).culprits[0].reason
    )


def test_the_rank_that_sent_the_dump_signal_is_not_the_silent_one(diagnose):
    assert named(diagnose(all_but([0]) + signalled(1, 9, 8))) == []


def test_the_default_groups_counters_are_not_held_against_another_groups_call(diagnose):
    waits = timeout(0, seq=5000, wording="2.1")
    assert named(diagnose(waits + signalled(1, 22, 22))) == []
    assert named(diagnose(waits + signalled(1, 4999, 4999))) == [(1, None)]


def test_ranks_that_never_joined_any_collective(diagnose):
    line = " - To our best knowledge, ranks [2, 3] are the lagging ranks that caused this timeout."
    assert named(diagnose(line + "\n")) == [(2, None), (3, None)]
