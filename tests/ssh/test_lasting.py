"""Scripts that share one sh, against real OpenSSH servers. test_fleet.py has what all shells do."""

import signal
from dataclasses import replace

import pytest

from efalaunch.model.remote import run_repeatable
from efalaunch.ssh.addresses import Address
from efalaunch.ssh.carriers import Tunnel
from efalaunch.ssh.fleet import Fleet
from efalaunch.ssh.hosts import open_hosts
from efalaunch.ssh.identity import Keyring
from efalaunch.ssh.lasting import LastingShell
from efalaunch.ssh.resolver import Resolver
from efalaunch.ssh.scope import Scope
from efalaunch.ssh.stream import tcp_stream
from efalaunch.util.parallel import fan_out
from tests.sshd import Sshds

LONG = 60
COUNTED = 'ForceCommand echo $$ >>~/sessions; eval "$SSH_ORIGINAL_COMMAND"'


@pytest.fixture(scope="module")
def sshds(tmp_path_factory):
    with Sshds(tmp_path_factory.mktemp("sshd")) as servers:
        yield servers


class Host:
    def __init__(self, server, fleet):
        self.server, self.fleet, self.shell = server, fleet, LastingShell(fleet)

    def run(self, script, timeout=LONG, **more):
        return self.shell.run(self.server.address, script, timeout=timeout, **more)

    def repeat(self, script):
        return run_repeatable(self.shell, self.server.address, script, LONG)

    @property
    def sessions(self):
        return (self.server.home / "sessions").read_text().split()


@pytest.fixture
def host(sshds, request):
    server = sshds.start(options=getattr(request, "param", [COUNTED]))
    with open_hosts(sshds.nodes, sshds.access()) as fleet:
        yield Host(server, fleet)


def test_scripts_share_one_session_however_they_end(host):
    scripts = ("true", "exit 3", "if", "echo 'open", "exec false", "exec >&- 2>&-", "}; echo x; {")
    for script in scripts:
        assert host.run(script).trouble is None
        assert host.run("printf next").stdout == "next"
    assert len(host.sessions) == 1


def test_a_script_leaves_nothing_to_the_next(host):
    look = 'pwd; umask; ulimit -n; echo "${NEW-unset}"; trap; ls /dev/fd/'
    before = host.run(look)
    assert host.run("cd /; umask 0; ulimit -n 50; export NEW=1; trap '' INT; exec 7</dev/null").ok
    assert host.run(look) == before == host.fleet.run(host.server.address, look, timeout=LONG)


@pytest.mark.parametrize(
    ("silenced", "said"), [("2>/dev/null", ("late\n", "")), (">&2", ("", "late\n"))]
)
def test_what_a_child_prints_late_belongs_to_its_own_script(host, silenced, said):
    outcome = host.run(f"(sleep 0.3; echo late) {silenced} &\nexit 4")
    assert (outcome.exit_code, outcome.stdout, outcome.stderr) == (4, *said)
    assert host.run("sleep 0.4").stdout == ""


def test_a_detached_child_holds_up_nothing(host):
    pid = host.run("sleep 100 </dev/null >/dev/null 2>&1 &\necho $!").stdout.strip()
    assert host.run(f"kill {pid}").ok


@pytest.mark.parametrize("text", ["", "@", "a@efalaunch-", "\n\n", "0\n.@", "'\"$(x)\\"])
def test_both_streams_arrive_exactly(host, text):
    (host.server.home / "text").write_text(text)
    outcome = host.run("cat ~/text; cat ~/text >&2")
    assert (outcome.exit_code, outcome.stdout, outcome.stderr) == (0, text, text)


@pytest.mark.parametrize(
    ("script", "options", "trouble"),
    [
        ("sleep 1; echo stale", {"timeout": 0.2}, "timeout"),
        ("yes", {"limit": 100}, "overflow"),
        ("yes >&2", {"limit": 100}, "overflow"),
    ],
)
def test_after_trouble_the_next_script_gets_a_new_sh(host, script, options, trouble):
    assert host.run("true").ok
    assert host.run(script, **options).trouble == trouble
    assert host.run("sleep 1; echo fresh").stdout == "fresh\n"
    assert len(host.sessions) == 2


def test_an_sh_that_was_killed_at_rest_is_replaced(host):
    assert host.run("true").ok
    assert host.fleet.run(host.server.address, f"kill -9 {host.sessions[0]}", timeout=LONG).ok
    assert host.repeat("echo again").stdout == "again\n"


def test_a_connection_that_dropped_between_scripts_is_made_again(host):
    assert host.run("true").ok
    host.server.signal(signal.SIGKILL, listener=False)
    assert host.repeat("echo again").stdout == "again\n"


