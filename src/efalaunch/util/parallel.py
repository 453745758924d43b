"""Do one thing for many nodes at once."""

import os
import threading
from collections.abc import Callable, Hashable, Iterable
from queue import Empty, SimpleQueue
from typing import TypeVar

Item = TypeVar("Item", bound=Hashable)
Result = TypeVar("Result")

#: Seconds for which a thread waits for more work.
_LINGER = 60.0


class _Threads:
    """Daemon threads that are used again, since each phase of a run wants one for every node."""

    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._idle = threading.Semaphore(0)
        self._tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def start(self, task: Callable[[], None]) -> None:
        """Run it at once. It must not raise."""
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._serve, daemon=True).start()
        self._tasks.put(task)

    def _serve(self) -> None:
        while True:
            try:
                self._tasks.get(timeout=_LINGER)()
            except Empty:
                if self._idle.acquire(blocking=False):
                    return
            else:
                self._idle.release()


_threads = _Threads()


def fan_out(
    work: Callable[[Item], Result], items: Iterable[Item], width: int = 1024
) -> dict[Item, Result]:
    """Results by item, in the items' order. Each `work` must keep its own deadline.

    Unlike an executor's, these threads are daemons that nobody joins after an interrupt or an
    error, so clean-up starts at once and not when the slowest node has answered.
    """
    ordered = list(dict.fromkeys(items))
    if len(ordered) <= 1 and threading.current_thread() is not threading.main_thread():
        return {item: work(item) for item in ordered}
    waiting: SimpleQueue[Item] = SimpleQueue()
    done: SimpleQueue[tuple[Item, Result] | BaseException] = SimpleQueue()
    abandoned = threading.Event()
    for item in ordered:
        waiting.put(item)

    def worker() -> None:
        while not abandoned.is_set():
            try:
                item = waiting.get_nowait()
            except Empty:
                return
            try:
                done.put((item, work(item)))
            except BaseException as error:
                done.put(error)

    results: dict[Item, Result] = {}
    try:
        for _ in range(min(width, len(ordered))):
            _threads.start(worker)
        while len(results) < len(ordered):
            # A signal that lands on another thread does not wake an untimed wait.
            try:
                answer = done.get(timeout=0.2)
            except Empty:
                continue
            if isinstance(answer, BaseException):
                raise answer
            results[answer[0]] = answer[1]
    finally:
        abandoned.set()
    return {item: results[item] for item in ordered}
