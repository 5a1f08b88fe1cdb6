"""The saved form of a packed or quantised model, which is mapped as it is. docs/models.md describes it."""

import json
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn

from nanobatch.checkpoint.adapter import Adapter
from nanobatch.checkpoint.devices import DTYPES
from nanobatch.checkpoint.files import PACKED_FILE, PACKED_KEY, damaged, gist, read_json, uninterrupted
from nanobatch.checkpoint.reader import Reader, empty_model
from nanobatch.kernels.bindings import FLOAT16, FLOAT32, INT16
from nanobatch.kernels.memory import is_out_of_memory
from nanobatch.kernels.packed import Packed, PackedEmbedding, PackedLinear, Tensors, layout
from nanobatch.kernels.quantize import KINDS, QuantizedLinear
from nanobatch.model import Config, Json, Transformer

VERSION = 2  # it adds int16. A model without that is still written as 1, which more releases read
ALIGNMENT = 64  # bytes: a cache line. Panels that straddle two are slower to read
DTYPE_NAMES = {
    torch.uint8: "U8", torch.int16: "I16",
    torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16",
}  # fmt: skip


def checksum(tensor: Tensor) -> str:
    """The sum of its bytes as 64-bit words. All threads work at it, so a gigabyte takes a tenth of a second."""
    data = tensor.flatten().view(torch.uint8)
    if len(data) % 8 or data.data_ptr() % 8 or data.storage_offset() % 8:
        data = torch.cat([data, data.new_zeros(-len(data) % 8)])
    return f"{int(data.view(torch.int64).sum()) % 2**64:016x}"


def quantised_as(model: nn.Module) -> str | None:
    bits = [module.bits for module in model.modules() if isinstance(module, QuantizedLinear)]
    return f"int{min(bits)}" if bits else None


# ---------------------------------------------------------------------------------------------------------- writing


def write_packed(model: Transformer, tied: bool, folder: Path) -> Json:
    """Write the weights, and return what config.json must say of them. tied: the head shares the embedding's."""
    state = {name: tensor for name, tensor in model.state_dict().items() if not name.endswith(".like")}
    state = {name: tensor for name, tensor in state.items() if not (tied and name.startswith("head."))}
    # safetensors' own writer aligns nothing past 8 bytes. A panel is whole cache lines, so panels go first.
    names = sorted(state, key=lambda name: (not name.endswith(".panels"), -state[name].itemsize))
    header: Json = {"__metadata__": {}}
    end = 0
    for name in names:
        tensor = state[name]
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
        header["__metadata__"][name] = checksum(tensor.cpu())
    text = json.dumps(header).encode()
    text += b" " * (-(8 + len(text)) % ALIGNMENT)
    with (folder / PACKED_FILE).open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(state[name].cpu().flatten().view(torch.uint8).numpy().data)
    dtype = str(next(model.parameters()).dtype).removeprefix("torch.")
    version = VERSION if any(tensor.dtype == torch.int16 for tensor in state.values()) else 1
    return {PACKED_KEY: {"format_version": version, "dtype": dtype, "quantize": quantised_as(model)}}


# ---------------------------------------------------------------------------------------------------------- reading


def read_settings(folder: Path) -> Json | None:
    """What config.json says of its packed weights; None for any other checkpoint."""
    path = folder / "config.json"
    if not path.is_file() or (settings := read_json(path).get(PACKED_KEY)) is None:
        return None
    version = settings.get("format_version") if isinstance(settings, dict) else None
    if type(version) is int and version > VERSION:
        raise ValueError(
            f"{path} is of format version {version}, newer than this release's {VERSION}; upgrade nanobatch"
        )
    if version not in (1, VERSION) or str(settings.get("dtype")) not in DTYPES:
        raise ValueError(f"{path} has no valid format_version and dtype under {PACKED_KEY!r}; save the model again")
    return dict(settings)


