"""Logging in to simulated nodes, and what a command can and cannot reach from there."""

import contextlib
import gzip
import subprocess
import sys
import time
from email.mime.application import MIMEApplication
from email.mime.multipart import MIMEMultipart
from email.mime.text import MIMEText

import paramiko
import pytest

from tests.sim import nodes
from tests.sim.nodes import OLD, eventually, is_running

rig = nodes.rig
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs all of 127.0.0.0/8")


@pytest.fixture(scope="module")
def box(rig):
    return rig.boot()


def test_a_command_gets_its_input_and_gives_both_streams_and_its_code(rig, box):
    before = rig.host.ssh_commands
    result = box.run("tr a-z A-Z; echo oops >&2; exit 7", stdin="x" * 300_000)
    assert (result.code, result.out, result.err) == (7, "X" * 300_000, "oops\n")
    assert rig.host.ssh_commands == before + 1


def test_a_command_sees_nothing_of_this_machines_environment(box):
    env = dict(line.partition("=")[::2] for line in box.run("env").out.splitlines())
    assert not [name for name in env if name.startswith(("AWS_", "PYTEST", "LD_"))]
    for path in (env["HOME"], env["TMPDIR"], *env["PATH"].split(":")):
        assert path.startswith(f"{box.root}/")
    assert box.run("command -v mpirun || command -v fi_info").code == 1


def test_only_the_launched_key_and_the_images_user_get_in(rig, box):
    stranger = paramiko.ECDSAKey.generate()
    for attempt in ({"key": stranger}, {"user": "root"}, {"user": "ec2-user"}):
        with pytest.raises(paramiko.AuthenticationException):
            box.login(**attempt)
    box.run(f"echo restrict {stranger.get_name()} {stranger.get_base64()} >>.ssh/authorized_keys")
    box.login(key=stranger).close()
    assert rig.boot(image=OLD).run("id -un").out == "ec2-user\n"


def test_the_console_shows_the_host_key_of_that_node_alone(rig, box):
    other = rig.boot()
    other.run("true")
    with box.login() as transport:
        key = transport.get_remote_server_key()
    assert f"{key.get_name()} {key.get_base64()} root@{box.name}" in rig.host.console_output(box.id)
    assert key.fingerprint in rig.host.console_output(box.id)
    assert key.get_base64() not in rig.host.console_output(other.id)


@linux_only
def test_a_public_address_follows_its_node_and_security_groups_apply(rig, box):
    other = rig.boot()
    for target in (box, other):
        rig.host.set_public_address("127.99.0.1", target.id)
        with target.login(target.dial("127.99.0.1")) as transport:
            assert transport.get_remote_server_key().get_base64() in rig.host.console_output(
                target.id
            )
    rig.cloud.closed.add(other.id)
    assert other.dial().recv(10) == b""
    rig.host.set_public_address("127.99.0.1", None)
    with pytest.raises(ConnectionRefusedError):
        other.dial("127.99.0.1")


def test_a_jump_reaches_only_the_sshd_of_nodes_that_answer(rig, box):
    inner, dead, walled = rig.boot(), rig.boot("unreachable"), rig.boot()
    rig.cloud.closed.add(walled.id)
    with box.login() as jump:
        tunnel = jump.open_channel("direct-tcpip", (inner.address, 22), ("", 0))
        with inner.login(tunnel) as transport:
            channel = transport.open_session()
            channel.exec_command("hostname")
            assert channel.makefile().read().decode() == f"{inner.name}\n"
        for place in ((dead.address, 22), (walled.address, 22), (inner.address, 80), ("x", 22)):
            with pytest.raises(paramiko.ChannelException):
                jump.open_channel("direct-tcpip", place, ("", 0))
    with pytest.raises(ConnectionRefusedError):
        rig.host.open_ssh(dead.id)


def test_sshd_drops_some_connections_once_ten_have_not_authenticated(rig):
    box = rig.boot()
    streams = [rig.host.open_ssh(box.id) for _ in range(40)]
    greetings = [stream.recv(8) for stream in streams]
    for stream in streams:
        stream.close()
    assert greetings[:10] == [b"SSH-2.0-"] * 10
    assert set(greetings[10:]) == {b"SSH-2.0-", b"Exceeded"}


def test_a_login_shell_has_a_terminal_and_the_images_paths(box):
    with box.login() as transport:
        channel = transport.open_session()
        channel.get_pty(width=93, height=31)
        channel.invoke_shell()
        channel.sendall(b"stty size; mpirun --version; exit 4\n")
        screen = channel.makefile().read().decode()
        assert channel.recv_exit_status() == 4
    assert "31 93" in screen
    assert "(Open MPI) 4.1" in screen
    assert f"ubuntu@{box.name}" in screen


