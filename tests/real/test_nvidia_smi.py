"""Every query and the sampler under NVIDIA's own nvidia-smi, and the simulator held against it."""

import re
import subprocess
from dataclasses import replace

import pytest

from efalaunch.checks.judge import judge_nodes
from efalaunch.checks.load import after_script, judge_load, watch_script
from efalaunch.checks.probe import READINGS
from efalaunch.sim.node import chassis
from tests.checks.node import Node, brief, documented
from tests.real import nvml
from tests.real.hosts import wait_for
from tests.sim import nodes

rig = nodes.rig
#: How the GPUs of each type differ from a P5's.
OTHER_GPUS = {
    "p5.48xlarge": {},
    "p4d.24xlarge": {
        "name": "NVIDIA A100-SXM4-40GB", "memory_mib": 40960, "generation": 4,
        "links": 12, "link_mbps": 25000, "fabric_state": nvml.NO_FABRIC,
    },
    "g4dn.12xlarge": {
        "name": "Tesla T4", "count": 4, "memory_mib": 15360, "generation": 3, "width": 8,
        "mig": "!3", "remap_pending": "!3", "retirement_pending": 0,
        "links": 0, "fabric_state": nvml.NO_FABRIC,
    },
}  # fmt: skip


@pytest.fixture(params=nvml.DRIVERS)
def driver(request):
    return request.param


def node_of(tmp_path, driver, kind="p5.48xlarge"):
    node = Node(tmp_path, kind, efa_devices=1)
    node.gpus = nvml.MockGpus(tmp_path / "bin", driver, **OTHER_GPUS[kind])
    return node


@pytest.fixture
def node(tmp_path, driver):
    return node_of(tmp_path, driver)


def under_load(node, gpu="*", **fault):
    """What is found after the tests, when the fault strikes once the sampler is running."""
    facts, samples = node.probe(), node.workdir / "gpu-samples.csv"
    assert judge_nodes({"a": facts}, node.hardware) == []
    node.run(watch_script(str(node.workdir), 120))
    wait_for(samples.read_text, "a sample")
    node.gpus.set(gpu, **fault)
    rounds = len(samples.read_text().splitlines()) + 2 * node.hardware.gpus
    wait_for(lambda: not fault or len(samples.read_text().splitlines()) >= rounds, "more", 30)
    after = node.run(after_script(str(node.workdir)))
    return documented(judge_load({"a": facts}, {"a": after}, node.hardware, ()))


@pytest.mark.parametrize("kind", OTHER_GPUS)
def test_healthy_gpus_have_no_finding_idle_or_under_load(tmp_path, driver, kind):
    node = node_of(tmp_path, driver, kind)
    assert under_load(node) == []
    assert node.probe().versions["driver"] == node.gpus.version


IDLE_FAULTS = [
    (3, {"handle": nvml.LOST}, "gpu-missing:replace", "GPU 3 was lost."),
    (3, {"handle": nvml.UNKNOWN}, "gpu-missing:replace", "GPU 3 was lost."),
    (3, {"handle": nvml.NEEDS_RESET}, "gpu-missing:reboot", "GPU 3 stopped answering"),
    (3, {"fails": nvml.LOST}, "gpu-missing:replace", "GPU 3 was lost."),
    (3, {"fails": nvml.UNKNOWN}, "gpu-missing:replace", "GPU 3 was lost."),
    (3, {"fails": nvml.NEEDS_RESET}, "gpu-missing:reboot", "GPU 3 stopped answering"),
    ("*", {"count": 7}, "gpu-missing:replace", "Only 7 of 8"),
    ("*", {"count": 0}, "gpu-missing:replace", "finds no GPU"),
    ("*", {"init": nvml.NO_DRIVER}, "gpu-missing:fix", "driver does not answer"),
    ("*", {"init": nvml.MISMATCH}, "gpu-missing:fix", "driver does not answer"),
    (3, {"mig": 1}, "gpu-mig:fix", "GPU 3"),
    (3, {"width": 8}, "pcie-link:replace", "GPU 3"),
    (3, {"uncorrected": 2}, "gpu-ecc:replace", "GPU 3"),
    (3, {"corrected": 9}, "gpu-ecc-history:warning", "GPU 3"),
    (3, {"ecc": 0}, "gpu-ecc:fix", "GPU 3"),
    (3, {"remap_pending": 1}, "row-remap:reboot", "GPU 3"),
    (3, {"remap_failed": 1}, "row-remap:replace", "GPU 3"),
    (3, {"links_down": 2}, "nvlink-error:replace", "GPU 3"),
    (3, {"links_down": 18}, "nvlink-error:replace", "GPU 3"),
    (3, {"link_mbps": 13281}, "nvlink-error:replace", "GPU 3"),
    (3, {"fabric_state": nvml.NOT_STARTED}, "fabric-manager:fix", "has not set up"),
    ("*", {"fabric_state": nvml.IN_PROGRESS}, "fabric-manager:fix", "has not set up"),
    (3, {"fabric_status": nvml.TIMEOUT}, "fabric-manager:fix", "has not set up"),
    (3, {"pid": 41, "program": "/usr/bin/python3"}, "gpu-in-use:warning", "1 program"),
]


