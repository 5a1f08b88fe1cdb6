"""Packed and quantised linear layers against plain float32 arithmetic."""

import copy
import json
import math
from pathlib import Path

import pytest
import torch
from scripted import random_prompts, say, tokens
from torch import nn

from engine import kernels
from engine.paged import PagedCache
from engine.quantize import GROUP, Int4Linear, Int8Head, Int8Linear
from generate import generate, generate_batch, load, score


def random_linear(n_in, n_out, bias=True):
    torch.manual_seed(0)
    return nn.Linear(n_in, n_out, bias).requires_grad_(False)


def without(monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, None)


def relative_error(ours, exact):
    return ((ours - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize("saved_as", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale", [1e-6, 1, 1e7])
def test_packing_keeps_float32s_precision_whatever_the_weights(saved_as, scale):
    linear, x = random_linear(600, 70), torch.randn(9, 600)
    linear.weight.copy_(linear.weight.to(saved_as).float() * 2 ** round(math.log2(scale)))
    linear.bias *= scale
    before, exact = linear.weight.clone(), copy.deepcopy(linear).double()(x.double())
    assert relative_error(kernels.packed(linear)(x), exact) < 1e-6
    assert torch.equal(linear.weight, before)
    assert kernels.fits_16_bits(linear.weight) == (saved_as != torch.float32 and scale == 1)


def test_a_matrix_wider_than_a_slab_is_packed_whole():
    linear, x = random_linear(32, 2 * kernels.SLAB + 7), torch.randn(2, 100, 32)
    linear.weight.copy_(linear.weight.half())
    for inputs in (x, x[0, :1]):
        torch.testing.assert_close(kernels.packed(linear)(inputs), linear(inputs))


def test_the_leaner_norm_and_gelu_equal_pytorchs():
    norm = nn.RMSNorm(64, eps=1e-5).requires_grad_(False)
    norm.weight.normal_()
    x = torch.randn(5, 64) * torch.tensor([0, 1e-4, 1, 5, 1e4])[:, None]
    torch.testing.assert_close(kernels.fast_rms_norm(norm)(x), norm(x))
    torch.testing.assert_close(kernels.fast_gelu(x), nn.functional.gelu(x, approximate="tanh"))


def test_a_pack_is_kept_until_its_layer_changes():
    linear, x = random_linear(64, 32), torch.randn(3, 64)
    linear.weight.copy_(linear.weight.half())
    assert kernels.packed(linear) is kernels.packed(linear)
    for change in (lambda: linear.bias.data.add_(1), lambda: linear.weight.data[3, 5].add_(1e-3)):
        change()
        torch.testing.assert_close(kernels.packed(linear)(x), linear(x))


@pytest.mark.parametrize("has_kernel", [True, False])
@pytest.mark.parametrize(("n_in", "n_out"), [(576, 96), (48, 70)])
def test_int8_is_close_despite_outliers_and_rows_do_not_affect_each_other(monkeypatch, has_kernel, n_in, n_out):
    if not has_kernel:
        without(monkeypatch, torch, "_make_per_channel_quantized_tensor")
    linear = random_linear(n_in, n_out)
    layer, x = Int8Linear(linear), torch.randn(2, 5, n_in)
    x[..., 7] *= 50
    x[0, 0], x[0, 1] = 0, x[0, 1] * 1e4
    for ours, exact in zip(layer(x).flatten(0, 1), linear(x).flatten(0, 1), strict=True):
        assert relative_error(ours, exact) < 0.03
    torch.testing.assert_close(layer(x)[1, 2], layer(x[1, 2:3])[0], atol=1e-4, rtol=1e-5)
    assert layer(x[:, :0]).shape == (2, 0, n_out)
    assert torch.equal(copy.deepcopy(layer)(x), layer(x))


@pytest.mark.parametrize("has_kernel", [True, False])
@pytest.mark.parametrize(("n_in", "n_out"), [(576, 96), (48, 70)])
def test_int4_equals_its_weights_dequantised(monkeypatch, has_kernel, n_in, n_out):
    if not has_kernel:
        without(monkeypatch, torch, "_convert_weight_to_int4pack_for_cpu")
    linear = random_linear(n_in, n_out)
    layer, x = Int4Linear(linear), torch.randn(2, 5, n_in)
    assert layer.has_kernel == has_kernel

    # Each weight becomes the nearest of its group's sixteen levels.
    step, middle = layer.scales.float().transpose(0, 1)[:n_out].repeat_interleave(GROUP, 1)[:, :n_in].unbind(-1)
    levels = middle[..., None] + step[..., None] * torch.arange(-8, 8)
    dequantised = levels.gather(-1, (levels - linear.weight[..., None]).abs().argmin(-1, keepdim=True))[..., 0]
    assert relative_error(dequantised, linear.weight) < 0.08
    assert relative_error(layer(x), x @ dequantised.T + linear.bias) < (0.005 if has_kernel else 1e-6)


def test_int4_holds_the_blocks_in_a_sixth_of_the_memory(smollm):
    def size(module):
        return sum(tensor.nbytes for tensor in module.state_dict().values())

    model, _ = load("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu", quantize="int4")
    assert size(model.blocks) <= size(smollm[0].blocks) / 6


@pytest.mark.parametrize("bias", [True, False])
def test_the_int8_head_is_close_although_its_rows_have_much_in_common(bias):
    linear, x = random_linear(48, 2 * kernels.SLAB + 5, bias), torch.randn(2, 3, 48)
    linear.weight[:, 7], x[..., 7] = 3 + linear.weight[:, 7] / 100, 100
    linear.weight[:, 8] = 1  # a column without any spread
    ours, exact = (layer(x).log_softmax(-1) for layer in (Int8Head(linear), linear))
    assert (ours - exact).abs().max() < 0.1
    assert Int8Head(linear)(x[:, :0]).shape == (2, 0, linear.out_features)


@pytest.mark.parametrize(
    ("fixture", "name"), [("smollm", "HuggingFaceTB/SmolLM2-135M-Instruct"), ("gpt2", "openai-community/gpt2")]
)
def test_int8_keeps_the_perplexity(request, fixture, name):
    text = (Path(__file__).parent.parent / "bench/gsm8k.json").read_text(encoding="utf-8")
    text = "\n\n".join(json.loads(text)["questions"][-8:])
    pairs = request.getfixturevalue(fixture), load(name, device="cpu", quantize="int8")
    exact, ours = (torch.tensor(score(*pair, "Notes:\n", text, chat=False)).mean() for pair in pairs)
    assert math.exp(exact - ours) < 1.05


def test_a_quantised_models_cache_is_half_the_size_and_gives_the_same_logprobs(tiny, tiny_folder):
    model, tokenizer = load(tiny_folder, device="cpu", quantize="int8")
    assert 2 * PagedCache(model, 2**20).page_bytes == PagedCache(tiny[0], 2**20).page_bytes
    start = random_prompts([200], seed=1)[0]["prompt_ids"]  # shared by enough rows to be read in one call
    prompts = random_prompts([3, 70]) + [{"prompt_ids": [*start, i]} for i in range(3, 8)]
    options = {"max_new_tokens": 6, "logprobs": 0, "logits_processor": say(*range(10, 16))}
    ours, plain = (loop(model, tokenizer, prompts, **options) for loop in (generate, generate_batch))
    for a, b in zip(ours, plain, strict=True):  # the plain loop's cache is float32
        assert a.logprobs == pytest.approx(b.logprobs, abs=0.1)


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_quantised_models_run_in_both_loops(tiny_folder, kind):
    pair, prompts = load(tiny_folder, device="cpu", quantize=kind), random_prompts([3, 40, 9])
    assert tokens(generate(*pair, prompts, max_new_tokens=3)) == tokens(
        generate_batch(*pair, prompts, max_new_tokens=3)
    )
    with pytest.raises(ValueError, match="int3"):
        load(tiny_folder, quantize="int3")
