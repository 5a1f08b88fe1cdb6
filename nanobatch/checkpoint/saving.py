"""`save`: a model and its tokenizer into a folder."""

import json
from pathlib import Path

from safetensors import SafetensorError
from torch import nn

from nanobatch.checkpoint.bridge import Bridged
from nanobatch.checkpoint.export import write_model
from nanobatch.checkpoint.files import ADAPTER_CONFIG, gist, write_json
from nanobatch.checkpoint.replacing import replacing
from nanobatch.model import (
    Transformer,
)
from nanobatch.tokenizer import Tokenizer


def save(model: nn.Module, tokenizer: Tokenizer, folder: str | Path) -> None:
    """Write a model and its tokenizer into a folder. A checkpoint that is there stays whole until the new one is.

    A packed or quantised model is written as it is held, which only `load` reads. Any other, transformers reads too.
    """
    if not isinstance(tokenizer, Tokenizer) or not isinstance(model, Transformer | Bridged):
        raise ValueError("save takes the model and the tokenizer that load gave, and then a folder")
    folder = Path(folder).expanduser()
    if getattr(model, "quantised_from", None) == str(folder.resolve()):
        raise FileExistsError(f"{folder} has the weights that this model was quantised from; choose another folder")
    with replacing(folder) as scratch:
        try:
            if isinstance(model, Transformer):
                write_model(model, scratch)
            else:  # of a PEFT model, this writes the adapter
                getattr(model.live, "save_pretrained", model.hf.save_pretrained)(str(scratch))
            write_tokenizer(tokenizer, scratch)
        except (SafetensorError, OSError) as error:
            raise OSError(f"cannot write to {folder} ({gist(error)}); make room, or choose another folder") from error
        if (folder / ADAPTER_CONFIG).exists() and not (scratch / ADAPTER_CONFIG).exists():
            raise FileExistsError(f"{folder} has an adapter, which would be applied on loading; choose another folder")


def write_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    (folder / "tokenizer.json").write_text(tokenizer.source, encoding="utf-8")
    write_json(folder / "tokenizer_config.json", tokenizer.settings)
    path = folder / "generation_config.json"
    ends = {"eos_token_id": sorted(tokenizer.eos_ids) or None, "bos_token_id": tokenizer.bos_id}
    write_json(path, (json.loads(path.read_bytes()) if path.exists() else {}) | ends)
