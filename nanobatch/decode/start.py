"""From a user's prompts to tasks that are ready to run."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from nanobatch.decode.beams import Beam, BeamSearch
from nanobatch.decode.call_formats import toolbox_for
from nanobatch.decode.callbacks import as_row_processor
from nanobatch.decode.chat_template import with_turn_end
from nanobatch.decode.choosing import ChoiceSearch
from nanobatch.decode.constraints import guide_for
from nanobatch.decode.prompts import encode_prompt
from nanobatch.decode.row import Row
from nanobatch.decode.sampling import HUGE
from nanobatch.decode.scoring import Ranking, choice_rows, reading
from nanobatch.decode.task import Task, sharing, writing_row
from nanobatch.model import Config
from nanobatch.request.advice import warn_of_options
from nanobatch.request.options import Request
from nanobatch.request.reading import as_many, make_request, near_miss
from nanobatch.request.rules import whole
from nanobatch.tokenizer import Tokenizer
from nanobatch.warn import warn_once


def read_requests(prompts: Any, defaults: Request, tokenizer: Tokenizer, said: set[str]) -> Iterator[Request]:
    """Number the prompts and lay their options over the job's, lazily. A ready Request passes as it is."""
    check_job(defaults, tokenizer)

    def read(index: int, prompt: Any) -> Request:
        request = prompt if isinstance(prompt, Request) else make_request(prompt, index, defaults)
        warn_of_options(request, tokenizer.has_chat_template, said)
        for key in prompt if isinstance(prompt, Mapping) and defaults.template is None else []:
            if meant := near_miss(key):
                warn_once(f"the key {key!r} is not an option, so it is kept as data; did you mean {meant!r}?", said)
        return request

    return (read(index, prompt) for index, prompt in enumerate(as_many(prompts, defaults.template)))


def check_job(defaults: Request, tokenizer: Tokenizer) -> None:
    """Raise ValueError now for what would make every row fail."""
    if (defaults.chat or defaults.system is not None) and not tokenizer.has_chat_template:
        raise ValueError("chat and system need a chat template, and this model has none; give it raw text")
    if defaults.constraint:
        guide_for(defaults, tokenizer)
    if faults := unknown_ids(defaults, len(tokenizer.token_bytes)):
        raise ValueError(faults[0])


def check_batch_size(batch_size: int | None) -> int | None:
    if batch_size is not None and not whole(1).allows(batch_size):
        raise ValueError(f"batch_size must be {whole(1).wording}, not {batch_size!r}")
    return batch_size and int(batch_size)


def start_task(request: Request, tokenizer: Tokenizer, config: Config) -> Task:
    """Bad input raises nothing here: it gives rows that have failed already."""
    task = new_task(request, tokenizer, config)
    return reading(task) if request.hooks and task.done and task.rows[0].error is None else task


def new_task(request: Request, tokenizer: Tokenizer, config: Config) -> Task:
    tokenizer = with_turn_end(tokenizer, request)
    if request.logits_processor is not None:
        request = replace(request, logits_processor=as_row_processor(request.logits_processor))
    try:
        prompt = encode_prompt(for_vocabulary(request, tokenizer, config), tokenizer, config)
        if prompt.request.max_reasoning_tokens is not None and prompt.request.reasoning_end is None:
            prompt.request = prompt.request.noting("max_reasoning_tokens does nothing without reasoning_end")
        toolbox, notes = toolbox_for(request, tokenizer) if request.max_calls else (None, [])
        prompt.request = prompt.request.noting(*notes)
        request, tokens_cut = prompt.request, prompt.tokens_cut
        if request.rank_choices:
            return Ranking(request, choice_rows(prompt, tokenizer, config), tokens_cut)
        if request.n > 1 or request.num_beams > 1 or request.choices:
            prompt.ids = sharing(prompt.ids)
        row = writing_row(prompt, tokenizer, config, toolbox)
        if request.num_beams > 1:
            return BeamSearch(request, [row], tokens_cut, live=[Beam(row)])
        if row.searches:
            return ChoiceSearch(request, [row], tokens_cut, context_length=config.context_length)
    except ValueError as error:
        row, tokens_cut = Row(request, tokenizer, [], 0, 0, error=str(error)), 0
    rows = [row, *(row.fork() for _ in range(1, request.n))]
    for sample, row in enumerate(rows):
        row.sample = sample
    return Task(request, rows, tokens_cut)


def for_vocabulary(request: Request, tokenizer: Tokenizer, config: Config) -> Request:
    """The options that name tokens, as ids that the model has. A stop string that spells a control token is one."""
    if not (request.logit_bias or request.stop_token_ids or request.stop):
        return request
    size = min(len(tokenizer.token_bytes), config.vocab_size)
    notes, stop_ids = unknown_ids(request, size), [int(token) for token in request.stop_token_ids or []]
    for stop in [] if request.constraint else request.stops:
        if stop in tokenizer.control_ids:
            stop_ids.append(tokenizer.control_ids[stop])
        elif control := tokenizer.control.search(stop):
            notes.append(f"the stop string {stop!r:.80} matches only plain text; stop at {control[0]!r} alone")
    biases = ((int(token), bias) for token, bias in (request.logit_bias or {}).items() if bias)
    logit_bias = {token: min(max(float(bias), -HUGE), HUGE) for token, bias in biases if token < size}
    stop_ids = [token for token in stop_ids if token < size]
    return replace(request, logit_bias=logit_bias, stop_token_ids=stop_ids).noting(*notes)


def unknown_ids(request: Request, size: int) -> list[str]:
    given = {name: getattr(request, name) or [] for name in ("logit_bias", "stop_token_ids")}
    beyond = [name for name, ids in given.items() if any(int(token) >= size for token in ids)]
    return [f"{name} names a token that the model lacks; its ids end at {size - 1}" for name in beyond]