@pytest.mark.parametrize("frozen", ["node", "jump"])
def test_a_host_that_froze_between_scripts_is_unreachable_before_the_scripts_deadline(
    sshds, frozen
):
    hosts = {"node": sshds.start(), "jump": sshds.start()}
    jump = f"{hosts['jump'].address}:{sshds.port}" if frozen == "jump" else None
    with open_hosts(sshds.nodes, sshds.access(jump=jump, connect_timeout=2)) as fleet:
        host = Host(hosts["node"], fleet)
        assert any(host.repeat("true").ok for _ in range(10))
        hosts[frozen].signal(signal.SIGSTOP)
        assert host.repeat("true").trouble == "unreachable"


def test_a_quiet_script_outlasts_the_check_of_its_connection(sshds):
    server = sshds.start()
    with open_hosts(sshds.nodes, sshds.access(connect_timeout=2)) as fleet:
        assert Host(server, fleet).repeat("echo >>~/runs; sleep 2.5").ok
    assert (server.home / "runs").read_text() == "\n"


def test_an_sh_that_exits_without_its_whole_answer_is_no_success(sshds):
    server = sshds.start(options=["ForceCommand sed -u '/^. <.dev.null/{n;q;}' | sh | head -c 50"])
    with open_hosts(sshds.nodes, sshds.access()) as fleet:
        outcome = Host(server, fleet).run("echo done")
    assert (outcome.ok, outcome.trouble) == (False, "garbled")
    assert outcome.stdout.startswith("done\n")


FIRST_IS_CUT = "ForceCommand [ -e ~/cut ] && exec sh; touch ~/cut; sed -u '/^# last/q' | sh; exit 0"


@pytest.mark.parametrize("host", [[FIRST_IS_CUT]], indirect=True)
def test_a_script_is_repeated_in_a_new_session_where_an_old_one_is_cut_short(host):
    assert host.run("true").ok
    assert host.repeat("# last\necho new").stdout == "new\n"


def test_output_that_is_lost_on_the_node_is_no_success(host):
    relay = "pgrep -x -s 0 cat"
    kill = f"until {relay} >&2; do sleep 0.1; done; kill -9 $({relay})"
    assert host.run(kill).trouble == "dropped"


@pytest.mark.parametrize(
    "host",
    [['ForceCommand printf Welcome; echo warning >&2; eval "$SSH_ORIGINAL_COMMAND"']],
    indirect=True,
)
def test_what_login_files_print_is_dropped(host):
    for _ in range(2):
        outcome = host.run("echo ours")
        assert (outcome.stdout, outcome.stderr) == ("ours\n", "")


@pytest.mark.parametrize(
    "host", [[f"ForceCommand echo Login as ubuntu {to}"] for to in ("", ">&2")], indirect=True
)
def test_a_login_that_runs_nothing_is_refused(host):
    outcome = host.run("true")
    assert outcome.trouble == "refused"
    assert "Login as ubuntu" in outcome.reason


@pytest.mark.parametrize("host", [["MaxSessions 1"]], indirect=True)
def test_the_kept_sh_does_not_lock_out_other_commands(host):
    for _ in range(2):
        assert host.repeat("true").ok
        assert host.fleet.run(host.server.address, "true", timeout=LONG).ok
    assert all(o.ok for o in fan_out(lambda _: host.repeat("sleep 0.15"), range(3)).values())


def test_of_many_at_once_only_one_sh_is_kept_and_none_is_signalled(host, monkeypatch):
    signalled = []
    monkeypatch.setattr("efalaunch.ssh.script._terminate", signalled.append)
    assert all(o.ok for o in fan_out(lambda _: host.run("sleep 0.3"), range(5)).values())
    alive = f"n=0; for p in {' '.join(host.sessions)}; do kill -0 $p && n=$((n+1)); done"
    assert host.run(f"until {alive}; [ $n = 1 ]; do sleep 0.1; done").ok
    assert not signalled


def test_an_sh_on_an_old_tunnel_gets_no_new_script(sshds):
    server, streams, scope = sshds.start(), [], Scope()

    def tunnel(timeout):
        streams.append(tcp_stream(server.address, sshds.port, timeout))
        return streams[-1]

    endpoint = Resolver(sshds.access(), scope, Keyring(), print).node(Address(server.address))
    with Fleet({server.address: replace(endpoint, carrier=Tunnel(tunnel))}, scope) as fleet:
        host = Host(server, fleet)
        assert host.run("true").ok
        streams[0].retires = 0
        assert host.run("true").ok
    assert len(streams) == 2
