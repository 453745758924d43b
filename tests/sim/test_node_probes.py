"""What the files and the probing programs of a node show, healthy and faulty."""

import re

import pytest
from moto.ec2.models.instance_types import INSTANCE_TYPES

from efalaunch.sim.node.hardware import read_hardware
from tests.sim import nodes
from tests.sim.nodes import BASE, BASE_AL2023, OLD, PYTORCH, eventually

rig = nodes.rig

QUERY = "nvidia-smi --format=csv,noheader --query-gpu="
EFA_COUNT = "grep -l 0xefa $R/sys/class/infiniband/*/device/device | wc -l"


@pytest.fixture(scope="module")
def healthy(rig):
    return rig.boot()


@pytest.mark.parametrize(
    ("kind", "gpus", "efas", "rdma", "links"),
    [
        ("p5.48xlarge", 8, 32, 32, 144),
        ("p4d.24xlarge", 8, 4, 4, 96),
        ("p6-b200.48xlarge", 8, 8, 10, 144),
        ("g6e.12xlarge", 4, 1, 1, 0),
        ("trn1.32xlarge", 0, 8, 8, 0),
    ],
)
def test_a_node_has_the_hardware_of_its_type(rig, kind, gpus, efas, rdma, links):
    box = rig.boot(kind=kind)
    counts = box.run(f"""
        nvidia-smi -L | grep -c UUID; {EFA_COUNT}; ls $R/sys/class/infiniband | wc -l
        nvidia-smi nvlink -s | grep -c GB/s
        $R/opt/amazon/efa/bin/fi_info -p efa -t FI_EP_RDM | grep domain | sort -u | wc -l
        cat $R/sys/devices/virtual/dmi/id/product_name""").out.split()
    assert counts == [*map(str, (gpus, efas, rdma, links, efas)), kind]
    assert box.run("nvidia-smi").code == (0 if gpus else 9)


def test_fi_info_fails_without_a_device(rig):
    result = rig.boot(kind="t3.micro").run("$R/opt/amazon/efa/bin/fi_info -p efa")
    assert (result.code, result.err) == (61, "fi_getinfo: -61 (No data available)\n")


@pytest.mark.parametrize(
    ("image", "plugin", "python"),
    [
        (BASE, "amazon/ofi-nccl/lib", None),
        (BASE_AL2023, "amazon/ofi-nccl/lib64", None),
        (PYTORCH, "amazon/ofi-nccl/lib", "pytorch/bin/python"),
        (OLD, "aws-ofi-nccl/lib", "conda/envs/pytorch/bin/python"),
    ],
)
def test_each_image_has_its_own_layout(rig, image, plugin, python):
    found = rig.boot(image=image).run("cd $R/opt; find . -name libnccl-net.so -o -name python").out
    paths = {path[2:] for path in found.split() if "conda/envs/pytorch/lib" not in path}
    assert paths == {f"{plugin}/libnccl-net.so", python} - {None}


@pytest.mark.parametrize(
    ("fault", "command", "well", "ill"),
    [
        ("efa-missing", EFA_COUNT, "32", "31"),
        ("gpu-missing", "nvidia-smi -L | wc -l", "8", "7"),
        ("xid", "journalctl -k | grep -c 'NVRM: Xid (PCI:0000:..:00): 119'", "0", "1"),
        ("ecc", f"{QUERY}ecc.errors.uncorrected.volatile.total | sort -u", "0", "0 2"),
        (
            "row-remap",
            "nvidia-smi --format=csv,noheader --query-remapped-rows=remapped_rows.failure|sort -u",
            "No",
            "No Yes",
        ),
        ("nvlink", "nvidia-smi nvlink -s | grep -c '<inactive>'", "0", "2"),
        ("fabric-manager", "systemctl is-active nvidia-fabricmanager", "active", "failed"),
        ("fabric-manager", f"{QUERY}fabric.state -i 0", "Completed", "In Progress"),
        ("version-drift", f"{QUERY}driver_version -i 0", "595.91.07", "595.71.05"),
        ("row-remap", "dcgmi diag -r 2 >/dev/null; echo $?", "0", "226"),
    ],
)
def test_a_probe_sees_a_faults_effect(rig, healthy, fault, command, well, ill):
    assert healthy.run(command).out.split() == well.split()
    assert rig.boot(fault).run(command).out.split() == ill.split()


