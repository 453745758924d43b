"""Nodes whose first boot went wrong: cloud-init missed the network, or the key never came."""

from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from efalaunch.aws.clock import Clock
from efalaunch.cluster.connect import entrance, reboot
from efalaunch.cluster.connect.console import read_boot
from efalaunch.cluster.connect.hostkeys import NodeTrust, load_pins
from efalaunch.errors import AwsError
from efalaunch.model.cluster import Node
from efalaunch.model.progress import Progress
from efalaunch.ssh.failure import ConnectError, Patience
from efalaunch.ssh.link import Endpoint
from efalaunch.ssh.scope import Scope
from tests.cluster.living import living
from tests.simulator import Simulator

NODE = Node("node-0", "127.0.1.1", "i-0", launched_at=datetime.now(UTC))


def keys(letter):
    marks = [f"-----{word} SSH HOST KEY KEYS-----\r\n" for word in ("BEGIN", "END")]
    return f"ssh-ed25519 AAAA{letter * 64} root@ubuntu\r\n".join(marks)


def end(source, minute=1):
    return (
        f"[  131.2] cloud-init[901]: Cloud-init v. 25.2-0ubuntu1~24.04.1 finished at Tue, 01 Dec "
        f"2026 10:0{minute}:00 +0000. Datasource DataSource{source}.  Up 131.19 seconds\r\n"
    )


FAILED, GOOD = keys("B") + end("None"), keys("C") + end("Ec2Local", 5)


class Notes(Progress):
    def __init__(self):
        super().__init__()
        self.said = []

    def note(self, text):
        self.said.append(text)

    warn = note


@pytest.fixture
def reboots(monkeypatch, tmp_path):
    monkeypatch.setenv("EFALAUNCH_STATE_DIR", str(tmp_path))
    asked = []
    monkeypatch.setattr(reboot, "reboot", lambda _, ids: asked.extend(ids))
    return asked


def looks(*consoles, booting=True, **options):
    """What comes of each look at a console that shows these in turn, in one command."""
    cure = reboot.Reboot(SimpleNamespace(clock=Clock(), region="r"), "c", NODE, Notes()).cure
    shown = []
    trust = NodeTrust("c", NODE, lambda _: shown[-1], booting=lambda: booting, cure=cure, **options)
    results = []
    for console in consoles:
        shown.append(console)
        try:
            results.append("keys" if trust.key_types() else "any key")
        except ConnectError as error:
            results.append(error.cause)
    return results


def pinned():
    return "".join(pin.key[-1] for pin in load_pins("c", NODE))


@pytest.mark.parametrize("kept", [FAILED, ""], ids=["console kept", "console cleared"])
def test_only_the_second_boots_keys_are_pinned(reboots, kept):
    assert looks("", FAILED, kept, kept + GOOD) == ["pending", "rebooting", "rebooting", "keys"]
    assert (reboots, pinned()) == (["i-0"], "C")


def test_keys_that_show_before_the_boots_last_line_are_not_yet_pinned(reboots):
    assert looks(keys("B"), FAILED) == ["keys", "rebooting"]
    assert (reboots, pinned()) == (["i-0"], "")


def test_one_reboot_is_all_over_any_number_of_commands(reboots):
    assert looks(FAILED) == looks(FAILED) == ["rebooting"]
    assert looks(FAILED + end("None", 5)) == ["keyless"]
    assert reboots == ["i-0"]


def test_a_node_that_may_be_in_use_is_not_rebooted(reboots):
    assert looks(FAILED, booting=False) == ["keyless"]
    assert looks(FAILED, booting=False, on_first_use=print) == ["any key"]
    assert looks(GOOD) == looks(FAILED) == ["keys"]
    assert reboots == []


def test_trust_on_first_use_waits_for_the_reboot_too(reboots):
    assert looks("", FAILED, GOOD, on_first_use=print) == ["any key", "rebooting", "keys"]


def test_an_outage_only_delays_the_reboot(reboots, monkeypatch):
    def fail(*_):
        monkeypatch.setattr(reboot, "reboot", lambda _, ids: reboots.extend(ids))
        raise AwsError("AWS kept failing.")

    monkeypatch.setattr(reboot, "reboot", fail)
    assert looks(FAILED, FAILED) == ["pending", "rebooting"]
    assert reboots == ["i-0"]