def test_a_signal_request_ends_the_command(box):
    channel = box.start("echo ready; sleep 600")
    channel.recv(6)
    request = paramiko.Message()
    request.add_byte(paramiko.common.cMSG_CHANNEL_REQUEST)
    request.add(channel.remote_chanid, "signal", False, "TERM")
    channel.get_transport()._send_user_message(request)
    eventually(channel.exit_status_ready)
    assert channel.recv_exit_status() == 143


def test_halting_ends_detached_processes_of_that_node_and_no_others(rig):
    doomed, spared = rig.boot(), rig.boot()
    script = """
        setsid sh -c 'echo $$; exec sleep 600 >/dev/null' 2>/dev/null &
        nohup sleep 600 >/dev/null 2>&1 & echo $!"""
    pids, others = doomed.run(script).out.split(), spared.run(script).out.split()
    waiting = doomed.start("sleep 600")
    assert len(pids) == 2
    assert all(map(is_running, pids))
    rig.host.halt(doomed.id)
    rig.host.halt(doomed.id)
    eventually(lambda: not any(map(is_running, pids)))
    assert waiting.recv_exit_status() == -1
    assert all(map(is_running, others))


def test_pkill_sees_only_its_own_node(rig, box):
    start = "sleep 6001 >/dev/null 2>&1 & echo $!"
    ours, theirs = box.run(start).out, rig.boot().run(start).out
    outside = subprocess.Popen(["sleep", "6001"])
    try:
        assert box.run("pkill -9 -f '^sleep 6001'").code == 0
        eventually(lambda: not is_running(ours))
        assert is_running(theirs)
        assert outside.poll() is None
        assert box.run("killall no-such-program").code == 1
    finally:
        outside.kill()
        outside.wait()


def test_network_clients_are_stand_ins(box):
    for program in ("curl", "wget", "apt-get", "pip"):
        assert "not available on a simulated node" in box.run(f"{program} --version").err


def test_user_data_runs_once_and_only_where_it_knows_the_nodes_root(rig):
    aware = '#!/bin/sh\necho "{} $USER" >>"$EFALAUNCH_NODE_ROOT/etc/ran"\n'
    document = MIMEMultipart()
    document.attach(MIMEText(aware.format("plain"), "x-shellscript"))
    document.attach(MIMEText("#!/bin/sh\necho unaware >>etc/ran\n", "x-shellscript"))
    document.attach(MIMEText("#cloud-config\n# EFALAUNCH_NODE_ROOT\n", "cloud-config"))
    document.attach(MIMEApplication(gzip.compress(aware.format("packed").encode()), "x-gzip"))
    box = rig.boot(user_data=gzip.compress(document.as_bytes()))
    assert "status: done" in box.run("cloud-init status --wait").out
    box.reboot()
    assert box.run("cat $R/etc/ran").out == "plain root\npacked root\n"


def test_failed_user_data_shows_in_cloud_inits_status(rig):
    box = rig.boot(user_data=b"#!/bin/sh\n: $EFALAUNCH_NODE_ROOT; exit 3\n")
    result = box.run("cloud-init status --wait")
    assert (result.code, result.out.split()[-1]) == (1, "error")


def test_a_reboot_keeps_the_disk_and_host_key_but_not_tmp(rig):
    box = rig.boot()
    box.run("touch kept $TMPDIR/lost")
    console = rig.host.console_output(box.id)
    box.reboot()
    assert box.run("ls . $TMPDIR").out.split() == [".:", "kept", f"{box.root}/tmp:"]
    with box.login() as transport:
        assert transport.get_remote_server_key().get_base64() in console


def test_each_request_to_a_shell_that_stays_open_may_drop_the_connection(rig):
    channel = rig.boot("drop-connections").start("exec sh -s")
    for _ in range(500):
        with contextlib.suppress(OSError, EOFError):
            channel.sendall(b"echo\n")
        if not channel.recv(1):
            break
        time.sleep(0.01)
    assert channel.closed


@pytest.mark.parametrize("fault", ["garbage", "endless-output"])
def test_a_shell_that_stays_open_does_not_escape_spoilt_output(rig, fault):
    # It strikes a quarter of the nodes at boot, and the others only in a job.
    for _ in range(60):
        with rig.boot(fault).start("exec sh -s") as channel:
            channel.sendall(b"echo whole\n")
            output = channel.makefile()
            if output.read(6) != b"whole\n":
                assert len(output.read(100_000)) > 100
                return
    pytest.fail("No answer was spoilt.")
