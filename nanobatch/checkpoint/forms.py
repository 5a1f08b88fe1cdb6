"""Which form a checkpoint's weights take as they are read."""

from pathlib import Path

import torch

from nanobatch.checkpoint.adapter import Adapter
from nanobatch.checkpoint.packed_format import PackedReader, read_settings
from nanobatch.checkpoint.packing import read_packed
from nanobatch.checkpoint.reader import Reader, read_model
from nanobatch.checkpoint.room import check_room
from nanobatch.kernels.build import library
from nanobatch.kernels.quantize import int16_is_faster
from nanobatch.model import Transformer, stored_names
from nanobatch.warn import warn


def read_for_engine(
    folder: Path,
    adapter: Adapter | None,
    devices: list[torch.device],
    dtype: torch.dtype | None,
    quantize: str | None,
    trainable: bool | None,
    quiet: bool,
) -> Transformer:
    """A checkpoint of one of our own families."""
    saved = read_settings(folder)
    if saved is None:
        reader = Reader(folder, adapter, devices, dtype, quiet)
    else:
        reader = PackedReader(folder, saved, adapter, devices, dtype, quiet)
    is_frozen = saved is not None if trainable is None else not trainable
    on_cpu = all(device.type == "cpu" for device in devices)
    packs = is_frozen and on_cpu and reader.dtype != torch.float64 and library() is not None

    if quantize == "auto":
        takes_int16 = saved is None and dtype is None and on_cpu and int16_is_faster() and is_16_bit(reader)
        quantize = "int16" if takes_int16 else None
    bits = None if quantize is None else int(quantize.removeprefix("int"))
    if isinstance(reader, PackedReader):
        if reader.quantize and quantize not in (None, reader.quantize):
            raise ValueError(f"{folder} was saved as {reader.quantize}; for {quantize}, give the original checkpoint")
        reader.use_layers(floats=packs and not bits, embedding=packs)
        if reader.quantize:
            quantize, bits = reader.quantize, None
    if quantize and not (on_cpu and library()):
        warn("quantised weights are fast only on the CPU's kernels; here they save memory, but are many times slower")

    check_room(reader, bits, packs)
    model = read_packed(reader, bits, packs) if quantize or packs else read_model(reader)
    return model.requires_grad_(not is_frozen)


def is_16_bit(reader: Reader) -> bool:
    """By its embedding, as config.json may name no dtype, or the one that the model was trained in."""
    (name,) = stored_names("embed.weight", reader.family)
    return reader.weights.read(name).itemsize == 2
