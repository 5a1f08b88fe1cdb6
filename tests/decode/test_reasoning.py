"""Free reasoning up to a marker, and then the answer under its constraint."""

import json
import re

import pytest
from scripted import both_loops, byte_by_byte, say, spell, with_token
from tiny import CHAT_TEMPLATE, EOS_ID, PAD, PAD_ID, save_tiny

from nanobatch import Engine, generate, load, score
from nanobatch.request.token_text import encode_continuation

SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}


def script(tokenizer, *parts):
    """Texts a byte at a time, and ids as they are."""
    return say(*(t for part in parts for t in (byte_by_byte(tokenizer, part) if isinstance(part, str) else [part])))


@both_loops
@pytest.mark.parametrize(
    ("marker", "written"), [("</think>", ["</think>"]), (PAD, [PAD_ID]), (f"so{PAD}\n", ["so", PAD_ID, "\n"])]
)
def test_the_constraint_and_the_stop_strings_begin_after_the_marker(tiny, loop, marker, written):
    steer = script(tiny[1], "Hm. é<", *written, "12. More", EOS_ID)
    for options in {"regex": r"\d{2}"}, {"stop": "."}:
        (result,) = loop(*tiny, "Hi", reasoning_end=marker, logits_processor=steer, **options)
        assert (result.reasoning, result.text, result.finish_reason) == ("Hm. é<", "12", "stop")


@both_loops
def test_the_marker_is_written_for_a_model_that_goes_on_or_would_end(tiny, loop):
    def run(*parts, **options):
        options = {"reasoning_end": "</think>", "choices": ["yes", "no"], "logprobs": 0} | options
        (result,) = loop(*tiny, "Hi", logits_processor=script(tiny[1], *parts), **options)
        assert tiny[1].decode(result.token_ids).replace("\n", "") == f"{result.reasoning}</think>{result.text}"
        assert result.logprobs == pytest.approx(score(*tiny, "Hi", result.token_ids)[0], abs=1e-3)
        assert result.text in ("yes", "no")
        return result.reasoning

    assert run("a", max_reasoning_tokens=5) == "aaaaa"
    assert run("a", max_reasoning_tokens=0) == ""
    assert run("ab</think>", max_reasoning_tokens=5) == "ab"  # the model had begun the marker
    assert run("ab", EOS_ID) == "ab"
    assert run("a", max_new_tokens=80) == "a" * 60  # a quarter is kept for the answer
    assert run("a", max_new_tokens=12, max_reasoning_tokens=99) == "aaaa"  # the marker takes 7, and the answer 1


@both_loops
@pytest.mark.parametrize("prompt", ["Hi", "Hi ", "Hi\n\n"])
def test_the_answer_is_valid_at_any_limit(tiny, loop, prompt):
    rows = [{"prompt": prompt, "max_new_tokens": n, "max_reasoning_tokens": n % 3 * 20} for n in range(40)]
    results = loop(*tiny, rows, reasoning_end="So:", json_schema=SCHEMA, temperature=2, seed=0, logprobs=0)
    enough = len(encode_continuation(tiny[1], ' So:{"ok": true}'))
    for limit, result in enumerate(results):
        if result.error:
            assert limit < enough and "raise max_new_tokens" in result.error
        else:
            assert result.completion_tokens <= limit and isinstance(json.loads(result.text)["ok"], bool)
            whole = re.escape(f"{prompt}{result.reasoning}So:") + " ?" + re.escape(result.text)
            assert re.fullmatch(whole, tiny[1].decode(result.prompt_ids + result.token_ids))


@both_loops
def test_without_room_for_the_marker_all_is_reasoning(tiny, loop):
    (result,) = loop(*tiny, "Hi", reasoning_end="</think>", max_new_tokens=3, logits_processor=script(tiny[1], "a</"))
    assert (result.reasoning, result.text, result.finish_reason) == ("a</", "", "length")


@both_loops
def test_a_token_may_hold_the_end_of_the_marker_and_the_start_of_the_answer(tiny, loop):
    tokenizer, token = with_token(tiny[1], ">ye")
    options = {"reasoning_end": "<end>", "logits_processor": script(tokenizer, "a<end", token, "t", EOS_ID)}
    for constraint, text in ({}, "yet"), ({"choices": ["yes", "no"]}, "yes"), ({"choices": ["no"]}, "no"):
        (result,) = loop(tiny[0], tokenizer, "Hi", **options, **constraint)
        assert (result.reasoning, result.text) == ("a", text)
        assert tokenizer.decode(result.token_ids).replace("\n", "") == f"a<end>{text}"


def test_a_space_may_follow_a_marker_that_is_a_word(tiny):
    steer = script(tiny[1], "aSo:", *spell(tiny[1], " yes"))
    (result,) = generate(*tiny, "Hi", reasoning_end="So:", choices=["yes", "no"], logits_processor=steer)
    assert (result.text, tiny[1].decode(result.token_ids)) == ("yes", "aSo: yes")


