"""What a row means, in both loops: batching, stopping, token healing, errors and the model's state afterwards."""

import copy
import random
import warnings

import numpy as np
import pytest
import torch
from scripted import both_loops, byte_by_byte, random_prompts, say, spell, tokens, watching, with_eos, with_token
from tiny import BOS_ID, CHAT_TEMPLATE, EOS_ID, save_tiny

from generate import generate_tokens
from nanobatch import generate, generate_batch, load
from nanobatch.request.options import ALIASES, OPTIONS, Options


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("chat"), tokenizer="sentencepiece", chat_template=CHAT_TEMPLATE)
    return load(folder, device="cpu")


def without_a_cache(model, ids, steps, vocabulary):
    ids = list(ids)
    for _ in range(steps):
        ids.append(model(torch.tensor([ids]))[0, -1, :vocabulary].argmax().item())
    return ids[-steps:]


@both_loops
def test_ragged_rows_equal_an_uncached_unpadded_run(tiny, loop):
    model, tokenizer = tiny[0], with_eos(tiny[1])
    prompts = random_prompts([2, 40, 1, 63, 64, 65, 130])
    expected = [without_a_cache(model, p["prompt_ids"], 12, len(tokenizer.token_bytes)) for p in prompts]
    assert tokens(loop(model, tokenizer, prompts, max_new_tokens=12)) == expected


@pytest.mark.parametrize("seed", range(3))
def test_a_row_is_the_same_alone_in_any_batch_and_in_both_loops(tiny, seed):
    rng = random.Random(seed)
    settings = [
        {},
        {"temperature": 1.0},
        {"temperature": 0.7, "top_p": 0.8, "n": 3},
        {"temperature": 1.3, "top_k": 9, "min_p": 0.05, "logprobs": 1},
        {"repetition_penalty": 1.5},
        {"regex": r"id: \d{2,9}, ok", "temperature": 1.0},
        {"json_schema": {"properties": {"the": {"maxLength": 4}}, "required": ["the"], "type": "object"}},
        {"stop": ["a", "e"]},
    ]
    prefix = random_prompts([140], seed)[0]["prompt_ids"]
    prompts = [
        {"prompt_ids": prefix[: rng.choice([0, 0, 20, 64, 140])] + p["prompt_ids"], "seed": rng.randrange(99)}
        | {"max_new_tokens": rng.randint(20, 40)}
        | settings[i % len(settings)]
        for i, p in enumerate(random_prompts([rng.randint(1, 70) for _ in range(16)], seed + 1))
    ]
    alone = [ids for prompt in prompts for ids in tokens(generate_batch(*tiny, prompt))]
    assert all(alone)
    assert tokens(generate_batch(*tiny, prompts)) == alone
    for batch_size in (1, 3, None):
        assert tokens(generate(*tiny, prompts, batch_size=batch_size)) == alone


@both_loops
def test_a_job_seed_repeats_the_job_and_its_rows_are_independent(tiny, loop):
    first = loop(*tiny, ["Hello"] * 8, temperature=1, max_new_tokens=10)
    assert len({tuple(ids) for ids in tokens(first)}) == 8
    again = loop(*tiny, ["Hello"] * 8, temperature=1, max_new_tokens=10, seed=first[0].seed, batch_size=3)
    assert again == first
    assert tokens(loop(*tiny, ["Hello"] * 8, temperature=1, max_new_tokens=10)) != tokens(first)


@both_loops
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_is_finite_under_padding_and_tiny_temperatures(tiny_folder, loop, dtype):
    pair, prompts = load(tiny_folder, device="cpu", dtype=dtype), random_prompts([1, 30])
    greedy = loop(*pair, prompts, max_new_tokens=5, logprobs=0)
    assert all(np.isfinite(result.logprobs).all() and result.logprobs for result in greedy)
    for temperature in (1e-6, 1e-40):
        assert tokens(loop(*pair, prompts, max_new_tokens=5, temperature=temperature)) == tokens(greedy)


@both_loops
def test_eos_inside_a_chat_prompt_is_attended_to_and_bos_is_single(chatty, loop):
    model, tokenizer = chatty
    messages = [{"role": "user", "content": "Hello"}, {"role": "user", "content": "yes"}]
    result, _ = loop(model, with_eos(tokenizer), [{"messages": messages}, *random_prompts([90])], max_new_tokens=6)
    assert result.prompt_ids.count(EOS_ID) == 2 and result.prompt_ids.count(BOS_ID) == 1
    assert result.token_ids == without_a_cache(model, result.prompt_ids, 6, len(tokenizer.token_bytes))


