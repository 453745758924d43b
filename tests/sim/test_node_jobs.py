"""mpirun, nccl-tests and PyTorch on simulated nodes."""

import copy
import re

import pytest

from efalaunch.model.toolchain import Toolchain
from efalaunch.nccl.launches import logging_environment
from tests.sim import nodes
from tests.sim.nodes import OLD, PYTORCH, Rig, eventually, is_running

rig = nodes.rig

LOGIN = ". $R/etc/profile; PATH=$PATH:$(echo $R/usr/local/cuda/efa/test-*); export PATH; "
MPIRUN = "mpirun --hostfile hosts -x PATH -x LD_LIBRARY_PATH "
SPLIT = "-x NCCL_TESTS_SPLIT_MASK=0x7 all_reduce_perf -b 1G -e 1G -a 3"
WHOLE = "all_reduce_perf -b 16G -e 16G"
GB200 = "p6e-gb200.36xlarge"
INFO = "-x NCCL_DEBUG=INFO "


def mpirun(boxes, arguments):
    return boxes[0].run(LOGIN + MPIRUN + arguments)


def rows(result):
    assert result.code == 0, result
    return [line.split() for line in result.out.splitlines() if re.match(r" +\d+ +\d+ +f", line)]


def busbw(result):
    return float(rows(result)[-1][7])


def sent(box):
    files = (box.root / "sys/class/infiniband").glob("*/ports/1/hw_counters/tx_bytes")
    return [int(path.read_text()) for path in sorted(files)]


@pytest.fixture(scope="module")
def pair(rig):
    return rig.cluster(rig.boot(), rig.boot())


def beside(rig, *faults, **options):
    return rig.cluster(rig.boot(**options), rig.boot(*faults, **options))


def test_bandwidth_follows_the_published_figures(rig, pair):
    table = {
        int(r[0]): float(r[7]) for r in rows(mpirun(pair, "all_reduce_perf -b 1M -e 16G -f 2"))
    }
    for size, published in {128 << 20: 289, 1 << 30: 437, 8 << 30: 479, 16 << 30: 487}.items():
        assert table[size] == pytest.approx(published, rel=0.04)
    assert busbw(mpirun(pair, SPLIT)) == pytest.approx(0.845 * 50, rel=0.025)
    p4de = beside(rig, kind="p4de.24xlarge")
    assert busbw(mpirun(p4de, "all_reduce_perf -b 1G -e 1G")) == pytest.approx(77, rel=0.04)
    alone = p4de[0].run(LOGIN + "all_reduce_perf -b 1G -e 1G -g 8")
    assert busbw(alone) == pytest.approx(231, rel=0.04)
    four = rig.cluster(*(rig.boot(kind="p6-b200.48xlarge") for _ in range(4)))
    assert busbw(mpirun(four, WHOLE)) == pytest.approx(377, rel=0.04)


def test_a_ring_of_healthy_p5_nodes_reaches_80_to_88_percent_of_line_rate(rig):
    three = rig.cluster(*(rig.boot() for _ in range(3)))
    assert 320 <= busbw(mpirun(three, WHOLE)) <= 350
    assert 40 <= busbw(mpirun(three, SPLIT)) <= 44


@pytest.mark.parametrize(
    ("nccl", "mask", "devices", "expected"),
    [("2.29.7", 7, "01234567", 46), ("2.30.7", 7, "0246", 23), ("2.30.7", 6, "01234567", 92)],
)
def test_nccl_2_30_7_puts_two_lone_gpus_on_one_device(rig, nccl, mask, devices, expected):
    boxes = beside(rig, kind="p6-b200.48xlarge", image=f"Ubuntu with NCCL {nccl}")
    result = mpirun(boxes, f"{INFO}-x NCCL_ALGO=Ring {SPLIT.replace('0x7', hex(mask))}")
    assert set(re.findall(r"via NET/Libfabric/(\d)", result.out)) == set(devices)
    assert busbw(result) == pytest.approx(expected, rel=0.04)
    assert sum(map(bool, sent(boxes[1]))) == len(devices)


