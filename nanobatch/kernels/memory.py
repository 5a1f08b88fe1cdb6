"""How much memory there is to spend, how to get it cheaply, and how to tell that it has run out."""

import math
import mmap
import os
import re
import sys
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

ARENA_BYTES = 2**26
UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
# A container's limit, its use, and the parts of that use which are only cached files; for cgroups v2 and v1.
CGROUP_FILES = [
    ("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
]
OUT_OF_MEMORY = "out of memory|(can't|cannot) allocate|not enough memory|paging file is too small|invalid buffer size"


def parse_size(size: object) -> int:
    """Bytes, from a number or from text such as "500MB" or "4GiB"."""
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d\d?)?) ?([kmgt]i?|)b?", str(size).strip().lower())
    if not match or not 1 <= (amount := float(match[1]) * UNITS[match[2]]) < math.inf:
        raise ValueError(f"max_memory must be a size such as 500MB or 4GiB, or a number of bytes, not {size!r}")
    return int(amount)


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":  # what PyTorch has reserved but not handed out is ours too
        spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        if torch.cuda.get_device_properties(device).is_integrated and not torch.version.hip:
            return free_host_memory() + spare  # it uses the host's memory, and CUDA counts cached files as used
        return torch.cuda.mem_get_info(device)[0] + spare
    if device.type == "mps":  # it shares the host's memory, of which Metal allows a part
        return max(torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory(), 0)
    return free_host_memory() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # torchrun's ranks share the host


def free_host_memory(root: Path = Path("/")) -> int:
    """The least of what the machine has free and what each cgroup around this process still allows."""
    try:
        free = field_of(root / "proc/meminfo", "MemAvailable") * 1024
    except (OSError, ValueError):  # not Linux: guess that half of the memory is free
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2 if hasattr(os, "sysconf") else 4 * 2**30
    for mount, limit, usage, cached in CGROUP_FILES:
        for folder in cgroups(mount, root):
            with suppress(OSError, ValueError):  # no such group, or its limit is "max"
                stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                used = int((folder / usage).read_text()) - sum(int(stat.get(name, 0)) for name in cached)
                free = min(free, int((folder / limit).read_text()) - used)
    return max(free, 0)


def cgroups(mount: str, root: Path) -> list[Path]:
    """The folders in which a container's limits for this process may stand."""
    groups = {Path(".")}
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            group = Path(line.split(":", 2)[-1].lstrip("/"))
            groups |= {group, *group.parents}
    return [root / "sys/fs/cgroup" / mount / group for group in groups]


def field_of(path: Path, name: str) -> int:
    match = re.search(rf"^{name}:?\s+(\d+)", path.read_text(), re.MULTILINE)
    if not match:
        raise ValueError(f"{path} has no {name}")
    return int(match[1])


def is_out_of_memory(error: BaseException) -> bool:
    """CUDA has an exception of its own; on Linux, Windows and MPS it is a plain error, in the words of each."""
    by_wording = isinstance(error, RuntimeError | OSError) and re.search(OUT_OF_MEMORY, str(error), re.I)
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or bool(by_wording)


@torch.inference_mode(False)  # it may outlive a caller's inference mode, and would then refuse to be written to
def uninitialised(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str = "cpu") -> Tensor:
    """Like torch.empty, but a large one comes from numpy, which asks Linux for huge pages: fewer page faults."""
    size = math.prod(shape) * dtype.itemsize
    if str(device) != "cpu" or size < 2**22:
        return torch.empty(shape, dtype=dtype, device=device)
    memory = torch.from_numpy(np.empty(size + 64, np.uint8))
    return memory[-memory.data_ptr() % 64 :][:size].view(dtype).view(shape)  # from the start of a cache line


class Arena(threading.local):
    """Memory for weights. Most matrices are smaller than a huge page, so they are laid end to end in larger mappings.

    A step reads all of them once. On ordinary pages it would stop every 4 KiB to look up an address.
    """

    mapping: mmap.mmap | None = None
    used = 0

    @torch.inference_mode(False)
    def take(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if sys.platform != "linux" or not 2**16 <= size <= ARENA_BYTES // 4:
            return uninitialised(shape, dtype)
        if self.mapping is None or self.used + size > ARENA_BYTES:
            try:
                self.mapping, self.used = mmap.mmap(-1, ARENA_BYTES, mmap.MAP_PRIVATE), 0
            except OSError:  # there may still be room for this one matrix
                return uninitialised(shape, dtype)
            with suppress(OSError):  # a kernel without huge pages
                self.mapping.madvise(mmap.MADV_HUGEPAGE)
        start, length = self.used, size + -size % mmap.PAGESIZE
        self.used += length
        memory = np.frombuffer(self.mapping, np.uint8, size, start)
        # Its pages go back to the system when it dies, however long its neighbours live.
        weakref.finalize(memory, self.mapping.madvise, mmap.MADV_DONTNEED, start, length).atexit = False
        return torch.from_numpy(memory).view(dtype).view(shape)


WEIGHTS = Arena()


def to_device(values: Sequence[object], device: torch.device | str, dtype: torch.dtype = torch.long) -> Tensor:
    """Whole numbers as a tensor. Unlike torch.tensor(values, device=device), this does not wait for a GPU."""
    on_host = torch.from_numpy(np.array(values, np.int64)).to(dtype)
    return on_host.to(device, non_blocking=str(device).startswith("cuda"))
