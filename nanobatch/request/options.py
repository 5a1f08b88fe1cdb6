"""What a user asks for: a prompt and its options.

Each option is declared in Request, with its default, its help and its check. Python keywords, keys in a prompt's dict
and command-line flags all come from this one list.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from datetime import datetime
from typing import Any, TypedDict

from nanobatch.request.rules import (
    BIAS,
    CHOICES,
    EXPONENT,
    FUNCTION,
    GRAMMAR,
    HOOKS,
    IDS,
    MARKER,
    MASS,
    NOT_NEGATIVE,
    PENALTY,
    POSITIVE,
    SCHEMA,
    SHARE,
    STOPS,
    SWITCH,
    TEXT,
    TOOLS,
    VARIABLES,
    Rule,
    whole,
)

MAX_LOGPROBS = 1000  # each is a dict for every token of every row


def option(default: Any, rule: Rule, help: str) -> Any:
    return field(default=default, metadata={"rule": rule, "help": help})


@dataclass(frozen=True, kw_only=True)
class Request:
    # The prompt: exactly one of these three.
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    prompt_ids: list[int] | None = None

    max_new_tokens: int = option(256, whole(0), "most tokens to write; a row also ends at the model's context length")
    min_new_tokens: int = option(0, whole(0), "neither EOS nor a stop ends a row before it has this many tokens")
    max_prompt_tokens: int | None = option(None, whole(1), "cut the middle out of a prompt that is longer than this")
    chat: bool | None = option(None, SWITCH, "wrap a text prompt in the model's chat template")
    system: str | None = option(None, TEXT, "the system message; turns chat on")
    tools: list[dict[str, Any]] | None = option(None, TOOLS, "tools for the chat template to describe")
    chat_template_kwargs: dict[str, Any] | None = option(None, VARIABLES, "variables for the chat template")
    stop: str | list[str] | None = option(None, STOPS, "end at any of these strings, which are left out of the text")
    stop_token_ids: list[int] | None = option(None, IDS, "end at any of these tokens, as at EOS")
    ignore_eos: bool = option(False, SWITCH, "write on past EOS")
    skip_special_tokens: bool = option(True, SWITCH, "leave special tokens out of the text")
    token_healing: bool = option(True, SWITCH, "let the model write the white space that ends a raw prompt")
    thinking: bool | None = option(None, SWITCH, "let a model that can reason do so (default: as its template has it)")
    reasoning_end: str | None = option(None, MARKER, "the model reasons freely up to this marker, then answers")
    max_reasoning_tokens: int | None = option(None, whole(0), "write the marker after this many tokens")

    temperature: float = option(0.0, NOT_NEGATIVE, "0 takes the likeliest token; higher values sample more freely")
    top_k: int = option(0, whole(0), "sample among the k likeliest tokens; 0 is off")
    top_p: float = option(1.0, MASS, "sample among the likeliest tokens that together hold this much probability")
    min_p: float = option(0.0, SHARE, "drop tokens that are less likely than this share of the likeliest")
    repetition_penalty: float = option(1.0, POSITIVE, "above 1 discourages tokens that are in the prompt or the text")
    presence_penalty: float = option(0.0, PENALTY, "taken off the logit of each token that is in the new text")
    frequency_penalty: float = option(0.0, PENALTY, "the same, once for each time that it is there")
    logit_bias: dict[Any, float] | None = option(None, BIAS, "for token ids, a number to add to their logits")
    seed: int | None = option(None, whole(0), "makes sampling repeatable; drawn and reported if not given")
    n: int = option(1, whole(1, 100_000), "results for each prompt, drawn at temperature 1 unless one is given")
    num_beams: int = option(1, whole(1, 1000), "beam search with this many beams; with a temperature, beam sampling")
    length_penalty: float = option(1.0, EXPONENT, "a finished beam scores log-probability / length ** this")
    logprobs: int | None = option(None, whole(0, MAX_LOGPROBS), "report log-probabilities, and this many top tokens")

    regex: str | None = option(None, TEXT, "the whole text must match this Python regular expression")
    choices: list[str] | None = option(None, CHOICES, "the text must be one of these")
    json_schema: Any = option(None, SCHEMA, "the text must be JSON that is valid under this schema")
    grammar: str | None = option(None, GRAMMAR, "the text must follow this context-free grammar, in GBNF")
    rank_choices: bool = option(False, SWITCH, "score each whole choice instead of decoding, and report probabilities")
    logits_processor: Callable[..., Any] | None = option(None, FUNCTION, "f(row, logits) -> logits, before the mask")
    hooks: dict[int, Callable[..., Any]] | None = option(None, HOOKS, "{layer: f(row, positions, hidden)}")

    index: int = 0  # its place in the job
    place: str = ""  # where a file has its row, such as "line 3"
    own_seed: bool = False  # the seed came with the prompt, so its text does not depend on the index
    has_temperature: bool = False  # one was given, if only 0
    now: datetime | None = None  # when the job began, for a chat template that prints the date
    reasoning_start: str = ""  # the marker with which the model may open its reasoning, if the prompt has not
    error: str | None = None  # why it cannot run
    notes: tuple[str, ...] = ()  # what was asked for and will not be done, to warn of
    template: str | None = None  # a job's, from which each row's prompt is made
    holes: tuple[range, ...] = ()  # where in such a prompt the row's own text stands
    journal_version: int = 2  # a job that is resumed keeps the rules that it began with
    max_calls: float = 0  # how many calls of its tools the model may choose to make

    @property
    def constraint(self) -> str | None:
        """The name of the constraint option in use."""
        return next((name for name in CONSTRAINTS if getattr(self, name) is not None), None)

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop or [])

    def noting(self, *notes: str) -> "Request":
        return replace(self, notes=self.notes + notes) if notes else self


OPTIONS = {option.name: option for option in fields(Request) if option.metadata}
PROMPT_KEYS = ("prompt", "messages", "prompt_ids")
CONSTRAINTS = ("regex", "choices", "json_schema", "grammar")
ALIASES = {"max_tokens": "max_new_tokens", "max_completion_tokens": "max_new_tokens", "min_tokens": "min_new_tokens"}


class Options(TypedDict, total=False):
    """The same options as keywords, for editors and type checkers. A test holds the two lists together."""

    max_new_tokens: int | None
    max_tokens: int | None
    max_completion_tokens: int | None
    min_new_tokens: int | None
    min_tokens: int | None
    max_prompt_tokens: int | None
    chat: bool | None
    system: str | None
    template: str | os.PathLike[str] | None
    tools: Sequence[Mapping[str, Any]] | None
    chat_template_kwargs: Mapping[str, Any] | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    skip_special_tokens: bool | None
    token_healing: bool | None
    thinking: bool | None
    reasoning_end: str | None
    max_reasoning_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[Any, float] | None
    seed: int | None
    n: int | None
    num_beams: int | None
    length_penalty: float | None
    logprobs: int | None
    top_logprobs: int | None
    regex: str | None
    choices: Sequence[str] | None
    json_schema: Any
    response_format: Mapping[str, Any] | None
    grammar: str | None
    rank_choices: bool | None
    logits_processor: Callable[..., Any] | None
    hooks: Mapping[int, Callable[..., Any]] | None
