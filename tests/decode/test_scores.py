"""Log-probabilities, scores, ranked choices and beams, against transformers."""

import math
import re

import pytest
import torch
import transformers
from scripted import both_loops, random_prompts, tokens, watching, with_eos
from tiny import EOS_ID

from nanobatch import generate, generate_batch, score

PROMPTS = ["The ducks", "Once upon a time, in a land far away, there", "Thanks for reading. That is all for today.\n"]


@pytest.fixture(scope="module")
def reference():
    return transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2", dtype=torch.float32)


@pytest.fixture(scope="module")
def tiny_reference(tiny_folder):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny_folder, dtype=torch.float32)


@torch.no_grad()
def distributions(reference, prompt_ids, new_ids):
    return reference(torch.tensor([prompt_ids + new_ids])).logits[0, len(prompt_ids) - 1 : -1].log_softmax(-1)


def expected_logprobs(reference, prompt_ids, new_ids):
    return distributions(reference, prompt_ids, new_ids)[range(len(new_ids)), new_ids].tolist()


@both_loops
def test_logprobs_are_the_models_own_whatever_the_sampler_does(gpt2, reference, loop):
    rows = [{}, {"temperature": 0.5, "top_k": 3, "repetition_penalty": 1.3}, {"regex": r"They are \d{2} in all\."}]
    prompts = [{"prompt": prompt} | row for prompt, row in zip(PROMPTS, rows, strict=True)]
    for result in loop(*gpt2, prompts, logprobs=3, max_new_tokens=10, seed=0):
        assert result.logprobs == pytest.approx(
            expected_logprobs(reference, result.prompt_ids, result.token_ids), abs=1e-3
        )
        top = distributions(reference, result.prompt_ids, result.token_ids).topk(3)
        assert [[entry["id"] for entry in place] for place in result.top_logprobs] == top.indices.tolist()
        ours = torch.tensor([[entry["logprob"] for entry in place] for place in result.top_logprobs])
        torch.testing.assert_close(ours, top.values, atol=1e-3, rtol=0)


def test_score(gpt2, reference):
    encode = gpt2[1].encode
    pairs = [("The capital of France is", " Paris."), ("The capital of France is", " a duck"), ("A", "nd so on" * 200)]
    scores = score(*gpt2, *zip(*pairs, strict=True))
    for ours, (prompt, continuation) in zip(scores, pairs, strict=True):
        assert ours == pytest.approx(expected_logprobs(reference, encode(prompt), encode(continuation)), abs=1e-3)
    assert score(*gpt2, "The capital of France is ", "Paris.")[0] == pytest.approx(scores[0], abs=1e-3)
    assert score(*gpt2, pairs[0][0], encode(pairs[0][1]))[0] == pytest.approx(scores[0], abs=1e-3)
    assert score(*gpt2, ["Hi"], [""]) == [[]]


def test_score_shares_prefixes_and_fills_the_context(tiny, tiny_reference):
    prompts, endings = random_prompts([200, 253]) * 10, [[5 + i, 6, 7] for i in range(20)]
    with watching(tiny[0]) as steps:
        scores = score(*tiny, prompts, endings, batch_size=4)
    assert sum(steps) <= 200 + 253 + 20 * 3
    for ours, prompt, ending in zip(scores, prompts, endings, strict=True):
        assert ours == pytest.approx(expected_logprobs(tiny_reference, prompt["prompt_ids"], ending), abs=1e-3)


@pytest.mark.parametrize(
    ("prompts", "continuations", "words"),
    [(["a", "b"], ["c"], "pairs"), (["a", "b"], ["c", "x" * 300], "pair 1.*256"), (["a"], [None], "pair 0")],
)
def test_score_names_a_bad_pair(tiny, prompts, continuations, words):
    with pytest.raises(ValueError, match=words):
        score(*tiny, prompts, continuations)


@both_loops
def test_rank_choices(gpt2, reference, loop):
    encode, prompt, choices = gpt2[1].encode, "The capital of Italy is the city of", ["Paris", "Rome", "San Francisco"]

    def probability(text):
        return math.exp(sum(expected_logprobs(reference, encode(prompt), encode(text))))

    for ending, spaces in ((" ", [" "]), ("", [" ", ""])):
        (result,) = loop(*gpt2, prompt + ending, choices=choices, rank_choices=True)
        weights = {choice: sum(probability(space + choice) for space in spaces) for choice in choices}
        assert result.choice_probs == pytest.approx(
            {c: w / sum(weights.values()) for c, w in weights.items()}, abs=1e-4
        )
        assert (result.text, result.finish_reason, result.token_ids) == ("Rome", "stop", encode(" Rome"))


def test_a_choice_does_not_win_by_being_the_start_of_another(gpt2):
    (result,) = generate(*gpt2, "The Statue of Liberty is in", choices=["New", "New York"], rank_choices=True)
    assert result.text == "New York" and sum(result.choice_probs.values()) == pytest.approx(1)


