"""What a trainer needs of a row: sampling log-probabilities, its kinds of prompt, and its logits processors."""

import numpy as np
import pydantic
import pytest
import torch
import transformers
from scripted import both_loops, random_prompts, spell, tokens, with_eos
from tiny import CHAT_TEMPLATE, DEVICE, save_tiny, tiny_reference

from nanobatch import generate, load

MESSAGES = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    return load(save_tiny(tmp_path_factory.mktemp("chat"), chat_template=CHAT_TEMPLATE), DEVICE, "float32")


def next_logits(pair, result):
    """For each token of a result, the logits that came before it, from one forward without a cache."""
    model, tokenizer = pair
    logits = model(torch.tensor(result.prompt_ids + result.token_ids, device=DEVICE)).detach().cpu()
    return logits[len(result.prompt_ids) - 1 : -1, : len(tokenizer.token_bytes)]


@both_loops
@pytest.mark.parametrize(
    ("options", "warpers"),
    [
        ({}, []),
        ({"top_k": 7}, [transformers.TopKLogitsWarper(7)]),
        ({"top_k": 40, "top_p": 0.7}, [transformers.TopKLogitsWarper(40), transformers.TopPLogitsWarper(0.7)]),
        ({"min_p": 0.1}, [transformers.MinPLogitsWarper(0.1)]),
    ],
)
def test_sampling_logprobs_are_those_of_transformers_warpers(tiny, loop, options, warpers):
    results = loop(*tiny, random_prompts([3, 20]), max_new_tokens=12, temperature=0.8, logprobs=2, seed=0, **options)
    for result in results:
        scores = transformers.LogitsProcessorList(warpers)(None, next_logits(tiny, result) / 0.8)
        expected = scores.log_softmax(-1).gather(1, torch.tensor(result.token_ids)[:, None])[:, 0]
        assert result.sampling_logprobs == pytest.approx(expected.tolist(), abs=1e-3)


@both_loops
def test_sampling_logprobs_follow_the_mask_and_are_0_for_forced_tokens(tiny, loop):
    [result] = loop(*tiny, "Hello", regex="x=[5-7];;", temperature=1.0, logprobs=0, seed=1, token_healing=False)
    digits = spell(tiny[1], "5", "6", "7")
    [at] = [i for i, token in enumerate(result.token_ids) if token in digits]
    expected = [0.0] * len(result.token_ids)
    expected[at] = next_logits(tiny, result)[at, digits].log_softmax(0)[digits.index(result.token_ids[at])].item()
    assert result.sampling_logprobs == pytest.approx(expected, abs=1e-4) and max(result.logprobs) < 0


def test_where_nothing_is_drawn(tiny):
    prompts = [{"prompt": "Hi", "logprobs": 0}, {"prompt": "Hi"}, {"prompt": "Hi", "logprobs": 0, "num_beams": 2}]
    greedy, unasked, beam = generate(tiny[0], with_eos(tiny[1]), prompts, max_new_tokens=3)
    assert (greedy.sampling_logprobs, unasked.sampling_logprobs, beam.sampling_logprobs) == ([0.0] * 3, None, None)


@both_loops
def test_a_row_that_its_type_refuses_keeps_its_tokens(tiny, loop):
    class Never(pydantic.BaseModel):
        a: bool

        @pydantic.field_validator("a")
        def refuse(cls, value):
            raise ValueError("no")

    [refused] = loop(*tiny, "Hello", json_schema=Never, logprobs=0)
    [plain] = loop(*tiny, "Hello", json_schema=Never.model_json_schema(), logprobs=0)
    assert (refused.finish_reason, refused.text) == ("error", None)
    assert refused.token_ids == plain.token_ids and refused.logprobs == plain.logprobs


@both_loops
def test_other_spellings_of_a_prompt(chatty, loop):
    [expected] = loop(*chatty, {"messages": MESSAGES}, max_new_tokens=4)
    ids = expected.prompt_ids
    spellings = [ids, tuple(ids), torch.tensor(ids), np.array(ids), MESSAGES]
    spellings += [{"prompt": MESSAGES}, {"prompt": ids}, {"prompt_token_ids": ids}]
    assert tokens(loop(*chatty, spellings, max_new_tokens=4)) == [expected.token_ids] * len(spellings)
    for alone in spellings:
        assert tokens(loop(*chatty, alone, max_new_tokens=4)) == [expected.token_ids]
    assert tokens(loop(*chatty, torch.tensor([ids, ids]), max_new_tokens=4)) == [expected.token_ids] * 2


def test_rows_of_data_are_not_taken_for_one_prompt(tiny):
    rows = [{"role": "cook", "prompt": "Hello"}, {"role": "pilot", "prompt": "there", "prompt_token_ids": [4]}]
    assert tokens(generate(*tiny, rows, max_new_tokens=2)) == tokens(generate(*tiny, ["Hello", "there"], max_tokens=2))
    assert len(generate(*tiny, [{"role": "cook"}, {"role": "pilot"}], template="A {role}", max_new_tokens=1)) == 2


@both_loops
def test_a_transformers_logits_processor(tiny, loop):
    def own(input_ids, scores):
        return scores.index_fill(1, input_ids[0, -1:], -torch.inf)

    [prompt] = random_prompts([9])
    no_repeats = transformers.RepetitionPenaltyLogitsProcessor(3.0)
    for processor in (no_repeats, own, transformers.LogitsProcessorList([no_repeats, own])):
        [result] = loop(*tiny, prompt, max_new_tokens=20, logits_processor=processor)
        spare = [*range(len(tiny[1].token_bytes), tiny[0].config.vocab_size)]
        ids = torch.tensor([prompt["prompt_ids"]])
        settings = {"max_new_tokens": 20, "do_sample": False, "suppress_tokens": spare}
        listed = processor if isinstance(processor, list) else [processor]
        expected = tiny_reference().generate(ids, logits_processor=listed, **settings)
        assert result.token_ids == expected[0, 9:].tolist()


def test_a_top_k_of_minus_one_is_off(tiny):
    options = {"temperature": 1.0, "seed": 0, "max_new_tokens": 8}
    assert generate(*tiny, "Hello", top_k=-1, **options) == generate(*tiny, "Hello", **options)
