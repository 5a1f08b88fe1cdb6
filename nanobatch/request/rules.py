"""The values that an option may take, each with the words for its error."""

import math
import numbers
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from nanobatch.schema.python_types import is_python_type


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


def is_objects(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, Mapping) for item in value)


def is_ids(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(map(whole(0).allows, value))


def is_bias(value: Any) -> bool:
    """JSON spells the ids as text, and a table gives null for the ids of other rows."""
    return isinstance(value, Mapping) and all(
        re.fullmatch("[0-9]{1,9}", str(token)) and (bias is None or ANY_NUMBER.allows(bias))
        for token, bias in value.items()
    )


def is_hooks(value: Any) -> bool:
    is_layer = whole(-sys.maxsize).allows  # the model's own range is checked once the model is known
    return isinstance(value, Mapping) and all(is_layer(layer) and callable(hook) for layer, hook in value.items())


def is_grammar(value: Any) -> bool:
    """Whether it is meant as one. Its syntax is checked when it is compiled."""
    return is_text(value) and re.search(r"root\s*::=", value) is not None


def is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool) or is_python_type(value)


SWITCH = Rule(bool, "true or false", lambda value: isinstance(value, bool))
TEXT = Rule(str, "text", is_text)
STOPS = Rule(list, "a non-empty string or a list of them", is_stops)
CHOICES = Rule(list, "a non-empty list of strings", lambda value: is_texts(value) and len(value) > 0)
MARKER = Rule(str, "a non-empty string", lambda value: is_text(value) and value != "")
GRAMMAR = Rule(str, "a grammar in GBNF with a root rule, such as: root ::= [0-9]+", is_grammar)
SCHEMA = Rule(dict, "a JSON Schema, a Pydantic class or TypeAdapter, a dataclass or a TypedDict", is_schema)
IDS = Rule(list, "a list of token ids", is_ids)
BIAS = Rule(dict, "a dict from token ids to finite numbers", is_bias)
TOOLS = Rule(list, "a list of dicts, each the JSON description of a tool", is_objects)
VARIABLES = Rule(dict, "a dict with names as keys", lambda value: isinstance(value, Mapping) and is_texts([*value]))
FUNCTION = Rule(object, "a function f(row, logits)", callable)
HOOKS = Rule(object, "a dict from layer numbers to functions f(row, positions, hidden)", is_hooks)
ANY_NUMBER = number("a number", lambda x: True)
PENALTY = number("between -2 and 2", lambda x: abs(x) <= 2)
NOT_NEGATIVE = number("a number, 0 or more", lambda x: x >= 0)
POSITIVE = number("a number above 0", lambda x: x > 0)
MASS = number("above 0 and at most 1", lambda x: 0 < x <= 1)
SHARE = number("between 0 and 1", lambda x: 0 <= x <= 1)
EXPONENT = number("between -10 and 10", lambda x: abs(x) <= 10)
