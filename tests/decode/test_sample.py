"""The sampler against transformers' filters, and its draws against their probabilities."""

import random

import pytest
import torch
import transformers as hf
from scripted import both_loops, random_prompts, tokens, with_eos

from nanobatch import generate
from nanobatch.decode.row import Row
from nanobatch.decode.sampling import adjust, filtered_probs
from nanobatch.decode.step import sample
from nanobatch.request.options import Request


def reference_probs(request, seen, logits):
    steps = [hf.RepetitionPenaltyLogitsProcessor(request.repetition_penalty)]
    steps += [hf.TemperatureLogitsWarper(request.temperature)]
    steps += [hf.TopKLogitsWarper(request.top_k)] if request.top_k else []
    steps += [hf.TopPLogitsWarper(request.top_p)] if request.top_p < 1 else []
    steps += [hf.MinPLogitsWarper(request.min_p)]
    return hf.LogitsProcessorList(steps)(torch.tensor([seen]), logits[None].clone())[0].softmax(-1)


def test_each_row_is_filtered_as_transformers_would_filter_it_alone(gpt2):
    rng, tokenizer = random.Random(0), gpt2[1]
    logits = 3 * torch.randn(60, 5000, generator=torch.Generator().manual_seed(0))
    requests = [
        Request(
            temperature=rng.choice([0.3, 1.0, 2.0]),
            top_k=rng.choice([0, 0, 1, 40, 900, 10**6]),
            top_p=rng.choice([1.0, 0.95, 0.5, 1e-9]),
            min_p=rng.choice([0.0, 0.0, 0.02, 1.0]),
            repetition_penalty=rng.choice([1.0, 1.5, 0.5]),
        )
        for _ in logits
    ]
    rows = [Row(request, tokenizer, rng.choices(range(5000), k=900), 900, 999) for request in requests]
    expected = torch.stack([reference_probs(row.request, row.tokens, logits[i]) for i, row in enumerate(rows)])
    for row, scores in zip(rows, logits, strict=True):
        adjust(row, scores)
    probs = filtered_probs(logits, requests)
    assert torch.equal(probs > 0, expected > 0)
    torch.testing.assert_close(probs / probs.sum(-1, keepdim=True), expected)


@pytest.mark.parametrize("options", [{"temperature": 1.0}, {"temperature": 2.0, "top_k": 30, "top_p": 0.9}])
def test_draws_follow_the_distribution(tiny, options):
    model, tokenizer = tiny
    (prompt,), n = random_prompts([5]), 4000
    logits = model(torch.tensor([prompt["prompt_ids"]]))[0, -1, : len(tokenizer.token_bytes)].detach()
    expected = n * reference_probs(Request(**options), prompt["prompt_ids"], logits)
    drawn = tokens(generate(model, tokenizer, [prompt] * 2, n=n // 2, seed=0, max_new_tokens=1, **options))
    counts = torch.tensor(drawn).flatten().bincount(minlength=len(expected))
    assert counts[expected == 0].sum() == 0
    common = expected >= 5
    chi_squared, bins = ((counts - expected)[common] ** 2 / expected[common]).sum(), common.sum()
    assert bins > 15 and chi_squared < bins + 4 * (2 * bins) ** 0.5
    assert abs(counts[~common].sum() - expected[~common].sum()) <= 4 * expected[~common].sum() ** 0.5


def test_rounding_noise_hardly_ever_changes_a_draw(gpt2):
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(300, 50257, generator=generator)  # flat enough that most of the mass is in rare tokens
    rows = [Row(Request(temperature=1.0, seed=0, index=i), gpt2[1], [0], 1, 9) for i in range(300)]
    noisy = logits + 1e-4 * torch.randn(logits.shape, generator=generator)
    assert torch.equal(sample(rows, logits), sample(rows, noisy))


@both_loops
@pytest.mark.parametrize("options", [{"top_p": 1e-9}, {"top_k": 1}, {"min_p": 1}])
def test_the_narrowest_filter_leaves_the_greedy_token(tiny, loop, options):
    greedy = loop(*tiny, "Hello", max_new_tokens=9)
    assert tokens(loop(*tiny, "Hello", max_new_tokens=9, temperature=5, **options)) == tokens(greedy)


@both_loops
def test_extreme_settings_still_give_tokens(tiny, loop):
    extremes = [{}, {"top_k": 10**30}, {"repetition_penalty": 1e300}, {"seed": 2**200}]
    prompts = [{"prompt": "Hello"} | options for options in extremes]
    results = loop(tiny[0], with_eos(tiny[1]), prompts, temperature=1e300, max_new_tokens=5)
    assert [result.completion_tokens for result in results] == [5] * 4
