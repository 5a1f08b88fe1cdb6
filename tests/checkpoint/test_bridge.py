"""transformers' own modules under our loops: the same text as under its own, or a refusal."""

import copy
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from builds import needs_kernels
from scripted import both_loops
from test_model import IDS, assert_same_greedy_tokens, edit_config, edit_weights
from tiny import CHAT_TEMPLATE, DEVICE, save_tiny, save_tokenizer, tiny_reference
from torch.testing import assert_close

from nanobatch import Engine, generate, generate_batch, load, save, score
from nanobatch.checkpoint.load import way_of
from nanobatch.checkpoint.own_cache import OwnCache
from nanobatch.checkpoint.packed_format import quantised_as
from nanobatch.engine.paged import Chunk
from nanobatch.kernels.quantize import int16_is_faster

pytestmark = pytest.mark.filterwarnings("ignore:nanobatch lacks")
WINDOW = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 12}
BRIDGED = {  # model_type -> config
    "gemma": {"head_dim": 16},
    "gemma3_text": {},
    "phi": {"hidden_size": 64},
    "phi3": {},
    "smollm3": {},
    "olmo": {"clip_qkv": 1.0},
    "olmo2": {},
    "olmo3": WINDOW,
    "olmoe": EXPERTS,
    "granite": {"attention_multiplier": 0.1, "embedding_multiplier": 2.0, "logits_scaling": 0.5},
    "granitemoe": {"num_local_experts": 4},
    "granitemoehybrid": {
        "num_local_experts": 0,
        "mamba_n_heads": 4,
        "layer_types": ["attention"] * 2,
        "position_embedding_type": "rope",
    },
    "qwen2_moe": EXPERTS | WINDOW | {"use_sliding_window": True, "moe_intermediate_size": 24},
    "qwen3_moe": {},
    "mixtral": {"num_local_experts": 4, "sliding_window": 8},
    "starcoder2": {"sliding_window": 8},
    "opt": {"ffn_dim": 80, "word_embed_proj_dim": 32},
    "cohere": {"logit_scale": 1.0},
    "cohere2": WINDOW | {"logit_scale": 1.0},
    "glm4": {"head_dim": 16},
    "ministral": WINDOW | {"head_dim": 16},
    "exaone4": WINDOW,
    "helium": {"head_dim": 12},
    "deepseek_v3": LATENT | {"num_key_value_heads": 4, "first_k_dense_replace": 2},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
}
LONG = IDS.flatten().tolist()
PROMPTS = [LONG[:1], LONG[5:12], LONG[:64], LONG[:70]]  # past the windows, and across the engine's pages


def refusal(name, **options):
    with pytest.raises((ValueError, OSError)) as caught:
        load(name, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def tokens(model, tokenizer, loop=generate, **options):
    prompts = [{"prompt_ids": ids} for ids in PROMPTS]
    return [result.token_ids for result in loop(model, tokenizer, prompts, max_new_tokens=6, **options)]


@pytest.mark.parametrize("family", BRIDGED)
def test_both_loops_write_what_transformers_writes(tiny, family):
    live = tiny_reference(family, **BRIDGED[family]).to(DEVICE)
    model, tokenizer = load(live, tokenizer=tiny[1])
    assert way_of(model) == "bridged"
    with torch.no_grad():
        assert_close(model(IDS), live(IDS).logits, atol=1e-4, rtol=1e-4)
    assert_same_greedy_tokens(model, tokenizer, live, PROMPTS, 8)


def test_a_family_that_we_lack_loads_by_name_with_one_line(tmp_path, capfd):
    save_tiny(tmp_path, "olmo2", chat_template=CHAT_TEMPLATE)
    capfd.readouterr()
    with pytest.warns(UserWarning, match="olmo2.*transformers' own modules") as heard:
        model, tokenizer = load(tmp_path, DEVICE, "float32")
    assert len(heard) == 1 and capfd.readouterr() == ("", "")
    assert tokenizer.has_chat_template
    assert_close(model(IDS), tiny_reference("olmo2").to(DEVICE)(IDS).logits, atol=1e-4, rtol=1e-4)
    save(model, tokenizer, tmp_path / "again")
    assert_close(load(tmp_path / "again", DEVICE, "float32")[0](IDS), model(IDS))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("stablelm", {"qk_layernorm": True}),
        ("llama", {"hidden_act": "relu2"}),
        ("gemma3_text", {"final_logit_softcapping": 2.0}),
    ],
)
def test_so_does_a_switch_that_we_lack(tmp_path, family, options):
    model, _ = load(save_tiny(tmp_path, family, **options), DEVICE, "float32")
    assert_close(model(IDS), tiny_reference(family, **options).to(DEVICE)(IDS).logits, atol=1e-4, rtol=1e-4)


