"""The ways in which the engine can run on a CPU, and random models to run."""

import os
import platform
import random
import shutil
import warnings
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

from model import ACTIVATIONS
from nanobatch.engine.paged import Chunk
from nanobatch.engine.runner import Runner
from nanobatch.kernels.build import library
from nanobatch.models.variants import VariantConfig

IS_ARM = platform.machine() in ("arm64", "aarch64")
CPU_FLAGS = Path("/proc/cpuinfo").read_text().split() if platform.system() == "Linux" and not IS_ARM else []
TARGETS = {"haswell": "avx2", "alderlake": "avx_vnni", "skylake-avx512": "avx512bw", "cascadelake": "avx512_vnni"}
ONLY_AVX2 = "avx512bw" not in CPU_FLAGS and "avx_vnni" not in CPU_FLAGS  # so "haswell" would repeat "native"
BUILDS = ["native"] if IS_ARM else ["native", "clang"] if ONLY_AVX2 else ["native", "clang", *TARGETS]
needs_kernels = pytest.mark.skipif(not IS_ARM and "avx2" not in CPU_FLAGS, reason="the kernels need AVX2 or ARM")


@contextmanager
def environment(**variables):
    """Choose the kernels anew under these variables."""
    library.cache_clear()
    try:
        with mock.patch.dict(os.environ, variables):
            yield
    finally:
        library.cache_clear()


@contextmanager
def built_for(target):
    """target: one of BUILDS, or "pytorch" for no compiler."""
    if target in TARGETS and TARGETS[target] not in CPU_FLAGS:
        pytest.skip(f"this CPU lacks {TARGETS[target]}")
    if target == "clang" and not shutil.which("clang"):
        pytest.skip("clang is not installed")
    variables = {"native": {}, "clang": {"CC": "clang"}, "pytorch": {"CC": "no-such-compiler"}}
    with environment(**variables.get(target, {"NANOBATCH_CFLAGS": f"-march={target} -Wall -Wextra -Werror"})):
        with warnings.catch_warnings(action="ignore" if target == "pytorch" else "error"):
            library()
        yield


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def random_model(seed, **fixed):
    """Every switch at random, and sizes that fit no vector."""
    rng = random.Random(seed)
    switches = "gated rms_norm qk_norm parallel qkv_bias out_bias mlp_bias tied scale_by_layer post_norms"
    n_kv_heads, head_dim = rng.randint(1, 3), rng.choice([4, 6, 10, 16, 34, 64, 80])
    frequencies = tuple(0.7**i for i in range(rng.choice([0, 1, head_dim // 2, head_dim // 2])))
    config = VariantConfig(
        vocab_size=rng.randint(5, 150), context_length=300, width=rng.randint(9, 100), n_layers=3,
        n_heads=n_kv_heads * rng.choice([1, 2, 3, 5, 14]), n_kv_heads=n_kv_heads, head_dim=head_dim,
        mlp_width=rng.randint(1, 130), activation=rng.choice(list(ACTIVATIONS)), parallel_norms=rng.randint(1, 2),
        rope_frequencies=frequencies, local_rope_frequencies=rng.choice([(), frequencies[::-1]]),
        no_rope_layers=rng.choice([(), (1,)]), window=rng.choice([1, 5, 32, 45]),
        windowed_layers=rng.choice([(), (0, 2)]),
        **{name: rng.random() < 0.5 for name in switches.split()},
    )  # fmt: skip
    config = replace(config, **fixed)
    model, generator = config.make_network().requires_grad_(False), torch.Generator().manual_seed(seed)
    saved_as = rng.choice([torch.float32, torch.float16, torch.bfloat16])
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        noise = noise / noise.shape[1] ** 0.5 if noise.dim() == 2 else name.endswith("weight") + 0.2 * noise
        parameter.copy_(noise.to(saved_as))
    return model


def random_texts(model, seed):
    rng = random.Random(seed)
    return [rng.choices(range(model.config.vocab_size), k=length) for length in (1, 33, rng.randint(2, 140), 64)]


def unwritten_pages(count, width, dtype):
    """All bits are set, which is NaN in any kind of float."""
    return torch.full((count, width), -1, dtype=torch.int32 if dtype.itemsize == 4 else torch.int16).view(dtype)


@torch.no_grad()
def run_in_pieces(model, texts, seed):
    """Each text's logits (T, V) by the engine's runner: in random chunks, beside random others, on random pages."""
    rng, runner = random.Random(seed), Runner(model)
    layout, pages = runner.layout, rng.sample(range(30), 30)
    layers = [unwritten_pages(30, layout.size * width, layout.dtype) for width in layout.widths]
    fed, logits, states = [0] * len(texts), [[] for _ in texts], [{} for _ in texts]
    while live := [i for i, text in enumerate(texts) if fed[i] < len(text)]:
        chunks = {}
        for i in rng.sample(live, rng.randint(1, len(live))):
            ids = texts[i][fed[i] : fed[i] + rng.choice([1, 1, 2, 7, 13, 50])]
            chunks[i] = Chunk(ids, fed[i], pages[5 * i : 5 * i + 5], len(ids), state=states[i])
            fed[i] += len(ids)
        found = runner(list(chunks.values()), layers).clone().split([len(chunk.ids) for chunk in chunks.values()])
        for i, part in zip(chunks, found, strict=True):
            logits[i].append(part)
    return [torch.cat(parts) for parts in logits]


def relative_error(ours, exact):
    return ((ours - exact).norm() / exact.norm()).item()