def test_an_image_with_no_fallback_fails_in_other_words():
    assert read_boot("main.py[WARNING]: Can not apply stage final, no datasource found!").failure
    assert not read_boot(GOOD + "echo DataSourceNone").failure


def enter(monkeypatch, *fates, **options):
    """Each node fails with its causes in turn, the last for ever; `ok` lets us in."""
    nodes = [Node(f"node-{n}", str(n)) for n in range(len(fates))]
    left = {node.address: fate.split() for node, fate in zip(nodes, fates, strict=True)}

    def endpoint(name):
        address = name.removeprefix("node-")

        def key_types():
            if left[address][0] in ("pending", "rebooting", "keyless"):
                raise ConnectError(left[address][0], "")

        patience = Patience(60, 60, pending=60, rebooting=60)
        trust = SimpleNamespace(key_types=key_types)
        return Endpoint(address, 22, "u", None, trust, None, lambda: patience)

    def reach(there, *_):
        causes = left[there.host]
        cause = causes.pop(0) if causes[1:] else causes[0]
        if cause != "ok":
            raise ConnectError(cause, f"{cause}.")
        return f"in by node-{there.host}"

    monkeypatch.setattr(entrance, "reach", reach)
    monkeypatch.setattr(Scope, "pause", lambda *_: None)
    door = SimpleNamespace(lead_to=lambda n: (n.address, None), barred=str, give_up=str)
    notes = Notes()
    try:
        way = entrance.Entrance(nodes, endpoint, door, Scope(), notes, **options)
        return [way.connect(None), *notes.said]
    except ConnectError as error:
        return [str(error)]


@pytest.mark.parametrize(
    ("first", "said"),
    [
        ("denied", "refuses the key"),
        ("keyless", "has no login key"),
        ("pending", "is still booting"),
        ("rebooting", "is booting again"),
        ("silent", "does not answer"),
    ],
)
def test_another_node_is_tried_and_the_reason_is_true(monkeypatch, first, said):
    assert enter(monkeypatch, first, "ok", own_login=True) == [
        "in by node-1",
        f"node-0 {said}; going in by node-1.",
    ]


@pytest.mark.parametrize("first", ["denied", "keyless"])
@pytest.mark.parametrize("second", ["pending pending ok", "silent silent ok", "rebooting ok"])
def test_a_hopeless_first_node_leaves_time_for_the_next(monkeypatch, first, second):
    assert enter(monkeypatch, first, second, own_login=True)[0] == "in by node-1"


def test_the_search_ends(monkeypatch):
    assert enter(monkeypatch, "keyless", "keyless") == ["keyless. Tried node-0 and node-1."]
    (message,) = enter(monkeypatch, *["denied"] * 50, own_login=True)
    assert message.count("node-") == entrance.MOST_CANDIDATES


def test_a_strangers_key_is_not_taken_round_a_running_cluster(monkeypatch):
    assert enter(monkeypatch, "denied", "ok") == ["denied."]


@pytest.fixture(scope="module")
def sim():
    with Simulator() as simulator:
        yield simulator


def test_up_reboots_a_first_node_that_missed_the_network(sim):
    sim.enforce_operator_policy()
    with living(sim, "late", 2, "--ttl", "1h", faults=[("no-datasource", 0)]) as cluster:
        assert cluster.outputs("systemctl is-active efalaunch-deadline.timer") == ["active"] * 2
        assert sim.mutations().count("RebootInstances") == 1


def test_under_an_older_policy_the_others_are_reached_and_the_fix_is_named(sim):
    sim.deny("ec2:RebootInstances")
    with living(sim, "denied", 2, "--ttl", "1h", faults=[("no-datasource", 0)]) as cluster:
        first, second = cluster.json("exec", "--", "echo in", code=1)["nodes"]
        assert "efalaunch infra deploy" in first["detail"]
        assert second["stdout"] == "in\n"
        sim.allow_all()
        assert cluster.outputs("echo in") == ["in"] * 2