def test_an_ultraserver_keeps_jobs_off_efa_unless_told_not_to(tmp_path, monkeypatch):
    info = copy.deepcopy(nodes.INSTANCE_TYPES["p6-b200.48xlarge"]) | {"InstanceType": GB200}
    info["GpuInfo"]["Gpus"][0]["Count"] = info["NetworkInfo"]["EfaInfo"]["MaximumEfaInterfaces"] = 4
    info["NetworkInfo"]["NetworkPerformance"] = "1600 Gigabit"
    monkeypatch.setitem(nodes.INSTANCE_TYPES, GB200, info)
    own = Rig(tmp_path)
    try:
        boxes = beside(own, kind=GB200)
        result = mpirun(boxes, f"-N 4 {INFO}{WHOLE}")
        assert ("via P2P/MNNVL" in result.out, "via NET" in result.out) == (True, False)
        assert (busbw(result) > 650, any(sent(boxes[1]))) == (True, False)
        ours = "".join(f"-x {k}={v} " for k, v in logging_environment(Toolchain()).items())
        result = mpirun(boxes, f"-N 4 {ours}{WHOLE}")
        assert ("via P2P/MNNVL" in result.out, "via NET" in result.out) == (False, True)
        assert (busbw(result) < 350, all(sent(boxes[1]))) == (True, True)
    finally:
        own.host.close()


def test_only_the_split_test_of_the_slowest_rank_shows_a_slow_rail(rig):
    boxes = beside(rig, "slow-rail")
    assert busbw(mpirun(boxes, WHOLE)) > 0.95 * 487
    assert busbw(mpirun(boxes, SPLIT.replace("-a 3", ""))) > 0.93 * 42
    assert busbw(mpirun(boxes, SPLIT)) == pytest.approx(0.75 * 42, rel=0.03)


def test_a_slow_node_is_slow_on_the_network_and_a_flaky_one_only_sometimes(rig):
    assert busbw(mpirun(beside(rig, "slow-node"), SPLIT)) == pytest.approx(0.8 * 42, rel=0.03)
    flaky = beside(rig, "flaky")
    assert {busbw(mpirun(flaky, SPLIT)) > 38 for _ in range(12)} == {True, False}


def test_a_bad_path_slows_only_its_two_ends_together(rig):
    first = rig.boot()
    second, third = rig.boot(bad_paths=[first.machine.index]), rig.boot()
    boxes = rig.cluster(second, first, third)
    for other, slow in ((first, True), (third, False)):
        result = mpirun(boxes, f"-H {second.address}:8,{other.address}:8 {SPLIT}")
        assert (busbw(result) < 35) == slow


def test_the_seed_fixes_the_noise(tmp_path):
    def measure(name, seed):
        own = Rig(tmp_path / name, seed)
        try:
            return rows(mpirun(beside(own), SPLIT))
        finally:
            own.host.close()

    assert measure("a", 1) == measure("b", 1) != measure("c", 2)


def test_each_rank_logs_its_proof_on_its_own_node(pair):
    result = mpirun(pair, f"{INFO}-x NCCL_DEBUG_FILE=$R/tmp/log.%h.%p {SPLIT}")
    assert "NCCL INFO" not in result.out
    assert len(set(re.findall(r"Group +(\d)", result.out))) == 8
    for box in pair:
        logs = [path.read_text() for path in box.root.glob(f"tmp/log.{box.name}.*")]
        assert len(logs) == 8
        for proof in ("provider is efa", "(found 32 nics)", "/GDRDMA", "nranks 2", "Init COMPLETE"):
            assert all(proof in log for log in logs)


