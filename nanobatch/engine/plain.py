"""The plain loop: generate.py's left-padded batch, for rows that each have their own options."""

from collections.abc import Generator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, Unpack

import torch
from torch import Tensor

from nanobatch.checkpoint.devices import exclusive
from nanobatch.decode.callbacks import run_hook
from nanobatch.decode.row import Row
from nanobatch.decode.start import check_batch_size, read_requests, start_task
from nanobatch.decode.step import take_step
from nanobatch.decode.task import Task
from nanobatch.engine.edits import warn_of_edits
from nanobatch.kvcache import KVCache
from nanobatch.model import Transformer
from nanobatch.request.advice import warn_of_results
from nanobatch.request.options import Options, Request
from nanobatch.request.progress import collect
from nanobatch.request.reading import as_many, job_defaults
from nanobatch.request.result import Result
from nanobatch.tokenizer import Tokenizer

NO_BEAMS = "the plain loop has no beam search: use generate, or leave out --plain"


def generate_batch(
    model: Transformer,
    tokenizer: Tokenizer,
    prompts: Any,
    *,
    batch_size: int | None = None,
    quiet: bool = False,
    **options: Unpack[Options],
) -> list[Result]:
    """Like `generate`, through the plain loop: one padded batch, or one for every `batch_size` prompts. No beams."""
    defaults = job_defaults(**options)
    prompts = as_many(prompts, defaults.template)
    if defaults.num_beams > 1:
        raise ValueError(NO_BEAMS)
    finished = plain_loop(model, tokenizer, prompts, defaults, check_batch_size(batch_size))
    return collect(finished, prompts, defaults, quiet)


def plain_loop(
    model: Transformer, tokenizer: Tokenizer, prompts: Any, defaults: Request, batch_size: int | None
) -> Generator[list[Result], None, None]:
    """A prompt becomes a request (its options), then a task (its rows, one for each sample), then results."""
    warn_of_edits("kvcache.py")
    said: set[str] = set()  # the warnings given so far
    requests = read_requests(prompts, defaults, tokenizer, said)
    requests = (replace(request, error=NO_BEAMS) if request.num_beams > 1 else request for request in requests)
    while tasks := [start_task(request, tokenizer, model.config) for request in islice(requests, batch_size)]:
        with exclusive(model.device):
            while not all(task.done for task in tasks):  # a search among choices adds rows, for a further batch
                run_batch(model, tasks)
        for task in tasks:
            results = task.results()
            warn_of_results(task.request, results, said)
            yield results


class Unshared:
    """A padded batch has no pages to share or to free. A new row computes its whole prompt."""

    def fork(self, parent: Row, child: Row) -> None: ...

    def release(self, row: Row) -> None: ...


@torch.no_grad()
def run_batch(model: Transformer, tasks: list[Task]) -> None:
    """Each row has its own sampling, limit and constraint, and its task knows when it is done."""

    def working() -> dict[Row, Task]:
        return {row: task for task in tasks for row, _ in task.work()}

    rows = [*working()]
    cache, spans = KVCache(), [range(0)] * len(rows)
    while (task_of := working()) and (live := [i for i, row in enumerate(rows) if row in task_of]):
        # A row feeds what the KV cache lacks: its prompt (prefill), then its newest token (decode), together with any
        # that a constraint has forced after it. A row that is done feeds nothing.
        ends = [row.next_logits_at + 1 if row in task_of else 0 for row in rows]
        spans = [range(fed.stop, end) for fed, end in zip(spans, ends, strict=True)]
        ids, positions = pad_left(rows, spans, model.device)  # each (B, T)
        hooks = {"after_block": partial(run_hooks, rows, spans)} if any(row.request.hooks for row in rows) else {}
        logits = model(ids, positions=positions, attend=cache.step(positions), keep=slice(-1, None), **hooks)
        offers = [(task_of[rows[i]], rows[i]) for i in live]
        take_step(offers, logits[live, 0], Unshared())  # (B, 1, V) -> a token for each live row


def run_hooks(rows: list[Row], spans: list[range], layer: int, hidden: Tensor) -> Tensor:
    """Give each row's hook its own part of a block's output (B, T, C), without the padding."""
    for row, span, padded in zip(rows, spans, hidden, strict=True):
        if span:
            run_hook(row, layer, span, padded[-len(span) :])
    return hidden


def pad_left(rows: list[Row], spans: list[range], device: torch.device) -> tuple[Tensor, Tensor]:
    """The ids and positions of each row's span, padded as in generate.py."""
    width = max(map(len, spans))
    ids = [[0] * (width - len(span)) + [row.tokens[p] for p in span] for row, span in zip(rows, spans, strict=True)]
    positions = [[-1] * (width - len(span)) + list(span) for span in spans]
    return torch.tensor(ids, device=device), torch.tensor(positions, device=device)
