"""Constraints at work in the two loops: budgets, forced text, and rows that differ."""

import json
import re

import jsonschema
import pydantic
import pytest
from scripted import both_loops, byte_by_byte, say, spell, tokens, watching
from tiny import EOS_ID, PAD_ID

from nanobatch import generate, generate_batch

STRINGS = {"type": "object", "properties": {key: {"type": "string"} for key in "abc"}, "required": list("abc")}
PROMPT = "Write:\n"  # ends in white space, so token healing offers no space


class Tweet(pydantic.BaseModel):
    tweet: str
    tweet_quality_reasoning: str
    rating_1_to_9: float
    sounds_awkward: bool
    is_about_ai: bool
    is_about_climate_change: bool
    list_of_topics: list


def test_sampled_tweets_always_validate(smollm):
    limit = 96  # bench/callers.py also runs them with room to finish
    options = {"temperature": 0.7, "top_p": 0.95, "top_k": 40, "n": 16, "seed": 0, "max_new_tokens": limit}
    for result in generate(*smollm, "Write a tweet and rate it, as JSON.", chat=True, json_schema=Tweet, **options):
        Tweet.model_validate_json(result.text)
        assert result.completion_tokens <= limit
        assert result.json == (json.loads(result.text) if result.finish_reason == "stop" else None)


@both_loops
def test_the_mask_comes_before_top_k(tiny, loop):
    (result,) = loop(*tiny, PROMPT, choices=["zebra", "quokka"], top_k=1, temperature=1, logits_processor=say(PAD_ID))
    assert result.text in ("zebra", "quokka")


@both_loops
def test_special_tokens_are_not_text(tiny, loop):
    for favourite in (PAD_ID, EOS_ID):
        (result,) = loop(*tiny, PROMPT, regex=".{20}", logits_processor=say(favourite))
        assert re.fullmatch(".{20}", result.text) and PAD_ID not in result.token_ids
        assert result.token_ids.index(EOS_ID) == len(result.token_ids) - 1


@both_loops
def test_a_choice_may_end_or_go_on(tiny, loop):
    for text in ("no", "not sure"):

        def prefer(row, logits, text=text):
            rest = text[len(row.text()) :]
            logits[spell(tiny[1], rest[0])[0] if rest else EOS_ID] += 1000
            return logits

        assert loop(*tiny, PROMPT, choices=["no", "not sure"], logits_processor=prefer)[0].text == text


@both_loops
def test_a_text_that_the_vocabulary_cannot_spell_fails_that_row(smollm, loop):
    with pytest.warns(match="row 0 failed"):
        failed, fine = loop(*smollm, [{"prompt": "a", "regex": "\x04"}, "a"], max_new_tokens=2, chat=False)
    assert "vocabulary" in failed.error and fine.error is None


@both_loops
def test_each_row_obeys_its_own_constraint(tiny, tiny_sentencepiece, loop):
    schema = {"type": "array", "items": {"type": "integer", "maximum": 99}, "maxItems": 4}
    rows = [{"regex": r"[ab]{3}-\d+"}, {"json_schema": schema}, {"choices": None}, {"json_schema": schema}, {}]
    for pair in (tiny, tiny_sentencepiece, tiny):  # nothing is left over from a call or from another vocabulary
        prompts = [{"prompt": "Hi"} | row for row in rows]
        pattern, one, free, two, chosen = loop(*pair, prompts, choices=["é", "水"], temperature=1, seed=1, batch_size=3)
        assert re.fullmatch(r"[ab]{3}-\d+", pattern.text) and chosen.text in ("é", "水")
        assert free.text not in ("é", "水")
        for result in (one, two):
            jsonschema.validate(result.json, schema)


@both_loops
def test_white_space_and_digits_cannot_go_on_for_ever(tiny, loop):
    for favourite, schema in (
        (" ", {"properties": {"a": {"type": "null"}}, "type": "object"}),
        ("9", {"type": "number"}),
    ):
        (result,) = loop(*tiny, PROMPT, json_schema=schema, logits_processor=say(*spell(tiny[1], favourite)))
        assert result.finish_reason == "stop"
        jsonschema.validate(result.json, schema)


@both_loops
def test_json_is_valid_at_every_limit_or_the_row_says_why_not(tiny, loop):
    prompts = [{"prompt": PROMPT, "max_new_tokens": limit} for limit in range(45)]
    with pytest.warns(match="raise max_new_tokens"):
        results = loop(*tiny, prompts, json_schema=STRINGS, logits_processor=say(*spell(tiny[1], "x")))
    assert "raise max_new_tokens" in results[5].error and results[40].error is None
    for limit, result in enumerate(results):
        if result.error is None:
            jsonschema.validate(json.loads(result.text), STRINGS)
            assert (result.finish_reason, result.json) == ("length", None) and result.completion_tokens <= limit


@both_loops
def test_a_match_that_completes_on_the_last_token_is_not_cut(tiny, loop):
    script = say(*byte_by_byte(tiny[1], "345"))
    (whole,) = loop(*tiny, PROMPT, regex=r"[3-5]{3}", max_new_tokens=3, logits_processor=script)
    (open_ended,) = loop(*tiny, PROMPT, regex=r"[3-5]+", max_new_tokens=3, logits_processor=script)
    assert [(result.text, result.finish_reason) for result in (whole, open_ended)] == [
        ("345", "stop"),
        ("345", "length"),
    ]


def test_forced_text_takes_one_step_and_is_the_same_everywhere(tiny):
    options = {"regex": "The first is [xy], and then comes [xy] at last", "temperature": 1, "seed": 3}
    runs = []
    for loop in (generate, generate_batch):
        with watching(tiny[0]) as steps:
            runs.append(loop(*tiny, PROMPT, **options))
        assert len(steps) <= 5 < runs[-1][0].completion_tokens
        runs.append(loop(*tiny, PROMPT, logprobs=0, **options))
    assert all(tokens(run) == tokens(runs[0]) for run in runs)
    assert runs[1][0].logprobs == pytest.approx(runs[3][0].logprobs, abs=1e-4)
    assert len(runs[1][0].logprobs) == runs[1][0].completion_tokens