def test_the_log_obeys_its_level_its_subsystems_and_a_missing_folder(pair):
    assert "NCCL" not in mpirun(pair, SPLIT).out
    assert "Init COMPLETE" in mpirun(pair, f"{INFO}-x NCCL_DEBUG_FILE=$R/none/%p {SPLIT}").out
    only = mpirun(pair, f"{INFO}-x NCCL_DEBUG_SUBSYS=ENV -x NCCL_ALGO=Ring {SPLIT}").out
    assert "NCCL_ALGO set by environment to Ring" in only
    assert "NET/OFI" not in only


def test_the_2023_image_prints_the_old_lines(rig):
    result = mpirun(beside(rig, image=OLD), f"{INFO}-x NCCL_SOCKET_IFNAME=eth0 {SPLIT}")
    for line in (
        "NCCL version 2.18.3+cuda12.1",
        "aws-ofi-nccl 1.7.1-aws",
        "Selected Provider is efa (found 32 nics)",
        "Using network AWS Libfabric",
        "device  0 [0x53]",
    ):
        assert line in result.out
    assert "Collective test" not in result.out


def test_counters_grow_on_the_devices_that_carried_the_job(rig):
    boxes = beside(rig)
    boxes[0].run(LOGIN + "all_reduce_perf -g 8")
    assert set(sent(boxes[0])) == {0}
    mpirun(boxes, "-N 1 all_reduce_perf")
    assert sum(map(bool, sent(boxes[1]))) == 4
    before = sent(boxes[1])
    mpirun(boxes, f"{SPLIT} -n 8 -w 1 -c 1")
    assert {now - then for now, then in zip(sent(boxes[1]), before, strict=True)} == {5 << 30}


def test_one_node_uses_efa_when_nothing_else_is_left(rig):
    box = rig.boot()
    off = "NCCL_P2P_DISABLE=1 NCCL_SHM_DISABLE=1 NCCL_DEBUG=INFO"
    assert "via NET/Libfabric" in box.run(f"{LOGIN}{off} all_reduce_perf -g 8").out
    assert all(sent(box))


@pytest.mark.parametrize("left_out", ["ofi-nccl", "amazon/efa"])
def test_without_the_plugin_or_libfabric_nccl_quietly_uses_sockets(pair, left_out):
    path = f"$(echo $LD_LIBRARY_PATH | tr : '\\n' | grep -v {left_out} | paste -sd: -)"
    before = sent(pair[0])
    result = mpirun(pair, f"{INFO}-x LD_LIBRARY_PATH={path} {WHOLE}")
    assert "Using network Socket" in result.out
    assert busbw(result) < 6
    assert sent(pair[0]) == before


def test_a_plugin_missing_everywhere_exits_0_and_on_one_node_fails(rig):
    everywhere = rig.cluster(rig.boot("plugin-missing"), rig.boot("plugin-missing"))
    result = mpirun(everywhere, INFO + SPLIT)
    assert (result.code, "libhwloc.so.15: cannot open" in result.out) == (0, True)
    mixed = beside(rig, "plugin-missing")
    result = mpirun(mixed, INFO + SPLIT)
    assert result.code == 3
    assert set(re.findall(r"(\S+?):.*Using network Socket", result.out)) == {mixed[1].name}


@pytest.mark.parametrize(
    ("fault", "code", "sign"),
    [
        ("efa-missing", 3, "Unexpected number of remote rails"),
        ("gpu-missing", 2, "'invalid device ordinal'"),
        ("fabric-manager", 2, "'system not yet initialized'"),
        ("wrong-results", 7, "Out of bounds values : 2 FAILED"),
        ("gdr-off", 0, "[send] via NET/Libfabric/0\n"),
    ],
)
def test_a_job_shows_a_faults_effect(rig, pair, fault, code, sign):
    result = mpirun(beside(rig, fault), INFO + SPLIT)
    assert (result.code, sign in result.out) == (code, True)
    assert sign not in mpirun(pair, INFO + SPLIT).out


