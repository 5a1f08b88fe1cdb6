"""JSON Schema grammars, held against the jsonschema validator in both directions."""

import datetime
import decimal
import ipaddress
import itertools
import json
import math
import random
import re
import uuid
from pathlib import Path
from typing import Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from nanobatch.schema import Guide, from_schema

CASES = [json.loads(line) for line in (Path(__file__).parents[1] / "data/grammars.jsonl").read_bytes().splitlines()]
WORDS = ['{"', '": ', '", "', '"}', '"a"', '"b"', "ab", "true", "null", "99", "[[", "é", "\\n", "aaaaaaaa", "  "]
PIECES = [b"", *(bytes([byte]) for byte in range(256)), *(word.encode() for word in WORDS)]
EOS = 0
LIKELY = np.array([len(piece) > 1 or piece in b'"{}[],.-019abe' for piece in PIECES])
DRAFT_4, DRAFT_7 = "http://json-schema.org/draft-04/schema#", "http://json-schema.org/draft-07/schema#"


def dumps(value):
    return json.dumps(value, ensure_ascii=False)


def validator_for(schema):
    return jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)(schema)


def write(guide, choose, steps):
    """The text from `choose(mask)` at each step, finished by the closing."""
    state, tokens = guide.start, []
    for _ in range(steps):
        if (token := choose(guide.mask(state))) == EOS:
            break
        state, tokens = guide.advance(state, token), [*tokens, token]
    for token in guide.closing(state):
        assert guide.mask(state)[token]
        state, tokens = guide.advance(state, token), [*tokens, token]
    assert guide.mask(state)[EOS]
    return b"".join(PIECES[token] for token in tokens).decode()


def random_texts(schema, n, steps=40):
    guide, rng = Guide(from_schema(schema), PIECES, [EOS]), random.Random(0)

    def choose(mask):
        return int(rng.choice(np.flatnonzero(mask & LIKELY if rng.random() < 0.6 and (mask & LIKELY).any() else mask)))

    return [write(guide, choose, rng.randrange(steps)) for _ in range(n)]


def stubborn_text(schema, favourites, steps):
    """What a model writes that takes its favourite token whenever it may."""
    guide, tokens = Guide(from_schema(schema), PIECES, [EOS]), [PIECES.index(piece) for piece in favourites]
    return write(guide, lambda mask: next((token for token in tokens if mask[token]), int(mask.argmax())), steps)


def without_repeats(pairs):
    assert len(dict(pairs)) == len(pairs), pairs
    return dict(pairs)


def assert_writes_valid(schema, n=10):
    validator = validator_for(schema)
    for text in random_texts(schema, n):
        assert validator.is_valid(json.loads(text, object_pairs_hook=without_repeats)), (schema, text)


@pytest.mark.parametrize("case", [case for case in CASES if "json_schema" in case], ids=lambda case: case["id"])
def test_cases(case):
    if "refuse" in case:
        with pytest.raises(ValueError, match=re.escape(case["refuse"]) or "."):
            from_schema(case["json_schema"])
        return
    grammar = from_schema(case["json_schema"])
    assert [text for text in case["accept"] if not grammar.matches(text)] == []
    assert [text for text in case["reject"] if grammar.matches(text)] == []
    assert_writes_valid(case["json_schema"], n=4)


# ---- Random schemas ----

