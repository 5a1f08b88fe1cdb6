"""Batched text generation: python generate.py --prompts file.txt, or `from generate import load, generate`.

Start with run_batch, just below. It is the whole idea, in the plainest way. engine/ writes the same text faster.
"""

import os
import sys
from collections.abc import Generator, Iterable, Sized
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

# In a checkout these files are top-level modules. Installed, they are nanobatch.model and so on.
if TYPE_CHECKING or not __package__:
    from checkpoint import find_checkpoint, load_model
    from engine import Engine
    from engine.quantize import Int8Head, quantizer
    from jobs.cli import Backend, run_command
    from kvcache import KVCache
    from model import Transformer
    from report import progress, warn_of_results
    from request import Request, Result, job_defaults
    from row import Row
    from sample import extend
    from task import as_many, check_batch_size, read_requests, score_task, start_task
    from tokenizer import Tokenizer, load_tokenizer
else:
    from .checkpoint import find_checkpoint, load_model
    from .engine import Engine
    from .engine.quantize import Int8Head, quantizer
    from .jobs.cli import Backend, run_command
    from .kvcache import KVCache
    from .model import Transformer
    from .report import progress, warn_of_results
    from .request import Request, Result, job_defaults
    from .row import Row
    from .sample import extend
    from .task import as_many, check_batch_size, read_requests, score_task, start_task
    from .tokenizer import Tokenizer, load_tokenizer

NO_BEAMS = "the plain loop has no beam search: use generate, or leave out --plain"


@torch.no_grad()
def run_batch(model: Transformer, rows: list[Row]) -> None:
    """The plain loop: pad left, run, sample, until every row is done.

    first step    ids  [  .   .  Hi]   positions  [-1 -1  0]      second step   [ !  ]   [1]
                       [The sky  is]              [ 0  1  2]                    [blue]   [3]
    """
    rows = [row for row in rows if not row.done]
    cache = KVCache()
    while not all(row.done for row in rows):
        # What each row has not fed yet, up to its newest token: its prompt, then one token, or a run of forced text.
        spans = [range(0) if row.done else range(row.n_cached, row.next_logits_at + 1) for row in rows]
        ids, positions = pad_left(rows, spans, model.device)  # each (B, T)
        logits = model(ids, positions=positions, attend=cache.step(positions), keep=slice(-1, None))  # (B, 1, V)

        live = [i for i, row in enumerate(rows) if not row.done]  # a finished row keeps its seat, and feeds padding
        for i in live:
            rows[i].n_cached = spans[i].stop
        extend([rows[i] for i in live], logits[live, 0])  # each samples a token, and sees whether it has ended


def pad_left(rows: list[Row], spans: list[range], device: torch.device) -> tuple[Tensor, Tensor]:
    """Padding goes on the left, so that every row's newest token is in the last column. Its id does not matter."""
    width = max(map(len, spans))
    ids = [[0] * (width - len(span)) + [row.tokens[p] for p in span] for row, span in zip(rows, spans, strict=True)]
    positions = [[-1] * (width - len(span)) + list(span) for span in spans]
    return torch.tensor(ids, device=device), torch.tensor(positions, device=device)


def generate_batch(
    model: Transformer,
    tokenizer: Tokenizer,
    prompts: Any,
    *,
    batch_size: int | None = None,
    quiet: bool = False,
    **options: Any,
) -> list[Result]:
    """Like `generate`, through the plain loop: one padded batch, or one for every `batch_size` prompts. No beams."""
    defaults, prompts = job_defaults(**options), as_many(prompts)
    if defaults.num_beams > 1:
        raise ValueError(NO_BEAMS)
    finished = run_plain(model, tokenizer, prompts, defaults, check_batch_size(batch_size))
    return collect(finished, prompts, defaults, quiet)


def run_plain(
    model: Transformer, tokenizer: Tokenizer, prompts: Any, defaults: Request, batch_size: int | None
) -> Generator[list[Result], None, None]:
    said: set[str] = set()  # the warnings given so far
    requests = read_requests(prompts, defaults, tokenizer, said)
    requests = (replace(request, error=NO_BEAMS) if request.num_beams > 1 else request for request in requests)
    while tasks := [start_task(request, tokenizer, model.config) for request in islice(requests, batch_size)]:
        run_batch(model, [row for task in tasks for row in task.rows])
        for task in tasks:
            results = task.results()
            warn_of_results(task.request, results, said)
            yield results


