"""A model that is hooked, wrapped, edited or trained runs as its Python says, whatever the engine has kept."""

import copy
import gc
import random
import sys
import weakref
from pathlib import Path

import pytest
import torch
from builds import needs_kernels
from scripted import random_prompts, tokens, with_eos
from torch import nn

import model as network
from nanobatch import Engine, generate, generate_batch
from nanobatch.engine import compiled
from nanobatch.engine.changes import fingerprint
from nanobatch.engine.runner import Runner
from nanobatch.kernels import bindings as kernels
from nanobatch.kernels.memory import WEIGHTS, field_of

PROMPTS, OPTIONS = random_prompts([40, 70]), {"max_new_tokens": 6, "logprobs": 0}


@pytest.fixture
def pair(tiny):
    return copy.deepcopy(tiny[0]).cpu().requires_grad_(False), with_eos(tiny[1])


class Scaled(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.factors = inner, {"default": 3.0}

    def forward(self, x):
        return self.inner(x) * self.factors["default"]


def run(engine):
    return sorted((result for (result,) in engine.run(PROMPTS, **OPTIONS)), key=lambda result: result.index)


def assert_follows(engine, pair, change):
    """The change matters, and a running engine with a warm cache then agrees with the plain loop."""
    before = run(engine)
    change()
    after, plain = run(engine), generate_batch(*pair, PROMPTS, **OPTIONS)
    assert tokens(after) == tokens(plain) and after[1].logprobs == pytest.approx(plain[1].logprobs, abs=1e-4)
    assert after[1].logprobs != pytest.approx(before[1].logprobs, abs=1e-3)


CHANGES = {
    "a matrix, through .data": lambda m: m.blocks[0].attention.qkv.weight.data.neg_(),
    "two columns swapped": lambda m: (w := m.blocks[0].mlp.down.weight).data.copy_(w[:, [1, 0, *range(2, 80)]]),
    "a norm": lambda m: m.blocks[1].mlp_norm.weight.data.mul_(2),
    "the embedding": lambda m: m.embed.weight.data.mul_(0.5),
    "the head": lambda m: m.head.weight.data.mul_(2),
    "a new bias": lambda m: setattr(m.blocks[0].mlp.down, "bias", nn.Parameter(torch.arange(48.0).sin())),
    "a setting": lambda m: setattr(m.blocks[0].attention, "window", 3),
    "a known activation": lambda m: setattr(m.blocks[0].mlp, "activation", nn.functional.relu),
    "another activation": lambda m: setattr(m.blocks[0].mlp, "activation", torch.tanh),
    "a wrapped layer": lambda m: setattr(m.blocks[0].mlp, "down", Scaled(m.blocks[0].mlp.down)),
    "a wrapped head": lambda m: setattr(m, "head", Scaled(m.head)),
    "a block less": lambda m: m.blocks.pop(1),
    "a patched forward": lambda m: setattr(m.blocks[1].mlp, "forward", lambda x: x),
    "a hook": lambda m: m.blocks[0].register_forward_hook(lambda module, inputs, output: output + 1),
    "a hook on the model": lambda m: m.register_forward_hook(lambda module, inputs, output: output * 2),
    "a hook on the embedding": lambda m: m.embed.register_forward_hook(lambda module, inputs, output: -output),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen_at_the_next_call(pair, change):
    with Engine(*pair) as engine:
        assert_follows(engine, pair, lambda: CHANGES[change](pair[0]))


def test_a_wrappers_setting_and_a_hooks_own_state_are_followed(pair):
    model, strength = pair[0], [1.0]
    model.blocks[0].mlp.down = wrapper = Scaled(model.blocks[0].mlp.down)
    with Engine(*pair) as engine:
        assert_follows(engine, pair, lambda: wrapper.factors.update(default=-1.0))
        assert run(engine)[0].cached_tokens == 39
        hook = model.blocks[0].register_forward_hook(lambda module, inputs, output: output + strength[0])
        assert_follows(engine, pair, lambda: strength.insert(0, -1.0))
        assert_follows(engine, pair, hook.remove)


def test_training_is_seen_by_the_next_call_while_another_is_under_way(pair):
    with Engine(*pair) as engine:
        stream = engine.stream("Hi", max_new_tokens=200)
        next(stream)
        assert_follows(engine, pair, lambda: pair[0].blocks[0].attention.qkv.weight.neg_())
        assert engine.stats.running == 1


def test_what_a_hook_has_kept_is_left_alone(pair):
    seen = []
    for module in pair[0].embed, pair[0].blocks[0], pair[0].head:
        module.register_forward_hook(lambda module, inputs, output: seen.append((output, output.clone())))
    generate(*pair, PROMPTS, max_new_tokens=3, repetition_penalty=2)
    assert len(seen) == 9 and all(torch.equal(kept, copied) for kept, copied in seen)


@needs_kernels
def test_only_the_hooked_block_leaves_the_kernels(pair):
    pair[0].blocks[1].mlp.up.register_forward_hook(lambda *_: None)
    assert [block is not None for block in Runner(pair[0]).blocks] == [True, False]


@needs_kernels
@pytest.mark.parametrize("part", ["MLP", "rotate", "Transformer"])
def test_edited_code_runs_even_if_no_probe_would_notice_it(pair, monkeypatch, part):
    owner, name = (network, part) if part == "rotate" else (getattr(network, part), "forward")
    original = getattr(owner, name)

    def edited(*arguments, **options):  # as before for the few tokens of a probe
        result = original(*arguments, **options)
        return result * 2 if max(result.shape[:-1].numel(), result.shape[-1]) > 60 else result

    with Engine(*pair) as engine, pytest.warns(match="has been edited"):
        assert_follows(engine, pair, lambda: monkeypatch.setattr(owner, name, edited))


@needs_kernels
def test_a_kernel_that_disagrees_is_not_trusted(pair, monkeypatch):
    monkeypatch.setitem(compiled.KERNEL_ACTIVATIONS, nn.functional.silu, kernels.GELU)
    with pytest.warns(match="does not give what its Python gives"):
        assert not any(Runner(pair[0]).blocks)


@needs_kernels
def test_packed_weights_last_from_call_to_call_and_die_with_the_model(tiny):
    model = copy.deepcopy(tiny[0]).cpu()
    assert Runner(model).blocks[0] is Runner(model).blocks[0]
    generate(model, tiny[1], "Hi", max_new_tokens=2)
    packed, model = weakref.ref(Runner(model).blocks[0]), None
    gc.collect()
    assert packed() is None


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_is_at_least_as_good_as_in_the_plain_loop(pair, dtype):
    half, options = pair[0].to(dtype), {"max_new_tokens": 1, "logprobs": 20}

    def best(loop, model):
        results = loop(model, pair[1], random_prompts([40, 70, 9, 150]), **options)
        return torch.tensor([[entry["logprob"] for entry in result.top_logprobs[0]] for result in results])

    exact = best(generate_batch, copy.deepcopy(half).float())
    assert (best(generate, half) - exact).norm() <= 1.5 * (best(generate_batch, half) - exact).norm()


def test_deterministic_mode(pair):
    expected = generate(*pair, PROMPTS, **OPTIONS)
    torch.use_deterministic_algorithms(True)
    try:
        assert generate(*pair, PROMPTS, **OPTIONS) == expected
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(64, 2048), (96, 384), (37, 101), (5, 3)])
def test_any_edit_through_data_changes_the_fingerprint(dtype, shape):
    rng = random.Random(0)
    torch.manual_seed(0)
    weight = torch.randn(shape[0] * shape[1] + 1).to(dtype)[1:].view(shape)  # as a view into a flat buffer may lie
    edits = [
        lambda w, i, j: w[i, j].copy_(w[i, j].nextafter(w[i, j] * 2)),
        lambda w, i, j: w[i, j].neg_(),
        lambda w, i, j: w[:, j].mul_(0.5),
        lambda w, i, j: w[:, j % 4 :: 4].neg_(),
        lambda w, i, j: w.neg_(),
        lambda w, i, j: w.copy_(w.roll(1, 0)),
        lambda w, i, j: w[i].copy_(w[i].flip(0)),
        lambda w, i, j: w[:: len(w) - 1].copy_(w[:: len(w) - 1].flip(0)),
    ]
    for edit in edits * 20:
        before = fingerprint(weight, {})
        assert fingerprint(weight, {}) == before
        edit(weight.data, rng.randrange(shape[0]), rng.randrange(shape[1]))
        assert fingerprint(weight, {}) != before


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_dead_matrix_gives_its_memory_back_and_leaves_its_neighbours_whole():
    def resident():
        return field_of(Path("/proc/self/status"), "VmRSS") * 1024

    matrices = [WEIGHTS.take((2**20 + 1,), torch.uint8).fill_(i) for i in range(200)]
    before, matrices = resident(), matrices[::20]
    assert before - resident() > 150 * 2**20
    assert all(matrix.eq(20 * i).all() for i, matrix in enumerate(matrices))
