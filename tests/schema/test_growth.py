"""The lines that run for a token do not grow with the text or the constraint; and the shortcuts are exact."""

import itertools
import json
import random
import sys

import numpy as np
import pytest
from test_constrain import EOS, PIECES, spelled
from test_schema import assert_writes_valid

from nanobatch.schema import Guide, from_choices, from_gbnf, from_regex, from_schema

rng = random.Random(0)
WORDS = list(dict.fromkeys("".join(rng.choices("abc", k=9)) for _ in range(500)))
NUMBER, STRING = {"type": "integer", "minimum": 0, "maximum": 999}, {"type": "string"}


def array(items, n, **more):
    return {"type": "array", "items": items, "minItems": n, "maxItems": n} | more


def record(keys, required):
    return {"type": "object", "properties": dict.fromkeys(keys, NUMBER), "required": keys if required else []}


def nested(n):
    schema, value = NUMBER, 1
    for _ in range(n):
        schema, value = array(schema, 1), [value]
    return schema, value


SCHEMAS = {  # a small size, and for a size the schema and a value
    "required keys": (15, lambda n: (record(WORDS[:n], True), dict.fromkeys(WORDS[:n], 1))),
    "optional keys": (25, lambda n: (record(WORDS[:n], False), dict.fromkeys(WORDS[:n], 1))),
    "unnamed keys": (15, lambda n: ({"additionalProperties": NUMBER}, dict.fromkeys(WORDS[:n], 1))),
    "a long array": (40, lambda n: (array(NUMBER, n), [7] * n)),
    "a long string": (100, lambda n: (STRING | {"minLength": n}, "a" * n)),
    "deep nesting": (20, nested),
    "a large enum": (30, lambda n: (array({"enum": WORDS[:n]}, n), WORDS[:n])),
    "a large set": (15, lambda n: (array(STRING, n, minItems=0, uniqueItems=True), WORDS[:n])),
    "a whole enum as a set": (30, lambda n: (array({"enum": WORDS[:n]}, n, minItems=0, uniqueItems=True), WORDS[:n])),
    "distinct numbers": (8, lambda n: (array(NUMBER, n, uniqueItems=True), list(range(500, 500 + n)))),
    "many sets": (8, lambda n: (array(array(NUMBER, 3, uniqueItems=True), n), [[5, 6, 7]] * n)),
}


def lines_for_a_token(grammar, text):
    """The calls that a row makes, with so little room that each long ending is counted in tokens."""
    guide, lines = Guide(grammar, PIECES, [EOS]), itertools.count()
    state, tokens = guide.start, guide.vocabulary.spell(text.encode())

    def trace(*_):
        next(lines)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        for token in tokens:
            assert guide.mask(state)[token]
            state = guide.advance(state, token)
            guide.can_close(state, 24)
            guide.closing(state, most=1)
            guide.forced(state)
    finally:
        sys.settrace(before)
    assert guide.is_complete(state)
    return next(lines) / len(tokens)


@pytest.mark.parametrize("name", SCHEMAS)
def test_five_times_the_schema_is_not_more_work_for_a_token(name):
    n, make = SCHEMAS[name]
    small, large = (
        lines_for_a_token(from_schema(schema), json.dumps(value)) for schema, value in map(make, (n, 5 * n))
    )
    assert large < 1.7 * small


def test_readings_that_double_with_each_byte_share_their_stacks():
    grammar = from_gbnf('root ::= "a" root "b" | [a-z] root "c" | "."')
    small, large = (lines_for_a_token(grammar, "a" * n + "." + "bc" * (n // 2)) for n in (30, 150))
    assert large < 1.7 * small


@pytest.mark.parametrize(
    "grammar",
    [
        from_regex("(ab|aaaa| a){70,90}(positive|no|n/a)"),
        from_choices([*WORDS[:50], "positive"]),
        from_schema(array(record(["ab", "abc"], True), 5, uniqueItems=True)),
        from_schema({"additionalProperties": array(STRING, 3, uniqueItems=True), "minProperties": 4, "type": "object"}),
        from_gbnf('root ::= "a" root "b" | [a-z] root "ab" | "."'),
    ],
)
def test_can_close_knows_the_length_of_the_closing(grammar):
    guide, fresh, rng = Guide(grammar, PIECES, [EOS]), Guide(grammar, PIECES, [EOS]), random.Random(0)
    state, tokens, closings = guide.start, [], []
    while len(tokens) < 60 and not guide.is_final(state):
        closing = guide.closing(state)
        closings.append((state, closing))
        assert guide.can_close(state, len(closing)) and not guide.can_close(state, len(closing) - 1)
        assert guide.closing(state, most=2) == closing[:2] and grammar.matches(spelled(tokens + closing).decode())
        tokens.append(closing[0] if closing and rng.random() < 0.5 else rng.choice(np.flatnonzero(guide.mask(state))))
        state = guide.advance(state, tokens[-1])
    for state, closing in reversed(closings):  # a closing does not depend on what was cached before
        assert fresh.closing(state) == closing


def test_among_many_choices_the_closing_still_has_the_fewest_tokens():
    guide = Guide(from_choices([f"p{n}x" for n in range(50)] + ["positive"]), PIECES, [EOS])
    assert guide.closing(guide.start) == [PIECES.index(b"positive")]


def test_a_wide_choice_has_the_same_texts_as_a_trie():
    rng = random.Random(0)
    texts = ["".join(text) for n in range(6) for text in itertools.product("abé", repeat=n)]
    for _ in range(5):
        chosen = rng.sample(texts, 120)
        for grammar in from_choices(chosen), from_regex("|".join(chosen) + "|[x]?y"):
            assert set(filter(grammar.matches, texts)) == set(chosen)
    keys = rng.sample(texts, 80)
    grammar = from_schema(record(keys, False))
    for _ in range(200):
        some = sorted(rng.sample(keys, 3), key=keys.index)
        for order in some, some[::-1]:
            assert grammar.matches(json.dumps(dict.fromkeys(order, 1), ensure_ascii=False)) == (order is some)
    assert_writes_valid(record(keys, False) | {"additionalProperties": NUMBER})
    assert_writes_valid(array({"anyOf": [*({"const": key} for key in keys), {"type": "object"}]}, 4, uniqueItems=True))
