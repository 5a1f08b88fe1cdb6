"""generate and score. Each makes an Engine, runs the prompts through it, and closes it."""

from typing import Any, Unpack

from nanobatch.decode.scoring import score_tasks
from nanobatch.decode.start import read_requests
from nanobatch.engine.engine import Engine
from nanobatch.model import Transformer
from nanobatch.request.options import Options
from nanobatch.request.progress import collect
from nanobatch.request.reading import as_many, job_defaults
from nanobatch.request.result import Result
from nanobatch.tokenizer import Tokenizer


def generate(
    model: Transformer,
    tokenizer: Tokenizer,
    prompts: Any,
    *,
    batch_size: int | None = None,
    max_memory: int | str | None = None,
    quiet: bool = False,
    **options: Unpack[Options],
) -> list[Result]:
    """Complete every prompt by continuous batching, and return the results in order.

    prompts: any iterable, or one alone, of strings and of dicts such as {"prompt": "2+2=", "regex": "[0-9]+"}.
    options: those in request/options.py, such as max_new_tokens=20 or temperature=0.7. A dict's own options win.
    """
    defaults = job_defaults(**options)
    prompts = as_many(prompts, defaults.template)
    options["seed"] = defaults.seed  # drawn just now, unless it was given
    with Engine(model, tokenizer, batch_size, max_memory) as engine:
        return collect(engine.run(prompts, **options), prompts, defaults, quiet)


def score(
    model: Transformer,
    tokenizer: Tokenizer,
    prompts: Any,
    continuations: Any,
    *,
    batch_size: int | None = None,
    max_memory: int | str | None = None,
    quiet: bool = False,
    **options: Unpack[Options],
) -> list[list[float]]:
    """For each prompt and its continuation (text or ids), the log-probability of each of the continuation's tokens."""
    defaults = job_defaults(**options)
    requests = list(read_requests(prompts, defaults, tokenizer, set()))
    tasks = score_tasks(requests, continuations, tokenizer, model.config)
    with Engine(model, tokenizer, batch_size, max_memory) as engine:
        results = collect((results for _, results in engine.run_tasks(iter(tasks))), tasks, defaults, quiet)
    for result in results:
        if result.error is not None:
            raise ValueError(f"pair {result.index}: {result.error}")
    return [result.logprobs or [] for result in results]
