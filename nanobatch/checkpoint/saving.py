"""`save`: a model and its tokenizer into a folder, and what it may replace there."""

import filecmp
from dataclasses import dataclass, field
from pathlib import Path

from safetensors import SafetensorError
from torch import nn

from nanobatch.checkpoint.bridge import Bridged
from nanobatch.checkpoint.export import write_model
from nanobatch.checkpoint.files import ADAPTER_CONFIG, PACKED_KEY, WEIGHT_FILES, gist, holds, write_json
from nanobatch.checkpoint.foreign import write_foreign
from nanobatch.checkpoint.replacing import files_in, replacing, stale_files
from nanobatch.model import Json, Transformer
from nanobatch.tokenizer import Tokenizer, read_json


@dataclass
class Origin:
    """What `save` must know of where a model has been."""

    generation_config: Json = field(default_factory=dict)  # other programs take their defaults from it
    folders: set[Path] = field(default_factory=set)  # its own: it was read from them, or has been saved to them


def note_origin(model: nn.Module, folder: Path, has_adapter: bool) -> None:
    """With an adapter merged into it, a model is no longer the one in its folder."""
    own = set() if has_adapter else {folder.resolve()}
    vars(model)["origin"] = Origin(read_json(folder / "generation_config.json"), own)


def save(model: nn.Module, tokenizer: Tokenizer, folder: str | Path, *, overwrite: bool = False) -> None:
    """Write a model and its tokenizer into a folder. A checkpoint that is there stays whole until the new one is.

    A packed or quantised model is written as it is held, which only `load` reads. Any other, transformers reads too.
    overwrite: replace whatever is in the way. Otherwise only this model's own checkpoint is, as training goes on.
    """
    if not isinstance(tokenizer, Tokenizer) or not isinstance(model, Transformer | Bridged):
        raise ValueError("save takes the model and the tokenizer that load gave, and then a folder")
    folder, origin = Path(folder).expanduser(), vars(model).setdefault("origin", Origin())

    def check(new: Path) -> None:
        check_adapter(folder, new)
        if not overwrite:
            check_nothing_is_lost(folder, new, is_own=folder.resolve() in origin.folders)

    with replacing(folder, check) as new:
        try:
            if isinstance(model, Transformer):
                write_model(model, new)
            else:  # of a PEFT model, this writes the adapter
                write_foreign(model, new)
                (new / "README.md").unlink(missing_ok=True)  # PEFT's blank form would replace the user's text
            write_tokenizer(tokenizer, new, origin.generation_config)
        except (SafetensorError, OSError) as error:
            raise OSError(f"cannot write to {folder} ({gist(error)}); make room, or choose another folder") from error
    origin.folders.add(folder.resolve())


def write_tokenizer(tokenizer: Tokenizer, folder: Path, generation_config: Json) -> None:
    (folder / "tokenizer.json").write_text(tokenizer.source, encoding="utf-8")
    write_json(folder / "tokenizer_config.json", tokenizer.settings)
    path = folder / "generation_config.json"
    ends = {"eos_token_id": sorted(tokenizer.eos_ids) or None, "bos_token_id": tokenizer.bos_id}
    write_json(path, (read_json(path) or generation_config) | ends)


def check_adapter(folder: Path, new: Path) -> None:
    """Loading applies an adapter to the weights beside it, which is right only if those are its base."""
    if (new / ADAPTER_CONFIG).exists():
        base = read_json(new / ADAPTER_CONFIG).get("base_model_name_or_path")
        if holds(folder, WEIGHT_FILES) and not (base and Path(base).resolve() == folder.resolve()):
            raise FileExistsError(f"{folder} has weights that are not this adapter's base; choose another folder")
    elif (folder / ADAPTER_CONFIG).exists():
        raise FileExistsError(f"{folder} has an adapter, which would be applied on loading; choose another folder")


def check_nothing_is_lost(folder: Path, new: Path, is_own: bool) -> None:
    """To write the same bytes again loses nothing, so every rank may save, and a command may be run twice."""
    names = files_in(new)
    present = [name for name in names if (folder / name).exists()]
    changed = (folder / name for name in present if not filecmp.cmp(folder / name, new / name, shallow=False))
    cure = "choose another folder, or give overwrite=True (--overwrite)"
    if is_own and is_lossy(folder, new):
        raise FileExistsError(f"{folder} has this model's original, of which this is a lesser copy; {cure}")
    if not is_own and (lost := next(changed, None) or next(stale_files(folder, names), None)):
        raise FileExistsError(f"saving would replace {lost}, which is not this model's; {cure}")


def is_lossy(old: Path, new: Path) -> bool:
    """Whether a model has been rounded, packed, or parted from its vision tower since it was in the old folder."""
    before, after = (read_json(folder / "config.json") for folder in (old, new))
    if not before or not after:
        return False
    forms = [c.get(PACKED_KEY) or c.get("dtype") or c.get("torch_dtype") or "float32" for c in (before, after)]
    return before.get("model_type") != after["model_type"] or forms[1] not in (forms[0], "float32", "float64")
