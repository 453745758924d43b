"""The real probe on nodes with one thing wrong."""

import shutil
from dataclasses import replace

import pytest

from efalaunch.checks.judge import judge_nodes
from efalaunch.checks.probe import parse_probe, probe_script
from efalaunch.model.findings import verdict_of
from efalaunch.model.hardware import Hardware, known_hardware
from tests.checks.node import Node, brief, documented

UNPROVEN = "check-unknown:unproven"


@pytest.mark.parametrize(
    "instance_type",
    [
        "p5.48xlarge",
        "p5.4xlarge",
        "p4d.24xlarge",
        "p3dn.24xlarge",
        "g4dn.8xlarge",
        "g5.12xlarge",
        "g6e.48xlarge",
    ],
)
def test_a_healthy_node_has_no_finding_before_or_after_load(tmp_path, instance_type):
    node = Node(tmp_path, instance_type)
    facts = node.probe()
    assert judge_nodes({"a": facts}, node.hardware) == []
    node.carry_traffic()
    assert node.load_findings(facts) == []


def test_the_facts_identify_the_node(healthy):
    facts = healthy.probe()
    assert facts.complete
    assert (facts.instance_type, facts.instance_id) == ("p5.48xlarge", "i-0123456789abcdef0")
    assert [gpu.serial for gpu in facts.gpus] == [f"165{i}" for i in range(8)]
    assert list(facts.efa_devices) == healthy.devices
    assert facts.busy == ()
    assert facts.versions == {
        "driver": "570.172.08",
        "nccl": "2.27.7",
        "plugin": "1.16.2",
        "libfabric": "2.1.0amzn5.0",
        "kernel": "6.8.0-1035-aws",
        "vbios": "96.00.BC",
        "cuda": "12.8",
        "mpi": "4.1.7",
        "efa_driver": "2.17.2g",
        "efa_installer": "1.43.1",
    }


def test_bash_as_sh_gives_the_same_answer(node):
    expected = node.probe()
    node.link("bin/sh", shutil.which("bash"))
    assert replace(node.probe(), answers=expected.answers) == expected
    assert node.findings() == []