def test_faults_that_need_load_leave_an_idle_node_looking_healthy(rig, healthy):
    sick = rig.boot(
        *"slow-node slow-rail throttle gdr-off plugin-missing wrong-results hang flaky".split()  # noqa: SIM905
    )
    look = f"""{QUERY}clocks_event_reasons.active,temperature.gpu; sudo dmesg
        cd $R; ls -R opt; cat sys/class/infiniband/*/device/p2p"""
    assert sick.run(look) == healthy.run(look)


def test_no_file_on_a_node_names_its_faults(rig):
    sick = rig.boot("slow-node", "slow-rail", "gdr-off", "wrong-results", "flaky")
    assert sick.run("grep -rlE 'slow-|gdr-off|wrong-results|flaky' $R").out == ""


def test_nvidia_smi_formats_and_refuses_as_the_real_one(rig, healthy):
    table = healthy.run("nvidia-smi -i 1 --query-gpu=index,memory.total,fan.speed --format=csv")
    assert table.out == "index, memory.total [MiB], fan.speed [%]\n1, 81559 MiB, [N/A]\n"
    for wrong in (f"{QUERY}nonsense", f"{QUERY}nonsense -l 1", "nvidia-smi --query-gpu=index"):
        assert healthy.run(wrong).code == 2
    fabric = f"{QUERY}fabric.state,fabric.status -i 0"
    assert healthy.run(fabric).out == "Completed, Success\n"
    assert rig.boot(image=OLD).run(fabric).out == "state  Completed, status Success\n"


def test_a_gpu_without_nvlink_answers_as_in_the_capture_of_driver_595(rig, shared):
    capture = (shared / "cases/nvidia-smi/capture-l40s-595.txt").read_text()
    said = rig.boot(kind="g6e.8xlarge").run("nvidia-smi nvlink -s").out
    assert re.sub(r"GPU-[\w-]+", "GPU-00000000-0000-0000-0000-000000000000", said) in capture
    assert said.count("\n") == 2


def test_formats_match_the_real_samples(rig, shared):
    def shapes(text):
        return {re.sub(r"GPU-[\w-]+|\d+", "N", line) for line in text.splitlines()}

    box = rig.boot(kind="p4de.24xlarge", image=OLD)
    for sample, command in {
        "nvidia-smi-nvlink-a100.txt": "nvidia-smi nvlink -s",
        "fi-info-p4d-one-nic.txt": "$R/opt/amazon/efa/bin/fi_info -p efa -t FI_EP_RDM",
    }.items():
        assert shapes(box.run(command).out) == shapes(
            (shared / "samples/probes" / sample).read_text()
        )


def test_ubuntu_keeps_dmesg_for_root(rig, healthy):
    assert healthy.run("dmesg").code == 1
    assert "Linux version" in healthy.run("sudo -n dmesg").out
    assert "Linux version" in rig.boot(image=BASE_AL2023).run("dmesg").out


def test_the_default_route_is_on_the_primary_interface(rig):
    box = rig.boot(ips=32)
    name = box.run("ip -o -4 route show default").out.split()[4]
    assert f"inet {box.address}/19" in box.run(f"ip -o -4 addr show dev {name}").out
    assert box.run("ip -o -4 addr show scope global").out.count("\n") == 32


def test_train_holds_the_gpus_until_it_is_killed(rig):
    box = rig.boot()
    apps = "nvidia-smi --query-compute-apps=pid,process_name --format=csv,noheader"
    pid = box.run("train >/dev/null 2>&1 & echo $!").out.strip()
    eventually(lambda: box.run(apps).out == f"{pid}, train\n" * 8)
    assert box.run(f"{QUERY}utilization.gpu").out == "100 %\n" * 8
    box.run("pkill train")
    eventually(lambda: box.run(apps).out == "")


def test_every_efa_type_gives_each_device_and_gpu_its_own_bus():
    for info in INSTANCE_TYPES.values():
        if info["NetworkInfo"].get("EfaSupported"):
            hardware = read_hardware(info)
            cards = range(info["NetworkInfo"]["MaximumNetworkCards"])
            buses = [*map(hardware.efa_bus, cards), *map(hardware.gpu_bus, range(hardware.gpus))]
            assert len(set(buses)) == len(buses), info["InstanceType"]
            assert all(0 <= bus < 256 for bus in buses), info["InstanceType"]
            assert hardware.gbps >= 10, info["InstanceType"]