def test_chat_and_system(chatty, tiny):
    def prompt_of(prompt, **options):
        return chatty[1].decode(generate(*chatty, prompt, max_new_tokens=1, **options)[0].prompt_ids).replace(" ", "")

    assert prompt_of("Hi", chat=True) == "user:Hiassistant:"
    assert prompt_of("Hi", system="Be") == "system:Beuser:Hiassistant:"
    assert prompt_of({"messages": [{"role": "user", "content": "Hi"}]}, system="Be") == "system:Beuser:Hiassistant:"
    assert prompt_of({"prompt": "Hi", "chat": False}, system="Be") == "Hi"
    with pytest.raises(ValueError, match="chat template"):
        generate(*tiny, "Hi", chat=True)


@both_loops
@pytest.mark.parametrize(
    ("prompt", "options", "words"),
    [
        ("Hi", {}, "chat model"),
        ("Hi", {"chat": False, "top_k": 5}, "without a temperature"),
        ("Hi", {"chat": False, "stop": "a", "regex": "a"}, "stop strings are ignored"),
        ({"prompt": "Hi", "temprature": 1, "idx": 7}, {"chat": False}, "did you mean 'temperature'"),
    ],
)
def test_doubtful_options_warn_once(chatty, loop, prompt, options, words):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loop(*chatty, [prompt] * 3, max_new_tokens=2, **options)
    assert [words in str(warning.message) for warning in caught] == [True]
    assert caught[0].filename == __file__


@both_loops
def test_stop_strings(tiny, loop):
    model, tokenizer = tiny
    script = say(*byte_by_byte(tokenizer, "okENDmore"))
    (across,) = loop(model, tokenizer, "END", stop="END", logits_processor=script)
    assert (across.text, across.finish_reason, across.completion_tokens) == ("ok", "stop", 5)

    longer, token = with_token(tokenizer, ".\nNext")
    assert loop(model, longer, "Hi", stop="\n", logits_processor=say(token))[0].text == "."

    longer, token = with_token(tokenizer, "xabcd")
    for stops in (["bc", "abcd"], ["abcd", "bc"]):
        assert loop(model, longer, "b", stop=stops, logits_processor=say(*spell(longer, "c"), token))[0].text == "cx"


@both_loops
@pytest.mark.parametrize("constraint", [{}, {"regex": "a+"}, {"regex": "a"}])
def test_any_of_several_eos_ids_ends_a_row(tiny, loop, constraint):
    a, second = spell(tiny[1], "a", "z")
    (result,) = loop(tiny[0], with_eos(tiny[1], EOS_ID, second), "Hi\n", logits_processor=say(a, second), **constraint)
    assert (result.text, result.token_ids, result.finish_reason) == ("a", [a, second], "stop")


@both_loops
def test_one_row_ending_leaves_the_others_alone(tiny, loop):
    (a,) = spell(tiny[1], "a")
    prompts = [{"prompt": "Hi", "logits_processor": say(EOS_ID)}, {"prompt": "Hi", "logits_processor": say(a)}]
    short, long = loop(*tiny, prompts, max_tokens=30, logprobs=0)
    assert (short.text, short.token_ids, len(short.logprobs)) == ("", [EOS_ID], 1)
    assert (long.text, long.finish_reason, len(long.logprobs)) == ("a" * 30, "length", 30)


@both_loops
def test_a_leading_space_is_kept(tiny_sentencepiece, loop):
    script = say(*spell(tiny_sentencepiece[1], " there"), EOS_ID)
    for constraint in ({}, {"regex": " [a-z]+"}):
        assert loop(*tiny_sentencepiece, "Hello", logits_processor=script, **constraint)[0].text == " there"


@both_loops
@pytest.mark.parametrize("pair", ["tiny", "tiny_sentencepiece"])
def test_a_trailing_space_is_left_for_the_first_token(request, pair, loop):
    model, tokenizer = request.getfixturevalue(pair)
    (healed,) = loop(model, tokenizer, "Answer: ", max_new_tokens=3)
    assert healed.prompt_ids == tokenizer.encode("Answer:")
    assert tokenizer.decode(healed.token_ids) == " " + healed.text
    (raw,) = loop(model, tokenizer, "Answer: ", max_new_tokens=3, token_healing=False)
    assert raw.prompt_ids == tokenizer.encode("Answer: ")
    script = say(*spell(tokenizer, " yes"))
    for result in loop(model, tokenizer, ["Answer: ", "Answer:"], choices=["yes", "no"], logits_processor=script):
        assert (result.text, tokenizer.decode(result.token_ids)) == ("yes", " yes")


