"""The shell against real OpenSSH servers."""

import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from dataclasses import replace

import pytest

from efalaunch.model.cluster import Node
from efalaunch.ssh import peer
from efalaunch.ssh.addresses import Address
from efalaunch.ssh.carriers import Tunnel
from efalaunch.ssh.failure import ConnectError, Patience
from efalaunch.ssh.fleet import Fleet
from efalaunch.ssh.hosts import open_hosts
from efalaunch.ssh.identity import Keyring
from efalaunch.ssh.lasting import LastingShell
from efalaunch.ssh.resolver import Resolver
from efalaunch.ssh.scope import Scope
from efalaunch.ssh.stream import Stream, tcp_stream
from efalaunch.util.parallel import fan_out
from tests.sshd import Sshds

LONG = 60


@pytest.fixture(scope="module")
def sshds(tmp_path_factory):
    with Sshds(tmp_path_factory.mktemp("sshd")) as servers:
        servers.start()
        servers.start()
        yield servers


@pytest.fixture(scope="module", params=["direct", "jump", "lasting"])
def run(request, sshds):
    first, second = (server.address for server in sshds.servers[:2])
    access = sshds.access(jump=f"{first}:{sshds.port}" if request.param == "jump" else None)
    with open_hosts(sshds.nodes, access) as fleet:
        shell = LastingShell(fleet) if request.param == "lasting" else fleet
        yield lambda script, timeout=LONG, **more: shell.run(
            second, script, timeout=timeout, **more
        )


def eventually(condition):
    deadline = time.monotonic() + LONG
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_script_gives_its_two_streams_and_exit_code(run):
    outcome = run("echo out; printf 'caf\\303\\251 \\377' >&2; exit 7")
    assert (outcome.exit_code, outcome.stdout, outcome.stderr) == (7, "out\n", "café \ufffd")
    assert outcome.trouble is None


def test_a_command_that_reads_input_does_not_eat_the_script(run):
    assert run("cat\necho after").stdout == "after\n"


def test_a_script_may_be_longer_than_any_command_line(run):
    assert run(f"wc -c <<'END'\n{'x' * 3_000_000}\nEND").stdout.strip() == "3000001"


def test_a_script_past_its_deadline_is_ended_and_keeps_its_output(run):
    outcome = run("echo $$; exec sleep 100", timeout=2)
    assert (outcome.trouble, outcome.exit_code) == ("timeout", None)
    if os.geteuid() == 0:  # sshd passes no signals to root's sessions.
        run(f"kill {int(outcome.stdout)}")
    eventually(lambda: not run(f"kill -0 {int(outcome.stdout)}").ok)


@pytest.mark.parametrize("redirect", ["", ">&2"])
def test_endless_output_stops_at_the_limit(run, redirect):
    outcome = run(f"yes {redirect}", limit=1000)
    assert outcome.trouble == "overflow"
    assert outcome.stdout + outcome.stderr == "y\n" * 500


def test_a_sink_gets_every_byte_and_none_is_kept(run):
    pieces = []
    outcome = run("head -c 3000000 /dev/zero", sink=pieces.append)
    assert (outcome.ok, outcome.stdout) == (True, "")
    assert b"".join(pieces) == bytes(3_000_000)


def test_what_a_sink_raises_passes_through(run):
    def full(data):
        raise OSError(28, "No space left on device")

    with pytest.raises(OSError, match="No space"):
        run("yes", sink=full)
    assert run("true").ok


def test_more_scripts_at_once_than_sshd_has_sessions(run):
    outcomes = fan_out(lambda number: run(f"sleep 0.1; echo {number}"), range(25))
    assert [outcome.stdout for outcome in outcomes.values()] == [f"{n}\n" for n in range(25)]


def test_a_script_killed_by_a_signal_is_no_success(run):
    assert run("kill -9 $$").trouble == "dropped"


