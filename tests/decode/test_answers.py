"""A success is valid: Python types, grammars, different beams, and the bytes of likely tokens."""

import dataclasses
import json

import pydantic
import pytest
from scripted import both_loops, byte_by_byte, say
from tiny import EOS_ID
from typing_extensions import TypedDict

from nanobatch import generate
from nanobatch.decode.constraints import with_value
from nanobatch.request.result import Result


@dataclasses.dataclass
class Point:
    x: int


class Spot(TypedDict):
    x: int


class Even(pydantic.BaseModel):
    x: int

    @pydantic.field_validator("x")
    @classmethod
    def is_even(cls, x):
        if x % 2:
            raise ValueError("it must be even")
        return x


def writing(tokenizer, text):
    """A processor for the one token that the schemas here leave open, and for the end of the number."""
    digit, brace = byte_by_byte(tokenizer, text + "}")
    return lambda row, logits: say(brace if row.text()[-1:].isdigit() else digit)(row, logits)


@both_loops
@pytest.mark.parametrize(
    ("kind", "parsed"),
    [(Point, Point(4)), (Spot, {"x": 4}), (Even, Even(x=4)), (pydantic.TypeAdapter(Point), Point(4))],
)
def test_a_python_type_gives_its_instance(tiny, loop, kind, parsed):
    (result,) = loop(*tiny, "Hi", json_schema=kind, logits_processor=writing(tiny[1], "4"))
    assert (result.parsed, type(result.parsed), result.json) == (parsed, type(parsed), {"x": 4})


@both_loops
def test_a_text_that_its_class_refuses_fails_alone_with_the_cause(tiny, loop):
    rows = [{"prompt": "Hi", "logits_processor": writing(tiny[1], digit)} for digit in "34"]
    odd, even = loop(*tiny, rows, json_schema=Even)
    assert (odd.finish_reason, odd.text, odd.parsed, even.parsed) == ("error", None, None, Even(x=4))
    assert "it must be even" in odd.error and "3}" in odd.error


def test_an_answer_that_was_closed_early_is_checked_but_has_no_value():
    closed = with_value(Result(0, 0, '{"x": 4}', "length"), Even)
    assert (closed.error, closed.json, closed.parsed) == (None, None, None)
    assert "even" in with_value(Result(0, 0, '{"x": 3}', "length"), Even).error
    assert "repeats the key 'a'" in with_value(Result(0, 0, '[{"a": 1, "\\u0061": 2}]', "stop"), True).error


@both_loops
def test_a_grammar_is_a_constraint(tiny, loop):
    grammar = 'root ::= "[" (root ("," root)*)? "]"'
    for result in loop(*tiny, "Hi", grammar=grammar, n=8, temperature=2, seed=0, max_new_tokens=12):
        assert isinstance(json.loads(result.text), list)
    assert "line 1" in loop(*tiny, {"prompt": "Hi", "grammar": 'root ::= ("a"'})[0].error


@pytest.mark.parametrize("prompt", ["Hi", "Hi ", "Hi\n"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_beams_find_n_different_texts_however_many_spellings_each_has(tiny, prompt, temperature):
    choices = ["Hello there", "Hello the", "true and false", "null", "yes or no"]
    results = generate(*tiny, prompt, choices=choices, num_beams=5, n=5, temperature=temperature, seed=0)
    assert sorted(result.text for result in results) == sorted(choices)
    assert [result.score for result in results] == sorted((result.score for result in results), reverse=True)


@both_loops
def test_likely_tokens_carry_their_bytes(tiny, loop):
    (result,) = loop(*tiny, "Hi", logprobs=448, logits_processor=say(EOS_ID))
    (top,), pieces = result.top_logprobs, dict(enumerate(tiny[1].token_bytes))
    assert [bytes(entry["bytes"]) for entry in top] == [pieces.get(entry["id"], b"") for entry in top]
    assert len(top) == 448 and [entry["logprob"] for entry in top] == sorted((e["logprob"] for e in top), reverse=True)


@pytest.mark.parametrize("schema", [{"city": "string"}, {"title": "string", "city": "string"}])
def test_a_schema_with_no_keyword_is_refused_with_the_cure(tiny, schema):
    with pytest.raises(ValueError, match="no keyword") as refusal:
        generate(*tiny, "Hi", json_schema=schema)
    cure = json.loads(str(refusal.value).partition("write ")[2])
    assert list(json.loads(generate(*tiny, "Hi", json_schema=cure, max_new_tokens=12)[0].text)) == ["city"]
    rows = [{"prompt": "Hi", "json_schema": given} for given in (schema, {}, True, {"$id": "a", "title": "Any"})]
    assert [result.error is None for result in generate(*tiny, rows, max_new_tokens=4)] == [False, True, True, True]


@both_loops
@pytest.mark.parametrize(("options", "text"), [({"max_new_tokens": 0}, ""), ({"regex": "yes"}, "yes")])
def test_hooks_see_the_prompt_of_a_row_that_needs_no_model(tiny, loop, options, text):
    prompt, seen = {"prompt_ids": [5, 6, 7, 8]}, []
    [result] = loop(*tiny, prompt, hooks={0: lambda row, positions, _: seen.extend(positions.tolist())}, **options)
    assert (result.text, seen) == (text, list(range(4 + bool(text))))
    with pytest.raises(ZeroDivisionError):
        loop(*tiny, prompt, hooks={0: lambda *_: 1 / 0}, **options)
