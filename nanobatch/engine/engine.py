"""Engine: the ways to join one running batch, from a loop, a thread or a coroutine.

Every prompt becomes a task with a Future (stepper.py). `run` and `stream` take steps in their caller's thread, while
`submit` and `agenerate` leave them to a background thread.
"""

import asyncio
from collections import deque
from collections.abc import Generator, Hashable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any, TypeVar, Unpack

from nanobatch.decode.start import check_batch_size, read_requests, start_task
from nanobatch.decode.task import Task
from nanobatch.engine.edits import warn_of_edits
from nanobatch.engine.scheduler import Scheduler
from nanobatch.engine.stepper import Promise, Stepper, Wakeup, Watch, as_runtime_error
from nanobatch.engine.workers import short_switch_interval
from nanobatch.kernels.memory import parse_size
from nanobatch.model import Transformer
from nanobatch.request.advice import warn_of_results
from nanobatch.request.options import CONSTRAINTS, Options, Request
from nanobatch.request.progress import Stats
from nanobatch.request.reading import job_defaults
from nanobatch.request.result import Result
from nanobatch.request.spellings import RENAMED, TRANSLATED
from nanobatch.tokenizer import Tokenizer

T = TypeVar("T")

COMPILED = {*CONSTRAINTS, *TRANSLATED}  # the options that become a guide
SHORT_PROMPT = 4000  # characters, which take about as long to tokenise as to hand to another thread and back


