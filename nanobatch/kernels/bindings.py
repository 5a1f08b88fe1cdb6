"""The Python side of linear.h: its structs, and the calls into C.

C trusts what it is given. So every size here comes from the tensor that it describes, and every index is checked.
"""

import ctypes
import os
import threading
from typing import Any

import torch
from torch import Tensor, nn

from nanobatch.kernels.build import library
from nanobatch.kernels.memory import uninitialised

PAGE = 32  # positions in a page, unless a GPU's kernel wants more
PANEL = GROUP = 32  # outputs in a panel; inputs that are quantised together
INT16_GROUP, INT16_LENGTH, AMX_INPUTS = 256, 46300, 64  # linear.h explains them
FLOAT32, FLOAT16, INT16, INT8, INT4 = range(5)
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


def work_for(n_tokens: int, widest: int, slot: int = 0) -> Work:
    """Buffers for a call. Fresh memory is slow at its first touch, so each thread keeps the ones that it had.

    A call that needs several sets of them at once asks for each under a slot of its own.
    """
    cells = n_tokens * (-(-widest // GROUP) * GROUP + GROUP)  # see stride_of in linear.c
    works: dict[int, Work] = vars(kept).setdefault("works", {})
    work = works.get(slot)
    if work is None or n_tokens > len(work.values["common"]) or cells > len(work.values["inputs"]):
        work = None
        works.pop(slot, None)  # first, to free its memory
        rows, cells = 1 << (n_tokens - 1).bit_length(), 1 << (cells - 1).bit_length()
        sizes = dict.fromkeys(["inputs", "qkv", "mixed", "hidden"], cells)  # in words of four bytes
        sizes |= {"codes": cells // 2, "offsets": cells // (GROUP // 2), "steps": cells // GROUP, "common": rows}
        work = works[slot] = Work(**{name: uninitialised((size,), torch.float32) for name, size in sizes.items()})
    work.threads = n_threads()
    return work


def call(name: str, *arguments: int | Tensor | Struct | ctypes.Array[Any]) -> int:
    """ctypes lets go of the GIL meanwhile."""
    pointers = (
        POINTER(address(a)) if isinstance(a, Tensor) else ctypes.byref(a) if isinstance(a, Struct) else a
        for a in arguments
    )
    return int(getattr(library(), name)(*pointers))


def run_linear(linear: Linear, x: Tensor, norm: Norm | None = None, out: Tensor | None = None) -> Tensor:
    """linear(norm(x)) in float32: (N, inputs) -> (N, outputs)."""
    N, inputs = x.shape
    y = uninitialised((N, linear.outputs), torch.float32) if out is None else out
    if inputs != linear.inputs or y.shape != (N, linear.outputs):
        raise ValueError(f"a linear layer takes {linear.inputs} inputs, not {inputs}")
    if N:
        call("run_linear", norm or Norm(), linear, N, x.float().contiguous(), y, work_for(N, inputs))
    return y