@pytest.mark.parametrize(
    ("answer", "old", "new", "expected"),
    [
        ("gpus", "Disabled, 16", "Disabled, 8", ["pcie-link:replace"]),
        ("gpus", "Disabled, 16", "Disabled, [N/A]", [UNPROVEN]),
        ("gpus", "Disabled", "Enabled", ["gpu-mig:fix"]),
        ("ecc", "3, Enabled, 0, 0", "3, Enabled, 2, 2", ["gpu-ecc:replace"]),
        ("ecc", "3, Enabled, 0, 0", "3, Enabled, 0, 2", ["gpu-ecc-history:warning"]),
        ("ecc", "3, Enabled, 0, 0, 0", "3, Enabled, 0, 0, 177", ["gpu-ecc-history:warning"]),
        ("ecc", "3, Enabled, 0, 0, 0", "3, Disabled, [N/A], [N/A], [N/A]", ["gpu-ecc:fix"]),
        ("ecc", "3, Enabled, 0", "3, Enabled, [N/A]", [UNPROVEN]),
        ("ecc", "3, Enabled, 0", "3, [N/A], [N/A]", [UNPROVEN]),
        ("ecc", "3, Enabled, 0", "3, Enabled, [Unknown Error]", [UNPROVEN]),
        ("ecc", "3, Enabled, 0, 0, 0, [N/A]\n", "", [UNPROVEN]),
        ("ecc", "0, Enabled", "WARNING: infoROM is corrupted at gpu 0000:A0:00.0\n0, Enabled", []),
        ("remaps", "No, No", "No, Yes", ["row-remap:reboot"]),
        ("remaps", "No, No", "1, 1", ["row-remap:replace"]),
        ("remaps", "No, No", "0, 0", []),
        ("remaps", "No, No", "[N/A], [N/A]", [UNPROVEN]),
        ("service", "active", "failed", ["fabric-manager:fix"]),
        ("service", "active", "inactive", ["fabric-manager:fix"]),
        ("service", "active", "activating", ["fabric-manager:fix"]),
        ("fabric", "Completed, Success", "In Progress, N/A", ["fabric-manager:fix"]),
        ("fabric", "Success", "Insufficient Resources", ["fabric-manager:fix"]),
        ("fabric", "Completed, Success", "state  Completed, status Success", []),
        (
            "fabric",
            "Completed, Success",
            "state  Completed, status Timeout",
            ["fabric-manager:fix"],
        ),
        ("nvlinks", "26.562 GB/s", "<inactive>", ["nvlink-error:replace"]),
        ("nvlinks", "26.562 GB/s", "13.281 GB/s", ["nvlink-error:replace"]),
        ("nvlinks", "\t Link 17: 26.562 GB/s\n", "", ["nvlink-error:replace"]),
        ("nvlinks", "GPU 7:", "GPU 6:", [UNPROVEN]),
        ("tmp", "80000000", "1000", ["disk-full:fix"]),
        ("tmp", "80000000", "500000", ["disk-low:warning"]),
        ("shm", "80000000", "65536", ["shm-too-small:warning"]),
        ("clock", "Normal", "Not synchronised", ["clock:warning"]),
        ("clock", "0.000001", "0.250000", ["clock:warning"]),
        ("proc/meminfo", "5128", "0", ["huge-pages:warning"]),
        ("proc/self/limits", "unlimited", "8388608", ["memlock:warning"]),
        (
            "sys/block/nvme3n1/device/model",
            "Instance",
            "Elastic Block Store",
            ["nvme-missing:replace"],
        ),
        ("sys/class/infiniband/rdmap3s0/device/device", "efa1", "1021", ["efa-missing:replace"]),
        ("sys/class/infiniband/rdmap3s0/device/p2p", "NVIDIA", "", ["gpudirect-support:warning"]),
        ("sys/devices/virtual/dmi/id/product_name", "p5.", "p5e.", ["type-mismatch:unproven"]),
    ],
)
def test_one_changed_answer_gives_one_finding(node, answer, old, new, expected):
    node.change(answer, old, new)
    assert brief(node.findings()) == expected


@pytest.mark.parametrize(
    ("text", "status", "expected"),
    [
        ("No devices were found", 6, "replace"),
        ("Unable to determine the device handle for GPU0000:A3:00.0: Unknown Error", 15, "replace"),
        ("Failed to initialize NVML: Driver/library version mismatch", 18, "fix"),
        ("NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.", 9, "fix"),
    ],
)
def test_a_lost_gpu_or_dead_driver_fails_the_node(node, text, status, expected):
    node.program("bin/nvidia-smi", f'echo "{text}"; exit {status}')
    errors = [finding for finding in node.findings() if finding.severity == "error"]
    assert brief(errors) == [f"gpu-missing:{expected}"]
    assert errors[0].evidence == (text,)


@pytest.mark.parametrize(
    ("answer", "old", "new"),
    [
        ("gpus", "Disabled", "Sliced"),
        ("gpus", "Disabled, 16", "Disabled, x16"),
        ("gpus", "570.172.08", "[Deprecated]"),
        ("gpus", "00000000:A3:00.0", "slot three"),
        ("ecc", "3, Enabled", "3, On"),
        ("remaps", "No, No", "False, False"),
        ("fabric", "Completed, Success", "Done, Fine"),
        ("fabric", "Completed, Success", "Completed, Fine"),
        ("nvlinks", "26.562 GB/s", "212.5 Gb/s"),
        ("nvlinks", "26.562 GB/s", "<asleep>"),
        ("kernel", "NVRM: loading", "NVRM: Xid #79"),
    ],
)
def test_unknown_wording_is_quoted_and_is_no_fault(node, answer, old, new):
    node.change(answer, old, new)
    findings = node.findings()
    assert set(brief(findings)) == {UNPROVEN}
    assert any(new in finding.summary for finding in findings)


