"""From a name to a model and its tokenizer."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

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
    tokenizer: one to use in place of the model's own. `save(model, tokenizer, folder)` is the way back.
    """
    if quantize is None:
        model, tokenizer = load_pair(name, device, dtype, revision, adapter, tokenizer, quiet=quiet)
    else:
        from engine.quantize import quantize_head, quantizer

        model, tokenizer = load_pair(name, device, dtype, revision, adapter, tokenizer, quantizer(quantize), quiet)
        quantize_head(model)
    if trainable is False and not isinstance(name, nn.Module):
        model.requires_grad_(False)
    return model, tokenizer
