"""Qwen3.5, dense or with experts. Three layers in four have a Gated DeltaNet in the place of attention.

Such a layer keeps no keys and values. Each of its heads has a matrix from keys to values, which is its state. A token
lets the matrix fade, corrects it at its key (the delta rule), and reads it at its query:

    S = decay S        S = S + beta k (v - k S)        y = q S

Shapes: KH key heads of DK channels, VH value heads of DV channels, and W channels in q, k and v together.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanobatch.kvcache import KVCache
from nanobatch.model import (
    LLAMA,
    LLAMA_NAMES,
    MLP,
    Attend,
    Block,
    Family,
    Json,
    Key,
    Rope,
    Transformer,
    Unsupported,
    rotate,
)
from nanobatch.models.experts import MixtureOfExperts
from nanobatch.models.variants import CachedTransformer, VariantConfig, every, with_offset

CHUNK = 64  # tokens whose corrections are worked out together

State = tuple[Tensor, Tensor]  # the convolution's latest inputs (taps - 1, W), and S (VH, DK, DV)


@dataclass(frozen=True)
class QwenConfig(VariantConfig):
    delta_layers: tuple[int, ...] = ()
    n_key_heads: int = 0
    key_dim: int = 0
    n_value_heads: int = 0
    value_dim: int = 0
    taps: int = 4  # of the convolution over q, k and v
    shared_width: int = 0  # of the expert that every token visits

    def make_network(self) -> Transformer:
        return Qwen(self)

    def make_block(self, layer: int) -> nn.Module:
        block = Block(self, layer)
        block.attention = (DeltaNet if layer in self.delta_layers else GatedAttention)(self, layer)
        if self.n_experts:
            block.mlp = WithSharedExpert(self)
        return block


class Qwen(CachedTransformer):
    @property
    def state_bytes(self) -> int:
        """Of one row."""
        nets = [block.attention for block in self.blocks if isinstance(block.attention, DeltaNet)]
        return 4 * sum(torch.Size(shape).numel() for net in nets for shape in net.state_shapes)


class GatedAttention(nn.Module):
    def __init__(self, config: QwenConfig, layer: int) -> None:
        super().__init__()
        C, H, KV, D = config.width, config.n_heads, config.n_kv_heads, config.head_dim
        self.layer, self.n_kv_heads, self.head_dim = layer, KV, D
        self.q = nn.Linear(C, H * 2 * D, config.qkv_bias)  # each head's query, and then its gate
        self.k = nn.Linear(C, KV * D, config.qkv_bias)
        self.v = nn.Linear(C, KV * D, config.qkv_bias)
        self.out = nn.Linear(H * D, C, config.out_bias)
        self.q_norm, self.k_norm = config.make_norm(D), config.make_norm(D)
        self.sigmoid = torch.sigmoid

    def forward(self, x: Tensor, rope: Rope, attend: Attend) -> Tensor:
        q, gate = self.q(x).unflatten(-1, (-1, 2, self.head_dim)).unbind(-2)  # each (..., H, D)
        k, v = (linear(x).unflatten(-1, (-1, self.head_dim)) for linear in (self.k, self.v))  # each (..., KV, D)
        mixed = attend(self.layer, rotate(self.q_norm(q), *rope), rotate(self.k_norm(k), *rope), v, None)
        y: Tensor = self.out((mixed * self.sigmoid(gate)).flatten(-2))
        return y


class DeltaNet(nn.Module):
    def __init__(self, config: QwenConfig, layer: int) -> None:
        super().__init__()
        C, KH, DK, VH, DV = config.width, config.n_key_heads, config.key_dim, config.n_value_heads, config.value_dim
        W = 2 * KH * DK + VH * DV
        self.layer, self.n_key_heads = layer, KH
        self.state_shapes = (config.taps - 1, W), (VH, DK, DV)
        self.to_qkv = nn.Linear(C, W, bias=False)
        self.to_gate = nn.Linear(C, VH * DV, bias=False)
        self.to_beta = nn.Linear(C, VH, bias=False)
        self.to_decay = nn.Linear(C, VH, bias=False)
        self.conv = nn.Conv1d(W, W, config.taps, groups=W, bias=False)
        self.A_log = nn.Parameter(torch.zeros(VH))  # how fast each head forgets
        self.dt_bias = nn.Parameter(torch.zeros(VH))
        self.norm_of_y = nn.RMSNorm(DV, config.norm_eps)
        self.from_y = nn.Linear(VH * DV, C, bias=False)
        self.activation = F.silu

    def forward(self, x: Tensor, rope: Rope | None, attend: Attend) -> Tensor:
        mixed = self.mix(self.to_qkv(x), self.to_beta(x), self.to_decay(x), attend)  # (..., VH, DV)
        y: Tensor = self.from_y(self.norm_of_y(mixed).flatten(-2) * self.activation(self.to_gate(x)))
        return y

    def mix(self, qkv: Tensor, beta: Tensor, decay: Tensor, attend: Attend) -> Tensor:
        """The part that mixes tokens. kernels/delta.c is the same in C."""
        return recur(attend, self.layer, self.scan, torch.cat([qkv, beta, decay], dim=-1), self.state_shapes)

    def scan(self, x: Tensor, recent: Tensor, S: Tensor) -> tuple[Tensor, ...]:
        """Rows of equal length (B, T, W + 2 VH) and their states -> y (B, T, VH, DV), and the states after them."""
        (_, W), (VH, DK, DV), KH = *self.state_shapes, self.n_key_heads
        qkv, beta, decay = x.split([W, VH, VH], dim=-1)
        recent = torch.cat([recent, qkv], dim=1)  # (B, taps - 1 + T, W)
        qkv = F.silu((recent.unfold(1, self.conv.weight.shape[-1], 1) * self.conv.weight[:, 0]).sum(-1))
        qk, v = qkv[..., : 2 * KH * DK].unflatten(-1, (2 * KH, DK)), qkv[..., 2 * KH * DK :].unflatten(-1, (VH, DV))
        qk = qk * (qk.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        q, k = qk.repeat_interleave(VH // KH, dim=2).chunk(2, dim=2)  # each (B, T, VH, DK)
        log_decay = -self.A_log.to(x.dtype).exp() * F.softplus(decay + self.dt_bias)  # (B, T, VH)
        inputs = q / DK**0.5, k, v, beta.sigmoid()[..., None], log_decay[..., None]
        ys = []
        for chunk in zip(*(tensor.transpose(1, 2).split(CHUNK, dim=2) for tensor in inputs), strict=True):
            y, S = delta_rule(S, *chunk)
            ys.append(y)
        return torch.cat(ys, dim=2).transpose(1, 2), recent[:, x.shape[1] :], S


def delta_rule(S: Tensor, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor) -> tuple[Tensor, Tensor]:
    """T tokens (B, VH, T, ...) at once. Each correction u depends on those before it: a triangular system."""
    total = log_decay.cumsum(-2)  # (B, VH, T, 1), since the chunk began
    left = (total - total.mT).tril().exp().tril()  # (B, VH, T, T): what is left at token i of what token j wrote
    unexplained = beta * (v - total.exp() * (k @ S))
    u = torch.linalg.solve_triangular(beta * (k @ k.mT) * left, unexplained, upper=False, unitriangular=True)
    y = total.exp() * (q @ S) + (q @ k.mT * left) @ u
    return y, total[..., -1:, :].exp() * S + (k * left[..., -1, :, None]).mT @ u


def recur(attend: Any, layer: int, scan: Callable[..., tuple[Tensor, ...]], x: Tensor, shapes: Any) -> Tensor:
    """Run each row's new tokens through `scan` from its state in the cache. Rows with as many tokens go together."""
    if isinstance(attend, KVCache):  # x is a padded batch
        real = (attend.new >= 0).to(x.device)  # (B, T)
        tokens, counts = x[real], real.sum(1).tolist()
        states = [attend.states.setdefault(row, {}) for row in range(len(x))]
    else:  # the engine's flat run
        tokens, counts, states = x, [len(c.ids) for c in attend.chunks], [c.state for c in attend.chunks]
    rows = list(tokens.to(torch.promote_types(x.dtype, torch.float32)).split(counts))
    empty = [rows[0].new_zeros(shape) for shape in shapes]
    alike = defaultdict(list)
    for row, count in enumerate(counts):
        alike[count].append(row)
    alike.pop(0, None)
    for group in alike.values():
        before = zip(*(states[row].get(layer, empty) for row in group), strict=True)
        with torch.autocast(x.device.type, enabled=False):
            ys, *after = scan(torch.stack([rows[row] for row in group]), *map(torch.stack, before))
        for i, row in enumerate(group):  # copies, or one row's state would keep its whole group's in memory
            rows[row], states[row][layer] = ys[i], tuple(part[i].clone() for part in after)
    y = torch.cat([row for row in rows if len(row)]).to(x.dtype)
    return y.new_zeros(*real.shape, *y.shape[1:]).index_put((real,), y) if isinstance(attend, KVCache) else y


