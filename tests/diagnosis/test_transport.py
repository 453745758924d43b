import pytest

from efalaunch.diagnosis.reader import read_log
from efalaunch.model.hardware import known_hardware
from tests.diagnosis.logs import host, ids, info, only, process, warn

SELECTED = info("NET/OFI Selected Provider is efa")
FAILED = warn("NET/OFI aws-ofi-nccl initialization failed")
LIBFABRIC = info("Using network AWS Libfabric")
SOCKET_READY = info("NET/Socket : Using [0]eth0:10.0.0.1<0>")
NO_PLUGIN = info("NET/Plugin : No plugin found (libnccl-net.so).")


def test_a_healthy_run(diagnose):
    result = diagnose(host(0) + host(1))
    assert (result.transport, result.findings, result.exit_code) == ("efa", [], 0)
    assert (result.nccl_version, result.plugin_version) == ("2.27.7", "1.16.3")


@pytest.mark.parametrize(
    ("log", "transport"),
    [
        (SELECTED, "efa"),
        (SOCKET_READY + SELECTED, "efa"),
        (info("NET/OFI No eligible providers were found") + SELECTED, "efa"),
        (SELECTED + info("cudaDriverVersion 12040", 1), "efa"),
        (SELECTED + info("Using network Libfabric", 1), "efa"),
        (SELECTED + info("Using network Sock"), "efa"),
        (LIBFABRIC, "unknown"),
        (SOCKET_READY, "unknown"),
        (SELECTED + FAILED, "unknown"),
        (SELECTED + "NET/OFI aws-ofi-nccl initialization failed\n", "unknown"),
        (info("NET/OFI Selected Provider is ef"), "unknown"),
        (info("NET/IB : Using [RO]; OOB eth0:10.0.0.1<0>"), "unknown"),
        (SELECTED + FAILED + info("Using network Socket"), "socket"),
        (SELECTED + info("Using network Socket"), "socket"),
        (NO_PLUGIN + info("NET/IB : No device found.") + SOCKET_READY, "socket"),
        (NO_PLUGIN + info("NET/IB : Using [0]mlx5_0:1/IB ; OOB ib0:10.0.0.1<0>"), "ib"),
        (NO_PLUGIN + info("NCCL_IB_DISABLE set by environment to 1.") + SOCKET_READY, "socket"),
        (info("Channel 00 : 0[0] -> 8[0] [send] via NET/Socket"), "socket"),
        (info("Using network IBext_v8"), "ib"),
        (info("Using network NCCL RDMA Plugin v9"), "ib"),
        (info("NET/OFI Selected Provider is tcp;ofi_rxm") + LIBFABRIC, "libfabric-other"),
        (SELECTED + info("Using network IB", 1), "mixed"),
        (SELECTED + info("Using network Other", 0, 1), "mixed"),
    ],
)
def test_what_proves_a_transport(diagnose, log, transport):
    assert diagnose(log).transport == transport


def test_the_one_host_on_sockets_among_64_is_named(diagnose):
    result = diagnose("".join(host(n, nodes=64, sockets=n == 41) for n in range(64)))
    assert result.transport == "mixed"
    assert ids(result) == ["plugin-missing", "socket-fallback"]
    finding = only(result, "socket-fallback")
    assert (finding.nodes, finding.count, finding.blames) == (("gpu-41",), 8, True)
    assert "gpu-41 differs from 63 hosts on EFA" in finding.summary


def test_sockets_on_one_node_are_harmless(diagnose):
    result = diagnose(host(nodes=1, sockets=True))
    assert (result.transport, result.exit_code) == ("socket", 0)
    assert "socket-fallback" not in ids(result)


def test_part_of_a_small_job_on_sockets_is_only_a_warning(diagnose):
    log = info("Using network Socket") + info("comm 0x1 rank 0 nranks 4 cudaDev 0 - Init COMPLETE")
    assert ids(diagnose(log), "warning") == ["socket-fallback"]


def test_libfabric_over_tcp_is_an_error_and_over_another_fabric_is_not(diagnose):
    assert ids(diagnose(host(provider="tcp", gdr=False))) == ["no-efa-provider"]
    assert ids(diagnose(host(provider="cxi"))) == []
    assert ids(diagnose(host(provider="cxi"), type="p5.48xlarge")) == ["not-efa"]


def test_a_missing_plugin_does_not_matter_on_infiniband(diagnose):
    assert ids(diagnose(NO_PLUGIN + info("Using network IB"))) == []
    assert ids(diagnose(NO_PLUGIN + info("Using network IB", 1))) == []


@pytest.mark.parametrize(
    ("change", "id", "severity"),
    [
        ({"nccl": "2.26.2"}, "version-mismatch", "error"),
        ({"plugin": "1.14.2"}, "version-mismatch", "warning"),
        ({"interface": "eth0"}, "interface-mismatch", "warning"),
        ({"nics": 28}, "nic-count", "warning"),
        ({"gdr": False}, "gdr-disabled", "warning"),
    ],
)
def test_the_host_that_differs_is_named(diagnose, change, id, severity):
    (finding,) = diagnose(host(0, nodes=3) + host(1, nodes=3, **change) + host(2, nodes=3)).findings
    assert (finding.id, finding.severity, finding.nodes) == (id, severity, ("gpu-1",))