def load(
    name: str | Path,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    quantize: str | None = None,
) -> tuple[Transformer, Tokenizer]:
    """A model and its tokenizer, from a Hugging Face name or a folder. quantize: "int8" or "int4"."""
    convert = None if quantize is None else quantizer(quantize)
    model = load_model(name, device, dtype, convert)
    if quantize is not None:  # the head is the largest matmul, and 4 bits would be too few for it
        model.set_submodule("head", Int8Head(model.head))
    return model, load_tokenizer(find_checkpoint(name))


def generate(
    model: Transformer,
    tokenizer: Tokenizer,
    prompts: Any,
    *,
    batch_size: int | None = None,
    max_memory: int | str | None = None,
    quiet: bool = False,
    **options: Any,
) -> list[Result]:
    """Complete every prompt, and return the results in order.

    prompts: any iterable, or one alone, of strings and of dicts such as {"prompt": "2+2=", "regex": "[0-9]+"}.
    options: those in request.py, such as max_new_tokens=20 or temperature=0.7. A dict's own options win.
    """
    defaults, prompts = job_defaults(**options), as_many(prompts)
    with Engine(model, tokenizer, batch_size, max_memory) as engine:
        return collect(engine.run(prompts, **options | {"seed": defaults.seed}), prompts, defaults, quiet)


def collect(finished: Iterable[list[Result]], prompts: Any, defaults: Request, quiet: bool) -> list[Result]:
    """Show the progress as each prompt's results come in, and put them in order."""
    everything = []
    with progress(len(prompts) if isinstance(prompts, Sized) else None, defaults.seed, quiet) as tick:
        for results in finished:
            everything += results
            tick(results)
    return sorted(everything, key=lambda result: (result.index, result.sample))


def score(
    model: Transformer,
    tokenizer: Tokenizer,
    prompts: Any,
    continuations: Any,
    *,
    batch_size: int | None = None,
    max_memory: int | str | None = None,
    quiet: bool = False,
    **options: Any,
) -> list[list[float]]:
    """For each prompt and its continuation (text or ids), the log-probability of each of the continuation's tokens."""
    defaults, continuations = job_defaults(**options), list(as_many(continuations))
    if continuations and all(isinstance(token, int) for token in continuations):  # one continuation alone, as ids
        continuations = [continuations]
    requests = list(read_requests(prompts, defaults, tokenizer, set()))
    if len(requests) != len(continuations):
        raise ValueError(f"{len(requests)} prompts and {len(continuations)} continuations do not make pairs")
    tasks = [score_task(*pair, tokenizer, model.config) for pair in zip(requests, continuations, strict=True)]
    tasks.sort(key=lambda task: task.rows[0].tokens)  # pairs that begin alike become neighbours, and share the work
    with Engine(model, tokenizer, batch_size, max_memory) as engine:
        results = collect((results for _, results in engine.run_tasks(iter(tasks))), tasks, defaults, quiet)
    for result in results:
        if result.error is not None:
            raise ValueError(f"pair {result.index}: {result.error}")
    return [result.logprobs or [] for result in results]


def start_backend(
    name: str,
    *,
    device: str | None,
    dtype: str | None,
    quantize: str | None,
    plain: bool,
    batch_size: int | None,
    max_memory: str | None,
) -> Backend:
    """Load the model for the command line, which lives in jobs/ and knows nothing of models."""
    if plain and max_memory is not None:
        raise ValueError("the plain loop has no memory budget: use --batch-size, or leave out --plain")
    if device is None and "LOCAL_RANK" in os.environ and torch.cuda.is_available():  # under torchrun
        device = f"cuda:{os.environ['LOCAL_RANK']}"
    batch_size = check_batch_size(batch_size)
    model, tokenizer = load(name, device, dtype, quantize)
    if plain:
        return Backend(
            tokenizer, lambda prompts: run_plain(model, tokenizer, prompts, Request(), batch_size or 32), None
        )
    engine = Engine(model, tokenizer, batch_size, max_memory)
    return Backend(tokenizer, engine.run, engine.stream)


def main(argv: list[str] | None = None) -> int:
    return run_command(argv, start_backend)


if __name__ == "__main__":
    sys.exit(main())
