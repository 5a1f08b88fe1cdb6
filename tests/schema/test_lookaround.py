"""Lookahead, lookbehind, word boundaries and inner anchors, held against `re` in both directions."""

import itertools
import json
import random
import re

import pytest
from test_constrain import EOS, PIECES, after, allowed, guide_for, random_text

from nanobatch.schema import Guide, from_regex, from_schema

TEXTS = ["".join(text) for n in range(5) for text in itertools.product("ab \n", repeat=n)] + ["é", "aé", "é a", "A"]


def random_regex(rng, depth=3):
    def character():
        return rng.choice(["a", "b", " ", ".", "[ab]", r"[\s\S]", r"\n"])

    def inner():
        return random_regex(rng, depth - 1)

    match rng.randrange(9 if depth else 2):
        case 0:
            return character() + rng.choice(["", "*"])
        case 1:
            return rng.choice([r"(?a:\b)", r"(?a:\B)", "^", r"\Z", "(?m:^)", "(?m:$)", character(), character()])
        case 2:
            return f"(?{rng.choice('=!')}{inner()})"
        case 3:
            return f"(?<{rng.choice('=!')}{character()}{rng.choice(['', character(), f'(?={inner()})', '(?<!a.)'])})"
        case 4:
            return f"({inner()}|{inner()})"
        case 5:
            return f"(?:{inner()}){rng.choice(['*', '+', '?', '{2}'])}"
    return inner() + inner()


@pytest.mark.parametrize("seed", range(3))
def test_random_regexes_agree_with_re(seed):
    rng = random.Random(seed)
    for _ in range(50):
        pattern = random_regex(rng) + rng.choice(["", ".*", random_regex(rng, 1)])
        valid = [text for text in TEXTS if re.fullmatch(pattern, text)]
        try:
            grammar = from_regex(pattern)
        except ValueError as error:
            assert "matches no text" in str(error) and not valid, pattern
            continue
        assert [text for text in TEXTS if grammar.matches(text)] == valid, pattern
        assert re.fullmatch(pattern, random_text(Guide(grammar, PIECES, [EOS]), rng, 5)), pattern


def test_random_negated_patterns_agree_with_re():
    """A schema's pattern matches anywhere, and one that is negated must be followed exactly."""
    rng = random.Random(0)
    for _ in range(40):
        pattern = random_regex(rng) + rng.choice(["", "$", "$."])
        grammar = from_schema({"type": ["string", "null"], "not": {"type": "string", "pattern": pattern}})
        written = [text for text in TEXTS if grammar.matches(json.dumps(text, ensure_ascii=False))]
        assert written == [text for text in TEXTS if not re.search(pattern, text)], pattern


@pytest.mark.parametrize(
    ("pattern", "texts"),
    [
        (r"(?=.*\d)(?=.*[a-z])(?=.*[A-Z])(?!.*\s).{8,64}", ["Passw0rd", "password1", "Pass w0rd", "Pa5s"]),
        (r".*\bduck\b.*", ["a duck!", "ducks", "éduck", "duck"]),
        (r"((?!END).)*END", ["abEND", "ENEND", "ENDEND"]),
        (r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$", ["-1.5", "-.", "", ".5"]),
        (r"(?!\d).", ["a", "1", "٣"]),
        (r"(?i)(?!no\b)\w+", ["No", "not"]),
        (r"(?!a$)[\s\S]*", ["a", "a\n", "a\nb"]),
    ],
)
def test_patterns_that_people_write(pattern, texts):
    grammar = from_regex(pattern)
    assert [grammar.matches(text) for text in texts] == [bool(re.fullmatch(pattern, text)) for text in texts]
    assert re.fullmatch(pattern, random_text(Guide(grammar, PIECES, [EOS]), random.Random(0), 8))


def test_a_promise_that_cannot_be_kept_is_never_made():
    guide = guide_for("(?=.*1)(?=.*2)[a12]{3}")
    assert allowed(guide, after(guide, [PIECES.index(b"a")])) == {b"1", b"2", b"12"}
