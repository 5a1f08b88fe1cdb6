"""Layers that hold their weights once, in the panels that kernels.c reads. pack.c writes them.

A panel has the weights of PANEL outputs for all K inputs. Each output also has a float32 scale.

    kind              a panel                   a weight, before its scale
    FLOAT32, FLOAT16  (K, PANEL)                as it is
    INT16             (K / 2, PANEL, 2) int16s  as it is
    INT8              (K / 4, PANEL, 4) bytes   the byte less 64
    INT4              for each GROUP of inputs, PANEL float16 scales and then (4, PANEL, 4) bytes. Their low halves are
                      inputs 0-15 and their high ones 16-31, each a code for one of quantize.py's LEVELS

Zeros fill K up to a multiple of 64 for INT16, and of GROUP for INT8 and INT4. These layouts are the same on every CPU.
They are also the saved format, so a change needs a new version of that.
"""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nanobatch.kernels import bindings as kernels
from nanobatch.kernels.bindings import AMX_INPUTS, FLOAT16, FLOAT32, GROUP, INT4, INT8, INT16, PANEL
from nanobatch.kernels.build import library
from nanobatch.kernels.memory import WEIGHTS

Tensors = dict[str, Tensor]
SOURCE_DTYPES = [torch.float32, torch.float16, torch.bfloat16]  # as pack.c numbers them