def test_a_private_key_in_a_script_is_not_logged(run, caplog):
    with caplog.at_level(logging.DEBUG, "efalaunch.ssh"):
        run("# share\n: '-----BEGIN OPENSSH PRIVATE KEY----- hush'")
    assert "# share" in caplog.text
    assert "hush" not in caplog.text


def test_what_login_files_print_is_dropped(sshds):
    noisy = 'ForceCommand printf Welcome; echo warning >&2; eval "$SSH_ORIGINAL_COMMAND"'
    server = sshds.start(options=[noisy])
    with open_hosts(sshds.nodes, sshds.access()) as shell:
        outcome = shell.run(server.address, "echo ours", timeout=LONG)
    assert (outcome.stdout, outcome.stderr) == ("ours\n", "")


def test_a_login_that_runs_nothing_is_no_success(sshds):
    server = sshds.start(options=["ForceCommand echo Please login as ubuntu"])
    with open_hosts(sshds.nodes, sshds.access()) as shell:
        outcome = shell.run(server.address, "true", timeout=LONG)
    assert (outcome.ok, outcome.trouble) == (False, "refused")
    assert "Please login as ubuntu" in outcome.reason


@pytest.mark.parametrize("through_jump", [False, True])
def test_a_dropped_script_is_not_run_again_and_the_next_reconnects(sshds, through_jump):
    server, jump = sshds.start(), sshds.start()
    victim = jump if through_jump else server
    access = sshds.access(jump=f"{jump.address}:{sshds.port}" if through_jump else None)
    with open_hosts(sshds.nodes, access) as shell:
        outcome = shell.run(
            server.address,
            "echo once >>~/runs; while echo; do sleep 1; done",
            timeout=LONG,
            sink=lambda _: victim.signal(signal.SIGKILL, listener=False),
        )
        assert outcome.trouble == "dropped"
        assert shell.run(server.address, "cat ~/runs", timeout=LONG).stdout == "once\n"
        victim.signal(signal.SIGKILL, listener=False)
        assert shell.run(server.address, "true", timeout=LONG).ok


def test_connections_that_drop_several_times_running_do_not_lose_the_host(sshds):
    server, cuts = sshds.start(), iter(range(4))

    def start(channel):
        if next(cuts, None) is not None:
            server.signal(signal.SIGKILL, listener=False)
        channel.exec_command("echo started")

    with (
        open_hosts(sshds.nodes, sshds.access()) as shell,
        shell.session(server.address, start) as channel,
    ):
        assert channel.makefile().read() == b"started\n"


def test_a_host_that_lets_us_in_and_refuses_every_session_is_not_taken_for_dead(sshds):
    server = sshds.start(options=["MaxSessions 0"])
    with open_hosts(sshds.nodes, sshds.access()) as shell:
        outcome = shell.run(server.address, "true", timeout=LONG)
    assert (outcome.trouble, outcome.cut_off) == ("unreachable", True)


@pytest.mark.parametrize("frozen", ["node", "jump"])
def test_a_frozen_host_hangs_nothing(sshds, frozen):
    hosts = {"node": sshds.start(), "jump": sshds.start()}
    jump = f"{hosts['jump'].address}:{sshds.port}" if frozen == "jump" else None
    with open_hosts(sshds.nodes, sshds.access(jump=jump, connect_timeout=2)) as shell:
        eventually(lambda: shell.run(hosts["node"].address, "true", timeout=LONG).ok)
        hosts[frozen].signal(signal.SIGSTOP)
        outcome = shell.run(hosts["node"].address, "true", timeout=LONG)
    assert outcome.trouble == "unreachable"


