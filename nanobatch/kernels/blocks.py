"""The Python side of kernels.h: its structs, and the calls that run blocks."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nanobatch.kernels.bindings import (
    FLOAT,
    FLOAT16,
    FLOAT32,
    GELU_TANH,
    INT,
    INT16,
    LONG,
    PAGE,
    POINTER,
    Linear,
    Norm,
    Struct,
    Work,
    call,
    fields,
    kept,
    n_threads,
    work_for,
)
from nanobatch.kernels.memory import uninitialised

CACHE_KINDS = {torch.float32: FLOAT32, torch.float16: FLOAT16, torch.int16: INT16}
SIGMOID, TANH = GELU_TANH + 1, GELU_TANH + 2


class Experts(Struct):
    _fields_ = fields((INT, "count k normalize activation gated"), (ctypes.POINTER(Linear), "up down"))


class Routing(Struct):
    _fields_ = fields((ctypes.POINTER(Work), "works"), (POINTER, "chosen places starts busy shares rows hidden"))


class Delta(Struct):
    _fields_ = fields((INT, "KH DK VH DV taps"), (POINTER, "conv A_log dt_bias"))


class Scan(Struct):
    _fields_ = fields((LONG, "first count"), (POINTER, "recent S new_recent new_S"))


class Block(Struct):
    _fields_ = fields(
        (Norm, "attention_norm q_norm k_norm post_attention_norm mlp_norm post_mlp_norm"),
        (Linear, "qkv out up down"),
        (Experts, "experts"),
        (INT, "layer window activation gated parallel"),
        (FLOAT, "q_scale"),
        (INT, "n_turned"),
        (POINTER, "cos sin"),
    )


class Step(Struct):
    _fields_ = fields(
        (INT, "N H KV D kind n_pages n_tables n_kept longest"), (POINTER, "layers tables positions table_at keep")
    )


def head_width(dtype: torch.dtype, D: int) -> int:
    """The numbers that a token has in a page of this dtype, for one KV head. int16 adds the key's step, a float32."""
    assert dtype != torch.int16 or D % 8 == 0
    return 2 * D + 2 * (dtype == torch.int16)


class Stretch:
    """Blocks that follow each other, and so run in one call."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.blocks, self.array = blocks, (Block * len(blocks))(*blocks)
        self.width = blocks[0].qkv.inputs
        self.widest = max(max(block.qkv.inputs, block.qkv.outputs, block.up.outputs) for block in blocks)
        self.experts = [block.experts for block in blocks if block.experts.count]

    def run(self, x: Tensor, step: Step, end_the_model: bool) -> Tensor:
        """The residual stream x (N, C) after them. If they end the model, only the tokens that get logits."""
        if x.shape != (step.N, self.width):
            raise ValueError(f"a block takes {(step.N, self.width)} numbers, not {tuple(x.shape)}")
        x = x.to(torch.float32, memory_format=torch.contiguous_format, copy=True)  # a hook may have kept the original
        work = work_for(step.N, self.widest)
        routing = routing_for(step.N, self.experts) if self.experts else Routing()
        call("run_blocks", self.array, len(self.blocks), end_the_model, step, x, work, routing)
        return x[: step.n_kept] if end_the_model else x


def routing_for(N: int, mixtures: Sequence[Experts]) -> Routing:
    """Buffers that do for each of these. Like work_for's, they are kept from call to call."""
    count, visits = max(e.count for e in mixtures), N * max(e.k for e in mixtures)
    widest = max(max(e.up[0].inputs, e.up[0].outputs) for e in mixtures)
    sizes = dict.fromkeys(["chosen", "places", "shares"], visits) | dict.fromkeys(["starts", "busy"], count + 1)
    buffers = vars(kept).setdefault("routing", {})
    for name, size in (sizes | dict.fromkeys(["rows", "hidden"], visits * widest)).items():
        if name not in buffers or len(buffers[name]) < size:
            buffers[name] = uninitialised((2 * size,), torch.float32)
    works = [work_for(N, widest, slot) for slot in range(1, n_threads() + 1)]
    return Routing(works=(Work * len(works))(*works), **buffers)


# ----------------------------------------------------------------------------- the parts of a block that runs in Python


def as_floats(x: Tensor) -> Tensor:
    return x.float().contiguous()


