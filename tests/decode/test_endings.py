"""How a row ends and what steers it: vLLM's options, and control tokens as stop strings."""

import pytest
import torch
from scripted import both_loops, byte_by_byte, say, spell
from tiny import EOS_ID, PAD, PAD_ID

from nanobatch import generate


@both_loops
def test_a_stop_token_ends_the_row_and_is_no_part_of_its_text(tiny, loop):
    a, b, c = spell(tiny[1], "a", "b", "c")
    (result,) = loop(*tiny, "Hi", stop_token_ids=[b], logits_processor=say(a, b, c))
    assert (result.text, result.token_ids, result.finish_reason) == ("a", [a, b], "stop")


@both_loops
def test_a_stop_string_may_spell_a_control_token(tiny, loop):
    a, b = spell(tiny[1], "a", "b")
    script = say(a, PAD_ID, b, EOS_ID)
    assert loop(*tiny, "Hi", stop=[PAD], logits_processor=script)[0].token_ids == [a, PAD_ID]
    with pytest.warns(match="matches only plain text"):
        assert loop(*tiny, "Hi", stop=f"a{PAD}", logits_processor=script)[0].text == "ab"


@both_loops
def test_min_new_tokens_holds_back_eos_stop_tokens_and_stop_strings(tiny, loop):
    (a,) = spell(tiny[1], "a")
    for token, options in (EOS_ID, {}), (a, {"stop_token_ids": [a]}):
        (result,) = loop(*tiny, "Hi", min_tokens=4, logits_processor=say(token), **options)
        assert (result.token_ids.index(token), result.finish_reason) == (4, "stop")
    (result,) = loop(*tiny, "Hi", min_new_tokens=4, stop=".", logits_processor=say(*byte_by_byte(tiny[1], "a.b.c.d")))
    assert result.text == "a.b.c"
    with pytest.warns(match="min_new_tokens is above"):
        assert loop(*tiny, "Hi", min_new_tokens=9, max_new_tokens=3)[0].completion_tokens == 3


@both_loops
def test_ignore_eos_writes_on(tiny, loop):
    a, b = spell(tiny[1], "a", "b")
    options = {"ignore_eos": True, "max_new_tokens": 4, "logits_processor": say(a, EOS_ID, b)}
    (result,) = loop(*tiny, "Hi", **options)
    assert (result.text, result.token_ids, result.finish_reason) == ("abb", [a, EOS_ID, b, b], "length")
    assert loop(*tiny, "Hi", stop_token_ids=[EOS_ID], **options)[0].token_ids == [a, EOS_ID]


@both_loops
def test_a_constraint_wins_over_all_of_them(tiny, loop):
    a, z = spell(tiny[1], "a", "z")

    def text(**options):
        (result,) = loop(*tiny, "Hi", regex="a{2,5}", token_healing=False, **options)
        assert result.finish_reason == "stop"
        return result.text

    eager = say(EOS_ID)
    assert text(logits_processor=eager) == "aa"
    assert text(logits_processor=eager, min_new_tokens=3) == "aaa"
    assert text(logits_processor=eager, min_new_tokens=99) == text(logits_processor=eager, ignore_eos=True) == "aaaaa"
    assert text(stop_token_ids=[a], logits_processor=say(a)) == "aa"
    assert text(logit_bias={z: 1e9, a: -1e300}) == "aa"


@both_loops
def test_bias_and_penalties_change_the_logits_as_vllm_defines_them(tiny, loop):
    model, seen = tiny[0], []
    prompt, bias = [7, 7, 8, 30], {"7": 40.0, 9: -3}

    def note(row, logits):
        seen.append((list(row.tokens), logits.clone()))
        return logits

    options = {"presence_penalty": 0.5, "frequency_penalty": 0.25, "logit_bias": bias, "logits_processor": note}
    loop(*tiny, {"prompt_ids": prompt}, max_new_tokens=5, **options)
    assert seen[-1][0] == prompt + [7] * 4
    for ids, logits in seen:
        expected = model(torch.tensor([ids], device=model.device))[0, -1].detach()
        count = len(ids) - len(prompt)  # the prompt's own do not count
        expected[7] += 40 - 0.5 * (count > 0) - 0.25 * count
        expected[9] -= 3
        torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("options", [{"logit_bias": {99999: 1}}, {"stop_token_ids": [99999]}])
def test_a_token_that_the_model_lacks_is_named(tiny, options):
    (name,) = options
    with pytest.raises(ValueError, match=name):
        generate(*tiny, "Hi", **options)
    with pytest.warns(match=name):
        assert generate(*tiny, {"prompt": "Hi"} | options, max_new_tokens=2)[0].error is None
