"""From model.py's modules to the structs of kernels.c, wherever the C is known to do what the Python does.

A compiled block is a second copy of the logic. So a block is left to PyTorch if it has a hook, a part of another class
or an edited forward, or if the two disagree on a probe.
"""

import copy
from collections.abc import Hashable
from contextlib import suppress
from functools import partial
from typing import Any, cast
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import nn

from nanobatch.engine.changes import is_hooked, source_checksum
from nanobatch.engine.paged import Chunk, step_for
from nanobatch.kernels import bindings as kernels
from nanobatch.kernels import blocks as in_c
from nanobatch.kernels.bindings import PAGE
from nanobatch.kernels.packed import PackedLinear, pack_floats, packed_linear
from nanobatch.kernels.quantize import QuantizedLinear
from nanobatch.model import (
    MLP,
    Attention,
    Block,
    Config,
    MixtureOfExperts,
    Rope,
    Transformer,
    WideRMSNorm,
    attend_causal,
    gelu_tanh,
    rope_tables,
)
from nanobatch.warn import warn

# The source that kernels.c and runner.py were written from. If you edit both sides alike, put the new numbers here.
MIRRORED = {"block": 1040706506, "model": 626567369}
KERNEL_ACTIVATIONS = {F.relu: kernels.RELU, F.silu: kernels.SILU, F.gelu: kernels.GELU, gelu_tanh: kernels.GELU_TANH}
NORMS = nn.RMSNorm, WideRMSNorm, nn.LayerNorm
# From call to call, while a module lives: its fingerprint, and what was made of it then.
MADE: WeakKeyDictionary[nn.Module, tuple[Hashable, Any]] = WeakKeyDictionary()


class NotCompilable(Exception):
    """This module stays in Python."""


def checksums() -> dict[str, int]:
    in_block = (
        Block.forward,
        Attention.forward,
        MLP.forward,
        WideRMSNorm.forward,
        gelu_tanh,
        Attention.forward.__globals__.get("rotate"),
    )
    return {"block": source_checksum(*in_block), "model": source_checksum(Transformer.forward)}


def warn_of_edit(part: str) -> None:
    warn(
        f"model.py's {part} has been edited, so it runs in PyTorch, which is slower. "
        f'Once the engine has the same edit, set MIRRORED["{part}"] to {checksums()[part]} in engine/compiled.py'
    )


def made_of(module: nn.Module, fingerprint: Hashable, make: Any) -> Any:
    """make(), or None if that is NotCompilable; cached for as long as the fingerprint stays the same."""
    if any(map(is_hooked, module.modules())):
        return None
    stamp, made = MADE.get(module, (None, None))  # read once, as another thread's engine may be here too
    if stamp != fingerprint:
        made = None
        MADE.pop(module, None)  # first, to make room
        with suppress(NotCompilable):
            made = make()
        MADE[module] = fingerprint, made
    return made


def require(condition: object) -> None:
    if not condition:
        raise NotCompilable


def is_plain(weight: object, *shape: int) -> bool:
    """A tensor of a subclass, such as another library's quantised one, brings code of its own."""
    return type(weight) in (nn.Parameter, torch.Tensor) and cast(torch.Tensor, weight).shape == shape


def compile_linear(linear: nn.Module, inputs: int, outputs: int) -> kernels.Linear:
    if type(linear) is PackedLinear or type(linear) is QuantizedLinear:
        require((linear.in_features, linear.out_features) == (inputs, outputs))
        return linear.packed()
    require(type(linear) is nn.Linear and is_plain(linear.weight, outputs, inputs) and inputs and outputs)
    return packed_linear(cast(nn.Linear, linear))


def linear_in_c(packed: kernels.Linear, input: torch.Tensor) -> torch.Tensor:
    """Replaces nn.Linear.forward: (..., inputs) -> (..., outputs)."""
    y = kernels.run_linear(packed, input.reshape(-1, input.shape[-1]))
    return y.view(*input.shape[:-1], packed.outputs).to(input.dtype)


def compile_norm(norm: Any, size: int) -> kernels.Norm:
    if norm is not None:
        require(type(norm) in NORMS)
        require(is_plain(norm.weight, size) and norm.eps is not None)
    return kernels.packed_norm(norm, size)


