"""A request's constraint: the Guide that its rows share, and the checks on an answer that no grammar can make."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from nanobatch.decode.healing import MAY_SPACE
from nanobatch.request.options import Request
from nanobatch.request.result import Result
from nanobatch.request.token_text import encode_continuation
from nanobatch.schema import Guide, from_choices, from_gbnf, from_regex, from_schema
from nanobatch.schema.automaton import Grammar
from nanobatch.schema.logic import FORM_OF
from nanobatch.schema.python_types import is_python_type, validated
from nanobatch.tokenizer import Tokenizer

COMPILERS: dict[str, Callable[[Any], Grammar]] = {
    "regex": from_regex,
    "choices": from_choices,
    "json_schema": from_schema,
    "grammar": from_gbnf,
}
ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "definitions"}


# `seam` is the white space at the boundary between prompt and text (see healing.py).
def guide_for(request: Request, tokenizer: Tokenizer, seam: str = "") -> tuple[Guide, bool]:
    """The guide for the request's constraint, after `seam`; and whether that is a space, to strip from the text."""
    assert request.constraint is not None
    source = getattr(request, request.constraint)
    if request.journal_version > 1:
        check_schema(request.json_schema)
    try:  # as text, equal constraints are equal keys, and rows share one guide with all its cached masks
        key = source if is_python_type(source) else json.dumps(source)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{request.constraint} cannot be written as JSON: {error}") from None
    return cached_guide(request.constraint, key, tokenizer, seam)


def check_schema(schema: Any) -> None:
    """JSON Schema ignores unknown keys, so a sketch of the answer, such as {"city": "string"}, would allow anything."""
    if not isinstance(schema, dict) or schema.keys() & FORM_OF.keys():
        return
    for key in map(str, schema):
        if key not in ANNOTATIONS and not key.startswith("$"):
            name = json.dumps(key[:40], ensure_ascii=False)
            cure = f'{{"type": "object", "properties": {{{name}: {{"type": "string"}}}}, "required": [{name}]}}'
            raise ValueError(f"json_schema has no keyword that limits the answer; for a field {name}, write {cure}")


@lru_cache(maxsize=16)  # few, as a guide that has seen many states holds many masks
def cached_guide(kind: str, key: Any, tokenizer: Tokenizer, seam: str) -> tuple[Guide, bool]:
    source: Any = json.loads(key) if isinstance(key, str) else key
    grammar = COMPILERS[kind](source)
    spaced = seam == " " or (seam == MAY_SPACE and not grammar.can_start_with_space())
    if spaced:
        grammar = grammar.after_space(optional=seam == MAY_SPACE)
    elif seam.isspace():
        grammar = grammar.after_space(optional=False, space=seam)
    return Guide(grammar, tokenizer.token_bytes, tokenizer.eos_ids, partial(encode_continuation, tokenizer)), spaced


def with_value(result: Result, schema: Any) -> Result:
    """The result with `json` and `parsed`, or a failed one in its place."""
    if schema is None or result.text is None:
        return result
    try:
        value = json.loads(result.text, object_pairs_hook=without_repeats)
        parsed = validated(schema, result.text) if is_python_type(schema) else None
    except (ValueError, RecursionError) as error:
        # It keeps its tokens and log-probabilities, from which a trainer learns what not to write.
        return replace(result, text=None, finish_reason="error", error=f"{error}; the model wrote {result.text!r:.200}")
    if result.finish_reason == "stop":  # otherwise its ending is not the model's
        result.json, result.parsed = value, parsed
    return result


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"an object repeats the key {key!r:.80}")
        found[key] = value
    return found