def layout(kind: int, outputs: int, inputs: int) -> dict[str, tuple[torch.dtype, tuple[int, ...]]]:
    """The dtype and the shape of each of a layer's tensors."""
    groups = -(-inputs // GROUP)
    row_sizes = {
        FLOAT32: 4 * inputs, FLOAT16: 2 * inputs, INT16: inputs + -inputs % AMX_INPUTS,
        INT8: groups * GROUP, INT4: groups * (2 + GROUP // 2),
    }  # fmt: skip
    sizes = {"scales": outputs} | ({"mean": inputs, "spread": inputs} if kind in (INT8, INT4) else {})
    panels = torch.int16 if kind == INT16 else torch.uint8, (-(-outputs // PANEL), PANEL * row_sizes[kind])
    return {"panels": panels} | {name: (torch.float32, (size,)) for name, size in sizes.items()}


# ---------------------------------------------------------------------------------------------------------- packing


class Packing(kernels.Struct):
    _fields_ = kernels.fields(
        (kernels.INT, "dtype kind inputs outputs threads"),
        (kernels.LONG, "step panel_bytes"),
        (kernels.POINTER, "rows buffers panels scales mean spread levels targets"),
        (kernels.INT, "is_lossy"),
    )


def call_pack_c(function: str, parts: Sequence[Tensor], **more: int | Tensor) -> int:
    """parts: the rows of a matrix, in pieces (rows, inputs) on the CPU. C reads them where they are, if it can."""
    if len({(part.dtype, part.stride(1)) for part in parts}) > 1 or parts[0].dtype not in SOURCE_DTYPES:
        parts = [part.float().contiguous() for part in parts]
    inputs, dtype, threads = parts[0].shape[1], parts[0].dtype, kernels.n_threads()
    assert all(part.is_cpu and part.shape[1] == inputs for part in parts)
    rows = torch.cat([p.data_ptr() + torch.arange(len(p), device="cpu") * p.stride(0) * dtype.itemsize for p in parts])
    packing = Packing(
        dtype=SOURCE_DTYPES.index(dtype), inputs=inputs, outputs=len(rows), threads=threads, rows=rows,
        step=parts[0].stride(1) * dtype.itemsize,
        buffers=torch.empty(threads, inputs + AMX_INPUTS, PANEL, dtype=torch.float32, device="cpu"), **more,
    )  # fmt: skip
    return kernels.call(function, packing)


def pack(parts: Sequence[Tensor], kind: int, **more: Tensor) -> Tensors:
    """A matrix's panels and scales."""
    outputs = sum(map(len, parts))
    dtype, shape = layout(kind, outputs, parts[0].shape[1])["panels"]
    tensors = {"panels": WEIGHTS.take(shape, dtype), "scales": torch.empty(outputs, dtype=torch.float32, device="cpu")}
    call_pack_c("pack", parts, kind=kind, panel_bytes=shape[1] * dtype.itemsize, **tensors, **more)
    return tensors


def pack_floats(parts: Sequence[Tensor]) -> Tensors:
    """In 16 bits if that loses nothing, as for most checkpoints. Half the bytes take half the time to read."""
    is_half = all(part.dtype.itemsize == 2 for part in parts) or call_pack_c("fits_float16", parts)
    return pack(parts, FLOAT16 if is_half else FLOAT32)


def packed_linear(linear: nn.Linear) -> kernels.Linear:
    """A packed copy of a layer that stays trainable."""
    return PackedLinear(linear, pack_floats([linear.weight.detach()])).packed()


# ----------------------------------------------------------------------------------------------------------- layers


class Packed(nn.Module):
    """A matrix (out_features, in_features) in panels."""

    panels: Tensor
    scales: Tensor

    def __init__(self, outputs: int, inputs: int, tensors: Tensors) -> None:
        super().__init__()
        self.out_features, self.in_features = outputs, inputs
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    @property
    def kind(self) -> int:
        if self.panels.dtype == torch.int16:
            return INT16
        return FLOAT16 if self.panels.shape[1] == 2 * self.in_features * PANEL else FLOAT32

    def rows(self, ids: Tensor) -> Tensor:
        """Some rows of the matrix in float32: (...) -> (..., inputs)."""
        scales = F.embedding(ids, self.scales[:, None])  # this also refuses an id that is out of range
        if self.kind == INT16:
            pairs = self.panels.view(torch.int32).view(len(self.panels), -1, PANEL)[ids // PANEL, :, ids % PANEL]
            return pairs.contiguous().view(torch.int16)[..., : self.in_features] * scales
        panels = self.panels.view(torch.float16 if self.kind == FLOAT16 else torch.float32)
        return panels.view(-1, self.in_features, PANEL)[ids // PANEL, :, ids % PANEL] * scales

    def unpacked(self) -> Tensor:
        """A float32 copy of the matrix."""
        return self.rows(torch.arange(self.out_features, device=self.panels.device))

    def __getattr__(self, name: str) -> Any:
        if name == "weight":  # a copy would not do, as an edit to it would be lost
            raise AttributeError(
                "a packed layer has no weight; unpacked() gives a copy, and trainable=True one to edit"
            )
        return super().__getattr__(name)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """What .to() and .half() call. The buffers may move, but float16 would round a small scale to 0."""
        before = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, buffer in before.items():
            if getattr(self, name).dtype != buffer.dtype:
                setattr(self, name, buffer.to(self.panels.device))
        return self


class PackedLinear(Packed):
    """Takes the place of an nn.Linear, and keeps only its bias."""

    def __init__(self, linear: nn.Linear, tensors: Tensors) -> None:
        outputs, inputs = linear.weight.shape
        super().__init__(outputs, inputs, tensors)
        self.bias = linear.bias

    def packed(self, **more: Tensor) -> kernels.Linear:
        """For kernels.c, which reads the panels where they are, and trusts their shapes."""
        kind, outputs, inputs = self.kind, self.out_features, self.in_features
        expected = layout(kind, outputs, inputs)
        tensors = {name: getattr(self, name) for name in expected}
        if {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()} != expected:
            raise ValueError(f"a packed layer's tensors do not fit its {outputs} outputs and {inputs} inputs")
        return kernels.Linear(
            kind=kind, inputs=inputs, outputs=outputs, panel_bytes=self.panels.shape[1] * self.panels.itemsize,
            bias=kernels.floats(self.bias, outputs), **tensors, **more,
        )  # fmt: skip

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and library() and not (x.requires_grad and torch.is_grad_enabled()):  # C has no backward
            y = kernels.run_linear(self.packed(), x.reshape(-1, x.shape[-1]))
            return y.to(x.dtype).view(*x.shape[:-1], self.out_features)
        return F.linear(x, self.unpacked().to(x.dtype), self.bias)


class PackedEmbedding(Packed):
    """Takes the place of an nn.Embedding. If the head is tied to it, the two share their panels."""

    def __init__(self, embedding: nn.Embedding, tensors: Tensors, dtype: torch.dtype) -> None:
        super().__init__(embedding.num_embeddings, embedding.embedding_dim, tensors)
        # The model's first parameter tells its dtype and its device.
        self.like = nn.Parameter(torch.empty(0, dtype=dtype, device=self.panels.device), requires_grad=False)

    def forward(self, ids: Tensor) -> Tensor:
        return self.rows(ids).to(self.like.dtype)