def run_attention(step: Step, layer: int, q: Tensor, k: Tensor | None, v: Tensor | None, window: int | None) -> Tensor:
    """An `attend`, as model.py means it. Without k and v, it reads what that layer has written."""
    (N, H, D), width = q.shape, step.pages[layer].shape[1] if 0 <= layer < len(step.pages) else 0
    KV, rest = divmod(width, PAGE * head_width(step.pages[0].dtype, D))
    new = [q.new_empty(N, KV, D)] * 2 if k is None or v is None else [k, v]
    if rest or not KV or H % KV or N != step.N or any(x.shape != (N, KV, D) for x in new) or (window or 0) < 0:
        raise ValueError(f"attention in layer {layer} does not fit the config, by which the KV cache was laid out")
    own = Step.from_buffer_copy(step)
    own.H, own.KV, own.D = H, KV, D
    qkv, mixed = as_floats(torch.cat([q, *new], dim=1)), uninitialised((N, H, D), torch.float32)
    call("run_attention", layer, min(window or 0, step.longest), k is not None, own, qkv, mixed, n_threads())
    return mixed.to(q.dtype)


def run_rows(norm: Norm, kind: int, x: Tensor) -> Tensor:
    """A norm over the last axis, or else an activation of this kind."""
    if norm.kind and x.shape[-1] != len(norm.values["weight"]):
        raise ValueError(f"a norm takes {len(norm.values['weight'])} channels, not {x.shape[-1]}")
    y = torch.empty(x.shape, dtype=torch.float32, device="cpu")
    call("run_rows", norm, kind, math.prod(x.shape[:-1]), x.shape[-1], as_floats(x), y, n_threads())
    return y.to(x.dtype)


def run_mlp(block: Block, x: Tensor) -> Tensor:
    """MLP.forward, for x (N, C)."""
    N, C = x.shape
    if block.up.inputs != C:
        raise ValueError(f"an MLP takes {block.up.inputs} inputs, not {C}")
    y = torch.empty(N, C, dtype=torch.float32, device="cpu")
    call("run_mlp", block, N, as_floats(x), y, work_for(N, max(C, block.up.outputs)))
    return y.to(x.dtype)


def run_experts(experts: Experts, x: Tensor, scores: Tensor, scales: Tensor | None = None) -> Tensor:
    """Experts.forward, for x (N, C)."""
    N, count = len(x), experts.count
    scales = torch.ones(count, device="cpu") if scales is None else scales
    if (x.shape, scores.shape, scales.shape) != ((N, experts.up[0].inputs), (N, count), (count,)):
        raise ValueError(f"a router's scores of shape {tuple(scores.shape)} do not fit its {count} experts")
    y = torch.zeros(x.shape, dtype=torch.float32, device="cpu")
    call("run_experts", experts, N, as_floats(x), as_floats(scores), as_floats(scales), y, routing_for(N, [experts]))
    return y.to(x.dtype)


def run_delta(delta: Delta, layer: int, x: Tensor, beta: Tensor, decay: Tensor, attend: Any) -> Tensor:
    """DeltaNet.mix, for a flat run. attend.chunks are its rows, as engine/paged.py has them."""
    N, W = 0, len(delta.values["conv"][0])
    shapes, scans = [(delta.taps - 1, W), (delta.VH, delta.DK, delta.DV)], []
    for chunk in attend.chunks:
        old = chunk.state.get(layer)
        if not (old and chunk.owns_state):
            chunk.state[layer] = tuple(uninitialised(shape, torch.float32) for shape in shapes)
        (recent, S), (new_recent, new_S) = old or (None, None), chunk.state[layer]
        scans.append(Scan(first=N, count=len(chunk.ids), recent=recent, S=S, new_recent=new_recent, new_S=new_S))
        N += len(chunk.ids)
    if (x.shape, beta.shape, decay.shape) != ((N, W), (N, delta.VH), (N, delta.VH)):
        raise ValueError(f"the DeltaNet in layer {layer} does not fit its projections")
    qkv, y = work_for(N, W).values["qkv"], uninitialised((N, delta.VH, delta.DV), torch.float32)
    array = (Scan * len(scans))(*scans)
    call("run_delta", delta, array, len(scans), as_floats(x), qkv, as_floats(beta), as_floats(decay), y, n_threads())
    return y.to(x.dtype)