def assert_beams_match(results, reference, n, eos_ids, tokenizer, **options):
    """For the prompts whose beams are different texts in transformers too, which must be most of them."""
    compared = 0
    for at in range(0, len(results), n):
        ours, prompt_ids = results[at : at + n], results[at].prompt_ids
        theirs = reference.generate(
            torch.tensor([prompt_ids]),
            do_sample=False,
            num_return_sequences=n,
            eos_token_id=eos_ids,
            pad_token_id=eos_ids[0],
            return_dict_in_generate=True,
            output_scores=True,
            **options,
        )
        sequences = theirs.sequences[:, len(prompt_ids) :].tolist()
        ends = [next((i + 1 for i, token in enumerate(ids) if token in eos_ids), None) for ids in sequences]
        sequences = [ids[:end] for ids, end in zip(sequences, ends, strict=True)]
        assert len({result.text for result in ours}) == n
        if len({tokenizer.decode(token for token in ids if token not in eos_ids) for ids in sequences}) == n:
            assert tokens(ours) == sequences
            assert [result.score for result in ours] == pytest.approx(theirs.sequences_scores.tolist(), abs=1e-3)
            compared += n
    assert compared >= len(results) / 2


@pytest.mark.parametrize(
    "options", [{"num_beams": 4}, {"num_beams": 2, "length_penalty": 0.0, "repetition_penalty": 1.1}]
)
def test_beam_search_on_gpt2(gpt2, reference, options):
    results = generate(*gpt2, PROMPTS, n=2, max_new_tokens=12, **options)
    assert_beams_match(results, reference, 2, [50256], gpt2[1], max_new_tokens=12, **options)


@pytest.mark.parametrize("length_penalty", [-1.0, 0.5, 1.0, 1.1])
def test_beams_that_end_at_many_lengths(tiny, tiny_reference, length_penalty):
    model, vocabulary, eos_ids = tiny[0], len(tiny[1].token_bytes), [EOS_ID, *range(40, 60)]
    options = {"num_beams": 3, "max_new_tokens": 20, "length_penalty": length_penalty}
    prompts = random_prompts([3, 9, 60, 64, 100, 20])
    results = generate(model, with_eos(tiny[1], *eos_ids), prompts, n=3, **options)
    spare = list(range(vocabulary, model.config.vocab_size))
    assert_beams_match(results, tiny_reference, 3, eos_ids, tiny[1], suppress_tokens=spare, **options)
    assert len({result.completion_tokens for result in results}) > 2


def test_beams_do_not_depend_on_the_batch_or_the_memory(tiny):
    sampling = {"num_beams": 2, "temperature": 0.7, "top_p": 0.7, "top_k": 0, "repetition_penalty": 1.1, "seed": 5}
    rows = [{"num_beams": 4, "n": 2}, sampling, {}, sampling | {"regex": r"a: \d+, and b: \d"}, {"num_beams": 3}]
    prompts = [prompt | row for prompt, row in zip(random_prompts([70, 5, 20, 9, 120]), rows, strict=True)]
    alone = [ids for prompt in prompts for ids in tokens(generate(*tiny, prompt, max_new_tokens=25))]
    for job in ({}, {"batch_size": 1}, {"batch_size": 3}, {"max_memory": 3 * 64 * 512}):
        assert tokens(generate(*tiny, prompts, max_new_tokens=25, **job)) == alone
    assert len({tuple(ids) for ids in tokens(generate(*tiny, ["Hello"] * 8, **sampling, max_new_tokens=9))}) > 4


def test_constrained_beams_are_valid_and_scored_on_all_their_tokens(tiny, tiny_reference):
    pattern = r"name: [a-z]{1,9}, age: \d{1,3}"
    for limit in (18, 40):
        results = generate(*tiny, "Hi\n", regex=pattern, num_beams=4, n=4, max_new_tokens=limit)
        results = [result for result in results if result.error is None]
        assert len({tuple(ids) for ids in tokens(results)}) == len(results) >= (4 if limit == 40 else 2)
        for result in results:
            assert re.fullmatch(pattern, result.text) and result.completion_tokens <= limit
            logprobs = expected_logprobs(tiny_reference, result.prompt_ids, result.token_ids)
            assert result.score == pytest.approx(sum(logprobs) / len(logprobs), abs=1e-3)


def test_beams_at_the_edges(tiny):
    found, missing = generate(*tiny, "Hi\n", choices=["x"], num_beams=2, n=2)
    assert found.text == "x" and "only 1" in missing.error
    assert generate(*tiny, "Hi", num_beams=2, max_new_tokens=0)[0].text == ""
    assert "e" not in generate(*tiny, "Hi", num_beams=2, stop="e")[0].text
    with pytest.raises(ValueError, match="invalid literal"):
        generate(*tiny, "Hi", num_beams=2, logits_processor=lambda row, logits: int("x"))
    with pytest.raises(ValueError, match="no beam search"):
        generate_batch(*tiny, "Hi", num_beams=2)
