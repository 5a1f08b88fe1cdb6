"""Work that may be slow and concerns one caller: compiling a grammar, a hard mask, a long prompt.

It is done on another thread, so that neither an event loop nor the step that all callers share has to wait for it.
"""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from row import Row
from schema import Guide

T = TypeVar("T")

QUICK_TURN = 5e-5  # seconds that a thread waits for the GIL before it takes it; Python's own choice is 5e-3
MAX_LANES = 8  # at work at once, since a step waits a turn for each
SLOW_MASK = 0.05  # seconds
PROBATION = 8  # quick masks in a row, after which a guide that was slow is trusted again

_intervals: list[float] = []  # one for each thread inside quick_turns; the first is the program's own
_intervals_lock = threading.Lock()


@contextmanager
def quick_turns() -> Iterator[None]:
    """A step lets go of the GIL at every torch call. While busy Python runs in here, it gets it back soon."""
    with _intervals_lock:
        _intervals.append(sys.getswitchinterval())
        sys.setswitchinterval(min(QUICK_TURN, _intervals[0]))
    try:
        yield
    finally:
        with _intervals_lock:
            sys.setswitchinterval(_intervals.pop())


class Lanes:
    """A thread for each key that has work. Calls with one key take turns, so a shared grammar is compiled once."""

    def __init__(self) -> None:
        self.lanes: dict[Hashable, deque[tuple[Future[Any], Callable[[], Any]]]] = {}
        self.lock, self.room = threading.Lock(), threading.Semaphore(MAX_LANES)

    def submit(self, key: Hashable, function: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self.lock:
            if key not in self.lanes:
                threading.Thread(target=self.work, args=(key,), name="nanobatch aside").start()
            self.lanes.setdefault(key, deque()).append((future, function))
        return future

    def work(self, key: Hashable) -> None:
        while True:
            with self.lock:
                if not self.lanes.get(key):
                    self.lanes.pop(key, None)
                    return
                future, function = self.lanes[key].popleft()
            with self.room, quick_turns():
                if future.set_running_or_notify_cancel():
                    try:
                        future.set_result(function())
                    except BaseException as error:
                        future.set_exception(error)


class MaskTimer:
    """Works out masks ahead of the step, which then finds them cached, and remembers which guides are slow at it."""

    def __init__(self) -> None:
        self.slow: WeakKeyDictionary[Guide, int] = WeakKeyDictionary()  # each with what is left of its probation
        self.ready: WeakKeyDictionary[Row, int] = WeakKeyDictionary()  # each row's length at its latest mask

    def lacks_mask(self, row: Row) -> bool:
        return row.guide is not None and row.finish_reason is None and self.ready.get(row) != len(row.tokens)

    def work_out(self, rows: list[Row]) -> None:
        for row in filter(self.lacks_mask, rows):
            assert row.guide is not None
            self.ready[row], began = len(row.tokens), time.thread_time()
            with row.failing_alone():
                row.allowed()
            if time.thread_time() - began > SLOW_MASK:
                self.slow[row.guide] = PROBATION
            elif (left := self.slow.pop(row.guide, 0)) > 1:
                self.slow[row.guide] = left - 1
