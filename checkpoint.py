"""From a Hugging Face checkpoint, in a folder or on the Hub, to a Transformer with its weights.

    model = load_model("openai-community/gpt2")

Tensors are read one at a time and laid out as model.py has them. Whatever is missing, spare or damaged is an error.
"""

import json
import re
import textwrap
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors import safe_open
from torch import Tensor, nn

if TYPE_CHECKING or not __package__:
    from model import Config, Family, Json, Transformer, find_family, make_config
else:
    from .model import Config, Family, Json, Transformer, find_family, make_config

WEIGHT_FILES = (  # in order of preference
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
MAIN_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")
EXTRA_FILES = ("generation_config.json", "special_tokens_map.json", "chat_template.jinja")
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16, "float64": torch.float64}

PREFIX = re.compile(r"^(transformer|gpt_neox|model)\.")  # some checkpoints have it and some do not
JUNK = re.compile(r"(^|\.)((attn|attention)\.(masked_)?bias|rotary_emb\.inv_freq)$")  # saved masks and RoPE tables
SYNONYMS = {"embed_out": "lm_head", "ln_attn": "input_layernorm", "ln_mlp": "post_attention_layernorm"}
MISMATCH = "check that config.json and the weights belong to the same causal language model"


@torch.inference_mode(False)  # parameters made in a caller's inference mode could never be trained
def load_model(
    name: str | Path,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    convert: Callable[[nn.Linear], nn.Module] | None = None,
) -> Transformer:
    """Load a checkpoint from a folder or the Hugging Face Hub.

    device: by default CUDA where present, else the CPU. "cuda:0,cuda:1" shares the blocks out between devices.
    dtype: by default float32 on a CPU, and the checkpoint's own elsewhere.
    convert: replaces each linear layer of a block as soon as the block is read, for example to quantise it.
    """
    devices = parse_devices(device)
    dtype = None if dtype is None else parse_dtype(dtype)
    folder = find_checkpoint(name)
    raw, family, config = read_config(folder)
    dtype = dtype or default_dtype(raw, family, devices[0])
    weights = Weights(folder)
    config = settle_tie(config, family, weights)

    with torch.device("meta"):  # shapes without memory: random weights would only be thrown away
        model = Transformer(config)
    check_names(model, family, weights)

    def fill(module: nn.Module, prefix: str, device: torch.device) -> None:
        state = {}
        for key, empty in module.state_dict().items():
            tensor = read_parameter(weights, f"{prefix}.{key}", empty.shape, family, config)
            # What is mapped from a file is copied, or the model would change if the file did.
            tensor = tensor.to(device, dtype, copy=weights.mapped, memory_format=torch.contiguous_format)
            state[key] = tensor.contiguous()
        module.load_state_dict(state, assign=True)

    # The largest tensors go first, while there is most room for the copy that each needs in passing.
    for prefix, module in model.named_children():
        if module is not model.blocks and not (module is model.head and config.tied):
            fill(module, prefix, devices[0])
    if config.tied:
        model.head.weight = model.embed.weight
    for layer, block in enumerate(model.blocks):
        fill(block, f"blocks.{layer}", devices[layer * len(devices) // config.n_layers])
        if convert is not None:
            for path in ("attention.qkv", "attention.out", "mlp.up", "mlp.down"):
                block.set_submodule(path, convert(block.get_submodule(path)))  # type: ignore[arg-type]
    return model.eval()


class Weights:
    """A checkpoint's tensors, read one at a time so that loading needs little more memory than the model does."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.places: dict[str, tuple[Path, str]] = {}  # name in one standard spelling -> file, name in the file
        self.unpickled: dict[Path, dict[str, Tensor]] = {}  # what is left of each .bin file, which is read whole
        files = weight_files(folder)
        self.mapped = all(path.suffix == ".safetensors" for path in files)
        for path, listed in files.items():
            try:
                names = listed if listed and not self.mapped else self.names_in(path)
            except Exception as error:  # each format's parser has errors of its own
                raise damaged(path, error) from error
            for stored in names:
                name = ".".join(SYNONYMS.get(part, part) for part in PREFIX.sub("", stored).split("."))
                if not JUNK.search(name):
                    self.places[name] = path, stored

    def names_in(self, path: Path) -> list[str]:
        if not self.mapped:
            return list(self.unpickle(path))
        with safe_open(path, "pt") as file:
            return list(file.keys())

    def unpickle(self, path: Path) -> dict[str, Tensor]:
        if path not in self.unpickled:
            with warnings.catch_warnings(action="ignore"):
                state = torch.load(path, map_location="cpu", weights_only=True)  # or the file could run any code
            self.unpickled[path] = {str(name): tensor.detach() for name, tensor in state.items()}
        return self.unpickled[path]

    def read(self, name: str) -> Tensor:
        path, stored = self.places[name]
        try:
            if not self.mapped:
                return self.unpickle(path)[stored]
            with safe_open(path, "pt") as file:  # opened anew each time, so that its pages go when the tensor does
                tensor: Tensor = file.get_tensor(stored)
                return tensor
        except Exception as error:
            raise damaged(path, error) from error

    def forget(self, name: str) -> None:
        path, stored = self.places.pop(name)
        self.unpickled.get(path, {}).pop(stored, None)


def damaged(path: Path, error: Exception) -> ValueError:
    cause = "it holds something other than tensors" if "weights_only" in str(error) else gist(error)
    return ValueError(f"cannot read {path} ({cause}); if it is cut short or corrupt, delete it and download it again")


def stored_names(parameter: str, family: Family) -> list[str]:
    """What a checkpoint calls a parameter: blocks.3.mlp.down.weight -> [layers.3.mlp.down_proj.weight]."""
    *path, module, kind = parameter.split(".")
    block = f"{family.names['blocks']}.{path[1]}." if path else ""
    return [f"{block}{name}.{kind}" for name in family.names[module].split()]


def settle_tie(config: Config, family: Family, weights: Weights) -> Config:
    """A tied checkpoint may hold the embedding, the head or both. If it has both and they differ, it is not tied."""
    (embed,), (head,) = stored_names("embed.weight", family), stored_names("head.weight", family)
    if not config.tied or head not in weights.places:
        return config
    if embed not in weights.places:
        weights.places[embed] = weights.places.pop(head)
    elif torch.equal(weights.read(embed), weights.read(head)):
        weights.forget(head)
    else:
        return replace(config, tied=False)
    return config


def check_names(model: Transformer, family: Family, weights: Weights) -> None:
    wanted = {name for parameter, _ in model.named_parameters() for name in stored_names(parameter, family)}
    found = set(weights.places)
    for problem, names in (("lacks the weight", wanted - found), ("has the unexpected weight", found - wanted)):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise ValueError(f"{weights.folder} {problem} {min(names)}{more}; {MISMATCH}")


def read_parameter(weights: Weights, parameter: str, shape: torch.Size, family: Family, config: Config) -> Tensor:
    """Take one parameter out of the checkpoint and lay it out as the network has it."""
    H, KV, D = config.n_heads, config.n_kv_heads, config.head_dim
    names = stored_names(parameter, family)
    rows = [H * D, KV * D, KV * D] if len(names) == 3 else [shape[0] // len(names)] * len(names)
    parts = []
    for name, n_rows in zip(names, rows, strict=True):
        part = weights.read(name)
        weights.forget(name)
        if family.transposed and parameter.startswith("blocks.") and part.dim() == 2:
            part = part.T
        expected = (n_rows, *shape[1:])
        if part.shape != expected:
            raise ValueError(f"{name} in {weights.folder} has shape {tuple(part.shape)}, not {expected}; {MISMATCH}")
        if part.dtype not in DTYPES.values():
            raise ValueError(f"{name} in {weights.folder} is {part.dtype}; use a checkpoint that is not quantised")
        parts.append(part)

    if family.grouped_qkv and ".qkv." in parameter:  # q q k v q q k v -> q q q q k k v v
        groups = parts[0].unflatten(0, (KV, H // KV + 2, D))
        parts = [part.flatten(0, 2) for part in groups.split_with_sizes([H // KV, 1, 1], dim=1)]
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def find_checkpoint(name: str | Path) -> Path:
    """The folder of a model: `name` itself, or a Hub model's copy in the local cache, downloaded if need be."""
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        return folder
    if folder.is_file():
        raise NotADirectoryError(f"{name} is a file; give the folder that holds config.json and the weights")
    if isinstance(name, Path) or not is_hub_name(name):
        raise FileNotFoundError(f"no folder {str(name)!r}; give a folder, or a Hub name such as openai-community/gpt2")

    from huggingface_hub import errors, try_to_load_from_cache

    cached = [try_to_load_from_cache(name, file) for file in MAIN_FILES]  # a path, "known not to exist", or None
    if isinstance(cached[0], str) and None not in cached:
        with suppress(FileNotFoundError):  # a download that was interrupted
            weight_files(Path(cached[0]).parent)
            return Path(cached[0]).parent
    try:
        return download(name)
    except errors.GatedRepoError as error:
        raise PermissionError(f"{name} is gated; accept its terms on the Hub, then run `hf auth login`") from error
    except errors.RepositoryNotFoundError as error:
        cure = "check the name, or run `hf auth login` if it is private"
        raise FileNotFoundError(f"{name} is neither a folder nor a model on the Hub; {cure}") from error
    except ValueError:  # the model was refused, and the message says why
        raise
    except Exception as error:  # the Hub's HTTP client has errors of its own
        cure = "check the name, the network and the disk, or give a local folder"
        raise OSError(f"cannot download {name} ({gist(error)}); {cure}") from error


def is_hub_name(name: str) -> bool:
    # huggingface_hub is slow to import, and loading a folder does without it.
    from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

    try:
        validate_repo_id(name)
    except ValueError:
        return False
    return True


def download(name: str) -> Path:
    """Fetch the small files and then one format of the weights, so that a copy with weights is a complete one."""
    from huggingface_hub import errors, hf_hub_download, model_info

    offered = {file.rfilename for file in model_info(name, timeout=30).siblings or []}
    weights = next((file for file in WEIGHT_FILES if file in offered), None)
    if weights is None or "config.json" not in offered:
        raise ValueError(f"{name} lacks config.json or PyTorch weights; choose a model in the transformers format")
    folder = Path(hf_hub_download(name, "config.json")).parent
    read_config(folder)  # refuse a model now, not after gigabytes
    fetch = partial(hf_hub_download, name, revision=folder.name)  # every file from one commit
    for file in (*MAIN_FILES, *offered.intersection(EXTRA_FILES), weights):
        try:
            fetch(file)
        except errors.EntryNotFoundError:  # asking was still of use: the cache now knows that there is no such file
            if file in offered:
                raise
    if weights.endswith(".json"):
        for shard in read_index(folder / weights):
            fetch(shard.name)
    return folder


def weight_files(folder: Path) -> dict[Path, list[str]]:
    """Each file of weights, with the names of its tensors if an index lists them."""
    path = next((folder / name for name in WEIGHT_FILES if (folder / name).is_file()), None)
    if path is None:
        raise FileNotFoundError(f"{folder} has no weights; it needs one of {', '.join(WEIGHT_FILES)}")
    files = read_index(path) if path.suffix == ".json" else {path: []}
    for file in files:
        if not file.is_file():
            raise FileNotFoundError(f"{file} is missing, though {path.name} lists it; download the model again")
    return files


def read_index(path: Path) -> dict[Path, list[str]]:
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict):
        raise ValueError(f"{path} has no weight_map; download it again")
    shards: dict[Path, list[str]] = {}
    for name, shard in weight_map.items():
        if not isinstance(shard, str) or Path(shard).name != shard:
            raise ValueError(f"{path} lists the shard {shard!r}; shards must be files in the same folder")
        shards.setdefault(path.parent / shard, []).append(name)
    return shards


def read_config(folder: Path) -> tuple[Json, Family, Config]:
    path = folder / "config.json"
    if not path.is_file():
        raise FileNotFoundError(f"{folder} has no config.json; give the folder of a model in the transformers format")
    raw = read_json(path)
    try:
        family = find_family(raw)
        return raw, family, make_config(raw, family)
    except ValueError as error:
        raise ValueError(f"{path}: {error}; docs/models.md lists what can be loaded") from None


def read_json(path: Path) -> Json:
    try:
        raw = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON ({error}); mend it or download it again") from None
    if not isinstance(raw, dict):
        raise ValueError(f"{path} must hold a JSON object; mend it or download it again")
    return raw


def parse_devices(device: str | torch.device | None) -> list[torch.device]:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    devices = []
    for name in str(device).split(","):
        try:
            probe = torch.zeros(1, device=name.strip())
            probe.item()
        except Exception as error:  # each backend has its own way of saying that it is absent
            cure = "choose one that this machine has, such as cpu, cuda, cuda:1 or mps"
            raise ValueError(f"cannot use the device {name!r} ({gist(error)}); {cure}") from error
        devices.append(probe.device)
    return devices


def parse_dtype(dtype: str | torch.dtype) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise ValueError(f"cannot use the dtype {name!r}; choose one of {', '.join(DTYPES)}")
    return DTYPES[name]


def default_dtype(raw: Json, family: Family, device: torch.device) -> torch.dtype:
    if device.type == "cpu" or family.needs_float32:
        return torch.float32
    return DTYPES.get(str(raw.get("dtype") or raw.get("torch_dtype")), torch.float32)


def gist(error: Exception) -> str:
    """The first sentence of another library's error."""
    return textwrap.shorten(re.split(r"\n|\. ", str(error).strip())[0], 120) or type(error).__name__
