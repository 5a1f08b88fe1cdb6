"""How results are written as JSON Lines."""

import hashlib
import json
import math
import re
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from nanobatch.request.options import Request
from nanobatch.request.result import Result

Json = dict[str, Any]

# Valid inside a JSON string, but half a surrogate pair has no UTF-8, and some readers end a line at the others.
NEEDS_ESCAPE = re.compile("[\x85\u2028\u2029\ud800-\udfff]")
# The first three are for trainers, `parsed` repeats `json`, and what was cached depends on the rows that ran before.
UNWRITTEN = ("prompt_ids", "token_ids", "sampling_logprobs", "parsed", "cached_tokens")
RESULT_KEYS = {*(field.name for field in fields(Result)), "input"}  # any other key of a line is a reader's


def result_fields(result: Result, request: Request, row: Any) -> Json:
    """The fields that apply to this result, and the row that it came from."""
    has_json = request.json_schema is not None and result.finish_reason == "stop"
    written = {
        name: value
        for name, value in vars(result).items()
        if name not in UNWRITTEN and (value is not None or name == "text" or (name == "json" and has_json))
    }
    return written | {"input": row}


def has_failed(line: Json) -> bool:
    """For a line of output, be it ours or OpenAI's."""
    return line.get("error") is not None


def json_line(value: Any) -> str:
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError:
        text = json.dumps(finite(value), ensure_ascii=False)
    return NEEDS_ESCAPE.sub(lambda match: f"\\u{ord(match[0]):04x}", text) + "\n"


def finite(value: Any) -> Any:
    """JSON has no NaN and no infinity, so they become null."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def row_hash(row: Any) -> int:
    """Of the row as a result carries it under `input`. Journals hold these, so this must never change."""
    return int.from_bytes(hashlib.sha256(json_line(row).encode()).digest()[:8])


def rows_digest(hashes: Iterable[int]) -> str:
    digest = hashlib.sha256()
    for value in hashes:
        digest.update(value.to_bytes(8))
    return digest.hexdigest()
