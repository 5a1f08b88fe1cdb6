"""Packed and quantised weights in transformers' modules, which then take no more memory than those of our families.

The modules stay, as many scale an embedding or read a layer's `weight` themselves. Only that weight is replaced.
"""

import json
import mmap
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from nanobatch.checkpoint.bridge import with_forwards
from nanobatch.kernels.packed import PackedLinear, pack_floats
from nanobatch.kernels.quantize import QuantizedLinear, quantize

ROUTERS = {"router", "gate"}  # rounding these would send tokens to other experts


class Stored:
    """A tensor in a file. from_pretrained reads it as `tensor[...].to(device, dtype)`, and would widen the whole model
    to float32. This hands it the file's own pages, which leave memory again with the tensor."""

    def __init__(self, mapping: mmap.mmap, start: int, like: Tensor) -> None:
        self.mapping, self.start, self.like = mapping, start, like

    def __getitem__(self, _: object) -> "Stored":
        return self

    def to(self, device: object, dtype: torch.dtype | None) -> Tensor:
        memory = np.frombuffer(self.mapping, np.uint8, self.like.nbytes, self.start)
        if hasattr(mmap, "MADV_DONTNEED"):
            first_page = self.start - self.start % mmap.PAGESIZE
            weakref.finalize(memory, self.mapping.madvise, mmap.MADV_DONTNEED, first_page, len(memory))
        tensor = torch.from_numpy(memory).view(self.like.dtype).view(self.like.shape)
        return tensor if dtype == torch.float32 and tensor.dim() > 1 else tensor.to(dtype, copy=True)


def stored_in(path: Path) -> dict[str, Stored]:
    """A safetensors file is the length of its header, the header in JSON, and the tensors' bytes."""
    with safe_open(path, "pt") as checked, path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        end = 8 + int.from_bytes(mapping[:8], "little")
        header, names = json.loads(mapping[8:end]), checked.keys()
        likes = {name: checked.get_tensor(name).to("meta") for name in names}
    return {name: Stored(mapping, end + header[name]["data_offsets"][0], like) for name, like in likes.items()}


class PackedWeight(nn.Module):
    """Stands for a matrix. Linear layers and embeddings use its panels, and any other operation gets a copy in floats.

    It is packed when it is first used, as the inputs tell how best to quantise it.
    """

    def __init__(self, matrix: Tensor, bits: int | None, dtype: torch.dtype, transposed: bool = False) -> None:
        super().__init__()
        self.shape, self.bits, self.transposed = matrix.shape, bits, transposed
        self.waiting = [matrix.detach().T if transposed else matrix.detach()]  # (outputs, inputs)
        self.like = nn.Parameter(torch.empty(0, dtype=dtype, device="cpu"))  # tells the dtype and the device

    def packed(self, inputs: Tensor | None = None) -> PackedLinear:
        if self.waiting:
            shape = nn.Linear(self.waiting[0].shape[1], len(self.waiting[0]), bias=False, device="meta")
            if self.bits:
                self.layer: PackedLinear = QuantizedLinear(shape, self.bits, quantize(self.waiting, self.bits, inputs))
            else:
                self.layer = PackedLinear(shape, pack_floats(self.waiting))
            self.waiting = []
        return self.layer

    def forward(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        y: Tensor = self.packed(x.reshape(-1, x.shape[-1]))(x)
        return y if bias is None else y + bias

    def unpacked(self) -> Tensor:
        matrix = self.packed().unpacked().to(self.like.dtype)
        return matrix.T if self.transposed else matrix

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], _: object, args: Any = (), kwargs: Any = None) -> Any:
        weight = args[1] if len(args) > 1 else None
        if isinstance(weight, cls) and function is F.embedding:
            return weight.packed().rows(args[0]).to(weight.like.dtype)
        if isinstance(weight, cls) and function.__name__ == ("matmul" if weight.transposed else "linear"):
            return weight(args[0], *args[2:], **kwargs or {})
        args, kwargs = tree_map_only(cls, cls.unpacked, (args, kwargs or {}))
        return function(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "device"):
            return getattr(self.like, name)
        if hasattr(Tensor, name) and name == name.strip("_") != "data":  # an edit to the copy would be lost
            return getattr(self.unpacked(), name)
        return super().__getattr__(name)

    def __getitem__(self, index: Any) -> Tensor:
        return self.unpacked()[index]

    def __matmul__(self, other: Tensor) -> Tensor:
        return self.unpacked() @ other if self.transposed else self.forward(other.mT).mT


