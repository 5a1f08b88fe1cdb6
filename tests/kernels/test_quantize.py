"""Quantised layers and models against float32."""

import copy
import json
import math
from pathlib import Path

import pytest
import torch
from builds import built_for, needs_kernels, relative_error, threads
from scripted import random_prompts, say, tokens
from tiny import EXPERTS, FAMILIES, save_tiny
from torch import nn

from nanobatch import generate, generate_batch, load, score
from nanobatch.engine.runner import Runner
from nanobatch.kernels.quantize import QuantizedLinear, quantize

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GSM8K = Path(__file__).parents[2] / "bench/gsm8k.json"


@pytest.fixture(params=["native", "pytorch"])
def build(request):
    with built_for(request.param):
        yield


def random_linear(inputs, outputs, bias=True):
    torch.manual_seed(0)
    return nn.Linear(inputs, outputs, bias).requires_grad_(False)


@pytest.mark.parametrize(("bits", "within"), [(8, 0.03), (4, 0.13)])
@pytest.mark.parametrize(("inputs", "outputs"), [(576, 96), (48, 70)])
def test_a_layer_is_close_despite_outliers_and_rows_do_not_affect_each_other(build, bits, within, inputs, outputs):
    linear = random_linear(inputs, outputs)
    layer, x = QuantizedLinear(linear, bits), torch.randn(2, 5, inputs)
    x[..., 7] *= 50
    x[0, 0], x[0, 1] = 0, x[0, 1] * 1e4
    for ours, exact in zip(layer(x).flatten(0, 1), linear(x).flatten(0, 1), strict=True):
        assert relative_error(ours, exact) < within
    torch.testing.assert_close(layer(x)[1, 2], layer(x[1, 2:3])[0], atol=1e-4, rtol=1e-5)
    assert layer(x[:, :0]).shape == (2, 0, outputs)
    assert torch.equal(copy.deepcopy(layer)(x), layer(x))


@pytest.mark.parametrize("bias", [True, False])
def test_a_head_is_close_although_its_rows_have_much_in_common(build, bias):
    linear, x = random_linear(48, 6000, bias), torch.randn(2, 3, 48)
    linear.weight[:, 7], x[..., 7] = 3 + linear.weight[:, 7] / 100, 100
    linear.weight[:, 8] = 1  # a column without any spread
    ours, exact = (layer(x).log_softmax(-1) for layer in (QuantizedLinear(linear, 8), linear))
    assert (ours - exact).abs().max() < 0.1


@pytest.mark.parametrize(
    ("fixture", "name", "kind", "ratio"),
    [
        ("smollm", SMOLLM, "int8", 1.02),
        ("smollm", SMOLLM, "int4", 1.1),
        ("gpt2", "openai-community/gpt2", "int8", 1.02),
    ],
)
def test_perplexity_is_kept(request, fixture, name, kind, ratio):
    text = "\n\n".join(json.loads(GSM8K.read_bytes())["questions"][-12:])
    pairs = request.getfixturevalue(fixture), load(name, device="cpu", quantize=kind)
    exact, ours = (torch.tensor(score(*pair, "Notes:\n", text, chat=False)).mean() for pair in pairs)
    assert math.exp(exact - ours) < ratio


@pytest.mark.parametrize(("name", "within"), [(SMOLLM, 0.002), ("EleutherAI/pythia-70m", 0.006)])
def test_int16_hardly_changes_a_logprob(name, within):
    text = "\n\n".join(json.loads(GSM8K.read_bytes())["questions"][-3:])
    pairs = (load(name, device="cpu", quantize=kind, trainable=False) for kind in (None, "int16"))
    exact, ours = (torch.tensor(score(*pair, "Notes:\n", text, chat=False)) for pair in pairs)
    assert 0 < (exact - ours).abs().mean() < within


def test_int4_takes_under_5_bits_a_weight_and_is_the_same_model_on_any_number_of_threads(smollm):
    states = []
    for count in 1, 3:
        with threads(count):
            states.append(load(SMOLLM, device="cpu", quantize="int4")[0].blocks.state_dict())
    assert all(torch.equal(states[0][name], states[1][name]) for name in states[0])
    assert 8 * sum(t.nbytes for t in states[0].values()) < 5 * sum(p.numel() for p in smollm[0].blocks.parameters())


