"""kernels.c against PyTorch, for each compiler and each kind of CPU that can run here; and how it is built."""

import copy
import ctypes
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from builds import (
    BUILDS,
    IS_ARM,
    built_for,
    environment,
    needs_kernels,
    random_model,
    random_texts,
    relative_error,
    run_in_pieces,
    threads,
    unwritten_pages,
)
from torch import nn

from nanobatch.engine.paged import Chunk, step_for
from nanobatch.engine.runner import Runner
from nanobatch.kernels import bindings as kernels
from nanobatch.kernels import blocks as in_c
from nanobatch.kernels import sums
from nanobatch.kernels.build import library
from nanobatch.kernels.packed import packed_linear
from nanobatch.kernels.quantize import QuantizedLinear

pytestmark = [needs_kernels, pytest.mark.cpu, pytest.mark.filterwarnings("error")]
ROOT = Path(__file__).parents[2]
IMPORT_PATH = os.pathsep.join(map(str, Path(__file__).parents[:3]))  # for child processes


@pytest.fixture(params=BUILDS)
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


@pytest.mark.parametrize("bits", [None, 16, 8, 4])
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


@pytest.mark.parametrize("bits", [8, 4])
def test_the_largest_weights_times_the_largest_inputs_overflow_no_sum(build, bits):
    layer = QuantizedLinear(random_linear(64, 32), bits)
    layer.spread.fill_(1)
    x = torch.zeros(14, 64)
    x[:7, ::32], x[7:, ::32] = 1, -1  # rotated, all codes are 127 or -127
    for byte in (1, 127) if bits == 8 else (0x00, 0xFF):
        codes = layer.panels if bits == 8 else layer.panels.view(2, -1)[:, 64:]
        codes.fill_(byte)
        assert relative_error(layer(x), layer.in_pytorch(x)) < 1e-5


@pytest.mark.parametrize("window", [None, 40, 300])
@pytest.mark.parametrize(
    ("dtype", "D", "within"), [(torch.float32, 12, 1e-6), (torch.float16, 12, 1e-3), (torch.int16, 40, 4e-4)]
)
def test_attention_over_many_spans_is_right_and_the_same_in_any_chunks(build, window, dtype, D, within):
    torch.manual_seed(0)
    T, pages = 600, list(range(19))[::-1]
    q, k, v = torch.randn(T, 3, D), torch.randn(T, 1, D), torch.randn(T, 1, D)
    k *= torch.linspace(0.5, 4, T)[:, None, None]  # so that later spans bring better scores

    def in_chunks(size):
        layers, parts = [unwritten_pages(19, 32 * in_c.head_width(dtype, D), dtype)], []
        for at in range(0, T, size):
            step = step_for([Chunk([0] * min(size, T - at), at, pages, 0)], layers, 3, D)
            parts.append(in_c.run_attention(step, 0, *(x[at : at + size] for x in (q, k, v)), window))
        return torch.cat(parts)

    distance = torch.arange(T)[:, None] - torch.arange(T)
    scores = torch.einsum("thd,sd->hts", q.double(), k[:, 0].double()) / D**0.5
    weights = scores.masked_fill((distance < 0) | (distance >= (window or T)), -math.inf).softmax(-1)
    whole = in_chunks(T)
    assert relative_error(whole, torch.einsum("hts,sd->thd", weights, v[:, 0].double())) < within
    assert torch.equal(whole, in_chunks(1)) and torch.equal(whole, in_chunks(37))


def test_an_int16_cache_overflows_no_sum_and_keeps_nan(build):
    """The widest head, all of whose products have one sign. Each token's own key outscores those before it."""
    D, step = 1024, Chunk([0] * 3, 0, [0], 0)
    q, k, v = torch.ones(3, 1, D), torch.tensor([-1.0, 1, torch.nan]).view(3, 1, 1).expand(3, 1, D), torch.rand(3, 1, D)
    layers = [unwritten_pages(1, 32 * in_c.head_width(torch.int16, D), torch.int16)]
    mixed = in_c.run_attention(step_for([step], layers, 1, D), 0, q, k, v, None)
    assert torch.equal(mixed[:2], v[:2].half().float()) and mixed[2].isnan().all()


@pytest.mark.parametrize(
    ("bits", "switches", "dtype"),
    [
        (16, {}, torch.int16),
        (8, {}, torch.float16),
        (16, {"head_dim": 12}, torch.float32),
        (16, {"qkv_bias": True}, torch.float32),
        (8, {"rms_norm": False}, torch.float32),
    ],
)
def test_keys_are_rounded_only_where_they_have_no_bias(bits, switches, dtype):
    plain = {"head_dim": 16, "rms_norm": True, "qkv_bias": False, "rope_frequencies": (), "local_rope_frequencies": ()}
    assert Runner(quantised(random_model(0, **plain | switches), bits)).layout.dtype == dtype


