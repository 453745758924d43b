"""The node scripts under each real shell, awk and coreutils."""

import gzip
import secrets
import subprocess

import pytest

from efalaunch.checks.catalog.efa import DEVICES
from efalaunch.checks.load import after_script, watch_script
from efalaunch.checks.readings import Answers, Reading, script_for
from efalaunch.jobs import scripts
from efalaunch.jobs.job import Command
from efalaunch.ssh.lasting import request
from efalaunch.ssh.script import whole
from tests.checks.node import Node, brief
from tests.real.hosts import wait_for
from tests.real.userlands import USERLANDS, equip
from tests.sim.nodes import is_running

XID = "NVRM: Xid (PCI:0000:53:00): "


@pytest.fixture(params=USERLANDS)
def node(request, tmp_path):
    made = Node(tmp_path / "a node")
    equip(made, request.param)
    return made


def test_a_healthy_p5_has_no_finding_and_its_counters_keep_every_digit(node):
    node.count("rdmap0s0", rx_drops=2**64 - 1)
    node.write("sys/class/infiniband/rdmap1s0/device/p2p", "NVIDIA peermem\n")
    assert node.findings() == []
    facts = node.probe()
    assert len(facts.efa_devices) == 32
    assert 2**64 - 1 in facts.answers[DEVICES].by_name["rdmap0s0"].counters
    assert (facts.versions["plugin"], facts.versions["nccl"]) == ("1.16.2", "2.27.7")
    node.carry_traffic()
    assert node.load_findings(facts) == []


def test_each_fault_that_awk_reads_is_found(node):
    node.answer("kernel", [*[f"{XID}13, Graphics \xe9xception"] * 3, f"{XID}79, GPU has fallen"])
    node.remove("sys/class/infiniband/rdmap7s0")
    node.write("sys/class/infiniband/rdmap8s0/device/p2p", "\n")
    node.env |= {"NCCL_P2P_DISABLE": "1", "NOTES": "a secret\nNCCL_NET=Socket"}
    findings = node.findings()
    assert brief(findings) == [
        "efa-missing:replace",
        "gpu-xid-minor:warning",
        "gpu-xid:reboot",
        "gpudirect-support:warning",
        "setting-harmful:warning",
    ]
    assert next(f.count for f in findings if f.id == "gpu-xid-minor") == 3


def test_a_gpu_that_is_throttled_under_load_is_found(node):
    facts = node.probe()
    node.carry_traffic()
    throttled = node.busy_row.replace(f"0x{4:016x}", f"0x{0x48:016x}")
    node.samples = node.samples.replace(f"3, {node.busy_row}", f"3, {throttled}")
    assert [finding.id for finding in node.load_findings(facts)] == ["throttle"]


def test_the_sampler_is_ended_with_its_nvidia_smi(node):
    node.answer("samples", node.samples, 'echo $$ >"$EFALAUNCH_NODE_ROOT/pid"; exec sleep 60')
    pid = node.write("pid")
    node.run(watch_script(str(node.workdir), 60))
    wait_for(pid.read_text, "the sampler")
    node.run(after_script(str(node.workdir)))
    wait_for(lambda: not is_running(pid.read_text()), "the sampler's end", 10)


def test_a_reading_that_hangs_is_ended_with_its_children(node):
    hung = Reading("hung", "it", 'trap "" TERM; sleep 60 & echo $! >"$R/pid"; wait', str, 3)
    fine = Reading("fine", "it", "echo yes", lambda output: list(output.lines), 3)
    answers = Answers(node.run(script_for("test", [hung, fine])), [hung, fine])
    assert (answers.complete, answers.late, answers[fine]) == (True, True, ["yes"])
    wait_for(lambda: not is_running((node.root / "pid").read_text()), "the child's end", 10)


def run(node, script):
    done = subprocess.run(
        [node.root / "bin/sh"], input=script.encode(), env=node.env, capture_output=True, timeout=90
    )
    assert (done.returncode, done.stderr) == (0, b"")
    return done.stdout


@pytest.mark.parametrize("added_later", ["", "ssh-ed25519 BBBB later\n"])
def test_a_run_starts_jobs_ends_them_and_leaves_nothing(node, added_later):
    name = secrets.token_hex(6)
    node.remove("proc")
    node.link("proc", "/proc")
    keys = node.write("home/.ssh/authorized_keys", "ssh-ed25519 AAAA own\n")
    work = node.root / f"tmp/efalaunch-{name}"
    run(node, scripts.stage_script(name, {"environment": "export WORD=hi\n"}, "ssh-ed25519 CCCC"))
    assert "CCCC" in keys.read_text()
    keys.write_text(keys.read_text() + added_later)

    def job(id, line, timeout):
        script = scripts.wait_script(name, id, Command(("sh", "-c", line), {}), timeout, 60)
        head, _, output = run(node, script).decode().partition("\n")
        return int(head.split()[0]), output

    try:
        assert job("fails", "echo $WORD; exit 3", 60) == (3, "hi\n")
        code, stray = job("hangs", "setsid sleep 300 & echo $!; sleep 300", 1)
        assert (code, is_running(stray)) == (124, True)
        run(node, scripts.kill_script(name, "hangs"))
        assert not is_running(stray)

        channel = "Channel 00/0 : 0[0] -> 8[0] [send] via NET/Libfabric/0/GDRDMA\n"
        (work / "logs/one.host.1").write_text(channel * 2500 + "WARN caf\xe9\n")
        text = gzip.decompress(run(node, scripts.gather_script(name, ["one"], "=="))).decode()
        assert text.startswith("== one\n" + channel * 2000 + "efalaunch:")
        assert text.endswith("left out\nWARN caf\xe9\n== end\n")
    finally:
        run(node, scripts.clear_script(name))
    assert not work.exists()
    assert keys.read_text() == "ssh-ed25519 AAAA own\n" + added_later


def test_one_sh_answers_request_after_request(node):
    first = request(whole("printf 'it'\\''s'; printf 'oh\\n\\n' >&2; exit 3"), "@m@", 100)
    second = request(whole("cat; echo caf\xe9"), "@m@", 100)
    assert node.run(first + second) == "it's@m@oh\n\n@m@3\n@m@.@m@caf\xe9\n@m@@m@0\n@m@.@m@"
