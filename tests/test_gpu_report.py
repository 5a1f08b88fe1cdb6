"""bench/gpu.py, at a tiny size on the CPU."""

import importlib
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from builds import built_for

from nanobatch.engine import attention

pytestmark = pytest.mark.cpu
TINY = ["--device", "cpu", "--shapes", "tiny"]


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "bench")
    gpu = importlib.import_module("gpu")
    monkeypatch.setattr(gpu, "LENGTHS", [400, 1, 20, 250, 7])
    monkeypatch.setattr(gpu, "JOBS", dict.fromkeys(gpu.JOBS, ([8, 16], 3)))
    with torch.random.fork_rng():
        yield gpu


def test_the_report_has_the_check_and_both_timings(gpu, capfd, monkeypatch):
    def in_this_process(command, **options):
        return SimpleNamespace(returncode=gpu.main(command[command.index(gpu.__file__) + 1 :]))

    monkeypatch.setattr(gpu, "subprocess", SimpleNamespace(run=in_this_process, STDOUT=None))
    assert gpu.main(TINY) == 0
    report = capfd.readouterr().out
    assert report.count("| ok |") == 4 and f"torch {torch.__version__}" in report
    assert re.findall(r"\| (\w+)(?: \| \d+){3} \|", report) == ["nanobatch", "transformers"]


def test_a_shape_that_takes_too_long_is_stopped(gpu, capfd):
    assert gpu.main([*TINY, "--seconds", "0.1"]) == 1 and "Stopped" in capfd.readouterr().out


@pytest.mark.parametrize("fault", [None, "row 0 is written over", "old keys are lost"])
def test_the_check_tells_rounding_from_wrong_attention(gpu, monkeypatch, capsys, fault):
    real = attention.gathering

    def gathering(chunks, size, device):
        def read(pages, q, window):
            mixed = real(chunks, size, device)(pages, q, 200 if fault == "old keys are lost" else window)
            if fault == "row 0 is written over" and len(q) == len(chunks):
                mixed[0] = mixed[-1]
            return mixed

        return read

    monkeypatch.setattr(attention, "gathering", gathering)
    monkeypatch.setattr(gpu, "JOBS", {})
    monkeypatch.setattr(gpu, "time_jobs", lambda *_: None)
    with built_for("pytorch"):
        assert gpu.main([*TINY, "--child", "--dtype", "float16"]) == bool(fault)
    assert ("WRONG" in capsys.readouterr().out) == bool(fault)


def test_the_shapes_have_the_sizes_of_the_models_that_they_name(gpu):
    for shape, size in {"1b": 1_235_814_400, "8b": 8_030_261_248}.items():
        raw = gpu.LLAMA | dict(zip(gpu.KEYS, gpu.SHAPES[shape][1], strict=True))
        with torch.device("meta"):
            model = gpu.Transformer(gpu.make_config(raw, gpu.FAMILIES["llama"]))
        assert sum(weight.numel() for weight in model.parameters()) == size
