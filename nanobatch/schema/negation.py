"""The "not" of JSON Schema, which `oneOf` and `if` need as well.

A "not" is dropped where the shape provably rules the schema out. Otherwise it becomes the ways to break that schema,
each a schema of its own. Ways that we cannot state are left out, and if those are all there is, we refuse.
Those schemas have five keywords of our own: "none of" some schemas, "barred" values, "not pattern", "fractional" for
a number that is not whole, and "unnamed key" for an object that has at least one.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

from nanobatch.schema.logic import (
    KEYWORDS_OF_TYPE,
    MAX_SHAPES,
    TYPES,
    Place,
    Shape,
    constants_of,
    has_form,
    has_free_keys,
    is_impossible,
    multiply_out,
    names_of,
    places_for_key,
    product,
    required_of,
    type_of,
    types_of,
    values_of,
)

UNSTATED = {"multipleOf", "uniqueItems", "unevaluatedItems", "unevaluatedProperties"}  # we know no way to break these


def shapes_of(places: Shape) -> list[Shape]:
    """The shapes for a value that must satisfy all the places, with nothing left to negate."""
    done: list[Shape] = []
    todo: list[tuple[Shape, Shape]] = [(shape, ()) for shape in reversed(multiply_out(places))]
    while todo:
        shape, broken = todo.pop()
        negated = values_of(shape, "not") + [other for others in values_of(shape, "none of") for other in others]
        unmet = next((other for other in negated if other not in broken and not rules_out(shape, other)), None)
        if unmet is None:
            done.append(shape)
            continue
        ways = [way for schema in ways_to_break(unmet, shape) for way in multiply_out((unmet.derive(schema),))]
        narrower = [joined for joined in product([shape], ways, unmet) if not is_impossible(joined)]
        if not narrower and (keyword := next(unstated_in(unmet, shape), None)):
            raise cannot_negate(unmet, f"its {keyword!r} cannot be negated")
        todo += [(joined, (*broken, unmet)) for joined in reversed(narrower)]
        if len(done) + len(todo) > MAX_SHAPES:
            raise cannot_negate(unmet, f"it takes more than {MAX_SHAPES:,} alternatives")
    return done


def cannot_negate(place: Place, reason: str) -> ValueError:
    return ValueError(f"'oneOf', 'not' or 'if' needs values that break the schema at {place.pointer}, but {reason}")


def rules_out(shape: Shape, other: Place, depth: int = 0) -> bool:
    """True if no value that we write for the shape can satisfy `other`. False may only mean that we see no proof."""
    return all(clash(shape, tuple(p for p in theirs if not p.is_derived), depth) for theirs in multiply_out((other,)))


def clash(ours: Shape, theirs: Shape, depth: int) -> bool:
    types = types_of(ours + theirs)
    if (constants := constants_of(ours + theirs)) is not None:
        types = frozenset(map(type_of, constants.values()))
    if types != {"object"}:
        return not types
    if depth == 0 and not has_free_keys(ours) and not set(required_of(theirs)) <= set(names_of(ours)):
        return True  # they need a key that we never write
    if depth == 3 or values_of(ours + theirs, "patternProperties"):
        return False
    for key in dict.fromkeys(required_of(ours + theirs)):  # such a key is there, or they are not satisfied anyway
        our_values = multiply_out(places_for_key(ours, key, set()))
        their_places = places_for_key(theirs, key, set())
        if all(any(rules_out(value, place, depth + 1) for place in their_places) for value in our_values):
            return True
    return False


OPPOSITES = {"minimum": "exclusiveMaximum", "maximum": "exclusiveMinimum"}
OPPOSITES |= {exclusive: bound for bound, exclusive in OPPOSITES.items()}


def relevant(place: Place, shape: Shape) -> Iterator[tuple[str, Any, str | None]]:
    """Each keyword with its value and its type, unless we do not write that type or `type` already covers it."""
    types = types_of(shape) & types_of((place,))
    for keyword, value in place.keywords.items():
        kind = next((kind for kind in KEYWORDS_OF_TYPE if keyword in KEYWORDS_OF_TYPE[kind]), None)
        if not kind or kind in types or (kind == "number" and "integer" in types):
            yield keyword, value, kind


def unstated_in(place: Place, shape: Shape) -> Iterator[str]:
    return (keyword for keyword, _, _ in relevant(place, shape) if keyword in UNSTATED)


def ways_to_break(place: Place, shape: Shape) -> Iterator[Any]:
    """Schemas for values of the shape that do not satisfy the place. A format breaks nothing: it may go unchecked."""
    keywords, types = place.keywords, types_of(shape) & types_of((place,))
    for keyword, value, kind in relevant(place, shape):
        if keyword == "type":
            if "integer" in types and "number" not in types and "number" in types_of(shape):
                yield {"type": "number", "fractional": True}
            yield {"type": list(TYPES - types_of((place,)) - ({"number"} if "integer" in value else set()))}
        elif keyword in ("enum", "const"):
            yield {"barred": value if keyword == "enum" else [value]}
        elif keyword == "not":
            yield {"allOf": [value]}
        elif keyword in ("$ref", "allOf"):
            yield from ({"not": part} for part in (value if keyword == "allOf" else [place.follow(value)]))
        elif keyword in ("anyOf", "oneOf"):
            yield {"none of": value}
            yield from ({"allOf": list(two)} for two in itertools.combinations(value, 2) if keyword == "oneOf")
        elif keyword in ("then", "else") and "if" in keywords:
            yield {"allOf": [keywords["if"] if keyword == "then" else keywords["if"].negation], "not": value}
        elif keyword in OPPOSITES:
            yield {"type": kind, OPPOSITES[keyword]: value}
        elif kind and keyword.startswith("max"):
            yield {"type": kind, keyword.replace("max", "min"): value + 1}
        elif kind and keyword.startswith("min"):
            yield {"type": kind, keyword.replace("min", "max"): value - 1} if value else False
        elif keyword == "pattern":
            yield {"type": kind, "not pattern": value}
        elif kind == "array":
            yield from ({"type": kind} | way for way in ways_for_array(keywords, keyword, value))
        elif kind == "object":
            yield from ({"type": kind} | way for way in ways_for_object(keywords, keyword, value, shape))


def ways_for_array(keywords: dict[str, Any], keyword: str, value: Any) -> Iterator[dict[str, Any]]:
    def at(index: int, item: Place) -> dict[str, Any]:
        item.document.spend(index, item)
        return {"minItems": index + 1, "prefixItems": [True] * index + [item.negation]}

    if keyword == "prefixItems":
        yield from (at(i, item) for i, item in enumerate(value))
    elif keyword == "items" and value.keywords:
        yield at(len(keywords["prefixItems"]), value) if "prefixItems" in keywords else {"contains": value.negation}
    elif keyword == "contains":
        if least := keywords.get("minContains", 1):
            yield {"contains": value, "minContains": 0, "maxContains": least - 1}
        if "maxContains" in keywords:
            yield {"contains": value, "minContains": keywords["maxContains"] + 1}


def ways_for_object(keywords: dict[str, Any], keyword: str, value: Any, shape: Shape) -> Iterator[dict[str, Any]]:
    """Among keys without a name we cannot single one out, so there all of them break the schema."""
    is_free, names = has_free_keys(shape), dict.fromkeys(names_of(shape))
    if keyword == "required":
        yield from ({"properties": {key: False}} for key in value)
    elif keyword == "properties":
        for key in value if is_free else [key for key in value if key in names]:
            yield {"required": [key], "properties": {key: value[key].negation}}
    elif keyword == "additionalProperties" and value.keywords:
        theirs = {kind: dict.fromkeys(keywords.get(kind, ()), False) for kind in ("properties", "patternProperties")}
        for key in [key for key in names if key not in theirs["properties"] and not theirs["patternProperties"]]:
            yield {"required": [key], "properties": {key: value.negation}}
        if is_free:
            named = {"properties": dict.fromkeys([*names, *theirs["properties"]], True), "unnamed key": True}
            yield theirs | named | {"additionalProperties": value.negation}
        if theirs["patternProperties"]:
            yield theirs | {"minProperties": 1, "additionalProperties": value.negation}
    elif keyword == "patternProperties":
        for pattern, item in value.items():
            yield {"minProperties": 1, "patternProperties": {pattern: item.negation}, "additionalProperties": False}
    elif keyword == "propertyNames":
        yield {"minProperties": 1, "propertyNames": value.negation}
    elif keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
        for key, needs in value.items():
            is_list = has_form(needs.schema, "a list of strings")
            yield {"required": [key], "not": {"required": needs.schema} if is_list else needs}
