"""Do one thing for many nodes at once."""

import threading
from collections.abc import Callable, Hashable, Iterable
from queue import Empty, SimpleQueue
from typing import TypeVar

Item = TypeVar("Item", bound=Hashable)
Result = TypeVar("Result")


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
            threading.Thread(target=worker, daemon=True).start()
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