SCALARS = [None, True, False, -3, 0, 1, 2, 10, -0.5, 1.5, "", "a", "b", "ab", "ba", "abc", '"', "\né"]
SMALL = [None, 1, 1.5, "a"]
VALUES = SCALARS + [list(items) for n in range(3) for items in itertools.product(SMALL, repeat=n)] + [[[1]], [1, 1, 1]]
VALUES += [{}, {"a": {"a": 1, "b": None}, "b": [1]}, *({key: value} for key in "ab" for value in SMALL)]
VALUES += [{"a": first, "b": second} for first in SMALL for second in SMALL]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def random_schema(rng, narrowing, depth=2):
    """Without `narrowing`, only keywords under which every valid one of VALUES can be written."""

    def sub():
        return random_schema(rng, narrowing, depth - 1)

    makers = [
        lambda: {"type": rng.sample(TYPES, rng.randint(1, 4))},
        lambda: {"enum": rng.sample(SCALARS, 6)},
        lambda: {rng.choice(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]): rng.choice([0, 1, 1.5])},
        lambda: {rng.choice(["min", "max"]) + rng.choice(["Length", "Items"]): rng.randint(0, 2)},
        lambda: {"pattern": rng.choice(["a", "^a", "b$", "^(ab|b)*$", "^.?$", '["\n]', "^(?=.*b)(?!b)"])},
    ]
    if depth:
        makers += [
            lambda: {"items": rng.choice([sub(), {"$ref": "#"}])},
            lambda: {"prefixItems": [sub(), sub()]},
            lambda: {"properties": {"a": sub(), "b": sub()}, "required": rng.sample("ab", rng.randint(0, 2))},
            lambda: {rng.choice(["anyOf", "allOf"]): [sub(), sub()]},
            lambda: {"additionalProperties": rng.choice([sub(), False])},
            lambda: {"patternProperties": {rng.choice(["a", "^b$", "."]): sub()}},
            lambda: {"propertyNames": sub(), "maxProperties": rng.randint(0, 3)},
            lambda: {"contains": sub(), "minContains": rng.randint(0, 2)},
        ]
    if narrowing:
        makers += [
            lambda: {"required": [rng.choice("abc")]},
            lambda: {"const": rng.choice(VALUES)},
            lambda: {"minProperties": rng.randint(1, 3)},
            lambda: {"uniqueItems": True, "minItems": rng.randint(0, 3)},
            lambda: {"multipleOf": 2, "minimum": -50, "maximum": 50},
        ]
    if narrowing and depth:
        makers += 2 * [
            lambda: {"oneOf": [sub(), sub(), sub()][rng.randrange(2) :]},
            lambda: {"not": sub()},
            lambda: {"if": sub(), "then": sub(), "else": sub()},
            lambda: {"properties": {rng.choice("abc"): sub()}, "type": "object"},
            lambda: {"dependentRequired": {"a": ["b"]}, "dependentSchemas": {"b": sub()}},
            lambda: {rng.choice(["unevaluatedItems", "unevaluatedProperties"]): rng.choice([sub(), False])},
            lambda: {"contains": sub(), "maxContains": rng.randint(1, 2)},
        ]
    return {key: value for maker in rng.sample(makers, rng.randint(1, 3)) for key, value in maker().items()}


@pytest.mark.parametrize("seed", range(4))
def test_random_schemas_accept_exactly_the_valid_values(seed):
    rng = random.Random(seed)
    for _ in range(40):
        schema = random_schema(rng, narrowing=False)
        valid = [dumps(value) for value in VALUES if validator_for(schema).is_valid(value)]
        try:
            grammar = from_schema(schema)
        except ValueError as error:
            assert "no value can be written" in str(error) and not valid, schema
            continue
        assert [text for text in map(dumps, VALUES) if grammar.matches(text)] == valid, schema
        assert_writes_valid(schema, n=3)


@pytest.mark.parametrize("seed", range(4))
def test_random_schemas_with_logic_never_allow_an_invalid_value(seed):
    rng, n_compiled = random.Random(seed), 0
    for _ in range(60):
        schema = random_schema(rng, narrowing=True)
        try:
            grammar = from_schema(schema)
        except ValueError:
            continue
        n_compiled += 1
        accepted = [value for value in VALUES if grammar.matches(dumps(value))]
        assert all(map(validator_for(schema).is_valid, accepted)), schema
        assert_writes_valid(schema, n=4)
    assert n_compiled >= 25


# ---- Numbers ----

BOUNDS = [0, -0.0, 1, -7, 0.1, 0.3, -2.75, 99.995, 1e-7, 5e-324, 2**53 + 1, 1e22, 1e23, -(10**30), 1.7e308, 10**400]