def test_unknown_wording_for_one_gpu_hides_no_damage_to_another(node):
    node.change("ecc", "1, Enabled", "1, On")
    node.change("ecc", "3, Enabled, 0", "3, Enabled, 2")
    assert brief(node.findings()) == [UNPROVEN, "gpu-ecc:replace"]


@pytest.mark.parametrize(
    ("line", "summary"),
    [
        ("GPU0000:A7:00.0: Unknown Error", "GPU 0000:A7:00.0 was lost."),
        ("GPU7: 0000:A7:00.0: Unknown Error", "GPU 7 was lost."),
    ],
)
def test_a_lost_gpu_is_named_beside_the_rows_of_the_others(node, line, summary):
    rows = (node.root / "answers/gpus").read_text().splitlines()
    node.answer("gpus", [f"Unable to determine the device handle for {line}", *rows[:-1]])
    assert [finding.summary for finding in node.findings()] == [summary]


def test_a_user_who_may_not_open_the_gpus_has_found_no_fault(node):
    node.program(
        "bin/nvidia-smi", "echo Failed to initialize NVML: Insufficient Permissions; exit 4"
    )
    assert verdict_of(node.findings()) == "inconclusive"


def test_links_that_the_fabric_manager_never_brought_up_condemn_no_hardware(node):
    node.answer("service", ["failed"])
    node.change("nvlinks", "26.562 GB/s", "<inactive>", times=-1)
    assert brief(node.findings()) == [UNPROVEN, "fabric-manager:fix"]


def drop_last_gpu(node):
    rows = (node.root / "answers/gpus").read_text().splitlines()
    node.answer("gpus", rows[:-1])


def test_a_missing_gpu_is_counted(node):
    drop_last_gpu(node)
    [finding] = node.findings()
    assert (finding.id, finding.summary) == ("gpu-missing", "Only 7 of 8 GPUs answer.")


def test_gpus_are_not_blamed_for_the_figures_of_another_type(tmp_path):
    node = Node(tmp_path, "g5.12xlarge")
    node.change("ecc", "1, Enabled, 0, 0, 0", "1, Disabled, [N/A], [N/A], [N/A]")
    node.hardware = known_hardware("p5.48xlarge")
    findings = node.findings() + node.load_findings(node.probe(), ())
    assert verdict_of(findings) == "inconclusive"
    assert "type-mismatch:unproven" in brief(findings)


def test_a_gpu_with_every_link_down_fails(node):
    rows = "".join(f"\t Link {link}: 26.562 GB/s\n" for link in range(18))
    node.change("nvlinks", rows, "NVML: Unable to retrieve information as all links are inActive\n")
    assert node.findings()[0].evidence[0].startswith("GPU 0: 0 of 18 links up")


def test_g_types_may_lack_ecc_and_retire_pages(tmp_path):
    node = Node(tmp_path, "g4dn.12xlarge")
    node.change("ecc", "0, Enabled, 0, 0, 0, No", "0, [N/A], [N/A], [N/A], [N/A], [N/A]")
    node.answer("remaps", ["Not supported"], "exit 2")
    assert node.findings() == []
    node.change("ecc", "1, Enabled, 0, 0, 0", "1, Disabled, [N/A], [N/A], [N/A]")
    node.change("ecc", "2, Enabled, 0, 0, 0, No", "2, Enabled, 0, 0, 0, Yes")
    assert brief(node.findings()) == ["gpu-ecc-off:warning", "row-remap:reboot"]


def test_a_driver_without_the_fabric_fields_relies_on_the_service(node):
    node.answer("fabric", ['Field "fabric.state" is not a valid field to query.'], "exit 2")
    assert node.findings() == []
    node.remove("bin/systemctl")
    assert brief(node.findings()) == [UNPROVEN]


