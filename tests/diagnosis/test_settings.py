import pytest

from efalaunch.diagnosis.settings import RULES
from efalaunch.errors import UsageError
from tests.diagnosis.logs import host, ids, info, only


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.example)
def test_every_rule(diagnose, rule):
    (finding,) = diagnose(env=rule.example).findings
    assert finding.summary == f"{rule.example} {rule.reason}."
    assert (finding.severity == "error") == (rule.verdict == "blocks")


@pytest.mark.parametrize(
    "text",
    [
        "HOME=/root\nRDMAV_FORK_SAFE=1\n",
        "# tuning\r\nRDMAV_FORK_SAFE = 1\r\n",
        "#!/bin/sh\nexport A=b RDMAV_FORK_SAFE='1'  # old\n",
        'declare -x A="b"\ndeclare -x RDMAV_FORK_SAFE="1"\n',
        '{\n"RDMAV_FORK_SAFE": 1}',
        '[{"Config": {"Env": [\n"RDMAV_FORK_SAFE=1"]}}]',
        '{"env": [\n{"name": "RDMAV_FORK_SAFE", "value": "1"}]}',
        'FROM x\nENV A="b c" \\\n  # why\n  RDMAV_FORK_SAFE="1"\n# ENV NCCL_P2P_DISABLE=1\n',
        "FROM x\nENV RDMAV_FORK_SAFE 1\n",
        "RDMAV_FORK_SAFE=0\nRDMAV_FORK_SAFE=1\n",
        "A=b\nRDMAV_FORK_SAFE=1\n".encode("utf-16"),
    ],
)
def test_every_kind_of_file(diagnose, text):
    (finding,) = diagnose(env=text).findings
    assert finding.evidence == ("settings:2: RDMAV_FORK_SAFE=1",)


@pytest.mark.parametrize(
    "text", ['{"NCCL_DEBUG": ', "just some words\n", b"\x7fELF\0\1\0\0\0x\2\3"]
)
def test_a_file_that_is_not_settings_is_refused(diagnose, text):
    with pytest.raises(UsageError, match="settings file"):
        diagnose(env=text)


@pytest.mark.parametrize(
    ("name", "meant"),
    [
        ("NCCL_SOCKER_IFNAME", "NCCL_SOCKET_IFNAME"),
        ("NCCL_MIN_CHANNELS", "NCCL_MIN_NCHANNELS"),
        ("NCLL_DEBUG", "NCCL_DEBUG"),
        ("nccl_debug", "NCCL_DEBUG"),
        ("FI_EFA_USE_HUGE_PAGES", "FI_EFA_USE_HUGE_PAGE"),
    ],
)
def test_a_misspelt_name(diagnose, name, meant):
    assert only(diagnose(env=f"{name}=1"), "setting-misspelt").remedy == f"Write {meant}."


def test_sound_and_unrelated_settings_pass(diagnose):
    env = "NCCL_DEBUG=INFO\nNCCL_SOCKET_IFNAME=^docker,lo,veth\nNCCL_VERSION=2.27\nRCCL_DEBUG=1\n"
    result = diagnose(env=env + "NCCL_SOMETHING_NEWER=1\nNCCL_PROTO=^LL128\nFI_PROVIDER=$P\n")
    assert (result.findings, result.exit_code) == ([], 0)


def test_spaces_round_a_value_do_not_hide_it(diagnose):
    assert ids(diagnose(env='{"NCCL_NET": " Socket "}')) == ["setting-harmful"]


def test_no_other_variable_is_quoted(diagnose):
    result = diagnose(env="ENV TOKEN=hunter2 NCCL_P2P_DISABLE=1")
    assert ids(result) == ["setting-harmful"]
    assert "hunter2" not in str(result.to_json())


def test_a_setting_in_the_log_comes_before_the_fallback_that_it_causes(diagnose):
    log = info("Using network Socket") + info("NCCL_NET set by environment to Socket")
    assert ids(diagnose(log), "error") == ["setting-harmful", "socket-fallback"]


def test_what_the_plugin_sets_is_not_held_against_the_user(diagnose):
    lines = (
        "NET/OFI Adding NCCL_PROTO=simple to environment",
        "NCCL_PROTO set by environment to simple",
        "NCCL_BUFFSIZE set by environment to 8388608.",
        "NCCL_TOPO_FILE set by environment to /proc/self/fd/150",
        "NCCL_SOCKET_IFNAME set by environment to eth0",
    )
    assert ids(diagnose("".join(map(info, lines)) + host())) == []


def test_an_old_plugin_needs_what_a_new_one_does_not(diagnose):
    env = "FI_PROVIDER=efa\nFI_EFA_USE_DEVICE_RDMA=1\nNCCL_PROTO=simple\n"
    assert ids(diagnose(host(plugin="1.4.0"), env=env)) == []
    assert ids(diagnose(host(), env=env)) == ["setting-obsolete"] * 3


def test_a_printed_environment_counts_but_advice_does_not(diagnose):
    log = "+ export RDMAV_FORK_SAFE=1\nIf it hangs, try NCCL_P2P_DISABLE=1\n"
    log += "# export NCCL_ALGO=Ring\n" + host()
    assert "RDMAV_FORK_SAFE" in only(diagnose(log), "setting-harmful").summary


def test_json_members_copied_without_their_braces(diagnose):
    (finding,) = diagnose(
        env='"NCCL_DEBUG": "INFO",\n"TORCH_DISTRIBUTED_DEBUG": "DETAIL"\n'
    ).findings
    assert finding.evidence == ("settings:2: TORCH_DISTRIBUTED_DEBUG=DETAIL",)
