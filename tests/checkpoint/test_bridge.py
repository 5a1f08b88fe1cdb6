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
from tiny import CHAT_TEMPLATE, DEVICE, save_tiny, tiny_reference
from torch.testing import assert_close

from nanobatch import Engine, generate, generate_batch, load, save, score
from nanobatch.checkpoint.load import way_of

pytestmark = pytest.mark.filterwarnings("ignore:model.py lacks")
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
