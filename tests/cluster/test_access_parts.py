"""Host keys, patience, hostfiles, the caller's address and the nodes' trust in each other."""

import http.server
import itertools
import os
import subprocess
import threading
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from efalaunch.aws.access import Pace
from efalaunch.aws.clock import Clock
from efalaunch.cluster.connect.access import boot_patience
from efalaunch.cluster.connect.caller import caller_cidr
from efalaunch.cluster.connect.commands import Lines
from efalaunch.cluster.connect.console import parse_console
from efalaunch.cluster.connect.hostfile import render_hostfile, topology_order
from efalaunch.cluster.connect.hostkeys import NodeTrust, load_pins
from efalaunch.cluster.connect.state import cluster_dir
from efalaunch.cluster.connect.trust import share_node_key
from efalaunch.errors import UsageError
from efalaunch.model.cluster import Cluster, Node
from efalaunch.model.options import AccessOptions
from efalaunch.ssh.carriers import Direct
from efalaunch.ssh.failure import ConnectError, Patience
from efalaunch.ssh.fleet import Fleet
from efalaunch.ssh.identity import Identities, Keyring, load_key
from efalaunch.ssh.link import Endpoint
from efalaunch.ssh.scope import Scope
from tests.sshd import Sshds, make_key

NODE = Node("node-0", "127.0.1.1", "i-0")


@pytest.fixture(autouse=True)
def _own_state(tmp_path, monkeypatch):
    monkeypatch.setenv("EFALAUNCH_STATE_DIR", str(tmp_path / "state"))


@pytest.fixture(scope="module")
def sshds(tmp_path_factory):
    with Sshds(tmp_path_factory.mktemp("sshd")) as servers:
        servers.start()
        servers.start()
        yield servers


def block(kind, line, prefix=""):
    lines = [f"-----BEGIN SSH HOST KEY {kind}-----", line, f"-----END SSH HOST KEY {kind}-----"]
    return "".join(f"{prefix}{each}\r\n" for each in lines)


def fleet(sshds, nodes, console, patience=None, **trust):
    identities = Identities(Keyring(), [sshds.key], only=True)
    endpoints = {
        node.name: Endpoint(
            node.address,
            sshds.port,
            sshds.user,
            identities,
            NodeTrust("c", node, console, **{"booting": lambda: True, **trust}),
            Direct(),
            lambda: patience or Patience(pending=60),
        )
        for node in nodes
    }
    return Fleet(endpoints, Scope())


def log_in(sshds, console, **options):
    with fleet(sshds, [NODE], console, **options) as shell:
        return shell.run(NODE.name, "true", timeout=60)


def test_real_consoles(shared):
    probes = shared / "samples/probes"
    pins = parse_console((probes / "console-host-keys-cloud-init.txt").read_text())
    assert [pin.type for pin in pins] == ["ecdsa-sha2-nistp256", "ssh-ed25519", "ssh-rsa"]
    assert all(pin.key for pin in pins)
    assert parse_console((probes / "console-host-keys-empty-ec2.txt").read_text()) == []


def test_only_the_last_whole_block_counts():
    old, new, user = (f"ssh-ed25519 AAAA{letter * 64}" for letter in "BCD")
    text = (
        f"{block('KEYS', old)}{user}\n{block('KEYS', new)}-----BEGIN SSH HOST KEY KEYS-----{user}"
    )
    assert [pin.key for pin in parse_console(text)] == [new.split()[1]]


@given(st.text("-ABEGIND =+/\nssh-rsa", max_size=60))
def test_a_garbled_console_is_no_error(noise):
    assert len(parse_console(block("KEYS", f"ssh-rsa AAAA{noise}"))) <= 1


def test_a_late_console_with_fingerprints_alone(sshds):
    line = subprocess.check_output(["ssh-keygen", "-lf", sshds.folder / "host_key.pub"], text=True)
    outputs = iter(["", "Booting", block("FINGERPRINTS", line.strip(), "<14>Apr  9 cloud-init: ")])
    assert log_in(sshds, lambda latest: next(outputs)).ok
    assert load_pins("c", NODE)[0].key == sshds.host_key.split()[1]
    assert log_in(sshds, lambda latest: pytest.fail("the key is pinned")).ok


