"""A checkpoint of a family that model.py lacks, read by transformers. bridge.py then runs it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from nanobatch.checkpoint.adapter import Adapter
from nanobatch.checkpoint.bridge import Bridged, Refusal
from nanobatch.checkpoint.devices import DTYPES, native_dtype
from nanobatch.checkpoint.files import gist, quantised_ways, read_json, standard_name, weight_files
from nanobatch.checkpoint.probe import bridge, check_kind, refused
from nanobatch.checkpoint.weights import MISMATCH
from nanobatch.model import Unsupported


def foreign_config(folder: Path, reason: Unsupported) -> Any:
    """transformers' config for the checkpoint, unless that alone shows that the model cannot run here."""
    raw, lacking = read_json(folder / "config.json"), str(reason).partition("; ")[0]
    if raw.get("quantization_config"):
        raise ValueError(f"{folder} is quantised (it has a quantization_config); {quantised_ways()}")
    try:
        import transformers
    except ImportError:
        raise ValueError(f"{lacking}; run `pip install transformers`, whose modules can then stand in") from None
    if raw["model_type"] not in transformers.CONFIG_MAPPING:
        cure = "a newer transformers may have it, but code in a model's repository is never run"
        raise ValueError(f"{lacking}, nor by transformers {transformers.__version__}; {cure}")
    with one_line_errors(lacking):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    try:
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise Refusal("is no causal language model")
        check_kind(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config)
    except Refusal as cause:
        raise refused(config.model_type, cause) from None
    return config


def read_foreign(
    folder: Path, config: Any, adapter: Adapter | None, device: torch.device, dtype: torch.dtype | None
) -> Bridged:
    from transformers import AutoModelForCausalLM

    weight_files(folder)  # says so if they are missing
    if dtype is None:
        dtype = config.dtype if device.type != "cpu" and config.dtype in DTYPES.values() else torch.float32
        dtype = native_dtype(dtype, device, config.model_type)
    with one_line_errors(f"cannot read {folder}"):
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, trust_remote_code=False, output_loading_info=True, ignore_mismatched_sizes=True
        )
    hf, notes = loaded
    # transformers fills such gaps with random numbers, and goes on.
    for problem, key in ("lacks the weight", "missing_keys"), ("has another shape for", "mismatched_keys"):
        if notes[key]:
            raise ValueError(f"{folder} {problem} {min(notes[key])}; {MISMATCH}")
    if unused := notes["unexpected_keys"]:
        warnings.warn(f"{folder} has weights that the model does not use, such as {min(unused)}", stacklevel=2)
    if adapter is not None and not getattr(hf, "peft_config", None):  # it applies one beside the weights by itself
        merge(adapter, hf)
    return bridge(hf.to(device)).eval()


@torch.no_grad()
def merge(adapter: Adapter, hf: Any) -> None:
    names = {module: standard_name(name) for name, module in hf.named_modules()}
    embed, head = hf.get_input_embeddings(), hf.get_output_embeddings()
    adapter.check_fits({standard_name(name) for name, _ in hf.named_parameters(remove_duplicate=False)})
    if embed.weight is head.weight:
        adapter.share_base(names[embed], names[head])
    if (grown := adapter.replacement(f"{names[embed]}.weight")) is not None and len(grown) != len(embed.weight):
        hf.resize_token_embeddings(len(grown), mean_resizing=False)
    for path, module in hf.named_modules():
        for kind, old in list(module.named_parameters(recurse=False)):
            if adapter.changes(name := standard_name(f"{path}.{kind}")):
                new = adapter.merged(name, old, transposed=type(module).__name__ == "Conv1D")
                if new.shape != old.shape:
                    raise ValueError(f"the adapter {adapter.folder} has another shape for {name}; {MISMATCH}")
                setattr(module, kind, nn.Parameter(new.to(old.dtype).contiguous()))  # a new one, which unties the head
    hf.config.tie_word_embeddings = hf.get_input_embeddings().weight is hf.get_output_embeddings().weight


def foreign_tokenizer(name: str | Path, revision: str | None) -> Any:
    """For an older model without a tokenizer.json, such as OPT, transformers builds one from the files that it has."""
    from transformers import AutoTokenizer

    with one_line_errors(f"{name} has no tokenizer.json"):
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
    if len(tokenizer) < 256:  # given no files, it builds an empty one
        raise FileNotFoundError(f"{name} has no tokenizer.json; give a tokenizer, or save one into the folder")
    return tokenizer


@contextmanager
def one_line_errors(context: str) -> Iterator[None]:
    """Silence its tables and progress bars, and make one line of whatever it raises."""
    from transformers import logging

    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except Exception as error:
        raise ValueError(f"{context}, and transformers says: {gist(error)}") from error
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()