@pytest.mark.parametrize("keyword", ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"])
def test_texts_next_to_a_bound_are_judged_as_they_parse(keyword):
    for bound in BOUNDS[:-1] if "inimum" in keyword else BOUNDS:
        schema = {"type": "number", keyword: bound}
        grammar, validator, near = from_schema(schema), validator_for(schema), float(min(bound, 1e308))
        floats = [math.nextafter(near, -math.inf), near, math.nextafter(near, math.inf)]
        texts = [f"{decimal.Decimal(x):.{places}f}" for x in floats for places in (1, 17, 20)]
        texts += [str(int(bound) + step) for step in (-1, 0, 1)] + [repr(x) for x in floats]
        for text in texts:
            assert validator.is_valid(json.loads(text)) or not grammar.matches(text), (schema, text)
        for x in floats if 1e-4 < abs(near) < 1e16 else []:
            assert grammar.matches(repr(x)) == validator.is_valid(x), (schema, x)


def test_random_ranges_hold_exactly_their_numbers():
    rng = random.Random(0)
    for _ in range(30):
        low, high = sorted(round(rng.uniform(-1, 1) * 10 ** rng.randint(0, 4), rng.randint(0, 2)) for _ in "ab")
        grammar = from_schema({"type": "number", "minimum": low, "maximum": high})
        for _ in range(100):
            x = round(rng.choice([low, high, 0]) + rng.uniform(-1, 1) * 10 ** rng.randint(-2, 3), rng.choice([None, 3]))
            assert grammar.matches(dumps(x)) == (low <= x <= high) or x == 0, (low, high, x)


def test_numbers_end_and_stay_finite():
    assert stubborn_text({"type": "integer"}, [b"9"], 100) == "9" * 24
    assert stubborn_text({"type": "number"}, [b".", b"9"], 100) == "9." + "9" * 20
    assert math.isfinite(json.loads(stubborn_text({"type": "number"}, [b"e", b"+", b"3", b"9"], 100)))
    assert not any(map(from_schema({"type": "number"}).matches, ["1e999", "1e+999", "2e+308", "-0"]))


def test_multiples():
    grammar = from_schema({"allOf": [{"multipleOf": 4}, {"multipleOf": 6.0}], "minimum": -30})
    assert [n for n in range(-60, 60) if grammar.matches(str(n))] == [-24, -12, 0, 12, 24, 36, 48]


@pytest.mark.parametrize("divisor", [0.5, 0.1, 0.05, 0.01, 0.001, 1 / 512])
def test_multiples_of_a_fraction_are_those_of_exact_decimals(divisor):
    schema, rng = {"type": "number", "multipleOf": divisor, "exclusiveMinimum": -7.25}, random.Random(0)
    grammar, exact = from_schema(schema), decimal.Decimal(repr(divisor))
    for _ in range(1000):
        step = exact / rng.choice([1, 1, 1, 10])
        number = round(decimal.Decimal(rng.uniform(-0.2, 1) * 10 ** rng.randint(0, 5)) / step) * step
        assert grammar.matches(repr(float(number))) == (number % exact == 0 and number > -7.25), number
    assert all(decimal.Decimal(text) % exact == 0 for text in random_texts(schema, 20))


def test_every_price_can_be_written():
    grammar = from_schema({"multipleOf": 0.01, "maximum": 20})
    texts = ["0.07", "19.99", "1", "1.5", "1.50", "1.505", "20.01"]
    assert [text for text in texts if not grammar.matches(text)] == ["1.505", "20.01"]
    assert not from_schema({"type": "integer", "multipleOf": 0.01}).matches("1.5")


# ---- Strings ----


def test_every_character_has_exactly_the_spelling_of_json_dumps():
    grammar = from_schema({"type": "string", "maxLength": 1})
    assert all(grammar.matches(dumps(chr(code))) for code in [*range(0x100), 0x2028, 0xFFFF, 0x10FFFF])
    assert not any(map(grammar.matches, [r'"\ud800"', r'"\u0041"', r'"\u000a"', r'"\/"', '"\ud800"']))


def test_a_pattern_and_a_length_leave_no_dead_end():
    schema = {"type": "string", "pattern": "^(abc)+(x{40})?$|é{5}", "minLength": 4, "maxLength": 7}
    assert_writes_valid(schema, n=40)
    assert stubborn_text({"type": "string", "pattern": "bc$", "maxLength": 60}, [b"aaaaaaaa", b"a"], 99) == dumps(
        "a" * 58 + "bc"
    )


def test_dates_are_those_of_the_calendar():
    grammar = from_schema({"type": "string", "format": "date"})
    for year, month, day in itertools.product([0, 1, 1900, 2000, 2023, 2024], range(14), [0, 1, 28, 29, 30, 31, 32]):
        try:
            exists = bool(datetime.date(year, month, day))
        except ValueError:
            exists = False
        assert grammar.matches(f'"{year:04}-{month:02}-{day:02}"') == exists


FORMATS = {  # an independent reader, and a text that must be possible
    "date-time": (datetime.datetime.fromisoformat, "2024-02-29T23:59:59.5+05:30"),
    "time": (datetime.time.fromisoformat, "00:00:00Z"),
    "duration": (pydantic.TypeAdapter(datetime.timedelta).validate_python, "P1Y2M3DT4H5M6S"),
    "uuid": (uuid.UUID, "123e4567-e89b-12d3-a456-426614174000"),
    "uuid4": (pydantic.TypeAdapter(pydantic.UUID4).validate_python, "123e4567-e89b-42d3-a456-426614174000"),
    "ipv4": (ipaddress.IPv4Address, "192.0.2.255"),
    "ipv6": (ipaddress.IPv6Address, "2001:db8::ffff:192.0.2.1"),
    "hostname": (lambda text: text.encode("idna"), "a-1.example.org"),
    "email": (re.compile(r"[^@.]+(\.[^@.]+)*@[\w.-]+\.[A-Za-z]+").fullmatch, "o'hara+x@example.org"),
    "uri": (re.compile(r"[A-Za-z][\w+.-]*:([!#$&-;=?-Z_a-z~]|%[\dA-Fa-f]{2})+").fullmatch, "urn:isbn:0451450523"),
}


@pytest.mark.parametrize("name", FORMATS)
def test_formats(name):
    schema, (read, example) = {"type": "string", "format": name}, FORMATS[name]
    assert from_schema(schema).matches(dumps(example))
    assert not from_schema(schema).matches(dumps(example + " "))
    for text in random_texts(schema, 25):
        assert read(json.loads(text)) is not None, text


# ---- Objects, references and logic ----

INTEGER, STRING = {"type": "integer"}, {"type": "string"}
REFERENCE = {"definitions": {"n": INTEGER}, "$ref": "#/definitions/n", "maximum": 5}
AB = {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}}
EXAMPLES = {  # a schema, a text that it allows and one that it does not
    "a free key repeats a name": (AB | {"additionalProperties": STRING}, '{"ab": ""}', '{"a": 1, "a": ""}'),
    "a name twice": (AB | {"additionalProperties": True}, '{"a": 1, "c": 2}', '{"a": 1, "a": 1}'),
    "a repeat to reach minProperties": (
        {"properties": {"a": {}}, "additionalProperties": True, "minProperties": 2},
        '{"a": 1, "b": 1}',
        '{"b": 1, "b": 1}',
    ),
    "unasked keys": (AB, '{"b": 1}', '{"c": 1}'),
    "order in allOf": ({"allOf": [{"properties": {"b": {}}}, AB]}, '{"b": 1, "a": 1}', '{"a": 1, "b": 1}'),
    "$ before a newline": ({"patternProperties": {"^a$": INTEGER}}, '{"ab": ""}', '{"a\\n": ""}'),
    "digits beyond ASCII": ({"patternProperties": {r"\d": INTEGER}}, '{"x": ""}', '{"٣": ""}'),
    "lookaheads": (STRING | {"pattern": r"^(?=.*\d)(?!0).{3}$"}, '"a1b"', '"01b"'),
    "a negated $": ({"type": "string", "not": {"pattern": "a$"}}, '"ab"', '"a\\n"'),
    "$ref's siblings count": (REFERENCE, "5", "6"),
    "but not in draft 7": (REFERENCE | {"$schema": DRAFT_7}, "6", "null"),
    "draft 7 has no prefixItems": ({"$schema": DRAFT_7, "prefixItems": [{}], "items": INTEGER}, "[1]", '[""]'),
    "draft 4 integers": ({"$schema": DRAFT_4, "type": "integer", "enum": [1.0]}, "1", "1.0"),
    "$id and $anchor": (
        {"$id": "http://x.invalid/a", "$ref": "b#n", "$defs": {"b": {"$id": "b", "items": {"$anchor": "n"} | INTEGER}}},
        "1",
        "[1]",
    ),
    "true is not 1": ({"enum": [True, 1], "const": 1}, "1", "true"),
    "oneOf is not anyOf": (AB | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]}, '{"b": 1}', '{"a": 1, "b": 1}'),
    "overlapping ranges": (INTEGER | {"oneOf": [{"minimum": 3}, {"maximum": 5}]}, "6", "4"),
    "if": (AB | {"if": {"required": ["a"]}, "then": {"required": ["b"]}}, '{"b": 1}', '{"a": 1}'),
    "dependencies": (AB | {"$schema": DRAFT_7, "dependencies": {"b": ["a"]}}, '{"a": 1}', '{"b": 1}'),
    "one order": (AB | {"required": ["a", "b"]}, '{"a": 1, "b": 1}', '{"b": 1, "a": 1}'),
    "required keys first": (AB | {"required": ["b"]}, '{"b": 1, "a": 1}', '{"a": 1, "b": 1, "a": 1}'),
    "two orders": (AB | {"required": ["b", "a"]}, '{"b": 1, "a": 1}', '{"b": 1}'),
    "own keys first": ({"anyOf": [{"properties": {"b": {}}}]} | AB, '{"a": 1, "b": 1}', '{"b": 1, "a": 1, "b": 1}'),
    "not an integer": ({"not": INTEGER}, "1.5", "1.0"),
    "not a number's constant": ({"not": {"enum": [2, 0.5]}}, "2.5", "0.50"),
    "lists that overlap": ({"oneOf": [{"items": INTEGER}, {"items": STRING}]}, '["a"]', "[]"),
    "one key too many for the other": (
        {"oneOf": [AB | {"additionalProperties": STRING}, AB | {"additionalProperties": False}]},
        '{"a": 1, "c": ""}',
        '{"a": 1}',
    ),
    "contains": ({"contains": STRING, "maxContains": 1}, '[1, "a", 2]', '["a", "b"]'),
    "unevaluated keys": ({"allOf": [AB], "unevaluatedProperties": STRING}, '{"a": 1, "c": ""}', '{"c": 1}'),
    "unevaluated items": ({"allOf": [{"prefixItems": [{}]}], "unevaluatedItems": False}, "[1]", "[1, 2]"),
    "an impossible option": ({"properties": {"a": False, "b": {}}}, '{"b": 1}', '{"a": 1}'),
    "unknown words": ({"type": "string", "format": "colour", "x-size": 3, "uniqueItems": True}, '"a"', "1"),
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples(name):
    schema, allowed, barred = EXAMPLES[name]
    assert from_schema(schema).matches(allowed) and not from_schema(schema).matches(barred)
    assert_writes_valid(schema)


