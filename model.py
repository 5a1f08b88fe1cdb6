"""One decoder-only Transformer with a few switches, and the way to it from a Hugging Face checkpoint.

    model = from_pretrained(folder)
    logits = model(ids)  # (B, T) -> (B, T, V)

Read the config and the network. The rest is for look-up: the table of families, config.json, and the weights.
Shapes: B rows, T tokens in a row, C the model's width, H query heads, KV key and value heads, D channels in a head,
V the vocabulary. "..." is (B, T), or (N,) for a flat run of tokens: the network does not care which.
"""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

Json = dict[str, Any]


@dataclass(frozen=True)
class Config:
    vocab_size: int
    context_length: int
    width: int
    n_layers: int
    n_heads: int
    n_kv_heads: int  # fewer than n_heads when groups of query heads share their keys and values
    head_dim: int
    mlp_width: int
    activation: str = "gelu"
    gated: bool = False  # the MLP is down(act(gate x) * up x) rather than down(act(up x))
    rms_norm: bool = False  # rather than LayerNorm
    norm_eps: float = 1e-5
    qk_norm: bool = False  # normalise each head's query and key
    parallel: bool = False  # the MLP runs beside attention rather than after it
    parallel_norms: int = 2  # 1 if, side by side, the two share a norm
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    tied: bool = False  # the head's matrix is the embedding's
    scale_by_head_dim: bool = True  # divide attention scores by sqrt(D)
    scale_by_layer: bool = False  # and by the layer's number, counted from 1
    rope_frequencies: tuple[float, ...] = ()  # radians per position for each pair of channels; none: learned positions
    window: int | None = None  # a token sees only this many keys, its own included...
    windowed_layers: tuple[int, ...] = ()  # ...in these layers
    local_rope_frequencies: tuple[float, ...] = ()  # of the windowed layers, if they have their own (Gemma)
    no_rope_layers: tuple[int, ...] = ()  # NoPE: these layers learn of order from the causal mask alone (SmolLM3)
    rope_scale: float = 1.0  # YaRN lengthens queries and keys as it turns them, which sharpens attention
    scale_dim: float | None = None  # divide attention scores by the root of this, in place of D's
    scale_embedding: bool = False  # multiply embeddings by sqrt(C)
    post_norms: bool = False  # normalise what attention and the MLP write, as well as what they read
    offset_norms: bool = False  # the checkpoint holds each norm's weight less 1
    expert_layers: tuple[int, ...] = ()  # in these layers the MLP is a mixture...
    n_experts: int = 0  # ...of this many MLPs...
    expert_width: int = 0
    experts_per_token: int = 0  # ...of which each token visits this many
    normalize_experts: bool = False  # the shares of those that it visits add up to 1
    source: Json = field(default_factory=dict, compare=False, repr=False)  # its config.json, which `save` writes back


# ---------------------------------------------------------------------------------------------------- the network

# attend(layer, q, k, v, window) is the only step that mixes tokens, so it alone knows about batches and caches.
# q and the result are (..., H, D); k and v are (..., KV, D). It scales scores by 1 / sqrt(D).
Attend = Callable[[int, Tensor, Tensor, Tensor, int | None], Tensor]
Rope = tuple[Tensor, Tensor]  # cosines and signed sines, each (..., 1, channels that turn)


def gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_new": gelu_tanh,
    "gelu_fast": gelu_tanh,
    "gelu_pytorch_tanh": gelu_tanh,
    "relu": F.relu,
    "silu": F.silu,
    "swish": F.silu,
}


def attend_causal(positions: Tensor, layer: int, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
    """Attention without a cache: each token sees itself and the real tokens before it.

    kvcache.py has the same rule. It is written twice so that each file can be copied out alone.
    """
    q, k, v = (x.transpose(-3, -2) for x in (q, k, v))  # (B, heads, T, D)
    positions = positions.to(q.device)
    query, key = positions[..., None, :, None], positions[..., None, None, :]  # (B, 1, T, 1), (B, 1, 1, T)
    visible = (key >= 0) & (key <= query)  # (B, 1, T, T)
    if window is not None:
        visible &= key > query - window
    visible |= query < 0  # a softmax over nothing is NaN, so padding looks at everything; nobody reads its result
    return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True).transpose(-3, -2)


