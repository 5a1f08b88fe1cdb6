"""Loading a model for the command line, and choosing the loop that runs it."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from checkpoint.saving import save
from engine import Engine
from jobs.job import Backend, Start
from model import Transformer
from request import Request, Result
from task import check_batch_size
from tokenizer import Tokenizer


def starter(
    load: Callable[..., tuple[Transformer, Tokenizer]], run_plain: Callable[..., Iterator[list[Result]]]
) -> Start:
    """`load` and `run_plain` are library/'s, which is built on this folder and so is not imported here."""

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
        **more: Any,  # revision, adapter and quiet, where they are given
    ) -> Backend:
        if plain and max_memory is not None:
            raise ValueError("the plain loop has no memory budget: use --batch-size, or leave out --plain")
        if device is None and "LOCAL_RANK" in os.environ and torch.cuda.is_available():  # under torchrun
            device = f"cuda:{os.environ['LOCAL_RANK']}"
        batch_size = check_batch_size(batch_size)
        model, tokenizer = load(name, device, dtype, quantize, trainable=False, **more)
        if save_to is not None:
            save(model, tokenizer, save_to)
        if plain:
            return Backend(tokenizer, lambda prompts: run_plain(model, tokenizer, prompts, Request(), batch_size or 32))
        engine = Engine(model, tokenizer, batch_size, max_memory)
        return Backend(tokenizer, engine.run, engine.stream)

    return start