def test_bootstrapping_over_dockers_bridge(diagnose):
    assert ids(diagnose(host(interface="docker0"))) == ["interface-local"]


@pytest.fixture
def read(tmp_path):
    def run(log, **options):
        (tmp_path / "node.log").write_text(log)
        return read_log(tmp_path / "node.log", "node-3", **options)

    return run


def test_one_nodes_evidence(read):
    ((name, evidence),) = read(host() + host()).hosts.items()
    assert name == "node-3"
    assert (evidence.efa_processes, evidence.completed, evidence.processes) == (8, 8, 8)
    assert (evidence.net_channels, evidence.gdr_channels) == (64, 64)
    assert (evidence.nic_counts, evidence.libfabric_version) == ({32}, "2.1")
    assert len(evidence.proof) == 5


@pytest.mark.parametrize("odd", [{"sockets": True}, {"provider": "tcp"}])
@pytest.mark.parametrize("position", [0, 7])
def test_one_process_in_eight_off_efa_stays_visible(read, odd, position):
    reading = read("".join(process(0, g, **odd if g == position else {}) for g in range(8)))
    evidence = reading.hosts["node-3"]
    assert (evidence.transport, evidence.efa_processes, evidence.proof) == ("mixed", 7, ())
    assert {f.nodes for f in reading.findings if f.blames} == {("node-3",)}


def test_one_process_without_gpudirect_is_counted(read):
    evidence = read("".join(process(0, g, gdr=g != 5) for g in range(8))).hosts["node-3"]
    assert (evidence.net_channels, evidence.gdr_channels) == (32, 28)


def test_a_process_proves_efa_only_by_its_own_lines(read):
    log = SELECTED + info("Using network Libfabric", 0, 1) + "NCCL INFO Using network Libfabric\n"
    assert read(log).hosts["node-3"].efa_processes == 0


def test_an_empty_log_proves_nothing(read):
    evidence = read("").hosts["node-3"]
    assert (evidence.transport, evidence.completed) == ("unknown", 0)


def test_gpudirect_is_demanded_only_of_types_that_have_it(read):
    log = host(gdr=False)
    assert only(read(log, hardware=known_hardware("p5.48xlarge")), "gdr-disabled").blames
    assert ids(read(log, hardware=known_hardware("g5.48xlarge"))) == []


def test_channels_with_gpudirect_outweigh_an_earlier_doubt(read):
    doubt = "libfabric:9:efa:core:init():1<warn> Failed to register CUDA buffer with the EFA\n"
    assert ids(read(doubt + host(), hardware=known_hardware("p5.48xlarge"))) == []


def test_gpudirect_off_on_infiniband_is_only_mentioned(diagnose):
    log = info("Channel 00/0 : 0[0] -> 8[0] [send] via NET/IB/0")
    assert only(diagnose(log), "gdr-disabled").severity == "info"


def test_a_plugin_that_fails_before_selecting_a_provider_got_none(diagnose):
    assert ids(diagnose(FAILED)) == ["plugin-init-failed", "no-efa-provider"]
    assert ids(diagnose(SELECTED + FAILED)) == ["plugin-init-failed"]


def test_a_log_is_cited_by_the_name_given_and_its_proof_can_be_bare(tmp_path):
    path = tmp_path / "a: b.log"
    path.write_text(warn("Something new") + process())
    reading = read_log(path, "n", name="nodes/n.log", bare_proof=True)
    assert reading.findings[0].evidence[0].startswith("nodes/n.log:1: gpu-0:")
    assert reading.hosts["n"].proof[0] == info("NET/OFI Initializing aws-ofi-nccl 1.16.3").strip()
    assert read_log(path, "n").hosts["n"].proof[0].startswith(f"{path}:5: gpu-0:")


def test_every_channel_is_counted_with_its_device(diagnose):
    routes = ("0/GDRDMA", "2(1)/GDRDMA", "2(1)/GDRDMA/Shared", "14")
    lines = [info(f"Channel 00/0 : 0[0] -> 8[0] [send] via NET/Libfabric/{r}") for r in routes]
    glued = lines[0].rstrip() + lines[3]
    log = "".join(f"12:00:{n} {line}" for n in range(5) for line in (*lines, glued))
    evidence = diagnose(log).hosts["gpu-0"]
    assert (evidence.net_channels, evidence.gdr_channels) == (30, 20)
    assert evidence.net_devices == {0, 2, 14}


def test_channels_that_each_start_with_the_time_are_all_counted(diagnose):
    kinds = [info(f"Channel 00/0 : 0[0] -> 8[0] via NET/Libfabric/{n}/GDRDMA", n) for n in (0, 1)]
    log = "".join(f"12:00:00.{n:06} {kinds[n % 2]}" for n in range(30_000))
    hosts = diagnose(log + "12:00:01.0 " + kinds[1].replace("1/GDRDMA", "2")).hosts
    assert [(h.net_channels, h.gdr_channels) for h in hosts.values()] == [
        (15_000, 15_000),
        (15_001, 15_000),
    ]