def test_without_systemd_the_gpus_own_state_decides(node):
    node.remove("bin/systemctl")
    assert node.findings() == []


def test_a_fabric_manager_that_is_queued_at_boot_is_waited_for(node):
    node.write("proc/uptime", "40.5 1.0\n")
    node.answer("service", ["inactive"])
    node.answer("jobs", ["95 nvidia-fabricmanager.service start waiting"])
    node.change("nvlinks", "26.562 GB/s", "<inactive>")
    answers = '"$EFALAUNCH_NODE_ROOT/answers"'
    trained = (node.root / "answers/nvlinks").read_text().replace("<inactive>", "26.562 GB/s")
    node.write("answers/trained", trained)
    node.program(
        "bin/sleep", f"echo active >{answers}/service; cat {answers}/trained >{answers}/nvlinks"
    )
    assert node.findings() == []


@pytest.mark.parametrize("state", ["Not Started", "In Progress"])
def test_a_gpu_that_has_yet_to_register_at_boot_is_waited_for(node, state):
    node.write("proc/uptime", "40.5 1.0\n")
    node.write("answers/registered", (node.root / "answers/fabric").read_text())
    node.change("fabric", "Completed, Success", f"{state}, N/A")
    node.program("bin/sleep", 'cd "$EFALAUNCH_NODE_ROOT/answers"; cat registered >fabric')
    assert node.findings() == []


def test_a_fabric_manager_that_is_still_starting_proves_and_blames_nothing(node):
    node.write("proc/uptime", "40.5 1.0\n")
    node.answer("service", ["activating"])
    node.change("nvlinks", "26.562 GB/s", "<inactive>")
    node.write("now", "0")
    clock = '"$EFALAUNCH_NODE_ROOT/now"'
    node.program("bin/date", f"cat {clock}")
    node.program("bin/sleep", f"echo $(($(cat {clock}) + 30)) >{clock}")
    assert brief(node.findings()) == [UNPROVEN, "fabric-manager-starting:unproven"]
    assert node.probe().still_starting(node.hardware)
    assert not node.probe().still_starting(replace(node.hardware, nvswitch=False))


@pytest.mark.parametrize(("uptime", "again"), [("40.5", True), ("4000.5", False)])
def test_a_slow_program_is_worth_another_probe_only_soon_after_boot(node, uptime, again):
    node.write("proc/uptime", f"{uptime} 1.0\n")
    text = node.run(probe_script())
    assert not parse_probe(text).still_starting(node.hardware)
    late = "\n".join(line for line in text.splitlines() if not line.startswith("gpus"))
    assert parse_probe(late).still_starting(node.hardware) == again


def put_on_bus(node):
    for number in range(len(node.devices)):
        node.write(f"sys/bus/pci/devices/0000:{number:02x}:00.0/device", "0xefa1\n")
    node.write("sys/bus/pci/devices/0000:ff:00.0/device", "0xec20\n")


def test_an_efa_device_that_enumerates_late_is_waited_for(node):
    put_on_bus(node)
    late = "sys/class/infiniband/rdmap3s0/device/device"
    node.remove(late)
    node.program("bin/sleep", f'echo 0xefa1 >"$EFALAUNCH_NODE_ROOT/{late}"')
    assert node.findings() == []


def test_attached_interfaces_without_a_driver_need_a_fix(node):
    put_on_bus(node)
    node.remove("sys/class/infiniband")
    node.program("bin/sleep")
    assert brief(node.findings()) == ["efa-missing:fix"]


def test_a_device_that_libfabric_cannot_open_fails(node):
    node.change("domains", "rdmap3s0", "rdmap2s0", times=2)
    assert brief(node.findings()) == ["no-efa-provider:fix"]


