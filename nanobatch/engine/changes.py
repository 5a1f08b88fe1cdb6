"""What a user may have done to a model: trained it, hooked it, or changed its parts.

The engine keeps things that were made from the model: packed weights, and cached prefixes. These tell it when they
have gone stale, and where kernels.c no longer says what the Python says.
"""

import zlib
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.utils.hooks import RemovableHandle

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
        elif isinstance(value, Tensor):  # one that read_tensors has not seen
            known |= read_tensors([value])
    return known[id(value)]


def read_tensors(tensors: list[Tensor], are_frozen: bool = False) -> dict[int, Hashable]:
    """The fingerprints of tensors, by their ids, with one wait for each device.

    They are of the bits themselves, as a version counter misses what is done through `.data`. The bits of packed
    and frozen weights are not read.
    """
    sums: dict[torch.device, dict[int, Tensor]] = defaultdict(dict)
    for tensor in [] if are_frozen else tensors:
        if tensor.is_floating_point() and not tensor.is_meta:
            sums[tensor.device][id(tensor)] = checksum(tensor.detach())
    found: dict[int, int] = {}
    for own in sums.values():
        arrived = torch.cat([*own.values()]).cpu().split([len(data) for data in own.values()])
        found |= {key: zlib.crc32(data.numpy().data) for key, data in zip(own, arrived, strict=True)}
    return {
        id(x): hash((x.device, x.dtype, x.shape, version(x), found[id(x)] if id(x) in found else x.data_ptr()))
        for x in tensors
    }


def checksum(tensor: Tensor) -> Tensor:
    """A few bytes that depend on all of its bits, on its device."""
    if hasattr(tensor, "__tensor_flatten__"):  # another library's subclass, which keeps its numbers in other tensors
        return torch.cat([checksum(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0]])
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
    return data


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def hooks_ever() -> int:
    """Goes up whenever a hook is registered, anywhere."""
    return RemovableHandle.next_id


def is_hooked(module: nn.Module) -> bool:
    """Whether a call of this one module runs more than its class's forward."""
    everywhere = torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks
    return bool(module._forward_hooks or module._forward_pre_hooks or everywhere) or "forward" in vars(module)