def test_constraints_beams_and_scores_equal_those_of_our_own_network(tiny):
    bridged = load(tiny_reference().to(DEVICE), tokenizer=tiny[1])
    for options in {"regex": "[a-z]{3} [0-9]+"}, {"num_beams": 3}, {"temperature": 1.0, "seed": 3, "n": 2}:
        assert tokens(*bridged, **options) == tokens(*tiny, **options)
    assert_close(*(score(*pair, ["Hello"], [" there and"]) for pair in (bridged, tiny)), atol=1e-4, rtol=1e-4)


def test_a_window_longer_than_the_probe_is_read_from_the_mask(tiny):
    options = BRIDGED["qwen2_moe"] | {"sliding_window": 100}
    config = load(tiny_reference("qwen2_moe", **options), tokenizer=tiny[1])[0].config
    assert (config.window, config.windowed_layers) == (100, (0,))


# ----------------------------------------------------------------------------------------- transformers' own cache

LINEAR, FULL = "linear_attention", "full_attention"
CONV = {"layer_types": ["conv", FULL], "block_multiple_of": 16}
DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
SPARSE = {"indexer_n_heads": 16, "indexer_head_dim": 16, "indexer_budget": 16, "hc_lowrank": 8, "head_dim": 16}
SINKS = WINDOW | {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16}
LLAMA4 = {"num_local_experts": 2, "intermediate_size_mlp": 32, "head_dim": 16, "no_rope_layer_interval": 2}
OWN_CACHE = {  # model_type -> config
    "lfm2": CONV,
    "qwen4_text": DELTA | SPARSE | {"layer_types": [LINEAR, "indexed_attention"]},
    "gpt_oss": SINKS,
    "llama4_text": LLAMA4 | {"attention_chunk_size": 8, "floor_scale": 40},  # past which padding would be wrong
    "bloom": {},
    "mamba": {"intermediate_size": 96},  # forgets its state if it is fed several tokens at once
    "roformer": {"is_decoder": True},  # takes its positions from the length of the cache
    "rwkv": {},  # mixes up the rows of a batch
    "openai-gpt": {},  # has no cache
}


def assert_own_logprobs(reference, results, tolerance=1e-3):
    for result in results:
        ids = torch.tensor([result.prompt_ids + result.token_ids], device=reference.device)
        with torch.no_grad():
            logprobs = reference(ids, use_cache=False).logits[0, len(result.prompt_ids) - 1 : -1].log_softmax(-1)
        expected = logprobs[range(len(result.token_ids)), result.token_ids].tolist()
        assert expected and result.logprobs == pytest.approx(expected, abs=tolerance)


def ragged(pair, **options):
    """Rows end at different steps, and others take their places."""
    prompts = [{"prompt_ids": ids, "max_new_tokens": 2 + i} for i, ids in enumerate([*PROMPTS[::-1], LONG[3:20]])]
    return generate(*pair, prompts, batch_size=3, ignore_eos=True, logprobs=0, **options)


@pytest.fixture(scope="module")
def hybrid(tiny):
    return load(tiny_reference("lfm2", **CONV).to(DEVICE), tokenizer=tiny[1])


@pytest.mark.parametrize("family", OWN_CACHE)
def test_other_networks_give_the_logprobs_of_their_own_forward(tiny, family):
    live = tiny_reference(family, **OWN_CACHE[family]).to(DEVICE)
    pair = load(live, tokenizer=tiny[1])
    assert way_of(pair[0]) == "transformers' own cache"
    assert_own_logprobs(live, ragged(pair))
    forced = generate(*pair, ["a", "Hello there"], regex="[a-z]-fixed-[0-9]", n=2, temperature=1.0, seed=0, logprobs=0)
    assert_own_logprobs(live, forced)


