"""Models that hold their weights once, against trainable ones."""

import copy
import json
import pickle
import random
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
from builds import IS_ARM, built_for, needs_kernels, threads
from scripted import random_prompts
from tiny import FAMILIES, save_tiny, tiny_reference
from torch import nn
from torch.testing import assert_close

from nanobatch import generate, generate_batch, load, save
from nanobatch.checkpoint import find_checkpoint, room
from nanobatch.checkpoint.packed_format import quantised_as
from nanobatch.checkpoint.weights import Weights
from nanobatch.engine.runner import Runner
from nanobatch.kernels.bindings import FLOAT16, FLOAT32
from nanobatch.kernels.packed import PackedLinear, pack_floats
from nanobatch.request import progress

pytestmark = [pytest.mark.cpu, needs_kernels]
IDS = torch.arange(3, 447, 12)


def bits(pair, loop=generate):
    results = loop(*pair, random_prompts([3, 40, 9]), max_new_tokens=5, logprobs=0, quiet=True)
    return [(result.token_ids, result.logprobs) for result in results]


def saved_in(dtype, folder, family="llama", **options):
    save_tiny(folder, family, **options)
    tiny_reference(family, **options).to(dtype).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("seed", range(24))
def test_any_matrix_comes_back_from_its_panels(seed):
    """In any dtype and shape, in pieces, and with any strides."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    outputs, inputs = rng.randint(3, 140), rng.randint(1, 100)
    dtypes = [torch.float32, torch.float16, torch.bfloat16]
    values = rng.choice(dtypes)
    weight = torch.randn(inputs, outputs, generator=generator) * 10 ** torch.linspace(-4, 3, outputs)
    weight = weight.to(values).T if rng.random() < 0.5 else weight.to(values).T.contiguous()
    parts = [part.float() if rng.random() < 0.3 else part for part in weight.chunk(rng.randint(1, 3))]
    with threads(rng.randint(1, 3)):
        layer = PackedLinear(nn.Linear(inputs, outputs), pack_floats(parts))
    assert torch.equal(layer.unpacked(), weight.float())
    assert layer.kind == (FLOAT32 if values == torch.float32 else FLOAT16)


def test_one_weight_of_24_digits_keeps_its_matrix_in_float32():
    weight = torch.ones(100, 40)
    weight[-1, -1] += 2**-23
    assert torch.equal(PackedLinear(nn.Linear(40, 100), pack_floats([weight])).unpacked(), weight)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gives_the_bits_of_a_trainable_model(tmp_path, family):
    saved_in(torch.float32 if len(family) % 2 else torch.bfloat16, tmp_path, family)
    trainable, frozen = load(tmp_path), load(tmp_path, trainable=False)
    assert bits(frozen) == bits(trainable)
    assert_close(frozen[0](IDS), trainable[0](IDS), atol=1e-4, rtol=1e-4)
    assert not any(parameter.requires_grad for parameter in frozen[0].parameters())
    assert all(Runner(frozen[0]).blocks) or family == "qwen3_moe"


@pytest.mark.parametrize("family", ["gpt2", "gemma3_text"])
@pytest.mark.parametrize(
    "how",
    [{"dtype": name} for name in ("bfloat16", "float16", "float64")] + [{"quantize": f"int{n}"} for n in (16, 8, 4)],
)
def test_so_does_every_precision(tmp_path, family, how):
    save_tiny(tmp_path, family)
    trainable, frozen = load(tmp_path, **how), load(tmp_path, trainable=False, **how)
    assert bits(frozen) == bits(trainable)
    assert frozen[0](IDS).dtype == trainable[0](IDS).dtype


@pytest.mark.filterwarnings("error")
def test_auto_means_int16_for_a_16_bit_checkpoint_on_the_kernels_of_an_x86(tmp_path, tiny_folder):
    def form(folder, **options):
        return quantised_as(load(folder, quantize="auto", trainable=False, **options)[0])

    half = saved_in(torch.float16, tmp_path / "half")
    assert form(half) == (None if IS_ARM else "int16")
    assert form(tiny_folder) is None and form(half, dtype="float32") is None
    for kind in None, "int8":
        save(*load(half, quantize=kind, trainable=False), tmp_path / str(kind))
        assert form(tmp_path / str(kind)) == kind
    with built_for("pytorch"):
        assert form(half) is None


def test_the_plain_loop_and_hooks_work(tiny_folder):
    found = []
    for pair in load(tiny_folder), load(tiny_folder, trainable=False):
        before = bits(pair)
        pair[0].blocks[0].mlp.down.register_forward_hook(lambda layer, inputs, output: output * 3)
        pair[0].embed.register_forward_hook(lambda layer, inputs, output: output + 0.1)
        found += [bits(pair), bits(pair, generate_batch)]
        assert found[-1][0][0] != before[0][0]
    for rows in found[1:]:
        for (tokens, logprobs), expected in zip(rows, found[0], strict=True):
            assert (tokens, logprobs) == (expected[0], pytest.approx(expected[1], abs=1e-4))


def test_an_adapter_is_merged_before_packing(tmp_path):
    base = saved_in(torch.bfloat16, tmp_path / "base")
    settings = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    peft.get_peft_model(tiny_reference(), settings).save_pretrained(tmp_path / "lora")
    adapted = bits(load(base, adapter=tmp_path / "lora", trainable=False))
    assert adapted == bits(load(base, adapter=tmp_path / "lora")) != bits(load(base))


def test_gradients_pass_through_to_an_input(tiny_folder):
    gradients = []
    for trainable in True, False:
        model, shift = load(tiny_folder, trainable=trainable)[0], torch.zeros(48, requires_grad=True)
        model.embed.register_forward_hook(lambda layer, inputs, output, shift=shift: output + shift)
        gradients += torch.autograd.grad(model(IDS).square().mean(), shift)
    assert_close(*gradients)


def test_it_is_a_module_like_any_other_but_for_its_weights(tmp_path):
    model, _ = load(saved_in(torch.bfloat16, tmp_path, "gpt2"), trainable=False)
    before = model(IDS)
    (tmp_path / "model.safetensors").write_bytes(b"")
    for twin in model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert torch.equal(twin(IDS), before)
        assert twin.head.panels is twin.embed.panels
    with pytest.raises(AttributeError, match="trainable=True"):
        model.head.weight.zero_()
    with pytest.raises(IndexError):
        model(torch.tensor([-1]))
    assert_close(model.half()(IDS).float(), before, atol=0.1, rtol=0.02)
    model.head.panels = model.head.panels[1:]
    with pytest.raises(ValueError, match="do not fit"):
        model(IDS)


def test_without_the_kernels_it_only_freezes(tiny_folder):
    with built_for("pytorch"):
        model, _ = load(tiny_folder, trainable=False)
    assert type(model.head) is nn.Linear and not any(parameter.requires_grad for parameter in model.parameters())


def test_a_model_in_memory_is_left_to_its_owner(tiny_folder):
    live = tiny_reference()
    load(live, tokenizer=tiny_folder, trainable=False)
    assert all(parameter.requires_grad for parameter in live.parameters())


MEASURE = """
import re, sys
from nanobatch import load

