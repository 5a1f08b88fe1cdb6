"""A checkpoint of a family that we lack, read by transformers. bridge.py or own_cache.py then runs it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from nanobatch.checkpoint.adapter import Adapter
from nanobatch.checkpoint.bridge import Bridged
from nanobatch.checkpoint.devices import DTYPES, native_dtype
from nanobatch.checkpoint.files import WEIGHT_FILES, gist, holds, quantised_ways, read_json, weight_files
from nanobatch.checkpoint.foreign_packing import PackedWeight, pack_weights, stored_in, unpacked_state
from nanobatch.checkpoint.probe import bridge, refused
from nanobatch.checkpoint.weights import MISMATCH, Weights
from nanobatch.kernels.build import library
from nanobatch.kernels.quantize import int16_is_faster
from nanobatch.model import Unsupported, standard_name
from nanobatch.warn import warn

ROUNDING = {None: 0.0, 16: 2**-12, 8: 2**-7, 4: 2**-7}  # bits of a weight -> how coarsely a layer's inputs are rounded


def foreign_config(folder: Path, reason: Unsupported) -> Any:
    """transformers' config for the checkpoint, unless that alone shows that the model cannot run here."""
    raw, lacking = read_json(folder / "config.json"), str(reason).partition("; ")[0]
    quantised = raw.get("quantization_config")
    is_mxfp4 = isinstance(quantised, dict) and quantised.get("quant_method") == "mxfp4"  # gpt-oss comes only so
    if quantised and not is_mxfp4 and not is_in_floats(folder):  # merging an adapter leaves the key behind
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
    if raw.get("rope_scaling") and (base := (raw.get("rope_parameters") or {}).get("rope_theta")):
        config.rope_parameters["rope_theta"] = raw["rope_scaling"].get("rope_theta", base)  # transformers forgets it
    for part in config, config.get_text_config():
        vars(part).pop("quantization_config", None)
    if is_mxfp4:
        config.quantization_config = raw["quantization_config"] | {"dequantize": True}
    if config.is_encoder_decoder or model_class(config) is None:
        raise refused(config.model_type, "is no causal language model")
    return config


def stored_dtypes(folder: Path) -> Iterator[torch.dtype]:
    """Of the matrices. config.json may name no dtype, or the one that the model was trained in."""
    weights = Weights(folder)
    return (tensor.dtype for tensor in map(weights.read, weights.places) if tensor.dim() > 1)


def is_in_floats(folder: Path) -> bool:
    return holds(folder, WEIGHT_FILES) and all(dtype in DTYPES.values() for dtype in stored_dtypes(folder))


def model_class(config: Any) -> Any:
    """Some text models come only beside a vision tower."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

    mappings = MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return next((classes[type(config)] for classes in mappings if type(config) in classes), None)


def read_foreign(
    folder: Path,
    config: Any,
    adapter: Adapter | None,
    device: torch.device,
    dtype: torch.dtype | None,
    quantize: str | None,
    trainable: bool | None,
) -> Bridged:
    has_kernels = device.type == "cpu" and dtype != torch.float64 and library() is not None
    if quantize == "auto":
        is_16_bit = next(stored_dtypes(folder), None) in (torch.bfloat16, torch.float16)
        quantize = "int16" if is_16_bit and has_kernels and dtype is None and int16_is_faster() else None
    if quantize and not has_kernels:
        warn("quantised weights are fast only on the CPU's kernels; here they save memory, but are many times slower")
    if dtype is None:
        dtype = config.dtype if device.type != "cpu" and config.dtype in DTYPES.values() else torch.float32
        dtype = native_dtype(dtype, device, config.model_type)
    bits = None if quantize is None else int(quantize.removeprefix("int"))
    packs_floats = trainable is False and has_kernels

    with silenced():
        hf = from_pretrained(folder, config, dtype, is_mapped=bool(bits or packs_floats))
        if adapter is not None and not getattr(hf, "peft_config", None):  # it applies one beside the weights by itself
            merge(adapter, hf, dtype)
        if bits or packs_floats:
            pack_weights(hf, dtype, bits, packs_floats)
        return bridge(hf.to(device), ROUNDING[bits]).eval().requires_grad_(trainable is not False)


def from_pretrained(folder: Path, config: Any, dtype: torch.dtype, is_mapped: bool) -> Any:
    """is_mapped: leave the matrices in their files, and in the dtype that they have there."""
    from transformers import GenerationConfig

    files, kind = weight_files(folder), model_class(config)
    if leaves_towers := kind.config_class is config.sub_configs.get("text_config"):
        config = config.get_text_config()
    options: dict[str, Any] = {"config": config, "dtype": dtype, "trust_remote_code": False}
    options["key_mapping"] = {r"^_orig_mod\.": ""}  # torch.compile's prefix
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # the default leaves the cap out
    if is_mapped and hasattr(config, "rescale_every"):
        config.rescale_every = 0  # or RWKV divides its weights in place, which packed ones do not allow
    is_mapped &= all(path.suffix == ".safetensors" for path in files) and not hasattr(config, "quantization_config")
    with one_line_errors(f"cannot read {folder}"):
        if is_mapped:
            options["state_dict"] = {name: stored for path in files for name, stored in stored_in(path).items()}
            if (folder / "generation_config.json").is_file():
                options["generation_config"] = GenerationConfig.from_pretrained(folder)
        loaded: Any = kind.from_pretrained(
            None if is_mapped else folder, output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
    hf, notes = loaded
    # transformers fills such gaps with random numbers, and goes on.
    for problem, key in ("lacks the weight", "missing_keys"), ("has another shape for", "mismatched_keys"):
        if notes[key]:
            raise ValueError(f"{folder} {problem} {min(notes[key])}; {MISMATCH}")
    if (unused := notes["unexpected_keys"]) and not leaves_towers:
        warn(f"{folder} has weights that the model does not use, such as {min(unused)}")
    return hf


@torch.no_grad()
def merge(adapter: Adapter, hf: Any, dtype: torch.dtype) -> None:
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
                setattr(module, kind, nn.Parameter(new.to(dtype).contiguous()))  # a new one, which unties the head
    hf.config.tie_word_embeddings = hf.get_input_embeddings().weight is hf.get_output_embeddings().weight


def write_foreign(model: Bridged, folder: Path) -> None:
    """Of a PEFT model, this writes the adapter."""
    is_packed = any(isinstance(module, PackedWeight) for module in model.modules())
    options = {"state_dict": unpacked_state(model.hf)} if is_packed else {}
    getattr(model.live, "save_pretrained", model.hf.save_pretrained)(str(folder), **options)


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
    """Make one line of whatever transformers raises."""
    try:
        with silenced():
            yield
    except Exception as error:
        raise ValueError(f"{context}, and transformers says: {gist(error)}") from error


@contextmanager
def silenced() -> Iterator[None]:
    """Without transformers' tables, progress bars and advice."""
    from transformers import logging

    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()
