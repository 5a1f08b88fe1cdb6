"""A user's functions, run for one row: its logits processor and its hooks. If one raises, only that row fails."""

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from nanobatch.decode.row import Row


@contextmanager
def raising_to_caller(row: Row) -> Iterator[None]:
    """An error in here is raised to this row's caller, and to no other in the batch."""
    try:
        yield
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
            raise
        row.error, row.raised = repr(error), error


def run_processor(row: Row, processor: Callable[..., Any], scores: Tensor) -> None:
    """Replace the row's scores (V,) with what its logits processor makes of them."""
    with raising_to_caller(row):
        processed = processor(row, scores)
        if not isinstance(processed, Tensor) or processed.shape != scores.shape:
            raise ValueError(f"logits_processor must return a tensor of the shape that it gets, ({len(scores)},)")
        scores.copy_(processed)


def run_hook(row: Row, layer: int, positions: range, hidden: Tensor) -> None:
    """Show the row's hook for this layer its hidden states (T, C) at `positions`, and write back any change."""
    hook = (row.request.hooks or {}).get(layer)
    if hook is None or row.error is not None:
        return
    with raising_to_caller(row):
        own = hidden.clone()  # the hook may keep it, or change it in place
        replacement = hook(row, torch.tensor(positions, device=hidden.device), own)
        replacement = own if replacement is None else replacement
        if not isinstance(replacement, Tensor) or replacement.shape != hidden.shape:
            raise ValueError(f"a hook must return None, or a tensor of the shape that it gets, {tuple(hidden.shape)}")
        hidden.copy_(replacement)


def as_row_processor(processor: Callable[..., Any]) -> Callable[..., Any]:
    """Ours is f(row, logits (V,)). One written for transformers is f(input_ids (1, T), scores (1, V))."""
    if not is_for_transformers(processor):
        return processor

    def on_one_row(row: Row, logits: Tensor) -> Any:
        input_ids = torch.tensor([row.tokens[:]], device=logits.device)
        scores = processor(input_ids, logits[None])
        return scores[0] if isinstance(scores, Tensor) and scores.dim() == 2 else scores

    return on_one_row


def is_for_transformers(processor: Callable[..., Any]) -> bool:
    if any(base.__module__.startswith("transformers.") for base in type(processor).__mro__):
        return True
    try:
        return next(iter(inspect.signature(processor).parameters), None) == "input_ids"
    except ValueError:  # a function written in C may have no signature
        return False
