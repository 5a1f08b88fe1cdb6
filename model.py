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
from dataclasses import dataclass, field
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
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    tied: bool = False  # the head's matrix is the embedding's
    scale_by_head_dim: bool = True  # divide attention scores by sqrt(D)
    scale_by_layer: bool = False  # and by the layer's number, counted from 1
    rope_frequencies: tuple[float, ...] = ()  # radians per position for each pair of channels; none: learned positions
    window: int | None = None  # a token sees only this many keys, its own included...
    windowed_layers: tuple[int, ...] = ()  # ...in these layers
    rope_scale: float = 1.0  # YaRN lengthens queries and keys as it turns them, which sharpens attention
    scale_embedding: bool = False  # multiply embeddings by sqrt(C)
    source: Json = field(default_factory=dict, compare=False, repr=False)  # its config.json, which `save` writes back

    # A family with other parts, as in nanobatch/models/, has a subclass that overrides some of these.
    def make_network(self) -> "Transformer":
        return Transformer(self)

    def make_block(self, layer: int) -> nn.Module:
        return Block(self, layer)

    def make_norm(self, width: int) -> nn.Module:
        return nn.RMSNorm(width, self.norm_eps) if self.rms_norm else nn.LayerNorm(width, self.norm_eps)

    def rope_of(self, layer: int) -> tuple[tuple[float, ...], float]:
        return self.rope_frequencies, self.rope_scale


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
    return x * cos + x.roll(n // 2, dims=-1) * sin  # (a, b) -> (a cos - b sin, b cos + a sin)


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
        self.q_norm = config.make_norm(self.head_dim) if config.qk_norm else None
        self.k_norm = config.make_norm(self.head_dim) if config.qk_norm else None
        # attend always divides by sqrt(D), so any other scale goes into the query.
        self.q_scale = 1.0 if config.scale_by_head_dim else math.sqrt(self.head_dim)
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


class Block(nn.Module):
    def __init__(self, config: Config, layer: int) -> None:
        super().__init__()
        self.parallel = config.parallel
        self.attention_norm = config.make_norm(config.width)
        self.attention: nn.Module = Attention(config, layer)
        self.mlp_norm = config.make_norm(config.width)
        self.mlp: nn.Module = MLP(config)

    def forward(self, x: Tensor, rope: Rope | None, attend: Attend) -> Tensor:
        attended = x + self.attention(self.attention_norm(x), rope, attend)
        y: Tensor = attended + self.mlp(self.mlp_norm(x if self.parallel else attended))
        return y


class Transformer(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.embed = make_embedding(config.vocab_size, config.width)
        self.embed_position = None if config.rope_frequencies else make_embedding(config.context_length, config.width)
        self.blocks = nn.ModuleList(config.make_block(layer) for layer in range(config.n_layers))
        self.norm = config.make_norm(config.width)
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
        kinds = [self.config.rope_of(layer) for layer in range(len(self.blocks))]
        tables = {kind: rope_tables(kind[0], positions, dtype, kind[1]) for kind in set(kinds) if kind[0]}
        return [tables.get(kind) for kind in kinds]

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
    """A sound checkpoint whose maths we lack. `load` then turns to transformers' own modules."""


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
    config: type[Config] = Config
    settle: Callable[[Json, Json], None] | None = None  # (settings, config.json): turns its own ingredients into fields
    adapt: Callable[[str, Tensor], Tensor] | None = None  # (parameter, tensor): any other change to a stored tensor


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
    "norm": "norm",
    "head": "lm_head",
}
NEOX_NAMES = LLAMA_NAMES | {
    "embed": "embed_in",
    "qkv": "attention.query_key_value",
    "out": "attention.dense",
    "up": "mlp.dense_h_to_4h",
    "down": "mlp.dense_4h_to_h",
    "norm": "final_layer_norm",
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
GATED = COMMON | {
    "n_kv_heads": Key("num_key_value_heads", int, None),
    "mlp_width": Key("intermediate_size", int),
    "activation": Key("hidden_act", str, "silu"),
    "gated": True,
    "rope_theta": Key("rope_theta", float, 10000),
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

FAMILIES = {
    "gpt2": Family(
        GPT2_NAMES, GPT2 | {"scale_by_layer": Key("scale_attn_by_inverse_layer_idx", bool, False)}, transposed=True
    ),
    "gpt_neox": Family(NEOX_NAMES, NEOX, grouped_qkv=True, needs_float32=True),
    "llama": Family(LLAMA_NAMES, LLAMA),
    "mistral": Family(LLAMA_NAMES, MISTRAL),
    "qwen2": Family(LLAMA_NAMES, QWEN | {"qkv_bias": True, "out_bias": False}),
    "qwen3": Family(LLAMA_NAMES, QWEN | {"qk_norm": True, "head_dim": Key("head_dim", int, 128)}),
}


# ------------------------------------------------------------------------------------ from config.json to a Config

# These change the maths, so to ignore one would be to give wrong text without a word.
OTHER_MATHS = (
    "quantization_config", "add_cross_attention", "alibi", "qk_layernorm", "use_bidirectional_attention",
    "attn_logit_softcapping", "final_logit_softcapping",
)  # fmt: skip


def read_config(folder: Path, respell: Callable[[Json], Json] = dict) -> tuple[Json, Family, Config]:
    path = folder / "config.json"
    if not path.is_file():
        raise FileNotFoundError(f"{folder} has no config.json; give the folder of a model in the transformers format")
    try:
        raw = json.loads(path.read_bytes())
        if not isinstance(raw, dict):
            raise ValueError("it must hold a JSON object")
        raw = respell(raw)
        family = find_family(raw)
        return raw, family, make_config(raw, family)
    except ValueError as error:
        raise (Unsupported if isinstance(error, Unsupported) else ValueError)(f"{path}: {error}") from None


def find_family(raw: Json) -> Family:
    name = Key("model_type", str).read(raw)
    if name not in FAMILIES:
        raise Unsupported(f"model_type {name!r} is not supported by model.py")
    honoured = [key.spellings for key in FAMILIES[name].settings.values() if isinstance(key, Key)]
    for key in OTHER_MATHS:
        if raw.get(key) and key not in honoured:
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
    if family.settle is not None:
        family.settle(settings, raw)
    settings.setdefault("n_kv_heads", settings["n_heads"])
    if settings["head_dim"] == 0 or settings["n_heads"] % settings["n_kv_heads"]:
        raise ValueError("{n_heads} heads do not fit {n_kv_heads} KV heads and a width of {width}".format(**settings))
    if settings.get("activation") not in ACTIVATIONS:
        raise Unsupported(f"the activation {settings.get('activation')!r} is not supported by model.py")
    settle_windows(settings)
    if "rope_theta" in family.settings:
        settle_rope(settings, raw)
    return family.config(**settings, source=raw)


def settle_windows(settings: Json) -> None:
    """Which layers have a window. A config lists them, or names the first."""
    layers, first = range(settings["n_layers"]), settings.pop("first_windowed_layer", 0)
    kinds = settings.pop("layer_types", ["full_attention" if i < first else "sliding_attention" for i in layers])
    if len(kinds) != len(layers) or any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
        raise ValueError("layer_types must say full_attention or sliding_attention for each layer")
    if settings.pop("use_window", True) and "window" in settings:
        settings["windowed_layers"] = tuple(i for i in layers if kinds[i] == "sliding_attention")


def settle_rope(settings: Json, raw: Json) -> None:
    """Newer configs keep all about RoPE in rope_parameters. Older ones, and model cards, add rope_scaling."""
    old, new = (Key(name, dict, None).read(raw) or {} for name in ("rope_scaling", "rope_parameters"))
    rope = settings.pop("rope_parameters", new) | old
    kind = Key("rope_type type", str, None).read(old) or Key("rope_type type", str, "default").read(rope)
    if kind not in ROPE_SCALINGS:
        raise Unsupported(f"RoPE scaling of type {kind!r} is not supported by model.py")
    theta = settings.pop("rope_theta", 10000)
    rope["rope_theta"] = Key("rope_theta", float, None).read(rope) or theta
    stated = Key("original_max_position_embeddings", int, None)
    trained = settings.pop("trained_length", None) or stated.read(raw) or stated.read(rope)
    rope["trained_length"] = trained or settings["context_length"]
    frequencies = unscaled_frequencies(rope, settings.pop("rope_fraction", None), settings["head_dim"])
    settings["rope_frequencies"] = tuple(ROPE_SCALINGS[kind](frequencies, rope, settings).tolist())


def unscaled_frequencies(rope: Json, fraction: float | None, head_dim: int) -> Tensor:
    """How fast each pair of channels turns, in radians per position: from 1 down to nearly 1 / theta."""
    theta = Key("rope_theta", float).read(rope)
    stated_fraction = Key("partial_rotary_factor", float, None).read(rope)
    if fraction is None and stated_fraction not in (None, 1):
        raise ValueError("partial_rotary_factor is not supported in a family that turns whole heads")
    channels = int(head_dim * (stated_fraction or fraction or 1))
    if channels % 2 or not 0 < channels <= head_dim:
        raise ValueError(f"RoPE turns pairs of channels, so it cannot turn {channels} of a head's {head_dim}")
    exponents = torch.arange(0, channels, 2, dtype=torch.float32, device="cpu") / channels
    frequencies: Tensor = 1 / (theta ** exponents.double()).float()  # float64 for the same bits on every CPU
    return frequencies


def llama3_scaling(frequencies: Tensor, rope: Json, settings: Json) -> Tensor:
    """Slow pairs are slowed by the factor, fast ones left alone, and those between blended."""
    factor, low, high = (Key(name, float).read(rope) for name in ("factor", "low_freq_factor", "high_freq_factor"))
    fast = ((rope["trained_length"] * frequencies / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
    scaled: Tensor = frequencies * (fast + (1 - fast) / factor)
    return scaled


# Scaling lets a model read past the length that it was trained on, by slowing the pairs down.
ROPE_SCALINGS: dict[str, Callable[[Tensor, Json, Json], Tensor]] = {
    "default": lambda frequencies, rope, settings: frequencies,
    "dynamic": lambda frequencies, rope, settings: frequencies,  # it only starts past the context, where rows end
    "linear": lambda frequencies, rope, settings: frequencies / Key("factor", float).read(rope),
    "llama3": llama3_scaling,
}


# ------------------------------------------------------------------------------- from safetensors files to a model

PREFIX = re.compile(r"^((transformer|gpt_neox|model|language_model|_orig_mod)\.)+")  # not all checkpoints have it
SYNONYMS = {"embed_out": "lm_head"}


def standard_name(stored: str) -> str:
    """One spelling for the name of a checkpoint's tensor."""
    return ".".join(SYNONYMS.get(part, part) for part in PREFIX.sub("", stored).split("."))


def stored_names(parameter: str, family: Family) -> list[str]:
    """What a checkpoint calls a parameter: blocks.3.mlp.down.weight -> [layers.3.mlp.down_proj.weight]."""
    *path, module, kind = parameter.split(".")
    block = f"{family.names['blocks']}.{path[1]}." if path else ""
    names = family.names[module].replace("mlp.", ".".join(path[2:]) + ".")  # an expert is an MLP by another path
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
    return tensor if family.adapt is None else family.adapt(parameter, tensor)


def from_pretrained(folder: str | Path, device: str | torch.device = "cpu") -> Transformer:
    """The float32 model in a checkpoint's folder. nanobatch.load adds closer checks, adapters and precisions."""
    _, family, config = read_config(Path(folder))
    with torch.device("meta"):  # shapes without memory: random weights would only be thrown away
        model = config.make_network()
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
