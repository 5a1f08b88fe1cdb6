"""Which rows run now, and the step that runs them.

Continuous batching: each step takes the oldest rows that have work, as many as there are slots, tokens and
pages for, and feeds all their new tokens as one flat run. So a finished row's slot is refilled at once, and
some rows are in prefill in the same step in which others decode.
"""

import time
from collections import OrderedDict
from collections.abc import Iterator
from itertools import islice
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor

from nanobatch.checkpoint.bridge import Bridged
from nanobatch.checkpoint.devices import MODEL_LOCK, exclusive
from nanobatch.decode.row import Row
from nanobatch.decode.step import take_step
from nanobatch.decode.task import Task
from nanobatch.engine.paged import WORTH_SHARING, Chunk, Layout, PagedCache
from nanobatch.engine.runner import Runner
from nanobatch.engine.speculation import Lookup
from nanobatch.kernels.bindings import n_threads
from nanobatch.kernels.memory import free_memory, is_out_of_memory, to_device
from nanobatch.model import Transformer
from nanobatch.request.progress import CLOCK
from nanobatch.warn import warn

RECOVERY_STEPS = 32  # without running out of memory, before a shrunken batch doubles again
MAX_FAILURES = 16  # out-of-memory errors in a row; long before that, the batch is one token of one row

Outcomes = dict[Task, BaseException | None]  # the tasks that have ended, each with the exception that ended it