def test_a_key_that_the_console_does_not_show_is_refused(sshds, tmp_path):
    console = block("KEYS", make_key(tmp_path / "other"))
    outcome = log_in(sshds, lambda latest: console, on_first_use=lambda: None)
    assert outcome.trouble == "refused"


def test_a_console_that_has_moved_on_needs_consent(sshds):
    outcome = log_in(sshds, lambda latest: "login:", booting=lambda: False)
    assert outcome.trouble == "refused"
    assert "--trust-on-first-use" in outcome.reason
    warnings = []
    assert log_in(sshds, lambda latest: "login:", on_first_use=lambda: warnings.append(1)).ok
    assert warnings == [1]
    assert log_in(sshds, lambda latest: "login:", booting=lambda: False).ok


def test_a_restarted_node_is_not_waited_for_once_its_boot_has_ended(sshds):
    console = "[ 31.2] cloud-init[901]: Cloud-init v. 24.4-0ubuntu1~22.04 finished at Tue, 1 Dec"
    assert log_in(sshds, lambda latest: console).trouble == "refused"


def test_the_output_kept_from_boot_is_tried_too(sshds):
    kept = block("KEYS", sshds.host_key)
    assert log_in(sshds, lambda latest: "" if latest else kept, booting=lambda: False).ok


def test_a_new_node_may_refuse_the_key_at_first(sshds):
    keys, attempts = sshds.authorized_keys.read_text(), itertools.count()
    sshds.authorized_keys.write_text("")

    class Late(Direct):
        def open(self, *where):
            if next(attempts) == 2:
                sshds.authorized_keys.write_text(keys)
            return super().open(*where)

    trust = NodeTrust("c", NODE, lambda _: block("KEYS", sshds.host_key), booting=lambda: True)
    identities = Identities(Keyring(), [sshds.key], only=True)
    patience = boot_patience(600, AccessOptions())
    endpoint = Endpoint(
        NODE.address, sshds.port, sshds.user, identities, trust, Late(), lambda: patience
    )
    with Fleet({"n": endpoint}, Scope()) as shell:
        assert shell.run("n", "true", timeout=60).ok


@pytest.mark.parametrize(
    ("text", "complaint"), [('{"format": 2}', "newer efalaunch"), ("[", "Delete it")]
)
def test_pins_that_cannot_be_used(text, complaint):
    (cluster_dir("c") / "host-keys-i-0.json").write_text(text)
    with pytest.raises(UsageError, match=complaint):
        load_pins("c", NODE)


def test_pins_of_format_1_stay_readable(sshds):
    key = load_key(sshds.folder / "host_key")
    pin = f'{{"type": "ssh-ed25519", "fingerprint": "{key.fingerprint}", "key": null}}'
    (cluster_dir("c") / "host-keys-i-0.json").write_text(f'{{"format": 1, "keys": [{pin}]}}')
    trust = NodeTrust("c", NODE, str, booting=bool)
    trust.check(key)
    with pytest.raises(ConnectError):
        trust.check(load_key(sshds.key))


def test_patience_suits_a_boot_and_is_short_afterwards():
    assert boot_patience(1400, AccessOptions()).pending == 1400
    assert boot_patience(1400, AccessOptions(trust_on_first_use=True)).absent == 1400
    assert max(vars(boot_patience(-1, AccessOptions())).values()) == 30
    assert max(vars(boot_patience(1400, AccessOptions(connect_timeout=9))).values()) == 9


def test_pace_allows_a_burst_and_then_a_rate():
    class Stopped(Clock):
        def monotonic(self):
            return 100.0

    pace = Pace(3, 2, Stopped())
    assert [pace.delay() for _ in range(5)] == [0, 0, 0, 0.5, 1]


