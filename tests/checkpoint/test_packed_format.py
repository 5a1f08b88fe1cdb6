"""Packed and quantised models in a folder: saving, mapping, and refusing what is damaged."""

import itertools
import json
import os
import random
import shutil
from pathlib import Path

import pytest
import torch
from builds import built_for, needs_kernels
from safetensors.torch import load_file, save_file
from test_packed import IDS, bits, saved_in
from tiny import FAMILIES, save_tiny
from torch.testing import assert_close

from nanobatch import load, save
from nanobatch.checkpoint.packed_format import checksum
from nanobatch.kernels import bindings as kernels
from nanobatch.kernels.packed import Packed

pytestmark = [pytest.mark.cpu, needs_kernels, pytest.mark.filterwarnings("ignore:quantised weights")]
KINDS = [None, "int8", "int4", "int16"]
# Written when version 1 was made, with the logits that it gave then. Every later release must open it: never renew it.
VERSION_1 = Path(__file__).parents[1] / "data/packed_v1"


@pytest.fixture
def saved(tiny_folder, tmp_path):
    save(*load(tiny_folder, quantize="int4", trainable=False), tmp_path / "saved")
    return tmp_path / "saved"


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def refusal(folder, **options):
    """The message, after making sure that C saw nothing of the folder."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises((ValueError, OSError)) as caught:
        patch.setattr(kernels, "call", None)
        load(folder, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("build", ["native", "pytorch"])
def test_version_1_opens(build):
    """It has a layer of each of the four kinds."""
    with built_for(build):
        model, tokenizer = load(VERSION_1)
        logits = model(torch.tensor(tokenizer.encode("Hello there")))[-1, :32]
    assert_close(logits, torch.tensor(json.loads((VERSION_1 / "logits.json").read_text())), atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("family", "kind"), list(zip(FAMILIES, itertools.cycle(KINDS))) + [("gpt2", "int4"), ("gpt2", "int16")]
)
def test_a_saved_model_gives_the_same_bits_and_is_saved_again_unchanged(tmp_path, family, kind):
    pair = load(saved_in(torch.bfloat16, tmp_path / "in", family), quantize=kind, trainable=False)
    save(*pair, tmp_path / "out")
    mapped, written = load(tmp_path / "out"), (tmp_path / "out/packed.safetensors").read_bytes()
    assert bits(mapped) == bits(pair)
    assert all(layer.panels.data_ptr() % 64 == 0 for layer in mapped[0].modules() if isinstance(layer, Packed))
    assert not any(parameter.requires_grad for parameter in mapped[0].parameters())
    save(*mapped, tmp_path / "out")  # over the file that it maps
    assert (tmp_path / "out/packed.safetensors").read_bytes() == written
    assert bits(mapped) == bits(pair)


@pytest.mark.parametrize("family", ["gpt2", "gemma3_text", "llama"])
def test_a_lossless_one_stands_in_for_its_original(tmp_path, family):
    original, packed = save_tiny(tmp_path / "in", family), tmp_path / "out"
    save(*load(original, trainable=False), packed)
    for how in {"trainable": True}, {"quantize": "int4"}, {"dtype": "bfloat16"}, {"dtype": "float64"}:
        assert bits(load(packed, **how)) == bits(load(original, **how))
    with built_for("pytorch"):
        assert torch.equal(load(packed)[0](IDS), load(original)[0](IDS))
    save(*load(packed, trainable=True), packed)
    assert [path.name for path in packed.glob("*.safetensors")] == ["model.safetensors"]
    assert torch.equal(load(packed)[0](IDS), load(original)[0](IDS))


@pytest.mark.parametrize("how", [{}, {"dtype": "bfloat16", "trainable": False}])
def test_a_quantised_one_keeps_its_dtype_and_needs_no_kernels(tiny_folder, tmp_path, how):
    pair = load(tiny_folder, quantize="int8", **how)
    save(*pair, tmp_path)
    assert bits(load(tmp_path)) == bits(load(tmp_path, quantize="int8", trainable=True)) == bits(pair)
    with built_for("pytorch"):
        assert_close(load(tmp_path)[0](IDS), pair[0](IDS), atol=0.3, rtol=0)


def test_only_int16_needs_version_2_and_a_tied_matrix_is_held_and_saved_once(tmp_path):
    original = saved_in(torch.bfloat16, tmp_path / "in", "gpt2")
    for kind, version in ("int8", 1), ("int16", 2):
        save(*(pair := load(original, quantize=kind, trainable=False)), tmp_path / kind)
        assert json.loads((tmp_path / kind / "config.json").read_text())["nanobatch"]["format_version"] == version
    assert "head.panels" not in load_file(tmp_path / "int16/packed.safetensors")
    for model, _ in pair, load(tmp_path / "int16"):
        assert model.head.panels is model.embed.panels and model.head.bits == 16
    assert bits(load(tmp_path / "int16", trainable=True)) == bits(pair)
    with built_for("pytorch"):
        assert_close(load(tmp_path / "int16")[0](IDS), pair[0](IDS), atol=0.01, rtol=0)


def test_what_cannot_be_done_to_it_is_refused(saved, tmp_path):
    assert "was saved as int4" in refusal(saved, quantize="int8")
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    save_file({"lm_head.weight": torch.ones(1)}, tmp_path / "adapter_model.safetensors")
    assert "no adapter can be merged" in refusal(saved, adapter=tmp_path)


def test_quantised_weights_never_replace_their_original(tmp_path):
    pair = load(save_tiny(tmp_path), quantize="int4")
    with pytest.raises(FileExistsError, match="original"):
        save(*pair, tmp_path)
    assert (tmp_path / "model.safetensors").exists()


def test_a_file_that_is_cut_short_or_has_any_bit_flipped_is_refused(saved):
    path, rng = saved / "packed.safetensors", random.Random(0)
    data = path.read_bytes()
    header = len(data[: 8 + int.from_bytes(data[:8], "little")].rstrip())
    versions = [data[:size] for size in (0, 5, header // 2, len(data) // 2, len(data) - 1)] + [data + b"0"]
    for at in *rng.sample(range(header), 60), *rng.sample(range(len(data)), 60), len(data) - 1:
        versions.append(data[:at] + bytes([data[at] ^ 1 << rng.randrange(8)]) + data[at + 1 :])
    for version in versions:
        path.unlink()
        path.write_bytes(version)
        assert str(path) in refusal(saved)
    path.unlink()
    assert str(path) in refusal(saved)


@pytest.mark.parametrize(
    "change",
    [
        lambda w: w | {"head.panels": w["head.panels"][1:]},
        lambda w: w | {"head.scales": w["head.scales"].half()},
        lambda w: w | {"blocks.0.mlp.up.mean": w["blocks.0.mlp.down.mean"].clone()},
        lambda w: w | {"norm.weight": w["norm.weight"][1:]},
        lambda w: w | {"norm.panels": w["head.panels"].clone()},
        lambda w: w | {"blocks.2.mlp.up.scales": torch.ones(4)},
        lambda w: {name: tensor for name, tensor in w.items() if name != "head.spread"},
        lambda w: {name: tensor for name, tensor in w.items() if not name.startswith("embed.")},
    ],
)
def test_tensors_that_do_not_fit_are_refused_though_their_checksums_hold(saved, change):
    path = saved / "packed.safetensors"
    tensors = {name: tensor.clone() for name, tensor in change(load_file(path)).items()}
    save_file(tensors, path, {name: checksum(tensor) for name, tensor in tensors.items()})
    assert str(path) in (message := refusal(saved)) and "does not fit config.json" in message


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"nanobatch": {"format_version": 3}, "model_type": "new"}, "config.json is of format version 3"),
        ({"nanobatch": {"format_version": "1", "dtype": "float32"}}, "config.json has no valid format_version"),
        ({"nanobatch": []}, "config.json has no valid format_version"),
        ({"nanobatch": None}, "packed.safetensors"),
        ({"intermediate_size": 81}, "packed.safetensors"),
        ({"num_hidden_layers": 1}, "packed.safetensors"),
        ({"vocab_size": 447}, "packed.safetensors"),
    ],
)
def test_a_newer_or_mismatched_config_is_refused(saved, changes, named):
    edit_json(saved / "config.json", **changes)
    assert named in refusal(saved)


def test_wherever_a_save_dies_the_folder_has_one_whole_model(tmp_path, monkeypatch):
    """A copy of the folder before each change to it is what a kill at that moment would leave."""
    folder, copies = save_tiny(tmp_path / "old", "gpt2"), []
    (folder / "chat_template.jinja").write_text("old")
    old, new = load(folder), load(save_tiny(tmp_path / "new", tokenizer="sentencepiece"), quantize="int8")

    def after_a_copy(function):
        def call(*args, **kwargs):
            copies.append(shutil.copytree(folder, tmp_path / str(len(copies))))
            return function(*args, **kwargs)

        return call

    def identity(pair):
        return pair[0](IDS).tolist(), pair[1].encode("Hello"), pair[1].chat_template

    with monkeypatch.context() as patch:
        for name in "fsync", "replace", "unlink", "rmdir":
            patch.setattr(os, name, after_a_copy(getattr(os, name)))
        save(*new, folder, overwrite=True)
    found = [[identity(old), identity(new)].index(identity(load(copy))) for copy in copies]
    assert found == sorted(found) and min(found.count(0), found.count(1)) > 3
    assert not any(path.name.startswith(("model", ".")) for path in folder.iterdir())
