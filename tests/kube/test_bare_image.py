"""Where the image has no awk, grep or gzip, Python has to give what they would."""

import gzip
import os
import subprocess
import sys

import pytest

from efalaunch.checks import confined
from efalaunch.checks.catalog import efa, host, nvlink, sampler, settings, software
from efalaunch.checks.load import after_script
from efalaunch.checks.probe import parse_probe
from efalaunch.checks.readings import Answers
from efalaunch.jobs.pods import Pod, PodLauncher, PodWorkspace
from efalaunch.jobs.workspace import Workspace
from efalaunch.kube import image
from efalaunch.kube.manifest import HEARTBEAT, ORPHAN_SECONDS, TOOLS, pod_for
from efalaunch.kube.nodes import read_nodes
from tests.checks.node import Node, brief
from tests.kube import objects
from tests.kube.pod import PodNode

P4D = "p4d.24xlarge"


def spoil(node):
    node.env |= {"NCCL_ALGO": "Ring\nNCCL_X=1", "OTHER": "secret"}
    node.write("etc/nccl.conf", "# a note\nNCCL_NET=Socket\nNCCL_ALGO=Tree\n")
    node.write("sys/class/infiniband/mlx5_0/device/device", "0x1021\n")
    node.write("sys/class/infiniband/efa_9/device/uevent", "DRIVER=efa\nPCI_CLASS=20000\n")
    node.write("sys/bus/pci/devices/0000:10:1b.0/device", "0xefa1\n")
    node.change("nvlink-errors", "CRC Errors: 0", "CRC Errors: 12")
    node.samples += "3, 100, 4, 16, 91, 0x0000000000000040\n3, [GPU is lost]\n"
    return node


def test_readings_are_those_of_the_real_programs(tmp_path):
    whole = spoil(Node(tmp_path / "a", P4D))
    for path in ("sys/devices", "usr/local", "opt/amazon/openmpi"):
        whole.remove(path)
    (whole.workdir / "gpu-samples.csv").write_text(whole.samples)
    expected = whole.probe().answers, whole.run(after_script(str(whole.workdir)))
    whole.root.rename(tmp_path / "b")

    probe, after = spoil(PodNode(tmp_path / "a", P4D, counters=True)).printed()

    answers = parse_probe(probe).answers
    assert not answers.late
    for reading in (efa.DEVICES, settings.SETTINGS, host.HOST, software.INSTALLED):
        assert answers[reading] == expected[0][reading]
    assert answers[nvlink.LINK_ERRORS] == expected[0][nvlink.LINK_ERRORS]
    ours, theirs = (Answers(t, [sampler.SAMPLES])[sampler.SAMPLES] for t in (after, expected[1]))
    assert (ours, ours.lost, ours[3].hottest) == (theirs, theirs.lost, 91)
    assert "secret" not in probe


def test_what_a_pod_is_not_shown_is_listed_and_is_no_gap(tmp_path):
    node = PodNode(tmp_path, P4D)
    node.remove("opt/amazon/efa/bin")
    probe, after = node.printed()
    facts = {"a": parse_probe(probe)}
    found = confined.judge_nodes(facts, node.hardware)
    found += confined.judge_load(facts, {"a": after}, node.hardware, {"a"})
    assert brief(found) == ["check-not-made:warning"] * 4
    assert [finding.summary.rpartition(": ")[2] for finding in found] == [
        "libfabric's EFA provider.",
        "the fabric manager.",
        "the traffic on each EFA device.",
        "EFA's error counters.",
    ]


@pytest.mark.parametrize(
    ("uptime", "id"), [("90.5 1", "fabric-manager-starting"), ("9000.5 1", "fabric-manager")]
)
def test_a_fabric_that_is_not_ready_is_a_fault_unless_the_node_is_booting(tmp_path, uptime, id):
    node = PodNode(tmp_path)
    node.change("fabric", "Completed", "In Progress")
    node.write("proc/uptime", uptime)
    facts = parse_probe(node.run(confined.probe_script()))
    assert id in [finding.id for finding in confined.judge_nodes({"a": facts}, node.hardware)]
    assert facts.still_starting(node.hardware) == id.endswith("starting")


