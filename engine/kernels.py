"""The Python side of kernels.c: the structs of kernels.h, and the calls.

C trusts what it is given. So every size here comes from the tensor that it describes, and every index is checked.
"""

import ctypes
import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from engine.build import library
from engine.memory import to_device, uninitialised
from engine.paged import PAGE, Chunk

PANEL = GROUP = 32  # outputs in a panel; inputs that are quantised together
FLOAT32, FLOAT16, INT8, INT4 = range(4)
NO_NORM, RMS_NORM, LAYER_NORM = range(3)
RELU, SILU, GELU, GELU_TANH = range(1, 5)
INT, LONG, FLOAT, POINTER = ctypes.c_int32, ctypes.c_int64, ctypes.c_float, ctypes.c_void_p


class Struct(ctypes.Structure):
    """Takes a tensor for a pointer, and keeps it alive."""

    def __init__(self, **values: Any) -> None:
        super().__init__(**{name: address(v) if isinstance(v, Tensor) else v for name, v in values.items()})
        self.values = values


def address(tensor: Tensor) -> int:
    assert tensor.is_cpu and tensor.is_contiguous()
    return tensor.data_ptr()


def fields(*groups: tuple[type[Any], str]) -> list[tuple[str, type[Any]]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


class Linear(Struct):
    _fields_ = fields(
        (INT, "kind inputs outputs"), (LONG, "panel_bytes"), (POINTER, "panels scales bias spread mean levels")
    )


class Norm(Struct):
    _fields_ = fields((INT, "kind"), (FLOAT, "eps"), (POINTER, "weight bias"))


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


class Work(Struct):
    _fields_ = fields((INT, "threads"), (POINTER, "inputs codes offsets steps common qkv mixed hidden"))


# ---------------------------------------------------------------------------------------------------------- weights


def floats(values: Tensor | None, size: int) -> Tensor:
    """A float32 copy (size,), or zeros."""
    if values is None:
        return torch.zeros(size, dtype=torch.float32, device="cpu")
    return values.detach().expand(size).to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def packed_norm(norm: nn.RMSNorm | nn.LayerNorm | None, size: int) -> Norm:
    if norm is None:
        return Norm(kind=NO_NORM)
    kind = LAYER_NORM if isinstance(norm, nn.LayerNorm) else RMS_NORM
    return Norm(
        kind=kind, eps=norm.eps, weight=floats(norm.weight, size), bias=floats(getattr(norm, "bias", None), size)
    )


# ------------------------------------------------------------------------------------------------------------ calls

kept = threading.local()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(kept, "has_forked", True))


def n_threads() -> int:
    """How many threads a call asks for. A fork loses the forking thread's workers, and OpenMP would wait for them."""
    return 1 if hasattr(kept, "has_forked") else torch.get_num_threads()


def work_for(n_tokens: int, widest: int) -> Work:
    """Buffers for a call. Fresh memory is slow at its first touch, so each thread keeps the ones that it had."""
    cells = n_tokens * (-(-widest // GROUP) * GROUP + GROUP)  # see stride_of in linear.c
    work: Work | None = getattr(kept, "work", None)
    if work is None or n_tokens > len(work.values["steps"]) or cells > len(work.values["inputs"]):
        work = kept.work = None  # first, to free its memory
        rows, cells = 1 << (n_tokens - 1).bit_length(), 1 << (cells - 1).bit_length()
        sizes = dict.fromkeys(["inputs", "qkv", "mixed", "hidden"], cells)  # in words of four bytes
        sizes |= {"codes": cells // 4, "offsets": cells // (GROUP // 2), "steps": rows, "common": rows}
        work = kept.work = Work(**{name: uninitialised((size,), torch.float32) for name, size in sizes.items()})
    work.threads = n_threads()
    return work


def step_for(chunks: Sequence[Chunk], layers: Sequence[Tensor], n_heads: int, head_dim: int) -> Step:
    """layers: the pages, each (pages, ...) with the numbers of all KV heads."""
    tables: list[int] = []
    positions: list[int] = []
    table_at: list[int] = []
    keep: list[int] = []
    for chunk in chunks:
        if len(chunk.pages) * PAGE < chunk.positions.stop:
            raise IndexError("a token has no page")
        positions += chunk.positions
        table_at += [len(tables)] * len(chunk.ids)
        tables += chunk.pages
        keep += range(len(positions) - chunk.n_logits, len(positions))
    lists = {"tables": tables, "positions": positions, "table_at": table_at, "keep": keep}
    step = Step(
        N=len(positions), H=n_heads, KV=layers[0].stride(0) // (2 * PAGE * head_dim), D=head_dim,
        half=layers[0].dtype == torch.float16, n_pages=min(layer.shape[0] for layer in layers),
        n_tables=len(tables), n_kept=len(keep), longest=(max(positions) // PAGE + 1) * PAGE,
        layers=to_device(list(map(address, layers)), "cpu"),
        **{name: torch.from_numpy(np.array(values, np.int32)) for name, values in lists.items()},
    )  # fmt: skip
    step.pages = list(layers)
    if not call("is_sound", step):
        raise IndexError("a position or a page is out of range")
    return step


def call(name: str, *arguments: int | Tensor | Struct | ctypes.Array[Block]) -> int:
    """ctypes lets go of the GIL meanwhile."""
    pointers = (
        POINTER(address(a)) if isinstance(a, Tensor) else ctypes.byref(a) if isinstance(a, Struct) else a
        for a in arguments
    )
    return int(getattr(library(), name)(*pointers))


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


def run_linear(linear: Linear, x: Tensor, norm: Norm | None = None, out: Tensor | None = None) -> Tensor:
    """linear(norm(x)) in float32: (N, inputs) -> (N, outputs)."""
    N, inputs = x.shape
    y = uninitialised((N, linear.outputs), torch.float32) if out is None else out
    if inputs != linear.inputs or y.shape != (N, linear.outputs):
        raise ValueError(f"a linear layer takes {linear.inputs} inputs, not {inputs}")
    if N:
        call("run_linear", norm or Norm(), linear, N, x.float().contiguous(), y, work_for(N, inputs))
    return y


def run_attention(step: Step, layer: int, q: Tensor, k: Tensor, v: Tensor, window: int | None) -> Tensor:
    """An `attend`, as model.py means it, for blocks that run in Python."""
    shapes = [(step.N, heads, step.D) for heads in (step.H, step.KV, step.KV)]
    if [q.shape, k.shape, v.shape] != shapes or not 0 <= layer < len(step.pages) or (window or 0) < 0:
        raise ValueError(f"attention in layer {layer} does not fit the config, by which q, k and v are {shapes}")
    qkv, mixed = torch.cat([q, k, v], dim=1).float().contiguous(), uninitialised(shapes[0], torch.float32)
    call("run_attention", layer, min(window or 0, step.longest), step, qkv, mixed, n_threads())
    return mixed.to(q.dtype)
