"""Simulated nodes take turns at the processors, and none waits for ever."""

import threading
from concurrent.futures import Future

import pytest

from efalaunch.sim.node.turns import Turns


@pytest.mark.parametrize("newcomer", [False, True])
def test_commands_that_wait_for_each_other_all_get_in(newcomer):
    turns, together = Turns(width=2, hold=0.01), threading.Barrier(10, timeout=60)
    met = []

    def command():
        with turns.turn(newcomer=newcomer):
            met.append(together.wait())

    threads = [threading.Thread(target=command) for _ in range(10)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sorted(met) == list(range(10))


def test_a_command_waits_while_many_boots_are_due():
    turns, boots, began = Turns(), [Future() for _ in range(100)], threading.Event()
    for boot in boots:
        turns.put_first(boot)

    def command():
        with turns.turn():
            began.set()

    threading.Thread(target=command).start()
    assert not began.wait(0.2)
    for boot in boots[5:]:
        boot.set_result(None)
    assert began.wait(30)
