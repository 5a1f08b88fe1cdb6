"""The files in a model's folder: where its weights are, and what to say of a damaged one."""

import json
import re
import signal
import textwrap
import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor

from nanobatch.kernels.memory import is_out_of_memory
from nanobatch.model import Json
from nanobatch.tokenizer import read_json as read_json

PACKED_FILE, PACKED_KEY = "packed.safetensors", "nanobatch"  # a packed model's weights, and its part of config.json
WEIGHT_FILES = (  # in order of preference
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    PACKED_FILE,
)
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")  # the second is a multimodal model's processor's
TEMPLATES = "additional_chat_templates"  # a folder
ADAPTER_CONFIG, ADAPTER_FILES = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")


def holds(folder: Path, files: tuple[str, ...]) -> bool:
    return any((folder / file).is_file() for file in files)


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


def check_not_gguf(name: object, files: Iterable[str]) -> None:
    if any(file.lower().endswith(".gguf") for file in files):
        raise ValueError(f"{name} is in GGUF, which nanobatch does not read; {quantised_ways('gguf_file=...')}")


def quantised_ways(arguments: str = "") -> str:
    reading = f"AutoModelForCausalLM.from_pretrained({', '.join(filter(None, ['name', arguments]))})"
    return (
        "use the original weights, with quantize='int8' or 'int4' to make them small; "
        f"or read it with transformers' {reading}, and call load(model, tokenizer=...)"
    )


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


def unpickle(path: Path) -> dict[str, Tensor]:
    with warnings.catch_warnings(action="ignore"):
        state = torch.load(path, map_location="cpu", weights_only=True)  # or the file could run any code
    return {str(name): tensor.detach() for name, tensor in state.items()}


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back for a moment. While torch maps a tensor, it turns an interrupt into an error about the data."""
    handler, held = signal.getsignal(signal.SIGINT), []
    if handler is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, lambda number, frame: held.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            signal.raise_signal(signal.SIGINT)


def write_json(path: Path, value: Json) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def damaged(path: Path, error: Exception) -> Exception:
    """What to raise for a file that could not be read."""
    if is_out_of_memory(error):
        cure = "free some memory, raise `ulimit -v` or Windows' paging file, or use a copy in smaller shards"
        return OSError(f"there is no room in memory to open {path}; {cure}")
    cause = "it holds something other than tensors" if "weights_only" in str(error) else gist(error)
    return ValueError(f"cannot read {path} ({cause}); if it is cut short or corrupt, delete it and download it again")


def gist(error: Exception) -> str:
    """The first sentence of another library's error."""
    return textwrap.shorten(re.split(r"\n|\. ", str(error).strip())[0], 120) or type(error).__name__