class Engine:
    def __init__(
        self,
        model: Transformer,
        tokenizer: Tokenizer,
        batch_size: int | None = None,
        max_memory: int | str | None = None,
        quiet: bool = False,
    ) -> None:
        """batch_size caps the rows in a step, and max_memory the cache's bytes. quiet: no warning for a failed row."""
        warn_of_edits()
        self.model, self.tokenizer, self.quiet = model, tokenizer, quiet
        batch_size = check_batch_size(batch_size) or (64 if model.device.type == "cpu" else 256)
        self._scheduler = Scheduler(model, batch_size, None if max_memory is None else parse_size(max_memory))
        self._stepper = Stepper(self._scheduler)
        self._said: set[str] = set()

    def run(self, prompts: Any, **options: Unpack[Options]) -> Generator[list[Result], None, None]:
        """Each prompt's results, in order of completion. `prompts` is any iterable, and is read as rows finish."""
        tasks = (self._start(request) for request in self._read(prompts, options))
        return (results for _, results in self.run_tasks(tasks))

    def run_tasks(self, tasks: Iterator[Task]) -> Generator[tuple[Task, list[Result]], None, None]:
        pending: dict[Promise, Task] = {}
        caller = Wakeup()
        try:
            while True:
                # Twice the batch, so that a slot which comes free is refilled in the very next step.
                for task in islice(tasks, 2 * self._scheduler.batch_size - len(pending)):
                    pending[self._stepper.enqueue(task, caller)] = task
                if not pending:
                    return
                self._stepper.step_or_wait(caller)
                unfinished = self._stepper.entries  # quicker to ask than each Future, which takes a lock
                ended = [promise for promise, task in pending.items() if task not in unfinished and promise.done()]
                # Results go out before an exception does, so that finished work is not lost with it.
                for promise in sorted(ended, key=lambda promise: promise.exception() is not None):
                    task = pending.pop(promise)
                    self._warn(task, promise.result())
                    yield task, promise.result()
        finally:
            self._stepper.cancel(pending)

    def submit(self, prompt: Any, **options: Unpack[Options]) -> Promise:
        """A Future of one prompt's results. Cancelling it frees its rows."""
        task = self._start_one(prompt, options)
        promise = self._stepper.enqueue(task)

        def warn_of_trouble(ended: Promise) -> None:
            if not ended.cancelled() and ended.exception() is None:
                self._warn(task, ended.result())

        promise.add_done_callback(warn_of_trouble)
        return promise

    async def agenerate(self, prompt: Any, **options: Unpack[Options]) -> list[Result]:
        return await self.arun_task(await self.astart(prompt, **options))

    async def astart(self, prompt: Any, **options: Unpack[Options]) -> Task:
        """The prompt's task. One that may be slow to make is made on a worker thread, off the event loop."""
        start = partial(self._start_one, prompt, options)
        key = worker_key(prompt, options)
        return start() if key is None else await awaited(self._stepper.workers.submit(key, start))

    async def arun_task(self, task: Task, watch: Watch | None = None) -> list[Result]:
        """`watch` is called after each step that ran the task, on that step's thread, and may read its rows."""
        results = await awaited(self._stepper.enqueue(task, watch=watch))
        self._warn(task, results)
        return results

    def stream(self, prompt: Any, **options: Unpack[Options]) -> Generator[str, None, list[Result]]:
        """The text as it comes, in whole characters and without any part of a stop string. Returns the results."""
        task = self._start_one(prompt, options)
        if task.request.n > 1:
            raise ValueError("a stream is one text, so n must be 1")
        pieces: deque[str] = deque()
        sent = 0

        def watch() -> None:
            nonlocal sent
            if (row := task.streamed) and (piece := row.settled_text()[sent:]):
                sent += len(piece)
                pieces.append(piece)

        caller = Wakeup()
        promise = self._stepper.enqueue(task, caller, watch)
        try:
            while not promise.done() or pieces:
                if pieces:
                    yield pieces.popleft()
                else:
                    self._stepper.step_or_wait(caller)
        finally:
            self._stepper.cancel([promise])
        (result,) = promise.result()
        if result.text is None:
            raise ValueError(result.error)
        self._warn(task, [result])
        if result.text[sent:]:
            yield result.text[sent:]
        return [result]

    @property
    def stats(self) -> Stats:
        """Totals so far, with tokens of unfinished rows, over the time spent in steps; and the queue as it is now."""
        return self._stepper.stats()

    def close(self) -> None:
        """Stop now. Whatever has not finished ends with a RuntimeError."""
        self._stepper.close()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Like an executor, finish what was submitted; but not when an exception is on its way."""
        try:
            if kind is None:
                self._stepper.finish()
        finally:
            self.close()

    def _read(self, prompts: Any, options: Options) -> Iterator[Request]:
        with short_switch_interval():  # a constraint among the keywords is compiled here
            return read_requests(prompts, job_defaults(**options), self.tokenizer, self._said)

    def _start(self, request: Request) -> Task:
        with short_switch_interval():
            return start_task(request, self.tokenizer, self.model.config)

    def _start_one(self, prompt: Any, options: Options) -> Task:
        task = self._start(next(self._read([prompt], options)))
        if task.request.constraint:
            with short_switch_interval():
                self._stepper.masks.compute([row for row, _ in islice(task.work(), 1)])
        return task

    def _warn(self, task: Task, results: list[Result]) -> None:
        if not self.quiet:
            warn_of_results(task.request, results, self._said)


def worker_key(prompt: Any, options: Options) -> Hashable | None:
    """None for a prompt that is quick to start. Otherwise a key, which those with the same constraint share."""
    own = prompt if isinstance(prompt, Mapping) else vars(prompt) if isinstance(prompt, Request) else {"prompt": prompt}
    given = {key: value for key, value in {**options, **own}.items() if value is not None}
    with suppress(RecursionError, ValueError):  # too deep or too large to print; its start will say what is wrong
        if constraints := [value for key, value in given.items() if RENAMED.get(key, key) in COMPILED]:
            return repr(constraints)
        if given.get("max_calls"):  # its tools become a grammar
            return repr(given.get("tools"))
        if len(repr(given)) < SHORT_PROMPT and given.get("n", 1) in range(32):
            return None
    return object()


async def awaited(future: Future[T]) -> T:
    """Like asyncio.wrap_future; but SystemExit and its kin would end the event loop, with every caller on it."""
    loop, ended = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # the loop has been closed
            loop.call_soon_threadsafe(ended.set)

    future.add_done_callback(wake)
    try:
        await ended.wait()
    finally:
        future.cancel()  # if it was this coroutine that was cancelled
    if (error := future.exception()) is not None and not isinstance(error, Exception):
        raise as_runtime_error(error)
    return future.result()
