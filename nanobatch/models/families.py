"""The families that the lesson lacks, added to its table as docs/walkthrough.md adds one."""

from functools import partial
from pathlib import Path

from nanobatch import model
from nanobatch.model import (
    COMMON,
    FAMILIES,
    GATED,
    GPT2,
    GPT2_NAMES,
    LLAMA,
    LLAMA_NAMES,
    NEOX_NAMES,
    ROPE_SCALINGS,
    SYNONYMS,
    Config,
    Family,
    Json,
    Key,
    Unsupported,
    unscaled_frequencies,
)
from nanobatch.models.gemma4 import GEMMA4, GEMMA4_UNIFIED
from nanobatch.models.qwen3_5 import QWEN3_5, QWEN3_5_MOE
from nanobatch.models.rope import long_rope, yarn
from nanobatch.models.variants import VariantConfig, every, with_offset

PHI_NAMES = LLAMA_NAMES | {"qkv": "self_attn.qkv_proj", "up": "mlp.gate_up_proj"}
GEMMA_NAMES = LLAMA_NAMES | {
    "post_attention_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "post_mlp_norm": "post_feedforward_layernorm",
}
FALCON_NAMES = NEOX_NAMES | {
    "embed": "word_embeddings",
    "blocks": "h",
    "qkv": "self_attention.query_key_value",
    "out": "self_attention.dense",
    "norm": "ln_f",
}

FALCON = COMMON | {
    "mlp_width": Key("ffn_hidden_size", int, None),
    "activation": Key("activation", str, "gelu"),
    "norm_eps": Key("layer_norm_epsilon", float, 1e-5),
    "parallel": Key("parallel_attn", bool, True),
    "qkv_bias": Key("bias", bool, False),
    "out_bias": Key("bias", bool, False),
    "mlp_bias": Key("bias", bool, False),
    "tied": Key("tie_word_embeddings", bool, True),
    "rope_theta": Key("rope_theta", float, 10000),
    "multi_query": Key("multi_query", bool, True),
    "n_kv_heads": Key("num_kv_heads n_head_kv", int, None),
    "parallel_norms": Key("num_ln_in_parallel_attn", int, 2),
}
STABLELM = GATED | {
    "context_length": Key("max_position_embeddings", int, 4096),
    "norm_eps": Key("layer_norm_eps norm_eps", float, 1e-5),
    "parallel": Key("use_parallel_residual", bool, False),
    "parallel_norms": 1,
    "qkv_bias": Key("use_qkv_bias", bool, False),
    "rope_fraction": Key("partial_rotary_factor rope_pct", float, 0.25),
}
QWEN_MOE = LLAMA | {
    "context_length": Key("max_position_embeddings", int, 32768),
    "qk_norm": True,
    "window": Key("sliding_window", int, 4096),
    "use_window": Key("use_sliding_window", bool, False),
    "n_experts": Key("num_experts num_local_experts", int),
    "expert_width": Key("moe_intermediate_size", int),
    "experts_per_token": Key("num_experts_per_tok", int, 8),
    "normalize_experts": Key("norm_topk_prob", bool, False),
    "experts_every": Key("decoder_sparse_step", int, 1),
    "dense_layers": Key("mlp_only_layers", list, None),
}
PHI = GATED | {
    "context_length": Key("max_position_embeddings", int, 4096),
    "trained_length": Key("original_max_position_embeddings", int, 4096),
    "head_dim": Key("head_dim", int, None),
    "rms_norm": True,
    "norm_eps": Key("rms_norm_eps", float, 1e-5),
    "rope_fraction": Key("partial_rotary_factor", float, 1),
    "window": Key("sliding_window", int, None),
}
SMOLLM = LLAMA | {
    "context_length": Key("max_position_embeddings", int, 32768),
    "n_kv_heads": Key("num_key_value_heads", int, 4),
    "tied": Key("tie_word_embeddings", bool, True),
    "rope_theta": Key("rope_theta", float, 2e6),
    "has_rope": Key("no_rope_layers", list, None),  # despite its name, 1 for a layer with RoPE
    "no_rope_every": Key("no_rope_layer_interval", int, 4),
    "window": Key("sliding_window", int, None),
    "use_window": Key("use_sliding_window", bool, False),
    "layer_types": Key("layer_types", list, None),
}
GEMMA = LLAMA | {
    "vocab_size": Key("vocab_size", int, 262208),  # the larger models' configs leave out whatever is the default
    "context_length": Key("max_position_embeddings", int, 131072),
    "n_heads": Key("num_attention_heads", int, 8),
    "n_kv_heads": Key("num_key_value_heads", int, 4),
    "head_dim": Key("head_dim", int, 256),
    "activation": Key("hidden_activation", str, "gelu_pytorch_tanh"),
    "tied": Key("tie_word_embeddings", bool, True),
    "scale_dim": Key("query_pre_attn_scalar", float, 256),
    "rope_theta": Key("rope_theta", float, 1e6),
    "local_rope_theta": Key("rope_local_base_freq", float, 10000),
    "window": Key("sliding_window", int, 4096),
    "full_every": Key("sliding_window_pattern", int, 6),
    "layer_types": Key("layer_types", list, None),
    **dict.fromkeys(["qk_norm", "post_norms", "offset_norms", "scale_embedding"], True),
}
BIGCODE = GPT2 | {"multi_query": Key("multi_query", bool, True)}


