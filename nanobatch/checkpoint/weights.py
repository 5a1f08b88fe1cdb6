"""A checkpoint's tensors, laid out as model.py has them. Whatever is missing, spare or damaged is an error."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from nanobatch.checkpoint.adapter import Adapter
from nanobatch.checkpoint.devices import DTYPES
from nanobatch.checkpoint.files import PACKED_FILE, damaged, quantised_ways, unpickle, weight_files
from nanobatch.checksums import edited
from nanobatch.model import Config, Family, Json, Transformer, arrange, standard_name, stored_names
from nanobatch.models.families import NOT_TEXT

JUNK = re.compile(r"(^|\.)((attn|attention)\.(masked_)?bias|rotary_emb\.inv_freq)$")  # saved masks and RoPE tables
QUANTISED = re.compile(r"\.(qweight|scales|absmax|SCB|weight_scale(_inv)?)$")  # of GPTQ, AWQ, MLX, bitsandbytes, FP8
STACKED_EXPERTS = re.compile(r"(.*\bexperts)\.(gate_up|down)_proj")  # all of a layer's in one tensor (E, out, in)
FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
MISMATCH = "check that config.json and the weights belong to the same causal language model"


class Weights:
    """A checkpoint's tensors, read one at a time so that loading needs little more memory than the model does."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.places: dict[str, tuple[Path, str]] = {}  # name in one standard spelling -> file, name in the file
        self.pieces: dict[str, tuple[int, slice]] = {}  # of those that are only a part of the tensor in that place
        self.headers: dict[Path, tuple[int, Json]] = {}  # where each safetensors file's data begins, and its tensors
        self.unpickled: dict[Path, dict[str, Tensor]] = {}  # what is left of each .bin file, which is read whole
        files = weight_files(folder)
        if folder / PACKED_FILE in files:
            raise ValueError(f"{folder / PACKED_FILE} is read only with the config.json that was saved beside it")
        self.mapped = all(path.suffix == ".safetensors" for path in files)
        for path, listed in files.items():
            try:
                names = listed if listed and not self.mapped else self.names_in(path)
            except Exception as error:  # each format's parser has errors of its own
                raise damaged(path, error) from error
            for stored in names:
                name = standard_name(stored)
                if not JUNK.search(name) and not name.startswith(NOT_TEXT):
                    self.places[name] = path, stored
        for match in filter(None, map(STACKED_EXPERTS.fullmatch, list(self.places))):
            self.unstack(*match.groups())

    def names_in(self, path: Path) -> list[str]:
        if not self.mapped:
            return list(self.unpickle(path))
        with safe_open(path, "np") as checked:
            names = list(checked.keys())
        with path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            self.headers[path] = 8 + size, json.loads(file.read(size))
        return names

    def unpickle(self, path: Path) -> dict[str, Tensor]:
        if path not in self.unpickled:
            self.unpickled[path] = unpickle(path)
        return self.unpickled[path]

    def unstack(self, experts: str, kinds: str) -> None:
        """Name each expert's matrices, as other checkpoints do."""
        shape = self.read(stacked := f"{experts}.{kinds}_proj").shape
        if len(shape) == 3:
            place, rows = self.places.pop(stacked), shape[1] // len(kinds.split("_"))
            for expert in range(shape[0]):
                for i, kind in enumerate(kinds.split("_")):
                    name = f"{experts}.{expert}.{kind}_proj.weight"
                    self.places[name], self.pieces[name] = place, (expert, slice(i * rows, (i + 1) * rows))

    def read(self, name: str) -> Tensor:
        path, stored = self.places[name]
        try:
            tensor = self.map(path, stored) if self.mapped else self.unpickle(path)[stored]
        except Exception as error:
            raise damaged(path, error) from error
        if tensor is None or tensor.dtype not in DTYPES.values():
            kind = self.headers[path][1][stored]["dtype"] if tensor is None else tensor.dtype
            raise ValueError(f"{name} in {self.folder} is {kind}, so it is quantised; {quantised_ways()}")
        return tensor[self.pieces[name]] if name in self.pieces else tensor

    def map(self, path: Path, stored: str) -> Tensor | None:
        """Its own bytes alone, which go when it does. safetensors would map the whole file, and parse it, for each."""
        data, header = self.headers[path]
        start, end = header[stored]["data_offsets"]
        if (dtype := FLOATS.get(header[stored]["dtype"])) is None:
            return None
        memory = np.memmap(str(path), np.uint8, "c", data + start, end - start)
        return torch.from_numpy(memory).view(dtype).view(header[stored]["shape"])

    def forget(self, name: str) -> None:
        path, stored = self.places.pop(name)
        if not self.mapped and (path, stored) not in self.places.values():
            self.unpickled.get(path, {}).pop(stored, None)


