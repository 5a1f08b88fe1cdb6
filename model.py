"""One decoder-only Transformer with a few switches, and the code that fills it from a Hugging Face checkpoint.

    model = load_model("openai-community/gpt2")
    logits = model(ids)  # (B, T) -> (B, T, V)

The file reads in four parts: the config, the network, the table of model families, and loading.
Shapes: B rows, T tokens in a row, C the model's width, H query heads, KV key and value heads, D channels in a head,
V the vocabulary. "..." is (B, T), or (N,) for a flat run of tokens: the network does not care which.
"""

import json
import math
import re
import textwrap
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor, nn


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


# ---------------------------------------------------------------------------------------------------- the network

# attend(layer, q, k, v, window) is the only step that mixes tokens, so it alone knows about batches and caches.
# q and the result are (..., H, D); k and v are (..., KV, D). It scales scores by 1 / sqrt(D).
Attend = Callable[[int, Tensor, Tensor, Tensor, int | None], Tensor]
Rope = tuple[Tensor, Tensor]  # cosines and signed sines, each (..., 1, channels that turn)

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_fast": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
    "swish": F.silu,
}


def attend_causal(positions: Tensor, layer: int, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
    """Attention without a cache: each token sees itself and the real tokens before it."""
    q, k, v = (x.transpose(-3, -2) for x in (q, k, v))  # (B, heads, T, D)
    positions = positions.to(q.device)
    query, key = positions[..., None, :, None], positions[..., None, None, :]  # (B, 1, T, 1), (B, 1, 1, T)
    visible = (key >= 0) & (key <= query)  # (B, 1, T, T)
    if window is not None:
        visible &= key > query - window
    visible |= query < 0  # a softmax over nothing is NaN, so padding looks at everything; nobody reads its result
    return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True).transpose(-3, -2)


def rope_tables(frequencies: tuple[float, ...], positions: Tensor, dtype: torch.dtype) -> Rope:
    """The angles are float32 whatever the model is: in half precision, neighbouring positions would look alike."""
    angles = positions[..., None, None] * torch.tensor(frequencies, dtype=torch.float32, device=positions.device)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)  # (..., 1, pairs)
    return torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE: of a head's first n channels, turn each pair (i, i + n/2) by an angle that grows with the position."""
    n = cos.shape[-1]
    if n < x.shape[-1]:
        return torch.cat([rotate(x[..., :n], cos, sin), x[..., n:]], dim=-1)
    return torch.addcmul(x * cos, x.roll(n // 2, dims=-1), sin)  # (a, b) -> (a cos - b sin, b cos + a sin)


def make_norm(config: Config, width: int) -> nn.RMSNorm | nn.LayerNorm:
    return nn.RMSNorm(width, config.norm_eps) if config.rms_norm else nn.LayerNorm(width, config.norm_eps)


def make_embedding(rows: int, width: int) -> nn.Embedding:
    # nn.Embedding's own normal_() costs seconds of imports on the meta device, where load_model builds the network.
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
        self.attention_norm = make_norm(config, config.width)
        self.attention = Attention(config, layer)
        self.mlp_norm = None if config.parallel and config.parallel_norms == 1 else make_norm(config, config.width)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, rope: Rope | None, attend: Attend) -> Tensor:
        normed = self.attention_norm(x)
        attended = x + self.attention(normed, rope, attend)
        if self.mlp_norm is not None:
            normed = self.mlp_norm(x if self.parallel else attended)
        y: Tensor = attended + self.mlp(normed)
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
        return self.embed.weight.device

    def forward(
        self,
        ids: Tensor,
        positions: Tensor | None = None,
        attend: Attend | None = None,
        keep: Tensor | slice | None = None,
    ) -> Tensor:
        """Ids (...) -> logits (..., V).

        positions: each token's place in its text, -1 for padding; 0, 1, 2... by default.
        attend: how tokens see each other; by default causally, with no cache.
        keep: an index along the token axis. The head is the largest matmul, so only these tokens get logits.
        """
        if positions is None:
            positions = torch.arange(ids.shape[-1], device=ids.device)
        if attend is None:
            attend = partial(attend_causal, positions)

        x = self.embed(ids)  # (..., C)
        rope = None
        if self.embed_position is None:
            rope = rope_tables(self.config.rope_frequencies, positions, x.dtype)
        else:
            x = x + self.embed_position(positions.clamp(min=0))

        for block in self.blocks:
            device = next(block.parameters()).device
            if device != x.device:  # the model is split over several devices
                x = x.to(device)
                rope = None if rope is None else (rope[0].to(device), rope[1].to(device))
            x = block(x, rope, attend)

        x = x.to(self.device)
        if keep is not None:
            x = x[..., keep, :]
        logits: Tensor = self.head(self.norm(x))
        return logits


# --------------------------------------------------------------------------------------------------- the families

Json = dict[str, Any]
REQUIRED = object()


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
    "use_window": True,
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
    "gpt_bigcode": Family(GPT2_NAMES, GPT2 | {"multi_query": Key("multi_query", bool, True)}, grouped_qkv=True),
    "gpt_neox": Family(NEOX_NAMES, NEOX, grouped_qkv=True, needs_float32=True),
    "falcon": Family(FALCON_NAMES, FALCON_7B, grouped_qkv=True),
    "falcon_40b": Family(FALCON_NAMES, FALCON_40B, grouped_qkv=True),
    "stablelm": Family(LLAMA_NAMES, STABLELM),
    "llama": Family(LLAMA_NAMES, LLAMA),
    "mistral": Family(LLAMA_NAMES, MISTRAL),
    "qwen2": Family(LLAMA_NAMES, QWEN | {"qkv_bias": True, "out_bias": False}),
    "qwen3": Family(LLAMA_NAMES, QWEN | {"qk_norm": True, "head_dim": Key("head_dim", int, 128)}),
}
OLD_MODEL_TYPES = {"RefinedWebModel": "falcon", "RefinedWeb": "falcon_40b", "stablelm_epoch": "stablelm"}


