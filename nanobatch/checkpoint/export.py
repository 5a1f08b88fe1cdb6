"""A Transformer's config.json and weights, as a checkpoint has them: weights.py's steps backwards."""

import shutil
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from nanobatch.checkpoint.files import PACKED_KEY, write_json
from nanobatch.checkpoint.packed_format import write_packed
from nanobatch.checkpoint.reader import empty_model
from nanobatch.checkpoint.weights import stacked_rows
from nanobatch.model import Config, Family, Json, Key, Transformer, find_family, make_config, stored_names
from nanobatch.models.gemma4 import GemmaConfig
from nanobatch.models.variants import WideRMSNorm

# By the embedding's name.
PREFIXES = {"wte": "transformer.", "word_embeddings": "transformer.", "embed_in": "gpt_neox."}


def write_model(model: Transformer, folder: Path) -> None:
    shapes, expected = shapes_of(model), shapes_of(empty_model(model.config))
    if odd := [name for name in expected | shapes if shapes.get(name) != expected.get(name)]:
        cure = "a rebuilt model has no form that can be read back, so save it before it is changed"
        raise ValueError(f"cannot save this model, as its {odd[0]} is not what its config describes; {cure}")
    config = replace(model.config, tied=matrix_of(model.head) is matrix_of(model.embed))
    raw, family = as_json(config)
    if any(map(is_packed, model.modules())):
        write_json(folder / "config.json", raw | write_packed(model, config.tied, folder))
        return

    dtype = model.embed.weight.dtype
    tensors: dict[str, Tensor] = {}
    for name, tensor in model.state_dict().items():
        if isinstance(model.get_submodule(name.rpartition(".")[0]), WideRMSNorm):
            tensor = (tensor - 1 if getattr(config, "offset_norms", False) else tensor).to(dtype)
        if name != "head.weight" or not config.tied:
            tensors |= stored_form(name, tensor, family, config)
    if isinstance(config, GemmaConfig):
        tensors = as_gemma4_stores(tensors, config)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    write_json(folder / "config.json", raw | {"dtype": str(dtype).removeprefix("torch.")})
    shutil.copymode(folder / "config.json", folder / "model.safetensors")  # which is written for its owner alone


def is_packed(module: nn.Module) -> bool:
    """Whether it is a layer of kernels/packed.py."""
    return hasattr(module, "panels")


def matrix_of(module: nn.Module) -> object:
    return module.panels if is_packed(module) else module.weight


def shapes_of(model: Transformer) -> dict[str, Any]:
    """The shape of each weight. A packed layer counts as the matrix that it stands for."""
    state = model.state_dict()
    shapes: dict[str, Any] = {name: tuple(x.shape) if x.is_floating_point() else None for name, x in state.items()}
    for path, module in model.named_modules(remove_duplicate=False):
        if is_packed(module):
            for name in module.state_dict().keys() - {"bias"}:
                del shapes[f"{path}.{name}"]
            shapes[f"{path}.weight"] = module.out_features, module.in_features
    return shapes


def as_json(config: Config) -> tuple[Json, Family]:
    """The config.json that the model came with, brought up to date with its Config and with transformers' names."""
    if not config.source:
        raise ValueError("cannot save a model whose Config belongs to no family; start from a loaded model's config")
    family = find_family(config.source)
    raw = {key: value for key, value in config.source.items() if key not in ("auto_map", PACKED_KEY)}
    if "torch_dtype" in raw:
        raw.setdefault("dtype", raw.pop("torch_dtype"))
    loaded, is_old = make_config(raw, family), raw.pop("old_model_type", None)
    changed = {f.name for f in fields(config) if getattr(config, f.name) != getattr(loaded, f.name)}
    for setting, key in family.settings.items():
        if isinstance(key, Key):
            names = key.spellings.split()
            name = next((name for name in names if name in raw), names[0])
            if setting in changed or setting == "n_kv_heads":  # its default differs from version to version
                raw[name] = getattr(config, setting)
            if is_old and name in raw:
                raw[names[0]] = raw.pop(name)
    if is_old:
        raw.pop("architectures", None)

    again = make_config(raw, family)
    if lost := [f.name for f in fields(config) if f.compare and getattr(config, f.name) != getattr(again, f.name)]:
        raise ValueError(f"cannot save this model, as a {raw['model_type']} config cannot say its {lost[0]}")
    return raw, family


def stored_form(parameter: str, tensor: Tensor, family: Family, config: Config) -> dict[str, Tensor]:
    """A parameter as transformers' checkpoints have it. Most are views, so saving needs little memory."""
    H, KV, D = config.n_heads, config.n_kv_heads, config.head_dim
    if family.grouped_qkv and ".qkv." in parameter:  # q q q q k k v v -> q q k v q q k v
        groups = [part.unflatten(0, (KV, -1)) for part in tensor.split_with_sizes([H * D, KV * D, KV * D])]
        tensor = torch.cat(groups, dim=1).flatten(0, 1)
    if family.transposed and parameter.startswith("blocks.") and tensor.dim() == 2:
        tensor = tensor.T
    embed, names = family.names["embed"], stored_names(parameter, family)
    if parameter == "head.weight":
        names = ["embed_out.weight"] if embed == "embed_in" else names
    else:
        names = [PREFIXES.get(embed, "model.") + name for name in names]
    if embed == "word_embeddings" and config.parallel and getattr(config, "parallel_norms", 2) == 2:  # Falcon 40B
        names = [n.replace("input_layernorm", "ln_attn").replace("post_attention_layernorm", "ln_mlp") for n in names]
    parts = tensor.split_with_sizes(stacked_rows(len(names), tensor.shape, config))
    return {name: part.contiguous() for name, part in zip(names, parts, strict=True)}


def as_gemma4_stores(tensors: dict[str, Tensor], config: GemmaConfig) -> dict[str, Tensor]:
    """transformers reads its experts only as two tensors for each layer."""
    for experts in (f"model.layers.{layer}.experts" for layer in range(config.n_layers) if config.n_experts):
        for kinds in ("gate", "up"), ("down",):
            each = [tensors.pop(f"{experts}.{i}.{kind}_proj.weight") for i in range(config.n_experts) for kind in kinds]
            tensors[f"{experts}.{'_'.join(kinds)}_proj"] = torch.cat(each).unflatten(0, (config.n_experts, -1))
    return {name.replace("layer_scalar.weight", "layer_scalar"): tensor for name, tensor in tensors.items()}