@needs_kernels
def test_a_quantised_models_cache_is_half_the_size_and_gives_the_same_logprobs(tiny_folder):
    model, tokenizer = load(tiny_folder, device="cpu", quantize="int8")
    assert Runner(model).layout.dtype == torch.float16
    options = {"max_new_tokens": 6, "logprobs": 0, "logits_processor": say(*range(10, 16))}
    ours, plain = (loop(model, tokenizer, random_prompts([3, 200]), **options) for loop in (generate, generate_batch))
    for a, b in zip(ours, plain, strict=True):  # the plain loop's cache is float32
        assert a.logprobs == pytest.approx(b.logprobs, abs=0.1)


@pytest.mark.filterwarnings("ignore:quantised weights")
@pytest.mark.parametrize("kind", ["int16", "int8", "int4"])
def test_quantised_models_run_in_both_loops(build, tiny_folder, kind):
    pair, prompts = load(tiny_folder, device="cpu", quantize=kind), random_prompts([3, 40, 9])
    plain = generate_batch(*pair, prompts, max_new_tokens=3, logprobs=0)
    # A last digit can move an input to the next level, so near ties part often. Score the same tokens instead.
    for logprobs, result in zip(score(*pair, prompts, tokens(plain)), plain, strict=True):
        assert logprobs == pytest.approx(result.logprobs, abs=0.15)
    with pytest.raises(ValueError, match="int3"):
        load(tiny_folder, quantize="int3")


@needs_kernels
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize(("inputs", "outputs"), [(576, 96), (48, 70), (1, 1)])
def test_c_rounds_the_weights_as_pytorch_does(bits, inputs, outputs):
    linear = random_linear(inputs, outputs)
    in_c = QuantizedLinear(linear, bits).unpacked()
    with built_for("pytorch"):
        in_pytorch = QuantizedLinear(linear, bits).unpacked()
    assert torch.isclose(in_c, in_pytorch, atol=1e-4).float().mean() > 0.98  # a tie may fall either way
    assert relative_error(in_c, linear.weight) < {8: 0.015, 4: 0.08}[bits]


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_is_not_rounded_away(build, bits, bad):
    linear = random_linear(40, 1000)
    linear.weight[1, 5] = bad
    assert not QuantizedLinear(linear, bits)(torch.ones(1, 40))[0, 1].isfinite()


def test_likely_inputs_lessen_the_error(build):
    linear, (seen, unseen) = random_linear(256, 64), torch.randn(2, 32, 256)
    seen[:, ::50], unseen[:, ::50] = 30 * seen[:, ::50], 30 * unseen[:, ::50]
    layers = (QuantizedLinear(linear, 4, quantize([linear.weight], 4, inputs)) for inputs in (None, seen))
    without, with_inputs = (relative_error(layer(unseen), linear(unseen)) for layer in layers)
    assert with_inputs < 0.6 * without


def test_one_token_with_a_huge_channel_does_not_coarsen_the_weights(build):
    linear, (seen, unseen) = random_linear(256, 64), torch.randn(2, 32, 256)
    seen[0, 7] = 1e5
    layers = (QuantizedLinear(linear, 8, quantize([linear.weight], 8, inputs)) for inputs in (None, seen))
    without, with_inputs = (relative_error(layer(unseen), linear(unseen)) for layer in layers)
    assert with_inputs < 1.5 * without


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_is_close_in_int16_and_int8(tmp_path, family):
    # A near tie may send a token to another expert, and a recurrent layer would carry that on to all later ones.
    no_ties = {"num_experts_per_tok": EXPERTS["num_experts"]} if family == "qwen3_5_moe_text" else {}
    ids, folder = torch.arange(3, 447, 12), save_tiny(tmp_path, family, **no_ties)
    exact = load(folder, "cpu")[0](ids).detach()
    for kind, within in ("int16", 0.002), ("int8", 0.1):
        errors = (load(folder, "cpu", quantize=kind)[0](ids).detach() - exact).norm(dim=1) / exact.norm(dim=1)
        assert errors.median() < within

    def scores(kind):  # these go through the engine's cache
        pair = load(folder, "cpu", quantize=kind)
        return torch.tensor(score(*pair, [{"prompt_ids": [3]}], [ids.tolist()], quiet=True))

    assert (scores("int16") - scores(None)).abs().median() < 0.005


def test_without_the_kernels_a_warning_says_slower(tiny_folder):
    with built_for("pytorch"), pytest.warns(UserWarning, match="many times slower") as said:
        load(tiny_folder, "cpu", quantize="int4")
    assert said[0].filename == __file__