def test_beams_scores_and_later_turns_share_a_cache_without_harm(hybrid):
    live, options = hybrid[0].live, {"max_new_tokens": 4, "logprobs": 0}
    assert_own_logprobs(live, generate(*hybrid, PROMPTS, num_beams=3, **options))
    own = live(IDS[:1]).logits[0, :-1].log_softmax(-1).gather(1, IDS[0, 1:, None])[:, 0].tolist()
    assert score(*hybrid, [IDS[0, :1].tolist()], [IDS[0, 1:].tolist()])[0] == pytest.approx(own, abs=1e-4)
    with Engine(*hybrid) as engine:
        first = [result for [result] in engine.run([LONG[:70], LONG[1:71]], **options)]
        second = [result for [result] in engine.run([r.prompt_ids + r.token_ids + [7] for r in first], **options)]
    assert all(result.cached_tokens for result in second)
    assert_own_logprobs(live, second)


def test_half_precision_does_not_hide_a_forgotten_state(tiny):
    live = tiny_reference("mamba", **OWN_CACHE["mamba"]).to(DEVICE, torch.bfloat16)
    for block in live.backbone.layers:
        block.mixer.D.data *= 1000  # the path around the state, which then counts for less than rounding does
    assert not load(live, tokenizer=tiny[1])[0].continues


def test_it_follows_a_peft_model_that_is_being_trained(tiny):
    peft = pytest.importorskip("peft")
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", lora_dropout=0.5)
    live = peft.get_peft_model(tiny_reference("lfm2", **CONV).to(DEVICE), lora).train()
    pair = load(live, tokenizer=tiny[1])
    before = tokens(*pair)
    live(IDS, labels=IDS).loss.backward()
    torch.optim.Adam(live.parameters(), 0.1).step()
    results = ragged(pair)
    assert live.training and tokens(*pair) != before
    assert_own_logprobs(live.eval(), results)


def test_rows_of_unequal_lengths_decode_in_one_forward(hybrid, monkeypatch):
    shapes, call = [], OwnCache.call
    monkeypatch.setattr(OwnCache, "call", lambda self, **x: shapes.append(x["input_ids"].shape) or call(self, **x))
    generate(*hybrid, [LONG[:2], LONG[5:12], LONG[20:33]], max_new_tokens=5, ignore_eos=True)
    assert shapes[3:] == [(3, 1)] * 4


def test_a_row_that_waits_keeps_neither_its_batch_nor_its_padding(hybrid):
    long, short = {}, {}

    def feed(*rows):
        with torch.no_grad():
            hybrid[0].run_chunks([Chunk(ids, start, [], 1, state=state) for ids, start, state in rows])

    feed((LONG[:30], 0, long), (LONG[:2], 0, short))
    feed(([5], 30, long), ([5], 2, short))
    feed(([6], 31, long))
    assert short["past"].cache.layers[1].keys.shape == (1, 2, 3, 12)


def test_what_its_own_cache_cannot_do_is_refused_by_name(hybrid):
    with pytest.raises(ValueError, match=r"lfm2.*plain loop"):
        generate_batch(*hybrid, ["Hello"])
    hooked, plain = generate(*hybrid, [{"prompt": "a", "hooks": {0: lambda *_: None}}, "b"], max_new_tokens=2)
    assert "cannot take hooks" in hooked.error and plain.error is None


# ------------------------------------------------------------------------------------- packed and quantised weights


def save_in_16_bits(folder, family, **options):
    """Returns what transformers makes of it in float32."""
    tiny_reference(family, **options).bfloat16().save_pretrained(folder)
    save_tokenizer(folder)
    auto = transformers.AutoModelForCausalLM
    return auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def size_of(model):
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


@needs_kernels
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma2", {"head_dim": 16, "attn_logit_softcapping": 1.0}),  # a scaled, tied embedding, and a soft cap
        ("gpt_oss", SINKS),  # experts that are stored as one tensor, transposed
        ("olmoe", EXPERTS),  # experts that transformers stacks as it reads
        ("mamba", OWN_CACHE["mamba"]),  # multiplies by a layer's weight itself
    ],
)
def test_frozen_weights_are_packed_without_loss(tmp_path, family, options):
    reference = save_in_16_bits(tmp_path / "model", family, **options)
    pair = load(tmp_path / "model", "cpu", trainable=False)
    assert sum(parameter.numel() for parameter in pair[0].parameters()) < 0.1 * reference.num_parameters()
    (tmp_path / "model/model.safetensors").write_bytes(b"")  # nothing may be left in the file
    assert_own_logprobs(reference, ragged(pair))
    save(*pair, tmp_path / "again")
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "again")
    assert_close(again.state_dict(), reference.state_dict())


