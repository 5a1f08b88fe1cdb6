"""From a user's prompts to rows that are ready to run, and from finished rows to results.

A Task is one prompt with its rows: one for each sample, or one for each choice that is to be ranked.
"""

import json
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING or not __package__:
    from constrain import Guide, from_choices, from_regex
    from model import Config
    from report import warn_of_options, warn_once
    from request import Request, Result, make_request, near_miss, whole
    from row import Row
    from schema import from_schema
    from tokenizer import Tokenizer
else:
    from .constrain import Guide, from_choices, from_regex
    from .model import Config
    from .report import warn_of_options, warn_once
    from .request import Request, Result, make_request, near_miss, whole
    from .row import Row
    from .schema import from_schema
    from .tokenizer import Tokenizer


@dataclass(eq=False)
class Task:
    request: Request
    rows: list[Row]
    tokens_cut: int = 0  # out of the prompt's middle

    @property
    def done(self) -> bool:
        return all(row.done for row in self.rows)

    def work(self) -> list[tuple[Row, int]]:
        """For the engine: the rows that need the model, each with how many of its tokens to feed."""
        live = [row for row in self.rows if not row.done]
        # A row that has ended is only being scored, and nobody needs the logits of its last token.
        return [(row, len(row.tokens) - 1 if row.finish_reason else len(row.tokens)) for row in live]

    def results(self) -> list[Result]:
        results = [rank(self.rows)] if self.request.rank_choices else [row.result() for row in self.rows]
        for result in results:
            result.prompt_tokens_cut = self.tokens_cut or None
        return results


def as_many(prompts: Any) -> Iterable[Any]:
    """One prompt alone stands for a list of one."""
    alone = isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable)
    return [prompts] if alone else prompts


def read_requests(prompts: Any, defaults: Request, tokenizer: Tokenizer, said: set[str]) -> Iterator[Request]:
    """Number the prompts and lay their options over the job's, lazily. A ready Request passes as it is."""
    check_job(defaults, tokenizer)

    def read(index: int, prompt: Any) -> Request:
        request = prompt if isinstance(prompt, Request) else make_request(prompt, index, defaults)
        warn_of_options(request, tokenizer.has_chat_template, said)
        for key in prompt if isinstance(prompt, Mapping) else []:
            if meant := near_miss(key):
                warn_once(f"the key {key!r} is not an option, so it is kept as data; did you mean {meant!r}?", said)
        return request

    return (read(index, prompt) for index, prompt in enumerate(as_many(prompts)))


def check_job(defaults: Request, tokenizer: Tokenizer) -> None:
    """Raise ValueError now for what would make every row fail."""
    if (defaults.chat or defaults.system is not None) and not tokenizer.has_chat_template:
        raise ValueError("chat and system need a chat template, and this model has none; give it raw text")
    if defaults.constraint:
        guide_for(defaults, tokenizer, seam=None)


def check_batch_size(batch_size: int | None) -> int | None:
    if batch_size is not None and not whole(1).allows(batch_size):
        raise ValueError(f"batch_size must be {whole(1).wording}, not {batch_size!r}")
    return batch_size and int(batch_size)


def start_task(request: Request, tokenizer: Tokenizer, config: Config) -> Task:
    """Bad input raises nothing here: it gives rows that have failed already."""
    try:
        ids, seam = encode_prompt(request, tokenizer, config)
        ids, tokens_cut = shorten(ids, request.max_prompt_tokens)
        if request.rank_choices:
            return Task(request, choice_rows(request, tokenizer, config, ids, seam), tokens_cut)
        row = writing_row(request, tokenizer, config, ids, seam)
    except ValueError as error:
        row, tokens_cut = Row(request, tokenizer, [], 0, 0, error=str(error)), 0
    return Task(request, [replace(row.fork(), sample=sample) for sample in range(request.n)], tokens_cut)


