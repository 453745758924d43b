"""SIGKILL after each call that changes something: the same command then finishes the repair.

It needs only the simulator, and is here because it takes too long for `make test`.
"""

import multiprocessing
from functools import partial
from itertools import count

import pytest

import efalaunch
from efalaunch.cluster.lifecycle import lock
from efalaunch.cluster.lifecycle.census import take_census
from tests.repairs import simulated
from tests.repairs.simulated import QUICK, SMALL, reserve

account, shared_account = simulated.account, simulated.shared_account


def killed_at(account, nth, command):
    """The call after which it was killed, or None if it made fewer."""

    def child():
        lock.BEAT_SECONDS = 3600
        command()

    # The child must not share the parent's connections.
    account.aws.ec2.close()
    account.aws.once.ec2.close()
    account.sim.hold(nth)
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    while not (held := account.sim.wait_held(1)) and process.is_alive():
        pass
    process.kill()
    process.join()
    account.sim.release()
    assert held or process.exitcode == 0
    return held


def settled(account, size):
    cluster = efalaunch.status().cluster
    assert (len(cluster.nodes), cluster.count) == (size, size)
    assert not take_census(account.aws, cluster).untested
    assert sum(bool(node.public_address) for node in cluster.nodes) == 1
    return [node.name for node in cluster.nodes]


@pytest.mark.parametrize("full", [False, True], ids=["spare-room", "full-reservation"])
def test_replacing_the_entry_node(account, full):
    account.launch(type=SMALL, capacity_reservation=reserve(account, 2) if full else None)
    calls = []
    for nth in count(1):
        (old, other), launched = settled(account, 2), account.launched()
        command = partial(efalaunch.replace, node=old, **QUICK)
        calls.append(killed_at(account, nth, command))
        result = command()
        assert result.exit_code == 0
        assert settled(account, 2) == [other, result.replaced[old]]
        assert account.launched() == launched + 1
        if not calls[-1]:
            break
    print(calls)
    assert {"ImportKeyPair", "RunInstances", "AssociateAddress", "TerminateInstances"} < set(calls)


def test_growing_and_shrinking(account):
    account.launch(type=SMALL, count=1)
    calls = []
    for nth in count(1):
        launched = account.launched()
        for size in (2, 1):
            command = partial(efalaunch.resize, count=size, **QUICK)
            calls.append(killed_at(account, nth, command))
            assert command().exit_code == 0
            assert settled(account, size)[0] == "node-0"
        assert account.launched() == launched + 1
        if not any(calls[-2:]):
            break
    print(calls)
    assert {"RunInstances", "TerminateInstances"} < set(calls)


def test_rebooting(account):
    account.launch(type=SMALL)
    command = partial(efalaunch.reboot, node=0, **QUICK)
    for nth, call in enumerate(["ImportKeyPair", "RebootInstances"], 1):
        assert killed_at(account, nth, command) == call
        assert command().verdict == "pass"


@pytest.mark.parametrize("nth", range(1, 6))
def test_down_leaves_nothing(account, nth):
    account.launch(type=SMALL)
    assert killed_at(account, nth, partial(efalaunch.replace, node=0, **QUICK))
    efalaunch.down()
    assert account.alive() == []
