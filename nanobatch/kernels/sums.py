"""Softmax, sums and logarithms that give the same bits on every CPU, which PyTorch's own do not.

They run in softmax.c. On a GPU, or without a C compiler, PyTorch does the work.
"""

import torch
from torch import Tensor

from nanobatch.kernels.bindings import call, n_threads
from nanobatch.kernels.build import library

SOFTMAX, LOG_SOFTMAX, SUM, LOG = range(4)


def softmax(scores: Tensor) -> Tensor:
    """(..., V) -> (..., V)"""
    return in_c(SOFTMAX, scores) if has_c(scores) else scores.float().softmax(-1)


def log_softmax(scores: Tensor) -> Tensor:
    """(..., V) -> (..., V)"""
    return in_c(LOG_SOFTMAX, scores) if has_c(scores) else scores.float().log_softmax(-1)


def row_sums(values: Tensor) -> Tensor:
    """(..., n) -> (...)"""
    return in_c(SUM, values) if has_c(values) else values.float().sum(-1)


def log(values: Tensor) -> Tensor:
    return in_c(LOG, values[..., None]) if has_c(values) else values.float().log()


def has_c(values: Tensor) -> bool:
    return values.is_cpu and library() is not None


def in_c(kind: int, values: Tensor) -> Tensor:
    x = values.float().contiguous()
    y = torch.empty(x.shape if kind in (SOFTMAX, LOG_SOFTMAX) else x.shape[:-1], dtype=x.dtype, device=x.device)
    call("run_on_rows", kind, x.shape[:-1].numel(), x.shape[-1], x, y, n_threads())
    return y