def settle_multi_query(settings: Json, raw: Json) -> None:
    if settings.pop("multi_query", False):
        settings["n_kv_heads"] = 1


def settle_falcon(settings: Json, raw: Json) -> None:
    """The 40B and later have KV heads and two norms. The 7B has one of each."""
    if raw.get("new_decoder_architecture"):
        settings.pop("multi_query", None)
    else:
        settings |= {"n_kv_heads": settings["n_heads"], "parallel_norms": 1}
        settle_multi_query(settings, raw)


def settle_experts(settings: Json, raw: Json) -> None:
    dense = settings.pop("dense_layers", [])
    settings["expert_layers"] = tuple(i for i in every(settings.pop("experts_every", 1), settings) if i not in dense)


def settle_smollm(settings: Json, raw: Json) -> None:
    """Some layers have no RoPE, and only those may have a window."""
    layers, usual = range(settings["n_layers"]), every(settings.pop("no_rope_every", 4), settings)
    has_rope = settings.pop("has_rope", [i not in usual for i in layers])
    if len(has_rope) < len(layers):
        raise ValueError("no_rope_layers must say 0 or 1 for each layer")
    settings["no_rope_layers"] = tuple(i for i in layers if not has_rope[i])
    settings.setdefault("layer_types", ["full_attention" if has_rope[i] else "sliding_attention" for i in layers])


def settle_gemma3(settings: Json, raw: Json) -> None:
    """Its rope_parameters have a part for each kind of layer."""
    layers, full = range(settings["n_layers"]), every(settings.pop("full_every", 6), settings)
    settings.setdefault("layer_types", ["full_attention" if i in full else "sliding_attention" for i in layers])
    parts = Key("rope_parameters", dict, None).read(raw) or {}
    local, rope = (Key(kind, dict, None).read(parts) or {} for kind in ("sliding_attention", "full_attention"))
    if Key("rope_type type", str, "default").read(local) != "default":
        raise Unsupported("RoPE scaling in sliding layers is not supported by model.py")
    local = {"rope_theta": settings.pop("local_rope_theta", 10000)} | local
    settings["local_rope_frequencies"] = tuple(unscaled_frequencies(local, None, settings["head_dim"]).tolist())
    settings["rope_parameters"] = rope


Variant = partial(Family, config=VariantConfig)
FAMILIES.update(
    gpt_bigcode=Family(GPT2_NAMES, BIGCODE, grouped_qkv=True, settle=settle_multi_query),
    falcon=Variant(FALCON_NAMES, FALCON, grouped_qkv=True, settle=settle_falcon),
    stablelm=Variant(LLAMA_NAMES, STABLELM),
    phi3=Family(PHI_NAMES, PHI),
    smollm3=Variant(LLAMA_NAMES, SMOLLM, settle=settle_smollm),
    qwen3_moe=Variant(LLAMA_NAMES | {"router": "mlp.gate"}, QWEN_MOE, settle=settle_experts),
    gemma3_text=Variant(GEMMA_NAMES, GEMMA, settle=settle_gemma3, adapt=with_offset),
    qwen3_5_text=QWEN3_5,
    qwen3_5_moe_text=QWEN3_5_MOE,
    gemma4_text=GEMMA4,
    gemma4_unified_text=GEMMA4_UNIFIED,
)
ROPE_SCALINGS.update(yarn=yarn, longrope=long_rope, su=long_rope)
SYNONYMS.update(ln_attn="input_layernorm", ln_mlp="post_attention_layernorm", layer_scalar="layer_scalar.weight")

OLD_MODEL_TYPES: dict[str, Json] = {
    "RefinedWebModel": {"model_type": "falcon"},
    "RefinedWeb": {"model_type": "falcon", "new_decoder_architecture": True},
    "stablelm_epoch": {"model_type": "stablelm"},
}
# Models that also read pictures or sound, and their text models, which are all that we run.
TEXT_MODELS = {
    "gemma3": "Gemma3ForCausalLM",
    "gemma4": "Gemma4ForCausalLM",
    "gemma4_unified": "Gemma4UnifiedForCausalLM",
    "qwen3_5": "Qwen3_5ForCausalLM",
    "qwen3_5_moe": "Qwen3_5MoeForCausalLM",
}
# The tensors of their other parts, and those for multi-token prediction.
NOT_TEXT = (
    "vision_tower.", "multi_modal_projector.", "visual.", "audio_tower.", "embed_vision.", "embed_audio.",
    "vision_embedder.", "vision_model.", "mtp.",
)  # fmt: skip


def respell(raw: Json) -> Json:
    """A config.json as that of its text model alone, under its name in FAMILIES."""
    name = Key("model_type", str).read(raw)
    if name in TEXT_MODELS:
        text = Key("text_config", dict).read(raw)
        outer = {key: raw[key] for key in raw if not key.endswith("_config") or key == "quantization_config"}
        inner = {key: text[key] for key in text if text[key] or key not in outer}  # either may say that it is tied
        return outer | inner | {"model_type": f"{name}_text", "architectures": [TEXT_MODELS[name]]}
    return raw | OLD_MODEL_TYPES[name] | {"old_model_type": name} if name in OLD_MODEL_TYPES else raw


def read_config(folder: Path) -> tuple[Json, Family, Config]:
    return model.read_config(folder, respell)
