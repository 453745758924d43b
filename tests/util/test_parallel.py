"""All items run at once, on threads that are used again."""

import multiprocessing
import threading

import pytest

from efalaunch.util import parallel
from efalaunch.util.parallel import fan_out


@pytest.fixture(autouse=True)
def _own_threads(monkeypatch):
    monkeypatch.setattr(parallel, "_threads", parallel._Threads())


def meet(count):
    """The threads of items that can only end together."""
    together = threading.Barrier(count, timeout=60)
    return set(
        fan_out(lambda _: (together.wait(), threading.current_thread())[1], range(count)).values()
    )


def test_later_rounds_start_few_new_threads():
    assert len(set().union(*(meet(10) for _ in range(20)))) <= 40


def test_work_that_fans_out_itself_waits_for_no_thread():
    meet(3)
    assert [len(found) for found in fan_out(lambda _: meet(4), range(3)).values()] == [4] * 3


def test_idle_threads_end_and_no_work_is_lost_as_they_do(monkeypatch):
    monkeypatch.setattr(parallel, "_LINGER", 0.001)
    for thread in set().union(*(meet(5) for _ in range(200))):
        thread.join(60)
        assert not thread.is_alive()


def test_an_error_comes_at_once_and_the_threads_left_busy_hold_up_nothing():
    release = threading.Event()
    with pytest.raises(ZeroDivisionError):
        fan_out(lambda n: release.wait(100) if n else 1 / n, [1, 2, 0])
    assert len(meet(3)) == 3
    release.set()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_does_not_count_on_its_parents_threads():
    meet(3)
    child = multiprocessing.get_context("fork").Process(target=meet, args=(3,), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
