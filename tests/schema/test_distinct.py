"""No key or item twice: masks held against the list of all valid texts, and against models that like to repeat."""

import itertools
import json
import random

import numpy as np
import pydantic
import pytest
from test_constrain import naive_mask
from test_schema import assert_writes_valid, dumps, random_texts, stubborn_text, validator_for, without_repeats

from nanobatch.schema import Guide, from_schema

WORDS = [
    '["',
    '",',
    ' "',
    '", "',
    '"]',
    'a"',
    'a",',
    'b", "a',
    '"a", "a"',
    "ab",
    '":',
    "],",
    "], [",
    "1,",
    "true,",
    ", ",
]
PIECES = [b"", *(bytes([byte]) for byte in range(128)), *(word.encode() for word in WORDS), b"a"]
EOS = 0


def a_set(items, **more):
    return {"type": "array", "items": items, "uniqueItems": True} | more


def lists_of(values, most):
    return [list(items) for n in range(most + 1) for items in itertools.product(values, repeat=n)]


def objects_of(keys, values):
    orders = [order for n in range(len(keys) + 1) for order in itertools.permutations(keys, n)]
    return [dict(zip(o, items, strict=True)) for o in orders for items in itertools.product(values, repeat=len(o))]


WORD, BOOLEAN = {"enum": ["a", "ab", "b"]}, {"type": "boolean"}
MAP = {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "additionalProperties": {"const": 1}}
FINITE = {  # a schema, and values among which are all its valid ones
    "words": (a_set(WORD), lists_of(WORD["enum"], 3)),
    "at least two": (a_set(WORD, minItems=2), lists_of(WORD["enum"], 3)),
    "one that it contains": (a_set(WORD, contains={"const": "b"}, maxItems=2), lists_of(WORD["enum"], 3)),
    "numbers that start alike": (a_set({"enum": [1, 11, True]}, minItems=3), lists_of([1, 11, True], 3)),
    "short strings": (a_set({"type": "string", "pattern": '^[a"]?$'}), lists_of(["", "a", '"'], 3)),
    "sets of sets": (a_set(a_set(BOOLEAN), maxItems=3), lists_of(lists_of([True, False], 2), 3)),
    "a tuple": (a_set(False, prefixItems=[BOOLEAN, BOOLEAN]), lists_of([True, False], 2)),
    "keys": (MAP | {"propertyNames": WORD}, objects_of(WORD["enum"], [1])),
    "enough keys": (MAP | {"propertyNames": WORD, "minProperties": 3}, objects_of(WORD["enum"], [1])),
    "objects in any order": (a_set(MAP), lists_of(objects_of("ab", [1]), 4)),
    "a branch that allows repeats": (
        {"anyOf": [a_set(WORD), {"type": "array", "items": {"const": "a"}, "maxItems": 3}]},
        lists_of(WORD["enum"], 3),
    ),
}


@pytest.mark.parametrize("name", FINITE)
def test_masks_allow_exactly_the_starts_of_valid_texts(name):
    schema, values = FINITE[name]
    texts = {dumps(value).encode() for value in filter(validator_for(schema).is_valid, values)}
    starts = {text[:n] for text in texts for n in range(len(text) + 1)}
    guide = Guide(from_schema(schema), PIECES, [EOS])
    for start in sorted(starts):
        state = guide.automaton.read(guide.start, start)
        expected = [start in texts, *(start + piece in starts for piece in PIECES[1:])]
        assert guide.mask(state).tolist() == expected, start
        assert start + b"".join(PIECES[token] for token in guide.closing(state)) in texts
        assert start + b"".join(PIECES[token] for token in guide.forced(state)) in starts


@pytest.mark.parametrize("schema", [{}, a_set({}), a_set({"type": "number"}, minItems=2), a_set({"maxLength": 1})])
def test_masks_equal_trying_each_token(schema):
    guide, rng = Guide(from_schema(schema), PIECES, [EOS]), random.Random(0)
    likely = np.array([len(piece) > 1 or piece in b'"[]{},:a10. ' for piece in PIECES])
    for _ in range(6):
        state = guide.start
        for _ in range(25):
            mask = guide.mask(state)
            assert mask.tolist() == naive_mask(guide.automaton, state, PIECES, [EOS])
            state = guide.advance(state, rng.choice(np.flatnonzero(mask & likely if (mask & likely).any() else mask)))
    assert_writes_valid(schema)


@pytest.mark.parametrize(
    "text",
    [
        "[1, 1.0]",
        "[0.50, 0.5]",
        "[0, -0.0]",
        "[0.1, 0.10000000000000000001]",
        "[1e+22, 10000000000000000000000]",
        '[{"a": 1, "b": [2]}, {"b": [2.0], "a": 1}]',
        '["\\\\", "]", "\\\\"]',
        '[{"a": {"b": 1, "b": 2}}]',
    ],
)
def test_equal_values_are_repeats_however_they_are_spelled(text):
    assert not from_schema(a_set({"anyOf": [{}, {"const": 1e22}]})).matches(text)


def test_values_that_only_look_alike_are_not():
    values = [1, True, "1", [1], 1.5, 10, 0, False, "", ", ", {"a": 1}, {"a": {"a": 1}}, [1, 1], [], {}]
    assert from_schema(a_set({})).matches(dumps(values))


def test_a_model_that_always_writes_the_same_is_made_to_differ():
    favourites = [b'"', b","]
    schema = {"type": "object", "additionalProperties": {"const": 1}}
    assert len(json.loads(stubborn_text(schema, favourites, 150), object_pairs_hook=without_repeats)) > 5
    numbers = json.loads(stubborn_text(a_set({"type": "number"}), [b".", b"3", b","], 150))
    assert len(set(numbers)) == len(numbers) > 5


def test_the_closing_fills_a_quota_without_repeats():
    assert len(set(json.loads(stubborn_text(a_set({"type": "string"}, minItems=30), [], 0)))) == 30
    assert len(json.loads(stubborn_text({"type": "object", "minProperties": 12}, [], 0))) == 12


def test_a_set_that_cannot_be_filled_is_never_begun():
    grammar = from_schema({"type": "object", "properties": {"a": a_set(BOOLEAN, minItems=3), "b": {}}})
    assert not grammar.automaton.read(grammar.automaton.start, b'{"a') and grammar.matches('{"b": 1}')


def test_the_rule_holds_after_the_space_at_the_boundary_and_in_constants():
    assert not from_schema(a_set(WORD)).after_space(optional=False).matches(' ["a", "a"]')
    grammar = from_schema({"enum": [[1, 1], [1, 2]], "uniqueItems": True})
    assert grammar.matches("[1, 2]") and not grammar.matches("[1, 1]")


def test_a_pydantic_set():
    class Post(pydantic.BaseModel):
        tags: set[str] = pydantic.Field(min_length=2)
        stars: frozenset[int]

    for text in random_texts(Post, 15, steps=80):
        assert len(Post.model_validate_json(text).tags) == len(json.loads(text)["tags"])
