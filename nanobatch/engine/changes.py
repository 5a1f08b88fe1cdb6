"""What a user may have done to a model: trained it, hooked it, or edited its code.

The engine keeps things that were made from the model: packed weights, and cached prefixes. These tell it when they
have gone stale, and where kernels.c no longer says what the Python says.
"""

import inspect
import zlib
from collections.abc import Hashable
from functools import cache
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.utils.hooks import RemovableHandle

from nanobatch.engine.edits import code_only

LINE = 4096  # bytes in a row of checksum's table
# What every module has and no forward pass depends on.
IGNORED = frozenset(vars(nn.Module())) - {
    "_modules",
    "_parameters",
    "_buffers",
    "_forward_hooks",
    "_forward_pre_hooks",
}


def fingerprint(value: Any, known: dict[int, Hashable]) -> Hashable:
    """Changes if a module's weights, parts or settings do. `known` holds those of the parts that have been seen."""
    if value is None or isinstance(value, (int, float, str)):
        return value
    if isinstance(value, (list, tuple)):
        return tuple([fingerprint(item, known) for item in value])
    if isinstance(value, dict):
        return tuple([(key, fingerprint(item, known)) for key, item in value.items() if key not in IGNORED])
    if id(value) not in known:
        known[id(value)] = id(value)
        if isinstance(value, nn.Module):
            known[id(value)] = hash((type(value), fingerprint(vars(value), known)))
        elif isinstance(value, Tensor):
            known[id(value)] = hash((value.device, value.dtype, value.shape, version(value), checksum(value.detach())))
    return known[id(value)]


def checksum(tensor: Tensor) -> Hashable:
    """It reads the bits themselves, as a tensor's version counter misses what is done through `.data`."""
    if not tensor.is_floating_point() or tensor.is_meta:  # packed or quantised weights, which are frozen
        return tensor.data_ptr()
    if hasattr(tensor, "__tensor_flatten__"):  # another library's subclass, which keeps its numbers in other tensors
        return tuple(checksum(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    data = tensor.to_dense().contiguous().view(-1).view(torch.uint8)
    if data.numel() > 2 * LINE:
        # Lay the bytes out as a table. Its columns' sums are of integers, so they round no change away. Its rows' sums
        # catch what those miss: numbers that trade places within a column, and pairs of signs that flip.
        data = data.clone() if data.storage_offset() % 8 else data  # or they cannot be viewed as int64
        end = len(data) - len(data) % LINE
        table = data[:end].view(-1, LINE)
        column_sums = table.view(torch.int64).sum(0)
        row_sums = table.view(torch.float64 if tensor.dtype == torch.float64 else torch.float32).sum(1)
        data = torch.cat([column_sums.view(torch.uint8), row_sums.view(torch.uint8), data[end:]])
    return zlib.crc32(data.cpu().numpy().data)


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def hooks_ever() -> int:
    """Goes up whenever a hook is registered, anywhere."""
    return RemovableHandle.next_id


def is_hooked(module: nn.Module) -> bool:
    """Whether a call of this one module runs more than its class's forward."""
    everywhere = torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks
    return bool(module._forward_hooks or module._forward_pre_hooks or everywhere) or "forward" in vars(module)


def source_checksum(*functions: object) -> int:
    return zlib.crc32("".join(source(getattr(function, "__code__", None)) for function in functions).encode())


@cache
def source(code: CodeType | None) -> str:
    try:
        return code_only(inspect.getsource(code)) if code else ""
    except OSError:  # typed into a prompt
        return ""