def find_family(raw: Json) -> Family:
    model_type = Key("model_type", str).read(raw)
    name = OLD_MODEL_TYPES.get(model_type, model_type)
    if name == "falcon" and raw.get("new_decoder_architecture"):
        name = "falcon_40b"
    if name not in FAMILIES:
        raise ValueError(f"model_type {model_type!r} is not supported (the families are {', '.join(FAMILIES)})")

    # These change the maths, so to ignore one would be to give wrong text without a word.
    for key in ("quantization_config", "add_cross_attention", "alibi", "qk_layernorm"):
        if raw.get(key):
            raise ValueError(f"{key} is not supported")
    if raw.get("is_causal") is False:
        raise ValueError("is_causal=false is not supported")
    if name == "mistral" and raw.get("layer_types"):
        raise ValueError("layer_types is not supported for mistral")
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
    if settings.get("activation") not in ACTIVATIONS:
        raise ValueError(f"the activation {settings.get('activation')!r} is not supported")

    if "rope_theta" in family.settings:
        theta, fraction = settings.pop("rope_theta", 10000), settings.pop("rope_fraction", None)
        settings["rope_frequencies"] = rope_frequencies(raw, theta, fraction, settings["head_dim"])

    layers = range(settings["n_layers"])
    first = settings.pop("first_windowed_layer", 0)
    kinds = settings.pop("layer_types", ["full_attention" if i < first else "sliding_attention" for i in layers])
    if len(kinds) != len(layers) or any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
        raise ValueError("layer_types must say full_attention or sliding_attention for each layer")
    if settings.pop("use_window", False) and "window" in settings:
        settings["windowed_layers"] = tuple(i for i in layers if kinds[i] == "sliding_attention")
    return Config(**settings)


def rope_frequencies(raw: Json, theta: float, fraction: float | None, head_dim: int) -> tuple[float, ...]:
    """How fast each pair of channels turns. Newer configs keep everything about RoPE in one dict, which wins."""
    rope = Key("rope_scaling", dict, None).read(raw) or Key("rope_parameters", dict, None).read(raw) or {}
    theta = Key("rope_theta", float, None).read(rope) or theta
    stated_fraction = Key("partial_rotary_factor", float, None).read(rope)
    if fraction is None and stated_fraction not in (None, 1):
        raise ValueError("partial_rotary_factor is not supported in a family that turns whole heads")
    channels = int(head_dim * (stated_fraction or fraction or 1))
    if channels % 2 or not 0 < channels <= head_dim:
        raise ValueError(f"RoPE turns pairs of channels, so it cannot turn {channels} of a head's {head_dim}")
    frequencies = 1 / theta ** (torch.arange(0, channels, 2, dtype=torch.float32, device="cpu") / channels)

    kind = Key("rope_type type", str, "default").read(rope)
    if kind == "linear":
        frequencies /= Key("factor", float).read(rope)
    elif kind == "llama3":  # slow pairs are slowed by the factor, fast ones left alone, those between blended
        factor, low, high = (Key(name, float).read(rope) for name in ("factor", "low_freq_factor", "high_freq_factor"))
        turns = Key("original_max_position_embeddings", int).read(rope) * frequencies / (2 * math.pi)
        fast = ((turns - low) / (high - low)).clamp(0, 1)
        frequencies *= fast + (1 - fast) / factor
    elif kind not in ("default", "dynamic"):  # dynamic scaling only starts past the context length, where rows end
        raise ValueError(f"RoPE scaling of type {kind!r} is not supported")
    return tuple(frequencies.tolist())


