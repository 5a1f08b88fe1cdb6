"""Devices, dtypes, threads and memory, with what is known of GPUs, containers and Windows imitated."""

import errno
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.torch_version import TorchVersion

from model import FAMILIES
from nanobatch import Engine, load
from nanobatch.checkpoint import devices
from nanobatch.checkpoint.devices import MODEL_LOCK, default_dtype, parse_devices
from nanobatch.engine.scheduler import Scheduler
from nanobatch.kernels import memory


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("family", "instead"), [("llama", "float16"), ("gemma3_text", "float32")])
def test_bfloat16_is_the_default_only_on_cards_that_have_it(monkeypatch, family, instead):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: [(8, 0), (7, 5)][device.index])

    def default(saved, index):
        return default_dtype({"dtype": saved, "model_type": family}, FAMILIES[family], torch.device("cuda", index))

    assert (default("bfloat16", 0), default("float16", 1)) == (torch.bfloat16, torch.float16)
    with pytest.warns(match=f"emulates bfloat16.*runs in {instead}"):
        assert default("bfloat16", 1) == getattr(torch, instead)


@pytest.mark.parametrize(("version", "works"), [("2.9.1", False), ("2.12.1", False), ("2.13.0", True), ("3.0.0", True)])
def test_mps_on_an_older_torch_becomes_the_cpu_and_says_why(monkeypatch, recwarn, version, works):
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch, "zeros", lambda size, device: SimpleNamespace(device=device, item=float))
    assert parse_devices("mps") == [torch.device("mps" if works else "cpu")]
    assert ["torch 2.13" in str(warning.message) for warning in recwarn] == [True] * (not works)


def test_steps_on_mps_exclude_other_threads(tiny, monkeypatch):
    def is_free():
        found = []
        other = threading.Thread(target=lambda: found.append(MODEL_LOCK.acquire(False) and not MODEL_LOCK.release()))
        other.start()
        other.join()
        return found[0]

    monkeypatch.setattr(Scheduler, "try_step", lambda self: is_free())
    scheduler = Engine(*tiny)._scheduler
    for device, expected in ("cpu", True), ("cuda", True), ("mps", False):
        scheduler.model = SimpleNamespace(device=torch.device(device))
        assert scheduler.step() == expected


def container(root, files):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/meminfo": "MemAvailable: 8000 kB", "proc/self/cgroup": "0::/a/b"}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


@pytest.mark.parametrize(
    ("files", "asked", "expected"),
    [
        ({"cpu.max": "max 100000"}, None, 32),
        ({"cpu.max": "6400000 100000"}, None, 32),
        ({"cpu.max": "250000 100000"}, None, 2),
        ({"a/cpu.max": "50000 100000", "a/b/cpu.max": "400000 100000"}, None, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None, 32),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, None, 4),
        ({"cpu.max": "200000 100000"}, "by a variable", 32),
        ({"cpu.max": "200000 100000"}, "by a call", 8),
    ],
)
def test_threads_keep_to_a_cpu_quota_unless_the_user_chose_them(tmp_path, monkeypatch, files, asked, expected):
    counts = [8 if asked == "by a call" else 32]
    monkeypatch.setattr(devices, "DEFAULT_THREADS", 32)
    monkeypatch.setattr(torch, "get_num_threads", lambda: counts[-1])
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    monkeypatch.setenv("MKL_NUM_THREADS", "")
    monkeypatch.setenv("OMP_NUM_THREADS", "32" if asked == "by a variable" else "")
    devices.heed_cpu_quota(container(tmp_path, files))
    assert counts[-1] == expected


def test_a_containers_cached_files_are_free_memory(tmp_path):
    files = {"memory.max": "900", "memory.current": "900", "memory.stat": "anon 200\nactive_file 600\ninactive_file 50"}
    assert memory.free_host_memory(container(tmp_path, files)) == 650


@pytest.mark.parametrize(("is_integrated", "free"), [(0, 103), (1, 5003)])
def test_an_integrated_gpu_has_the_hosts_free_memory(monkeypatch, is_integrated, free):
    answers = {"get_device_properties": SimpleNamespace(is_integrated=is_integrated), "mem_get_info": (100, 9000)}
    for name, answer in (answers | {"memory_reserved": 10, "memory_allocated": 7}).items():
        monkeypatch.setattr(torch.cuda, name, lambda device, answer=answer: answer)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(memory, "free_host_memory", lambda: 5000)
    assert memory.free_memory(torch.device("cuda")) == free


def test_each_platforms_words_for_no_memory():
    for words in "DefaultCPUAllocator: not enough memory: you tried", "Invalid buffer size: 8.00 GiB":
        assert memory.is_out_of_memory(RuntimeError(words))
    assert memory.is_out_of_memory(OSError("The paging file is too small for this operation to complete."))
    assert not memory.is_out_of_memory(RuntimeError("an illegal memory access was encountered"))


def test_no_room_to_map_a_file_is_not_called_damage(tiny_folder, monkeypatch):
    def no_room(*arguments):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    monkeypatch.setattr(np, "memmap", no_room)
    with pytest.raises(OSError, match="no room in memory to open .*model.safetensors"):
        load(tiny_folder, "cpu")
