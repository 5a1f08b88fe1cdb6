"""The model's own answer: the likeliest whole choice, and no token that the tokenizer would never write."""

import itertools
import math
import random
from dataclasses import replace

import pytest
from scripted import both_loops, byte_by_byte, say, spell, watching, with_eos
from tiny import EOS_ID, PAD_ID

from nanobatch import Engine, generate, score
from nanobatch.decode.constraints import guide_for
from nanobatch.request.options import Request
from nanobatch.request.reading import job_defaults, make_request
from nanobatch.request.token_text import encode_continuation

PARTS = ["yes", "no", " the", " there", "a", "b", "é", "12", "👍", "\n"]
REVIEWS = {
    "I love this kettle.": 0,
    "A terrible lamp, and a waste of money.": 1,
    "The radio broke on the first day.": 1,
}


def bigram(tokenizer, follows):
    """A logits processor that is a whole model: {last token: {next token: logit}}. "" stands for any other token."""

    def model(row, logits):
        logits = (logits / 100).round() * 100  # only a large bias stays
        for piece, logit in follows.get(tokenizer.decode([row.tokens[-1]]), follows.get("", {})).items():
            logits[spell(tokenizer, piece)[0] if piece else EOS_ID] += logit
        return logits

    return model


@both_loops
@pytest.mark.parametrize("pair", ["tiny", "tiny_sentencepiece"])
def test_the_search_agrees_with_ranking_every_choice(request, pair, loop):
    rng, pair = random.Random(0), request.getfixturevalue(pair)
    rows = [
        {
            "prompt": rng.choice(["Hello", "Hello ", "Hello\n", "true\n\n", "no  "]),
            "choices": ["".join(rng.choices(PARTS, k=rng.randint(1, 3))) for _ in range(rng.choice([2, 3, 12]))],
        }
        for _ in range(24)
    ]
    for found, ranked in zip(loop(*pair, rows), generate(*pair, rows, rank_choices=True), strict=True):
        assert (found.text, found.finish_reason) == (ranked.text, "stop")
        assert found.prompt_ids + found.token_ids == [*ranked.prompt_ids, *ranked.token_ids, EOS_ID]
        assert ranked.probability == max(ranked.choice_probs.values())
        assert ranked.probability - 0.0011 <= found.probability <= ranked.probability + 1e-4


@both_loops
def test_a_first_token_does_not_decide(tiny, loop):
    model = bigram(tiny[1], {":": {"a": 20, "b": 19.5}, "a": {"z": 20}, "b": {"e": 20}, "e": {"d": 20}})
    [result] = loop(*tiny, "Word:", choices=["ant", "bed"], logits_processor=model)
    assert (result.text, result.probability) == ("bed", pytest.approx(1, abs=0.001))


@both_loops
@pytest.mark.parametrize(("goes_on", "text"), [(21, "ab"), (19, "a")])
def test_one_choice_may_begin_another(tiny, loop, goes_on, text):
    options = {
        "choices": ["a", "ab"],
        "logits_processor": bigram(tiny[1], {":": {"a": 20}, "a": {"b": goes_on, "": 20}}),
    }
    [result] = loop(*tiny, "Word:", **options)
    assert (result.text, result.token_ids[-1]) == (text, EOS_ID)
    assert result.probability == pytest.approx(1 / (1 + math.exp(-1)), abs=0.001)
    for longer in {"min_new_tokens": 2}, {"ignore_eos": True}, {"logit_bias": {EOS_ID: -100}}:
        assert loop(*tiny, "Word:", **options, **longer)[0].text == "ab"


def test_thousands_of_choices_cost_few_tokens(tiny):
    codes = ["".join(code) for code in itertools.product("bcdfghjklmpqrsvw", repeat=3)]
    model = bigram(tiny[1], {":": {"b": 9, "c": 8}, "c": {"d": 12}, "d": {"f": 12}})
    with watching(tiny[0]) as steps:
        [result] = generate(*tiny, "Code:", choices=codes, logits_processor=model)
    assert result.text == "cdf" and 0.95 < result.probability < 1 and sum(steps) < 200


