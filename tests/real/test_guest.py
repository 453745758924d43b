"""Our user data and node scripts in a real Linux guest. The tests share it, and run in order."""

import json
import re
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from efalaunch.acceptance.vitals import judge_vitals, vitals_script
from efalaunch.checks.catalog import clock, disks, host, network, nvlink, xid
from efalaunch.checks.judge import judge_nodes
from efalaunch.checks.load import after_script, judge_load, watch_script
from efalaunch.checks.probe import READINGS, parse_probe
from efalaunch.checks.readings import Answers, script_for
from efalaunch.cluster.connect.console import read_boot
from efalaunch.cluster.connect.hostkeys import NodeTrust
from efalaunch.cluster.connect.keys import generate_key_pair
from efalaunch.cluster.connect.trust import share_node_key
from efalaunch.cluster.plan import deadline_scripts
from efalaunch.cluster.plan.userdata import assemble, authorize_part, read_user_data, text_part
from efalaunch.jobs import scripts
from efalaunch.jobs.job import Command
from efalaunch.model.cluster import Cluster, Node
from efalaunch.model.hardware import KNOWN_HARDWARE
from efalaunch.ssh.carriers import Tunnel
from efalaunch.ssh.failure import Patience
from efalaunch.ssh.fleet import Fleet
from efalaunch.ssh.identity import Identities, Keyring
from efalaunch.ssh.link import Endpoint
from efalaunch.ssh.scope import Scope
from efalaunch.ssh.stream import Stream
from tests.cluster.test_userdata import CASES, OURS, sent
from tests.real.guest import ADDRESS, INSTANCE_ID, INSTANCE_TYPE, PATIENCE, USER, Guest, run_python
from tests.real.hosts import wait_for
from tests.sim.test_node_systemd import SYSTEMCTL

NODE = Node("node-0", ADDRESS, INSTANCE_ID)
P5 = KNOWN_HARDWARE[INSTANCE_TYPE]
LAUNCHED = datetime.now(UTC).replace(microsecond=0)
DEADLINE = LAUNCHED + timedelta(days=1)
CLUSTER = Cluster("c", "c", *"......", "private", ".", ".", LAUNCHED, (NODE,), 1, deadline=DEADLINE)
PAIR, OTHER_PAIR = generate_key_pair(), generate_key_pair()
SECRET = "pässword".encode() + b" it\x92s"
TIMER = "efalaunch-deadline.timer"


def arming(moment):
    return text_part("00-efalaunch-deadline", deadline_scripts.deadline_boot_script(moment))


class Session:
    """The product's own SSH client, which trusts only what the console shows."""

    def __init__(self, guest, key):
        self.guest, self._key = guest, key
        self.shell = None

    def connect(self):
        trust = NodeTrust("c", NODE, lambda _: self.guest.console, booting=lambda: True)
        identities = Identities(Keyring(), [self._key], only=True)
        way = Tunnel(lambda _: Stream(self.guest.dial()))
        patience = Patience(PATIENCE, PATIENCE)
        endpoint = Endpoint(ADDRESS, 22, USER, identities, trust, way, lambda: patience)
        self.shell = Fleet({NODE.name: endpoint}, Scope())

    def run(self, script):
        return self.shell.run(NODE.name, script, timeout=PATIENCE)

    def sh(self, script):
        outcome = self.run(script)
        assert outcome.ok, outcome
        return outcome.stdout.strip()

    def read(self, reading, before=""):
        """One of the probe's readings, with all the time that emulation may need."""
        patient = replace(reading, seconds=PATIENCE, after=None)
        return Answers(self.sh(script_for("read", [patient], setup=before)), [patient])[patient]

    def now(self):
        return datetime.fromtimestamp(int(self.sh("date +%s")), UTC)

    def reboot(self):
        boots = self.guest.console.count(" finished at ")
        self.run("sudo systemctl reboot")
        self.shell.close()
        self.guest.wait_for_boots(boots + 1)
        self.connect()


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guest")
    (folder / "key").write_bytes(PAIR.private)
    (folder / "theirs").write_bytes(b"#!/bin/sh\r\nprintf %s '" + SECRET + b"' >/secret\r\n")
    early = f"#cloud-config\nbootcmd: ['systemctl is-active {TIMER} ssh >/early || :']\n"
    user_data = assemble(
        [arming(DEADLINE), authorize_part(USER, [OTHER_PAIR.public])],
        [*read_user_data(folder / "theirs"), text_part("60-early", early)],
    )
    with Guest(folder, user_data, PAIR.public) as guest:
        guest.wait_for_boots(1)
        session = Session(guest, folder / "key")
        session.connect()
        yield session
        session.shell.close()


