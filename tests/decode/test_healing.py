"""Token healing of any trailing white space. The tiny tokenizer has tokens for two newlines and for two spaces."""

import re

import pytest
from scripted import both_loops, random_prompts, say, spell
from tiny import EOS_ID

from nanobatch import Engine, generate, score

TAILS = ["\n", "\n\n", "\n  ", " \n", "  ", "   ", "\t", "\r\n", "\u3000"]


@both_loops
@pytest.mark.filterwarnings("ignore:temperature does nothing")
@pytest.mark.parametrize("pair", ["tiny", "tiny_sentencepiece"])
@pytest.mark.parametrize("options", [{}, {"regex": r"\s?[a-z]{1,2}"}, {"choices": ["yes", "no"], "rank_choices": True}])
def test_prompt_and_text_are_what_the_tokens_spell(request, pair, loop, options):
    model, tokenizer = request.getfixturevalue(pair)
    prompts = ["Hello" + tail for tail in TAILS] * 3
    results = loop(model, tokenizer, prompts, max_new_tokens=3, temperature=3, seed=0, logprobs=1, **options)
    for prompt, result in zip(prompts, results, strict=True):
        assert tokenizer.decode(result.prompt_ids + result.token_ids).lstrip() == prompt + result.text
        assert len(result.logprobs) == len(result.top_logprobs) == result.completion_tokens <= 3
        [expected] = score(model, tokenizer, {"prompt_ids": result.prompt_ids}, result.token_ids, quiet=True)
        assert result.logprobs == pytest.approx(expected, abs=1e-3)
        assert re.fullmatch(options.get("regex", "(?s).*"), result.text)


@both_loops
def test_a_token_that_only_rewrites_the_prompt_is_the_prompts(tiny, loop):
    newline, yes = spell(tiny[1], "\n", "yes")

    def steer(row, logits):
        logits[newline] += 500
        return say(yes)(row, logits)

    for options in {}, {"choices": ["yes", "no"]}, {"stop": "\n"}, {"stop_token_ids": [newline], "min_tokens": 1}:
        (result,) = loop(*tiny, "Hi\n", max_new_tokens=1, logits_processor=steer, **options)
        assert (result.prompt_ids, result.token_ids, result.text) == (tiny[1].encode("Hi\n"), [yes], "yes")


@both_loops
def test_a_token_may_reach_past_the_prompt(tiny, loop):
    script = say(*spell(tiny[1], "\n\n", "yes"), EOS_ID)
    for options in {}, {"regex": r"\s*yes"}:
        (result,) = loop(*tiny, "Hi\n", logits_processor=script, **options)
        assert (result.prompt_ids, result.text) == (tiny[1].encode("Hi"), "\nyes")
    assert loop(*tiny, "Hi\n", logits_processor=script, token_healing=False)[0].text == "\n\nyes"
    with Engine(*tiny) as engine:
        assert "".join(engine.stream("Hi\n", logits_processor=script)) == "\nyes"


def test_scores_are_of_the_tokens_that_the_whole_text_has(tiny):
    def by_ids(prompt, *pieces):
        return score(*tiny, {"prompt_ids": tiny[1].encode(prompt)}, spell(tiny[1], *pieces))

    assert score(*tiny, "Hi\n", "yes") == by_ids("Hi\n", "yes")
    assert score(*tiny, "Hi\n", "\n") == by_ids("Hi", "\n\n")


@both_loops
def test_healing_stays_within_the_limits(tiny, loop):
    for length in 254, 255:
        (result,) = loop(*tiny, "z" * (length - 1) + "\n\n", ignore_eos=True)
        assert result.error is None and length < result.prompt_tokens + result.completion_tokens <= 256
    assert loop(*tiny, "Hi\n", max_new_tokens=0)[0].prompt_ids == tiny[1].encode("Hi\n")
    assert loop(*tiny, "z" * 50 + "\n", max_prompt_tokens=9, max_new_tokens=1)[0].prompt_tokens <= 9


def test_a_whole_context_can_be_scored(tiny):
    (text,) = (prompt["prompt_ids"] for prompt in random_prompts([257]))
    [whole], [half] = (score(*tiny, {"prompt_ids": text[:1]}, text[1:end]) for end in (257, 100))
    assert len(whole) == 256 and whole[:99] == pytest.approx(half, abs=1e-4)
    with pytest.raises(ValueError, match="context"):
        score(*tiny, {"prompt_ids": text[:2]}, text[1:])


def test_a_code_prompt_that_ends_in_a_newline_gets_its_body(smollm):
    stub = 'def is_even(n):\n    """Return True if n is even."""'
    tails = ["", "\n", "\n    "]
    results = generate(*smollm, [stub + tail for tail in tails], chat=False, max_new_tokens=4)
    assert all((tail + result.text).startswith("\n    return n") for tail, result in zip(tails, results, strict=True))


@pytest.mark.parametrize("begun", ["The capital of Italy is", "The capital of Italy is "])
def test_an_answer_that_the_user_has_begun_is_healed_too(smollm, begun):
    messages = [{"role": "user", "content": "What is the capital of Italy?"}, {"role": "assistant", "content": begun}]
    free, chosen = generate(*smollm, [{"messages": messages, "choices": c} for c in (None, ["Rome"])], max_new_tokens=1)
    assert begun + free.text == "The capital of Italy is Rome"
    assert (chosen.text, chosen.token_ids) == ("Rome", free.token_ids)
