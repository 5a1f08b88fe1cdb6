"""Qwen3.5 and Gemma 4: their published form, their states in the engine, and their bits. test_model.py has logits."""

import json
import math
import random
from functools import cache

import pytest
import torch
from builds import built_for, needs_kernels, threads
from safetensors.torch import save_file
from tiny import DEVICE, save_tiny, save_tokenizer, tiny_reference

from nanobatch import Engine, generate, generate_batch, load, save, score
from nanobatch.engine.states import States
from nanobatch.models.families import respell

GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 24}
MODELS = {"qwen3_5_moe_text": {}, "gemma4_text": GEMMA_EXPERTS, "gemma4_unified_text": {}, "qwen3_moe": {}}
OPTIONS = {"max_new_tokens": 8, "ignore_eos": True, "logprobs": 0, "quiet": True}
rng = random.Random(0)
PREFIX = rng.choices(range(3, 250), k=70)
PROMPTS = [start + rng.choices(range(3, 250), k=n) for start in (PREFIX, []) for n in (1, 2, 30, 33, 100)]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda family: save_tiny(tmp_path_factory.mktemp(family), family, **MODELS.get(family, {})))


@pytest.fixture(scope="module")
def qwen(folder_of):
    return load(folder_of("qwen3_5_text"), DEVICE, "float32")


@torch.no_grad()
def assert_scores_as(reference, results, tolerance=3e-4):
    for result in results:
        logits = reference(torch.tensor([result.prompt_ids + result.token_ids]), use_cache=False).logits[0]
        logprobs = logits[len(result.prompt_ids) - 1 : -1].log_softmax(-1)
        expected = logprobs[range(len(result.token_ids)), result.token_ids].tolist()
        assert result.logprobs == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text", "gemma4_text", "gemma4_unified_text"])
def test_the_published_form(tmp_path, family):
    """In bfloat16 beside other towers, with experts stacked, spare keys, and tensors for multi-token prediction."""
    reference = tiny_reference(family, tie_word_embeddings=True, **MODELS.get(family, {}))
    for tensor in reference.state_dict().values():
        tensor.copy_(tensor.bfloat16())
    weights = {name.replace("model.", "model.language_model.", 1): x for name, x in reference.state_dict().items()}
    del weights["lm_head.weight"]
    others = ["mtp.fc", "model.visual.merger.norm", "model.audio_tower.output_proj", "model.embed_vision.projection"]
    others += ["model.language_model.layers.3.self_attn.k_proj"] * (family == "gemma4_text")
    weights |= {f"{name}.weight": torch.ones(2) for name in others}
    save_file({name: tensor.bfloat16() for name, tensor in weights.items()}, tmp_path / "model.safetensors")
    text = json.loads(reference.config.to_json_string())
    if text.pop("per_layer_config", None):
        text |= {"global_head_dim": 16, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
    text["rope_parameters"] |= {"mrope_interleaved": True, "mrope_section": [1, 1, 0]} if "qwen" in family else {}
    config = {"model_type": family.removesuffix("_text"), "text_config": text, "vision_config": {"depth": 1}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    pair = load(save_tokenizer(tmp_path), DEVICE, "float32", trainable=False)
    results = generate(*pair, PROMPTS[3:7], **OPTIONS)
    assert_scores_as(reference, results)
    save(*pair, tmp_path / "saved")
    assert generate(*load(tmp_path / "saved", DEVICE, "float32"), PROMPTS[3:7], **OPTIONS) == results


def test_either_part_of_a_config_may_tie_the_head():
    for outer, inner in (True, False), (False, True):
        raw = {"model_type": "qwen3_5", "tie_word_embeddings": outer, "text_config": {"tie_word_embeddings": inner}}
        assert respell(raw)["tie_word_embeddings"]


@pytest.mark.cpu
@pytest.mark.parametrize("family", MODELS)
def test_the_engine_in_pytorch_alone(folder_of, family):
    with built_for("pytorch"):
        results = generate(*load(folder_of(family)), PROMPTS, batch_size=4, **OPTIONS)
    assert_scores_as(tiny_reference(family, **MODELS[family]), results)


@needs_kernels
@pytest.mark.cpu
@pytest.mark.parametrize("quantize", [None, "int16", "int8", "int4"])
@pytest.mark.parametrize("family", MODELS)
def test_a_row_has_the_same_bits_alone_and_in_a_batch(folder_of, family, quantize):
    pair = load(folder_of(family), quantize=quantize, trainable=False)
    with threads(1):
        alone = generate(*pair, PROMPTS[2:8], batch_size=1, **OPTIONS)
    assert generate(*pair, PROMPTS[2:8], **OPTIONS) == alone
    if quantize is None:
        assert_scores_as(tiny_reference(family, **MODELS[family]), alone)
    else:  # by the median, as rounding may send the odd token to another expert
        exact = score(*load(folder_of(family)), PROMPTS[2:8], [result.token_ids for result in alone], quiet=True)
        changes = torch.tensor(exact) - torch.tensor([result.logprobs for result in alone])
        assert changes.abs().median() < {"int16": 0.003, "int8": 0.3, "int4": 1.0}[quantize]


def test_a_prompt_goes_on_from_a_snapshot(qwen):
    with Engine(*qwen) as engine:
        options = {name: OPTIONS[name] for name in OPTIONS if name != "quiet"}
        first = [engine.submit(prompt, **options).result()[0] for prompt in PROMPTS[:5]]
        turn = first[-1].prompt_ids + first[-1].token_ids + [7, 8]
        [second] = engine.submit(turn, **options).result()
    assert [result.cached_tokens for result in [*first, second]] == [0, 64, 64, 64, 64, 160]
    assert_scores_as(tiny_reference("qwen3_5_text"), [*first, second])


def test_rows_behind_one_prefix_wait_for_its_snapshot(qwen):
    results = generate(*qwen, [PREFIX + [n] * 40 for n in range(3, 11)], **OPTIONS)
    assert [result.cached_tokens for result in results] == [0, 0] + [64] * 6


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"n": 3, "temperature": 1.0, "seed": 1}], ids=str)
def test_states_count_against_max_memory(qwen, monkeypatch, options):
    held, begin_step = [], States.begin_step

    def counting(states, row):
        begun = begin_step(states, row)
        held.append(len({*map(id, states.of_rows.values()), *map(id, states.snapshots.values())}))
        return begun

    expected = generate(*qwen, PROMPTS, **OPTIONS | options)
    monkeypatch.setattr(States, "begin_step", counting)
    results = generate(*qwen, PROMPTS, max_memory=7 * qwen[0].state_bytes, **OPTIONS | options)
    assert max(held) == 3 and [r.token_ids for r in results] == [r.token_ids for r in expected]
    assert_scores_as(tiny_reference("qwen3_5_text"), results)


