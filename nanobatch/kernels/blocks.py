"""The Python side of kernels.h: its structs, and the calls that run blocks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from nanobatch.kernels.bindings import FLOAT, INT, POINTER, Linear, Norm, Struct, call, fields, n_threads, work_for
from nanobatch.kernels.memory import uninitialised


class Block(Struct):
    _fields_ = fields(
        (Norm, "attention_norm q_norm k_norm post_attention_norm mlp_norm post_mlp_norm"),
        (Linear, "qkv out up down"),
        (INT, "layer window activation gated parallel"),
        (FLOAT, "q_scale"),
        (INT, "n_turned"),
        (POINTER, "cos sin"),
    )


class Step(Struct):
    _fields_ = fields(
        (INT, "N H KV D half n_pages n_tables n_kept longest"), (POINTER, "layers tables positions table_at keep")
    )


class Stretch:
    """Blocks that follow each other, and so run in one call."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        self.blocks, self.array = blocks, (Block * len(blocks))(*blocks)
        self.width = blocks[0].qkv.inputs
        self.widest = max(max(block.qkv.inputs, block.qkv.outputs, block.up.outputs) for block in blocks)

    def run(self, x: Tensor, step: Step, end_the_model: bool) -> Tensor:
        """The residual stream x (N, C) after them. If they end the model, only the tokens that get logits."""
        if x.shape != (step.N, self.width):
            raise ValueError(f"a block takes {(step.N, self.width)} numbers, not {tuple(x.shape)}")
        x = x.to(torch.float32, memory_format=torch.contiguous_format, copy=True)  # a hook may have kept the original
        work = work_for(step.N, self.widest)
        call("run_blocks", self.array, len(self.blocks), end_the_model, step, x, work)
        return x[: step.n_kept] if end_the_model else x


def run_attention(step: Step, layer: int, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
    """An `attend`, as model.py means it, for blocks that run in Python."""
    shapes = [(step.N, heads, step.D) for heads in (step.H, step.KV, step.KV)]
    if [q.shape, k.shape, v.shape] != shapes or not 0 <= layer < len(step.pages) or (window or 0) < 0:
        raise ValueError(f"attention in layer {layer} does not fit the config, by which q, k and v are {shapes}")
    qkv, mixed = torch.cat([q, k, v], dim=1).float().contiguous(), uninitialised(shapes[0], torch.float32)
    call("run_attention", layer, min(window or 0, step.longest), step, qkv, mixed, n_threads())
    return mixed.to(q.dtype)
