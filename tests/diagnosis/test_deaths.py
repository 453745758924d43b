import json
import re

import pytest

from efalaunch.diagnosis.reader import diagnose_logs, read_log
from efalaunch.diagnosis.signatures import signatures
from tests.diagnosis.logs import FOOTER, HEADER, host, ids, info, only, rank_list, row, warn

STEPS = "".join(f"step {n} loss 2.5\n" for n in range(5))
LIMIT = (
    "slurmstepd: error: *** JOB 7 ON gpu-0 CANCELLED AT 2026-01-02T03:04 DUE TO TIME LIMIT ***\n"
)
CLOSED = warn("socketProgress: Connection closed by remote peer gpu-1<4100>")
TIMEOUT = "[rank0]:[E101] Watchdog caught collective operation timeout\n"
ROOT_CAUSE = """\
Root Cause (first observed failure):
[0]:
  time      : 2026-01-02_03:04:05
  host      : gpu-1
  rank      : 11 (local_rank: 3)
  exitcode  : 1 (pid: 4100)
"""


def traceback(last="KeyError: 'label'", prefix=""):
    lines = (
        "Traceback (most recent call last):",
        '  File "/job/train.py", line 17, in step',
        "    raise ValueError(x)",
        '  File "/v/site-packages/torch/utils/data.py", line 3, in get',
        last,
    )
    return "".join(f"{prefix}{line}\n" for line in lines)


@pytest.mark.parametrize("prefix", ["", "[rank11]: ", " 1: [default3]:", "ERROR 01-02 [a.py:9] "])
@pytest.mark.parametrize("last", ["KeyError: 'label'", "AssertionError", "data.Missing: shard 4"])
def test_an_exception_after_a_healthy_start(diagnose, prefix, last):
    result = diagnose(host(0) + host(1) + STEPS + traceback(last, prefix) + CLOSED + ROOT_CAUSE)
    assert ids(result, "error") == ["program-exception", "peer-exited", "job-died"]
    assert f"{last} (/job/train.py:17)" in result.findings[0].summary
    assert "rank 11 on gpu-1 fail first" in result.findings[2].summary


def test_of_several_nodes_root_causes_the_earliest_is_told(diagnose):
    later = ROOT_CAUSE.replace("gpu-1", "gpu-0").replace(":05", ":35").replace(": 11", ": 3")
    summary = diagnose(later + ROOT_CAUSE).findings[0].summary
    assert ("rank 11 on gpu-1" in summary, "gpu-0" in summary) == (True, False)


def test_the_tracebacks_of_two_ranks_are_told_apart(diagnose):
    one, other = traceback(prefix="[rank1]: "), traceback("OSError: full", "[rank2]: ")
    mixed = zip(one.splitlines(keepends=True), other.splitlines(keepends=True), strict=True)
    summary = diagnose("".join(map("".join, mixed))).findings[0].summary
    assert re.search("Rank 1 raised KeyError.*Rank 2 raised OSError", summary)


def test_a_traceback_that_runs_into_the_next_piece(diagnose):
    log = "x" * ((1 << 20) - 60) + "\n" + traceback("AssertionError")
    assert only(diagnose(log), "program-exception").evidence == ("train.log:6: AssertionError",)


def test_an_exception_that_was_being_handled_is_not_the_cause(diagnose):
    between = "\nDuring handling of the above exception, another exception occurred:\n\n"
    summary = diagnose(traceback() + between + traceback("OSError: full")).findings[0].summary
    assert ("OSError" in summary, "KeyError" in summary) == (True, False)


def test_a_catalogued_exception_is_not_reported_twice(diagnose):
    assert ids(diagnose(traceback("RuntimeError: CUDA out of memory."))) == ["out-of-memory"]


RUN = ':::MLLOG {{"key": "run_{}", "metadata": {{"status": "success"}}}}\n'
EXITED = "srun: error: gpu-1: task 3: Exited with exit code 1\n"


