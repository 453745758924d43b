"""The deadline: on simulated nodes through `ttl`, and its scripts in a real shell."""

import os
import shutil
import subprocess
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
from botocore.exceptions import ClientError

from efalaunch.cluster.plan.deadline_scripts import change_script, deadline_boot_script
from tests.cluster.living import eventually, living
from tests.simulator import Simulator

READ = 'cat "$EFALAUNCH_NODE_ROOT/etc/efalaunch/deadline"'


@pytest.fixture(scope="module")
def sim():
    with Simulator() as simulator:
        yield simulator


def behaviors(cluster):
    name = "instanceInitiatedShutdownBehavior"
    answers = [
        cluster.ec2.describe_instance_attribute(InstanceId=each, Attribute=name)
        for each in cluster.ids()
    ]
    return [answer["InstanceInitiatedShutdownBehavior"]["Value"] for answer in answers]


def test_extend_lift_and_arm_again(sim):
    with living(sim, "kept", 2, "--ttl", "1h") as cluster:
        first = datetime.fromisoformat(cluster.json("ttl")["deadline"])
        later = datetime.fromisoformat(cluster.json("ttl", "+30m")["deadline"])
        assert later - first == timedelta(minutes=30)
        assert cluster.outputs(READ) == [f"1 {later.timestamp():.0f}"] * 2

        assert cluster.json("ttl", "off")["deadline"] is None
        assert cluster.outputs(READ) == ["1 none"] * 2
        assert behaviors(cluster) == ["stop"] * 2
        assert "no deadline" in cluster.run("ttl").stdout

        cluster.json("ttl", "15s")
        with suppress(ClientError):  # On a slow machine it is already going.
            cluster.ec2.reboot_instances(InstanceIds=cluster.ids()[:1])
        eventually(lambda: cluster.states() == ["terminated"] * 2)


def test_a_node_that_does_not_confirm_is_named_and_keeps_its_deadline(sim):
    quick = ("--connect-timeout", "6s")
    with living(sim, "partly", 2, "--ttl", "1h", *quick, faults=[("unreachable", 1)]) as cluster:
        done = cluster.run("ttl", "off", *quick)
        assert done.returncode == 4
        assert "not lifted on node-1. They may still terminate" in done.stderr
        assert behaviors(cluster) == ["stop", "terminate"]
        assert cluster.json("ttl")["deadline"]


def test_lifting_on_spot_leaves_its_shutdown_behavior(sim):
    with living(sim, "spot", 1, "--spot", "--ttl", "1h") as cluster:
        assert cluster.json("ttl", "off")["deadline"] is None


class Box:
    """A root folder, where `shutdown`, `systemctl` and `sudo` only take notes."""

    def __init__(self, folder):
        self.root = folder / "a root"
        self.units = self.root / "etc/systemd/system"
        self.notes = folder / "notes"
        self.notes.write_text("")
        note = f'echo "${{0##*/}} $*" >>"{self.notes}"'
        programs = {"shutdown": note, "systemctl": note, "sudo": 'shift; exec "$@"'}
        for name, body in programs.items():
            (folder / name).write_text(f"#!/bin/sh\n{body}\n")
            (folder / name).chmod(0o755)
        path = f"{folder}:{os.defpath}"
        self.env = {"PATH": path, "EFALAUNCH_NODE_ROOT": str(self.root), "TZ": "JST-9"}

    def run(self, script):
        return subprocess.run(["sh"], input=script, env=self.env, text=True, capture_output=True)

    def shuts_down(self):
        """Whether it does, when the timer fires now."""
        self.run('sh "$EFALAUNCH_NODE_ROOT/etc/efalaunch/guard.sh"')
        return "shutdown -h now" in self.notes.read_text()


@pytest.fixture
def box(tmp_path):
    return Box(tmp_path)


PAST = datetime(2020, 1, 1, tzinfo=UTC)
FUTURE = datetime(2037, 6, 1, 20, tzinfo=UTC)


@pytest.mark.parametrize(("deadline", "ends"), [(PAST, True), (FUTURE, False)])
def test_the_guard_shuts_down_only_after_the_deadline(box, deadline, ends):
    assert box.run(deadline_boot_script(deadline)).returncode == 0
    assert box.shuts_down() == ends


@pytest.mark.parametrize("change", [None, FUTURE])
@pytest.mark.parametrize("order", [1, -1])
def test_a_change_holds_whether_the_boot_script_ran_before_or_after(box, change, order):
    for script in [deadline_boot_script(PAST), change_script(change)][::order]:
        assert box.run(script).returncode == 0
    assert not box.shuts_down()


def test_the_timer_is_the_same_with_bsd_date(box, tmp_path):
    bsd = f'[ "$1" = -r ] || exit 1\nexec {shutil.which("date")} -d "@$2" "$3"'
    if subprocess.run(["date", "-d", "@0"], capture_output=True).returncode == 0:
        (tmp_path / "date").write_text(f"#!/bin/sh\n{bsd}\n")
        (tmp_path / "date").chmod(0o755)
    assert box.run(deadline_boot_script(FUTURE)).returncode == 0
    assert "=2037-06-02 05:00:01\n" in (box.units / "efalaunch-deadline.timer").read_text()


def test_a_newer_format_is_left_alone(box):
    box.run(deadline_boot_script(FUTURE))
    (box.root / "etc/efalaunch/deadline").write_text("2 whatever\n")
    assert "upgrade" in box.run(change_script(None)).stderr


def test_the_timer_is_in_local_time_and_systemd_accepts_it(box):
    box.run(deadline_boot_script(FUTURE))
    timer = box.units / "efalaunch-deadline.timer"
    assert "OnCalendar=2037-06-02 05:00:01\n" in timer.read_text()
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd-analyze is not installed")
    done = subprocess.run(["systemd-analyze", "verify", timer], capture_output=True, text=True)
    assert "efalaunch" not in done.stderr
    assert done.returncode == 0
