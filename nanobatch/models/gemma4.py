"""Gemma 4, of both kinds. On top of Gemma 3's block, each size has some of these:

- Layers without a window have wider heads, and may use their keys as values too.
- The last layers store no keys or values, and read those of the latest layer of their kind that does.
- Each block gets an input of its own for each token: a small embedding of P channels.
- A mixture of experts runs beside the MLP.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from nanobatch.model import (
    ACTIVATIONS,
    LLAMA,
    LLAMA_NAMES,
    MLP,
    Attend,
    Family,
    Json,
    Key,
    Rope,
    Transformer,
    Unsupported,
    make_embedding,
    rotate,
    unscaled_frequencies,
)
from nanobatch.models.variants import CachedTransformer, PostNormBlock, VariantConfig, WideRMSNorm, every


@dataclass(frozen=True)
class GemmaConfig(VariantConfig):
    heads: tuple[tuple[int, int], ...] = ()  # KV and D of each layer
    sources: tuple[int, ...] = ()  # for each layer, the one whose keys and values it reads
    keys_as_values: bool = False  # in the layers without a window
    wide_mlp: bool = False  # twice as wide in the layers that store nothing
    input_width: int = 0  # P
    input_vocab_size: int = 0
    logit_cap: float = 0.0

    def make_network(self) -> Transformer:
        return Gemma(self)

    def make_block(self, layer: int) -> nn.Module:
        return GemmaBlock(self, layer)

    def make_norm(self, width: int, weighted: bool = True) -> nn.Module:
        return WideRMSNorm(width, self.norm_eps, elementwise_affine=weighted)


class GemmaAttention(nn.Module):
    def __init__(self, config: GemmaConfig, layer: int) -> None:
        super().__init__()
        C, H, (KV, D), stores = config.width, config.n_heads, config.heads[layer], config.sources[layer] == layer
        self.source, self.n_kv_heads, self.head_dim = config.sources[layer], KV if stores else 0, D
        self.window = config.window if layer in config.windowed_layers else None
        has_values = stores and (self.window or not config.keys_as_values)
        self.q = nn.Linear(C, H * D, config.qkv_bias)
        self.k = nn.Linear(C, KV * D, config.qkv_bias) if stores else None
        self.v = nn.Linear(C, KV * D, config.qkv_bias) if has_values else None
        self.out = nn.Linear(H * D, C, config.out_bias)
        self.q_norm = config.make_norm(D)
        self.k_norm = config.make_norm(D) if stores else None
        self.v_norm = config.make_norm(D, weighted=False)

    def forward(self, x: Tensor, rope: Rope, attend: Callable[..., Tensor]) -> Tensor:
        D, k, v = self.head_dim, None, None
        q = rotate(self.q_norm(self.q(x).unflatten(-1, (-1, D))), *rope) * math.sqrt(D)  # its scores are not scaled
        if self.k is not None and self.k_norm is not None:
            k = self.k(x).unflatten(-1, (-1, D))  # (..., KV, D)
            v = self.v_norm(k if self.v is None else self.v(x).unflatten(-1, (-1, D)))
            k = rotate(self.k_norm(k), *rope)
        y: Tensor = self.out(attend(self.source, q, k, v, self.window).flatten(-2))
        return y


class Router(nn.Module):
    def __init__(self, config: GemmaConfig) -> None:
        super().__init__()
        self.norm = config.make_norm(config.width, weighted=False)
        self.scale = nn.Parameter(torch.ones(config.width))
        self.scores = nn.Linear(config.width, config.n_experts, bias=False)
        self.per_expert_scale = nn.Parameter(torch.ones(config.n_experts))

    def forward(self, x: Tensor) -> Tensor:
        scores: Tensor = self.scores(self.norm(x) * self.scale * x.shape[-1] ** -0.5)
        return scores


class GemmaBlock(PostNormBlock):
    def __init__(self, config: GemmaConfig, layer: int) -> None:
        super().__init__(config, layer)
        C, P = config.width, config.input_width
        self.layer, self.has_experts, self.has_input = layer, config.n_experts > 0, P > 0
        self.attention = GemmaAttention(config, layer)
        if config.wide_mlp and config.sources[layer] != layer:
            self.mlp = MLP(replace(config, mlp_width=2 * config.mlp_width))
        if self.has_experts:
            self.router, self.experts = Router(config), config.make_experts()
            self.dense_out_norm, self.experts_norm, self.experts_out_norm = (config.make_norm(C) for _ in range(3))
        if self.has_input:
            self.input_gate, self.input_out = nn.Linear(C, P, bias=False), nn.Linear(P, C, bias=False)
            self.input_out_norm, self.activation = config.make_norm(C), ACTIVATIONS[config.activation]
        self.scalar = nn.ParameterDict({"weight": torch.ones(1)})

    def forward(self, x: Tensor, rope: Rope | None, attend: Any) -> Tensor:
        x = x + self.post_attention_norm(self.attention(self.attention_norm(x), rope, attend))
        update = self.mlp(self.mlp_norm(x))
        if self.has_experts:
            routed = self.experts(self.experts_norm(x), self.router(x), self.router.per_expert_scale)
            update = self.dense_out_norm(update) + self.experts_out_norm(routed)
        x = x + self.post_mlp_norm(update)
        if self.has_input:
            own = attend.inputs[..., self.layer, :].to(x)  # (..., P)
            x = x + self.input_out_norm(self.input_out(self.activation(self.input_gate(x)) * own))
        y: Tensor = x * self.scalar["weight"]
        return y


@dataclass
class WithInputs:
    """An `attend` that also brings the blocks their own inputs (..., layers, P)."""

    attend: Callable[..., Tensor]
    inputs: Tensor

    def __call__(self, *arguments: Any) -> Tensor:
        return self.attend(*arguments)


class Gemma(CachedTransformer):
    config: GemmaConfig

    def __init__(self, config: GemmaConfig) -> None:
        super().__init__(config)
        self.tanh = torch.tanh
        if P := config.input_width:
            self.embed_inputs = make_embedding(config.input_vocab_size, config.n_layers * P)
            self.project_inputs = nn.Linear(config.width, config.n_layers * P, bias=False)
            self.inputs_norm = config.make_norm(P)

    def for_blocks(self, ids: Tensor, positions: Tensor, attend: Attend, dtype: torch.dtype | None = None) -> Attend:
        if not (P := self.config.input_width):
            return attend
        x = self.embedded(ids, positions).to(dtype)
        looked_up = self.embed_inputs(ids) * torch.tensor(math.sqrt(P), dtype=x.dtype, device="cpu")
        projected = self.inputs_norm((self.project_inputs(x) * self.config.width**-0.5).unflatten(-1, (-1, P)))
        return WithInputs(attend, (projected + looked_up.view_as(projected)) * 2**-0.5)

    def forward(self, *arguments: Any, **options: Any) -> Tensor:
        logits, cap = super().forward(*arguments, **options), self.config.logit_cap
        return self.tanh(logits * (1 / cap)) * cap if cap else logits


# --------------------------------------------------------------------------------------------------- the checkpoint

USUAL_ROPE = {
    "sliding_attention": {"rope_theta": 10000},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


def settle(settings: Json, raw: Json) -> None:
    layers, full = range(settings["n_layers"]), every(6, settings)
    kinds = settings.get("layer_types") or ["full_attention" if i in full else "sliding_attention" for i in layers]
    kinds = settings["layer_types"] = [*kinds[:-1], "full_attention"]
    if len(kinds) != len(layers) or any(kind not in USUAL_ROPE for kind in kinds):
        raise ValueError("layer_types must say full_attention or sliding_attention for each layer")
    if settings.pop("bidirectional", None) == "all":  # "vision" is only for a picture's tokens
        raise ValueError("use_bidirectional_attention is not supported")
    if not settings.pop("has_experts", False):
        settings["n_experts"] = settings["experts_per_token"] = 0
    elif not all(settings.get(name) for name in ("n_experts", "experts_per_token", "expert_width")):
        raise ValueError("enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size")

    settings["heads"] = heads = tuple(heads_of(layer, kind, settings, raw) for layer, kind in enumerate(kinds))
    n_storing = len(layers) - settings.pop("n_reading", 0)
    latest = {kind: layer for layer, kind in enumerate(kinds[: max(n_storing, 0)])}
    if len(latest) < len(set(kinds)) or any(heads[i] != heads[latest[kinds[i]]] for i in layers):
        raise Unsupported("layers of one kind must have heads of one size, and one of them must store keys")
    settings["sources"] = tuple(i if i < n_storing else latest[kinds[i]] for i in layers)

    ropes = Key("rope_parameters", dict, None).read(raw) or USUAL_ROPE
    for kind, layer in latest.items():
        name = "rope_frequencies" if kind == "full_attention" else "local_rope_frequencies"
        settings[name] = frequencies_of(Key(kind, dict).read(ropes), heads[layer][1])


def heads_of(layer: int, kind: str, settings: Json, raw: Json) -> tuple[int, int]:
    """KV and D. The published configs give them for each kind of layer, and transformers saves them for each layer."""
    KV, D = settings.get("n_kv_heads", settings["n_heads"]), settings["head_dim"]
    if "per_layer_config" in raw:
        listed = Key("per_layer_config", dict, None).read(raw) or {}
        own: Json = next((listed[key] for key in listed if key.isdigit() and int(key) == layer), {})
        if others := own.keys() - {"num_key_value_heads", "head_dim"}:
            raise Unsupported(f"per_layer_config with {min(others)} is not supported")
        KV, D = Key("num_key_value_heads", int, KV).read(own), Key("head_dim", int, D).read(own)
    elif kind == "full_attention":
        D = Key("global_head_dim", int, 512).read(raw)
        KV = (settings.get("keys_as_values") and Key("num_global_key_value_heads", int, None).read(raw)) or KV
    if not (KV and D) or settings["n_heads"] % KV:
        raise ValueError(f"{settings['n_heads']} heads do not fit the {KV} KV heads of layer {layer}")
    return KV, D


def frequencies_of(rope: Json, head_dim: int) -> tuple[float, ...]:
    """In proportional RoPE only the fastest pairs turn, at the speeds that they have in a whole head."""
    kind = Key("rope_type", str, "default").read(rope)
    if kind not in ("default", "proportional"):
        raise Unsupported(f"RoPE scaling of type {kind!r} is not supported for Gemma 4")
    frequencies = unscaled_frequencies({"rope_theta": rope.get("rope_theta")}, None, head_dim)
    if kind == "proportional":
        frequencies[int(Key("partial_rotary_factor", float, 1).read(rope) * head_dim // 2) :] = 0
        frequencies /= Key("factor", float, 1).read(rope)
    return tuple(frequencies.tolist())


NAMES = LLAMA_NAMES | {
    **{name: f"self_attn.{name}_proj" for name in "qkv"},
    "post_attention_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "post_mlp_norm": "post_feedforward_layernorm",
    "scalar": "layer_scalar",
    "router": "router",
    "scores": "router.proj",
    "dense_out_norm": "post_feedforward_layernorm_1",
    "experts_norm": "pre_feedforward_layernorm_2",
    "experts_out_norm": "post_feedforward_layernorm_2",
    "embed_inputs": "embed_tokens_per_layer",
    "project_inputs": "per_layer_model_projection",
    "inputs_norm": "per_layer_projection_norm",
    "input_gate": "per_layer_input_gate",
    "input_out": "per_layer_projection",
    "input_out_norm": "post_per_layer_input_norm",
}
UNIFIED = LLAMA | {
    "vocab_size": Key("vocab_size", int, 262144),
    "context_length": Key("max_position_embeddings", int, 262144),
    "n_kv_heads": Key("num_key_value_heads", int, 4),
    "head_dim": Key("head_dim", int, 256),
    "activation": Key("hidden_activation", str, "gelu_pytorch_tanh"),
    "tied": Key("tie_word_embeddings", bool, True),
    "scale_embedding": True,
    "window": Key("sliding_window", int, 1024),
    "layer_types": Key("layer_types", list, None),
    "bidirectional": Key("use_bidirectional_attention", str, None),
    "keys_as_values": Key("attention_k_eq_v", bool, False),
    "n_reading": Key("num_kv_shared_layers", int, 0, may_be_zero=True),
    "wide_mlp": Key("use_double_wide_mlp", bool, False),
    "logit_cap": Key("final_logit_softcapping", float, None),
}
del UNIFIED["rope_theta"]  # `settle` does RoPE
WITH_INPUTS = UNIFIED | {
    "context_length": Key("max_position_embeddings", int, 131072),
    "window": Key("sliding_window", int, 512),
    "input_width": Key("hidden_size_per_layer_input", int, 256, may_be_zero=True),
    "input_vocab_size": Key("vocab_size_per_layer_input", int, 262144, may_be_zero=True),
    "has_experts": Key("enable_moe_block", bool, False),
    "n_experts": Key("num_experts", int, None, may_be_zero=True),
    "experts_per_token": Key("top_k_experts", int, None, may_be_zero=True),
    "expert_width": Key("moe_intermediate_size expert_intermediate_size", int, None, may_be_zero=True),
    "normalize_experts": True,
}
GEMMA4 = Family(NAMES, WITH_INPUTS, config=GemmaConfig, settle=settle)
GEMMA4_UNIFIED = replace(GEMMA4, settings=UNIFIED)