def encode_prompt(request: Request, tokenizer: Tokenizer, config: Config) -> tuple[list[int], str | None]:
    """The prompt's ids, and whether a space is "owed" after them, "optional", or not our business (None).

    Tokens carry their leading space: the model knows "Answer:" + " yes" and has hardly seen "Answer: " + "yes".
    So a trailing space is taken off a raw prompt, and the first new token has to write it.
    """
    if request.error is not None:
        raise ValueError(request.error)
    seam = None
    if request.prompt_ids is not None:
        ids = checked_ids(request.prompt_ids, "prompt_ids", config)
    elif request.messages is not None:
        ids = tokenizer.encode_chat(with_system(request.messages, request.system))
    elif not isinstance(request.prompt, str):
        raise ValueError(f"prompt must be text, not {type(request.prompt).__name__}")
    elif request.chat or request.system is not None:
        ids = tokenizer.encode_chat(with_system([{"role": "user", "content": request.prompt}], request.system))
    else:
        text = request.prompt
        if request.token_healing and text[1:].endswith(" "):
            text, seam = text[:-1], "owed"
        elif request.token_healing and text[-1:].strip():
            seam = "optional"
        ids = tokenizer.encode(text)
    if not ids:
        if tokenizer.bos_id is None:
            raise ValueError("the prompt is empty, and this model has no BOS token to start from")
        ids = [tokenizer.bos_id]
    if max(ids) >= config.vocab_size:
        raise ValueError(f"the prompt holds token {max(ids)}, but the model knows only {config.vocab_size} tokens")
    return ids, seam


def checked_ids(ids: Any, name: str, config: Config) -> list[int]:
    ids = ids.tolist() if hasattr(ids, "tolist") else ids  # a tensor or an array
    is_id = whole(0).allows
    if not isinstance(ids, list | tuple) or not all(is_id(token) and token < config.vocab_size for token in ids):
        raise ValueError(f"{name} must be a list of whole numbers from 0 to {config.vocab_size - 1}")
    return [int(token) for token in ids]


def with_system(messages: Any, system: str | None) -> Any:
    """Put the system message first, unless the conversation has its own."""
    if system is None or not isinstance(messages, list):
        return messages
    has_own = any(isinstance(message, Mapping) and message.get("role") == "system" for message in messages)
    return messages if has_own else [{"role": "system", "content": system}, *messages]


def shorten(ids: list[int], most: int | None) -> tuple[list[int], int]:
    """Cut from the middle: instructions tend to open a prompt, and the question to end it."""
    if most is None or len(ids) <= most:
        return ids, 0
    head = most // 2
    return ids[:head] + ids[head - most :], len(ids) - most


def writing_row(request: Request, tokenizer: Tokenizer, config: Config, ids: list[int], seam: str | None) -> Row:
    if len(ids) >= config.context_length:
        raise ValueError(
            f"the prompt has {len(ids)} tokens, which leaves no room in the model's context of "
            f"{config.context_length}; shorten it or set max_prompt_tokens"
        )
    limit = min(len(ids) + request.max_new_tokens, config.context_length)
    row = Row(request, tokenizer, list(ids), len(ids), limit, strip_space=seam == "owed")
    row.logprobs = [] if request.logprobs is not None or request.num_beams > 1 else None
    if request.constraint:
        row.guide, row.strip_space = guide_for(request, tokenizer, seam)
        row.state = row.guide.start
        needed = len(row.guide.closing(row.state))
        if needed > row.room:
            raise ValueError(f"a valid text takes {needed} tokens, with room for only {row.room}; raise max_new_tokens")
        row.write_forced(row.guide)
    elif row.room == 0:
        row.finish_reason = "length"
    return row


def guide_for(request: Request, tokenizer: Tokenizer, seam: str | None) -> tuple[Guide, bool]:
    """The guide for the request's constraint, and whether it lets a space of the seam come first."""
    assert request.constraint is not None
    source = getattr(request, request.constraint)
    try:  # as text, equal constraints are equal keys, and rows share one guide with all its cached masks
        key = source if isinstance(source, type) else json.dumps(source)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{request.constraint} cannot be written as JSON: {error}") from None
    return cached_guide(request.constraint, key, tokenizer, seam)