class WithSharedExpert(MixtureOfExperts):
    def __init__(self, config: QwenConfig) -> None:
        super().__init__(config.width, config.make_experts())
        self.shared_expert = MLP(replace(config, mlp_width=config.shared_width))
        self.shared_gate = nn.Linear(config.width, 1, bias=False)
        self.sigmoid = torch.sigmoid

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = super().forward(x) + self.sigmoid(self.shared_gate(x)) * self.shared_expert(x)
        return y


# --------------------------------------------------------------------------------------------------- the checkpoint


def settle(settings: Json, raw: Json) -> None:
    layers, full = range(settings["n_layers"]), every(settings.pop("full_every", 4), settings)
    kinds = settings.pop("layer_types", ["full_attention" if i in full else "linear_attention" for i in layers])
    if len(kinds) != len(layers) or any(kind not in ("full_attention", "linear_attention") for kind in kinds):
        raise ValueError("layer_types must say full_attention or linear_attention for each layer")
    if settings["n_value_heads"] % settings["n_key_heads"]:
        raise ValueError("{n_value_heads} value heads cannot share {n_key_heads} key heads".format(**settings))
    if settings.get("activation") not in ("silu", "swish"):
        raise Unsupported("a DeltaNet with another hidden_act than silu is not supported")
    settings["delta_layers"] = tuple(i for i in layers if kinds[i] == "linear_attention")