def test_a_stream_is_the_answer_and_the_reasoning_settles_beside_it(tiny):
    steer, seen = script(tiny[1], "a<b é</think>cd", EOS_ID), []

    def watch(row, logits):
        seen.append(row.settled_reasoning())
        return steer(row, logits)

    with Engine(*tiny) as engine:
        assert "".join(engine.stream("Hi", reasoning_end="</think>", logits_processor=watch)) == "cd"
    assert list(dict.fromkeys(seen)) == ["", "a", "a<b", "a<b ", "a<b é"]


def test_beams_reason_too(tiny):
    options = {"reasoning_end": "</think>", "max_reasoning_tokens": 4, "choices": ["yes", "no"], "logprobs": 0}
    results = generate(*tiny, "Hi", num_beams=3, n=3, **options)
    assert len({(result.reasoning, result.text) for result in results}) == 3
    for result in results:
        [expected] = score(*tiny, "Hi", result.token_ids)
        assert result.text in ("yes", "no") and result.score == pytest.approx(sum(expected) / len(expected), abs=1e-3)


@both_loops
def test_a_chat_that_ends_in_an_open_think_reasons_by_itself(tmp_path, loop):
    pair = load(save_tiny(tmp_path, chat_template=CHAT_TEMPLATE + "{{ '<think>\n' }}"))
    options = {"chat": True, "choices": ["yes", "no"]}
    (result,) = loop(*pair, "Hi", logits_processor=script(pair[1], "Hm</think>no"), **options)
    assert (result.reasoning, result.text) == ("Hm", "no")
    (ranked,) = loop(*pair, "Hi", rank_choices=True, **options)
    assert pair[1].decode(ranked.prompt_ids).endswith("<think>\n\n</think>\n\n")
    with pytest.warns(match="max_reasoning_tokens does nothing"):
        assert loop(*pair, "Hi", chat=False, max_reasoning_tokens=3, max_new_tokens=1)[0].reasoning is None


@both_loops
@pytest.mark.parametrize("options", [{"stop": "\n"}, {"choices": ["Yes", "No"]}, {"regex": "Yes"}])
@pytest.mark.parametrize("blank", ["", "\n", "\n\n"])
def test_a_blank_line_after_the_tag_is_no_part_of_the_answer(tiny, loop, options, blank):
    steer = script(tiny[1], f"Hm</think>{blank}Yes\nMore")
    (result,) = loop(*tiny, "Hi", reasoning_end="</think>", logits_processor=steer, **options)
    assert result.text == "Yes" and tiny[1].decode(result.token_ids).startswith(f"Hm</think>{blank}Yes")


def test_blank_lines_leave_room_for_a_valid_answer(tiny):
    rows = [{"prompt": "Hi", "max_new_tokens": n} for n in range(9, 24)]
    options = {"reasoning_end": "</think>", "max_reasoning_tokens": 0, "regex": "[0-9]{2}", "logprobs": 0}
    for row, result in zip(rows, generate(*tiny, rows, logits_processor=script(tiny[1], "\n"), **options), strict=True):
        assert re.fullmatch("[0-9]{2}", result.text) and len(result.logprobs) <= row["max_new_tokens"]


@pytest.mark.parametrize(
    ("prompt", "marker", "reasoning"),
    [
        ("Hi<think>\n\n</think>\n\n", "</think>", None),
        ("Hi[/THINK]", "[/THINK]", None),
        ([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "<think>a</think>So"}], "</think>", None),
        ([{"role": "user", "content": "What is </think>"}], "</think>", "Yes"),
        ("<think>a</think>4. And now?", "</think>", "Yes"),
        ("Hi So:", "So:", "Yes"),
    ],
)
def test_a_prompt_may_have_closed_the_reasoning(tmp_path, prompt, marker, reasoning):
    pair = load(save_tiny(tmp_path, chat_template=CHAT_TEMPLATE))
    options = {"reasoning_end": marker, "token_healing": False, "chat": False}
    (result,) = generate(*pair, [prompt], logits_processor=script(pair[1], "Yes", EOS_ID), **options)
    assert (result.reasoning, result.text) == (reasoning, "" if reasoning else "Yes")


def test_the_opening_tag_is_no_part_of_the_reasoning(tiny):
    steer, seen = script(tiny[1], "<think>\nHm</think>a", EOS_ID), []

    def watch(row, logits):
        seen.append(row.settled_reasoning())
        return steer(row, logits)

    assert generate(*tiny, "Hi", reasoning_end="</think>", logits_processor=watch)[0].reasoning == "Hm"
    assert list(dict.fromkeys(seen)) == ["", "H", "Hm"]


@both_loops
def test_special_tokens_can_be_kept_in_the_text(tiny, loop):
    def run(*parts, **options):
        steer = script(tiny[1], *parts, EOS_ID)
        (result,) = loop(*tiny, "Hi", logits_processor=steer, skip_special_tokens=False, **options)
        return result.reasoning, result.text

    assert run("a", PAD_ID, "b") == (None, f"a{PAD}b")
    assert run("a", PAD_ID, "b", stop=PAD) == (None, "a")
    assert run("a", PAD_ID, "</think>", PAD_ID, reasoning_end="</think>") == (f"a{PAD}", PAD)
    assert run("a", PAD_ID, "b", reasoning_end=PAD) == ("a", "b")