@pytest.mark.parametrize(
    "log",
    [
        traceback() + STEPS,
        "Exception ignored in: <function close>\n" + traceback(),
        "Exception in thread Thread-2:\n" + traceback(),
        traceback(prefix="[rank0]:W0102 03:04:05 convert_frame.py:9] "),
        "The helper exited with code 1\n" + STEPS,
        "Training completed\nfree(): invalid pointer\n",
        "[rank0]:[I101] [PG 0 Rank 0] NCCL Work update periodically: last enqueued NCCL work: 9, "
        "last completed NCCL work: 8.\n",
        "ValueError: printed by a tool\n" + STEPS,
        traceback() + host(1),
        RUN.format("stop") + traceback(prefix="[rank1]: ") + EXITED + LIMIT,
        EXITED + "[default] worker group successfully finished.\n",
        "ssh: Could not resolve hostname gpu-1: Name or service not known\n" + host(1),
    ],
)
def test_what_a_job_outlives_is_no_error(diagnose, log):
    assert diagnose(host() + log).exit_code == 0


def test_a_second_run_can_still_die(diagnose):
    assert diagnose(RUN.format("stop") + RUN.format("start") + EXITED).exit_code == 1


@pytest.mark.parametrize(
    ("log", "order"),
    [
        (LIMIT + CLOSED, ["time-limit", "peer-exited"]),
        (TIMEOUT + LIMIT, ["collective-timeout", "time-limit"]),
        (TIMEOUT + traceback(), ["collective-timeout", "program-exception"]),
        ("srun: Job step aborted: Waiting up to 32 seconds\n" + LIMIT, ["time-limit"]),
        ("PMIX ERROR: NOT-FOUND in file a.c at line 9\n" + EXITED, ["mpi-failed", "job-died"]),
        ("ValueError: its traceback was cut off\n", ["program-exception"]),
        (CLOSED + "srun: error: gpu-1: task 3: Killed\n", ["process-killed", "peer-exited"]),
        (
            TIMEOUT + "srun: error: gpu-1: task 3: Killed\n",
            ["collective-timeout", "process-killed"],
        ),
        (CLOSED + "srun: error: Node failure on gpu-1\n", ["node-failure", "peer-exited"]),
        (traceback() + STEPS * 3 + LIMIT, ["time-limit"]),
        (traceback() + STEPS * 3 + EXITED + LIMIT, ["program-exception", "job-died", "time-limit"]),
        (traceback("socket.gaierror: no name"), ["program-exception"]),
        (traceback("", "[rank1]: "), ["job-died"]),
        (STEPS + "Killed\n", ["process-killed"]),
        (warn("New words") + EXITED, ["nccl-warning", "job-died"]),
        (traceback("KeyboardInterrupt"), ["job-cancelled"]),
        (traceback("torch.distributed.DistBackendError: new words"), ["job-died"]),
    ],
)
def test_the_cause_comes_before_its_consequences(diagnose, log, order):
    assert ids(diagnose(log), "error") == order


def test_only_the_node_that_failed_is_named(diagnose):
    log = "slurmstepd: error: *** STEP 7.0 ON gpu-0 CANCELLED AT 03:04 DUE TO NODE FAILURE ***\n"
    finding = only(diagnose(log + "srun: error: Node failure on gpu-3\n"), "node-failure")
    assert (finding.nodes, finding.blames) == (("gpu-3",), True)
    log = "ORTE has lost communication with a remote daemon.\n\n"
    log += "  HNP daemon   : [[1,0],0] on node gpu-0\n  Remote daemon: [[1,0],2] on node gpu-2\n"
    assert only(diagnose(log), "node-failure").nodes == ("gpu-2",)


def test_every_detail_is_filled_in_by_its_own_groups():
    for one in signatures():
        assert set(re.findall(r"{(\w+)}", one.detail)) <= set(re.compile(one.capture).groupindex)
        if one.capture and not one.reach and "pmix" not in one.key:
            assert re.search(one.capture, one.sample), one.key


