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


# `seam` is the white space at the boundary between prompt and text (see healing.py).
def guide_for(request: Request, tokenizer: Tokenizer, seam: str = "") -> tuple[Guide, bool]:
    """The guide for the request's constraint, after `seam`; and whether that is a space, to strip from the text."""
    assert request.constraint is not None
    source = getattr(request, request.constraint)
    try:  # as text, equal constraints are equal keys, and rows share one guide with all its cached masks
        key = source if is_python_type(source) else json.dumps(source)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{request.constraint} cannot be written as JSON: {error}") from None
    return cached_guide(request.constraint, key, tokenizer, seam)


@lru_cache(maxsize=16)  # few, as a guide that has seen many states holds many masks
def cached_guide(kind: str, key: Any, tokenizer: Tokenizer, seam: str) -> tuple[Guide, bool]:
    source: Any = json.loads(key) if isinstance(key, str) else key
    grammar = COMPILERS[kind](source)
    spaced = seam == " " or (seam == MAY_SPACE and not grammar.can_start_with_space())
    if spaced:
        grammar = grammar.after_space(optional=seam == MAY_SPACE)
    elif seam.isspace():
        grammar = grammar.after_space(optional=False, space=seam)
    return Guide(grammar, tokenizer.token_bytes, tokenizer.eos_ids, tokenizer.encode_continuation), spaced