class PackedExperts(nn.ModuleList):
    """Stands for the matrices of all experts in one tensor, (experts, ., .)."""

    def unpacked(self) -> Tensor:
        return torch.stack([cast(PackedWeight, weight).unpacked() for weight in self])


@torch.no_grad()
def pack_weights(hf: Any, dtype: torch.dtype, bits: int | None, packs_floats: bool) -> None:
    """bits: to quantise the linear layers to. packs_floats: whether what is not quantised is packed, without loss."""
    replace_matrices(hf, dtype, bits, packs_floats)
    for tensor in (*hf.parameters(), *hf.buffers()):  # a copy, or the model would change if the file did
        tensor.data = tensor.to(dtype if tensor.dtype in (torch.bfloat16, torch.float16) else tensor.dtype, copy=True)
    hf.set_experts_implementation("eager")  # which asks for one expert's matrix at a time

    def then_pack(experts: nn.Module, own: Callable[..., Tensor], *arguments: Any, **options: Any) -> Tensor:
        output = own(*arguments, **options)
        pack_waiting(experts)  # those that no token has visited, as their tensor goes only when all are packed
        return output

    if bits in (8, 4):  # the calibration of packing.py
        ids = torch.arange(1, 33, device="cpu")[None] * 7919 % hf.get_input_embeddings().weight.shape[0]
        calibrate = partial(hf, input_ids=ids, use_cache=False)
        experts = [module for module in hf.modules() if hasattr(module, "is_transposed")]
        with_forwards({module: partial(then_pack, module, module.forward) for module in experts}, calibrate)
    pack_waiting(hf)


def replace_matrices(hf: Any, dtype: torch.dtype, bits: int | None, packs_floats: bool) -> None:
    head = hf.get_output_embeddings()
    made: dict[object, PackedWeight] = {}
    for path, module in list(hf.named_modules()):
        own_bits = max(bits, 8) if bits and module is head else bits  # 4 would be too few for it
        if isinstance(module, nn.Embedding) and not (bits == 16 and packs_floats):
            own_bits = None
        if ROUTERS.intersection(path.split(".")) or not (own_bits or packs_floats):
            continue
        is_plain = type(module).forward is nn.Linear.forward or isinstance(module, nn.Embedding)
        for name, old in list(module.named_parameters(recurse=False)):
            if old.dim() == 3 and hasattr(module, "is_transposed"):  # transformers marks its experts so
                new: nn.Module = PackedExperts(PackedWeight(one, own_bits, dtype, module.is_transposed) for one in old)
            elif old.dim() == 2 and old.numel() and is_plain:
                new = made.setdefault((old.data_ptr(), own_bits), PackedWeight(old, own_bits, dtype))  # if tied, once
            else:
                continue
            delattr(module, name)
            setattr(module, name, new)


def pack_waiting(part: nn.Module) -> None:
    for weight in [module for module in part.modules() if isinstance(module, PackedWeight)]:
        weight.packed()


def unpacked_state(hf: Any) -> dict[str, Tensor]:
    """The tensors of the model as it was before it was packed, for `save`."""
    if any(isinstance(module, QuantizedLinear) for module in hf.modules()):
        raise ValueError(f"a quantised {hf.config.model_type} model cannot be saved; load it without quantize")
    state: dict[str, Tensor] = hf.state_dict()
    for path, module in hf.named_modules(remove_duplicate=False):
        if isinstance(module, PackedWeight | PackedExperts) and any(name.startswith(f"{path}.") for name in state):
            state = {name: tensor for name, tensor in state.items() if not name.startswith(f"{path}.")}
            state[path] = module.unpacked()
    return state
