"""Services, timers and shutting down."""

import time

import pytest

from tests.sim import nodes
from tests.sim.nodes import OLD, eventually

rig = nodes.rig

#: What systemctl prints and returns. tests/real holds the real one to the same table.
SYSTEMCTL = [
    ("is-active nosuch", "inactive", 4),
    ("is-enabled nosuch", "not-found", 4),
    ("status nosuch", "Unit nosuch.service could not be found.", 4),
    ("start nosuch", "Failed to start nosuch.service: Unit nosuch.service not found.", 5),
    ("restart nosuch", "Failed to restart nosuch.service: Unit nosuch.service not found.", 5),
    ("stop nosuch", "Failed to stop nosuch.service: Unit nosuch.service not loaded.", 5),
    ("enable nosuch", "Failed to enable unit: Unit nosuch.service does not exist", 1),
    ("disable nosuch", "Failed to disable unit: Unit nosuch.service does not exist", 1),
    ("list-jobs --no-legend nosuch.service", "", 0),
    ("is-active", "Too few arguments.", 1),
]


def install(box, timer, command="/bin/sh -c 'echo rang >>etc/rings'"):
    units = box.root / "etc/systemd/system"
    box.run("true")
    (units / "job.service").write_text(f"[Service]\nType=oneshot\nExecStart={command}\n")
    (units / "job.timer").write_text(f"[Timer]\n{timer}\n[Install]\nWantedBy=timers.target\n")


def rings(box):
    path = box.root / "etc/rings"
    return len(path.read_text().split()) if path.exists() else 0


def calendar(seconds):
    return time.strftime("OnCalendar=%Y-%m-%d %H:%M:%S", time.gmtime(time.time() + seconds))


def test_only_root_may_shut_down_and_the_account_hears_of_it(rig):
    box = rig.boot()
    assert "authentication required" in box.run("shutdown -h now").err
    assert box.run("sudo shutdown -h +5 && sudo shutdown -c").code == 0
    assert not rig.cloud.off[box.id].is_set()
    box.start("sudo /sbin/shutdown -h now")
    assert rig.cloud.off[box.id].wait(30)
    with pytest.raises(ConnectionRefusedError):
        rig.host.open_ssh(box.id)


def test_a_timer_repeats_until_it_is_stopped(rig):
    box = rig.boot()
    install(box, "OnActiveSec=100ms\nOnUnitActiveSec=200ms")
    assert box.run("systemctl start job.timer").code == 1
    states = "systemctl is-active job.timer; systemctl is-enabled job.timer"
    assert box.run(f"sudo systemctl enable --now job.timer; {states}").out == "active\nenabled\n"
    eventually(lambda: rings(box) >= 3)
    result = box.run(f"sudo systemctl disable --now job.timer; {states}")
    assert result.out == "inactive\ndisabled\n"
    assert "0 timers listed." in box.run("systemctl list-timers").out


def test_only_an_enabled_timer_survives_a_reboot(rig):
    box = rig.boot()
    install(box, calendar(3600))
    for verb, state in (("start", "inactive"), ("enable", "active")):
        box.run(f"sudo systemctl {verb} job.timer")
        box.reboot()
        assert box.run("systemctl is-active job.timer").out == f"{state}\n"


@pytest.mark.parametrize("persistent", [True, False])
def test_a_date_missed_while_off_rings_only_if_persistent(rig, persistent):
    box = rig.boot()
    install(box, calendar(3600) + f"\nPersistent={persistent}")
    box.run("sudo systemctl enable --now job.timer")
    rig.host.halt(box.id)
    timer = box.root / "etc/systemd/system/job.timer"
    timer.write_text(f"[Timer]\n{calendar(1)}\nPersistent={persistent}\n")
    time.sleep(1.1)
    rig.host.boot(box.machine)
    box.disconnect()
    if persistent:
        eventually(lambda: rings(box))
    else:
        assert box.run("systemctl show -p NextElapseUSecRealtime --value job.timer").out == "\n"
        assert rings(box) == 0


def test_a_changed_timer_takes_effect_at_daemon_reload(rig):
    box = rig.boot()
    show = "systemctl show -p NextElapseUSecRealtime --value job.timer"
    install(box, "OnCalendar=2099-01-02 03:04:05")
    box.run("sudo systemctl start job.timer")
    install(box, "OnCalendar=2098-01-02 03:04:05 UTC")
    assert "2099-01-02 03:04:05" in box.run(f"sudo systemctl restart job.timer; {show}").out
    assert "2098-01-02 03:04:05" in box.run(f"sudo systemctl daemon-reload; {show}").out


def test_amazon_linux_2_reads_no_time_zone(rig):
    box = rig.boot(image=OLD)
    install(box, "OnCalendar=2099-01-02 03:04:05 UTC")
    assert "bad unit file setting" in box.run("sudo systemctl start job.timer").err


def test_a_units_system_programs_are_the_nodes_stand_ins(rig):
    box = rig.boot()
    install(box, "OnBootSec=0", "/bin/sh -c '/usr/bin/hostname >etc/rings; systemctl poweroff'")
    box.start("sudo systemctl start job.timer")
    assert rig.cloud.off[box.id].wait(30)
    assert (box.root / "etc/rings").read_text() == f"{box.name}\n"


def test_a_failing_or_missing_unit_is_reported(rig):
    box = rig.boot()
    install(box, "OnBootSec=1h", "/bin/false")
    assert box.run("sudo systemctl start job; systemctl is-active job").out == "failed\n"
    assert box.run("sudo systemctl start absent").code == 5


def test_systemd_run_makes_a_timer(rig):
    box = rig.boot()
    box.run("sudo systemd-run --on-active=100ms sh -c 'echo $USER >etc/rings'")
    eventually(lambda: rings(box))
    assert (box.root / "etc/rings").read_text() == "root\n"


def test_it_answers_in_the_words_of_the_real_one(rig):
    box = rig.boot()
    for command, words, code in SYSTEMCTL:
        result = box.run(f"sudo systemctl {command}")
        assert ((result.out + result.err).strip(), result.code) == (words, code)
    install(box, "OnActiveSec=1h")
    box.run("sudo systemctl enable --now job.timer")
    assert "Active: active (waiting)" in box.run("systemctl status job.timer").out
    row = box.run("systemctl list-timers --no-legend 'job*'").out
    assert row.split()[-4:] == ["-", "-", "job.timer", "job.service"]