def test_a_wide_discriminated_union():
    branches = [
        {"properties": {"k": {"const": i}, "v": STRING}, "required": ["k"]} | {"type": "object"} for i in range(60)
    ]
    assert from_schema({"oneOf": branches}).matches('{"k": 59, "v": ""}')


def test_a_long_run_of_ifs_on_one_key():
    ifs = [{"if": {"properties": {"k": {"const": i}}}, "then": {"required": [f"v{i}"]}} for i in range(16)]
    grammar = from_schema({"allOf": ifs, "type": "object", "properties": {"k": INTEGER}})
    assert [grammar.matches(text) for text in ('{"k": 7, "v7": 1}', '{"k": 7}', '{"k": 16}')] == [True, False, True]


def test_two_orders_do_not_double_the_threads_at_each_level():
    schema = {"properties": {"next": {"$ref": "#"}, **dict.fromkeys("abcd", True)}, "required": ["next", "d"]}
    automaton = from_schema(schema).automaton
    assert len(automaton.read(automaton.start, b'{"next": ' * 30)) == 1


def test_a_long_one_of_constants_drops_those_that_repeat():
    grammar = from_schema({"oneOf": [*({"const": i} for i in range(900)), {"enum": [5.0, "a"]}, {"const": "a"}]})
    assert [grammar.matches(text) for text in ("4", "899", "5", "5.0", '"a"')] == [True, True, False, False, False]