def compile_block(block: Any, config: Config, dtype: torch.dtype) -> in_c.Block:
    require(type(block) is Block and type(block.attention) is Attention and type(block.mlp) is MLP)
    attention, mlp = block.attention, block.mlp
    C, H, KV, D = config.width, config.n_heads, config.n_kv_heads, config.head_dim
    require((attention.n_heads, attention.n_kv_heads, attention.head_dim) == (H, KV, D))
    require(0 <= attention.layer < config.n_layers and (attention.window is None or 0 < attention.window < 2**31))
    require(mlp.activation in KERNEL_ACTIVATIONS and (block.mlp_norm is not None or block.parallel))
    hidden = getattr(mlp.down, "in_features", 0)
    attention_norm = compile_norm(block.attention_norm, C)
    compiled = in_c.Block(
        attention_norm=attention_norm,
        qkv=compile_linear(attention.qkv, C, (H + 2 * KV) * D),
        q_norm=compile_norm(attention.q_norm, D),
        k_norm=compile_norm(attention.k_norm, D),
        out=compile_linear(attention.out, H * D, C),
        post_attention_norm=compile_norm(block.post_attention_norm, C),
        mlp_norm=attention_norm if block.mlp_norm is None else compile_norm(block.mlp_norm, C),
        up=compile_linear(mlp.up, C, hidden * (2 if mlp.gated else 1)),
        down=compile_linear(mlp.down, hidden, C),
        post_mlp_norm=compile_norm(block.post_mlp_norm, C),
        layer=attention.layer,
        window=attention.window or 0,
        activation=KERNEL_ACTIVATIONS[mlp.activation],
        gated=bool(mlp.gated),
        parallel=bool(block.parallel),
        q_scale=attention.q_scale,
    )
    if not agrees(compiled, block, config, dtype):
        warn("a compiled block does not give what its Python gives, so it runs in PyTorch, which is slower")
        raise NotCompilable
    return compiled


def with_packed_linears(module: nn.Module) -> nn.Module:
    """A copy of a block with experts, as a frozen model has it: it runs in Python, and its matrices in C."""
    if type(module) is nn.Linear:
        require(is_plain(module.weight, module.out_features, module.in_features) and module.weight.numel())
        return PackedLinear(module, pack_floats([module.weight.detach()]))
    require(type(module) in (Block, Attention, MLP, MixtureOfExperts, nn.ModuleList, *NORMS))
    twin = copy.copy(module)
    twin._modules = {
        name: part if part is None or name == "router" else with_packed_linears(part)
        for name, part in module._modules.items()
    }
    return twin


def with_rope(block: in_c.Block, rope: Rope | None, n_positions: int, head_dim: int) -> in_c.Block:
    """The block, with RoPE tables that have a row for each position from 0."""
    if rope is None:
        return block
    cos, sin = (table.flatten(1).float().contiguous() for table in rope)
    if cos.shape != sin.shape or len(cos) != n_positions or cos.shape[1] > head_dim or cos.shape[1] % 2:
        raise ValueError(f"RoPE tables of shape {tuple(rope[0].shape)} do not fit heads of {head_dim} channels")
    return in_c.Block(**block.values | {"n_turned": cos.shape[1], "cos": cos, "sin": sin})


def agrees(compiled: in_c.Block, block: Block, config: Config, dtype: torch.dtype) -> bool:
    """The probe: four made-up tokens through both."""
    positions = torch.arange(4, device="cpu")
    x = torch.arange(4 * config.width, device="cpu").view(4, -1).square().remainder(101).sub(50).div(32).to(dtype)
    rope = rope_tables((1.0,) * (config.head_dim // 2), positions, dtype) if config.head_dim > 1 else None
    with torch.autocast("cpu", enabled=False):
        expected = block(x, rope, partial(attend_causal, positions)).float().nan_to_num()
    page = torch.empty(1, 2 * config.n_kv_heads * PAGE * config.head_dim, dtype=torch.float32, device="cpu")
    step = step_for([Chunk([0] * 4, 0, [0], 4)], [page] * config.n_layers, config.n_heads, config.head_dim)
    found = in_c.Stretch([with_rope(compiled, rope, 4, config.head_dim)]).run(x, step, False).nan_to_num()
    is_exact = dtype == torch.float32 and compiled.qkv.kind < kernels.INT8
    return bool((found - expected).norm() <= (0.002 if is_exact else 0.2) * expected.norm())
