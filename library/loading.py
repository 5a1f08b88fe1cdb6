"""From a name to a model and its tokenizer."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from checkpoint.adapter import Adapter
from checkpoint.loading import Reader, read_model
from checkpoint.pair import load_pair
from model import Transformer
from tokenizer import Tokenizer


def load(
    name: str | Path | nn.Module,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    quantize: str | None = None,
    *,
    revision: str | None = None,
    adapter: str | Path | None = None,
    tokenizer: Any = None,
    trainable: bool | None = None,
    quiet: bool = False,
) -> tuple[Transformer, Tokenizer]:
    """A model and its tokenizer, from a Hugging Face name, a folder, or a transformers model that is in memory.

    quantize: "int8" or "int4". revision: a branch, tag or commit on the Hub. adapter: a PEFT LoRA, which is merged.
    tokenizer: one to use in place of the model's own. quiet: no progress bar.
    trainable: False freezes the weights, and on a CPU holds them once, packed for its kernels. By default a model is
    trainable unless it was saved packed. `save(model, tokenizer, folder)` is the way back.
    """
    if quantize not in (None, "int8", "int4"):
        raise ValueError(f"quantize must be int8 or int4, not {quantize!r}")
    if not isinstance(trainable, bool | None):
        raise ValueError(f"trainable must be True or False, not {trainable!r}")
    read = partial(read_ours, quantize=quantize, trainable=trainable, quiet=quiet)
    model, tokenizer = load_pair(name, device, dtype, quantize, revision, adapter, tokenizer, read)
    if trainable is False and not isinstance(name, nn.Module):  # a model in memory is its owner's
        model.requires_grad_(False)
    return model, tokenizer


def read_ours(
    folder: Path,
    adapter: Adapter | None,
    devices: list[torch.device],
    dtype: torch.dtype | None,
    quantize: str | None,
    trainable: bool | None,
    quiet: bool,
) -> Transformer:
    """A checkpoint of one of model.py's families. If engine/ has been deleted, its layers stay ordinary ones."""
    try:
        from engine.loading import read_for_engine
    except ModuleNotFoundError:
        if quantize is not None:
            raise
        return read_model(Reader(folder, adapter, devices, dtype, quiet))
    return read_for_engine(folder, adapter, devices, dtype, quantize, trainable, quiet)
