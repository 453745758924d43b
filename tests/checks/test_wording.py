"""The host's, the disks' and EFA's checks on unknown wording, and the lines that they quote."""

from dataclasses import replace

import pytest

from efalaunch.checks.catalog import clock, disks, efa, host, network, settings
from efalaunch.checks.check import Subject, run_checks
from efalaunch.checks.probe import READINGS, parse_probe, probe_script
from efalaunch.checks.readings import Answers
from efalaunch.model.findings import verdict_of
from efalaunch.model.hardware import known_hardware
from tests.checks.node import brief

CHECKS = (
    *(host.TYPE, host.MEMLOCK, efa.COUNT, efa.PROVIDER, efa.GPUDIRECT),
    *(disks.NVME, disks.TMP, clock.CLOCK, settings.HARMFUL, network.INTERFACE),
)
UNPROVEN, UNKNOWN = "check-unknown:unproven", "check-unknown:warning"


@pytest.fixture(scope="module")
def said(healthy):
    """Each reading's lines on a healthy node."""
    rows = [row.partition(": ") for row in healthy.run(probe_script()).splitlines()]
    return {r.name: [line for name, _, line in rows if name == r.name] for r in READINGS}


def answers_of(said, statuses=None):
    rows = ["efalaunch-readings 1", "efalaunch-readings end"]
    for name, lines in said.items():
        rows += [f"{name}: {line}" for line in lines]
        rows += [f"{name}= {(statuses or {}).get(name, 0)} {len(lines)}"]
    return Answers("\n".join(rows), READINGS)


def judge(said, hardware, statuses=None):
    answers = answers_of(said, statuses)
    subject = Subject(answers, parse_probe("").toolchain, {}, hardware, answers)
    return run_checks(CHECKS, {"a": subject})


def changed(said, reading, old, new):
    assert any(old in line for line in said[reading])
    return said | {reading: [line.replace(old, new) for line in said[reading]]}


@pytest.mark.parametrize(
    ("reading", "old", "new", "expected"),
    [
        ("drives", "EC2 NVMe Instance Storage", "Nitro SSD", UNPROVEN),
        ("drives", "nvme3n1", "read error", UNPROVEN),
        ("space", "80000000", "76G", UNPROVEN),
        ("fi-info", "rdmap3s0-rdm", "rdmap3s0-direct", UNPROVEN),
        ("fi-info", "-rdm", "-direct", UNPROVEN),
        ("efa", "device rdmap3s0", "awk: rdmap3s0", UNPROVEN),
        ("efa", "NVIDIA", "DMABUF", UNKNOWN),
        ("clock", "Normal", "Smearing", UNKNOWN),
        ("host", "unlimited", "endless", UNKNOWN),
        ("network", "inet", "ipv4", UNKNOWN),
    ],
)
def test_unknown_wording_is_quoted_and_is_no_fault(healthy, said, reading, old, new, expected):
    findings = judge(changed(said, reading, old, new), healthy.hardware)
    assert expected in brief(findings)
    assert all(f.id == "check-unknown" and new in f.summary for f in findings)


def test_no_unknown_line_among_the_known_ones_makes_a_fault(healthy, said):
    assert judge(said, healthy.hardware) == []
    for reading in {reading.name for check in CHECKS for reading in check.readings}:
        lines = said[reading]
        for place in range(len(lines) + 1):
            longer = [*lines[:place], "Warning: a new notice", *lines[place:]]
            assert verdict_of(judge(said | {reading: longer}, healthy.hardware)) != "fail"
        for only in ([], ["Warning: a new notice"]):
            for status in (0, 1, 61):
                found = judge(said | {reading: only}, healthy.hardware, {reading: status})
                assert verdict_of(found) != "fail", (reading, only, status)


@pytest.mark.parametrize(
    ("reading", "old", "new", "id", "line"),
    [
        ("fi-info", "rdmap3s0", "rdmap2s0", "no-efa-provider", "fi_info does not list rdmap3s0"),
        ("efa", "NVIDIA/-", "/-", "gpudirect-support", "rdmap0s0: p2p is empty"),
        ("efa", "NVIDIA/-", "-/0", "gpudirect-support", "rdmap0s0: gdr is 0"),
        (
            "host",
            "unlimited",
            "65536",
            "memlock",
            "Max locked memory         65536   65536   bytes",
        ),
        ("space", "80000000", "9", "disk-full", "/dev/root 90000000 5 9 11% /"),
        ("clock", "Normal", "Not synchronised", "clock", "Leap status     : Not synchronised"),
    ],
)
def test_a_finding_carries_its_line(healthy, said, reading, old, new, id, line):
    [finding] = judge(changed(said, reading, old, new), healthy.hardware)
    assert (finding.id, line in finding.evidence) == (id, True)


@pytest.mark.parametrize("line", ["fi_getinfo: -61", "fi_getinfo: -61 (No data available)"])
def test_fi_infos_refusal_is_the_evidence(healthy, said, line):
    [finding] = judge(said | {"fi-info": [line]}, healthy.hardware, {"fi-info": 61})
    assert (finding.id, finding.evidence) == ("no-efa-provider", (line,))


def test_a_missing_drive_is_a_fault_beside_a_small_unknown_one(healthy, said):
    drives = [*said["drives"][:-1], "nvme9n1 2048 Some Other Disk"]
    assert brief(judge(said | {"drives": drives}, healthy.hardware)) == ["nvme-missing:replace"]


def test_a_file_system_without_a_limit_is_not_full(healthy, said):
    assert (
        judge(changed(said, "space", "90000000 5 80000000 11%", "0 0 0 -"), healthy.hardware) == []
    )


@pytest.mark.parametrize("given", ["p6-b200.48xlarge", "p4d.24xlarge", "p5e.48xlarge"])
def test_a_host_of_another_type_is_unproven_and_not_blamed(said, given):
    [finding] = judge(said, replace(known_hardware(given), nvme_gb=99_000))
    assert brief([finding]) == ["type-mismatch:unproven"]
    assert not finding.blames
    assert "--type p5.48xlarge" in finding.remedy


@pytest.mark.parametrize(
    ("route", "primary"),
    [
        ("default metric 900 \\\tnexthop via 10.0.0.1 dev enp72s0 weight 1", "enp71s0"),
        ("default metric 9 \\\tnexthop via 10.0.0.1 dev enp72s0 weight 1", "enp72s0"),
        ("default via 10.0.0.1 dev enp72s0 metric 9 linkdown ", "enp71s0"),
    ],
)
def test_the_primary_interface_has_the_best_route_that_is_up(said, route, primary):
    answers = answers_of(said | {"network": [*said["network"], route]})
    assert answers[network.NETWORK].interface == primary


def test_an_efa_device_with_a_new_pci_id_is_known_by_its_driver(node):
    node.write("sys/class/infiniband/rdmap3s0/device/device", "0xf000\n")
    node.write("sys/class/infiniband/rdmap3s0/device/uevent", "DRIVER=efa\nPCI_CLASS=20000\n")
    assert node.findings() == []