@both_loops
def test_a_character_split_over_tokens(tiny, loop):
    script = say(*byte_by_byte(tiny[1], "🦆"), EOS_ID)
    assert loop(*tiny, "Hi", logits_processor=script)[0].text == "🦆"
    (cut,) = loop(*tiny, "Hi", logits_processor=script, max_new_tokens=2, stop="\ufffd")
    assert (cut.text, cut.finish_reason) == ("\ufffd", "length")


@both_loops
@pytest.mark.parametrize("options", [{}, {"temperature": 1}, {"regex": ".{1,9}"}])
def test_ids_past_the_tokenizer_are_never_chosen(tiny, loop, options):
    vocabulary = len(tiny[1].token_bytes)
    (result,) = loop(*tiny, "Hi", max_new_tokens=9, logits_processor=say(vocabulary + 10), **options)
    assert max(result.token_ids) < vocabulary


@both_loops
def test_limits(tiny, loop):
    model, tokenizer = tiny[0], with_eos(tiny[1])
    for limit in (0, 1):
        (result,) = loop(model, tokenizer, "Hi", max_new_tokens=limit)
        assert (result.completion_tokens, result.finish_reason) == (limit, "length")
    with pytest.warns(match="row . failed"):
        fits, full, over = loop(model, tokenizer, random_prompts([255, 256, 257]))
    assert (fits.completion_tokens, fits.finish_reason) == (1, "length")
    assert (full.finish_reason, full.text) == ("error", None)
    assert "257" in over.error and "256" in over.error


@both_loops
def test_max_prompt_tokens_cuts_the_middle_and_says_so(tiny, loop, capsys):
    (prompt,) = random_prompts([300])
    cut, whole = loop(*tiny, [prompt, "Hi"], max_prompt_tokens=11, max_new_tokens=1)
    assert cut.prompt_ids == prompt["prompt_ids"][:5] + prompt["prompt_ids"][-6:]
    assert (cut.prompt_tokens_cut, whole.prompt_tokens_cut) == (289, None)
    assert "1 with a shortened prompt" in capsys.readouterr().err


@both_loops
def test_empty_prompts_and_jobs(tiny, loop, capsys):
    assert loop(*tiny, [], quiet=True) == []
    assert capsys.readouterr().err == ""
    assert loop(*tiny, "", max_new_tokens=2)[0].prompt_ids == [BOS_ID]
    no_bos = copy.copy(tiny[1])
    object.__setattr__(no_bos, "bos_id", None)
    assert "empty" in loop(tiny[0], no_bos, "")[0].error


@both_loops
@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (None, "text or a dict"),
        ({"prompt": 7}, "must be text"),
        ({"prompt": "\ud800"}, "surrogate"),
        ({"text": "Hi"}, "has text"),
        ({"prompt": "Hi", "prompt_ids": [3]}, "exactly one"),
        ({"prompt_ids": [3, 99999]}, "prompt_ids"),
        ({"prompt_ids": [-1]}, "prompt_ids"),
        ({"messages": [{"role": "user", "content": "Hi"}]}, "chat template"),
        ({"prompt": "Hi", "top_p": 2}, "top_p"),
        ({"prompt": "Hi", "temperature": 10**400}, "temperature"),
        ({"prompt": "Hi", "n": 10**12}, "n must be"),
        ({"prompt": "Hi", "stop": "\ud800"}, "stop"),
        ({"prompt": "Hi", "regex": "("}, "regex"),
        ({"prompt": "Hi", "json_schema": {"$dynamicRef": "#a"}}, "dynamicRef"),
        ({"prompt": "Hi", "json_schema": {"const": {1, 2}}}, "JSON"),
        ({"prompt": "Hi", "rank_choices": True}, "needs choices"),
        ({"prompt": "Hi", "logits_processor": lambda row, logits: logits - torch.inf}, "no token"),
        ({"prompt": "Hi", "temperature": 1, "logits_processor": lambda row, logits: logits * torch.nan}, "no token"),
    ],
)
def test_a_bad_row_fails_alone(tiny, loop, bad, words):
    with pytest.warns(match="row 1 failed"):
        before, failed, after = loop(*tiny, iter(["Hello", bad, "Hello"]), max_new_tokens=4)
    assert (failed.index, failed.finish_reason, failed.text) == (1, "error", None)
    assert words in failed.error
    assert before.token_ids == after.token_ids != []