def test_host_keys_reach_the_console(node):
    boot = read_boot(node.guest.console)
    assert boot.finished
    assert not boot.failure
    real = node.sh("cut -d' ' -f2 /etc/ssh/ssh_host_*.pub").split()
    assert len(real) == 2
    assert sorted(pin.key for pin in boot.pins) == sorted(real)


def test_all_the_user_data_ran(node):
    assert json.loads(node.sh("cat /var/lib/cloud/data/result.json"))["v1"]["errors"] == []
    assert bytes.fromhex(node.sh("od -An -v -tx1 /secret")) == SECRET
    assert OTHER_PAIR.public in node.sh("cat .ssh/authorized_keys")


def test_the_deadline_is_armed_before_sshd_and_the_users_first_command(node):
    assert node.sh("cat /early").split() == ["active", "inactive"]
    assert node.sh(deadline_scripts.READ_SCRIPT) == f"{DEADLINE.timestamp():.0f}"


def test_the_probe_reads_a_real_machine(node):
    # Its own deadlines are for real hardware.
    patient = [replace(reading, seconds=PATIENCE, after=None) for reading in READINGS]
    facts = parse_probe(node.sh(script_for("probe", patient)))
    assert facts.complete
    assert (facts.instance_type, facts.instance_id) == (INSTANCE_TYPE, INSTANCE_ID)
    machine = facts.answers[host.HOST]
    assert [machine.user, machine.hostname, machine.kernel] == node.sh("id -un; uname -nr").split()
    assert machine.memlock == int(node.sh("ulimit -l")) * 1024
    assert machine.huge_pages == 0
    assert facts.toolchain.address == ADDRESS
    assert facts.answers[xid.KERNEL_LOG] == ()
    assert facts.answers[disks.DRIVES] == (("nvme0n1", 2, "QEMU NVMe Ctrl"),)
    assert not facts.gpus
    assert not facts.efa_devices
    found = {finding.id for finding in judge_nodes({NODE.name: facts}, P5)}
    assert found >= {"efa-missing", "clock"}
    assert not found & {"xid", "disk-full"}


def test_free_space(node):
    node.sh("sudo mount -o remount,size=100m /dev/shm; head -c 40M /dev/zero >/dev/shm/full")
    node.sh("sudo mount -t tmpfs -o size=8m small /tmp")
    text = node.sh(script_for("probe", [replace(disks.SPACE, seconds=PATIENCE)]))
    node.sh("sudo umount /tmp")
    found = {f.id: f.evidence for f in judge_nodes({NODE.name: parse_probe(text)}, P5)}
    assert found["shm-too-small"][0] == "60 MiB free"
    assert found["disk-full"][0] == "8 MiB free"


def test_the_primary_interface_is_the_one_with_the_lowest_metric(node):
    primary = node.sh("ls /sys/class/net | grep -vx lo")
    node.sh(f"""sudo sh -ec '
        ip link add name aaa0 type veth peer name docker0
        ip addr add 198.18.0.1/24 dev aaa0 metric 200; ip addr add 198.18.1.1/24 dev docker0
        ip link set aaa0 up; ip link set docker0 up
        ip route add default via 198.18.0.2 dev aaa0 metric 200
        ip addr add 192.0.2.16/24 dev {primary}'""")
    found = node.read(network.NETWORK)
    assert (found.interface, found.address) == (primary, ADDRESS)
    assert set(found.names) == {"lo", primary, "aaa0", "docker0"}


def test_the_clock(node):
    assert not node.read(clock.TRACKING).synchronised
    node.sh("sudo chronyc local stratum 8")
    state = node.read(clock.TRACKING)
    assert state.synchronised
    assert state.offset_ms < clock.MAX_OFFSET_MS
    node.sh("sudo systemctl stop chrony")
    assert node.read(clock.TRACKING).offset_ms is None


