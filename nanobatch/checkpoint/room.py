"""Whether a checkpoint's weights fit in memory."""

import sys
from contextlib import suppress
from pathlib import Path

import torch

from nanobatch.checkpoint.reader import Reader
from nanobatch.kernels.build import library
from nanobatch.kernels.memory import field_of, free_host_memory, free_memory
from nanobatch.warn import warn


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