NAMES = LLAMA_NAMES | {
    **{name: f"self_attn.{name}_proj" for name in "qkv"},
    "attention": "linear_attn",  # for A_log and dt_bias
    "to_qkv": "linear_attn.in_proj_qkv",
    "to_gate": "linear_attn.in_proj_z",
    "to_beta": "linear_attn.in_proj_b",
    "to_decay": "linear_attn.in_proj_a",
    "conv": "linear_attn.conv1d",
    "norm_of_y": "linear_attn.norm",
    "from_y": "linear_attn.out_proj",
    "router": "mlp.gate",
    "shared_gate": "mlp.shared_expert_gate",
}
DENSE = LLAMA | {
    "context_length": Key("max_position_embeddings", int, 32768),
    "n_kv_heads": Key("num_key_value_heads", int, 4),
    "head_dim": Key("head_dim", int, 256),
    "rope_fraction": Key("partial_rotary_factor", float, 0.25),
    "offset_norms": True,
    "layer_types": Key("layer_types", list, None),
    "full_every": Key("full_attention_interval", int, 4),
    "n_key_heads": Key("linear_num_key_heads", int, 16),
    "key_dim": Key("linear_key_head_dim", int, 128),
    "n_value_heads": Key("linear_num_value_heads", int, 32),
    "value_dim": Key("linear_value_head_dim", int, 128),
    "taps": Key("linear_conv_kernel_dim", int, 4),
}
WITH_EXPERTS = DENSE | {
    "n_kv_heads": Key("num_key_value_heads", int, 2),
    "mlp_width": 1,
    "n_experts": Key("num_experts", int, 256),
    "expert_width": Key("moe_intermediate_size", int, 512),
    "shared_width": Key("shared_expert_intermediate_size", int, 512),
    "experts_per_token": Key("num_experts_per_tok", int, 8),
    "normalize_experts": True,
}
QWEN3_5 = Family(NAMES, DENSE, config=QwenConfig, settle=settle, adapt=with_offset)
QWEN3_5_MOE = replace(QWEN3_5, settings=WITH_EXPERTS)