def test_systemctl_answers_as_the_simulators_does(node):
    script = "".join(f'systemctl {command} 2>&1; echo "=$?"; ' for command, _, _ in SYSTEMCTL)
    answers = re.findall(r"(.*?)\n?=(\d+)\n?", node.sh(f"sudo sh -c '{script}'"), re.DOTALL)
    assert answers == [(words, str(code)) for _, words, code in SYSTEMCTL]


def test_the_fabric_managers_service(node):
    def start(command, *flags):
        unit = "--unit nvidia-fabricmanager -p DefaultDependencies=no"
        node.run(f"sudo systemd-run {unit} {' '.join(flags)} {command}")

    assert node.read(nvlink.FABRIC).service == "inactive"
    start("sleep 9999")
    assert node.read(nvlink.FABRIC).service == "active"
    node.sh("sudo systemctl stop nvidia-fabricmanager")
    start("false", "--wait")
    assert node.read(nvlink.FABRIC).service == "failed"


def test_xids_by_each_way_to_the_kernels_log(node):
    before = parse_probe(node.sh(script_for("probe", [replace(xid.KERNEL_LOG, seconds=PATIENCE)])))
    lost = "NVRM: Xid (PCI:0000:53:00): 79, pid=1234, name=python, GPU has fallen off the bus."
    mild = "NVRM: Xid (PCI:0000:64:00): 13, pid=99, name=a.out, Graphics Exception"
    node.sh(
        f"""sudo sh -c 'for x in "{lost}" "{mild}" "{mild}"; do echo "<4>$x" >/dev/kmsg; done'"""
    )
    wait_for(lambda: node.run("journalctl -k | grep -c Xid").stdout == "3\n", "journald", PATIENCE)
    assert not node.run("dmesg").ok
    no_sudo = 'mkdir -p no; ln -sf /bin/false no/sudo; PATH="$PWD/no:$PATH"'
    for setup in ("", no_sudo):
        events = node.read(xid.KERNEL_LOG, setup)
        assert [(e.label, e.times, bool(e.action)) for e in events] == [
            ("Xid 13", 2, False),
            ("Xid 79", 1, True),
        ]
        assert events[1].last_line.endswith(lost)

    node.sh("mkdir /tmp/work")
    node.run(watch_script("/tmp/work", 60))
    after = {NODE.name: node.sh(after_script("/tmp/work"))}
    found = judge_load({NODE.name: before}, after, P5, ())
    assert [f.id for f in found if "79" in f.summary and f.severity == "error"]


def test_the_scripts_of_a_job_leave_nothing_behind(node):
    assert share_node_key(node.shell, CLUSTER) == []
    assert "id_ed25519" in node.sh("ls .ssh/efalaunch")
    keys = node.sh("cat .ssh/authorized_keys")
    staged = scripts.stage_script("r", {"environment": ""}, generate_key_pair().public)
    assert node.sh(staged) == "ready 22"
    assert judge_vitals(NODE.name, node.run(vitals_script("/tmp/efalaunch-r"))) is None
    job = Command(argv=("sh", "-c", "setsid sleep 7777 & echo hello; exit 3"), files={})
    assert re.fullmatch(r"3 \d+\nhello", node.sh(scripts.wait_script("r", "j", job, 600, 600)))
    assert node.run("pgrep -fx 'sleep 7777'").ok
    node.sh("echo 'NCCL INFO Using network Libfabric' >/tmp/efalaunch-r/logs/j.host.1")
    logs = node.sh(f"(\n{scripts.gather_script('r', ['j'], '@@')}) | gzip -d")
    assert logs.splitlines() == ["@@ j", "NCCL INFO Using network Libfabric", "@@ end"]
    node.sh(scripts.clear_script("r"))
    assert not node.run("pgrep -fx 'sleep 7777' || ls -d /tmp/efalaunch-r").ok
    assert node.sh("cat .ssh/authorized_keys") == keys