@pytest.mark.parametrize(("gpu", "fault", "expected", "words"), IDLE_FAULTS, ids=str)
def test_each_fault_is_the_one_thing_found(node, gpu, fault, expected, words):
    node.gpus.set(gpu, **fault)
    [finding] = [finding for finding in node.findings() if finding.id != "check-unknown"]
    assert brief([finding]) == [expected]
    assert words in finding.summary


@pytest.mark.parametrize(
    ("gpu", "trouble", "words"),
    [
        ("*", {"init": nvml.NO_PERMISSION}, "Insufficient Permissions"),
        (3, {"fails": nvml.NO_PERMISSION}, "[Insufficient Permissions]"),
        (3, {"link_mbps": "!999"}, "Unable to retrieve NVLink speed"),
    ],
    ids=str,
)
def test_what_nvidia_smi_could_not_read_is_quoted_and_is_no_fault(node, gpu, trouble, words):
    node.gpus.set(gpu, **trouble)
    findings = node.findings()
    assert {finding.id for finding in findings} == {"check-unknown"}
    assert any(finding.unproven and words in finding.summary for finding in findings)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ({"reasons": 0x48}, "throttle:replace"),
        ({"reasons": 0x20}, "throttle:warning"),
        ({"uncorrected": 1}, "gpu-ecc:replace"),
        ({"crc_errors": 7}, "nvlink-errors-growing:warning"),
        ({"fails": nvml.LOST}, "gpu-missing:replace"),
        ({"fails": nvml.LOST, "handle": nvml.LOST}, "gpu-missing:replace"),
    ],
    ids=str,
)
def test_a_fault_that_strikes_under_load(node, fault, expected):
    [finding] = [f for f in under_load(node, 3, **fault) if f.id != "check-unknown"]
    assert brief([finding]) == [expected]
    assert "GPU 3" in finding.summary


def test_a_link_that_stays_slow_under_load(node):
    node.gpus.set(3, generation=3)
    assert brief(under_load(node)) == ["pcie-link:replace"]


def commands():
    """Each call of nvidia-smi that the launcher makes, and some that a person might."""
    scripts = [*(reading.command for reading in READINGS), watch_script("/", 1)]
    ours = re.findall(r"nvidia-smi (?:nvlink -[se]|--query\S+ --format=[a-z,]+)", " ".join(scripts))
    assert len(ours) == 9
    others = (
        "-L",
        "--bogus",
        "--query-gpu=index",
        "--query-gpu=nonsense --format=csv",
        "--query-gpu=index --format=table",
        "--query-gpu=gpu_name,memory.total,fan.speed,clocks_throttle_reasons.active --format=csv",
    )
    return [*ours, *(f"nvidia-smi {arguments}" for arguments in others)]


@pytest.mark.parametrize(
    ("kind", "simulated", "mocked"),
    [
        *((kind, (), {}) for kind in OTHER_GPUS),
        ("p5.48xlarge", ("ecc", "nvlink"), {"uncorrected": 2, "links_down": 2}),
        ("p5.48xlarge", ("row-remap",), {"remap_failed": 1}),
        ("p5.48xlarge", ("fabric-manager",), {"fabric_state": nvml.IN_PROGRESS}),
    ],
    ids=str,
)
def test_the_simulator_prints_the_same(rig, monkeypatch, tmp_path, driver, kind, simulated, mocked):
    gpus = nvml.MockGpus(tmp_path, driver, **OTHER_GPUS[kind])
    image = replace(chassis.read_image(nodes.BASE), driver=gpus.version)
    monkeypatch.setattr(chassis, "read_image", lambda name: image)
    box = rig.boot(*simulated, kind=kind)
    # The mock is given only what the simulator makes up: identities, and the state of an idle GPU.
    keys = {"uuid": "uuid", "serial": "serial", "vbios_version": "vbios"}
    keys |= {"temperature.gpu": "temperature", "pcie.link.gen.current": "generation"}
    rows = box.run(f"nvidia-smi --query-gpu={','.join(keys)} --format=csv,noheader").out
    for index, row in enumerate(rows.splitlines()):
        values = dict(zip(keys.values(), row.split(", "), strict=True))
        gpus.set(index, utilization=0, reasons=1, **values)
    weak = chassis.Chassis(box.machine, tmp_path, seed=0).weak_gpu
    gpus.set("*" if "fabric_state" in mocked else weak, **mocked)

    for command in commands():
        real = subprocess.run(
            f"./{command}", shell=True, cwd=tmp_path, capture_output=True, text=True, check=False
        )
        assert box.run(command) == nodes.Result(real.returncode, real.stdout, real.stderr), command