def test_a_security_group_without_self_egress_stops_efa_but_not_ssh(rig):
    boxes = beside(rig)
    rig.cloud.isolated.update(box.id for box in boxes)
    assert mpirun(boxes, "-N 1 hostname").code == 0
    result = mpirun(boxes, f"-x NCCL_DEBUG=WARN {SPLIT}")
    assert (result.code, "Unreachable remote" in result.out) == (3, True)


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        ("--bogus hostname", 1, 'unknown option "--bogus"'),
        ("-np 17 hostname", 1, "not enough slots"),
        ("-np 16 -N 4 hostname", 1, "more processes than the ppr"),
        ("--hostfile absent hostname", 1, "unable to open the hostfile"),
        ("./absent", 132, "unable to launch"),
        ("-H nowhere hostname", 255, "Could not resolve hostname"),
        ("--mca plm_rsh_args '-F /dev/null' hostname", 255, "Host key verification failed"),
        ("--mca plm_rsh_args '-i absent' hostname", 255, "Permission denied (publickey)"),
        ("--mca oob_tcp_if_include eth9 hostname", 1, "None of the TCP networks"),
        ("-x LD_LIBRARY_PATH= all_reduce_perf", 127, "libnccl.so.2: cannot open shared object"),
        ("-x NCCL_DEBUG=WARN -x NCCL_SOCKET_IFNAME=eth0 all_reduce_perf", 3, "no socket interface"),
        ("-x NCCL_DEBUG=WARN -x NCCL_NET=IB all_reduce_perf", 3, "network IB not found"),
        ("all_reduce_perf -b 2G -e 1G", 255, "invalid sizes"),
        ("-N 1 sh -c '[ $OMPI_COMM_WORLD_RANK = 0 ] && sleep 600; exit 9'", 9, "Exit code:    9"),
    ],
)
def test_what_the_real_programs_refuse(pair, arguments, code, words):
    result = mpirun(pair, arguments)
    assert (result.code, words in result.out + result.err) == (code, True), result


def test_other_programs_really_run_on_each_node_with_their_own_context(pair):
    first, second = (box.address for box in pair)
    show = "sh -c 'echo $(hostname) $OMPI_COMM_WORLD_LOCAL_RANK $V $SECRET'"
    result = pair[0].run(
        f"{LOGIN}SECRET=s mpirun --tag-output -H {first}:2 -np 1 -x V=one {show}"
        f" : -H {second}:2 -np 2 -x V=$R/two {show}"
    )
    assert sorted(result.out.splitlines()) == [
        f"[1,0]<stdout>:{pair[0].name} 0 one s",
        f"[1,1]<stdout>:{pair[1].name} 0 {pair[1].root}/two",
        f"[1,2]<stdout>:{pair[1].name} 1 {pair[1].root}/two",
    ]


def test_nccl_tests_inside_a_wrapper_still_runs_as_one_job(pair):
    result = mpirun(pair, "-N 1 sh -c 'exec all_reduce_perf -b 1G -e 1G'")
    assert busbw(result) == pytest.approx(42, rel=0.03)
    assert re.findall(r" on (\S+) device", result.out) == [box.name for box in pair]


def test_many_addresses_hang_mpi_unless_its_interfaces_are_pinned(rig):
    boxes = beside(rig, ips=32)
    oob, btl = (f"--mca {part}_tcp_if_include enp71s0 " for part in ("oob", "btl"))
    assert mpirun(boxes, f"--timeout 1 {oob}{SPLIT}").code == 110
    assert mpirun(boxes, oob + btl + SPLIT).code == 0


def test_beyond_64_hosts_workers_need_the_key_too(rig):
    head, *workers = [rig.boot(kind="g6.8xlarge") for _ in range(66)]
    rig.cluster(head)
    eventually(lambda: all(rig.host.console_output(box.id) for box in workers), 120)
    for box in workers:
        keys = ".ssh/authorized_keys"
        (box.root / "home/ubuntu" / keys).write_text((head.root / "home/ubuntu" / keys).read_text())
    job = f"-H {','.join(box.address for box in (head, *workers))} all_reduce_perf"
    assert mpirun([head], job).code == 255
    assert mpirun([head], f"--mca plm_rsh_no_tree_spawn 1 {job}").out.count("#  Rank") == 66