def test_real_ssh_between_nodes_after_sharing_the_key(sshds):
    nodes = (NODE, Node("node-1", "127.0.1.2", "i-1"))
    cluster = Cluster("c", "c", *"......", "public", ".", ".", datetime.now(UTC), nodes, 2)
    home = sshds.servers[0].home
    (home / ".ssh").mkdir()
    (home / ".ssh/config").write_text("Host mine\n  Port 1\n")
    with fleet(sshds, nodes, lambda _: block("KEYS", sshds.host_key)) as shell:
        assert share_node_key(shell, cluster) == share_node_key(shell, cluster) == []
    assert (home / ".ssh/config").read_text() == "Include efalaunch/config\nHost mine\n  Port 1\n"
    assert (home / ".ssh/efalaunch/id_ed25519").stat().st_mode & 0o077 == 0
    # ssh takes ~ from the password file, and looks up a port other than 22 under another name.
    config = home / "config"
    config.write_text((home / ".ssh/efalaunch/config").read_text().replace("~", str(home)))
    argv = ["ssh", "-F", config, "-oBatchMode=yes", "-oHostKeyAlias=127.0.1.2", f"-p{sshds.port}"]
    there = subprocess.check_output([*argv, "127.0.1.2", "echo $HOME"], text=True)
    assert there == f"{sshds.servers[1].home}\n"
    with Fleet({}, Scope()) as nowhere:
        assert share_node_key(nowhere, cluster, ["node-1"])[0].nodes == ("node-1",)


PATHS = st.lists(st.sampled_from("abc"), min_size=3, max_size=4) | st.just([])


@given(st.lists(PATHS, max_size=30))
def test_the_nodes_under_any_switch_are_neighbours(paths):
    nodes = [Node(str(n), str(n), topology=tuple(path)) for n, path in enumerate(paths)]
    ordered = topology_order(nodes)
    assert sorted(ordered, key=nodes.index) == nodes
    for depth in (1, 2, 3, 4):
        runs = [key for key, _ in itertools.groupby(node.topology[:depth] for node in ordered)]
        assert len(runs) == len(set(runs))


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("openmpi", "10.0.0.9 slots=2\n10.0.0.1 slots=2\n"),
        ("deepspeed", "10.0.0.9 slots=2\n10.0.0.1 slots=2\n"),
        ("slurm", "ip-10-0-0-9\nip-10-0-0-9\nip-10-0-0-1\nip-10-0-0-1\n"),
        ("plain", "10.0.0.9\n10.0.0.1\n"),
    ],
)
def test_hostfiles_keep_launch_order_without_topology(kind, text):
    assert render_hostfile([Node("a", "10.0.0.9"), Node("b", "10.0.0.1")], kind, 2) == text


@given(st.lists(st.integers(0, 12), max_size=6))
def test_lines_do_not_depend_on_how_output_was_cut(cuts):
    data, found = "é1\n\n\x1b[0mb\nc".encode(), []
    lines = Lines(found.extend)
    for start, end in itertools.pairwise([0, *sorted(cuts), len(data)]):
        lines.feed(data[start:end])
    lines.flush()
    assert found == ["é1", "", "b", "c"]


@pytest.mark.parametrize(
    ("given_", "cidr"), [(" 1.2.3.4", "1.2.3.4/32"), ("1.2.3.4/24", "1.2.3.0/24")]
)
def test_a_given_range_is_normalised(given_, cidr):
    assert caller_cidr(AccessOptions(ssh_cidr=given_)) == cidr


def test_the_callers_address_is_looked_up_past_any_proxy(monkeypatch):
    answers = iter([b"203.0.113.7\n", b"<html>Sign in to the Wi-Fi", b"0.0.0.0/0"])

    class Service(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(next(answers))

    with http.server.HTTPServer(("127.0.0.1", 0), Service) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("EFALAUNCH_ADDRESS_URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")
        for name in [name for name in os.environ if name.lower() == "no_proxy"]:
            monkeypatch.delenv(name)
        assert caller_cidr(AccessOptions()) == "203.0.113.7/32"
        for _ in range(2):
            with pytest.raises(UsageError, match=r"no IPv4 address.*--ssh-cidr"):
                caller_cidr(AccessOptions())
        server.shutdown()
    with pytest.raises(UsageError, match="Cannot learn your address"):
        caller_cidr(AccessOptions())
