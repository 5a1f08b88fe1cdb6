"""The row option `hooks` in the engine: each hook gets its own row, and no other row notices."""

import copy
from collections import defaultdict

import pytest
import torch
from builds import built_for, needs_kernels
from scripted import random_prompts, say, tokens, with_eos
from tiny import DEVICE, tiny_reference
from torch.testing import assert_close

from model import Block
from nanobatch import Engine, generate, generate_batch, load, score
from nanobatch.kernels import blocks

OPTIONS = {"max_new_tokens": 8, "logprobs": 0}
PAGE_BYTES = 32 * 512  # of the tiny model's cache


@pytest.fixture
def endless(tiny):
    return tiny[0], with_eos(tiny[1])


def steer(row, positions, hidden):
    return hidden + 3 * torch.arange(hidden.shape[1]).sin().to(hidden)


class Reader:
    """A hook that keeps what it is given, by prompt and sample."""

    def __init__(self):
        self.positions, self.hidden = defaultdict(list), defaultdict(list)

    def __call__(self, row, positions, hidden):
        self.positions[row.index, row.sample] += positions.tolist()
        self.hidden[row.index, row.sample].append(hidden)


def bits(results):
    return [(result.token_ids, result.logprobs) for result in results]


@pytest.mark.parametrize("build", ["native", "pytorch"])
@pytest.mark.parametrize("family", ["llama", "olmo2", "opt", "gpt2"])
def test_hooks_read_and_steer_as_a_hook_on_transformers_block_does(tiny, build, family):
    live = tiny_reference(family).to(DEVICE)
    model, tokenizer = (tiny if family == "llama" else load(live, tokenizer=tiny[1]))[0], with_eos(tiny[1])
    blocks = next(module for module in live.modules() if isinstance(module, torch.nn.ModuleList))
    prompts, reader, outputs = random_prompts([5, 70, 33]), Reader(), []
    with built_for(build):
        results = generate(model, tokenizer, prompts, hooks={0: steer, -1: reader}, **OPTIONS)

    blocks[0].register_forward_hook(lambda module, inputs, output: steer(None, None, output[0])[None])
    blocks[-1].register_forward_hook(lambda module, inputs, output: outputs.append(output[0]))
    for result in results:
        fed = result.prompt_ids + result.token_ids[:-1]
        logits = live(torch.tensor([fed], device=DEVICE)).logits[0]
        assert result.token_ids == logits[-8:, : len(tokenizer.token_bytes)].argmax(-1).tolist()
        assert reader.positions[result.index, 0] == list(range(len(fed)))
        assert_close(torch.cat(reader.hidden[result.index, 0]), outputs[-1], atol=1e-3, rtol=1e-3)


@needs_kernels
@pytest.mark.cpu
@pytest.mark.parametrize("how", [{}, {"dtype": "bfloat16"}, {"quantize": "int8"}, {"trainable": False}], ids=str)
@pytest.mark.parametrize("layer", [0, 1])
def test_other_rows_keep_their_bits_and_the_blocks_stay_compiled(tiny_folder, monkeypatch, how, layer):
    pair, [prompt] = load(tiny_folder, "cpu", **how), random_prompts([70])
    [expected] = bits(generate(*pair, [prompt], **OPTIONS))
    rows = [prompt | {"hooks": {layer: steer}}, prompt, prompt | {"hooks": {layer: Reader()}}]
    monkeypatch.setattr(Block, "__call__", None)
    monkeypatch.setattr(blocks, "run_attention", lambda *_: pytest.fail("a block ran in Python"))
    for batch_size in 1, 3:
        steered, plain, read = bits(generate(*pair, rows, batch_size=batch_size, **OPTIONS))
        assert steered != plain == read == expected


def test_a_hooked_row_neither_lends_nor_borrows_a_prefix(endless):
    [prompt] = random_prompts([70])
    with Engine(*endless) as engine:
        rows = [prompt | {"hooks": {0: steer}}, prompt] * 2
        results = [next(engine.run([row], **OPTIONS))[0] for row in rows]
    assert [result.cached_tokens for result in results] == [0, 0, 0, 69]
    assert tokens(results) == tokens(generate_batch(*endless, rows, **OPTIONS))