def settle_ends(config: Config, family: Family, weights: Weights, adapter: Adapter | None) -> Config:
    """A tied checkpoint may hold the embedding, the head or both. If they differ, or an adapter parts them, the model
    is not tied. An adapter may also bring more tokens."""
    (embed,), (head,) = stored_names("embed.weight", family), stored_names("head.weight", family)
    place = weights.places.get(embed) or weights.places.get(head)
    if config.tied and place:
        weights.places = {embed: place, head: place} | weights.places
        if adapter is not None:
            adapter.share_base(*(name.removesuffix(".weight") for name in (embed, head)))
        parted = adapter is not None and (adapter.changes(embed) or adapter.changes(head))
        if parted or not (weights.places[head] == place or torch.equal(weights.read(embed), weights.read(head))):
            config = replace(config, tied=False)
        else:
            weights.forget(head)
    if adapter is not None and (grown := adapter.replacement(embed)) is not None:
        config = replace(config, vocab_size=len(grown))
    return config


def check_names(model: Transformer, family: Family, weights: Weights) -> None:
    wanted = {name for parameter, _ in model.named_parameters() for name in stored_names(parameter, family)}
    found = set(weights.places)
    for layer, source in enumerate(getattr(model.config, "sources", ())):  # Gemma 4 has these even where it reads none
        spare = (f"layers.{layer}.self_attn.{name}.weight" for name in ("k_proj", "v_proj", "k_norm"))
        found.difference_update(spare if source != layer else ())
    if quantised := sorted(name for name in found - wanted if QUANTISED.search(name)):
        raise ValueError(f"{weights.folder} is quantised (it has {quantised[0]}); {quantised_ways()}")
    for problem, names in (("lacks the weight", wanted - found), ("has the unexpected weight", found - wanted)):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise ValueError(f"{weights.folder} {problem} {min(names)}{more}; {MISMATCH}")


def stacked_rows(n_parts: int, shape: torch.Size, config: Config) -> list[int]:
    """How many of a parameter's rows come from each of the tensors that are stacked in it: q k v, or gate and up."""
    heads = [config.n_heads, config.n_kv_heads, config.n_kv_heads]
    return [n * config.head_dim for n in heads] if n_parts == 3 else [shape[0] // n_parts] * n_parts


def read_parameter(
    weights: Weights, adapter: Adapter | None, parameter: str, shape: torch.Size, family: Family, config: Config
) -> list[Tensor]:
    """Take one parameter's tensors out of the checkpoint, merge the adapter, and check them for model.py.

    Those that are only stacked, such as q, k and v, stay apart, which saves a copy, unless `arrange` has been edited.
    """
    names = stored_names(parameter, family)
    transposed = family.transposed and parameter.startswith("blocks.") and len(shape) == 2
    parts = []
    for name, n_rows in zip(names, stacked_rows(len(names), shape, config), strict=True):
        part, origin = weights.read(name), weights.folder
        weights.forget(name)
        if adapter is not None and adapter.changes(name):
            part, origin = adapter.merged(name, part, transposed), adapter.folder
        expected = (shape[1], n_rows) if transposed else (n_rows, *shape[1:])
        if part.shape != expected:
            raise ValueError(f"{name} in {origin} has shape {tuple(part.shape)}, not {expected}; {MISMATCH}")
        parts.append(part)
    is_only_stacked = len(parts) > 1 and not family.transposed and not family.grouped_qkv
    return (
        parts
        if is_only_stacked and "arrange" not in edited("model.py")
        else [arrange(parameter, parts, family, config)]
    )