def test_a_moved_deadline_survives_a_reboot(node):
    moved = DEADLINE - timedelta(hours=1)
    node.sh(deadline_scripts.change_script(moved, only_sooner=True))
    node.reboot()
    assert node.sh(deadline_scripts.READ_SCRIPT) == f"{moved.timestamp():.0f}"
    due = node.sh(f"systemctl show {TIMER} --value -p NextElapseUSecRealtime")
    assert due == f"{moved + timedelta(seconds=1):%a %F %T} UTC"


def test_a_lifted_deadline_passes(node):
    node.sh(deadline_scripts.change_script(None))
    assert node.run(f"systemctl is-active {TIMER}").stdout == "inactive\n"
    node.sh(f"sudo date -s @{(DEADLINE + timedelta(days=2)).timestamp():.0f}")
    # Not even a stale timer, or the boothook of the next boot, may end the node now.
    node.sh("sudo systemctl start efalaunch-deadline.service")
    node.sh("sudo /var/lib/cloud/instance/boothooks/00-efalaunch-deadline")
    assert "lifted" in node.run(deadline_scripts.change_script(LAUNCHED, only_sooner=True)).stderr
    assert node.sh(deadline_scripts.READ_SCRIPT) == "none"
    assert node.run("systemctl is-system-running").stdout.strip() in ("running", "degraded")


def test_the_deadline_fires(node):
    end = node.now() + timedelta(hours=1)
    node.sh(deadline_scripts.change_script(end))
    # The guard's first look, a second after the timer starts, must not be what ends the node.
    node.sh("sleep 2; sudo systemctl start efalaunch-deadline.service")
    node.run(f"sudo date -s @{end.timestamp() - 5:.0f}")
    node.guest.wait_for_power_off()


def test_it_fires_though_the_users_own_boothook_hangs(tmp_path):
    hanging = text_part("50", "#cloud-boothook\n#!/bin/sh\nexec sleep 99999\n")
    with Guest(tmp_path, assemble([arming(LAUNCHED)], [hanging]), PAIR.public) as guest:
        guest.wait_for_power_off()
        assert not read_boot(guest.console).finished


UNPACK = """
import json, pathlib, subprocess, sys, tempfile
from cloudinit import handlers, helpers, user_data
from cloudinit.handlers.shell_script import ShellScriptPartHandler

results = []
for document in json.load(sys.stdin):
    paths = helpers.Paths({"cloud_dir": (folder := tempfile.mkdtemp())})
    known = helpers.ContentHandlers()
    known.register(ShellScriptPartHandler(paths, script_path="scripts"))
    data = {"handlers": known, "handlerdir": folder, "data": None, "frequency": "always"}
    data["excluded"] = []
    message = user_data.UserDataProcessor(paths).process(document.encode())
    handlers.walk(message, handlers.walker_callback, data)
    script = max(pathlib.Path(folder, "instance/scripts").iterdir())
    subprocess.run([script], check=True)
    results.append(script.read_bytes().hex())
print(json.dumps(results))
"""


@pytest.mark.parametrize("ours", [[], [OURS]], ids=["alone", "beside ours"])
def test_cloud_init_unpacks_each_kind_of_file_byte_for_byte(tmp_path, ours):
    documents = [sent(tmp_path, saved, ours) for saved, _ in CASES.values()]
    arrived = map(bytes.fromhex, json.loads(run_python(UNPACK, json.dumps(documents))))
    for (case, (_, expected)), script in zip(CASES.items(), arrived, strict=True):
        assert script == expected, case


FALL_BACK = """
from cloudinit import helpers
from cloudinit.cloud import Cloud
from cloudinit.config import cc_final_message
from cloudinit.sources.DataSourceNone import DataSourceNone
import sys

sys.stderr = sys.stdout
paths = helpers.Paths({"cloud_dir": "/tmp"})
source = DataSourceNone({}, None, paths)
cc_final_message.handle("final", {}, Cloud(source, paths, {}, None, None), [])
"""


def test_cloud_inits_own_words_for_a_boot_without_metadata(node):
    keys = node.guest.console.partition("Cloud-init v. ")[2].partition("END SSH HOST KEY KEYS")
    console = "".join(keys[:2]) + "-----\n"
    assert read_boot(console).pins
    boot = read_boot(console + run_python(FALL_BACK, ""))
    assert boot.failure
    assert not boot.pins
