"""Work that may be slow and concerns one caller: compiling a grammar, a hard mask, a long prompt.

It runs on a worker thread, so that neither an event loop nor the step that all callers share has to wait for it.
"""

import math
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from nanobatch.decode.row import Row
from nanobatch.schema import Guide

T = TypeVar("T")

SHORT_INTERVAL = 5e-5  # seconds that a thread waits for the GIL before it takes it; Python's default is 5e-3
MAX_WORKERS = 8  # running at once, since a step waits one switch interval for each
SLOW_MASK = 0.005  # seconds, as a moving average; one mask of 40 ms is enough
LONGEST_COUNTED = 0.2  # seconds, so that one very slow mask is soon forgotten

_inside: set[object] = set()  # one entry for each open short_switch_interval
_usual: list[float] = []  # the program's own interval, once ours has replaced it


@contextmanager
def short_switch_interval() -> Iterator[None]:
    """A step releases the GIL at every torch call. While busy Python runs in here, the step gets it back soon."""
    entry = object()
    try:
        _inside.add(entry)
        if (interval := sys.getswitchinterval()) > SHORT_INTERVAL:
            _usual[:] = [interval]
            sys.setswitchinterval(SHORT_INTERVAL)
        yield
    finally:
        _inside.discard(entry)
        if _usual and not _inside and math.isclose(sys.getswitchinterval(), SHORT_INTERVAL):
            sys.setswitchinterval(_usual[0])


class Workers:
    """A thread for each key that has work. Calls with one key run in order, so a shared grammar is compiled once."""

    def __init__(self) -> None:
        self.queues: dict[Hashable, deque[tuple[Future[Any], Callable[[], Any]]]] = {}
        self.lock = threading.Lock()
        self.slots = threading.Semaphore(MAX_WORKERS)

    def submit(self, key: Hashable, function: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        with self.lock:
            if key not in self.queues:
                threading.Thread(target=self.work, args=(key,), name="nanobatch worker").start()
            self.queues.setdefault(key, deque()).append((future, function))
        return future

    def work(self, key: Hashable) -> None:
        while True:
            with self.lock:
                if not self.queues.get(key):
                    self.queues.pop(key, None)
                    return
                future, function = self.queues[key].popleft()
            with self.slots, short_switch_interval():
                if future.set_running_or_notify_cancel():
                    try:
                        future.set_result(function())
                    except BaseException as error:
                        future.set_exception(error)


class MaskTimer:
    """Computes masks ahead of the step, which then finds them cached, and remembers which guides are slow."""

    def __init__(self) -> None:
        self.seconds: WeakKeyDictionary[Guide, float] = WeakKeyDictionary()  # for a mask, as a moving average
        self.ready: WeakKeyDictionary[Row, int] = WeakKeyDictionary()  # each row's length at its latest mask

    def is_slow(self, row: Row) -> bool:
        return row.guide is not None and self.seconds.get(row.guide, 0) > SLOW_MASK

    def lacks_mask(self, row: Row) -> bool:
        return row.guide is not None and row.finish_reason is None and self.ready.get(row) != len(row.tokens)

    def compute(self, rows: list[Row]) -> None:
        for row in filter(self.lacks_mask, rows):
            assert row.guide is not None
            self.ready[row] = len(row.tokens)
            began = time.thread_time()
            with row.failing_alone():
                row.allowed()
                row.unnatural()
            seconds = min(time.thread_time() - began, LONGEST_COUNTED)
            self.seconds[row.guide] = 7 / 8 * self.seconds.get(row.guide, 0) + 1 / 8 * seconds