class PackedReader(Reader):
    """Its layers go into the model as they are mapped; or, where the model needs floats, `take` unpacks them."""

    def __init__(
        self,
        folder: Path,
        settings: Json,
        adapter: Adapter | None,
        devices: list[torch.device],
        dtype: torch.dtype | None,
        quiet: bool,
    ) -> None:
        if adapter is not None:
            raise ValueError(f"{folder} is packed, so no adapter can be merged into it; give the original checkpoint")
        self.path, self.saved_dtype = folder / PACKED_FILE, DTYPES[settings["dtype"]]
        super().__init__(
            folder, None, devices, dtype or (self.saved_dtype if devices[0].type == "cpu" else None), quiet
        )
        self.quantize = quantised_as(nn.ModuleList(self.layers.values()))

    def open(self, config: Config) -> Transformer:
        """C trusts the shapes of what it is given, so each tensor is held to the config before any is used."""
        model, self.tensors = empty_model(config), self.map_file()
        self.layers: dict[str, Packed] = {}
        for path, module in model.named_modules():
            own = {name: self.tensors.pop(f"{path}.{name}", None) for name in ("panels", "scales", "mean", "spread")}
            if tensors := {name: tensor for name, tensor in own.items() if tensor is not None}:
                self.layers[path] = self.layer(path, module, tensors)
        wanted = {
            name: p.shape for name, p in model.named_parameters() if name.removesuffix(".weight") not in self.layers
        }
        found = {name: tensor.shape if tensor.is_floating_point() else None for name, tensor in self.tensors.items()}
        if wanted != found:
            raise self.damaged(f"{min(name for name, _ in wanted.items() ^ found.items())} does not fit config.json")
        if config.tied and "embed" in self.layers and self.layers["embed"].kind == INT16:  # the head shares it
            self.layers["head"] = self.layer("head", model.head, dict(self.layers["embed"].named_buffers()))
        return model

    def map_file(self) -> Tensors:
        if not self.path.is_file():
            raise FileNotFoundError(f"{self.path} is missing; save the model again")
        try:
            with uninterrupted(), safe_open(self.path, "pt") as file:
                tensors, sums = {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
        except Exception as error:
            raise damaged(self.path, error) if is_out_of_memory(error) else self.damaged(gist(error)) from error
        for name, tensor in tensors.items():
            if not tensor.numel() or checksum(tensor) != sums.get(name):
                raise self.damaged(f"{name} fails its checksum")
        return tensors

    def layer(self, path: str, module: nn.Module, tensors: Tensors) -> Packed:
        """The shapes tell the kind."""
        found = {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items()}
        if isinstance(module, nn.Linear | nn.Embedding):
            bits = {kind: n for n, kind in KINDS.items()}
            kind = next((k for k in (FLOAT32, FLOAT16, *bits) if layout(k, *module.weight.shape) == found), None)
            if isinstance(module, nn.Linear) and kind in bits:
                return QuantizedLinear(module, bits[kind], tensors)
            if isinstance(module, nn.Linear) and kind is not None:
                return PackedLinear(module, tensors)
            if isinstance(module, nn.Embedding) and kind in (FLOAT32, FLOAT16, INT16):
                return PackedEmbedding(module, tensors, self.dtype)
        raise self.damaged(f"{path} does not fit config.json")

    def damaged(self, cause: str) -> ValueError:
        return ValueError(f"cannot read {self.path} ({cause}); it is cut short or corrupt, so save the model again")

    def use_layers(self, floats: bool, embedding: bool) -> None:
        """Put the quantised layers into the model; and, if asked, the lossless linear ones and the embedding."""
        is_exact = self.dtype in (torch.float32, self.saved_dtype)  # any other dtype rounds the weights anew
        for path, layer in self.layers.items():
            is_wanted = embedding if isinstance(layer, PackedEmbedding) else floats
            if isinstance(layer, QuantizedLinear) or (is_wanted and is_exact):
                self.model.set_submodule(path, layer)

    def take(self, parameter: str) -> list[Tensor]:
        layer = self.layers.get(parameter.removesuffix(".weight"))
        return [self.tensors[parameter] if layer is None else layer.unpacked()]