@pytest.mark.parametrize(("user", "warned"), [("root", False), ("ray", True)])
def test_a_limit_on_locked_memory_binds_all_but_root(tmp_path, user, warned):
    node = PodNode(tmp_path, "p5.4xlarge")
    node.env["USER"] = user
    node.write("proc/self/limits", "Max locked memory  8388608  8388608  bytes\n")
    facts = {"a": parse_probe(node.run(confined.probe_script()))}
    assert ("memlock:warning" in brief(confined.judge_nodes(facts, node.hardware))) == warned


def test_scripts_find_the_cuda_of_pytorch_s_environment_and_ranks_get_no_help(tmp_path):
    runtime = tmp_path / "my env/nvidia/cuda_runtime/lib"
    for file in (runtime / "libcudart.so.12", tmp_path / "my env/torch/__init__.py"):
        file.parent.mkdir(parents=True)
        file.touch()
    environment = {"PATH": os.environ["PATH"], "LD_LIBRARY_PATH": "/image"}
    environment |= {"PYTHONPATH": str(tmp_path / "my env")}

    def sh(script):
        return subprocess.check_output(["sh", "-c", script], env=environment, text=True)

    printed = sh(image.equip_script(sys.executable).replace(TOOLS, f"{tmp_path}/tools"))
    pod = Pod("10.0.0.1", *image.read_equipment(printed))
    assert pod.python == sys.executable
    launcher = PodLauncher(None, {}, {"a": pod}, {})
    jobs = (
        launcher.script("compute", "a", "# a title\nprintenv LD_LIBRARY_PATH", 60),
        launcher.program("ranks", "a", ["printenv", "LD_LIBRARY_PATH"], 60, ()),
    )
    paths = [sh(job._command.files["script.sh"]) for job in jobs]
    assert paths == [f"/image:{runtime}\n", "/image\n"]


def test_a_pod_outlives_its_last_heartbeat_by_the_stated_time(tmp_path):
    (only,) = read_nodes([objects.node("a")], [])
    *shell, script = pod_for(only, "p", "run", "image", 1, ())["spec"]["containers"][0]["command"]
    # Sleeping is only counted, and the fifth sleep brings a heartbeat.
    sleep = "sleep() { echo $1; [ $idle != 40 ] || ! mkdir once 2>/dev/null || : > beat; }\n"
    slept = subprocess.check_output(
        [*shell, sleep + script.replace(HEARTBEAT, "beat")], cwd=tmp_path
    )
    assert sum(map(int, slept.split())) == 50 + ORPHAN_SECONDS


def test_logs_are_packed_as_awk_and_gzip_do(tmp_path):
    usual, bare = (kind(None, {}, with_key=False) for kind in (Workspace, PodWorkspace))
    bare.run_id = usual.run_id
    logs = tmp_path / f"tmp/efalaunch-{usual.run_id}/logs"
    logs.mkdir(parents=True)
    channels = b"Channel 00 via NET/Libfabric/0/GDRDMA\n" * 2005
    (logs / "one.host.1").write_bytes(channels + b"Channel 01 via NET/Socket/0\n\xff cut")
    (logs / "one.host.2").write_bytes(channels)
    (logs / "two.host.3").write_bytes(b"")
    (logs / "three.result").write_bytes(b"done\n")

    def packed(workspace):
        script = f"EFALAUNCH_NODE_ROOT={tmp_path}\n"
        script += workspace.gather_script(["one", "two", "three", "four"], "==mark==")
        return gzip.decompress(subprocess.check_output("sh", input=script.encode()))

    assert packed(bare) == packed(usual)
    assert packed(bare).count(b"GDRDMA") == 4000
