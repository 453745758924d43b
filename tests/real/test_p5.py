"""`verify --level standard` on two P5-shaped hosts with real OpenSSH, Open MPI and nvidia-smi.

Every fault is injected into the mock library beneath nvidia-smi.
"""

from contextlib import closing

import pytest

from tests.real import nvml
from tests.real.cluster import PROGRAMS
from tests.real.hosts import need
from tests.real.openssh import SshCluster


class P5Cluster(SshCluster):
    instance_type, level = "p5.48xlarge", "standard"

    def install(self, driver):
        """Give each node healthy GPUs on this driver, in place of the canned nvidia-smi."""
        self.gpus = [
            nvml.MockGpus(
                node.tree / "opt/canned/bin", driver, seen_as="/opt/canned/bin", number=number
            )
            for number, node in enumerate(self.nodes)
        ]


@pytest.fixture(scope="module")
def booted(tmp_path_factory):
    need(*PROGRAMS, "sshd", "ssh")
    with closing(P5Cluster(tmp_path_factory.mktemp("p5"))) as cluster:
        cluster.boot([("enp71s0", "enp72s0")] * 2)
        cluster.flags += cluster.hosts_flag(1, 2)
        yield cluster


@pytest.fixture
def cluster(booted):
    yield booted
    booted.reset()


def errors(run):
    return {(f["id"], *f["nodes"]) for f in run.report["findings"] if f["severity"] == "error"}


def test_healthy_hosts_pass(cluster):
    cluster.install("535")
    run = cluster.verify()

    assert (run.code, run.report["verdict"]) == (0, "pass"), str(run)
    assert "check-contradicted" not in run.ids("warning")
    assert set(run.statuses.values()) == {"good"}
    tests = run.report["tests"]
    assert {test["status"] for test in tests} == {"ok"}
    assert {"node_all_reduce", "all_reduce_split", "alltoall"} <= {test["name"] for test in tests}
    assert {rank for _, rank, _ in cluster.ranks()} == set(range(16))
    for probe in run.folder.glob("nodes/*/probe*"):
        assert "7, state  Completed, status Success" in probe.read_text()


@pytest.mark.parametrize(
    ("driver", "bad", "fault", "id"),
    [
        ("535", 1, {"handle": nvml.LOST}, "gpu-missing"),
        ("550", 0, {"fails": nvml.NEEDS_RESET}, "gpu-missing"),
        ("535", 0, {"uncorrected": 2}, "gpu-ecc"),
        ("550", 1, {"remap_failed": 1}, "row-remap"),
        ("535", 1, {"links_down": 2}, "nvlink-error"),
        ("550", 0, {"fabric_status": nvml.TIMEOUT}, "fabric-manager"),
        ("535", 0, {"width": 8}, "pcie-link"),
        ("550", 1, {"mig": 1}, "gpu-mig"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else None,
)
def test_a_fault_in_one_gpu_names_its_node(cluster, driver, bad, fault, id):
    cluster.install(driver)
    cluster.gpus[bad].set(3, **fault)
    run = cluster.verify()

    name = cluster.nodes[bad].address
    assert (run.code, errors(run)) == (1, {(id, name)}), str(run)
    assert [node for node, status in run.statuses.items() if status == "bad"] == [name]


def test_faults_that_appear_under_load_name_their_node(cluster):
    cluster.install("550")
    gate = cluster.mood(cluster.nodes[1], "wait")
    launcher = cluster.start()
    cluster.await_ranks(launcher, 1)
    cluster.gpus[1].set(2, reasons=0x48, temperature=91)
    cluster.gpus[1].set(4, uncorrected=1)
    gate.unlink()
    run = cluster.finish(launcher)

    good, bad = (node.address for node in cluster.nodes)
    assert (run.code, errors(run)) == (1, {("throttle", bad), ("gpu-ecc", bad)}), str(run)
    assert run.statuses == {good: "good", bad: "bad"}
