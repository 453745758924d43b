import pytest

from efalaunch.checks.probe import probe_script
from tests.checks.node import brief


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("NCCL_DEBUG=INFO\nNCCL_SOCKET_IFNAME=^docker0\nFI_PROVIDER=efa\n", []),
        ("# NCCL_NET=Socket\nNCCL_SOCKET_IFNAME=en,eth", []),
        ("NCCL_NET=Socket\r\n", ["setting-harmful:fix"]),
        ("NCCL_P2P_DISABLE=1\n", ["setting-harmful:warning"]),
        ("NCCL_SOCKER_IFNAME=eth0\n", ["setting-misspelt:warning"]),
        ("NCCL_SOCKET_IFNAME=eth0\n", ["setting-harmful:warning"]),
        ("NCCL_SOCKET_IFNAME==en\n", ["setting-harmful:warning"]),
        ("NCCL_SOCKET_IFNAME=^en\n", ["setting-harmful:warning"]),
    ],
)
def test_the_systems_file(node, text, expected):
    node.write("etc/nccl.conf", text)
    findings = node.findings()
    assert brief(findings) == expected
    assert all("/etc/nccl.conf: " in finding.evidence[0] for finding in findings)


def test_the_environment_overrides_the_users_file_which_overrides_the_systems(node):
    node.write("etc/nccl.conf", "NCCL_P2P_DISABLE=1\n")
    node.write("home/.nccl.conf", "NCCL_P2P_DISABLE=0\n")
    assert node.findings() == []
    node.env["NCCL_P2P_DISABLE"] = "1"
    assert node.findings()[0].evidence == ("environment: NCCL_P2P_DISABLE=1",)


def test_the_rest_of_the_environment_stays_on_the_node(node):
    node.env |= {"HF_TOKEN": "hunter2", "NCCL_DEBUG": "WARN"}
    text = node.run(probe_script())
    assert "NCCL_DEBUG=WARN" in text
    assert "hunter2" not in text


def test_a_line_inside_another_variable_is_no_setting(node):
    node.env["SCRIPT"] = "set -e\nNCCL_NET=Socket"
    assert "NCCL_NET" not in node.run(probe_script())
