"""From a request's constraint to its Guide, which all rows with that constraint share."""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from request import Request
from schema import Grammar, Guide, from_choices, from_gbnf, from_regex, from_schema, is_python_type
from task.healing import MAY_SPACE
from tokenizer import Tokenizer

COMPILERS: dict[str, Callable[[Any], Grammar]] = {
    "regex": from_regex,
    "choices": from_choices,
    "json_schema": from_schema,
    "grammar": from_gbnf,
}


def guide_for(request: Request, tokenizer: Tokenizer, boundary: str = "") -> tuple[Guide, bool]:
    """The guide for the request's constraint, after the boundary with the prompt; and whether that is a space."""
    assert request.constraint is not None
    source = getattr(request, request.constraint)
    try:  # as text, equal constraints are equal keys, and rows share one guide with all its cached masks
        key = source if is_python_type(source) else json.dumps(source)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{request.constraint} cannot be written as JSON: {error}") from None
    return cached_guide(request.constraint, key, tokenizer, boundary)


@lru_cache(maxsize=16)  # few, as a guide that has seen many states holds many masks
def cached_guide(kind: str, key: Any, tokenizer: Tokenizer, boundary: str) -> tuple[Guide, bool]:
    source: Any = json.loads(key) if isinstance(key, str) else key
    grammar = COMPILERS[kind](source)
    spaced = boundary == " " or (boundary == MAY_SPACE and not grammar.can_start_with_space())
    if spaced:
        grammar = grammar.after_space(optional=boundary == MAY_SPACE)
    elif boundary.isspace():
        grammar = grammar.after_space(optional=False, space=boundary)
    return Guide(grammar, tokenizer.token_bytes, tokenizer.eos_ids, tokenizer.encode_continuation), spaced
