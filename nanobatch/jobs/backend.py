"""Loading a model for the command line, and choosing the loop that runs it."""

import os
from functools import partial
from typing import Any

import torch

from nanobatch.checkpoint.load import load, way_of
from nanobatch.checkpoint.packed_format import quantised_as
from nanobatch.checkpoint.saving import save
from nanobatch.decode.start import check_batch_size
from nanobatch.engine.engine import Engine
from nanobatch.engine.plain import plain_loop
from nanobatch.jobs.job import Backend
from nanobatch.request.options import Request


def start(
    name: str,
    *,
    device: str | None,
    dtype: str | None,
    quantize: str | None,
    plain: bool,
    batch_size: int | None,
    max_memory: str | None,
    save_to: str | None = None,
    overwrite: bool = False,
    **more: Any,  # revision, adapter and quiet, where they are given
) -> Backend:
    if plain and max_memory is not None:
        raise ValueError("the plain loop has no memory budget: use --batch-size, or leave out --plain")
    if device in (None, "cuda") and "LOCAL_RANK" in os.environ and torch.cuda.is_available():  # under torchrun
        device = f"cuda:{os.environ['LOCAL_RANK']}"
    batch_size = check_batch_size(batch_size)
    model, tokenizer = load(name, device, dtype, quantize, trainable=False, **more)
    if save_to is not None:
        save(model, tokenizer, save_to, overwrite=overwrite)
    arithmetic = quantised_as(model) or str(next(model.parameters()).dtype).removeprefix("torch.")
    backend = partial(Backend, tokenizer, way=f"{way_of(model)} in {arithmetic}", arithmetic=arithmetic)
    if plain:
        return backend(lambda prompts: plain_loop(model, tokenizer, prompts, Request(), batch_size or 32))
    engine = Engine(model, tokenizer, batch_size, max_memory)
    return backend(engine.run, engine.stream)