def refuse_mask(positions: Tensor) -> None:
    """transformers takes an attention mask where we take positions. Only a mask has 0s and 1s that fail to rise."""
    if positions.dtype == torch.bool or (positions.eq(positions.bool()).all() and positions.diff().le(0).any()):
        raise ValueError("this is an attention mask, not positions; pass (mask.cumsum(-1) * mask).long() - 1")


@cache  # a copy to a GPU would wait for all the work before it
def on_device(frequencies: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(frequencies, dtype=torch.float32, device=device)


def rope_tables(frequencies: tuple[float, ...], positions: Tensor, dtype: torch.dtype, scale: float = 1.0) -> Rope:
    """The angles are float32 whatever the model is: in half precision, neighbouring positions would look alike."""
    angles = positions[..., None, None] * on_device(frequencies, positions.device)  # (..., 1, pairs)
    if angles.is_cpu:  # a float32 cosine's last bit differs from one CPU to another
        angles = angles.double()
    cos, sin = (angles.cos() * scale).to(dtype), (angles.sin() * scale).to(dtype)
    return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE: of a head's first n channels, turn each pair (i, i + n/2) by an angle that grows with the position."""
    n = cos.shape[-1]
    if n < x.shape[-1]:
        return torch.cat([rotate(x[..., :n], cos, sin), x[..., n:]], dim=-1)
    return torch.addcmul(x * cos, x.roll(n // 2, dims=-1), sin)  # (a, b) -> (a cos - b sin, b cos + a sin)


class WideRMSNorm(nn.RMSNorm):
    """Gemma's weight is 1 + w. Half precision would round a small w away, so the sum is kept in float32."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(self.weight.dtype)).to(x.dtype)


def make_norm(config: Config, width: int) -> nn.RMSNorm | nn.LayerNorm:
    if config.offset_norms:
        return WideRMSNorm(width, config.norm_eps)
    return nn.RMSNorm(width, config.norm_eps) if config.rms_norm else nn.LayerNorm(width, config.norm_eps)


def make_embedding(rows: int, width: int) -> nn.Embedding:
    # nn.Embedding's own normal_() costs seconds of imports on the meta device, where the loaders build the network.
    weight = torch.empty(rows, width).uniform_(-0.03, 0.03)
    return nn.Embedding(rows, width, _weight=weight)


class Attention(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.layer = layer
        self.window = config.window if layer in config.windowed_layers else None
        self.n_heads, self.n_kv_heads, self.head_dim = config.n_heads, config.n_kv_heads, config.head_dim
        self.qkv = nn.Linear(config.width, (self.n_heads + 2 * self.n_kv_heads) * self.head_dim, config.qkv_bias)
        self.out = nn.Linear(self.n_heads * self.head_dim, config.width, config.out_bias)
        self.q_norm = make_norm(config, self.head_dim) if config.qk_norm else None
        self.k_norm = make_norm(config, self.head_dim) if config.qk_norm else None
        # attend always divides by sqrt(D), so any other scale goes into the query.
        scale_dim = (config.scale_dim or self.head_dim) if config.scale_by_head_dim else 1
        self.q_scale = math.sqrt(self.head_dim / scale_dim)
        if config.scale_by_layer:
            self.q_scale /= layer + 1

    def forward(self, x: Tensor, rope: Rope | None, attend: Attend) -> Tensor:
        H, KV, D = self.n_heads, self.n_kv_heads, self.head_dim
        heads = self.qkv(x).unflatten(-1, (H + 2 * KV, D))  # (..., C) -> (..., H + 2 KV, D)
        qk, v = heads.split_with_sizes([H + KV, KV], dim=-2)  # q and k stay together, to be rotated in one go
        if self.q_norm is not None and self.k_norm is not None:
            qk = torch.cat([self.q_norm(qk[..., :H, :]), self.k_norm(qk[..., H:, :])], dim=-2)
        if rope is not None:
            qk = rotate(qk, *rope)
        q, k = qk.split_with_sizes([H, KV], dim=-2)
        if self.q_scale != 1:
            q = q * self.q_scale
        mixed = attend(self.layer, q, k, v, self.window)  # (..., H, D)
        y: Tensor = self.out(mixed.flatten(-2))  # (..., C)
        return y


class MLP(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.gated = config.gated
        self.activation = ACTIVATIONS[config.activation]
        # One wide matmul beats two narrow ones, so a gated MLP's `up` holds the gate's rows and then its own.
        self.up = nn.Linear(config.width, config.mlp_width * (2 if config.gated else 1), config.mlp_bias)
        self.down = nn.Linear(config.mlp_width, config.width, config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        if self.gated:
            gate, up = self.up(x).chunk(2, dim=-1)
            hidden = self.activation(gate) * up
        else:
            hidden = self.activation(self.up(x))
        y: Tensor = self.down(hidden)  # (..., mlp_width) -> (..., C)
        return y


class MixtureOfExperts(nn.Module):
    """Many small MLPs. A router sends each token to a few, so a token pays for only a part of the weights."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.k, self.normalize = config.experts_per_token, config.normalize_experts
        self.router = nn.Linear(config.width, config.n_experts, bias=False)
        expert = replace(config, mlp_width=config.expert_width)
        self.experts = nn.ModuleList(MLP(expert) for _ in range(config.n_experts))

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)  # (N, C)
        shares, chosen = self.router(tokens).float().softmax(-1).topk(self.k)  # each (N, k)
        if self.normalize:
            shares = shares / shares.sum(-1, keepdim=True)
        # Sort the N k visits by expert, so that each expert runs once, on all of its tokens.
        order = chosen.flatten().argsort(stable=True)
        queues = tokens[order // self.k].split(chosen.flatten().bincount(minlength=len(self.experts)).tolist())
        answers = torch.cat([expert(queue) for expert, queue in zip(self.experts, queues, strict=True) if len(queue)])
        answers = answers[order.argsort()].unflatten(0, (-1, self.k))  # back in the tokens' order: (N, k, C)
        y: Tensor = (answers * shares[..., None].to(x.dtype)).sum(1)
        return y.view_as(x)


class Block(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.parallel = config.parallel
        self.attention_norm = make_norm(config, config.width)
        self.attention = Attention(config, layer)
        self.mlp_norm = None if config.parallel and config.parallel_norms == 1 else make_norm(config, config.width)
        self.mlp = MixtureOfExperts(config) if layer in config.expert_layers else MLP(config)
        self.post_attention_norm = make_norm(config, config.width) if config.post_norms else None
        self.post_mlp_norm = make_norm(config, config.width) if config.post_norms else None

    def forward(self, x: Tensor, rope: Rope | None, attend: Attend) -> Tensor:
        normed = self.attention_norm(x)
        update = self.attention(normed, rope, attend)
        attended = x + (update if self.post_attention_norm is None else self.post_attention_norm(update))
        if self.mlp_norm is not None:
            normed = self.mlp_norm(x if self.parallel else attended)
        update = self.mlp(normed)
        y: Tensor = attended + (update if self.post_mlp_norm is None else self.post_mlp_norm(update))
        return y


class Transformer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.embed = make_embedding(config.vocab_size, config.width)
        self.embed_position = None if config.rope_frequencies else make_embedding(config.context_length, config.width)
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.n_layers))
        self.norm = make_norm(config, config.width)
        self.head = nn.Linear(config.width, config.vocab_size, bias=False)
        if config.tied:
            self.head.weight = self.embed.weight

    @property
    def device(self) -> torch.device:
        """Where ids go in and logits come out. Blocks may live elsewhere."""
        return next(self.parameters()).device

    def embedded(self, ids: Tensor, positions: Tensor) -> Tensor:
        """What the first block reads: ids (...) -> (..., C)."""
        x: Tensor = self.embed(ids)
        if self.config.scale_embedding:  # Gemma rounds the factor to the model's precision first
            x = x * torch.tensor(math.sqrt(self.config.width), dtype=x.dtype, device="cpu")
        if self.embed_position is not None:
            x = x + self.embed_position(positions.clamp(min=0))
        return x

    def ropes(self, positions: Tensor, dtype: torch.dtype) -> list[Rope | None]:
        """Each layer's RoPE tables, or None if it has none. Layers that turn alike share theirs."""
        c = self.config
        rope = local = rope_tables(c.rope_frequencies, positions, dtype, c.rope_scale) if c.rope_frequencies else None
        if c.local_rope_frequencies:
            local = rope_tables(c.local_rope_frequencies, positions, dtype)
        layers = range(len(self.blocks))
        return [None if i in c.no_rope_layers else local if i in c.windowed_layers else rope for i in layers]

    def forward(
        self,
        ids: Tensor,
        positions: Tensor | None = None,
        attend: Attend | None = None,
        keep: Tensor | slice | None = None,
        after_block: Callable[[int, Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Ids (...) -> logits (..., V).

        positions: each token's place in its text, -1 for padding; 0, 1, 2... by default.
        attend: how tokens see each other; by default causally, with no cache.
        keep: an index along the token axis. The head is the largest matmul, so only these tokens get logits.
        after_block: (layer, x) -> x, to read or steer the residual stream.
        """
        if positions is None:
            positions = torch.arange(ids.shape[-1], device=ids.device)
        elif attend is None:
            refuse_mask(positions)
        if attend is None:
            attend = partial(attend_causal, positions)

        x = self.embedded(ids, positions)  # (..., C)
        ropes = self.ropes(positions, x.dtype)
        for layer, (block, rope) in enumerate(zip(self.blocks, ropes, strict=True)):
            device = next(block.parameters()).device
            if device != x.device or device != self.device:  # the model is split over several devices
                x, rope = x.to(device), rope and (rope[0].to(device), rope[1].to(device))
            x = block(x, rope, attend)
            if after_block is not None:
                x = after_block(layer, x)

        x = x.to(self.device)
        if keep is not None:
            x = x[..., keep, :]
        logits: Tensor = self.head(self.norm(x))
        return logits


# --------------------------------------------------------------------------------------------------- the families

REQUIRED = object()


class Unsupported(ValueError):
    """A sound checkpoint whose maths this file lacks. `load` then turns to transformers' own modules."""


@dataclass(frozen=True)
class Key:
    """A setting that comes from config.json."""

    spellings: str  # separated by spaces; the first that is present wins
    kind: type
    default: Any = REQUIRED
    may_be_zero: bool = False

    def read(self, raw: Json) -> Any:
        spellings = self.spellings.split()
        name = next((name for name in spellings if name in raw), spellings[0])
        value = raw.get(name, self.default)
        if value is REQUIRED or (value is None and self.default is REQUIRED):
            raise ValueError(f"{name} is missing")
        if value is None:
            return None
        kinds = (int, float) if self.kind is float else (self.kind,)
        if type(value) not in kinds:
            raise ValueError(f"{name} must be of type {self.kind.__name__}, not {value!r}")
        if int in kinds and not (0 < value < math.inf or (value == 0 and self.may_be_zero)):
            raise ValueError(f"{name} must be positive, not {value!r}")
        return value


@dataclass(frozen=True)
class Family:
    """All that sets one kind of checkpoint apart."""

    names: dict[str, str]  # our module -> theirs; several, separated by spaces, are stacked into one
    settings: Json  # a field of Config, or an ingredient of one -> its fixed value, or the Key that holds it
    transposed: bool = False  # the blocks' matrices are stored as (in, out)
    grouped_qkv: bool = False  # the rows of qkv go group by group: its queries, its key, its value
    needs_float32: bool = False  # half precision changes too many of its tokens to be the default


GPT2_NAMES = {
    "embed": "wte",
    "embed_position": "wpe",
    "blocks": "h",
    "attention_norm": "ln_1",
    "qkv": "attn.c_attn",
    "out": "attn.c_proj",
    "mlp_norm": "ln_2",
    "up": "mlp.c_fc",
    "down": "mlp.c_proj",
    "norm": "ln_f",
    "head": "lm_head",
}
LLAMA_NAMES = {
    "embed": "embed_tokens",
    "blocks": "layers",
    "attention_norm": "input_layernorm",
    "qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
    "q_norm": "self_attn.q_norm",
    "k_norm": "self_attn.k_norm",
    "out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "up": "mlp.gate_proj mlp.up_proj",
    "down": "mlp.down_proj",
    "router": "mlp.gate",
    "norm": "norm",
    "head": "lm_head",
}
PHI_NAMES = LLAMA_NAMES | {"qkv": "self_attn.qkv_proj", "up": "mlp.gate_up_proj"}
GEMMA_NAMES = LLAMA_NAMES | {
    "post_attention_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "post_mlp_norm": "post_feedforward_layernorm",
}
NEOX_NAMES = LLAMA_NAMES | {
    "embed": "embed_in",
    "qkv": "attention.query_key_value",
    "out": "attention.dense",
    "up": "mlp.dense_h_to_4h",
    "down": "mlp.dense_4h_to_h",
    "norm": "final_layer_norm",
}
FALCON_NAMES = NEOX_NAMES | {
    "embed": "word_embeddings",
    "blocks": "h",
    "qkv": "self_attention.query_key_value",
    "out": "self_attention.dense",
    "norm": "ln_f",
}

COMMON: Json = {
    "vocab_size": Key("vocab_size", int),
    "context_length": Key("max_position_embeddings", int, 2048),
    "width": Key("hidden_size n_embd n_embed", int),
    "n_layers": Key("num_hidden_layers n_layer", int),
    "n_heads": Key("num_attention_heads n_head", int),
    "tied": Key("tie_word_embeddings", bool, False),
}
GPT2 = COMMON | {
    "context_length": Key("max_position_embeddings n_positions", int, 1024),
    "mlp_width": Key("n_inner", int, None),
    "activation": Key("activation_function", str, "gelu_new"),
    "norm_eps": Key("layer_norm_epsilon", float, 1e-5),
    "qkv_bias": True,
    "out_bias": True,
    "mlp_bias": True,
    "tied": Key("tie_word_embeddings", bool, True),
    "scale_by_head_dim": Key("scale_attn_weights", bool, True),
}
NEOX = COMMON | {
    "mlp_width": Key("intermediate_size", int),
    "activation": Key("hidden_act", str, "gelu"),
    "norm_eps": Key("layer_norm_eps", float, 1e-5),
    "parallel": Key("use_parallel_residual", bool, True),
    "qkv_bias": Key("attention_bias", bool, True),
    "out_bias": Key("attention_bias", bool, True),
    "mlp_bias": True,
    "rope_theta": Key("rotary_emb_base", float, 10000),
    "rope_fraction": Key("rotary_pct", float, 0.25),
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
}
FALCON_7B = FALCON | {"multi_query": Key("multi_query", bool, True), "parallel_norms": 1}
FALCON_40B = FALCON | {
    "n_kv_heads": Key("num_kv_heads n_head_kv", int, None),
    "parallel_norms": Key("num_ln_in_parallel_attn", int, 2),
}
GATED = COMMON | {
    "n_kv_heads": Key("num_key_value_heads", int, None),
    "mlp_width": Key("intermediate_size", int),
    "activation": Key("hidden_act", str, "silu"),
    "gated": True,
    "rope_theta": Key("rope_theta", float, 10000),
}
STABLELM = GATED | {
    "context_length": Key("max_position_embeddings", int, 4096),
    "norm_eps": Key("layer_norm_eps norm_eps", float, 1e-5),
    "parallel": Key("use_parallel_residual", bool, False),
    "parallel_norms": 1,
    "qkv_bias": Key("use_qkv_bias", bool, False),
    "rope_fraction": Key("partial_rotary_factor rope_pct", float, 0.25),
}
LLAMA = GATED | {
    "head_dim": Key("head_dim", int, None),
    "rms_norm": True,
    "norm_eps": Key("rms_norm_eps", float, 1e-6),
    "qkv_bias": Key("attention_bias", bool, False),
    "out_bias": Key("attention_bias", bool, False),
    "mlp_bias": Key("mlp_bias", bool, False),
}
MISTRAL = LLAMA | {
    "context_length": Key("max_position_embeddings", int, 131072),
    "n_kv_heads": Key("num_key_value_heads", int, 8),
    "window": Key("sliding_window", int, 4096),
}
QWEN = LLAMA | {
    "context_length": Key("max_position_embeddings", int, 32768),
    "window": Key("sliding_window", int, 4096),
    "use_window": Key("use_sliding_window", bool, False),
    "first_windowed_layer": Key("max_window_layers", int, 28, may_be_zero=True),
    "layer_types": Key("layer_types", list, None),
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

FAMILIES = {
    "gpt2": Family(
        GPT2_NAMES, GPT2 | {"scale_by_layer": Key("scale_attn_by_inverse_layer_idx", bool, False)}, transposed=True
    ),
    "gpt_bigcode": Family(GPT2_NAMES, GPT2 | {"multi_query": Key("multi_query", bool, True)}, grouped_qkv=True),
    "gpt_neox": Family(NEOX_NAMES, NEOX, grouped_qkv=True, needs_float32=True),
    "falcon": Family(FALCON_NAMES, FALCON_7B, grouped_qkv=True),
    "falcon_40b": Family(FALCON_NAMES, FALCON_40B, grouped_qkv=True),
    "stablelm": Family(LLAMA_NAMES, STABLELM),
    "llama": Family(LLAMA_NAMES, LLAMA),
    "mistral": Family(LLAMA_NAMES, MISTRAL),
    "qwen2": Family(LLAMA_NAMES, QWEN | {"qkv_bias": True, "out_bias": False}),
    "qwen3": Family(LLAMA_NAMES, QWEN | {"qk_norm": True, "head_dim": Key("head_dim", int, 128)}),
    "qwen3_moe": Family(LLAMA_NAMES, QWEN_MOE),
    "phi3": Family(PHI_NAMES, PHI),
    "smollm3": Family(LLAMA_NAMES, SMOLLM),
    "gemma3_text": Family(GEMMA_NAMES, GEMMA),
}


# ------------------------------------------------------------------------------------ from config.json to a Config

OLD_MODEL_TYPES = {"RefinedWebModel": "falcon", "RefinedWeb": "falcon_40b", "stablelm_epoch": "stablelm"}
# These change the maths, so to ignore one would be to give wrong text without a word.
OTHER_MATHS = (
    "quantization_config", "add_cross_attention", "alibi", "qk_layernorm", "use_bidirectional_attention",
    "attn_logit_softcapping", "final_logit_softcapping",
)  # fmt: skip


def read_config(folder: Path) -> tuple[Json, Family, Config]:
    path = folder / "config.json"
    if not path.is_file():
        raise FileNotFoundError(f"{folder} has no config.json; give the folder of a model in the transformers format")
    try:
        raw = json.loads(path.read_bytes())
        if not isinstance(raw, dict):
            raise ValueError("it must hold a JSON object")
        if raw.get("model_type") == "gemma3":  # the larger Gemmas also read pictures; take the text model alone
            raw |= Key("text_config", dict).read(raw) | {"model_type": "gemma3_text"}
            raw = {key: value for key, value in raw.items() if key not in ("text_config", "vision_config")}
        family = find_family(raw)
        return raw, family, make_config(raw, family)
    except ValueError as error:
        raise (Unsupported if isinstance(error, Unsupported) else ValueError)(f"{path}: {error}") from None


def find_family(raw: Json) -> Family:
    model_type = Key("model_type", str).read(raw)
    name = OLD_MODEL_TYPES.get(model_type, model_type)
    if name == "falcon" and raw.get("new_decoder_architecture"):
        name = "falcon_40b"
    if name not in FAMILIES:
        raise Unsupported(f"model_type {model_type!r} is not supported by model.py")
    for key in OTHER_MATHS:
        if raw.get(key):
            raise Unsupported(f"{key} is not supported by model.py")
    if raw.get("is_causal") is False:
        raise ValueError("is_causal=false is not supported")
    if name == "mistral" and raw.get("layer_types"):
        raise Unsupported("layer_types is not supported for mistral by model.py")
    return FAMILIES[name]


def make_config(raw: Json, family: Family) -> Config:
    """Read the family's settings out of config.json, and work out those that it leaves unsaid."""
    settings = {name: key.read(raw) if isinstance(key, Key) else key for name, key in family.settings.items()}
    settings = {name: value for name, value in settings.items() if value is not None}
    settings.setdefault("context_length", 2048)
    settings.setdefault("mlp_width", 4 * settings["width"])
    settings.setdefault("head_dim", settings["width"] // settings["n_heads"])
    settings.setdefault("n_kv_heads", 1 if settings.pop("multi_query", False) else settings["n_heads"])
    if settings["head_dim"] == 0 or settings["n_heads"] % settings["n_kv_heads"]:
        raise ValueError("{n_heads} heads do not fit {n_kv_heads} KV heads and a width of {width}".format(**settings))
    if settings.get("experts_per_token", 0) > settings.get("n_experts", 0):
        raise ValueError("a token cannot visit {experts_per_token} of {n_experts} experts".format(**settings))
    if settings.get("activation") not in ACTIVATIONS:
        raise Unsupported(f"the activation {settings.get('activation')!r} is not supported by model.py")
    settle_layers(settings)
    if "rope_theta" in family.settings:
        settle_rope(settings, raw)
    return Config(**settings, source=raw)


def settle_layers(settings: Json) -> None:
    """Which layers have no RoPE, a window, or experts. A config lists them, or gives a rule such as "every fourth"."""
    layers = range(settings["n_layers"])

    def every(n: int) -> list[int]:
        return [i for i in layers if (i + 1) % n == 0]

    full = [*range(settings.pop("first_windowed_layer", 0)), *every(settings.pop("full_every", len(layers) + 1))]
    if period := settings.pop("no_rope_every", None):
        has_rope = settings.pop("has_rope", [i not in every(period) for i in layers])
        if len(has_rope) < len(layers):
            raise ValueError("no_rope_layers must say 0 or 1 for each layer")
        full = [i for i in layers if has_rope[i]]
        settings["no_rope_layers"] = tuple(i for i in layers if not has_rope[i])
    kinds = settings.pop("layer_types", ["full_attention" if i in full else "sliding_attention" for i in layers])
    if len(kinds) != len(layers) or any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
        raise ValueError("layer_types must say full_attention or sliding_attention for each layer")
    if settings.pop("use_window", True) and "window" in settings:
        settings["windowed_layers"] = tuple(i for i in layers if kinds[i] == "sliding_attention")
    dense = settings.pop("dense_layers", [])
    if period := settings.pop("experts_every", None):
        settings["expert_layers"] = tuple(i for i in every(period) if i not in dense)


def settle_rope(settings: Json, raw: Json) -> None:
    """Newer configs keep everything about RoPE in one dict, which wins. Gemma's has a part for each kind of layer."""
    old, new = (Key(name, dict, None).read(raw) or {} for name in ("rope_scaling", "rope_parameters"))
    rope, fraction = old or new, settings.pop("rope_fraction", None)
    if theta := settings.pop("local_rope_theta", None):
        local, rope = (Key(kind, dict, None).read(new) or {} for kind in ("sliding_attention", "full_attention"))
        if Key("rope_type type", str, "default").read(local) != "default":
            raise Unsupported("RoPE scaling in sliding layers is not supported by model.py")
        frequencies = unscaled_frequencies(local, theta, fraction, settings["head_dim"])
        rope, settings["local_rope_frequencies"] = rope | old, tuple(frequencies.tolist())
    theta = settings.pop("rope_theta", 10000)
    frequencies = unscaled_frequencies(rope, theta, fraction, settings["head_dim"])

    # Scaling lets a model read past the length that it was trained on, by slowing the pairs down.
    kind, context = Key("rope_type type", str, "default").read(rope), settings["context_length"]
    stated = Key("original_max_position_embeddings", int, None)
    trained = settings.pop("trained_length", None) or stated.read(raw) or stated.read(rope) or context
    factor = Key("factor", float, None).read(rope) or context / trained
    scale = Key("attention_factor", float, None).read(rope)
    if kind == "linear":  # all alike
        frequencies /= Key("factor", float).read(rope)
    elif kind == "llama3":  # slow pairs are slowed by the factor, fast ones left alone, those between blended
        factor, low, high = (Key(name, float).read(rope) for name in ("factor", "low_freq_factor", "high_freq_factor"))
        fast = ((trained * frequencies / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
        frequencies *= fast + (1 - fast) / factor
    elif kind == "longrope" or "short_factor" in rope:  # each pair by a factor of its own
        slowing = Key("short_factor", list).read(rope)
        if len(slowing) != len(frequencies) or not all(type(x) in (int, float) and x > 0 for x in slowing):
            raise ValueError(f"short_factor must list {len(frequencies)} positive numbers")
        frequencies /= torch.tensor(slowing, device="cpu")
        settings["rope_scale"] = scale or math.sqrt(1 + math.log(max(factor, 1), trained))
        settings["context_length"] = min(context, trained)  # beyond it other factors apply, to the cached keys too
    elif kind == "yarn":  # as llama3, but the blend goes by a pair's number
        slow = yarn_ramp(rope, len(frequencies), rope.get("rope_theta") or theta, trained)
        frequencies *= 1 - slow + slow / factor
        weights = [Key(name, float, None, may_be_zero=True).read(rope) for name in ("mscale", "mscale_all_dim")]
        above, below = (1 + 0.1 * w * math.log(max(factor, 1)) for w in (weights if all(weights) else (1, 0)))
        settings["rope_scale"], settings["context_length"] = scale or above / below, max(context, int(trained * factor))
    elif kind not in ("default", "dynamic"):  # dynamic scaling only starts past the context length, where rows end
        raise Unsupported(f"RoPE scaling of type {kind!r} is not supported by model.py")
    settings["rope_frequencies"] = tuple(frequencies.tolist())


def unscaled_frequencies(rope: Json, theta: float, fraction: float | None, head_dim: int) -> Tensor:
    """How fast each pair of channels turns, in radians per position: from 1 down to nearly 1 / theta."""
    theta = Key("rope_theta", float, None).read(rope) or theta
    stated_fraction = Key("partial_rotary_factor", float, None).read(rope)
    if fraction is None and stated_fraction not in (None, 1):
        raise ValueError("partial_rotary_factor is not supported in a family that turns whole heads")
    channels = int(head_dim * (stated_fraction or fraction or 1))
    if channels % 2 or not 0 < channels <= head_dim:
        raise ValueError(f"RoPE turns pairs of channels, so it cannot turn {channels} of a head's {head_dim}")
    exponents = torch.arange(0, channels, 2, dtype=torch.float32, device="cpu") / channels
    frequencies: Tensor = 1 / (theta ** exponents.double()).float()  # float64 for the same bits on every CPU
    return frequencies


def yarn_ramp(rope: Json, pairs: int, theta: float, trained: int) -> Tensor:
    """0 for pairs that go round 32 times or more in the trained length, rising to 1 for those that do not once."""
    turns = Key("beta_fast", float, None).read(rope) or 32, Key("beta_slow", float, None).read(rope) or 1
    first, last = (pairs * math.log(trained / (2 * math.pi * n), theta) for n in turns)  # the pair that does n turns
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    return ((torch.arange(pairs, device="cpu") - first) / (last - first or 0.001)).clamp(0, 1)


# ------------------------------------------------------------------------------- from safetensors files to a model

PREFIX = re.compile(r"^((transformer|gpt_neox|model|language_model)\.)+")  # some checkpoints have it and some do not
SYNONYMS = {"embed_out": "lm_head", "ln_attn": "input_layernorm", "ln_mlp": "post_attention_layernorm"}


def standard_name(stored: str) -> str:
    """One spelling for the name of a checkpoint's tensor."""
    return ".".join(SYNONYMS.get(part, part) for part in PREFIX.sub("", stored).split("."))


def stored_names(parameter: str, family: Family) -> list[str]:
    """What a checkpoint calls a parameter: blocks.3.mlp.down.weight -> [layers.3.mlp.down_proj.weight]."""
    *path, module, kind = parameter.split(".")
    block = f"{family.names['blocks']}.{path[1]}." if path else ""
    names = family.names[module]
    if "experts" in path:
        names = names.replace("mlp.", f"mlp.experts.{path[-1]}.")
    return [f"{block}{name}.{kind}" for name in names.split()]


def arrange(parameter: str, parts: list[Tensor], family: Family, config: Config) -> Tensor:
    """The checkpoint's tensors for one parameter, laid out as the network has it."""
    H, KV, D = config.n_heads, config.n_kv_heads, config.head_dim
    tensor = torch.cat(parts) if len(parts) > 1 else parts[0]  # q, k and v, or gate and up
    if family.transposed and parameter.startswith("blocks.") and tensor.dim() == 2:
        tensor = tensor.T  # (in, out) -> (out, in)
    if family.grouped_qkv and ".qkv." in parameter:  # q q k v q q k v -> q q q q k k v v
        groups = tensor.unflatten(0, (KV, H // KV + 2, D))
        tensor = torch.cat([part.flatten(0, 2) for part in groups.split_with_sizes([H // KV, 1, 1], dim=1)])
    if config.offset_norms and parameter.endswith("norm.weight"):
        tensor = 1 + tensor.to(torch.promote_types(tensor.dtype, torch.float32))
    return tensor


def from_pretrained(folder: str | Path, device: str | torch.device = "cpu") -> Transformer:
    """The float32 model in a checkpoint's folder. checkpoint/ adds closer checks, adapters and other precisions."""
    _, family, config = read_config(Path(folder))
    with torch.device("meta"):  # shapes without memory: random weights would only be thrown away
        model = Transformer(config)
    try:
        stored: dict[str, Tensor] = {}
        for path in Path(folder).glob("model*.safetensors"):
            stored |= {standard_name(name): tensor for name, tensor in load_file(path).items()}
        state = {}
        for parameter, _ in model.named_parameters():  # a tied head is not among them
            tensor = arrange(parameter, [stored[name] for name in stored_names(parameter, family)], family, config)
            state[parameter] = tensor.to(device, torch.float32, copy=True).contiguous()
        model.load_state_dict(state, strict=False, assign=True)
    except KeyError as error:
        raise ValueError(f"{folder} has no model*.safetensors with the weight {error}") from None
    except Exception as error:  # a damaged file, a wrong shape or an absent device: each has an error of its own
        raise ValueError(f"cannot load {folder} on {device}: {error!s:.300}") from error
    if config.tied:
        model.head.weight = model.embed.weight
    return model.eval()