# -------------------------------------------------------------------------------------------------------- loading

WEIGHT_FILES = (  # in order of preference
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
MAIN_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")
EXTRA_FILES = ("generation_config.json", "special_tokens_map.json", "chat_template.jinja")
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16, "float64": torch.float64}

PREFIX = re.compile(r"^(transformer|gpt_neox|model)\.")  # some checkpoints have it and some do not
JUNK = re.compile(r"(^|\.)((attn|attention)\.(masked_)?bias|rotary_emb\.inv_freq)$")  # saved masks and RoPE tables
SYNONYMS = {"embed_out": "lm_head", "ln_attn": "input_layernorm", "ln_mlp": "post_attention_layernorm"}
MISMATCH = "check that config.json and the weights belong to the same causal language model"


@torch.inference_mode(False)  # parameters made in a caller's inference mode could never be trained
def load_model(
    name: str | Path,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    convert: Callable[[nn.Linear], nn.Module] | None = None,
) -> Transformer:
    """Load a checkpoint from a folder or the Hugging Face Hub.

    device: by default CUDA where present, else the CPU. "cuda:0,cuda:1" shares the blocks out between devices.
    dtype: by default float32 on a CPU, and the checkpoint's own elsewhere.
    convert: replaces each linear layer of a block as soon as the block is read, for example to quantise it.
    """
    devices = parse_devices(device)
    dtype = None if dtype is None else parse_dtype(dtype)
    folder = find_checkpoint(name)
    raw, family, config = read_config(folder)
    dtype = dtype or default_dtype(raw, family, devices[0])
    weights = Weights(folder)
    config = settle_tie(config, family, weights)

    with torch.device("meta"):  # shapes without memory: random weights would only be thrown away
        model = Transformer(config)
    check_names(model, family, weights)

    def fill(module: nn.Module, prefix: str, device: torch.device) -> None:
        state = {}
        for key, empty in module.state_dict().items():
            tensor = read_parameter(weights, f"{prefix}.{key}", empty.shape, family, config)
            # What is mapped from a file is copied, or the model would change if the file did.
            tensor = tensor.to(device, dtype, copy=weights.mapped, memory_format=torch.contiguous_format)
            state[key] = tensor.contiguous()
        module.load_state_dict(state, assign=True)

    # The largest tensors go first, while there is most room for the copy that each needs in passing.
    for prefix, module in model.named_children():
        if module is not model.blocks and not (module is model.head and config.tied):
            fill(module, prefix, devices[0])
    if config.tied:
        model.head.weight = model.embed.weight
    for layer, block in enumerate(model.blocks):
        fill(block, f"blocks.{layer}", devices[layer * len(devices) // config.n_layers])
        if convert is not None:
            for path in ("attention.qkv", "attention.out", "mlp.up", "mlp.down"):
                block.set_submodule(path, convert(block.get_submodule(path)))  # type: ignore[arg-type]
    return model.eval()


class Weights:
    """A checkpoint's tensors, read one at a time so that loading needs little more memory than the model does."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.places: dict[str, tuple[Path, str]] = {}  # name in one standard spelling -> file, name in the file
        self.unpickled: dict[Path, dict[str, Tensor]] = {}  # what is left of each .bin file, which is read whole
        files = weight_files(folder)
        self.mapped = all(path.suffix == ".safetensors" for path in files)
        for path, listed in files.items():
            try:
                names = listed if listed and not self.mapped else self.names_in(path)
            except Exception as error:  # each format's parser has errors of its own
                raise damaged(path, error) from error
            for stored in names:
                name = ".".join(SYNONYMS.get(part, part) for part in PREFIX.sub("", stored).split("."))
                if not JUNK.search(name):
                    self.places[name] = path, stored

    def names_in(self, path: Path) -> list[str]:
        if not self.mapped:
            return list(self.unpickle(path))
        with safe_open(path, "pt") as file:
            return list(file.keys())

    def unpickle(self, path: Path) -> dict[str, Tensor]:
        if path not in self.unpickled:
            with warnings.catch_warnings(action="ignore"):
                state = torch.load(path, map_location="cpu", weights_only=True)  # or the file could run any code
            self.unpickled[path] = {str(name): tensor.detach() for name, tensor in state.items()}
        return self.unpickled[path]

    def read(self, name: str) -> Tensor:
        path, stored = self.places[name]
        try:
            if not self.mapped:
                return self.unpickle(path)[stored]
            with safe_open(path, "pt") as file:  # opened anew each time, so that its pages go when the tensor does
                tensor: Tensor = file.get_tensor(stored)
                return tensor
        except Exception as error:
            raise damaged(path, error) from error

    def forget(self, name: str) -> None:
        path, stored = self.places.pop(name)
        self.unpickled.get(path, {}).pop(stored, None)


def damaged(path: Path, error: Exception) -> ValueError:
    cause = "it holds something other than tensors" if "weights_only" in str(error) else gist(error)
    return ValueError(f"cannot read {path} ({cause}); if it is cut short or corrupt, delete it and download it again")


def stored_names(parameter: str, family: Family) -> list[str]:
    """What a checkpoint calls a parameter: blocks.3.mlp.down.weight -> [layers.3.mlp.down_proj.weight]."""
    *path, module, kind = parameter.split(".")
    block = f"{family.names['blocks']}.{path[1]}." if path else ""
    return [f"{block}{name}.{kind}" for name in family.names[module].split()]


def settle_tie(config: Config, family: Family, weights: Weights) -> Config:
    """A tied checkpoint may hold the embedding, the head or both. If it has both and they differ, it is not tied."""
    (embed,), (head,) = stored_names("embed.weight", family), stored_names("head.weight", family)
    if not config.tied or head not in weights.places:
        return config
    if embed not in weights.places:
        weights.places[embed] = weights.places.pop(head)
    elif torch.equal(weights.read(embed), weights.read(head)):
        weights.forget(head)
    else:
        return replace(config, tied=False)
    return config


def check_names(model: Transformer, family: Family, weights: Weights) -> None:
    wanted = {name for parameter, _ in model.named_parameters() for name in stored_names(parameter, family)}
    found = set(weights.places)
    for problem, names in (("lacks the weight", wanted - found), ("has the unexpected weight", found - wanted)):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise ValueError(f"{weights.folder} {problem} {min(names)}{more}; {MISMATCH}")


def read_parameter(weights: Weights, parameter: str, shape: torch.Size, family: Family, config: Config) -> Tensor:
    """Take one parameter out of the checkpoint and lay it out as the network has it."""
    H, KV, D = config.n_heads, config.n_kv_heads, config.head_dim
    names = stored_names(parameter, family)
    rows = [H * D, KV * D, KV * D] if len(names) == 3 else [shape[0] // len(names)] * len(names)
    parts = []
    for name, n_rows in zip(names, rows, strict=True):
        part = weights.read(name)
        weights.forget(name)
        if family.transposed and parameter.startswith("blocks.") and part.dim() == 2:
            part = part.T
        expected = (n_rows, *shape[1:])
        if part.shape != expected:
            raise ValueError(f"{name} in {weights.folder} has shape {tuple(part.shape)}, not {expected}; {MISMATCH}")
        if part.dtype not in DTYPES.values():
            raise ValueError(f"{name} in {weights.folder} is {part.dtype}; use a checkpoint that is not quantised")
        parts.append(part)

    if family.grouped_qkv and ".qkv." in parameter:  # q q k v q q k v -> q q q q k k v v
        groups = parts[0].unflatten(0, (KV, H // KV + 2, D))
        parts = [part.flatten(0, 2) for part in groups.split_with_sizes([H // KV, 1, 1], dim=1)]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def find_checkpoint(name: str | Path) -> Path:
    """The folder of a model: `name` itself, or a Hub model's copy in the local cache, downloaded if need be."""
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        return folder
    if folder.is_file():
        raise NotADirectoryError(f"{name} is a file; give the folder that holds config.json and the weights")
    if isinstance(name, Path) or not is_hub_name(name):
        raise FileNotFoundError(f"no folder {str(name)!r}; give a folder, or a Hub name such as openai-community/gpt2")

    from huggingface_hub import errors, try_to_load_from_cache

    cached = [try_to_load_from_cache(name, file) for file in MAIN_FILES]  # a path, "known not to exist", or None
    if isinstance(cached[0], str) and None not in cached:
        with suppress(FileNotFoundError):  # a download that was interrupted
            weight_files(Path(cached[0]).parent)
            return Path(cached[0]).parent
    try:
        return download(name)
    except errors.GatedRepoError as error:
        raise PermissionError(f"{name} is gated; accept its terms on the Hub, then run `hf auth login`") from error
    except errors.RepositoryNotFoundError as error:
        cure = "check the name, or run `hf auth login` if it is private"
        raise FileNotFoundError(f"{name} is neither a folder nor a model on the Hub; {cure}") from error
    except ValueError:  # the model was refused, and the message says why
        raise
    except Exception as error:  # the Hub's HTTP client has errors of its own
        cure = "check the name, the network and the disk, or give a local folder"
        raise OSError(f"cannot download {name} ({gist(error)}); {cure}") from error


def is_hub_name(name: str) -> bool:
    # huggingface_hub is slow to import, and loading a folder does without it.
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(name)
    except ValueError:
        return False
    return True


def download(name: str) -> Path:
    """Fetch the small files and then one format of the weights, so that a copy with weights is a complete one."""
    from huggingface_hub import errors, hf_hub_download, model_info

    offered = {file.rfilename for file in model_info(name, timeout=30).siblings or []}
    weights = next((file for file in WEIGHT_FILES if file in offered), None)
    if weights is None or "config.json" not in offered:
        raise ValueError(f"{name} lacks config.json or PyTorch weights; choose a model in the transformers format")
    folder = Path(hf_hub_download(name, "config.json")).parent
    read_config(folder)  # refuse a model now, not after gigabytes
    fetch = partial(hf_hub_download, name, revision=folder.name)  # every file from one commit
    for file in (*MAIN_FILES, *offered.intersection(EXTRA_FILES), weights):
        try:
            fetch(file)
        except errors.EntryNotFoundError:  # asking was still of use: the cache now knows that there is no such file
            if file in offered:
                raise
    if weights.endswith(".json"):
        for shard in read_index(folder / weights):
            fetch(shard.name)
    return folder


def weight_files(folder: Path) -> dict[Path, list[str]]:
    """Each file of weights, with the names of its tensors if an index lists them."""
    path = next((folder / name for name in WEIGHT_FILES if (folder / name).is_file()), None)
    if path is None:
        raise FileNotFoundError(f"{folder} has no weights; it needs one of {', '.join(WEIGHT_FILES)}")
    files = read_index(path) if path.suffix == ".json" else {path: []}
    for file in files:
        if not file.is_file():
            raise FileNotFoundError(f"{file} is missing, though {path.name} lists it; download the model again")
    return files


def read_index(path: Path) -> dict[Path, list[str]]:
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ValueError(f"{path} has no weight_map; download it again")
    shards: dict[Path, list[str]] = {}
    for name, shard in weight_map.items():
        if not isinstance(shard, str) or Path(shard).name != shard:
            raise ValueError(f"{path} lists the shard {shard!r}; shards must be files in the same folder")
        shards.setdefault(path.parent / shard, []).append(name)
    return shards


def read_config(folder: Path) -> tuple[Json, Family, Config]:
    path = folder / "config.json"
    if not path.is_file():
        raise FileNotFoundError(f"{folder} has no config.json; give the folder of a model in the transformers format")
    raw = read_json(path)
    try:
        family = find_family(raw)
        return raw, family, make_config(raw, family)
    except ValueError as error:
        raise ValueError(f"{path}: {error}; docs/models.md lists what can be loaded") from None


def read_json(path: Path) -> Json:
    try:
        raw = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}); mend it or download it again") from None
    if not isinstance(raw, dict):
        raise ValueError(f"{path} must hold a JSON object; mend it or download it again")
    return raw


def parse_devices(device: str | torch.device | None) -> list[torch.device]:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    devices = []
    for name in str(device).split(","):
        try:
            probe = torch.zeros(1, device=name.strip())
            probe.item()
        except Exception as error:  # each backend has its own way of saying that it is absent
            cure = "choose one that this machine has, such as cpu, cuda, cuda:1 or mps"
            raise ValueError(f"cannot use the device {name!r} ({gist(error)}); {cure}") from error
        devices.append(probe.device)
    return devices


def parse_dtype(dtype: str | torch.dtype) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise ValueError(f"cannot use the dtype {name!r}; choose one of {', '.join(DTYPES)}")
    return DTYPES[name]


def default_dtype(raw: Json, family: Family, device: torch.device) -> torch.dtype:
    if device.type == "cpu" or family.needs_float32:
        return torch.float32
    return DTYPES.get(str(raw.get("dtype") or raw.get("torch_dtype")), torch.float32)


def gist(error: Exception) -> str:
    """The first sentence of another library's error."""
    return textwrap.shorten(re.split(r"\n|\. ", str(error).strip())[0], 120) or type(error).__name__
