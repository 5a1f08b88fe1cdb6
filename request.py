"""What a user asks for (Request) and what comes back (Result).

Each option is declared once, below, with its default, its help and its check. Python keywords,
keys in a prompt's dict and command-line flags all come from this one list.
"""

import difflib
import math
import numbers
import re
import secrets
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import lru_cache
from typing import Any


@dataclass(frozen=True)
class Rule:
    """The values that an option takes."""

    kind: type
    wording: str  # completes "... must be"
    allows: Callable[[Any], bool]


def whole(least: int, most: float = math.inf) -> Rule:
    def allows(value: Any) -> bool:
        return isinstance(value, numbers.Integral) and not isinstance(value, bool) and least <= int(value) <= most

    return Rule(int, f"a whole number, {least} " + ("or more" if most == math.inf else f"to {most}"), allows)


def number(wording: str, in_range: Callable[[float], bool]) -> Rule:
    def allows(value: Any) -> bool:
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        return is_number and abs(value) <= sys.float_info.max and in_range(value)  # NaN fails every comparison

    return Rule(float, wording, allows)


def is_text(value: Any) -> bool:
    """A Python string may hold lone surrogates, which UTF-8 cannot."""
    return isinstance(value, str) and not re.search("[\ud800-\udfff]", value)


def is_texts(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(map(is_text, value))


def is_stops(value: Any) -> bool:
    stops = [value] if isinstance(value, str) else value
    return is_texts(stops) and "" not in stops


SWITCH = Rule(bool, "true or false", lambda value: isinstance(value, bool))
TEXT = Rule(str, "text", is_text)
STOPS = Rule(list, "a non-empty string or a list of them", is_stops)
CHOICES = Rule(list, "a non-empty list of strings", lambda value: is_texts(value) and len(value) > 0)
SCHEMA = Rule(dict, "a JSON Schema or a Pydantic class", lambda value: isinstance(value, dict | bool | type))
FUNCTION = Rule(object, "a function f(row, logits)", callable)
NOT_NEGATIVE = number("a number, 0 or more", lambda x: x >= 0)
POSITIVE = number("a number above 0", lambda x: x > 0)
MASS = number("above 0 and at most 1", lambda x: 0 < x <= 1)
SHARE = number("between 0 and 1", lambda x: 0 <= x <= 1)
EXPONENT = number("between -10 and 10", lambda x: abs(x) <= 10)


def option(default: Any, rule: Rule, help: str) -> Any:
    return field(default=default, metadata={"rule": rule, "help": help})


@dataclass(frozen=True)
class Request:
    # The prompt: exactly one of these three.
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    prompt_ids: list[int] | None = None

    max_new_tokens: int = option(256, whole(0), "most tokens to write; a row also ends at the model's context length")
    max_prompt_tokens: int | None = option(None, whole(1), "cut the middle out of a prompt that is longer than this")
    chat: bool | None = option(None, SWITCH, "wrap a text prompt in the model's chat template")
    system: str | None = option(None, TEXT, "the system message; turns chat on")
    stop: str | list[str] | None = option(None, STOPS, "end at any of these strings, which are left out of the text")
    token_healing: bool = option(True, SWITCH, "let the first new token write the space after a raw prompt")

    temperature: float = option(0.0, NOT_NEGATIVE, "0 takes the likeliest token; higher values sample more freely")
    top_k: int = option(0, whole(0), "sample among the k likeliest tokens; 0 is off")
    top_p: float = option(1.0, MASS, "sample among the likeliest tokens that together hold this much probability")
    min_p: float = option(0.0, SHARE, "drop tokens that are less likely than this share of the likeliest")
    repetition_penalty: float = option(1.0, POSITIVE, "above 1 discourages tokens that are in the prompt or the text")
    seed: int | None = option(None, whole(0), "makes sampling repeatable; drawn and reported if not given")
    n: int = option(1, whole(1, 100_000), "results for each prompt")
    num_beams: int = option(1, whole(1, 1000), "beam search with this many beams; with a temperature, beam sampling")
    length_penalty: float = option(1.0, EXPONENT, "a finished beam scores log-probability / length ** this")
    logprobs: int | None = option(None, whole(0), "report each token's log-probability, and this many likeliest tokens")

    regex: str | None = option(None, TEXT, "the whole text must match this Python regular expression")
    choices: list[str] | None = option(None, CHOICES, "the text must be one of these")
    json_schema: Any = option(None, SCHEMA, "the text must be JSON that is valid under this schema")
    rank_choices: bool = option(False, SWITCH, "score each whole choice instead of decoding, and report probabilities")
    logits_processor: Callable[..., Any] | None = option(None, FUNCTION, "f(row, logits) -> logits, before the mask")

    index: int = 0  # its place in the job
    own_seed: bool = False  # the seed came with the prompt, so its text does not depend on the index
    error: str | None = None  # why it cannot run

    @property
    def constraint(self) -> str | None:
        """The name of the constraint option in use."""
        return next((name for name in CONSTRAINTS if getattr(self, name) is not None), None)

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop or [])