@needs_kernels
@pytest.mark.parametrize(("family", "options"), [("olmoe", EXPERTS), ("lfm2", CONV)])
def test_quantised_weights_are_small_and_near(tmp_path, family, options):
    reference = save_in_16_bits(tmp_path, family, hidden_size=128, intermediate_size=256, **options)
    frozen, ids = load(tmp_path, "cpu", trainable=False)[0], IDS[0].cpu()
    exact = reference(ids[None]).logits[0]
    for quantize, size, error in ("int16", 1.1, 0.002), ("int8", 0.8, 0.1), ("int4", 0.65, 0.5):
        model, tokenizer = load(tmp_path, "cpu", quantize=quantize, trainable=False)
        assert (quantised_as(model), way_of(model)) == (quantize, way_of(frozen))
        assert size_of(model) < size * size_of(frozen)
        assert 0 < ((model(ids) - exact).norm(dim=1) / exact.norm(dim=1)).median() < error
        assert all(tokens(model, tokenizer))
    with pytest.raises(ValueError, match=f"quantised {family} model cannot be saved"):
        save(model, tokenizer, tmp_path / "again")
    assert quantised_as(load(tmp_path, "cpu", quantize="auto")[0]) == ("int16" if int16_is_faster() else None)
    assert quantised_as(load(tmp_path, "cpu", "float32", quantize="auto")[0]) is None


# ------------------------------------------------------------------------------------- checkpoints as they are found


@pytest.mark.parametrize("trainable", [True, False])
def test_a_text_model_runs_beside_its_vision_tower_with_a_lora_on_both(tmp_path, trainable):
    peft = pytest.importorskip("peft")
    eyes = {"model_type": "pixtral", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    eyes |= {"num_attention_heads": 2, "head_dim": 8, "image_size": 8, "patch_size": 4}
    config = transformers.Mistral3Config(text_config=tiny_reference("mistral").config, vision_config=eyes)
    base = transformers.Mistral3ForConditionalGeneration(config).eval()
    base.save_pretrained(save_tokenizer(tmp_path / "base"))
    tuned = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False))
    tuned.save_pretrained(tmp_path / "lora")
    pair = load(tmp_path / "base", "cpu", adapter=tmp_path / "lora", trainable=trainable)
    assert_own_logprobs(tuned.eval(), ragged(pair))