def test_a_change_in_place_counts_and_a_modules_hook_keeps_what_it_saw(endless):
    def in_place(row, positions, hidden):
        hidden.copy_(steer(row, positions, hidden))

    model, prompts, seen = copy.deepcopy(endless[0]), random_prompts([9]), []
    expected = generate(*endless, prompts, hooks={0: steer}, **OPTIONS)
    model.blocks[0].register_forward_hook(lambda module, inputs, output: seen.append((output, output.clone())))
    assert tokens(generate(model, endless[1], prompts, hooks={0: in_place}, **OPTIONS)) == tokens(expected)
    assert seen and all(torch.equal(*pair) for pair in seen)


def test_each_sample_sees_its_whole_text_and_no_guess(endless):
    [prompt], reader = random_prompts([100]), Reader()
    quoting = say(*prompt["prompt_ids"][:10], 251, *prompt["prompt_ids"][20:])  # right guesses, then wrong ones
    for n in 1, 3:
        reader.positions.clear()
        generate(*endless, prompt, n=n, temperature=1, max_new_tokens=20, hooks={1: reader}, logits_processor=quoting)
        assert reader.positions == {(0, sample): list(range(119)) for sample in range(n)}


def test_a_preempted_row_is_shown_its_positions_again_and_writes_the_same(endless):
    prompts, reader = random_prompts([20, 20, 20]), Reader()
    options = {"max_new_tokens": 90, "hooks": {0: steer, 1: reader}}
    cramped = generate(*endless, prompts, max_memory=6 * PAGE_BYTES, **options)
    assert max(seen.count(0) for seen in reader.positions.values()) > 1
    assert all(set(seen) == set(range(109)) for seen in reader.positions.values())
    assert tokens(cramped) == tokens(generate(*endless, prompts, **options))


def test_a_row_that_waits_for_a_slow_mask_keeps_its_pages(endless, monkeypatch):
    monkeypatch.setattr("nanobatch.engine.workers.SLOW_MASK", -1)
    reader = Reader()
    with Engine(*endless) as engine:
        [result] = engine.submit("Hi", regex="[a-z]{20}", hooks={0: reader}).result()
    assert result.text and reader.positions[0, 0] == list(range(len(reader.positions[0, 0])))


def test_beams_rankings_and_scores_are_steered(endless):
    def outcomes(model, **hooks):
        [prompt], pair = random_prompts([40]), (model, endless[1])
        beams = generate(*pair, prompt, num_beams=3, n=2, **OPTIONS, **hooks)
        [ranking] = generate(*pair, prompt, choices=["yes", "no way"], rank_choices=True, logprobs=0, **hooks)
        [scores] = score(*pair, [prompt], [" there and"], **hooks)
        return [*beams[0].logprobs, *beams[1].logprobs, *ranking.logprobs, *scores]

    oracle = copy.deepcopy(endless[0])
    oracle.blocks[0].register_forward_hook(lambda module, inputs, output: steer(None, None, output))
    assert outcomes(endless[0], hooks={0: steer}) == pytest.approx(outcomes(oracle), abs=1e-3)


@pytest.mark.parametrize(
    "kind", [{}, {"n": 2, "temperature": 1}, {"num_beams": 2}, {"choices": ["yes", "no way"], "rank_choices": True}]
)
@pytest.mark.parametrize(
    ("hook", "error"),
    [
        (lambda row, positions, hidden: 1 / 0, ZeroDivisionError),
        (lambda row, positions, hidden: 1 / (2 not in positions) and None, ZeroDivisionError),
        (lambda row, positions, hidden: hidden[0], ValueError),
    ],
)
def test_a_hook_that_raises_ends_only_its_own_prompt(endless, kind, hook, error):
    short, long = random_prompts([2, 40])
    with Engine(*endless) as engine:
        options = [OPTIONS, {"hooks": {0: hook}} | kind, OPTIONS]
        futures = [engine.submit(*call[:1], **call[1]) for call in zip([long, short, long], options, strict=True)]
    assert isinstance(futures[1].exception(), error)
    assert tokens(futures[0].result() + futures[2].result()) == tokens(generate(*endless, [long] * 2, **OPTIONS))