@both_loops
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 1.5},
        {"top_k": 2.5},
        {"min_p": -0.1},
        {"repetition_penalty": 0},
        {"stop": ""},
        {"stop": ["a", ""]},
        {"n": 0},
        {"max_new_tokens": True},
        {"batch_size": 0},
        {"temprature": 1},
        {"regex": "(a"},
        {"regex": "a", "choices": ["a"]},
        {"num_beams": 2, "n": 3},
    ],
)
def test_a_bad_setting_is_named_before_any_work(tiny, loop, options):
    with watching(tiny[0]) as steps, pytest.raises(ValueError, match=next(iter(options))):
        loop(*tiny, ["Hi"], **options)
    assert steps == []


@both_loops
def test_results_come_in_input_order(tiny, loop):
    prompts = [{"prompt": "Hi", "max_new_tokens": limit} for limit in (50, 2, 20, 2)]
    results = loop(tiny[0], with_eos(tiny[1]), prompts, batch_size=2, n=2, temperature=1)
    expected = [(index, sample, limit) for index, limit in enumerate((50, 2, 20, 2)) for sample in (0, 1)]
    assert [(result.index, result.sample, result.completion_tokens) for result in results] == expected


@both_loops
def test_an_exception_reaches_the_caller_and_the_next_call_works(tiny, loop):
    def third_step_fails(steps):
        if len(steps) == 3:
            raise ZeroDivisionError

    expected = loop(*tiny, "Hello", max_new_tokens=8)
    with watching(tiny[0], third_step_fails), pytest.raises(ZeroDivisionError):
        loop(*tiny, "Hello", max_new_tokens=8)
    with pytest.raises(ZeroDivisionError):
        loop(*tiny, "Hello", logits_processor=lambda row, logits: 1 / 0)
    with pytest.raises(ValueError, match="logits_processor must return"):
        loop(*tiny, "Hello", logits_processor=lambda row, logits: None)
    assert loop(*tiny, "Hello", max_new_tokens=8) == expected


def test_the_model_still_trains_and_each_call_sees_its_weights(tiny):
    model, tokenizer = copy.deepcopy(tiny[0]), with_eos(tiny[1])
    prompts, names = random_prompts([5, 30]), list(model.state_dict())
    seen = [tokens(generate(model, tokenizer, prompts, max_new_tokens=8))]

    def train():
        optimiser = torch.optim.AdamW(model.parameters(), lr=0.05, fused=True)
        model(torch.tensor([prompts[1]["prompt_ids"]])).logsumexp(-1).sum().backward()
        assert all(parameter.grad is not None for parameter in model.parameters())
        optimiser.step()

    def shuffle_rows():
        weight = model.blocks[0].mlp.down.weight
        weight.data.copy_(weight.data.roll(1, 0))

    for change in (train, shuffle_rows, lambda: model.head.weight.data.neg_()):
        change()
        seen.append(tokens(generate(model, tokenizer, prompts, max_new_tokens=8)))
        assert (
            seen[-2] != seen[-1] == tokens(generate_batch(copy.deepcopy(model), tokenizer, prompts, max_new_tokens=8))
        )
    assert list(model.state_dict()) == names
    assert tokens(generate(model.double(), tokenizer, prompts, max_new_tokens=8)) == seen[-1]


@both_loops
def test_every_hook_fires_with_its_own_module_and_can_steer(tiny, loop):
    model, tokenizer = copy.deepcopy(tiny[0]), tiny[1]
    plain = loop(model, tokenizer, "Hello", max_new_tokens=4)
    for module in model.modules():
        fired = []
        with module.register_forward_hook(lambda called, inputs, output, fired=fired: fired.append(called)):
            assert loop(model, tokenizer, "Hello", max_new_tokens=4) == plain
        assert fired == ([] if module is model.blocks else [module] * 4)
    with model.blocks[1].mlp.down.register_forward_hook(lambda module, inputs, output: output * -9):
        assert loop(model, tokenizer, "Hello", max_new_tokens=4) != plain


def test_the_first_loop_of_the_lesson_writes_what_the_others_do(gpt2):
    model, tokenizer = gpt2
    prompts = [tokenizer.encode(text) for text in ("Thank you", "One, two,", "Humans first walked on the Moon in 1969")]
    eos_ids = tokenizer.encode(".")
    written = generate_tokens(model, prompts, eos_ids, 8)
    rows = [{"prompt_ids": prompt} for prompt in prompts]
    assert written == tokens(generate(model, with_eos(tokenizer, *eos_ids), rows, max_new_tokens=8))
    assert [len(new) for new in written[:2]] == [4, 8]  # one ends by EOS, and the other goes on to the limit


def test_the_typed_options_are_the_options():
    assert set(Options.__annotations__) == {*OPTIONS, *ALIASES, "template", "response_format", "top_logprobs"}
