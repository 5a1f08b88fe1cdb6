"""`load`: choose the network, ours or transformers', and find the tokenizer that goes with it."""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, cast

import torch
from torch import nn

from nanobatch.checkpoint.adapter import Adapter
from nanobatch.checkpoint.bridge import Bridged
from nanobatch.checkpoint.devices import parse_devices, parse_dtype
from nanobatch.checkpoint.files import TEMPLATES, holds, read_json
from nanobatch.checkpoint.foreign import foreign_config, foreign_tokenizer, read_foreign
from nanobatch.checkpoint.forms import read_for_engine
from nanobatch.checkpoint.hub import TOKENIZER_FILES, find_checkpoint
from nanobatch.checkpoint.probe import bridge
from nanobatch.checkpoint.reader import locate, reading
from nanobatch.checkpoint.replacing import kept_whole
from nanobatch.checkpoint.saving import note_origin
from nanobatch.model import Json, Transformer, Unsupported
from nanobatch.tokenizer import Tokenizer, load_tokenizer
from nanobatch.warn import warn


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

    quantize: "int16", "int8" or "int4". revision: a branch, tag or commit on the Hub.
    adapter: a PEFT LoRA, which is merged. tokenizer: one to use in place of the model's own. quiet: no progress bar.
    trainable: False freezes the weights, and on a CPU holds them once, packed for its kernels. By default a model is
    trainable unless it was saved packed. `save(model, tokenizer, folder)` is the way back.
    """
    if quantize not in (None, "auto", "int16", "int8", "int4"):
        raise ValueError(f"quantize must be int16, int8 or int4, not {quantize!r}")
    if not isinstance(trainable, bool | None):
        raise ValueError(f"trainable must be True or False, not {trainable!r}")
    dtype = None if dtype is None else parse_dtype(dtype)
    if isinstance(name, nn.Module):
        quantize = None if quantize == "auto" else quantize
        for option, value in {"quantize": quantize, "revision": revision, "adapter": adapter}.items():
            if value is not None:
                raise ValueError(f"a model in memory is used as it is, so it cannot take {option}; load it by name")
        return live_pair(name, device, dtype, tokenizer)
    if not isinstance(name, str | Path):
        raise ValueError(f"cannot load a {type(name).__name__}; give a Hub name, a folder or a transformers model")

    devices = parse_devices(device)
    with kept_whole(adapter if isinstance(adapter, str | Path) else name):  # a save to the folder waits
        folder, lora = locate(name, revision, adapter)
    model: nn.Module
    with kept_whole(folder), reading(devices):
        try:
            model = read_for_engine(folder, lora, devices, dtype, quantize, trainable, quiet)
        except Unsupported as reason:
            config = foreign_config(folder, reason)
            if len(devices) > 1:
                raise ValueError(f"{name} runs on transformers' modules, which cannot take several devices") from None
            model = read_foreign(folder, config, lora, devices[0], dtype, quantize, trainable)
            warn(f"nanobatch lacks this {config.model_type} model, so it runs on transformers' own modules")
            if tokenizer is None and not (folder / "tokenizer.json").is_file():
                tokenizer = foreign_tokenizer(name, revision)
        vars(model)["is_frozen"] = trainable is False  # so the engine need not watch its weights for changes
        note_origin(model, folder, has_adapter=lora is not None)
        return cast(Transformer, model), find_tokenizer(tokenizer, folder, lora)


def way_of(model: nn.Module) -> str:
    """Which of the three ways runs a model that `load` gave."""
    return model.way if isinstance(model, Bridged) else "ours"


def live_pair(
    live: nn.Module, device: str | torch.device | None, dtype: torch.dtype | None, tokenizer: Any
) -> tuple[Transformer, Tokenizer]:
    model = bridge(live)
    if (device is not None and parse_devices(device) != [model.device]) or dtype not in (None, model.hf.dtype):
        where = f"this one is on {model.device} in {model.hf.dtype}"
        raise ValueError(f"a model in memory is used as it is, and {where}; call its .to() first")
    if tokenizer is None and not (tokenizer := model.hf.name_or_path):
        raise ValueError("this model does not say where its tokenizer is; call load(model, tokenizer=...)")
    configs = model.hf.generation_config, model.hf.config.get_text_config()
    ends = [{key: getattr(config, key, None) for key in ("eos_token_id", "bos_token_id")} for config in configs]
    return cast(Transformer, model), as_tokenizer(tokenizer, ends)


def find_tokenizer(given: Any, folder: Path, adapter: Adapter | None) -> Tokenizer:
    """The one that was given, else the one that an adapter was saved with, else the model's."""
    spare = None
    if given is None and adapter is not None and holds(adapter.folder, ("tokenizer.json", "tokenizer_config.json")):
        given, spare = adapter.folder, folder
    if given is None or given == folder:
        return load_tokenizer(folder)
    paths = folder / "generation_config.json", folder / "config.json"
    return as_tokenizer(given, [read_json(path) if path.is_file() else {} for path in paths], spare)


def as_tokenizer(given: Any, configs: list[Json], spare: Path | None = None) -> Tokenizer:
    """Ours, from ours, transformers', a folder or a Hub name.

    configs: the model's generation config and its config, which say what ids end a text.
    spare: a folder whose tokenizer.json will do if `given` has none.
    """
    if isinstance(given, Tokenizer):
        return given
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if isinstance(given, str | Path):
            source = find_checkpoint(given, weights=False)
            for file in (*TOKENIZER_FILES, TEMPLATES):
                if (source / file).exists():
                    (shutil.copytree if file == TEMPLATES else shutil.copyfile)(source / file, folder / file)
        elif hasattr(given, "save_pretrained"):
            given.save_pretrained(folder)
        else:
            raise ValueError(f"a {type(given).__name__} is no tokenizer; give transformers', a folder or a Hub name")
        if spare is not None and not holds(folder, ("tokenizer.json",)):
            shutil.copyfile(spare / "tokenizer.json", folder / "tokenizer.json")
        for file, config in zip(("generation_config.json", "config.json"), configs, strict=True):
            (folder / file).write_text(json.dumps(config))
        try:
            return load_tokenizer(folder)
        except (ValueError, FileNotFoundError) as error:
            shown = given if isinstance(given, str | Path) else type(given).__name__
            raise ValueError(str(error).replace(scratch, str(shown))) from None
