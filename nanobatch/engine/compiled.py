"""From model.py's modules to the structs of kernels.c, wherever the C is known to do what the Python does.

A compiled block is a second copy of the logic. So a block is left to PyTorch if it has a hook, a part of another class
or an edited forward, or if the two disagree on a probe. A network that kernels.c does not copy, such as Gemma 4's,
runs its own Python, with C for each part that would round in another way on another CPU or in another batch.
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

from nanobatch.engine.changes import is_hooked
from nanobatch.engine.paged import Chunk, step_for
from nanobatch.kernels import bindings as kernels
from nanobatch.kernels import blocks as in_c
from nanobatch.kernels.bindings import PAGE
from nanobatch.kernels.packed import PackedLinear, packed_linear
from nanobatch.kernels.quantize import QuantizedLinear
from nanobatch.model import MLP, Attention, Block, Config, Rope, attend_causal, gelu_tanh, rope_tables
from nanobatch.models.experts import Experts, MixtureOfExperts
from nanobatch.models.qwen3_5 import DeltaNet
from nanobatch.models.variants import PostNormBlock, SharedNormBlock, WideRMSNorm
from nanobatch.warn import warn

KERNEL_ACTIVATIONS = {F.relu: kernels.RELU, F.silu: kernels.SILU, F.gelu: kernels.GELU, gelu_tanh: kernels.GELU_TANH}
OTHER_FUNCTIONS = {torch.sigmoid: in_c.SIGMOID, torch.tanh: in_c.TANH}
NORMS = nn.RMSNorm, WideRMSNorm, nn.LayerNorm
# From call to call, while a module lives: its fingerprint, and what was made of it then.
MADE: WeakKeyDictionary[nn.Module, tuple[Hashable, Any]] = WeakKeyDictionary()


class NotCompilable(Exception):
    """This module stays in Python."""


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
    if input.dim() == 2:
        return kernels.run_linear(packed, input).to(input.dtype)
    y = kernels.run_linear(packed, input.reshape(-1, input.shape[-1]))
    return y.view(*input.shape[:-1], packed.outputs).to(input.dtype)


def compile_norm(norm: Any, size: int) -> kernels.Norm:
    if norm is not None:
        require(type(norm) in NORMS)
        require((norm.weight is None or is_plain(norm.weight, size)) and norm.eps is not None)
    packed = kernels.packed_norm(norm, size)
    if norm is not None and norm.weight is None:
        packed.values["weight"].fill_(1)
    return packed


def compile_mlp(mlp: Any, C: int) -> tuple[kernels.Linear, kernels.Linear, dict[str, int]]:
    """Its two layers, and what comes between them."""
    require(type(mlp) is MLP and mlp.activation in KERNEL_ACTIVATIONS)
    hidden = getattr(mlp.down, "in_features", 0)
    up, down = compile_linear(mlp.up, C, hidden * (2 if mlp.gated else 1)), compile_linear(mlp.down, hidden, C)
    return up, down, {"activation": KERNEL_ACTIVATIONS[mlp.activation], "gated": bool(mlp.gated)}


def compile_experts(experts: Any, C: int) -> in_c.Experts:
    require(type(experts) is Experts and 0 < experts.k <= len(experts))
    ups, downs, between = zip(*(compile_mlp(expert, C) for expert in experts), strict=True)
    require(all(up.outputs == ups[0].outputs for up in ups) and all(one == between[0] for one in between))
    array = kernels.Linear * len(experts)
    compiled = in_c.Experts(
        count=len(experts),
        k=experts.k,
        normalize=bool(experts.normalize),
        up=array(*ups),
        down=array(*downs),
        **between[0],
    )
    compiled.layers = ups, downs  # the arrays are copies, which keep no tensor alive
    return compiled


def compile_block(block: Any, config: Config, dtype: torch.dtype) -> in_c.Block:
    require(type(block) in (Block, PostNormBlock, SharedNormBlock) and type(block.attention) is Attention)
    attention, mlp = block.attention, block.mlp
    C, H, KV, D = config.width, config.n_heads, config.n_kv_heads, config.head_dim
    require((attention.n_heads, attention.n_kv_heads, attention.head_dim) == (H, KV, D))
    require(0 <= attention.layer < config.n_layers and (attention.window is None or 0 < attention.window < 2**31))
    if type(mlp) is MixtureOfExperts and type(block) is Block and not block.parallel:
        experts = compile_experts(mlp.experts, C)
        rest: dict[str, Any] = {"experts": experts, "up": compile_linear(mlp.router, C, experts.count)}
    else:
        up, down, between = compile_mlp(mlp, C)
        rest = {"up": up, "down": down, **between}
    for name in ("post_attention_norm", "post_mlp_norm") if type(block) is PostNormBlock else ():
        rest[name] = compile_norm(getattr(block, name), C)
    shares_norm = type(block) is SharedNormBlock
    attention_norm = compile_norm(block.attention_norm, C)
    compiled = in_c.Block(
        attention_norm=attention_norm,
        qkv=compile_linear(attention.qkv, C, (H + 2 * KV) * D),
        q_norm=compile_norm(attention.q_norm, D),
        k_norm=compile_norm(attention.k_norm, D),
        out=compile_linear(attention.out, H * D, C),
        mlp_norm=attention_norm if shares_norm else compile_norm(block.mlp_norm, C),
        layer=attention.layer,
        window=attention.window or 0,
        parallel=shares_norm or bool(block.parallel),
        q_scale=attention.q_scale,
        **rest,
    )
    if not agrees(compiled, block, config, dtype):
        warn("a compiled block does not give what its Python gives, so it runs in PyTorch, which is slower")
        raise NotCompilable
    return compiled


def compile_delta(net: DeltaNet) -> in_c.Delta:
    ((kept, W), (VH, DK, DV)), KH = net.state_shapes, net.n_key_heads
    require(is_plain(net.conv.weight, W, 1, kept + 1) and is_plain(net.A_log, VH) and is_plain(net.dt_bias, VH))
    require(W == 2 * KH * DK + VH * DV and VH % KH == 0 and DK <= 1024)  # a strip of the state is on the stack
    conv = net.conv.weight.detach()[:, 0].T.float().contiguous()
    vectors = {name: kernels.floats(getattr(net, name), VH) for name in ("A_log", "dt_bias")}
    return in_c.Delta(KH=KH, DK=DK, VH=VH, DV=DV, taps=kept + 1, conv=conv, **vectors)


def with_parts_in_c(module: Any, width: int) -> nn.Module:
    """A copy that shares the module's weights and runs its Python. Its sums and its exponentials run in C."""
    home = type(module).__module__
    if home != Block.__module__ and not home.startswith(("nanobatch.", "torch.nn.")):
        return cast(nn.Module, module)  # a user's own, which may keep things in itself
    twin = copy.copy(module)
    own = vars(twin)
    with suppress(NotCompilable):  # then this part stays as it is
        if type(module) in (nn.Linear, PackedLinear, QuantizedLinear):
            own["forward"] = partial(linear_in_c, compile_linear(module, module.in_features, module.out_features))
        elif type(module) in NORMS:
            own["forward"] = partial(in_c.run_rows, compile_norm(module, module.normalized_shape[-1]), 0)
        elif type(module) is MLP:
            up, down, between = compile_mlp(module, width)
            own["forward"] = partial(in_c.run_mlp, in_c.Block(up=up, down=down, **between))
            return cast(nn.Module, twin)
        elif type(module) is Experts:
            own["forward"] = partial(in_c.run_experts, compile_experts(module, width))
            return cast(nn.Module, twin)
        elif type(module) is DeltaNet and "mix" not in own and "scan" not in own:
            own["mix"] = partial(in_c.run_delta, compile_delta(module), module.layer)
    for name in ("activation", "sigmoid", "tanh"):
        if kind := (KERNEL_ACTIVATIONS | OTHER_FUNCTIONS).get(own.get(name)):
            own[name] = partial(in_c.run_rows, kernels.Norm(), kind)
    twin._modules = {name: with_parts_in_c(part, width) for name, part in module._modules.items()}
    return cast(nn.Module, twin)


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