def test_white_space_cannot_run_on():
    assert stubborn_text(AB | {"required": ["a", "b"]}, [b"  ", b"\n", b" ", b"}"], 999) == '{"a": -1, "b": -1}'


def test_endless_nesting_stops_where_json_can_still_read_it():
    text = stubborn_text({}, [b"[", b"]"], 2000)
    assert 100 < text.count("[") < 500 and isinstance(json.loads(text), list)


class Order(pydantic.BaseModel):
    kind: Literal["tea", "cake"]
    price: float = pydantic.Field(gt=0)
    cups: int = pydantic.Field(ge=1, le=9)
    day: datetime.date | None
    notes: dict[Literal["a", "b"], list]
    refill: "Order | None" = None


def test_a_pydantic_class():
    assert all(isinstance(Order.model_validate_json(text), Order) for text in random_texts(Order, 30, steps=150))


# ---- Refusals ----


def nested(depth, wrap, schema=True):
    for _ in range(depth):
        schema = wrap(schema)
    return schema


def chain(length, link):
    return {"$ref": "#/$defs/0", "$defs": {str(i): link({"$ref": f"#/$defs/{i + 1}"}) for i in range(length)}}


def inside(schema):
    return {"type": "object", "properties": {"a/b": schema}, "required": ["a/b"]}