def test_a_silent_host_holds_up_no_other_and_is_not_dialled_again(sshds):
    good = sshds.nodes[0]
    with socket.create_server(("127.0.2.1", sshds.port)) as silent:
        silent.settimeout(LONG)
        nodes = [Node("silent", "127.0.2.1"), good]
        with open_hosts(nodes, sshds.access(connect_timeout=600)) as shell:
            outcomes = []
            waiter = threading.Thread(
                target=lambda: outcomes.append(shell.run("silent", "true", timeout=1))
            )
            waiter.start()
            with silent.accept()[0]:
                assert shell.run(good.name, "true", timeout=LONG).ok
                assert not outcomes
                shell.close()
                waiter.join(LONG)
        assert outcomes[0].trouble == "unreachable"
    with open_hosts(nodes, sshds.access(connect_timeout=0.2)) as shell:
        first = shell.run("silent", "true", timeout=1)
        assert "refused" in first.reason
        with socket.create_server(("127.0.2.1", sshds.port)) as back:
            assert shell.run("silent", "true", timeout=1) == first
            back.setblocking(False)
            with pytest.raises(BlockingIOError):
                back.accept()


def test_closing_ends_scripts_in_flight(sshds):
    node = sshds.nodes[0]
    with open_hosts([node], sshds.access()) as shell:
        outcome = shell.run(
            node.name, "while echo; do sleep 1; done", timeout=LONG, sink=lambda _: shell.close()
        )
        assert outcome.trouble == "dropped"
        assert shell.run(node.name, "true", timeout=LONG).trouble == "unreachable"


def test_logins_that_max_startups_drops_are_tried_again(sshds):
    server = sshds.start(options=["MaxStartups 2"])
    nodes = [Node(f"alias-{number}", server.address) for number in range(12)]
    with open_hosts(nodes, sshds.access(connect_timeout=LONG)) as shell:
        outcomes = fan_out(lambda node: shell.run(node.name, "true", timeout=LONG), nodes)
    assert all(outcome.ok for outcome in outcomes.values())
    assert "MaxStartups" in server.log.read_text()


def test_a_jump_is_logged_in_to_once(sshds):
    jump = sshds.start()
    nodes = [Node(f"alias-{n}", sshds.servers[n % 2].address) for n in range(12)]
    with open_hosts(nodes, sshds.access(jump=f"{jump.address}:{sshds.port}")) as shell:
        outcomes = fan_out(lambda node: shell.run(node.name, "true", timeout=LONG), nodes)
    assert all(outcome.ok for outcome in outcomes.values())
    assert jump.logins() == 1


def test_a_jump_that_forbids_forwarding_is_named(sshds):
    jump, node = sshds.start(options=["AllowTcpForwarding no"]), sshds.nodes[0]
    access = sshds.access(jump=f"{jump.address}:{sshds.port}")
    with open_hosts([node], access) as shell:
        assert "AllowTcpForwarding" in shell.run(node.name, "true", timeout=LONG).reason


@pytest.mark.parametrize("login_shell", ["tcsh", "zsh"])
def test_other_login_shells(sshds, login_shell):
    if not shutil.which(login_shell):
        pytest.skip(f"{login_shell} is not installed")
    server = sshds.start(options=[f'ForceCommand {login_shell} -c "$SSH_ORIGINAL_COMMAND"'])
    with open_hosts(sshds.nodes, sshds.access()) as shell:
        for run in (shell.run, shell.run_lasting, shell.run_lasting):
            outcome = run(server.address, 'x=$(echo "a!b")\necho $x 2>&1; exit 3', timeout=LONG)
            assert (outcome.exit_code, outcome.stdout) == (3, "a!b\n")


def test_new_work_leaves_an_old_tunnel_and_work_in_flight_stays(sshds):
    server, streams = sshds.start(), []

    def tunnel(timeout):
        streams.append(tcp_stream(server.address, sshds.port, timeout))
        return streams[-1]

    scope = Scope()
    endpoint = Resolver(sshds.access(), scope, Keyring(), print).node(Address(server.address))
    with Fleet({"n": replace(endpoint, carrier=Tunnel(tunnel))}, scope) as shell:

        def grow_old(_):
            streams[0].retires = 0
            assert shell.run("n", "touch ~/go", timeout=LONG).ok

        waiting = "echo; until [ -e ~/go ]; do sleep 0.1; done"
        assert shell.run("n", waiting, timeout=LONG, sink=grow_old).ok
    assert len(streams) == 2


