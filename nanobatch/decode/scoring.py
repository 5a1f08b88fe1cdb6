"""Text that is given rather than written: the scores of continuations, and ranked choices."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any

from nanobatch.decode.healing import MAY_SPACE, after_boundary
from nanobatch.decode.prompts import Prompt, checked_ids, encode_prompt
from nanobatch.decode.row import Row
from nanobatch.decode.task import Task, sharing
from nanobatch.model import Config
from nanobatch.request.options import CONSTRAINTS, Request
from nanobatch.request.reading import as_many
from nanobatch.request.result import Result
from nanobatch.request.token_text import marker_ids
from nanobatch.tokenizer import Tokenizer


def scoring_row(request: Request, tokenizer: Tokenizer, config: Config, ids: list[int], given: list[int]) -> Row:
    """A row whose text is written already, so that all it lacks is the log-probabilities."""
    total = len(ids) + len(given)
    if total - 1 > config.context_length:  # the last token is never fed
        raise ValueError(f"with its continuation the prompt has {total} tokens; the context is {config.context_length}")
    tokens = sharing(ids, given) if request.rank_choices else ids + given
    return Row(request, tokenizer, tokens, len(ids), total, logprobs=[], finish_reason="stop")


def score_tasks(requests: list[Request], continuations: Any, tokenizer: Tokenizer, config: Config) -> list[Task]:
    """A task for each pair. Pairs that begin alike run together, for the prefix cache."""
    continuations = list(as_many(continuations))
    if len(requests) != len(continuations):
        raise ValueError(f"{len(requests)} prompts and {len(continuations)} continuations do not make pairs")
    tasks = [score_task(*pair, tokenizer, config) for pair in zip(requests, continuations, strict=True)]
    return sorted(tasks, key=lambda task: task.rows[0].tokens)


def score_task(request: Request, continuation: Any, tokenizer: Tokenizer, config: Config) -> Task:
    is_text = isinstance(continuation, str)
    heal = request.token_healing and is_text and continuation != ""
    plain: dict[str, Any] = {"max_new_tokens": 1, "num_beams": 1, "rank_choices": False, **dict.fromkeys(CONSTRAINTS)}
    request = replace(request, token_healing=heal, logprobs=request.logprobs or 0, **plain)
    try:
        prompt = encode_prompt(request, tokenizer, config)
        ids = prompt.ids
        if is_text:
            ids, [continuation] = after_boundary(ids, prompt.boundary, [continuation], tokenizer)
        given = checked_ids(continuation, "a continuation that is not text", config)
        return Task(prompt.request, [scoring_row(prompt.request, tokenizer, config, ids, given)], prompt.tokens_cut)
    except ValueError as error:
        raise ValueError(f"pair {request.index}: {error}") from None


@dataclass(eq=False)
class Reading(Task):
    """Runs the tokens of a task that needs no model, for its hooks to see. What its one row writes is dropped."""

    answered: Task = field(kw_only=True)

    @property
    def streamed(self) -> None:
        return None

    def outcomes(self) -> Iterator[Result]:
        read = self.rows[0].result()
        return (replace(read, sample=result.sample) if read.error else result for result in self.answered.outcomes())


def reading(task: Task) -> Reading:
    row, request = task.rows[0], replace(task.request, logits_processor=None)
    tokens = row.tokens[: max(row.n_prompt, len(row.tokens) - 1)]  # a row's last new token is never fed
    reader = Row(request, row.tokenizer, tokens, row.n_prompt, len(tokens) + 1)
    return Reading(task.request, [reader], task.tokens_cut, answered=task)


class Ranking(Task):
    """Its rows are those of `choice_rows`, and its one result is the best of them."""

    @property
    def streamed(self) -> None:
        return None

    def outcomes(self) -> Iterator[Result]:
        yield rank(self.rows)


def choice_rows(prompt: Prompt, tokenizer: Tokenizer, config: Config) -> list[Row]:
    """A scoring row for each way to write each choice: with the boundary's space, without it, or both."""
    request, ids, boundary = prompt.request, prompt.ids, prompt.boundary
    if not request.choices:
        raise ValueError("rank_choices needs choices")
    if request.reasoning_end:  # the prompt has opened a <think>, so close it before the choices
        ids = ids + marker_ids(tokenizer, request.reasoning_end)
    spaces = [""]
    if boundary == " " or (boundary == MAY_SPACE and not any(choice.startswith(" ") for choice in request.choices)):
        spaces, boundary = [" "] if boundary == " " else [" ", ""], ""
    ways = [(space, choice) for choice in dict.fromkeys(request.choices) for space in (spaces if choice else [""])]
    ids, spellings = after_boundary(ids, boundary, [space + choice for space, choice in ways], tokenizer)
    rows = [scoring_row(request, tokenizer, config, ids, spelling) for spelling in spellings]
    for row, (_, choice) in zip(rows, ways, strict=True):
        row.written = choice.encode()
    return rows


def rank(rows: list[Row]) -> Result:
    """The likeliest choice, with the probabilities of all."""
    if failed := [row for row in rows if row.error is not None]:
        return failed[0].result()
    totals = [math.fsum(row.logprobs or []) for row in rows]
    highest = max(totals)
    probs = [float(Decimal(total - highest).exp()) for total in totals]  # unlike math.exp, the same bits on every CPU
    # "not" is always likelier than "not sure", which starts with it. So subtract the longer choice's probability.
    own = {tuple(row.tokens[row.n_prompt :]): prob for row, prob in zip(rows, probs, strict=True)}
    for spelling in sorted(own, key=len, reverse=True):
        for size in range(len(spelling)):
            if spelling[:size] in own:
                own[spelling[:size]] -= own[spelling]
    probs = [max(own[tuple(row.tokens[row.n_prompt :])], 0.0) for row in rows]
    by_choice, total = dict.fromkeys((row.text() for row in rows), 0.0), math.fsum(probs)
    for row, prob in zip(rows, probs, strict=True):
        by_choice[row.text()] += prob / total
    best, _ = max(zip(rows, probs, strict=True), key=lambda pair: (by_choice[pair[0].text()], pair[1]))
    return replace(best.result(), choice_probs=by_choice, probability=by_choice[best.text()])