def test_the_acceptance_reader_leaves_the_ending_to_the_run(tmp_path):
    (tmp_path / "a.log").write_text(host() + traceback() + LIMIT + EXITED)
    assert read_log(tmp_path / "a.log", "node-1").findings == []


def test_runs_side_by_side_are_not_one_job_but_runs_in_turn_are_fine(diagnose):
    start = "# nThread 1 nGpus 8\n"
    first, second = rank_list(1), rank_list(1).replace("gpu-0", "gpu-1")
    table = HEADER + row(1 << 30, 470) + FOOTER
    for log in (start * 2 + first + second + table * 2, start + first + start + second + table * 2):
        assert only(diagnose(log), "separate-runs").nodes == ("gpu-0", "gpu-1")
    assert ids(diagnose(start + first + table + start + second + table)) == []


@pytest.mark.parametrize(
    ("log", "id"),
    [
        ("RuntimeError: CUDA error: uncorrectable\n  ECC error encountered\n", "gpu-ecc"),
        ("Error 802: the call says system not yet ini\ntialized\n", "fabric-manager"),
        (warn("NET/OFI Couldn't make a queue.") + "RC: -12, ERROR: no\n", "memory-registration"),
    ],
)
def test_a_wrapped_message(diagnose, log, id):
    assert only(diagnose("step\n" + log), id).evidence[0].startswith("train.log:2: ")


def test_a_plugin_that_is_there_is_not_to_be_installed(diagnose):
    reason = "libnccl-net.so: libfabric.so.1: cannot open shared object file"
    failed = host(1, sockets=True) + info(f"NET/Plugin: {reason}", 1)
    finding = only(diagnose(failed), "plugin-missing")
    assert (reason in finding.summary, "ldd" in finding.remedy) == (True, True)
    assert "Install" not in only(diagnose(host(0) + host(1, sockets=True)), "plugin-missing").remedy
    assert "Install" in only(diagnose(host(1, sockets=True)), "plugin-missing").remedy


def test_info_is_not_advised_where_it_is_on(diagnose):
    failure = "ncclInternalError: Internal check failed.\n"
    assert "NCCL_DEBUG=INFO" in diagnose(failure).findings[0].remedy
    for log in (
        host() + failure + warn("NET/OFI aws-ofi-nccl initialization failed"),
        host() + failure,
        "+ export NCCL_DEBUG=INFO\nstarting\n",
        "ssh: connect to host gpu-1 port 22: Connection refused\n",
    ):
        findings = diagnose(log).findings
        assert findings
        assert not any("NCCL_DEBUG=INFO" in finding.remedy for finding in findings)


def test_a_runs_own_nccl_log_is_no_hang(tmp_path):
    (tmp_path / "all_reduce.nccl.log").write_text(host(nodes=1))
    assert diagnose_logs([tmp_path]).findings == []


def test_no_secret_is_shown(diagnose):
    secrets = "WANDB_API_KEY=hush1 HF_TOKEN=hush2 https://me:hush3@host/x --hf-token hush4"
    log = f"+ NCCL_ALGO=Ring {secrets}\n" + traceback(f"OSError: {secrets}")
    log += f"['x'] {secrets} exits with return code = 1\n" + warn(f"{'x' * 550} {secrets}")
    log += f"terminate called after throwing\n  what():  {secrets}\n"
    result = diagnose(log, env="NCCL_TOPO_FILE=https://me:hush5@host/x\n")
    assert {"program-exception", "setting-harmful"} <= set(ids(result))
    assert "hush" not in json.dumps(result.to_json())


@pytest.mark.parametrize(
    "line",
    [
        "export NCCL_NET=Socket; torchrun train.py",
        "NCCL_NET=Socket torchrun train.py NCCL_ALGO=Ring",
        "cd /job && A='b c' NCCL_NET=Socket python train.py",
        "A=1; NCCL_NET=Socket; python train.py",
        "mpirun -x NCCL_NET=Socket -np 16 all_reduce_perf",
    ],
)
def test_assignments_in_a_line_of_shell(diagnose, line):
    (finding,) = diagnose(env=line).findings
    assert finding.evidence == ("settings:1: NCCL_NET=Socket",)