def test_a_search_among_too_many_equals_ends_and_says_so(tiny, monkeypatch):
    monkeypatch.setattr("nanobatch.decode.choosing.MAX_PREFIXES", 32)
    streets = [f"{number * 7919} Long Street" for number in range(2000)]
    with watching(tiny[0]) as steps, pytest.warns(match="a likelier one may be missed"):
        [result] = generate(*tiny, "Address:", choices=streets)
    assert result.text in streets and result.probability is None and sum(steps) < 2000


@both_loops
@pytest.mark.parametrize("reasoning", [{}, {"reasoning_end": "</think>", "max_reasoning_tokens": 3}])
def test_logprobs_are_those_of_the_answer_and_change_nothing(tiny, loop, reasoning):
    pair, options = (
        (tiny[0], with_eos(tiny[1], EOS_ID, PAD_ID)),
        {"choices": ["no way", "no we", "yes sir"]} | reasoning,
    )
    [plain], [result] = (loop(*pair, "Hi", logprobs=k, **options) for k in (None, 2))
    assert (result.token_ids, result.finish_reason) == (plain.token_ids, "stop")
    assert result.probability == pytest.approx(plain.probability, abs=1e-4)
    assert result.logprobs == pytest.approx(score(*tiny, "Hi", result.token_ids)[0], abs=1e-3)
    assert [len(top) for top in result.top_logprobs] == [2] * result.completion_tokens


@both_loops
def test_the_search_begins_after_the_reasoning_and_its_blank_line(tiny, loop):
    follows = {":": {"H": 20}, "H": {">": 20}, ">": {"\n\n": 20, "a": 9}, "\n\n": {"a": 20, "b": 19}}
    model = bigram(tiny[1], follows | {"b": {"e": 20}, "e": {"d": 20}})
    [result] = loop(*tiny, "Word:", reasoning_end=">", choices=["ant", "bed"], logits_processor=model)
    assert (result.reasoning, result.text, tiny[1].decode(result.token_ids)) == ("H", "bed", "H>\n\nbed")


def test_a_bias_counts_on_every_token_of_a_choice_and_on_no_other(tiny):
    options = {
        "choices": ["bcd", "x"],
        "logits_processor": bigram(tiny[1], {":": {"b": 9}, "b": {"c": 9}, "c": {"d": 9}}),
    }
    for piece, bias, text in ("d", -100, "x"), ("x", 100, "x"), ("z", 100, "bcd"), ("b", 100, "bcd"):
        assert generate(*tiny, "Word:", logit_bias={spell(tiny[1], piece)[0]: bias}, **options)[0].text == text


@both_loops
def test_edges_of_the_search(tiny, loop):
    def run(prompt="Word:", **options):
        results = loop(*tiny, prompt, **{"choices": ["bcdf", "x"], "quiet": True} | options)
        return [(result.text, result.finish_reason, result.probability) for result in results]

    wants = say(*byte_by_byte(tiny[1], "bcdf"))
    assert run(logits_processor=wants, temperature=0, n=2) == [("bcdf", "stop", 1)] * 2
    assert run(logits_processor=wants, max_new_tokens=2) == [("x", "length", None)]
    assert run({"prompt_ids": [9] * 254}, logits_processor=wants) == [("x", "length", None)]  # the context ends
    assert run(logits_processor=lambda row, logits: logits * math.nan) == [(None, "error", None)]
    assert run(logits_processor=wants, temperature=1) == [("bcdf", "stop", None)]
    assert run(choices=["only"]) == [("only", "stop", 1)]
    assert run(choices=["yes", "no"], logits_processor=say(*byte_by_byte(tiny[1], "no"))) == [("no", "stop", None)]
    with pytest.raises(ZeroDivisionError):
        run(logits_processor=lambda row, logits: logits * (1 / (1 - row.n_new)))


def test_the_search_is_the_same_in_any_batch_and_in_a_stream(tiny):
    choices, prompts = [f"{a}{b} x" for a in "bcdfg" for b in "hjklm"], ["Hello", "yes and no " * 30, "true"]
    alone = [generate(*tiny, prompt, choices=choices)[0] for prompt in prompts]
    for job in {}, {"batch_size": 1}, {"max_memory": 3 * 64 * 512}:
        results = generate(*tiny, prompts, choices=choices, **job)
        assert [(r.text, pytest.approx(r.probability, abs=1e-4)) for r in results] == [
            (r.text, r.probability) for r in alone
        ]
    with Engine(*tiny) as engine:
        assert list(engine.stream("Hello", choices=choices)) == [alone[0].text]


