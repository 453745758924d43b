"""Output of real nodes, put through the real probe."""

import pytest

from efalaunch.checks.catalog.efa import DOMAINS
from efalaunch.checks.catalog.memory import REMAPS
from efalaunch.checks.catalog.nvlink import LINKS
from tests.checks.node import brief


@pytest.mark.parametrize(
    ("name", "expected", "label"),
    [
        ("dmesg-fallen-off-bus-no-xid", "gpu-xid:reboot", "GPU off the bus"),
        ("dmesg-xid-79-pcie-aer", "gpu-xid:reboot", "Xid 79"),
        ("dmesg-xid-63-row-remap", "gpu-xid-minor:warning", "Xid 63"),
        ("dmesg-xid-45-after-nvlink", "gpu-xid-minor:warning", "Xid 45"),
    ],
)
def test_kernel_logs(node, sample, name, expected, label):
    node.answer("kernel", sample(name))
    findings = node.findings()
    assert brief(findings) == [expected]
    assert findings[0].summary == f"The kernel logged {label} since boot."


@pytest.mark.parametrize(
    ("name", "devices"),
    [
        ("efa-direct", 1),
        ("mpirun-tagged", 1),
        ("old-fabric-name", 1),
        ("p4d-one-nic", 1),
        ("no-device", 0),
    ],
)
def test_fi_info(node, sample, name, devices):
    node.answer("domains", sample(f"fi-info-{name}"), f"exit {0 if devices else 61}")
    assert node.probe().answers[DOMAINS].usable == devices


@pytest.mark.parametrize(
    ("name", "links"), [("a100", {0: (12, 25), 1: (12, 25)}), ("inactive", {3: (4, 25.781)})]
)
def test_nvlink_status(node, sample, name, links):
    node.answer("nvlinks", sample(f"nvidia-smi-nvlink-{name}"))
    assert node.probe().answers[LINKS] == links


def test_remapped_rows(node, sample):
    rows = [row.split(",") for row in sample("nvidia-smi-remapped-rows-csv").splitlines()[1:]]
    node.answer("remaps", (",".join(row[1:4]) for row in rows))
    assert node.probe().answers[REMAPS]["00000000:A5:00.0"] == (False, False)


@pytest.mark.parametrize(("name", "version"), [("deb", "1.5.1"), ("rpm", "1.22.0")])
def test_the_efa_installers_record(node, sample, name, version):
    node.write("opt/amazon/efa_installed_packages", sample(f"efa-installed-packages-{name}"))
    assert node.probe().versions["efa_installer"] == version
