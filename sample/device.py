"""What the sampler does differently on a CPU and on a GPU, so that neither waits."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def in_groups(lines: list[int], logits: Tensor) -> list[list[int]]:
    """Few rows at a time, so that their copies stay in a CPU's cache, and small in a GPU's memory."""
    size = max(1, (2**19 if logits.is_cpu else 2**26) // logits.shape[1])
    return [lines[start : start + size] for start in range(0, len(lines), size)]


def upload(values: Any, beside: Tensor) -> Tensor:
    """Numbers from Python as a tensor on the other's device. A plain copy to a GPU would wait for all its work."""
    array = np.asarray(values)
    tensor = torch.from_numpy(array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array)
    return (tensor.pin_memory() if beside.is_cuda else tensor).to(beside.device, non_blocking=not beside.is_mps)