def memory(kind):
    return 1024 * int(re.search(kind + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

before = memory("VmRSS")
load(sys.argv[1], "cpu", trainable=False)
print(memory("VmHWM") - before, "torch._dynamo" in sys.modules)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_takes_little_more_memory_than_the_file():
    folder = find_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct")
    command = [sys.executable, "-c", MEASURE, folder]
    peak, slow_imports = subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True).split()
    assert int(peak) < 1.4 * (folder / "model.safetensors").stat().st_size  # with the tokenizer
    assert slow_imports == "False"


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere it is a warning")
def test_a_model_that_cannot_fit_is_refused_before_it_is_read(tmp_path, monkeypatch):
    config = save_tiny(tmp_path) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"intermediate_size": 2**36}))
    monkeypatch.setattr(Weights, "read", None)
    with pytest.raises(OSError, match=r"needs 73728\.0 GiB in float32.*trainable=False.*quantize int4"):
        load(tmp_path)
    monkeypatch.setattr(room, "free_host_memory", lambda: 2**30)
    with pytest.raises(OSError, match=r"in int8.* try quantize int4, or a smaller model"):
        load(tmp_path, quantize="int8")


def test_the_summary_leaves_out_compiling_and_packing(monkeypatch, capsys):
    now = 0.0
    monkeypatch.setattr(progress, "time", SimpleNamespace(perf_counter=lambda: now))
    monkeypatch.setattr(progress.CLOCK, "lost", 0.0)
    with progress.progress(1, None) as tick:
        with progress.CLOCK.paused(), progress.CLOCK.paused():
            now += 50
        now += 2
        tick([])
    assert "in 2.0 s" in capsys.readouterr().err


@pytest.mark.parametrize(("terminal", "quiet"), [(True, False), (True, True), (False, False)])
def test_loading_shows_a_bar_on_a_terminal(tiny_folder, monkeypatch, capsys, terminal, quiet):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    load(tiny_folder, trainable=False, quiet=quiet)
    assert ("loading" in capsys.readouterr().err) == (terminal and not quiet)