def test_a_state_that_does_not_fit_fails_its_row(qwen):
    [result] = generate(*qwen, [PREFIX], max_memory=qwen[0].state_bytes // 2, **OPTIONS)
    assert "beside a state" in result.error and "max_memory" in result.error


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text"])
@pytest.mark.parametrize("loop", [generate, generate_batch])
def test_forced_tokens_and_hooks(folder_of, family, loop):
    """Rows then feed unlike numbers of tokens, so the plain loop pads in the middle of their texts."""
    seen = []
    rows = [{"prompt_ids": PROMPTS[i], "regex": regex} for i, regex in [(5, "[a-f]-fixed-[a-f]"), (7, "[a-f]{7}")]]
    rows[0]["hooks"] = {1: lambda row, positions, hidden: seen.extend(positions.tolist())}
    results = loop(*load(folder_of(family), DEVICE, "float32"), rows, max_new_tokens=20, logprobs=0, quiet=True)
    assert seen == list(range(len(seen))) and len(seen) > 5
    assert_scores_as(tiny_reference(family, **MODELS.get(family, {})), results)


def test_padding_on_the_right_and_a_long_text(qwen):
    ids = torch.tensor([PROMPTS[4], PROMPTS[4]], device=DEVICE)  # three of the delta rule's chunks
    mask = torch.arange(170, device=DEVICE) < torch.tensor([[170], [9]], device=DEVICE)
    logits = qwen[0](ids, (mask.cumsum(-1) * mask).long() - 1)
    expected = tiny_reference("qwen3_5_text").to(DEVICE)(ids).logits
    torch.testing.assert_close(logits[mask], expected[mask], atol=3e-4, rtol=3e-4)


@needs_kernels
@pytest.mark.cpu
def test_a_nan_in_the_router_fails_the_row(folder_of):
    model, tokenizer = load(folder_of("qwen3_moe"))
    model.blocks[0].mlp.router.weight.data[3, 0] = math.nan
    assert "NaN" in generate(model, tokenizer, "Hi", **OPTIONS)[0].error


class Recording(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        self.latest = x
        return 2 * self.inner(x)


def test_a_wrapped_part_and_trained_weights_are_run(folder_of):
    model, tokenizer = load(folder_of("qwen3_5_text"), DEVICE, "float32")
    before = generate(model, tokenizer, PROMPTS[7], **OPTIONS)
    model.blocks[0].mlp = Recording(model.blocks[0].mlp)
    model.blocks[2].attention.A_log.data += 1
    [after] = generate(model, tokenizer, PROMPTS[7], **OPTIONS)
    assert model.blocks[0].mlp.latest.shape == (1, 48) and after != before[0]
    assert after.logprobs == pytest.approx(
        generate_batch(model, tokenizer, PROMPTS[7], **OPTIONS)[0].logprobs, abs=3e-4
    )
