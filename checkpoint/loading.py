"""From a checkpoint, in a folder or on the Hub, to a Transformer with its weights."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

from checkpoint.adapter import Adapter
from checkpoint.devices import default_dtype, parse_devices, parse_dtype
from checkpoint.files import ADAPTER_CONFIG, WEIGHT_FILES, read_config
from checkpoint.hub import find_checkpoint, holds
from checkpoint.weights import Weights, check_names, read_parameter, settle_ends
from model import Transformer, WideRMSNorm

Convert = Callable[[nn.Linear], nn.Module]


def load_model(
    name: str | Path,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    convert: Convert | None = None,
    *,
    revision: str | None = None,
    adapter: str | Path | None = None,
) -> Transformer:
    """Load a checkpoint from a folder or the Hugging Face Hub.

    device: by default CUDA where present, else the CPU. "cuda:0,cuda:1" shares the blocks out between devices.
    dtype: by default float32 on a CPU, and the checkpoint's own elsewhere.
    convert: replaces each linear layer of a block as soon as the block is read, for example to quantise it.
    revision: a branch, a tag or a commit of `name` on the Hub.
    adapter: a PEFT LoRA to merge into the weights. `name` may be one too, and then its base model is looked up.
    """
    devices, dtype = parse_devices(device), None if dtype is None else parse_dtype(dtype)
    return read_model(*locate(name, revision, adapter), devices, dtype, convert)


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


@torch.inference_mode(False)  # parameters made in a caller's inference mode could never be trained
def read_model(
    folder: Path,
    adapter: Adapter | None,
    devices: list[torch.device],
    dtype: torch.dtype | None,
    convert: Convert | None,
) -> Transformer:
    raw, family, config = read_config(folder)
    dtype = dtype or default_dtype(raw, family, devices[0])
    weights = Weights(folder)
    config = settle_ends(config, family, weights, adapter)

    with torch.device("meta"):  # shapes without memory: random weights would only be thrown away
        model = Transformer(config)
    check_names(model, family, weights)
    if adapter is not None:
        adapter.check_fits(weights.places)

    def fill(module: nn.Module, prefix: str, device: torch.device) -> None:
        state = {}
        for key, empty in module.state_dict().items():
            tensor, wanted = read_parameter(weights, adapter, f"{prefix}.{key}", empty.shape, family, config), dtype
            if isinstance(module.get_submodule(key.rpartition(".")[0]), WideRMSNorm):
                wanted = torch.promote_types(dtype, torch.float32)
            # What is mapped from a file is copied, or the model would change if the file did.
            tensor = tensor.to(device, wanted, copy=weights.mapped, memory_format=torch.contiguous_format)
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
            # A router is small, and to round it would send tokens to other experts.
            for path in [path for path, module in block.named_modules() if isinstance(module, nn.Linear)]:
                if path != "mlp.router":
                    block.set_submodule(path, convert(block.get_submodule(path)))  # type: ignore[arg-type]
    return model.eval()
