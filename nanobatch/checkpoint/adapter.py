"""A PEFT LoRA, merged into the weights as they are read: W + (alpha / r) B A. It then costs nothing to run."""

import math
import re
from collections.abc import Collection
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from nanobatch.checkpoint.files import ADAPTER_CONFIG, ADAPTER_FILES, damaged, read_json, uninterrupted, unpickle
from nanobatch.model import Json, Key, standard_name
from nanobatch.models.families import NOT_TEXT

# The name of one of its tensors: a module of the base model, and a part for it. "weight" and "bias" replace the base's.
TENSOR = re.compile(
    r"(?:base_model\.model\.)?(.+?)\."
    r"(lora_[AB]\.weight|lora_embedding_[AB]|lora_magnitude_vector|(?:base_layer\.)?(?:weight|bias))"
)
VARIANTS = ("alora_invocation_tokens", "layer_replication", "lora_bias", "target_parameters", "trainable_token_indices")
HARMLESS = ("use_rslora", "use_dora", "runtime_config", "eva_config", "corda_config", "loftq_config", "lora_ga_config")
PLAIN: dict[str, list[object]] = {
    "peft_type": ["LORA"],
    "task_type": ["CAUSAL_LM", None],
    "init_lora_weights": [None, True, False, "gaussian", "eva", "orthogonal"],  # "pissa" and others change the base
}
USE_PEFT = "merge it with peft's merge_and_unload, or pass peft's model itself to load"
WRONG_BASE = "use the base model that it was trained on"


class Adapter:
    def __init__(self, folder: Path) -> None:
        self.folder, self.settings = folder, read_settings(folder)
        self.paths: dict[str, str] = {}  # module, in one standard spelling -> as PEFT spelled it
        self.parts: dict[str, dict[str, Tensor]] = {}
        for name, tensor in read_tensors(folder).items():
            if ".original_module." in name:  # of a module that is trained whole, and so no longer used
                continue
            if not (match := TENSOR.fullmatch(name.replace(".modules_to_save.", "."))):
                raise ValueError(f"the adapter {folder} has the tensor {name}, which no plain LoRA has; {USE_PEFT}")
            module = standard_name(match[1])
            if module.startswith(NOT_TEXT):  # the usual targets match layers there too
                continue
            self.paths[module] = match[1]
            self.parts.setdefault(module, {})[match[2]] = tensor
        if not self.parts:
            raise ValueError(f"the adapter {folder} has no tensors; save it again, or download it again")

    def check_fits(self, parameters: Collection[str]) -> None:
        """Each of its tensors must find its place among the base model's, or it would be lost without a word."""
        for module, parts in self.parts.items():
            for part in parts:
                if (name := f"{module}.{'bias' if part.endswith('bias') else 'weight'}") not in parameters:
                    raise ValueError(f"the adapter {self.folder} changes {name}, which this model lacks; {WRONG_BASE}")

    def changes(self, name: str) -> bool:
        return name.rpartition(".")[0] in self.parts

    def share_base(self, embed: str, head: str) -> None:
        """Under a LoRA, PEFT saves the base matrix of a tied embedding and head once, and it stands for both."""
        for source, target in (embed, head), (head, embed):
            if (base := self.parts.get(source, {}).get("base_layer.weight")) is not None:
                self.parts.setdefault(target, {}).setdefault("base_layer.weight", base)

    def replacement(self, name: str) -> Tensor | None:
        """The adapter's own copy of a parameter, which it trained whole or gave more tokens."""
        module, _, kind = name.rpartition(".")
        parts = self.parts.get(module, {})
        return parts.get(kind, parts.get(f"base_layer.{kind}"))

    def merged(self, name: str, weight: Tensor, transposed: bool) -> Tensor:
        """A parameter of the base model with the adapter in it. transposed: it is stored as (in, out)."""
        module, _, kind = name.rpartition(".")
        if (replacement := self.replacement(name)) is not None:
            weight = replacement
        lora = {part.removeprefix("lora_"): x for part, x in self.parts.get(module, {}).items() if "lora_" in part}
        if kind != "weight" or not lora:
            return weight
        if set(lora) == {"embedding_A", "embedding_B"}:
            A, B, transposed = lora["embedding_A"], lora["embedding_B"], True  # an embedding is stored as (in, out) too
        elif set(lora) == {"A.weight", "B.weight", *(["magnitude_vector"] if self.settings.get("use_dora") else [])}:
            A, B = lora["A.weight"], lora["B.weight"]  # (r, in), (out, r)
        else:
            raise ValueError(
                f"the adapter {self.folder} has no plain LoRA for {module}, but {sorted(lora)}; {USE_PEFT}"
            )

        r, alpha = self.setting(module, "rank_pattern", "r"), self.setting(module, "alpha_pattern", "lora_alpha")
        wide = torch.promote_types(weight.dtype, torch.float32)  # the sum is rounded once, to the model's dtype
        W = (weight.T if transposed else weight).to(wide)  # (out, in)
        if (*A.shape, *B.shape) != (r, W.shape[-1], len(W), r):
            shapes = f"{tuple(B.shape)} x {tuple(A.shape)} for a matrix of {tuple(W.shape)} and a rank of {r:g}"
            raise ValueError(f"the adapter {self.folder} does not fit {module}: it has {shapes}; {WRONG_BASE}")
        W = W.addmm(B.to(wide), A.to(wide), alpha=alpha / (math.sqrt(r) if self.settings.get("use_rslora") else r))
        if "magnitude_vector" in lora:  # DoRA learns each row's length apart from its direction
            W *= (lora["magnitude_vector"].to(wide) / W.norm(dim=1))[:, None]
        return W.T if transposed else W

    def setting(self, module: str, patterns: str, default: str) -> float:
        """A module's rank or alpha: that of the first pattern to match the end of its name, else the common one."""
        special = (self.settings.get(patterns) or {}).items()
        matching = (value for pattern, value in special if re.fullmatch(rf"(.*\.)?({pattern})", self.paths[module]))
        return float(next(matching, self.settings[default]))


def read_settings(folder: Path) -> Json:
    path = folder / ADAPTER_CONFIG
    if not path.is_file():
        raise FileNotFoundError(f"{folder} has no {ADAPTER_CONFIG}; give the folder that PEFT's save_pretrained wrote")
    raw = read_json(path)
    for key, value in ({"peft_type": None} | raw).items():
        is_switch = key in VARIANTS or (re.match(r"use_|.*_config$", key) and key not in HARMLESS)
        if (is_switch and value) or value not in PLAIN.get(key, [value]):
            raise ValueError(f"the adapter {folder} has {key}={value!r:.40}, which cannot be merged here; {USE_PEFT}")
    try:
        return raw | {"r": Key("r", int, 8).read(raw), "lora_alpha": Key("lora_alpha", float, 8, True).read(raw)}
    except ValueError as error:
        raise ValueError(f"{path}: {error}; mend it or download it again") from None


def read_tensors(folder: Path) -> dict[str, Tensor]:
    path = next((folder / name for name in ADAPTER_FILES if (folder / name).is_file()), None)
    if path is None:
        raise FileNotFoundError(f"the adapter {folder} has no weights; it needs {' or '.join(ADAPTER_FILES)}")
    try:
        with uninterrupted():
            tensors = load_file(path) if path.suffix == ".safetensors" else unpickle(path)
    except Exception as error:  # each format's parser has errors of its own
        raise damaged(path, error) from error
    return {name: tensor.clone() for name, tensor in tensors.items()}  # or the model would change if the file did