@lru_cache(maxsize=16)  # few, as a guide that has seen many states holds many masks
def cached_guide(kind: str, key: str | type, tokenizer: Tokenizer, seam: str | None) -> tuple[Guide, bool]:
    source: Any = json.loads(key) if isinstance(key, str) else key
    grammar = (from_regex if kind == "regex" else from_choices if kind == "choices" else from_schema)(source)
    spaced = seam == "owed" or (seam == "optional" and not grammar.can_start_with_space())
    if spaced:
        grammar = grammar.after_space(optional=seam == "optional")
    return Guide(grammar, tokenizer.token_bytes, tokenizer.eos_ids, tokenizer.encode_continuation), spaced


def scoring_row(request: Request, tokenizer: Tokenizer, config: Config, ids: list[int], given: list[int]) -> Row:
    """A row whose text is written already, so that all it lacks is the log-probabilities."""
    total = len(ids) + len(given)
    if total > config.context_length:
        raise ValueError(f"with its continuation the prompt has {total} tokens; the context is {config.context_length}")
    row = Row(request, tokenizer, list(ids), len(ids), total, logprobs=[], finish_reason="stop")
    row.tokens += given
    return row


def score_task(request: Request, continuation: Any, tokenizer: Tokenizer, config: Config) -> Task:
    is_text = isinstance(continuation, str)
    heal = request.token_healing and is_text and continuation != ""
    request = replace(request, token_healing=heal, logprobs=0, num_beams=1, rank_choices=False, json_schema=None)
    try:
        ids, seam = encode_prompt(request, tokenizer, config)
        ids, tokens_cut = shorten(ids, request.max_prompt_tokens)
        if is_text:
            continuation = tokenizer.encode_continuation(" " * (seam == "owed") + continuation)
        given = checked_ids(continuation, "a continuation that is not text", config)
        return Task(request, [scoring_row(request, tokenizer, config, ids, given)], tokens_cut)
    except ValueError as error:
        raise ValueError(f"pair {request.index}: {error}") from None


def choice_rows(request: Request, tokenizer: Tokenizer, config: Config, ids: list[int], seam: str | None) -> list[Row]:
    """A scoring row for each way to write each choice: with the seam's space, without it, or both."""
    if not request.choices:
        raise ValueError("rank_choices needs choices")
    if any(choice.startswith(" ") for choice in request.choices) and seam == "optional":
        seam = None
    spaces = {"owed": [" "], "optional": [" ", ""], None: [""]}[seam]
    rows = []
    for choice in dict.fromkeys(request.choices):
        for space in spaces if choice else [""]:
            row = scoring_row(request, tokenizer, config, ids, tokenizer.encode_continuation(space + choice))
            row.written = choice.encode()
            rows.append(row)
    return rows


def rank(rows: list[Row]) -> Result:
    """The likeliest choice, with the probabilities of all."""
    if failed := [row for row in rows if row.error is not None]:
        return failed[0].result()
    logprobs = torch.tensor([sum(row.logprobs or []) for row in rows], dtype=torch.float64)
    probs = logprobs.softmax(0).tolist()
    # "not" is always likelier than "not sure", which starts with it. So a choice gives up what longer ones claim.
    own = {tuple(row.tokens[row.n_prompt :]): prob for row, prob in zip(rows, probs, strict=True)}
    for spelling in sorted(own, key=len, reverse=True):
        for size in range(len(spelling)):
            if spelling[:size] in own:
                own[spelling[:size]] -= own[spelling]
    probs = [max(own[tuple(row.tokens[row.n_prompt :])], 0.0) for row in rows]
    by_choice = dict.fromkeys((row.text() for row in rows), 0.0)
    for row, prob in zip(rows, probs, strict=True):
        by_choice[row.text()] += prob / sum(probs)
    best, _ = max(zip(rows, probs, strict=True), key=lambda pair: (by_choice[pair[0].text()], pair[1]))
    return replace(best.result(), choice_probs=by_choice)
