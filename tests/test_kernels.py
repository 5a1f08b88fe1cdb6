"""kernels.c against PyTorch, for each kind of x86 CPU that this one can stand in for; and how it is built."""

import copy
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from builds import (
    TARGETS,
    built_for,
    environment,
    needs_kernels,
    random_model,
    random_texts,
    relative_error,
    run_in_pieces,
    threads,
)
from torch import nn

from engine import kernels
from engine.build import library
from engine.paged import Chunk
from engine.packed import packed_linear
from engine.quantize import QuantizedLinear
from engine.runner import Runner

pytestmark = [needs_kernels, pytest.mark.cpu, pytest.mark.filterwarnings("error")]
ROOT = Path(__file__).parent.parent


@pytest.fixture(params=["native", *TARGETS])
def build(request):
    with built_for(request.param):
        yield


def random_linear(inputs, outputs):
    torch.manual_seed(inputs)
    return nn.Linear(inputs, outputs).requires_grad_(False)


def quantised(model, bits):
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear):
            model.set_submodule(name, QuantizedLinear(module, bits))
    return model


def test_random_models_give_what_their_python_gives(build):
    for seed in range(25):
        model = random_model(seed)
        runner, texts, oracle = Runner(model), random_texts(model, seed), copy.deepcopy(model).double()
        assert all(runner.blocks) and runner.head
        for text, logits in zip(texts, run_in_pieces(model, texts, seed), strict=True):
            assert relative_error(logits, oracle(torch.tensor(text))) < 2e-5, model.config


@pytest.mark.parametrize("bits", [None, 8, 4])
def test_logits_are_the_same_bits_in_any_batch_chunking_and_number_of_threads(build, bits):
    for seed in range(6):
        model = quantised(random_model(seed), bits) if bits else random_model(seed)
        texts, runs = random_texts(model, seed), []
        for count in (1, 2, 5):
            with threads(count):
                runs.append(torch.cat(run_in_pieces(model, texts, seed=count)))
        assert runs[0].isfinite().all() and torch.equal(runs[0], runs[1]) and torch.equal(runs[0], runs[2])


@pytest.mark.parametrize("bits", [8, 4])
def test_quantised_layers_give_what_their_python_gives(build, bits):
    for rows, inputs, outputs in (1, 576, 96), (2, 1, 1), (13, 33, 70), (150, 2050, 33):
        layer, x = QuantizedLinear(random_linear(inputs, outputs), bits), torch.randn(rows, inputs)
        assert relative_error(layer(x), layer.in_pytorch(x)) < 3e-4  # an input may round the other way