@pytest.mark.parametrize(
    "schema",
    [
        {"uniqueItems": True, "prefixItems": [{"type": "boolean"}, {"const": True}]},
        {"uniqueItems": True, "minItems": 101},
        {"uniqueItems": True, "minItems": 3, "items": {"type": "boolean"}, "type": "array"},
        {"contains": {}, "maxContains": 2, "uniqueItems": True},
        {"$dynamicRef": "#a"},
        {"$ref": "other.json"},
        {"multipleOf": 0.3},
        {"multipleOf": 0},
        {"minProperties": 101},
        {"pattern": "("},
        {"pattern": r"(a)\1"},
        {"patternProperties": {"a*+": {}}},
        {"oneOf": [{"multipleOf": 2}, {"multipleOf": 3}]},
        {"not": {"uniqueItems": True}},
        {"enum": ["\ud800"]},
        {"enum": []},
        {"minLength": 3, "maxLength": 2, "type": "string"},
        {"minLength": -1},
        {"maxItems": "3"},
        {"minimum": True},
        {"required": "a"},
        {"type": ["text"]},
        {"items": 3},
        {"anyOf": {}},
        {"properties": []},
        {"dependentRequired": {"a": 1}},
        {"$schema": "http://json-schema.org/draft-03/schema#"},
    ],
    ids=lambda schema: next(iter(schema)),
)
def test_refusals_name_the_keyword_and_its_place(schema):
    with pytest.raises(ValueError) as refusal:
        from_schema(inside(schema))
    assert next(iter(schema)) in str(refusal.value) and "#/properties/a~1b" in str(refusal.value)


CIRCULAR = {}
CIRCULAR["items"] = CIRCULAR
PAST_LIMITS = {
    "must be a dict": "{}",
    "not a JSON value": {"const": math.nan},
    "at #/enum/0 is not": {"enum": [{1}]},
    "must be strings": {"properties": {1: {}}},
    "no value can be written": False,
    "nesting is past": CIRCULAR,
    "128 levels at": nested(5000, lambda schema: {"items": schema}),
    "size is past": nested(60, lambda schema: {"allOf": [schema, schema]}),
    "values nest past": chain(300, inside),
    "nest too deep": chain(3000, lambda link: link),
    "1,000 alternatives": {"allOf": [{"anyOf": [{"minimum": i}, {"maximum": i}]} for i in range(20)]},
    "steps to compile": {"oneOf": [{"required": [str(i)]} for i in range(900)]},
    "needs an automaton": {"pattern": "a.{30}$", "maxLength": 99},
    "100,000 bytes": {"minItems": 10**12},
}


@pytest.mark.parametrize("cause", PAST_LIMITS)
def test_refusals_of_whole_schemas(cause):
    with pytest.raises(ValueError, match=cause):
        from_schema(PAST_LIMITS[cause])