@dataclass
class Result:
    index: int
    sample: int
    text: str | None  # new text only; None after an error
    finish_reason: str  # "stop", "length" or "error"
    prompt_ids: list[int] = field(default_factory=list, repr=False)
    token_ids: list[int] = field(default_factory=list, repr=False)  # with the final EOS, if there was one
    prompt_tokens: int = 0
    completion_tokens: int = 0
    # The rest are None where they do not apply.
    error: str | None = None
    prompt_tokens_cut: int | None = None
    seed: int | None = None
    logprobs: list[float] | None = None
    top_logprobs: list[list[dict[str, Any]]] | None = None  # for each token, the likeliest: {id, text, logprob}
    score: float | None = None
    choice_probs: dict[str, float] | None = None
    json: Any = None


OPTIONS = {option.name: option for option in fields(Request) if option.metadata}
PROMPT_KEYS = ("prompt", "messages", "prompt_ids")
CONSTRAINTS = ("regex", "choices", "json_schema")
ALIASES = {"max_tokens": "max_new_tokens"}


def job_defaults(**options: Any) -> Request:
    """The options of a whole job, as a Request without a prompt. A bad one raises ValueError."""
    for name in options:
        if name not in OPTIONS and name not in ALIASES:
            meant = near_miss(name)
            raise ValueError(f"unknown option {name!r}" + (f"; did you mean {meant!r}?" if meant else ""))
    return with_options(Request(seed=secrets.randbits(32)), options)


def make_request(prompt: Any, index: int, defaults: Request) -> Request:
    """A string, or a dict of a prompt and its own options. A bad one gives a Request with an `error`."""
    request = replace(defaults, index=index)
    try:
        if isinstance(prompt, str):
            return replace(request, prompt=prompt)
        if not isinstance(prompt, Mapping):
            raise ValueError(f"a prompt must be text or a dict, not {type(prompt).__name__}")
        request = with_options(request, prompt)
        given = {key: prompt[key] for key in PROMPT_KEYS if prompt.get(key) is not None}
        if len(given) != 1:
            found = ", ".join(map(str, given or prompt)) or "no keys"
            raise ValueError(f"a row needs exactly one of prompt, messages and prompt_ids; this one has {found}")
        return replace(request, **given, own_seed=prompt.get("seed") is not None)
    except ValueError as error:
        return replace(request, error=str(error))


def with_options(request: Request, given: Mapping[str, Any]) -> Request:
    """The request with the options in `given` checked and laid over its own. Other keys are passed over."""
    changes: dict[str, Any] = {}
    for key, value in given.items():
        name = ALIASES.get(key, key)
        if name not in OPTIONS:
            continue
        if value is None:  # switches off what can be off, and otherwise means "not given"
            if OPTIONS[name].default is None and name != "seed":
                changes[name] = None
            continue
        rule = OPTIONS[name].metadata["rule"]
        if not rule.allows(value):
            raise ValueError(f"{key} must be {rule.wording}, not {value!r:.80}")
        if changes.get(name, value) != value:
            raise ValueError("max_tokens and max_new_tokens mean the same; give only one")
        changes[name] = rule.kind(value) if rule.kind in (int, float) else value  # numpy's numbers become Python's

    constraints = [name for name in CONSTRAINTS if changes.get(name) is not None]
    if len(constraints) > 1:
        raise ValueError(f"give at most one constraint, not {' and '.join(constraints)}")
    if constraints:  # a row's constraint replaces the job's, of whatever kind
        changes = dict.fromkeys(CONSTRAINTS) | changes
    if changes.get("chat") is False:
        changes.setdefault("system", None)
    request = replace(request, **changes)

    if request.system is not None and request.chat is False:
        raise ValueError("system needs the chat template, but chat is off")
    if 1 < request.num_beams < request.n:
        raise ValueError(f"n={request.n} is more than num_beams={request.num_beams}; each result is one beam")
    if request.rank_choices and (request.n > 1 or request.num_beams > 1):
        raise ValueError("rank_choices gives one result, so it does not go with n or num_beams")
    return request


@lru_cache(maxsize=1024)  # the same keys come in every row
def near_miss(key: Any) -> str | None:
    """The option that `key` seems to be a misspelling of."""
    if not isinstance(key, str) or key in OPTIONS or key in ALIASES or key in PROMPT_KEYS:
        return None
    close = difflib.get_close_matches(key.lower().replace("-", "_"), [*OPTIONS, *ALIASES], n=1, cutoff=0.85)
    return close[0] if close else None