def test_hooks_see_the_prompt_once(tiny):
    seen = []
    generate(
        *tiny, {"prompt_ids": [5, 6, 7]}, choices=["ab", "cd"], hooks={0: lambda row, at, _: seen.extend(at.tolist())}
    )
    assert seen[:3] == [0, 1, 2] and set(seen[3:]) == {3}


# --------------------------------------------------------------------------------------------------- unnatural tokens


@pytest.mark.parametrize(
    "constraint", [{"regex": "yes|no"}, {"grammar": 'root ::= "yes" | "no"'}, {"choices": ["yes", "no"]}]
)
@pytest.mark.parametrize("lure", [" ", " y", "y"])
@pytest.mark.parametrize("temperature", [0, 0.1])
def test_a_token_that_the_tokenizer_would_not_write_decides_nothing(tiny, constraint, lure, temperature):
    model = bigram(tiny[1], {":": {lure: 40, " no": 20, " yes": 12}, " ": {"yes": 9}})
    options = {"logits_processor": model, "temperature": temperature, **constraint}
    old = replace(make_request("Mood:", 1, job_defaults(**options)), journal_version=1)
    assert [result.text for result in generate(*tiny, ["Mood:", old], **options)] == ["no", "yes"]


@pytest.mark.parametrize(
    ("constraint", "before", "barred", "kept"),
    [
        ({"regex": "[Pp]ositive|[Nn]egative"}, "", [" ", " p", " pos", " N"], [" positive", " Negative"]),
        ({"regex": r"unknown|\d+"}, "", [" un", " u"], [" ", "1", " unknown"]),
        ({"regex": "[A-Z][a-z]+"}, "", [" "], [" P", " Paris"]),
        ({"regex": r"[a-z]+\n\n"}, "a", [], ["\n", "b"]),
        ({"json_schema": {"enum": ["delivered", "lost"]}}, '"', ["l", "lo", "d"], ["lost"]),
        ({"json_schema": {"items": {"type": "string"}, "type": "array"}}, '["a', [], ['"', '",', "b"]),
    ],
)
def test_which_tokens_are_unnatural(smollm, constraint, before, barred, kept):
    guide, _ = guide_for(Request(**constraint), smollm[1], "?")
    unnatural = set(guide.unnatural(guide.automaton.read(guide.start, before.encode())))
    assert unnatural >= set(spell(smollm[1], *barred)) and not unnatural & set(spell(smollm[1], *kept))


@pytest.mark.parametrize("pair", ["gpt2", "smollm", "tiny_sentencepiece"])
def test_the_tokenizers_own_spelling_is_never_unnatural(request, pair):
    tokenizer = request.getfixturevalue(pair)[1]
    cases = {
        r"\d{1,5}(\.\d\d)? (USD|EUR)": ["8500.99 USD", "7 EUR", "1999 USD"],
        "São Paulo|Kraków|New York|New|はい|👍🏽|👍": ["São Paulo", "Kraków", "New York", "New", "はい", "👍🏽", "👍"],
        r"[A-Z][a-z]+, (yes|no)\.": ["Xerxes, no.", "There, yes."],
        r'\{"mood": "(happy|unhappy)", "ok": (true|false)\}': ['{"mood": "unhappy", "ok": true}'],
    }
    for pattern, texts in cases.items():
        guide, _ = guide_for(Request(regex=pattern), tokenizer, "?")
        for text in [space + text for text in texts for space in ("", " ")]:
            state = guide.start
            for token in encode_continuation(tokenizer, text):
                assert token not in guide.unnatural(state), text
                state = guide.advance(state, token)


def test_a_real_model_gives_its_own_labels(smollm):
    prompts = [f"Review: {review}\nMood:" for review in REVIEWS]
    for constraint in {"choices": ["good", "bad"]}, {"regex": "good|bad"}:
        results = generate(*smollm, prompts, chat=False, **constraint)
        assert [result.text for result in results] == [["good", "bad"][truth] for truth in REVIEWS.values()]
