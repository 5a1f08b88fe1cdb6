"""From the text of a JSON answer to its value. A success has passed the checks that no grammar can make."""

import json
from dataclasses import replace
from typing import Any

from request import Result
from schema import is_python_type, validated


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