@pytest.mark.parametrize("size", [1, 3, 17, 513, 50257])
def test_the_samplers_sums_are_as_precise_as_float32_allows(build, size):
    torch.manual_seed(size)
    scores = torch.randn(7, size) * torch.tensor([0.1, 1, 5, 30, 1, 1, 1])[:, None]
    scores[4, 1:], scores[5, -1], scores[6, 0] = -math.inf, math.nan, math.inf
    close = {"rtol": 1e-5, "equal_nan": True}
    assert torch.allclose(sums.softmax(scores).double(), scores.double().softmax(-1), atol=1e-43, **close)
    assert torch.allclose(sums.log_softmax(scores).double(), scores.double().log_softmax(-1), atol=2e-7, **close)
    values = torch.cat([scores[3].exp(), torch.tensor([0, 1, 1e-44, math.inf, math.nan, -1])])
    assert torch.allclose(sums.log(values).double(), values.double().log(), rtol=1e-7, atol=0, equal_nan=True)
    assert torch.allclose(sums.row_sums(scores[:4].abs()).double(), scores[:4].abs().double().sum(-1), rtol=1e-6)


def test_only_the_kept_tokens_get_logits():
    model = random_model(1)
    runner, (_, first, _, second) = Runner(model), random_texts(model, 1)
    layers = [torch.empty(4, runner.layout.size * runner.layout.widths[0]) for _ in model.blocks]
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
        runner([chunk], [torch.empty(2, runner.layout.size * runner.layout.widths[0])] * 3)


def test_no_tensor_of_a_wrong_shape_reaches_c():
    step, heads = step_for([Chunk([1], 0, [0], 1)], [torch.empty(1, 2 * 32 * 8)], 1, 8), torch.ones(1, 1, 8)
    for layer, q in (1, heads), (-1, heads), (0, torch.ones(1, 1, 7)):
        with pytest.raises(ValueError, match="does not fit"):
            in_c.run_attention(step, layer, q, heads, heads, None)
    with pytest.raises(ValueError, match="takes 8 inputs"):
        QuantizedLinear(random_linear(8, 8), 8)(torch.ones(2, 7))


def test_a_child_process_under_address_sanitizer():
    sanitizer = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    if not Path(sanitizer).is_absolute():
        pytest.skip("this compiler has no AddressSanitizer")
    program = """
from builds import *
from test_kernels import kernels, quantised
for seed in range(20):
    model = random_model(seed, **{"rms_norm": True, "qkv_bias": False} if seed > 7 else {})  # for 16-bit caches
    model = quantised(model, 2 << seed % 4) if seed % 4 else model
    assert all(Runner(model).blocks)
    vars(kernels.kept).clear()  # or room left from a larger model would hide a fault
    run_in_pieces(model, random_texts(model, seed), seed)
"""
    variables = {
        "NANOBATCH_CFLAGS": "-Og -fsanitize=address -fno-sanitize-address-use-after-scope",
        "ASAN_OPTIONS": "detect_leaks=0",
    }
    variables |= {"LD_PRELOAD": sanitizer, "PYTHONPATH": IMPORT_PATH}
    done = subprocess.run([sys.executable, "-c", program], env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


# ----------------------------------------------------------------------------------------------------------- threads


def same_on_any_threads():
    """By each way to PyTorch's threads: its stable C interface, its OpenMP runtime, and none."""
    model = random_model(3)
    texts = random_texts(model, 3)
    with environment():
        ways = (ctypes.c_void_p * 2).in_dll(library(), "pytorch")
        with threads(1):
            expected = torch.cat(run_in_pieces(model, texts, 0))
        for ways_left in ways[:], [None, ways[1]], [None, None]:
            ways[:] = ways_left
            with threads(5):
                assert torch.equal(torch.cat(run_in_pieces(model, texts, 0)), expected)


def test_each_way_to_pytorchs_threads_gives_the_same_bits():
    same_on_any_threads()


@pytest.mark.parametrize("limit", ["1", "2", "4"])
def test_a_child_process_that_gets_fewer_threads_than_it_asks_for(limit):
    variables = {"OMP_THREAD_LIMIT": limit, "PYTHONPATH": IMPORT_PATH}
    command = [sys.executable, "-c", "import test_kernels; test_kernels.same_on_any_threads()"]
    subprocess.run(command, env=os.environ | variables, check=True, timeout=300)


# ---------------------------------------------------------------------------------------------------------- building


def test_child_processes_that_start_at_once_leave_one_whole_file_which_later_runs_use(tmp_path):
    variables = {"NANOBATCH_CACHE": str(tmp_path / "new folder"), "NANOBATCH_CFLAGS": "-Og"}
    program = "from nanobatch.kernels.build import library; library().is_sound"
    command = [sys.executable, "-W", "error::UserWarning", "-c", program]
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
    ],
)
def test_a_failed_build_says_why_in_one_line_once(variables, cause):
    if IS_ARM and "AVX2" in cause:
        pytest.skip("every 64-bit ARM has NEON")
    with environment(**variables), pytest.warns(match=f"compiler.*{cause}") as said:
        assert library() is None and library() is None
    assert len(said) == 1 and "\n" not in str(said[0].message)
