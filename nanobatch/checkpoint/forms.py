"""Which form a checkpoint's weights take as they are read, and whether they fit."""

import sys
from contextlib import suppress
from pathlib import Path

import torch

from nanobatch.checkpoint.adapter import Adapter
from nanobatch.checkpoint.packed_format import PackedReader, read_settings
from nanobatch.checkpoint.packing import read_packed
from nanobatch.checkpoint.reader import Reader, read_model
from nanobatch.kernels.build import library
from nanobatch.kernels.memory import field_of, free_host_memory, free_memory
from nanobatch.model import Transformer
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
    """A checkpoint of one of model.py's families."""
    saved = read_settings(folder)
    if saved is None:
        reader = Reader(folder, adapter, devices, dtype, quiet)
    else:
        reader = PackedReader(folder, saved, adapter, devices, dtype, quiet)
    is_frozen = saved is not None if trainable is None else not trainable
    on_cpu = all(device.type == "cpu" for device in devices)
    packs = is_frozen and on_cpu and reader.dtype != torch.float64 and library() is not None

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
    if quantize and saved is None:
        vars(model)["quantised_from"] = str(folder.resolve())  # so that `save` does not overwrite the only original
    return model.requires_grad_(not is_frozen)


def check_room(reader: Reader, bits: int | None, packs: bool) -> None:
    """Say now that the weights cannot fit. Later, the system may kill the process without a word."""
    form = f"int{bits}" if bits else "16 bits" if packs else str(reader.dtype).removeprefix("torch.")
    bytes_each = bits / 8 if bits else 2 if packs else reader.dtype.itemsize
    size = bytes_each * sum(parameter.numel() for parameter in reader.model.parameters())
    devices = set(reader.devices)
    if any(device.type not in ("cpu", "cuda") for device in devices):
        return
    free = sum(free_memory(device) if device.type == "cuda" else room_on_host() for device in devices)
    if size <= free:
        return
    on_cpu = torch.device("cpu") in devices
    ways = {
        "trainable=False, which keeps a 16-bit checkpoint in 16 bits": on_cpu and bytes_each > 2 and library(),
        "dtype bfloat16": bytes_each > 2,
        "quantize int8": bytes_each > 1,
        "quantize int4": bytes_each > 0.5,
        "a smaller model": True,
    }
    problem = f"{reader.folder} needs {size / 2**30:.1f} GiB in {form}, and {free / 2**30:.1f} GiB are free"
    message = f"{problem}; try {', or '.join(way for way, helps in ways.items() if helps)}"
    if on_cpu and sys.platform != "linux":  # there, what is free is a guess
        warn(message)
    else:
        raise OSError(message)


def room_on_host() -> int:
    """The bytes that this process may still take: with swap, and within `ulimit -v`."""
    room = free_host_memory()
    if sys.platform == "linux":
        import resource

        with suppress(OSError, ValueError):  # a sandbox without /proc
            room += 1024 * field_of(Path("/proc/meminfo"), "SwapFree")
            if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
                room = min(room, limit - 1024 * field_of(Path("/proc/self/status"), "VmSize"))
    return room
