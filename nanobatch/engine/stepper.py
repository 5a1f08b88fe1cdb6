"""One running batch, shared by threads.

Every task gets a Future. One thread at a time takes the next step, for everybody's rows: a caller who waits for its
own tasks, or a background thread that lives while there are tasks that nobody waits for. Whatever goes wrong, every
Future ends.

Ctrl-C can raise after any call. So locks are only ever taken by `with`, and threads wake each other through
SimpleQueues, which are written in C: a threading.Event that is interrupted may keep its lock.
"""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from queue import Empty, SimpleQueue
from weakref import WeakSet

from nanobatch.decode.row import Row
from nanobatch.decode.task import Task
from nanobatch.engine.scheduler import Scheduler
from nanobatch.engine.workers import MaskTimer, Workers
from nanobatch.request.progress import Stats
from nanobatch.request.result import Result

Promise = Future[list[Result]]
Watch = Callable[[], None]
Wakeup = SimpleQueue[None]
Ending = tuple[Task, BaseException | None]

POLL = 0.01  # seconds to wait while another thread takes a step
IDLE_TIMEOUT = 0.1  # seconds that the background thread waits for more: a program's next call comes at once


@dataclass
class Entry:
    promise: Promise
    caller: Wakeup | None  # wakes the thread that takes steps for the task; None leaves them to the background thread
    watch: Watch | None  # called after each step that ran the task, while its rows do not change