def test_a_topology_file_with_some_of_the_gpus(diagnose):
    env = "NCCL_TOPO_FILE=/opt/aws-ofi-nccl/p4d-24xl-topo.xml\nCUDA_VISIBLE_DEVICES={}\n"
    assert "leaves 2 GPUs" in diagnose(env=env.format("2,3")).findings[0].summary
    assert "leaves" not in diagnose(env=env.format("0,1,2,3,4,5,6,7")).findings[0].summary


def test_real_job_logs(shared):
    folder = shared / "cases" / "job-logs"
    for case in json.loads((folder / "expected.json").read_text()):
        result, expect = diagnose_logs([folder / case["file"]]), case["expect"]
        errors, ranks = ids(result, "error"), [culprit.rank for culprit in result.culprits]
        assert set(expect.get("findings", [])) <= set(ids(result)), case["file"]
        assert not errors if expect.get("healthy") else errors or "any_error" not in expect
        assert ranks == expect.get("culprits", ranks), case["file"]
        words = " ".join(f"{f.summary} {f.remedy} {f.nodes}" for f in result.findings)
        assert re.search(expect.get("says", ""), words), case["file"]


def test_of_two_root_causes_on_one_host_the_earliest_is_told(diagnose):
    later = ROOT_CAUSE.replace(":05", ":35").replace(": 11", ": 3")
    summary = diagnose(later + ROOT_CAUSE).findings[0].summary
    assert ("rank 11 on gpu-1" in summary, "rank 3" in summary) == (True, False)


def frames(prefix=""):
    return "".join(traceback(prefix=prefix).splitlines(keepends=True)[1:-1])


@pytest.mark.parametrize("prefix", ["", "(Actor pid=7, ip=10.0.0.2) ", "[rank3]: "])
def test_a_traceback_with_neither_heading_nor_last_line(diagnose, prefix):
    assert "cut off (/job/train.py:17)" in only(diagnose(frames(prefix)), "job-died").summary
    result = diagnose(f"{frames(prefix)}{prefix}data.Missing\n")
    assert "raised data.Missing" in only(result, "program-exception").summary


@pytest.mark.parametrize(
    "log",
    [
        frames() + STEPS,
        frames() + "Done\n",
        "Stack (most recent call last):\n" + frames(),
        frames("W0102 03:04:05 torch/_dynamo/utils.py:9] "),
        "Exception ignored in: <function>\n" + traceback("data.Missing"),
    ],
)
def test_a_stack_that_is_only_printed_is_no_death(diagnose, log):
    assert ids(diagnose(log), "error") == []


def test_tracebacks_under_sruns_labels_keep_their_own_exception_and_host(diagnose):
    start = "".join(f"{node}: {line}\n" for node in (0, 1) for line in host(node).splitlines())
    one, other = traceback(prefix="1: "), traceback("OSError: full", "0: ")
    mixed = zip(one.splitlines(keepends=True), other.splitlines(keepends=True), strict=True)
    log = "".join(f"{a}{b}" if "Traceback" in a else f"{b}{a}" for a, b in mixed)
    finding = only(diagnose(start + log), "program-exception")
    assert finding.nodes == ("gpu-0", "gpu-1")
    assert re.search("OSError.*KeyError", finding.summary)
    assert only(diagnose(start + one), "program-exception").nodes == ("gpu-1",)


@pytest.mark.parametrize(
    ("prefix", "nodes"),
    [
        ("[1,mpirank:9,algo-2]<stderr>:", ("algo-2",)),
        ("[pod/trainer-1/pytorch] ", ("trainer-1",)),
        ("(Worker pid=7, ip=10.0.0.2) ", ("10.0.0.2",)),
        ("2026-01-02T03:04:05.123Z\t", ()),
        ("2026-01-02T03:04:05.123456789Z stderr F ", ()),
    ],
)
def test_a_last_line_alone_under_a_platforms_prefix(diagnose, prefix, nodes):
    assert only(diagnose(f"{prefix}KeyError: 'label'\n"), "program-exception").nodes == nodes