def test_the_kernels_own_efa_driver_needs_dmabuf(node):
    for device in node.devices:
        node.remove(f"sys/class/infiniband/{device}/device/p2p")
    assert node.findings() == []
    node.write("proc/sys/kernel/osrelease", "5.10.184-175.amzn2.x86_64\n")
    node.remove("sys/module/gdrdrv")
    assert brief(node.findings()) == ["gdrcopy-missing:warning", "gpudirect-support:warning"]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("NVRM: Xid (PCI:0000:53:00): 54, Auxiliary power is not connected", "gpu-xid:replace"),
        ("NVRM: Xid (PCI:0000:53:00): 79, GPU has fallen off the bus.", "gpu-xid:reboot"),
        ("NVRM: Xid (PCI:0000:53:00): 119, pid=1, Timeout waiting for GSP", "gpu-xid:reboot"),
        ("NVRM: Xid (PCI:0000:53:00): 13, pid=79, Graphics Exception", "gpu-xid-minor:warning"),
        ("NVRM: Xid (PCI:0000:53:00): 790, something new", "gpu-xid-minor:warning"),
        (
            "NVRM: Xid (PCI:0000:53:00): 154, changed from 0x0 (None) to 0x1 (GPU Reset Required)",
            "gpu-xid:reboot",
        ),
        (
            "NVRM: Xid (PCI:0000:53:00): 154, changed from 0x1 (GPU Reset Required) to 0x0 (None)",
            "gpu-xid-minor:warning",
        ),
        ("NVRM: Xid (PCI:0000:53:00): 149, NETIR_LINK_EVT  Fatal   XC0 i0", "gpu-xid:reboot"),
        ("NVRM: Xid (PCI:0000:53:00): 144, pid=7, name=a, SAW_MVB Fatal XC1", "gpu-xid:reboot"),
        ("NVRM: Xid (PCI:0000:53:00): 145, RLW_REMAP Nonfatal XC0 i0", "gpu-xid-minor:warning"),
        ("NVRM: Xid (PCI:0000:53:00): 150, name=Fatal, MSE Nonfatal", "gpu-xid-minor:warning"),
        ("nvidia-nvswitch3: SXid (PCI:0000:05:00.0): 20034, Fatal, Link 30", "gpu-xid:reboot"),
        ("nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 12028, Non-fatal, x", "gpu-xid-minor:warning"),
        ("NVRM: fallen off the bus and is not responding to commands.", "gpu-xid:reboot"),
    ],
)
def test_xids_are_judged_by_class(node, line, expected):
    node.answer("kernel", ["[1.0] r8169 eth0: Xid 541", f"[9.0] {line}"])
    [finding] = node.findings()
    assert (brief([finding]), finding.evidence) == ([expected], (f"[9.0] {line}",))


def test_a_flood_of_harmless_xids_does_not_hide_a_fatal_one(node):
    harmless = ["NVRM: Xid (PCI:0000:53:00): 13, Graphics Exception"] * 3000
    node.answer("kernel", [*harmless, "NVRM: Xid (PCI:0000:53:00): 48, DBE", *harmless])
    counts = {finding.id: finding.count for finding in node.findings()}
    assert counts == {"gpu-xid": 1, "gpu-xid-minor": 6000}


def test_a_kernel_log_that_the_user_cannot_read_is_unproven(node):
    node.program("bin/sudo", "echo 'sudo: a password is required' >&2; exit 1")
    node.program("bin/journalctl")
    assert brief(node.findings()) == [UNPROVEN]
    node.program("bin/journalctl", "say kernel")
    assert node.findings() == []


def test_programs_on_the_gpus_are_listed_once(node):
    node.answer("processes", ["41, python, 900", "41, python, 900", "7, /opt/a,b, [N/A]"])
    assert node.probe().busy == ("python (pid 41)", "/opt/a,b (pid 7)")
    assert brief(node.findings()) == ["gpu-in-use:warning"]
    node.answer("processes", ["Segmentation fault"], "exit 139")
    assert node.probe().busy is None
    assert brief(node.findings()) == ["check-unknown:warning"]