class Scheduler:
    def __init__(self, model: Transformer, batch_size: int, max_memory: int | None) -> None:
        self.model, self.batch_size, self.max_memory = model, batch_size, max_memory
        self.step_tokens = max(2 * batch_size, 512 if model.device.type == "cpu" else 4096)
        self.tasks: OrderedDict[Task, None] = OrderedDict()  # an ordered set, the oldest first
        self.paused: set[Task] = set()  # these keep their pages, and are skipped until they are added again
        self.arrived: list[Task] = []  # since the latest step
        self.batch: dict[Row, Task] = {}  # the rows of the latest step
        self.begun: WeakSet[Row] = WeakSet()  # have been fed
        self.lookups: WeakKeyDictionary[Row, Lookup] = WeakKeyDictionary()
        self.tokens_computed = 0
        self.seconds = 0.0  # in steps, without compiling and packing
        self.halvings = self.failures = self.successes = 0  # see shrink()
        self.runner: Runner | None = None
        self.paged = PagedCache(Layout((model.device,), torch.float32, (1,)), 0, 0)  # until there is a runner
        self.was_idle = True

    def add(self, task: Task) -> None:
        if task not in self.tasks:
            self.tasks[task] = None
            self.arrived.append(task)
        self.paused.discard(task)

    def remove(self, task: Task) -> None:
        self.tasks.pop(task, None)
        self.paused.discard(task)
        for row in task.rows:
            self.batch.pop(row, None)
            self.paged.release(row)
        self.was_idle |= not self.tasks

    def clear(self) -> None:
        """Drop all tasks, and give back all memory."""
        self.tasks, self.paused, self.arrived, self.batch, self.was_idle = OrderedDict(), set(), [], {}, True
        with exclusive(self.model.device):
            self.paged.clear()
        self.runner = None

    def new_cache(self, runner: Runner) -> PagedCache:
        if self.max_memory:
            return PagedCache(runner.layout, self.max_memory, self.max_memory, self.batch_size)
        devices = set(runner.layout.devices)
        half_of_free = min(map(free_memory, devices)) * len(devices) // 2  # the rest is for the activations
        ample = max(sum(tensor.nbytes for tensor in runner.tensors), 2**25)
        return PagedCache(runner.layout, half_of_free, ample, self.batch_size)

    def step(self) -> Outcomes:
        """Run one batch. An exception ends the tasks that were in it, and the others carry on."""
        if n_threads() < torch.get_num_threads():  # after a fork, PyTorch too would wait for threads that are gone
            torch.set_num_threads(n_threads())
        # A forward pass patches a transformers model, which another engine must not take for an edit.
        with MODEL_LOCK if isinstance(self.model, Bridged) else exclusive(self.model.device), torch.no_grad():
            return self.try_step()

    def try_step(self) -> Outcomes:
        outcomes: Outcomes = {}
        self.batch = {}
        try:
            runner = self.refresh()
            began = time.perf_counter()
            if chunks := self.plan():
                guesses = self.speculate(chunks, runner.spare_tokens)
                logits = runner(list(chunks.values()), self.paged.layers)
                self.take(chunks, guesses, logits)
                self.recover()
            self.seconds += time.perf_counter() - began
        except BaseException as error:  # KeyboardInterrupt too: it may have left these rows and the cache half updated
            if is_out_of_memory(error) and self.batch:
                self.shrink()
            else:
                outcomes = dict.fromkeys(self.batch.values() or self.tasks, error)
                self.runner = None
                self.paged.clear()
        for row in self.batch:
            if row.done:
                self.paged.release(row)
        outcomes = {task: None for task in dict.fromkeys(self.batch.values()) if task.done} | outcomes
        for task in outcomes:
            self.remove(task)
        return outcomes

    def refresh(self) -> Runner:
        """The model may have been trained, hooked or moved. Then nothing that was made from it is kept."""
        if not (self.runner and self.runner.is_current(self.was_idle, bool(self.arrived))):
            self.runner = None  # first, to make room
            self.paged.clear()
            with CLOCK.paused():
                runner = Runner(self.model)
            self.paged, self.runner = self.new_cache(runner), runner
        elif self.was_idle and self.runner.is_opaque:
            self.paged.clear()
        self.was_idle = False
        return self.runner

    def work(self) -> Iterator[tuple[Task, Row, int]]:
        """The rows that need the model, the oldest first, each with how many of its tokens to feed."""
        return ((task, row, end) for task in self.tasks if task not in self.paused for row, end in task.work())

    def plan(self) -> dict[Row, Chunk]:
        """Choose this step's rows, and give them pages."""
        self.paged.clock += 1
        for task in self.arrived:  # hold its prefix, in case it has to queue
            if task in self.tasks and task not in self.paused and (first := next(task.work(), None)):
                self.borrow_prefix(first[0], set())
        self.arrived.clear()

        slots, tokens = (max(1, limit >> self.halvings) for limit in (self.batch_size, self.step_tokens))
        chunks: dict[Row, Chunk] = {}
        coming: set[object] = set()  # the prefixes that this step computes
        for task, row, end in islice(self.work(), slots):
            if row.n_cached < row.next_logits_at and not self.borrow_prefix(row, coming):
                continue
            self.batch[row] = task
            if not self.find_pages(row, end):
                break
            start, end = row.n_cached, self.paged.next_stop(row, min(end, row.n_cached + tokens))
            self.begun.add(row)
            n_logits = max(0, end - row.next_logits_at)  # 0 in the middle of a prompt; several when scoring
            pages = self.paged.tables[row][: self.paged.pages_for(end)]
            chunks[row] = Chunk(list(row.tokens[start:end]), start, pages, n_logits, row if row.request.hooks else None)
            if self.paged.states:
                chunks[row].state, chunks[row].owns_state = self.paged.states.begin_step(row)
            tokens -= end - start
            if tokens == 0:
                break
        return chunks

    def borrow_prefix(self, row: Row, coming: set[object]) -> bool:
        """Start the row from its longest cached prefix. False: wait, a longer one is on its way."""
        self.paged.borrow(row)
        if row not in self.begun:
            row.cached_tokens = min(row.n_cached, row.n_prompt)
        size = self.paged.size
        worth_waiting = (row.n_cached // size + 1) * size if self.paged.states else row.n_cached + WORTH_SHARING
        if not self.paged.may_share(row) or worth_waiting > row.next_logits_at:
            return True
        longer = self.paged.prefix_key(row, row.n_cached // size, worth_waiting)
        is_first = longer not in coming
        coming.add(longer)
        return is_first

    def find_pages(self, row: Row, end: int) -> bool:
        """Reserve the row's pages, at the cost of idle ones first, and then by preemption of the youngest rows."""
        paged = self.paged
        if paged.pages_for(end) > paged.max_pages:
            need, budget = (pages * paged.page_bytes / 2**20 for pages in (paged.pages_for(end), paged.max_pages))
            beside = f" beside a state of {size / 2**20:.1f} MiB" if (size := paged.layout.state_bytes) else ""
            row.error = (
                f"its {end} tokens need {need:.1f} MiB of cache{beside}, but whole pages of {paged.size} tokens "
                f"within the budget hold {budget:.1f} MiB; raise max_memory"
            )
            return False
        # A new row leaves the others some room to grow, or it would be preempted in the next step.
        is_new = len(self.batch) > 1 and row.n_cached < row.n_prompt
        spare = len(self.batch) // 4 + 1 if is_new else 0
        while paged.needs(row, end) + spare > paged.available or (paged.states and not paged.states.make_room(row)):
            youngest = next((other for other in reversed(paged.tables) if other not in self.batch), None)
            if is_new or youngest is None:
                del self.batch[row]
                return False
            paged.release(youngest)
        paged.reserve(row, end)
        return True

    def speculate(self, chunks: dict[Row, Chunk], spare_tokens: int) -> dict[Row, int]:
        """Fill a step that has few tokens with guesses, as far as the rows' last pages reach. Says how many."""
        most, guesses = (spare_tokens - sum(len(chunk.ids) for chunk in chunks.values())) // len(chunks), {}
        for row, chunk in chunks.items() if most > 0 else []:
            end = chunk.positions.stop
            room = min(most, -end % self.paged.size, row.room - 1)
            if room > 0 and end == len(row.tokens) and self.batch[row].streamed is not None and not chunk.hooked:
                guess = self.lookups.setdefault(row, Lookup()).guess(row, room)
                chunk.ids += guess
                chunk.n_logits += len(guess)
                guesses[row] = len(guess)
        return guesses

    def take(self, chunks: dict[Row, Chunk], guesses: dict[Row, int], logits: Tensor) -> None:
        """Hand each row its logits (kept tokens, V)."""
        offers: list[tuple[Task, Row]] = []
        lines: list[int] = []
        guessed: list[tuple[Row, list[int], int]] = []
        at = 0
        for row, chunk in chunks.items():
            n_guesses = guesses.get(row, 0)
            self.tokens_computed += len(chunk.ids)
            self.paged.commit(row, chunk.positions.stop - n_guesses)
            if row.error is None:  # or its hook has raised
                offers += [(self.batch[row], row)] * (chunk.n_logits - n_guesses)
                lines += range(at, at + chunk.n_logits - n_guesses)
            at += chunk.n_logits
            if n_guesses:
                guessed.append((row, chunk.ids[-n_guesses:], at - n_guesses))
        if offers:
            has_gaps = lines[-1] >= len(lines)
            own = logits[to_device(lines, logits.device)] if has_gaps else logits[: len(lines)]
            take_step(offers, own, self.paged)
        for row, guess, first in guessed:
            for i, token in enumerate(guess, first):
                if row.done or row.tokens[row.n_cached] != token:
                    break
                self.paged.commit(row, row.n_cached + 1)
                if row.n_cached > row.next_logits_at:  # unless a constraint has written further already
                    take_step([(self.batch[row], row)], logits[i : i + 1], self.paged)

    def shrink(self) -> None:
        """Out of memory. No row has lost a token, so the next step can try again with half as much."""
        self.failures, self.successes = self.failures + 1, 0
        self.halvings = min(self.halvings + 1, self.step_tokens.bit_length())
        if self.failures == 1:
            warn("out of memory: retrying with a smaller batch")
        for row in reversed(list(self.paged.tables)):  # those that run again borrow their pages back
            self.paged.release(row)
        for task in dict.fromkeys(self.batch.values()):
            task.retry()
        if self.failures == MAX_FAILURES - 1:  # the last resort: give back the cache's memory, not only its pages
            self.paged.clear()
        if self.failures == MAX_FAILURES:
            oldest = next(iter(self.batch))
            oldest.error = f"out of memory, even with this row of {len(oldest.tokens)} tokens alone"
            self.halvings = self.failures = 0

    def recover(self) -> None:
        """A step has gone well. After enough of them, a shrunken batch may try to grow again."""
        self.failures, self.successes = 0, self.successes + 1
        if self.halvings and self.successes % RECOVERY_STEPS == 0:
            self.halvings -= 1