def test_a_hung_rank_outlives_mpirun_and_holds_the_gpus_until_killed(rig):
    boxes = beside(rig, "hang")
    assert mpirun(boxes, f"--timeout 1 -x MARK=7 {SPLIT}").code == 110
    apps = "nvidia-smi --query-compute-apps=pid --format=csv,noheader | sort -u"
    pid = boxes[1].run(apps).out.strip()
    assert is_running(pid)
    assert b"\0MARK=7\0" in (boxes[1].root / f"proc/{pid}/environ").read_bytes()
    assert boxes[0].run(apps).out == ""
    boxes[1].run(f"kill -9 {pid}")
    eventually(lambda: boxes[1].run(f"{apps}; ls $R/proc | grep '^[0-9]'").out == "")


def test_a_node_that_dies_ends_the_job_and_refuses_the_next(rig):
    boxes = beside(rig)
    job = boxes[0].start(f"R=$EFALAUNCH_NODE_ROOT; {LOGIN}{MPIRUN}all_reduce_perf -N 0")
    job.recv(1)
    rig.host.halt(boxes[1].id)
    assert b"lost communication" in job.makefile_stderr().read()
    assert job.recv_exit_status() == 255
    assert "Connection timed out" in mpirun(boxes, SPLIT).err


def test_a_sampler_sees_each_job_and_throttling_only_under_load(rig):
    boxes = beside(rig, "throttle")
    query = "--query-gpu=utilization.gpu,clocks_event_reasons.active --format=csv,noheader,nounits"
    samples = boxes[1].root / "tmp/samples"
    boxes[1].run(f"nvidia-smi {query} -lms 100 >{samples} 2>&1 &")
    eventually(lambda: samples.exists() and samples.read_text())
    assert set(samples.read_text().splitlines()) == {"0, 0x0000000000000001"}
    mpirun(boxes, SPLIT)
    eventually(lambda: samples.read_text().count("\n") > 16)
    busy = samples.read_text().splitlines()[8:]
    assert busy.count("100, 0x0000000000000048") * 8 == len(busy) > 8


TORCH = """
import os, torch, torch.distributed as dist
rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
dist.init_process_group("nccl", init_method="tcp://a:1", rank=rank, world_size=2)
values = torch.full((4,), rank + 1.0)
dist.all_reduce(values)
print("sum", values[0].item())
"""


@pytest.mark.parametrize(
    ("image", "prefix", "plugin", "nccl"),
    [
        (PYTORCH, "opt/pytorch", "opt/amazon/ofi-nccl/lib", "2.27.5"),
        (OLD, "opt/conda/envs/pytorch", "opt/conda/envs/pytorch/lib", "2.18.3"),
    ],
)
def test_pytorch_loads_its_own_nccl(rig, image, prefix, plugin, nccl):
    boxes = beside(rig, image=image)
    result = mpirun(boxes, f"-N 1 {INFO}$R/{prefix}/bin/python -c '{TORCH}'")
    assert (result.code, result.out.count("sum 3.0")) == (0, 2), result
    assert f"NCCL version {nccl}+" in result.out
    assert f"{plugin}/libnccl-net" in (boxes[1].root / "proc/self/maps").read_text()


def test_ssh_between_nodes_reads_included_config_and_checks_host_keys(rig):
    first, second = beside(rig)
    first.run("echo Include more >.ssh/config; echo UserKnownHostsFile '~/known' >.ssh/more")
    assert first.run(f"ssh {second.name} hostname").err == "Host key verification failed.\n"
    key = re.search(r"ssh-ed25519 \S+", rig.host.console_output(second.id))[0]
    result = first.run(f"echo {second.name} {key} >known; ssh {second.name} 'hostname; exit 3'")
    assert (result.code, result.out) == (3, f"{second.name}\n")
