"""Small departures from model.py's network, as more switches in its Config."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanobatch.kvcache import KVCache
from nanobatch.model import Attend, Block, Config, Json, Rope, Transformer, refuse_mask
from nanobatch.models.experts import Experts, MixtureOfExperts


@dataclass(frozen=True)
class VariantConfig(Config):
    parallel_norms: int = 2  # 1 if, side by side, the two share a norm
    post_norms: bool = False  # normalise what attention and the MLP write, as well as what they read
    offset_norms: bool = False  # the checkpoint holds each norm's weight less 1
    scale_dim: float | None = None  # divide attention scores by the root of this, in place of D's
    local_rope_frequencies: tuple[float, ...] = ()  # of the windowed layers, if they have their own
    no_rope_layers: tuple[int, ...] = ()  # NoPE: these layers learn of order from the causal mask alone (SmolLM3)
    expert_layers: tuple[int, ...] = ()  # in these layers the MLP is a mixture...
    n_experts: int = 0  # ...of this many MLPs...
    expert_width: int = 0
    experts_per_token: int = 0  # ...of which each token visits this many
    normalize_experts: bool = False  # the shares of those that it visits add up to 1

    def __post_init__(self) -> None:
        if self.experts_per_token > self.n_experts:
            raise ValueError(f"a token cannot visit {self.experts_per_token} of {self.n_experts} experts")

    def make_block(self, layer: int) -> nn.Module:
        shares_norm = self.parallel and self.parallel_norms == 1
        block = (PostNormBlock if self.post_norms else SharedNormBlock if shares_norm else Block)(self, layer)
        if self.scale_dim:
            vars(block.attention)["q_scale"] = math.sqrt(self.head_dim / self.scale_dim)
        if layer in self.expert_layers:
            block.mlp = MixtureOfExperts(self.width, self.make_experts())
        return block

    def make_experts(self) -> Experts:
        expert = replace(self, mlp_width=self.expert_width)
        return Experts(expert, self.n_experts, self.experts_per_token, self.normalize_experts)

    def make_norm(self, width: int) -> nn.Module:
        return WideRMSNorm(width, self.norm_eps) if self.offset_norms else super().make_norm(width)

    def rope_of(self, layer: int) -> tuple[tuple[float, ...], float]:
        if layer in self.no_rope_layers:
            return (), 1.0
        if layer in self.windowed_layers and self.local_rope_frequencies:
            return self.local_rope_frequencies, 1.0
        return super().rope_of(layer)


def every(n: int, settings: Json) -> list[int]:
    """Every n-th layer, counted from 1."""
    return [*range(n - 1, settings["n_layers"], n)]


class WideRMSNorm(nn.RMSNorm):
    """Its weight stays in float32. Gemma 3's is 1 + w, in which half precision would round a small w away."""

    def forward(self, x: Tensor) -> Tensor:
        wide = torch.promote_types(x.dtype, torch.float32)
        weight = None if self.weight is None else self.weight.to(wide)
        return F.rms_norm(x.to(wide), self.normalized_shape, weight, self.eps).to(x.dtype)


def with_offset(parameter: str, tensor: Tensor) -> Tensor:
    """For `offset_norms`."""
    is_norm = parameter.endswith("norm.weight")
    return 1 + tensor.to(torch.promote_types(tensor.dtype, torch.float32)) if is_norm else tensor


class SharedNormBlock(Block):
    """Attention and the MLP side by side, behind one norm (Falcon)."""

    def __init__(self, config: Config, layer: int) -> None:
        super().__init__(config, layer)
        del self.mlp_norm

    def forward(self, x: Tensor, rope: Rope | None, attend: Attend) -> Tensor:
        normed = self.attention_norm(x)
        y: Tensor = x + self.attention(normed, rope, attend) + self.mlp(normed)
        return y


class PostNormBlock(Block):
    """What attention and the MLP write is normalised, as well as what they read (Gemma)."""

    def __init__(self, config: Config, layer: int) -> None:
        super().__init__(config, layer)
        self.post_attention_norm = config.make_norm(config.width)
        self.post_mlp_norm = config.make_norm(config.width)

    def forward(self, x: Tensor, rope: Rope | None, attend: Attend) -> Tensor:
        attended = x + self.post_attention_norm(self.attention(self.attention_norm(x), rope, attend))
        y: Tensor = attended + self.post_mlp_norm(self.mlp(self.mlp_norm(x if self.parallel else attended)))
        return y


class CachedTransformer(Transformer):
    """A network whose layers need more of a cache than attention does: states, or another layer's keys."""

    def kv_shapes(self) -> list[tuple[int, int]]:
        """For each layer, the KV heads that it stores, if any, and their channels."""
        attentions = [block.attention for block in self.blocks]
        return [(getattr(one, "n_kv_heads", 0), getattr(one, "head_dim", 0)) for one in attentions]

    def for_blocks(self, ids: Tensor, positions: Tensor, attend: Attend, dtype: torch.dtype | None = None) -> Attend:
        """The `attend` that its blocks get. dtype: to compute in, if not the model's."""
        return attend

    def forward(
        self,
        ids: Tensor,
        positions: Tensor | None = None,
        attend: Attend | None = None,
        keep: Tensor | slice | None = None,
        after_block: Callable[[int, Tensor], Tensor] | None = None,
    ) -> Tensor:
        if positions is None:
            positions = torch.arange(ids.shape[-1], device=ids.device)
        elif attend is None:
            refuse_mask(positions)
        if attend is not None:
            return super().forward(ids, positions, self.for_blocks(ids, positions, attend), keep, after_block)
        # Without a cache, as in training, the run is the first step of one.
        rows = torch.atleast_2d(ids)  # (B, T)
        positions = positions.expand_as(rows)
        logits = CachedTransformer.forward(self, rows, positions, KVCache().step(positions), keep, after_block)
        return logits if ids.dim() == 2 else logits[0]