@pytest.mark.parametrize("saved_as", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale", [2**-30, 1, 2**30])
def test_packing_keeps_float32s_precision_and_halves_what_it_can(saved_as, scale):
    linear, x = random_linear(600, 270), torch.randn(130, 600)
    linear.weight.copy_(linear.weight.to(saved_as).float() * scale)
    linear.weight[5], linear.bias[:] = 0, linear.bias * scale
    before, packed = linear.weight.clone(), packed_linear(linear)
    assert relative_error(kernels.run_linear(packed, x), copy.deepcopy(linear).double()(x.double())) < 1e-6
    assert torch.equal(linear.weight, before)
    assert packed.kind == (kernels.FLOAT32 if saved_as == torch.float32 else kernels.FLOAT16)


def test_only_the_kept_tokens_get_logits():
    model = random_model(1)
    runner, (_, first, _, second) = Runner(model), random_texts(model, 1)
    layers = [torch.empty(4, runner.layout.size * runner.layout.width) for _ in model.blocks]
    assert len(runner([Chunk(first[:9], 0, [3], 0)], layers)) == 0
    logits = runner([Chunk(first[9:], 9, [3, 1], 2), Chunk(second, 0, [0, 2], 1)], layers)
    whole = run_in_pieces(model, [first, second], 0)
    assert torch.equal(logits, torch.cat([whole[0][-2:], whole[1][-1:]]))


@pytest.mark.parametrize(
    "chunk",
    [
        Chunk([1], 0, [2], 1),  # no such page
        Chunk([1], 0, [-1], 1),
        Chunk([1], 0, [2**32], 1),
        Chunk([1], -1, [0], 1),
        Chunk([1], 32, [0], 1),  # past its table
        Chunk([1], 0, [0], 2),  # more logits than tokens
        Chunk([1000], 0, [0], 1),  # no such token
    ],
)
def test_no_index_out_of_range_reaches_c(chunk):
    runner = Runner(random_model(1))
    with pytest.raises((IndexError, OverflowError)):
        runner([chunk], [torch.empty(2, runner.layout.size * runner.layout.width)] * 3)


def test_no_tensor_of_a_wrong_shape_reaches_c():
    step, heads = kernels.step_for([Chunk([1], 0, [0], 1)], [torch.empty(1, 2 * 32 * 8)], 1, 8), torch.ones(1, 1, 8)
    for layer, q in (1, heads), (-1, heads), (0, torch.ones(1, 2, 8)):
        with pytest.raises(ValueError, match="does not fit"):
            kernels.run_attention(step, layer, q, heads, heads, None)
    with pytest.raises(ValueError, match="takes 8 inputs"):
        QuantizedLinear(random_linear(8, 8), 8)(torch.ones(2, 7))


def test_under_address_sanitizer():
    sanitizer = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    if not Path(sanitizer).is_absolute():
        pytest.skip("this compiler has no AddressSanitizer")
    program = """
from builds import *
from test_kernels import kernels, quantised
for seed in range(18):
    model = quantised(random_model(seed), 4 * (seed % 3)) if seed % 3 else random_model(seed)
    assert all(Runner(model).blocks)
    vars(kernels.kept).clear()  # or room left from a larger model would hide a fault
    run_in_pieces(model, random_texts(model, seed), seed)
"""
    variables = {"NANOBATCH_CFLAGS": "-O1 -fsanitize=address", "ASAN_OPTIONS": "detect_leaks=0"}
    variables |= {"LD_PRELOAD": sanitizer, "PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}"}
    done = subprocess.run([sys.executable, "-c", program], env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


# ---------------------------------------------------------------------------------------------------------- building


def test_ranks_that_start_at_once_leave_one_whole_file_which_later_runs_use(tmp_path):
    variables = {"NANOBATCH_CACHE": str(tmp_path / "new folder"), "NANOBATCH_CFLAGS": "-O0"}
    command = [sys.executable, "-W", "error::UserWarning", "-c", "from engine.build import library; library().is_sound"]
    ranks = [subprocess.Popen(command, env=os.environ | variables, cwd=ROOT) for _ in range(3)]
    assert [rank.wait() for rank in ranks] == [0, 0, 0]
    (built,) = (tmp_path / "new folder").iterdir()
    before = built.stat().st_mtime_ns
    shutil.copytree(built.parent, tmp_path / "damaged")
    (tmp_path / "damaged" / built.name).write_text("")
    for folder in "new folder", "damaged":
        with environment(**variables | {"NANOBATCH_CACHE": str(tmp_path / folder)}):
            assert library()
    assert built.stat().st_mtime_ns == before


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"CC": "no-such-compiler"}, "no-such-compiler"),
        ({"CC": "false"}, "false failed"),
        ({"NANOBATCH_CFLAGS": "-march=x86-64"}, "neither AVX2"),
        ({"NANOBATCH_CACHE": __file__}, "NANOBATCH_CACHE"),
    ],
)
def test_a_failed_build_says_why_in_one_line_once(variables, cause):
    with environment(**variables), pytest.warns(match=f"compiler.*{cause}") as said:
        assert library() is None and library() is None
    assert len(said) == 1 and "\n" not in str(said[0].message)
