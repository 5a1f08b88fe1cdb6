"""16-bit integer layers against exact arithmetic, on the vector tiles and on AMX."""

import copy
import ctypes
import math
import subprocess
from pathlib import Path

import pytest
import torch
from builds import BUILDS, CPU_FLAGS, built_for, environment, needs_kernels, relative_error, threads
from torch import nn

from nanobatch.kernels.build import FOLDER, cpu_flag, library
from nanobatch.kernels.quantize import QuantizedLinear

pytestmark = [needs_kernels, pytest.mark.cpu]
STAND_INS = Path(__file__).with_name("amx_stand_ins.h")
SHAPES = [
    (1, 576, 96),
    (2, 1, 1),
    (13, 33, 70),
    (16, 64, 32),
    (17, 257, 5),
    (47, 192, 33),
    (97, 320, 64),
    (210, 700, 9),
]


@pytest.fixture(params=[*BUILDS, "pytorch"])
def build(request):
    with built_for(request.param):
        yield


def random_linear(inputs, outputs, dtype=torch.float32):
    torch.manual_seed(inputs)
    linear = nn.Linear(inputs, outputs).requires_grad_(False)
    linear.weight.normal_()
    return linear.to(dtype).float()


def uses_amx(kernels):
    return ctypes.c_int32.in_dll(kernels, "uses_amx")


def extreme_case():
    """Inputs that are the weights themselves make each group's sum as large as Cauchy and Schwarz allow."""
    linear = random_linear(600, 64)
    signs = linear.weight.sign()
    linear.weight.copy_(signs * torch.linspace(1.35, 1.45, 64)[:, None])  # at 1.413 a group's length is at its limit
    linear.weight[:8] = 0
    linear.weight[:4, 0], linear.weight[4:8, :2] = 0.9999, -0.999
    return linear, torch.cat([linear.weight, -linear.weight])


def test_a_layer_is_close_at_any_size_of_inputs_and_weights(build):
    for rows, inputs, outputs in SHAPES:
        linear, x = random_linear(inputs, outputs), torch.randn(rows, inputs)
        linear.weight *= 10 ** torch.linspace(-8, 8, outputs)[:, None]
        linear.bias[:] = 0
        x[:, 0] *= 300
        x *= 10 ** torch.linspace(-8, 8, rows)[:, None]
        errors = QuantizedLinear(linear, 16)(x) - copy.deepcopy(linear).double()(x.double())
        assert (errors.abs() < 1e-4 * x.norm(dim=1, keepdim=True) * linear.weight.norm(dim=1)).all()


def test_no_sum_overflows(build):
    linear, x = extreme_case()
    assert relative_error(QuantizedLinear(linear, 16)(x), linear(x)) < 3e-4


def test_zeros_and_tiny_inputs_give_the_bias(build):
    linear, x = random_linear(300, 40), torch.tensor([0, 1e-42, 1e-30, 1e-22])[:, None].expand(4, 300)
    assert torch.equal(QuantizedLinear(linear, 16)(x), linear.bias.expand(4, 40))


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
def test_what_is_not_finite_spoils_its_own_row_or_column_and_no_other(build, bad):
    linear, x = random_linear(300, 40), torch.randn(20, 300)
    linear.weight[3, 0], linear.weight[39, 299], x[2, 0], x[19, 299] = bad, bad, bad, bad
    assert torch.equal(QuantizedLinear(linear, 16)(x).isfinite(), linear(x).isfinite())


@pytest.mark.parametrize(("inputs", "outputs"), [shape[1:] for shape in SHAPES])
def test_c_packs_the_bytes_that_pytorch_does_and_most_of_bfloat16_stays_exact(inputs, outputs):
    linear = random_linear(inputs, outputs, torch.bfloat16)
    in_c = QuantizedLinear(linear, 16)
    with built_for("pytorch"):
        in_pytorch = QuantizedLinear(linear, 16)
    assert torch.equal(in_c.scales, in_pytorch.scales)
    assert torch.equal(in_c.unpacked(), in_pytorch.unpacked())
    assert (in_c.unpacked() == linear.weight).float().mean() > 0.9


def products():
    """Of the shapes and of the extreme case, with any tiles."""
    cases = [(random_linear(inputs, outputs), torch.randn(rows, inputs)) for rows, inputs, outputs in SHAPES]
    with threads(3):
        return [QuantizedLinear(linear, 16)(x) for linear, x in [*cases, extreme_case()]]


@pytest.mark.parametrize("tiles", ["stand-ins", "real"])
def test_amx_gives_the_bits_of_the_vector_tiles(tiles):
    if tiles == "real" and "amx_int8" not in CPU_FLAGS:
        pytest.skip("this CPU lacks AMX")
    with environment(NANOBATCH_CFLAGS=f"-Og -include '{STAND_INS}'" if tiles == "stand-ins" else ""):
        switch = uses_amx(library())
        if tiles == "real" and not switch.value:
            pytest.skip("Linux or the compiler refuses AMX")
        assert switch.value
        found = products()
        switch.value = 0
        expected = products()
        switch.value = 1
    assert all(map(torch.equal, found, expected))


@pytest.mark.parametrize("fault", ["TILES_REFUSED", "TILES_WRONG"])
def test_amx_that_is_refused_or_wrong_is_not_used(tmp_path, fault):
    sources, built = [FOLDER / "amx.c", FOLDER / "tiles.c"], tmp_path / "amx.so"
    flags = ["-Og", cpu_flag(""), "-shared", "-fPIC", f"-D{fault}", "-include", STAND_INS]
    subprocess.run(["cc", *filter(None, flags), *sources, "-o", built], check=True)
    assert not uses_amx(ctypes.CDLL(str(built))).value