EXPORTS = {
    "quoted whole": lambda lines: "FAILED! => " + json.dumps({"stderr": "\n".join(lines)}),
    "get-log-events": lambda lines: json.dumps(
        {"events": [{"timestamp": 1, "message": line} for line in lines]}, indent=4
    ),
    "CSV": lambda lines: "\n".join(
        '1767323045000,"{}"'.format(line.replace('"', '""')) for line in lines
    ),
    "table": lambda lines: "\n".join(f"| 1767323045000 | {line}   |" for line in lines),
    "double spaced": "\n\n".join,
}


@pytest.mark.parametrize("export", EXPORTS.values(), ids=EXPORTS)
def test_an_exported_log_reads_like_a_plain_one(diagnose, export):
    log = host(0) + traceback() + ROOT_CAUSE + "done\n"
    plain, exported = diagnose(log), diagnose(export(log.splitlines()) + "\n")
    assert [f.summary for f in exported.findings] == [f.summary for f in plain.findings]


def test_separate_runs_that_are_cut_off_before_the_second_list(diagnose):
    start, ranks = "# nThread 1 nGpus 8\n#\n# Using devices\n", rank_list(1)
    for log in (start * 2 + ranks, start + ranks + start):
        assert only(diagnose(log), "separate-runs").nodes == ("gpu-0",)
    doubled = "".join(line * 2 for line in (start + ranks).splitlines(keepends=True))
    for log in (doubled, f"{start}^C\n{start}{ranks}", start * 2 + rank_list(2)):
        assert "separate-runs" not in ids(diagnose(log))


def test_one_runs_labelled_lines_that_ran_together_are_not_separate_runs(diagnose):
    log = "[1,1]<stderr>:ready [1,0]<stdout>:" + rank_list(2)
    assert ids(diagnose(log), "error") == []


def test_a_warning_of_the_store_alone_is_neither_a_pass_nor_a_failure(diagnose):
    line = "[c10d] recvValue failed on SocketImpl(fd=3, remote=[gpu-0]:29500): got 0 bytes\n"
    assert (diagnose(line).exit_code, diagnose(host() + STEPS + line).exit_code) == (3, 0)


def test_the_acceptance_reader_only_warns_of_what_jobs_outlive(tmp_path):
    line = "libfabric:1:2::efa:cq:efa_rdm_txe_handle_error():7<warn> err: 5, message: Bad (12)\n"
    (tmp_path / "a.log").write_text(host() + line)
    assert [f.severity for f in read_log(tmp_path / "a.log", "node-1").findings] == ["warning"]


def test_a_traceback_on_one_line(diagnose):
    summary = only(diagnose(traceback().replace("\n", " ")), "program-exception").summary
    assert "KeyError: 'label' (/job/train.py:17)" in summary


def test_nvshmems_reason_on_the_next_line(diagnose):
    log = "/src/init.cu:9: non-zero status: 7 \nconnect EPS failed \n"
    assert "It says: connect EPS failed." in only(diagnose(log), "nvshmem-failed").summary


def test_the_host_that_failed_before_its_peers_lost_it_comes_first(diagnose):
    failed = "gpu-1: Test NCCL failure common.cu:900 'internal error'\n"
    result = diagnose(failed + CLOSED)
    assert [(f.id, f.nodes) for f in result.findings] == [
        ("nccl-error", ("gpu-1",)),
        ("peer-exited", ("gpu-0",)),
    ]
    assert ids(diagnose(CLOSED + failed)) == ["peer-exited"]


def test_torchruns_list_of_failures_gives_the_host_without_its_root_cause(diagnose):
    assert only(diagnose(ROOT_CAUSE.partition("\n")[2]), "job-died").nodes == ("gpu-1",)


def test_ipythons_traceback_that_is_cut_off(diagnose):
    log = "KeyError          Traceback (most recent call last)\nCell In[3], line 1\n"
    assert "raised KeyError" in only(diagnose(log), "program-exception").summary
