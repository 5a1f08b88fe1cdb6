"""From a checkpoint, in a folder or on the Hub, to a Transformer with its weights."""

import sys
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn
from tqdm import tqdm

from nanobatch.checkpoint.adapter import Adapter
from nanobatch.checkpoint.devices import default_dtype, exclusive
from nanobatch.checkpoint.files import ADAPTER_CONFIG, WEIGHT_FILES, holds
from nanobatch.checkpoint.hub import find_checkpoint
from nanobatch.checkpoint.weights import Weights, check_names, read_parameter, settle_ends
from nanobatch.model import Config, Transformer
from nanobatch.models.families import read_config
from nanobatch.models.variants import WideRMSNorm

# Routers and gates are small, and rounding them would send tokens to other experts, or add up in a state.
NEVER_ROUNDED = ("router", "router.scores", "shared_gate", "to_beta", "to_decay")


@contextmanager
def reading(devices: list[torch.device]) -> Iterator[None]:
    """Parameters made in a caller's inference mode could never be trained."""
    with exclusive(devices[0]), torch.inference_mode(False):
        yield


def locate(name: str | Path, revision: str | None, adapter: str | Path | None) -> tuple[Path, Adapter | None]:
    """The folder of the model's weights, and its adapter. That is read first, as it is small and may be refused."""
    lora = None if adapter is None else Adapter(find_checkpoint(adapter))
    folder = find_checkpoint(name, revision)
    if not (folder / ADAPTER_CONFIG).is_file() or (lora is not None and lora.folder.samefile(folder)):
        return folder, lora
    if lora is not None:
        raise ValueError(f"{name} has an adapter of its own, and only one can be merged; give the base model alone")
    lora = Adapter(folder)
    if holds(folder, WEIGHT_FILES):  # beside the weights, where transformers applies it too
        return folder, lora
    base, cure = lora.settings.get("base_model_name_or_path"), f"give the base model, and {name} as its adapter"
    if not base or not isinstance(base, str):
        raise ValueError(f"{name} is an adapter that does not name its base model; {cure}")
    try:
        folder = find_checkpoint(base, lora.settings.get("revision"))
    except OSError as error:
        raise OSError(f"{name} is an adapter whose base model cannot be had ({error}); or {cure}") from error
    if (folder / ADAPTER_CONFIG).is_file():
        raise ValueError(f"{name} is an adapter for {base}, which has one too, and only one can be merged; {cure}")
    return folder, lora


class Reader:
    """A model that has shapes but no weights yet, and the checkpoint that fills it a part at a time."""

    def __init__(
        self,
        folder: Path,
        adapter: Adapter | None,
        devices: list[torch.device],
        dtype: torch.dtype | None,
        quiet: bool = False,
    ) -> None:
        self.folder, self.adapter, self.devices, self.quiet = folder, adapter, devices, quiet
        raw, self.family, config = read_config(folder)
        self.dtype = dtype or default_dtype(raw, self.family, devices[0])
        self.model = self.open(config)

    def open(self, config: Config) -> Transformer:
        """The empty model, once it is known that the checkpoint has a tensor for each of its parameters."""
        self.weights = Weights(self.folder)
        model = empty_model(settle_ends(config, self.family, self.weights, self.adapter))
        check_names(model, self.family, self.weights)
        if self.adapter is not None:
            self.adapter.check_fits(self.weights.places)
        return model

    def take(self, parameter: str) -> list[Tensor]:
        """A parameter's rows, in one piece or several, in the file's dtype. They may still be mapped from the file."""
        shape = self.model.get_parameter(parameter).shape
        return read_parameter(self.weights, self.adapter, parameter, shape, self.family, self.model.config)

    def fill(self, prefix: str, device: torch.device, but: Container[str] = ()) -> None:
        """Read those parameters of a module that are still empty, but for some."""
        for path, module in self.model.get_submodule(prefix).named_modules(prefix=prefix):
            dtype = torch.promote_types(self.dtype, torch.float32) if isinstance(module, WideRMSNorm) else self.dtype
            for name, empty in list(module.named_parameters(recurse=False)):
                if empty.is_meta and f"{path}.{name}" not in but:
                    parts = self.take(f"{path}.{name}")
                    # A copy, or the model would change if the file did.
                    tensor = torch.empty(empty.shape, dtype=dtype, device=device)
                    for rows, part in zip(tensor.split([len(part) for part in parts]), parts, strict=True):
                        rows.copy_(part)
                    setattr(module, name, nn.Parameter(tensor))

    def fill_ends(self) -> None:
        """All that lies outside the blocks."""
        model = self.model
        for prefix, module in model.named_children():
            if module is model.head and model.config.tied and isinstance(module, nn.Linear):
                model.head.weight = model.embed.weight
            elif module is not model.blocks:
                self.fill(prefix, self.devices[0])

    def blocks(self) -> Iterator[tuple[str, nn.Module, torch.device]]:
        """Each block with its name and its device, under a progress bar if this is a terminal."""
        blocks = self.model.blocks
        # Even a disabled bar starts a thread, and takes a lock that forked processes share.
        has_bar = not self.quiet and sys.stderr is not None and sys.stderr.isatty()
        for layer, block in enumerate(tqdm(blocks, "loading", unit="block", leave=False) if has_bar else blocks):
            yield f"blocks.{layer}", block, self.devices[layer * len(self.devices) // len(blocks)]


def empty_model(config: Config) -> Transformer:
    with torch.device("meta"):  # shapes without memory: random weights would only be thrown away
        return config.make_network()


def read_model(reader: Reader) -> Transformer:
    model = reader.model
    # The largest tensors go first, while there is most room for the copy that each needs in passing.
    reader.fill_ends()
    for prefix, _, device in reader.blocks():
        reader.fill(prefix, device)
    return model.eval()


def linears_of(block: nn.Module) -> dict[str, nn.Linear]:
    linears = {path: module for path, module in block.named_modules() if isinstance(module, nn.Linear)}
    return {path: linear for path, linear in linears.items() if not path.endswith(NEVER_ROUNDED)}