class Stepper:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.entries: dict[Task, Entry] = {}
        self.arrived: deque[Task] = deque()
        self.leaving: deque[Ending] = deque()  # cancelled, or failed on a worker thread
        self.ended: deque[Ending] = deque()  # whose Futures are yet to be resolved
        self.must_clear = False  # the scheduler may be in any state
        self.finishing = self.closed = False
        self.totals = Stats()
        self.reset_threads()
        STEPPERS.add(self)

    def reset_threads(self) -> None:
        self.lock = threading.RLock()  # guards the entries and the queues, and is never held for a whole step
        self.stepping: object | None = None  # the step under way, which alone may touch the scheduler
        self.background: threading.Thread | None = None
        self.wakeup = Wakeup()  # of the background thread
        self.workers, self.masks = Workers(), MaskTimer()

    # ------------------------------------------------------------------------------------------ what callers do

    def enqueue(self, task: Task, caller: Wakeup | None = None, watch: Watch | None = None) -> Promise:
        promise: Promise = Future()
        promise.add_done_callback(partial(self.note_if_cancelled, task))
        needs_model = not task.done  # a bad prompt does not, nor does one whose whole text is forced
        with self.lock:
            if self.closed:
                raise RuntimeError("the engine is closed")
            if needs_model and caller is None and self.background is None:
                thread = threading.Thread(target=self.run_in_background, name="nanobatch engine")
                thread.start()
                self.background = thread
            if needs_model:
                self.arrived.append(task)
                self.entries[task] = Entry(promise, caller, watch)
        if needs_model:
            wake(self.wakeup)
        else:
            self.resolve(task, promise, None)
        return promise

    def note_if_cancelled(self, task: Task, promise: Promise) -> None:
        if promise.cancelled():
            self.leaving.append((task, None))

    def step_or_wait(self, caller: Wakeup) -> None:
        if not self.step():
            sleep(caller, POLL)

    def cancel(self, promises: Iterable[Promise]) -> None:
        for promise in promises:
            promise.cancel()
        self.step(run=False)

    def stats(self) -> Stats:
        with self.lock:
            rows = [row for task in self.entries for row in task.rows]
            live = [row for row in rows if not row.done]
            running = sum(row.n_cached > 0 and row in self.scheduler.begun for row in live)
            begun = [row for row in rows if row.n_cached or row.done]
            tokens = self.totals.tokens + sum(len(row.tokens) - row.n_prompt for row in begun)
            seconds = self.scheduler.seconds
            return replace(self.totals, tokens=tokens, seconds=seconds, running=running, waiting=len(live) - running)

    def finish(self) -> None:
        """Wait for the background thread to run out of work."""
        self.finishing = True
        wake(self.wakeup)
        if (thread := self.background) and thread is not threading.current_thread():
            thread.join()

    def close(self) -> None:
        self.closed = True
        self.fail_all(RuntimeError("the engine was closed before this prompt finished"))
        self.resolve_ended()
        self.finish()  # for the end of its step, after which the model is the caller's again
        self.step(run=False)

    # ----------------------------------------------------------------------------------------------------- steps

    def run_in_background(self) -> None:
        idle = False
        while True:
            with self.lock:
                wanted = any(entry.caller is None for entry in self.entries.values())
                if not wanted and (idle or self.finishing):
                    self.background = None
                    return
            idle = not wanted and not sleep(self.wakeup, IDLE_TIMEOUT)
            if wanted:
                self.step_or_wait(self.wakeup)

    def step(self, run: bool = True) -> bool:
        """Let tasks join and leave, and run one batch. False if another thread is at it, or there is nothing to run."""
        this_step = object()
        try:
            with self.lock:
                if self.stepping is not None:
                    return False
                self.stepping = this_step
            self.admit()
            if run:
                self.prepare_masks()
            if run := run and len(self.scheduler.tasks) > len(self.scheduler.paused):
                self.run_batch()
        except BaseException as error:
            if self.stepping is this_step:
                self.fail_all(error)
            raise_ctrl_c(error)
        finally:
            if self.stepping is this_step:
                self.stepping = None
                self.resolve_ended()  # after the step, as the Futures' callbacks may call the engine
        return run

    def admit(self) -> None:
        if self.must_clear or self.closed:
            self.must_clear = False
            self.scheduler.clear()
        while self.leaving:
            task, error = self.leaving.popleft()
            if task in self.scheduler.tasks:
                self.scheduler.remove(task)
            self.ended.append((task, error))
        with self.lock:
            while self.arrived:
                task = self.arrived.popleft()
                if (entry := self.entries.get(task)) and not entry.promise.cancelled():
                    self.scheduler.add(task)

    def run_batch(self) -> None:
        self.ended += self.scheduler.step().items()
        for task in dict.fromkeys(self.scheduler.batch.values()):
            if task in self.scheduler.tasks and (entry := self.entries.get(task)) and entry.watch:
                self.try_for(task, entry.watch)

    def prepare_masks(self) -> None:
        """Among several callers, skip a task with a slow guide while a worker thread computes its next mask."""
        with self.lock:
            if self.background is None and len({entry.caller for entry in self.entries.values()}) < 2:
                return
        constrained: dict[Task, list[Row]] = {}
        for task, row, _ in islice(self.scheduler.work(), self.scheduler.batch_size):
            if self.masks.lacks_mask(row):
                constrained.setdefault(task, []).append(row)
        for task, rows in constrained.items():
            compute = partial(self.masks.compute, rows)
            if self.masks.is_slow(rows[0]):
                self.scheduler.paused.add(task)
                self.workers.submit(rows[0].guide, compute).add_done_callback(partial(self.rejoin, task))
            else:
                self.try_for(task, compute)

    def rejoin(self, task: Task, masks: Future[None]) -> None:
        if (error := masks.exception()) is not None or task.done:
            self.leaving.append((task, error))
        else:
            self.arrived.append(task)
        wake(self.wakeup)

    def try_for(self, task: Task, action: Callable[[], None]) -> None:
        """Do something between steps that may end this task, and no other."""
        error = None
        try:
            action()
        except Exception as raised:
            error = raised
        if error is not None or task.done:
            self.scheduler.remove(task)
            self.ended.append((task, error))

    # --------------------------------------------------------------------------------------------------- endings

    def fail_all(self, error: BaseException) -> None:
        with self.lock:
            self.must_clear = True
            self.arrived.clear()
            self.ended += [(task, error) for task in self.entries]

    def resolve_ended(self) -> None:
        """Several threads may be at this. What one leaves at a Ctrl-C, the next step resolves."""
        while self.ended:
            entry = None
            try:
                with self.lock:
                    if not self.ended:
                        return
                    task, error = self.ended[0]
                    if entry := self.entries.get(task):
                        del self.entries[task]
                    del self.ended[0]
                if entry:
                    self.resolve(task, entry.promise, error)
                    wake(entry.caller or self.wakeup)
            except KeyboardInterrupt as interrupt:
                if entry and not entry.promise.done():
                    entry.promise.set_exception(carried(interrupt))
                raise

    def resolve(self, task: Task, promise: Promise, error: BaseException | None) -> None:
        if not promise.set_running_or_notify_cancel():
            return
        results: list[Result] = []
        try:
            results = task.results() if error is None else []
        except BaseException as raised:  # from a hook, a logits processor or a validator
            error = raised
        with self.lock:
            self.totals.count(results)
        try:
            if error is None:
                promise.set_result(results)
            else:
                promise.set_exception(carried(error))
        except BaseException as raised:  # from a callback; Future itself logs and drops only an Exception
            error = raised
            if not is_ctrl_c(error):
                logging.getLogger("concurrent.futures").exception("exception calling callback for %r", promise)
        raise_ctrl_c(error)


STEPPERS: WeakSet[Stepper] = WeakSet()


def after_fork() -> None:
    """A child process has none of its parent's threads, which may have held a lock or been half through a step."""
    for stepper in STEPPERS:
        stepper.reset_threads()
        stepper.fail_all(RuntimeError("this prompt was started before a fork, so only the parent process finishes it"))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=after_fork)


def wake(wakeup: Wakeup) -> None:
    if wakeup.empty():
        wakeup.put(None)


def sleep(wakeup: Wakeup, seconds: float) -> bool:
    """True if another thread has cut it short."""
    with suppress(Empty):
        wakeup.get(timeout=seconds)
        return True
    return False


def is_ctrl_c(error: BaseException | None) -> bool:
    return isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread()


def raise_ctrl_c(error: BaseException | None) -> None:
    if error is not None and is_ctrl_c(error):
        raise error


def carried(error: BaseException) -> BaseException:
    """What a Future may carry. Ctrl-C is for the thread that it struck, and asyncio waits forever on StopIteration."""
    if is_ctrl_c(error) or isinstance(error, StopIteration):
        return as_runtime_error(error)
    return error


def as_runtime_error(cause: BaseException) -> RuntimeError:
    error = RuntimeError(f"this prompt was ended by {cause!r}")
    error.__cause__ = cause
    return error