def test_timedatectl_stands_in_for_chrony(node):
    node.remove("bin/chronyc")
    assert brief(node.findings()) == ["check-unknown:warning"]
    node.program("bin/timedatectl", "echo 'System clock synchronized: no'")
    assert brief(node.findings()) == ["clock:warning"]


def test_huge_pages_may_be_declined(node):
    node.change("proc/meminfo", "5128", "0")
    node.env["FI_EFA_USE_HUGE_PAGE"] = "0"
    assert "huge-pages:warning" not in brief(node.findings())


def cluster(healthy, odd, others, hardware):
    facts = dict.fromkeys((f"good-{i}" for i in range(others)), healthy.probe())
    return documented(judge_nodes(facts | {"odd": odd.probe()}, hardware))


@pytest.mark.parametrize(
    ("answer", "old", "new", "expected"),
    [
        ("gpus", "570.172.08", "570.86.15", "version-drift:replace"),
        ("libfabric", "libfabric: 2.1", "libfabric: 2.0", "version-drift:replace"),
        ("opt/amazon/ofi-nccl/lib/libnccl-net.so", "1.16.2", "1.14.0", "version-drift:replace"),
        ("opt/amazon/ofi-nccl/lib/libnccl-net.so", "1.16.2", "GitHub-dev", "version-drift:replace"),
        ("proc/sys/kernel/osrelease", "1035", "1036", "version-drift:warning"),
        ("gpus", "96.00.BC", "96.00.74", "version-drift:warning"),
    ],
)
def test_drift_names_the_odd_one_out(healthy, node, answer, old, new, expected):
    node.change(answer, old, new)
    findings = cluster(healthy, node, 2, node.hardware)
    assert brief(findings) == [expected]
    assert findings[0].nodes == ("odd",)


def test_drift_without_a_majority_fails_and_blames_nobody(healthy, node):
    node.add_library("usr/local/cuda-12.8/lib", "libnccl.so.2", "26.2")
    findings = cluster(healthy, node, 1, node.hardware)
    assert brief(findings) == ["version-drift:error"] * 2
    assert findings[0].evidence == ("2.27.7: 1 of 2 nodes", "2.26.2: 1 of 2 nodes")


def test_an_interface_name_that_differs_is_a_warning(healthy, node):
    node.change("route", "enp71s0", "eth0")
    node.change("addr", "enp71s0", "eth0")
    [finding] = cluster(healthy, node, 2, node.hardware)
    assert (finding.id, finding.nodes) == ("interface-names", ("odd",))


def test_an_unknown_type_is_compared_with_its_peers(healthy, node):
    drop_last_gpu(node)
    node.remove("sys/class/infiniband/rdmap3s0")
    node.change("nvlinks", "26.562 GB/s", "<inactive>")
    node.answer("service", ["failed"])
    findings = cluster(healthy, node, 1, None)
    assert brief(f for f in findings if f.nodes == ("good-0",)) == ["type-unknown:warning"]
    assert brief(f for f in findings if f.nodes == ("odd",)) == [
        "efa-missing:replace",
        "fabric-manager:fix",
        "gpu-missing:replace",
        "nvlink-error:replace",
        "type-unknown:warning",
    ]


@pytest.mark.parametrize("lacking", ["bin/nvidia-smi", "sys/class/infiniband"])
def test_hosts_of_unknown_type_without_gpus_or_efa_never_pass(node, lacking):
    node.remove(lacking)
    facts = node.probe()
    assert verdict_of(judge_nodes({"a": facts, "b": facts}, None)) != "pass"


def test_a_type_without_nvidia_gpus_says_what_was_not_tested(node):
    node.remove("bin/nvidia-smi")
    node.remove("opt/amazon/ofi-nccl")
    node.write("sys/devices/virtual/dmi/id/product_name", "trn1.32xlarge\n")
    node.hardware = Hardware("trn1.32xlarge", 0, 8, 800)
    assert brief(node.findings()) == ["no-nvidia-gpu:unproven"]
