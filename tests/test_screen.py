"""The greedy short cut through the head must choose what the real head would."""

import copy

import pytest
import torch
from scripted import random_prompts, tokens, with_eos
from torch import nn

from engine import kernels, screen
from engine.screen import Screen, screen_for
from generate import generate, generate_batch, score


def random_head(seed, n_out=2 * kernels.SLAB + 11, n_in=80):
    """Like a trained head: a large common part, and rows and columns of unlike size."""
    torch.manual_seed(seed)
    head = nn.Linear(n_in, n_out, bias=False).requires_grad_(False)
    head.weight.normal_().mul_(torch.rand(n_out, 1) + 0.2).mul_(torch.rand(n_in) ** 2).add_(torch.randn(n_in))
    return head


@pytest.fixture
def uses(monkeypatch):
    """For each step that went through a screen, whether the screen gave the logits."""
    outcomes, forward = [], Screen.forward

    def noting(*arguments):
        logits = forward(*arguments)
        outcomes.append(logits is not None)
        return logits

    monkeypatch.setattr(Screen, "forward", noting)
    return outcomes


@pytest.fixture
def close_run(tiny, monkeypatch):
    """A model whose tokens come in pairs that 8 bits cannot tell apart."""
    model = copy.deepcopy(tiny[0])
    torch.manual_seed(0)
    weight = torch.randn_like(model.head.weight)
    weight[1::2] = weight[:-1:2] + 1e-3 * weight[1::2]
    model.head.weight = nn.Parameter(weight)
    monkeypatch.setattr(screen, "MOST_CANDIDATES", 1)  # its vocabulary is tiny
    return model, with_eos(tiny[1])


@pytest.mark.parametrize("seed", range(6))
def test_the_best_token_is_the_real_heads_where_int8_alone_would_miss_it(seed):
    head = random_head(seed)
    head.weight[-3000:] = head.weight[:3000] + 1e-3 * torch.randn(3000, 80)
    x, n_tokens = torch.randn(200, 80) * 10 ** torch.linspace(-3, 3, 200)[:, None], head.out_features - 100 * seed
    exact = (x.double() @ head.weight.double().T)[:, :n_tokens]

    def misses(logits):
        chosen = exact.gather(1, logits[:, :n_tokens].argmax(1, keepdim=True))[:, 0]
        return (exact.amax(1) - chosen > 1e-6 * exact.abs().amax(1)).sum()

    assert misses(screen_for(head).rough(x)) > 20
    assert misses(screen_for(head)(x, head.weight, n_tokens)) == 0


def test_the_limit_holds_for_the_worst_input():
    head = random_head(0)
    layer = screen_for(head)
    errors = layer.rough(torch.eye(80)).T - head.weight  # (V, C): an input along a row's error makes the most of it
    x = errors[:300] / layer.rough.spread**2
    limits = screen.length_and_error(x * layer.rough.spread, 127) @ layer.slack.T
    used = (layer.rough(x) - head(x)).abs() / limits
    assert 0.4 < used.max() <= 1


def test_flat_logits_and_odd_heads_are_left_to_the_real_head():
    head = random_head(0)
    assert screen_for(head)(torch.zeros(2, 80), head.weight, head.out_features) is None
    assert screen_for(head)(torch.zeros(0, 80), head.weight, head.out_features).shape == (0, head.out_features)
    assert screen_for(head) is screen_for(head)
    head.weight[5, 5] = torch.inf
    assert screen_for(head) is None
    assert screen_for(nn.Linear(80, 100, bias=True)) is None


def test_the_engine_writes_the_plain_loops_text_also_after_the_head_changes(close_run, uses):
    prompts = random_prompts([3, 40, 9, 70, 17])
    for _ in range(2):
        ours, plain = (loop(*close_run, prompts, max_new_tokens=12) for loop in (generate, generate_batch))
        assert tokens(ours) == tokens(plain)
        close_run[0].head.weight.data.neg_()
    assert len(uses) >= 24
    assert all(uses)


def test_the_engine_stops_screening_when_too_many_tokens_come_close(close_run, uses, monkeypatch):
    monkeypatch.setattr(screen, "MOST_CANDIDATES", 0)
    prompts = random_prompts([3, 9])
    ours, plain = (loop(*close_run, prompts, max_new_tokens=5) for loop in (generate, generate_batch))
    assert tokens(ours) == tokens(plain)
    assert uses == [False]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.0},
        {"repetition_penalty": 1.5},
        {"logprobs": 0},
        {"num_beams": 2},
        {"regex": "[a-z]{9}"},
        {"choices": ["ab", "cd"], "rank_choices": True},
        {"logits_processor": lambda row, logits: -logits},
    ],
)
def test_one_row_that_needs_more_than_the_best_gets_the_real_head(close_run, uses, options):
    greedy, other = random_prompts([5, 5])
    results = generate(*close_run, [greedy | {"max_new_tokens": 1}, other | options], max_new_tokens=10)
    assert not any(result.error for result in results)
    assert not uses


def test_scores_and_a_healed_space_get_the_real_head(close_run, uses):
    score(*close_run, "one", " two", chat=False)
    generate(*close_run, "one ", max_new_tokens=1, chat=False)
    assert not uses


def test_gpt2_is_screened_and_writes_the_same(gpt2, uses):
    prompts = ["The capital of France is", "def main():", "Once upon a time", "1, 2, 3,"]
    ours, plain = (loop(*gpt2, prompts, max_new_tokens=16) for loop in (generate, generate_batch))
    assert tokens(ours) == tokens(plain)
    assert uses == [True] * 16
