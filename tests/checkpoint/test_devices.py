"""The choice of device and dtype, with what is known of GPUs imitated."""

import threading
from types import SimpleNamespace

import pytest
import torch
from torch.torch_version import TorchVersion

from model import FAMILIES
from nanobatch import Engine
from nanobatch.checkpoint.devices import MODEL_LOCK, default_dtype, parse_devices
from nanobatch.engine.scheduler import Scheduler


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
