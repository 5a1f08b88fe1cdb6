"""Where a model goes, and in what precision."""

import os
import threading
import warnings
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

import torch

from nanobatch.checkpoint.files import gist
from nanobatch.kernels.memory import cgroups
from nanobatch.model import Family, Json

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16, "float64": torch.float64}
OLD_MPS = "MPS needs torch 2.13 or later: earlier releases lack an operator or get the attention mask wrong"
# A container's CPU time in each period, and that period; for cgroups v2 and v1.
QUOTA_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}
DEFAULT_THREADS = torch.get_num_threads()  # any other number, later, is the user's choice

MODEL_LOCK = threading.RLock()  # held while a model runs that only one thread may use: on MPS, or patched by bridge.py
if hasattr(os, "register_at_fork"):  # a fork waits for it, or the child would get it locked and the model patched
    os.register_at_fork(
        before=MODEL_LOCK.acquire, after_in_parent=MODEL_LOCK.release, after_in_child=MODEL_LOCK.release
    )


def exclusive(device: torch.device) -> AbstractContextManager[object]:
    """Hold this while using the device. MPS aborts the process if two threads use it at once."""
    return MODEL_LOCK if device.type == "mps" else nullcontext()


def is_unsupported_mps(device: torch.device) -> bool:
    return device.type == "mps" and torch.__version__ < "2.13.0.dev0"  # it compares as a version


def heed_cpu_quota(root: Path = Path("/")) -> None:
    """PyTorch starts a thread for each of the host's cores. In a container, they spend its quota on spinning."""
    if torch.get_num_threads() != DEFAULT_THREADS or os.getenv("OMP_NUM_THREADS") or os.getenv("MKL_NUM_THREADS"):
        return
    for mount, files in QUOTA_FILES.items():
        for folder in cgroups(mount, root):
            with suppress(OSError, ValueError):  # no such group, or its quota is "max"
                quota, period = (int(word) for file in files for word in (folder / file).read_text().split())
                if 0 < quota < period * torch.get_num_threads():
                    torch.set_num_threads(max(quota // period, 1))


def parse_devices(device: str | torch.device | None) -> list[torch.device]:
    heed_cpu_quota()
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    devices = []
    for name in str(device).split(","):
        try:
            wanted = torch.device(name.strip())
            if is_unsupported_mps(wanted) and torch.backends.mps.is_available():
                warnings.warn(f"running on the CPU, as {OLD_MPS}", stacklevel=2)
                wanted = torch.device("cpu")
            with exclusive(wanted):
                probe = torch.zeros(1, device=wanted)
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
    saved = DTYPES.get(str(raw.get("dtype") or raw.get("torch_dtype")), torch.float32)
    return native_dtype(saved, device, str(raw.get("model_type")))


def native_dtype(saved: torch.dtype, device: torch.device, model_type: str) -> torch.dtype:
    """The checkpoint's dtype, or the nearest one that the device has instructions for."""
    if saved == torch.float64 and device.type == "mps":
        return torch.float32
    if saved != torch.bfloat16 or device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0):
        return saved
    name = "float32" if model_type.startswith("gemma") else "float16"  # Gemma's activations overflow float16
    cure = "dtype can choose another, such as float32 if rows fail with NaN logits"
    warnings.warn(f"this GPU only emulates bfloat16, which is slow, so the model runs in {name}; {cure}", stacklevel=2)
    return DTYPES[name]