def test_a_tunnel_that_was_given_up_gets_the_time_to_start_again(sshds, monkeypatch):
    monkeypatch.setattr(peer, "GIVEN_UP_FOR", 0)
    server, scope, allowed = sshds.servers[0], Scope(), []

    def tunnel(timeout):
        allowed.append(timeout)
        if len(allowed) == 1:
            raise ConnectError("lost", "The service is down.")
        return tcp_stream(server.address, sshds.port, timeout)

    endpoint = Resolver(sshds.access(), scope, Keyring(), print).node(Address(server.address))
    endpoint = replace(endpoint, carrier=Tunnel(tunnel), patience=Patience)
    with Fleet({"n": endpoint}, scope) as shell:
        assert [shell.run("n", ":", timeout=LONG).ok for _ in range(2)] == [False, True]
    assert allowed[1] > peer.SECOND_LOOK.silent + 1


def test_a_connection_keeps_no_note_of_its_finished_commands(sshds):
    with open_hosts(sshds.nodes, sshds.access()) as shell:
        name = sshds.nodes[0].name
        assert shell.run(name, ":", timeout=LONG).ok
        with shell.session(name, lambda channel: None) as channel:
            assert len(channel.get_transport().channels_seen) == 0


def test_keepalives_hold_a_quiet_connection_and_notice_a_dead_one(sshds):
    server, scope = sshds.start(), Scope()

    def impatient(timeout):
        raw = socket.create_connection((server.address, sshds.port))
        return Stream(raw, keepalive=0.1, silence_limit=3)

    endpoint = Resolver(sshds.access(), scope, Keyring(), print).node(Address(server.address))
    with Fleet({"n": replace(endpoint, carrier=Tunnel(impatient))}, scope) as shell:
        outcome = shell.run(
            "n",
            "sleep 4; echo; sleep 100",
            timeout=LONG,
            sink=lambda _: (server.home / "heard").touch() or server.signal(signal.SIGSTOP),
        )
    assert (server.home / "heard").exists()
    assert outcome.trouble == "dropped"


FEW_FILES = """
import resource, sys
from pathlib import Path
from efalaunch.model.cluster import Node
from efalaunch.model.options import AccessOptions
from efalaunch.util.parallel import fan_out
from efalaunch.ssh.hosts import open_hosts

key, known_hosts, *addresses = sys.argv[1:]
resource.setrlimit(resource.RLIMIT_NOFILE, (24, 24))
nodes = [Node(str(number), address) for number, address in enumerate(addresses)]
files = {"ssh_key": key, "known_hosts": known_hosts, "ssh_config": "/dev/null"}
access = AccessOptions(**{name: Path(path) for name, path in files.items()})
with open_hosts(nodes, access) as shell:
    print(sum(fan_out(lambda node: shell.run(node.name, "true", timeout=60).ok, nodes).values()))
print(sorted({"boto3", "botocore"} & set(sys.modules)))
"""


def test_more_hosts_than_open_files_with_no_noise_and_no_boto3(sshds):
    hosts = [f"{sshds.servers[0].address}:{sshds.port}"] * 30
    with socket.create_server(("127.0.2.2", 0)) as web:
        hosts.append("{}:{}".format(*web.getsockname()))

        def answer_badly():
            with web, web.accept()[0] as client:
                client.sendall(b"SSH-2.0-x\r\n" + b"\xff" * 100)

        threading.Thread(target=answer_badly, daemon=True).start()
        argv = [sys.executable, "-c", FEW_FILES, sshds.key, sshds.known_hosts, *hosts]
        done = subprocess.run(argv, capture_output=True, text=True, timeout=120)
    assert (done.stdout, done.stderr) == ("30\n[]\n", "")