def test_a_compiled_models_names_and_a_scaling_that_was_added_by_hand_are_read(tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    rope = {"rope_parameters": yarn | {"rope_theta": 1e6}}
    edit_config(save_tiny(tmp_path, "olmo2"), rope_parameters={"rope_theta": 1e6}, rope_scaling=yarn)
    edit_weights(tmp_path, lambda weights: {f"_orig_mod.{name}": x for name, x in weights.items()})
    assert_own_logprobs(tiny_reference("olmo2", **rope), ragged(load(tmp_path, "cpu")))


def test_a_quantization_config_counts_only_if_the_weights_are_no_floats(tmp_path):
    save_tiny(tmp_path, "olmo2")
    edit_config(tmp_path, quantization_config={"quant_method": "bitsandbytes", "load_in_4bit": True})
    assert_own_logprobs(tiny_reference("olmo2"), ragged(load(tmp_path, "cpu")))
    edit_weights(tmp_path, lambda weights: weights | {"lm_head.weight": weights["lm_head.weight"].to(torch.int8)})
    assert "is quantised" in refusal(tmp_path)


@pytest.mark.parametrize("trainable", [True, False])
def test_gpt_oss_is_read_from_mxfp4(tmp_path, trainable):
    """Each byte holds two codes, the low half first, and each 32 of them have a power of two as their scale."""
    sizes = SINKS | {"hidden_size": 64, "intermediate_size": 32}
    reference, generator = tiny_reference("gpt_oss", **sizes), torch.Generator().manual_seed(0)
    levels, state = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]), dict(reference.state_dict())
    for name in [name for name in state if name.endswith(("gate_up_proj", "down_proj"))]:
        weight = state.pop(name).mT  # (experts, outputs, inputs)
        codes = torch.randint(16, weight.shape, generator=generator)
        weight.copy_(torch.cat([levels, -levels])[codes] / 32)
        state[f"{name}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).byte().unflatten(-1, (-1, 16))
        state[f"{name}_scales"] = torch.full(state[f"{name}_blocks"].shape[:-1], 127 - 5, dtype=torch.uint8)
    edit_weights(save_tiny(tmp_path, "gpt_oss", **sizes), lambda _: state)
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    assert_own_logprobs(reference, ragged(load(tmp_path, "cpu", trainable=trainable)))


# ---------------------------------------------------------------------------------------------------- live models


@both_loops
def test_sampling_follows_training_and_leaves_the_model_as_it_was(tiny, loop):
    peft = pytest.importorskip("peft")
    base = tiny_reference("olmo2", attention_dropout=0.5).to(DEVICE)
    live = peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", lora_dropout=0.5)).train()
    live.gradient_checkpointing_enable()
    base.model.norm.eval()

    def state():
        modes = [(name, module.training) for name, module in live.named_modules()]
        return modes, base.config.to_dict(), base.config._attn_implementation, torch.get_rng_state().tolist()

    found = state()
    pair = load(live, tokenizer=tiny[1])
    before = tokens(*pair, loop)
    assert state() == found

    live(IDS, labels=IDS, use_cache=False).loss.backward()
    torch.optim.Adam(live.parameters(), 0.1).step()
    assert before != tokens(*pair, loop)
    assert_same_greedy_tokens(*pair, copy.deepcopy(live).eval().merge_and_unload(), PROMPTS, 6)
    with live.disable_adapter():
        assert tokens(*pair, loop) == before


@pytest.mark.parametrize("wrapped", [False, True], ids=["plain", "peft"])
def test_a_lasting_engine_follows_whatever_is_done_to_a_live_model(tiny, wrapped):
    """It keeps the prompts' keys and values from call to call, and each change must make it drop them."""
    live = tiny_reference("olmo2").to(DEVICE)
    if wrapped:
        peft = pytest.importorskip("peft")
        lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
        live = peft.get_peft_model(live, lora)
        live.add_adapter("other", lora)
    model, tokenizer = load(live.train(), tokenizer=tiny[1])
    optimizer, seen = torch.optim.SGD(live.parameters(), 0.1), []

    def train():
        live(IDS, labels=IDS).loss.backward()
        optimizer.step()

    changes = [train, train, lambda: [p.data.mul_(1.1) for p in live.parameters() if p.requires_grad]]
    if wrapped:
        changes += [live.disable_adapter_layers, live.enable_adapter_layers, lambda: live.set_adapter("other")]
    with Engine(model, tokenizer) as engine:
        for change in [lambda: None, *changes]:
            change()
            for is_cached in False, True:
                [result] = engine.submit({"prompt_ids": LONG}, max_new_tokens=1, logprobs=0).result()
                assert bool(result.cached_tokens) == is_cached
                own = live(torch.tensor([LONG], device=DEVICE)).logits[0, -1].log_softmax(-1)
                assert result.logprobs == pytest.approx([own[result.token_ids[0]].item()], abs=1e-4)
            assert result.logprobs != pytest.approx(seen, abs=1e-3)
            seen = result.logprobs
    assert all(module.training for module in live.modules()) and live.config._attn_implementation == "sdpa"


@needs_kernels
def test_linear_layers_run_in_c_unless_a_user_has_changed_them(tiny, monkeypatch):
    live = tiny_reference("olmo2")
    pair, forward, ran = load(live, tokenizer=tiny[1]), torch.nn.functional.linear, []
    monkeypatch.setattr(
        torch.nn.functional, "linear", lambda x, weight, bias: ran.append(1) or forward(x, weight, bias)
    )
    before = tokens(*pair)
    assert not ran and not any("forward" in vars(module) for module in live.modules())

    down = live.model.layers[0].mlp.down_proj
    down.forward = patch = lambda x: -forward(x, down.weight)
    assert before != tokens(*pair) == tokens(*pair, generate_batch) and down.forward is patch
    del down.forward

    def ablate(mlp, _):
        mlp.down_proj.weight.data.zero_()

    live.model.layers[0].mlp.register_forward_pre_hook(ablate)
    assert before != tokens(*pair) == tokens(*pair, generate_batch)


def test_transformers_tokenizer_is_taken_over_with_the_models_ends(tmp_path):
    save_tiny(tmp_path, chat_template=CHAT_TEMPLATE, eos_token_id=[1, 2])
    live = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert load(live)[1].eos_ids == {1, 2}  # from where the model came
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    theirs.add_tokens(["<new>"])
    theirs.chat_template = "<new>" + CHAT_TEMPLATE
    _, ours = load(live, tokenizer=theirs)
    chat = [{"role": "user", "content": "Hello"}]
    assert ours.encode_chat(chat) == theirs.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    assert ours.eos_ids == {1, 2}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@pytest.mark.parametrize("family", ["granite", "gpt_neox", "olmoe"])
def test_rounding_is_not_mistaken_for_other_maths(tiny, family, dtype):
    live = tiny_reference(family, **BRIDGED[family], experts_implementation="eager").to(DEVICE, dtype)
    assert all(tokens(*load(live, tokenizer=tiny[1])))


@both_loops
@pytest.mark.parametrize("family", ["llama", "olmo2", "opt"])
@pytest.mark.parametrize("where", ["around the call", "in its forward"])  # transformers' Trainer puts it there
def test_nor_is_mixed_precision(tiny, family, loop, where):
    live = tiny_reference(family, **BRIDGED.get(family, {})).to(DEVICE)
    exact = live(IDS[:1]).logits[0, -1].log_softmax(-1)
    mixed = partial(torch.autocast, torch.device(DEVICE).type, torch.bfloat16)
    if where == "in its forward":
        live.forward = mixed()(live.forward)
    with mixed(enabled=where == "around the call"):
        [result] = loop(*load(live, tokenizer=tiny[1]), {"prompt_ids": IDS[0].tolist()}, max_new_tokens=3, logprobs=0)
    assert result.logprobs[0] == pytest.approx(exact[result.token_ids[0]].item(), abs=0.15)


# -------------------------------------------------------------------------------------------------------- refusals


def test_an_encoder_is_refused_by_name(tmp_path, tiny):
    for model in save_tiny(tmp_path, "bert"), tiny_reference("bert"):
        assert "this bert model is not causal" in refusal(model, tokenizer=tiny[1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "change",
    [
        lambda x: x + 0.5 * torch.nn.functional.pad(x, (0, 0, 1, -1)),  # mixes in the token before, as RWKV does
        lambda x: x * (1 + torch.arange(x.shape[1])[:, None].to(x)),  # counts tokens for itself
    ],
)
def test_the_probe_catches_what_no_config_tells(tiny, change, dtype):
    live = tiny_reference().to(dtype)
    live.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: change(output))
    assert "other logits" in refusal(live, tokenizer=tiny[1])
    assert live.config._attn_implementation == "sdpa"


def test_what_a_live_model_cannot_take_is_refused(tiny):
    live, given = tiny_reference(), {"tokenizer": tiny[1]}
    for option, value in {"quantize": "int8", "revision": "main", "adapter": "lora"}.items():
        assert f"cannot take {option}" in refusal(live, **given, **{option: value})
    assert ".to() first" in refusal(live, **given, dtype="bfloat16")
    load(live, "cpu", "float32", **given)
    assert "tokenizer=" in refusal(live)
    assert "is no tokenizer" in refusal(live, tokenizer=3)
    assert "no causal language model" in refusal(live.model, **given)
    assert "cannot load a Linear" in refusal(torch.nn.Linear(1, 1), **given)
    assert "cannot load a NoneType" in refusal(None)
    assert "is no folder or Hub name" in refusal("any/model", adapter=live)


def test_a_prompt_tuning_adapter_is_refused(tiny):
    peft = pytest.importorskip("peft")
    live = peft.get_peft_model(tiny_reference(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    assert "adds tokens" in refusal(live, tokenizer=tiny[1])


def test_a_foreign_checkpoint_that_is_not_whole_is_refused(tmp_path):
    save_tiny(tmp_path, "olmo2")
    (tmp_path / "tokenizer.json").rename(tmp_path / "aside")
    assert "no tokenizer.json" in refusal(tmp_path)
    edit_config(tmp_path, intermediate_size=64)
    assert "another shape" in refusal(tmp_path)
    edit_weights(tmp_path, lambda weights: {name: x for name, x in weights.items() if "lm_head" not in name})
    assert "lacks the weight lm_head.weight" in refusal(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"cut")
    assert "cannot read" in refusal(tmp_path)


WITHOUT_TRANSFORMERS = """
import sys
from generate import load, save
save(*load(sys.argv[1]), sys.argv[2] + "/copy")
assert "transformers" not in sys.modules
sys.modules["transformers"] = None
load(sys.argv[2])
"""


def test_transformers_is_needed_for_its_own_families_only(tiny_folder, tmp_path):
    command = [sys.executable, "-c", WITHOUT_TRANSFORMERS, tiny_folder, save_tiny(tmp_path, "olmo2")]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert "'olmo2'" in done.stderr.splitlines()[-1] and "pip install transformers" in done.stderr.splitlines()[-1]
